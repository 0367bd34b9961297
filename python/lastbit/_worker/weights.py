"""`--weights`: a reference's parameters and buffers, from a file."""

from __future__ import annotations

from typing import Any

import torch

from lastbit import _native
from lastbit._adapters import torch_adapter


def load(model: Any, path: str, prefix: str) -> None:
    """Gives the model the file's tensors, in their dtypes. The file may hold others too."""
    if not isinstance(model, torch.nn.Module):
        raise ValueError("--weights needs a Model that is a torch.nn.Module")
    saved, prefix = dict(_native.read_tensors(path)), prefix.removesuffix(".") + "." * bool(prefix)
    state, weights = model.state_dict(keep_vars=True), {}
    for name, own in state.items():
        # A file may hold a tied weight under one of its names.
        names = (prefix + other for other in (name, *(other for other, x in state.items() if x is own)))
        if (key := next((key for key in names if key in saved), None)) is None:
            near = next((key.removesuffix("." + name) for key in saved if key.endswith("." + name)), None)
            raise ValueError(f"{path} holds no {prefix}{name}" + (f"; try --weights-prefix {near}" if near else ""))
        if saved[key].shape != tuple(own.shape):
            raise ValueError(f"{path}: {key} has shape {list(saved[key].shape)}, but Model's has {list(own.shape)}")
        weights[name] = torch_adapter.from_native(saved[key], "cpu")
    model.load_state_dict(weights, assign=True)
