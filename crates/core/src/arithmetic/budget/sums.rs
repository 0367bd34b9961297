//! The error of a sum.
//!
//! Each addition rounds a partial sum. For `n` terms in an unknown order with total `S`, the partial
//! sums' squares add up to about `n (S^2 / 3 + sum(t^2) / 2)`: a linear drift plus a random walk.

use super::{
    Budget, Detail, FIRST_SAMPLE, Rounding, SAMPLING_MARGIN, UNBOUNDED, mean_square, or_zero, sample_signs, signed,
    sum_variance,
};
use crate::Format;
use crate::arithmetic::MAX_PLANES;
use crate::arithmetic::totals::{Compensated, Totals};
use crate::formula::real::{Flag, Real};
use crate::formula::{Id, Op};
use crate::machine::simd::total_of;
use crate::numbers::random::Key;
use crate::tensor::block::Span;

/// The longest chain of additions that a tight budget allows.
pub(crate) const MAX_CHAIN_LENGTH: usize = 4096;

/// A loose budget lets a sum of this many terms stay in the storage format.
pub(super) const SHORT_SUM: usize = 4;

/// The largest error, relative to the terms' magnitudes, that adding a wide sum in its own order may show.
/// Beyond it the accumulator is saturated: it drops terms, which does not count as rounding.
const MAX_DRIFT: f64 = 1.0 / 1024.0;

/// Beside 16-bit rounding, the order of so few wide additions does not matter.
const FEW_TERMS: usize = 256;

#[derive(Clone, Default)]
pub(crate) struct Sum {
    totals: Totals,
    count: usize,
    /// The number of terms that the whole sum has.
    length: usize,
    inexact_terms: bool,
    trace: Option<Box<Trace>>,
}

/// What a thorough budget measures by adding the terms in their own order.
#[derive(Clone)]
struct Trace {
    accumulator: Format,
    wide: Format,
    chain: usize,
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
        if self.model.any_order { terms } else { terms.min(MAX_CHAIN_LENGTH) }
    }

    /// Whether the budget also adds a sum's terms in their own order.
    pub(super) fn follows_order(&self, id: Id, terms: usize) -> bool {
        let is_slight = self.model.working < Format::Float32 && self.accumulator(id, terms) >= Format::Float32;
        self.model.has_samples() && !(is_slight && terms <= FEW_TERMS)
    }

    /// The variance that the additions cause, whatever their order: per square of the total, per sum of the terms'
    /// squares, and by underflow.
    #[inline(always)]
    pub(super) fn additions<N: Real>(rounding: Rounding, chain: N) -> [N; 3] {
        [chain * (rounding.relative / 3.0), chain * (rounding.relative / 2.0), chain * rounding.floor]
    }

    /// The variance that a sum adds in its first `count` terms of `length`. `in_order` was measured in term order.
    #[inline(always)]
    pub(super) fn error_of_sum<N: Real>(
        &self,
        id: Id,
        length: usize,
        [count, total, squares]: [N; 3],
        in_order: f64,
    ) -> N {
        let (node, rounding) = (&self.formula.nodes[id], Rounding::to(self.accumulator(id, length)));
        let [per_total, per_square, floor] = Self::additions(rounding, count.at_most(self.chain(usize::MAX) as f64));
        let additions = per_total * total * total + per_square * squares + squares.is_above(0.0).pick(floor, 0.0);
        let is_copy = count.is_at_most(1.0) & (!matches!(node.op, Op::Reduce { .. })).into();
        (is_copy | node.integer.into())
            .pick(0.0, or_zero(additions.at_least(in_order) + self.traits[id].rounding.of(total)))
    }

    /// Completes a sum's element from its value, inherited variance and samples, given its own variance.
    #[inline(always)]
    pub(super) fn settle(&self, id: Id, own: f64, element: &mut [f64; MAX_PLANES]) {
        let own = if self.formula.nodes[id].integer { 0.0 } else { own };
        element[1] = sum_variance(element[0], element[1], own);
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
        let trace = budget.follows_order(id, length).then(|| {
            Box::new(Trace {
                accumulator: budget.accumulator(id, length),
                wide: budget.model.wide,
                chain: budget.chain(length).max(1),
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
        let inexact_terms = node.args.iter().any(|&arg| budget.inexact[arg]);
        Self { length, trace, inexact_terms, ..Self::default() }
    }

    pub(super) fn of_totals(totals: Totals, length: usize) -> Self {
        Self { totals, count: length, length, ..Self::default() }
    }

    #[inline]
    pub(super) fn add(&mut self, terms: Span) {
        self.totals.values.add_all(terms.values());
        self.totals.squares += total_of(terms.values(), |term| term * term);
        for (total, plane) in self.totals.errors.iter_mut().zip(1..terms.planes).filter(|_| self.inexact_terms) {
            *total += total_of(terms.plane(plane), |error| error);
        }
        if let Some(trace) = &mut self.trace {
            trace.follow(terms.values(), self.count);
        }
        self.count += terms.len;
    }

    pub(super) fn merge(&mut self, next: &Self) {
        self.totals.values.merge(&next.totals.values);
        self.totals.squares += next.totals.squares;
        self.totals.errors.iter_mut().zip(next.totals.errors).for_each(|(total, next)| *total += next);
        self.count += next.count;
    }

    #[inline]
    pub(super) fn finish(&self, budget: &Budget, id: Id, element: &mut [f64; MAX_PLANES]) {
        let in_order = self.trace.as_ref().map_or(0.0, |trace| {
            let is_capped = trace.accumulator >= Format::Float32 && !budget.model.stalls;
            let most = if is_capped { (MAX_DRIFT * trace.sizes).powi(2) } else { f64::INFINITY };
            trace.variance(Rounding::to(trace.accumulator), self.count).min(most)
        });
        element[0] = self.totals.values.value();
        element[1..].copy_from_slice(&self.totals.errors);
        let own = budget.error_of_sum(id, self.length, [self.count as f64, element[0], self.totals.squares], in_order);
        budget.settle(id, own, element);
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
        // Terms far below the largest are absorbed entirely, in any order that adds the largest early.
        let rest = self.sizes - self.largest;
        let lost = rest < 4.0 * self.accumulator.unit_roundoff() * self.largest * count as f64;
        let absorbed = if lost { rest * self.chain.min(count) as f64 / count as f64 / 4.0 } else { 0.0 };
        (independent * (1.0 + repeated)).max(self.worst_error.powi(2) / 2.0).max(absorbed * absorbed)
    }
}
