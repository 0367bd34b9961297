"""Pointwise arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
import torch

from lastbit._paddle.row import Function, Row, binary, cast, dtype_of, floating, require, unary, under
from lastbit._paddle.values import (
    Maker,
    as_drawn,
    at_least,
    below,
    finite,
    held,
    nonzero,
    number,
    positive,
    probabilities,
    signed,
    slots_in,
    within,
)

EVERYWHERE = (
    "abs neg exp expm1 sin cos tan atan sinh cosh tanh asinh erf sinc ceil floor trunc square "
    "deg2rad rad2deg isnan isinf isfinite isneginf isposinf isreal signbit logical_not bitwise_not positive conj"
)
DOMAINS: dict[str, Maker] = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10", "lgamma"), positive),
    **dict.fromkeys(("asin", "acos", "atanh", "erfinv"), within(-1, 1)),
    "log1p": at_least(-0.5),
    "acosh": at_least(1),
    "reciprocal": nonzero,
}
PAIRS = "maximum minimum fmax fmin hypot gcd lcm logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"
COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less_than": "lt",
    "less_equal": "le",
    "greater_than": "gt",
    "greater_equal": "ge",
}
shifts = below(lambda _: 4)


def base(value: Any, call: Any) -> None:
    """Only a whole exponent allows a negative base."""
    (signed if isinstance(call.y, int) and call.y >= 0 else positive)(value, call)


def exponent(value: Any, call: Any) -> None:
    if not value.is_float:
        below(lambda _: 3)(value, call)


def castable(value: Any, call: Any) -> None:
    """The cast of a float to an integer type that cannot hold it is undefined."""
    signed(value, call)
    for slot in slots_in(value):
        if slot.is_float and "int" in call.dtype:
            limits = np.iinfo(call.dtype)
            slot.fill(np.clip(np.nan_to_num(slot.values() * 4), limits.min / 2, limits.max / 2))


def scale(x: Any, scale: Any, bias: float, bias_after_scale: bool) -> Any:
    require(not x.is_complex(), "a complex tensor")
    require(x.is_floating_point() or (scale % 1 == 0 and bias % 1 == 0), "fractions with an integer tensor")
    require(x.dtype != torch.bool, "a boolean tensor")
    if not x.is_floating_point():
        scale, bias = int(scale), int(bias)
    if bias == 0:
        return x * scale
    return x * scale + bias if bias_after_scale else (x + bias) * scale


def clip(x: Any, min: Any, max: Any) -> Any:
    require(min is None or max is None or min <= max, "bounds in the wrong order")
    return x.clone() if min is None and max is None else x.clamp(min, max)


def shift(function: Function) -> Row:
    def reference(x: Any, y: Any, is_arithmetic: bool) -> Any:
        require(is_arithmetic, "a logical shift")
        require(not isinstance(y, int) or 0 <= y < 7, "a shift that may overflow")
        return function(x, y)

    return Row(reference, x=as_drawn if function is operator.lshift else signed, y=shifts)


def reflected_shift(function: Function) -> Row:
    def reference(x: Any, y: Any) -> Any:
        limits = torch.iinfo(x.dtype)
        require(isinstance(y, int) and limits.min <= function(y, 3) <= limits.max, "a shift that may overflow")
        require(limits.min <= y <= limits.max, "a number that the dtype cannot hold")
        return function(torch.full_like(x, y), x)

    return Row(reference, x=shifts)


def frexp(x: Any) -> Any:
    mantissa, power = torch.frexp(x)
    return mantissa, power.to(x.dtype)


def shard_index(x: Any, index_num: int, nshards: int, shard_id: int, ignore_value: int) -> Any:
    size = -(-index_num // nshards)
    return torch.where(x // size == shard_id, x - shard_id * size, ignore_value)


def divide(x: Any, y: Any, rounding_mode: str | None) -> Any:
    return torch.div(x, y, rounding_mode=rounding_mode)


def sign(x: Any) -> Any:
    return torch.where(x.isnan(), x.detach(), x.sgn())


def floor_divide(x: Any, y: Any) -> Any:
    return torch.div(x, y, rounding_mode="floor")


class Digamma(torch.autograd.Function):
    """PyTorch's own derivative of digamma is good to nine digits only, and its zeta function to all."""

    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        context.save_for_backward(x)
        return torch.digamma(x)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return gradients[0] * polygamma(context.saved_tensors[0], 1)


def polygamma(x: Any, n: int) -> Any:
    if n == 0:
        return Digamma.apply(x)  # type: ignore[no-untyped-call]
    return torch.special.zeta(n + 1, x) * (-1) ** (n + 1) * float(math.factorial(n))


def copysign(x: Any, y: Any) -> Any:
    require(x.is_floating_point(), "an integer tensor")
    return torch.copysign(x, y).to(x.dtype)


def method(function: Function, /, **makers: Maker) -> Row:
    """Of an operator. Beside a Python number, Paddle promotes a boolean tensor by rules of its own."""

    def reference(x: Any, y: Any) -> Any:
        require(x.dtype != torch.bool or torch.is_tensor(y), "a boolean tensor with a number")
        return function(x, int(y) if isinstance(y, bool) else y)

    return Row(reference, **makers)


ROWS = {
    **{name: unary(getattr(torch, name)) for name in EVERYWHERE.split()},
    **{name: unary(getattr(torch, name), x=domain) for name, domain in DOMAINS.items()},
    **{name: unary(getattr(torch.special, name)) for name in ("i0", "i0e", "i1", "i1e")},
    **{name: binary(getattr(torch, name)) for name in PAIRS.split()},
    **{name: binary(getattr(operator, short)) for name, short in COMPARISONS.items()},
    "logaddexp": Row(lambda x, y: torch.logaddexp(floating(x), floating(y))),
    "frac": Row(lambda x: x - x.trunc()),
    "atan2": Row(lambda x, y: torch.atan2(x, y) if x.is_floating_point() else torch.atan2(x.double(), y.double())),
    "nextafter": binary(torch.nextafter, x=held(), y=held()),
    "sign": Row(sign),
    "sgn": Row(sign),
    "negative": unary(torch.neg),
    "bitwise_invert": unary(torch.bitwise_not),
    "digamma": unary(Digamma.apply, x=positive),
    "gammaln": unary(torch.lgamma, x=positive),
    "polygamma": Row(polygamma, x=positive),
    "multigammaln": Row(lambda x, p: torch.special.multigammaln(x, p), x=at_least(8)),
    "gammainc": binary(torch.special.gammainc, x=held(at_least(0.1)), y=positive),
    "gammaincc": binary(torch.special.gammaincc, x=held(at_least(0.1)), y=positive),
    "logit": Row(lambda x, eps: torch.logit(x, eps or None), x=probabilities),
    "round": Row(lambda x: torch.round(x)),
    "stanh": Row(lambda x, scale_a, scale_b: scale_b * torch.tanh(scale_a * x)),
    "nan_to_num": Row(lambda x, nan, posinf, neginf: torch.nan_to_num(x, nan, posinf, neginf)),
    "add": Row(lambda x, y, alpha: torch.add(x, y, alpha=alpha)),
    "subtract": Row(lambda x, y, alpha: torch.sub(x, y, alpha=alpha)),
    "multiply": binary(torch.mul),
    "divide": Row(divide, y=nonzero),
    "floor_divide": binary(floor_divide, y=nonzero),
    "remainder": binary(torch.remainder, y=nonzero),
    "pow": binary(torch.pow, x=base, y=exponent),
    "copysign": Row(copysign),
    "heaviside": Row(lambda x, y: torch.where(x == 0, y, (x > 0).to(x.dtype))),
    "ldexp": Row(lambda x, y: floating(x) * torch.exp2(y.to(floating(x).dtype)), y=held(below(lambda _: 6))),
    "lerp": Row(lambda x, y, weight: x + weight * (y - x)),
    "add_n": Row(lambda inputs: inputs.clone() if torch.is_tensor(inputs) else sum(inputs[1:], inputs[0])),
    "increment": Row(lambda x, value: scale(x, 1, value, True)),
    "scale": Row(scale, scale=number(lambda _: 3)),
    "clip": Row(clip, min=number(lambda _: -1), max=number(lambda _: 1)),
    "isclose": Row(lambda x, y, rtol, atol, equal_nan: torch.isclose(x, y, rtol, atol, equal_nan)),
    "allclose": Row(lambda x, y, rtol, atol, equal_nan: torch.isclose(x, y, rtol, atol, equal_nan).all()),
    "equal_all": Row(lambda x, y: (x == y).all() if x.shape == y.shape else False),
    "bitwise_left_shift": shift(operator.lshift),
    "bitwise_right_shift": shift(operator.rshift),
    "cast": Row(cast, x=castable),
    "complex": Row(lambda real, imag: torch.complex(real, imag)),
    **{name: unary(getattr(torch, name)) for name in ("real", "angle")},
    "imag": Row(lambda x: x.imag if x.is_complex() else torch.zeros_like(x)),
    "as_real": unary(torch.view_as_real),
    "as_complex": Row(lambda x: torch.complex(*x.unbind(-1))),
    "polar": Row(lambda abs, angle: torch.complex(abs * angle.cos(), abs * angle.sin()), abs=positive),
    "frexp": Row(frexp, x=held(finite)),
    "shard_index": Row(shard_index, x=below(lambda call: call.index_num)),
    **under(
        "Tensor",
        {
            **{f"__{name}__": binary(getattr(operator, name)) for name in COMPARISONS.values()},
            **{f"__{name}__": method(getattr(operator, name)) for name in ("add", "sub", "mul")},
            **{f"__{name}__": binary(getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")},
            **{f"__r{name}__": binary(getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")},
            **{f"__{name}__": unary(getattr(operator, name)) for name in ("neg", "pos", "abs", "invert")},
            "__radd__": method(operator.add),
            "__rsub__": method(lambda x, y: y - x),
            "__rmul__": method(operator.mul),
            "__truediv__": method(operator.truediv, y=nonzero),
            "__div__": method(operator.truediv, y=nonzero),
            "__rtruediv__": method(lambda x, y: torch.div(y, x), x=nonzero),
            "__floordiv__": method(floor_divide, y=nonzero),
            "__rfloordiv__": method(lambda x, y: floor_divide(y, x), x=nonzero),
            "__mod__": method(operator.mod, y=nonzero),
            "__rmod__": method(
                lambda x, y: torch.remainder(
                    y if torch.is_tensor(y) else torch.tensor(y, dtype=torch.result_type(x, y)), x
                ),
                x=nonzero,
            ),
            "__pow__": method(operator.pow, x=base, y=exponent),
            "__rpow__": method(lambda x, y: y**x, x=exponent, y=positive),
            "__lshift__": shift(operator.lshift),
            "__rshift__": shift(operator.rshift),
            "__rlshift__": reflected_shift(operator.lshift),
            "__rrshift__": reflected_shift(operator.rshift),
            **dict.fromkeys(("__bool__", "__nonzero__"), Row(lambda x: x.reshape(()) != 0)),
            "astype": Row(lambda x, dtype: x.to(dtype_of(dtype)), x=castable),
        },
    ),
}
