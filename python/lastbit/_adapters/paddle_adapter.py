"""Paddle. Tensors cross as NumPy arrays, bfloat16 as its 16 bits."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from lastbit._adapters import View, numpy_adapter
from lastbit._native import Tensor

NARROWS_INT64 = False
TENSOR = paddle.Tensor
CARRIERS = {"bfloat16": "uint16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def to_native(tensor: Any) -> Tensor:
    name = dtype_name(tensor)
    if 0 in tensor.shape:
        return numpy_adapter.to_native(np.empty(tensor.shape, CARRIERS.get(name, name)), name)
    array = tensor.detach().contiguous().numpy()
    if not tensor.is_contiguous():
        order = sorted(range(array.ndim), key=lambda axis: -tensor.strides[axis])
        array = np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))
    return numpy_adapter.to_native(array, name)


def from_native(tensor: Tensor, device: str) -> Any:
    carrier = CARRIERS.get(tensor.dtype, tensor.dtype)
    array = numpy_adapter.from_native(tensor, carrier=carrier)
    is_plain = array.flags.c_contiguous
    result = paddle.to_tensor(array if is_plain else np.array(tensor).view(carrier), place=device)
    if dtype_name(result) != tensor.dtype:
        result = result.view(tensor.dtype)
    return result if is_plain else paddle.as_strided(result, list(tensor.shape), list(tensor.strides)).detach()


def device(tensor: Any) -> str:
    return str(tensor.place).removeprefix("Place(").removesuffix(")")


def lacks_tf32(device: str) -> bool:
    return device.startswith("cpu")


def locate(tensor: Any) -> tuple[Hashable, View] | None:
    if 0 in tensor.shape or not tensor.is_dense():
        return None
    view = View(tuple(tensor.shape), tuple(tensor.strides), tensor.offset // tensor.element_size())
    return tensor.data_ptr() - tensor.offset, view


def extent(tensor: Any) -> int:
    # A device's allocator may round the size up, and an older Paddle does not tell it.
    is_slice = not tensor.is_contiguous() or tensor.offset
    return int(tensor._holder_size() // tensor.element_size()) if is_slice and hasattr(tensor, "_holder_size") else 0


def memory(tensor: Any, span: range) -> Tensor:
    return to_native(paddle.as_strided(tensor.detach(), [len(span)], [1], span.start * tensor.element_size()))


def view(base: Any, view: View) -> Any:
    return paddle.as_strided(
        base, list(view.shape), list(view.strides), base.offset + view.offset * base.element_size()
    )


def detached(tensor: Any) -> Any:
    return tensor.detach()


def packed(tensor: Any) -> Any:
    return tensor.contiguous().clone()


def is_marked(tensor: Any) -> bool:
    return isinstance(tensor, paddle.Tensor) and not tensor.stop_gradient


def version(tensor: Any) -> int:
    return int(tensor.inplace_version)


@contextlib.contextmanager
def running(devices: Sequence[str], as_kernel: bool) -> Iterator[None]:
    accelerators = [name for name in dict.fromkeys(devices) if name != "cpu"]

    def synchronize() -> None:
        for name in accelerators:
            paddle.device.synchronize(name)

    # New tensors go to the current device, wherever the others are.
    with configuration(accelerators[0], {}) if accelerators else contextlib.nullcontext():
        synchronize()
        yield
        synchronize()


def run(forward: Callable[[], Any], autograd: bool) -> Any:
    with paddle.set_grad_enabled(autograd):
        return forward()


def differentiate(
    forward: Callable[[], list[Any]], leaves: Sequence[Any], upstream: Sequence[Any | None]
) -> tuple[list[Any], list[Any | None]]:
    for leaf in leaves:
        leaf.stop_gradient = False
    outputs = run(forward, autograd=True)
    floats = [y for y in outputs if isinstance(y, paddle.Tensor) and y.is_floating_point()]
    pairs = [
        (y, (paddle.ones(y.shape, "float32") if g is None else g).astype(y.dtype))
        for y, g in zip(floats, upstream, strict=False)
        if not y.stop_gradient and (g is None or y.shape == g.shape)
    ]
    if not (pairs and leaves):
        return outputs, [None] * len(leaves)
    return outputs, paddle.grad([y for y, _ in pairs], list(leaves), [g for _, g in pairs], allow_unused=True)


def to_parts(tensor: Any) -> Any:
    return paddle.as_real(tensor.contiguous())


def from_parts(parts: Any) -> Any:
    return paddle.as_complex(parts.contiguous())


def zeros_like(tensor: Any) -> Any:
    return paddle.zeros_like(tensor)


def tracked(leaf: Any) -> Any:
    if leaf.stop_gradient:
        return leaf
    # Paddle has no way to make a view writable, and its clone is packed.
    return leaf.clone() if leaf.is_contiguous() and leaf.offset == 0 else leaf


def random_state(device: str) -> list[Any]:
    return [state.__getstate__() for state in paddle.get_rng_state(device)]


def flag_values(flags: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Each flag's text, as the type that the flag has."""
    values = {}
    for given, text in flags:
        name = "FLAGS_" + given.removeprefix("FLAGS_")
        try:
            kind = type(paddle.get_flags(name)[name])
        except ValueError:
            raise ValueError(f"Paddle has no flag {name}") from None
        try:
            values[name] = (
                {"0": False, "false": False, "1": True, "true": True}[text.lower()] if kind is bool else kind(text)
            )
        except (KeyError, ValueError):
            raise ValueError(f"{name} takes a value of type {kind.__name__}, not {text!r}") from None
    return values


@contextlib.contextmanager
def configuration(device: str, flags: dict[str, Any]) -> Iterator[None]:
    earlier_device, earlier_flags = paddle.get_device(), paddle.get_flags(list(flags))
    try:
        paddle.set_device(device)
        paddle.set_flags(flags)
        yield
    finally:
        paddle.set_flags(earlier_flags)
        paddle.set_device(earlier_device)


def configured(function: Callable[..., Any], device: str, flags: Sequence[Sequence[str]] = ()) -> Callable[..., Any]:
    """The function, with Paddle's device and flags set while it runs."""
    values = flag_values(flags)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        with configuration(device, values):
            return function(*args, **kwargs)

    return call
