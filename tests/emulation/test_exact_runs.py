"""The exact run tells a bug from rounding, and the line at fault is named."""

import linecache

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.language.extra import libdevice

import lastbit


def text_at(result):
    finding = next(own for own in result.findings if own.kind.endswith("_line"))
    name, _, number = finding.source.rpartition(":")
    assert name == "test_exact_runs.py"
    return linecache.getline(__file__, int(number)).strip()


def halves(*shape):
    return torch.randn(shape).bfloat16()


@triton.jit
def gelu_kernel(X, Y, WAY: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    x = tl.load(X + at)
    cubic = (x + 0.044715 * x * x * x).to(tl.float32)
    inner = 0.7978846 * cubic
    if WAY == "short constant":
        inner = 0.798 * cubic
    tl.store(Y + at, x * tl.sigmoid(2 * inner))


def gelu(way):
    def kernel(x):
        assert x.dtype == torch.bfloat16
        y = torch.empty_like(x)
        gelu_kernel[(x.numel() // 256,)](x, y, way)
        return y

    return lastbit.check(kernel, lambda x: F.gelu(x, approximate="tanh"), (halves(8, 256),))


def test_a_bug_far_below_the_rounding_is_wrong_and_has_its_line():
    right, wrong = gelu("right"), gelu("short constant")
    assert right.passed and "exact" in right.steps
    assert (wrong.verdict, wrong.row, wrong.findings[0].kind) == ("wrong", "exact_miss", "wrong_line")
    assert text_at(wrong) == "inner = 0.798 * cubic"
    assert wrong.findings[0].fix.endswith("+ inner = 0.7978845608028654 * cubic")


@triton.jit
def norm_kernel(X, Y, width, WAY: tl.constexpr, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    at, live = tl.program_id(0) * width + lanes, lanes < width
    x = tl.load(X + at, mask=live, other=0.0).to(tl.float32)
    centred = x - tl.sum(x) / width
    if WAY != "padded lanes count":
        centred = tl.where(live, centred, 0.0)
    variance = tl.sum(centred * centred) / (BLOCK if WAY == "divides by the block" else width)
    tl.store(Y + at, centred * tl.rsqrt(variance + 1e-5), mask=live)


@pytest.mark.parametrize("way", ["right", "divides by the block", "padded lanes count"])
def test_padding_that_looks_like_a_rounded_constant_or_needs_a_probe(way):
    def kernel(x):
        y = torch.empty_like(x)
        norm_kernel[(len(x),)](x, y, 4090, way, 4096)
        return y

    result = lastbit.check(only_halves(kernel), lambda x: F.layer_norm(x, (4090,)), (halves(16, 4090),))
    assert result.verdict == ("sound" if way == "right" else "wrong")


def test_a_result_that_is_rounded_twice_is_not_lossy():
    class StoredGradient(SavedProbabilities):
        @staticmethod
        def forward(ctx, logits, targets):
            ctx.gradient = ((logits.float().softmax(-1) - F.one_hot(targets, logits.shape[1])) / 3).to(logits.dtype)
            return F.cross_entropy(logits.float(), targets, reduction="none") / 3

        @staticmethod
        def backward(ctx, upstream):
            return ctx.gradient * upstream[:, None].to(ctx.gradient.dtype), None

    def reference(logits, targets):
        return F.cross_entropy(logits.float(), targets, reduction="none") / 3

    inputs = halves(64, 2000), torch.randint(2000, (64,))
    assert lastbit.check(StoredGradient.apply, reference, inputs, grad=True).verdict == "rounded"


@triton.jit
def row_sum_kernel(X, Y, width):
    total = tl.zeros((16,), X.dtype.element_ty)
    for start in range(0, width, 16):
        total += tl.load(X + tl.program_id(0) * width + start + tl.arange(0, 16))
    tl.store(Y + tl.program_id(0), tl.sum(total.to(tl.float32)))


def test_a_narrow_accumulator_has_its_line_and_a_fix():
    def kernel(x):
        y = x.new_empty(len(x))
        row_sum_kernel[(len(x),)](x, y, x.shape[1])
        return y

    result = lastbit.check(kernel, lambda x: x.sum(1), (halves(32, 4096),))
    assert (result.verdict, result.findings[0].kind) == ("lossy", "lossy_line")
    assert text_at(result).startswith("total +=")
    assert result.findings[0].fix.endswith("+ total = tl.zeros((16,), tl.float32)")


@triton.jit
def sine_kernel(X, Y):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(Y + at, libdevice.sin(tl.load(X + at).to(tl.float32)))


def test_digits_that_the_launching_code_loses():
    def kernel(x):
        angles = (x * 300).bfloat16()
        y = torch.empty_like(x)
        sine_kernel[(x.numel() // 256,)](angles, y)
        return y

    result = lastbit.check(kernel, lambda x: (x * 300).sin(), (torch.randn(4, 256),))
    assert (result.verdict, text_at(result)) == ("lossy", "angles = (x * 300).bfloat16()")


class SavedProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, targets):
        probabilities = logits.float().softmax(-1).to(logits.dtype)
        ctx.save_for_backward(probabilities, targets)
        return F.cross_entropy(logits.float(), targets, reduction="none")

    @staticmethod
    def backward(ctx, upstream):
        probabilities, targets = ctx.saved_tensors
        return (probabilities.float() - F.one_hot(targets, probabilities.shape[1])) * upstream[:, None], None


def test_a_rounded_probability_on_confident_predictions():
    logits, targets = torch.randn(16, 500), torch.randint(500, (16,))
    logits[torch.arange(16), targets] = 13.5

    def reference(logits, targets):
        return F.cross_entropy(logits.float(), targets, reduction="none")

    assert lastbit.check(reference, reference, (logits.bfloat16(), targets), grad=True).passed
    result = lastbit.check(SavedProbabilities.apply, reference, (logits.bfloat16(), targets), grad=True)
    assert result.verdict == "lossy" and text_at(result).startswith("probabilities =")


def test_a_hunt_finds_that_from_random_logits():
    def reference(logits, targets):
        return F.cross_entropy(logits.float(), targets, reduction="none")

    inputs = halves(16, 100), torch.randint(100, (16,))
    found = lastbit.hunt(SavedProbabilities.apply, reference, inputs, grad=True, tries=10, vary="values")
    assert found.verdict == "lossy" and "logits predicts targets" in found.trigger
    assert text_at(found).startswith("probabilities =")


def swiglu(gate, up):
    return F.silu(gate) * up


def only_halves(kernel):
    def refusing(*args):
        assert args[0].dtype == torch.bfloat16
        return kernel(*args)

    return refusing


def test_pytorch_code_gets_the_exact_run_too():
    def kernel(gate, up):
        return gate * (gate * 1.0002).sigmoid() * up

    def hidden(*args):
        with _disable_current_modes():
            return kernel(*args)

    inputs = halves(16, 256), halves(16, 256)
    assert lastbit.check(only_halves(kernel), swiglu, inputs, grad=True).row == "exact_miss"
    unseen = lastbit.check(only_halves(hidden), swiglu, inputs)
    assert unseen.verdict == "rounded" and "exact" not in unseen.steps


def partly_hidden(gate, up):
    with _disable_current_modes():
        active = F.silu(gate)
    return active * up


def changed_out_of_sight(gate, up):
    active = torch.empty_like(gate)
    with _disable_current_modes():
        active.copy_(F.silu(gate))
    return active * up


def through_bits(gate, up):
    return F.silu(gate).view(torch.int16).clone().view(torch.bfloat16) * up


def through_python(gate, up):
    return torch.tensor(F.silu(gate).tolist()).to(up.dtype) * up


@pytest.mark.parametrize("kernel", [partly_hidden, changed_out_of_sight, through_bits, through_python])
def test_rounding_that_stays_in_the_exact_run_is_no_bug(kernel):
    result = lastbit.check(only_halves(kernel), swiglu, (halves(16, 256), halves(16, 256)))
    assert result.verdict == "rounded" and any(entry.startswith("exact: it misses") for entry in result.skipped)


def test_a_kernel_may_rely_on_rounding():
    def kernel(x):
        return ((x.float() * 8 + 12582912.0) - 12582912.0).to(x.dtype) * 0.3

    result = lastbit.check(only_halves(kernel), lambda x: (x.float() * 8).round().to(x.dtype) * 0.3, (halves(4, 256),))
    assert result.passed and "exact" in result.steps


def test_a_rounded_constant_of_the_reference_is_no_bug():
    def reference(x):
        return x.tanh() * torch.tensor(48**0.5, dtype=x.dtype)

    assert lastbit.check(only_halves(lambda x: x.tanh() * 48**0.5), reference, (halves(4, 256),)).passed


def test_a_custom_operator_is_looked_into():
    @torch.library.custom_op("lastbit_tests::silu", mutates_args=())
    def silu(x: torch.Tensor) -> torch.Tensor:
        return x * (x * 1.0002).sigmoid()

    assert lastbit.check(only_halves(silu), F.silu, (halves(16, 256),)).row == "exact_miss"


def test_a_module_and_its_gradients():
    torch.manual_seed(1)
    layer = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.GELU()).bfloat16()
    result = lastbit.check(layer, layer, (halves(32, 64),), grad=True)
    assert result.passed and "exact" in result.steps and not any("exact" in entry for entry in result.skipped)
