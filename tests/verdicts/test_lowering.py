"""Formulas against PyTorch in float64, and PyTorch's own kernels against their formulas."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from operator_zoo import WITHOUT_GRADIENT, ZOO, arguments

import lastbit

# PyTorch itself computes part of these in float32 when it is given float64.
FLOAT32_INSIDE = {"hardsigmoid", "rotary", "trace", "avg_pool3d", "adaptive_avg_pool3d"}

# The square of a small norm underflows in float16, and the gradient is NaN where the truth is finite.
LOSSY_IN_PYTORCH = {("norm -1", torch.float16)}


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_pytorch_passes_on_a_formula(name, dtype):
    function, *specs = ZOO[name]
    if dtype == torch.float64 and name in FLOAT32_INSIDE:
        pytest.skip("PyTorch's float64 run is not float64")
    try:
        result = lastbit.check(function, function, arguments(specs, dtype), grad=name not in WITHOUT_GRADIENT)
    except RuntimeError as error:
        if torch.__version__ < "2.12" and dtype.itemsize == 2 and "not implemented for" in str(error):
            pytest.skip(f"this PyTorch has no such kernel: {error}")
        raise
    assert result.basis == "formula", result
    assert result.verdict == "lossy" if (name, dtype) in LOSSY_IN_PYTORCH else result.passed, result


@pytest.mark.parametrize("name", ZOO)
def test_one_spoilt_element_fails(name):
    function, *specs = ZOO[name]

    def spoilt(*tensors):
        result = function(*tensors)
        first, *others = result if isinstance(result, tuple) else (result,)
        flat = first.flatten().clone()
        last = flat[-1]
        flat[-1] = ~last if first.dtype == torch.bool else last + 3 + last.abs()
        return (flat.view(first.shape), *others)

    assert not lastbit.check(spoilt, function, arguments(specs, torch.float32))


def test_a_changed_closure_or_weight_leaves_no_stale_formula():
    x, scale, module = torch.randn(4, 8), torch.tensor(2.0), torch.nn.Linear(8, 8)

    def reference(x):
        return module(x) * scale

    before = reference(x).detach()
    assert lastbit.check(reference, reference, (x,))
    scale.fill_(3)
    torch.nn.init.normal_(module.weight)
    assert lastbit.check(reference, reference, (x,)).basis == "formula"
    assert not lastbit.check(lambda x: before, reference, (x,))


def test_the_trace_is_at_the_cases_dtype():
    x = 1e-3 * torch.randn(4, 64)

    def with_eps(eps):
        return lastbit.check(lambda x: F.rms_norm(x, (64,), eps=eps), lambda x: F.rms_norm(x, (64,)), (x,)).verdict

    assert (with_eps(torch.finfo(torch.float32).eps), with_eps(torch.finfo(torch.float64).eps)) == ("sound", "wrong")


def test_a_cast_in_the_reference_is_a_rounding_point_unless_it_is_all_that_it_does():
    x = torch.randn(1000)
    assert lastbit.check(lambda x: x.exp() * 3, lambda x: x.exp().half().float() * 3, (x,)).verdict == "sound"
    assert not lastbit.check(lambda x: x + 0, lambda x: x.half().float(), (x,))


@pytest.mark.parametrize(
    ("reference", "obstacle"),
    [
        (lambda x: torch.from_numpy(np.exp(x.numpy())), "numpy"),
        (lambda x: x / x.abs().max().item(), "reads a value"),
        (torch.linalg.matrix_exp, "linalg"),
        (lambda x: x.mode(0).indices.float() * x, "has no formula"),
    ],
)
def test_what_has_no_formula_is_judged_on_samples(reference, obstacle):
    x = torch.randn(8, 8)
    result = lastbit.check(reference, reference, (x,))
    assert (result.passed, result.basis, obstacle in str(result)) == (True, "sampled", True)
    assert lastbit.check(lambda x: reference(x) * 1.01, reference, (x,)).verdict == "wrong"


def test_a_sampled_budget_allows_error_where_the_reference_happens_to_have_none():
    def spectrum(x):
        return torch.view_as_real(torch.fft.rfft(x))

    def by_matmul(x):
        angles = -2 * torch.pi / 16 * torch.outer(torch.arange(16.0).double(), torch.arange(9.0).double())
        return torch.stack([x @ angles.cos().to(x.dtype), x @ angles.sin().to(x.dtype)], -1)

    lastbit.assert_accurate(by_matmul, spectrum, (torch.randn(6, 16),), grad=True)


def test_writing_to_an_empty_view():
    def written(x, part):
        y = x.clone()
        y[:, 2:6:2] = part
        return y

    assert lastbit.check(written, written, (torch.zeros(8, 6, 0), torch.zeros(8, 2, 0))).basis == "formula"


def test_a_random_reference_is_undecided():
    result = lastbit.check(F.dropout, F.dropout, (torch.randn(100),))
    assert (result.verdict, result.passed) == ("undecided", False)


@pytest.mark.parametrize("rows", [4, 5000])
def test_a_norms_statistics_have_the_dtype_that_the_real_call_gives_them(rows):
    def batch_norm(x):
        return torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)

    result = lastbit.check(batch_norm, batch_norm, (torch.randn(rows, 8, 8).bfloat16(),))
    assert (result.passed, result.basis) == (True, "formula"), result
