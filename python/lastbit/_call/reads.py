"""Finds which of the weights within a PyTorch reference's reach it uses."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from lastbit._adapters.torch_weights import graph_of, same_values
from lastbit._call.reach import Weight
from lastbit._call.runner import Runner
from lastbit._call.signature import Role, Slot
from lastbit._lowering.trace import Interceptor, tensors_in
from lastbit._native import Tensor


class Reads(Interceptor):
    """Keeps the values that each watched tensor had when an operator first got it."""

    def __init__(self, watched: Collection[int]) -> None:
        super().__init__()
        self.watched = watched
        self.values: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, tuple((kwargs or {}).values()))):
            if id(tensor) in self.watched and id(tensor) not in self.values:
                self.values[id(tensor)] = tensor.data, tensor.data.clone()
        return op(*args, **(kwargs or {}))

    def restore(self) -> None:
        for tensor, values in self.values.values():
            if not same_values(tensor, values):
                tensor.copy_(values)


def used_weights(runner: Runner, inputs: Sequence[Tensor], weights: Sequence[Weight]) -> tuple[list[Weight], bool]:
    """From one run. Also says whether they are known to be all."""
    reads, graph, is_whole = Reads({id(weight.tensor) for weight in weights}), set[int](), False
    # Not every operator runs in 16 bits, or with the inputs on the CPU. A later run reports any other error.
    with runner.running(), contextlib.suppress(RuntimeError, TypeError):
        try:
            called = replace(runner, intercepting=lambda: reads).forward(runner.copies(inputs)[0])
            # An extension reads its arguments unseen, but autograd knows them.
            graph, is_whole = graph_of([y for _, y in called.returned])[0], True
        finally:
            reads.restore()
    seen = graph | reads.values.keys()
    begun = set() if is_whole else {id(w.root) for w in weights if id(w.tensor) in seen and w.root is not None}
    used = [weight for weight in weights if id(weight.tensor) in seen or id(weight.root) in begun]
    return used, is_whole or len(used) == len(weights)


def slots_of(weights: Sequence[Weight], taken: Collection[str]) -> list[Slot]:
    """A lone module's weights keep their own names. Otherwise its variable's name comes first."""
    is_lone = len({id(w.root) for w in weights if w.root is not None}) == 1
    is_lone &= len({*taken, *(w.name for w in weights)}) == len(set(taken)) + len(weights)
    slots, counts = [], Counter(taken)
    for weight in weights:
        full = f"{weight.root_name}.{weight.name}".lstrip(".")
        name = weight.name if is_lone else full
        counts[name] += 1
        name += f"_{counts[name]}" if counts[name] > 1 else ""
        paths = tuple(tuple(own.split(".")) for own in dict.fromkeys((name, full)))
        slots.append(
            Slot(name, Role.WEIGHT, paths, marked=weight.tensor.requires_grad, weight=weight, is_captured=True)
        )
    return slots
