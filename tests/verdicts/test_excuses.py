"""An excuse must predict the error in every run, and a message must not contradict itself."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from opacity import only_bfloat16, opaque

import lastbit


def kinds(result):
    return [finding.kind for finding in result.findings]


def test_a_result_that_is_kept_from_the_first_call_is_wrong():
    kept = {}
    result = lastbit.check(lambda x: kept.setdefault(x.shape, x.tanh()).clone(), torch.tanh, (torch.randn(20, 30),))
    assert (result.verdict, result.row) == ("wrong", "stale")


@pytest.mark.parametrize("part", [slice(None), slice(3, 5)], ids=str)
def test_a_kernel_that_keeps_its_first_bias_is_wrong_unless_that_is_held(part):
    def linear(x, weight, bias):
        return x @ weight.T + bias

    def caching(x, weight, bias):
        bias = bias.clone()
        bias[part] = inputs[2][part]
        return linear(x, weight, bias)

    inputs = torch.randn(9, 20), torch.randn(12, 20), torch.randn(12)
    result = lastbit.check(caching, linear, inputs)
    assert (result.row, 'hold="bias"' in result.reason) == ("stale", True)
    assert lastbit.check(caching, linear, inputs, hold="bias").verdict == "sound"


def test_a_kernel_may_work_one_argument_out_from_another():
    x = torch.randn(9, 20)
    result = lastbit.check(lambda x, _: x - x.mean(0), lambda x, mean: x - mean, (x + 3, (x + 3).mean(0)))
    assert result.passed


def test_a_maximum_that_is_kept_between_calls_is_wrong():
    largest = torch.zeros(())

    def by_largest(x):
        return x / largest.copy_(largest.maximum(x.abs().max()))

    assert lastbit.check(by_largest, lambda x: x / x.abs().max(), (torch.randn(20, 30),)).row == "unrepeatable"


def test_a_16_bit_table_may_cancel_under_an_upstream_of_ones():
    def rotate(x, table=torch.float32):
        angles = torch.arange(40.0)[:, None] * torch.logspace(0, -3, 16)
        (cos, sin), (u, v) = (part.to(table).float() for part in (angles.cos(), angles.sin())), x.float().chunk(2, -1)
        return torch.cat([u * cos - v * sin, v * cos + u * sin], -1).to(x.dtype)

    assert lastbit.check(lambda x: rotate(x, x.dtype), rotate, (torch.randn(40, 32).bfloat16(),), grad=True).passed


def test_two_identical_runs_may_differ_by_rounding_and_by_no_more():
    x, total = torch.randn(700, 12), torch.zeros(12)
    assert lastbit.check(lambda x: x[torch.randperm(700)].sum(0), lambda x: x.sum(0), (x,)).passed
    result = lastbit.check(lambda x: total.add_(x.sum(0)).clone(), lambda x: x.sum(0), (x,))
    assert (result.verdict, result.row) == ("wrong", "unrepeatable")


def test_tf32_is_no_excuse_on_a_cpu_unless_it_is_named():
    def cut(x):
        return (x.float().view(torch.int32) & -8192).view(torch.float32)

    def with_tf32(a, b):
        return (cut(a) @ cut(b)).to(a.dtype)

    inputs = torch.randn(30, 200), torch.randn(200, 40)
    assert lastbit.check(opaque(with_tf32), torch.matmul, inputs).verdict == "lossy"
    assert lastbit.check(with_tf32, torch.matmul, inputs, precision="tf32").verdict == "rounded"
    assert lastbit.check(with_tf32, torch.matmul, inputs, precision=torch.float32).verdict == "lossy"
    assert lastbit.check(lambda a, b: (a.half() @ b.half()).to(a.dtype), torch.matmul, inputs).verdict == "lossy"
    assert lastbit.check(lambda a, b: a @ b * 1.0002, torch.matmul, inputs).verdict == "wrong"


def test_a_total_kept_in_16_bits_between_tiles_is_lossy():
    def tiled(a, b):
        return sum(left @ right for left, right in zip(a.split(32, 1), b.split(32), strict=True))

    result = lastbit.check(tiled, torch.matmul, (torch.randn(32, 2048).bfloat16(), torch.randn(2048, 48).bfloat16()))
    assert (result.verdict, kinds(result)) == ("lossy", ["narrow_accumulator", "lossy_line"])


def test_a_true_zero_may_be_reached_by_cancelling():
    def exclusive_sum(x):
        return F.pad(x[:, :-1], (1, 0)).cumsum(-1)

    def from_the_total(x):
        return x.sum(-1, keepdim=True) - x.flip(-1).cumsum(-1).flip(-1)

    assert lastbit.check(from_the_total, exclusive_sum, (torch.randn(40, 12),)).passed


def test_a_convolution_may_go_through_a_transform():
    def causal(x, taps):
        return F.conv1d(F.pad(x, (31, 0)), taps.flip(-1)[:, None], groups=8)

    def by_fft(x, taps):
        return torch.fft.irfft(torch.fft.rfft(x, 256) * torch.fft.rfft(taps, 256))[:, :200]

    assert lastbit.check(by_fft, causal, (torch.randn(8, 200), torch.randn(8, 32))).passed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_flash_attention_may_take_its_row_sums_from_the_stored_output(dtype):
    def eager(q, k, v):
        return ((q.float() @ k.float().mT / 4).softmax(-1) @ v.float()).to(q.dtype)

    flash = F.scaled_dot_product_attention
    inputs = tuple((size * torch.randn(1, 2, 48, 16)).to(dtype) for size in (3, 3, 1))
    assert lastbit.check(flash, flash, inputs, grad=True).passed
    assert lastbit.check(flash, eager, inputs, grad=True).passed
    assert (
        lastbit.check(lambda q, k, v: flash(q, k, v, scale=0.26), eager, inputs, grad=True).outputs["grad_q"] == "wrong"
    )


def test_a_kernel_that_reads_any_bytes_as_its_own_dtype_is_not_accused_for_that():
    def raw(x):
        halves = x.contiguous().flatten().view(torch.float16)[: x.numel()]
        result = torch.zeros_like(x)
        result.flatten().view(torch.float16)[: x.numel()] = halves * F.softplus(halves).tanh()
        return result

    result = lastbit.check(raw, F.mish, (torch.randn(30, 64).half(),))
    assert (result.verdict, "wider" in result.steps) == ("rounded", True)


def test_an_error_that_the_references_own_kernel_shares_is_not_excused():
    def add_rows(total, rows, index):
        return total.index_put((index,), rows, accumulate=True)

    inputs = torch.zeros(2, 64).bfloat16(), torch.rand(3000, 64).bfloat16(), torch.arange(3000) % 2
    assert lastbit.check(add_rows, add_rows, inputs).verdict == "lossy"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_error_that_stays_in_a_wider_run_is_not_blamed_on_an_accumulator(dtype):
    x = torch.randn(8, 3000).to(dtype)
    result = lastbit.check(lambda x: F.rms_norm(x, (3000,)).roll(1, -1), lambda x: F.rms_norm(x, (3000,)), (x,))
    assert (result.verdict, "narrow_accumulator" in kinds(result)) == ("wrong", False)
    assert ("still off" in str(result), "wider code path is right" in str(result)) == (True, False)


def test_a_reference_that_depends_on_its_dtype_is_not_accused_by_a_wider_run():
    def normalise(x):
        return x * (x.square().mean(-1, keepdim=True) + torch.finfo(x.dtype).eps).rsqrt()

    assert lastbit.check(normalise, normalise, (torch.randn(12, 40).bfloat16(),)).passed


def test_nan_is_never_harmless_rounding():
    def norm(x):
        return torch.linalg.vector_norm(x, 5, -1)

    result = lastbit.check(norm, norm, ((torch.randn(16, 64) / 2048).half(),), grad=True)
    assert (result.verdict, kinds(result)[0]) == ("lossy", "overflow")


def test_an_output_of_nan_has_no_rms_error_of_zero():
    message = str(lastbit.check(lambda x: x * math.nan, torch.exp, (torch.randn(10, 10),)))
    assert (message.startswith("wrong"), "rms error 0" in message) == (True, False)


def test_a_computed_nan_is_not_called_unwritten():
    def loses_large_rows(x):
        huge = torch.where(x.amax(-1, keepdim=True) > 2, math.inf, 0).to(x.dtype)
        return x.softmax(-1) + (huge - huge)

    result = lastbit.check(loses_large_rows, lambda x: x.softmax(-1), (torch.randn(30, 20),))
    assert (result.passed, "unwritten" in kinds(result)) == (False, False)


def test_a_refusal_without_a_message_ends_cleanly():
    def halves_only(x):
        if x.dtype != torch.float16:
            raise AssertionError
        return x * (1.1 * x).sigmoid()

    lines = str(lastbit.check(halves_only, F.silu, (torch.randn(20, 50).half(),))).splitlines()
    assert any(line.endswith("it raises AssertionError") for line in lines), lines


def test_a_float32_reciprocal_in_float64_loses_digits_and_its_figures_differ():
    def pool(x, ninth=1 / 9):
        return F.avg_pool2d(x, 3, divisor_override=1) * ninth

    x, narrow = torch.randn(2, 3, 6, 6, dtype=torch.float64), torch.tensor(1 / 9).item()
    assert lastbit.check(lambda x: pool(x, narrow), lambda x: F.avg_pool2d(x, 3), (x,)).verdict == "lossy"
    result = lastbit.check(lambda x: pool(x, 1 / 9 * (1 + 3e-7)), lambda x: F.avg_pool2d(x, 3), (x,))
    assert result.verdict == "wrong" and "times 1.0000003" in result.reason


def test_a_constant_is_shown_with_the_digits_in_which_it_is_off():
    x = torch.randn(200, dtype=torch.float64)
    result = lastbit.check(lambda x: (x + 0.79788456).exp() * x, lambda x: (x + 0.79788458).exp() * x, (x,))
    assert "with 0.79788456 in place of 0.79788458" in result.reason


def hinge_on_shared_rows(x):
    return F.triplet_margin_loss(x, x.flip(0), x.roll(1, 0), reduction="none")


@pytest.mark.parametrize("seed", [0, 4])
def test_hinges_that_may_flip_do_so_each_on_its_own(seed):
    torch.manual_seed(seed)
    x = (2 * torch.randn(40, 60)).bfloat16()
    assert lastbit.check(hinge_on_shared_rows, hinge_on_shared_rows, (x,), grad=True).passed


class WideConvolution(torch.nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x.float(), self.weight.float(), self.bias.float()).to(x.dtype)


def with_wide_convolutions(network):
    network = copy.deepcopy(network)
    for layer in network[::2][:-1]:
        layer.__class__ = WideConvolution
    return network


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("layers", [1, 2])
def test_near_ties_in_a_max_pool_accuse_nobody(layers, seed):
    torch.manual_seed(seed)
    convolutions = [torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 8, 3), torch.nn.ReLU()]
    network = torch.nn.Sequential(*convolutions[: 2 * layers], torch.nn.MaxPool2d(2)).bfloat16()
    inputs = (torch.randn(4, 3, 12, 12).bfloat16(),)
    result = lastbit.check(with_wide_convolutions(network), network, inputs, grad=True)
    assert result.passed or (layers == 2 and result.row == "no_power"), result
    # Without oneDNN, as on a CPU with no bfloat16 instructions, the backward pass rounds its partial sums.
    with torch.backends.mkldnn.flags(enabled=False):
        result = lastbit.check(network, network, inputs, grad=True)
    assert result.passed or result.row == "no_power", result


def numpy_softmax(x):
    scores = x.double().numpy()
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return torch.from_numpy(weights / weights.sum(-1, keepdims=True)).to(x.dtype)


def test_a_reference_without_a_formula_gets_probes():
    inputs = (torch.randn(40, 300).bfloat16(),)
    result = lastbit.check(only_bfloat16(lambda x: x.clamp(max=20).softmax(-1)), numpy_softmax, inputs)
    assert (result.basis, result.verdict) == ("sampled", "wrong")
    assert lastbit.check(only_bfloat16(lambda x: x.softmax(-1)), numpy_softmax, inputs).passed


@pytest.mark.parametrize("gain", [1.02, 1.05, 1.2])
def test_a_bug_is_not_called_lost_digits_for_its_size_alone(gain):
    kernel = only_bfloat16(lambda x, y: ((x @ y).float() * gain).bfloat16().softmax(-1))
    inputs = torch.randn(40, 900).bfloat16(), torch.randn(900, 50).bfloat16() / 30
    for reference in (lambda x, y: (x @ y).softmax(-1), lambda x, y: numpy_softmax(x @ y)):
        assert lastbit.check(kernel, reference, inputs).verdict == "wrong"
