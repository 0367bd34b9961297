"""Matrix units in Python's whole numbers: a model that shares nothing with the one under test."""

import math

import numpy as np
import torch

# Every value is a whole number of 2^-POINT.
POINT = 400
MIN_EXPONENT = {
    torch.float32: -126,
    torch.bfloat16: -126,
    torch.float16: -14,
    torch.float8_e5m2: -14,
    torch.float8_e4m3fn: -6,
}
FRACTION_BITS = {torch.float32: 23, torch.float16: 10}


def whole(x):
    return int(math.ldexp(x, POINT))


def exponent(n, dtype):
    return max(abs(n).bit_length() - 1 - POINT, MIN_EXPONENT[dtype])


def down(n, place):
    return n >> (place + POINT) << (place + POINT)


def toward_zero(n, place):
    return down(n, place) if n >= 0 else -down(-n, place)


def nearest(n, dtype=torch.float32):
    shift = exponent(n, dtype) - FRACTION_BITS[dtype] + POINT
    return (n + (1 << shift - 1) - 1 + (n >> shift & 1)) >> shift << shift


def products(pairs, dtype):
    return [(a * b >> POINT, exponent(a, dtype) + exponent(b, dtype)) for a, b in pairs if a and b]


def nvidia(bits):
    def block(pairs, total, dtype, wide):
        terms = products(pairs, dtype) + [(total, exponent(total, wide))] * (total != 0)
        top = max((place for _, place in terms), default=0)
        exact = sum(toward_zero(term, top - bits) for term, _ in terms)
        return (
            nearest(exact, wide) if wide == torch.float16 else toward_zero(exact, exponent(exact, wide) - min(bits, 23))
        )

    return block


def widened(pairs, total, dtype, wide):
    first = nvidia(25)(pairs[0::4] + pairs[1::4], 0, torch.float16, wide)
    return nearest(total + nvidia(25)(pairs[2::4] + pairs[3::4], first, torch.float16, wide), wide)


def mi200(pairs, total, dtype, wide):
    least = 1 << MIN_EXPONENT[dtype] + POINT
    terms = [nearest(a * b >> POINT) * (min(abs(a), abs(b)) >= least) for a, b in pairs]
    return nearest(total + nearest(nearest(sum(terms[:2])) + nearest(sum(terms[2:]))))


def mi300(groups):
    def block(pairs, total, dtype, wide):
        parts = [part for group in range(groups) if (part := products(pairs[group::groups], dtype))]
        tops = [max(place for _, place in part) for part in parts]
        sums = [sum(toward_zero(term, top - 24) for term, _ in part) for part, top in zip(parts, tops, strict=True)]
        top = max([*tops, exponent(total, wide)])
        total *= groups == 1 or exponent(total, wide) >= top - 25
        return nearest(down(sum(down(part, max(tops) - 24) for part in sums), top - 31) + down(total, top - 24))

    return block


# For each GPU and kind of factor: the products in a block, and how they are added.
UNITS = {
    ("v100", torch.float16): (4, nvidia(23)),
    ("a100", torch.bfloat16): (8, nvidia(24)),
    ("a100", torch.float32): (4, nvidia(24)),
    ("ada", torch.float8_e4m3fn): (16, nvidia(13)),
    ("h100", torch.float16): (16, nvidia(25)),
    ("h100", torch.float32): (8, nvidia(25)),
    ("h100", torch.float8_e4m3fn): (32, nvidia(13)),
    ("h100:mma", torch.float8_e5m2): (32, widened),
    ("b200", torch.float8_e5m2): (32, nvidia(25)),
    ("mi200", torch.float16): (4, mi200),
    ("mi300", torch.bfloat16): (8, mi300(1)),
    ("mi300", torch.float32): (4, mi300(1)),
    ("mi300", torch.float8_e5m2): (16, mi300(2)),
}


def matmul(gpu, a, b, c=None, wide=torch.float32, stretches=()):
    """`a @ b + c`. `stretches` are the lengths after which the total leaves the unit, the longest first."""
    (size, block), dtype = UNITS[gpu, a.dtype], a.dtype

    def add(pairs, total, stretches):
        for first in range(0, len(pairs), stretches[0] if stretches else size):
            if stretches:
                total = nearest(total + add(pairs[first : first + stretches[0]], 0, stretches[1:]))
            else:
                total = block(pairs[first : first + size], total, dtype, wide)
        return total

    def lines(x):
        x = (x.view(torch.int32) & -8192).view(dtype) if dtype == torch.float32 else x
        return [[whole(value) for value in line] for line in x.double().tolist()]

    result, rows, columns = np.zeros((len(a), b.shape[1])), lines(a), lines(b.T)
    for i, j in np.ndindex(result.shape):
        start = 0 if c is None else whole(c[i, j].item())
        result[i, j] = math.ldexp(add(list(zip(rows[i], columns[j], strict=True)), start, stretches), -POINT)
    return torch.from_numpy(result).to(wide)
