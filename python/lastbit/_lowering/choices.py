"""The choices that a reference makes among floats and then reads, as a router does with its `topk`.

A formula that is specialised on them must make the same ones. Near a tie, others are as right.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lastbit._lowering.trace import Interceptor

SELECTIONS = frozenset({"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue"})

# The indices of some selections, by their places among all that one call of the reference makes.
Choices = Mapping[int, torch.Tensor]


def is_selection(op: Any, args: Sequence[Any]) -> bool:
    """Whether the call gives the indices of some floats."""
    name = op.overloadpacket.__name__
    if name not in SELECTIONS or op._schema.is_mutable or not (name.startswith("arg") or len(op._schema.returns) == 2):
        return False
    return bool(args[0].is_floating_point() and args[0].ndim)


class Selection(NamedTuple):
    """One selection: the places `ranks` in the order of `keys` along `axis`."""

    keys: torch.Tensor
    axis: int
    descending: bool
    ranks: range

    @classmethod
    def of(cls, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Selection:
        name, keys, schema = op.overloadpacket.__name__, args[0], op._schema.arguments
        given = {a.name: a.default_value for a in schema} | {a.name: x for a, x in zip(schema, args, strict=False)}
        given |= kwargs
        keys, axis = (keys.reshape(-1), 0) if given["dim"] is None else (keys, given["dim"])
        count = keys.shape[axis] if name == "sort" else given.get("k", 1)
        descending = name.endswith("max") or given.get("largest", given.get("descending", False))
        return cls(keys, axis, descending, range(count - 1 if name == "kthvalue" else 0, count))

    def stable(self, last_wins: bool) -> torch.Tensor:
        """The indices where the first, or the last, of equal keys comes first."""
        keys = self.keys.flip(self.axis) if last_wins else self.keys
        order = keys.sort(dim=self.axis, descending=self.descending, stable=True).indices
        order = keys.shape[self.axis] - 1 - order if last_wins else order
        return order.narrow(self.axis, self.ranks.start, len(self.ranks)).contiguous()

    def values_at(self, indices: torch.Tensor) -> torch.Tensor:
        shape = list(self.keys.shape)
        shape[self.axis] = len(self.ranks)
        return self.keys.gather(self.axis, indices.view(shape)).view(indices.shape)


class Choosing(Interceptor):
    """Makes the given choices in place of the reference's own."""

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self.choices, self.count = choices, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, nth = kwargs or {}, self.count
        if not is_selection(op, args):
            return op(*args, **kwargs)
        self.count += 1
        if nth not in self.choices:
            return op(*args, **kwargs)
        indices = self.choices[nth].clone()
        return indices if len(op._schema.returns) == 1 else (Selection.of(op, args, kwargs).values_at(indices), indices)


class Noting(Interceptor):
    """Notes some of the reference's choices, with equal keys in the order of their indices or in the opposite one."""

    def __init__(self, places: Sequence[int], last_wins: bool) -> None:
        super().__init__()
        self.places, self.last_wins, self.count = places, last_wins, 0
        self.choices: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, nth = kwargs or {}, self.count
        result = op(*args, **kwargs)
        self.count += is_selection(op, args)
        if self.count == nth or nth not in self.places:
            return result
        selection, own = Selection.of(op, args, kwargs), result if isinstance(result, torch.Tensor) else result[1]
        self.choices[nth] = selection.stable(self.last_wins).view(own.shape)
        # Later selections depend on this one.
        indices = self.choices[nth].clone()
        return indices if own is result else (selection.values_at(indices), indices)
