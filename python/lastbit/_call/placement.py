"""How the caller's tensors lie in memory, and fresh copies that lie the same way.

Arguments that overlap are views of one input. So whatever values a rerun gives the inputs, they still overlap.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from lastbit import _adapters
from lastbit._adapters import Adapter, View
from lastbit._native import Tensor

# In elements. Views that lie further apart get separate memory, and a larger offset keeps only its alignment.
FAR = 1 << 24
ALIGNMENT = 4096
# What lies around a buffer that is only written: a value that no kernel is likely to store there.
GUARD = 107.3


def bits(tensor: Tensor) -> Any:
    """The elements as unsigned integers, read-only."""
    memory = np.asarray(tensor).view(f"u{tensor.itemsize}")
    return memory.reshape(tensor.shape) if 0 in tensor.shape else within(memory, View(tensor.shape, tensor.strides, 0))


def within(memory: Any, view: View) -> Any:
    size = memory.itemsize
    return np.ndarray(view.shape, memory.dtype, memory, view.offset * size, [stride * size for stride in view.strides])


def count_changed(before: Tensor, after: Tensor) -> int:
    """Of elements whose bits differ. It looks at a piece at a time, so it takes no memory."""
    pieces = np.nditer([bits(before), bits(after)], ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 18)
    return sum(int(np.count_nonzero(a != b)) for a, b in pieces)


def from_bits(array: Any, dtype: str) -> Tensor:
    return Tensor(np.ascontiguousarray(array).reshape(-1).view(np.uint8), dtype, array.shape, row_major(array.shape))


def filled(tensor: Tensor, where: Any, values: Any) -> Tensor:
    """The tensor with other bits at some elements."""
    return from_bits(np.where(where, values, bits(tensor)), tensor.dtype)


def bits_of(value: float, dtype: str) -> Any:
    return bits(from_bits(np.array([value], np.float64), "float64").cast(dtype))[0]


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def axes(view: View) -> list[tuple[int, int]]:
    """The stride and size of each axis that has several elements, innermost first."""
    return sorted((abs(stride), size) for stride, size in zip(view.strides, view.shape, strict=True) if size > 1)


def may_repeat(view: View) -> bool:
    reach = 0
    for stride, size in axes(view):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def is_dense(view: View) -> bool:
    return len(view.span()) == math.prod(view.shape) and not may_repeat(view) and view.span().start == view.offset


def is_row_major(view: View) -> bool:
    return all(a == b or n == 1 for a, b, n in zip(view.strides, row_major(view.shape), view.shape, strict=True))


def overlap(first: View, second: View) -> bool:
    def at_its_address(view: View) -> Any:
        # NumPy answers from the addresses alone.
        interface = {"shape": view.shape, "strides": view.strides, "typestr": "|u1", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": (ALIGNMENT + view.offset, True)}))

    return bool(np.shares_memory(at_its_address(first), at_its_address(second)))


class Source(NamedTuple):
    """What an argument is made from."""

    input: int
    # For a part of the input: where it lies, from the input's first element.
    view: View | None = None
    # The caller passed it without the gradient that its alias has.
    detached: bool = False


@dataclass(frozen=True)
class Block:
    """A stretch of a storage, and the inputs that lie in it side by side."""

    views: dict[int, View]
    # Begins after the offset, and goes on past the last input where the storage does.
    span: range
    # What the caller has there, if the inputs leave gaps. A kernel that reads a gap must not find zeros.
    background: Tensor | None
    # The gaps hold `GUARD` instead.
    is_guarded: bool = False

    def filled(self, inputs: Sequence[Tensor], members: Sequence[int]) -> Tensor:
        dtype, size = inputs[members[0]].dtype, inputs[members[0]].itemsize
        memory = np.zeros(self.span.stop, f"u{size}")
        if self.is_guarded:
            memory[...] = bits_of(GUARD, dtype) if inputs[members[0]].is_float else 1 if dtype == "bool" else int(GUARD)
        elif self.background is not None:
            memory[self.span.start :] = bits(self.background.cast(dtype))
        for member in members:
            within(memory, self.views[member])[...] = bits(inputs[member])
        return from_bits(memory, dtype)

    def strays(self, before: Tensor, after: Tensor) -> int:
        """How many elements outside the inputs differ."""
        differs = bits(before) != bits(after)
        for view in self.views.values():
            within(differs, view)[...] = False
        return int(np.count_nonzero(differs))


@dataclass
class Placed:
    tensors: dict[int, Any] = field(default_factory=dict)
    # Each block that was laid out, as it was on the host and as the framework has it.
    blocks: list[tuple[Block, Tensor, Any]] = field(default_factory=list)


def neighbourhoods(views: dict[int, View]) -> Iterator[dict[int, View]]:
    """Splits the views of one storage where they lie far apart."""
    near: dict[int, View] = {}
    end = 0
    for nth, view in sorted(views.items(), key=lambda item: item[1].span().start):
        if near and view.span().start - end > FAR:
            yield dict(sorted(near.items()))
            near = {}
        near[nth], end = view, max(end, view.span().stop)
    yield dict(sorted(near.items()))


def located(tensor: Any) -> tuple[Hashable, View] | None:
    if not isinstance(tensor, Tensor):
        place = _adapters.adapter_of(tensor).locate(tensor)
        return place and ((place[0], str(getattr(tensor, "dtype", ""))), place[1])
    return None if 0 in tensor.shape else (id(tensor), View(tensor.shape, tensor.strides, 0))


def memory_of(tensor: Any, span: range) -> Tensor:
    if isinstance(tensor, Tensor):
        return Tensor(np.asarray(tensor), tensor.dtype, (len(span),), (1,))
    return _adapters.adapter_of(tensor).memory(tensor, span)


def is_marked(tensor: Any) -> bool:
    return not isinstance(tensor, Tensor) and _adapters.adapter_of(tensor).is_marked(tensor)


class Placement:
    """The inputs that a call's tensors make, and the way back from inputs to tensors."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        storages: dict[Hashable, dict[int, View]] = {}
        self.views: dict[int, View] = {}
        for nth, tensor in enumerate(tensors):
            if (place := located(tensor)) is not None:
                storages.setdefault(place[0], {})[nth] = self.views[nth] = place[1]
        groups = [near for views in storages.values() for near in neighbourhoods(views)]
        # For each tensor, the first of those that share its input, and that input's place in the storage.
        owners = {nth: owner for group in groups for nth, owner in owners_in(group).items()}
        firsts = [owners[nth][0] if nth in owners else nth for nth in range(len(tensors))]
        numbers = {first: number for number, first in enumerate(dict.fromkeys(firsts))}
        # For each input, the tensors that are made from it.
        self.members = [[nth for nth, its in enumerate(firsts) if its == first] for first in numbers]
        self.marked = [any(is_marked(tensors[nth]) for nth in members) for members in self.members]
        self.sources: list[Source] = []
        for nth, first in enumerate(firsts):
            whole, own = owners[nth][1] if nth in owners else None, self.views.get(nth)
            part = own.moved(-whole.offset) if whole and own and own != whole else None
            self.sources.append(
                Source(numbers[first], part, self.marked[numbers[first]] and not is_marked(tensors[nth]))
            )
        self.inputs = [input_of(tensors[first], owners[first][1] if first in owners else None) for first in numbers]
        self.blocks = [
            block_of(tensors[min(group)], {numbers[owners[nth][0]]: owners[nth][1] for nth in group})
            for group in groups
        ]

    def guarding(self, written: Sequence[int]) -> Placement:
        """With room after the buffers that are only written, so that a store past their end shows and does no harm."""
        guarded = copy.copy(self)
        guarded.blocks = [
            replace(block, span=range(block.span.start, block.span.stop + ALIGNMENT), is_guarded=True)
            if all(number in written for number in block.views)
            else block
            for block in self.blocks
        ]
        return guarded

    def place(self, inputs: Sequence[Tensor], adapter: Adapter, devices: Sequence[str]) -> Placed:
        """A copy of each input that makes arguments, with the caller's strides, offset and neighbours."""
        placed = Placed()
        for block in self.blocks:
            # Other values than a repeating layout can hold keep their own.
            fitting = [
                n for n, view in block.views.items() if inputs[n].strides == view.strides or not may_repeat(view)
            ]
            as_they_are = [View(inputs[n].shape, inputs[n].strides, 0) for n in block.views]
            if block.background is None and not block.is_guarded and as_they_are == list(block.views.values()):
                continue
            for dtype in dict.fromkeys(inputs[n].dtype for n in fitting):
                members = [n for n in fitting if inputs[n].dtype == dtype]
                on_host = block.filled(inputs, members)
                memory = adapter.from_native(on_host, devices[members[0]])
                placed.blocks.append((block, on_host, memory))
                placed.tensors |= {n: adapter.detached(adapter.view(memory, block.views[n])) for n in members}
        for n in range(len(self.members)):
            if n not in placed.tensors:
                placed.tensors[n] = adapter.from_native(inputs[n], devices[n])
        return placed

    def arguments(self, tensors: Sequence[Any], adapter: Adapter) -> list[Any]:
        """The call's tensors, from the framework's tensor for each input."""
        made = [tensors[n] if view is None else adapter.view(tensors[n], view) for n, view, _ in self.sources]
        return [adapter.detached(x) if source.detached else x for x, source in zip(made, self.sources, strict=True)]

    def unusual_layout(self, names: Sequence[str]) -> str | None:
        """How the tensors differ from packed copies, in words."""
        said = [f"{' and '.join(names[nth] for nth in group)} share memory" for group in self.members if len(group) > 1]
        for nth, view in self.views.items():
            traits = [] if is_row_major(view) else [f"strides {list(view.strides)} for shape {list(view.shape)}"]
            traits += [f"a storage offset of {view.offset}"] if view.offset else []
            said += [f"{names[nth]} has {' and '.join(traits)}"] if traits else []
        return ", ".join(said[:3]) + (", and more" if len(said) > 3 else "") or None


def span_of(views: Sequence[View]) -> range:
    return range(min(view.span().start for view in views), max(view.span().stop for view in views))


def owners_in(group: dict[int, View]) -> dict[int, tuple[int, View]]:
    """Equal views share an input. If others overlap, all are parts of the one that covers them, or of flat memory."""
    distinct = list(dict.fromkeys(group.values()))
    spans = {view: view.span() for view in distinct}
    pairs = itertools.combinations(distinct, 2)
    near = ((a, b) for a, b in pairs if spans[a].start < spans[b].stop and spans[b].start < spans[a].stop)
    if not any(overlap(a, b) for a, b in near):
        firsts = {view: nth for nth, view in reversed(group.items())}
        return {nth: (firsts[view], view) for nth, view in group.items()}
    span = span_of(distinct)
    covering = (view for view in distinct if spans[view] == span and is_dense(view))
    return dict.fromkeys(group, (min(group), next(covering, View((len(span),), (1,), span.start))))


def input_of(tensor: Any, whole: View | None) -> Tensor:
    """The values at `whole` in the tensor's storage."""
    place = located(tensor)
    if whole is None or place is None or (whole == place[1] and is_dense(whole)) or whole.span().start != whole.offset:
        return _adapters.to_native(tensor)
    flat = memory_of(tensor, whole.span())
    return Tensor(np.asarray(flat), flat.dtype, whole.shape, whole.strides)


def block_of(tensor: Any, views: dict[int, View]) -> Block:
    span = span_of(list(views.values()))
    if not isinstance(tensor, Tensor):
        # The last row has its padding too, and a kernel may touch it.
        pitch = max([ALIGNMENT, *(stride for view in views.values() for stride, _ in axes(view))])
        span = range(span.start, max(span.stop, min(span.stop + pitch, _adapters.adapter_of(tensor).extent(tensor))))
    start = span.start if span.start <= FAR else ALIGNMENT + span.start % ALIGNMENT
    is_full = sum(math.prod(view.shape) for view in views.values() if not may_repeat(view)) == len(span)
    moved = {number: view.moved(start - span.start) for number, view in views.items()}
    return Block(moved, range(start, start + len(span)), None if is_full else memory_of(tensor, span))
