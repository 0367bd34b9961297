"""Rules for reductions, scans, sorting and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lastbit._lowering.pointwise import nonzero, scaled
from lastbit._lowering.table import RULES, Rule, along, axes_of, axis_of, rule, with_an_axis
from lastbit._lowering.trace import View, is_whole
from lastbit._native import Builder, Term

Dims = int | Sequence[int] | None


def typed(x: Term, out: View) -> Term:
    """`dtype=torch.int64` truncates each term before the fold."""
    return x if x.is_integer or not is_whole(out.dtype) else x.convert("float64", "int64")


def reduction(fold: str) -> Rule:
    return lambda x, out, dim=None, **_: typed(x, out).reduce(fold, axes_of(x, dim))


def scan(fold: str) -> Rule:
    return lambda x, out, dim, **_: with_an_axis(typed(x, out)).scan(fold, axis_of(x, dim))


def extreme(fold: str) -> Rule:
    """Of `max(x, dim)` and `min(x, dim)`: the values and their indices."""

    def lower(x: Term, dim: int, **_: Any) -> list[Term]:
        keys, axis = with_an_axis(x), axis_of(x, dim)
        return [keys.reduce(fold, [axis]), keys.select(axis, 1, fold == "max", True)]

    return lower


def position_of_extreme(descending: bool) -> Rule:
    def lower(x: Term, dim: int | None, **_: Any) -> Term:
        keys = x.reshape([math.prod(x.shape)]) if dim is None else with_an_axis(x)
        return keys.select(axis_of(keys, dim or 0), 1, descending, True)

    return lower


RULES.update(
    {
        "sum": reduction("sum"),
        "prod": reduction("product"),
        "amax": reduction("max"),
        "amin": reduction("min"),
        "max.default": reduction("max"),
        "min.default": reduction("min"),
        "max.dim": extreme("max"),
        "min.dim": extreme("min"),
        "argmax": position_of_extreme(True),
        "argmin": position_of_extreme(False),
        "cumsum": scan("sum"),
        "cumprod": scan("product"),
        "mean": lambda x, dim=None, **_: x.mean(axes_of(x, dim)),
        "any": lambda x, dim=None, **_: nonzero(nonzero(x).reduce("sum", axes_of(x, dim))),
        "all": lambda x, dim=None, **_: x.equal(0).reduce("sum", axes_of(x, dim)).equal(0),
        "linalg_vector_norm": lambda x, ord, dim, **_: x.p_norm(ord, axes_of(x, dim)),
        "_softmax": lambda x, dim, **_: with_an_axis(x).softmax(axis_of(x, dim), False),
        "_log_softmax": lambda x, dim, **_: with_an_axis(x).softmax(axis_of(x, dim), True),
        "mm": lambda x, mat2, **_: x @ mat2,
        "bmm": lambda x, mat2, **_: x @ mat2,
        "mv": lambda x, vec, **_: x @ vec.reshape([*vec.shape, 1]),
        "dot": lambda x, tensor, **_: (x * tensor).reduce("sum", [0]),
        "addmm": lambda x, mat1, mat2, beta, alpha, **_: product_plus(x, mat1, mat2, beta, alpha),
        "baddbmm": lambda x, batch1, batch2, beta, alpha, **_: product_plus(x, batch1, batch2, beta, alpha),
        "var.correction": lambda x, dim, correction, **_: moments(x, dim, correction)[1],
        "var_mean.correction": lambda x, dim, correction, **_: moments(x, dim, correction)[::-1],
        "std.correction": lambda f, x, dim, correction, **_: f.map("sqrt", moments(x, dim, correction)[1]),
    }
)


def moments(x: Term, dim: Dims, correction: float | None) -> list[Term]:
    return x.moments(axes_of(x, dim), 1 if correction is None else correction)


def product_plus(addend: Term, a: Term, b: Term, beta: float, alpha: float) -> Term:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else with_bias(product, scaled(addend, beta), a.shape[-1])


def with_bias(total: Term, bias: Term | float, terms: int) -> Term:
    return total + total.builder.map("accumulated", bias, terms)


@rule("_softmax_backward_data")
def softmax_backward(x: Term, output: Term, dim: int, **_: Any) -> Term:
    return output * (x - (x * output).reduce("sum", axes_of(x, dim)))


@rule("logsumexp")
def logsumexp(f: Builder, x: Term, dim: Dims, **_: Any) -> Term:
    largest = x.reduce("max", axes_of(x, dim))
    shift = f.map("abs", largest).equal(math.inf).choose(0, largest)
    return f.map("log", f.map("exp", x - shift).reduce("sum", axes_of(x, dim))) + shift


def ordered(x: Term, dim: int, count: int | None, descending: bool, any_tie: bool) -> list[Term]:
    keys, axis = with_an_axis(x), axis_of(x, dim)
    indices = keys.select(axis, keys.shape[axis] if count is None else count, descending, any_tie)
    return [keys.gather(axis, indices), indices]


@rule("sort")
def sort(x: Term, dim: int, descending: bool, stable: bool | None = None, **_: Any) -> list[Term]:
    return ordered(x, dim, None, descending, not stable)


@rule("topk")
def topk(x: Term, k: int, dim: int, largest: bool, sorted: bool, **_: Any) -> list[Term]:
    values, indices = ordered(x, dim, k, largest, True)
    return [values, indices if sorted or k <= 1 else indices.in_any_order()]


@rule("kthvalue")
def kthvalue(f: Builder, x: Term, k: int, dim: int, **_: Any) -> list[Term]:
    axis, in_order = axis_of(x, dim), ordered(x, dim, k, False, True)
    place = f.constant(k - 1, [1 if nth == axis else size for nth, size in enumerate(in_order[0].shape)], True)
    return [part.gather(axis, place) for part in in_order]


@rule("median.dim")
def median(f: Builder, x: Term, dim: int, **_: Any) -> list[Term]:
    largest = ordered(x, dim, 1, True, True)
    middle = kthvalue(f, x, (with_an_axis(x).shape[axis_of(x, dim)] + 1) // 2, dim)
    return [f.map("isnan", largest[0]).choose(*parts) for parts in zip(largest, middle, strict=True)]


@rule("nanmedian.dim", "nanmedian.default")
def nanmedian(f: Builder, x: Term, dim: int | None = None, **_: Any) -> list[Term]:
    keys = x.reshape([math.prod(x.shape)]) if dim is None else with_an_axis(x)
    axis = axis_of(keys, dim or 0)
    middle = f.map("shift_right", f.map("max", (1 - f.map("isnan", keys)).reduce("sum", [axis]) - 1, 0), 1)
    return [part.gather(axis, middle) for part in ordered(keys, axis, None, False, True)]


RULES["median.default"] = lambda f, x, **_: median(f, x.reshape([math.prod(x.shape)]), 0)[0]


def running_extreme(fold: str) -> Rule:
    """Of `cummax` and `cummin`. Among equal values PyTorch takes the last."""

    def lower(f: Builder, x: Term, dim: int, **_: Any) -> list[Term]:
        keys, axis = with_an_axis(x), axis_of(x, dim)
        values = keys.scan(fold, axis)
        places = along(f.positions([keys.shape[axis]]), axis, len(keys.shape))
        return [values, (keys.equal(values) + f.map("isnan", keys)).choose(places, 0).scan("max", axis)]

    return lower


RULES.update({"cummax": running_extreme("max"), "cummin": running_extreme("min")})
