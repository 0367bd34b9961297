"""Lowers a PyTorch function to a formula.

The reference is traced on every call, and formulas are cached by their trace. So a changed closure,
global or module flag can never leave a stale formula behind.
"""

from __future__ import annotations

import math
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lastbit import _native
from lastbit._adapters import torch_adapter
from lastbit._lowering import indexing, layers, pointwise, reductions, windows  # noqa: F401  (they fill the table)
from lastbit._lowering.lower import Lowering
from lastbit._lowering.trace import Trace, Unsupported, is_dense, record
from lastbit._native import Tensor
from lastbit._runner import Runner

CACHED_FORMULAS = 256

# A larger formula is confirmed only before it accuses: a kernel that agrees with it confirms it too.
LARGEST_CONFIRMED_AT_ONCE = 1 << 20


@dataclass
class Lowered:
    basis: _native.Formula | str
    # Tensors that PyTorch's decompositions made, which are the formula's last inputs.
    constants: list[Tensor]
    confirmed: bool = False


CACHE: OrderedDict[Any, Lowered] = OrderedDict()


def for_tracing(tensor: Tensor, device: str) -> torch.Tensor:
    """The input as a dense tensor. Tracing never writes to inputs, so on the CPU it is no copy."""
    if device != "cpu" or 0 in tensor.shape:
        view = torch_adapter.from_native(tensor, device)
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            elements = torch.from_numpy(np.asarray(tensor)).view(getattr(torch, tensor.dtype))
        view = elements.as_strided(tensor.shape, tensor.strides)
    return view if is_dense(view.shape, view.stride()) else view.contiguous()


def trace_of(runner: Runner, inputs: Sequence[Tensor]) -> tuple[Trace, list[str]]:
    """The trace of every pass, and without gradients the outputs' names."""
    tensors = [for_tracing(tensor, runner.device(index)) for index, tensor in enumerate(inputs)]
    names: list[str] = []

    def forward() -> list[Any]:
        named = runner.call(tensors)
        names.extend(name for name, _ in named)
        return [value for _, value in named]

    def passes() -> list[Any]:
        return runner.passes(lambda: [tensor.detach() for tensor in tensors])

    with torch.enable_grad():
        return record(forward if runner.layout.leaves is None else passes, tensors), names


def signature(runner: Runner, inputs: Sequence[Tensor]) -> list[tuple[str, str, Sequence[int]]] | None:
    """Each output's name, dtype and shape, if a trace can tell."""
    try:
        trace, names = trace_of(runner, inputs)
    except Unsupported:
        return None
    return [(name, torch_adapter.dtype_name(y.dtype), y.shape) for name, y in zip(names, trace.outputs, strict=True)]


def lower(trace: Trace, runner: Runner, names: list[str], fixed: list[bool], output_names: list[str]) -> Lowered:
    lowering, layout = Lowering(), runner.layout
    leaves, forward = layout.leaves or [], len(trace.outputs) - 2 * len(layout.leaves or [])
    floats = [nth for nth, output in enumerate(trace.outputs[:forward]) if output.dtype.is_floating_point]
    only = floats[0] if len(floats) == 1 else None
    upstreams = (layout.upstream[0] if layout.upstream else None, None)
    roles = [None] * forward + [(leaf, only, upstream) for upstream in upstreams for leaf in leaves]
    try:
        terms = [lowering.input(name, view, keep) for name, view, keep in zip(names, trace.inputs, fixed, strict=True)]
        terms += [lowering.input("captured", view, True) for view in trace.captured]
        outputs = zip(output_names, lowering.inline(trace, terms, outermost=True), trace.outputs, roles, strict=True)
        declared = [(name, term, torch_adapter.dtype_name(view.dtype), role) for name, term, view, role in outputs]
        return Lowered(lowering.builder.finish(declared), [torch_adapter.to_native(x) for x in lowering.constants])
    except (Unsupported, ValueError) as obstacle:
        return Lowered(str(obstacle), [])


def problem(
    runner: Runner,
    inputs: list[Tensor],
    names: list[str],
    fixed: list[bool],
    output_names: list[str],
    precision: str | None,
) -> _native.Problem:
    try:
        trace, forward_names = trace_of(runner, inputs)
    except Unsupported as obstacle:
        return _native.Problem(inputs, fixed, output_names or ["output"], str(obstacle), runner, precision)
    output_names = output_names or forward_names
    key = (trace, *names, *fixed, *output_names)
    lowered = CACHE[key] = CACHE.pop(key) if key in CACHE else lower(trace, runner, names, fixed, output_names)
    if len(CACHE) > CACHED_FORMULAS:
        CACHE.popitem(last=False)
    if not isinstance(lowered.basis, str):
        inputs = inputs + [torch_adapter.to_native(tensor) for tensor in trace.captured_values] + lowered.constants
    if not trace.writes_inputs():
        runner = replace(runner, lend=for_tracing)
    result = _native.Problem(inputs, fixed, output_names, lowered.basis, runner, precision)
    elements = sum(math.prod(view.shape) for view in (*trace.inputs, *trace.captured, *trace.outputs))
    if not lowered.confirmed and elements <= LARGEST_CONFIRMED_AT_ONCE:
        lowered.confirmed = result.confirm()
    return result
