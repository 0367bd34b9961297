"""The lines of `results.jsonl` that Python writes, and the pytest plugin's share of each result."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lastbit._results.outcome import Outcome


def record_of(outcome: Outcome, strict: bool, *, side: str = "candidate", **fields: Any) -> dict[str, Any]:
    """A record with one implementation, named `side`. `fields` are those of `docs/results.schema.json`."""
    frameworks = (name for name in ("lastbit", "torch", "paddle") if name in sys.modules)
    versions = {name: str(sys.modules[name].__version__) for name in frameworks}
    return {
        "schema": 1,
        "case_idx": 1,
        "draw": "given",
        "seed": 0,
        "weak": outcome.record.get("weak", False),
        "impls": {side: outcome.record},
        "pairs": {},
        "run": {"versions": versions, "threads": os.cpu_count() or 1, "strict": bool(strict)},
        **fields,
    }


@dataclass
class Session:
    """What the pytest plugin sets and collects."""

    strict: bool = False
    # Each gets a result, the call's tensors, and whether the check was strict.
    listeners: list[Callable[[Outcome, Sequence[Any], bool], None]] = field(default_factory=list)

    def announce(self, outcome: Outcome, tensors: Sequence[Any], strict: bool) -> None:
        for listener in self.listeners:
            listener(outcome, tensors, strict)


SESSION = Session()
