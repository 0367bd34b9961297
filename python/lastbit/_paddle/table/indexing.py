"""Slices, subscripts, gathers, scatters and masks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lastbit._paddle.row import Row, listed, require, whole
from lastbit._paddle.table.ordering import nonzero
from lastbit._paddle.values import (
    Maker,
    Slot,
    below,
    between,
    distinct_below,
    distinct_places,
    filled,
    held,
    number,
    numbers,
    plain,
    slots_in,
)


def is_mask(item: Any) -> bool:
    return "bool" in str(getattr(item, "dtype", ""))


def placed(item: Any, rank: int) -> Iterator[tuple[Any, int]]:
    """Each part of a subscript, with the first axis that it indexes."""
    parts = item if isinstance(item, tuple) else (item,)
    widths = [0 if part is None or part is ... else part.ndim if is_mask(part) else 1 for part in parts]
    axis = 0
    for part, width in zip(parts, widths, strict=True):
        yield part, axis
        axis += rank - sum(widths) if part is ... else width


def forwards(item: Any, shape: Sequence[int]) -> tuple[tuple[Any, ...], list[int]]:
    """PyTorch has no negative steps: the subscript without them, and the axes to flip first."""
    parts, flipped = [], []
    for part, axis in placed(item, len(shape)):
        if isinstance(part, slice) and (part.step or 1) < 0:
            places = range(shape[axis])[part]
            part = slice(shape[axis] - 1 - places.start, shape[axis] - 1 - places.stop, -places.step)
            flipped.append(axis)
        elif isinstance(part, (list, tuple)):
            require(all(type(index) is int for index in part), "a list of anything but integers as an index")
            part = torch.tensor(part, dtype=torch.int64)
        require(not isinstance(part, bool), "True or False as an index")
        parts.append(part)
    picks = [nth for nth, part in enumerate(parts) if isinstance(part, (int, torch.Tensor))]
    kinds = {type(parts[nth]) for nth in picks}
    require(len(kinds) < 2 or picks[-1] - picks[0] < len(picks), "integers apart from the index tensors")
    return tuple(parts), flipped


def getitem(x: Any, item: Any) -> Any:
    parts, flipped = forwards(item, x.shape)
    return (x.flip(flipped) if flipped else x)[parts]


def setitem(x: Any, item: Any, value: Any) -> Any:
    parts, flipped = forwards(item, x.shape)
    for part, _ in placed(item, x.ndim):
        if isinstance(part, (list, tuple)):
            require(min(part, default=0) >= 0 and len(set(part)) == len(part), "indices that may repeat")
    require(not isinstance(value, (list, tuple)), "a list as the value")
    require(not torch.is_tensor(value) or x.is_floating_point() or value.dtype == x.dtype, "a value of another dtype")
    result = x.flip(flipped) if flipped else x.clone()
    result[parts] = value.to(x.dtype) if torch.is_tensor(value) else value
    return result.flip(flipped) if flipped else result


def fill_indices(call: Any, parts: Sequence[tuple[Any, int]], distinct: bool) -> None:
    """Indices in range, and masks that pick as many elements as the value holds."""
    tensors = [(part, axis) for part, axis in parts if isinstance(part, Slot)]
    for slot, axis in tensors:
        value = getattr(call, "value", None)
        if is_mask(slot):
            if (
                len(parts) == 1
                and isinstance(value, Slot)
                and value.ndim > call.x.ndim - slot.ndim
                and value.shape[0] > 1
            ):
                slot.fill(slot.random.permutation(slot.size).reshape(slot.shape) < value.shape[0])
        elif distinct and len(tensors) == 1:
            slot.fill(distinct_places(slot, slot.size, call.x.shape[axis]).reshape(slot.shape))
        else:
            slot.fill(slot.random.integers(0, max(call.x.shape[axis], 1), slot.shape))
    indices = [(slot, call.x.shape[axis]) for slot, axis in tensors if not is_mask(slot)]
    if distinct and len(tensors) > 1 and indices:
        require(len({slot.shape for slot, _ in tensors}) == 1, "broadcast indices, which may repeat")
        sizes, first = [size for _, size in indices], indices[0][0]
        places = np.unravel_index(distinct_places(first, first.size, math.prod(sizes)), sizes)
        for (slot, _), values in zip(indices, places, strict=True):
            slot.fill(values.reshape(slot.shape))


def subscript(distinct: bool) -> Maker:
    def make(item: Any, call: Any) -> None:
        parts = list(placed(item, call.x.ndim))
        fill_indices(call, parts, distinct)
        for part, _ in parts:
            if isinstance(part, (list, tuple)):
                below(lambda call: min(call.x.shape))([slot for slot in slots_in(part) if not is_mask(slot)], call)
            elif isinstance(part, Slot) and part.ndim == 0 and not is_mask(part):
                part.stand_for(int(part.values()))

    return make


def region(x: Any, axes: Any, starts: Any, ends: Any, strides: Any = None) -> tuple[slice, ...]:
    parts = [slice(None)] * x.ndim
    require(len({axis % x.ndim for axis in axes}) == len(axes), "an axis that is named twice")
    for axis, start, end, step in zip(axes, starts, ends, strides or [1] * len(axes), strict=True):
        require(step > 0 or min(start, end) >= 0, "a negative bound with a negative stride")
        parts[axis] = slice(start, end, step)
    return tuple(parts)


def sizes_of(call: Any) -> Any:
    return np.array([call.x.shape[axis] for axis in call.axes])


BOUNDS = {
    "starts": numbers(lambda call, _: call.random.integers(0, sizes_of(call) // 2 + 1)),
    "ends": numbers(lambda call, _: call.random.integers(sizes_of(call) // 2, sizes_of(call)) + 1),
}


def gather(x: Any, index: Any, axis: int | None) -> Any:
    require(index.ndim < 2 or index.shape[1:] == (1,), "a matrix of indices")
    picked = x.index_select(axis or 0, index.flatten())
    return picked if index.ndim else picked.squeeze(axis or 0)


def coordinates(index: Any) -> tuple[Any, ...]:
    require(index.ndim > 0 and index.shape[-1] > 0, "empty coordinates")
    return tuple(whole(index).reshape(-1, index.shape[-1]).unbind(-1))


def gather_nd(x: Any, index: Any) -> Any:
    return x[coordinates(index)].reshape((*index.shape[:-1], *x.shape[index.shape[-1] :]))


def scatter_nd_add(x: Any, index: Any, updates: Any) -> Any:
    places = coordinates(index)
    return x.index_put(places, updates.reshape(len(places[0]), *x.shape[len(places) :]), accumulate=True)


def scatter(x: Any, index: Any, updates: Any, overwrite: bool) -> Any:
    require(updates.numel() == index.numel() * math.prod(x.shape[1:]), "more updates than indices")
    rows, updates = (whole(index).flatten(),), updates.reshape(index.numel(), *x.shape[1:])
    return (
        x.index_put(rows, updates) if overwrite else x.index_put(rows, x.new_zeros(())).index_put(rows, updates, True)
    )


def take_along_axis(x: Any, indices: Any, axis: int, broadcast: bool) -> Any:
    if broadcast:
        others = torch.broadcast_shapes(*(y.movedim(axis, 0).shape[1:] for y in (x, indices)))
        x, indices = (y.movedim(axis, 0).expand(-1, *others).movedim(0, axis) for y in (x, indices))
    return x.gather(axis, whole(indices))


def put_along_axis(
    x: Any, indices: Any, values: Any, axis: int, reduce: str, include_self: bool, broadcast: bool
) -> Any:
    if broadcast and all(ours >= theirs for ours, theirs in zip(x.shape, indices.shape, strict=True)):
        indices = indices.expand([-1 if nth == axis % x.ndim else size for nth, size in enumerate(x.shape)])
    values = values if torch.is_tensor(values) else x.new_full((), values)
    values = values.expand(indices.shape) if broadcast or values.numel() == 1 else values
    if reduce == "assign":
        return x.scatter(axis, whole(indices), values)
    require(x.is_floating_point() or reduce != "mean", "the mean of integers")
    fold = {"add": "sum", "mul": "prod", "multiply": "prod"}.get(reduce, reduce)
    return x.scatter_reduce(axis, whole(indices), values, fold, include_self=include_self)


def places_along_axis(slot: Slot, call: Any) -> Any:
    size, count = call.x.shape[call.axis], slot.shape[call.axis]
    slot.fill(slot.random.integers(0, size, slot.shape))
    if call.reduce != "assign":
        return slot.values()
    require(count <= size, "repeated indices, whose result depends on the order of the writes")
    keys = slot.random.random([size if nth == call.axis % slot.ndim else n for nth, n in enumerate(slot.shape)])
    return keys.argsort(call.axis).take(range(count), call.axis)


def take(x: Any, index: Any, mode: str) -> Any:
    """Every mode leaves an index in range as it is."""
    return x.flatten()[whole(index).flatten()].reshape(index.shape)


def where(condition: Any, x: Any, y: Any) -> Any:
    if x is None and y is None:
        return nonzero(condition, as_tuple=True)
    if not torch.is_tensor(x) and not torch.is_tensor(y):
        require(type(x) is type(y) is float, "two numbers that are not both floats")
        x, y = (torch.full((), value) for value in (x, y))
    require(torch.is_tensor(x) and torch.is_tensor(y), "a tensor beside a number")
    return torch.where(condition.bool(), x, y)


def filler(value: Any) -> Any:
    return value.reshape(()) if torch.is_tensor(value) else value


def masked_fill(x: Any, mask: Any, value: Any) -> Any:
    require(not torch.is_tensor(value) or value.numel() == 1, "several values")
    return x.masked_fill(mask.bool(), filler(value))


def few_enough(slot: Slot, call: Any) -> Any:
    """A mask that picks no more elements than there are values."""
    most = call.value.size * slot.size // max(call.x.size, 1)
    return slot.random.permutation(slot.size).reshape(slot.shape) < min(most, (slot.size + 1) // 2)


def fill_diagonal(x: Any, value: float) -> Any:
    require(x.is_floating_point() or value % 1 == 0, "a fraction in an integer tensor")
    return x.clone().fill_diagonal_(value)


def multiplex(inputs: Any, index: Any) -> Any:
    require(len(index) == len(inputs[0]), "fewer indices than rows")
    return torch.stack(inputs)[whole(index).flatten(), torch.arange(len(index))]


def crop(x: Any, shape: Any, offsets: Any) -> Any:
    for axis, (size, start) in enumerate(zip(shape or x.shape, offsets or [0] * x.ndim, strict=True)):
        x = x.narrow(axis, start, x.shape[axis] - start if size == -1 else size)
    return x


along_axis = below(lambda call: call.x.shape[plain(call.axis) or 0])

ROWS = {
    "Tensor.__getitem__": Row(getitem, item=subscript(distinct=False)),
    "Tensor.__setitem__": Row(setitem, item=subscript(distinct=True)),
    "slice": Row(lambda x, axes, starts, ends: x[region(x, axes, starts, ends)], **BOUNDS),
    "strided_slice": Row(
        lambda x, axes, starts, ends, strides: getitem(x, region(x, axes, starts, ends, strides)),
        **BOUNDS,
        strides=between(1, 2),
    ),
    "slice_scatter": Row(
        lambda x, value, axes, starts, ends, strides: setitem(x, region(x, axes, starts, ends, strides), value)
    ),
    "select_scatter": Row(lambda x, values, axis, index: x.select_scatter(values, axis, index)),
    "diagonal_scatter": Row(lambda x, y, offset, axis1, axis2: x.diagonal_scatter(y, offset, axis1, axis2)),
    "Tensor.fill_diagonal_tensor": Row(lambda x, y, offset, dim1, dim2: x.diagonal_scatter(y, offset, dim1, dim2)),
    "Tensor.fill_diagonal_": Row(fill_diagonal),
    "crop": Row(crop, shape=numbers(lambda _, n: listed(1, n)), offsets=numbers(lambda _, n: listed(0, n))),
    "gather": Row(gather, index=along_axis),
    "index_select": Row(lambda x, index, axis: x.index_select(axis, index), index=along_axis),
    "index_sample": Row(lambda x, index: x.gather(1, whole(index)), index=below(lambda call: call.x.shape[1])),
    "gather_nd": Row(gather_nd, index=below(lambda call: call.x.shape[: call.index.shape[-1]])),
    "take": Row(take, index=below(lambda call: call.x.size)),
    "take_along_axis": Row(take_along_axis, indices=along_axis),
    "put_along_axis": Row(put_along_axis, indices=filled(places_along_axis)),
    "scatter": Row(
        scatter,
        index=lambda slot, call: (distinct_below if call.overwrite else below)(lambda _: call.x.shape[0])(slot, call),
    ),
    "scatter_nd_add": Row(scatter_nd_add, index=below(lambda call: call.x.shape[: call.index.shape[-1]])),
    "scatter_nd": Row(
        lambda index, updates, shape: scatter_nd_add(updates.new_zeros(shape), index, updates),
        index=below(lambda call: plain(call.shape)[: call.index.shape[-1]]),
    ),
    "index_add": Row(
        lambda x, index, axis, value, alpha: x.index_add(axis, index, value, alpha=alpha), index=along_axis
    ),
    "index_fill": Row(
        lambda x, index, axis, value: x.index_fill(axis, whole(index), filler(value)), index=along_axis, value=held()
    ),
    "index_put": Row(
        lambda x, indices, value, accumulate: x.index_put(tuple(indices), value, accumulate),
        indices=lambda slots, call: fill_indices(
            call, list(placed(tuple(slots_in(slots)), call.x.ndim)), not call.accumulate
        ),
    ),
    "where": Row(where, condition=held()),
    "masked_fill": Row(masked_fill, mask=held()),
    "masked_select": Row(lambda x, mask: x.masked_select(mask)),
    "masked_scatter": Row(lambda x, mask, value: x.masked_scatter(mask, value), mask=filled(few_enough)),
    "multiplex": Row(multiplex, index=below(lambda call: len(call.inputs))),
    "repeat_interleave": Row(
        lambda x, repeats, axis: x.repeat_interleave(repeats, axis),
        axis=number(lambda _: 0),
        repeats=below(lambda _: 4),
    ),
}
