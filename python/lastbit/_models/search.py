"""Judges every pair of calls, and moves the blame where one verdict alone would misplace it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from lastbit._call.faults import noticing_faults
from lastbit._call.progress import Progress
from lastbit._models import cases, padding
from lastbit._models.calls import Call, described
from lastbit._models.coverage import Selection, place_of
from lastbit._models.differences import has_same_code
from lastbit._models.examining import Examined, examine
from lastbit._models.following import Pair
from lastbit._models.judging import Trial
from lastbit._models.rearranging import Around
from lastbit._models.sides import Model
from lastbit._models.unit import ORIGINAL, OWN, PORT, Unit
from lastbit._models.values import INSIDE, Stored, found
from lastbit._models.weights import Weights
from lastbit._results.outcome import Outcome


@dataclass
class Entry:
    pair: Pair
    outcome: Outcome
    own: float | None = None
    # When the first failing output was made.
    moment: int = 0
    is_own_code: bool = False
    has_same_code: bool = True
    case: cases.Case | None = None
    # The first outputs that fail: the call that gets or returns each, its name there, the port's value, and whether
    # the call gets it.
    wrong: list[tuple[Pair, str, Stored, bool]] = field(default_factory=list)

    # The first of them in the port, and in the original.
    recorded: tuple[Stored, Stored] | None = None
    # The port's line, as "file.py:42".
    source: str = ""
    # The fault in an earlier layer that this one repeats.
    repeats: Entry | None = None

    @property
    def is_backward(self) -> bool:
        failing = self.outcome.failing()
        return bool(failing) and all(name.startswith("grad_") for name in failing)


class Search:
    def __init__(self, root: Pair, weights: Weights, grad: bool, selection: Selection, precision: str | None) -> None:
        self.root, self.weights, self.selection = root, weights, selection
        self.examine = functools.partial(examine, weights=weights, grad=grad, precision=precision)
        self.entries: dict[Pair, Entry] = {}

    def run(self) -> list[Entry]:
        pairs, faulty = list(self.root.walk()), set()
        probed: dict[Hashable, str] = {}
        with Progress(len(pairs)) as progress:
            for pair in pairs:
                progress.advance(pair.port.path)
                # One fault of a module that is called many times is enough.
                # What it reads counts as reached, though it may not be judged.
                self.weights.reached.update(self.weights.read(pair.reads, pair.original.path))
                if pair.port.path not in faulty and pair.port.path in self.selection:
                    with noticing_faults(f"in {pair.port.path or 'the model'}"):
                        inside = (self.entries.get(x) for x in pair.walk() if x is not pair)
                        is_right = all(entry and entry.outcome.passes for entry in inside)
                        examined = self.examine(pair, probed=probed, is_right_inside=is_right)
                    self.entries[pair] = entry = self.entry(pair, examined)
                    faulty |= {pair.port.path} if entry.outcome.is_at_fault else set()
                if pair.children:
                    self.excuse_rearrangement(pair, faulty)
        self.blame_callers()
        self.join_repeats()
        return list(self.entries.values())

    def entry(self, pair: Pair, examined: Examined) -> Entry:
        entry, trial = Entry(pair, examined.outcome, examined.own, pair.port.end), examined.trial
        port = self.weights.port
        entry.source = (port.definition(pair.port.path) if isinstance(port, Model) else "") or pair.port.source
        if trial is not None and entry.outcome.is_at_fault:
            unit = trial.unit
            entry.is_own_code, entry.has_same_code = bool(unit.pinned), has_same_code(unit)
            calls = (unit.outputs[name].call for name in entry.outcome.failing() if name in unit.outputs)
            entry.moment = min((unit.pinned[nth].port.start for nth in calls if nth != OWN), default=entry.moment)
            for call, names, recorded in [unit.outputs[x] for x in entry.outcome.failing() if x in unit.outputs][:3]:
                entry.wrong.append(
                    (pair if call == OWN else unit.pinned[call], names[ORIGINAL], recorded[PORT], call != OWN)
                )
                entry.recorded = entry.recorded or recorded
            if entry.wrong and entry.wrong[0][3]:
                entry.source = entry.wrong[0][0].port.source or entry.source
            if sum(other.case is not None for other in self.entries.values()) < cases.MOST_CASES:
                entry.case = cases.case_of(trial, entry.is_backward)
        return entry

    def excuse_rearrangement(self, pair: Pair, faulty: set[str]) -> None:
        """Passes the faults inside a pair that cancel, if it is right as a whole."""
        faults = [self.entries[x] for x in pair.walk() if x in self.entries and self.entries[x].outcome.is_at_fault]
        is_one_leaf = len(faults) == 1 and not faults[0].is_own_code
        is_reloaded = all(x.has_same_code and not x.is_own_code and "weights" not in x.outcome.kinds() for x in faults)
        if not faults or is_one_leaf or is_reloaded or pair.port.obstacle or pair.original.obstacle:
            return
        # With weights in another order, a cache holds its keys in that order too.
        caches = not any("weights" in fault.outcome.kinds() for fault in faults)
        try:
            unit = Unit(pair, self.weights, whole=True, caches=caches)
            unit.ignored = padding.arbitrary_elements(unit)
            around = Around(unit)
            if not (around.is_near() and all(is_undone(fault, around) for fault in faults)):
                return
        except Exception:
            return
        if self.examine(pair, whole=True, caches=caches).outcome.passes:
            said = f"it differs from the original's, but {pair.port.path or 'the model'} undoes that"
            for fault in faults:
                fault.outcome, fault.case = fault.outcome.because("rearranged", "rearranged", said), None
                faulty.discard(fault.pair.port.path)

    def blame_callers(self) -> None:
        """Where modules fail only for an argument that the original's get otherwise, the fault lies with its maker."""
        if not (self.weights.port.can_run and self.weights.port.framework == "torch"):
            return
        groups: dict[Any, list[Entry]] = defaultdict(list)
        for pair, entry in self.entries.items():
            if pair.parent is not None and (names := other_arguments(pair)):
                groups[maker(pair, names), names, self.weights.port.kinds[pair.port.path]].append(entry)
        for (caller, names, _), group in groups.items():
            # A module that copes with the same arguments shows that they are right.
            if caller not in self.entries or not all(entry.outcome.is_at_fault for entry in group):
                continue
            if any(entry.pair.has_other_layout or entry.pair.port.is_distributed for entry in group):
                continue
            retried = []
            for entry in group:
                retried.append(self.examine(entry.pair, borrows=True))
                retried[-1].trial = None
                if not retried[-1].outcome.passes:
                    break
            else:
                self.move(group, retried, self.entries[caller], names)

    def join_repeats(self) -> None:
        """Where one module fails in every layer, with arguments or a layout that the original's has not, the cause is
        its class or what all of them get. That is one fault."""
        groups: dict[Hashable, list[Entry]] = defaultdict(list)
        for pair, entry in self.entries.items():
            groups[place_of(pair.port.path), self.weights.port.kinds.get(pair.port.path)].append(entry)
        for group in groups.values():
            faults = [entry for entry in group if entry.outcome.is_at_fault]
            is_other = any(
                x.pair.has_other_layout or other_arguments(x.pair) or x.pair.port.is_distributed for x in group
            )
            # The first layer often has a way of its own, as with a carried residual.
            for entry in faults[1:] if is_other and all(x.outcome.is_at_fault for x in group[1:]) else ():
                if (entry.is_backward, entry.outcome.verdict) == (faults[0].is_backward, faults[0].outcome.verdict):
                    entry.repeats = faults[0]

    def move(self, group: list[Entry], retried: list[Examined], caller: Entry, names: tuple[str, ...]) -> None:
        first = group[0]
        ours, theirs = (
            ", ".join(f"{x}={shown(call, x)}" for x in names) for call in (first.pair.port, first.pair.original)
        )
        said = f"{first.pair.port.path} is {first.outcome.verdict} with {ours}, and passes with the original's {theirs}"
        if not caller.outcome.is_at_fault:
            caller.outcome = caller.outcome.with_row_of(first.outcome).caused_by("argument", said)
            caller.moment, caller.case = first.pair.port.start, first.case
        for entry, examined in zip(group, retried, strict=True):
            entry.outcome, entry.case = examined.outcome, None

    def explain(self, count: int) -> None:
        """Finds the rounding plans of the passing modules that differ most, one of each class."""
        seen: set[str | None] = set()
        for entry in sorted(self.entries.values(), key=lambda entry: -(entry.own or 0)):
            kind = self.weights.port.kinds.get(entry.pair.port.path)
            if (
                entry.own
                and entry.outcome.passes
                and "rearranged" not in entry.outcome.kinds()
                and kind not in seen
                and len(seen) < count
            ):
                seen.add(kind)
                try:
                    plan = Trial(Unit(entry.pair, self.weights), grad=False).explanation()
                except Exception as error:
                    plan = {"summary": f"No plan was found: {described(error)}"}
                entry.outcome = entry.outcome.with_fields(plan=plan)


def is_undone(fault: Entry, around: Around) -> bool:
    if fault.pair.is_misshapen:
        return True
    return bool(fault.own and fault.wrong) and any(around.undoes(*x, fault.own or 0) for x in fault.wrong)


def is_setting(value: Any) -> bool:
    return isinstance(value, (bool, int, float, str))


def other_arguments(pair: Pair) -> tuple[str, ...]:
    """The arguments that the two sides do not get alike: tensors without a partner, and other numbers."""
    names = set()
    for call, paired in ((pair.port, set(pair.inputs.values())), (pair.original, pair.inputs.keys())):
        lone = {name for name in call.inputs if name not in paired and INSIDE not in name}
        names |= {key for key, value in call.arguments.items() if lone & found(value, key).keys()}
    ours, theirs = ({k: v for k, v in call.arguments.items() if is_setting(v)} for call in (pair.port, pair.original))
    return tuple(sorted(names | {name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)}))


def maker(pair: Pair, names: tuple[str, ...]) -> Pair:
    """The innermost call around a pair that did not itself get those arguments otherwise."""
    caller = pair.parent
    assert caller is not None
    while caller.parent is not None and was_given(pair, caller, names):
        caller = caller.parent
    return caller


def was_given(pair: Pair, caller: Pair, names: tuple[str, ...]) -> bool:
    calls = ((pair.port, caller.port), (pair.original, caller.original))
    tensors = [(x, outer) for call, outer in calls for key in names for x in found(call.arguments.get(key)).values()]
    if tensors:
        return all(x in outer.inputs.values() for x, outer in tensors) and bool(other_arguments(caller))
    return set(names) <= set(other_arguments(caller))


def shown(call: Call, name: str) -> str:
    value = call.arguments.get(name)
    if isinstance(value, Stored):
        return f"<{str(value.dtype).removeprefix('torch.')} {list(value.shape)}>"
    return f"{value!r:.40}" if value is None or is_setting(value) else f"<{type(value).__name__}>"
