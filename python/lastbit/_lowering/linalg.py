"""Rules for solves and factorizations, real or complex. The core knows their properties and their errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from lastbit._lowering.pairs import Pair, pair_of
from lastbit._lowering.table import COMPLEX_RULES, RULES, Rule
from lastbit._lowering.trace import Unsupported, View, each
from lastbit._native import Builder, Term

AnyRule = TypeVar("AnyRule", bound=Rule)


def of_nothing(f: Builder, function: Rule) -> list[Term]:
    """The results for empty matrices that are not zeros."""
    return [f.constant(1, [], False)] if function in (determinant, slogdet) else []


def matrices(*names: str) -> Callable[[AnyRule], AnyRule]:
    """Registers a rule that gets each float tensor as a pair."""

    def register(function: AnyRule) -> AnyRule:
        def lower(f: Builder, results: Sequence[View | None], view: View, **given: Any) -> list[Any]:
            as_pairs = {key: each(Term, lambda x: x if x.is_integer else Pair(x), x) for key, x in given.items()}
            has_matrix = 0 not in given["x"].shape and any(view and math.prod(view.shape) for view in results)
            found = function(f=f, results=results, view=view, **as_pairs) if has_matrix else of_nothing(f, function)
            # What is left is empty, or LAPACK's report that all went well.
            padded = zip(results, [*found, *[None] * len(results)], strict=False)
            return [
                x if view and x is not None and 0 not in view.shape else f.constant(0, [], True) for view, x in padded
            ]

        lower.__module__ = __name__
        for table in (RULES, COMPLEX_RULES):
            table.update(dict.fromkeys(names, lower))
        return function

    return register


def factors(kind: str, a: Pair) -> list[Pair]:
    *batch, rows, columns = a.shape
    parts = a.re.reshape([*a.shape, 1]) if a.im is None else a.stacked()
    results = parts.reshape([math.prod(batch), rows, columns, parts.shape[-1]]).factorize(kind)
    return [Pair.unstacked(x.reshape([*batch, *x.shape[1:]])) for x in results]


def transposed(a: Pair) -> Pair:
    return a.each(lambda part: part.swap_axes(len(a.shape) - 2, len(a.shape) - 1))


def adjoint(a: Pair) -> Pair:
    return transposed(a).conj()


def offsets(a: Pair) -> Term:
    """How far each element lies above the diagonal."""
    return a.builder.positions([a.shape[-1]]) - a.builder.positions([a.shape[-2], 1])


def identity(a: Pair) -> Pair:
    return pair_of(a.builder, offsets(a).equal(0))


def triangle(a: Pair, upper: bool, unit: bool = False) -> Pair:
    f, places = a.builder, offsets(a) if upper else -offsets(a)
    kept = a.each(lambda part: f.map("le", int(unit), places).choose(part, 0))
    return Pair(places.equal(0).choose(1, kept.re), kept.im) if unit else kept


def solved(a: Pair, b: Pair, left: bool = True) -> Pair:
    """`X` of `A X = B`, or of `X A = B`."""
    if not left:
        return transposed(solved(transposed(a), transposed(b)))
    f, batch = a.builder, torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def joined(first: Term, second: Term) -> Term:
        return f.concat([part.expand([*batch, *part.shape[-2:]]) for part in (first, second)], len(batch) + 1)

    return factors("solve", Pair(joined(a.re, b.re), None if a.im is b.im is None else joined(a.imag, b.imag)))[0]


def corner(a: Pair, rows: int, columns: int) -> Pair:
    return a.each(lambda part: part.slice(len(a.shape) - 2, 0, 1, rows).slice(len(a.shape) - 1, 0, 1, columns))


def permutation(pivots: Term, rows: int) -> Pair:
    f, (*batch, count) = pivots.builder, pivots.shape
    unmoved = (f.positions([rows - count]) + (count + 1)).expand([*batch, rows - count])
    exchanges = f.concat([pivots, unmoved], len(batch)) if rows > count else pivots
    return factors("permutation", Pair(exchanges.reshape([*batch, 1, rows])))[0]


def unpacked(packed: Pair) -> list[Pair]:
    (rows, columns), count = packed.shape[-2:], min(packed.shape[-2:])
    return [triangle(corner(packed, rows, count), False, unit=True), triangle(corner(packed, count, columns), True)]


@matrices("linalg_lu_factor_ex")
def lu_factor(x: Pair, pivot: bool = True, **_: Any) -> list[Any]:
    if not pivot:
        raise Unsupported("LU without pivoting has no formula")
    packed, pivots = factors("packed_lu", x)
    return [packed, x.builder.map("round", pivots.re)]


@matrices("linalg_lu")
def lu(x: Pair, pivot: bool, **_: Any) -> list[Pair]:
    if not pivot:
        raise Unsupported("LU without pivoting has no formula")
    return factors("lu", x)


@matrices("lu_unpack")
def lu_unpack(x: Pair, LU_pivots: Term, unpack_pivots: bool, **_: Any) -> list[Any]:
    return [permutation(LU_pivots, x.shape[-2]) if unpack_pivots else None, *unpacked(x)]


@matrices("linalg_lu_solve")
def lu_solve(x: Pair, pivots: Term, B: Pair, left: bool, **given: Any) -> list[Pair]:
    lower, upper = unpacked(x)
    a = permutation(pivots, x.shape[-2]) @ (lower @ upper)
    return [solved(adjoint(a) if given["adjoint"] else a, B, left)]


@matrices("_linalg_solve_ex")
def solve(x: Pair, B: Pair, left: bool, **_: Any) -> list[Any]:
    is_vector = len(B.shape) == 1 or B.shape == x.shape[:-1]
    b = B.each(lambda part: part.reshape([*B.shape, 1])) if is_vector else B
    return [solved(x, b, left), *lu_factor(x)]


@matrices("linalg_inv_ex")
def inverse(x: Pair, **_: Any) -> list[Pair]:
    return [solved(x, identity(x))]


@matrices("linalg_solve_triangular")
def solve_triangular(x: Pair, B: Pair, upper: bool, left: bool, unitriangular: bool, **_: Any) -> list[Pair]:
    return [solved(triangle(x, upper, unitriangular), B, left)]


@matrices("triangular_solve")
def triangular_solve(x: Pair, A: Pair, upper: bool, transpose: bool, unitriangular: bool, **_: Any) -> list[Pair]:
    a = triangle(A, upper, unitriangular)
    return [solved(transposed(a) if transpose else a, x), A]


def saved_lu(x: Pair, view: View) -> list[Any]:
    """What a determinant keeps for its gradient: of a real row-major matrix, PyTorch factors the transpose."""
    is_turned = (
        not view.dtype.is_complex and torch.empty_strided(view.shape, view.strides, device="meta").is_contiguous()
    )
    return lu_factor(transposed(x) if is_turned else x)


@matrices("_linalg_det")
def determinant(x: Pair, view: View, **_: Any) -> list[Any]:
    return [factors("determinant", x)[0], *saved_lu(x, view)]


@matrices("_linalg_slogdet")
def slogdet(x: Pair, view: View, **_: Any) -> list[Any]:
    return [*factors("determinant", x)[1:], *saved_lu(x, view)]


@matrices("linalg_cholesky_ex", "cholesky")
def cholesky(x: Pair, upper: bool, **_: Any) -> list[Pair]:
    return [adjoint(factors("cholesky", adjoint(x))[0])] if upper else factors("cholesky", x)


@matrices("cholesky_solve")
def cholesky_solve(x: Pair, input2: Pair, upper: bool, **_: Any) -> list[Pair]:
    lower = triangle(adjoint(input2) if upper else input2, False)
    return [solved(adjoint(lower), solved(lower, x))]


@matrices("cholesky_inverse")
def cholesky_inverse(x: Pair, upper: bool, **_: Any) -> list[Pair]:
    return cholesky_solve(identity(x), x, upper)


@matrices("linalg_qr")
def qr(x: Pair, mode: str, **_: Any) -> list[Pair]:
    return factors("full_qr" if mode == "complete" else "qr", x)


@matrices("_linalg_eigh")
def eigh(x: Pair, UPLO: str, **_: Any) -> list[Pair]:
    return factors("eigh", adjoint(x) if UPLO.upper() == "U" else x)


@matrices("linalg_eig", "linalg_eigvals", "_linalg_eigvals")
def eig(x: Pair, **_: Any) -> list[Pair]:
    return factors("eig", x)


@matrices("_linalg_svd")
def svd(x: Pair, full_matrices: bool, compute_uv: bool, **_: Any) -> list[Pair]:
    return factors("full_svd" if full_matrices and compute_uv else "svd", x)
