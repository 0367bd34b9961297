"""What a hunt found, as a record and as a report."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lastbit import _native
from lastbit._call import limits
from lastbit._call.autotuning import UNTUNED
from lastbit._call.faults import DeviceFault
from lastbit._hunt import source
from lastbit._hunt.attempts import Attempt, Trial
from lastbit._hunt.drafts import Recipe
from lastbit._hunt.executor import Executor
from lastbit._hunt.faults import Failure, Inquiry
from lastbit._hunt.search import Search
from lastbit._hunt.subject import Call, Subject, quietly
from lastbit._results.outcome import Outcome
from lastbit._results.public import Result

MAX_LISTED = 4

# The row of the decision table for a call whose judging a limit has ended.
UNEXAMINED = "not_examined"


@dataclass(frozen=True, repr=False)
class Fault(Result):
    """One way in which a hunt made a kernel fail. It also has the fields of `Result`.

    A crash is `wrong`, and a hang is `undecided`.

    Attributes:
        trigger: What makes the kernel fail, in words.
        inputs: The positional arguments of the smallest failing call.
        kwargs: Its keyword arguments.
        test: The Python source of a test that makes this call. You supply the kernel and the reference.
    """

    inputs: Any = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    trigger: str | None = None
    test: str | None = None


@dataclass(frozen=True, repr=False)
class HuntResult(Fault):
    """What a hunt found. It is true if nothing failed, and prints as a short report.

    It also has the fields of `Fault`, for the worst fault. After a pass, `trigger` and `inputs` are None.

    Attributes:
        faults: Each distinct fault: wrong results first, then crashes, hangs and lost digits.
        tried: How many calls of each kind were judged.
        limits: The calls that the kernel refused by raising. They fail nothing.
        notes: What was left alone or not counted, and why.
    """

    faults: tuple[Fault, ...] = ()
    tried: Mapping[str, int] = field(default_factory=dict)
    limits: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    _record: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        """One object with `passed`, `verdict`, `reason`, `trigger`, `faults`, `tried`, `limits` and `notes`."""
        story = self._record["impls"]["candidate"]["hunt"]
        faults = [{**told, "verdict": own.verdict} for own, told in zip(self.faults, story["faults"], strict=True)]
        names = ("passed", "verdict", "reason", "trigger", "tried", "limits", "notes")
        return json.dumps({**{name: getattr(self, name) for name in names}, "faults": faults})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `results.jsonl`, the reports, and a test for each fault: `test_hunted.py` for the worst."""
        names = ["test_hunted.py", *(f"test_hunted_fault_{nth + 2}.py" for nth in range(len(self.faults)))]
        tests = [(name, fault.test.encode()) for name, fault in zip(names, self.faults, strict=False) if fault.test]
        _native.write_report(os.fspath(folder), [json.dumps(self._record)], tests)


class Plan(NamedTuple):
    tries: int
    seed: int
    vary: Collection[str]
    max_elements: int
    # What a test calls the two sides, and the options that it passes.
    names: tuple[str, str]
    options: Mapping[str, Any]


def changes_of(search: Search, recipe: Recipe) -> list[str]:
    """How a call differs from the example, in words."""
    shapes = search.shapes
    moved = [nth for nth in search.example.movable if shapes.size(recipe.sizes, nth) != shapes.size(search.base, nth)]
    said = dict.fromkeys(f"{shapes.name(nth)} is {shapes.size(recipe.sizes, nth)}" for nth in moved)
    return [*said, *(change.words for change in recipe.changes[:2])] or ["the call is smaller"]


def grouped(search: Search, attempts: Mapping[Recipe, Attempt], status: str) -> list[str]:
    """A line for each message, with the simplest calls that gave it."""
    groups: dict[str, list[Recipe]] = {}
    firsts: dict[str, str] = {}
    for recipe, found in attempts.items():
        if found.status == status:
            message = (found.result.message() if found.result else found.error).partition("\n")[0]
            kind = found.verdict or "".join(c for c in message if c.isalpha())[:40]
            groups.setdefault(kind, []).append(recipe)
            firsts.setdefault(kind, message)
    lines = []
    for kind, recipes in sorted(groups.items(), key=lambda group: -len(group[1])):
        said = [changes_of(search, recipe) for recipe in recipes]
        # One for each tensor and kind of change, so that the list shows the range.
        simplest = {
            (words[0].partition(" ")[0], *(c.kind for c in recipe.changes)): words[0]
            for recipe, words in reversed(list(zip(recipes, said, strict=True)))
            if len(words) == 1
        }
        shown = list(simplest.values())[::-1][:MAX_LISTED] or [" and ".join(said[0])]
        count = f"{len(recipes)} call{'s' * (len(recipes) > 1)}"
        lines.append(f"{count}, as when {', or '.join(shown)}: {firsts[kind]}")
    return lines


class Found(NamedTuple):
    """A fault: the attempt that tells most about it, its smallest call, and its entry in the record."""

    attempt: Attempt
    call: Call
    entry: dict[str, Any]


def cut_short(result: Outcome, notes: list[str]) -> Attempt:
    return Attempt("undecided", None, result.with_fields(hunt={"notes": notes, "summary": notes, "faults": []}))


def out_of_time(limit: float | None) -> Attempt:
    reason = f"nothing failed within the time limit of {limit:g} s, but the hunt was not finished"
    return cut_short(Outcome.undecided("hunt_time", reason), [])


def in_doubt(names: list[str]) -> Attempt:
    reason = f"it fails on other values of {', '.join(names)} that the reference takes: a bug, or a precondition"
    return cut_short(Outcome.undecided("precondition", reason), [])


def is_beyond_memory(attempt: Attempt) -> bool:
    return limits.for_core().memory is not None and attempt.record.get("row") == UNEXAMINED


def look(search: Search, example: Attempt, plan: Plan) -> None:
    given = Recipe(search.example.sizes)
    search.attempts[given] = example
    if example.status == "failed":
        inquiry = Inquiry(search, given)
        search.failures = [Failure(given, example, given, "it is called as in the example", lambda _: True)]
    # A bug on the example is on every call like it.
    if plan.tries and example.outcome not in ("wrong", "crashed", "timeout"):
        search.hunt(plan.tries)
    search.example.movable = search.example.movable if "shapes" in plan.vary else []
    for nth, own in enumerate(search.failures):
        if own.attempt is example:
            search.failures[nth] = replace(own, smallest=inquiry.shrunk(given))
        elif "exact" in own.attempt.record.get("steps", ()) or "emulated" in own.attempt.record:
            # The search for the line at fault is too slow for every try.
            named = search.on_draft(search.example.draft(own.recipe), own.recipe, names_lines=True)
            if (named.status, named.outcome) == ("failed", own.attempt.outcome):
                search.failures[nth] = replace(own, attempt=named)
    if plan.tries and not search.failures:
        search.note_same_calls()
        if "shapes" in plan.vary and all(size == 1 for size in search.example.sizes):
            search.notes.append("no other shape was tried: a size of 1 stays as it is, so give a larger example")


def told(search: Search, failure: Failure, plan: Plan) -> Found:
    call, record = search.attempts[failure.smallest].call, failure.attempt.record
    assert call is not None
    entry: dict[str, Any] = {name: record[name] for name in ("status", "verdict", "reason") if name in record}
    entry |= {"trigger": failure.trigger, "call": search.example.describe(call)}
    return Found(
        failure.attempt, call, {**entry, "test": source.test_of(search.example, call, plan.names, plan.options)}
    )


def story_of(search: Search, found: list[Found], example: Attempt) -> dict[str, Any]:
    tries = search.tries
    story: dict[str, Any] = {"tried": dict(+search.tried), "limits": grouped(search, tries, "refused")}
    shared = [f"the reference fails too on {line}" for line in grouped(search, tries, "shared")]
    story["notes"], story["faults"] = [*dict.fromkeys(search.notes), *shared], [own.entry for own in found]
    summary = []
    for worst in found[:1]:
        story |= {name: worst.entry[name] for name in ("trigger", "call", "test")}
        summary.append(f"it fails when {story['trigger']}")
        if worst.attempt is not example and worst.attempt.call is not None and worst.attempt.verdict:
            summary.append(f"the figures above are for {search.example.describe(worst.attempt.call)}")
        summary.append(f"the smallest failing call is {story['call']}")
    for attempt, _, entry in found[1:]:
        verb = {"crashed": "also crashes", "timeout": "also hangs"}.get(attempt.outcome, f"is also {attempt.outcome}")
        summary.append(f"it {verb} when {entry['trigger']}, as on {entry['call']}")
    if tries:
        statuses = Counter[str](own.status for own in tries.values())
        aside = {"refused": "refused", "invalid": "without one right answer", "undecided": "undecided"}
        others = ", ".join(f"{statuses[status]} {words}" for status, words in aside.items() if statuses[status])
        kinds = ", ".join(f"{count} {kind}" for kind, count in story["tried"].items())
        summary.append(f"other calls judged: {sum(story['tried'].values())}" + f" ({kinds})" * bool(kinds))
        summary[-1] += f"; not counted: {others}" * bool(others)
    summary += [f"it refuses {line}" for line in story["limits"][:MAX_LISTED]] + story["notes"]
    return {**story, "summary": summary}


def hunted(subject: Subject, given: Attempt | Callable[[Subject], Attempt], plan: Plan) -> tuple[Attempt, list[Found]]:
    """The worst attempt, with the story of the hunt in its record, and the faults.

    `given` is the attempt on the user's call, or makes it.
    """
    with quietly(), UNTUNED, Executor(subject, given) as executor:
        executor.isolate()
        example = executor.run(Trial(None, "the example")) if callable(given) else given
        first = example.result or Outcome.undecided("reference_fails", example.error or "the reference crashed")
        if first.row == "no_truth":
            said = ["nothing was hunted, since the example could not be judged", *executor.notes]
            return cut_short(first, said), []
        search, unfinished = None, None
        try:
            search = Search(executor, plan.seed, plan.vary, plan.max_elements)
            look(search, example, plan)
        except limits.OutOfTime:
            unfinished = out_of_time(limits.for_core().time)
            executor.notes.append("the time limit ended the hunt")
        except DeviceFault as fault:
            earlier = search.failures if search else []
            fault.places[:0] = [f"it fails when {own.trigger}; and then" for own in earlier[:1]]
            raise
        if search is None:
            assert unfinished is not None
            return (cut_short(first, []) if example.status == "failed" else unfinished), []
        search.drop_chance_failures()
        with limits.limited(None, None):
            found = [told(search, own, plan) for own in sorted(search.failures, key=lambda own: own.rank)]
    story = story_of(search, found, example)
    if not plan.tries and found and found[0].call is example.call:
        del story["call"]
    attempts = [example, *search.tries.values()]
    unfinished = unfinished or next(filter(is_beyond_memory, attempts), None)
    unfinished = unfinished or (in_doubt(search.suspects) if search.suspects else None)
    rounded = (own for own in attempts if own.status == "passed" == example.status and own.verdict == "rounded")
    worst = found[0].attempt if found else unfinished or next(rounded, example)
    # A pass is weak only if it is on the example too.
    is_weak = worst.record.get("weak", False) and example.record.get("weak", False)
    return replace(worst, result=Outcome(worst.record).with_fields(weak=is_weak, hunt=story)), found
