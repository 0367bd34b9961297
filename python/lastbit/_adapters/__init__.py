"""One small adapter per framework, all with the same verbs. None is imported until it is needed."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from lastbit._native import Tensor


class View(NamedTuple):
    """Where a tensor's elements lie in flat memory. Strides and offset count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def span(self) -> range:
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return range(
            self.offset + sum(reach for reach in reaches if reach < 0),
            self.offset + sum(reach for reach in reaches if reach > 0) + 1,
        )

    def moved(self, distance: int) -> View:
        return self._replace(offset=self.offset + distance)


class Adapter(Protocol):
    # The framework may give int32 indices where PyTorch gives int64.
    NARROWS_INT64: bool

    def to_native(self, tensor: Any) -> Tensor:
        """A view of the tensor's memory, or of a copy where it lies on a device."""

    def from_native(self, tensor: Tensor, device: str) -> Any:
        """A copy with the same strides."""

    def device(self, tensor: Any) -> str: ...

    def lacks_tf32(self, device: str) -> bool:
        """Whether the device is known to keep every bit of a float32 product's factors."""

    def locate(self, tensor: Any) -> tuple[Hashable, View] | None:
        """What identifies the tensor's storage, and its place there. None if it has no plain strided memory."""

    def extent(self, tensor: Any) -> int:
        """How many elements the tensor's storage has."""

    def memory(self, tensor: Any, span: range) -> Tensor:
        """A stretch of the tensor's storage, flat."""

    def view(self, base: Any, view: View) -> Any:
        """A view of the memory of `base`, at an offset from its first element. Gradients flow to `base`."""

    def detached(self, tensor: Any) -> Any:
        """The same memory, as a tensor that autograd takes for unrelated."""

    def packed(self, tensor: Any) -> Any:
        """A row-major copy. Gradients flow to the original."""

    def is_marked(self, tensor: Any) -> bool:
        """Whether the caller asks for the tensor's gradient."""

    def version(self, tensor: Any) -> int:
        """A number that grows with each write that the framework knows of."""

    def running(self, devices: Sequence[str], as_kernel: bool) -> AbstractContextManager[None]:
        """The state to run a function in. Its work on the devices is finished at the end."""

    def run(self, forward: Callable[[], Any], autograd: bool) -> Any:
        """Calls `forward`, with autograd on or off."""

    def differentiate(
        self, forward: Callable[[], list[Any]], leaves: Sequence[Any], upstream: Sequence[Any | None]
    ) -> tuple[list[Any], list[Any | None]]:
        """The outputs, and each leaf's gradient if it has one.

        `upstream` has a gradient for each of the first float outputs. None stands for all ones.
        """

    def to_parts(self, tensor: Any) -> Any:
        """A complex tensor as real and imaginary parts along a last axis, in the same memory where it can be."""

    def from_parts(self, parts: Any) -> Any: ...

    def zeros_like(self, tensor: Any) -> Any: ...

    def tracked(self, leaf: Any) -> Any:
        """A tensor with the strides of `leaf` that passes its gradient on, and that a function may change in place."""


def named(framework: str) -> Adapter:
    adapter: Adapter = importlib.import_module(f"{__name__}.{framework}_adapter")
    return adapter


def framework_of(value: object) -> str | None:
    """None if the value is no tensor. Any other DLPack tensor goes through NumPy."""
    for kind in type(value).__mro__:
        package = str(kind.__module__).partition(".")[0]
        if package in ("torch", "paddle") and kind.__name__ == "Tensor":
            return package
        if package in ("jax", "jaxlib") and kind.__name__ in ("ArrayImpl", "Tracer"):
            return "jax"
    return "numpy" if hasattr(type(value), "__dlpack__") else None


def adapter_of(value: Any) -> Adapter:
    return named(framework_of(value) or "numpy")


def to_native(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else adapter_of(value).to_native(value)


def is_complex(value: Any) -> bool:
    return "complex" in str(getattr(value, "dtype", type(value).__name__))


def is_conjugated(value: Any) -> bool:
    """PyTorch conjugates lazily. A kernel that takes a pointer sees the values before that."""
    return framework_of(value) == "torch" and value.is_conj()


def to_parts(value: Any) -> Any:
    if not is_complex(value):
        return value
    return value.parts() if isinstance(value, Tensor) else adapter_of(value).to_parts(value)


def stored_parts(value: Any) -> Any:
    """The parts of the values that lie in memory."""
    return to_parts(value.conj() if is_conjugated(value) else value)
