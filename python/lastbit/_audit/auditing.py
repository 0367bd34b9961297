"""From what a test was seen to do, to the lines of `audit.jsonl`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import random
import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lastbit._audit import seeds, tolerances
from lastbit._audit.assertions import Assertion, Watcher
from lastbit._audit.criteria import Helper, criterion_of
from lastbit._audit.judging import MAX_ELEMENTS, Case, Verdict
from lastbit._audit.replay import tensor_of
from lastbit._audit.sides import Sides, is_copy, sides_of
from lastbit._audit.statements import statement_at
from lastbit._audit.tape import Call, Site, TooLarge, Undecided
from lastbit._audit.tolerances import ToleranceQuality
from lastbit._call import limits
from lastbit._call.faults import raising_faults
from lastbit._results.outcome import Outcome

# A larger case that passes is not called again.
MAX_PROBED = 1 << 20


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """A kernel that is called again may draw random numbers, or warn."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices), warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@dataclass
class Line:
    """What is known of one assertion so far."""

    test: str
    site: Site
    held: bool = True
    verdict: Verdict | None = None
    kernel: str | None = None
    notes: Sequence[str] = ()
    is_vacuous: bool = False
    worth: ToleranceQuality = field(default_factory=ToleranceQuality)
    # It has turned out to be no assertion that two tensors are close.
    is_dropped: bool = False
    # It may be what failed the test.
    may_fail: bool = False

    @property
    def counts(self) -> bool:
        return not self.is_dropped and (self.held or self.may_fail)

    def written(self, root: str) -> dict[str, Any]:
        assert self.verdict is not None
        outcome, figures = self.verdict.outcome, dataclasses.asdict(self.worth)
        flags = {"vacuous": self.is_vacuous, "flaky": (self.worth.failure_chance or 0) >= tolerances.FLAKY}
        return {
            "test": self.test,
            "file": os.path.relpath(self.site.file, root),
            "line": self.site.line,
            "code": statement_at(*self.site)[1],
            "verdict": outcome.verdict,
            "flags": [flag for flag, is_set in flags.items() if is_set],
            "reason": outcome.reason,
            "kernel": self.kernel,
            "details": [*outcome.evidence(), *self.notes],
            "cause": outcome.record.get("cause"),
            "next_step": outcome.next_step(),
            "held": self.held,
            "one_run": self.verdict.one_run,
            "resolution": outcome.record.get("resolution"),
            "suggested": tolerances.text_of(self.worth.limits),
            **{name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in figures.items()},
        }


def kernel_of(sides: Sides, assertion: Assertion) -> str:
    """Which side was taken for the kernel."""
    names = dict.fromkeys(call.name for call in sides.calls if not call.backward)
    is_first = assertion.pair is not None and sides.got is assertion.pair[0]
    return ", ".join(list(names)[:3]) or f"the {'first' if is_first else 'second'} of the two tensors"


def settings_of(call: Call) -> Hashable:
    """Whole numbers are left out, since most are sizes."""
    given = (
        (*call.args, *call.kwargs.values(), *vars(call.op).values())
        if call.state
        else (*call.args, *call.kwargs.values())
    )
    return call.name, *(x for x in given if x is None or isinstance(x, (float, bool, str)))


class Auditor:
    """It remembers which kinds of case of the running test function have passed the whole method."""

    def __init__(self, root: str, time_limit: float) -> None:
        self.root, self.time_limit = root, time_limit
        self.function, self.passed = "", dict[Hashable, str]()

    def lines(self, watcher: Watcher, test: str, has_passed: bool) -> list[dict[str, Any]]:
        if (function := test.partition("[")[0]) != self.function:
            self.function, self.passed = function, {}
        lines = [Line(test, assertion.site, assertion.held) for assertion in watcher.assertions]
        with leaving_no_trace() if lines else contextlib.nullcontext():
            for line, assertion in zip(lines, watcher.assertions, strict=True):
                # Tensors that differ are meant to, unless that has ended the test.
                is_negated = statement_at(*line.site)[1].startswith(("assert not torch.", "assert not np."))
                line.may_fail = not (has_passed or is_negated) and line is lines[-1]
                if assertion.passed_over:
                    line.notes = [f"not judged: {assertion.passed_over} earlier passes of this line"]
                self.complete(line, assertion, watcher)
        obstacle = watcher.recorder.obstacle
        if obstacle is not None and all(own.obstacle != obstacle for own in watcher.assertions):
            lines.append(Line(test, watcher.start, verdict=Verdict.undecided("unfollowed_test", obstacle)))
        return [line.written(self.root) for line in lines if line.counts]

    def complete(self, line: Line, assertion: Assertion, watcher: Watcher) -> None:
        """No fault of lastbit's own may end the tests."""
        try:
            with raising_faults(), limits.limited(self.time_limit, None), contextlib.ExitStack() as undo:
                self.examine(line, assertion, watcher, undo)
        except Undecided as reason:
            line.verdict = Verdict.undecided(reason.cause, str(reason))
        except limits.OutOfTime:
            line.verdict = Verdict.undecided(
                "large_test", f"the test is too large: its reference took over {self.time_limit:g} s"
            )
        except Exception as error:
            fault, own = f"lastbit could not follow it: {type(error).__name__}: {error}"[:500], line.verdict
            line.verdict = (
                Verdict(own.outcome.with_note(fault), own.one_run)
                if own
                else Verdict.undecided("unfollowed_test", fault)
            )

    def examine(self, line: Line, assertion: Assertion, watcher: Watcher, undo: contextlib.ExitStack) -> None:
        if assertion.pair is None:
            raise Undecided(assertion.obstacle)
        if not line.counts:
            return
        if is_copy(assertion.pair):
            line.verdict = Verdict(Outcome.of_fact("no_arithmetic", "the two tensors are copies of one"))
            if assertion.is_aliased:
                line.verdict = Verdict.undecided(
                    "aliased", "it compares a result with itself: the two tensors share their memory"
                )
                line.is_vacuous = True
            return
        sides = sides_of(assertion.pair, assertion.around, os.path.basename(watcher.path))
        got, expected = assertion.pair if isinstance(sides, str) else (sides.got, sides.expected)
        line.is_dropped = isinstance(sides, str) and not assertion.is_certain
        if isinstance(sides, str):
            line.verdict = Verdict.undecided("no_reference", sides)
        if line.is_dropped or got.count != expected.count:
            return
        if (elements := got.count) > MAX_ELEMENTS // 2:
            raise TooLarge(f"the test is too large: it compares {elements:,} elements")
        if isinstance(criterion := criterion_of(assertion, got, expected), Helper):
            line.held, line.is_dropped = criterion.held, not criterion.tests_closeness()
        if not line.counts:
            return
        line.is_vacuous, truth, other_runs = tolerances.is_vacuous(criterion), None, None
        if not isinstance(sides, str):
            case = undo.enter_context(contextlib.closing(Case(sides, watcher.recorder.tape)))
            line.verdict = case.fair(self.verdict(case, line))
            line.kernel = kernel_of(sides, assertion)
            other_runs = functools.partial(seeds.other_runs, case) if line.verdict.outcome.passes else None
            truth = case.truth() if line.verdict.outcome.passes or line.verdict.outcome.is_at_fault else None
        if line.verdict is not None and got.view.dtype.is_floating_point and expected.view.dtype.is_floating_point:
            tensors = tensor_of(expected), tensor_of(got).reshape(expected.view.shape)
            line.worth = tolerances.worth_of(criterion, *tensors, truth, other_runs)

    def verdict(self, case: Case, line: Line) -> Verdict:
        """Of a test's cases that are alike, the first gets the whole method. So does any that does not pass without."""
        dtypes, ops = (x.dtype for x in case.inputs.values()), (step.op for step in case.sides.reference.steps)
        calls = (*case.sides.calls, *case.sides.references_calls)
        kind = line.site, frozenset(dtypes), frozenset(ops), frozenset(map(settings_of, calls))
        why = self.passed.get(kind) or ("it is large" if case.elements > MAX_PROBED else None)
        if why is not None and case.obstacle is None and (once := case.once(why)).outcome.passes:
            return once
        verdict = case.whole()
        if verdict.outcome.passes and verdict.one_run is None:
            self.passed[kind] = f"a case like it passed the other runs {line.test[len(self.function) :]}".rstrip()
        return verdict
