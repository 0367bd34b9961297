"""Assertions that leave PyTorch: arrays that came from tensors, and helpers that measure in NumPy."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lastbit._audit.measures import peeled
from lastbit._audit.replay import tensor_of
from lastbit._audit.tape import Ref, Step, Tape, has_memory

# A copied array is looked for among this many of the last tensors that Python read.
MOST_SEARCHED = 4


def ref_of(thing: Any, tape: Tape) -> Ref | None:
    """For a tensor, a view of `Tensor.numpy()`, or a copy of that in any dtype."""
    if isinstance(thing, torch.Tensor):
        return tape.keep(thing) if has_memory(thing) else None
    if not isinstance(base := thing, np.ndarray):
        return None
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, torch.Tensor) and base.element_size() == thing.itemsize and min(thing.strides, default=0) >= 0:
        offset = base.storage_offset() + (thing.ctypes.data - base.data_ptr()) // thing.itemsize
        return tape.keep(base.as_strided(thing.shape, [stride // thing.itemsize for stride in thing.strides], offset))
    read = (ref for _, ref, _ in tape.reads[: -MOST_SEARCHED - 1 : -1] if ref.view.shape == thing.shape != ())
    for ref in read:
        tape.keep_if_alive(ref)
        if thing.dtype.kind == "f" and np.array_equal(tensor_of(ref).cpu().double().numpy(), thing, equal_nan=True):
            return ref
    return None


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
    first, second = (ref_of(args[place], tape) for place in places)
    if first is None or second is None or first.view.shape != second.view.shape or peeled(first) == peeled(second):
        return None
    # A kernel that writes to one of them is no helper.
    if any(ref.value.calls and ref.value.calls[-1].op == function for ref in (first, second)):
        return None
    op = Remeasuring(function, arguments, places, asserts=result is None)
    tape.add(step := Step(op, (first, second), (), [first.value, second.value], len(tape.steps), None, False))
    number = torch.zeros((), dtype=torch.float64)
    step.results.append(ref := Ref(tape.fill(number, view := tape.view(number), step), view))
    return ref
