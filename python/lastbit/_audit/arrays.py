"""Assertions that leave PyTorch: arrays that came from tensors, and helpers that measure in NumPy."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lastbit._audit.measures import Pair, peeled
from lastbit._audit.replay import tensor_of
from lastbit._audit.tape import Ref, Step, Tape, has_memory

# A copied array is looked for among this many of the last tensors that Python read.
MAX_SEARCHED = 4


def viewed(thing: Any, tape: Tape) -> Ref | None:
    """For a tensor, or a view of `Tensor.numpy()`."""
    if isinstance(base := thing, torch.Tensor):
        return tape.keep(thing) if has_memory(thing) else None
    while isinstance(base, np.ndarray):
        base = base.base
    if not isinstance(base, torch.Tensor) or base.element_size() != thing.itemsize or min(thing.strides, default=0) < 0:
        return None
    offset = base.storage_offset() + (thing.ctypes.data - base.data_ptr()) // thing.itemsize
    return tape.keep(base.as_strided(thing.shape, [stride // thing.itemsize for stride in thing.strides], offset))


def copied(thing: Any, tape: Tape, other: Ref | None) -> Ref | None:
    """For a copy of `Tensor.numpy()` in any float dtype. It may equal the `other` side without being its copy."""
    if not isinstance(thing, np.ndarray) or thing.dtype.kind != "f" or not thing.ndim:
        return None
    for _, ref, _ in tape.reads[: -MAX_SEARCHED - 1 : -1]:
        if ref.view.shape == thing.shape and (other is None or peeled(ref).value is not peeled(other).value):
            tape.keep_if_alive(ref)
            if np.array_equal(tensor_of(ref).cpu().double().numpy(), thing, equal_nan=True):
                return ref
    return None


def refs_of(first: Any, second: Any, tape: Tape) -> Pair | None:
    a, b = viewed(first, tape), viewed(second, tape)
    b = b or copied(second, tape, a)
    a = a or copied(first, tape, b)
    return None if a is None or b is None else (a, b)


class Remeasuring:
    """Calls a helper again with two other tensors. One that asserts gives whether it passed."""

    def __init__(self, function: Callable[..., Any], arguments: Any, places: list[int], asserts: bool) -> None:
        (args, self.kwargs), self.function, self.places, self.asserts = arguments, function, places, asserts
        self.are_arrays = [isinstance(args[place], np.ndarray) for place in places]
        self.args = [None if place in places else x for place, x in enumerate(args)]

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        args = list(self.args)
        for place, is_array, tensor in zip(self.places, self.are_arrays, tensors, strict=True):
            args[place] = tensor.numpy() if is_array else tensor
        try:
            result = self.function(*args, **self.kwargs)
        except AssertionError:
            return torch.tensor(0.0 if self.asserts else float("nan"), dtype=torch.float64)
        return torch.tensor(1.0 if self.asserts else float(result), dtype=torch.float64)


def measure_of(function: Callable[..., Any], arguments: Any, result: Any, tape: Tape) -> Ref | None:
    """Puts a call on the tape as one step, if it made a number or an assertion of two tensors of one shape."""
    args = arguments[0]
    places = [place for place, x in enumerate(args) if isinstance(x, (torch.Tensor, np.ndarray))]
    if len(places) != 2 or not (result is None or isinstance(result, (numbers.Real, np.bool_))):
        return None
    if (pair := refs_of(args[places[0]], args[places[1]], tape)) is None:
        return None
    first, second = pair
    if first.view.shape != second.view.shape or peeled(first) == peeled(second):
        return None
    # A kernel that writes to one of them is no helper.
    if any(ref.value.calls and ref.value.calls[-1].op == function for ref in (first, second)):
        return None
    op = Remeasuring(function, arguments, places, asserts=result is None)
    tape.add(step := Step(op, (first, second), (), [first.value, second.value], len(tape.steps), None, False))
    number = torch.zeros((), dtype=torch.float64)
    step.results.append(ref := Ref(tape.fill(number, view := tape.view(number), step), view))
    return ref
