"""From what a test was seen to do, to the lines of `audit.jsonl`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import random
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from lastbit import _native
from lastbit._audit import tolerances
from lastbit._audit.assertions import Assertion, Watcher
from lastbit._audit.criteria import Helper, Known
from lastbit._audit.judging import Case, Verdict
from lastbit._audit.replay import tensor_of
from lastbit._audit.sides import Sides, sides_of
from lastbit._audit.statements import statement_at
from lastbit._audit.tape import Ref, Site, Undecided, same_layout
from lastbit._audit.tolerances import Worth
from lastbit._call import limits
from lastbit._call.faults import raising_faults

# A larger case that passes is not called again.
MOST_PROBED = 1 << 22


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """A kernel that is called again may draw random numbers, or warn."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices), warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Auditor:
    """It remembers which kinds of case have passed the whole method."""

    def __init__(self, root: str, time_limit: float) -> None:
        self.root, self.time_limit = root, time_limit
        self.function, self.passed = "", dict[Hashable, str]()

    def lines(self, watcher: Watcher, test: str, has_passed: bool) -> list[dict[str, Any]]:
        if (function := test.partition("[")[0]) != self.function:
            self.function, self.passed = function, {}
        with leaving_no_trace():
            found = [self.line(watcher, assertion, test, has_passed) for assertion in watcher.assertions]
        lines = [line for line in found if line is not None]
        if (obstacle := watcher.recorder.obstacle) is not None and not any(own["reason"] == obstacle for own in lines):
            lines.append(self.written(test, watcher.start, Verdict.undecided(obstacle), True, [], Worth()))
        return lines

    def written(self, test: str, site: Site, verdict: Verdict, held: bool, flags: list[str], worth: Worth) -> dict[str, Any]:
        figures = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in dataclasses.asdict(worth).items()}
        return {
            "test": test,
            "file": os.path.relpath(site.file, self.root),
            "line": site.line,
            "code": statement_at(*site)[1],
            "verdict": verdict.record["verdict"],
            "flags": flags,
            "reason": verdict.record["reason"],
            "details": list(verdict.details),
            "held": held,
            "one_run": verdict.one_run,
            "resolution": verdict.record.get("resolution"),
            **figures,
        }

    def line(self, watcher: Watcher, assertion: Assertion, test: str, has_passed: bool) -> dict[str, Any] | None:
        """None for what turns out to be no assertion that two tensors are close."""
        held, flags, worth, verdict = assertion.held, list[str](), Worth(), None
        try:
            if assertion.pair is None:
                raise Undecided(assertion.obstacle)
            sides: Sides | Undecided
            try:
                sides = sides_of(assertion.pair, assertion.around, os.path.basename(watcher.path))
            except Undecided as reason:
                sides = reason
            got, expected = assertion.pair if isinstance(sides, Undecided) else (sides.got, sides.expected)
            criterion = criterion_of(assertion, got, expected) if got.count == expected.count else None
            if isinstance(criterion, Helper):
                held = criterion.held
                if not criterion.tests_closeness():
                    return None
            if (has_passed and not held) or (isinstance(sides, Undecided) and not assertion.is_certain):
                return None
            if isinstance(sides, Undecided):
                raise sides
            flags += ["vacuous"] if criterion is not None and tolerances.is_vacuous(criterion) else []
            with raising_faults(), limits.limited(self.time_limit, None):
                case = Case(sides, watcher.recorder.tape)
                verdict = case.with_truth(case.fair(self.verdict(case, assertion.site, test)))
            if criterion is not None and verdict.truth is not None and case.got.is_floating_point():
                worth = tolerances.worth_of(criterion, tensor_of(expected), case.got, verdict.truth, verdict.passes)
                flags += ["flaky"] if (worth.failure_chance or 0) >= tolerances.FLAKY else []
        except Undecided as reason:
            verdict = Verdict.undecided(str(reason))
        except limits.OutOfTime:
            verdict = Verdict.undecided(f"the test is too large: its reference takes over {self.time_limit:g} s to trace")
        except Exception as error:
            fault = f"lastbit could not follow it: {type(error).__name__}: {error}"[:500]
            verdict = dataclasses.replace(verdict, details=[*verdict.details, fault]) if verdict else Verdict.undecided(fault)
        return None if has_passed and not held else self.written(test, assertion.site, verdict, held, flags, worth)

    def verdict(self, case: Case, site: Site, test: str) -> Verdict:
        """Of the cases of one test that are alike, the first gets the whole method. So does any that fails without."""
        sides = case.sides
        if sides.got.value is sides.expected.value and same_layout(sides.got.view, sides.expected.view):
            return Verdict({"verdict": _native.decide("no_arithmetic")[1], "reason": "it is a copy of the expected tensor"})
        dtypes = frozenset(x.dtype for x in case.inputs.values())
        kind = site, dtypes, frozenset(step.op for step in sides.reference.steps), frozenset(call.name for call in sides.calls)
        why = f"its reruns are those of {self.passed[kind]}" if kind in self.passed else None
        why = why or ("it is large" if case.elements > MOST_PROBED else None)
        if why is not None:
            once = case.once(case.obstacle or why)
            if once.passes or case.obstacle is not None:
                return once
        verdict = case.whole()
        if verdict.passes and verdict.one_run is None:
            self.passed[kind] = test[len(self.function) :] or "the first time"
        return verdict


def criterion_of(assertion: Assertion, got: Ref, expected: Ref) -> Known | Helper:
    if assertion.closeness is None:
        return Helper(assertion.conditions, got, expected)
    values = tensor_of(expected).cpu()
    is_swapped = assertion.pair is not None and got is assertion.pair[1]
    return Known(assertion.closeness, values.to(torch.complex128 if values.is_complex() else torch.float64), is_swapped)
