"""What a hunt found, as a record and as a report."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lastbit import _native
from lastbit._api.results import Result
from lastbit._call.autotuning import UNTUNED
from lastbit._hunt import source
from lastbit._hunt.attempts import Attempt
from lastbit._hunt.drafts import Recipe
from lastbit._hunt.search import Search
from lastbit._hunt.subject import Subject, quietly

MOST_LISTED = 4


@dataclass(frozen=True, repr=False)
class HuntResult(Result):
    """The worst verdict of a hunt. It is true if that passes, and prints as a short report."""

    # The smallest failing call: its positional and its keyword arguments.
    inputs: Any = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    # What makes it fail, and Python source that makes the call.
    trigger: str | None = None
    test: str | None = None
    # How many calls of each kind got a verdict that counts.
    tried: Mapping[str, int] = field(default_factory=dict)
    # The calls that the kernel refused by raising.
    limits: tuple[str, ...] = ()
    # What was left alone or not counted, and why.
    notes: tuple[str, ...] = ()
    _record: Mapping[str, Any] = field(default_factory=dict)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `results.jsonl`, the reports, and for a failure `test_hunted.py`."""
        frameworks = (name for name in ("lastbit", "torch", "paddle") if name in sys.modules)
        versions = {name: str(sys.modules[name].__version__) for name in frameworks}
        record = {
            "schema": 1,
            "id": "hunt",
            "source": "hunt",
            "case_idx": 1,
            "draw": "given",
            "pairs": {},
            **self._record,
        }
        record["run"] = {**record["run"], "versions": versions, "threads": os.cpu_count() or 1}
        _native.write_report(os.fspath(folder), [json.dumps(record)])
        if self.test is None:
            Path(folder, "test_hunted.py").unlink(missing_ok=True)
        else:
            Path(folder, "test_hunted.py").write_text(self.test, encoding="utf-8")


class Plan(NamedTuple):
    tries: int
    seed: int
    vary: Collection[str]
    max_elements: int
    # What a test calls the two sides, and the options that it passes.
    names: tuple[str, str]
    options: Mapping[str, Any]


def words_of(search: Search, recipe: Recipe) -> str:
    shapes = search.shapes
    moved = [nth for nth in search.example.movable if shapes.size(recipe.sizes, nth) != shapes.size(search.base, nth)]
    said = dict.fromkeys(f"{shapes.name(nth)} is {shapes.size(recipe.sizes, nth)}" for nth in moved)
    return " and ".join([*said, *(change.words for change in recipe.changes[:2])]) or "the call is smaller"


def grouped(search: Search, attempts: Mapping[Recipe, Attempt], status: str) -> list[str]:
    """A line for each message, with the simplest calls that gave it."""
    groups: dict[str, list[Recipe]] = {}
    firsts: dict[str, str] = {}
    for recipe, found in attempts.items():
        if found.status == status:
            message = found.message.partition("\n")[0]
            kind = found.verdict or "".join(c for c in message if c.isalpha())[:40]
            groups.setdefault(kind, []).append(recipe)
            firsts.setdefault(kind, message)
    lines = []
    for kind, recipes in sorted(groups.items(), key=lambda group: -len(group[1])):
        said = [words_of(search, recipe) for recipe in recipes]
        # One for each tensor and kind of change, so that the list shows the range.
        simplest = {
            (words.partition(" ")[0], *(c.kind for c in recipe.changes)): words
            for recipe, words in reversed(list(zip(recipes, said, strict=True)))
            if " and " not in words
        }
        shown = list(simplest.values())[::-1][:MOST_LISTED] or said[:1]
        count = f"{len(recipes)} call{'s' * (len(recipes) > 1)}"
        lines.append(f"{count}, as when {', or '.join(shown)}: {firsts[kind]}")
    return lines


def hunted(subject: Subject, example: Attempt, plan: Plan) -> Attempt:
    """The worst attempt, with the story of the hunt in its record. `example` is the attempt on the user's call."""
    if example.record.get("row") == "no_truth":
        said = ["nothing was hunted, since the example has no truth"]
        return Attempt("undecided", None, {**example.record, "hunt": {"notes": said, "summary": said}}, example.message)
    with quietly(), UNTUNED:
        search = Search(subject, plan.seed, plan.vary, plan.max_elements)
        given, trigger, worst, smallest = Recipe(search.example.sizes), None, example, None
        failure = None if example.verdict == "wrong" or not plan.tries else search.first_failure(plan.tries)
        counted = dict(search.attempts)
        search.attempts[given] = example
        if example.status == "failed" and (failure is None or search.attempts[failure].verdict != "wrong"):
            search.example.movable = search.example.movable if "shapes" in plan.vary else []
            smallest, trigger = search.shrunk(given, example.verdict), "it is called as in the example"
        elif failure is not None:
            # The verdict is that of the larger call, whose elements tell more about the cause.
            failure = search.plainest(search.essentials(failure))
            worst, (smallest, trigger) = search.attempts[failure], search.explained(failure)
        elif example.status == "passed":
            passed = (found for found in counted.values() if found.status == "passed" and found.verdict == "rounded")
            worst = example if example.verdict == "rounded" else next(passed, example)
    story: dict[str, Any] = {"tried": dict(+search.tried), "limits": grouped(search, counted, "refused")}
    story["notes"] = search.notes + [
        f"the reference fails too on {line}" for line in grouped(search, counted, "shared")
    ]
    summary = []
    call = search.attempts[smallest].call if smallest else None
    if call is not None and worst.call is not None:
        story |= {"trigger": trigger, "call": search.example.describe(call)}
        story["test"] = source.test_of(search.example, call, plan.names, plan.options)
        summary.append(f"it fails when {trigger}")
        summary += [] if worst is example else [f"the figures above are for {search.example.describe(worst.call)}"]
        summary.append(f"the smallest failing call is {story['call']}")
        if not plan.tries and smallest == given:
            del story["call"]
    if counted:
        statuses = Counter[str](found.status for found in counted.values())
        aside = {"refused": "refused", "invalid": "without one right answer", "undecided": "undecided"}
        others = ", ".join(f"{statuses[status]} {words}" for status, words in aside.items() if statuses[status])
        kinds = ", ".join(f"{count} {kind}" for kind, count in story["tried"].items())
        summary.append(f"other calls judged: {sum(story['tried'].values())}" + f" ({kinds})" * bool(kinds))
        summary[-1] += f"; not counted: {others}" * bool(others)
    summary += [f"it refuses {line}" for line in story["limits"][:MOST_LISTED]] + story["notes"]
    # A pass is weak only if it is on the example too.
    record = {**worst.record, "weak": worst.record.get("weak", False) and example.record.get("weak", False)}
    return Attempt(worst.status, call, {**record, "hunt": {**story, "summary": summary}}, worst.message)
