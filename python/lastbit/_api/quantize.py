"""`quantize` and `dequantize`: narrow formats for references, whether or not a framework has their dtype."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from lastbit import _adapters


def converted(x: Any, how: Any) -> Any:
    adapter = _adapters.adapter_of(x)
    return adapter.from_native(how(adapter.to_native(x)), adapter.device(x))


def rounded(x: Any, format: str, rounding: str | None, saturate: bool) -> Any:
    return converted(x, lambda tensor: tensor.quantize(format, rounding, saturate))


def encoded(x: Any, format: str) -> Any:
    return converted(x, lambda tensor: tensor.encode(format))


def decoded(x: Any, format: str) -> Any:
    return converted(x, lambda tensor: tensor.decode(format))


@functools.cache
def operators() -> Any:
    """The three as PyTorch operators, so that a trace sees them. They exist as long as this object does."""
    torch = importlib.import_module("torch")
    library = torch.library.Library("lastbit", "FRAGMENT")
    for name, settings, function, dtype in (
        ("quantize", ", str? rounding, bool saturate", rounded, None),
        ("encode", "", encoded, torch.uint8),
        ("decode", "", decoded, torch.float32),
    ):
        library.define(f"{name}(Tensor x, str format{settings}) -> Tensor")
        library.impl(name, function, "CompositeExplicitAutograd")
        library.impl(name, lambda x, *_, dtype=dtype: torch.empty_like(x, dtype=dtype), "Meta")
    return library


def call(name: str, function: Any, x: Any, format: Any, *settings: Any) -> Any:
    format = getattr(format, "__name__", str(format))
    if _adapters.framework_of(x) != "torch":
        return function(x, format, *settings)
    operators()
    return getattr(importlib.import_module("torch").ops.lastbit, name)(x.detach(), format, *settings)


def quantize(x: Any, format: Any, *, rounding: str | None = None, saturate: bool = False, codes: bool = False) -> Any:
    """Rounds a float tensor to the values of a format. A reference that calls this keeps its formula.

    Args:
        x: A PyTorch, Paddle or NumPy tensor. The result has its dtype, and no gradient.
        format: A dtype, or a name such as "e4m3fnuz", "e2m1", "e8m0" or "hifloat8".
        rounding: "ties_to_even", "ties_away", "ties_toward_zero", "toward_zero", "up" or "down". The default is
            the format's own.
        saturate: Give the largest number for whatever is too large, in place of NaN or infinity.
        codes: Return the bit patterns as uint8, one a byte. The format must have eight bits or fewer.
    """
    values = call("quantize", rounded, x, format, rounding, saturate)
    return call("encode", encoded, values, format) if codes else values


def dequantize(codes: Any, format: Any) -> Any:
    """The float32 values that bit patterns have in a format.

    Args:
        codes: An integer tensor, with one bit pattern in each element.
        format: A dtype or a name, as in `quantize`.
    """
    return call("decode", decoded, codes, format)
