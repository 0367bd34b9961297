"""What `check` and `compare` return."""

from __future__ import annotations

import html
import json
from dataclasses import dataclass, fields
from typing import Any

from lastbit._results.outcome import Outcome


def notebook_text(text: str) -> str:
    first, _, rest = html.escape(text).partition("\n")
    return f'<pre style="white-space: pre-wrap"><b>{first}</b>\n{rest}</pre>'


@dataclass(frozen=True)
class Finding:
    """One cause of an error, or one pattern in it.

    Attributes:
        kind: Its name, such as "edit" or "narrow_accumulator". The manual's page on verdicts lists them all.
        output: The output or gradient that shows it.
        evidence: What was seen, in a sentence.
        source: The line that it is about, as "file.py:42". It is the kernel's line where that is known, and else the
            reference's.
        fix: A change to the kernel that was tried and passes, as the lines of a diff.
    """

    kind: str
    output: str
    evidence: str
    source: str | None = None
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} in {self.output}: {self.evidence}"


@dataclass(frozen=True, repr=False)
class Result:
    """The verdict on one kernel. It is true if the kernel passed, and prints as a short report.

    Attributes:
        verdict: "sound", "rounded", "lossy", "wrong" or "undecided". It is the worst over all outputs and gradients.
        passed: Whether the verdict is "sound", or "rounded" without `strict`.
        reason: Why, in a sentence. It is for people: do not parse it.
        findings: The causes and patterns for which there is evidence.
        outputs: The verdict on each output and gradient, by name.
        resolution: Of a pass, the smallest relative error of a whole output that would have failed. It is an upper
            bound, and zero for integers. None if the kernel did not pass.
        weak: Whether zeros, or an unchanged input, would pass on the given inputs too.
        unjudged: The share of elements that could not be judged, since rounding alone can change them completely.
        basis: Where the truth came from: "formula", or "sampled" from the reference's own runs. It is "none" if time
            ran out before either.
        row: The row of the decision table that gave the verdict.
        steps: The steps of the method that ran.
        skipped: The steps and results that were left out, each with its reason.
        emulated: The GPU that the kernel's Triton launches were emulated for, or None.
    """

    verdict: str
    passed: bool
    weak: bool
    findings: tuple[Finding, ...]
    basis: str
    reason: str
    outputs: dict[str, str]
    steps: tuple[str, ...]
    _message: str
    unjudged: float = 0.0
    row: str = ""
    skipped: tuple[str, ...] = ()
    resolution: float | None = None
    emulated: str | None = None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self._message

    def _repr_html_(self) -> str:
        return notebook_text(self._message)


def result_of(outcome: Outcome, strict: bool) -> Result:
    record = outcome.record
    return Result(
        verdict=outcome.verdict,
        passed=outcome.passes_when(strict),
        weak=record.get("weak", False),
        findings=tuple(Finding(**finding) for finding in record["findings"]),
        basis=record.get("basis", "none"),
        reason=outcome.reason,
        outputs={output["name"]: output["verdict"] for output in record.get("outputs", ())},
        steps=tuple(record.get("steps", ())),
        _message=outcome.message(strict),
        unjudged=record.get("unjudged", 0.0),
        row=outcome.row,
        skipped=tuple(record.get("skipped", ())),
        resolution=record.get("resolution"),
        emulated=record.get("emulated"),
    )


@dataclass(frozen=True, repr=False)
class Metrics:
    """How two tensors differ. It is true if they pass the rule. Errors are over the elements that are finite in both.

    Attributes:
        passed: Whether they pass the rule.
        rule: The rule's name.
        failures: The rule's conditions that failed, in sentences.
        note: What the rule had to assume, such as which limits apply to two dtypes.
        max_abs_diff: The largest absolute difference.
        mean_abs_diff: The mean absolute difference.
        max_rel_diff: The largest relative difference.
        mere: The mean relative difference.
        max_ulp_diff: The largest difference in units in the last place.
        rmse: The root mean square of the differences.
        cosine: The cosine similarity.
        bit_equal_ratio: The share of elements with equal bits.
        matched_ratio: The share of elements that match by the rule's limits.
        allclose: Whether the rule's `atol` and `rtol` hold.
        total_elements: How many elements each tensor has.
        finite_count: How many of them are finite in both.
        nan_mismatches: How many are NaN in one tensor only.
        inf_mismatches: How many are infinite in one tensor, and not the same in the other.
        worst_index: The index of the first such mismatch, or else of the largest error. None if there is neither.
        worst_actual: The value of `actual` there.
        worst_expected: The value of `expected` there.
    """

    passed: bool
    max_abs_diff: float
    mean_abs_diff: float
    matched_ratio: float
    mere: float
    allclose: bool
    finite_count: int
    total_elements: int
    bit_equal_ratio: float
    max_rel_diff: float
    max_ulp_diff: float
    rmse: float
    cosine: float
    nan_mismatches: int
    inf_mismatches: int
    worst_index: tuple[int, ...] | None
    worst_actual: float | None
    worst_expected: float | None
    rule: str
    failures: tuple[str, ...] = ()
    note: str | None = None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        outcome = f"passes {self.rule}" if self.passed else f"fails {self.rule}: {'; '.join(self.failures)}"
        figures = [(f.name, getattr(self, f.name)) for f in fields(self)[1:-3]]
        outcome += f" ({self.note})" if self.note else ""
        return "\n  ".join(
            [outcome, *(f"{name:16} {f'{x:.6g}' if isinstance(x, float) else x}" for name, x in figures)]
        )

    def _repr_html_(self) -> str:
        return notebook_text(repr(self))


def metrics_of(pair: str) -> Metrics:
    def value(name: str, item: Any) -> Any:
        # JSON has no NaN or infinity, so those arrive as text.
        is_number = isinstance(item, str) and name not in ("rule", "note")
        return tuple(item) if isinstance(item, list) else float(item) if is_number else item

    return Metrics(**{name.lower(): value(name, item) for name, item in json.loads(pair).items()})
