"""Asks the core for the verdict on a kernel's first run."""

from __future__ import annotations

from lastbit._call import limits
from lastbit._call.faults import noticing_faults
from lastbit._call.problem import Problem
from lastbit._call.runner import FirstRun, Runner
from lastbit._results.outcome import Outcome


def judged(problem: Problem, first: FirstRun, runner: Runner | None, check_dtype: bool) -> Outcome:
    """A kernel may break a router's near ties in another way than the reference, so each way is tried."""

    def under(problem: Problem) -> Outcome:
        with noticing_faults("in a rerun"):
            return Outcome.from_json(problem.native.judge(first, runner, check_dtype, limits.for_core()))

    own = under(problem)
    for other in map(under, problem.alternatives() if own.is_at_fault else ()):
        if other.passes:
            return other.with_note("it breaks near ties in the reference's choices another way, which is also right")
    return own
