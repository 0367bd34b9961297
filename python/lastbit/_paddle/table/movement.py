"""Reshaping, joining, splitting and copying, and what a tensor says about itself."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from lastbit._paddle.row import Function, Row, channels_first, listed, require, unary
from lastbit._paddle.values import Slot, between, number, numbers, plain

STACKS = ("hstack", "vstack", "dstack", "column_stack", "row_stack")


def reshape(x: Any, shape: Any) -> Any:
    """A zero copies the size of that axis, unless the tensor is empty."""
    require(isinstance(shape, (list, tuple)), "a shape that is no list")
    require(x.numel() > 0 or 0 not in shape, "a zero in the shape of an empty tensor")
    return x.reshape([x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)])


def sizes_that_fit(call: Any, count: int) -> list[int]:
    """Deals the prime factors that the given sizes leave over among the open ones."""
    given = [call.shape] * count if isinstance(call.shape, Slot) else call.shape
    sizes = [1 if isinstance(n, Slot) or n == -1 else n or call.x.shape[axis] for axis, n in enumerate(given)]
    free = [axis for axis, size in enumerate(given) if isinstance(size, Slot) or size == -1]
    rest, factor = call.x.size // math.prod(sizes), 2
    while rest > 1:
        if factor * factor > rest:
            factor = rest
        if rest % factor:
            factor += 1
        else:
            sizes[call.random.choice(free)] *= factor
            rest //= factor
    return sizes


def sizes_to_expand_to(call: Any, count: int) -> list[int]:
    own = [1] * (count - call.x.ndim) + list(call.x.shape)
    return [int(call.random.integers(1, 4)) if size == 1 else size for size in own]


def expand(x: Any, shape: Any) -> Any:
    require(0 not in shape or x.numel() == 0, "a zero in the shape")
    return x.expand(listed(shape))


def squeeze(x: Any, axis: Any) -> Any:
    axes = [] if axis is None else listed(axis)
    return x.squeeze(sorted({axis % max(x.ndim, 1) for axis in axes})) if axes else x.squeeze()


def unsqueeze(x: Any, axis: Any) -> Any:
    for one in listed(axis):
        x = x.unsqueeze(one)
    return x


def split(x: Any, num_or_sections: Any, axis: int) -> Any:
    size = x.shape[axis]
    if isinstance(num_or_sections, int):
        require(size % num_or_sections == 0, "parts of unequal size")
        return x.split([size // num_or_sections] * num_or_sections, axis)
    return x.split([size - sum(num_or_sections) - 1 if part == -1 else part for part in num_or_sections], axis)


def sections_that_fit(call: Any, count: int) -> list[int]:
    given: Any = [call.num_or_sections] * count if isinstance(call.num_or_sections, Slot) else call.num_or_sections
    free = [nth for nth, part in enumerate(given) if isinstance(part, Slot) or part == -1]
    rest = call.x.shape[plain(call.axis)] - sum(part for nth, part in enumerate(given) if nth not in free)
    return [rest // len(free) + (rest % len(free) if nth == free[0] else 0) for nth in range(count)]


def tensor_split(x: Any, num_or_indices: Any, axis: int) -> Any:
    places = [place + x.shape[axis] if place < 0 else place for place in listed(num_or_indices)]
    require(places == sorted(places) and min(places, default=0) >= 0, "indices that do not ascend")
    return x.tensor_split(num_or_indices, axis)


def roll(x: Any, shifts: Any, axis: Any) -> Any:
    return x.roll(shifts) if axis is None else x.roll(listed(shifts), listed(axis))


def diag(x: Any, offset: int, padding_value: float) -> Any:
    if x.ndim > 1 or padding_value == 0:
        return x.diag(offset)
    return x.diag(offset).masked_fill(~torch.ones_like(x, dtype=torch.bool).diag(offset), padding_value)


def at_least(function: Function) -> Row:
    def reference(inputs: Any) -> Any:
        require(all(map(torch.is_tensor, inputs)), "numbers or lists")
        return [function(x) for x in inputs]

    return Row(reference)


def meshgrid(tensors: Any) -> Any:
    return torch.meshgrid(*(tensors[0] if isinstance(tensors[0], (list, tuple)) else tensors), indexing="ij")


def copy(x: Any) -> Any:
    require(torch.is_tensor(x), "numbers or lists")
    return x.clone()


def as_python(x: Any) -> Any:
    """The dtypes that Python's own numbers have."""
    require(x.numel() > 0 and not x.is_complex(), "an empty or a complex tensor")
    return x.detach().to(
        torch.float64 if x.is_floating_point() else torch.bool if x.dtype == torch.bool else torch.int64
    )


def temporal_shift(x: Any, seg_num: int, shift_ratio: float) -> Any:
    """Some channels come from the frame before, and as many from the frame after."""
    first, second = (x.shape[1] * shift_ratio * times for times in (1, 2))
    is_clear = ((end % 1 == 0 and shift_ratio * 1024 % 1 == 0) or 1e-4 < end % 1 < 1 - 1e-4 for end in (first, second))
    require(all(is_clear), "a number of channels that rounding decides")
    frames = x.unflatten(0, (len(x) // seg_num, seg_num))
    padded = torch.nn.functional.pad(frames, [0, 0] * 3 + [1, 1])
    parts = padded[:, :-2, : int(first)], padded[:, 2:, int(first) : int(second)], frames[:, :, int(second) :]
    return torch.cat(parts, 2).flatten(0, 1)


def as_strided(x: Any, shape: Any, stride: Any) -> Any:
    require(x.is_contiguous(), "a tensor with gaps")
    return x.flatten().clone().as_strided(shape, stride)


def combinations(x: Any, r: int, with_replacement: bool) -> Any:
    require(r > 0 and len(x) >= (1 if with_replacement else r), "no combinations")
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return x[torch.tensor(list(choose(range(len(x)), r)))]


def view(x: Any, shape_or_dtype: Any) -> Any:
    require(not isinstance(shape_or_dtype, str), "a dtype")
    return reshape(x, shape_or_dtype)


EXPAND = Row(expand, shape=numbers(sizes_to_expand_to))
FLIP = Row(lambda x, axis: x.flip(listed(axis)))

ROWS = {
    "reshape": Row(reshape, shape=numbers(sizes_that_fit)),
    "view": Row(view),
    "view_as": Row(lambda x, other: x.reshape(other.shape)),
    "flatten": Row(lambda x, start_axis, stop_axis: x.flatten(start_axis, stop_axis)),
    "unflatten": Row(
        lambda x, axis, shape: x.unflatten(axis, shape),
        shape=numbers(lambda call, count: [call.x.shape[call.axis]] + [1] * (count - 1)),
    ),
    "squeeze": Row(squeeze),
    "unsqueeze": Row(unsqueeze, axis=numbers(lambda call, count: call.random.integers(0, call.x.ndim + 1, count))),
    "transpose": Row(lambda x, perm: x.permute(perm)),
    "t": unary(torch.t),
    "matrix_transpose": Row(lambda x: x.permute(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)),
    "moveaxis": Row(lambda x, source, destination: x.movedim(listed(source), listed(destination))),
    "expand": EXPAND,
    "broadcast_to": EXPAND,
    "expand_as": Row(lambda x, y: x.expand_as(y)),
    "broadcast_tensors": Row(lambda tensors: torch.broadcast_tensors(*tensors)),
    "broadcast_shape": Row(lambda x_shape, y_shape: list(torch.broadcast_shapes(x_shape, y_shape))),
    "tile": Row(lambda x, repeat_times: x.tile(listed(repeat_times)), repeat_times=between(1, 3)),
    "concat": Row(lambda x, axis: torch.cat(list(x), axis)),
    "stack": Row(lambda x, axis: torch.stack(list(x), axis)),
    **{name: unary(getattr(torch, name)) for name in STACKS},
    "split": Row(split, num_or_sections=numbers(sections_that_fit)),
    "chunk": Row(lambda x, chunks, axis: split(x, chunks, axis)),
    "tensor_split": Row(tensor_split),
    "vsplit": Row(lambda x, num_or_indices: tensor_split(x, num_or_indices, 0)),
    "hsplit": Row(lambda x, num_or_indices: tensor_split(x, num_or_indices, min(x.ndim - 1, 1))),
    "dsplit": Row(lambda x, num_or_indices: tensor_split(x, num_or_indices, 2)),
    "unbind": Row(lambda x, axis: list(x.unbind(axis))),
    "unstack": Row(lambda x, axis: list(x.unbind(axis))),
    "flip": FLIP,
    "reverse": FLIP,
    "roll": Row(roll, shifts=between(-3, 3)),
    "rot90": Row(lambda x, k, axes: x.rot90(k, list(axes))),
    "unfold": Row(lambda x, axis, size, step: x.unfold(axis, size, step)),
    "tril": Row(lambda x, diagonal: x.tril(diagonal), diagonal=number(lambda _: 0)),
    "triu": Row(lambda x, diagonal: x.triu(diagonal), diagonal=number(lambda _: 0)),
    "diag": Row(diag),
    "diagflat": Row(lambda x, offset: x.diagflat(offset)),
    "diag_embed": Row(lambda x, offset, dim1, dim2: x.diag_embed(offset, dim1, dim2)),
    "diagonal": Row(lambda x, offset, axis1, axis2: x.diagonal(offset, axis1, axis2)),
    "cartesian_prod": Row(lambda tensors: torch.cartesian_prod(*tensors)),
    "meshgrid": Row(meshgrid),
    "combinations": Row(combinations),
    "as_strided": Row(as_strided),
    "nn.functional.temporal_shift": Row(
        lambda x, seg_num, shift_ratio, data_format: channels_first(
            lambda x: temporal_shift(x, seg_num, shift_ratio), x, data_format
        )
    ),
    "nn.utils.parameters_to_vector": Row(lambda parameters: torch.cat([x.detach().flatten() for x in parameters])),
    **{f"atleast_{rank}d": at_least(getattr(torch, f"atleast_{rank}d")) for rank in (1, 2, 3)},
    "assign": Row(lambda x, output: copy(x)),
    "clone": Row(copy),
    "Tensor.clone": Row(copy),
    "Tensor.contiguous": Row(copy),
    "Tensor.detach": Row(lambda x: x.detach()),
    "Tensor.item": Row(lambda x: as_python(x.reshape(()))),
    "tolist": Row(as_python),
    "numel": Row(lambda x: x.numel()),
    "shape": Row(lambda x: list(x.shape)),
    "rank": Row(lambda x: torch.tensor(x.ndim, dtype=torch.int32)),
    "is_empty": Row(lambda x: x.numel() == 0),
    "is_complex": Row(lambda x: x.is_complex()),
    "is_floating_point": Row(lambda x: x.is_floating_point()),
    "Tensor.dim": Row(lambda x: x.ndim),
    "Tensor.__len__": Row(lambda x: len(x)),
}
