"""Rules for Fourier transforms. Any element may be off by some roundings of its whole transform's typical size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lastbit._lowering.pairs import Pair, pair_of
from lastbit._lowering.table import COMPLEX_RULES
from lastbit._lowering.trace import Unsupported
from lastbit._native import Builder, Term

# A transform of up to this length is one matrix product. A longer one is split, unless its length is a prime.
MAX_DIRECT_LENGTH = 32
MAX_PRIME = 1 << 14

# Of the root mean square, for each halving of the length. Bluestein's algorithm has three transforms, each longer.
ROUNDINGS_PER_STAGE = 1.5


def twiddles(f: Builder, rows: int, columns: int, length: int, sign: int) -> Pair:
    steps = f.map("fmod", f.positions([rows, 1]) * f.positions([columns]), length)
    angle = steps * (sign * 2 * math.pi / length)
    return Pair(f.map("settled", f.map("cos", angle)), f.map("settled", f.map("sin", angle)))


def along_last(x: Pair, sign: int) -> Pair:
    """The transform of each row of a matrix."""
    f, (count, length) = x.builder, x.shape
    first = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= MAX_DIRECT_LENGTH or first == 1:
        if length > MAX_PRIME:
            raise Unsupported(f"a Fourier transform of the prime length {length} has no formula")
        return x @ twiddles(f, length, length, length, sign)
    second = length // first
    columns = x.each(lambda part: part.reshape([count, first, second]).swap_axes(1, 2).reshape([count * second, first]))
    inner = along_last(columns, sign).each(lambda part: part.reshape([count, second, first]))
    turned = inner * twiddles(f, second, first, length, sign)
    outer = along_last(turned.each(lambda part: part.swap_axes(1, 2).reshape([count * first, second])), sign)
    return outer.each(lambda part: part.reshape([count, first, second]).swap_axes(1, 2).reshape([count, length]))


def along(x: Pair, axis: int, sign: int) -> Pair:
    last = len(x.shape) - 1
    moved = x.each(lambda part: part.swap_axes(axis, last))
    rows = moved.each(lambda part: part.reshape([math.prod(moved.shape[:last]), moved.shape[last]]))
    return along_last(rows, sign).each(lambda part: part.reshape(moved.shape).swap_axes(axis, last))


def transformed(x: Pair, axes: Sequence[int], sign: int) -> Pair:
    for axis in axes:
        x = along(x, axis, sign)
    return x


def finished(y: Pair, axes: Sequence[int], normalization: int) -> Pair:
    """`normalization` is the power of the root of the length that the result is divided by."""
    f, length = y.builder, math.prod(y.shape[axis] for axis in axes)
    y = y / length ** (normalization / 2) if normalization else y
    size = f.map("sqrt", (y.re * y.re + y.imag * y.imag).mean(sorted(axes)))
    return y.rounded_with(size, ROUNDINGS_PER_STAGE * math.sqrt(math.log2(2 * length)))


def complex_to_complex(x: Pair, dim: Sequence[int], normalization: int, forward: bool, **_: Any) -> Pair:
    return finished(transformed(x, dim, -1 if forward else 1), dim, normalization) if dim else x


def real_to_complex(f: Builder, x: Term, dim: Sequence[int], normalization: int, out: Any, **_: Any) -> Pair:
    whole = complex_to_complex(pair_of(f, x), dim, normalization, True)
    return whole.each(lambda part: part.slice(dim[-1], 0, 1, out.shape[dim[-1]]))


def complex_to_real(f: Builder, x: Pair, dim: Sequence[int], normalization: int, last_dim_size: int, **_: Any) -> Pair:
    *others, axis = dim
    half, kept = transformed(x, others, 1), last_dim_size // 2 + 1
    sources = [min(at, last_dim_size - at) for at in range(last_dim_size)]
    whole = half.each(lambda part: part.take(axis, sources, 0))
    places = f.positions([last_dim_size, *[1] * (len(x.shape) - axis - 1)])
    real = along(whole.where(f.map("lt", places, kept), whole.conj()), axis, 1).re
    return finished(Pair(real), dim, normalization)


COMPLEX_RULES.update({"_fft_c2c": complex_to_complex, "_fft_r2c": real_to_complex, "_fft_c2r": complex_to_real})
