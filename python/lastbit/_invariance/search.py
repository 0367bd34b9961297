"""`invariance`, from a function or a model to its report."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lastbit import _native
from lastbit._call.arguments import Arguments
from lastbit._call.faults import noticing_faults
from lastbit._call.progress import Progress
from lastbit._invariance import operators, triggers
from lastbit._invariance.batches import Batched, Tensors, chosen, count
from lastbit._invariance.following import Change, Following
from lastbit._invariance.leaks import is_beyond_rounding
from lastbit._invariance.modules import Tree
from lastbit._invariance.operators import Operator, Steps
from lastbit._invariance.results import InvarianceResult, VaryingPart
from lastbit._invariance.study import Study, Variance
from lastbit._invariance.subject import Calls, Subject
from lastbit._invariance.variations import Window
from lastbit._models import compiled
from lastbit._models.calls import described
from lastbit._models.locating import callers_state_kept
from lastbit._models.results import listed
from lastbit._models.sides import Model
from lastbit._models.values import Store, found

# The shares of the time for the batch and for the sequence. The rest is for explaining.
FOR_BATCHES, FOR_SEQUENCES = 0.6, 0.3
# How many rows get whole runs with other lengths, as time allows: of a model, and of a function.
MODEL_ROWS, FUNCTION_ROWS = 2, 32
MAX_EXPLAINED, LEAST_BISECTIONS = 2, 6


@dataclass
class Found:
    """What is known of one module."""

    variances: list[Variance] = field(default_factory=list)
    operators: dict[tuple[str, str], Operator] = field(default_factory=dict)


def operators_of(batched: Batched, variance: Variance, alone: int) -> list[Operator]:
    if variance.witness is None:
        return []
    (rows, place), runs = variance.witness, []
    for own in (chosen(rows, torch.full((alone,), place)), rows):
        tensors = batched.tensors(own)
        with contextlib.suppress(Exception), Steps() as steps:
            runs.append(steps.steps)
            batched.call(tensors, count(own))
    return operators.varying(runs[0], runs[1], Window(size=count(rows), place=place, alone=alone), variance.is_leak)


class Search:
    def __init__(
        self, subject: Subject, model: Model | None, store: Store, seconds: float, max_batch: int | None
    ) -> None:
        self.subject, self.model, self.store, self.seconds, self.max_batch = subject, model, store, seconds, max_batch
        self.found: dict[str, Found] = defaultdict(Found)
        # Modules whose tensors have the batch's rows; those that stand for each; and the order in which they end.
        self.regular, self.stands_for, self.order = {""}, {"": ""}, {"": 0}
        self.notes = list(subject.notes)
        # Under a dispatch mode, compiled code would run in eager mode.
        self.names_operators = not isinstance(subject.function, torch.nn.Module) or model is not None
        self.gaps: dict[str, float] = {}
        # What the last refused run raised.
        self.refusal: Exception = ValueError()

    def add(self, paths: Sequence[str], variance: Variance, varying: Sequence[Operator]) -> None:
        for path in paths:
            self.found[path].variances.append(variance)
            for operator in varying:
                self.found[path].operators.setdefault((operator.name, operator.source), operator)

    def study(self, batched: Batched, label: str, paths: Sequence[str], seconds: float, tokens: int) -> Study:
        study = Study(batched, label, seconds, self.max_batch, tokens)
        for variance in study.variances():
            self.add(paths, variance, operators_of(batched, variance, study.alone) if self.names_operators else [])
        return study

    def vary_batches(self) -> None:
        subject, deadline = self.subject, time.monotonic() + FOR_BATCHES * self.seconds
        if subject.batched is None:
            return
        if self.model is None:
            study = self.study(subject.batched, subject.label, [""], FOR_BATCHES * self.seconds, subject.length)
            self.notes.append(
                f"Tried: batches of {study.alone} to {max(study.times)} rows, at other positions and with other neighbours; {study.rows_compared} rows in all."
            )
            return
        sizes = (2, 5) if subject.length <= 64 else (2, 3)
        trees = [
            (
                Tree(self.model, self.store, [subject.call_with(subject.batch(n)) for n in sizes], sizes),
                subject.label,
                subject.length,
            )
        ]
        if subject.has_cache:
            tree = Tree(self.model, self.store, [subject.decode_step(n) for n in (2, 5)], (2, 5))
            trees.insert(0, (tree, "the batch of a decode step", 1))
        self.regular = set.intersection(*(tree.regular for tree, _, _ in trees))
        self.order = {call.path: call.end for call in trees[-1][0].root.walk()}
        work = [(own, paths, label, tokens) for tree, label, tokens in trees for own, paths in tree.distinct()]
        largest: dict[str, list[int]] = defaultdict(list)
        with Progress(len(work)) as progress:
            for nth, (own, paths, label, tokens) in enumerate(work):
                progress.advance(paths[0])
                self.stands_for |= dict.fromkeys(paths, paths[0])
                study = self.study(
                    own.batched(), label, paths, (deadline - time.monotonic()) / (len(work) - nth), tokens
                )
                if len(study.times) > 1:
                    largest[label].append(max(study.times))
                else:
                    why = (
                        described(study.batched.refusal)
                        if study.batched.refusal
                        else "its shapes do not follow the batch"
                    )
                    self.notes.append(
                        f"{listed([x or 'the model' for x in paths])} cannot run alone ({why}), and got only whole runs with 2 and 5 rows."
                    )
        for label, own_sizes in largest.items():
            most = f"{min(own_sizes)}" + f" (for some modules {max(own_sizes)})" * (max(own_sizes) > min(own_sizes))
            self.notes.append(
                f"Tried for {len(own_sizes)} kinds of module: {label} up to {most}, with rows at other positions and with other neighbours."
            )

    def followed(self, following: Following, calls: Calls) -> dict[str, Change] | None:
        """None if the model refuses."""
        following.changes, result = {}, None
        try:
            with noticing_faults(), self.model.kept() if self.model else contextlib.nullcontext():
                for window, call in calls:
                    result = following.run(functools.partial(call, result), window)
                    # A first step is only a prefix.
                    following.changes = {} if len(calls) > 1 and window is calls[0][0] else following.changes
        except Exception as error:
            self.refusal = error
            return None
        return following.changes

    def note(
        self, following: Following, path: str, trigger: str, change: Change, known: dict[str, list[Operator]]
    ) -> None:
        leaks, first = is_beyond_rounding(change.size, change.step), self.stands_for.get(path, path)
        if first not in known and change.steps:
            known[first] = operators.varying(following.usual_steps.get(path, []), change.steps, change.window, leaks)
        earlier = self.found[path].variances
        if not any(x.trigger == trigger and x.is_leak >= leaks for x in earlier):
            self.add([path], Variance(trigger, leaks, change.size), known.get(first, []))

    def vary_runs(self) -> None:
        """Whole runs: among other rows, with padding, with a cache, and on each prefix."""
        subject, deadline = self.subject, time.monotonic() + FOR_SEQUENCES * self.seconds
        if self.model is None and subject.sequence is None:
            return
        tried, refused, lengths = dict[str, None](), dict[str, str](), dict[int, bool]()
        prefixes: dict[str, dict[int, tuple[Following, Change]]] = defaultdict(dict)
        for nth, row in enumerate(subject.rows(MODEL_ROWS if self.model else FUNCTION_ROWS)):
            if nth and (
                time.monotonic() > deadline
                or prefixes
                or (self.model and any(x.variances for x in self.found.values()))
            ):
                break
            following = Following(
                self.model, self.store, self.regular, set(self.stands_for.values()) if self.names_operators else ()
            )
            with self.model.kept() if self.model else contextlib.nullcontext():
                following.run(functools.partial(subject.run, row), None)
            others = [
                (f"{subject.label} is {n}", subject.among_others(row, n))
                for n in (2, 5)
                if self.model and subject.batched
            ]
            for number, (trigger, calls) in enumerate((*others, *subject.cached(row), *subject.paddings(row))):
                changes, known = self.followed(following, calls), dict[str, list[Operator]]()
                if changes is None:
                    refused[trigger] = described(self.refusal)
                tried |= {trigger: None} if changes is not None and number >= len(others) else {}
                for path, change in (changes or {}).items():
                    # A study has said more about the batch.
                    is_known = number < len(others) and any(
                        x.trigger.startswith((subject.label, "the other", "it is called"))
                        for x in self.found[path].variances
                    )
                    if not is_known:
                        self.note(following, path, trigger, change, known)
                if changes is not None and trigger not in self.gaps and not nth:
                    self.measure_gap(trigger, row, calls)
            if subject.is_causal and not prefixes:
                lengths = self.vary_prefix(following, row, deadline, prefixes)
        known = {}
        for path, own in prefixes.items():
            following, worst = max(own.values(), key=lambda x: x[1].size)
            leaks = is_beyond_rounding(worst.size, worst.step)
            seen = {n: n in own and (not leaks or is_beyond_rounding(own[n][1].size, worst.step)) for n in lengths}
            self.note(
                following,
                path,
                f"{subject.first}.shape[{subject.sequence}] {triggers.words(seen)}, and not {max(lengths)}",
                worst,
                known,
            )
        if subject.is_causal:
            self.notes.append(
                f"Tried: {len(lengths) - 1} prefixes of {max(lengths)} tokens."
                if len(lengths) > 1
                else "No prefix was tried: the row has one token, or shorter ones are refused."
            )
        self.notes += [f"Tried: {'; '.join(tried)}."] if tried else []
        self.notes += [
            f"Not tried, since the model raises {why}: {trigger}."
            for trigger, why in refused.items()
            if trigger not in tried
        ]

    def vary_prefix(
        self, following: Following, row: Tensors, deadline: float, found: dict[str, dict[int, tuple[Following, Change]]]
    ) -> dict[int, bool]:
        length = self.subject.length_of(row)
        seen: dict[int, Hashable] = {length: frozenset()}
        asked, needed = {length}, [n for n in (*triggers.sparse_sizes(length), length - 1) if n]

        def lengths() -> Iterator[int]:
            yield from needed
            for nth in range(length):
                if nth >= LEAST_BISECTIONS and time.monotonic() > deadline:
                    return
                rest = (
                    *triggers.between(seen),
                    *(range(1, min(length, 64)) if time.monotonic() < deadline and not self.model else ()),
                )
                if not (end := next((n for n in rest if n not in asked), 0)):
                    return
                yield end

        for end in (n for n in lengths() if n not in asked):
            asked.add(end)
            if (changes := self.followed(following, self.subject.prefix(row, end))) is not None:
                seen[end] = frozenset(self.stands_for.get(path, path) for path in changes)
                for path, change in changes.items():
                    found[path][end] = following, change
        return {n: bool(x) for n, x in seen.items()}

    def measure_gap(self, trigger: str, row: Tensors, calls: Calls) -> None:
        """In runs that nothing corrects: of each next token, or else of the likeliest one."""

        def logits(result: Any) -> torch.Tensor | None:
            return next((y for name, y in found(result).items() if name.endswith("logits") and y.ndim == 3), None)

        with self.model.kept() if self.model else contextlib.nullcontext():
            usual, result, ids = logits(self.subject.run(row)), None, row[self.subject.first]
            if usual is None or ids.shape != usual.shape[:2] or ids.is_floating_point():
                return
            tokens = torch.cat((ids[:, 1:], usual[:, -1:].argmax(-1)), 1)[..., None].clamp(max=usual.shape[-1] - 1)
            for window, call in calls:
                if (now := logits(result := call(result))) is not None and (views := window.results(now, usual)):
                    own = tokens[:, slice(*window.span)] if window.span else tokens
                    first, second = (x.double().log_softmax(-1).gather(-1, own) for x in views)
                    self.gaps[trigger] = max(self.gaps.get(trigger, 0.0), float((first - second).abs().max()))

    def parts(self) -> Iterator[VaryingPart]:
        explained: dict[int, tuple[str, ...]] = {}
        probed = 0
        name = getattr(self.subject.function, "__name__", type(self.subject.function).__name__)
        for path in sorted(
            (path for path, own in self.found.items() if own.variances), key=lambda path: self.order.get(path, 0)
        ):
            own = self.found[path]
            leaks = any(x.is_leak for x in own.variances)
            variances = [x for x in own.variances if x.is_leak == leaks]
            trigger = ", or when ".join(dict.fromkeys(x.trigger for x in variances))
            for operator in own.operators.values() or [None]:
                if operator is not None and id(operator) not in explained:
                    explained[id(operator)] = operators.explanation(operator, not leaks and probed < MAX_EXPLAINED)
                    probed += len(explained[id(operator)]) > 1
                yield VaryingPart(
                    path,
                    self.model.kinds[path] if self.model else name,
                    operator and operator.name,
                    (operator.source if operator else self.model and self.model.definition(path)) or None,
                    _native.decide("leak" if leaks else "other_order")[1],
                    trigger,
                    next((x.thresholds for x in variances if x.thresholds), ()),
                    max(x.size for x in variances),
                    explained.get(id(operator), ()),
                )

    def result(self) -> InvarianceResult:
        self.vary_batches()
        self.vary_runs()
        parts = sorted(self.parts(), key=lambda part: part.verdict != "wrong")
        if any(self.gaps.values()):
            gaps = "; ".join(f"{gap:.2g} when {trigger}" for trigger, gap in self.gaps.items())
            self.notes.insert(0, f"A token's log-probability moves by up to {gaps}.")
        function = self.subject.function
        if (
            isinstance(function, torch.nn.Module)
            and parts
            and parts[0].verdict == "wrong"
            and any(x.training for x in function.modules())
        ):
            self.notes.insert(0, "The model is in training mode, where dropout is random and a batch norm mixes rows.")
        name = getattr(function, "__name__", type(function).__name__)
        return InvarianceResult(tuple(parts), max(self.gaps.values(), default=None), tuple(self.notes), name)


def invariance(
    function: Any,
    arguments: Arguments,
    sequence: int | None,
    hold: Sequence[str],
    max_batch: int | None,
    seconds: float,
) -> InvarianceResult:
    model = Model(function) if isinstance(function, torch.nn.Module) else None
    is_whole = model is not None and (compiled.is_compiled(model) or isinstance(function, torch.jit.ScriptModule))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="lastbit-"))
        # Unlike `locate`, it must see the kernels that inference takes.
        stack.enter_context(torch.no_grad())
        stack.enter_context(callers_state_kept())
        stack.enter_context(torch.no_grad())
        if model is not None:
            stack.enter_context(model.kept() if is_whole else model.opened())
        subject = Subject(function, arguments, sequence, hold)
        subject.notes += ["The model is compiled, so it was tried as a whole."] if is_whole else []
        return Search(subject, None if is_whole else model, Store(Path(folder)), seconds, max_batch).result()
