"""Tensors that wrap others: sharded ones, the pending results of collectives, and quantised weights."""

from __future__ import annotations

import sys
from typing import Any

import torch


def is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module: until somebody has, nothing is an instance."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_wrapper(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def wraps_plain_tensors(tensor: Any) -> bool:
    """A subclass that implements a device of its own does not: its operators are that device's kernels."""
    if not is_wrapper(tensor):
        return False
    return hasattr(tensor, "__tensor_flatten__") or tensor.device.type != torch._C._get_privateuse1_backend_name()


def is_sharded(tensor: Any) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def is_fsdp(module: Any) -> bool:
    return is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_collective(op: Any) -> bool:
    return "c10d" in op.namespace or op.namespace in ("fsdp", "_dtensor")


def unwrapped(tensor: Any) -> Any:
    """Its values as a plain tensor. For a sharded one, every rank must make this call."""
    if not is_wrapper(tensor):
        return tensor
    with torch.no_grad():
        if is_sharded(tensor):
            return unwrapped(tensor.full_tensor()).clone()
        if is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
            return tensor.wait()
        try:
            return tensor.dequantize().to(tensor.dtype)
        except (NotImplementedError, RuntimeError):
            # A packed weight may offer nothing but its product.
            identity = torch.eye(tensor.shape[-1], dtype=tensor.dtype, device=tensor.device)
            return torch.nn.functional.linear(identity, tensor).T
