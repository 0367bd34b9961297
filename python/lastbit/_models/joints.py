"""A weight of the port that is made of the original's rows: fused, split, stacked, reordered or sharded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from lastbit._models.values import PIECE

FLIPS = ((False, False), (True, True), (False, True), (True, False))


def rows_of(weight: torch.Tensor, is_flipped: bool) -> torch.Tensor:
    if weight.ndim < 2:
        return weight.reshape(-1, 1)
    return (weight.mT if is_flipped else weight).flatten(0, -2)


def keys_of(rows: torch.Tensor) -> torch.Tensor:
    """Equal for equal rows, and almost never for others."""
    factors = torch.randint(1 << 62, rows.shape[1:], generator=torch.Generator().manual_seed(0)) | 1
    parts = rows.split(max(PIECE // rows.shape[1], 1))
    return torch.cat([(part.float().contiguous().view(torch.int32) * factors).sum(1) for part in parts])


@dataclass(frozen=True)
class Joint:
    shape: tuple[int, ...]
    # Whether rows are columns, in the port's weight and in the original's.
    flips: tuple[bool, bool]
    # The original's weights that it has rows of.
    names: tuple[str, ...]
    # For each of its rows, the place among all of theirs, or -1.
    index: torch.Tensor
    # Every row has one origin, so its gradient is known too.
    is_exact: bool

    def taken(self, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The port's weight from the original's, or its gradient from theirs."""
        rows = torch.cat([rows_of(weights[name], self.flips[1]) for name in self.names])
        rows = rows.index_select(0, self.index.to(rows.device))
        if self.flips[0] and len(self.shape) > 1:
            return rows.reshape(*self.shape[:-2], self.shape[-1], self.shape[-2]).mT.contiguous()
        return rows.reshape(self.shape)

    def order(self, weights: Mapping[str, torch.Tensor]) -> list[str]:
        """Whose rows it has, from first to last."""
        ends = torch.tensor([len(rows_of(weights[name], self.flips[1])) for name in self.names]).cumsum(0)
        return [self.names[nth] for nth in torch.bucketize(self.index, ends, right=True).unique_consecutive().tolist()]


def joint_of(own: torch.Tensor, originals: Mapping[str, torch.Tensor]) -> Joint | None:
    """None if it has none of their rows."""
    best = None
    for flips in FLIPS if own.ndim > 1 and own.numel() else ():
        ours = rows_of(own, flips[0])
        fitting = {name: x for name, x in originals.items() if x.ndim > 1 and x.shape[-1 - flips[1]] == ours.shape[1]}
        if not fitting:
            continue
        wanted, keys = keys_of(ours), {name: keys_of(rows_of(x.to(own.dtype), flips[1])) for name, x in fitting.items()}
        if not (keys := {name: x for name, x in keys.items() if torch.isin(x, wanted).any()}):
            continue
        known, places = torch.cat(list(keys.values())).sort(stable=True)
        first = torch.searchsorted(known, wanted)
        count = torch.searchsorted(known, wanted, right=True) - first
        index = torch.where(count > 0, places[first.clamp(max=len(places) - 1)], -1)
        joint = Joint(tuple(own.shape), flips, tuple(keys), index, bool((count == 1).all()))
        if bool((count > 0).all()):
            return joint
        if best is None or (index >= 0).float().mean() > (best.index >= 0).float().mean():
            best = joint
    return best


def joints_of(ours: Mapping[str, torch.Tensor], originals: Mapping[str, torch.Tensor]) -> dict[str, Joint]:
    """For those of the port's weights that have one. A bias has too few digits to tell, and follows its weight."""
    joints = {name: joint for name, x in ours.items() if (joint := joint_of(x, originals)) is not None}
    for name, joint in list(joints.items()):
        bias, *others = (x.removesuffix("weight") + "bias" for x in (name, *joint.names))
        if bias in ours and joint.is_exact and ours[bias].shape == joint.index.shape:
            sizes = [(len(rows_of(originals[x], joint.flips[1])),) for x in joint.names]
            own = replace(joint, shape=tuple(ours[bias].shape), names=tuple(others))
            is_alike = [tuple(originals[x].shape) for x in others if x in originals] == sizes
            if is_alike and torch.equal(own.taken(originals).to(ours[bias].dtype), ours[bias]):
                joints[bias] = own
    return joints


def absent(
    name: str, weight: torch.Tensor, ours: Mapping[str, torch.Tensor], joints: Mapping[str, Joint]
) -> torch.Tensor:
    """For each element of one of the original's weights, whether its row is in none of the port's."""
    lacks = torch.ones(weight.shape, dtype=torch.bool)
    for own, joint in joints.items():
        if name in joint.names:
            keys = keys_of(rows_of(weight.to(ours[own].dtype), joint.flips[1]))
            is_lost = ~torch.isin(keys, keys_of(rows_of(ours[own], joint.flips[0])))
            if weight.ndim < 2:
                lacks &= is_lost.reshape(weight.shape)
            elif joint.flips[1]:
                lacks &= is_lost.reshape(*weight.shape[:-2], 1, -1)
            else:
                lacks &= is_lost.reshape(*weight.shape[:-1], 1)
    return lacks
