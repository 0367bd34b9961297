//! Eigen's vector functions as of March 2021, which Paddle 3.3 has, built without fused multiply-add.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use super::pairs::{Pair, single};
use super::steps::{exponent_of, nearest_whole, polynomial, scaled, with_special_logarithms, with_special_powers};
use crate::formula::real::{Flag, Real, Term};

pub(super) fn exp(x: Term) -> Term {
    let bounded = x.at_least(-88.723).at_most(88.723);
    let doublings = (bounded * LOG2_E + 0.5).floor();
    let rest = bounded - doublings * 0.693359375 - doublings * -2.12194440e-4;
    let high = polynomial(rest, &[1.9875691500e-4, 1.3981999507e-3, 8.3334519073e-3]);
    let low = polynomial(rest, &[4.1665795894e-2, 1.6666665459e-1, 5.0000001201e-1]);
    let square = rest * rest;
    scaled((high * (square * rest) + low) * square + (rest + 1.0), doublings)
}

/// Kahan's way: the error of `exp` cancels in the quotient.
pub(super) fn expm1(x: Term) -> Term {
    let power = exp(x);
    let result = power.is_finite().pick((power - 1.0) * (x / log(power)), power);
    power.equals(1.0).pick(x, (power - 1.0).equals(-1.0).pick(-1.0, result))
}

pub(super) fn log(x: Term) -> Term {
    let normal = x.at_least(f64::from(f32::MIN_POSITIVE));
    let above = exponent_of(normal) + 1.0;
    let fraction = scaled(normal, -above);
    let is_small = fraction.is_below(FRAC_1_SQRT_2);
    let (exponent, rest) = (is_small.pick(above - 1.0, above), fraction - 1.0 + is_small.pick(fraction, 0.0));
    let [high, middle, low] = [
        [7.0376836292e-2, -1.1514610310e-1, 1.1676998740e-1],
        [-1.2420140846e-1, 1.4249322787e-1, -1.6668057665e-1],
        [2.0000714765e-1, -2.4999993993e-1, 3.3333331174e-1],
    ]
    .map(|coefficients| polynomial(rest, &coefficients));
    let (square, cube) = (rest * rest, rest * rest * rest);
    let series = square * -0.5 + ((high * cube + middle) * cube + low) * cube;
    with_special_logarithms(x, exponent * LN_2 + (rest + series))
}

/// A polynomial whose terms of even and of odd degree are summed apart, each from the highest down.
fn interleaved<'a>(x: Term<'a>, even: &[f64], odd: &[f64]) -> Term<'a> {
    polynomial(x * x, odd) * x + polynomial(x * x, even)
}

/// `2^(y log2 |x|)`. The first terms of both series are pairs of floats.
pub(super) fn pow<'a>(x: Term<'a>, y: Term<'a>) -> Term<'a> {
    let pair = |[high, low]: [f64; 2]| Pair(high.into(), low.into());
    let above = exponent_of(x.abs()) + 1.0;
    let exponent = scaled(x.abs(), -above).is_below(FRAC_1_SQRT_2).pick(above - 1.0, above);
    let rest = scaled(x.abs(), -exponent) - 1.0;
    let even = [9.703654795885e-2, 0.1720575392246, 0.2050433009862, 0.2885761857032];
    let last = single(interleaved(rest, &even, &[-0.1690667718648, -0.1789081543684, -0.2404672354459]));
    let first = [
        [-0.360674142838, -6.13283912543e-9],
        [0.480897903442, -1.44861207474e-8],
        [-0.721347510815, -4.84483164698e-9],
        [1.44269502163, 2.01711713999e-8],
    ];
    let series = first.into_iter().fold(last, |total, next| pair(next).plus(total.times_single(rest)));
    let logarithm = single(exponent).plus(series.times_single(rest)).times_single(y);
    let doublings = nearest_whole(logarithm.value());
    let rest = logarithm.0 - doublings + logarithm.1;
    let last = interleaved(rest, &[1.539513905e-4, 9.618283249e-3, 0.2402264923], &[1.340007293e-3, 5.550328270e-2]);
    let series = pair([LN_2, 2.36836577e-8]).plus(single(last).times_single(rest));
    let size = scaled(single(1.0).plus(series.times_single(rest)).value(), doublings);
    y.equals(1.0).pick(x, with_special_powers(x, y, size))
}

/// An odd polynomial over an even one, within a bound.
fn rational<'a>(x: Term<'a>, bound: f64, odd: &[f64], even: &[f64]) -> Term<'a> {
    let x = x.at_least(-bound).at_most(bound);
    x * polynomial(x * x, odd) / polynomial(x * x, even)
}

pub(super) fn tanh(x: Term) -> Term {
    let odd = [
        -2.76076847742355e-16,
        2.00018790482477e-13,
        -8.60467152213735e-11,
        5.12229709037114e-8,
        1.48572235717979e-5,
        6.37261928875436e-4,
        4.89352455891786e-3,
    ];
    let even = [1.19825839466702e-6, 1.18534705686654e-4, 2.26843463243900e-3, 4.89352518554385e-3];
    x.abs().is_below(4e-4).pick(x, rational(x, 7.905311107635498, &odd, &even))
}

pub(super) fn erf(x: Term) -> Term {
    let odd = [
        -2.72614225801306e-10,
        2.77068142495902e-8,
        -2.10102402082508e-6,
        -5.69250639462346e-5,
        -7.34990630326855e-4,
        -2.95459980854025e-3,
        -1.60960333262415e-2,
    ];
    let even =
        [-1.45660718464996e-5, -2.13374055278905e-4, -1.68282697438203e-3, -7.37332916720468e-3, -1.42647390514189e-2];
    rational(x, 4.0, &odd, &even)
}
