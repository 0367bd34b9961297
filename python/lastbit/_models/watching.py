"""`watch`: judges the ATen calls of a real run, each on its own inputs."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from lastbit._adapters.torch_adapter import dtype_name, to_native
from lastbit._adapters.torch_executor import executor_on
from lastbit._call.arguments import Arguments
from lastbit._call.faults import raising_faults
from lastbit._call.problem import Options, Reference, on_cpu_first
from lastbit._call.runner import FirstRun
from lastbit._lowering.trace import Interceptor, tensors_in, traits
from lastbit._models import compiled
from lastbit._models.attribution import Attribution, Origin
from lastbit._models.calls import described
from lastbit._models.cases import MOST_CASES, Case, traced
from lastbit._models.operations import Operation, is_finite
from lastbit._models.outcome import Outcome
from lastbit._models.results import ModelResult, ModuleResult, listed
from lastbit._models.sides import model_of

# They compute nothing.
ALLOCATIONS = ("empty", "new_empty", "resize", "set_", "zero", "new_zeros", "ones", "new_ones", "_foreach_zero")
# These would talk to the profiler or to other ranks if they were run again.
OUTSIDE = ("profiler", "c10d", "_c10d_functional")


@functools.cache
def is_composite(op: Any, device: str) -> bool:
    """Whether it is made of other calls on that kind of device. `_fused_rms_norm` is on a CPU, but not on CUDA."""
    has, keys = op.has_kernel_for_dispatch_key, torch._C.DispatchKey
    own = getattr(keys, torch._C._dispatch_key_for_device(device))
    return bool(has(keys.CompositeImplicitAutograd) and not has(own) and not has(keys.CompositeExplicitAutograd))


class Watcher(Interceptor):
    def __init__(self, attribution: Attribution) -> None:
        super().__init__()
        self.attribution, self.parts = attribution, list[ModuleResult]()
        # A thread that is in no backward pass, and has none of the watched code's modes.
        self.judge = ThreadPoolExecutor(1)
        self.seen: set[Hashable] = set()
        # The calls that inherited NaN or infinity from a fault, and the names of the random ones.
        self.spoilt: set[Hashable] = set()
        self.random: dict[str, None] = {}
        self.has_broken = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(op, next((x.device.type for x in tensors_in(args) if not x.is_cpu), "cpu")):
            # In inference mode these arrive whole, though they are made of other calls.
            with self:
                return op.decompose(*args, **kwargs)
        if traits(op).is_view or op.overloadpacket.__name__.startswith(ALLOCATIONS) or op.namespace in OUTSIDE:
            # Its backward pass may compute.
            self.attribution.origin(())
            return op(*args, **kwargs)
        call = Operation(op, args, kwargs)
        origin, key = self.attribution.origin(call.tensors), call.key()
        inputs = None if key in self.seen or call.is_random else call.saved_inputs()
        returned = op(*args, **kwargs)
        results = call.results(returned, call.written)
        self.attribution.note_results(origin, results)
        self.random |= {call.name: None} if call.is_random else {}
        is_spoilt = not all(map(is_finite, results)) and self.is_spoilt(call, origin, results)
        if inputs is not None and results and not is_spoilt:
            self.seen.add(key)
            # Only this thread waits for the device's current stream.
            on_host = ([x.detach().cpu() for x in tensors] for tensors in (inputs, results))
            self.add(call, origin, *self.judge.submit(self.judged, call, *on_host).result())
        return returned

    def is_spoilt(self, call: Operation, origin: Origin, results: list[torch.Tensor]) -> bool:
        """Whether results that are not finite are a fault, or follow from one. A mask is neither."""
        key, outcome = call.key(), call.breakage(results, self.has_broken)
        if outcome is not None and (key, origin.path) not in self.seen:
            self.seen |= {key, (key, origin.path)}
            self.add(call, origin, outcome, None, is_breakage=True)
        self.has_broken |= outcome is not None
        self.spoilt |= {key} if self.has_broken else set()
        return self.has_broken

    @raising_faults()
    def judged(
        self, call: Operation, inputs: list[torch.Tensor], results: list[torch.Tensor]
    ) -> tuple[Outcome, Case | None]:
        named = {f"x{nth}": x for nth, x in enumerate(inputs)}
        devices = [str(x.device) for x in call.tensors] or ["cpu"]
        try:
            reference = Reference(lambda **given: call(*given.values()), devices=devices)
            arguments = Arguments((), {name: to_native(x) for name, x in named.items()})
            problem = on_cpu_first(reference, arguments, Options(effects=False))
            first = FirstRun(list(map(to_native, results)), [], [], [], None, executor=executor_on(devices[0]))
            text, message = problem.native.judge(first, None, False)
        except Exception as error:
            return Outcome.undecided(f"it cannot be judged: {described(error)}"), None
        outcome = Outcome.of(json.loads(text), message, {"output_0": "output"} if len(results) == 1 else {})
        if outcome.accuses and sum(part._case is not None for part in self.parts) < MOST_CASES:
            with contextlib.suppress(Exception):
                given = {name: x.clone() for name, x in named.items()}
                outputs = {f"output_{nth}": y.clone() for nth, y in enumerate(results)}
                return outcome, Case(*traced(call, given), given, outputs)
        return outcome, None

    def add(
        self, call: Operation, origin: Origin, outcome: Outcome, case: Case | None, *, is_breakage: bool = False
    ) -> None:
        part = ModuleResult(
            origin.path,
            self.attribution.model.kinds[origin.path],
            outcome,
            op=str(call.op),
            source=origin.source,
            phase=origin.phase,
            _place=(len(self.parts), len(self.parts), 0),
            _tensor=next(((dtype_name(x.dtype), tuple(x.shape)) for x in call.tensors), ("", ())),
            _is_breakage=is_breakage,
            _case=case,
        )
        self.parts.append(part)

    def notes(self) -> Iterator[str]:
        if any(x.verdict == "lossy" and not x._is_breakage and "float16" in x._tensor[0] for x in self.parts):
            yield "A 16-bit kernel of the framework loses digits. Float32 weights under autocast often avoid that."
        if self.random:
            yield f"Random draws have no truth, and were checked for NaN and infinity: {listed(list(self.random))}."
        if count := len(self.spoilt - self.seen):
            yield f"Calls that were not judged, since their inputs already held NaN or infinity: {count}."


@contextlib.contextmanager
def watching(module: Any, result: ModelResult) -> Iterator[None]:
    model = model_of(module, "model")
    watcher = Watcher(Attribution(model))
    notes = ("The model is compiled, and was watched in eager mode.",) if compiled.is_compiled(model) else ()
    try:
        with watcher.judge, compiled.eager(model), watcher.attribution.installed(), watcher:
            yield
    finally:
        result.parts, result.notes = tuple(watcher.parts), (*notes, *watcher.notes())
