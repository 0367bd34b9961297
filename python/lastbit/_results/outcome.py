"""What became of one kernel, module or operator. Every public result is a view of an `Outcome`."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Literal

from lastbit import _native

Status = Literal["error", "crashed", "timeout", "skipped"]

# Why a result is undecided. Each has its next step in `next_steps.toml`.
Cause = Literal[
    "hunt_time",
    "precondition",
    "reference_fails",
    "other_module",
    "partial_dump",
    "not_gathered",
    "result_type",
    "unpaired",
    "coarse",
    "dropout",
    "not_finite_input",
    "not_rerun",
    "not_reached",
    "model_result",
    "noisy_gradients",
    "reduction_failed",
    "large_test",
    "unfollowed_test",
    "no_reference",
    "aliased",
    "unclear_intent",
]


@dataclass(frozen=True)
class Outcome:
    # One entry of a record's `impls`, as `docs/results.schema.json` describes it.
    record: dict[str, Any]

    @classmethod
    def from_json(cls, text: str) -> Outcome:
        return cls(json.loads(text))

    @classmethod
    def of_fact(cls, fact: str | None, reason: str) -> Outcome:
        """For a case of which at most one fact is known. The core's table gives its verdict."""
        row, verdict = _native.decide(fact)
        return cls({"status": "done", "verdict": verdict, "row": row, "reason": reason, "findings": []})

    @classmethod
    def undecided(cls, cause: Cause, reason: str) -> Outcome:
        return cls.of_fact(None if cause == "hunt_time" else "no_truth", reason).with_fields(cause=cause)

    @classmethod
    def without_verdict(cls, status: Status, reason: str) -> Outcome:
        return cls({"status": status, "reason": reason, "findings": []})

    @classmethod
    def of_error(cls, error: Exception) -> Outcome:
        return cls.without_verdict("error", f"{type(error).__name__}: {error}")

    def _entry(self) -> _native.Entry:
        """The pass rule reads only the status, the verdict and the findings, so the large parts stay here."""
        return _native.Entry(json.dumps({key: x for key, x in self.record.items() if key not in ("outputs", "hunt")}))

    @property
    def verdict(self) -> str:
        """The status where there is no verdict."""
        return str(self.record.get("verdict") or self.record["status"])

    @property
    def row(self) -> str:
        return str(self.record.get("row", ""))

    @property
    def reason(self) -> str:
        return str(self.record["reason"])

    @property
    def passes(self) -> bool:
        return self.passes_when(strict=False)

    def passes_when(self, strict: bool) -> bool:
        return self._entry().passes(bool(strict))

    @property
    def is_at_fault(self) -> bool:
        return self._entry().is_at_fault()

    def message(self, strict: bool = False) -> str:
        return _native.Entry(json.dumps(self.record)).message(bool(strict))

    def evidence(self, strict: bool = False) -> list[str]:
        """The message's lines between the reason and the next step."""
        return _native.Entry(json.dumps(self.record)).evidence(bool(strict))

    def next_step(self, strict: bool = False) -> str | None:
        return self._entry().next_step(bool(strict))

    def failing(self) -> list[str]:
        """The names of the outputs that do not pass."""
        return [x["name"] for x in self.record.get("outputs", ()) if not Outcome({"verdict": x["verdict"]}).passes]

    def kinds(self) -> set[str]:
        return {finding["kind"] for finding in self.record["findings"]}

    def with_fields(self, **fields: Any) -> Outcome:
        return Outcome({**self.record, **fields})

    def with_note(self, note: str) -> Outcome:
        return self.with_fields(notes=[*self.record.get("notes", ()), note])

    def with_finding(self, kind: str, evidence: str) -> Outcome:
        """The new finding comes first."""
        output = next(iter(self.failing()), None) or next((x["name"] for x in self.record.get("outputs", ())), "output")
        return self.with_fields(
            findings=[{"kind": kind, "output": output, "evidence": evidence}, *self.record["findings"]]
        )

    def with_row_of(self, other: Outcome) -> Outcome:
        """With the verdict of `other`. The outputs and findings stay only if they do not contradict it."""
        record = {**self.record, **{key: other.record[key] for key in ("status", "verdict", "row")}}
        if other.passes == self.passes:
            return Outcome(record)
        return Outcome({key: record[key] for key in record if key not in ("outputs", "resolution")} | {"findings": []})

    def caused_by(self, kind: str, evidence: str) -> Outcome:
        """With the same verdict, and a finding that says why."""
        return self.with_fields(reason=evidence).with_finding(kind, evidence)

    def because(self, fact: str, kind: str, evidence: str) -> Outcome:
        """With one more fact, which decides, and the finding that shows it."""
        return self.with_row_of(Outcome.of_fact(fact, evidence)).caused_by(kind, evidence)
