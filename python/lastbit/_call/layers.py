"""Runs a Paddle layer with other tensors for its weights, as `torch.func.functional_call` runs a module."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from lastbit._call.modules import TURN, state_of


def is_layer(function: object) -> bool:
    return any(kind.__module__ == "paddle.nn.layer.layers" for kind in type(function).__mro__)


def weights_of(function: Any) -> dict[str, Any]:
    """The parameters and buffers of a PyTorch module or a Paddle layer."""
    with TURN.lock:
        own = (*function.named_parameters(), *function.named_buffers()) if is_layer(function) else ()
        return dict(own) or state_of(function)


@contextlib.contextmanager
def holding(layer: Any, weights: Mapping[str, Any]) -> Iterator[None]:
    """A weight that several sublayers share is replaced in each."""
    replacements = {id(own): weights[name] for name, own in weights_of(layer).items() if name in weights}
    tables = [table for part in layer.sublayers(include_self=True) for table in (part._parameters, part._buffers)]
    places = [(table, key, own) for table in tables for key, own in table.items() if id(own) in replacements]
    try:
        for table, key, own in places:
            table[key] = replacements[id(own)]
        yield
    finally:
        for table, key, own in places:
            table[key] = own
