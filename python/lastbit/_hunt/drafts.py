"""A call in the making, and the changes that a hunt applies to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from lastbit import _adapters
from lastbit._adapters import View
from lastbit._call.placement import bits, from_bits, within
from lastbit._native import Tensor

Random = np.random.Generator
Shape = tuple[int, ...]
# Where a number lies: "args", "kwargs" or "init", and then the indices and keys that lead to it.
Key = tuple[Any, ...]

KINDS = ("shapes", "layouts", "values", "specials", "scalars", "parameters", "calls")


def values_of(tensor: Tensor) -> Any:
    """As float64 or int64."""
    wide = "float64" if tensor.is_float else "int64"
    return bits(tensor.cast(wide)).view(wide)


@dataclass(frozen=True)
class Layout:
    # The axes from the outermost in memory to the innermost. Empty for row-major.
    order: tuple[int, ...] = ()
    # Elements between neighbours, after each row, and before the first.
    step: int = 1
    gap: int = 0
    offset: int = 0
    # The axes with a stride of 0.
    expanded: tuple[int, ...] = ()
    # The memory between the elements holds NaN.
    is_poisoned: bool = False

    @classmethod
    def like(cls, tensor: Tensor) -> Layout:
        """The order and the expanded axes of a tensor, which a kernel may require."""
        axes = range(len(tensor.shape))
        expanded = tuple(axis for axis in axes if tensor.strides[axis] == 0 and tensor.shape[axis] > 1)
        moving = [axis for axis in axes if tensor.shape[axis] > 1 and axis not in expanded]
        by_stride = iter(sorted(moving, key=lambda axis: -tensor.strides[axis]))
        order = tuple(next(by_stride) if axis in moving else axis for axis in axes)
        return cls(() if order == tuple(axes) else order, expanded=expanded)

    def view(self, shape: Shape) -> View:
        strides, stride, gap = [0] * len(shape), self.step, self.gap
        for axis in reversed(self.order or range(len(shape))):
            if axis not in self.expanded:
                strides[axis], stride, gap = stride, stride * max(shape[axis], 1) + gap, 0
        return View(shape, tuple(strides), self.offset)


@dataclass(frozen=True, eq=False)
class Operand:
    dtype: str
    values: Any
    layout: Layout

    def memory(self) -> tuple[Tensor, View | None]:
        """The tensor; or its flat storage, and where it lies there."""
        values = np.asarray(self.values)
        if self.layout == Layout() or values.size == 0:
            return from_bits(values, values.dtype.name).cast(self.dtype), None
        view = self.layout.view(values.shape)
        # The gaps hold values of the same kind: zeros would hide a stray read, and an index must stay valid.
        memory = np.resize(values.reshape(-1)[::-1], view.span().stop + self.layout.gap)
        memory = np.full_like(memory, np.nan) if self.layout.is_poisoned else memory
        first = tuple(slice(1 if axis in self.layout.expanded else None) for axis in range(values.ndim))
        within(memory, view)[...] = values[first]
        return from_bits(memory, values.dtype.name).cast(self.dtype), view

    def tensor(self, framework: str, device: str) -> Any:
        adapter, (memory, view) = _adapters.named(framework), self.memory()
        tensor = adapter.from_native(memory, device)
        return tensor if view is None else adapter.detached(adapter.view(tensor, view))


@dataclass(frozen=True)
class Draft:
    # The tensors that differ from the example's, by their places among the arguments' tensors.
    operands: Mapping[int, Operand] = field(default_factory=dict)
    numbers: Mapping[Key, Any] = field(default_factory=dict)
    # The reference's parameters that are drawn afresh, each with the candidate's name for it and a factor.
    parameters: tuple[tuple[str, str | None, float], ...] = ()
    # One of `surroundings`, which both functions are called through.
    through: Callable[..., Any] | None = None
    # The candidate alone is first called on other values.
    after_other_calls: bool = False
    forward_only: bool = False
    # The outputs that those earlier calls leave with other values, such as running statistics.
    unjudged: frozenset[str] = frozenset()

    def with_operand(self, nth: int, operand: Operand) -> Draft:
        return replace(self, operands={**self.operands, nth: operand})


@dataclass(frozen=True, eq=False)
class Change:
    kind: str
    # Completes "it fails when".
    words: str
    # The tensors that it changes, each by `edit`, which gets the same random numbers for each.
    targets: Sequence[int] = ()
    edit: Callable[[Operand, Random], Operand] | None = None
    # Or what it does to the rest of the call.
    revise: Callable[[Draft], Draft] | None = None
    # Goes over the call after `edit`, and raises ValueError if the change has left it without a meaning.
    settle: Callable[[Draft], Draft] | None = None
    plants: Literal["ties", "nan", "infinity", "unread", None] = None
    # Whether some values already are as `words` says, which other changes may bring about by chance.
    is_met: Callable[[Any], bool] | None = None
    # What it is a case of, such as "large", and then what else it brings about. One fault fails a whole family.
    families: tuple[str, ...] = ()
    # What it shows may need the gradient under all ones, which only the whole method has.
    is_subtle: bool = False

    def is_part_of(self, other: Change) -> bool:
        """Whether the other change makes a kernel fail that this one does."""
        is_alike = self.words == other.words or (bool(self.families) and self.families[0] in other.families)
        return is_alike and (not self.targets or bool(set(self.targets) & set(other.targets)))


def on_values(change: Callable[[Any, Random], Any]) -> Callable[[Operand, Random], Operand]:
    """`change` gets a copy of the values as a matrix of rows, and changes that or returns another."""

    def edit(operand: Operand, random: Random) -> Operand:
        shape = np.shape(operand.values)
        if math.prod(shape) == 0:
            return operand
        rows = np.array(operand.values, order="C").reshape(-1, shape[-1] if shape else 1)
        changed = change(rows, random)
        return replace(operand, values=(rows if changed is None else changed).reshape(shape))

    return edit


@dataclass(frozen=True)
class Recipe:
    """All that a try is made from, so that it can be made again at other sizes."""

    sizes: Shape
    changes: tuple[Change, ...] = ()
    # Each other number gives all inputs other random values.
    draw: int = 0
    # It gets the whole method, even if its first run passes.
    thorough: bool = False
