"""Pairs the weights that a module of the original reads with the port's, and says how they differ."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._models.joints import Joint, absent, joints_of
from lastbit._models.pairing import Partners, fingerprint
from lastbit._models.sides import Model, Side, is_within, joined
from lastbit._models.values import address, distance, is_same

PADDLE_NAMES = {"running_mean": "_mean", "running_var": "_variance"}
MAX_JOINED = 12
# No scheme moves a row of a weight by this share of its norm.
BEYOND_QUANTISATION = 0.6
NARROW = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Weight:
    """One of the original's weights."""

    name: str
    # What the original is judged with: its values, in the port's dtype where the whole port has another.
    value: torch.Tensor
    partner: str | None
    # Whether the port's weight is this one, or its transpose. Then both get it as one input.
    is_shared: bool = False
    is_transposed: bool = False
    # How the port's differs, in words.
    difference: str | None = None
    is_rounded: bool = False
    # Whether `value` is the original's rounded, since the whole port has a narrower dtype.
    is_narrowed: bool = False
    # The elements that the port has nowhere, or with other values, if those are not all.
    missing: torch.Tensor | None = None
    # A weight of another shape holds it. Or a part of it, and the other ranks have the rest.
    is_joined: bool = False
    is_shard: bool = False


def is_quantised_copy(port: Side, weight: Weight) -> bool:
    """Whether the port's weight may be this one, quantised. Codes, and a weight of another shape, cannot tell."""
    own, value = port.weight(weight.partner) if weight.partner else None, weight.value.float()
    if own is None or own.shape != value.shape or not own.is_floating_point() or own.element_size() == 1:
        return True
    return is_near_in_every_row(own, value)


def is_near_in_every_row(own: torch.Tensor, value: torch.Tensor) -> bool:
    errors, sizes = (torch.atleast_2d(x).flatten(0, -2).norm(dim=1) for x in (own.float() - value, value.float()))
    return bool((errors <= BEYOND_QUANTISATION * sizes.clamp(min=sizes.median())).all())


class Weights:
    def __init__(self, port: Side, original: Model, partners: Partners) -> None:
        self.port, self.original, self.partners = port, original, partners
        self.names = defaultdict(list)
        for name, tensor in original.weights.items():
            self.names[address(tensor)].append(name)
        # The weights that are the original's, rounded, since the whole port has a narrower dtype.
        self.narrowed: set[str] = set()
        # The original's weights that some unit reads, and those of them that a weight of another shape holds.
        self.reached: set[str] = set()
        self.joined: set[str] = set()
        # Those that the port keeps in another form, in a unit that passes.
        self.reshaped: set[str] = set()

    @functools.cached_property
    def dtypes_differ(self) -> bool:
        return None not in (self.port.dtype, self.original.dtype) and self.port.dtype != self.original.dtype

    def read(self, addresses: Collection[int], path: str) -> Iterator[str]:
        """The weights at some addresses. Of a tied weight's names, one within the module."""
        for place, names in self.names.items():
            if place and place in addresses:
                near = [name for name in names if is_within(name, path)] or names
                yield from {id(self.original.weights[name]): name for name in reversed(near)}.values()

    def holder(self, name: str) -> str:
        """The partner of the innermost module around a weight that has one, and is called."""
        outer = name.rpartition(".")[0]
        while self.partners.of.get(outer) not in self.partners.called[0]:
            outer = outer.rpartition(".")[0]
        return self.partners.of[outer]

    def namesake(self, name: str) -> str | None:
        path, _, key = name.rpartition(".")
        outer, rest = path, ""
        # A module that is never called, as in a fused port, has no partner of its own.
        while outer not in self.partners.of:
            outer, _, last = outer.rpartition(".")
            rest = joined(last, rest)
        names = (joined(joined(self.partners.of[outer], rest), own) for own in (key, PADDLE_NAMES.get(key, key)))
        return next((own for own in names if own in self.port.weights), None)

    def paired(self, names: Collection[str], candidates: Collection[str]) -> list[Weight]:
        """`candidates` are the port's weights that may be a partner under another name."""
        namesakes = {name: self.namesake(name) for name in names}
        free, weights = [name for name in candidates if name not in namesakes.values()], []
        for name, namesake in namesakes.items():
            size = math.prod(self.original.weights[name].shape)
            others = (self.compared(name, own) for own in free if math.prod(self.port.weights[own].shape) == size)
            weight = self.compared(name, namesake) if namesake else next((x for x in others if x.is_shared), None)
            weights.append(weight or Weight(name, self.expected(name, self.port.dtype), None))
            free = [own for own in free if own != weights[-1].partner]
        return weights

    def with_joints(self, weights: list[Weight], candidates: Collection[str]) -> tuple[list[Weight], dict[str, Joint]]:
        """Looks for the weights that have no partner of their size among the rows of the port's others."""

        def is_paired(x: Weight) -> bool:
            return x.partner is not None and math.prod(self.port.weights[x.partner].shape) == x.value.numel()

        lone = {x.name: x.value for x in weights if x.value.is_floating_point() and not is_paired(x)}
        taken = {x.partner for x in weights if is_paired(x)} | self.port.quantised
        ours = {name: self.port.weight(name) for name in candidates if lone and name not in taken}
        joints = joints_of({name: x for name, x in ours.items() if x.is_floating_point()}, lone)
        holders = " or ".join(name for name in joints if ours[name].ndim > 1)

        def looked_up(weight: Weight) -> Weight:
            if weight.name not in lone or not joints:
                return weight
            missing = absent(weight.name, weight.value, ours, joints)
            held = missing.numel() - int(missing.sum())
            is_shard = 0 < held < missing.numel() and held * self.port.ranks % missing.numel() == 0
            self.port.is_parallel |= is_shard
            if is_shard or not missing.any():
                self.joined.add(weight.name)
                exact = self.original.weight(weight.name)
                return replace(
                    weight,
                    difference=None,
                    is_narrowed=not is_same(weight.value, exact),
                    is_joined=True,
                    is_shard=is_shard,
                )
            if weight.value.ndim < 2:
                return weight
            share = "" if missing.all() else f"{int(missing.sum())} of the {missing.numel()} elements of "
            said = f"{holders} lacks {share}the original's {weight.name}"
            return replace(weight, difference=said, missing=missing)

        return list(map(looked_up, weights)), joints

    def lost_tie(self, weight: Weight) -> str | None:
        """An earlier weight that is one with this one in the original, and is not in the port."""
        tensor, port = self.original.weights[weight.name], self.port.weights
        names = [name for name in self.names[address(tensor)] if self.original.weights[name] is tensor]
        earlier = filter(None, map(self.namesake, names[: names.index(weight.name)]))
        return next((name for name in earlier if weight.partner and port[name] is not port[weight.partner]), None)

    def are_rounded_apart(self, weights: Collection[Weight], candidates: Collection[str]) -> bool:
        """Whether the port has 16-bit weights that are not just the original's, joined or in another order.

        Those were rounded on their own, as a folded norm or a table is, and a wider run cannot undo that.
        """
        if self.port.quantised.intersection(candidates):
            return True
        partners = {weight.partner for weight in weights if weight.is_shared}
        unread = self.original.weights.keys() - {weight.name for weight in weights}
        others = (self.port.weight(name) for name in candidates if name not in partners and name not in unread)
        marks = [(x.dtype, fingerprint(x, x.dtype)) for x in others if x.element_size() == 2]
        marks = [(dtype, mark) for dtype, mark in marks if mark]
        if not marks:
            return False
        sums = {(0, 0)}
        for count, total in filter(None, (fingerprint(x.value, marks[0][0]) for x in list(weights)[:MAX_JOINED])):
            sums |= {(count + a, total + b) for a, b in sums}
        together = sum(mark[0] for _, mark in marks), sum(mark[1] for _, mark in marks)
        return together not in sums and any(mark not in sums for _, mark in marks)

    def expected(self, name: str, dtype: torch.dtype | None) -> torch.Tensor:
        value = self.original.weight(name)
        is_cast = self.dtypes_differ and value.is_floating_point() and dtype in (*NARROW, torch.float64)
        return value.to(dtype) if is_cast else value

    def compared(self, name: str, partner: str) -> Weight:
        own = self.port.weight(partner)
        value = self.expected(name, own.dtype if own.dtype in (*NARROW, torch.float64) else self.port.dtype)
        if partner in self.port.quantised:
            said = f"{partner} is quantised, and differs from the original's by {distance(own, value):.2g} of its norm"
            return Weight(name, value, partner, difference=said)
        is_transposed = value.ndim == 2 and not is_same(own, value) and is_same(own, value.T)
        if is_transposed or is_same(own, value):
            is_narrowed = value.dtype != (exact := self.original.weight(name)).dtype and not is_same(value, exact)
            if is_narrowed:
                self.narrowed.add(partner)
            return Weight(name, value, partner, True, is_transposed, is_narrowed=is_narrowed)
        for dtype in NARROW if own.is_floating_point() and value.is_floating_point() else ():
            if is_same(own, value.to(dtype)) or (value.ndim == 2 and is_same(own, value.to(dtype).T)):
                said = f"{partner} is the original's, rounded to {dtype_name(dtype)}"
                return Weight(name, value, partner, difference=said, is_rounded=True)
        missing = own != value if own.shape == value.shape else None
        return Weight(
            name, value, partner, difference=f"{partner} {self.difference(name, own, value)}", missing=missing
        )

    def difference(self, name: str, own: torch.Tensor, value: torch.Tensor) -> str:
        alike = (x for x, weight in self.original.weights.items() if weight.numel() == own.numel() and x != name)
        for other in alike if own.numel() and not bool((own == own.reshape(-1)[0]).all()) else ():
            values = self.expected(other, own.dtype)
            if is_same(own, values) or (values.ndim == 2 and is_same(own, values.T)):
                return f"holds the original's {other}: the two are swapped, or one was loaded twice"
        if own.ndim == 2 and own.shape != value.shape and own.T.shape == value.shape:
            own = own.T
        if own.shape != value.shape:
            return f"has shape {list(own.shape)}, and the original's {list(value.shape)}"
        ours, theirs = own.float().reshape(-1), value.float().reshape(-1)
        if torch.equal(ours.sort().values, theirs.sort().values):
            return "holds the original's values in another order"
        count = int((ours != theirs).sum())
        return (
            f"differs from the original's in {count} of {len(ours)} elements, by {distance(own, value):.2g} of its norm"
        )
