"""A framework's own functions, which a plan may borrow."""

from __future__ import annotations

import importlib

import numpy as np

from lastbit import _adapters, _native


def library_function(owner: str, name: str, arguments: _native.Tensor) -> _native.Tensor:
    """A framework's own pointwise function. `owner` is the framework, and its device unless that is the CPU."""
    framework, _, device = owner.partition(":")
    if framework not in ("numpy", "paddle", "torch"):
        raise ValueError(f"a plan cannot borrow from {owner!r}")
    adapter, function = _adapters.named(framework), getattr(importlib.import_module(framework), name)
    with np.errstate(all="ignore"):
        return adapter.to_native(function(adapter.from_native(arguments, device or "cpu")))
