"""What a test shows of its intent. A kernel is not accused of a difference that the test itself asks for."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._audit.inputs import reads_by
from lastbit._audit.recorder import COPIES
from lastbit._audit.replay import Program
from lastbit._audit.sides import Sides, by_aten
from lastbit._audit.tape import Call, Step, Tape, Value, ancestry, size_of
from lastbit._lowering.trace import is_whole


def steps_in(program: Program, tape: Tape) -> list[Step]:
    """Its ATen calls, also those inside its Python calls."""
    spans = (tape.steps[step.time : step.end] if isinstance(step, Call) else [step] for step in program.steps)
    return [step for span in spans for step in span if not isinstance(step, Call)]


def values_in(steps: Iterable[Step]) -> set[Value]:
    return {own for step in steps for own in (*step.reads, *(ref.value for ref in step.results if ref))}


def dtypes_in(program: Program, tape: Tape) -> set[torch.dtype]:
    return {value.cover.dtype for value in values_in([*program.steps, *steps_in(program, tape)]) | set(program.leaves)}


def narrowest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    floats = (dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1)
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def precision_of(sides: Sides) -> str | None:
    """The narrowest dtype that the test gives the kernel, if the reference's inputs have none as narrow."""
    calls = {call for call in sides.calls if not call.backward}
    outside = [step for step in sides.kernel.steps if not isinstance(step, Call) and calls.isdisjoint(step.around())]
    given = {value.cover.dtype for value in values_in(outside).union(*(call.reads for call in sides.calls))}
    own = [leaf.cover.dtype for leaf in sides.reference.leaves]
    dtype = narrowest([*own, *given, *(call.autocast for call in sides.calls if call.autocast is not None)])
    return None if dtype == narrowest(own) else dtype_name(dtype)


def codes_in(program: Program, tape: Tape) -> set[torch.dtype]:
    """The dtypes that it quantises to. Rounding to whole numbers counts as int8."""
    rounds = any(step.name.startswith("round") for step in steps_in(program, tape))
    narrow = {dtype for dtype in dtypes_in(program, tape) if dtype.itemsize == 1 and dtype != torch.bool}
    return narrow | {torch.int8} if rounds else narrow


def scheme_of(sides: Sides, tape: Tape) -> str | None:
    """What the kernel's side is seen to quantise by, where the reference does not."""
    codes = codes_in(sides.kernel, tape) - codes_in(sides.reference, tape)
    return None if not codes else "fp8" if any(dtype.is_floating_point for dtype in codes) else "int8"


def has_own_randomness(sides: Sides, tape: Tape) -> bool:
    """An input that only the kernel gets is none, since it may be for another of its results."""
    kernel, shared = sides.kernel, set(sides.shared.values())
    drawn = {own for own in kernel.leaves if own.source == "drawn"}.difference(ancestry(shared, by_aten))
    inside = (ref.value for step in steps_in(kernel, tape) for ref in step.results if ref)
    # A lone integer is a seed.
    if any(own.source == "drawn" for own in inside) or any(
        size_of(own) <= 8 and is_whole(own.cover.dtype) for own in drawn
    ):
        return True
    for step in kernel.steps:
        made = {ref.value for ref in step.results if ref} | {value for _, value in step.writes}
        if not shared.isdisjoint(step.reads):
            if not (isinstance(step, Call) or step.is_opaque or drawn.isdisjoint(step.reads)):
                return True
            shared |= made
        elif not drawn.isdisjoint(step.reads):
            drawn |= made
    return False


def computes_inputs(sides: Sides) -> bool:
    """Whether the test does arithmetic before the kernel's call that the reference does not do."""
    start = min((step.time for step in sides.kernel.steps if isinstance(step, Call) or step.is_opaque), default=0)
    before = {step.name for step in sides.kernel.steps if step.time < start and step.reads}
    return bool(before - {step.name for step in sides.reference.steps} - COPIES)


def doubt_of(sides: Sides, tape: Tape, seems_quantised: bool, is_lossy: bool) -> str | None:
    """Why a difference from the reference need not be the kernel's fault."""
    reference, kernel = sides.reference, sides.kernel
    if not any(step.reads for step in reference.steps):
        return "the expected tensor is an input itself, so the difference may be meant"
    if any(leaf not in sides.shared and leaf.source != "literal" for leaf in reference.leaves):
        return "the reference uses values that the kernel was not seen to get"
    if has_own_randomness(sides, tape):
        return "the kernel uses random values that the reference does not"
    reads = reads_by(reference, sides, {*reference.leaves, *kernel.leaves}, tape)
    if any(ref.view.dtype.is_floating_point for ref in reads):
        return "the reference computes with numbers that it read into Python, so its formula lacks those steps"
    if is_lossy and computes_inputs(sides):
        return "the test computes the kernel's input in its own way, which may be what loses the digits"
    if seems_quantised and not codes_in(reference, tape):
        return "the kernel seems to quantise where the reference does not"
    return None
