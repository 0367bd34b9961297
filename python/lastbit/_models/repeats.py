"""Layers repeat. Where both sides make the very calls that passed before, other inputs would show nothing new."""

from __future__ import annotations

import zlib
from collections.abc import Hashable

import numpy as np

from lastbit import _lowering
from lastbit._adapters.torch_adapter import to_native
from lastbit._call.signature import Obstacle
from lastbit._models.judging import Trial
from lastbit._models.sides import Model


def signature(trial: Trial) -> Hashable | None:
    """Equal for two units only if each side is the same function in both. None where that cannot be known."""
    unit = trial.unit
    port, original = unit.sides
    if not (isinstance(port, Model) and isinstance(original, Model)) or port.framework != "torch":
        return None
    names, inputs = list(unit.inputs), trial.problem.native.inputs
    if not unit.can_run or unit.needs_model or port.quantised.intersection(unit.candidates):
        return None
    if trial.leaves or unit.is_mended or trial.problem.native.obstacle:
        return None
    # A kernel that PyTorch does not see may write to its inputs.
    inputs = [x if name in unit.weights else x.copied() for name, x in zip(names, inputs, strict=False)]
    traces: list[Hashable] = []
    for runner in (trial.port, trial.original):
        try:
            traced = _lowering.forward_trace(runner, [*inputs, *trial.problem.native.inputs[len(names) :]])
        except Exception:
            return None
        # Such a kernel also gets memory to fill, and settings that no trace shows.
        if isinstance(traced, Obstacle) or any("empty" in str(call.op) for call in traced.trace.calls):
            return None
        traces += [traced.trace, *(zlib.crc32(np.asarray(to_native(x)).data) for x in traced.trace.captured_values)]
    ours, theirs = (
        {(name, x) for name, x in vars(module).items() if isinstance(x, (int, float, str))}
        for module in (port.modules[unit.pair.port.path], original.modules[unit.pair.original.path])
    )
    return *traces, frozenset(ours ^ theirs), tuple((x.is_held, x.device) for x in unit.inputs.values())
