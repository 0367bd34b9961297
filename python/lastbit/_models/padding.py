"""Results for a row that its mask hides whole, such as a padded token's. Each kind of attention gives its own."""

from __future__ import annotations

import contextlib

import torch

from lastbit._models.replay import Replay
from lastbit._models.unit import ORIGINAL, PORT, Unit, call_of
from lastbit._models.values import INSIDE, is_mask


def arbitrary_elements(unit: Unit) -> dict[str, torch.Tensor]:
    """For each output that has some, the elements that change with what such rows are allowed to see."""
    elements = dict(unit.ignored)
    for side in (ORIGINAL, PORT) if unit.can_run else (ORIGINAL,):
        for name, stored in call_of(unit.pair, side).inputs.items() if unit.sides[side].framework == "torch" else ():
            is_used = side == PORT or stored.addresses & unit.reads
            if not (is_used and stored.is_float and len(stored.shape) > 1) or stored.is_activation or INSIDE in name:
                continue
            if not is_mask(mask := stored.load()) or not (hidden := (mask != 0).all(-1, keepdim=True)).any():
                continue
            places = torch.arange(mask.shape[-1])
            seen = (places < 0, places >= 0, places == 0, places == places[-1])
            with contextlib.suppress(Exception):
                first, *others = (
                    Replay(unit, side, others={stored: mask.masked_fill(hidden & x, 0)}).once() for x in seen
                )
                for label, y in first.items():
                    differs = torch.stack([y != other[label] for other in others]).any(0)
                    differs |= elements.get(label, False)
                    # A mask that hides everything would excuse everything.
                    elements |= {label: differs} if differs.any() and not differs.all() else {}
                return elements
    return elements
