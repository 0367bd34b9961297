"""Finds the two tensors behind a number such as a largest difference, a ratio of norms or a cosine."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from lastbit._audit.tape import Ref, Step, Value, same_layout, size_of
from lastbit._lowering.trace import View

Pair = tuple[Ref, Ref]

# The calls in which two tensors meet, from the surest sign of a comparison to the least sure.
DIFFERENCES = frozenset({"sub", "sub_", "rsub", "mse_loss", "dist"})
EQUALITIES = frozenset({"eq", "ne"})
PRODUCTS = frozenset({"mul", "dot", "vdot", "mm", "bmm", "Remeasuring"})
ORDERS = frozenset({"lt", "le", "gt", "ge"})
# What may lie between the meeting and the number.
BETWEEN = frozenset().union(
    DIFFERENCES | EQUALITIES | PRODUCTS | ORDERS,
    ("_to_copy", "clone", "abs", "pow", "sqrt", "rsqrt", "reciprocal", "neg", "add", "div", "log", "log2", "log10"),
    ("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "where", "masked_fill", "nan_to_num"),
    ("sum", "nansum", "mean", "max", "min", "amax", "amin", "median", "std", "var", "norm", "linalg_vector_norm"),
    ("count_nonzero", "any", "all", "index", "masked_select"),
    (f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("or", "and", "not", "xor")),
)
MAX_BETWEEN = 48


def is_row_major(view: View) -> bool:
    packed = (math.prod(view.shape[axis + 1 :]) for axis in range(len(view.shape)))
    return same_layout(view, view._replace(strides=tuple(packed)))


def operands(step: Step) -> list[Ref]:
    return [x for x in step.args if isinstance(x, Ref)]


def peeled(ref: Ref, past_calls: bool = False) -> Ref:
    """The tensor before it was widened, moved to another device or packed. Its elements keep their order.

    A call that returned the copy may have changed it unseen.
    """
    while (
        (step := ref.value.step) is not None
        and (past_calls or not ref.value.calls)
        and step.name in ("_to_copy", "clone")
    ):
        source, cover = step.args[0], ref.value.cover
        is_whole = ref.count * ref.view.dtype.itemsize == size_of(ref.value) and ref.view.dtype == cover.dtype
        is_in_order = same_layout(ref.view, cover) or (is_row_major(ref.view) and is_row_major(cover))
        if step.is_opaque or not (isinstance(source, Ref) and is_whole and is_in_order):
            break
        before, after = source.view.dtype, cover.dtype
        if before != after and not (after.is_floating_point and after.itemsize > before.itemsize):
            break
        ref = source
    return ref


def unnormalised(ref: Ref, line: str | None) -> Ref:
    """A cosine divides each side by its norm first."""
    step = ref.value.step
    is_division = step is not None and step.name == "div" and step.origin.source == line and len(operands(step)) == 2
    return step.args[0] if step is not None and is_division and step.args[0].count == ref.count else ref


def pair_in(step: Step) -> Pair | None:
    if len(refs := operands(step)) != 2 or refs[0].count != refs[1].count or not refs[0].count:
        return None
    if step.name in PRODUCTS:
        if refs[0].count == 1 or not refs[0].view.dtype.is_floating_point:
            return None
        refs = [unnormalised(ref, step.origin.source) for ref in refs]
    a, b = map(peeled, refs)
    is_same = a.value is b.value and a.view.storage == b.view.storage and a.view.offset == b.view.offset
    return None if is_same and step.name not in DIFFERENCES else (a, b)


def is_error(ref: Ref) -> bool:
    step = ref.value.step
    source = step.args[0].value.step if step is not None and step.name == "abs" else None
    return source is not None and source.name in DIFFERENCES


def steps_behind(values: Iterable[Value]) -> list[Step]:
    """The latest first. A difference ends a path."""
    pending, found = {value.step for value in values}, list[Step]()
    while len(found) < MAX_BETWEEN and (steps := [step for step in pending if step is not None]):
        pending.remove(step := max(steps, key=lambda step: step.time))
        if step.name.removesuffix("_") not in BETWEEN or step.is_opaque:
            continue
        refs = operands(step)
        is_meeting = step.name in DIFFERENCES and pair_in(step) is not None and not any(map(is_error, refs))
        # `x != x` is how PyTorch asks for NaN.
        is_test_of_one = step.name in EQUALITIES and len(refs) == 2 and pair_in(step) is None
        found += [step] if is_meeting or step.name not in DIFFERENCES else []
        pending |= set() if is_meeting or is_test_of_one else {value.step for value in step.reads}
    return found


def is_kernels(ref: Ref) -> bool:
    """Whether a call returned it that got no two tensors to compare."""
    sizes = ([size_of(own) // own.cover.dtype.itemsize for own in call.reads] for call in ref.value.calls)
    return any(len(set(own)) == len(own) for own in sizes)


def pair_behind(refs: Iterable[Ref]) -> tuple[Pair, bool] | None:
    """Also whether they meet in a difference."""
    steps = steps_behind(ref.value for ref in refs)
    last = next((step for step in steps if step.name in DIFFERENCES | EQUALITIES | PRODUCTS and pair_in(step)), None)
    if last is None:
        return None
    # Products that are compared one by one, or that a kernel returns, are no cosine.
    later = (ref for step in steps if step.time >= last.time for ref in step.results if ref and ref.count > 1)
    if last.name in PRODUCTS and any(ref.view.dtype == torch.bool or is_kernels(ref) for ref in later):
        return None
    # A difference that comes before a product belongs to one of the two sides.
    meeting = last if last.name in PRODUCTS else next((step for step in steps if step.name in DIFFERENCES), last)
    pair = pair_in(meeting)
    return pair and (pair, meeting.name not in PRODUCTS)


def pair_among(numbers: Sequence[Ref]) -> tuple[Pair, bool] | None:
    """For the one-element tensors that Python has made one number of."""
    found = [own for ref in numbers if (own := pair_behind([ref])) is not None]
    differences = [own for own in found if own[1]]
    if len(numbers) == 2 and len(differences) != 1 and all(ref.view.dtype.is_floating_point for ref in numbers):
        return (peeled(numbers[0]), peeled(numbers[1])), False
    return next(iter(differences or found), None)
