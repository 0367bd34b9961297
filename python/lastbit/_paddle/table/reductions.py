"""Reductions, scans, statistics and norms."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import torch

from lastbit._paddle.row import Function, Row, cast, dtype_of, floating, listed, require
from lastbit._paddle.values import Slot, filled, finite, numbers


def axes_of(x: Any, axis: Any) -> list[int]:
    """No axes means all of them."""
    return (listed(axis) if axis is not None else []) or list(range(x.ndim))


def over(function: Function, x: Any, axis: Any, keepdim: bool) -> Any:
    """Reduces any axes with a function that reduces the last."""
    axes = axes_of(x, axis) if x.ndim else []
    moved = x.movedim(axes, list(range(x.ndim - len(axes), x.ndim)))
    kept = moved.shape[: x.ndim - len(axes)]
    result = function(moved.reshape(*kept, math.prod(moved.shape[len(kept) :])))
    reduced = [axis % x.ndim for axis in axes]
    return result.reshape([1 if nth in reduced else n for nth, n in enumerate(x.shape)]) if keepdim else result


def reduction(function: Function) -> Row:
    return Row(lambda x, axis, keepdim: function(x, axes_of(x, axis), keepdim))


class Extreme(torch.autograd.Function):
    """Paddle documents that `max` and `min`, unlike `amax` and `amin`, give each tie the whole gradient."""

    @staticmethod
    def forward(context: Any, x: Any, function: Function) -> Any:
        result = function(x, -1)
        context.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        x, result = context.saved_tensors
        return torch.where(x == result.unsqueeze(-1), gradients[0].unsqueeze(-1), 0), None


def extreme(function: Function) -> Row:
    apply: Function = Extreme.apply
    return Row(lambda x, axis, keepdim: over(lambda rows: apply(rows, function), x, axis, keepdim))


def summed(function: Function) -> Row:
    return Row(lambda x, axis, dtype, keepdim: function(x, axes_of(x, axis), keepdim, dtype=dtype_of(dtype)))


def mean(x: Any, axis: Any, keepdim: bool, dtype: Any) -> Any:
    x = cast(x, dtype)
    require(x.is_floating_point(), "an integer tensor")
    return x.mean(axes_of(x, axis), keepdim)


def prod(x: Any, axis: Any, keepdim: bool, dtype: Any) -> Any:
    x = cast(x, dtype)
    return over(lambda rows: rows.prod(-1, dtype=x.dtype), x, axis, keepdim)


def var(x: Any, axis: Any, unbiased: bool | None, keepdim: bool, correction: float) -> Any:
    return x.var(axes_of(x, axis), correction=correction if unbiased is None else int(unbiased), keepdim=keepdim)


def scan(function: Function, x: Any, axis: Any) -> Any:
    return function(x.flatten(), 0) if axis is None else function(x, axis)


def cumsum(x: Any, axis: Any, dtype: Any) -> Any:
    return scan(lambda x, axis: x.cumsum(axis, dtype=dtype_of(dtype)), x, axis)


def cumprod(x: Any, dim: Any, dtype: Any) -> Any:
    return scan(lambda x, axis: x.cumprod(axis, dtype=dtype_of(dtype, x.dtype)), x, dim)


def logcumsumexp(x: Any, axis: int) -> Any:
    """Step by step, as kernels do it, so that the budget holds each step's rounding."""
    rows = torch.atleast_1d(x).unbind(axis)
    require(0 < len(rows) <= 128, "an empty axis, or one of more than 128 elements")
    return torch.stack(list(itertools.accumulate(rows, torch.logaddexp)), axis).reshape(x.shape)


def trapezoid(function: Function) -> Row:
    def reference(y: Any, x: Any, dx: Any, axis: int) -> Any:
        require(not torch.is_tensor(dx), "a tensor for dx")
        return function(y, dx=1 if dx is None else dx, dim=axis) if x is None else function(y, x, dim=axis)

    return Row(reference)


def vector_norm(x: Any, p: float, axis: Any, keepdim: bool, dtype: Any = None) -> Any:
    return torch.linalg.vector_norm(cast(x, dtype), p, axes_of(x, axis), keepdim)


def matrix_norm(x: Any, p: Any, axis: Any, keepdim: bool) -> Any:
    return torch.linalg.matrix_norm(x, p, axis, keepdim)


def norm(x: Any, p: Any, axis: Any, keepdim: bool, dtype: Any) -> Any:
    if p == "nuc" or (axis is not None and len(listed(axis)) == 2):
        return matrix_norm(cast(x, dtype), 2 if p is None else p, axes_of(x, axis), keepdim)
    return vector_norm(x, 2 if p in (None, "fro") else p, axis, keepdim, dtype)


def renorm(x: Any, p: float, axis: int, max_norm: float) -> Any:
    require(x.ndim > 1, "a vector")
    norms = torch.linalg.vector_norm(x, p, [other for other in range(x.ndim) if other != axis % x.ndim], True)
    return x * (max_norm / norms).clamp(max=1)


def segments(reduce: str) -> Row:
    def reference(data: Any, segment_ids: list[int]) -> Any:
        require(data.is_floating_point() or reduce != "mean", "an integer tensor")
        parts = data.split(np.bincount(segment_ids).tolist())
        zeros = data.new_zeros(data.shape[1:])
        return torch.stack([getattr(part, reduce)(0).to(data.dtype) if len(part) else zeros for part in parts])

    return Row(reference, segment_ids=numbers(lambda call, count: np.sort(call.random.integers(0, 6, count))))


def factors(slot: Slot, call: Any) -> Any:
    """A long product of normal values underflows, and one of digits overflows."""
    values = slot.values()
    if slot.size <= 8:
        return values
    if slot.is_float:
        return np.copysign(np.exp(values / np.sqrt(slot.size)), values)
    return np.where(slot.random.random(slot.shape) < 4 / slot.size, 2, 1)


ROWS = {
    "sum": summed(torch.sum),
    "nansum": summed(torch.nansum),
    "mean": Row(mean),
    "nanmean": reduction(torch.nanmean),
    "prod": Row(prod, x=filled(factors)),
    "max": extreme(torch.amax),
    "min": extreme(torch.amin),
    "amax": reduction(torch.amax),
    "amin": reduction(torch.amin),
    "all": reduction(lambda x, axes, keepdim: x.bool().all(axes, keepdim)),
    "any": reduction(lambda x, axes, keepdim: x.bool().any(axes, keepdim)),
    "count_nonzero": reduction(lambda x, axes, keepdim: (x != 0).sum(axes, keepdim)),
    "logsumexp": Row(lambda x, axis, keepdim: over(lambda rows: rows.logsumexp(-1), x, axis, keepdim)),
    "var": Row(var),
    "std": Row(lambda x, axis, unbiased, keepdim: x.std(axes_of(x, axis), unbiased, keepdim)),
    "trace": Row(lambda x, offset, axis1, axis2: x.diagonal(offset, axis1, axis2).sum(-1, dtype=x.dtype)),
    "cumsum": Row(cumsum),
    "cumprod": Row(cumprod, x=filled(factors)),
    "logcumsumexp": Row(lambda x, axis, dtype: scan(logcumsumexp, cast(x, dtype), axis)),
    "diff": Row(lambda x, n, axis, prepend, append: torch.diff(x, n, axis, prepend, append)),
    "trapezoid": trapezoid(torch.trapezoid),
    "cumulative_trapezoid": trapezoid(torch.cumulative_trapezoid),
    "linalg.vector_norm": Row(vector_norm),
    "linalg.matrix_norm": Row(matrix_norm),
    "linalg.norm": Row(norm),
    "dist": Row(lambda x, y, p: torch.linalg.vector_norm(floating(x - y), p)),
    "renorm": Row(renorm, x=finite),
    **{
        f"{namespace}.segment_{name}": segments(reduce)
        for name, reduce in {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}.items()
        for namespace in ("geometric", "incubate")
    },
}
