"""Valid values for a line's tensors: indices, labels, domains, and tensors that stand for attributes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from lastbit._adapters import numpy_adapter
from lastbit._native import Tensor


class Unmodelled(Exception):
    """A row declines a call. The message says what it does not model."""


class Slot:
    """A tensor of a line, while its values are chosen."""

    def __init__(self, tensor: Tensor, random: np.random.Generator) -> None:
        self.tensor, self.random = tensor, random
        self.shape, self.dtype, self.is_float = tensor.shape, tensor.dtype, tensor.parts().is_float
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        # Labels and the like: no rerun changes them, and they have no gradient.
        self.is_held = False
        # The number or list that the tensor stands for, if it is an attribute.
        self.attribute: Any = None

    def values(self) -> Any:
        """Of complex numbers, the real parts."""
        values = numpy_adapter.from_native(self.tensor.parts().cast("float64"))
        return values[..., 0] if "complex" in self.dtype else values

    def fill(self, values: Any) -> None:
        dense = np.broadcast_to(np.asarray(values, np.float64), self.shape).copy()
        if "complex" in self.dtype:
            # A small turn keeps them in their domain, and a matrix's triangles each other's conjugates.
            rows, columns = np.indices(self.shape)[-2:] if self.ndim > 1 else (1, 0)
            turned = dense * np.exp(0.3j * np.sign(rows - columns))
            self.tensor = numpy_adapter.to_native(np.asarray(turned, self.dtype))
            return
        filled = numpy_adapter.to_native(dense).cast(self.dtype)
        if self.size > 1 and filled.strides != self.tensor.strides:
            bits = f"uint{8 * np.asarray(filled).size // self.size}"
            strided = numpy_adapter.from_native(self.tensor, carrier=bits)
            strided[...] = numpy_adapter.from_native(filled, carrier=bits)
            filled = numpy_adapter.to_native(strided, self.dtype)
        self.tensor = filled

    def stand_for(self, value: Any) -> None:
        self.fill(np.resize(value, self.shape))
        stored = self.values().reshape(-1).astype(np.asarray(value).dtype).tolist()
        self.attribute = stored if np.ndim(value) or self.size != 1 else stored[0]


# Gives an argument valid values. It gets the argument, and the whole call with its arguments as attributes.
Maker = Callable[[Any, Any], None]
# A figure that follows from the call.
Figure = Callable[[Any], Any]


def slots_in(value: Any) -> Iterator[Slot]:
    if isinstance(value, Slot):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from slots_in(item)


def plain(value: Any) -> Any:
    """An argument with its attributes as numbers."""
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.attribute if isinstance(value, Slot) else value


def filled(values: Callable[[Slot, Any], Any]) -> Maker:
    def make(value: Any, call: Any) -> None:
        for slot in slots_in(value):
            slot.fill(values(slot, call))

    return make


def mapped(function: Callable[[Any], Any]) -> Maker:
    """Maps the drawn values, so that a draw keeps its say inside the domain."""
    return filled(lambda slot, _: function(slot.values()))


def held(maker: Maker | None = None) -> Maker:
    def make(value: Any, call: Any) -> None:
        if maker:
            maker(value, call)
        for slot in slots_in(value):
            slot.is_held = True

    return make


def as_drawn(value: Any, call: Any) -> None:
    """Floats stay as drawn, and integers from 0 to 9."""


def signed(value: Any, call: Any) -> None:
    for slot in slots_in(value):
        if slot.dtype.startswith("int"):
            slot.fill(slot.values() * slot.random.choice([-1, 1], slot.shape))


def nonzero(value: Any, call: Any) -> None:
    """For divisors: an integer division by zero kills the process."""
    for slot in slots_in(value):
        if not slot.is_float:
            slot.fill(slot.values() + 1)
    signed(value, call)


def at_least(low: float) -> Maker:
    return filled(lambda slot, _: np.abs(slot.values()) + (low if slot.is_float else math.floor(low) + 1))


def within(low: float, high: float) -> Maker:
    return mapped(lambda x: low + (high - low) * (1 + np.tanh(x / 2)) / 2)


def one_of(*choices: float) -> Maker:
    return filled(lambda slot, _: slot.random.choice(choices, slot.shape))


def below(limit: Figure) -> Maker:
    """Indices. With a list of limits, one for each position of the last axis."""
    return filled(lambda slot, call: slot.random.integers(0, np.maximum(limit(call), 1), slot.shape))


def distinct_places(slot: Slot, count: int, limit: int) -> Any:
    if count > limit:
        # Paddle still runs the call.
        slot.fill(0)
        raise Unmodelled("repeated indices, whose result depends on the order of the writes")
    return slot.random.choice(limit, count, replace=False)


def distinct_below(limit: Figure) -> Maker:
    return filled(lambda slot, call: distinct_places(slot, slot.size, limit(call)).reshape(slot.shape))


def untied_values(slot: Slot, call: Any) -> Any:
    for values in (slot.values(), slot.random.permutation(slot.size).reshape(slot.shape) - slot.size // 2):
        slot.fill(values)
        if np.unique(slot.values()).size == slot.size:
            return slot.values()
    raise Unmodelled("ties, among which any index is right")


untied = filled(untied_values)
positive = at_least(0)
probabilities = within(0, 1)
# Where Paddle leaves the result for NaN and infinity open, and PyTorch's is an accident of its formula.
finite = mapped(lambda x: np.where(np.isfinite(x), x, 0))
zeros_and_ones = one_of(0, 1)


def number(figure: Figure) -> Maker:
    """For an argument that is one number, and may be given as a tensor."""

    def make(value: Any, call: Any) -> None:
        for slot in slots_in(value):
            slot.stand_for(figure(call))

    return make


def numbers(figures: Callable[[Any, int], Iterable[Any]]) -> Maker:
    """For a list of numbers, given as a tensor or with tensors in it. `figures` also gets its length."""

    def make(value: Any, call: Any) -> None:
        if isinstance(value, Slot):
            value.stand_for(list(figures(call, value.size)))
            return
        for item, figure in zip(value, figures(call, len(value)), strict=False):
            if isinstance(item, Slot):
                item.stand_for(figure)

    return make


def between(low: int, high: int) -> Maker:
    return numbers(lambda call, count: call.random.integers(low, high + 1, count))


def axes(value: Any, call: Any) -> None:
    """Distinct axes of the first tensor."""
    rank = max(next(slots_in(list(vars(call).values()))).ndim, 1)
    given = value if isinstance(value, (list, tuple)) else []
    taken = [axis % rank for axis in given if isinstance(axis, int)]
    free = [int(axis) for axis in call.random.permutation(rank) if axis not in taken]
    for slot in slots_in(value):
        slot.stand_for(free.pop() if slot.size == 1 else [free.pop() for _ in range(slot.size)])


# For the arguments that a row says nothing about, by name.
USUAL: dict[str, Maker] = {"x": signed, "y": signed, "axis": axes, "dim": axes, "shape": between(1, 4)}
