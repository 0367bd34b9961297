"""PyTorch, on any of its devices."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lastbit._adapters import Forward
from lastbit._native import Tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_native(tensor: torch.Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor._is_zerotensor():
        # Autograd's zeros have no memory.
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
    tensor = tensor.cpu().resolve_neg()
    shape, strides = tensor.shape, tensor.stride()
    if tensor.numel() == 0:
        return Tensor(np.empty(0, np.uint8), dtype_name(tensor.dtype), shape, strides)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return Tensor(tensor.as_strided((reach,), (1,)).view(torch.uint8).numpy(), dtype_name(tensor.dtype), shape, strides)


def from_native(tensor: Tensor, device: str) -> torch.Tensor:
    if device.startswith("npu"):
        importlib.import_module("torch_npu")
    dtype = getattr(torch, tensor.dtype)
    if 0 in tensor.shape:
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    # NumPy makes the copy because it asks for huge pages, which saves most of the time.
    elements = torch.from_numpy(np.array(tensor)).view(dtype).to(device)
    return elements.as_strided(tensor.shape, tensor.strides).detach()


def with_offset(tensor: torch.Tensor, offset: int) -> torch.Tensor:
    """A copy of a tensor that fills its storage, moved back in it. A large offset keeps only its alignment."""
    offset, elements = min(offset, 4096 + offset % 4096), tensor.untyped_storage().nbytes() // tensor.element_size()
    memory = torch.cat([tensor.new_zeros(offset), tensor.as_strided((elements,), (1,))])
    return memory.as_strided(tensor.shape, tensor.stride(), offset).detach()


def device(tensor: torch.Tensor) -> str:
    return str(tensor.device)


def run(forward: Forward) -> list[Any]:
    # Gradients stay on: a backward kernel's reference may use autograd inside.
    with torch.enable_grad():
        return forward()


def differentiate(
    forward: Forward, leaves: Sequence[Any], upstream: Sequence[Any] | None
) -> tuple[list[Any], list[Any]]:
    for leaf in leaves:
        leaf.requires_grad_()
    outputs = run(forward)
    floats = [y for y in outputs if isinstance(y, torch.Tensor) and y.is_floating_point()]
    seeds = upstream or [torch.ones_like(y) for y in floats]
    # A seed of the wrong shape is left out, so that the verdict can name the output's shape instead.
    pairs = [(y, g.to(y.device, y.dtype)) for y, g in zip(floats, seeds, strict=False) if y.shape == g.shape]
    pairs = [(y, g) for y, g in pairs if y.requires_grad]
    gradients: Sequence[torch.Tensor | None] = [None] * len(leaves)
    if pairs and leaves:
        gradients = torch.autograd.grad([y for y, _ in pairs], leaves, [g for _, g in pairs], allow_unused=True)
    return outputs, [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients, strict=True)]


def tracked(leaf: torch.Tensor) -> torch.Tensor:
    return leaf.clone() if leaf.requires_grad else leaf
