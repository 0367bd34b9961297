"""One small adapter per framework, all with the same verbs. None is imported until it is needed."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from lastbit._native import Tensor

Forward = Callable[[], list[Any]]


class Adapter(Protocol):
    def to_native(self, tensor: Any) -> Tensor:
        """A view of the tensor's memory, or of a copy where it lies on a device."""

    def from_native(self, tensor: Tensor, device: str) -> Any:
        """A copy, with the same strides where the framework has strides."""

    def device(self, tensor: Any) -> str: ...

    def run(self, forward: Forward) -> list[Any]:
        """Calls `forward` without recording gradients."""

    def differentiate(
        self, forward: Forward, leaves: Sequence[Any], upstream: Sequence[Any] | None
    ) -> tuple[list[Any], list[Any]]:
        """The outputs, and each leaf's gradient: zeros if it has none.

        `upstream` has one tensor per float output; without it they are all ones.
        """

    def tracked(self, leaf: Any) -> Any:
        """A tensor that passes its gradient to `leaf`, and that a function may change in place."""


def named(framework: str) -> Adapter:
    adapter: Adapter = importlib.import_module(f"{__name__}.{framework}_adapter")
    return adapter


def framework_of(value: object) -> str | None:
    """None if the value is no tensor. Any other DLPack tensor goes through NumPy."""
    for kind in type(value).__mro__:
        package = kind.__module__.partition(".")[0]
        if package in ("torch", "paddle") and kind.__name__ == "Tensor":
            return package
    return "numpy" if hasattr(type(value), "__dlpack__") else None


def to_native(value: Any) -> Tensor:
    return named(framework_of(value) or "numpy").to_native(value)
