"""The operators that refuse some values. A CPU raises for those, but a GPU asserts and then does no more work."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lastbit._call.runner import Runner
from lastbit._lowering.trace import Interceptor
from lastbit._native import Tensor


class OutOfRange(ValueError):
    """The reference would give an operator values that it refuses."""


class Range(NamedTuple):
    """What an operand may hold: values from `low` to `high`, and `ignored`."""

    operand: torch.Tensor
    low: float
    high: float
    ignored: int | None = None

    def holds(self) -> bool:
        inside = (self.operand >= self.low) & (self.operand <= self.high)
        return bool((inside if self.ignored is None else inside | (self.operand == self.ignored)).all())


def size(x: torch.Tensor, axis: int) -> int:
    return x.shape[axis] if x.ndim else 1


def along_axis(x: torch.Tensor, dim: int, index: torch.Tensor, *_: Any) -> list[Range]:
    return [Range(index, 0, size(x, dim) - 1)]


def of_indices(x: torch.Tensor, indices: Sequence[torch.Tensor | None], *_: Any) -> list[Range]:
    ranges, axis = [], 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            ranges.append(Range(index, -size(x, axis), size(x, axis) - 1))
        axis += index.ndim if index is not None and is_mask else 1
    # An empty result reads no index.
    return ranges if all(own.operand.numel() for own in ranges) else []


def of_classes(x: torch.Tensor, target: torch.Tensor, weight: Any, reduction: int, ignored: int) -> list[Range]:
    return [Range(target, 0, size(x, min(x.ndim - 1, 1)) - 1, ignored)]


def of_chances(x: torch.Tensor, p: torch.Tensor | float | None = None) -> list[Range]:
    chances = x if p is None else p
    return [Range(chances, 0, 1)] if isinstance(chances, torch.Tensor) else []


# By the name of the operator, also in place. Each function takes its positional arguments.
RANGES: dict[str, Callable[..., list[Range]]] = {
    "binary_cross_entropy": lambda x, target, *_: [Range(x, 0, 1), Range(target, 0, 1)],
    "bernoulli": of_chances,
    "multinomial": lambda x, *_: [Range(x, 0, torch.finfo(x.dtype).max)],
    "poisson": lambda x, *_: [Range(x, 0, math.inf)],
    "_assert_async": lambda x, *_: [Range(x, 1, 1)] if x.dtype == torch.bool else [],
    "embedding": lambda x, index, *_: along_axis(x, 0, index),
    "take": lambda x, index: [Range(index, -x.numel(), x.numel() - 1)],
    "index_fill": lambda x, dim, index, *_: [Range(index, -size(x, dim), size(x, dim) - 1)],
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), along_axis),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), along_axis),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), of_indices),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), of_classes),
}


def ranges_of(op: Any, args: Sequence[Any]) -> list[Range]:
    name = op.overloadpacket.__name__
    # In place, and without a probability, it does not read its tensor.
    if op.namespace != "aten" or (name == "bernoulli_" and len(args) == 1):
        return []
    ranges = RANGES.get(name.removesuffix("_"))
    return ranges(*args) if ranges else []


class AllChecked(BaseException):
    """Ends a run of the reference. The reference's own handlers let it pass."""


class RangeChecks(Interceptor):
    """Looks at the values before an operator gets them. It may end the run after a number of such operators."""

    def __init__(self, count: float = math.inf) -> None:
        super().__init__()
        self.left = count

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ranges = ranges_of(op, args)
        for own in ranges:
            if not (own.operand.is_meta or own.holds()):
                raise OutOfRange(f"the reference's {op.overloadpacket.__name__} takes only {own.low} to {own.high}")
        self.left -= bool(ranges)
        if self.left == 0:
            raise AllChecked
        return op(*args, **(kwargs or {}))


def check_ranges(reference: Runner, count: int, inputs: Sequence[Tensor]) -> None:
    """Raises `OutOfRange` unless the inputs pass the first `count` operators that have a range. No more is run."""
    # Not every reference runs in every dtype.
    with contextlib.suppress(AllChecked, RuntimeError, TypeError), reference.running():
        tensors = reference.copies(inputs)[0]
        with RangeChecks(count):
            reference.forward(tensors)
