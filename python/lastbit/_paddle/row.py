"""A row of the table: what one Paddle function computes, written in PyTorch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lastbit._paddle.values import Maker, Unmodelled

Function = Callable[..., Any]

NOTHING: dict[Any, Any] = {inspect.Parameter.VAR_POSITIONAL: (), inspect.Parameter.VAR_KEYWORD: {}}


class Row:
    """`reference` takes Paddle's parameters by name, and the first by position. Paddle supplies the defaults.

    A call that sets a parameter which `reference` lacks is declined. `makers` give tensors valid values, in order.
    Without a reference, the row only does that.
    """

    def __init__(self, reference: Function | None, /, **makers: Maker) -> None:
        self.reference, self.makers = reference, makers


def under(namespace: str, rows: Mapping[str, Row]) -> dict[str, Row]:
    return {f"{namespace}.{name}": row for name, row in rows.items()}


def unary(function: Function, /, **makers: Maker) -> Row:
    return Row(lambda x: function(x), **makers)


def binary(function: Function, /, **makers: Maker) -> Row:
    return Row(lambda x, y: function(x, y), **makers)


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unmodelled(what)


def dtype_of(name: object, default: Any = None) -> Any:
    if name is None:
        return default
    dtype = getattr(torch, name, None) if isinstance(name, str) else None
    # To Paddle "float" is float64 and "int" is int64, and "uint16" is bfloat16.
    require(str(dtype) == f"torch.{name}" and name != "uint16", f"dtype={name!r}")
    return dtype


def cast(x: Any, dtype: object) -> Any:
    return x.to(dtype_of(dtype, x.dtype))


def floating(x: Any) -> Any:
    return x if x.is_floating_point() or x.is_complex() else x.float()


def whole(indices: Any) -> Any:
    if indices.is_floating_point():
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    return indices.long()


def listed(value: Any, count: int = 1) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value] * count


def is_channels_last(data_format: str | None) -> bool:
    return data_format is not None and data_format.upper()[1] != "C"


def channels_first(function: Function, x: Any, data_format: str | None) -> Any:
    """Applies a function of NCHW tensors to a tensor in any layout."""
    return function(x.movedim(-1, 1)).movedim(1, -1) if is_channels_last(data_format) else function(x)


@functools.cache
def signature_of(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def bind(
    signature: inspect.Signature, reference: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The reference's arguments, from a call to a function with Paddle's signature."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise Unmodelled(f"this form of the call ({error})") from None
    bound.apply_defaults()
    own = signature_of(reference)
    first, *wanted = own.parameters if own else ("x",)
    (_, leading), *others = bound.arguments.items()
    named = {first: leading}
    for name, value in others:
        parameter = signature.parameters[name]
        default = NOTHING.get(parameter.kind, parameter.default)
        if name in wanted:
            require(not isinstance(value, complex), "a complex number")
            named[name] = value
        elif not (name == "name" and isinstance(value, str)):
            is_default = isinstance(value, (type(default), int, float)) and value == default
            require(is_default or (value is None and default is False), f"the argument {name}")
    return named
