import math

import numpy as np
import pytest
import torch

import lastbit


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[1::3, 5:40]], ids=["dense", "t", "slice"])
def test_figures_agree_with_numpy(dtype, view):
    expected = torch.randn(301, 523)
    actual = expected + 0.01 * torch.randn_like(expected) * (torch.rand_like(expected) < 0.5)
    actual[:, ::7] = expected[:, ::7] = math.inf
    actual[:, 1::11] = expected[:, 1::11] = math.nan
    actual, expected = view(actual.to(dtype)), view(expected.to(dtype))
    metrics = lastbit.compare(actual, expected)

    finite = expected.isfinite().numpy()
    a, g = (x.double().numpy()[finite] for x in (actual, expected))
    error = np.abs(a - g)
    ulp = 2.0 ** np.floor(np.log2(np.maximum(np.abs(g), torch.finfo(dtype).tiny))) * torch.finfo(dtype).eps
    figures = {
        "max_abs_diff": error.max(),
        "mean_abs_diff": error.mean(),
        "max_rel_diff": (error / (np.abs(g) + 1e-7)).max(),
        "mere": (error / (np.abs(g) + 1e-7)).mean(),
        "max_ulp_diff": (error / ulp).max(),
        "rmse": np.sqrt((error**2).mean()),
        "cosine": a @ g / np.linalg.norm(a) / np.linalg.norm(g),
        "bit_equal_ratio": 1 - (a != g).sum() / finite.size,
    }
    assert {name: getattr(metrics, name) for name in figures} == pytest.approx(figures, rel=1e-5)
    assert (metrics.finite_count, metrics.total_elements) == (finite.sum(), finite.size)
    assert (metrics.nan_mismatches, metrics.inf_mismatches) == (0, 0)
    assert abs(actual[metrics.worst_index].item() - expected[metrics.worst_index].item()) == pytest.approx(error.max())


def test_a_nan_or_infinity_mismatch_is_the_worst_element():
    expected = torch.randn(100_000)
    actual = expected + 1e-6
    actual[[70_000, 80_000, 90_000]] = torch.tensor([math.nan, math.inf, -math.inf])
    expected[90_000] = math.inf
    metrics = lastbit.compare(actual, expected)
    assert (metrics.passed, metrics.nan_mismatches, metrics.inf_mismatches) == (False, 1, 2)
    assert metrics.worst_index == (70_000,)


def test_integers_are_exact_beyond_float64():
    expected = np.array([2**60, 5])
    assert lastbit.compare(expected.copy(), expected).passed
    assert not lastbit.compare(expected + np.array([1, 0]), expected).passed


def test_empty_zero_dimensional_and_mixed_tensors():
    assert lastbit.compare(torch.empty(0, 3), torch.empty(0, 3)).total_elements == 0
    assert lastbit.compare(torch.tensor(1.5).half(), np.array(1.25)).max_abs_diff == 0.25
    assert lastbit.compare(np.arange(9.0)[::-1], torch.arange(9.0).flip(0)).max_abs_diff == 0
    with pytest.raises(ValueError, match=r"\[2, 3\].*\[3, 2\]"):
        lastbit.compare(torch.ones(2, 3), torch.ones(3, 2))
