"""`explain`, and the plans that it finds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lastbit import _adapters, _native
from lastbit._call.arguments import Arguments, is_tensor, leaves
from lastbit._call.effects import same_bits
from lastbit._call.faults import raising_faults
from lastbit._call.gradients import Grad
from lastbit._call.lending import library_function
from lastbit._call.placement import Placement
from lastbit._call.problem import native, prepare
from lastbit._call.signature import Role, Signature
from lastbit._results.public import notebook_text


@dataclass(frozen=True)
class Change:
    """One change that brings a kernel nearer to the bits of another.

    Attributes:
        step: The name of the step of the first plan that it is in.
        before: The expression as it is, after the earlier changes.
        after: The expression that takes its place.
        definitions: The new names that `after` uses, each as `name = expression`.
        matched: The share of equal bits with this change and the earlier ones, on seeded normal inputs.
        uncertain: The change does not show in the first kernel's bits, so that kernel may have it already.
        source: The first kernel's line, as "file.py:42", if the kernel is written in PyTorch. Else None.
    """

    step: str
    before: str
    after: str
    definitions: list[str]
    matched: float
    uncertain: bool
    source: str | None


class Plan:
    """A formula, and how a kernel rounds each of its steps. It prints as those steps."""

    def __init__(self, plan: _native.Plan) -> None:
        self._plan = plan

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Reads the JSON file at `path`, which this release or an earlier one saved."""
        try:
            with open(path, encoding="utf-8-sig") as file:
                # One more than the longest plan, which the reader then refuses.
                return cls(_native.Plan(file.read(_native.MAX_PLAN_BYTES + 1)))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @classmethod
    @raising_faults()
    def named(
        cls, name: str, reference: Callable[..., Any] | str, inputs: Any, *, kwargs: Mapping[str, Any] | None = None
    ) -> Plan:
        """The reference as a GPU or a typical kernel computes it.

        `name` is one of those of `--impl plan:NAME`, such as "h100". The other arguments are those of `check`.
        """
        # Only the formula is wanted, so the candidate is never called.
        problem, _ = prepare(lambda: None, reference, Arguments.of(inputs, kwargs), False, None, effects=False)
        return cls(problem.native.named_plan(name))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan to `path` as JSON."""
        Path(path).write_text(self.to_json(), encoding="utf-8")

    def to_json(self) -> str:
        """The plan as JSON text, which every later release can read."""
        return self._plan.to_json()

    def changes(self, other: Plan) -> list[Change]:
        """What to change in this plan to get the bits of `other`. Each mends most, after those before it."""
        return [Change(*fields) for fields in self._plan.changes(other._plan)]

    def differences(self, other: Plan) -> list[str]:
        """The changes to get the bits of `other`, in words, after a warning for each plan that missed its kernel."""
        return self._plan.differences(other._plan)

    def run(self, *tensors: Any) -> Any:
        """The outputs for one tensor per input of the formula, in the kind of the first."""
        framework = next(filter(None, map(_adapters.framework_of, tensors)), "numpy")
        adapter = _adapters.named(framework)
        device = next((adapter.device(x) for x in tensors if _adapters.framework_of(x) == framework), "cpu")
        results = self._plan.run([native(x) for x in tensors], library_function)
        outputs = [adapter.from_native(y, device) for y in results]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def emit(self, language: str) -> str:
        """The plan as source code. `language` is "cuda", "c", "triton" or "torch"."""
        return self._plan.emit(language)

    def __repr__(self) -> str:
        return "\n".join(self._plan.steps())


def attributes_of(arguments: Arguments) -> dict[str, Any]:
    named = (*leaves(arguments.args, "input"), *leaves(arguments.kwargs, "keyword"))
    return {name: value for name, value in named if not is_tensor(value)}


@dataclass(frozen=True, repr=False)
class Explanation:
    """The simplest plan that was found to reproduce a kernel's bits, or the nearest one. It prints as a report.

    Attributes:
        plan: The plan.
        matched: The share of elements with equal bits, on inputs that the search never saw.
        ambiguities: What the data cannot tell, in sentences.
    """

    plan: Plan
    matched: float
    ambiguities: tuple[str, ...]
    _summary: str
    # The formula's inputs: the arguments, weights, upstream gradients and captured tensors.
    _inputs: list[_native.Tensor] = field(compare=False)
    _signature: Signature = field(compare=False)

    def run(self, *inputs: Any, upstream: Any = None, **kwargs: Any) -> Any:
        """The formula under the plan, for tensors of the shapes that were explained.

        Other arguments are part of the formula: they may be left out, but not changed. With gradients, the result
        is the outputs and then the gradients, under `upstream` or all ones.
        """
        arguments, signature = Arguments(inputs, kwargs), self._signature
        attributes, places = attributes_of(signature.arguments), signature.places(Role.UPSTREAM)
        for name, value in attributes_of(arguments).items():
            if attributes.get(name, value) != value:
                raise ValueError(f"the plan was found with {name} = {attributes[name]!r}, not {value!r}")
        given, explained = [value for _, value in arguments.tensors()], signature.placement
        if len(given) != len(explained.sources):
            raise TypeError(f"the plan takes {len(explained.sources)} tensors, not {len(given)}")
        if len(explained.members) < len(given):
            placement = Placement(given)
            if [source[:2] for source in placement.sources] != [source[:2] for source in explained.sources]:
                raise ValueError("the plan was found with arguments that share memory, so these must share it too")
            given = placement.inputs
        tensors = given + self._inputs[len(given) :]
        for index in signature.pinned:
            if not same_bits(native(tensors[index]), self._inputs[index]):
                raise ValueError(f"the plan holds only for the values that {signature.slots[index].name} had")
        seeds = [upstream] if is_tensor(upstream) else upstream
        if seeds is None:
            seeds = [np.ones(self._inputs[index].shape, np.float32) for index in places]
        if len(seeds) != len(places):
            raise TypeError(f"the plan takes {len(places)} upstream gradients, not {len(seeds)}")
        for index, seed in zip(places, seeds, strict=True):
            tensors[index] = native(seed)
        return self.plan.run(*tensors)

    def emit(self, language: str) -> str:
        """The plan as source code. `language` is "cuda", "c", "triton" or "torch"."""
        return self.plan.emit(language)

    def __repr__(self) -> str:
        summary = self._summary.splitlines()
        steps = [line for line in repr(self.plan).splitlines() if line not in summary]
        return "\n  ".join([*summary, *steps, *(f"({x})" for x in self.ambiguities)])

    def _repr_html_(self) -> str:
        return notebook_text(repr(self))


@raising_faults()
def explain(
    candidate: Callable[..., Any] | Any,
    reference: Callable[..., Any] | str,
    inputs: Any,
    grad: Grad = False,
    *,
    kwargs: Mapping[str, Any] | None = None,
    borrow: bool = False,
) -> Explanation:
    """Finds the simplest rounding plan that reproduces the bits of `candidate`.

    The arguments that are not listed here are those of `check`.

    Args:
        candidate: The kernel. Or its saved output, or a tuple of them: a part of those then confirms the plan.
        reference: As in `check`. It must have a formula.
        borrow: Let the plan call the framework's own `exp` or the like, where that gives the kernel's bits. Such a plan
            runs only from Python.
    """
    if grad and not callable(candidate):
        raise TypeError("grad=True needs a function; for a saved gradient, give the backward pass as the reference")
    problem, runner = prepare(
        candidate, reference, Arguments.of(inputs, kwargs), grad, None, effects=callable(candidate)
    )
    operands = problem.native.inputs
    borrowing = (*runner.lender(), borrow)
    if callable(candidate):
        plan, matched, ambiguities, summary = problem.native.explain(runner(operands), runner, borrowing)
        if runner.framework == "torch":
            # A kernel that has no formula, or calls one that cannot be seen, gets no lines.
            with contextlib.suppress(_native.Refusal, ValueError):
                own, _ = prepare(candidate, candidate, Arguments.of(inputs, kwargs), grad, None)
                plan = own.native.with_source_lines(plan)
    else:
        saved = [native(value) for _, value in Arguments.of(candidate, None).tensors()]
        plan, matched, ambiguities, summary = problem.native.explain(saved, None, borrowing)
    return Explanation(Plan(plan), matched, tuple(ambiguities), summary, operands, problem.signature)
