"""The table of ATen operators that have a rule of their own. The rest go through decompositions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lastbit._native import Term

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

# By operator name, or by "name.overload". A rule takes the schema's arguments by name, with `x` for
# the first and terms for tensors; `dtypes` has their dtypes, `out` is the view of the first of the
# `results`, `view` that of `x`, and `f` the builder. It returns a term per result, in any shape of the right
# size, or NotImplemented to ask for the decomposition.
RULES: dict[str, Rule] = {}


# The same for operators that meet a complex number. They get and give pairs of terms for complex tensors.
COMPLEX_RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def axis_of(x: Term, dim: int) -> int:
    return dim % max(len(x.shape), 1)


def axes_of(x: Term, dim: int | Sequence[int] | None) -> list[int]:
    """No axes means all of them."""
    dims = [dim] if isinstance(dim, int) else dim
    return sorted(axis_of(x, dim) for dim in dims) if dims and x.shape else list(range(len(x.shape)))


def with_an_axis(x: Term) -> Term:
    return x if x.shape else x.reshape([1])


def along(x: Term, axis: int, rank: int) -> Term:
    """A vector, shaped to broadcast along one axis."""
    return x.reshape([*x.shape, *[1] * (rank - axis - 1)])
