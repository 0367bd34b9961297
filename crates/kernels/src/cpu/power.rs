//! `(x / pivot)^q * factor` on vectors, with no intermediate that can overflow or underflow.
//!
//! The pivot and the factor come as a mantissa and an exponent. With `x / pivot = r * 2^e` and `r` within
//! `√2` of 1, the result is `2^(q * e + q * log2(r))`. The product `q * e` is formed exactly, so the error
//! is about `2 + |q|` roundings of the wide type, however large or small `x` is.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2};

use fearless_simd::Simd;

use super::format::Format;
use super::lanes::{Lanes, Real, two_to};

/// `log2((1 + s) / (1 - s)) / s` as a series in `s^2`.
const LOG2_SERIES: [f64; 10] = {
    let (mut series, mut k) = ([0.0; 10], 0);
    while k < series.len() {
        series[k] = 2.0 / (LN_2 * (2 * k + 1) as f64);
        k += 1;
    }
    series
};

/// `2^f` as a series in `f`.
const EXP2_SERIES: [f64; 14] = {
    let (mut series, mut k) = ([1.0; 14], 1);
    while k < series.len() {
        series[k] = series[k - 1] * LN_2 / k as f64;
        k += 1;
    }
    series
};

/// Raises magnitudes to a fixed exponent.
#[derive(Clone, Copy)]
pub(super) struct Power {
    exponent: f64,
    /// The exponent cut short, so that its product with a binary exponent is exact.
    head: f64,
    at_zero: f64,
    at_infinity: f64,
}

impl Power {
    pub fn new<F: Format>(exponent: f64) -> Self {
        // Beyond this every ratio but 1 saturates, and `q * e` could overflow.
        let exponent = exponent.clamp(-two_to(100), two_to(100));
        let head_bits = F::Wide::FRACTION_BITS - 12;
        let head = f64::from_bits(exponent.to_bits() & u64::MAX << (52 - head_bits));
        let (at_zero, at_infinity) = if exponent < 0.0 { (f64::INFINITY, 0.0) } else { (0.0, f64::INFINITY) };
        Self { exponent, head, at_zero, at_infinity }
    }

    /// Gives 0 at 0, whatever the exponent's sign.
    pub fn masking_zero(self) -> Self {
        Self { at_zero: 0.0, ..self }
    }

    /// `(magnitude / pivot)^q * factor`. The last two are as [`split`] gives them, and the pivot is positive.
    #[inline(always)]
    pub fn of<S: Simd, F: Format>(
        self,
        magnitude: Lanes<S, F>,
        pivot: [Lanes<S, F>; 2],
        factor: [Lanes<S, F>; 2],
    ) -> Lanes<S, F> {
        let x = magnitude;
        // With |s| < 0.172 and |f| <= 0.5, these lengths leave an error of 1e-8, 3e-10 and 3e-17.
        let (log_terms, exp_terms) = match size_of::<F::Stored>() {
            2 => (5, 8),
            4 => (6, 9),
            _ => (10, 14),
        };

        let (mantissa, exponent) = split_from(x, pivot[0] * x.constant(FRAC_1_SQRT_2));
        let s = (mantissa - pivot[0]) / (mantissa + pivot[0]);
        let octaves = exponent - pivot[1];
        let exact = octaves * x.constant(self.head);
        let series = polynomial(s * s, &LOG2_SERIES[..log_terms]);
        let rest = (s * x.constant(self.exponent)).mul_add(series, octaves * x.constant(self.exponent - self.head));

        let whole = (exact + rest).round_ties_even();
        // The clamp acts only where `whole` is so large that the result saturates.
        let fraction = ((exact - whole) + rest).clamp(x.constant(-1.0), x.constant(1.0));
        let power = polynomial(fraction, &EXP2_SERIES[..exp_terms]);

        let infinity = x.constant(f64::INFINITY);
        let special = x.equals(infinity).select(x.constant(self.at_infinity), x);
        let power = x.equals(x.constant(0.0)).select(x.constant(self.at_zero), x.less(infinity).select(power, special));
        scale(power * factor[0], whole + factor[1])
    }
}

/// `[m, e]` with `value = m * 2^e` and `1 <= |m| < 2`. Zero, infinity and NaN come back as they are.
pub(super) fn split(value: f64) -> [f64; 2] {
    if value.is_subnormal() {
        let [mantissa, exponent] = split(value * two_to(64));
        return [mantissa, exponent - 64.0];
    }
    if !value.is_normal() {
        return [value, 0.0];
    }
    let exponent = (value.abs().to_bits() >> 52) as i32 - 1023;
    [value / two_to(exponent), exponent.into()]
}

/// `(m, e)` with `x = m * 2^e` and `low <= m < 2 * low`, for `low` between 1/2 and 2.
#[inline(always)]
fn split_from<S: Simd, F: Format>(x: Lanes<S, F>, low: Lanes<S, F>) -> (Lanes<S, F>, Lanes<S, F>) {
    let integers = x.constant(two_to(F::Wide::FRACTION_BITS as i32));
    let mut bias = integers + x.constant(F::Wide::MAX_EXPONENT.into());
    let mut normal = x;
    if !F::SPARE_RANGE {
        let subnormal = x.less(x.constant(two_to(1 - F::Wide::MAX_EXPONENT)));
        normal = subnormal.select(x * x.constant(two_to(64)), x);
        bias = subnormal.select(bias + x.constant(64.0), bias);
    }
    // The exponent field of this difference is `e`, biased, and its fraction field is how far `m` is above `low`.
    let difference = normal.bits_sub(low.bits_sub(x.constant(1.0)));
    let fraction_field = Lanes::splat(x.simd(), F::Wide::with_bits((1 << F::Wide::FRACTION_BITS) - 1));
    (
        difference.bits_and(fraction_field).bits_add(low),
        difference.exponent_field_to_low_bits().bits_add(integers) - bias,
    )
}

/// `value * 2^exponent`, for a whole `exponent` of any size.
#[inline(always)]
fn scale<S: Simd, F: Format>(value: Lanes<S, F>, exponent: Lanes<S, F>) -> Lanes<S, F> {
    let limit = value.constant((F::Wide::MAX_EXPONENT - 1).into());
    let first = exponent.clamp(-limit, limit);
    if F::SPARE_RANGE {
        // What the clamp cuts off is far outside the storage format.
        return value * exact_exp2(first);
    }
    // The excess goes first, so that a subnormal result is rounded only once.
    value * exact_exp2((exponent - first).clamp(-limit, limit)) * exact_exp2(first)
}

#[inline(always)]
fn exact_exp2<S: Simd, F: Format>(whole: Lanes<S, F>) -> Lanes<S, F> {
    let bias = two_to(F::Wide::FRACTION_BITS as i32) + f64::from(F::Wide::MAX_EXPONENT);
    (whole + whole.constant(bias)).low_bits_to_exponent_field()
}

/// Horner's rule in `x^2` over pairs of terms, which halves the chain of dependent operations.
#[inline(always)]
fn polynomial<S: Simd, F: Format>(x: Lanes<S, F>, coefficients: &[f64]) -> Lanes<S, F> {
    let (square, (pairs, odd)) = (x * x, coefficients.as_chunks::<2>());
    let mut value = None;
    if let [highest] = odd {
        value = Some(x.constant(*highest));
    }
    for &[low, high] in pairs.iter().rev() {
        let pair = x.mul_add(x.constant(high), x.constant(low));
        value = Some(match value {
            Some(higher) => higher.mul_add(square, pair),
            None => pair,
        });
    }
    value.expect("a polynomial has terms")
}
