"""An assertion as a function of the kernel's result: what it would say to other results."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lastbit._audit import measures
from lastbit._audit.assertions import Assertion, Closeness, Condition
from lastbit._audit.readings import COMPARISONS, Expression, Numbers
from lastbit._audit.replay import Program, contents, seen_through, tensor_of
from lastbit._audit.statements import Role
from lastbit._audit.tape import Ref, Step, Value, same_layout

WIDE = {own: torch.float64 for own in vars(torch).values() if isinstance(own, torch.dtype) and own.is_floating_point}
MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


class Known(NamedTuple):
    closeness: Closeness
    expected: torch.Tensor
    # The relative tolerance is of the kernel's result.
    is_swapped: bool

    def passes(self, result: torch.Tensor) -> bool:
        first, second = (self.expected, result) if self.is_swapped else (result, self.expected)
        return bool(torch.isclose(first, second, self.closeness.rtol, self.closeness.atol, equal_nan=True).all())


class Response(NamedTuple):
    """What a helper makes of one result."""

    outcomes: list[bool]
    # The two sides of the deciding comparison: numbers, or a tensor's elements.
    sides: tuple[torch.Tensor, torch.Tensor] | None


class Helper:
    """Repeats a project's own measure in float64, with its comparisons."""

    def __init__(self, conditions: Sequence[Condition], got: Ref, expected: Ref) -> None:
        self.conditions, self.got = conditions, got
        self.expected = wide(tensor_of(expected))
        self.reads = {
            ref: x for own in conditions for side in (own.left, own.right) if side for ref, x in side.reads.items()
        }
        # The last that is required decides; without one, the first.
        required = [nth for nth, own in enumerate(conditions) if own.role is Role.REQUIRED]
        self.main = required[-1] if required else 0
        main, since = conditions[self.main], max(got.value.time, expected.value.time)
        behind = measures.steps_behind(ref.value for side in (main.left, main.right) if side for ref in side.reads)
        self.is_cosine = got.count > 1 and not any(
            step.name in measures.DIFFERENCES and measures.pair_in(step) for step in behind
        )
        inner = (step for step in behind if step.name in measures.ORDERS and step.time >= since)
        # A comparison of each element with its tolerance.
        self.inner = next((step for step in inner if step.results[0] and step.results[0].count == got.count), None)
        refs = [*self.reads, *(measures.operands(self.inner) if self.inner else ())]

        def maker(value: Value) -> Step | None:
            is_later = value.time > since or (value.step is not None and value.step.reads == [got.value])
            return value.step if is_later and value not in (got.value, expected.value) else None

        self.program = Program.of(refs, maker)
        self.leaves = {leaf: wide(contents(leaf)) for leaf in self.program.leaves}
        self.perfect = self.read(self.expected)
        if self.inner is None and any(side.isnan() for side in self.perfect.sides or ()):
            # It divides by the error.
            self.perfect = self.read(self.expected * (1 + 1e-14))

    def read(self, result: torch.Tensor) -> Response:
        value, view = self.got.value, self.got.view
        if same_layout(view, value.cover) and measures.is_row_major(view):
            whole = result.reshape(view.shape).contiguous()
        else:
            whole = self.leaves[value].clone()
            seen_through(view, value.cover, whole).copy_(result.reshape(view.shape))
        outputs = self.program.run(self.leaves | {value: whole}, WIDE, "cpu")
        numbers = {ref: x.item() for ref, x in zip(self.reads, outputs, strict=False)}
        pairs = [(evaluated(own.left, numbers), evaluated(own.right, numbers)) for own in self.conditions]
        outcomes = [
            getattr(operator, own.order)(*pair) if own.order else bool(pair[0])
            for own, pair in zip(self.conditions, pairs, strict=True)
        ]
        if self.inner is not None:
            tensors = iter(outputs[len(self.reads) :])
            left, right = (
                next(tensors) if isinstance(x, Ref) else torch.tensor(float(x), dtype=torch.float64)
                for x in self.inner.args
            )
            return Response(outcomes, (left, right))
        left, right = torch.tensor(pairs[self.main], dtype=torch.float64)
        return Response(outcomes, (left, right) if self.conditions[self.main].order in MIRRORED else None)

    def verdict_on(self, outcomes: Sequence[bool]) -> bool | None:
        """None where the helper would take a path that was not seen."""
        close = [a == b for a, b in zip(outcomes, self.perfect.outcomes, strict=True)]
        roles = [own.role for own in self.conditions]
        shortcuts = (nth for nth, role in enumerate(roles) if role is Role.SHORTCUT and any(self.changes[nth]))
        if any(close[nth] for nth in shortcuts):
            return True
        if Role.REQUIRED in roles:
            return all(is_close for is_close, role in zip(close, roles, strict=True) if role is Role.REQUIRED)
        seen = [own.outcome == perfect for own, perfect in zip(self.conditions, self.perfect.outcomes, strict=True)]
        return (True in seen and close[seen.index(True)]) or None

    def passes(self, result: torch.Tensor) -> bool | None:
        return self.verdict_on(self.read(result).outcomes)

    @functools.cached_property
    def changes(self) -> list[list[bool]]:
        """For each comparison, whether it changes with a result that is far too large, and far too small."""
        expected, outcomes = self.expected, self.perfect.outcomes
        if not expected.is_floating_point():
            others = [~expected]
        elif self.is_cosine:
            others = [-expected]
        else:
            far = 100 * (1 + expected.abs())
            others = [expected + far, expected - far]
        responses = [self.read(other).outcomes for other in others]
        return [[own[nth] != outcome for own in responses] for nth, outcome in enumerate(outcomes)]

    @property
    def is_two_sided(self) -> bool:
        return any(map(all, self.changes))

    def tests_closeness(self) -> bool:
        """`(a - b).max() < 1e-5` is meant to, if the two are close. `(a - b >= 0).all()` is not."""
        if self.is_two_sided or not any(map(any, self.changes)):
            return self.is_two_sided
        expected, got = self.expected, wide(tensor_of(self.got)).reshape(self.expected.shape)
        has_room = all(self.passes(expected + sign * 1e-12 * (1 + expected.abs())) for sign in (1, -1))
        return has_room and bool((got - expected).norm() < 0.1 * expected.norm())

    @property
    def held(self) -> bool:
        return bool(self.verdict_on([own.outcome for own in self.conditions]))

    @property
    def is_complete(self) -> bool:
        """Whether the comparison that can fail the test was seen."""
        return self.conditions[self.main].role is Role.REQUIRED

    @functools.cached_property
    def error_side(self) -> int | None:
        """Which side of the deciding comparison is zero for a perfect result."""
        sides = self.perfect.sides or ()
        return next((nth for nth, side in enumerate(sides) if not side.nan_to_num(0, 1, 1).any()), None)

    def usage(self, result: torch.Tensor) -> float:
        """The largest share of its limit that an error takes. It needs an `error_side`."""
        sides, side = self.read(result).sides, self.error_side
        assert sides is not None and side is not None
        return float((sides[side] / sides[1 - side]).nan_to_num(0, math.inf).max())

    def limit(self) -> tuple[int, str, float] | None:
        """For a number that is compared with a constant: its side, how it must compare, and the constant."""
        main, sides = self.conditions[self.main], self.perfect.sides
        if self.inner is not None or sides is None or main.order is None or main.right is None:
            return None
        if main.left.reads and main.right.reads:
            return None
        side = 0 if main.left.reads else 1
        order = MIRRORED[main.order] if side else main.order
        order = order if self.perfect.outcomes[self.main] else NEGATED[order]
        return side, COMPARISONS[order], float(sides[1 - side])


def criterion_of(assertion: Assertion, got: Ref, expected: Ref) -> Known | Helper:
    if assertion.closeness is None:
        return Helper(assertion.conditions, got, expected)
    values = tensor_of(expected).cpu()
    is_swapped = assertion.pair is not None and got is assertion.pair[1]
    return Known(assertion.closeness, values.to(torch.complex128 if values.is_complex() else torch.float64), is_swapped)


def wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", WIDE.get(tensor.dtype, tensor.dtype))


def evaluated(expression: Expression | None, numbers: Numbers) -> float:
    try:
        return math.nan if expression is None else expression.evaluate(numbers)
    except (ArithmeticError, ValueError):
        return math.nan
