//! The budget: beside each true value, the variance of the error that rounding alone can cause.
//!
//! Variances treat errors as independent. A *thorough* budget also carries eight signed samples of the
//! error, propagated by derivatives, which see what variances miss: one error broadcast and summed,
//! and equal values rounding alike. It costs five times as much, so it runs only before a failing verdict.
//!
//! Through many softmaxes and norms, variances grow without bound, since they never cancel. Samples do
//! cancel. So a *realistic* budget holds each variance to a small multiple of what its samples show.

mod as_formula;
mod blocks;
mod codes;
mod columns;
mod factors;
mod maps;
mod misplaced;
mod model;
mod products;
mod sums;
mod weighted;

use std::sync::Arc;

pub(crate) use model::{Detail, Model};
pub(crate) use sums::MAX_CHAIN_LENGTH;

use super::{Arithmetic, Exact, Factors, MAX_PLANES, Totals};
use crate::Format;
use crate::formula::real::{Flag, Real};
use crate::formula::{Curve, Formula, Id, Map, Matrices, Node, Op, quantisers};
use crate::machine::simd::{largest_of, pick, position_of};
use crate::numbers::random::Key;
use crate::tensor::block::{Block, Span};

/// The planes after value and variance hold the signed samples.
const FIRST_SAMPLE: usize = 2;
const SAMPLES: usize = MAX_PLANES - FIRST_SAMPLE;

/// A right kernel's value is assumed to lie within this many standard deviations of the true one.
const MAX_DEVIATIONS: f64 = 6.0;

/// A realistic variance is at most this multiple of its samples' mean square, which eight samples give only roughly.
const SAMPLING_MARGIN: f64 = 4.0;

/// A variance from here on stands for a value that rounding has left unbounded.
const UNBOUNDED: f64 = 1e100;

/// The variance of one rounding.
#[derive(Debug, Clone, Copy)]
struct Rounding {
    /// Per unit of the value's square.
    relative: f64,
    floor: f64,
}

impl Rounding {
    fn to(format: Format) -> Self {
        let unit = format.unit_roundoff();
        match format {
            // The truth is no better than the kernel here, and a smaller floor would underflow.
            Format::Float64 => Self { relative: 2.0 * unit * unit / 3.0, floor: 1e-300 },
            // Results below float32's normal range may be flushed to zero.
            _ => Self {
                relative: unit * unit / 3.0,
                floor: ((unit * format.smallest_normal()).powi(2) / 3.0).max(Format::Float32.smallest_normal().powi(2)),
            },
        }
    }

    #[inline(always)]
    fn of<N: Real>(self, value: N) -> N {
        let variance = value * self.relative * value;
        value.equals(0.0).pick(0.0, variance.is_above(self.floor).pick(variance, self.floor))
    }

    #[inline(always)]
    fn of_finite<N: Real>(self, value: N) -> N {
        value.is_finite().pick(self.of(value), 0.0)
    }
}

/// Zero in place of NaN: an exact zero times an unbounded error is still zero.
#[inline(always)]
fn or_zero<N: Real>(variance: N) -> N {
    variance.is_above(0.0).pick(variance, 0.0)
}

/// Whether two inexact values may compare either way. Equal values with equal errors are one value.
#[inline(always)]
fn too_close<N: Real>(a: N, b: N, variance_a: N, variance_b: N) -> N::Flag {
    let gap = a - b;
    (gap * gap).is_below((variance_a + variance_b) * (MAX_DEVIATIONS * MAX_DEVIATIONS))
        & !(gap.equals(0.0) & variance_a.equals(variance_b))
}

/// The variance of a sum, from what its terms bring and what it adds.
#[inline(always)]
fn sum_variance<N: Real>(total: N, inherited: N, own: N) -> N {
    total.is_finite().pick(inherited.is_below(UNBOUNDED).pick(inherited + own, f64::INFINITY), 0.0)
}

#[derive(Clone)]
pub(crate) struct Budget<'a> {
    formula: &'a Formula,
    model: Model,
    wide: Rounding,
    /// For each node, the properties that do not depend on the input values.
    traits: Arc<[Traits]>,
    /// For each node, whether its variance can be other than zero.
    inexact: Arc<[bool]>,
    /// For each node, whether a backward pass routes a gradient by it.
    routes_gradient: Arc<[bool]>,
}

#[derive(Clone, Copy)]
struct Traits {
    format: Format,
    rounding: Rounding,
    /// A kernel has to compute it. What only moves inputs has the same value in every right kernel.
    computed: bool,
    /// It is never negative, however large its error.
    positive: bool,
    /// It was rounded to whole numbers, and has since met only other whole numbers.
    whole: bool,
    /// It holds indices that a selection took from inexact keys.
    chosen: bool,
    /// Since the last sum, uncertain indices have added to its variance but not to its samples.
    unsampled: bool,
    part: quantisers::Part,
}

/// `traits` are those of the nodes before this one.
fn is_whole(formula: &Formula, node: &Node, traits: &[Traits]) -> bool {
    let args = match node.op {
        Op::Map(map) if map.rounds_to_whole() => return true,
        Op::Map(Map::Where) => &node.args[1..],
        Op::Map(Map::Add | Map::Sub | Map::Mul | Map::Neg | Map::Abs | Map::Max | Map::Min | Map::Cast)
        | Op::View(_)
        | Op::Splice { .. } => &node.args[..],
        _ => return false,
    };
    let is_whole_number =
        |arg: Id| formula.nodes[formula.behind_views(arg)].constant().is_some_and(|number| number.fract() == 0.0);
    args.iter().any(|&arg| traits[arg].whole)
        && args.iter().all(|&arg| traits[arg].whole || formula.nodes[arg].integer || is_whole_number(arg))
}

impl<'a> Budget<'a> {
    pub fn new(formula: &'a Formula, model: Model) -> Self {
        let (mut inexact, mut traits) = (Vec::<bool>::new(), Vec::<Traits>::new());
        for (id, (node, part)) in formula.nodes.iter().zip(quantisers::parts(formula)).enumerate() {
            let is_kept_wide = model.exact_codes && part.decides;
            let format = match () {
                _ if is_kept_wide => model.wide,
                _ if part.dequantises => model.working,
                _ => model.format_of(formula, id),
            };
            let stored_in = match node.op {
                Op::Input(input) if !(part.is_never_rounded || is_kept_wide) => formula.inputs[input].dtype.format(),
                _ => None,
            };
            let is_rounded = match node.op {
                Op::Input(_) => stored_in.is_some_and(|stored_in| model.loose && stored_in > format),
                Op::Constant(number) => !node.integer && !format.holds(number.0),
                Op::Map(Map::Uncertain) => true,
                _ => node.rounds(),
            };
            let has_doubt = match node.op {
                Op::Map(Map::Accumulated) => !node.integer,
                Op::Scatter { .. } => true,
                Op::Select { .. } => model.free_ties,
                _ => node.backward,
            };
            let args = || node.args.iter().map(|&arg| traits[arg]);
            let positive = match node.op {
                Op::Map(Map::Exp | Map::Exp2 | Map::Square | Map::Abs) => true,
                Op::Constant(number) => number.0 > 0.0,
                Op::Map(Map::Add | Map::Mul | Map::Div | Map::Sqrt | Map::Cast) | Op::View(_) | Op::Reduce { .. } => {
                    args().all(|arg| arg.positive)
                }
                _ => false,
            };
            let whole = is_whole(formula, node, &traits);
            let chosen = match node.op {
                Op::Select { .. } => inexact[node.args[0]],
                Op::Map(map) if map.curve() == Curve::Comparison => false,
                _ => node.integer && args().any(|arg| arg.chosen),
            };
            let unsampled = match node.op {
                Op::Scatter { .. } => inexact[node.args[1]] || args().any(|arg| arg.unsampled),
                // Indices have few values, so the samples of all their flips would have the same signs.
                Op::Map(Map::Equal) if args().any(|arg| arg.chosen) => true,
                _ => !node.is_sum() && args().any(|arg| arg.unsampled),
            };
            let (is_settled, rounding) = (node.op == Op::Map(Map::Settled), Rounding::to(format));
            let computed = !is_settled && (is_rounded || has_doubt || args().any(|arg| arg.computed));
            let is_perturbed = model.loose && stored_in.is_some();
            inexact.push(!is_settled && (computed || is_perturbed || node.args.iter().any(|&arg| inexact[arg])));
            traits.push(Traits { format, rounding, computed, positive, whole, chosen, unsampled, part });
        }
        let gradients = (0..formula.outputs.len()).filter(|&output| !formula.differentiated_by(output).is_empty());
        let routes_gradient = formula.needed(&gradients.map(|output| formula.outputs[output].node).collect::<Vec<_>>());
        let (traits, inexact, routes_gradient) = (traits.into(), inexact.into(), routes_gradient.into());
        Self { formula, model, wide: Rounding::to(model.wide), traits, inexact, routes_gradient }
    }

    pub fn is_loose(&self) -> bool {
        self.model.loose
    }

    /// Whether a node compares or selects values that are exact in every right kernel.
    fn decides_on_inputs(&self, id: Id) -> bool {
        let node = &self.formula.nodes[id];
        let decides = match node.op {
            Op::Map(map) => matches!(map.curve(), Curve::Comparison | Curve::Step),
            _ => matches!(node.op, Op::Select { .. }),
        };
        decides && node.args.iter().all(|&arg| !self.traits[arg].computed)
    }

    /// Each element's variance, by whichever estimate is larger.
    pub fn variances<'s>(span: Span<'s>, room: &'s mut [f64]) -> &'s [f64] {
        if span.planes == FIRST_SAMPLE {
            return span.plane(1);
        }
        let samples: [&[f64]; SAMPLES] = std::array::from_fn(|k| span.plane(FIRST_SAMPLE + k));
        for (index, (widened, variance)) in room.iter_mut().zip(span.plane(1)).enumerate() {
            *widened = variance.max(mean_square(samples.map(|plane| plane[index])));
        }
        room
    }
}

/// One sign bit per sample. A value that underflows always errs towards zero.
#[inline(always)]
fn sample_signs(key: Key, value: f64, vanishes: f64) -> u64 {
    let bits = key.bits(if value.abs() < vanishes { 0 } else { value.to_bits() << 12 >> 32 });
    if value < 0.0 { !bits } else { bits }
}

#[inline(always)]
fn signed(size: f64, signs: u64, sample: usize) -> f64 {
    f64::from_bits(size.to_bits() ^ (signs >> sample << 63))
}

fn mean_square(samples: impl IntoIterator<Item = f64>) -> f64 {
    or_zero(samples.into_iter().map(|error| error * error).sum::<f64>() / SAMPLES as f64)
}

impl Arithmetic for Budget<'_> {
    type Sum = sums::Sum;

    fn planes(&self) -> usize {
        self.model.planes()
    }

    fn planes_of(&self, id: Id) -> usize {
        if self.inexact[id] { self.planes() } else { 1 }
    }

    fn leaf(&self, id: Id, block: &mut Block) {
        if self.inexact[id] {
            self.leaf_errors(id, block);
        }
    }

    fn map(&self, id: Id, map: Map, args: &[Span], out: &mut Block) {
        map.values(&super::values_of(args), out.plane_mut(0));
        if self.inexact[id] {
            self.map_errors(id, map, args, out);
        }
    }

    fn start_sum(&self, id: Id, terms: usize) -> sums::Sum {
        sums::Sum::new(self, id, terms)
    }

    fn add_terms(&self, sum: &mut sums::Sum, terms: Span) {
        sum.add(terms);
    }

    fn merger(&self) -> Option<fn(&mut sums::Sum, &sums::Sum)> {
        (!self.model.has_samples()).then_some(sums::Sum::merge)
    }

    fn finish_sum(&self, id: Id, sum: &sums::Sum, element: &mut [f64; MAX_PLANES]) {
        sum.finish(self, id, element);
    }

    fn sum_of_totals(&self, id: Id, terms: usize) -> Option<impl Fn(Totals) -> sums::Sum + Sync> {
        (!self.follows_order(id, terms)).then_some(move |totals| sums::Sum::of_totals(totals, terms))
    }

    /// The term with the largest variance among those that rounding could make the extreme one.
    fn runner_up(&self, terms: Span, best: usize) -> usize {
        let (values, variances) = (terms.values(), terms.plane(1));
        let (value, own) = (values[best], variances[best]);
        let doubt = |[other, variance]: [f64; 2]| pick(too_close(value, other, own, variance), variance, 0.0);
        let largest = largest_of([values, variances], doubt);
        let is_it = |at: &usize| doubt([values[*at], variances[*at]]) == largest;
        let later = |at: &usize| position_of(&variances[at + 1..], largest).map(|next| at + 1 + next);
        let first = position_of(variances, largest).filter(|_| largest > own);
        std::iter::successors(first, later).find(is_it).unwrap_or(best)
    }

    fn contract(&self, id: Id, factors: &mut dyn Factors, out: &mut [&mut [f64]]) {
        if self.inexact[id] { self.product(id, factors, out) } else { Exact.contract(id, factors, out) }
    }

    fn factorized(&self, id: Id, matrices: Matrices, matrix: Span, out: &mut [&mut [f64]]) {
        if self.inexact[id] {
            self.factor_errors(id, matrices, matrix, out);
        }
    }

    fn gathered(&self, id: Id, index: Span, out: &mut Block) {
        let args = &self.formula.nodes[id].args;
        let mut chooser = &self.formula.nodes[self.formula.behind_choice(args[1])];
        if self.formula.origin(args[1]).any_order && matches!(chooser.op, Op::Gather { .. }) {
            chooser = &self.formula.nodes[self.formula.behind_choice(chooser.args[0])];
        }
        // Sorted keys hardly move when two near ones swap; anything else picked by them may.
        let picks_own_keys = matches!(chooser.op, Op::Select { .. }) && chooser.args[0] == args[0];
        if self.inexact[args[1]] && !picks_own_keys {
            let doubted = out.plane_mut(1).iter_mut().zip(index.plane(1)).filter(|(_, doubt)| **doubt > 0.0);
            doubted.for_each(|(variance, _)| *variance = f64::INFINITY);
        }
    }

    fn misplaced(&self, size: usize, index: Span, updates: Span, add: &mut dyn FnMut(Option<usize>, f64)) {
        misplaced::add_variances(size, index, updates, add);
    }

    fn doubts_order(&self, id: Id) -> bool {
        self.model.free_ties || !self.decides_on_inputs(id)
    }

    fn may_swap(&self, id: Id, keys: Span, first: usize, second: usize) -> bool {
        let (values, variances) = (keys.values(), keys.plane(1));
        let is_free = || self.routes_gradient[id] || self.formula.unordered.contains(&id);
        let tied = self.model.free_ties && values[first] == values[second] && is_free();
        let is_close = too_close(values[first], values[second], variances[first], variances[second]);
        tied || (is_close && !self.decides_on_inputs(id))
    }
}
