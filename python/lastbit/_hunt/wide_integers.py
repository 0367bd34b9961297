"""Integers that float32 cannot hold, for an input that the reference only computes with."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lastbit._hunt.drafts import Change, Draft, Random, on_values, values_of
from lastbit._hunt.example import Example

# Float32 holds every whole number up to this one.
EXACT = 1 << 24

# An input that reaches any other operator may be an index, a length or a code.
ARITHMETIC = {"add", "sub", "rsub", "mul", "neg", "abs", "sum", "cumsum", "mm", "bmm", "mv", "dot", "floor_divide"}
ARITHMETIC |= {"div", "remainder", "fmod", "max", "min", "amax", "amin", "maximum", "minimum", "argmax", "argmin"}
ARITHMETIC |= {"cummax", "cummin", "sort", "topk", "clamp", "clamp_min", "clamp_max", "clone", "_to_copy", "cat"}
ARITHMETIC |= {"stack", "flip", "roll", "where", "copy", "constant_pad_nd", "tril", "triu"}
# With these it is data too, unless the reference takes it for indices.
LOOKUPS = {"index", "index_select", "gather", "index_add", "scatter_add", "scatter", "index_put"}


def some_wide(rows: Any, random: Random) -> None:
    places = random.choice(rows.size, min(rows.size, 16), replace=False)
    rows.flat[places] = EXACT + 1 + 2 * random.integers(8, size=len(places))


def wide_sums(rows: Any, random: Random) -> Any:
    return random.integers(8 * EXACT // rows.shape[-1] + 2, size=rows.shape)


def without_overflow(example: Example, draft: Draft) -> Draft:
    """Raises ValueError unless the reference gives the same numbers when every int32 input is int64."""
    operands = {nth: draft.operands.get(nth) or source.operand for nth, source in enumerate(example.sources)}
    wide = {nth: replace(x, dtype="int64") for nth, x in operands.items() if x.dtype == "int32"}
    calls = (example.call(own) for own in (draft, replace(draft, operands={**draft.operands, **wide})))
    own, widened = map(example.subject.answer, calls)
    if own is None or widened is None or not all(map(np.array_equal, map(values_of, own), map(values_of, widened))):
        raise ValueError("a result overflows")
    if any(not y.is_float and np.abs(values_of(y)).max(initial=0) > 1 << 52 for y in own):
        raise ValueError("a result is too large to be judged")
    return draft


def changes(example: Example, nth: int) -> Iterator[Change]:
    source, survey = example.sources[nth], example.survey
    if survey is None or not example.may_probe or source.meaning is None or all(y.is_float for y in example.results):
        return
    is_data = source.meaning.kind in ("data", "amounts") and not (source.meaning.is_sorted or source.meaning.is_range)
    if is_data and survey.reached[nth] and survey.reached[nth] <= ARITHMETIC | LOOKUPS:
        settle = functools.partial(without_overflow, example)
        edits = {
            "has integers that float32 cannot hold": some_wide,
            "has rows whose sums float32 cannot hold": wide_sums,
        }
        for words, edit in edits.items():
            yield Change("values", f"{source.name} {words}", [nth], on_values(edit), settle=settle, families=("wide",))
