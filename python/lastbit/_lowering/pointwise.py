"""Rules for pointwise operators, casts and new tensors."""

from __future__ import annotations

import math
from typing import Any

import torch

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._lowering.table import RULES, Rule, rule
from lastbit._lowering.trace import EMPTY, View, is_whole
from lastbit._native import Builder, Term

Value = Term | float

# Operators that are one primitive, under its name or another.
SAME_NAME = (
    "neg abs sign floor ceil trunc sqrt rsqrt reciprocal exp exp2 expm1 log log2 log1p tanh erf erfc sin cos tan "
    "asin acos atan sinh cosh asinh acosh atanh lgamma isnan mul fmod atan2 hypot copysign lt le eq"
)
PRIMITIVES = {name: name for name in SAME_NAME.split()} | {
    "sgn": "sign",
    "round.default": "round",
    "maximum": "max",
    "minimum": "min",
}


def primitive(name: str) -> Rule:
    return lambda f, x, other=None, **_: f.map(name, x) if other is None else f.map(name, x, other)


def nonzero(x: Term) -> Term:
    return 1 - x.equal(0)


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


def sigmoid(f: Builder, x: Term) -> Term:
    return 1 / (1 + f.map("exp", -x))


RULES.update({operator: primitive(name) for operator, name in PRIMITIVES.items()})
RULES.update(
    {
        "sub": lambda f, x, other, alpha, **_: f.map("sub", x, scaled(other, alpha)),
        "rsub": lambda x, other, alpha, **_: other - scaled(x, alpha),
        "gt": lambda f, x, other, **_: f.map("lt", other, x),
        "ge": lambda f, x, other, **_: f.map("le", other, x),
        "ne": lambda x, other, **_: 1 - x.equal(other),
        "where": lambda x, self, other, **_: x.choose(self, other),
        "masked_fill": lambda x, mask, value, **_: mask.choose(value, x),
        "relu": lambda f, x, **_: f.map("max", x, 0),
        "sigmoid": lambda f, x, **_: sigmoid(f, x),
        "silu": lambda f, x, **_: x / (1 + f.map("exp", -x)),
        "log10": lambda f, x, **_: f.map("log", x) * (1 / math.log(10)),
        "isinf": lambda f, x, **_: f.map("abs", x).equal(math.inf),
        "signbit": lambda f, x, **_: f.map("lt", f.map("copysign", 1, x), 0),
        "logical_not": lambda x, **_: x.equal(0),
        "logical_and": lambda x, other, **_: nonzero(x) * nonzero(other),
        "logical_or": lambda x, other, **_: 1 - x.equal(0) * other.equal(0),
        "logical_xor": lambda x, other, **_: 1 - x.equal(0).equal(other.equal(0)),
        "clone": lambda x, **_: x,
        "lift_fresh_copy": lambda x, **_: x,
        "clamp_min": lambda f, x, min, **_: f.map("max", x, min),
        "clamp_max": lambda f, x, max, **_: f.map("min", x, max),
    }
)


@rule("add")
def add(f: Builder, x: Value, other: Value, alpha: float, out: View, **_: Any) -> Term:
    return f.map("max" if out.dtype == torch.bool else "add", x, scaled(other, alpha))


@rule("div")
def div(f: Builder, x: Value, other: Value, rounding_mode: str | None = None, **given: Any) -> Term:
    quotient = f.map("div", x, other)
    if rounding_mode is None:
        return quotient
    if given["out"].dtype.is_floating_point:
        return f.map(rounding_mode, quotient)
    # The quotient of two integers is exact, however near a whole number it lies.
    return f.map(rounding_mode, f.map("settled", quotient))


RULES["floor_divide"] = lambda **arguments: div(rounding_mode="floor", **arguments)


@rule("remainder")
def remainder(f: Builder, x: Value, other: Value, **_: Any) -> Term:
    rest = f.map("fmod", x, other)
    return f.map("lt", f.map("sign", rest) * f.map("sign", other), 0).choose(rest + other, rest)


@rule("pow")
def power(f: Builder, x: Value, exponent: Value, out: View, **_: Any) -> Term:
    if not isinstance(x, Term) and x == 2:
        return f.map("exp2", exponent)
    result = x.power(exponent) if isinstance(x, Term) and not isinstance(exponent, Term) else f.map("pow", x, exponent)
    return result if out.dtype.is_floating_point else f.map("round", f.map("settled", result))


@rule("clamp", "hardtanh")
def clamp(f: Builder, x: Term, **given: Any) -> Term:
    low, high = (given.get(name, given.get(f"{name}_val")) for name in ("min", "max"))
    x = x if low is None else f.map("max", x, low)
    return x if high is None else f.map("min", x, high)


@rule("_to_copy")
def cast(x: Term, out: View, dtypes: dict[str, torch.dtype], quantize: bool = False, **_: Any) -> Term:
    narrows = out.dtype.is_floating_point and out.dtype.itemsize < dtypes["x"].itemsize
    return (
        x.quantize(dtype_name(out.dtype), None, False)
        if quantize and narrows
        else x.convert(dtype_name(dtypes["x"]), dtype_name(out.dtype))
    )


@rule("copy")
def copy(src: Term, out: View, dtypes: dict[str, torch.dtype], **_: Any) -> Term:
    return src.convert(dtype_name(dtypes["src"]), dtype_name(out.dtype)).expand(out.shape)


def filled(value: Value, f: Builder, out: View) -> Term:
    if isinstance(value, Term):
        return value.expand(out.shape)
    is_float = not is_whole(out.dtype)
    return f.constant(
        value if is_float else bool(value) if out.dtype == torch.bool else int(value), out.shape, not is_float
    )


def always(value: float) -> Rule:
    return lambda f, out, **_: filled(0 if is_whole(out.dtype) and value != 1 else value, f, out)


RULES.update(dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), always(0)))
RULES.update(dict.fromkeys(("ones", "ones_like", "new_ones"), always(1)))
# Reading what was never written must not pass for a number.
RULES.update(dict.fromkeys(EMPTY, always(math.nan)))
RULES.update(
    dict.fromkeys(("full", "full_like", "new_full"), lambda f, out, fill_value, **_: filled(fill_value, f, out))
)
RULES["fill"] = lambda f, out, value, **_: filled(value, f, out)
RULES["scalar_tensor"] = lambda f, out, x, **_: filled(x, f, out)


@rule("arange")
def arange(f: Builder, x: float, out: View, end: float | None = None, step: float = 1, **_: Any) -> Value:
    steps = scaled(f.positions(out.shape), step)
    return steps if end is None or x == 0 else steps + x
