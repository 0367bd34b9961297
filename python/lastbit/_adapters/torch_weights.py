"""PyTorch weights that a function holds by itself, so that they cannot be passed to it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lastbit._adapters.torch_adapter import is_users_backward

INTERNALS: Any = torch._C


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it has strided memory with ordinary values."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or torch.nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def is_lazy(module: torch.nn.Module) -> bool:
    return any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """NaN equals NaN."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(first, second) or bool(((first == second) | ((first != first) & (second != second))).all())


@contextlib.contextmanager
def holding(tensor: torch.Tensor, values: torch.Tensor) -> Iterator[None]:
    """The tensor is a leaf with other values for a while, so whoever refers to it gets those."""
    if not tensor.is_leaf or tensor.is_inference() or tensor.device.type != values.device.type:
        # Assigning to `data` would keep the tensor's history, or is refused.
        other = values.detach()
        INTERNALS._swap_tensor_impl(tensor, other)
        try:
            yield
        finally:
            INTERNALS._swap_tensor_impl(tensor, other)
        return
    data, gradient, requires_grad = tensor.data, tensor.grad, tensor.requires_grad
    try:
        tensor.grad, tensor.requires_grad = None, False
        tensor.data = values
        yield
    finally:
        tensor.grad, tensor.requires_grad = None, False
        tensor.data = data
        tensor.requires_grad, tensor.grad = requires_grad, gradient


def copy_like(tensor: torch.Tensor, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values, with the strides and device of `tensor`."""
    return torch.empty_like(tensor.detach(), dtype=dtype).copy_(values)


@contextlib.contextmanager
def noting_calls(modules: Iterable[torch.nn.Module], called: set[int]) -> Iterator[None]:
    """Adds the `id` of each module that is called."""

    def hook(module: torch.nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling():
            called.add(id(module))

    with contextlib.ExitStack() as stack:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(hook))
        yield


def graph_of(outputs: Sequence[Any]) -> tuple[set[int], bool]:
    """The `id` of each leaf behind the outputs, and whether a user's backward function lies on the way."""
    pending: list[Any] = [y.grad_fn for y in outputs if isinstance(y, torch.Tensor)]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}, any(map(is_users_backward, seen))
