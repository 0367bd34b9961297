"""Finds the elements of a reference's results that come from `torch.empty` and are never written."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lastbit._adapters.torch_poison import poison_of
from lastbit._call.placement import bits
from lastbit._call.runner import Runner
from lastbit._lowering.trace import EMPTY, Interceptor, Trace
from lastbit._native import Tensor


class Filling(Interceptor):
    """Fills the memory that the function itself allocates, with zeros or with poison."""

    def __init__(self, poisons: bool) -> None:
        super().__init__()
        self.poisons = poisons

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in EMPTY:
            result.fill_(poison_of(result.dtype) if self.poisons else 0)
        return result


def undefined_elements(runner: Runner, inputs: Sequence[Tensor], trace: Trace) -> dict[int, Any]:
    """A mask for each output that has some, by the output's place."""
    if not trace.allocates:
        return {}

    def outputs(poisons: bool) -> list[Tensor]:
        return [y.copied() for y in replace(runner, intercepting=functools.partial(Filling, poisons))(inputs)]

    def marks(y: Tensor) -> Any:
        # Floats may differ from run to run on a device, but not by being NaN.
        return np.isnan(bits(y.cast("float64")).view("f8")) if y.is_float else bits(y)

    pairs = enumerate(zip(outputs(poisons=False), outputs(poisons=True), strict=False))
    masks = {nth: marks(a) != marks(b) for nth, (a, b) in pairs if a.shape == b.shape}
    return {nth: mask for nth, mask in masks.items() if mask.any()}
