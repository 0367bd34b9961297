"""A complex term as a pair of real ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lastbit._native import Builder, Term


@dataclass(frozen=True)
class Pair:
    re: Term
    # None is an exact zero, which costs no arithmetic.
    im: Term | None = None

    @property
    def builder(self) -> Builder:
        return self.re.builder

    @property
    def shape(self) -> tuple[int, ...]:
        return self.re.shape

    @property
    def imag(self) -> Term:
        return self.builder.constant(0, self.shape, False) if self.im is None else self.im

    def each(self, change: Callable[[Term], Term]) -> Pair:
        """For what is linear, and has no constant term."""
        return Pair(change(self.re), None if self.im is None else change(self.im))

    def like(self, other: Any) -> Pair:
        return pair_of(self.builder, other)

    def conj(self) -> Pair:
        return Pair(self.re, None if self.im is None else -self.im)

    def turned(self) -> Pair:
        """Times i."""
        return Pair(-self.imag, self.re)

    def __neg__(self) -> Pair:
        return self.each(Term.__neg__)

    def __add__(self, other: Any) -> Pair:
        other = self.like(other)
        re = self.re + other.re
        parts = [im for im in (self.im, other.im) if im is not None]
        return Pair(re, sum(parts[1:], parts[0]).expand(re.shape) if parts else None)

    def __sub__(self, other: Any) -> Pair:
        return self + -self.like(other)

    def __rsub__(self, other: Any) -> Pair:
        return (-self).__add__(other)

    def product(self, other: Pair, times: Callable[[Term, Term], Term]) -> Pair:
        if other.im is None:
            return self.each(lambda part: times(part, other.re))
        if self.im is None:
            return other.each(lambda part: times(self.re, part))
        re = times(self.re, other.re) - times(self.im, other.im)
        return Pair(re, times(self.re, other.im) + times(self.im, other.re))

    def __mul__(self, other: Any) -> Pair:
        return self.product(self.like(other), Term.__mul__)

    def __matmul__(self, other: Pair) -> Pair:
        return self.product(other, Term.__matmul__)

    def __truediv__(self, other: Any) -> Pair:
        other = self.like(other)
        if other.im is None:
            return self.each(lambda part: part / other.re)
        size = other.abs()
        return self.product(other.conj() / size, Term.__mul__).each(lambda part: part / size)

    def __rtruediv__(self, other: Any) -> Pair:
        return self.like(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def abs(self) -> Term:
        f = self.builder
        return f.map("abs", self.re) if self.im is None else f.map("hypot", self.re, self.im)

    def angle(self) -> Term:
        return self.builder.map("atan2", self.imag, self.re)

    def is_zero(self) -> Term:
        return self.re.equal(0) * self.imag.equal(0)

    def where(self, condition: Term, other: Any) -> Pair:
        """This where the condition holds, and elsewhere the other."""
        other = self.like(other)
        return Pair(condition.choose(self.re, other.re), condition.choose(self.imag, other.imag))

    def stacked(self) -> Term:
        """The parts along a last axis."""
        return self.builder.concat([x.reshape([*self.shape, 1]) for x in (self.re, self.imag)], len(self.shape))

    @classmethod
    def unstacked(cls, parts: Term) -> Pair:
        """From a last axis of two parts, or of the real part alone."""
        *shape, count = parts.shape
        return cls(*(parts.slice(len(shape), nth, 1, 1).reshape(shape) for nth in range(count)))

    def rounded_with(self, size: Term, roundings: float) -> Pair:
        """With the error of so many roundings of `size` in each part."""
        f = self.builder
        finite = f.map("settled", f.map("lt", size, math.inf).choose(size, 0))
        return Pair(*(f.map("doubted", part, finite * roundings) for part in (self.re, self.imag)))


def pair_of(f: Builder, value: Any) -> Pair:
    if isinstance(value, Pair):
        return value
    if isinstance(value, Term):
        return Pair(value.convert("int64", "float64") if value.is_integer else value)
    return Pair(f.constant(value.real, [], False), f.constant(value.imag, [], False) if value.imag else None)
