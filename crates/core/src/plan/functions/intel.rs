//! The exponentials of oneDNN and MKL.

use std::f64::consts::{LN_2, LOG2_E};

use super::steps::{fma, fused_polynomial, nearest_whole, scaled, unrounded};
use crate::formula::Map;
use crate::formula::real::{Flag, Real, Term};

/// It gives zero in place of its smallest results.
pub(super) fn onednn_exp(x: Term) -> Term {
    let bounded = x.at_least(-87.33654785).at_most(88.72283936);
    let doublings = (bounded * LOG2_E + 0.5).floor();
    let coefficients = [0.00828929059, 0.0418978221, 0.166676521, 0.499991506, 0.999999701, 1.0];
    let result = scaled(fused_polynomial(fma(doublings, -LN_2, bounded), &coefficients), doublings);
    doublings.is_below(-125.0).pick(0.0, result)
}

/// MKL is closed, so this is a model of its results: a table of 128 powers of two in two parts each, and a parabola.
pub(super) fn mkl_exp(x: Term) -> Term {
    const ENTRIES: f64 = 128.0;
    // The step between entries has a first part of few bits, whose multiples are exact.
    const STEP: f64 = 355.0 / 65536.0;
    let x = x.at_least(-110.0).at_most(100.0);
    let steps = nearest_whole(x * (ENTRIES * LOG2_E));
    let rest = x - steps * STEP - steps * (LN_2 / ENTRIES - STEP);
    let doublings = (steps / ENTRIES).floor();
    let power = Term::map(Map::Exp2, &[unrounded(steps / ENTRIES - doublings)]);
    let high = Term::map(Map::Cast, &[power]);
    scaled(high + ((power - high) + high * (rest + rest * rest * 0.5)), doublings)
}
