"""`locate`, from two models to their report."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._call.arguments import Arguments
from lastbit._call.modules import TURN
from lastbit._call.problem import prepare
from lastbit._models import compiled, costs, pairing, parallel, reductions
from lastbit._models.calls import Call, Recording, by_path
from lastbit._models.coverage import Selection, Unreached, result_obstacle
from lastbit._models.dumps import Dump
from lastbit._models.following import Following, Pair
from lastbit._models.layouts import padding_mask
from lastbit._models.results import ModelResult, ModuleResult, listed
from lastbit._models.search import Entry, Search
from lastbit._models.sides import Model, Side, model_of
from lastbit._models.subclasses import is_wrapper
from lastbit._models.values import INSIDE, Store, distance, mapped, on_host, saturated
from lastbit._models.weights import Weights
from lastbit._results.outcome import Outcome

CAVEATS = {
    "weights": "These pass, with weights that are not the original's",
    "rearranged": "These differ from the original's, but the module around them does not",
    "not_rerun": "These do not give their recorded results when they are run again, so only those were judged",
    "coarse": "These were judged as a whole under the scheme, so a bug that is smaller than its error passes",
    "shared": "These have the original's own bits, but neither side is as accurate as it could be",
}


def inputs_for(model: Model, other: Side, arguments: Arguments, grad: bool) -> Arguments:
    """Copies of the caller's inputs, in a model's framework and dtype and on its device."""
    made: dict[int, Any] = {}

    def own(_: str, tensor: Any) -> Any:
        if id(tensor) not in made:
            value = on_host(tensor).clone()
            value = saturated(value, model.dtype) if model.dtype and value.dtype == other.dtype else value
            is_placed = isinstance(tensor, torch.Tensor) and model.framework == "torch" and model.device == other.device
            copy = model.tensor(value, str(tensor.device) if is_placed else model.device)
            with torch.enable_grad():
                made[id(tensor)] = model.tracked(copy) if grad and value.is_floating_point() else copy
        return made[id(tensor)]

    return Arguments(*mapped((arguments.args, dict(arguments.kwargs)), own))


@contextlib.contextmanager
def callers_state_kept() -> Iterator[None]:
    """PyTorch's own transformer layers call no module on their fast path, which they take only without autograd."""
    is_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(is_fast and not torch.is_grad_enabled())
    try:
        with TURN.lock, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(is_fast)


def caveats(entries: list[Entry]) -> Iterator[str]:
    """What is worth knowing about modules that passed."""
    passed = [(x.pair.port.path or "the model", x.outcome.record) for x in entries if x.outcome.passes]
    if sampled := {path: record["obstacle"] for path, record in passed if record.get("obstacle")}:
        why = next(iter(sampled.values()))
        yield f"Without a formula ({why}), these have a weaker verdict, on a sampled basis: {listed(list(sampled))}."
    for kind, sentence in CAVEATS.items():
        paths = [path for path, record in passed if any(finding["kind"] == kind for finding in record["findings"])]
        yield from [f"{sentence}: {listed(list(dict.fromkeys(paths)))}."] if paths else []


@dataclass(frozen=True)
class Request:
    grad: bool
    mapping: Mapping[str, str]
    explain: int
    selection: Selection
    precision: str | None


class Comparison:
    """One recorded run of a port, against the original."""

    def __init__(self, port: Side, original: Model, runs: tuple[Call, Call], request: Request) -> None:
        request.selection.check(port)
        self.port, self.original, self.runs, self.request = port, original, runs, request
        self.partners = pairing.Partners((port, original), runs, request.mapping)
        self.weights = Weights(port, original, self.partners)

    def result(self, store: Store, arguments: Arguments) -> ModelResult:
        request, grad = self.request, self.request.grad
        following = Following(self.original, store, self.runs[0], self.partners)
        root = following.follow(inputs_for(self.original, self.port, arguments, grad), grad)
        search = Search(root, self.weights, grad, request.selection, request.precision)
        with contextlib.ExitStack() as stack:
            # Each run of a module sets the autocast that it was recorded under.
            for kind in {call.autocast[0] for call in self.runs if call.autocast}:
                stack.enter_context(torch.autocast(kind, enabled=False))
            entries = search.run()
            search.explain(request.explain)
        entries.sort(key=lambda entry: (entry.is_backward, -entry.moment if entry.is_backward else entry.moment))
        paired = [{pair.port.path for pair in root.walk()}, {pair.original.path for pair in root.walk()}]
        ours, theirs = (
            tuple(x for x in by_path(run) if x not in own) for run, own in zip(self.runs, paired, strict=True)
        )
        unreached, own = Unreached(self.weights, request.selection), search.entries.get(root)
        if own and own.outcome.passes:
            if why := result_obstacle(root):
                own.outcome = Outcome.undecided("model_result", why)
            elif why := unreached.obstacle():
                own.outcome = Outcome.undecided("not_reached", why)
        others = [self.other_part(path, outcome) for path, outcome in unreached.faults(request.precision)]
        notes = [*self.notes(root, ours, theirs), *caveats(entries), *unreached.notes()]
        if isinstance(self.port, Model) and parallel.has_ranks(self.port):
            others += self.across_ranks(self.port, root, entries, arguments, notes)
        ranked = {}
        if request.precision or self.port.quantised:
            ranked = costs.of(entries, self.original, lambda: inputs_for(self.original, self.port, arguments, False))
        parts = (*(replace(self.part(entry), cost=ranked.get(entry.pair)) for entry in entries), *others)
        names = dict.fromkeys(side.kinds.get("") or "the dump" for side in (self.port, self.original))
        return ModelResult(parts, (ours, theirs), tuple(notes), _subject=" against ".join(names))

    def across_ranks(
        self, port: Model, root: Pair, entries: list[Entry], arguments: Arguments, notes: list[str]
    ) -> list[ModuleResult]:
        """Names faults of reduction among the `entries`, and judges the reduced gradients. It adds to `notes`."""
        has_forward_fault = port.is_parallel and parallel.name_faults(entries)
        if any(call.is_distributed for call in self.runs[0].walk()):
            notes.append("Modules that work with other ranks were judged on their recorded run, without probes.")
        if has_forward_fault or not self.request.grad:
            return []
        given = [inputs_for(x, y, arguments, True) for x, y in ((port, self.original), (self.original, port))]
        backward = reductions.Reductions(port, self.weights, root)
        found = backward.outcomes(*given)
        # A module's own wrong gradient explains those of the weights before it.
        if any(entry.is_backward for entry in entries):
            return []
        notes += backward.notes
        return [self.other_part(path, outcome, "backward") for path, outcome in found]

    def other_part(self, path: str, outcome: Outcome, phase: str = "forward") -> ModuleResult:
        """For a verdict that no pair of calls gave."""
        calls, end = self.partners.called[0].get(path, []), self.runs[0].end
        source = self.port.definition(path) if isinstance(self.port, Model) and path in self.port.modules else ""
        source = source or next((call.source for call in calls), "")
        return ModuleResult(
            path, self.port.kinds.get(path, ""), outcome, source=source or None, phase=phase, _place=(end, end, 1)
        )

    def free_call(self, pair: Pair) -> Call | None:
        """The original's call in its own run."""
        calls = self.partners.called[1].get(pair.original.path, [])
        return calls[pair.original.nth] if pair.original.nth < len(calls) else None

    def inherited(self, pair: Pair) -> float | None:
        free = self.free_call(pair)
        given = ((name, ours) for name, ours, theirs in pair.given() if theirs.is_activation and theirs.is_float)
        name, ours = next(((name, ours) for name, ours in given if INSIDE not in name), ("", None))
        if free is None or ours is None or name not in free.inputs or free.inputs[name].shape != ours.shape:
            return None
        return distance(ours.load(), free.inputs[name].load())

    def part(self, entry: Entry) -> ModuleResult:
        pair, depth = entry.pair, 0
        while pair.parent is not None:
            pair, depth = pair.parent, depth + 1
        call = entry.pair.port
        first = next((x for x in call.inputs.values() if x.dtype is not None), None)
        return ModuleResult(
            call.path,
            self.port.kinds.get(call.path, ""),
            entry.outcome,
            entry.pair.original.path,
            source=entry.source or None,
            repeats=entry.repeats.pair.port.path if entry.repeats else None,
            phase="backward" if entry.is_backward else "forward",
            inherited=self.inherited(entry.pair),
            own=entry.own,
            _place=(call.start, call.end, depth),
            _tensor=(dtype_name(first.dtype), first.shape) if first and first.dtype else ("", ()),
            _case=entry.case,
        )

    def notes(self, root: Pair, ours: tuple[str, ...], theirs: tuple[str, ...]) -> Iterator[str]:
        name, free = next(iter(root.outputs), ""), self.runs[1].outputs
        if name in free:
            own, other = root.port.outputs[root.outputs[name]].load(), free[name].load()
            is_token = padding_mask(root.original.inputs)
            if is_token is not None and own.shape[:2] == other.shape[:2] == is_token.shape:
                own, other = own[is_token], other[is_token]
            if size := distance(own, other):
                yield f"From end to end, {name} differs by {size:.2g} of its norm."
        is_laid_out = any(pair.has_other_layout for pair in root.walk())
        if missing := [
            name
            for name in root.original.outputs
            if name not in root.outputs
            and root.port.outputs
            and (INSIDE not in name or (self.port.can_run and not is_laid_out))
        ]:
            yield f"Not compared, since the port has no such result: {listed(missing)}."
        if (rows := root.port.outputs[root.outputs[name]].rows if name else None) and not rows.covered.all():
            yield f"Compared: the {int(rows.covered.sum())} of the {rows.total} rows of {name} that the port gives."
        chosen = [pair.port.path in self.request.selection for pair in root.walk()]
        if not all(chosen):
            yield f"Not judged, as asked: {chosen.count(False)} of {len(chosen)} module calls."
        if root.port.is_unrecorded:
            yield "The dump has no entry for the model itself, so what it does after its last module was not seen."
        for role, paths in (("port", ours), ("original", theirs)):
            if paths:
                role += " (a rank's shard has no partner)" * (self.port.is_parallel and role == "port")
                yield f"Unpaired in the {role}, so part of the module around them: {listed(list(paths))}."
        if narrowed := self.weights.narrowed:
            dtype = dtype_name(self.port.weight(min(narrowed)).dtype)
            buffers = sorted(narrowed - self.port.parameters) if isinstance(self.port, Model) else []
            among = f" Among them are buffers: {listed(buffers)}." if buffers else ""
            yield f"{len(narrowed)} weights are the original's, rounded to {dtype}; both sides got those.{among}"


def locate(port: Any, original: Any, arguments: Arguments | None, request: Request) -> ModelResult:
    theirs, grad = model_of(original, "original"), request.grad
    if wrapped := [name for name, x in theirs.weights.items() if is_wrapper(x)]:
        raise TypeError(f"the original must have plain weights, but its {wrapped[0]} is sharded or quantised")
    if request.precision is not None:
        # An unknown name is refused now, and not only once a module needs it.
        prepare(torch.neg, torch.neg, Arguments((torch.ones(1),), {}), False, request.precision)
    with tempfile.TemporaryDirectory(prefix="lastbit-") as folder, callers_state_kept(), compiled.eager(theirs):
        store = Store(Path(folder))

        def compared(side: Side, run: Callable[[Call], Call], arguments: Arguments, grad: bool) -> ModelResult:
            with theirs.opened():
                free = Recording(theirs, store).run(inputs_for(theirs, side, arguments, grad), grad)
                return Comparison(side, theirs, (run(free), free), replace(request, grad=grad)).result(store, arguments)

        if isinstance(port, (str, os.PathLike)):
            if grad:
                raise ValueError("gradients are not judged from dumps")
            dump = Dump(Path(port), theirs)
            return compared(dump, lambda _: dump.root, dump.arguments(arguments, store), False)
        ours, runs = model_of(port, "port"), []
        if arguments is None:
            raise TypeError("locate needs inputs, unless the port is a folder of dumps")
        if parallel.has_ranks(ours):
            ours.gather()

        def recorded(free: Call) -> Call:
            recording = (parallel.RankRecording if parallel.has_ranks(ours) else Recording)(ours, store, by_path(free))
            runs.append(recording.run(inputs_for(ours, theirs, arguments, grad), grad))
            return runs[0]

        with compiled.eager(ours), parallel.without_ddp(ours), ours.opened():
            result = compared(ours, recorded, arguments, grad)
        if not (result.passed and compiled.is_compiled(ours)):
            return result
        autocasts = {call.path: call.autocast for call in runs[0].walk()}
        side = compiled.Compiled(ours, inputs_for(ours, theirs, arguments, False), store, autocasts)
        result = compared(side, lambda _: side.root, arguments, False)
        note = "These verdicts are on a compiled forward pass. In eager mode every module passes"
        result.notes += (f"{note}, and only there were gradients judged." if grad else f"{note}.",)
        return result
