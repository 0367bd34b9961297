"""The default mode, on every device, against the definitions evaluated in extended precision."""

from __future__ import annotations

import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kernel_support import (
    DTYPES,
    LAYOUTS,
    Dims,
    Run,
    assert_rounded_once,
    averaging_matrix,
    exact_p_norm,
    exact_p_norm_slope,
    extended,
    needs_long_double,
    randn,
    torch_gradient,
)

from lastbit import ops

pytestmark = [needs_long_double, pytest.mark.parametrize("dtype", DTYPES, ids=str)]

POWERS = (0, 1, 2, math.inf, -math.inf, -2.5, -1, 0.3, 0.5, 1.5, 2.3, 3, 8, 40)
POOLING_ROUNDINGS = 8


def check_p_norm(run: Run, x: torch.Tensor, p: float, dim: Dims, grad_scale: float = 1.0) -> None:
    context = (tuple(x.shape), p, dim)
    # A power multiplies the error of its base by its exponent, and the root has exponent 1/p.
    gain = 1 if p == 0 or math.isinf(p) else 1 + abs(p) + 1 / abs(p)
    norm = run(ops.p_norm, x, p, dim, True)
    assert_rounded_once(norm, exact_p_norm(extended(x), p, dim), 4 * gain, context=context)
    grad = randn(norm.shape, x.dtype, grad_scale)
    gradient = run(ops.p_norm_backward, grad, x, norm, p, dim, True)
    assert_rounded_once(gradient, extended(grad) * exact_p_norm_slope(extended(x), p, dim), 6 * gain, context=context)


def nonzero(x: torch.Tensor) -> torch.Tensor:
    return x.masked_fill(x == 0, 1)


def test_p_norm_over_every_set_of_axes(run: Run, dtype: torch.dtype) -> None:
    x = nonzero(randn((3, 5, 2, 37), dtype))
    subsets = [dims for count in range(1, 5) for dims in itertools.combinations(range(4), count)]
    for p, dim in itertools.product(POWERS, subsets):
        check_p_norm(run, x if sum(dim) % 2 else x.permute(2, 3, 0, 1), p, dim)


@pytest.mark.parametrize(
    ("shape", "dim"), [((70001,), None), ((1500, 47), 1), ((1500, 47), 0), ((9, 8200), 0), ((3, 150, 5, 33), (1, 3))]
)
def test_p_norm_that_is_split_into_tasks(run: Run, dtype: torch.dtype, shape: tuple[int, ...], dim: Dims) -> None:
    x = nonzero(randn(shape, dtype, 0.01))
    for p in (2, 3, -math.inf):
        check_p_norm(run, x, p, dim)


def test_p_norm_keeps_the_whole_range(run: Run, dtype: torch.dtype) -> None:
    info = torch.finfo(dtype)
    scales = (info.smallest_normal / 16, info.smallest_normal**0.6, 1, info.max**0.6, info.max / 8)
    rows = torch.stack([randn((19,), dtype, scale) for scale in scales])
    x = rows.masked_fill(rows == 0, info.smallest_normal)
    for p, dim in itertools.product(POWERS, (1, 0) if dtype != torch.float64 else (1,)):
        for grad_scale in (1, info.max / 8, info.smallest_normal):
            if dtype != torch.float64 or grad_scale == 1:
                check_p_norm(run, x, p, dim, grad_scale)


def test_p_stays_a_double(run: Run, dtype: torch.dtype) -> None:
    x = nonzero(randn((40, 50), dtype))
    for p in (2 + 1e-9, 1 - 1e-9, 2.3004):
        check_p_norm(run, x, p, 1)
    for p in (1e30, 1e300, -1e300):
        assert torch.equal(run(ops.p_norm, x, p, 1), (x.abs().amax if p > 0 else x.abs().amin)(1))


def test_p_norm_treats_zeros_infinities_and_nans_like_pytorch(run: Run, dtype: torch.dtype) -> None:
    nan, inf = math.nan, math.inf
    rows = torch.tensor([[0, -0.0, 0], [1, nan, -2], [inf, -1, 0], [0, -2, 2], [-inf, inf, inf], [inf, 3, -4]]).double()
    for p, (x, dim) in itertools.product(POWERS[1:], [(rows, 1), (rows.T.contiguous(), 0)]):
        expected, grad = torch.linalg.vector_norm(x, p, dim), -torch.ones(6).double()
        norm = run(ops.p_norm, x.to(dtype), p, dim)
        torch.testing.assert_close(norm, expected.to(dtype), equal_nan=True)
        gradient = run(ops.p_norm_backward, grad.to(dtype), x.to(dtype), norm, p, dim)
        expected = torch_gradient(torch.linalg.vector_norm, x, grad, p, dim)
        torch.testing.assert_close(gradient, expected.to(dtype), equal_nan=True)


def check_pooling(run: Run, x: torch.Tensor, size: tuple[int, int], grad_scale: float = 1.0) -> None:
    context = (tuple(x.shape), x.stride(), size)
    rows, columns = averaging_matrix(x.shape[-2], size[0]), averaging_matrix(x.shape[-1], size[1])
    pooled, values = run(ops.adaptive_avg_pool2d, x, size), extended(x)
    assert_rounded_once(pooled, rows @ values @ columns.T, POOLING_ROUNDINGS, rows @ abs(values) @ columns.T, context)
    grad = torch.empty_like(pooled).copy_(randn(pooled.shape, x.dtype).clamp(-1, 1) * grad_scale)
    gradient, values = run(ops.adaptive_avg_pool2d_backward, grad, x), extended(grad)
    assert_rounded_once(gradient, rows.T @ values @ columns, POOLING_ROUNDINGS, rows.T @ abs(values) @ columns, context)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_pooling(run: Run, dtype: torch.dtype, layout: torch.memory_format) -> None:
    draw = random.Random(0).randint
    cases = [((draw(1, 3), draw(1, 70), draw(1, 12), draw(1, 12)), (draw(1, 14), draw(1, 14))) for _ in range(25)]
    cases += [
        ((2, 35, 40, 41), (3, 2)),
        ((1, 2, 150, 300), (1, 1)),
        ((1, 3, 2, 3), (50, 70)),
        ((3, 2, 90, 280), (31, 9)),
    ]
    cases += [((1, 1, 33, 33), (7, 7)), ((70, 40, 7, 7), (2, 5)), ((2, 96, 30, 30), (1, 1)), ((1, 2, 5, 6), (5, 6))]
    for shape, size in cases:
        check_pooling(run, randn(shape, dtype, mean=1).contiguous(memory_format=layout), size)
    check_pooling(run, randn((5, 7, 9), dtype), (3, 4))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_pooling_does_not_overflow_on_the_way(run: Run, dtype: torch.dtype, layout: torch.memory_format) -> None:
    largest = torch.finfo(dtype).max
    x = (randn((2, 3, 20, 21), dtype).clamp(-1, 1) * largest).contiguous(memory_format=layout)
    for size in ((1, 1), (1, 2), (6, 4), (45, 50)):
        check_pooling(run, x, size, largest / 2)


def test_pooling_keeps_infinities_and_nans_in_their_windows(run: Run, dtype: torch.dtype) -> None:
    x = randn((1, 3, 40, 40), dtype)
    x[0, 0, 0, 0], x[0, 1, 39, 39], x[0, 2, 0, 0], x[0, 2, 0, 1] = math.inf, math.nan, math.inf, -math.inf
    for size, layout in itertools.product((1, 2, 9), LAYOUTS):
        pooled = run(ops.adaptive_avg_pool2d, x.contiguous(memory_format=layout), size)
        torch.testing.assert_close(pooled, F.adaptive_avg_pool2d(x.double(), size).to(dtype), equal_nan=True)


def test_a_long_window_loses_no_digits(run: Run, dtype: torch.dtype) -> None:
    x = torch.full((1, 1, 1, 600_000), 0.1, dtype=dtype)
    for size, line in itertools.product((1, 2), (x, x.mT)):
        exact = extended(x[:, :, :1, :1].expand(1, 1, size, size))
        assert_rounded_once(run(ops.adaptive_avg_pool2d, line, size), exact, POOLING_ROUNDINGS)


def test_the_pooling_gradient_sums_to_the_upstream_gradient(run: Run, dtype: torch.dtype) -> None:
    draw = random.Random(1).randint
    sizes = [((7, 7), (2, 5))] + [((draw(1, 30), draw(1, 30)), (draw(1, 30), draw(1, 30))) for _ in range(40)]
    for (image, size), layout in itertools.product(sizes, LAYOUTS):
        x, grad = torch.empty(2, 3, *image, dtype=dtype, memory_format=layout), randn((2, 3, *size), dtype, 0.2, 1)
        total = extended(run(ops.adaptive_avg_pool2d_backward, grad, x)).sum((2, 3))
        np.testing.assert_allclose(total, extended(grad).sum((2, 3)), rtol=2 * torch.finfo(dtype).eps)


def check_group_norm(
    run: Run, x: torch.Tensor, groups: int, affine: bool, eps: float = 1e-5, grad_scale: float = 1.0
) -> None:
    context, channels = (tuple(x.shape), x.stride(), groups), x.shape[1]
    weight, bias = (randn((channels,), x.dtype) if affine else None for _ in range(2))
    grad = torch.empty_like(x).copy_(randn(x.shape, x.dtype, grad_scale))

    # The axes are sample, group, channel in the group, and pixel.
    split = (len(x), groups, channels // groups, -1)
    values, g = extended(x).reshape(split), extended(grad).reshape(split)
    w, b = (
        np.longdouble(absent) if t is None else extended(t).reshape(split[1:]) for t, absent in [(weight, 1), (bias, 0)]
    )

    def mean(terms: np.ndarray) -> np.ndarray:
        return np.asarray(terms.mean((2, 3), keepdims=True))

    shifted = values - values[:, :, :1, :1]
    rstd = 1 / np.sqrt(mean((shifted - mean(shifted)) ** 2) + eps)
    normalised = (shifted - mean(shifted)) * rstd
    # The mean is known to some roundings of the deviation, however large the mean itself is.
    reach = abs(normalised) + 1

    y = run(ops.group_norm, x, groups, weight, bias, eps)
    assert_rounded_once(y.reshape(split), normalised * w + b, 8, reach * abs(w) + abs(b), context)
    of_x, of_weight, of_bias = run(ops.group_norm_backward, grad, x, groups, weight, eps)
    exact = rstd * (g * w - mean(g * w) - normalised * mean(g * w * normalised))
    assert_rounded_once(of_x.reshape(split), exact, 8, rstd * (abs(g * w) + reach * mean(abs(g * w) * reach)), context)
    assert_rounded_once(
        of_weight, (g * normalised).sum((0, 3)).ravel(), 8, (abs(g) * reach).sum((0, 3)).ravel(), context
    )
    assert_rounded_once(of_bias, g.sum((0, 3)).ravel(), 8, abs(g).sum((0, 3)).ravel(), context)


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((3, 6, 5, 7), 3),
        ((2, 70, 3), 7),
        ((5, 12), 2),
        ((2, 4, 2, 3, 5), 4),
        ((1, 3584, 4, 4), 1),
        ((3, 6, 110, 110), 2),
    ],
)
def test_group_norm(run: Run, dtype: torch.dtype, shape: tuple[int, ...], groups: int) -> None:
    x = randn(shape, dtype, 2, 1)
    check_group_norm(run, x, groups, affine=True)
    check_group_norm(run, channels_last(x), groups, affine=len(shape) == 4)


def test_group_norm_is_stable_at_any_mean_and_scale(run: Run, dtype: torch.dtype) -> None:
    info = torch.finfo(dtype)
    draws = [(1.8, -90.9, 1e-5), (1, 0.25 / info.eps, 1e-5), (0, 777, 1e-5), (0, info.max, 1e-5), (0, 0, 1e-5)]
    draws += [(info.max / 8, 0, 1e-5), (info.max * info.eps, info.max / 2, 1e-5), (info.smallest_normal * 4, 0, 0)]
    for (scale, mean, eps), arrange in itertools.product(draws, (torch.Tensor.contiguous, channels_last)):
        check_group_norm(run, arrange(randn((2, 6, 9, 11), dtype, scale, mean)), 2, True, eps)


def test_group_norm_takes_a_huge_gradient(run: Run, dtype: torch.dtype) -> None:
    check_group_norm(run, randn((2, 6, 99), dtype, 1000), 2, True, grad_scale=min(torch.finfo(dtype).max / 8, 1e300))
