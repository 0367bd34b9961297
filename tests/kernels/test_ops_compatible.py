"""The compatible mode on the CPU, against the PyTorch that is installed."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator

import pytest
import torch
import torch.nn.functional as F
from kernel_support import HALVES, Dims, assert_same_bits, every_value, randn, same_bits, torch_gradient

from lastbit import ops

pytestmark = [
    pytest.mark.skipif(not torch.__version__.startswith("2.12."), reason="the mode follows PyTorch 2.12"),
    pytest.mark.parametrize("dtype", HALVES, ids=str),
]

IDENTICAL_POWERS = (1, 1.5, 2, 3, 4, 5, math.inf, -math.inf)
OTHER_POWERS = (-3, -2, -1.0001, -1, -0.5, 0.3, 0.5, 0.999, 1.001, 1.2, 1.9, 2.3, 2.5, 3.001, 4.001, 7)


def p_norm_inputs(dtype: torch.dtype) -> Iterator[tuple[torch.Tensor, Dims, bool]]:
    for dim in (0, 1, -1, (0, 2), (1, 2), None):
        for x in (randn((5, 7, 131), dtype), randn((131, 5, 7), dtype, 100).permute(1, 2, 0)):
            yield x, dim, dim in (1, (0, 2))
    sparse = randn((33, 65), dtype) * (torch.rand(33, 65) < 0.5)
    sparse[3], sparse[:, 4] = 0, -0.0
    special = randn((33, 65), dtype)
    special[0, 0], special[1, 1], special[2, 2] = math.inf, -math.inf, math.nan
    # These have more ties than the dtype can count.
    ties = torch.randint(-2, 3, (3, 7001)).to(dtype)
    for x in (sparse, special, ties, randn((33, 65), dtype, 1e4), randn((33, 65), dtype, 1e-6)):
        for dim in (0, 1, None):
            yield x, dim, False
    yield randn((300, 301), dtype), 0, False
    yield randn((4, 33, 130), dtype)[::2, :, 1::2], 1, False


def p_norm_gradients(
    x: torch.Tensor, p: float, dim: Dims, keepdim: bool, compatible: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    norm = torch.linalg.vector_norm(x, p, dim, keepdim)
    grad = randn(norm.shape, x.dtype)
    expected = torch_gradient(torch.linalg.vector_norm, x, grad, p, dim, keepdim)
    return ops.p_norm_backward(grad, x, norm, p, dim, keepdim, compatible), expected


@pytest.mark.parametrize("p", IDENTICAL_POWERS)
def test_p_norm_backward_has_identical_bits(dtype: torch.dtype, p: float) -> None:
    for x, dim, keepdim in [*p_norm_inputs(dtype), (every_value(dtype)[:, None], 1, False)]:
        assert_same_bits(*p_norm_gradients(x, p, dim, keepdim, True), (x.shape, dim))


@pytest.mark.parametrize("p", OTHER_POWERS)
def test_p_norm_backward_differs_only_where_pow_is_inexact(dtype: torch.dtype, p: float) -> None:
    inputs = [*p_norm_inputs(dtype), (every_value(dtype)[:, None], 1, False)]
    equal = torch.cat([same_bits(*p_norm_gradients(x, p, *how, True)).flatten() for x, *how in inputs])
    assert equal.double().mean() >= 0.999


@pytest.mark.parametrize("p", [-1, 0.5, 1.5, 2, 2.3, 3])
def test_the_default_mode_rounds_elsewhere(dtype: torch.dtype, p: float) -> None:
    assert same_bits(*p_norm_gradients(randn((64, 64), dtype), p, 1, False, False)).double().mean() < 0.9


def test_only_the_compatible_mode_overflows_like_pytorch(dtype: torch.dtype) -> None:
    x = randn((8, 512), dtype, torch.finfo(dtype).max ** 0.5)
    compatible, expected = p_norm_gradients(x, 3, 1, False, True)
    assert_same_bits(compatible, expected)
    assert ((expected == 0) | expected.isnan()).all()
    accurate, _ = p_norm_gradients(x, 3, 1, False, False)
    assert accurate.isfinite().all() and (accurate != 0).double().mean() > 0.9


def poolings() -> Iterator[tuple[tuple[int, ...], tuple[int, int]]]:
    draw = random.Random(0).randint
    for _ in range(60):
        yield (draw(1, 3), draw(1, 40), draw(1, 20), draw(1, 20)), (draw(1, 24), draw(1, 24))
    yield from [((2, 3, 7, 7), (2, 5)), ((5, 7, 9), (3, 4)), ((2, 3, 37, 41), (1, 1)), ((2, 3, 1, 1), (40, 40))]
    # The extents of these windows are not bfloat16 numbers.
    yield from [((1, 2, 601, 3), (2, 2)), ((1, 2, 3, 4103), (1, 2))]


@pytest.mark.parametrize("scale", [1, 1e-6, 2e4])
def test_contiguous_pooling_has_identical_bits(dtype: torch.dtype, scale: float) -> None:
    for shape, size in poolings():
        x = randn(shape, dtype, scale)
        pooled = F.adaptive_avg_pool2d(x, size)
        if size != (1, 1):
            assert_same_bits(ops.adaptive_avg_pool2d(x, size, True), pooled, (shape, size))
        grad = randn(pooled.shape, dtype, scale) * (torch.rand(pooled.shape) < 0.9)
        expected = torch_gradient(F.adaptive_avg_pool2d, x, grad, size)
        assert_same_bits(ops.adaptive_avg_pool2d_backward(grad, x, True), expected, (shape, size))


def test_channels_last_pooling_has_identical_bits_on_whole_vectors(dtype: torch.dtype) -> None:
    for image, size in itertools.product([(7, 7), (10, 3), (41, 39)], [(2, 5), (1, 1), (12, 4), (2, 2)]):
        x = randn((2, 64, *image), dtype).contiguous(memory_format=torch.channels_last)
        pooled = F.adaptive_avg_pool2d(x, size)
        if size != (1, 1):
            assert_same_bits(ops.adaptive_avg_pool2d(x, size, True), pooled, (image, size))
        grad = torch.randn_like(pooled)
        expected = torch_gradient(F.adaptive_avg_pool2d, x, grad, size)
        assert_same_bits(ops.adaptive_avg_pool2d_backward(grad, x, True), expected, (image, size))


def test_the_default_pooling_gradient_rounds_elsewhere(dtype: torch.dtype) -> None:
    x, grad = randn((4, 8, 7, 7), dtype), randn((4, 8, 3, 5), dtype)
    expected = torch_gradient(F.adaptive_avg_pool2d, x, grad, (3, 5))
    assert same_bits(ops.adaptive_avg_pool2d_backward(grad, x), expected).double().mean() < 0.9
