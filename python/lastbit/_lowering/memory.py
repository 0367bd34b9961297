"""What each storage of a trace holds, as terms of a formula."""

from __future__ import annotations

import math

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._lowering.pairs import Pair
from lastbit._lowering.trace import Unsupported, View, is_dense, is_whole
from lastbit._native import Term

Value = Term | Pair


def bytes_of(view: View) -> int:
    return math.prod(view.shape) * view.dtype.itemsize


def part_of(view: View, nth: int) -> View:
    """The real or the imaginary parts of a complex view."""
    strides = tuple(2 * stride for stride in view.strides)
    return view._replace(strides=strides, offset=2 * view.offset + nth, dtype=view.dtype.to_real())


def parts_of(view: View) -> View:
    real = part_of(view, 0)
    return real._replace(shape=(*view.shape, 2), strides=(*real.strides, 1))


def plain(view: View) -> View:
    return view._replace(is_conj=False, is_neg=False)


def as_seen(value: Value, view: View) -> Value:
    """From what is stored to what a lazy view shows, or back."""
    value = value.conj() if view.is_conj and isinstance(value, Pair) else value
    return -value if view.is_neg else value


def scattered(flat: Term, view: View, offset: int, term: Term) -> Term:
    count = [math.prod(view.shape)]
    places = term.builder.positions(flat.shape).strided(view.shape, view.strides, offset)
    return flat.scatter(0, places.reshape(count), term.reshape(count), False)


def with_band(flat: Term, view: View, offset: int, term: Term) -> Term | None:
    """The same for a view that is some columns of the storage, seen as a matrix. No other element is then read."""
    order = sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])
    shape, strides = [view.shape[axis] for axis in order], [view.strides[axis] for axis in order]
    split = next(axis for axis in range(len(shape) + 1) if is_dense(shape[axis:], strides[axis:]))
    rows, width = math.prod(shape[:split]), math.prod(shape[split:])
    pitch, rest = divmod(flat.shape[0], rows)
    if rest or offset + width > pitch or not is_dense([*shape[:split], pitch], [*strides[:split], 1]):
        return None
    matrix, end = flat.reshape([rows, pitch]), offset + width
    parts = [
        matrix.slice(1, 0, 1, offset),
        term.permute(order).reshape([rows, width]),
        matrix.slice(1, end, 1, pitch - end),
    ]
    return term.builder.concat(parts, 1).reshape(flat.shape)


class Memory:
    def __init__(self) -> None:
        # For each storage, a view that covers it, and that view's value.
        self.contents: dict[int, tuple[View, Value]] = {}

    def flat(self, view: View) -> tuple[Term, int]:
        """A real view's storage in memory order, and the view's offset into that."""
        if view.storage not in self.contents:
            raise Unsupported("a result that has no formula is used")
        cover, value = self.contents[view.storage]
        cover, term = (parts_of(cover), value.stacked()) if isinstance(value, Pair) else (cover, value)
        order = sorted(range(len(cover.shape)), key=lambda axis: -cover.strides[axis])
        flat = term.permute(order).reshape([math.prod(cover.shape)])
        if cover.dtype != view.dtype:
            flat = flat.reinterpret(dtype_name(cover.dtype), dtype_name(view.dtype))
        return flat, view.offset - cover.offset * cover.dtype.itemsize // view.dtype.itemsize

    def read(self, view: View) -> Value:
        cover, value = self.contents.get(view.storage, (None, None))
        if cover == plain(view) and value is not None:
            return as_seen(value, view)
        if not view.dtype.is_complex:
            return as_seen(self.read_real(view), view)
        if cover is not None and cover.dtype == view.dtype and isinstance(value, Pair) and 0 not in view.shape:
            # Each part keeps to itself, which saves joining them.
            order = sorted(range(len(cover.shape)), key=lambda axis: -cover.strides[axis])
            place = view.shape, view.strides, view.offset - cover.offset
            return as_seen(value.each(lambda part: part.permute(order).strided(*place)), view)
        return as_seen(Pair(self.read_real(part_of(view, 0)), self.read_real(part_of(view, 1))), view)

    def read_real(self, view: View) -> Term:
        if 0 in view.shape and view.storage in self.contents:
            return self.contents[view.storage][1].builder.constant(0, view.shape, is_whole(view.dtype))
        flat, offset = self.flat(view)
        return flat.strided(view.shape, view.strides, offset)

    def write(self, view: View, value: Value) -> None:
        view, value = plain(view), as_seen(value, view)
        cover = self.contents.get(view.storage, (view,))[0]
        if 0 in view.shape and view.storage in self.contents:
            return
        if is_dense(view.shape, view.strides) and bytes_of(view) >= bytes_of(cover):
            self.contents[view.storage] = (view, value)
            return
        view, term = (parts_of(view), value.stacked()) if isinstance(value, Pair) else (view, value)
        flat, offset = self.flat(view)
        updated = with_band(flat, view, offset, term) or scattered(flat, view, offset, term)
        self.contents[view.storage] = (
            view._replace(shape=flat.shape, strides=(1,), offset=view.offset - offset),
            updated,
        )
