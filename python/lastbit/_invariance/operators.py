"""Which ATen calls of two runs give a row other bits, each on equal inputs, and how their sums differ."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lastbit._api.explain import explain
from lastbit._invariance.leaks import is_beyond_rounding, step_of, token_change
from lastbit._invariance.variations import Window
from lastbit._lowering.trace import Interceptor, traits
from lastbit._models.attribution import source_line
from lastbit._models.operations import Operation
from lastbit._models.subclasses import is_wrapper
from lastbit._models.values import is_same

MAX_STEPS = 4000
# A sum is explained if no input has more elements, since probing it takes thousands of calls.
MAX_EXPLAINED = 1 << 19
SUMS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "sum", "mean", "linalg_vector_norm", "_softmax")
COPIES = (
    "clone",
    "copy_",
    "_to_copy",
    "cat",
    "stack",
    "empty",
    "new_",
    "zeros",
    "ones",
    "arange",
    "full",
    "scalar_tensor",
)


@dataclass(frozen=True)
class Step:
    call: Operation
    inputs: list[torch.Tensor]
    results: list[torch.Tensor]
    source: str


class Steps(Interceptor):
    """Keeps the calls that compute."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.is_paused = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if self.is_paused or traits(op).is_view or name.startswith(COPIES) or len(self.steps) >= MAX_STEPS:
            return op(*args, **(kwargs or {}))
        call = Operation(op, args, kwargs or {})
        # A weight stays as it is.
        inputs = [x if x.requires_grad or is_wrapper(x) else x.clone() for x in call.tensors]
        returned = op(*args, **(kwargs or {}))
        if results := [y.clone() for y in call.results(returned, call.written) if y.is_floating_point()]:
            self.steps.append(Step(call, inputs, results, source_line()))
        return returned


@dataclass(frozen=True)
class Operator:
    """An ATen call that varies."""

    name: str
    source: str
    is_leak: bool
    # In the row's run alone and in the other, where both make it.
    steps: tuple[Step, Step] | None = None
    remark: str = ""


def own_change(usual: Step, now: Step, window: Window) -> float | None:
    """How far the call moves the row's result if it gets the inputs that it got alone. None if the bits stay."""
    inputs = []
    # It may get one more tensor now, such as a mask.
    for own, other in zip(now.inputs, (*usual.inputs, *now.inputs[len(usual.inputs) :]), strict=False):
        views = None if own.requires_grad or not own.is_floating_point() else window.common(own := own.clone(), other)
        if views is not None:
            views[0].copy_(views[1])
        inputs.append(own)
    with contextlib.suppress(RuntimeError):
        for own, other in zip(now.call(*inputs), usual.results, strict=False):
            if (views := window.common(own, other)) is not None and views[0].numel() and not is_same(*views):
                return token_change(*views)
    return None


def varying(usual: Sequence[Step], now: Sequence[Step], window: Window, is_leak: bool) -> list[Operator]:
    """Those that leak, or else those that round another way."""
    ours, theirs = ([(str(x.call.op), x.source) for x in steps] for steps in (usual, now))
    found: dict[tuple[str, str], Operator] = {}
    for kind, start, end, first, last in difflib.SequenceMatcher(None, ours, theirs, False).get_opcodes():
        if kind != "equal":
            step = now[first] if first < last else usual[start]
            remark = f"the code takes another way from here on: {len(now)} calls in place of {len(usual)}"
            found.setdefault(("", ""), Operator(str(step.call.op), step.source, is_leak, remark=remark))
            continue
        for a, b in zip(usual[start:end], now[first:last], strict=True):
            key = str(b.call.op), b.source
            size = None if key in found or b.call.is_random else own_change(a, b, window)
            if size is not None and is_beyond_rounding(size, step_of({"": a.results[0]})) == is_leak:
                found[key] = Operator(*key, is_leak, (a, b))
    return list(found.values())


def shapes(step: Step) -> str:
    return ", ".join(str(list(x.shape)) for x in step.inputs if x.is_floating_point())


def sums_of(step: Step) -> Iterator[str]:
    def function(*tensors: torch.Tensor) -> torch.Tensor:
        return step.call(*tensors)[0]

    why = explain(function, function, tuple(x.detach() for x in step.inputs))
    for line in repr(why.plan).splitlines():
        if "added" in line:
            yield line.partition("added")[2].rpartition(":")[0].strip() + (
                "" if why.matched > 0.99 else f" (a plan with {why.matched:.0%} equal bits)"
            )


def explanation(operator: Operator, may_probe: bool) -> tuple[str, ...]:
    """In sentences. Only a sum that is small enough is probed."""
    if operator.steps is None:
        return (operator.remark,) if operator.remark else ()
    usual, now = operator.steps
    if operator.is_leak:
        return ()
    if torch.Tag.pointwise in usual.call.op.tags:
        return ("it is elementwise, so its vector loop and the tail of that loop give other bits",)
    is_small = all(x.numel() <= MAX_EXPLAINED for x in (*now.inputs, *usual.inputs))
    if may_probe and is_small and usual.call.name in SUMS:
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            first, second = ("; ".join(sums_of(step)) for step in operator.steps)
            if first != second and first and second:
                return f"for {shapes(usual)} it adds {first}", f"for {shapes(now)} it adds {second}"
    return (f"it gets {shapes(now)} in place of {shapes(usual)}",) if shapes(now) != shapes(usual) else ()
