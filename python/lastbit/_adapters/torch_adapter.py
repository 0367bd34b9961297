"""PyTorch, on any of its devices."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lastbit._adapters import View, torch_compiler, torch_poison
from lastbit._native import Memory, Tensor
from lastbit._triton import launching_on_cpu

NARROWS_INT64 = False
FIRST_PROCESS = os.getpid()
# The bytes that go to a device at once, so that the host needs no second copy of a large input.
PIECE = 64 << 20
# In bytes. PyTorch's own tensors have it, and some of its kernels crash without it.
ALIGNMENT = 64


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_native(tensor: torch.Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor._is_zerotensor():
        # Autograd's zeros have no memory.
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
    tensor = tensor.resolve_neg().resolve_conj()
    shape, strides = tuple(tensor.shape), tensor.stride()
    if tensor.numel() == 0:
        return Tensor(np.empty(0, np.uint8), dtype_name(tensor.dtype), shape, strides)
    # A copy from a device packs a slice, so the memory crosses flat, gaps and all.
    elements = tensor.as_strided((len(View(shape, strides, 0).span()),), (1,)).cpu()
    return Tensor(elements.view(torch.uint8).numpy(), dtype_name(tensor.dtype), shape, strides)


def load_backend(device: str) -> None:
    if device.startswith("npu"):
        importlib.import_module("torch_npu")


def from_native(tensor: Tensor, device: str) -> torch.Tensor:
    load_backend(device)
    dtype = getattr(torch, tensor.dtype)
    if 0 in tensor.shape:
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    memory = np.asarray(tensor)

    def on_host(first: int, size: int) -> torch.Tensor:
        return torch.from_numpy(np.asarray(Memory(memory[first : first + size]))).view(dtype)

    if device == "cpu" or len(memory) <= PIECE:
        elements = on_host(0, len(memory)).to(device)
    else:
        elements = torch.empty(len(memory) // tensor.itemsize, dtype=dtype, device=device)
        for nth, piece in enumerate(elements.split(PIECE // tensor.itemsize)):
            piece.copy_(on_host(nth * PIECE, PIECE))
    if elements.dtype != dtype:
        raise TypeError(f"{device} has no {tensor.dtype}")
    return elements.as_strided(tensor.shape, tensor.strides).detach()


def device(tensor: torch.Tensor) -> str:
    return str(tensor.device)


def lacks_tf32(device: str) -> bool:
    kind = torch.device(device).type
    if kind == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0)
    # A CPU has none, unless it is asked for narrower products.
    asked = getattr(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", None)
    return kind == "mps" or (kind == "cpu" and asked not in ("tf32", "bf16"))


def locate(tensor: torch.Tensor) -> tuple[Hashable, View] | None:
    if tensor.layout != torch.strided or tensor.numel() == 0 or tensor.is_neg() or tensor._is_zerotensor():
        return None
    return tensor.untyped_storage()._cdata, View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def extent(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def memory(tensor: torch.Tensor, span: range) -> Tensor:
    return to_native(tensor.detach().as_strided((len(span),), (1,), span.start))


def view(base: torch.Tensor, view: View) -> torch.Tensor:
    return base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset)


def detached(tensor: torch.Tensor) -> torch.Tensor:
    # Unlike `detach`, this does not share the count of writes.
    return tensor.data


def packed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def is_marked(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad


def version(tensor: torch.Tensor) -> int:
    return int(tensor._version)


@contextlib.contextmanager
def running(devices: Sequence[str], as_kernel: bool) -> Iterator[None]:
    if os.getpid() != FIRST_PROCESS:
        # OpenMP would wait for threads that the fork left behind.
        torch.set_num_threads(1)
    for name in devices:
        load_backend(name)
    accelerators = [place for place in map(torch.device, dict.fromkeys(devices)) if place.type != "cpu"]
    backends = [(getattr(torch, place.type, None), place) for place in accelerators]

    def synchronize() -> None:
        for backend, place in backends:
            if backend is not None and hasattr(backend, "synchronize"):
                backend.synchronize(*([] if place.type == "mps" else [place]))

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(launching_on_cpu())
        # Triton launches on the current device, wherever its tensors are.
        for backend, place in backends[:1]:
            if backend is not None and hasattr(backend, "device"):
                stack.enter_context(backend.device(place))
        if as_kernel:
            stack.enter_context(torch_poison.poisoning())
            stack.enter_context(torch_compiler.always_compiling())
        # A kernel may read its inputs, and write its outputs, on a stream of its own.
        synchronize()
        yield
        synchronize()


def run(forward: Callable[[], Any], autograd: bool) -> Any:
    with torch.set_grad_enabled(autograd):
        return forward()


def differentiate(
    forward: Callable[[], list[Any]], leaves: Sequence[Any], upstream: Sequence[Any | None]
) -> tuple[list[Any], list[Any | None]]:
    for leaf in leaves:
        leaf.requires_grad_()
    outputs = run(forward, autograd=True)
    floats = [y for y in outputs if isinstance(y, torch.Tensor) and y.is_floating_point()]
    # A gradient of the wrong shape is left out, so that the verdict can name the output's shape instead.
    pairs = [
        (y, torch.ones_like(y) if g is None else g.to(y.device, y.dtype))
        for y, g in zip(floats, upstream, strict=False)
        if y.requires_grad and (g is None or y.shape == g.shape)
    ]
    if not (pairs and leaves):
        return outputs, [None] * len(leaves)
    gradients = torch.autograd.grad([y for y, _ in pairs], leaves, [g for _, g in pairs], allow_unused=True)
    if any(gradient is not None for gradient in gradients):
        return outputs, list(gradients)
    # A step that is flat, such as a count of elements that are not zero, gives none for a gradient of zero.
    reached = leaves_behind([y for y, _ in pairs])
    return outputs, [torch.zeros_like(leaf) if id(leaf) in reached else None for leaf in leaves]


def is_users_backward(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction) and "SameMemory" not in node.name()  # type: ignore[attr-defined]


def leaves_behind(outputs: Sequence[torch.Tensor]) -> set[int]:
    """By their `id`, through PyTorch's own backward functions. A user's may well have forgotten a gradient."""
    pending: list[Any] = [y.grad_fn for y in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and not is_users_backward(node):
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def to_parts(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj())


def from_parts(parts: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(parts)


def zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(tensor)


class SameMemory(torch.autograd.Function):
    """A leaf may not be changed in place, and its clone has other strides."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient


def tracked(leaf: torch.Tensor) -> torch.Tensor:
    return SameMemory.apply(leaf) if leaf.requires_grad else leaf  # type: ignore[no-untyped-call]
