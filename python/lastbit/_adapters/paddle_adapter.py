"""Paddle. Tensors cross as NumPy arrays, bfloat16 as its 16 bits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from lastbit._adapters import Forward, numpy_adapter
from lastbit._native import Tensor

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


def run(forward: Forward) -> list[Any]:
    return forward()


def differentiate(
    forward: Forward, leaves: Sequence[Any], upstream: Sequence[Any] | None
) -> tuple[list[Any], list[Any]]:
    for leaf in leaves:
        leaf.stop_gradient = False
    outputs = forward()
    floats = [y for y in outputs if isinstance(y, paddle.Tensor) and y.is_floating_point()]
    seeds = upstream or [paddle.ones(y.shape, "float32") for y in floats]
    pairs = [(y, g.astype(y.dtype)) for y, g in zip(floats, seeds, strict=False) if y.shape == g.shape]
    pairs = [(y, g) for y, g in pairs if not y.stop_gradient]
    gradients = [None] * len(leaves)
    if pairs and leaves:
        gradients = paddle.grad([y for y, _ in pairs], list(leaves), [g for _, g in pairs], allow_unused=True)
    return outputs, [paddle.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients, strict=True)]


def tracked(leaf: Any) -> Any:
    return leaf if leaf.stop_gradient or not leaf.is_contiguous() else leaf.clone()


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


def configured(function: Callable[..., Any], device: str, flags: Sequence[Sequence[str]] = ()) -> Callable[..., Any]:
    """The function, with Paddle's device and flags set while it runs."""
    values = flag_values(flags)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        earlier_device, earlier_flags = paddle.get_device(), paddle.get_flags(list(values))
        try:
            paddle.set_device(device)
            paddle.set_flags(values)
            return function(*args, **kwargs)
        finally:
            paddle.set_flags(earlier_flags)
            paddle.set_device(earlier_device)

    return call
