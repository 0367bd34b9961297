"""Asks the core for the verdict on a kernel's first run."""

from __future__ import annotations

from lastbit._call import limits
from lastbit._call.faults import noticing_faults
from lastbit._call.problem import Problem
from lastbit._call.reach import names_used_by
from lastbit._call.runner import FirstRun, Runner
from lastbit._results.outcome import Outcome

# These may choose signs, pivots or bases. Only a formula knows which choices are right.
FACTORIZATIONS = frozenset({"eig", "eigh", "svd", "qr", "lu", "lu_factor", "schur"})
# The rows that accuse a kernel whatever the truth is.
ROWS_WITHOUT_TRUTH = frozenset({"malformed", "kernel_fault", "unrepeatable", "stale"})


def allowing_for_choices(problem: Problem, outcome: Outcome) -> Outcome:
    """Without a formula, a factorization with other signs than the reference's looks wrong."""
    is_accused = outcome.verdict == "wrong" and outcome.row not in ROWS_WITHOUT_TRUTH
    if not is_accused or outcome.record.get("basis") != "sampled" or problem.reference is None:
        return outcome
    if not (used := FACTORIZATIONS & names_used_by(problem.reference.function)):
        return outcome
    reason = f"it differs from the reference, whose {min(used)} has other right answers: signs, pivots or bases"
    return outcome.with_fields(**Outcome.of_fact("no_truth", reason).record, outputs=[])


def judged(problem: Problem, first: FirstRun, runner: Runner | None, check_dtype: bool) -> Outcome:
    """A kernel may break a router's near ties in another way than the reference, so each way is tried."""

    def under(problem: Problem) -> Outcome:
        with noticing_faults("in a rerun"):
            return Outcome.from_json(problem.native.judge(first, runner, check_dtype, limits.for_core()))

    own = under(problem)
    for other in map(under, problem.alternatives() if own.is_at_fault else ()):
        if other.passes:
            return other.with_note("it breaks near ties in the reference's choices another way, which is also right")
    return allowing_for_choices(problem, own)
