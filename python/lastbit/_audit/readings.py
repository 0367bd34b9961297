"""Numbers that remember which tensors they were read from, so that `error / base < 0.01` can be worked out again."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

from lastbit._audit.tape import Ref

Numbers = Mapping[Ref, float]
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
# A running total of many readings is not followed.
MAX_STEPS = 64


class Expression(NamedTuple):
    # The one-element tensors that it is made from, and what they held.
    reads: Numbers
    evaluate: Callable[[Numbers], float]
    steps: int = 0

    @classmethod
    def of_tensor(cls, ref: Ref, number: float) -> Expression:
        return cls({ref: number}, lambda numbers: numbers[ref])

    @classmethod
    def of(cls, number: Any) -> Expression:
        return number.expression if isinstance(number, Reading) else cls({}, lambda _: number)


# It gets a comparison's name, its two sides, its outcome, and the frame that made it.
Listener = Callable[[str, Expression, Expression, bool, FrameType], None]


class Reading:
    expression: Expression
    listener: Listener

    def __reduce__(self) -> Any:
        return type(plain(self)), (plain(self),)


class Float(Reading, float):
    pass


class Integer(Reading, int):
    pass


def plain(number: Any) -> Any:
    if not isinstance(number, Reading):
        return number
    return float.__float__(number) if isinstance(number, float) else int.__int__(number)  # type: ignore[arg-type]


def reading(number: Any, expression: Expression, listener: Listener) -> Any:
    if type(number) not in (int, float) or expression.steps > MAX_STEPS:
        return number
    own = Float(number) if isinstance(number, float) else Integer(number)
    own.expression, own.listener = expression, listener
    return own


def applied(function: Callable[..., Any], *operands: Any) -> Any:
    """One of the operands is a reading."""
    parts = [Expression.of(operand) for operand in operands]
    expression = Expression(
        {ref: number for part in parts for ref, number in part.reads.items()},
        lambda numbers: function(*(part.evaluate(numbers) for part in parts)),
        1 + sum(part.steps for part in parts),
    )
    listener = next(operand.listener for operand in operands if isinstance(operand, Reading))
    return reading(function(*map(plain, operands)), expression, listener)


def arithmetic(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        operands = operands[::-1] if is_reflected else operands
        is_followed = all(isinstance(operand, (int, float)) for operand in operands)
        return applied(function, *operands) if is_followed else function(*map(plain, operands))

    return method


def comparison(name: str) -> Callable[[Reading, Any], Any]:
    def method(self: Reading, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        outcome = getattr(operator, name)(plain(self), plain(other))
        self.listener(name, self.expression, Expression.of(other), bool(outcome), sys._getframe(1))
        return outcome

    return method


for kind, base in ((Float, float), (Integer, int)):
    kind.__name__ = base.__name__
    for name in ("add", "sub", "mul", "truediv", "pow"):
        setattr(kind, f"__{name}__", arithmetic(getattr(operator, name)))
        setattr(kind, f"__r{name}__", arithmetic(getattr(operator, name), is_reflected=True))
    for name in ("abs", "neg"):
        setattr(kind, f"__{name}__", arithmetic(getattr(operator, name)))
    kind.__round__ = arithmetic(round)  # type: ignore[method-assign]
    for name in COMPARISONS:
        setattr(kind, f"__{name}__", comparison(name))
