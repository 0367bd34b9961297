"""`locate`, from two models to their report."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._call.arguments import Arguments
from lastbit._call.modules import TURN
from lastbit._models import compiled, pairing
from lastbit._models.calls import Call, Recording, by_path
from lastbit._models.dumps import Dump
from lastbit._models.following import Following, Pair
from lastbit._models.results import ModelResult, ModuleResult, listed
from lastbit._models.search import Entry, Search
from lastbit._models.sides import Model, Side, model_of
from lastbit._models.values import INSIDE, Store, distance, mapped, on_host, saturated
from lastbit._models.weights import Weights

CAVEATS = {
    "weights": "These pass, with weights that are not the original's",
    "rearranged": "These differ from the original's, but the module around them does not",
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


class Comparison:
    """One recorded run of a port, against the original."""

    def __init__(self, port: Side, original: Model, runs: tuple[Call, Call], mapping: Mapping[str, str]) -> None:
        self.port, self.original, self.runs = port, original, runs
        self.partners = pairing.Partners((port, original), runs, mapping)
        self.weights = Weights(port, original, self.partners)

    def result(self, store: Store, arguments: Arguments, grad: bool, explain: int) -> ModelResult:
        following = Following(self.original, store, self.runs[0], self.partners)
        root = following.follow(inputs_for(self.original, self.port, arguments, grad), grad)
        search = Search(root, self.weights, grad)
        with contextlib.ExitStack() as stack:
            # Each run of a module sets the autocast that it was recorded under.
            for kind in {call.autocast[0] for call in self.runs if call.autocast}:
                stack.enter_context(torch.autocast(kind, enabled=False))
            entries = search.run()
            search.explain(explain)
        entries.sort(key=lambda entry: (entry.is_backward, -entry.moment if entry.is_backward else entry.moment))
        paired = [{pair.port.path for pair in root.walk()}, {pair.original.path for pair in root.walk()}]
        ours, theirs = (
            tuple(x for x in by_path(run) if x not in own) for run, own in zip(self.runs, paired, strict=True)
        )
        return ModelResult(
            tuple(map(self.part, entries)), (ours, theirs), (*self.notes(root, ours, theirs), *caveats(entries))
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
            phase="backward" if entry.is_backward else "forward",
            inherited=self.inherited(entry.pair),
            own=entry.own,
            _place=(call.start, call.end, depth),
            _tensor=(dtype_name(first.dtype), first.shape) if first and first.dtype else ("", ()),
            _case=entry.case,
        )

    def notes(self, root: Pair, ours: tuple[str, ...], theirs: tuple[str, ...]) -> Iterator[str]:
        name, free = next(iter(root.outputs), ""), self.runs[1].outputs
        if name in free and (size := distance(root.port.outputs[root.outputs[name]].load(), free[name].load())):
            yield f"From end to end, {name} differs by {size:.2g} of its norm."
        if missing := [
            name
            for name in root.original.outputs
            if name not in root.outputs and root.port.outputs and (self.port.can_run or INSIDE not in name)
        ]:
            yield f"Not compared, since the port has no such result: {listed(missing)}."
        if root.port.is_unrecorded:
            yield "The dump has no entry for the model itself, so what it does after its last module was not seen."
        for role, paths in (("port", ours), ("original", theirs)):
            if paths:
                yield f"Unpaired in the {role}, so part of the module around them: {listed(list(paths))}."
        if narrowed := self.weights.narrowed:
            dtype = dtype_name(self.port.weight(min(narrowed)).dtype)
            buffers = sorted(narrowed - self.port.parameters) if isinstance(self.port, Model) else []
            among = f" Among them are buffers: {listed(buffers)}." if buffers else ""
            yield f"{len(narrowed)} weights are the original's, rounded to {dtype}; both sides got those.{among}"


def locate(
    port: Any, original: Any, arguments: Arguments | None, grad: bool, mapping: Mapping[str, str], explain: int
) -> ModelResult:
    theirs = model_of(original, "original")
    with tempfile.TemporaryDirectory(prefix="lastbit-") as folder, callers_state_kept(), compiled.eager(theirs):
        store = Store(Path(folder))

        def compared(side: Side, run: Callable[[Call], Call], arguments: Arguments, grad: bool) -> ModelResult:
            with theirs.opened():
                free = Recording(theirs, store).run(inputs_for(theirs, side, arguments, grad), grad)
                return Comparison(side, theirs, (run(free), free), mapping).result(store, arguments, grad, explain)

        if isinstance(port, (str, os.PathLike)):
            if grad:
                raise ValueError("gradients are not judged from dumps")
            dump = Dump(Path(port), theirs)
            return compared(dump, lambda _: dump.root, dump.arguments(arguments, store), False)
        ours, runs = model_of(port, "port"), []
        if arguments is None:
            raise TypeError("locate needs inputs, unless the port is a folder of dumps")

        def recorded(free: Call) -> Call:
            runs.append(Recording(ours, store, by_path(free)).run(inputs_for(ours, theirs, arguments, grad), grad))
            return runs[0]

        with compiled.eager(ours), ours.opened():
            result = compared(ours, recorded, arguments, grad)
        if not (result.passed and compiled.is_compiled(ours)):
            return result
        autocasts = {call.path: call.autocast for call in runs[0].walk()}
        side = compiled.Compiled(ours, inputs_for(ours, theirs, arguments, False), store, autocasts)
        result = compared(side, lambda _: side.root, arguments, False)
        note = "These verdicts are on a compiled forward pass. In eager mode every module passes"
        result.notes += (f"{note}, and only there were gradients judged." if grad else f"{note}.",)
        return result
