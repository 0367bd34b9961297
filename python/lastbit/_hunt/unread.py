"""NaN in memory that the reference never reads, as a freed block of a cache may hold."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lastbit._call.effects import same_bits
from lastbit._hunt.drafts import Change, Draft, Operand, Random
from lastbit._hunt.example import Example


def with_nan(example: Example, nth: int, draft: Draft) -> Draft:
    """Raises ValueError if the reference reads all of the input."""
    subject, operand = example.subject, draft.operands.get(nth) or example.sources[nth].operand
    reads = subject.new_survey("reads", "Reads")
    before = subject.answer(example.call(draft), reads)
    unread = None if before is None else reads.unread(nth)
    if before is None or unread is None or not unread.any():
        raise ValueError("every element is read")
    changed = draft.with_operand(nth, replace(operand, values=np.where(unread, np.nan, operand.values)))
    # A read that is no operator, such as `tolist`, shows only in the results.
    after = subject.answer(example.call(changed))
    if after is None or len(after) != len(before) or not all(map(same_bits, before, after)):
        raise ValueError("the elements reach a result")
    return changed


def among_nan(operand: Operand, _: Random) -> Operand:
    return replace(operand, layout=replace(operand.layout, gap=8, offset=8, is_poisoned=True))


def changes(example: Example, nth: int) -> Iterator[Change]:
    source = example.sources[nth]
    if not source.tensor.is_float or source.tensor.itemsize < 2 or not source.tensor.shape:
        return
    if example.survey is not None:
        words = f"{source.name} has NaN in the elements that the reference never reads"
        settle = functools.partial(with_nan, example, nth)
        try:
            settle(Draft())
        except ValueError:
            pass
        else:
            yield Change("specials", words, [nth], settle=settle, plants="unread")
    if not example.takes_strides and "layouts" in example.vary:
        words = f"{source.name} is a slice of memory that holds NaN"
        yield Change("specials", words, [nth], among_nan, plants="unread", families=("around", "strides", "offset"))
