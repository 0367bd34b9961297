"""Tells a cause from chance, by making the same call with other random values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from lastbit._hunt.drafts import Recipe

# A cause that always works fails on all of the first draws. Any other is given more.
FIRST_DRAWS, MAX_DRAWS = 4, 12
# A trigger is stated if chance would give so clear a difference less often than this.
SIGNIFICANCE = 0.02

# None if the call gives no answer.
Fails = Callable[[Recipe], bool | None]


class Rate(NamedTuple):
    failed: int
    judged: int

    @classmethod
    def of(cls, fails: Fails, recipe: Recipe, draws: int) -> Rate:
        answers = [fails(replace(recipe, draw=draw)) for draw in range(1, draws + 1)]
        return cls(answers.count(True), draws - answers.count(None))

    @property
    def is_always(self) -> bool:
        return self.failed == self.judged

    def exceeds(self, control: Rate) -> bool:
        """Fisher's exact test."""
        failed, judged = self.failed + control.failed, self.judged + control.judged
        ways = sum(
            math.comb(self.judged, n) * math.comb(control.judged, failed - n) for n in range(self.failed, failed + 1)
        )
        return ways < SIGNIFICANCE * math.comb(judged, failed)


def is_steady(fails: Fails, recipe: Recipe, control: Recipe, draws: int = FIRST_DRAWS) -> bool:
    """Whether the call fails, and the control does not, whatever their values."""
    always = all(fails(replace(recipe, draw=draw)) is not False for draw in range(1, draws + 1))
    return always and Rate.of(fails, control, draws).failed == 0
