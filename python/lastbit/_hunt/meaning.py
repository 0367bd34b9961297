"""Watches a run of the reference for steps whose result is only PyTorch's habit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lastbit._lowering.trace import EMPTY, Interceptor, tensors_in, traits

# Mathematics says what these give for an empty operand: a sum of no terms, or a tensor that nothing is written to.
DEFINED_WHEN_EMPTY = {"sum", "nansum", "prod", "any", "all", "count_nonzero", "linalg_vector_norm", "trace", "bincount"}
DEFINED_WHEN_EMPTY |= {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addbmm", "addmv", "cat", "constant_pad_nd"}
DEFINED_WHEN_EMPTY |= {"index_add", "index_put", "index_copy", "index_fill", "scatter", "scatter_add", "scatter_reduce"}
DEFINED_WHEN_EMPTY |= {"new_zeros", "new_ones", "new_full", "slice_scatter", "_embedding_bag", *EMPTY}
DEFINED_WHEN_EMPTY |= {"_embedding_bag_forward_only"}

SOFTMAXES = {"_softmax", "_safe_softmax", "_log_softmax"}


def keeps_every_write(name: str, result: torch.Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """False if two different values went to one place, where either may stay."""
    if name in ("index_put", "_index_put_impl") and not (args[3:] and args[3]) and not kwargs.get("accumulate"):
        kept, written = torch.ops.aten.index(result, args[1]), args[2]
    elif name == "scatter" and isinstance(args[3], torch.Tensor) and "reduce" not in kwargs:
        kept, written = result.gather(args[1], args[2]), args[3][tuple(map(slice, args[2].shape))]
    elif name == "index_copy":
        kept, written = result.index_select(args[1], args[2]), args[3]
    elif name == "put" and not (args[3:] and args[3]):
        kept, written = result.take(args[1]).flatten(), args[2].flatten()
    else:
        return True
    return not kept.numel() or bool(((kept == written) | (kept != kept)).all())


class FrameworkConventions(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.found = self.has_empty_input = False

    def follow(self, tensors: Sequence[Any]) -> None:
        self.has_empty_input = any(not x.numel() for x in tensors)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        result = op(*args, **kwargs)
        if traits(op).is_view:
            return result
        self.found |= not keeps_every_write(name, result, args, kwargs)
        if self.has_empty_input and any(not x.numel() for x in tensors_in(args)):
            first = next(iter(tensors_in(result)), None)
            self.found |= first is not None and first.numel() > 0 and name not in DEFINED_WHEN_EMPTY
            self.found |= name in SOFTMAXES and args[0].shape[args[1]] == 0
            # Without input channels a convolution loses its output channels, and a batch without rows has no mean.
            self.found |= (name == "convolution" and not args[1].numel()) or "batch_norm" in name
        return result
