"""`invariance`, from a function or a model to its report."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lastbit._call.arguments import Arguments
from lastbit._call.progress import Progress
from lastbit._invariance.batches import Batched, chosen, count
from lastbit._invariance.findings import Findings
from lastbit._invariance.modules import Tree
from lastbit._invariance.operators import Operator, Steps, varying
from lastbit._invariance.results import InvarianceResult
from lastbit._invariance.runs import Runs
from lastbit._invariance.study import Study, Variance
from lastbit._invariance.subject import Subject
from lastbit._invariance.variations import Window
from lastbit._models import compiled
from lastbit._models.calls import described
from lastbit._models.locating import callers_state_kept
from lastbit._models.results import listed
from lastbit._models.sides import Model
from lastbit._models.values import Store

# The shares of the time for the batch and for whole runs. The rest is for explaining.
FOR_BATCHES, FOR_RUNS = 0.6, 0.3
# The batches that show a model's batch axes. With longer rows than this, the second is smaller.
SHORT_ROW = 64


def operators_of(batched: Batched, variance: Variance, alone: int) -> list[Operator]:
    if variance.witness is None:
        return []
    (rows, place), runs = variance.witness, []
    for own in (chosen(rows, torch.full((alone,), place)), rows):
        tensors = batched.tensors(own)
        with contextlib.suppress(Exception), Steps() as steps:
            runs.append(steps.steps)
            batched.call(tensors, count(own))
    return varying(runs[0], runs[1], Window(size=count(rows), place=place, alone=alone), variance.is_leak)


class Search:
    def __init__(self, subject: Subject, model: Model | None, store: Store, max_batch: int | None) -> None:
        self.subject, self.model, self.store, self.max_batch = subject, model, store, max_batch
        self.name = getattr(subject.function, "__name__", type(subject.function).__name__)
        self.findings = Findings(model.kinds if model else {"": self.name})
        # Under a dispatch mode, compiled code would run in eager mode.
        self.names_operators = model is not None or not isinstance(subject.function, torch.nn.Module)

    def study(self, batched: Batched, label: str, paths: Sequence[str], seconds: float, tokens: int) -> Study:
        study = Study(batched, label, seconds, self.max_batch, tokens)
        for variance in study.variances():
            operators = operators_of(batched, variance, study.alone) if self.names_operators else []
            self.findings.add(paths, replace(variance, is_of_example=label == self.subject.label), operators)
        if study.refused and batched.refusal is not None and len(study.times) > 1:
            sizes, why = listed(list(map(str, study.refused))), described(batched.refusal)
            self.findings.notes.append(f"Not tried, since {paths[0] or 'it'} raises {why}: batches of {sizes}.")
        return study

    def study_function(self, batched: Batched, seconds: float) -> None:
        study = self.study(batched, self.subject.label, [""], seconds, self.subject.length)
        every, more, largest = study.coverage()
        sizes = f"every {self.subject.label} from {study.alone} to {every}" + f", and {more} more up to {largest}" * (
            more > 0
        )
        self.findings.notes.append(f"Tried: {sizes}, with rows at other positions and with other neighbours.")

    def study_modules(self, model: Model, seconds: float) -> None:
        subject, findings, deadline = self.subject, self.findings, time.monotonic() + seconds
        sizes = (2, 5) if subject.length <= SHORT_ROW else (2, 3)
        whole = Tree(model, self.store, [subject.call_with(subject.batch(n)) for n in sizes], sizes)
        trees = [(whole, subject.label, subject.length)]
        try:
            if subject.has_cache:
                steps = [subject.decode_step(n) for n in (2, 5)]
                trees.insert(0, (Tree(model, self.store, steps, (2, 5)), "the batch of a decode step", 1))
        except Exception as error:
            findings.notes.append(f"Not tried, since it raises {described(error)}: batches of decode steps.")
        findings.regular = set.intersection(*(tree.regular for tree, _, _ in trees))
        for call in whole.root.walk():
            findings.order[call.path], findings.definitions[call.path] = call.end, model.definition(call.path)
            findings.callers |= {} if findings.definitions[call.path] else {call.path: call.source}
        work = [(own, paths, label, tokens) for tree, label, tokens in trees for own, paths in tree.distinct()]
        largest: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
        with Progress(len(work)) as progress:
            for nth, (own, paths, label, tokens) in enumerate(work):
                progress.advance(paths[0])
                findings.first_alike |= dict.fromkeys(paths, paths[0])
                share = (deadline - time.monotonic()) / (len(work) - nth)
                study = self.study(batched := own.batched(), label, paths, share, tokens)
                if len(study.times) > 1:
                    largest[label].append(study.coverage())
                else:
                    names = listed([x or "the model" for x in paths])
                    why = described(batched.refusal) if batched.refusal else "its shapes do not follow the batch"
                    findings.notes.append(f"Only whole runs were tried for {names}, which cannot run alone: {why}.")
        for label, reached in largest.items():
            every, least, most = min(x[0] for x in reached), min(x[2] for x in reached), max(x[2] for x in reached)
            tried = f"every size up to {every}, and some up to {least}" + f" (in some modules {most})" * (most > least)
            findings.notes.append(
                f"Tried for {label}, in each kind of module: {tried}, with rows at other positions and with other "
                "neighbours."
            )

    def result(self, seconds: float) -> InvarianceResult:
        subject, function, notes = self.subject, self.subject.function, []
        if subject.batched is not None and self.model is not None:
            self.study_modules(self.model, FOR_BATCHES * seconds)
        elif subject.batched is not None:
            self.study_function(subject.batched, FOR_BATCHES * seconds)
        runs = Runs(subject, self.model, self.store, self.findings, FOR_RUNS * seconds)
        if self.model is not None or subject.sequence is not None:
            runs.search(self.names_operators)
        parts = sorted(self.findings.parts(), key=lambda part: part.verdict != "wrong")
        is_training = isinstance(function, torch.nn.Module) and any(x.training for x in function.modules())
        if is_training and parts and parts[0].verdict == "wrong":
            notes.append("The model is in training mode, where dropout is random and a batch norm mixes rows.")
        if gaps := [f"{gap:.2g} when {trigger}" for trigger, gap in runs.gaps.items() if gap]:
            notes.append(f"A token's log-probability moves by up to {'; '.join(gaps)}.")
        notes += (*self.findings.notes, *subject.notes)
        return InvarianceResult(tuple(parts), max(runs.gaps.values(), default=None), tuple(notes), self.name)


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
    # The first keeps the fast paths of inference, and the second outlasts the switch of inference mode.
    with torch.no_grad(), callers_state_kept(), torch.no_grad(), contextlib.ExitStack() as stack:
        store = Store(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lastbit-"))))
        if model is not None:
            stack.enter_context(model.kept() if is_whole else model.opened())
        subject = Subject(function, arguments, sequence, hold)
        subject.notes += ["The model is compiled, so it was tried as a whole."] if is_whole else []
        return Search(subject, None if is_whole else model, store, max_batch).result(seconds)
