"""What became of one module or operator: a record's `Outcomes`, and its lines in a printed report."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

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
    def plain(cls, verdict: str, reason: str) -> Outcome:
        """`verdict` may be "error", for what raises."""
        status = {"status": "error"} if verdict == "error" else {"status": "done", "verdict": verdict}
        return cls({**status, "reason": reason, "findings": []})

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

    def because(self, verdict: str, kind: str, evidence: str) -> Outcome:
        """With another verdict, and the finding that decides it."""
        record = {**self.record, "status": "done", "verdict": verdict, "reason": evidence, "row": kind}
        is_reversed = (verdict in PASSES) != self.passes
        base: dict[str, Any] = {key: value for key, value in record.items() if key != "outputs"} | {"findings": []}
        return Outcome(base if is_reversed else record, [] if is_reversed else self.details).noting(kind, evidence)
