//! An error at some thousands of elements, and how much of it another computation leaves.

use std::collections::HashSet;

use crate::Format;
use crate::verdict::limits::{CAP, SLACK_DEVIATIONS};
use crate::verdict::measure::score::{Allowance, Sample};

#[derive(Debug, Clone, Copy)]
pub struct Point {
    pub actual: f64,
    pub truth: f64,
    /// One deviation of harmless rounding, the output's own included.
    pub unit: f64,
    /// What wide arithmetic may add.
    slack: f64,
}

/// The suspects of a broken budget, and after them elements from all over the output.
#[derive(Clone)]
pub struct Residual {
    pub points: Vec<Point>,
    pub suspects: usize,
    pub allowance: Allowance,
}

impl Residual {
    /// `tight` and `harmless` have the same elements.
    pub fn new(tight: &[Sample], harmless: &[Sample], suspects: usize, allowance: Allowance) -> Self {
        let point = |(tight, harmless): (&Sample, &Sample)| Point {
            actual: tight.actual,
            truth: tight.truth,
            unit: (harmless.deviation + allowance.half_ulp(tight.truth, tight.truth)).max(1e-300),
            slack: SLACK_DEVIATIONS * tight.deviation,
        };
        Self { points: tight.iter().zip(harmless).map(point).collect(), suspects, allowance }
    }

    /// The same elements in a run on slightly different inputs.
    pub fn moved(&self, actual: impl Iterator<Item = f64>, truth: &[f64]) -> Self {
        let point = |((point, actual), &truth): ((&Point, f64), &f64)| Point { actual, truth, ..*point };
        Self { points: self.points.iter().zip(actual).zip(truth).map(point).collect(), ..*self }
    }

    pub fn suspects(&self) -> &[Point] {
        &self.points[..self.suspects]
    }

    pub fn truth(&self) -> Vec<f64> {
        self.points.iter().map(|point| point.truth).collect()
    }

    /// The suspects' distances from `expected`, rounded as the output is: signed, in units, and capped.
    pub fn errors(&self, expected: &[f64]) -> Vec<f64> {
        let rounded = |value: f64| self.allowance.format.map_or(value, |format| format.round(value));
        let error = |(point, &expected): (&Point, &f64)| {
            let (actual, expected) = (rounded(point.actual), rounded(expected));
            let is_equal = actual == expected || (actual.is_nan() && expected.is_nan());
            let error = if is_equal { 0.0 } else { (actual - expected) / point.unit };
            if error.is_nan() { CAP } else { error.clamp(-CAP, CAP) }
        };
        self.suspects().iter().zip(expected).map(error).collect()
    }

    /// Every element's distance from `expected`, signed, in units of its weight. Zero where that is not finite.
    pub fn in_units(&self, expected: &[f64]) -> Vec<f64> {
        let error = |(point, expected): (&Point, &f64)| (point.actual - expected) / Self::weight(point);
        self.points.iter().zip(expected).map(error).map(|error| if error.is_finite() { error } else { 0.0 }).collect()
    }

    /// How far an element is from `expected`, beyond what a sound kernel may be.
    pub fn excess(&self, point: &Point, expected: f64) -> f64 {
        // An edit may move a value that had no error at all.
        let slack = point.slack + self.wide_slack() * (expected - point.truth).abs().min(f64::MAX);
        (self.allowance.excess(point.actual, expected) - slack).max(0.0)
    }

    fn wide_slack(&self) -> f64 {
        let wide = self.allowance.format.unwrap_or(Format::Float64).max(Format::Float32);
        CAP * wide.unit_roundoff()
    }

    /// The size that an element's error is measured against. A large error is its own measure, so that a near
    /// miss of it counts as near.
    pub fn weight(point: &Point) -> f64 {
        let error = (point.actual - point.truth).abs();
        if error.is_finite() { point.unit.max(error / CAP) } else { point.unit }
    }

    fn energy(&self, points: &[Point], expected: impl Iterator<Item = f64>) -> f64 {
        let square = |(point, expected): (&Point, f64)| {
            let excess = self.excess(point, expected) / Self::weight(point);
            if excess.is_nan() { 0.0 } else { excess.min(2.0 * CAP).powi(2) }
        };
        points.iter().zip(expected).map(square).sum()
    }

    /// The share of the suspects' error energy that is left beside `values`, with any that these add elsewhere.
    /// NaN if there is no error on either side.
    pub fn left_by(&self, values: &[f64]) -> f64 {
        let (suspects, others) = self.points.split_at(self.suspects);
        let own = |points: &[Point]| self.energy(points, points.iter().map(|point| point.truth));
        let added = self.energy(others, values[self.suspects..].iter().copied()) - own(others);
        (self.energy(suspects, values.iter().copied()) + added.max(0.0)) / own(suspects)
    }

    /// The share of elements that a sound kernel for `values` could have given.
    pub fn share_matched(&self, values: &[f64]) -> f64 {
        let is_matched =
            |&(point, &value): &(&Point, &f64)| self.excess(point, value) <= point.slack + point.unit / CAP;
        self.points.iter().zip(values).filter(is_matched).count() as f64 / self.points.len() as f64
    }

    /// The distances from `values`, in deviations of harmless rounding. Where a value is larger than the truth,
    /// so is its rounding: by `roundoff` times the difference.
    pub fn beside(&self, values: &[f64], roundoff: f64) -> impl Iterator<Item = f64> {
        let z = move |(point, &value): (&Point, &f64)| {
            let growth = (value.abs() - point.truth.abs()).max(0.0);
            (self.excess(point, value) / (point.unit + roundoff * growth)).min(CAP)
        };
        self.points.iter().zip(values).map(z)
    }

    /// How many different true values the suspects have, beyond what rounding would tell apart.
    pub fn distinct_truths(&self) -> usize {
        let code = |point: &Point| if point.truth.abs() < point.unit { 0 } else { (point.truth as f32).to_bits() };
        self.suspects().iter().map(code).collect::<HashSet<_>>().len()
    }
}

/// The energy that the errors of several runs have in common, and its standard error.
pub fn steady_energy(runs: &[Vec<f64>]) -> (f64, f64) {
    let (count, mut steady, mut variance) = (runs.len() as f64, 0.0, 0.0);
    for at in 0..runs[0].len() {
        let (sum, squares) = runs.iter().fold((0.0, 0.0), |sums, run| (sums.0 + run[at], sums.1 + run[at] * run[at]));
        steady += sum * sum - squares;
        variance += ((squares - sum * sum / count) / (count - 1.0)).powi(2);
    }
    let pairs = count * (count - 1.0);
    (steady / pairs, (2.0 * variance / pairs).sqrt())
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn energy(errors: &[f64]) -> f64 {
    errors.iter().map(|error| error * error).sum()
}
