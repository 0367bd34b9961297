"""Words for the mistakes that a first call often has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from lastbit._call.modules import is_module, state_of
from lastbit._results.outcome import Outcome

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

TOLERANCES = ("atol", "rtol")
# How many weights a message names.
MAX_NAMED = 3


def refusing_mistakes(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Refuses a tolerance, or results in place of functions, with advice. The signature stays as it is."""

    @functools.wraps(function)
    def refusing(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        __tracebackhide__ = True
        if tolerances := [name for name in TOLERANCES if name in kwargs]:
            raise TypeError(
                f"lastbit needs no tolerance, so leave out {' and '.join(tolerances)}: "
                f"{function.__name__}() works out from the reference how far rounding can move each element"
            )
        for side, given in zip(("candidate", "reference"), args, strict=False):
            if not callable(given) and not (side == "reference" and isinstance(given, str)):
                raise TypeError(
                    f"the {side} must be a function, not {type(given).__name__}: give the functions themselves, as "
                    "in check(kernel, reference, (x,)), or use lastbit.compare(actual, expected) for two results"
                )
        return function(*args, **kwargs)

    return refusing


def differ(first: Any, second: Any) -> bool:
    """By more than the cast of one to the other's dtype."""
    if first.shape != second.shape or first.is_meta or second.is_meta:
        return False
    first, second = first.detach().cpu(), second.detach().cpu()
    return not any(((a.to(b.dtype) == b) | (b != b)).all() for a, b in ((first, second), (second, first)))


def with_other_weights(outcome: Outcome, candidate: Any, reference: Any) -> Outcome:
    """Two modules of one class that are `wrong` with different weights were most likely never given the same ones."""
    if outcome.verdict != "wrong" or not is_module(candidate) or type(candidate) is not type(reference):
        return outcome
    ours, theirs = state_of(candidate), state_of(reference)
    try:
        names = [name for name in reference.state_dict() if name in ours and name in theirs]
        names = [name for name in names if differ(ours[name], theirs[name])]
    except (RuntimeError, TypeError):
        # Packed and sparse weights cannot be compared.
        return outcome
    if not names or outcome.row == "malformed":
        return outcome
    listed = ", ".join(names[:MAX_NAMED]) + ", ..." * (len(names) > MAX_NAMED)
    # Its weights could not be widened, since they are not the reference's.
    outputs = [
        {key: x for key, x in own.items() if key != "wider_refused"} for own in outcome.record.get("outputs", ())
    ]
    return outcome.with_fields(outputs=outputs).caused_by(
        "weights",
        f"its weights differ from the reference's ({listed}); "
        "copy them with candidate.load_state_dict(reference.state_dict())",
    )
