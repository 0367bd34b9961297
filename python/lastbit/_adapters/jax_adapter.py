"""JAX. Its arrays have no strides and cannot be changed, and its gradients come from transforming a function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._adapters import View, numpy_adapter
from lastbit._native import Tensor

NARROWS_INT64 = True
WIDE = ("float64", "int64", "uint64", "complex128")

# What lasts until the current run ends, and by the `id` of each leaf the tracer that stands for it.
RUN: ContextVar[contextlib.ExitStack | None] = ContextVar("run", default=None)
TRACERS: ContextVar[dict[int, Any] | None] = ContextVar("tracers", default=None)


def to_native(tensor: Any) -> Tensor:
    return numpy_adapter.to_native(np.asarray(tensor))


def from_native(tensor: Tensor, device: str) -> Any:
    platform, _, index = device.partition(":")
    with contextlib.ExitStack() as briefly:
        # JAX narrows 64-bit data unless told not to. A run on narrower data keeps the caller's setting.
        if tensor.dtype in WIDE:
            (RUN.get() or briefly).enter_context(jax.enable_x64(True))
        return jax.device_put(numpy_adapter.from_native(tensor), jax.devices(platform)[int(index or 0)])


def device(tensor: Any) -> str:
    place = min(tensor.devices(), key=lambda own: own.id)
    return "cpu" if place.platform == "cpu" else f"{place.platform}:{jax.devices(place.platform).index(place)}"


def lacks_tf32(device: str) -> bool:
    return device.startswith("cpu")


def locate(tensor: Any) -> None:
    return None


def extent(tensor: Any) -> int:
    return int(tensor.size)


def memory(tensor: Any, span: range) -> Tensor:
    return to_native(tensor.reshape(-1)[span.start : span.stop])


def view(base: Any, view: View) -> Any:
    places = sum(
        (axis * stride for axis, stride in zip(np.indices(view.shape), view.strides, strict=True)), view.offset
    )
    return base.reshape(-1)[places]


def detached(tensor: Any) -> Any:
    return tensor


def packed(tensor: Any) -> Any:
    return tensor


def is_marked(tensor: Any) -> bool:
    return False


def version(tensor: Any) -> int:
    return 0


@contextlib.contextmanager
def running(devices: Sequence[str], as_kernel: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if RUN.get() is None:
            stack.callback(RUN.reset, RUN.set(stack))
        yield


def run(forward: Callable[[], Any], autograd: bool) -> Any:
    return forward()


def is_float(value: Any) -> bool:
    return isinstance(value, jax.Array) and bool(jnp.issubdtype(value.dtype, jnp.floating))


def differentiate(
    forward: Callable[[], list[Any]], leaves: Sequence[Any], upstream: Sequence[Any | None]
) -> tuple[list[Any], list[Any | None]]:
    def of_leaves(*tracers: Any) -> tuple[list[Any], list[Any]]:
        token = TRACERS.set(dict(zip(map(id, leaves), tracers, strict=True)))
        try:
            outputs = forward()
        finally:
            TRACERS.reset(token)
        return [y for y in outputs if is_float(y)][: len(upstream)], outputs

    floats, pull_back, outputs = jax.vjp(of_leaves, *leaves, has_aux=True)
    # A gradient of the wrong shape is left out, so that the verdict can name the output's shape instead.
    seeds = [
        jnp.ones_like(y) if g is None else g.astype(y.dtype) if g.shape == y.shape else jnp.zeros_like(y)
        for y, g in zip(floats, upstream, strict=False)
    ]
    return outputs, list(pull_back(seeds))


def to_parts(tensor: Any) -> Any:
    return jnp.stack([tensor.real, tensor.imag], -1)


def from_parts(parts: Any) -> Any:
    return jax.lax.complex(parts[..., 0], parts[..., 1])


def zeros_like(tensor: Any) -> Any:
    return jnp.zeros_like(tensor)


def tracked(leaf: Any) -> Any:
    # A function may donate its argument, which cannot be read afterwards.
    tracer = (TRACERS.get() or {}).get(id(leaf))
    return jax.device_put(leaf, may_alias=False) if tracer is None else jnp.copy(tracer)
