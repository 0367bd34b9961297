//! What the p-norm computes for each element.

use fearless_simd::Simd;

use crate::cpu::format::Format;
use crate::cpu::lanes::Lanes;
use crate::cpu::power::Power;
use crate::cpu::sweep::Term;
use crate::cpu::tiles::Join;

/// 1 for each element that is not zero.
#[derive(Clone, Copy)]
pub(super) struct NonZero;

impl Term<1, 0, 1> for NonZero {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], []: [Lanes<S, F>; 0]) -> [Lanes<S, F>; 1] {
        [x.equals(x.constant(0.0)).select(x.constant(0.0), x.constant(1.0))]
    }
}

#[derive(Clone, Copy)]
pub(super) struct Square;

impl Term<1, 0, 1> for Square {
    const IGNORES_ZEROS: bool = true;

    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], []: [Lanes<S, F>; 0]) -> [Lanes<S, F>; 1] {
        [x * x]
    }

    #[inline(always)]
    fn accumulate<S: Simd, F: Format>(
        self,
        [x]: [Lanes<S, F>; 1],
        []: [Lanes<S, F>; 0],
        [sum]: [Lanes<S, F>; 1],
    ) -> [Lanes<S, F>; 1] {
        [x.mul_add(x, sum)]
    }
}

/// `|x|^p` for a small whole `p`.
#[derive(Clone, Copy)]
pub(super) struct WholePower(pub u32);

impl Term<1, 0, 1> for WholePower {
    const IGNORES_ZEROS: bool = true;

    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], []: [Lanes<S, F>; 0]) -> [Lanes<S, F>; 1] {
        [times_power(x.abs(), x.abs(), self.0 - 1)]
    }
}

/// Every intermediate lies between `start` and the result, so none overflows or underflows early.
#[inline(always)]
fn times_power<S: Simd, F: Format>(start: Lanes<S, F>, base: Lanes<S, F>, mut exponent: u32) -> Lanes<S, F> {
    let mut product = start;
    while exponent > 0 {
        (product, exponent) = (product * base, exponent - 1);
    }
    product
}

/// `|x / pivot|^p`, given the split pivot.
#[derive(Clone, Copy)]
pub(super) struct RelativePower(pub Power);

impl Term<1, 2, 1> for RelativePower {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], pivot: [Lanes<S, F>; 2]) -> [Lanes<S, F>; 1] {
        [self.0.of(x.abs(), pivot, [x.constant(1.0), x.constant(-0.0)])]
    }
}

/// The largest `sign * |x|`.
#[derive(Clone, Copy)]
pub(super) struct Extreme {
    pub sign: f64,
}

impl Term<1, 0, 1> for Extreme {
    const JOIN: Join = Join::Largest;

    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], []: [Lanes<S, F>; 0]) -> [Lanes<S, F>; 1] {
        [x.abs() * x.constant(self.sign)]
    }
}

/// 1 for each element that attains the given infinity norm.
#[derive(Clone, Copy)]
pub(super) struct Tie;

impl Term<1, 1, 1> for Tie {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], [norm]: [Lanes<S, F>; 1]) -> [Lanes<S, F>; 1] {
        [x.abs().equals(norm).or(x.is_nan()).select(x.constant(1.0), x.constant(0.0))]
    }
}

/// The gradient of an infinity norm, given the norm and the share of each tie.
#[derive(Clone, Copy)]
pub(super) struct TieGradient;

impl Term<1, 2, 1> for TieGradient {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], [norm, share]: [Lanes<S, F>; 2]) -> [Lanes<S, F>; 1] {
        [x.sign() * (share * Tie.apply([x], [norm])[0])]
    }
}

/// The gradient of the 1-norm.
#[derive(Clone, Copy)]
pub(super) struct SignTimes;

impl Term<1, 1, 1> for SignTimes {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], [grad]: [Lanes<S, F>; 1]) -> [Lanes<S, F>; 1] {
        [x.sign() * grad]
    }
}

/// `sgn(x) * |x|^(p - 1) * factor` for a small whole `p` of 2 or more.
#[derive(Clone, Copy)]
pub(super) struct WholePowerGradient(pub u32);

impl Term<1, 1, 1> for WholePowerGradient {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], [factor]: [Lanes<S, F>; 1]) -> [Lanes<S, F>; 1] {
        [times_power(x * factor, x.abs(), self.0 - 2)]
    }
}

/// `sgn(x) * |x / pivot|^(p - 1) * factor`, given the split pivot and the split factor.
#[derive(Clone, Copy)]
pub(super) struct PowerGradient(pub Power);

impl Term<1, 4, 1> for PowerGradient {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], split: [Lanes<S, F>; 4]) -> [Lanes<S, F>; 1] {
        [self.0.of(x.abs(), [split[0], split[1]], [split[2], split[3]]).negated_by(x)]
    }
}
