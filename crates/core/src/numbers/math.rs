//! Elementary functions in f64 without branches, so that loops over them vectorise.
//!
//! Each is within a few ulps of the true value, which the budget of a float64 case allows for.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

/// ln 2 in two parts; the first times any exponent is exact.
const LN_2_HIGH: f64 = f64::from_bits(std::f64::consts::LN_2.to_bits() & !0xffff_ffff);
const LN_2_LOW: f64 = 4.749_325_039_031_672_6e-7;

/// Adding this leaves a small number's nearest integer in the low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// A polynomial with the highest coefficient first, as two chains that run side by side.
#[inline(always)]
fn polynomial<const N: usize>(coefficients: &[f64; N], x: f64) -> f64 {
    polynomial_by(f64::mul_add, coefficients, x)
}

#[inline(always)]
fn polynomial_by<const N: usize>(step: impl Fn(f64, f64, f64) -> f64, coefficients: &[f64; N], x: f64) -> f64 {
    const { assert!(N.is_multiple_of(2)) };
    let square = x * x;
    let (mut odd, mut even) = (coefficients[0], coefficients[1]);
    let mut next = 2;
    while next < N {
        (odd, even) = (step(odd, square, coefficients[next]), step(even, square, coefficients[next + 1]));
        next += 2;
    }
    step(odd, x, even)
}

/// Taylor coefficients of (e^r - 1 - r) / r^2.
const EXP_SERIES: [f64; 12] = {
    let (mut series, mut factorial, mut n) = ([0.0; 12], 1.0, 0);
    while n < 12 {
        factorial *= (n + 2) as f64;
        series[11 - n] = 1.0 / factorial;
        n += 1;
    }
    series
};

/// 2^k for a whole number k of the normal range.
#[inline(always)]
fn scale(k: f64) -> f64 {
    f64::from_bits((k + (ROUNDER + 1023.0)).to_bits() << 52)
}

/// Splits e^x into 2^k (1 + m), and returns 2^k as two factors, which reach the subnormals, and m.
#[inline(always)]
fn exp_parts(x: f64) -> (f64, f64, f64) {
    let x = x.clamp(-746.0, 710.0);
    let k = x.mul_add(LOG2_E, ROUNDER) - ROUNDER;
    let r = k.mul_add(-LN_2_LOW, k.mul_add(-LN_2_HIGH, x));
    let half = k.mul_add(0.5, ROUNDER) - ROUNDER;
    (scale(half), scale(k - half), polynomial(&EXP_SERIES, r).mul_add(r * r, r))
}

#[inline(always)]
pub fn exp(x: f64) -> f64 {
    let (first, second, rest) = exp_parts(x);
    (1.0 + rest) * first * second
}

#[inline(always)]
pub fn expm1(x: f64) -> f64 {
    let (first, second, rest) = exp_parts(x);
    let power = first * second;
    let value = if x > 40.0 { (1.0 + rest) * first * second } else { (power - 1.0) + power * rest };
    value.copysign(x)
}

/// Coefficients of (2 atanh(s) - 2s) / s^3, in s^2.
const LOG_SERIES: [f64; 10] = {
    let (mut series, mut n) = ([0.0; 10], 0);
    while n < 10 {
        series[9 - n] = 2.0 / (2 * n + 3) as f64;
        n += 1;
    }
    series
};

#[inline(always)]
pub fn log(x: f64) -> f64 {
    const LIFT: f64 = (1u64 << 54) as f64;
    let (normal, lifted) = if x < f64::MIN_POSITIVE { (x * LIFT, 54.0) } else { (x, 0.0) };
    // x = 2^k (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    let biased = normal.to_bits().wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits());
    let k = f64::from_bits(ROUNDER.to_bits() + (biased >> 52)) - (ROUNDER + 1023.0) - lifted;
    let f = f64::from_bits((biased & ((1 << 52) - 1)) + FRAC_1_SQRT_2.to_bits()) - 1.0;
    let s = f / (2.0 + f);
    // Seeded draws rest on these very bits.
    let series = polynomial_by(|a, b, c| a * b + c, &LOG_SERIES, s * s);
    let value = k * LN_2_HIGH + (f - (s * (f - s * s * series) - k * LN_2_LOW));
    let special = if x == 0.0 {
        f64::NEG_INFINITY
    } else if x < 0.0 {
        f64::NAN
    } else {
        x
    };
    if x > 0.0 && x < f64::INFINITY { value } else { special }
}

#[inline(always)]
pub fn log1p(x: f64) -> f64 {
    let sum = 1.0 + x;
    let lost = if sum > 0.0 && sum < 1e17 { (x - (sum - 1.0)) / sum } else { 0.0 };
    (log(sum) + lost).copysign(x)
}

#[inline(always)]
pub fn tanh(x: f64) -> f64 {
    let m = expm1(-2.0 * x.abs());
    (m / (2.0 + m)).copysign(x)
}

/// Chebyshev fit of erf(x) / x in x^2, for |x| up to 1/2.
const ERF_NEAR_ZERO: [f64; 10] = [
    -1.462091340945175e-07,
    1.637123442577e-06,
    -1.4923003368152099e-05,
    0.00012055286202005714,
    -0.0008548326510724796,
    0.0052239776220169365,
    -0.02686617064499972,
    0.1128379167095487,
    -0.3761263890318375,
    FRAC_2_SQRT_PI,
];

/// Chebyshev fit of erfc(x) e^(x^2) (x + 3) in (x - 3) / (x + 3), for x from 1/2 to 28.
const ERFC_TAIL: [f64; 22] = [
    -6.510960009692507e-09,
    -2.776346214410588e-09,
    4.890567107401972e-08,
    4.756155737758757e-08,
    -2.3290737313166647e-07,
    -4.085173587568932e-07,
    9.989851670020434e-07,
    2.765383852968009e-06,
    -4.7494012485165386e-06,
    -1.747048604527422e-05,
    3.0398236165235784e-05,
    0.00010756145711510314,
    -0.0002767778616708319,
    -0.0005483096867629285,
    0.0030340620029560457,
    -0.0012124166276355043,
    -0.026827234624582055,
    0.11952776128730747,
    -0.3104672619005649,
    0.5902283571041016,
    -0.8833944531698836,
    1.0740069070883398,
];

#[inline(always)]
fn erfc_tail(x: f64) -> f64 {
    let x = if x > 28.0 { 28.0 } else { x };
    let inverse = 1.0 / (x + 3.0);
    // The square of a 26-bit head is exact, and the rest is too small to need more than two terms.
    let head = f64::from_bits(x.to_bits() & !0x7ff_ffff);
    let rest = (head - x) * (head + x);
    let correction = 1.0 + rest * (1.0 + rest * (0.5 + rest / 6.0));
    polynomial(&ERFC_TAIL, (x - 3.0) * inverse) * inverse * correction * exp(-head * head)
}

#[inline(always)]
pub fn erf(x: f64) -> f64 {
    let (near, far) = (x * polynomial(&ERF_NEAR_ZERO, x * x), (1.0 - erfc_tail(x.abs().clamp(0.0, 7.0))).copysign(x));
    if x.abs() < 0.5 { near } else { far }
}

#[inline(always)]
pub fn erfc(x: f64) -> f64 {
    let (near, tail) = (1.0 - x * polynomial(&ERF_NEAR_ZERO, x * x), erfc_tail(x.abs()));
    if x.abs() < 0.5 {
        near
    } else if x > 0.0 {
        tail
    } else {
        2.0 - tail
    }
}

/// x^y as e^(y ln x): its relative error grows with |y ln x|, as the budget of a power does.
#[inline(always)]
pub fn pow(x: f64, y: f64) -> f64 {
    let size = if y == 0.0 || x.abs() == 1.0 { 1.0 } else { exp(y * log(x.abs())) };
    let (whole, odd) = (y.trunc() == y, (y * 0.5).trunc() * 2.0 != y);
    let of_negative = if whole {
        if odd { -size } else { size }
    } else if x < 0.0 && x.is_finite() {
        f64::NAN
    } else {
        size
    };
    if x.is_sign_negative() { of_negative } else { size }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numbers::random::Key;

    /// Against correctly rounded implementations.
    #[test]
    fn within_a_few_ulps() {
        type Function = fn(f64) -> f64;
        let functions: [(&str, Function, Function, f64); 7] = [
            ("exp", exp, pxfm::f_exp, 2.0),
            ("expm1", expm1, pxfm::f_expm1, 3.0),
            ("log", log, pxfm::f_log, 2.0),
            ("log1p", log1p, pxfm::f_log1p, 2.0),
            ("tanh", tanh, pxfm::f_tanh, 4.0),
            ("erf", erf, pxfm::f_erf, 4.0),
            ("erfc", erfc, pxfm::f_erfc, 8.0),
        ];
        let specials =
            [0.0, -0.0, 1.0, -1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 5e-324, f64::MAX, 709.7, -745.0];
        let key = Key::new(0);
        let drawn =
            (0..200_000).map(|i| (2.0 * key.uniform(2 * i) - 1.0) * (30.0 * key.uniform(2 * i + 1) - 19.0).exp2());
        for x in drawn.chain(specials) {
            for (name, ours, oracle, ulps) in functions {
                let (y, truth) = (ours(x), oracle(x));
                let close = (y - truth).abs() <= ulps * crate::Format::Float64.ulp(truth) && truth.is_finite();
                assert!(close || y == truth || (y.is_nan() && truth.is_nan()), "{name}({x:e}) = {y:e}, not {truth:e}");
            }
        }
    }

    #[test]
    fn powers() {
        let values = [0.0, 1e-3, 0.5, 1.0, 2.0, 2.3, 3.0, 40.0, f64::INFINITY, f64::NAN];
        let signed = || values.into_iter().flat_map(|x| [x, -x]);
        for (x, y) in signed().flat_map(|x| signed().map(move |y| (x, y))) {
            let (ours, truth) = (pow(x, y), pxfm::f_pow(x, y));
            let close = (ours / truth - 1.0).abs() <= 4e-16 * (1.0 + (y * x.abs().ln()).abs());
            assert!(
                close || ours.to_bits() == truth.to_bits() || (ours.is_nan() && truth.is_nan()),
                "{x}^{y} = {ours}"
            );
        }
    }
}
