"""The verdict on the kernel's side of one assertion."""

from __future__ import annotations

import contextlib
import functools
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from lastbit import _native
from lastbit._adapters.torch_adapter import from_native, to_native
from lastbit._audit import inputs, intent
from lastbit._audit.replay import contents, laid_out, tensor_of
from lastbit._audit.sides import Sides, agrees
from lastbit._audit.tape import Ref, Tape, TooLarge, Value
from lastbit._call.arguments import Arguments
from lastbit._call.judging import judged
from lastbit._call.problem import Options, Problem, Reference, on_cpu_first
from lastbit._call.runner import FirstRun, Runner
from lastbit._results.outcome import Cause, Outcome

# A case with more elements in its inputs and result is not judged.
MAX_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    # Why the kernel was not called again.
    one_run: str | None = None

    @classmethod
    def undecided(cls, cause: Cause, reason: str) -> Verdict:
        return cls(Outcome.undecided(cause, reason))


class Case:
    """Both sides as functions of the reference's leaves."""

    def __init__(self, sides: Sides, tape: Tape) -> None:
        self.sides, self.tape, self.leaves = sides, tape, sides.reference.leaves
        self.elements = sides.got.count + sum(Ref(leaf, leaf.cover).count for leaf in self.leaves)
        if self.elements > MAX_ELEMENTS:
            raise TooLarge(f"the test is too large: its inputs and result have {self.elements:,} elements")
        self.got = tensor_of(sides.got).reshape(sides.expected.view.shape)
        self.inputs = dict(zip(inputs.names_of(sides), map(contents, self.leaves), strict=True))
        self.devices = [str(leaf.device) for leaf in self.leaves]
        self.varied = inputs.varied_inputs(sides, tape)
        self.obstacle = inputs.obstacle_to_reruns(sides, self.varied, tape)

    def close(self) -> None:
        """Its problem points back at it from Rust, where Python's collector cannot look."""
        vars(self).pop("posed", None)

    def given(self, tensors: dict[str, torch.Tensor]) -> tuple[dict[Value, torch.Tensor], dict[Any, Any]]:
        """The leaves of a run, and the dtypes that it has in place of the recorded ones."""
        leaves = {leaf: laid_out(x, leaf.cover) for leaf, x in zip(self.leaves, tensors.values(), strict=True)}
        return leaves, {leaf.cover.dtype: x.dtype for leaf, x in leaves.items() if x.dtype != leaf.cover.dtype}

    def reference(self, /, **tensors: torch.Tensor) -> torch.Tensor:
        device = "cpu" if all(x.is_cpu for x in tensors.values()) else None
        return self.sides.reference.run(*self.given(tensors), device)[0]

    @functools.cached_property
    def kernels_own(self) -> dict[Value, torch.Tensor]:
        return {leaf: contents(leaf) for leaf in self.sides.kernel.leaves if leaf not in self.sides.shared.values()}

    def kernel(self, /, **tensors: torch.Tensor) -> torch.Tensor:
        leaves, dtypes = self.given(tensors)
        own = {leaf: x.to(dtypes.get(x.dtype, x.dtype)) for leaf, x in self.kernels_own.items()}
        own |= {twin: leaves[leaf] for leaf, twin in self.sides.shared.items()}
        with compiling_nothing():
            return self.sides.kernel.run(own, dtypes)[0].reshape(self.got.shape)

    def problem(self, precision: str | None) -> Problem:
        held = (nth for nth, leaf in enumerate(self.leaves) if self.obstacle is None and leaf not in self.varied)
        reference = Reference(self.reference, devices=self.devices, held=frozenset(held))
        return on_cpu_first(reference, Arguments((), self.inputs), Options(False, precision, effects=False))

    @functools.cached_property
    def posed(self) -> Problem:
        return self.problem(intent.precision_of(self.sides))

    def runner(self, problem: Problem) -> Runner:
        return Runner(self.kernel, problem.signature, "torch", self.devices, is_kernel=True, guard=problem.guard)

    def once(self, why: str, problem: Problem | None = None) -> Verdict:
        """Judges the test's own run."""
        problem = problem or self.posed
        first = self.runner(problem).with_device(FirstRun([to_native(self.got).parts()], [], [], [], None))
        # A Triton kernel on CPU tensors stands for one on a GPU.
        first = first._replace(lacks_tf32=first.lacks_tf32 and not self.tape.launches)
        # `why` already says that other inputs were not judged.
        return Verdict(judged(problem, first, None, check_dtype=False).with_fields(not_judged=[]), why)

    def whole(self) -> Verdict:
        """With every step of the method, if the kernel can be called again."""
        if self.obstacle is not None:
            return self.once(self.obstacle)
        problem, runner = self.posed, self.runner(self.posed)
        # Made now, so that no run of the kernel counts it as its own work.
        _ = self.kernels_own
        try:
            first = runner.observed_run(problem.native.inputs)
        except Exception as error:
            cause = str(error).partition("\n")[0][:200]
            return self.once(f"called again, it raises {type(error).__name__}: {cause}")
        if not agrees(*(from_native(x, "cpu") for x in (first.outputs[0], to_native(self.got).parts()))):
            return self.once("called again, it gives another result")
        # The search for a Triton kernel's faulty line takes seconds for each assertion.
        first = first._replace(layout=None, inspector=first.inspector and replace(first.inspector, names_lines=False))
        outcome = judged(problem, first, runner, check_dtype=False)
        held = [name for name, leaf in zip(self.inputs, self.leaves, strict=True) if leaf not in self.varied]
        held = [name for name in held if self.inputs[name].is_floating_point()]
        if held and outcome.passes:
            outcome = outcome.with_note(f"not judged: other values of {', '.join(held[:6])}")
        return Verdict(outcome)

    def can_repeat(self) -> bool:
        with contextlib.suppress(Exception):
            return self.obstacle is None and agrees(self.kernel(**self.inputs), self.got)
        return False

    def fair(self, verdict: Verdict) -> Verdict:
        """The verdict, unless it accuses the kernel of what the test may mean it to do."""
        if (outcome := verdict.outcome).passes:
            return verdict
        doubt = intent.doubt_of(self.sides, self.tape, "quantisation" in outcome.kinds(), outcome.verdict == "lossy")
        if (scheme := intent.scheme_of(self.sides, self.tape)) is not None:
            if (quantised := self.once("it quantises", self.problem(scheme))).outcome.passes:
                return quantised
            doubt = "the kernel quantises where the reference does not, by a scheme that the test does not name"
        if doubt is None or not outcome.is_at_fault:
            return verdict
        return Verdict(
            Outcome.undecided("unclear_intent", doubt).with_note(f"otherwise {outcome.verdict}: {outcome.reason}")
        )

    def truth(self) -> _native.Tensor | None:
        # A reference without a formula need not run in float64.
        with contextlib.suppress(ValueError):
            return self.posed.native.truth()[0]
        return None


def compiling_nothing() -> AbstractContextManager[Any]:
    """A kernel under `torch.compile` refuses what it was not compiled for. Later tests may count its graphs."""
    is_loaded = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("fail_on_recompile") if is_loaded else contextlib.nullcontext()
