"""What `locate` and `watch` return."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lastbit import _native
from lastbit._results.outcome import Outcome
from lastbit._results.public import Finding, notebook_text
from lastbit._results.records import SESSION, record_of

MAX_SHOWN = 3
MAX_LISTED = 5


@dataclass(frozen=True, repr=False)
class ModuleResult:
    """The verdict on one call of a module, or on one operator in it. It is true if that passed.

    Attributes:
        path: The module's path, as in `named_modules()`. The model itself is "".
        kind: The module's class.
        original: The path of its partner in the original.
        op: From `watch`, the ATen operator.
        source: The line of the model's code, as "file.py:42". For a backward call it is the forward call's line.
        phase: "forward", "backward" or "optimizer".
        verdict: As in `Result`, or "error" if the module raises.
        passed: Whether the verdict passes.
        reason: Why, in a sentence.
        findings: The causes and patterns for which there is evidence.
        inherited: How far its input is from the one in the original's run, as a share of the norm.
        own: How far its outputs are from the original's on the same inputs, as a share of the norm.
        cost: With a `precision`, how far its error alone moves the model's result, as a share of the norm.
        repeats: The path of the fault that this one repeats in another layer, or None.
    """

    path: str
    kind: str
    _outcome: Outcome
    original: str | None = None
    op: str | None = None
    source: str | None = None
    phase: str = "forward"
    inherited: float | None = None
    own: float | None = None
    cost: float | None = None
    repeats: str | None = None
    # When it began and ended, and how many judged calls lie around it.
    _place: tuple[int, int, int] = (0, 0, 0)
    # The dtype and shape of its first tensor.
    _tensor: tuple[str, tuple[int, ...]] = ("", ())
    # From `watch`: NaN or infinity begins here.
    _is_breakage: bool = False
    _case: Any = field(default=None, compare=False)

    @property
    def verdict(self) -> str:
        """As in `check`, or "error" if the module raises."""
        return self._outcome.verdict

    @property
    def passed(self) -> bool:
        return self._outcome.passes_when(SESSION.strict)

    @property
    def reason(self) -> str:
        return self._outcome.reason

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(Finding(**finding) for finding in self._outcome.record["findings"])

    def __bool__(self) -> bool:
        return self.passed

    def _name(self) -> str:
        module = self.path or "the model"
        name = f"{self.op} in {module}" if self.op else module
        return name + "".join(f", {x}" for x in (self.phase,) if x != "forward")

    def __repr__(self) -> str:
        about = [self.kind, self.original not in (None, self.path) and f"paired with {self.original}"]
        kind = f" ({', '.join(x for x in about if x)})" if any(about) else ""
        details = [
            re.sub(r"^at ", "in the original, at ", x) if self.original is not None else x
            for x in self._outcome.evidence(SESSION.strict)
        ]
        lines = [*([f"at {self.source}"] if self.source else []), *details]
        lines += [f"next: {step}"] if (step := self._outcome.next_step(SESSION.strict)) else []
        return "\n  ".join([f"{self._name()}{kind} is {self.verdict}: {self.reason}", *lines]).replace(
            " is error: it ", " ", 1
        )


@dataclass(repr=False)
class ModelResult:
    """The verdicts on a model's parts. It is true if all passed, and prints as a short report.

    Attributes:
        passed: Whether every part was judged and passed.
        first: The first fault, or else the first part that was not judged. None if all passed.
        faults: The parts that fail or raise. Forward faults come in the order of execution, then backward ones. From
            `watch`, the places where NaN or infinity begins come first.
        unjudged: The parts that are `undecided`.
        parts: Every judged call, in the order of execution.
        ranking: The quantised modules, the costliest first.
        unpaired: The paths of the modules that were called and have no partner: the port's, and the original's.
        notes: What else you should know, in sentences.
    """

    parts: tuple[ModuleResult, ...] = ()
    unpaired: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    notes: tuple[str, ...] = ()
    _noun: str = "module call"
    # The models, by their classes.
    _subject: str = ""

    @property
    def faults(self) -> tuple[ModuleResult, ...]:
        faults = (
            part for part in self.parts if part.verdict != "undecided" and not part.passed and part.repeats is None
        )
        # An operator that loses a few digits is not why a step went NaN.
        return tuple(sorted(faults, key=lambda part: part.op is not None and not part._is_breakage))

    @property
    def unjudged(self) -> tuple[ModuleResult, ...]:
        return tuple(part for part in self.parts if part.verdict == "undecided")

    @property
    def ranking(self) -> tuple[ModuleResult, ...]:
        """The quantised modules, the costliest first."""
        return tuple(sorted((part for part in self.parts if part.cost is not None), key=lambda part: -(part.cost or 0)))

    @property
    def first(self) -> ModuleResult | None:
        """The first fault, or else the first part that was not judged. None if all passed."""
        return next(iter((*self.faults, *self.unjudged)), None)

    @property
    def passed(self) -> bool:
        return bool(self.parts) and self.first is None

    def __bool__(self) -> bool:
        return self.passed

    def _headline(self) -> str:
        count = f"{len(self.parts)} {self._noun}{'s' * (len(self.parts) != 1)}{self._subject and ' in '}{self._subject}"
        tally = ", ".join(f"{n} {verdict}" for verdict, n in Counter(x.verdict for x in self.parts).most_common())
        if self.faults:
            return f"FAIL  The first fault is {self.faults[0]._name()}. Of {count}: {tally}."
        if not self.parts:
            return "INCOMPLETE  Nothing was judged."
        if self.unjudged:
            return f"INCOMPLETE  No fault was found, but not everything was judged. Of {count}: {tally}."
        return f"PASS  Nothing is at fault. Of {count}: {tally}."

    def _differences(self) -> list[str]:
        if self.ranking:
            return []
        comparable = [part for part in self.parts if "rearranged" not in part._outcome.kinds()]
        differing = sorted((part for part in comparable if part.own and part.passed), key=lambda part: -(part.own or 0))
        if not differing:
            is_compared = len(comparable) == len(self.parts) and any(part.own is not None for part in self.parts)
            is_compared &= not self.unjudged
            return ["On the same inputs, every module gives the original's values."] if is_compared else []
        kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(part.kind for part in differing).most_common(MAX_LISTED))
        lines = [f"On the same inputs, these differ from the original's by rounding: {kinds}. Most of all:"]
        lines += [f"  {part.own:8.2g}  {part._name()}" for part in differing[:MAX_LISTED]]
        for part in (part for part in differing if "plan" in part._outcome.record):
            plan = part._outcome.record["plan"]
            steps = [f"  {step}" for step in plan.get("differences", ())]
            lines += [
                f"{part._name()}. {plan['summary']}",
                *(["From the original's plan to the port's:"] if steps else []),
                *steps,
            ]
        return lines

    def __repr__(self) -> str:
        lines = [self._headline()]
        for parts, what in ((self.faults, "at fault"), (self.unjudged, "not judged")):
            lines += [repr(part) for part in parts[:MAX_SHOWN]]
            if rest := parts[MAX_SHOWN:]:
                lines.append(f"Also {what}: {listed(list(dict.fromkeys(part._name() for part in rest)), '; ')}.")
        for fault in self.faults:
            if paths := list(dict.fromkeys(part.path for part in self.parts if part.repeats == fault.path)):
                lines.append(
                    f"The fault of {fault._name()} repeats in {listed(paths)}: see the class, and what they get."
                )
        if self.ranking:
            lines.append(
                "What quantisation costs, as a share of the norm: in the model's result, and in the module's own."
            )
            lines += [f"  {part.cost:8.2g} {part.own:8.2g}  {part._name()}" for part in self.ranking[:MAX_LISTED]]
        text = "\n".join([*lines, *([] if self.faults else self._differences()), *self.notes])
        return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "\ufffd", text)

    def _repr_html_(self) -> str:
        return notebook_text(repr(self))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes `results.jsonl`, the reports, and in `faults` a case for each fault. Returns the page's path."""
        if not self.parts:
            raise ValueError("there is nothing to save: nothing was judged")
        seen: Counter[str] = Counter()
        records, cases = [], []
        faults = set(map(id, self.faults))
        # A report leads with the first fault that it reads.
        for nth, part in enumerate((*self.faults, *(x for x in self.parts if id(x) not in faults))):
            seen[name := part._name()] += 1
            record = record_of_part(part, name if seen[name] == 1 else f"{name}~{seen[name]}", nth + 1)
            record["module"]["notes"] = (
                [] if nth else [*([f"The model is {self._subject}."] if self._subject else []), *self.notes]
            )
            records.append(record)
            if part._case is not None:
                cases.append((records[-1], part._case))
        files = []
        for nth, (record, case) in enumerate(cases):
            name, own = f"{nth + 1}-" + re.sub(r"[^\w.]+", "_", record["id"])[:100], case.files()
            # The files name each other, so they all go elsewhere if the user has edited one.
            homes = (Path("faults", name + f"~{n}" * (n > 1)) for n in itertools.count(1))
            home = next(x for x in homes if not any(_native.is_foreign(Path(folder, x, file)) for file in own))
            files += [(str(home / file), content) for file, content in own.items()]
            record["reproduce"] = case.command(Path(folder, home))
        return _native.write_report(os.fspath(folder), [json.dumps(record) for record in records], files)

    def _announce(self) -> None:
        """Tells the pytest plugin of the part that decides."""
        part = self.first
        if part is None:
            part = max(self.parts, key=lambda part: part.verdict == "rounded", default=None)
        outcome = part._outcome if part is not None else Outcome.undecided("not_reached", "nothing was judged")
        reason = f"{part._name()}: {part.reason}" if part is not None and not self.passed else self._headline()
        SESSION.announce(outcome.with_fields(reason=reason, weak=False), [], SESSION.strict)


def listed(names: list[str], separator: str = ", ") -> str:
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return separator.join(names[:MAX_LISTED]) + more


def record_of_part(part: ModuleResult, name: str, number: int) -> dict[str, Any]:
    (dtype, shape), (start, end, depth) = part._tensor, part._place
    module = {"path": part.path, "class": part.kind, "original": part.original, "op": part.op, "phase": part.phase}
    # JSON has no infinity.
    sizes = {
        key: x if x is None or x < float("inf") else "inf"
        for key, x in (("inherited", part.inherited), ("own", part.own))
    }
    return record_of(
        part._outcome,
        SESSION.strict,
        side="model" if part.op else "port",
        id=name,
        source=part.source or "",
        case_idx=number,
        shape=shape,
        dtype=dtype,
        call=f"{part.op or part.kind}({f'{dtype} {list(shape)}' if dtype else ''})",
        module={**module, **sizes, "start": start, "end": end, "depth": depth},
    )
