//! Arithmetic on pairs of floats, which have about twice the digits.

use super::steps::fma;
use crate::formula::real::Term;

/// A value and what its rounding has left out.
#[derive(Clone, Copy)]
pub(super) struct Pair<'a>(pub Term<'a>, pub Term<'a>);

pub(super) fn single<'a>(x: impl Into<Term<'a>>) -> Pair<'a> {
    Pair(x.into(), 0.0.into())
}

impl<'a> Pair<'a> {
    pub fn value(self) -> Term<'a> {
        self.0 + self.1
    }

    pub fn each(self, change: impl Fn(Term<'a>) -> Term<'a>) -> Self {
        Self(change(self.0), change(self.1))
    }

    /// Dekker's sum, for an addend that is no larger.
    pub fn plus_smaller(self, other: Self) -> Self {
        let sum = self.0 + other.0;
        Self(sum, self.0 - sum + other.0 + self.1 + other.1)
    }

    /// Knuth's sum.
    pub fn plus(self, other: Self) -> Self {
        let sum = self.0 + other.0;
        let taken = sum - self.0;
        Self(sum, (self.0 - (sum - taken)) + (other.0 - taken) + (self.1 + other.1))
    }

    pub fn times_single(self, other: Term<'a>) -> Self {
        let product = self.0 * other;
        Self(product, fma(other, self.1, fma(other, self.0, -product)))
    }

    pub fn times(self, other: Self) -> Self {
        let Self(product, rest) = self.times_single(other.0);
        Self(product, fma(self.0, other.1, rest))
    }

    pub fn squared(self) -> Self {
        let square = self.0 * self.0;
        Self(square, fma(self.0 + self.0, self.1, fma(self.0, self.0, -square)))
    }

    /// The rounded reciprocal, and its relative error.
    pub fn rough_reciprocal(self) -> [Term<'a>; 2] {
        let inverse = 1.0 / self.0;
        [inverse, fma(-inverse, self.1, fma(-inverse, self.0, 1.0))]
    }

    pub fn reciprocal(self) -> Self {
        let [inverse, error] = self.rough_reciprocal();
        Self(inverse, inverse * error)
    }

    pub fn over(self, other: Self) -> Self {
        let [inverse, error] = other.rough_reciprocal();
        let Self(quotient, rest) = self.times_single(inverse);
        Self(quotient, fma(quotient, error, rest))
    }
}
