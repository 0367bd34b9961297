"""Rules for operators that move data or index by it. Plain views need none."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lastbit._lowering.table import RULES, Rule, along, axis_of, rule, with_an_axis
from lastbit._lowering.trace import Unsupported, View
from lastbit._native import Builder, Term

# Where position `at` of a padded axis reads from, among `size` elements.
Source = Callable[[int, int], int | None]


@rule("cat")
def cat(f: Builder, x: Sequence[Term], dim: int, out: View, **_: Any) -> Term:
    parts = [part for part in x if len(part.shape) == len(out.shape)]
    return f.concat(parts, dim % len(out.shape))


@rule("flip")
def flip(x: Term, dims: Sequence[int], **_: Any) -> Term:
    for axis in (axis_of(x, dim) for dim in dims if x.shape):
        x = x.slice(axis, max(x.shape[axis] - 1, 0), -1, x.shape[axis])
    return x


@rule("repeat")
def repeat(x: Term, repeats: Sequence[int], **_: Any) -> Term:
    shape = (1,) * (len(repeats) - len(x.shape)) + x.shape
    pairs = list(zip(repeats, shape, strict=True))
    return x.reshape([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])


def padding(source: Source) -> Rule:
    def lower(x: Term, value: float = 0, **given: Any) -> Term:
        pad = given["pad" if "pad" in given else "padding"]
        for nth, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
            axis = len(x.shape) - 1 - nth
            x = x.take(axis, [source(at, x.shape[axis]) for at in range(-before, x.shape[axis] + after)], value)
        return x

    return lower


def padding_backward(source: Source) -> Rule:
    def lower(f: Builder, x: Term, padding: Sequence[int], out: View, **_: Any) -> Term:
        for nth, before in enumerate(padding[::2]):
            axis = len(x.shape) - 1 - nth
            size = out.shape[axis]
            places = f.positions([size]).take(0, [source(at - before, size) for at in range(x.shape[axis])], 0)
            zeros = f.constant(0, [*x.shape[:axis], size, *x.shape[axis + 1 :]], False)
            x = zeros.scatter(axis, along(places, axis, len(x.shape)).expand(x.shape), x, True)
        return x

    return lower


SOURCES: dict[str, Source] = {
    "reflection": lambda at, size: size - 1 - abs(size - 1 - abs(at)),
    "replication": lambda at, size: min(max(at, 0), size - 1),
}
RULES["constant_pad_nd"] = padding(lambda at, size: at if 0 <= at < size else None)
for mode, source in SOURCES.items():
    for rank in (1, 2, 3):
        RULES[f"{mode}_pad{rank}d"] = padding(source)
        RULES[f"{mode}_pad{rank}d_backward"] = padding_backward(source)


def placed(f: Builder, base: Term, part: Term, axis: int, places: range) -> Term:
    """`base` with `part` at some positions of an axis."""
    size = base.shape[axis]
    if places and places.step == 1:
        before, after = base.slice(axis, 0, 1, places.start), base.slice(axis, places.stop, 1, size - places.stop)
        return f.concat([before, part, after], axis)
    sources = [size + places.index(at) if at in places else at for at in range(size)]
    return f.concat([base, part], axis).take(axis, sources, 0)


@rule("slice_scatter")
def slice_scatter(
    f: Builder, x: Term, src: Term, dim: int, start: int | None, end: int | None, step: int, **_: Any
) -> Term:
    axis = axis_of(x, dim)
    return placed(f, x, src, axis, range(x.shape[axis])[start:end:step])


@rule("select_scatter")
def select_scatter(f: Builder, x: Term, src: Term, dim: int, index: int, **_: Any) -> Term:
    axis = axis_of(x, dim)
    index %= x.shape[axis]
    return placed(f, x, src.reshape([*x.shape[:axis], 1, *x.shape[axis + 1 :]]), axis, range(index, index + 1))


@rule("select_backward")
def select_backward(f: Builder, x: Term, input_sizes: Sequence[int], dim: int, index: int, **_: Any) -> Term:
    return select_scatter(f, f.constant(0, input_sizes, x.is_integer), x, dim, index)


def cropped(x: Term, shape: Sequence[int], skip: int | None = None) -> Term:
    for axis, size in enumerate(shape):
        x = x if axis == skip else x.slice(axis, 0, 1, size)
    return x


@rule("gather")
def gather(x: Term, dim: int, index: Term, **_: Any) -> Term:
    axis, index = axis_of(x, dim), with_an_axis(index)
    return cropped(with_an_axis(x), index.shape, axis).look_up(axis, index)


def spread(index: Term, x: Term, axis: int) -> Term:
    """A vector of indices, repeated over the other axes of `x`."""
    count = math.prod(index.shape)
    return along(index.reshape([count]), axis, len(x.shape)).expand([*x.shape[:axis], count, *x.shape[axis + 1 :]])


@rule("index_select")
def index_select(x: Term, dim: int, index: Term, **_: Any) -> Term:
    x, axis = with_an_axis(x), axis_of(x, dim)
    return x.look_up(axis, spread(index, x, axis))


RULES["embedding"] = lambda x, indices, **_: index_select(x, 0, indices)


def scattered(f: Builder, x: Term, dim: int, index: Term, updates: Term | float, add: bool) -> Term:
    x, index, axis = with_an_axis(x), with_an_axis(index), axis_of(x, dim)
    if not isinstance(updates, Term):
        updates = f.constant(updates, index.shape, x.is_integer)
    updates = cropped(with_an_axis(updates), index.shape)
    # A smaller index tensor is padded with indices past the end, which write nothing.
    for other, (size, whole) in enumerate(zip(index.shape, x.shape, strict=True)):
        if other != axis and size < whole:
            positions = [at if at < size else None for at in range(whole)]
            index, updates = index.take(other, positions, x.shape[axis]), updates.take(other, positions, 0)
    return x.scatter(axis, index, updates, add)


@rule("scatter")
def scatter(f: Builder, x: Term, dim: int, index: Term, reduce: str | None = None, **given: Any) -> Term:
    if reduce not in (None, "add"):
        raise Unsupported(f"scatter with reduce={reduce!r} has no formula")
    return scattered(f, x, dim, index, given["src" if "src" in given else "value"], reduce is not None)


RULES["scatter_add"] = lambda **arguments: scatter(reduce="add", **arguments)


class Indexed:
    """Advanced indexing as one gather: the indexed axes are brought together and flattened."""

    def __init__(
        self, f: Builder, x: Term, indices: Sequence[Term | None], dtypes: Sequence[torch.dtype | None]
    ) -> None:
        if any(dtype in (torch.bool, torch.uint8) for dtype in dtypes):
            raise Unsupported("indexing by a mask that depends on a float input has no formula")
        used = [axis for axis, index in enumerate(indices) if index is not None]
        others = [axis for axis in range(len(x.shape)) if axis not in used]
        self.leading = used[0] if used[-1] - used[0] + 1 == len(used) else 0
        self.order = others[: self.leading] + used + others[self.leading :]
        self.arranged = [x.shape[axis] for axis in self.order]
        place: Any = None
        for size, index in ((x.shape[axis], index) for axis, index in enumerate(indices) if index is not None):
            wrapped = index if len(used) == 1 else f.map("lt", index, 0).choose(index + size, index)
            place = wrapped if place is None else place * size + wrapped
        before, after = self.arranged[: self.leading], self.arranged[self.leading + len(used) :]
        self.shape = [*before, *place.shape, *after]
        sizes = [math.prod(before), math.prod(x.shape[axis] for axis in used), math.prod(after)]
        self.source = x.permute(self.order).reshape(sizes)
        self.index = spread(place, self.source, 1)


@rule("index", "_unsafe_index")
def index(f: Builder, x: Term, indices: Sequence[Term | None], dtypes: dict[str, Any], **_: Any) -> Term:
    indexed = Indexed(f, x, indices, dtypes["indices"])
    return indexed.source.look_up(1, indexed.index)


@rule("index_put", "_unsafe_index_put", "_index_put_impl", "_index_put_impl_")
def index_put(
    f: Builder, x: Term, indices: Sequence[Any], values: Term, accumulate: bool, dtypes: dict[str, Any], **_: Any
) -> Term:
    if dtypes["indices"] == (torch.bool,) and math.prod(values.shape) == 1:
        mask = indices[0].reshape([*indices[0].shape, *[1] * (len(x.shape) - len(indices[0].shape))])
        result: Term = mask.choose(x + values.reshape([]) if accumulate else values.reshape([]), x)
        return result
    indexed = Indexed(f, x, indices, dtypes["indices"])
    values = values.reshape(values.shape[max(len(values.shape) - len(indexed.shape), 0) :])
    updated = indexed.source.scatter(
        1, indexed.index, values.expand(indexed.shape).reshape(indexed.index.shape), accumulate
    )
    return updated.reshape(indexed.arranged).permute([indexed.order.index(axis) for axis in range(len(x.shape))])


@rule("as_strided_scatter")
def as_strided_scatter(
    f: Builder, x: Term, src: Term, size: Sequence[int], stride: Sequence[int], storage_offset: int | None, **_: Any
) -> Term:
    count, whole = [math.prod(size)], [math.prod(x.shape)]
    places = f.positions(whole).strided(size, stride, storage_offset or 0)
    return x.reshape(whole).scatter(0, places.reshape(count), src.reshape(count), False)


@rule("diagonal_scatter")
def diagonal_scatter(f: Builder, x: Term, src: Term, offset: int, dim1: int, dim2: int, **_: Any) -> Term:
    view = torch.empty(x.shape, device="meta").diagonal(offset, dim1, dim2)
    return as_strided_scatter(f, x, src, view.shape, view.stride(), int(view.storage_offset()))


def triangle(lower: bool) -> Rule:
    def keep(f: Builder, x: Term, diagonal: int, **_: Any) -> Term:
        offsets = f.positions([x.shape[-1]]) - f.positions([x.shape[-2], 1])
        return (f.map("le", offsets, diagonal) if lower else f.map("le", diagonal, offsets)).choose(x, 0)

    return keep


RULES.update({"tril": triangle(True), "triu": triangle(False)})
