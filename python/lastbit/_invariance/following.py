"""Holds other runs of a model to a row's run alone.

At each module's edge the row gets back the values that it had alone. So every module is on equal inputs, and one run
lists all that vary.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from lastbit._call.modules import is_writable
from lastbit._invariance.leaks import is_beyond_rounding, step_of, token_change
from lastbit._invariance.operators import Step, Steps
from lastbit._invariance.variations import Window
from lastbit._models.calls import RETURNED, named
from lastbit._models.sides import Model
from lastbit._models.values import INSIDE, Store, Stored, found, is_mask, is_same


@dataclass(frozen=True)
class Change:
    """Of one module's own results."""

    size: float
    is_leak: bool
    window: Window
    # The ATen calls of its own code in that run, if they were kept.
    steps: list[Step]


class Following:
    """A function is a model without modules."""

    def __init__(self, model: Model | None, store: Store, regular: Collection[str], traced: Collection[str]) -> None:
        self.model, self.store, self.regular, self.traced = model, store, regular, traced
        # Of the run alone: the tensors at each edge, and the ATen calls of the `traced` modules.
        self.usual: dict[tuple[str, int, str], Stored] = {}
        self.usual_steps: dict[str, list[Step]] = {}
        self.changes: dict[str, Change] = {}
        self.window: Window | None = None
        self.stack: list[str] = []
        self.counts: Counter[str] = Counter()
        self.steps: dict[str, Steps] = {}

    def run(self, call: Callable[[], Any], window: Window | None) -> Any:
        """Without a window it is the run alone."""
        self.window, self.stack, self.counts, self.steps = window, [""], Counter(), {}
        with self.model.handled_by(self.handle) if self.model else self.tracing(""):
            result = call()
        self.edge("", "", {f"result {name}": x for name, x in found(result).items()})
        if window is None:
            self.usual_steps = {path: own.steps for path, own in self.steps.items()}
        return result

    def tracing(self, path: str) -> AbstractContextManager[Any]:
        """A module's first call is traced."""
        is_traced = path in self.traced and path not in self.steps
        return self.steps.setdefault(path, Steps()) if is_traced else contextlib.nullcontext()

    def handle(self, path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if path not in self.regular or self.model is None:
            return run(*args, **kwargs)
        outer = self.steps.get(self.stack[-1]) or Steps()
        was_paused, outer.is_paused = outer.is_paused, True
        self.counts[path] += 1
        if path:
            self.edge(self.stack[-1], path, found(named(self.model.names[path], args, kwargs)))
        self.stack.append(path)
        with self.tracing(path):
            result = run(*args, **kwargs)
        self.stack.pop()
        self.edge(path, path, found(result, RETURNED))
        outer.is_paused = was_paused
        return result

    def edge(self, maker: str, path: str, tensors: dict[str, torch.Tensor]) -> None:
        # A router's choice may flip by rounding. Other integers, such as positions, may rightly differ.
        may_choose = maker == path != "" and any(x.is_floating_point() for x in tensors.values())
        for name, tensor in tensors.items():
            key = path, self.counts[path], name
            if INSIDE in name or not (may_choose or tensor.is_floating_point()):
                continue
            if self.window is None:
                if not is_mask(tensor):
                    self.usual[key] = self.store.put(name, tensor)
            elif key in self.usual:
                self.compare(maker, self.window, tensor, self.usual[key].load().to(tensor.device))

    def compare(self, maker: str, window: Window, now: torch.Tensor, usual: torch.Tensor) -> None:
        if (views := window.results(now, usual)) is None or is_same(*views):
            return
        size = token_change(*views) if now.is_floating_point() else 0.0
        if maker not in self.changes or size > self.changes[maker].size:
            steps = self.steps[maker].steps if maker in self.steps else []
            self.changes[maker] = Change(size, is_beyond_rounding(size, step_of({"": now})), window, steps)
        if is_writable(views[0]):
            views[0].data.copy_(views[1])
