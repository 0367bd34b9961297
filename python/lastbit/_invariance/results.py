"""What `invariance` returns."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

from lastbit._api.results import notebook_text
from lastbit._models.results import listed

MOST_SHOWN = 12


@dataclass(frozen=True, repr=False)
class VaryingPart:
    """An operator, in one module's own code, that gives a row other bits than the row has alone."""

    # As in `named_modules()`. The model itself, and a function, is "".
    path: str
    # The module's class, or the function's name.
    kind: str
    # The ATen operator, and the line that calls it. None where no ATen call shows the change, as in a custom kernel.
    op: str | None
    source: str | None
    # "rounded" or "wrong".
    verdict: str
    # When it varies, such as "x.shape[0] is 256 or more".
    trigger: str
    # The sizes of the batch at which its bits change.
    thresholds: tuple[int, ...]
    # The largest change of a row, as a share of its norm.
    change: float
    # How its arithmetic changes, in sentences.
    explanation: tuple[str, ...] = ()

    def _lines(self, names: str) -> list[str]:
        where = f"{names} ({self.kind})" if self.path else self.kind
        what = "changes by more than rounding" if self.verdict == "wrong" else "rounds another way"
        details = [f"when {self.trigger}", *self.explanation, *([f"at {self.source}"] if self.source else [])]
        if len(self.thresholds) > 1:
            details.insert(1, f"the bits change at batches of {listed(list(map(str, self.thresholds)))}")
        size = f"by up to {self.change:.2g} of a row's norm" if self.change < math.inf else "beyond any size, as to NaN"
        first = f"{f'{self.op} in ' if self.op else ''}{where} {what}: {size}"
        return [first, *(f"  {x}" for x in details)]

    def __repr__(self) -> str:
        return "\n".join(self._lines(self.path))


@dataclass(frozen=True, repr=False)
class InvarianceResult:
    """It is true if no row's bits changed, and prints as a short report."""

    # Those that are wrong first, and otherwise in the order of execution.
    parts: tuple[VaryingPart, ...]
    # Of a model that returns logits: the largest change in the log-probability of a token.
    gap: float | None
    # What was tried and what was not, in sentences.
    notes: tuple[str, ...]
    _subject: str = ""

    @property
    def first(self) -> VaryingPart | None:
        return next(iter(self.parts), None)

    @property
    def verdict(self) -> str:
        """ "invariant": equal bits. "rounded": other bits, by rounding. "wrong": rows leak, or worse."""
        return self.first.verdict if self.first else "invariant"

    @property
    def trigger(self) -> str | None:
        """When the first part varies."""
        return self.first.trigger if self.first else None

    @property
    def passed(self) -> bool:
        return not self.parts

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        groups: dict[Hashable, list[VaryingPart]] = {}
        for part in self.parts:
            groups.setdefault((part.kind, part.op, part.verdict, part.trigger, part.thresholds), []).append(part)
        said = {
            "invariant": "every row has the bits that it has alone",
            "rounded": "a row's bits depend on the batch, by rounding",
            "wrong": "a row's result depends on the batch, by more than rounding",
        }
        lines = [f"{self.verdict}: in {self._subject}, {said[self.verdict]}"]
        for group in list(groups.values())[:MOST_SHOWN]:
            paths = list(dict.fromkeys(part.path for part in group))
            shown = max(group, key=lambda part: (len(part.explanation), part.change))
            lines += shown._lines(paths[0] + f" and {len(paths) - 1} more" * (len(paths) > 1))
        lines += [f"`parts` has {len(groups) - MOST_SHOWN} more kinds."] if len(groups) > MOST_SHOWN else []
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        return notebook_text(repr(self))
