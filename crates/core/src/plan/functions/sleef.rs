//! SLEEF's functions that are good to one unit in the last place, which PyTorch's vector code calls.
//! Most of them compute in pairs of floats, which have about twice the digits.

use std::f64::consts::{LN_2, LOG2_E};

use super::pairs::{Pair, single};
use super::steps::{
    exponent_of, fma, fused_polynomial, nearest_whole, scaled, with_special_logarithms, with_special_powers,
};
use crate::formula::Map;
use crate::formula::real::{Flag, Real, Term};

/// The logarithm of 2 in two parts. Multiples of the first are exact.
const LN_2_PARTS: [f64; 2] = [0.693145751953125, 1.428606765330187e-6];

impl<'a> Pair<'a> {
    /// How many times the logarithm of 2 it holds, and the rest.
    fn reduced(self) -> (Term<'a>, Self) {
        let doublings = nearest_whole(self.value() * LOG2_E);
        (doublings, LN_2_PARTS.iter().fold(self, |rest, &part| rest.plus(single(doublings * -part))))
    }
}

pub(super) fn exp(x: Term) -> Term {
    let x = x.at_least(-105.0).at_most(100.0);
    let doublings = nearest_whole(x * LOG2_E);
    let rest = LN_2_PARTS.iter().fold(x, |rest, &part| fma(doublings, -part, rest));
    let coefficients = [1.9852761761e-4, 1.3930435525e-3, 8.3333607763e-3, 4.1666485369e-2, 0.16666667163, 0.5];
    scaled(fma(rest * rest, fused_polynomial(rest, &coefficients), rest) + 1.0, doublings)
}

fn exp_as_pair(x: Term) -> Pair {
    let (doublings, rest) = single(x).reduced();
    let series = fused_polynomial(rest.0, &[0.1980960224e-3, 0.1394256484e-2, 0.8333456703e-2, 0.4166637361e-1]);
    let series = rest.times(rest.times_single(series).plus(single(0.16666665941423424))).plus(single(0.5));
    single(1.0).plus_smaller(rest.plus(rest.squared().times(series))).each(|part| scaled(part, doublings))
}

pub(super) fn expm1(x: Term) -> Term {
    let result = x.is_above(88.72283172607422).pick(f64::INFINITY, exp_as_pair(x).plus(single(-1.0)).value());
    x.is_below(-16.63553233343869).pick(-1.0, x.equals(0.0).pick(x, result))
}

/// `exp(|x|) - exp(-|x|)` and `exp(|x|) + exp(-|x|)`.
fn hyperbolic(x: Term<'_>) -> [Pair<'_>; 2] {
    let power = exp_as_pair(x.abs());
    [power.reciprocal().each(|part| -part), power.reciprocal()].map(|other| power.plus_smaller(other))
}

/// `result`, but `limit` where `|x|` is past the bound or the steps overflow.
fn saturated<'a>(x: Term<'a>, bound: f64, result: Term<'a>, limit: f64) -> Term<'a> {
    let is_past = x.abs().is_above(bound) | Term::map(Map::IsNan, &[result]);
    Term::map(Map::IsNan, &[x]).pick(x, is_past.pick(limit, result))
}

pub(super) fn tanh(x: Term) -> Term {
    let [difference, sum] = hyperbolic(x);
    saturated(x, 8.664339742, difference.over(sum).value(), 1.0).copysign(x)
}

pub(super) fn sinh(x: Term) -> Term {
    saturated(x, 89.0, hyperbolic(x)[0].value() * 0.5, f64::INFINITY).copysign(x)
}

pub(super) fn cosh(x: Term) -> Term {
    saturated(x, 89.0, hyperbolic(x)[1].value() * 0.5, f64::INFINITY)
}

/// The power of two that takes `x` to between 0.75 and 1.5.
fn centred_exponent(x: Term) -> Term {
    let exponent = exponent_of(x);
    (scaled(x, -exponent) * (1.0 / 0.75)).is_below(2.0).pick(exponent, exponent + 1.0)
}

/// `exponent * ln 2 + 2 * ratio`, the start of a logarithm's series in `ratio = (m - 1) / (m + 1)`.
fn first_terms<'a>(exponent: Term<'a>, ratio: Pair<'a>) -> Pair<'a> {
    let ln_2 = Pair(LN_2.into(), (LN_2 - f64::from(LN_2 as f32)).into());
    ln_2.times_single(exponent).plus_smaller(ratio.each(|part| part * 2.0))
}

fn log_series<'a>(exponent: Term<'a>, ratio: Pair<'a>) -> Term<'a> {
    let square = ratio.0 * ratio.0;
    let series = fused_polynomial(square, &[0.3027294874, 0.3996108174, 0.6666694880]);
    first_terms(exponent, ratio).plus_smaller(single(square * ratio.0 * series)).value()
}

fn exponent_and_ratio(x: Term<'_>) -> (Term<'_>, Pair<'_>) {
    let exponent = centred_exponent(x);
    let fraction = single(scaled(x, -exponent));
    (exponent, single(-1.0).plus(fraction).over(single(1.0).plus(fraction)))
}

pub(super) fn log(x: Term) -> Term {
    let (exponent, ratio) = exponent_and_ratio(x);
    with_special_logarithms(x, log_series(exponent, ratio))
}

pub(super) fn log1p(x: Term) -> Term {
    let exponent = centred_exponent(x + 1.0);
    let scale = Term::map(Map::Exp2, &[-exponent]);
    let rest = single(fma(x, scale, scale - 1.0));
    let result = log_series(exponent, rest.over(single(2.0).plus_smaller(rest)));
    x.equals(0.0).pick(x, with_special_logarithms(x + 1.0, result))
}

pub(super) fn pow<'a>(x: Term<'a>, y: Term<'a>) -> Term<'a> {
    let (exponent, ratio) = exponent_and_ratio(x.abs());
    let square = ratio.squared();
    let series = square.times_single(fused_polynomial(square.0, &[0.2403203547, 0.2851126790, 0.4000079930]));
    let series = square.times(ratio).times(series.plus(Pair(0.6666666269302368.into(), 3.691838612596e-9.into())));
    let (doublings, rest) = first_terms(exponent, ratio).plus_smaller(series).times_single(y).reduced();
    let rest = single(rest.0).plus_smaller(single(rest.1));
    let series =
        fused_polynomial(rest.0, &[1.3632464688e-3, 8.3659691736e-3, 4.1671082377e-2, 0.16666552424, 0.49999985099]);
    let size =
        scaled(single(1.0).plus_smaller(rest.plus_smaller(rest.squared().times_single(series))).value(), doublings);
    with_special_powers(x, y, size)
}
