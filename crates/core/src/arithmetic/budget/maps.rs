//! How errors propagate through a pointwise function, and what the function adds. These rules serve every executor.

use super::columns::{Columns, each};
use super::{Budget, Detail, MAX_DEVIATIONS, Rounding, UNBOUNDED, or_zero, too_close};
use crate::Format;
use crate::formula::real::{Flag, Real};
use crate::formula::{Accuracy, Curve, IN_DOUBT, Id, Map, Op};

/// The variance of a comparison's result that rounding may flip. A flip then has a z-score of 2.
const FLIP_VARIANCE: f64 = 0.25;

/// A tied maximum's share is unconstrained here; the shares' sum is checked on its own.
const TIED_SHARE_VARIANCE: f64 = 1e12;

/// An addend counts as an attention mask if it is this many times larger than both 1 and the other addend.
const MASK_RATIO: f64 = 64.0;

/// One pointwise node.
#[derive(Clone, Copy)]
pub(super) struct Call<T> {
    pub id: Id,
    pub map: Map,
    /// The values of its arguments, and after them its own.
    pub values: [T; 4],
    /// For each argument, its variance if that counts.
    pub variances: [Option<T>; 3],
}

/// How the error of one argument propagates to the result.
#[derive(Clone, Copy)]
pub(super) struct Propagation<T> {
    pub derivative: T,
    /// The derivative, or a steeper secant.
    pub slope: T,
    pub variance: T,
}

/// One for each argument that passes an error on.
pub(super) type Passages<Column> = [Option<Propagation<Column>>; 3];

#[inline(always)]
pub(super) fn passed<N: Real>(slope: N, variance: N) -> N {
    or_zero(slope * slope * variance)
}

impl Budget<'_> {
    /// Whether an argument's error counts. A reduction folds with a pointwise function too, and then both arguments
    /// are as inexact as itself.
    pub(super) fn passes_error(&self, id: Id, which: usize) -> bool {
        let node = &self.formula.nodes[id];
        !matches!(node.op, Op::Map(_)) || (self.inexact[node.args[which]] && !self.decides_on_inputs(id))
    }

    /// The variance that computing the function adds.
    pub(super) fn own_error<C: Columns>(&self, c: &mut C, call: Call<C::Column>) -> C::Column {
        let (own, Call { id, map, values, .. }) = (self.usual_error(c, call), call);
        let (x, other, y, traits) = (values[0], values[1], values[map.arity()], self.traits[id]);
        if !(traits.part.decides && self.formula.nodes[id].rounds()) {
            return own;
        }
        // The input of a quantiser or a comparison has no error if every right kernel computes the same value.
        let where_held = match map {
            Map::Add | Map::Sub | Map::Mul | Map::Cast => c.zeros(),
            Map::Div => unless_power_of_two(c, other, own),
            Map::Reciprocal | Map::Log2 => unless_power_of_two(c, x, own),
            Map::Exp2 => each!(c; own, x => x.trunc().equals(x).pick(0.0, own)),
            Map::Pow => {
                let of_base = unless_power_of_two(c, x, own);
                each!(c; own, of_base, other => other.trunc().equals(other).pick(of_base, own))
            }
            _ => return own,
        };
        let rounded = c.rounded(traits.format, y);
        each!(c; own, where_held, rounded, y => rounded.equals(y).pick(where_held, own))
    }

    fn usual_error<C: Columns>(&self, c: &mut C, call: Call<C::Column>) -> C::Column {
        let (Call { id, map, values, .. }, wide) = (call, self.wide.relative);
        let (x, y, traits) = (values[0], values[map.arity()], self.traits[id]);
        let extra_roundings = match map.accuracy() {
            _ if !self.formula.nodes[id].rounds() => return c.zeros(),
            Accuracy::Rounded if traits.part.is_only_encoded => return c.zeros(),
            Accuracy::Library => 16.0,
            Accuracy::Fast => 3.0,
            _ => 0.0,
        };
        let rounding = Rounding { relative: traits.rounding.relative + extra_roundings * wide, ..traits.rounding };
        let mut own = each!(c; y => rounding.of_finite(y));
        // Else `floor(x) + 1` could fall just short of its value, and any index made from it would be in doubt.
        if traits.whole {
            let exact_up_to = 1.0 / traits.format.unit_roundoff();
            own = each!(c; own, y => y.abs().is_at_most(exact_up_to).pick(0.0, own));
        }
        let absolute = match map {
            Map::Log1p | Map::Expm1 | Map::Tanh if self.model.naive_near_zero => {
                4.0 * traits.rounding.relative + 16.0 * wide
            }
            // These come from forms such as 1 - e^(..), whose error does not shrink with the result.
            Map::Erf | Map::Tanh | Map::Lgamma => 12.0 * wide,
            // A GPU's fast versions are only good in absolute terms.
            Map::Log | Map::Sin | Map::Cos if self.model.loose => 48.0 * wide,
            _ => 0.0,
        };
        if absolute > 0.0 {
            own = each!(c; own => own + absolute);
        }
        // Adds a variance that is proportional to the square of a magnitude.
        let (size, per_square) = match map {
            // As exp2(x * log2(e)) does, these scale their argument first, which rounds it.
            Map::Exp | Map::Expm1 | Map::Sinh | Map::Cosh | Map::Erfc | Map::Sin | Map::Cos | Map::Tan => {
                let slope = c.slopes(map, 0, &values);
                (each!(c; slope, x => slope * x), 2.0 * wide)
            }
            // As a product with a reciprocal, which may have been flushed to zero.
            Map::Div => (x, self.wide.floor),
            Map::Pow => (each!(c; y => y * Real::log(y.abs())), 2.0 * wide),
            _ => return own,
        };
        each!(c; own, size, y => own + y.is_finite().pick(or_zero(size * per_square * size), 0.0))
    }

    /// The node's whole variance, and how each argument's error reaches it.
    pub(super) fn with_passed_errors<C: Columns>(
        &self,
        c: &mut C,
        call: Call<C::Column>,
        own: C::Column,
    ) -> (C::Column, Passages<C::Column>) {
        let (map, y) = (call.map, call.values[call.map.arity()]);
        let propagations = [0, 1, 2].map(|which| self.propagation(c, call, which));
        let mut variance = own;
        let mut pending = propagations.iter().flatten().map(|own| (own.slope, own.variance));
        while let Some((sa, va)) = pending.next() {
            variance = if let Some((sb, vb)) = pending.next() {
                // A product of errors has a long tail, hence the factor.
                let both = if map == Map::Mul { 4.0 } else { 0.0 };
                each!(c; variance, y, sa, va, sb, vb => {
                    variance + y.is_finite().pick(passed(sa, va) + passed(sb, vb), 0.0) + or_zero(va * vb * both)
                })
            } else {
                each!(c; variance, y, sa, va => variance + y.is_finite().pick(passed(sa, va), 0.0))
            };
        }
        (self.beyond_derivatives(c, call, variance), propagations)
    }

    fn propagation<C: Columns>(
        &self,
        c: &mut C,
        call: Call<C::Column>,
        which: usize,
    ) -> Option<Propagation<C::Column>> {
        let (Call { map, values, .. }, node) = (call, &self.formula.nodes[call.id]);
        let variance = call.variances[which].filter(|_| map.curve() != Curve::Comparison)?;
        let mut derivative = c.slopes(map, which, &values);
        if matches!(map, Map::Add | Map::Sub) && c.may_hold([variance], |[variance]| variance >= UNBOUNDED) {
            // A padded token's score is unbounded, but its mask still leaves it no weight.
            let (x, other) = (values[which], values[1 - which]);
            derivative = each!(c; derivative, variance, x, other => {
                let is_mask = other.abs().is_above(x.abs().at_least(1.0) * MASK_RATIO);
                (variance.is_at_least(UNBOUNDED) & is_mask).pick(0.0, derivative)
            });
        }
        let mut propagation = Propagation { derivative, slope: derivative, variance };
        if which == usize::from(matches!(map, Map::Div | Map::CopySign)) && matches!(node.op, Op::Map(_)) {
            let is_positive = self.model.detail == Detail::Realistic && self.traits[node.args[which]].positive;
            propagation.slope = steepest(c, (map, which), &values, propagation, is_positive);
        }
        Some(propagation)
    }

    /// What first derivatives miss: a squared error, and choices that may go the other way.
    fn beyond_derivatives<C: Columns>(&self, c: &mut C, call: Call<C::Column>, variance: C::Column) -> C::Column {
        let (Call { id, map, values: [a, b, other, _], .. }, backward) = (call, self.formula.nodes[call.id].backward);
        let [va, vb, vc] = call.variances.map(|variance| variance.unwrap_or(c.zeros()));
        match map {
            Map::Square if call.variances[0].is_some() => each!(c; variance, va => variance + va * va * 12.0),
            Map::Uncertain => {
                let deviation = if self.model.loose { other } else { b };
                each!(c; variance, deviation => variance + deviation * deviation)
            }
            Map::Accumulated => {
                let (per_term, longest) = (self.wide.relative, self.chain(usize::MAX) as f64);
                each!(c; variance, a, b => variance + a.is_finite().pick(b.at_least(0.0).at_most(longest) * per_term * a * a, 0.0))
            }
            Map::Chosen => each!(c; va, b => b.equals(IN_DOUBT).pick(va, 0.0)),
            Map::Sign if backward => each!(c; variance, a => a.equals(0.0).pick(FLIP_VARIANCE, variance)),
            Map::Max | Map::Min => {
                each!(c; variance, a, b, va, vb => too_close(a, b, va, vb).pick(va.at_least(vb), variance))
            }
            Map::Where if call.variances[0].is_some() => each!(c; variance, va, vb, vc, b, other => {
                va.is_above(0.0).pick(vb.at_least(vc) + or_zero((b - other) * (b - other) * FLIP_VARIANCE), variance)
            }),
            _ if map.curve() == Curve::Comparison => {
                let on_a_tie = match map {
                    _ if !backward => 0.0,
                    Map::Equal if self.model.free_ties => TIED_SHARE_VARIANCE,
                    Map::Equal => 0.0,
                    _ => FLIP_VARIANCE,
                };
                let when_close = if self.decides_on_inputs(id) { 0.0 } else { FLIP_VARIANCE };
                each!(c; a, b, va, vb => {
                    let tie = a.equals(b).pick(on_a_tie, 0.0);
                    too_close(a, b, va, vb).pick(tie.at_least(when_close), tie)
                })
            }
            _ => variance,
        }
    }
}

/// Zero where `x` is a power of two: only then are both it and its reciprocal exact.
fn unless_power_of_two<C: Columns>(c: &mut C, x: C::Column, variance: C::Column) -> C::Column {
    let reciprocal = each!(c; x => 1.0 / x);
    let [short, short_reciprocal] = [x, reciprocal].map(|own| c.rounded(Format::BFloat16, own));
    each!(c; variance, x, short, short_reciprocal => {
        (short.equals(x) & (short * short_reciprocal).equals(1.0)).pick(0.0, variance)
    })
}

/// The derivative or, where the function bends within reach of an argument's error, the steeper secant to the ends of
/// that reach. An argument that `is_positive` cannot reach a pole.
fn steepest<C: Columns>(
    c: &mut C,
    (map, which): (Map, usize),
    values: &[C::Column; 4],
    Propagation { derivative, variance, .. }: Propagation<C::Column>,
    is_positive: bool,
) -> C::Column {
    const SMALL: f64 = 1.0 / (64.0 * 64.0);
    const INFINITY: f64 = f64::INFINITY;
    let (x, y, curve) = (values[which], values[map.arity()], map.curve());
    let (absolute, relative) = match curve {
        Curve::Linear | Curve::Comparison | Curve::Choice => return derivative,
        Curve::Smooth => (SMALL, 0.0),
        Curve::Root | Curve::Pole => (0.0, SMALL),
        Curve::Edge | Curve::Step => (0.0, 0.0),
    };
    #[inline(always)]
    fn bends<N: Real>(x: N, variance: N, [absolute, relative]: [f64; 2]) -> N::Flag {
        variance.is_above(x * relative * x + absolute)
    }
    let least = [absolute, relative];
    if !c.may_hold([x, variance], |[x, variance]| bends(x, variance, least)) {
        return derivative;
    }
    let deviation = each!(c; variance => variance.sqrt());
    let mut slope = each!(c; variance, y => (variance.equals(INFINITY) & !y.equals(0.0)).pick(INFINITY, 0.0));
    // A jump that does happen should score a z of 2; the far end of a curve, one of `MAX_DEVIATIONS`.
    let score = if curve == Curve::Step { 2.0 } else { MAX_DEVIATIONS };
    // An exponential is always steeper above.
    for direction in
        [MAX_DEVIATIONS, -MAX_DEVIATIONS].into_iter().take(if matches!(map, Map::Exp | Map::Exp2) { 1 } else { 2 })
    {
        let mut moved = each!(c; x, deviation => x + deviation * direction);
        if is_positive {
            moved = each!(c; moved, x => moved.at_least(x / MAX_DEVIATIONS));
        }
        let mut shifted = *values;
        shifted[which] = moved;
        let (image, power) = (c.values(map, &shifted), values[1]);
        slope = each!(c; slope, image, y, deviation => slope.at_least((image - y).abs() / (deviation * score)));
        // Past a pole or an edge of the domain, any value is possible.
        slope = match map {
            Map::Log => each!(c; slope, moved, x => (moved * x).is_at_most(0.0).pick(INFINITY, slope)),
            Map::Pow => each!(c; slope, moved, x, y, power => {
                (power.is_below(0.0) & (moved * x).is_at_most(0.0) & !y.equals(0.0)).pick(INFINITY, slope)
            }),
            _ if curve == Curve::Pole => {
                each!(c; slope, moved, x, y => ((moved * x).is_at_most(0.0) & !y.equals(0.0)).pick(INFINITY, slope))
            }
            // tan is increasing except at its poles, and lgamma has one at each whole number up to zero.
            Map::Tan => each!(c; slope, image, y => ((image - y) * direction).is_at_least(0.0).pick(slope, INFINITY)),
            Map::Lgamma => each!(c; slope, moved, x => {
                (x.at_most(moved).is_at_most(0.0) & !x.floor().equals(moved.floor())).pick(INFINITY, slope)
            }),
            _ if curve == Curve::Edge => each!(c; slope, image => image.equals(image).pick(slope, INFINITY)),
            _ => slope,
        };
    }
    slope = each!(c; slope, derivative, x, variance => bends(x, variance, least).pick(slope, derivative));
    if !map.rounds_to_whole() {
        return slope;
    }
    // Rounding to whole numbers passes an error on, and adds no more than a flip.
    each!(c; slope, y, variance => {
        (variance.is_finite() | y.equals(0.0)).pick(slope.at_most((FLIP_VARIANCE / variance + 1.0).sqrt()), slope)
    })
}
