"""What `check` and `compare` return."""

from __future__ import annotations

import html
import json
from dataclasses import dataclass, fields
from typing import Any

from lastbit import _native


def notebook_text(text: str) -> str:
    first, _, rest = html.escape(text).partition("\n")
    return f'<pre style="white-space: pre-wrap"><b>{first}</b>\n{rest}</pre>'


@dataclass(frozen=True)
class Finding:
    """A cause or a pattern, with its evidence."""

    kind: str
    output: str
    evidence: str
    # The line that it is about, as "file.py:42".
    source: str | None = None
    # A change to the kernel that was tried and passes, as the lines of a diff.
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} in {self.output}: {self.evidence}"


@dataclass(frozen=True, repr=False)
class Result:
    """A verdict on one candidate. It is true if it passed, and prints as a short report."""

    verdict: str
    passed: bool
    # Zeros, or an unchanged input, would have passed too.
    weak: bool
    findings: tuple[Finding, ...]
    # "formula", or "sampled" from the reference's own runs. "none" if time ran out before either.
    basis: str
    reason: str
    # The verdict on each output and gradient, by name.
    outputs: dict[str, str]
    # The steps of the method that ran.
    steps: tuple[str, ...]
    _message: str
    # The share of elements that could not be judged, since rounding alone can move them as far as they are large.
    unjudged: float = 0.0
    # The row of the decision table that gave the verdict.
    row: str = ""
    # The steps that were left out, each with its reason.
    skipped: tuple[str, ...] = ()
    # Of a pass: the smallest relative error of a whole output that it rules out.
    resolution: float | None = None
    # The GPU that its Triton launches were emulated for.
    emulated: str | None = None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self._message

    def _repr_html_(self) -> str:
        return notebook_text(self._message)


def passes(record: dict[str, Any], strict: bool = False) -> bool:
    return _native.passes(json.dumps(record), bool(strict))


def result_of(record: dict[str, Any], message: str, strict: bool) -> Result:
    verdict, passed = record["verdict"], passes(record, strict)
    if not passed and passes(record):
        why = "which" if verdict == "rounded" else "but it changes an input, which"
        message = message.replace(f"{verdict}:", f"{verdict}, {why} strict mode fails:", 1)
    return Result(
        verdict=verdict,
        passed=passed,
        weak=record.get("weak", False),
        findings=tuple(Finding(**finding) for finding in record["findings"]),
        basis=record.get("basis", "none"),
        reason=record["reason"],
        outputs={output["name"]: output["verdict"] for output in record.get("outputs", ())},
        steps=tuple(record.get("steps", ())),
        _message=message,
        unjudged=record.get("unjudged", 0.0),
        row=record.get("row", ""),
        skipped=tuple(record.get("skipped", ())),
        resolution=record.get("resolution"),
        emulated=record.get("emulated"),
    )


@dataclass(frozen=True, repr=False)
class Metrics:
    """How two tensors differ. Errors are over the elements that are finite on both sides."""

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
    # The first NaN or infinity mismatch, or else the largest error. None if there is neither.
    worst_index: tuple[int, ...] | None
    worst_actual: float | None
    worst_expected: float | None
    rule: str
    failures: tuple[str, ...] = ()
    # What the rule had to assume, such as the limits for two dtypes.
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
