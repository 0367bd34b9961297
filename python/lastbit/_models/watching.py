"""`watch`: judges the ATen calls of a real run, each on its own inputs."""

from __future__ import annotations

import contextlib
import functools
import os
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
from lastbit._models.judging import renamed_outputs
from lastbit._models.operations import LOGARITHMS, UNSCALE, UPDATE_SCALE, Operation, fault, is_finite
from lastbit._models.results import ModelResult, ModuleResult, listed
from lastbit._models.sides import model_of
from lastbit._models.subclasses import is_collective, wraps_plain_tensors
from lastbit._models.training import Updates, underflow
from lastbit._results.outcome import Outcome

# They compute nothing.
ALLOCATIONS = ("empty", "new_empty", "resize", "set_", "zero", "new_zeros", "ones", "new_ones", "_foreach_zero")
# They compute nothing either, and FSDP calls some on memory that is partly unset.
COPIES = ("clone", "_chunk_cat", "split_with_sizes_copy", "record_stream", "_pin_memory")


@functools.cache
def is_composite(op: Any, device: str) -> bool:
    """Whether it is made of other calls on that kind of device. `_fused_rms_norm` is on a CPU, but not on CUDA."""
    has, keys = op.has_kernel_for_dispatch_key, torch._C.DispatchKey
    own = getattr(keys, torch._C._dispatch_key_for_device(device))
    return bool(has(keys.CompositeImplicitAutograd) and not has(own) and not has(keys.CompositeExplicitAutograd))


def has_values(tensor: torch.Tensor) -> bool:
    """Not if it is only a shape, or if its memory has been freed, as FSDP frees that of whole weights."""
    is_freed = (
        tensor.layout == torch.strided
        and tensor.numel() > 0
        and not tensor._is_zerotensor()
        and not tensor.untyped_storage().nbytes()
    )
    return not (tensor.is_meta or is_freed)


class Watcher(Interceptor):
    def __init__(self, attribution: Attribution) -> None:
        super().__init__()
        self.attribution, self.parts = attribution, list[ModuleResult]()
        # A thread that is in no backward pass, and has none of the watched code's modes.
        self.judge = ThreadPoolExecutor(1)
        self.seen: set[Hashable] = set()
        # The calls that inherited NaN or infinity from a fault, and the names of the random ones.
        self.spoilt: set[Hashable] = set()
        # Those of `seen` that are there for an infinity or NaN that began in them.
        self.broken: set[Hashable] = set()
        self.random: dict[str, None] = {}
        self.has_broken = False
        self.process, self.updates = os.getpid(), Updates(attribution.model)
        # The logarithm that last made an infinity, which may be a mask.
        self.logarithm: tuple[Operation, Origin] | None = None
        # How many calls underflow, and how many steps a loss scaler skipped.
        self.underflows = self.skipped = 0
        self.is_skipping = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A data loader's worker is a copy of this process. Fake tensors, which DTensor plans with, have no values.
        if os.getpid() != self.process or torch._guards.active_fake_mode() is not None:
            return op(*args, **kwargs)
        if any(map(wraps_plain_tensors, tensors_in((args, tuple(kwargs.values()))))):
            # The subclass makes its own calls on plain tensors, which come back here.
            return NotImplemented
        if is_composite(op, next((x.device.type for x in tensors_in(args) if not x.is_cpu), "cpu")):
            # In inference mode these arrive whole, though they are made of other calls.
            with self:
                return op.decompose(*args, **kwargs)
        name = op.overloadpacket.__name__
        if name == UPDATE_SCALE:
            self.end_scaled_step()
        is_outside = op.namespace == "profiler" or is_collective(op) or name == UPDATE_SCALE
        if (
            traits(op).is_view
            or name.startswith((*ALLOCATIONS, *COPIES))
            or is_outside
            or not all(map(has_values, tensors_in(args)))
        ):
            # Its backward pass may compute.
            self.attribution.origin(())
            return op(*args, **kwargs)
        call = Operation(op, args, kwargs)
        origin, key = self.attribution.origin(call.tensors), call.key()
        is_new, is_update = not (key in self.seen or call.is_random), self.updates.is_update(call, origin)
        inputs = call.saved_inputs() if is_new or is_update else []
        returned = op(*args, **kwargs)
        results = call.results(returned, call.written)
        self.attribution.note_results(origin, results)
        self.random |= {call.name: None} if call.is_random else {}
        is_spoilt = not all(map(is_finite, results)) and self.is_spoilt(call, origin, results)
        self.is_skipping |= name == UNSCALE and bool(args[1].any())
        if is_spoilt or not all(map(has_values, results)):
            return returned
        if is_update:
            self.updates.note(call, origin, inputs)
        if origin.phase == "backward" and (outcome := underflow(call, results)) is not None:
            # The gradients that follow from it are as small.
            if not self.underflows:
                self.add(call, origin, outcome, None)
            self.underflows += 1
        elif is_new and results and not (name == UNSCALE and self.is_skipping):
            self.seen.add(key)
            # Only this thread waits for the device's current stream. Memory that NumPy has seen cannot be resized.
            on_host = ([x.detach().to("cpu", copy=True) for x in tensors] for tensors in (inputs, results))
            self.add(call, origin, *self.judge.submit(self.judged, call, *on_host).result())
        return returned

    def end_scaled_step(self) -> None:
        """A scaled gradient that overflows is how a loss scaler finds its scale. It then skips the step."""
        breakages = [part for part in self.parts if part._is_breakage]
        if (
            self.is_skipping
            and breakages
            and breakages[0].phase == "backward"
            and "overflow" in breakages[0]._outcome.kinds()
        ):
            self.parts = [part for part in self.parts if not part._is_breakage]
            self.seen -= self.broken
            self.has_broken, self.skipped = False, self.skipped + 1
        self.is_skipping = False

    def is_spoilt(self, call: Operation, origin: Origin, results: list[torch.Tensor]) -> bool:
        """Whether results that are not finite are a fault, or follow from one. A mask is neither."""
        key, outcome = call.key(), call.breakage(results, self.has_broken)
        # An optimizer's line has one fault, however many weights it spoils.
        place = (call.op, origin.phase) if origin.phase == "optimizer" else (key, origin.path)
        if outcome is not None and place not in self.seen:
            self.broken |= {key, place} - self.seen
            self.seen |= self.broken
            if self.logarithm is not None and call.is_loss(results) and outcome.kinds() == {"infinity"}:
                said = f"it takes the logarithm of zero, which makes the loss infinite in {call.op}"
                self.add(*self.logarithm, fault("not_finite", "infinity", said), None, is_breakage=True)
            else:
                self.add(call, origin, outcome, None, is_breakage=True)
        if outcome is None and call.name in LOGARITHMS:
            self.logarithm = call, origin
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
            text = problem.native.judge(first, None, False)
        except Exception as error:
            return Outcome.undecided("not_rerun", f"it cannot be judged: {described(error)}"), None
        outcome = renamed_outputs(Outcome.from_json(text), {"output_0": "output"} if len(results) == 1 else {})
        if outcome.is_at_fault and sum(part._case is not None for part in self.parts) < MOST_CASES:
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
        if any(
            x.verdict == "lossy"
            and not x._is_breakage
            and "float16" in x._tensor[0]
            and "underflow" not in x._outcome.kinds()
            for x in self.parts
        ):
            yield "A 16-bit kernel of the framework loses digits. Float32 weights under autocast often avoid that."
        if self.underflows > 1:
            yield f"The gradients of {self.underflows - 1} more calls underflow."
        if self.skipped:
            yield f"Steps with an overflow, which the loss scaler skipped as it should: {self.skipped}."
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
        for op, origin, outcome in watcher.updates.faults():
            place = len(watcher.parts), len(watcher.parts), 0
            watcher.parts.append(
                ModuleResult(
                    origin.path, model.kinds[origin.path], outcome, None, op, origin.source, origin.phase, _place=place
                )
            )
        result._subject = model.kinds[""]
        result.parts, result.notes = tuple(watcher.parts), (*notes, *watcher.notes())
