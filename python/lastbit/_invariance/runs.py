"""Whole runs of one row: among others, with a cache, with padding, and on each prefix."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from lastbit._call.faults import noticing_faults
from lastbit._invariance import triggers
from lastbit._invariance.batches import Tensors
from lastbit._invariance.findings import Findings
from lastbit._invariance.following import Change, Following
from lastbit._invariance.operators import Operator, varying
from lastbit._invariance.study import DENSE, Variance
from lastbit._invariance.subject import Calls, Subject
from lastbit._models.calls import described
from lastbit._models.sides import Model
from lastbit._models.values import Store, found

# How many rows are tried, as time allows: of a model, and of a function.
MODEL_ROWS, FUNCTION_ROWS = 2, 32
MIN_BISECTIONS = 6
AMONG_OTHERS = (2, 5)


def logits_of(result: Any) -> torch.Tensor | None:
    return next((y for name, y in found(result).items() if name.endswith("logits") and y.ndim == 3), None)


class Runs:
    def __init__(self, subject: Subject, model: Model | None, store: Store, findings: Findings, seconds: float) -> None:
        self.subject, self.model, self.store, self.findings = subject, model, store, findings
        self.deadline = time.monotonic() + seconds
        # By trigger: the largest change of a log-probability; and what the model raised, or None if it ran.
        self.gaps: dict[str, float] = {}
        self.refusals: dict[str, str | None] = {}
        self.lengths: list[int] = []
        self.has_changed = False

    def has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def kept(self) -> AbstractContextManager[None]:
        return self.model.kept() if self.model else contextlib.nullcontext()

    def search(self, names_operators: bool) -> None:
        subject, findings = self.subject, self.findings
        # A study has said more about the batch than two sizes can.
        studied = {path for path, own in findings.variances.items() if any(x.is_of_example for x in own)}
        traced = set(findings.first_alike.values()) if names_operators else set()
        sizes = AMONG_OTHERS if self.model and subject.takes_one_row else ()
        for nth, row in enumerate(subject.rows(MODEL_ROWS if self.model else FUNCTION_ROWS)):
            if nth and (self.has_changed or not self.has_time()):
                break
            following = Following(self.model, self.store, findings.regular, traced)
            with self.kept():
                following.run(functools.partial(subject.run, row), None)
            others = {f"{subject.label} is {n}": subject.among_others(row, n) for n in sizes}
            for trigger, calls in (*others.items(), *subject.cached(row), *subject.paddings(row)):
                if (changes := self.followed(following, trigger, calls)) is not None:
                    new = {path: x for path, x in changes.items() if not (trigger in others and path in studied)}
                    self.note(following, {path: (trigger, x) for path, x in new.items()})
                    if not nth:
                        self.measure_gap(trigger, row, calls)
            if subject.is_causal:
                self.vary_prefix(following, row)
        findings.notes += self.notes()

    def followed(self, following: Following, trigger: str, calls: Calls) -> dict[str, Change] | None:
        """None if the model refuses."""
        result = None
        try:
            with noticing_faults(), self.kept():
                for nth, (window, call) in enumerate(calls):
                    # Of several steps, the first is only a prefix.
                    following.changes = {} if nth < 2 else following.changes
                    result = following.run(functools.partial(call, result), window)
        except Exception as error:
            self.refusals.setdefault(trigger, described(error))
            return None
        self.refusals[trigger] = None
        return following.changes

    def note(self, following: Following, changes: Mapping[str, tuple[str, Change]]) -> None:
        known: dict[str, list[Operator]] = {}
        for path, (trigger, change) in changes.items():
            self.has_changed, first = True, self.findings.first_alike.get(path, path)
            if any(x.trigger == trigger and x.is_leak >= change.is_leak for x in self.findings.variances[path]):
                continue
            if change.steps:
                known[first] = varying(following.usual_steps.get(path, []), change.steps, change.window, change.is_leak)
            # Only the first of its kind is traced, and in 16 bits that one may not have changed.
            only = [Operator(str(x.call.op), x.source, change.is_leak) for x in following.usual_steps.get(first, [])]
            operators = known.get(first) or (only if len(only) == 1 else [])
            self.findings.add([path], Variance(trigger, change.is_leak, change.size), operators)

    def vary_prefix(self, following: Following, row: Tensors) -> None:
        subject, length = self.subject, self.subject.length_of(row)
        seen: dict[int, Hashable] = {length: frozenset()}
        asked, changed = {length}, defaultdict[str, dict[int, Change]](dict)

        def ends() -> Iterator[int]:
            yield from (*triggers.sparse_sizes(length), max(length - 1, 1))
            for nth in range(length):
                dense = range(1, min(length, DENSE)) if self.model is None else ()
                end = next((n for n in (*triggers.between(seen), *dense) if n not in asked), 0)
                if not end or (nth >= MIN_BISECTIONS and not self.has_time()):
                    return
                yield end

        for end in (n for n in ends() if n not in asked):
            asked.add(end)
            if (changes := self.followed(following, "a shorter prefix", subject.prefix(row, end))) is not None:
                seen[end] = frozenset(self.findings.first_alike.get(path, path) for path in changes)
                for path, change in changes.items():
                    changed[path][end] = change
        self.lengths, worded = sorted(seen), {}
        for path, own in changed.items():
            worst = max(own.values(), key=lambda x: x.size)
            fails = {n: n in own and own[n].is_leak == worst.is_leak for n in seen}
            worded[path] = (
                f"{subject.first}.shape[{subject.sequence}] {triggers.words(fails)} (the whole row has {length})",
                worst,
            )
        self.note(following, worded)

    def measure_gap(self, trigger: str, row: Tensors, calls: Calls) -> None:
        """In runs that nothing corrects. Of each next token, and after the last one of the likeliest."""
        with self.kept():
            usual, result, ids = logits_of(self.subject.run(row)), None, row[self.subject.first]
            if usual is None or ids.shape != usual.shape[:2] or ids.is_floating_point():
                return
            tokens = torch.cat((ids[:, 1:], usual[:, -1:].argmax(-1)), 1)[..., None].clamp(max=usual.shape[-1] - 1)
            for window, call in calls:
                if (now := logits_of(result := call(result))) is not None and (views := window.results(now, usual)):
                    own = tokens[:, slice(*window.span)] if window.span else tokens
                    first, second = (x.double().log_softmax(-1).gather(-1, own) for x in views)
                    self.gaps[trigger] = max(self.gaps.get(trigger, 0.0), float((first - second).abs().max()))

    def notes(self) -> Iterator[str]:
        tried = [trigger for trigger, why in self.refusals.items() if why is None and trigger != "a shorter prefix"]
        if len(self.lengths) > 1:
            tried.append(f"{len(self.lengths) - 1} prefixes of {self.lengths[-1]} tokens")
        elif self.subject.is_causal and "a shorter prefix" not in self.refusals:
            yield "No prefix was tried, since the row has one token."
        if tried:
            yield f"Tried in whole runs: {'; '.join(tried)}."
        for trigger, why in self.refusals.items():
            yield from [f"Not tried, since it raises {why}: {trigger}."] if why else []
