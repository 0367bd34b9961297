"""Builds a task's two models alike: after the same seed, without dropout, and in the dtype that was asked for."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Sequence
from typing import Any

from lastbit._call.modules import is_module
from lastbit._call.problem import native
from lastbit._native import Tensor
from lastbit._worker import files

WITHOUT_DROPOUT = "dropout: it is random, so both models are built without it"


def dropouts_in(model: Any) -> list[tuple[Any, str]]:
    """Each module that drops elements, and the attribute that holds its rate."""
    found = []
    for module in model.modules() if is_module(model) else ():
        is_layer = any(kind.__name__ == "_DropoutNd" for kind in type(module).__mro__)
        names = [name for name in vars(module) if (is_layer and name == "p") or "drop" in name.lower()]
        rates = ((name, getattr(module, name)) for name in names)
        found += [(module, name) for name, rate in rates if isinstance(rate, float) and 0 < rate < 1]
    return found


def without_rates(make: Any, init: Sequence[Any], model: Any) -> list[Any]:
    """The constructor's arguments with 0 for each that only sets a dropout rate, which a kernel may take from there."""
    result, count = list(init), len(dropouts_in(model))
    rates = {getattr(*place) for place in dropouts_in(model)}
    for nth, value in enumerate(init):
        if isinstance(value, float) and value in rates:
            with contextlib.suppress(Exception):
                if len(dropouts_in(make(*init[:nth], 0.0, *init[nth + 1 :]))) < count:
                    result[nth] = 0.0
    return result


def converted(tensor: Any, dtype: str) -> Any:
    """Labels and masks stay as they are."""
    if not native(tensor).is_float:
        return tensor
    if isinstance(tensor, Tensor):
        return tensor.cast(dtype)
    return tensor.detach().to(getattr(importlib.import_module("torch"), dtype)).requires_grad_(tensor.requires_grad)


def built(make: Any, init: Sequence[Any], seed: int, drops: bool, cast: str | None) -> Any:
    """`drops` says that the reference has dropout."""
    model = files.seeded(seed, make, *init)
    if drops and is_module(model):
        for module, name in dropouts_in(model):
            setattr(module, name, 0.0)
        # A hard-coded rate goes by this flag, and so does a batch norm, which must stay as it is.
        if not any("running_" in name for name, _ in model.named_buffers()):
            model.eval()
    return model.to(getattr(importlib.import_module("torch"), cast)) if cast and is_module(model) else model
