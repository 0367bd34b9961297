"""A router's top-k may flip by rounding. Where the keys are that near, both sides take the port's choice."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lastbit._models.replay import Replay
from lastbit._models.unit import ORIGINAL, PORT, Unit

# Keys are in a near tie within this many times the largest rounding error that the original's keys have.
NEAR = 4


class Choosing(TorchFunctionMode):
    """Calls `choose(nth, keys, dim, result)` for each top-k, and takes the indices that it returns."""

    def __init__(self, choose: Callable[[int, torch.Tensor, int, Any], torch.Tensor]) -> None:
        super().__init__()
        self.choose, self.count = choose, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        given = dict(zip(("input", "k", "dim"), args, strict=False)) | (kwargs or {})
        keys, dim, self.count = given["input"], given.get("dim", -1), self.count + 1
        indices = self.choose(self.count - 1, keys, dim, result).to(keys.device)
        return type(result)((keys.gather(dim, indices), indices))


def pinning(unit: Unit) -> Callable[[], Choosing] | None:
    """Surroundings for both sides. None unless the original chooses, and the port's choices are as good."""
    chosen: list[torch.Tensor] = []
    seen: list[tuple[torch.Tensor, int, torch.Tensor]] = []

    def note(nth: int, keys: torch.Tensor, dim: int, result: Any) -> torch.Tensor:
        chosen.append(result.indices.cpu())
        return chosen[-1]

    def look(nth: int, keys: torch.Tensor, dim: int, result: Any) -> torch.Tensor:
        seen.append((keys.cpu().double(), dim, result.values.cpu().double()))
        return chosen[nth]

    is_narrow = any(x.value.is_floating_point() and x.value.element_size() == 2 for x in unit.inputs.values())
    try:
        Replay(unit, PORT, surroundings=functools.partial(Choosing, note)).once()
        for dtype in (None, torch.float32 if is_narrow else torch.float64) if chosen else ():
            Replay(unit, ORIGINAL, surroundings=functools.partial(Choosing, look)).once(dtype)
    except Exception:
        return None
    if not chosen or len(seen) != 2 * len(chosen):
        return None
    for indices, (keys, dim, best), (wider, _, _) in zip(chosen, seen, seen[len(chosen) :], strict=False):
        if indices.shape != best.shape:
            return None
        errors = (keys - wider).abs().nan_to_num(0, 0, 0)
        error = float(errors.max()) + torch.finfo(torch.float32).eps * best.abs()
        picked, best = keys.gather(dim, indices).sort(dim).values, best.sort(dim).values
        if not bool(((picked == best) | ((picked - best).abs() <= NEAR * error)).all()):
            return None
    return functools.partial(Choosing, lambda nth, *_: chosen[nth].clone())
