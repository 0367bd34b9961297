"""What became of one module or operator: a record's `Outcomes`, and its lines in a printed report."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lastbit import _native

PASSES = ("sound", "rounded")
NOT_WIDER = "not run wider"
FAULTS = ("lossy", "wrong")


@dataclass(frozen=True)
class Outcome:
    record: dict[str, Any]
    # What follows the verdict and its reason.
    details: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, record: dict[str, Any], message: str, names: Mapping[str, str]) -> Outcome:
        """From the core's record and message, with other `names` for some outputs."""

        def renamed(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: renamed(item) for key, item in value.items()}
            if isinstance(value, list):
                return [renamed(item) for item in value]
            return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), value) if isinstance(value, str) else value

        # Why there was no wider run is mostly lastbit's own doing here, and reads as the module's.
        outputs = [{k: v for k, v in x.items() if not str(v).startswith(NOT_WIDER)} for x in record.get("outputs", ())]
        lines = (line.strip() for line in message.splitlines()[1:])
        details = [line for line in lines if not line.startswith(NOT_WIDER)]
        return cls(renamed({**record, "outputs": outputs}), renamed(details))

    @classmethod
    def plain(cls, fact: str, reason: str) -> Outcome:
        """For a case of which only one fact is known. The core's table gives its verdict."""
        row, verdict = _native.decide(fact)
        return cls({"status": "done", "verdict": verdict, "row": row, "reason": reason, "findings": []})

    @classmethod
    def undecided(cls, reason: str) -> Outcome:
        return cls.plain("no_truth", reason)

    @classmethod
    def error(cls, reason: str) -> Outcome:
        return cls({"status": "error", "reason": reason, "findings": []})

    @property
    def verdict(self) -> str:
        return str(self.record.get("verdict", "error"))

    @property
    def passes(self) -> bool:
        return self.verdict in PASSES

    @property
    def accuses(self) -> bool:
        return self.verdict in FAULTS

    def failing(self) -> list[str]:
        return [output["name"] for output in self.record.get("outputs", ()) if output["verdict"] not in PASSES]

    def kinds(self) -> set[str]:
        return {finding["kind"] for finding in self.record["findings"]}

    def noting(self, kind: str, evidence: str, output: str = "") -> Outcome:
        """With one more finding, which comes first."""
        finding = {"kind": kind, "output": output or next(iter(self.failing()), "output"), "evidence": evidence}
        details = self.details if evidence == self.record["reason"] else [f"{kind}: {evidence}", *self.details]
        return Outcome({**self.record, "findings": [finding, *self.record["findings"]]}, details)

    def with_row_of(self, other: Outcome) -> Outcome:
        """With the verdict of `other`. The outputs and findings stay only if they do not contradict it."""
        record = {**self.record, **{key: other.record[key] for key in ("status", "verdict", "row")}}
        if other.passes == self.passes:
            return Outcome(record, self.details)
        return Outcome({key: record[key] for key in record if key not in ("outputs", "resolution")} | {"findings": []})

    def caused_by(self, kind: str, evidence: str) -> Outcome:
        """With the same verdict, and a finding that says why."""
        return Outcome({**self.record, "reason": evidence}, self.details).noting(kind, evidence)

    def because(self, fact: str, kind: str, evidence: str) -> Outcome:
        """With one more fact, which decides, and the finding that shows it."""
        return self.with_row_of(Outcome.plain(fact, evidence)).caused_by(kind, evidence)
