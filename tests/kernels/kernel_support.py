"""What the kernel tests share: inputs, comparisons, and exact results in extended precision."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytest
import torch

HALVES = (torch.float16, torch.bfloat16)
DTYPES = (*HALVES, torch.float32, torch.float64)
LAYOUTS = (torch.contiguous_format, torch.channels_last)

Array = np.ndarray[Any, Any]
Dims = int | tuple[int, ...] | None
# Calls an operator on some device, with CPU tensors in and out.
Run = Callable[..., Any]

needs_long_double = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="needs an extended long double")


def randn(shape: Sequence[int], dtype: torch.dtype, scale: float = 1.0, mean: float = 0.0) -> torch.Tensor:
    return (torch.randn(tuple(shape), dtype=torch.float64) * scale + mean).to(dtype)


def every_value(dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)


def same_bits(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The signs of zeros count. The payloads of NaNs do not."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return (actual == expected) & (actual.signbit() == expected.signbit()) | actual.isnan() & expected.isnan()


def assert_same_bits(actual: torch.Tensor, expected: torch.Tensor, context: object = "") -> None:
    differ = ~same_bits(actual, expected)
    assert not differ.any(), f"{context}: {int(differ.sum())} differ: {actual[differ][:4]} for {expected[differ][:4]}"


def extended(tensor: torch.Tensor) -> Array:
    return tensor.detach().double().numpy().astype(np.longdouble)


def assert_rounded_once(
    actual: torch.Tensor, exact: Array, roundings: float, size: Any = None, context: object = ""
) -> None:
    """`actual` is the rounding of a value that is within `roundings` wide roundings of `exact`.

    Where terms cancel, `size` is their magnitude. Infinities and NaNs must be where `exact`, rounded, has them.
    """
    info, exact = torch.finfo(actual.dtype), np.asarray(exact)
    assert actual.shape == exact.shape, context
    wide_roundoff = 2.0 ** (-24 if actual.dtype in HALVES else -53)
    # float32 is computed in float64, but only to 8 more bits than it keeps.
    wide_roundoff = 2.0**-32 if actual.dtype == torch.float32 else wide_roundoff
    got = extended(actual)
    with np.errstate(all="ignore"):
        half_ulp = np.exp2(np.floor(np.log2(np.maximum(abs(exact), info.smallest_normal)))) * info.eps / 2
        allowed = half_ulp + roundings * wide_roundoff * (abs(exact) if size is None else size)
        overflowed = np.isinf(got) & (np.sign(got) == np.sign(exact)) & (abs(exact) + allowed > info.max)
        right = np.isfinite(exact) & (abs(got - exact) <= allowed) | overflowed | np.isnan(got) & np.isnan(exact)
    assert right.all(), f"{context}: {(~right).sum()} are off: {got[~right][:4]} for {exact[~right][:4]}"


def exact_p_norm(x: Array, p: float, dim: Dims) -> Array:
    """With the reduced axes kept."""
    if p == 0:
        return np.asarray((x != 0).sum(dim, keepdims=True), dtype=x.dtype)
    extreme = (np.max if p > 0 else np.min)(abs(x), dim, keepdims=True)
    if math.isinf(p):
        return np.asarray(extreme)
    return np.asarray(extreme * ((abs(x) / extreme) ** p).sum(dim, keepdims=True) ** (1 / np.longdouble(p)))


def exact_p_norm_slope(x: Array, p: float, dim: Dims) -> Array:
    norm = exact_p_norm(x, p, dim)
    if math.isinf(p):
        return np.asarray(np.sign(x) * (abs(x) == norm) / (abs(x) == norm).sum(dim, keepdims=True))
    return np.asarray(np.sign(x) * (abs(x) / norm) ** (p - 1) * (p != 0))


def windows(inputs: int, outputs: int) -> list[slice]:
    return [slice(k * inputs // outputs, -(-(k + 1) * inputs // outputs)) for k in range(outputs)]


def averaging_matrix(inputs: int, outputs: int) -> Array:
    matrix = np.zeros((outputs, inputs), np.longdouble)
    for row, window in zip(matrix, windows(inputs, outputs), strict=True):
        row[window] = 1 / np.longdouble(window.stop - window.start)
    return matrix


def torch_gradient(
    function: Callable[..., torch.Tensor], x: torch.Tensor, grad: torch.Tensor, *arguments: Any
) -> torch.Tensor:
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(function(leaf, *arguments), leaf, grad)[0]
