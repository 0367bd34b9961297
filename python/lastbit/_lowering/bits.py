"""Rules for what quantisers are written with: shifts, masks, exponents, searches and rounding to a format."""

from __future__ import annotations

import math
from typing import Any

import torch

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._lowering.table import RULES, Rule, rule
from lastbit._lowering.trace import View
from lastbit._native import Builder, Term

# A search compares each value with every boundary.
MAX_BOUNDARIES = 1024


def bitwise(name: str, on_booleans: Rule) -> Rule:
    def lower(f: Builder, x: Term | int, other: Term | int, out: View, **_: Any) -> Term:
        result: Term = on_booleans(x, other) if out.dtype == torch.bool else f.map(name, x, other)
        return result

    return lower


def shift_left(f: Builder, x: Term | int, other: Term | int, **_: Any) -> Term:
    return f.map("shift_left", x, other)


def shift_right(f: Builder, x: Term | int, other: Term | int, **_: Any) -> Term:
    return f.map("shift_right", x, other)


BITWISE: dict[str, Rule] = {
    "bitwise_not": lambda x, out, **_: (1 if out.dtype == torch.bool else -1) - x,
    "bitwise_and": bitwise("and", lambda x, other: x * other),
    "bitwise_or": bitwise("or", lambda x, other: 1 - (1 - x) * (1 - other)),
    "bitwise_xor": bitwise("xor", lambda x, other: 1 - x.equal(other)),
}
BITWISE.update(dict.fromkeys(("bitwise_left_shift", "__lshift__", "__ilshift__"), shift_left))
BITWISE.update(dict.fromkeys(("bitwise_right_shift", "__rshift__", "__irshift__"), shift_right))
RULES.update(BITWISE)

# The operators whose integer result may not fit its dtype.
OVERFLOWING = frozenset({*BITWISE, "_to_copy", "copy", "add", "sub", "rsub", "mul", "neg", "sum"})


@rule("frexp")
def frexp(f: Builder, x: Term, **_: Any) -> list[Term]:
    size = f.map("abs", x)
    is_ordinary = f.map("lt", 0, size) * f.map("lt", size, math.inf)
    exponent = is_ordinary.choose(f.map("floor", f.map("log2", size)) + 1, 0)
    return [x / f.map("exp2", exponent), exponent]


RULES["ldexp"] = lambda f, x, other, **_: x * f.map("exp2", other)


def search(f: Builder, values: Term | float, boundaries: Term, right: bool) -> Any:
    """For each value, how many boundaries of its row lie before it. NaN lies after all."""
    *rows, count = boundaries.shape
    if count > MAX_BOUNDARIES or not isinstance(values, Term):
        return NotImplemented
    values, boundaries = values.reshape([*(values.shape or [1]), 1]), boundaries.reshape([*rows, 1, count])
    after = f.map("lt" if right else "le", values, boundaries)
    return count - after.reduce("sum", [len(after.shape) - 1])


RULES["bucketize"] = lambda f, x, boundaries, right, **_: search(f, x, boundaries, right)
RULES["searchsorted"] = lambda f, x, self, right, side, sorter, **_: (
    search(f, self, x, right or side == "right") if sorter is None else NotImplemented
)


@rule("lastbit::quantize")
def quantize(x: Term, format: str, rounding: str | None, saturate: bool, **_: Any) -> Term:
    return x.quantize(format, rounding, saturate)


RULES["lastbit::encode"] = lambda x, format, **_: x.encode(format)
RULES["lastbit::decode"] = lambda x, format, **_: x.decode(format)


@rule("fake_quantize_per_tensor_affine_cachemask")
def fake_quantize(
    f: Builder, x: Term, scale: float, zero_point: int, quant_min: int, quant_max: int, **_: Any
) -> list[Term]:
    code = f.map("round", x / scale) + zero_point
    clamped = f.map("min", f.map("max", code, quant_min), quant_max)
    return [(clamped - zero_point) * scale, f.map("le", quant_min, code) * f.map("le", code, quant_max)]


def wrapped(term: Term, view: View, among_bits: bool) -> Term:
    """An integer result as its dtype holds it. Only code that works on bits is taken to overflow 32 of them."""
    may_overflow = view.dtype.itemsize <= (4 if among_bits else 2)
    return term.wrap(dtype_name(view.dtype)) if term.is_integer and may_overflow else term
