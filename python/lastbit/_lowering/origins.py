"""Finds the line of the user's code behind each ATen call, and that line's names for the call's numbers."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import torch

from lastbit._lowering.operands import Literal, running_step, value_of
from lastbit._lowering.trace import NOWHERE, Call, Origin

LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
    # The code that `torch.fx` generates.
    "<eval_with_key>",
)
# A function that is made of several calls has these numbers of its own, so an equal argument proves nothing.
COMMON_NUMBERS = (-1, 0, 0.5, 1, 2)

# Of a call that is replayed from a record: whether it was made in a backward pass, and its origin there.
REPLAYED: ContextVar[tuple[bool, Origin] | None] = ContextVar("replayed", default=None)

# Autograd numbers its nodes in the order in which it makes them.
next_node = torch._C._autograd._get_sequence_nr


@functools.cache
def users_file(path: str) -> str | None:
    return None if path.startswith(LIBRARIES) else os.path.basename(path)


def as_number(value: Any) -> float | None:
    if type(value) is int:
        return value
    # NumPy's float64 is a subclass.
    return float.__float__(value) if issubclass(type(value), float) else None


def named_numbers(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[float]:
    """The call's numbers that a name could stand for: no axis, and none that it has twice."""
    given = [*args, *kwargs.values()]
    if not any(type(x) is float or type(x) is int for x in given):
        return []
    numbers = [as_number(x) for item in given for x in (item if isinstance(item, (list, tuple)) else [item])]
    named = zip((*parameters(op)[: len(args)], *kwargs), given, strict=False)
    return [x for name, x in named if type(x) in (int, float) and name != "dim" and numbers.count(x) == 1]


@functools.cache
def parameters(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


def names_in(frame: FrameType, numbers: Sequence[float], is_direct: bool) -> tuple[tuple[float, str], ...]:
    """Each of the numbers that exactly one operand of the running step has, if that operand is a name."""
    if not numbers or (step := running_step(frame)) is None:
        return ()
    values = [as_number(x.value if isinstance(x, Literal) else value_of(x, frame)) for x in step.operands]
    return tuple(
        (float(value), ".".join(operand.parts))
        for operand, value in zip(step.operands, values, strict=True)
        if value is not None and value in numbers and values.count(value) == 1 and not isinstance(operand, Literal)
        if is_direct or step.is_operator or value not in COMMON_NUMBERS
    )


class Origins:
    def __init__(self, outermost: CodeType) -> None:
        """Frames outside `outermost` belong to whoever asked for the trace."""
        self.outermost = outermost
        self.of_nodes: dict[int, Origin] = {}
        # The name of the PyTorch function that is running.
        self.function = ""

    def users_frame(self) -> FrameType | None:
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and (code := frame.f_code) is not self.outermost:
            if users_file(code.co_filename) is not None:
                return frame
            if code.co_name == "_engine_run_backward":
                break
            frame = frame.f_back
        return None

    def of_call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], backward: bool) -> Origin:
        numbers = named_numbers(op, args, kwargs)
        # A backward function that the user wrote has lines of its own.
        if (frame := self.users_frame()) is not None:
            is_direct = op.overloadpacket.__name__.strip("_") == self.function.strip("_")
            return Origin(line_of(frame), names_in(frame, numbers, is_direct))
        node = torch._C._current_autograd_node() if backward else None
        forward = NOWHERE if node is None else self.of_nodes.get(node._sequence_nr(), NOWHERE)
        if not forward.names:
            return forward
        return Origin(forward.source, tuple(pair for pair in forward.names if pair[0] in numbers))

    def note_nodes(self, nodes: Iterable[int], calls: Sequence[Call]) -> None:
        """The running line has made these nodes of autograd, with these calls."""
        if (frame := self.users_frame()) is not None:
            origin = Origin(line_of(frame), tuple(dict.fromkeys(pair for call in calls for pair in call.origin.names)))
            for node in nodes:
                self.of_nodes.setdefault(node, origin)


def line_of(frame: FrameType) -> str:
    return f"{users_file(frame.f_code.co_filename)}:{frame.f_lineno}"
