"""A launch's arguments as the core takes them, and the storages that its pointers may reach."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from triton.runtime.jit import TensorWrapper

from lastbit._adapters.torch_poison import poison_bits

MASK = (1 << 64) - 1


class Storage(NamedTuple):
    """The fields of `triton::Storage`."""

    name: str
    address: int
    memory: tuple[int, int]
    element_size: int
    widened: str | None
    poison: int | None


def tensor_in(value: Any) -> torch.Tensor | None:
    """The tensor itself, or that of a descriptor or of `triton.reinterpret`."""
    while isinstance(value, TensorWrapper) or hasattr(value, "block_shape"):
        value = value.base
    return value if isinstance(value, torch.Tensor) else None


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item)
    elif (tensor := tensor_in(value)) is not None:
        yield tensor


def extent(tensor: torch.Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def has_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
    return is_plain and tensor.is_cpu and not torch._is_functional_tensor(tensor)


def lies_in(inner: range, outer: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop and len(inner) > 0


class Memory:
    """It keeps the tensors alive while a launch borrows their bytes."""

    def __init__(self, tensors: list[tuple[str, torch.Tensor]], twins: Any = None) -> None:
        self.twins, self.held, self.storages = twins, list[Any](), list[Storage]()
        self.extents: list[range] = []
        # Two storages may share memory, as those made from one NumPy array do.
        for name, tensor in sorted(tensors, key=lambda pair: -len(extent(pair[1]))):
            if not has_memory(tensor):
                raise ValueError(f"{name} is a {type(tensor).__name__} on {tensor.device}, not a tensor on the CPU")
            if self.place_of(tensor) is None:
                self.storages.append(self.storage(name, tensor))

    def place_of(self, tensor: torch.Tensor) -> int | None:
        own = extent(tensor)
        return next((nth for nth, other in enumerate(self.extents) if own == other or lies_in(own, other)), None)

    def storage(self, name: str, tensor: torch.Tensor) -> Storage:
        holder = tensor if self.twins is None else self.twins.whole(tensor)
        own, memory, dtype = extent(tensor), extent(holder), tensor.dtype.to_real()
        self.held.append((tensor, holder))
        self.extents.append(own)
        widened = str(dtype).removeprefix("torch.") if holder.dtype.to_real() != dtype else None
        return Storage(name, own.start, (memory.start, len(memory)), dtype.itemsize, widened, poison_bits(holder.dtype))

    def find(self, address: int) -> Storage | None:
        """For a pointer that the kernel reads from a table."""
        tensors = (value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter))
        found = next((tensor for tensor in tensors if has_memory(tensor) and address in extent(tensor)), None)
        return None if found is None else self.storage("a tensor from a table of pointers", found)

    def pointer(self, value: Any) -> Any:
        if (tensor := tensor_in(value)) is None:
            return int(value.data_ptr() if hasattr(value, "data_ptr") else value or 0)
        return self.place_of(tensor), extent(tensor).start + tensor.storage_offset() * tensor.element_size()

    def words(self, kind: Any, value: Any) -> list[Any]:
        """What one argument becomes. `kind` is its type as Triton writes it."""
        if isinstance(kind, tuple):
            return [word for pair in zip(kind, value, strict=True) for word in self.words(*pair)]
        if kind == "constexpr":
            return []
        if kind.startswith("*"):
            return [self.pointer(value)]
        if kind.startswith("tensordesc"):
            shape, strides, to_tf32 = [*value.shape], [*value.strides], getattr(value, "round_f32_to_tf32", False)
            return [(self.pointer(value), shape, strides, value.padding == "nan", to_tf32), *shape, *strides]
        return [float(value) if kind.startswith(("fp", "bf")) else int(value) & MASK]
