"""What `invariance` returns."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

from lastbit._models.results import listed
from lastbit._results.outcome import Outcome
from lastbit._results.public import notebook_text

MAX_SHOWN = 12


@dataclass(frozen=True, repr=False)
class VaryingPart:
    """An operator that gives a row other bits in a batch than the row has alone.

    Attributes:
        path: The path of the module that calls it, as in `named_modules()`. The model itself, or a function, is "".
        kind: The module's class, or the function's name.
        op: The ATen operator. None where no ATen call shows the change, as in a custom kernel.
        source: The line that calls it, as "file.py:42", or None.
        verdict: "rounded" or "wrong".
        trigger: When it varies, such as "x.shape[0] is 256 or more".
        thresholds: The batch sizes at which its bits change.
        change: The largest change of a row, as a share of the row's norm.
        explanation: How its arithmetic changes, in sentences.
    """

    path: str
    kind: str
    op: str | None
    source: str | None
    verdict: str
    trigger: str
    thresholds: tuple[int, ...]
    change: float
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
    """Whether a row's bits depend on its batch. It is true if they do not, and prints as a short report.

    Attributes:
        verdict: "invariant" for equal bits, "rounded" for a change by rounding, and "wrong" for a larger one.
        passed: Whether the verdict is "invariant".
        parts: Each operator that varies. Those that are wrong come first, and otherwise they are in the order of
            execution.
        first: The first part, or None.
        trigger: When the first part varies, or None.
        gap: Of a model that returns logits, the largest change in the log-probability of a token.
        notes: What was tried and what was not, in sentences.
    """

    parts: tuple[VaryingPart, ...]
    gap: float | None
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
        for group in list(groups.values())[:MAX_SHOWN]:
            paths = list(dict.fromkeys(part.path for part in group))
            shown = max(group, key=lambda part: (len(part.explanation), part.change))
            lines += shown._lines(paths[0] + f" and {len(paths) - 1} more" * (len(paths) > 1))
        lines += [f"`parts` has {len(groups) - MAX_SHOWN} more kinds."] if len(groups) > MAX_SHOWN else []
        step = Outcome.of_fact("leak", "").next_step() if self.verdict == "wrong" else None
        return "\n".join([*lines, *self.notes, *([f"next: {step}"] if step else [])])

    def _repr_html_(self) -> str:
        return notebook_text(repr(self))
