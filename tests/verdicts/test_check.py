"""`check` and `assert_accurate` as a kernel author calls them."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accuracy import STYLES, attempts, lastbit_result
from families import in_float32

import lastbit


def softmax(x):
    return x.softmax(-1)


def eager_softmax(x):
    exponentials = (x - x.amax(-1, keepdim=True)).exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


@pytest.fixture
def x():
    return torch.randn(16, 100).half()


@pytest.mark.parametrize("style", STYLES)
def test_no_right_kernel_fails(style):
    assert [attempt.name for attempt in attempts(style, 0) if attempt.is_right and not lastbit_result(attempt)] == []


def test_planted_bugs_are_caught():
    bugs = [attempt for attempt in attempts("generic", 0) if not attempt.is_right]
    assert [attempt.name for attempt in bugs if lastbit_result(attempt)] == []


def test_strict_fails_rounded_and_precision_says_what_is_allowed(x):
    assert lastbit.check(softmax, softmax, (x,), strict=True).verdict == "sound"
    loose, strict = (lastbit.check(eager_softmax, softmax, (x,), strict=strict) for strict in (False, True))
    assert (loose.verdict, loose.passed, strict.verdict, strict.passed) == ("rounded", True, "rounded", False)

    def narrow(x):
        return eager_softmax(x.bfloat16()).float()

    assert lastbit.check(narrow, softmax, (x.float(),)).verdict == "lossy"
    assert lastbit.check(narrow, softmax, (x.float(),), precision=torch.bfloat16).verdict == "rounded"


def test_a_failure_says_what_to_act_on_in_ten_lines(x):
    def last_column_doubled(x):
        return softmax(x) * torch.arange(100).eq(99).add(1)

    with pytest.raises(AssertionError) as failure:
        lastbit.assert_accurate(last_column_doubled, softmax, (x,))
    message = str(failure.value)
    assert message.startswith("wrong: ")
    assert len(message.splitlines()) <= 10
    for part in ("output: 16 of 1600 elements, in [:, 99]", "the truth is", "the budget is", "run in float32"):
        assert part in message
    assert "<b>wrong: " in failure.value.args[0]._repr_html_()


def test_several_outputs_keywords_integers_and_strides():
    def reference(x, index, *, scale, mode):
        picked = x.index_select(0, index) * scale
        return picked.sum(1) if mode == "sum" else picked.mean(1), {"where": picked.argmax(1)}

    def candidate(x, index, **options):
        assert x.stride() == (2, 40)
        first, second = reference(x, index, **options)
        return first, {"where": second["where"] + 1}

    inputs, options = (torch.randn(9, 40).t()[::2], torch.tensor([3, 0, 19])), {"scale": 0.3, "mode": "mean"}
    result = lastbit.check(candidate, reference, inputs, kwargs=options)
    assert result.outputs == {"output_0": "sound", "output_1_where": "wrong"}


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,)])
def test_empty_and_zero_dimensional_tensors(shape):
    result = lastbit.check(torch.exp, torch.exp, (torch.randn(shape),), grad=True)
    assert (result.verdict, result.weak) == ("sound", 0 in shape)


def test_a_candidate_that_changes_its_inputs_affects_nothing(x):
    def destructive(x):
        result = eager_softmax(x)
        x.fill_(math.nan)
        return result

    original = x.clone()
    assert lastbit.check(destructive, softmax, (x,)).verdict == "rounded"
    assert lastbit.check(torch.relu_, torch.relu_, (x,)).verdict == "sound"
    assert torch.equal(x, original)


def test_a_candidate_that_reuses_its_buffer_is_judged_on_each_runs_own_output(x):
    buffers = {}

    def reusing(x):
        return buffers.setdefault(x.dtype, torch.empty_like(x)).copy_(eager_softmax(x))

    result = lastbit.check(reusing, softmax, (x,))
    assert (result.verdict, [finding.kind for finding in result.findings]) == ("rounded", ["rounded_intermediate"])


def test_a_wrong_shape_or_dtype_is_named(x):
    assert "shape [100, 16], not [16, 100]" in str(lastbit.check(lambda x: softmax(x).t(), softmax, (x,)))
    assert "dtype float32, not float16" in str(lastbit.check(lambda x: softmax(x.float()), softmax, (x,)))


def test_a_case_that_zeros_or_the_input_would_pass_is_weak(x):
    assert not lastbit.check(softmax, softmax, (x,)).weak
    assert lastbit.check(torch.relu, torch.relu, (x.abs(),)).weak
    assert lastbit.check(torch.relu, torch.relu, (-x.abs(),)).weak


def with_backward(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(*ctx.saved_tensors, grad)

    return Function.apply


def test_gradients_are_judged_under_both_upstreams(x):
    ignores_upstream = with_backward(torch.sin, lambda x, grad: x.cos())
    result = lastbit.check(ignores_upstream, torch.sin, (x,), grad=True)
    assert result.outputs == {"output": "sound", "grad_input_0": "wrong", "grad_input_0_ones": "sound"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_autograd_may_go_through_the_maximum_that_a_softmax_subtracts(dtype):
    def log_softmax(x):
        shifted = x - x.amax(-1, keepdim=True)
        return shifted - shifted.exp().sum(-1, keepdim=True).log()

    def logsumexp(x):
        return (x - x.amax(-1, keepdim=True)).exp().sum(-1).log() + x.amax(-1)

    def without_projection(x, grad):
        return softmax(x) * grad

    x = torch.randn(32, 1024).to(dtype)
    lastbit.assert_accurate(eager_softmax, softmax, (x,), grad=True)
    lastbit.assert_accurate(log_softmax, lambda x: x.log_softmax(-1), (x,), grad=True)
    lastbit.assert_accurate(logsumexp, lambda x: x.logsumexp(-1), (x[:, :300].abs(),), grad=True)
    assert lastbit.check(with_backward(softmax, without_projection), softmax, (x,), grad=True).verdict == "wrong"


def test_every_run_gets_the_callers_strides_and_offset():
    x, seen = torch.randn(8, 512).bfloat16().chunk(2, 1)[1], set()

    def unbiased_if_strided(x):
        seen.add((x.stride(), x.storage_offset()))
        return (x - x.mean(1, keepdim=True)) / (x.var(1, not x.is_contiguous(), keepdim=True) + 1e-5).sqrt()

    def ignoring_the_offset(x):
        return x.as_strided(x.shape, x.stride(), 0).relu()

    assert lastbit.check(unbiased_if_strided, lambda x: F.layer_norm(x, (256,)), (x,)).verdict == "wrong"
    # A failure is tried on a packed copy too.
    assert seen == {((512, 1), 256), ((256, 1), 0)}
    assert lastbit.check(ignoring_the_offset, torch.relu, (x,)).verdict == "wrong"


def test_a_sampled_truth_that_passes_through_float32_is_not_taken_for_exact():
    def rotate(x, angles):
        pairs = torch.view_as_complex(torch.from_numpy(x.numpy()).float().view(8, -1, 2))
        return torch.view_as_real(pairs * torch.polar(torch.ones(angles.shape), angles.float())).flatten(1).type_as(x)

    def in_float64(x, angles, stretch=1):
        (a, b), angles = x.double().view(8, -1, 2).unbind(-1), stretch * angles.double()
        turned = (a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos())
        return torch.stack(turned, -1).flatten(1).type_as(x)

    inputs = (torch.randn(8, 64), torch.randn(8, 32))
    result = lastbit.check(in_float64, rotate, inputs)
    assert (result.verdict, result.basis) == ("sound", "sampled")
    assert lastbit.check(lambda *inputs: in_float64(*inputs, 1.001), rotate, inputs).verdict == "wrong"


def test_a_modules_parameters_get_gradients():
    class Detached(torch.nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias.detach())

    reference, candidate = torch.nn.Linear(8, 4), Detached(8, 4)
    candidate.load_state_dict(reference.state_dict())
    outputs = lastbit.check(candidate, reference, (torch.randn(5, 8),), grad=True).outputs
    assert {name for name, verdict in outputs.items() if verdict != "sound"} == {"grad_bias", "grad_bias_ones"}
    with pytest.raises(ValueError, match="no parameter equal to the reference's"):
        lastbit.check(Detached(8, 4), reference, (torch.randn(5, 8),), grad=True)


def test_tied_maxima_may_share_a_gradient_in_any_way_that_sums_to_one():
    x = torch.randint(-2, 3, (8, 30)).float()

    def amax(x):
        return x.amax(1)

    each_gets_all = with_backward(amax, lambda x, grad: (x == x.amax(1, keepdim=True)) * grad[:, None])
    assert lastbit.check(lambda x: x.max(1).values, amax, (x,), grad=True)
    assert lastbit.check(each_gets_all, amax, (x,), grad=True).verdict == "wrong"
    assert lastbit.check(lambda x: 29 - x.flip(1).argmax(1), lambda x: x.argmax(1), (x,))


def test_ties_are_as_free_in_a_gradient_that_the_reference_returns():
    def pooling_gradient(x, grad):
        return torch.func.vjp(lambda x: F.max_pool2d(x, 3, 2, 1), x)[1](grad)[0]

    def by_columns(x, grad):
        return pooling_gradient(x.mT.contiguous().bfloat16(), grad.mT.contiguous().bfloat16()).mT.to(x.dtype)

    def each_gets_all(x, grad):
        windows = F.unfold(F.pad(x, (1, 1, 1, 1), value=-math.inf), 3, stride=2)
        return F.fold((windows == windows.amax(1, keepdim=True)) * grad.flatten(2), 12, 3, padding=1, stride=2)

    x, grad = (12 + 2 * torch.randn(12, 1, 12, 12)).bfloat16(), torch.randn(12, 1, 6, 6).bfloat16()
    assert (by_columns(x, grad) - pooling_gradient(x, grad)).abs().max() > 0.1
    lastbit.assert_accurate(by_columns, pooling_gradient, (x, grad))
    assert lastbit.check(each_gets_all, pooling_gradient, (x, grad)).verdict == "wrong"


def test_a_small_bug_is_not_taken_for_a_rounded_constant():
    def gradient(approximate):
        return lambda x, grad: torch.func.vjp(lambda x: F.gelu(x, approximate=approximate), x)[1](grad)[0]

    inputs = (torch.rand(4800).bfloat16(), torch.randn(4800).bfloat16())
    assert lastbit.check(in_float32(gradient("tanh")), gradient("none"), inputs).verdict == "wrong"


def test_tied_keys_may_route_either_way_unless_the_sort_is_stable():
    def marked(pick):
        return lambda x: torch.zeros_like(x).scatter(1, pick(x), 1.0)

    x = torch.randn(16, 64).round()
    top, first = marked(lambda x: x.topk(8)[1]), marked(lambda x: x.sort(descending=True, stable=True)[1][:, :8])
    last = marked(lambda x: x.sort(stable=True)[1][:, -8:])
    result = lastbit.check(last, top, (x,))
    assert (result.verdict, result.basis) == ("sound", "formula")
    assert not lastbit.check(last, first, (x,))
    assert not lastbit.check(marked(lambda x: x.topk(9)[1][:, 1:]), top, (torch.randn(16, 64),))


def test_dicts_are_matched_by_key(x):
    def reference(x):
        return {"a": x.sin(), "b": x.cos()}

    assert lastbit.check(lambda x: {"b": x.cos(), "a": x.sin()}, reference, (x,), grad=True)
    assert not lastbit.check(lambda x: {"b": x.sin(), "a": x.cos()}, reference, (x,))


def test_elements_that_no_budget_bounds_are_counted():
    def masked(x):
        return (x - 1e9 * torch.arange(4).eq(3)[:, None]).softmax(-1)

    assert "50 of 200 elements could not be judged" in lastbit.check(masked, masked, (torch.randn(4, 50),)).reason


def test_a_reference_that_overflows_in_float64_accuses_nobody():
    x = torch.tensor([1.0, 800])
    assert lastbit.check(F.softplus, lambda x: x.exp().log1p(), (x,)).verdict == "undecided"
    assert lastbit.check(lambda x: x.clamp(max=80).exp(), torch.exp, (x,)).verdict == "wrong"


def test_a_quantiser_with_the_wrong_scale_is_wrong():
    def quantiser(levels):
        return lambda x: (x / (x.abs().amax(-1, True) / levels)).round().clamp(-128, 127).to(torch.int8)

    assert lastbit.check(quantiser(128), quantiser(127), (torch.randn(16, 256),)).verdict == "wrong"


def test_a_built_in_operator_takes_numpy_numbers_and_names_what_it_does_not_take(x):
    assert lastbit.check(F.adaptive_avg_pool2d, "adaptive_avg_pool2d", (x[None], (np.int64(2), np.int64(3))))
    with pytest.raises(ValueError, match='no parameter "dtype"'):
        lastbit.check(torch.norm, "p_norm", (x,), kwargs={"dtype": torch.float32})


def test_nan_and_infinity_are_right_exactly_where_the_truth_has_them():
    x = torch.tensor([1.0, 12, math.inf, -math.inf, math.nan, 0.5]).half()
    assert lastbit.check(torch.exp, torch.exp, (x,)).verdict == "sound"
    for kept in ({"nan": 0, "posinf": math.inf}, {"nan": math.nan}):
        assert not lastbit.check(lambda x, kept=kept: x.exp().nan_to_num(**kept), torch.exp, (x,))


def truncating_matmul(a, b):
    """As a matrix unit adds: eight products at a time, into an accumulator that truncates."""
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for left, right in zip(a.double().split(8, 1), b.double().split(8), strict=True):
        wide = total + (left @ right).numpy()
        total = wide.astype(np.float32)
        total = np.where(np.abs(total) > np.abs(wide), np.nextafter(total, np.float32(0)), total)
    return torch.from_numpy(total).to(a.dtype)


def in_turn(x):
    return torch.from_numpy(np.array(x.numpy().cumsum(-1)[..., -1]))


def cut(x):
    """To bfloat16 by dropping bits."""
    return (x.float().view(torch.int32) & -0x10000).view(torch.float32)


def to_yuv(x):
    red, green, blue = x.unbind(-1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    return torch.stack([luma, 0.492 * (blue - luma), 0.877 * (red - luma)], -1)


RIGHT_KERNELS = {
    "flush to zero": (lambda x: x.sigmoid().where(x > -87.3, 0), torch.sigmoid, lambda: [torch.linspace(-110, 0, 999)]),
    "exp by exp2": (lambda x: (x * math.log2(math.e)).exp2(), torch.exp, lambda: [20 * torch.randn(9999).clamp(-4, 4)]),
    "truncating accumulator": (
        truncating_matmul,
        torch.matmul,
        lambda: [torch.rand(8, 16384).half(), torch.rand(16384, 8).half()],
    ),
    "sorted rows": (torch.matmul, torch.matmul, lambda: [torch.randn(16, 4096).sort().values, torch.ones(4096, 16)]),
    "constant terms": (in_turn, lambda x: x.sum(-1), lambda: [torch.full((2, 3000), 0.1)]),
    "a form that cancels more": (
        lambda a, b, t: a + t * (b - a),
        torch.lerp,
        lambda: list(torch.randn(3, 3000).half()),
    ),
    "a form that rounds more": (lambda a, b, t: (1 - t) * a + t * b, torch.lerp, lambda: list(torch.randn(3, 3000))),
    "a value that nudges do not move": (
        lambda x, g: (g.bfloat16() * x.bfloat16().sigmoid() * (1 + x.bfloat16())).to(x.dtype),
        lambda x, g: g * (x.sigmoid() + x * x.sigmoid()),
        lambda: [0.02 * torch.randn(4000).bfloat16(), torch.randn(4000).bfloat16()],
    ),
    "constants folded in 16 bits": (
        lambda p, g: (p.half() * torch.tensor(0.999).half() - 0.01 * g.half()).to(p.dtype),
        lambda p, g: p - 0.01 * (g + 0.1 * p),
        lambda: [(12 + 2 * torch.randn(4000)).half(), torch.randn(4000).half()],
    ),
    "a table of rounded weights": (
        lambda x: (x.half() @ to_yuv(torch.eye(3)).half()).to(x.dtype),
        to_yuv,
        lambda: [(12 + 2 * torch.randn(400, 3)).half()],
    ),
    "a form whose rounding sticks": (
        lambda x: (x.bfloat16() * (x.bfloat16() / 6 + 0.5).clamp(0, 1)).to(x.dtype),
        F.hardswish,
        lambda: [0.02 * torch.randn(4800).bfloat16()],
    ),
    "a rounded constant where the reference cancels exactly": (
        lambda x: (x.half() * (x.half() * torch.tensor(1 / 6).half() + 0.5).clamp(0, 1)).to(x.dtype),
        F.hardswish,
        lambda: [torch.cat([torch.randn(2000), torch.tensor([-2.992] * 3), torch.randn(2000)]).half()],
    ),
    "casts that drop bits": (
        lambda a, b: cut(cut(cut(a) * cut(b.float().sigmoid())) * 3).to(a.dtype),
        lambda a, b: a * b.sigmoid() * 3,
        lambda: list(torch.randn(2, 4000).bfloat16()),
    ),
    "mixed dtypes": (
        lambda x, w: x * w.half(),
        lambda x, w: (x * w).half(),
        lambda: [torch.randn(50, 64).half(), torch.randn(64)],
    ),
    "a kink after rounding": (
        lambda x, w: (F.linear(x, w) + 1).clamp(-0.5, 0.5),
        in_float32(lambda x, w: (F.linear(x, w) + 1).clamp(-0.5, 0.5)),
        lambda: [torch.randn(64, 64).bfloat16(), torch.randn(64, 64).bfloat16()],
    ),
}


@pytest.mark.parametrize("name", RIGHT_KERNELS)
def test_right_kernels_that_a_plain_budget_would_fail(name):
    candidate, reference, inputs = RIGHT_KERNELS[name]
    lastbit.assert_accurate(candidate, reference, inputs())


def test_a_float32_sum_that_stalls_is_not_rounding():
    x = torch.rand(1, 1 << 20)
    x[0, 0] = 1 << 24
    result = lastbit.check(in_turn, lambda x: x.sum(-1), (x,))
    assert (result.verdict, [finding.kind for finding in result.findings]) == ("lossy", ["narrow_accumulator"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_one_element_a_few_ulps_off_is_seen_in_a_large_case(dtype):
    x = torch.randn(5000, 1000).to(dtype)

    def off(x):
        y = x * x
        y[-1, -1] *= 1 + 8 * torch.finfo(dtype).eps
        return y

    assert lastbit.check(torch.square, torch.square, (x,)).verdict == "sound"
    assert lastbit.check(off, torch.square, (x,)).verdict != "sound"


def test_an_error_or_interrupt_in_the_candidate_reaches_the_caller(x):
    calls = itertools.count()

    def interrupted(x):
        if next(calls):
            raise KeyboardInterrupt
        return eager_softmax(x)

    with pytest.raises(KeyboardInterrupt):
        lastbit.check(interrupted, softmax, (x,))
    with pytest.raises(ZeroDivisionError):
        lastbit.check(lambda x: 1 // 0, softmax, (x,))
    with pytest.raises(ValueError, match="3 groups do not divide 100 channels"):
        lastbit.check(F.group_norm, "group_norm", (x, 3))
