"""Sorting, selecting, searching and counting."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from lastbit._paddle.row import Function, Row, dtype_of, listed, require
from lastbit._paddle.table.reductions import over, scan
from lastbit._paddle.values import Slot, as_drawn, filled, held, mapped, number, untied


def last(axis: int | None) -> int:
    return -1 if axis is None else axis


def topk(x: Any, k: int, axis: int | None, largest: bool, sorted: bool) -> Any:
    require(sorted or k == 1, "sorted=False, which leaves the order open")
    return tuple(x.topk(k, last(axis), largest))


def position(function: Function) -> Row:
    def reference(x: Any, axis: int | None, keepdim: bool, dtype: str) -> Any:
        return over(lambda rows: function(rows, -1), x, axis, keepdim).to(dtype_of(dtype))

    return Row(reference)


def running(function: Function) -> Row:
    def along(x: Any, axis: int) -> Any:
        """By way of the running values alone, which have a formula."""
        rows = torch.atleast_1d(x).movedim(axis, -1)
        is_record = (rows == function(rows.detach(), -1)[0]) | rows.isnan()
        indices = (is_record * torch.arange(rows.shape[-1])).cummax(-1)[0]
        return (part.movedim(-1, axis).reshape(x.shape) for part in (rows.gather(-1, indices), indices))

    def reference(x: Any, axis: int | None, dtype: str) -> Any:
        values, indices = scan(along, x, axis)
        return values, indices.to(dtype_of(dtype))

    return Row(reference, x=untied)


def kthvalue(x: Any, k: int, axis: int | None, keepdim: bool) -> Any:
    def kth(part: int) -> Any:
        return over(lambda rows: rows.sort(-1)[part].narrow(-1, k - 1, 1).squeeze(-1), x, last(axis), keepdim)

    return kth(0), kth(1)


def middle(rows: Any, mode: str) -> Any:
    ordered, count = rows.sort(-1).values, rows.shape[-1]
    lower = ordered[..., (count - 1) // 2]
    return lower if mode == "min" or count % 2 else (lower + ordered[..., count // 2]) / 2


def median(x: Any, axis: Any, keepdim: bool, mode: str) -> Any:
    require(x.numel() > 0, "an empty tensor")
    if mode == "min" and axis is not None:
        require(isinstance(axis, int), "the indices of several axes")
        return kthvalue(x, (x.shape[axis] + 1) // 2 if x.ndim else 1, axis, keepdim)
    x = x.float() if mode == "avg" and x.dtype != torch.float64 else x
    return over(lambda rows: middle(rows, mode), x, axis, keepdim)


def nanmedian(x: Any, axis: Any, keepdim: bool, mode: str) -> Any:
    require(x.dtype in (torch.float32, torch.float64), "this dtype")
    return median(x, axis, keepdim, mode)


def ranked(value: Any, call: Any) -> None:
    """The rows here order numbers only, and an index is only unique without ties."""
    mapped(lambda x: np.nan_to_num(x, posinf=np.inf, neginf=-np.inf))(value, call)
    if getattr(call, "mode", "min") == "min" and call.axis is not None:
        untied(value, call)


def quantile(function: Function) -> Row:
    def reference(x: Any, q: Any, axis: Any, keepdim: bool, interpolation: str) -> Any:
        require(interpolation == "linear" and not torch.is_tensor(q), "this q or interpolation")
        results = [over(lambda rows, q=share: function(rows, q, -1), x, axis, keepdim) for share in listed(q)]
        return torch.stack(results) if len(results) > 1 else results[0]

    return Row(reference)


def searchsorted(sorted_sequence: Any, values: Any, out_int32: bool, right: bool) -> Any:
    return torch.searchsorted(sorted_sequence, values, out_int32=out_int32, right=right)


def nonzero(x: Any, as_tuple: bool = False) -> Any:
    require(x.ndim > 0, "a tensor without axes")
    return x.nonzero(as_tuple=as_tuple)


def bincount(x: Any, weights: Any, minlength: int) -> Any:
    require(weights is None or weights.is_floating_point(), "integer weights")
    return torch.bincount(x, weights, minlength)


def isin(x: Any, test_x: Any, assume_unique: bool, invert: bool) -> Any:
    require(not assume_unique, "assume_unique")
    return torch.isin(x, test_x, invert=invert)


def runs(rows: Any, order: Any, dtype: str) -> tuple[Any, Any, Any]:
    """Of the runs of equal rows in this order: the first row of each, the run of each row, and their lengths."""
    ordered = rows[order]
    begins = np.concatenate([[True], (ordered[1:] != ordered[:-1]).any(1)])
    inverse = (begins.cumsum() - 1)[np.argsort(order)]
    first, inverse, counts = (torch.as_tensor(part) for part in (order[begins], inverse, np.bincount(inverse)))
    return first, inverse.to(dtype_of(dtype)), counts.to(dtype_of(dtype))


def distinct(x: Any, axis: int | None, dtype: str, wanted: list[bool], is_sorted: bool) -> Any:
    require(x.numel() > 0, "an empty tensor")
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    rows = np.array(x.movedim(axis, 0).reshape(x.shape[axis], -1).tolist())
    first, inverse, counts = runs(rows, np.lexsort(rows.T[::-1]) if is_sorted else np.arange(len(rows)), dtype)
    extras = [
        part for part, is_wanted in zip((first.to(counts.dtype), inverse, counts), wanted, strict=True) if is_wanted
    ]
    return (x.index_select(axis, first), *extras) if extras else x.index_select(axis, first)


def mode(x: Any, axis: int, keepdim: bool) -> Any:
    """The last place of the most frequent value."""
    require(x.numel() > 0 and x.ndim > 0, "an empty tensor, or one without axes")
    rows = x.movedim(axis, -1)
    counts = (rows.unsqueeze(-1) == rows.unsqueeze(-2)).sum(-1)
    places = (counts * rows.shape[-1] + torch.arange(rows.shape[-1])).argmax(-1, keepdim=True)
    parts = (part.movedim(-1, axis) for part in (rows.gather(-1, places), places))
    return tuple(part if keepdim else part.squeeze(axis) for part in parts)


def with_majority(slot: Slot, call: Any) -> Any:
    """One value fills more than half of each row, so no other is as frequent."""
    rows = np.moveaxis(np.nan_to_num(slot.values()), call.axis, -1).copy()
    rows[..., : rows.shape[-1] // 2 + 1] = rows[..., :1]
    return np.moveaxis(slot.random.permuted(rows, axis=-1), -1, call.axis)


repeating = held(filled(lambda slot, _: slot.random.integers(0, 3, slot.shape)))
ascending = held(mapped(lambda x: np.sort(np.nan_to_num(x), -1)))

ROWS = {
    "topk": Row(topk, k=number(lambda call: call.random.integers(call.x.shape[last(call.axis)]) + 1)),
    "sort": Row(lambda x, axis, descending, stable: x.sort(dim=axis, descending=descending, stable=stable).values),
    "argsort": Row(lambda x, axis, descending, stable: x.sort(dim=axis, descending=descending, stable=stable).indices),
    "argmax": position(torch.argmax),
    "argmin": position(torch.argmin),
    "cummax": running(torch.cummax),
    "cummin": running(torch.cummin),
    "kthvalue": Row(kthvalue, x=untied),
    "median": Row(median, x=ranked),
    "nanmedian": Row(nanmedian, x=ranked),
    "quantile": quantile(torch.quantile),
    "nanquantile": quantile(torch.nanquantile),
    "searchsorted": Row(searchsorted, sorted_sequence=ascending),
    "bucketize": Row(
        lambda x, sorted_sequence, out_int32, right: searchsorted(sorted_sequence, x, out_int32, right),
        sorted_sequence=ascending,
    ),
    "nonzero": Row(nonzero),
    "bincount": Row(bincount, x=as_drawn, weights=held(), minlength=number(lambda _: 12)),
    "isin": Row(isin),
    "mode": Row(mode, x=held(filled(with_majority))),
    "unique": Row(
        lambda x, return_index, return_inverse, return_counts, axis, dtype: distinct(
            x, axis, dtype, [return_index, return_inverse, return_counts], is_sorted=True
        ),
        x=repeating,
    ),
    "unique_consecutive": Row(
        lambda x, return_inverse, return_counts, axis, dtype: distinct(
            x, axis, dtype, [False, return_inverse, return_counts], is_sorted=False
        ),
        x=repeating,
    ),
}
