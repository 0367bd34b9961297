"""A right port may move work across a module's edge, as when it folds a norm into a convolution.

Then one module's difference is undone by another's. A bug that a residual only dilutes must not pass for that.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lastbit._models.calls import RETURNED, named, split
from lastbit._models.examining import rounding_of
from lastbit._models.following import Pair
from lastbit._models.replay import Replay
from lastbit._models.unit import ORIGINAL, PORT, Unit
from lastbit._models.values import Stored, distance, mapped

# A difference is undone if this many times less of it is left.
UNDONE = 4

# A right module is within this many roundings of the original. A long float32 sum has about the smallest.
NEAR, MIN_ROUNDING = 16, 1e-6


class Around:
    """A module with nothing pinned, which may be right as a whole."""

    def __init__(self, unit: Unit) -> None:
        self.unit, self.outputs = unit, Replay(unit, ORIGINAL).once()
        self.left = max((distance(unit.recorded(x, PORT), y) for x, y in self.outputs.items()), default=math.inf)
        self.rounding = max(rounding_of(unit), MIN_ROUNDING)

    def is_near(self) -> bool:
        return self.left <= NEAR * self.rounding

    def undoes(self, pair: Pair, name: str, value: Stored, is_input: bool, own: float) -> bool:
        """Whether the port's `value`, at one input or result of a call, is part of a difference that cancels.

        Either it would spoil the original's outputs, or it is where the port is back at the original's values.
        """
        if pair is self.unit.pair:
            return self.left < own / UNDONE
        model, apart = self.unit.original, []

        def swap(key: str, tensor: Any) -> Any:
            if key != name:
                return tensor
            apart.append(distance(value.load(), tensor.cpu()))
            return value.load().to(tensor.device, tensor.dtype)

        def edit(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not is_input:
                return mapped(run(*args, **kwargs), swap, RETURNED, states=False)
            given = mapped(named(model.names[pair.original.path], args, kwargs), swap, states=False)
            args, kwargs = split(given, len(args))
            return run(*args, **kwargs)

        key = next(key for key, call in self.unit.inner[ORIGINAL].items() if call is pair.original)
        outputs = Replay(self.unit, ORIGINAL, edits={key: edit}).once()
        effect = max(distance(outputs[label], y) for label, y in self.outputs.items())
        return effect > UNDONE * max(self.left, self.rounding / 2) or min(apart, default=math.inf) < own / UNDONE
