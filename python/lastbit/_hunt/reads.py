"""Watches a run of the reference for the elements of its inputs that it never reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lastbit._hunt.survey import storage
from lastbit._lowering.trace import EMPTY, Interceptor, tensors_in, traits

# These only move the elements of their first argument. An element is read once another operator gets it.
MOVING = {"clone", "_to_copy", "index", "index_select", "gather", "embedding", "take", "flip", "roll", "repeat"}
# These take only the shape and the dtype.
SHAPING = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", *EMPTY}


class Reads(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        # For each storage: a tensor that keeps it alive, and the number of the input element in each place, or 0.
        self.numbers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.inputs: list[torch.Tensor | None] = []
        self.is_read = torch.zeros(1, dtype=torch.bool)

    def follow(self, tensors: Sequence[Any]) -> None:
        count = 1
        for tensor in tensors:
            if tensor.is_floating_point() and storage(tensor) not in self.numbers:
                size = tensor.untyped_storage().nbytes() // tensor.itemsize
                self.numbers[storage(tensor)] = tensor, torch.arange(count, count + size, device=tensor.device)
                count += size
            self.inputs.append(self.numbers_in(tensor))
        self.is_read = torch.zeros(count, dtype=torch.bool)

    def numbers_in(self, tensor: torch.Tensor) -> torch.Tensor | None:
        owner, numbers = self.numbers.get(storage(tensor), (tensor, None))
        if numbers is None or owner.itemsize != tensor.itemsize:
            return None
        return numbers.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = op.overloadpacket.__name__, op(*args, **(kwargs or {}))
        if traits(op).is_view or name in SHAPING:
            return result
        if name in MOVING and result.is_floating_point() and (numbers := self.numbers_in(args[0])) is not None:
            size = result.untyped_storage().nbytes() // result.itemsize
            memory = torch.zeros(size, dtype=torch.int64, device=result.device)
            moved = numbers if name in ("clone", "_to_copy") else op(numbers, *args[1:], **(kwargs or {}))
            memory.as_strided(result.shape, result.stride(), result.storage_offset()).copy_(moved)
            self.numbers[storage(result)] = result, memory
            return result
        self.note_read((*args, *(kwargs or {}).values()))
        return result

    def note_read(self, values: Any) -> None:
        for tensor in tensors_in(values):
            if (numbers := self.numbers_in(tensor)) is not None:
                self.is_read[numbers.cpu()] = True

    def unread(self, nth: int) -> Any:
        """A mask of the input's shape."""
        numbers = self.inputs[nth]
        return None if numbers is None else (~self.is_read[numbers.cpu()]).numpy()
