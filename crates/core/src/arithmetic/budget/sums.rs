//! The error of a sum.
//!
//! Each addition rounds a partial sum. For `n` terms in an unknown order with total `S`, the partial
//! sums' squares add up to about `n (S^2 / 3 + sum(t^2) / 2)`: a steady climb plus a random walk.

use super::{
    Budget, Detail, FIRST_SAMPLE, Rounding, SAMPLING_MARGIN, UNBOUNDED, mean_square, or_zero, sample_signs, signed,
};
use crate::Format;
use crate::arithmetic::MOST_PLANES;
use crate::arithmetic::exact::Compensated;
use crate::formula::{Id, Op};
use crate::machine::simd::{pick, total_of};
use crate::numbers::random::Key;
use crate::tensor::block::Span;

/// The longest chain of additions that a tight budget allows.
pub(crate) const LONGEST_CHAIN: usize = 4096;

/// A loose budget lets a sum of this many terms stay in the storage format.
const SHORT_SUM: usize = 4;

/// The most deviation, as a share of the terms' sizes, that following a wide sum's own order may find.
/// Beyond it the total has stalled, which is lost digits and no longer rounding.
const MOST_DRIFT: f64 = 1.0 / 1024.0;

#[derive(Clone, Default)]
pub(crate) struct Sum {
    total: Compensated,
    count: usize,
    squares: f64,
    variance: f64,
    /// The number of terms that the whole sum has.
    length: usize,
    inexact_terms: bool,
    rounding_of_terms: f64,
    trace: Option<Box<Trace>>,
}

/// What a thorough budget learns by following the terms in their own order.
#[derive(Clone)]
struct Trace {
    accumulator: Format,
    wide: Format,
    chain: usize,
    samples: [f64; MOST_PLANES - FIRST_SAMPLE],
    /// The chain so far, as a kernel adds it up and exactly.
    rounded: f64,
    exact: Compensated,
    /// The error of finished chains, and the largest that the whole error has been.
    settled_error: f64,
    worst_error: f64,
    partial_squares: f64,
    previous: f64,
    repeats: usize,
    sizes: f64,
    largest: f64,
}

impl Budget<'_> {
    pub(super) fn accumulator(&self, id: Id, terms: usize) -> Format {
        if self.model.loose && terms <= SHORT_SUM {
            self.traits[id].format.min(self.model.accumulator)
        } else {
            self.model.accumulator
        }
    }

    pub(super) fn chain(&self, terms: usize) -> usize {
        if self.model.any_order { terms } else { terms.min(LONGEST_CHAIN) }
    }

    /// The variance that the additions cause, whatever their order.
    #[inline(always)]
    pub(super) fn additions(rounding: Rounding, chain: usize, total: f64, squares: f64) -> f64 {
        let floor = pick(squares > 0.0, rounding.floor, 0.0);
        chain as f64 * (rounding.relative * (total * total / 3.0 + squares / 2.0) + floor)
    }

    /// Completes a sum's element from its value, inherited variance and samples, given its own variance.
    #[inline(always)]
    pub(super) fn settle(&self, id: Id, own: f64, element: &mut [f64; MOST_PLANES]) {
        let own = if self.formula.nodes[id].integer { 0.0 } else { own };
        element[1] = if element[1] < UNBOUNDED { element[1] + own } else { f64::INFINITY };
        if self.model.has_samples() {
            let is_realistic = self.model.detail == Detail::Realistic && element[1] < UNBOUNDED;
            let is_unsampled = || self.formula.nodes[id].args.iter().any(|&arg| self.traits[arg].unsampled);
            // The places that an update might have reached all hold zero, and must not share their signs.
            let (added, source) =
                if is_realistic && is_unsampled() { (element[1], element[0] + element[1]) } else { (own, element[0]) };
            let signs = sample_signs(Key::new(id as u64), source, 0.0);
            for (sample, error) in element[FIRST_SAMPLE..].iter_mut().enumerate() {
                *error += signed(added.sqrt(), signs, sample);
            }
            let shown = mean_square(element[FIRST_SAMPLE..].iter().copied());
            element[1] = element[1].max(shown).min(if is_realistic { SAMPLING_MARGIN * shown } else { f64::INFINITY });
        }
        if !element[0].is_finite() {
            element[1..].fill(0.0);
        }
    }
}

impl Sum {
    pub(super) fn new(budget: &Budget, id: Id, length: usize) -> Self {
        let node = &budget.formula.nodes[id];
        let trace = budget.model.has_samples().then(|| {
            Box::new(Trace {
                accumulator: budget.accumulator(id, length),
                wide: budget.model.wide,
                chain: budget.chain(length).max(1),
                samples: Default::default(),
                rounded: 0.0,
                exact: Compensated::default(),
                settled_error: 0.0,
                worst_error: 0.0,
                partial_squares: 0.0,
                previous: f64::NAN,
                repeats: 0,
                sizes: 0.0,
                largest: 0.0,
            })
        });
        let inexact_terms = node.args.iter().any(|&arg| budget.inherits(id, arg));
        let rounding_of_terms = if matches!(node.op, Op::Reduce { .. }) { budget.rounding_of_terms(id) } else { 0.0 };
        Self { length, trace, inexact_terms, rounding_of_terms, ..Self::default() }
    }

    #[inline]
    pub(super) fn add(&mut self, terms: Span) {
        self.total.add_all(terms.values());
        self.squares += total_of(terms.values(), |term| term * term);
        if self.inexact_terms {
            self.variance += total_of(terms.plane(1), |variance| variance);
        }
        if let Some(trace) = &mut self.trace {
            if self.inexact_terms {
                for (k, sample) in trace.samples.iter_mut().enumerate() {
                    *sample += total_of(terms.plane(FIRST_SAMPLE + k), |error| error);
                }
            }
            trace.follow(terms.values(), self.count);
        }
        self.count += terms.len;
    }

    pub(super) fn merge(&mut self, next: &Self) {
        self.total.merge(&next.total);
        self.count += next.count;
        self.squares += next.squares;
        self.variance += next.variance;
    }

    #[inline]
    pub(super) fn finish(&self, budget: &Budget, id: Id, element: &mut [f64; MOST_PLANES]) {
        let total = self.total.value();
        let (rounding, chain) = (Rounding::to(budget.accumulator(id, self.length)), budget.chain(self.count));
        let mut own = Budget::additions(rounding, chain, total, self.squares);
        if let Some(trace) = &self.trace {
            element[FIRST_SAMPLE..].copy_from_slice(&trace.samples);
            let is_capped = trace.accumulator >= Format::Float32 && !budget.model.stalls;
            let most = if is_capped { (MOST_DRIFT * trace.sizes).powi(2) } else { f64::INFINITY };
            own = own.max(trace.variance(rounding, self.count).min(most));
        }
        let is_copy = self.count <= 1 && !matches!(budget.formula.nodes[id].op, Op::Reduce { .. });
        (element[0], element[1]) = (total, self.variance + or_zero(self.rounding_of_terms * self.squares));
        budget.settle(id, if is_copy { 0.0 } else { or_zero(own + budget.traits[id].rounding.of(total)) }, element);
    }
}

impl Trace {
    fn follow(&mut self, terms: &[f64], before: usize) {
        let mut room = self.chain - before % self.chain;
        for &term in terms {
            let term = self.wide.round_quickly(term);
            self.rounded = self.accumulator.round_quickly(self.rounded + term);
            self.exact.add(term);
            let partial = self.exact.value();
            let error = self.settled_error + (self.rounded - partial);
            if error.is_finite() {
                self.worst_error = self.worst_error.max(error.abs());
            }
            self.partial_squares += partial * partial;
            self.repeats += usize::from(term == self.previous && term != 0.0);
            (self.previous, self.sizes, self.largest) = (term, self.sizes + term.abs(), self.largest.max(term.abs()));
            room -= 1;
            if room == 0 {
                (self.settled_error, self.rounded, self.exact, room) = (error, 0.0, Compensated::default(), self.chain);
            }
        }
    }

    fn variance(&self, rounding: Rounding, count: usize) -> f64 {
        let independent = rounding.relative * self.partial_squares;
        // A repeated term is rounded the same way each time, so those errors add up linearly.
        let repeated =
            if self.worst_error > 0.0 { self.repeats as f64 / count as f64 * self.chain as f64 / 9.0 } else { 0.0 };
        // Terms far below the largest are lost whole, in any order that meets it early.
        let rest = self.sizes - self.largest;
        let lost = rest < 4.0 * self.accumulator.unit_roundoff() * self.largest * count as f64;
        let absorbed = if lost { rest * self.chain.min(count) as f64 / count as f64 / 4.0 } else { 0.0 };
        (independent * (1.0 + repeated)).max(self.worst_error.powi(2) / 2.0).max(absorbed * absorbed)
    }
}
