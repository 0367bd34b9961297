"""Rules for operators on complex tensors. A result's error is measured against its modulus."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from lastbit._lowering.pairs import Pair, pair_of
from lastbit._lowering.table import COMPLEX_RULES, RULES, Rule, axes_of, axis_of, with_an_axis
from lastbit._lowering.trace import EMPTY, each
from lastbit._native import Builder, Term

# Of the modulus: for a product or a quotient, and for a library function.
ARITHMETIC_ROUNDINGS = 1.5
LIBRARY_ROUNDINGS = 5

# Their real rules apply to each part. The arguments of these names hold values, and others indices or sizes.
LINEAR = (
    "cat flip repeat constant_pad_nd slice_scatter select_scatter diagonal_scatter as_strided_scatter gather "
    "index_select embedding scatter scatter_add index _unsafe_index index_put _unsafe_index_put _index_put_impl "
    "_index_put_impl_ tril triu where masked_fill clone lift_fresh_copy neg sum mean cumsum zeros zeros_like new_zeros "
    "zero _efficientzerotensor full full_like new_full fill scalar_tensor reflection_pad1d reflection_pad2d "
    "reflection_pad3d replication_pad1d replication_pad2d replication_pad3d reflection_pad1d_backward "
    "reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward "
    "replication_pad3d_backward"
)
VALUES = ("x", "self", "other", "src", "value", "values", "fill_value")


def linear(name: str) -> Rule:
    def lower(f: Builder, **given: Any) -> Pair:
        is_a_size = name == "full" or (name.startswith(("zeros", "_eff")) and not name.endswith("like"))
        names = [key for key in VALUES if key in given and not (key == "x" and (name == "where" or is_a_size))]

        def part(of: Callable[[Pair], Term], of_number: Callable[[complex], float]) -> Term:
            def convert(value: Any) -> Any:
                return of(pair_of(f, value)) if isinstance(value, (Pair, Term)) else of_number(value)

            parts = {key: each((Pair, Term, int, float, complex), convert, given[key]) for key in names}
            result: Term = RULES[name](f=f, **given | parts)
            return result

        return Pair(part(lambda z: z.re, lambda z: z.real), part(lambda z: z.imag, lambda z: z.imag))

    return lower


def polar(size: Term, angle: Term) -> Pair:
    return Pair(size * size.builder.map("cos", angle), size * size.builder.map("sin", angle))


def exp(f: Builder, z: Pair) -> Pair:
    return polar(f.map("exp", z.re), z.imag)


def expm1(f: Builder, z: Pair) -> Pair:
    half = f.map("sin", z.imag / 2)
    return Pair(f.map("expm1", z.re) * f.map("cos", z.imag) - 2 * half * half, exp(f, z).imag)


def log(f: Builder, z: Pair) -> Pair:
    return Pair(f.map("log", z.abs()), z.angle())


def log1p(f: Builder, z: Pair) -> Pair:
    near = Pair(f.map("log1p", z.re * (z.re + 2) + z.imag * z.imag) / 2, (z + 1).angle())
    return near.where(f.map("lt", z.abs(), 0.5), log(f, z + 1))


def sqrt(f: Builder, z: Pair) -> Pair:
    larger = f.map("sqrt", (z.abs() + f.map("abs", z.re)) / 2)
    smaller = larger.equal(0).choose(0, f.map("abs", z.imag) / (2 * larger))
    is_left = f.map("lt", z.re, 0)
    return Pair(is_left.choose(smaller, larger), f.map("copysign", is_left.choose(larger, smaller), z.imag))


def sinh(f: Builder, z: Pair) -> Pair:
    return Pair(f.map("sinh", z.re) * f.map("cos", z.imag), f.map("cosh", z.re) * f.map("sin", z.imag))


def cosh(f: Builder, z: Pair) -> Pair:
    return Pair(f.map("cosh", z.re) * f.map("cos", z.imag), f.map("sinh", z.re) * f.map("sin", z.imag))


def tanh(f: Builder, z: Pair) -> Pair:
    # Beyond 40 the result no longer changes, and further out its terms would overflow.
    x = f.map("min", f.map("max", z.re, -40), 40)
    sine, cosine = f.map("sinh", x), f.map("cos", z.imag)
    return Pair(sine * f.map("cosh", x), f.map("sin", z.imag) * cosine) / (sine * sine + cosine * cosine)


# The inverse functions are in the forms of Kahan's "Branch cuts for complex elementary functions".
def asin(f: Builder, z: Pair) -> Pair:
    below, above = sqrt(f, 1 - z), sqrt(f, 1 + z)
    return Pair(f.map("atan2", z.re, (below * above).re), f.map("asinh", (below.conj() * above).imag))


def acos(f: Builder, z: Pair) -> Pair:
    below, above = sqrt(f, 1 - z), sqrt(f, 1 + z)
    return Pair(2 * f.map("atan2", below.re, above.re), f.map("asinh", (above.conj() * below).imag))


def acosh(f: Builder, z: Pair) -> Pair:
    below, above = sqrt(f, z - 1), sqrt(f, z + 1)
    return Pair(f.map("asinh", (below.conj() * above).re), 2 * f.map("atan2", below.imag, above.re))


def atanh(f: Builder, z: Pair) -> Pair:
    x, y = f.map("abs", z.re), z.imag
    re = f.map("copysign", f.map("log1p", 4 * x / ((1 - x) * (1 - x) + y * y)) / 4, z.re)
    return Pair(re, f.map("atan2", 2 * y, (1 - x) * (1 + x) - y * y) / 2)


def on_the_turned(function: Callable[[Builder, Pair], Pair]) -> Callable[[Builder, Pair], Pair]:
    """`function(i z) / i`, which leads from a hyperbolic function to the circular one, and back."""
    return lambda f, z: -function(f, z.turned()).turned()


FUNCTIONS: dict[str, Callable[[Builder, Pair], Pair]] = {
    **{function.__name__: function for function in (exp, expm1, log, log1p, sqrt, sinh, cosh, tanh, asin, acos)},
    "acosh": acosh,
    "atanh": atanh,
    "sin": on_the_turned(sinh),
    "tan": on_the_turned(tanh),
    "asinh": on_the_turned(asin),
    "atan": on_the_turned(atanh),
    "cos": lambda f, z: cosh(f, z.turned()),
    "exp2": lambda f, z: exp(f, z * math.log(2)),
    "log2": lambda f, z: log(f, z) / math.log(2),
    "log10": lambda f, z: log(f, z) / math.log(10),
    "rsqrt": lambda f, z: 1 / sqrt(f, z),
    "reciprocal": lambda f, z: 1 / z,
    "sigmoid": lambda f, z: 1 / (1 + exp(f, -z)),
    "sgn": lambda f, z: z.where(z.is_zero(), z / z.abs()),
}


def rounded(z: Pair, roundings: float = ARITHMETIC_ROUNDINGS) -> Pair:
    return z.rounded_with(z.abs(), roundings)


def library(function: Callable[[Builder, Pair], Pair]) -> Rule:
    return lambda f, x, **_: rounded(function(f, pair_of(f, x)), LIBRARY_ROUNDINGS)


def power(f: Builder, x: Any, exponent: Any, **_: Any) -> Pair:
    base, times = pair_of(f, x), pair_of(f, exponent)
    if isinstance(exponent, (int, float)) and exponent in (0, 1, 2):
        return rounded(math.prod([base] * int(exponent), start=pair_of(f, 1.0)))
    at_zero = pair_of(f, times.is_zero())
    return rounded(at_zero.where(base.is_zero(), exp(f, rounded(times * log(f, base)))), LIBRARY_ROUNDINGS)


def products(fold: Callable[[Term, str], Term], z: Pair) -> Pair:
    """`fold` takes terms and the kind of fold."""
    return rounded(polar(fold(z.abs(), "product"), fold(z.angle(), "sum")))


def variance(x: Pair, dim: Sequence[int] | None, correction: float | None) -> tuple[Term, Pair]:
    parts = [part.moments(axes_of(x.re, dim), 1 if correction is None else correction) for part in (x.re, x.imag)]
    return parts[0][1] + parts[1][1], Pair(parts[0][0], parts[1][0])


def times(z: Any, factor: complex) -> Any:
    return z if factor == 1 else z * factor


def product_plus(addend: Pair, a: Pair, b: Pair, beta: complex, alpha: complex) -> Pair:
    return rounded(times(a @ b, alpha) if beta == 0 else times(a @ b, alpha) + times(addend, beta))


def equal(f: Builder, x: Any, other: Any, **_: Any) -> Term:
    a, b = pair_of(f, x), pair_of(f, other)
    return a.re.equal(b.re) * a.imag.equal(b.imag)


def converted(f: Builder, x: Any, out: Any, source: Any) -> Any:
    z = pair_of(f, x)
    if str(out.dtype) == "torch.bool":
        return 1 - z.is_zero()
    names = [
        "float64" if not (own.is_floating_point or own.is_complex) else str(own.to_real())
        for own in (source, out.dtype)
    ]
    return z.each(lambda part: part.convert(*names))


def on_truth_values(name: str) -> Rule:
    def lower(f: Builder, **given: Any) -> Any:
        return RULES[name](f=f, **{key: each(Pair, lambda z: 1 - z.is_zero(), value) for key, value in given.items()})

    return lower


def column(x: Pair) -> Pair:
    return x.each(lambda part: part.reshape([*part.shape, 1]))


COMPLEX_RULES.update({name: linear(name) for name in (*LINEAR.split(), *EMPTY)})
COMPLEX_RULES.update({name: library(function) for name, function in FUNCTIONS.items()})
COMPLEX_RULES.update(
    {name: on_truth_values(name) for name in ("logical_not", "logical_and", "logical_or", "logical_xor", "any", "all")}
)
COMPLEX_RULES.update(dict.fromkeys(("ones", "ones_like", "new_ones"), lambda f, **_: pair_of(f, 1.0)))
COMPLEX_RULES.update(dict.fromkeys(EMPTY, lambda f, **_: pair_of(f, complex(math.nan, math.nan))))
COMPLEX_RULES.update(
    {
        "add": lambda f, x, other, alpha, **_: pair_of(f, x) + times(pair_of(f, other), alpha),
        "sub": lambda f, x, other, alpha, **_: pair_of(f, x) - times(pair_of(f, other), alpha),
        "rsub": lambda f, x, other, alpha, **_: pair_of(f, other) - times(pair_of(f, x), alpha),
        "mul": lambda f, x, other, **_: rounded(pair_of(f, x) * other),
        "div": lambda f, x, other, **_: rounded(pair_of(f, x) / other),
        "pow": power,
        "abs": lambda x, **_: x.abs(),
        "angle": lambda x, **_: x.angle(),
        "complex": lambda x, imag, out, **_: Pair(x.expand(out.shape), imag.expand(out.shape)),
        "polar": lambda x, angle, **_: rounded(polar(x, angle)),
        "_conj_physical": lambda x, **_: x.conj(),
        "conj_physical": lambda x, **_: x.conj(),
        "eq": equal,
        "ne": lambda **given: 1 - equal(**given),
        "isnan": lambda f, x, **_: f.map("max", f.map("isnan", x.re), f.map("isnan", x.imag)),
        "_to_copy": lambda f, x, out, dtypes, **_: converted(f, x, out, dtypes["x"]),
        "copy": lambda f, src, out, dtypes, **_: converted(f, src, out, dtypes["src"]),
        "prod": lambda x, dim=None, **_: products(lambda t, fold: t.reduce(fold, axes_of(t, dim)), x),
        "cumprod": lambda x, dim, **_: products(lambda t, fold: with_an_axis(t).scan(fold, axis_of(t, dim)), x),
        "var.correction": lambda x, dim, correction, **_: variance(x, dim, correction)[0],
        "var_mean.correction": lambda x, dim, correction, **_: variance(x, dim, correction),
        "std.correction": lambda f, x, dim, correction, **_: f.map("sqrt", variance(x, dim, correction)[0]),
        "linalg_vector_norm": lambda f, x, ord, dim, **_: (z := pair_of(f, x).abs()).p_norm(ord, axes_of(z, dim)),
        "mm": lambda x, mat2, **_: rounded(x @ mat2),
        "bmm": lambda x, mat2, **_: rounded(x @ mat2),
        "mv": lambda x, vec, **_: rounded(x @ column(vec)),
        "dot": lambda x, tensor, **_: rounded((x * tensor).each(lambda part: part.reduce("sum", [0]))),
        "vdot": lambda x, other, **_: rounded((x.conj() * other).each(lambda part: part.reduce("sum", [0]))),
        "addmm": lambda x, mat1, mat2, beta, alpha, **_: product_plus(x, mat1, mat2, beta, alpha),
        "baddbmm": lambda x, batch1, batch2, beta, alpha, **_: product_plus(x, batch1, batch2, beta, alpha),
    }
)
