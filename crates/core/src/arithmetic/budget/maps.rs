//! How errors pass through a pointwise function, and what the function adds.

use super::{
    Budget, Detail, FIRST_SAMPLE, REACH, Rounding, Traits, UNBOUNDED, codes, make_realistic, or_zero, too_close,
};
use crate::arithmetic::{Scratch, values_of};
use crate::formula::{Accuracy, Curve, Id, Map, Op};
use crate::machine::simd::{pick, vectorised};
use crate::numbers::math;
use crate::tensor::block::{Block, Span};

/// A flag with this variance has a z of 2 when it flips.
const FLIP: f64 = 0.25;

/// A tied maximum's share is unconstrained here; the shares' sum is checked on its own.
const ANY_SHARE: f64 = 1e12;

/// An addend this many times larger than the other, and than 1, is a mask.
const MASKING: f64 = 64.0;

/// Runs a statement for each index of slices of one length.
macro_rules! each {
    (|$index:ident; mut $out:ident $(, $slice:ident)*| $body:expr) => {
        vectorised!({
            let $out = &mut *$out;
            $(let $slice = &$slice[..$out.len()];)*
            #[allow(clippy::needless_range_loop)]
            for $index in 0..$out.len() {
                $body
            }
        })
    };
}

impl Budget<'_> {
    pub(super) fn map_errors(&self, id: Id, map: Map, args: &[Span], out: &mut Block, scratch: &mut Scratch) {
        let node = &self.formula.nodes[id];
        let [slopes, own, deviation, moved, image, is_followed, sampled] = scratch.take(out.len());
        let [a, b, c] = values_of(args);
        let mut planes = out.planes_mut();
        let (Some(y), Some(variance)) = (planes.next(), planes.next()) else { return };
        let y = &*y;
        let mut samples: Vec<&mut [f64]> = planes.collect();
        let mut with_result = [a, b, c, y];
        with_result[args.len()] = y;

        let Traits { part, format, .. } = self.traits[id];
        if node.rounds() && !(part.is_only_encoded && map.accuracy() == Accuracy::Rounded) {
            self.own_error(id, map, &with_result, variance, slopes);
            if part.decides {
                codes::clear_exact(map, format, &with_result, variance, slopes);
            }
        } else {
            variance.fill(0.0);
        }
        let is_realistic = self.model.detail == Detail::Realistic;
        if self.model.has_samples() {
            own.copy_from_slice(variance);
            sampled.fill(0.0);
            samples.iter_mut().for_each(|plane| plane.fill(0.0));
        }
        // A reduction folds with this too, and then both arguments are as inexact as itself.
        let (is_fold, is_certain) = (!matches!(node.op, Op::Map(_)), self.decides_on_inputs(id));
        let inexact = |which: usize| is_fold || (self.inexact[node.args[which]] && !is_certain);
        for (which, arg) in args.iter().enumerate().filter(|(which, _)| inexact(*which)) {
            if codes::makes_codes(map) {
                let arg = (which, *arg, self.formula.nodes[node.args[which]].integer);
                codes::add_jumps(map, arg, &with_result, variance, [moved, image, slopes, is_followed]);
                continue;
            }
            map.slopes(which, &with_result, slopes);
            let incoming = arg.plane(1);
            if matches!(map, Map::Add | Map::Sub) {
                // A padded token's score is unbounded, but its mask still leaves it no weight.
                let (x, other) = if which == 0 { (a, b) } else { (b, a) };
                each!(|i; mut slopes, incoming, x, other| {
                    let is_masked = (incoming[i] >= UNBOUNDED) & (other[i].abs() > MASKING * x[i].abs().max(1.0));
                    slopes[i] = pick(is_masked, 0.0, slopes[i])
                });
            }
            for (k, errors) in samples.iter_mut().enumerate() {
                let (errors, incoming) = (&mut **errors, arg.plane(FIRST_SAMPLE + k));
                each!(|i; mut errors, slopes, incoming| errors[i] += pick(incoming[i] == 0.0, 0.0, slopes[i] * incoming[i]));
            }
            if is_realistic {
                // Only where the derivative is infinite, or says nothing of a jump, do the samples miss the error.
                let is_smooth = map.curve() != Curve::Step;
                each!(|i; mut is_followed, slopes| is_followed[i] = pick(is_smooth && slopes[i].is_finite(), 1.0, 0.0));
            }
            if which == usize::from(matches!(map, Map::Div | Map::CopySign)) {
                let is_positive = is_realistic && !is_fold && self.traits[node.args[which]].positive;
                secants(map, (which, is_positive), &with_result, incoming, slopes, [deviation, moved, image]);
            }
            each!(|i; mut variance, slopes, incoming, y| {
                let passed = or_zero(slopes[i] * slopes[i] * incoming[i]);
                variance[i] += pick(y[i].is_finite(), passed, 0.0)
            });
            if is_realistic {
                each!(|i; mut sampled, is_followed, slopes, incoming| sampled[i] += or_zero(is_followed[i] * slopes[i] * slopes[i] * incoming[i]));
            }
        }
        if (0..args.len()).all(inexact) || !matches!(map, Map::Mul | Map::Square) {
            self.beyond_derivatives(id, map, args, variance);
        }
        if is_realistic {
            each!(|i; mut own, variance, sampled| own[i] = own[i].max(or_zero(variance[i] - sampled[i])));
        }
        // The next sum samples doubt about indices. Sampled here too, the two could cancel.
        let is_sampled_later = is_realistic && self.traits[id].unsampled && map.curve() == Curve::Comparison;
        if self.model.has_samples() && !is_sampled_later {
            // Either side of a comparison may be a constant, which would give all its flips the same signs.
            let source = if map.curve() == Curve::Comparison {
                each!(|i; mut moved, a, b| moved[i] = a[i] - b[i]);
                &*moved
            } else {
                a
            };
            self.add_samples(id, out, (!node.rounds()).then_some(source), own, slopes);
        }
        if is_realistic && !self.traits[id].unsampled {
            make_realistic(out, slopes);
        }
    }

    /// The variance that computing the function adds. `args` ends with its values.
    fn own_error(&self, id: Id, map: Map, args: &[&[f64]; 4], variance: &mut [f64], slopes: &mut [f64]) {
        let (x, y, wide, working) = (args[0], args[map.arity()], self.wide.relative, self.traits[id].rounding);
        let extra_roundings = match map.accuracy() {
            Accuracy::Library => 16.0,
            Accuracy::Fast => 3.0,
            _ => 0.0,
        };
        let rounding = Rounding { relative: working.relative + extra_roundings * wide, ..working };
        each!(|i; mut variance, y| variance[i] = pick(y[i].is_finite(), rounding.of(y[i]), 0.0));
        // Else `floor(x) + 1` could fall just short of its value, and any index made from it would be in doubt.
        if self.traits[id].whole {
            let exact_up_to = 1.0 / self.traits[id].format.unit_roundoff();
            each!(|i; mut variance, y| variance[i] = pick(y[i].abs() <= exact_up_to, 0.0, variance[i]));
        }

        let absolute = match map {
            Map::Log1p | Map::Expm1 | Map::Tanh if self.model.naive_near_zero => 4.0 * working.relative + 16.0 * wide,
            // These come from forms such as 1 - e^(..), whose error does not shrink with the result.
            Map::Erf | Map::Tanh | Map::Lgamma => 12.0 * wide,
            // A GPU's fast versions are only good in absolute terms.
            Map::Log | Map::Sin | Map::Cos if self.model.loose => 48.0 * wide,
            _ => 0.0,
        };
        if absolute > 0.0 {
            each!(|i; mut variance| variance[i] += absolute);
        }
        match map {
            // As exp2(x * log2(e)) does, these scale their argument first, which rounds it.
            Map::Exp | Map::Expm1 | Map::Sinh | Map::Cosh | Map::Erfc | Map::Sin | Map::Cos | Map::Tan => {
                map.slopes(0, args, slopes);
                each!(|i; mut variance, slopes, x, y| {
                    let moved = slopes[i] * x[i];
                    variance[i] += pick(y[i].is_finite(), or_zero(2.0 * wide * moved * moved), 0.0)
                });
            }
            Map::Special(function) => {
                map.slopes(0, args, slopes);
                for (at, variance) in variance.iter_mut().enumerate().filter(|(at, _)| y[*at].is_finite()) {
                    let terms = function.term_size(x[at], args[1][at], y[at]);
                    *variance += 16.0 * wide * (or_zero((slopes[at] * x[at]).powi(2)) + or_zero(terms * terms));
                }
            }
            // As a product with a reciprocal, which may have been flushed to zero.
            Map::Div => {
                let floor = self.wide.floor;
                each!(|i; mut variance, x, y| variance[i] += pick(y[i].is_finite(), or_zero(floor * x[i] * x[i]), 0.0));
            }
            Map::Pow => each!(|i; mut variance, y| {
                let moved = y[i] * math::log(y[i].abs());
                variance[i] += pick(y[i].is_finite(), or_zero(2.0 * wide * moved * moved), 0.0)
            }),
            _ => {}
        }
    }

    /// What first derivatives miss: products of errors, and choices that may go the other way.
    fn beyond_derivatives(&self, id: Id, map: Map, args: &[Span], variance: &mut [f64]) {
        let ([a, b, _], backward) = (values_of(args), self.formula.nodes[id].backward);
        let (va, vb) = (args[0].plane(1), args[1 % args.len()].plane(1));
        match map {
            // A product of errors has a long tail, hence the factors.
            Map::Mul => each!(|i; mut variance, va, vb| variance[i] += 4.0 * or_zero(va[i] * vb[i])),
            Map::Square => each!(|i; mut variance, va| variance[i] += 12.0 * va[i] * va[i]),
            Map::Uncertain => {
                let deviation = args[if self.model.loose { 2 } else { 1 }].values();
                each!(|i; mut variance, deviation| variance[i] += deviation[i] * deviation[i]);
            }
            Map::Accumulated => {
                let per_square = self.wide.relative * self.chain(b[0] as usize) as f64;
                each!(|i; mut variance, a| variance[i] += pick(a[i].is_finite(), per_square * a[i] * a[i], 0.0));
            }
            Map::Sign if backward => each!(|i; mut variance, a| if a[i] == 0.0 { variance[i] = FLIP }),
            Map::Max | Map::Min => each!(|i; mut variance, a, b, va, vb| {
                variance[i] = pick(too_close(a[i], b[i], va[i], vb[i]), va[i].max(vb[i]), variance[i])
            }),
            Map::Where => {
                let (vc, other) = (args[2].plane(1), args[2].values());
                each!(|i; mut variance, va, vb, vc, b, other| if va[i] > 0.0 {
                    let gap = b[i] - other[i];
                    variance[i] = vb[i].max(vc[i]) + or_zero(FLIP * gap * gap)
                });
            }
            _ if map.curve() == Curve::Comparison => {
                let on_a_tie = match map {
                    _ if !backward => 0.0,
                    Map::Equal => {
                        if self.model.free_ties {
                            ANY_SHARE
                        } else {
                            0.0
                        }
                    }
                    _ => FLIP,
                };
                let when_close = if self.decides_on_inputs(id) { 0.0 } else { FLIP };
                each!(|i; mut variance, a, b, va, vb| {
                    let tie = pick(a[i] == b[i], on_a_tie, 0.0);
                    variance[i] = pick(too_close(a[i], b[i], va[i], vb[i]), tie.max(when_close), tie)
                });
            }
            _ => {}
        }
    }
}

/// Where the function bends within reach of an argument's error, replaces its derivative by the
/// steeper secant to the ends of that reach. An argument that `is_positive` cannot reach a pole.
fn secants(
    map: Map,
    (which, is_positive): (usize, bool),
    args: &[&[f64]; 4],
    variance: &[f64],
    slopes: &mut [f64],
    [deviation, moved, image]: [&mut [f64]; 3],
) {
    const SMALL: f64 = 1.0 / (64.0 * 64.0);
    let (x, y, curve) = (args[which], args[map.arity()], map.curve());
    let (absolute, relative) = match curve {
        Curve::Linear | Curve::Comparison | Curve::Choice => return,
        Curve::Smooth => (SMALL, 0.0),
        Curve::Root | Curve::Pole => (0.0, SMALL),
        Curve::Edge | Curve::Step => (0.0, 0.0),
    };
    let bends = |x: f64, variance: f64| variance > absolute + relative * x * x;
    if !vectorised!({ x.iter().zip(variance).fold(false, |any, (&x, &variance)| any | bends(x, variance)) }) {
        return;
    }
    each!(|i; mut slopes, x, variance| if bends(x[i], variance[i]) { slopes[i] = 0.0 });
    each!(|i; mut deviation, variance| deviation[i] = variance[i].sqrt());
    let deviation = &*deviation;
    // A jump that does happen should score a z of 2; the far end of a curve, one of `REACH`.
    let score = if curve == Curve::Step { 2.0 } else { REACH };
    // An exponential is always steeper above.
    for direction in [REACH, -REACH].into_iter().take(if matches!(map, Map::Exp | Map::Exp2) { 1 } else { 2 }) {
        each!(|i; mut moved, x, deviation| moved[i] = x[i] + direction * deviation[i]);
        if is_positive {
            each!(|i; mut moved, x| moved[i] = moved[i].max(x[i] / REACH));
        }
        let mut shifted = *args;
        shifted[which] = moved;
        map.values(&shifted, image);
        let (image, moved, power) = (&*image, &*moved, if map == Map::Pow { args[1] } else { x });
        let (is_pole, is_edge) = (curve == Curve::Pole, curve == Curve::Edge);
        let [is_power, is_log, is_tan, is_lgamma] = [Map::Pow, Map::Log, Map::Tan, Map::Lgamma].map(|own| map == own);
        each!(|i; mut slopes, x, y, variance, deviation, moved, image, power| {
            let has_pole = is_pole | (is_power & (power[i] < 0.0));
            let crosses_pole = has_pole & (moved[i] * x[i] <= 0.0) & ((y[i] != 0.0) | is_log);
            // A tangent rises but for its poles, and lgamma has one at each whole number up to zero.
            let crosses_other_pole = (is_tan & ((image[i] - y[i]) * direction < 0.0))
                | (is_lgamma & (x[i].min(moved[i]) <= 0.0) & (x[i].floor() != moved[i].floor()));
            let unbounded = crosses_pole | crosses_other_pole
                | (is_edge & image[i].is_nan()) | (variance[i].is_infinite() & (y[i] != 0.0));
            let secant = (image[i] - y[i]).abs() / (score * deviation[i]);
            let steeper = pick(unbounded, f64::INFINITY, slopes[i].max(secant));
            slopes[i] = pick(bends(x[i], variance[i]), steeper, slopes[i])
        });
    }
    // Rounding to whole numbers passes an error on, and adds no more than a flip.
    if map.rounds_to_whole() {
        each!(|i; mut slopes, y, variance| {
            let is_bounded = variance[i].is_finite() | (y[i] == 0.0);
            slopes[i] = pick(is_bounded, slopes[i].min((1.0 + FLIP / variance[i]).sqrt()), slopes[i])
        });
    }
}
