"""Lowers a PyTorch function to a formula.

The reference is traced on every call, and formulas are cached by their trace. So a changed closure,
global or module flag can never leave a stale formula behind.
"""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch

from lastbit import _native
from lastbit._adapters import torch_adapter
from lastbit._call import limits
from lastbit._call.effects import Output, widened, with_results
from lastbit._call.modules import TURN
from lastbit._call.runner import Runner
from lastbit._call.signature import Obstacle, Role, Signature, Slot
from lastbit._lowering import (  # noqa: F401  (they fill the table)
    cells,
    complexes,
    fourier,
    indexing,
    layers,
    linalg,
    pointwise,
    reductions,
    special,
    windows,
)
from lastbit._lowering.choices import Choices, Choosing, Noting
from lastbit._lowering.eager import EAGER
from lastbit._lowering.lower import Lowering
from lastbit._lowering.ranges import check_ranges
from lastbit._lowering.recorder import NeedsValues, record
from lastbit._lowering.trace import RandomOperator, Trace, Unsupported, is_dense
from lastbit._lowering.undefined import undefined_elements as undefined_elements
from lastbit._native import Tensor

CACHED_FORMULAS = 256

# A larger formula is confirmed only before it accuses: a kernel that agrees with it confirms it too.
MAX_CONFIRMED_AT_ONCE = 1 << 20


@dataclass
class Lowered:
    basis: _native.Formula | str
    # Tensors that PyTorch's decompositions made, which are the formula's last inputs.
    constants: list[Tensor]
    confirmed: bool = False


CACHE: OrderedDict[Any, Lowered] = OrderedDict()


def for_tracing(tensor: Tensor, device: str) -> torch.Tensor:
    """The input as a dense tensor. Tracing never writes to inputs, so on the CPU it is no copy."""
    if device != "cpu" or 0 in tensor.shape or np.asarray(tensor).ctypes.data % torch_adapter.ALIGNMENT:
        view = torch_adapter.from_native(tensor, device)
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            elements = torch.from_numpy(np.asarray(tensor)).view(getattr(torch, tensor.dtype))
        view = elements.as_strided(tensor.shape, tensor.strides)
    return view if is_dense(view.shape, view.stride()) else view.contiguous()


@dataclass(frozen=True)
class Traced:
    trace: Trace
    signature: Signature
    has_gradient: bool = False
    # The inputs that the reference writes to.
    written: frozenset[int] = frozenset()

    @property
    def outputs(self) -> list[Output]:
        return [Output(torch_adapter.dtype_name(view.dtype), view.shape) for view in self.trace.outputs]


def trace_of(runner: Runner, inputs: Sequence[Tensor], function: Callable[[list[torch.Tensor]], list[Any]]) -> Trace:
    # A lone float that a reference reads, such as a scale or a step count, is a setting.
    slots = zip(inputs, runner.signature.slots, strict=True)
    discrete = {nth for nth, (x, slot) in enumerate(slots) if slot.held or not x.is_float or math.prod(x.shape) == 1}

    def attempt(owned: bool) -> Trace:
        with runner.running():
            tensors = [for_tracing(tensor, runner.device(index)) for index, tensor in enumerate(inputs)]
            tensors = [tensor.clone() for tensor in tensors] if owned else tensors
            return record(lambda: function(tensors), tensors, discrete, owned=owned)

    try:
        return attempt(owned=False)
    except NeedsValues:
        return attempt(owned=True)


def forward_trace(runner: Runner, inputs: Sequence[Tensor]) -> Traced | Obstacle:
    """The forward pass as if it changed no argument in place, or what stands in the way of a trace."""
    signatures = []

    def forward(tensors: list[torch.Tensor]) -> list[Any]:
        called = runner.forward(tensors)
        signatures.append(with_results(runner.signature, called, ()))
        return replace(runner, signature=signatures[-1]).outputs(called)

    try:
        trace = trace_of(runner, inputs, forward)
    except Unsupported as obstacle:
        return Obstacle(str(obstacle), isinstance(obstacle, RandomOperator))
    return Traced(trace, signatures[-1], written=trace.written)


def with_choices(runner: Runner, choices: Choices, pinned: frozenset[int]) -> Runner:
    """A reference that always makes these choices. `pinned` are the inputs that they come from."""
    signature = replace(runner.signature.changing(pinned, held=True), pinned=pinned)
    return replace(runner, signature=signature, intercepting=functools.partial(Choosing, choices))


def other_choices(runner: Runner, inputs: Sequence[Tensor], own: Choices) -> Iterator[Choices]:
    """What the reference chooses with unrounded keys, and with ties broken toward the first or the last."""
    seen = [own]
    for values, last_wins in ((widened(inputs), False), (inputs, False), (inputs, True)):
        noting = Noting(list(own), last_wins)
        # Not every reference runs in float64.
        with contextlib.suppress(RuntimeError, TypeError):
            replace(runner, intercepting=lambda: noting)(values)  # noqa: B023
        found = noting.choices
        is_complete = all(nth in found and found[nth].shape == indices.shape for nth, indices in own.items())
        if is_complete and not any(all(torch.equal(found[nth], other[nth]) for nth in own) for other in seen):
            seen.append(found)
            yield found


def whole_trace(runner: Runner, inputs: Sequence[Tensor], forward: Traced) -> Traced | str:
    """Every output and gradient of the runner's signature. Those under all ones are left out where they can be."""
    signature = runner.signature
    found: list[bool] = []
    if signature.leaves is None and signature.changed == forward.signature.changed and not signature.updated:
        return replace(forward, signature=signature)

    def one_pass(tensors: list[torch.Tensor], ones: bool) -> tuple[list[Any], list[Any]]:
        if signature.leaves is not None:
            tensors = [x.detach().clone() if nth in forward.written else x.detach() for nth, x in enumerate(tensors)]
        outputs, gradients = runner.one_pass(tensors, ones)
        found.extend(gradient is not None for gradient in gradients)
        return outputs, runner.or_zeros(gradients, tensors)

    def passes(tensors: list[torch.Tensor], with_ones: bool) -> list[Any]:
        outputs, gradients = one_pass(tensors, ones=False)
        return outputs + gradients + (one_pass(tensors, ones=True)[1] if with_ones else [])

    try:
        trace = trace_of(runner, inputs, functools.partial(passes, with_ones=False))
        # A backward pass that reads its upstream gradient's value may take another way for ones.
        if trace.pinned.intersection(signature.places(Role.UPSTREAM)):
            trace = trace_of(runner, inputs, functools.partial(passes, with_ones=True))
    except Unsupported as obstacle:
        return str(obstacle)
    return Traced(trace, signature, any(found), forward.written | trace.written)


def lower(trace: Trace, signature: Signature) -> Lowered:
    lowering, leaves, upstream = Lowering(), signature.leaves or (), signature.places(Role.UPSTREAM)
    forward = len(signature.output_names()) - 2 * len(leaves)
    only = signature.seeded[0] if len(upstream) == 1 else None
    roles = [None] * forward + [(leaf, only, seed) for seed in (next(iter(upstream), None), None) for leaf in leaves]
    try:
        slots = zip(signature.slots, trace.inputs, strict=True)
        terms = [lowering.input(slot.name, view, slot.is_fixed) for slot, view in slots]
        terms += [lowering.input("captured", view, True) for view in trace.captured]
        # The runner has turned complex outputs into their parts.
        results = cast("list[_native.Term]", lowering.inline(trace, terms, outermost=True))
        views = trace.outputs
        if leaves and len(views) == forward + len(leaves):
            results += lowering.builder.with_ones(results[forward:], [terms[place] for place in upstream])
            views += views[forward:]
        outputs = zip(signature.output_names(), results, views, roles, strict=True)
        declared = [(name, term, torch_adapter.dtype_name(view.dtype), role) for name, term, view, role in outputs]
        return Lowered(lowering.builder.finish(declared), [torch_adapter.to_native(x) for x in lowering.constants])
    except (Unsupported, ValueError) as obstacle:
        return Lowered(str(obstacle), [])


def for_reruns(runner: Runner, traced: Traced) -> Runner:
    if not traced.written and all(source.view is None for source in runner.signature.placement.sources):
        runner = replace(runner, lend=for_tracing)
    # On a device its range checks keep it eager.
    return replace(runner, surroundings=lambda: EAGER) if runner.main_device == "cpu" else runner


def guard(runner: Runner, forward: Traced) -> Callable[[Sequence[Tensor]], None] | None:
    """What keeps values that the reference refuses from a kernel. None if no rerun can make such values."""
    count = forward.trace.range_checks
    return functools.partial(check_ranges, for_reruns(runner, forward), count) if count else None


def problem(
    runner: Runner, inputs: list[Tensor], traced: Traced, precision: str | None
) -> tuple[_native.Problem, Signature]:
    trace, signature = traced.trace, runner.signature
    specialised = replace(signature.changing(trace.pinned, held=True), pinned=signature.pinned | trace.pinned)
    names = signature.output_names()
    key = (trace, *((slot.name, slot.role, slot.is_fixed) for slot in specialised.slots), *names)
    with TURN.lock, torch_adapter.running([], as_kernel=False):
        lowered = CACHE[key] = CACHE.pop(key) if key in CACHE else lower(trace, specialised)
        if len(CACHE) > CACHED_FORMULAS:
            CACHE.popitem(last=False)
    if not isinstance(lowered.basis, str):
        constants = [torch_adapter.to_native(tensor) for tensor in trace.captured_values] + lowered.constants
        inputs, signature = inputs + constants, specialised.adding([Slot("constant", Role.CONSTANT)] * len(constants))
    result = _native.Problem(inputs, signature.for_core(), names, lowered.basis, for_reruns(runner, traced), precision)
    elements = sum(math.prod(view.shape) for view in (*trace.inputs, *trace.captured, *trace.outputs))
    if not lowered.confirmed and elements <= MAX_CONFIRMED_AT_ONCE:
        lowered.confirmed = result.confirm(limits.for_core())
    return result, signature
