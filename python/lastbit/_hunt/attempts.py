"""Judges one call, and decides whether a failure counts."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from lastbit._call import limits
from lastbit._call.arguments import name_of
from lastbit._call.judging import judged
from lastbit._call.problem import Problem
from lastbit._call.runner import FirstRun, Runner
from lastbit._hunt.drafts import Draft, values_of
from lastbit._hunt.subject import Call, Function, Subject
from lastbit._results.outcome import Outcome


class Trial(NamedTuple):
    """What is asked of one try. It can be sent to another process."""

    # None for the example.
    draft: Draft | None
    described: str
    plants: frozenset[str | None] = frozenset()
    # It has unusual values.
    is_extreme: bool = False
    thorough: bool = False
    example_has_nan: bool = False
    reruns: bool = True
    # The line at fault is searched for, which takes many runs.
    names_lines: bool = False


@dataclass(frozen=True)
class Attempt:
    """`invalid`: the reference refuses the call, or has no single answer. `shared`: its own kernel fails too."""

    status: Literal["passed", "failed", "undecided", "refused", "invalid", "shared"]
    call: Call | None = None
    # None where nothing was judged.
    result: Outcome | None = None
    # What was raised.
    error: str = ""

    @property
    def record(self) -> dict[str, Any]:
        return self.result.record if self.result else {}

    @property
    def verdict(self) -> str:
        return str(self.record.get("verdict", ""))

    @property
    def outcome(self) -> str:
        """The verdict, or else "crashed" or "timeout"."""
        return self.result.verdict if self.result else ""


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().removesuffix(":").partition("\n")[0][:120]


def with_verdict(call: Call, result: Outcome) -> Attempt:
    return Attempt("failed" if result.is_at_fault else "passed" if result.passes else "undecided", call, result)


def in_full(
    subject: Subject, call: Call, problem: Problem, runner: Runner, first: FirstRun | None, names_lines: bool = True
) -> Attempt:
    """As `check` judges it."""
    runner = runner if subject.reruns else replace(runner, once=True)
    if first is None:
        problem, runner, first = problem.first_run(runner)
    first = first._replace(inspector=first.inspector and replace(first.inspector, names_lines=names_lines))
    result = judged(problem, first, runner if subject.reruns else None, subject.check_dtype)
    return with_verdict(call, result.with_fields(device=runner.main_device))


def has_meaning(subject: Subject, call: Call) -> bool:
    """Whether the reference accepts the call, and its answer is more than a convention of PyTorch's."""
    quirks = subject.new_survey("meaning", "FrameworkConventions") if call.draft.operands else None
    if quirks is not None and subject.answer(call, quirks) is not None:
        return not quirks.found
    return subject.answer(call) is not None


def has_one_answer(problem: Problem, first: FirstRun, plants: frozenset[Any], example_has_nan: bool) -> bool:
    if "ties" in plants and problem.native.obstacle is not None:
        # Without a formula, the reference's choice among ties would be the only right one.
        return False
    truth = [values_of(y) for nth, y in enumerate(problem.native.truth()) if nth not in first.left_out]
    outputs = [y for nth, y in enumerate(first.outputs) if nth not in first.left_out]
    if "nan" in plants:
        # A NaN may spread further than in the reference, as through a product with zero. It must not vanish.
        pairs = [(true, values_of(y)) for true, y in zip(truth, outputs, strict=False) if true.shape == y.shape]
        vanishes = any((np.isnan(true) & ~np.isnan(own)).any() for true, own in pairs)
        return vanishes or not any(np.isnan(true).any() for true in truth)
    if example_has_nan or not any(np.isnan(true).any() for true in truth):
        has_infinite_input = any(not np.isfinite(values_of(x)).all() for x in problem.native.inputs if x.is_float)
        return has_infinite_input or not any(np.isinf(true).any() for true in truth)
    return False


def writes_to_expanded(call: Call, runner: Runner, first: FirstRun) -> bool:
    """Several elements of such an argument are one place in memory, so a write to it has no meaning."""
    signature = runner.signature
    written = {*signature.changed, *(signature.slots[place].name for place, _ in first.changes)}
    names = [name_of(path) for path, _ in call.arguments.tensors(signature.parameters)]
    return any(operand.layout.expanded and names[nth] in written for nth, operand in call.draft.operands.items())


def reference_fails(subject: Subject, reference: Function | str, problem: Problem, reruns: bool) -> Outcome | None:
    """Its own kernel, in the call's dtypes."""
    if (own := subject.own(reference)) is not None:
        with contextlib.suppress(Exception):
            runner = replace(problem.runner(own.function, own.framework, own.devices), order=own.order, is_kernel=False)
            first = runner.first_run(problem.native.inputs)
            result = Outcome.from_json(problem.native.judge(first, runner if reruns else None, True, limits.for_core()))
            return result if result.is_at_fault else None
    return None


def attempt(subject: Subject, call: Call, trial: Trial) -> Attempt:
    """One run and its verdict. Only a call that does not pass that, or a `thorough` one, gets the whole method."""
    plants, operands = trial.plants, call.draft.operands.values()
    # The slope at a NaN is anyone's choice.
    call = call._replace(
        draft=replace(call.draft, forward_only=call.draft.forward_only or bool({"nan", "unread"} & plants))
    )
    grad = False if call.draft.forward_only else subject.grad
    # A task's constructors may refuse their arguments.
    for build in (subject.reference, subject.candidate):
        try:
            build(call.init)
        except Exception as error:
            return Attempt("invalid" if build is subject.reference else "refused", call, error=first_line(error))
    with subject.sides(call) as (candidate, reference):
        try:
            problem, runner = subject.pose(candidate, reference, call.arguments, grad)
            unjudged = runner.signature.unjudged | call.draft.unjudged
            runner = subject.watched(replace(runner, signature=replace(runner.signature, unjudged=unjudged)))
            if problem.native.obstacle is not None:
                # A trace that stopped early has not met what the reference would refuse later.
                subject.run_reference(call)
        except Exception as error:
            return Attempt("invalid", call, error=str(error))
        try:
            problem, runner, first = problem.first_run(replace(runner, once=True))
            runner = replace(runner, once=False)
        except Exception as error:
            # A large call is only shaped as it is traced, so the reference may refuse it too.
            return Attempt("invalid" if subject.answer(call) is None else "refused", call, error=first_line(error))
        if writes_to_expanded(call, runner, first):
            return Attempt("invalid", call)
        quick = with_verdict(call, judged(problem, first, None, subject.check_dtype))
        if quick.status == "passed" and not trial.thorough:
            return quick
        try:
            is_valid = has_one_answer(problem, first, plants, trial.example_has_nan) and has_meaning(subject, call)
        except ValueError:
            is_valid = False
        if is_valid:
            is_extreme = trial.is_extreme or any(0 in np.shape(operand.values) for operand in operands)

            def excuse(own: Attempt, reruns: bool) -> Attempt | None:
                shared = reference_fails(subject, reference, problem, reruns) if own.status == "failed" else None
                is_excused = shared and (is_extreme or "lossy" in (own.verdict, shared.verdict))
                return Attempt("shared", call, shared) if shared and is_excused else None

            if excused := excuse(quick, reruns=False):
                return excused
            # A fault that comes and goes must be judged on the run that showed it.
            whole = in_full(subject, call, problem, runner, None if grad else first, trial.names_lines)
            return excuse(whole, reruns=True) or whole
    if grad and "infinity" in plants:
        forward = call._replace(draft=replace(call.draft, forward_only=True))
        return attempt(subject, forward, trial)
    return Attempt("invalid", call)
