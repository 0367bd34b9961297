//! On how many seeds a right kernel would fail a tolerance, estimated from one run.
//!
//! There are three ways to fail, and each function gives the number of elements that fail so in a run, on average.

use super::comparison::{Comparison, Element, Tolerance};

/// A distribution's tail is continued from this many of its largest values.
const TAIL: usize = 8;
/// Fewer elements have no tail to go by.
const FEWEST: usize = 64;
/// If this many failures were to be expected and the run has none, the estimate is wrong.
const REFUTED: f64 = 7.0;

impl Comparison {
    pub fn failure_chance(&self, tolerance: Tolerance) -> f64 {
        let failed = self.elements.iter().filter(|own| own.difference > tolerance.at(own.expected)).count();
        // Among several runs, a single failure may be a rare one.
        let failed = failed.saturating_sub(usize::from(self.runs > 1));
        let estimates = [self.by_last_rounding(tolerance), self.near_zero(tolerance), self.in_the_tail(tolerance)];
        let expected: f64 = estimates.into_iter().filter(|count| *count < REFUTED).sum();
        -(-expected.max(failed as f64) / self.runs as f64).exp_m1()
    }

    /// The dtype's steps are wider than the tolerance.
    fn by_last_rounding(&self, tolerance: Tolerance) -> f64 {
        let rounding = || self.elements.iter().filter(|own| own.rounds);
        // Two rounded results part where their unrounded ones lie on both sides of a boundary. Where they part by
        // more than a step, the cause is another.
        let flips = rounding().filter(|own| own.difference == self.step(own.expected)).count();
        let flip_rate = flips as f64 / rounding().count().max(1) as f64;
        let chance = |value: f64| match (self.step(value), tolerance.at(value)) {
            (step, allowed) if step <= allowed => 0.0,
            _ if self.is_shared => flip_rate,
            (step, allowed) => 1.0 - allowed / step,
        };
        let seen: f64 = rounding().map(|own| chance(own.expected.abs().next_down())).sum();
        // On another seed the largest values may reach the next power of two, whose steps are twice as wide. Many
        // functions never exceed 1.
        let tail = Tail::of(rounding().map(|own| own.expected.abs()));
        let next = tail.map(|tail| (tail, tail.largest.log2().ceil().exp2())).filter(|&(_, next)| next != 1.0);
        seen + next.map_or(0.0, |(tail, next)| tail.count_beyond(next) * chance(next))
    }

    /// A sum that cancels keeps its absolute error, while the relative tolerance vanishes with it.
    fn near_zero(&self, tolerance: Tolerance) -> f64 {
        let mut smallest: Vec<&Element> = self.elements.iter().filter(|own| own.expected != 0.0).collect();
        if smallest.len() < FEWEST || tolerance.rtol == 0.0 {
            return 0.0;
        }
        let count = (smallest.len() / 8).clamp(FEWEST / 2, 256);
        let by_size = |a: &&Element, b: &&Element| a.expected.abs().total_cmp(&b.expected.abs());
        smallest.select_nth_unstable_by(count, by_size);
        smallest.truncate(count);
        smallest.sort_unstable_by(by_size);
        let mean = |part: &[&Element]| part.iter().map(|own| own.difference).sum::<f64>() / part.len() as f64;
        // Relative errors would be a sixth as large in the first quarter as in the second half.
        let is_absolute = mean(&smallest[..count / 4]) >= 0.4 * mean(&smallest[count / 2..]);
        let has_both_signs = smallest.iter().any(|own| own.expected.signum() != smallest[0].expected.signum());
        if !(is_absolute && has_both_signs) {
            return 0.0;
        }
        // Each of these values could lie anywhere from zero to the largest of them.
        let reach = smallest[count - 1].expected.abs();
        let share = |own: &&Element| ((own.difference - tolerance.atol) / tolerance.rtol / reach).clamp(0.0, 1.0);
        smallest.iter().filter(|own| own.difference > self.step(own.expected)).map(share).sum()
    }

    /// The largest errors come near the tolerance. The last rounding is bounded, and so is left out.
    fn in_the_tail(&self, tolerance: Tolerance) -> f64 {
        let used = |own: &Element| {
            let (step, allowed) = (self.step(own.expected), tolerance.at(own.expected));
            let failing = if self.is_shared && step > 0.0 { ((allowed / step).floor() + 1.0) * step } else { allowed };
            // The squares of normal errors have an exponential tail.
            if own.difference > step { ((own.difference - step) / failing).powi(2) } else { 0.0 }
        };
        // A few outliers among zeros are no tail.
        let tail = Tail::of(self.elements.iter().map(used)).filter(|tail| tail.start > 0.0);
        tail.map_or(0.0, |tail| tail.count_beyond(1.0))
    }
}

/// An exponential tail, fitted to the largest of many values.
#[derive(Clone, Copy)]
struct Tail {
    start: f64,
    mean_excess: f64,
    largest: f64,
}

impl Tail {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<f64> = values.collect();
        (values.len() >= FEWEST).then_some(())?;
        let (above, &mut start, _) = values.select_nth_unstable_by(TAIL, |a, b| b.total_cmp(a));
        let mean_excess = above.iter().sum::<f64>() / TAIL as f64 - start;
        Some(Self { start, mean_excess, largest: above.iter().copied().fold(start, f64::max) })
    }

    fn count_beyond(self, limit: f64) -> f64 {
        let is_open = self.mean_excess > 0.0 && limit > self.start;
        if is_open { TAIL as f64 * ((self.start - limit) / self.mean_excess).exp() } else { 0.0 }
    }
}
