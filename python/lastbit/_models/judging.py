"""The verdict on one unit."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch

from lastbit._adapters.torch_adapter import dtype_name, to_native
from lastbit._call.arguments import Arguments
from lastbit._call.effects import same_bits
from lastbit._call.judging import judged
from lastbit._call.problem import Options, Problem, Reference, on_cpu_first
from lastbit._call.runner import FirstRun, Runner
from lastbit._models.replay import Replay
from lastbit._models.sides import Model
from lastbit._models.unit import ORIGINAL, PORT, Unit
from lastbit._native import Tensor
from lastbit._results.outcome import Outcome

# Of a judgement's runs, this many bytes of outputs are kept.
LOGGED_BYTES = 256 << 20

Run = tuple[Sequence[Tensor], Sequence[Tensor]]


@dataclass
class Logged:
    """A runner that keeps the inputs and outputs of its runs."""

    runner: Runner
    runs: list[Run] = field(default_factory=list)
    is_complete: bool = True

    def note(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        size = sum(y.itemsize * torch.Size(y.shape).numel() for y in outputs)
        if self.runs and size * (len(self.runs) + 1) > LOGGED_BYTES:
            self.is_complete = False
        else:
            self.runs.append((inputs, outputs))
        return list(outputs)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.note(inputs, [y.copied() for y in self.runner(inputs)])

    def run_without_ones(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = [y.copied() for y in self.runner.run_without_ones(inputs)]
        self.note(inputs, outputs[: len(outputs) - len(self.runner.signature.leaves or ())])
        return outputs

    def run_packed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.runner.run_packed(inputs)


def renamed_outputs(outcome: Outcome, names: Mapping[str, str]) -> Outcome:
    """With the names that the model's user knows."""

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            # In a model it is mostly lastbit's replay that refuses a wider dtype, and not the module.
            return {key: renamed(item) for key, item in value.items() if key != "wider_refused"}
        if isinstance(value, list):
            return [renamed(item) for item in value]
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), value) if isinstance(value, str) else value

    return Outcome(renamed(outcome.record))


class Trial:
    """A unit's problem, which the port's runs are judged on."""

    def __init__(
        self,
        unit: Unit,
        grad: bool,
        *,
        borrows: bool = False,
        surroundings: Any = None,
        precision: str | None = None,
        edits: Mapping[tuple[str, int], Callable[..., Any]] | None = None,
    ) -> None:
        self.unit, around = unit, surroundings or contextlib.nullcontext
        self.candidate = Replay(unit, PORT, borrows=borrows, surroundings=around, edits=edits or {})
        self.reference = Replay(unit, ORIGINAL, surroundings=around)
        has_floats = any(output.recorded[ORIGINAL].requires_grad for output in unit.outputs.values())
        self.leaves = [name for name, given in unit.inputs.items() if given.has_gradient and grad and has_floats]
        if self.has_other_weights():
            # Equal values under another name may play another part, as in a weight norm.
            renamed = (x for x, w in unit.weights.items() if w.name.split(".")[-1] != (w.partner or "").split(".")[-1])
            self.leaves = sorted(set(self.leaves) - set(renamed), key=self.leaves.index)
        self.logged: Logged | None = None
        self.precision = precision
        try:
            self.problem = self.posed()
        except Exception:
            if not unit.adapts:
                raise
            # Its code does not work in the port's dtypes. Then any step may be rounded to the narrowest of those.
            dtypes = [x.value.dtype for x in unit.inputs.values()] + [unit.dtype_of(y) for y in unit.outputs.values()]
            narrowest = min((x for x in dtypes if x.is_floating_point and x.itemsize > 1), key=lambda x: x.itemsize)
            self.reference, self.precision = (
                replace(self.reference, keeps_dtypes=True),
                precision or dtype_name(narrowest),
            )
            self.problem = self.posed()

    def posed(self) -> Problem:
        unit = self.unit
        held = [name for name, given in unit.inputs.items() if given.is_held]
        # A weight that the port keeps in another form gets no gradient from it.
        asks = [name for name in self.leaves if name not in unit.weights or not self.has_other_weights()]
        options = Options(self.leaves or False, self.precision, hold=held, effects=False)
        arguments = Arguments((), {name: to_native(given.value) for name, given in unit.inputs.items()})
        problem = on_cpu_first(Reference(self.reference, devices=[unit.sides[ORIGINAL].device]), arguments, options)
        unasked = [nth for nth, name in enumerate(unit.inputs) if name not in asks]
        return replace(problem, signature=problem.signature.changing(unasked, marked=False))

    def has_other_weights(self) -> bool:
        port, shared = self.unit.sides[PORT], {weight.partner for weight in self.unit.weights.values()}
        shared |= self.unit.joints.keys()
        return isinstance(port, Model) and bool(port.parameters & (set(self.unit.candidates) - shared))

    @functools.cached_property
    def original(self) -> Runner:
        devices = [self.unit.sides[ORIGINAL].device]
        return Runner(self.reference, self.problem.signature, "torch", devices)

    @functools.cached_property
    def port(self) -> Runner:
        side = self.unit.sides[PORT]
        devices = [given.device for given in self.unit.inputs.values()] or [side.device]
        return self.problem.runner(self.candidate, side.framework, devices)

    def is_random(self) -> bool:
        """Whether two runs of the original differ, as they do with dropout."""
        if not self.problem.is_random:
            return False
        runs = ([y.copied() for y in self.original(self.problem.native.inputs)] for _ in range(2))
        return not all(map(same_bits, *runs))

    def outcome(self, first: FirstRun, runner: Logged | None) -> Outcome:
        outcome = judged(self.problem, first, cast("Runner | None", runner), check_dtype=False)
        outcome = outcome.with_fields(device=self.unit.sides[PORT].device)
        return renamed_outputs(outcome, {f"output_{name}": name for name in self.unit.outputs})

    def replayed(self) -> Outcome:
        """Runs the port, as often as the verdict needs."""
        inputs, self.logged = self.problem.native.inputs, Logged(self.port)
        first = self.port.first_run(inputs)
        first = first._replace(outputs=self.logged.note(inputs, [y.copied() for y in first.outputs]))
        return self.outcome(first, self.logged)

    def recorded_outputs(self) -> list[Tensor]:
        unit = self.unit
        return [to_native(unit.recorded(name, PORT).to(unit.dtype_of(y))) for name, y in unit.outputs.items()]

    def recorded(self) -> Outcome:
        """Judges what the port gave in its recorded run."""
        outputs = self.recorded_outputs()
        self.logged = Logged(self.original, [(self.problem.native.inputs, outputs)], is_complete=False)
        # A dump does not say which device it was made on.
        first = FirstRun(outputs, [], [], [], None)
        return self.outcome(self.port.with_device(first) if self.unit.sides[PORT].can_run else first, None)

    def repeats_its_record(self) -> bool:
        assert self.logged is not None
        return all(map(same_bits, self.logged.runs[0][1], self.recorded_outputs()))

    def runs_alike(self) -> int:
        """How many runs the port had, if the original gives the same bits in each. Else 0."""
        assert self.logged is not None
        with contextlib.suppress(Exception):
            if all(all(map(same_bits, outputs, self.original(inputs))) for inputs, outputs in self.logged.runs):
                return len(self.logged.runs)
        return 0

    def explanation(self) -> dict[str, Any]:
        """The port's rounding plan, and how it differs from the original's."""
        native, inputs = self.problem.native, self.problem.native.inputs
        runner = self.port if self.unit.can_run else None
        plan, matched, ambiguities, summary = native.explain(
            runner(inputs) if runner else self.recorded_outputs(), runner
        )
        theirs, _, _, their_summary = native.explain(self.original(inputs), self.original)
        summary = f"The port: {summary} The original: {their_summary}"
        record = {"matched": matched, "summary": summary, "steps": plan.steps(), "ambiguities": ambiguities}
        return {**record, "differences": theirs.differences(plan)}
