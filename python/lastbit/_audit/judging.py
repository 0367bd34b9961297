"""The verdict on the kernel's side of one assertion."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lastbit import _native
from lastbit._adapters.torch_adapter import dtype_name, to_native
from lastbit._api.check import judged
from lastbit._api.results import passes
from lastbit._audit.replay import Program, contents, laid_out, tensor_of
from lastbit._audit.sides import Sides, agrees, by_aten
from lastbit._audit.tape import Call, Ref, Step, Tape, Undecided, Value, ancestry
from lastbit._call.arguments import Arguments
from lastbit._call.problem import Options, Problem, Reference, on_cpu_first
from lastbit._call.runner import FirstRun, Runner

# A case with more elements in its inputs and result is not judged.
MOST_ELEMENTS = 1 << 25
# A tensor that is made from random numbers by these alone can hold any values.
FREE = frozenset({"_to_copy", "clone", "copy_", "mul", "mul_", "div", "div_", "add", "add_", "sub", "sub_", "neg"})


@dataclass(frozen=True)
class Verdict:
    record: dict[str, Any]
    details: Sequence[str] = ()
    # Why the kernel was not called again.
    one_run: str | None = None
    truth: _native.Tensor | None = None

    @classmethod
    def undecided(cls, reason: str) -> Verdict:
        return cls({"verdict": _native.decide("no_truth")[1], "reason": reason})

    @property
    def passes(self) -> bool:
        return self.record["verdict"] in ("sound", "rounded")

    @property
    def accuses(self) -> bool:
        return self.record["verdict"] in ("lossy", "wrong")


def is_free(value: Value) -> bool:
    """Whether the test gave it no structure that the kernel may rely on, such as rows that sum to one."""
    found = ancestry([value], by_aten)
    are_drawn = (own.source in ("drawn", "outside") if own.step is None else own.step.name in FREE for own in found)
    return value.cover.dtype.is_floating_point and all(are_drawn)


def steps_inside(tape: Tape, program: Program) -> Iterator[Step]:
    for step in program.steps:
        yield from tape.steps[step.time : step.end] if isinstance(step, Call) else [step]


def dtypes_in(steps: Iterator[Step] | Sequence[Step]) -> set[torch.dtype]:
    values = (own for step in steps for own in (*step.reads, *(ref.value for ref in step.results if ref)))
    return {value.cover.dtype for value in values}


class Case:
    def __init__(self, sides: Sides, tape: Tape) -> None:
        self.sides, self.tape = sides, tape
        self.leaves = list(sides.reference.leaves)
        self.got = tensor_of(sides.got).reshape(sides.expected.view.shape)
        elements = self.got.numel() + sum(Ref(leaf, leaf.cover).count for leaf in self.leaves)
        if elements > MOST_ELEMENTS:
            raise Undecided(f"the test is too large: its inputs and result have {elements:,} elements")
        self.elements = elements
        self.inputs = {f"input_{nth}": contents(leaf) for nth, leaf in enumerate(self.leaves)}

    @functools.cached_property
    def varied(self) -> set[Value]:
        """The inputs to which both sides would follow other values, and which no other input is tied to."""
        sides, kernel = self.sides, self.sides.kernel
        passed, taken = set[Value](), set(kernel.leaves)
        for call in (step for step in kernel.steps if isinstance(step, Call)):
            # A module may have packed its weights, and a function may find a tensor elsewhere than in its arguments.
            inside = self.tape.steps[call.time + 1 : call.end]
            found = {own for step in inside for own in step.reads if own.time <= call.time} - set(call.reads)
            passed |= {ref.value for ref in call.state.values()} | ancestry(found, by_aten).keys()
        needed = {*self.leaves, *taken, *(own for step in kernel.steps for own in step.reads)}
        behind = {leaf: ancestry([leaf], by_aten).keys() - {leaf} for leaf in {*self.leaves, *taken}}
        tied = {own for leaf, found in behind.items() if (both := found & needed) for own in (leaf, *both)}
        alike = {leaf for leaf, twin in sides.shared.items() if twin is leaf or leaf.step is twin.step is None}
        usable = (leaf for leaf in alike if sides.shared[leaf] in taken - passed - tied and leaf not in tied)
        return set(filter(is_free, usable))

    def reads_into(self, program: Program, inputs: set[Value]) -> list[Ref]:
        """What Python read of the inputs before the program's last step, and may have used in it as a constant."""
        end = max((step.time for step in program.steps), default=0)
        own = program.steps if program is self.sides.kernel else self.sides.calls
        calls = [call for call in own if isinstance(call, Call)]
        if program is self.sides.kernel:
            calls += self.sides.references_calls
        reads = [ref for time, ref in self.tape.reads if time <= end if not any(own.time < time <= (own.end or 0) for own in calls)]
        if not reads:
            return []
        following, others = set(inputs), set() if program is self.sides.kernel else set(self.sides.kernel.steps)
        for step in self.tape.steps[:end]:
            if not (isinstance(step, Call) or step in others or following.isdisjoint(step.reads)):
                following.update((ref.value for ref in step.results if ref), (value for _, value in step.writes))
        results = {ref.value for call in self.sides.calls for ref in call.results if ref}
        return [ref for ref in reads if ref.value in following and ref.value not in results]

    @functools.cached_property
    def precision(self) -> str | None:
        """The narrowest dtype that the test itself gives the kernel, if the reference's inputs have none such."""
        calls, steps = self.sides.calls, self.sides.kernel.steps
        inner = {call for call in calls if not call.backward}
        outside = [step for step in steps if not isinstance(step, Call) and inner.isdisjoint(step.around())]
        given = dtypes_in(outside) | {value.cover.dtype for call in calls for value in call.reads}
        given |= {call.autocast for call in calls if call.autocast is not None}

        def narrowest(dtypes: Any) -> Any:
            floats = (dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1)
            return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)

        own = [x.dtype for x in self.inputs.values()]
        dtype = narrowest([*own, *given])
        return None if dtype == narrowest(own) else dtype_name(dtype)

    def given(self, tensors: Sequence[torch.Tensor]) -> tuple[dict[Value, torch.Tensor], dict[Any, Any]]:
        """The leaves of a run, and the dtypes that it has in place of the recorded ones."""
        leaves = {leaf: laid_out(x, leaf.cover) for leaf, x in zip(self.leaves, tensors, strict=True)}
        return leaves, {leaf.cover.dtype: x.dtype for leaf, x in leaves.items() if x.dtype != leaf.cover.dtype}

    def reference(self, **tensors: torch.Tensor) -> torch.Tensor:
        device = "cpu" if all(x.is_cpu for x in tensors.values()) else None
        return self.sides.reference.run(*self.given(list(tensors.values())), device)[0]

    @functools.cached_property
    def kernels_own(self) -> dict[Value, torch.Tensor]:
        return {leaf: contents(leaf) for leaf in self.sides.kernel.leaves if leaf not in self.sides.shared.values()}

    def kernel(self, **tensors: torch.Tensor) -> torch.Tensor:
        leaves, dtypes = self.given(list(tensors.values()))
        own = {leaf: x.to(dtypes.get(x.dtype, x.dtype)) for leaf, x in self.kernels_own.items()}
        own |= {twin: leaves[leaf] for leaf, twin in self.sides.shared.items()}
        return self.sides.kernel.run(own, dtypes)[0].reshape(self.got.shape)

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why the kernel cannot be called again on other values."""
        kernel = self.sides.kernel
        if own := next((step.obstacle for step in kernel.steps if step.obstacle), None):
            return own
        if any(call.autocast for call in self.sides.calls):
            return "it ran under autocast"
        if not self.varied:
            return "the test gives each of its inputs a structure that the kernel may rely on"
        if self.reads_into(self.sides.reference, self.varied) or self.reads_into(kernel, self.varied):
            return "values of its inputs were read into Python, and other values could take another path"
        if any(leaf not in self.sides.shared and leaf.source != "literal" and leaf.calls for leaf in self.leaves):
            return "the reference uses a result of the kernel"
        return None

    def problem(self, precision: str | None) -> Problem:
        held = frozenset(nth for nth, leaf in enumerate(self.leaves) if self.obstacle is None and leaf not in self.varied)
        reference = Reference(self.reference, devices=[str(leaf.device) for leaf in self.leaves], held=held)
        return on_cpu_first(reference, Arguments((), self.inputs), Options(False, precision, effects=False))

    @functools.cached_property
    def posed(self) -> Problem:
        return self.problem(self.precision)

    def runner(self, problem: Problem) -> Runner:
        return Runner(self.kernel, problem.signature, "torch", [str(leaf.device) for leaf in self.leaves], is_kernel=True, guard=problem.guard)

    def judged(self, problem: Problem, runner: Runner | None, one_run: str | None) -> Verdict:
        first = self.runner(problem).with_device(FirstRun([to_native(torch.view_as_real(self.got.resolve_conj()) if self.got.is_complex() else self.got)], [], [], [], None))
        record, message = judged(problem, first, runner, check_dtype=False)
        details = [line.strip() for line in message.splitlines()[1:] if "not judged: other inputs" not in line or runner]
        return Verdict(record, details, one_run)

    def once(self, why: str) -> Verdict:
        return self.judged(self.posed, None, why)

    def whole(self) -> Verdict:
        """With every step of the method, unless the kernel cannot be called again."""
        if self.obstacle is not None:
            return self.once(self.obstacle)
        try:
            again = self.kernel(**self.inputs)
        except Exception as error:
            return self.once(f"called again, it raises {type(error).__name__}")
        if not agrees(again, self.got):
            return self.once("called again, it gives another result")
        return self.judged(self.posed, self.runner(self.posed), None)

    def scheme(self) -> str | None:
        """The scheme that the kernel's side is seen to quantise by, where the reference does not."""
        own = dtypes_in(steps_inside(self.tape, self.sides.kernel)) | {leaf.cover.dtype for leaf in self.sides.kernel.leaves}
        own -= dtypes_in(self.sides.reference.steps) | {leaf.cover.dtype for leaf in self.leaves}
        narrow = [dtype for dtype in own if dtype.itemsize == 1 and dtype != torch.bool]
        rounds = [
            any(step.name.startswith("round") for step in steps if not isinstance(step, Call))
            for steps in (steps_inside(self.tape, self.sides.kernel), self.sides.reference.steps)
        ]
        if any(dtype.is_floating_point for dtype in narrow):
            return "fp8"
        return "int8" if narrow or rounds == [True, False] else None

    def doubt(self, verdict: Verdict) -> str | None:
        """Why a difference from the reference need not be the kernel's fault."""
        sides = self.sides
        if not any(step.reads for step in sides.reference.steps):
            return "the expected tensor is an input itself, so the difference may be meant"
        if any(leaf not in sides.shared and leaf.source != "literal" for leaf in self.leaves):
            return "the reference uses values that the kernel was not seen to get"
        if any(leaf.source == "drawn" and leaf not in sides.shared.values() for leaf in sides.kernel.leaves) or any(
            value.source == "drawn" for step in steps_inside(self.tape, sides.kernel) for ref in step.results if ref for value in [ref.value]
        ):
            return "the kernel uses random values that the reference does not"
        reads = self.reads_into(sides.reference, {*self.leaves, *sides.kernel.leaves})
        if any(ref.view.dtype.is_floating_point for ref in reads):
            return "the reference computes with numbers that it read into Python, so its formula lacks those steps"
        if any(finding["kind"] == "quantisation" for finding in verdict.record["findings"]) and self.got.is_floating_point() and not any(dtype.itemsize == 1 and dtype != torch.bool for dtype in dtypes_in(sides.reference.steps)):
            return "the kernel seems to quantise where the reference does not"
        return None

    def fair(self, verdict: Verdict) -> Verdict:
        """The verdict, unless it accuses the kernel of what the test may mean it to do."""
        if not verdict.accuses:
            return verdict
        if (scheme := self.scheme()) is not None:
            quantised = self.judged(self.problem(scheme), None, "it quantises")
            if passes(quantised.record):
                return quantised
            doubt: str | None = "the kernel quantises where the reference does not, by a scheme that the test does not name"
        elif (doubt := self.doubt(verdict)) is None:
            return verdict
        details = [f"otherwise {verdict.record['verdict']}: {verdict.record['reason']}"]
        return replace(Verdict.undecided(str(doubt)), details=details, one_run=verdict.one_run)

    def with_truth(self, verdict: Verdict) -> Verdict:
        if verdict.passes or verdict.accuses:
            # A reference need not run in float64.
            with contextlib.suppress(ValueError):
                return replace(verdict, truth=self.posed.native.truth()[0])
        return verdict
