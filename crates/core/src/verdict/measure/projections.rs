//! Projects an output's error on the slope of each step of its formula.
//!
//! Give a step a factor `1 + e`. The projection is the `e` that fits the error best, by least squares in units of
//! each element's budget. One backward pass gives it for all steps, and for each index along their axes.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::arithmetic::Exact;
use crate::eval::{Linearised, Replay, Windows};
use crate::formula::{Builder, Formula, Id};
use crate::machine::simd::{total_of, vectorised};
use crate::machine::supervisor::Supervisor;
use crate::machine::threads;
use crate::verdict::effort::{LARGE, MAX_SIGN_WORK, SIGN_WORK};
use crate::verdict::limits::{MIN_REPRODUCED, SCREENING_ERRORS};
use crate::verdict::measure::budgets::Budgets;
use crate::verdict::measure::residual::energy;
use crate::verdict::measure::score::{Sample, median, spread_widely};
use crate::verdict::measure::summary::Measure;
use crate::verdict::runs::Trial;
use crate::{Result, Tensor};

/// A step's projection is split into this many parts, whose spread gives its standard error.
const PARTS: usize = 64;

/// No element counts as more than so many units off.
const MAX_ERROR: f64 = 8.0;

/// A step, or those of its elements that have one index along an axis.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Place {
    pub step: Id,
    pub within: Option<(usize, usize)>,
}

/// The weighted error, summed for one step.
#[derive(Default)]
struct Sums {
    /// Over stretches of its elements, in order.
    parts: Vec<f64>,
    /// For each axis, sums with their indices. An index may come several times.
    along_axes: Vec<Vec<(usize, f64)>>,
}

pub struct Projections<'a> {
    pub replay: Replay<'a>,
    /// Each with its number of elements. There are none if the formula is too large, or has no steps.
    windows: Vec<(Linearised<'a>, usize)>,
    pub truth: Vec<f64>,
    /// One over each element's budget, the output's own rounding included. Zero for one that says nothing.
    weights: Vec<f64>,
}

/// The sums of the squares, and of the sizes, of some derivatives; and the sum of them as they are.
#[derive(Default, Clone, Copy)]
pub struct Coupling {
    pub squares: f64,
    pub sizes: f64,
    pub total: f64,
}

/// Windows from all over an output that take little work together: first the one around `suspect`, then the ends.
fn some_windows(formula: &Formula, root: Id, small: Windows, suspect: usize) -> Option<(Windows, Vec<Range<usize>>)> {
    let whole = Windows::whole(formula, root);
    let (all, one) = (whole.work(formula, root), small.work(formula, root));
    let number = (SIGN_WORK / one).max(3).min(MAX_SIGN_WORK / one).min(small.number());
    if all <= LARGE.max(number * one) || one > all / 2 {
        return (all <= MAX_SIGN_WORK).then(|| (whole, whole.all()));
    }
    let count = formula.nodes[root].count();
    let others = [count - 1, 0].into_iter().chain(spread_widely(count, number.saturating_sub(3)));
    let mut chosen: Vec<Range<usize>> =
        [suspect].into_iter().chain(others).take(number).map(|at| small.around(at)).collect();
    chosen.sort_by_key(|window| window.start);
    chosen.dedup();
    (number > 0).then_some((small, chosen))
}

impl<'a> Projections<'a> {
    /// `measure` is of a loose budget.
    pub fn new<'b: 'a>(
        budgets: &Budgets<'b>,
        (trial, output): (&'a Trial, usize),
        measure: &Measure,
        has_steps: bool,
    ) -> Result<Self> {
        let (formula, root) = (budgets.formula, budgets.formula.outputs[output].node);
        let (operands, supervisor) = (&trial.operands, Supervisor::current());
        let linearised = |range: &Range<usize>| {
            Some((supervisor.covering(|| Linearised::new(formula, operands, root, range.clone()))?, range.len()))
        };
        let chosen = has_steps
            .then(|| some_windows(formula, root, budgets.small_windows(output)[0], measure.score.most_biased.1))
            .flatten();
        let chosen = chosen.and_then(|(cut, ranges)| {
            let windows = threads::map(ranges.len(), |nth| linearised(&ranges[nth]));
            Some((windows.into_iter().collect::<Option<_>>()?, cut, ranges))
        });
        let (windows, cut, all) = match chosen {
            Some((windows, cut, ranges)) => {
                let indices: Vec<usize> = ranges.into_iter().flatten().collect();
                (windows, cut, budgets.samples(None, (trial, output), (measure.model, measure.allowance), &indices)?)
            }
            None => (Vec::new(), Windows::for_memory(formula, root, 1).0, measure.spread.clone()),
        };
        let weight = |s: &Sample| {
            let weight = (s.deviation + measure.allowance.half_ulp(s.truth, s.truth)).recip();
            if (weight * weight * s.error()).is_finite() { weight } else { 0.0 }
        };
        let replay = Replay::new(formula, output, all.iter().map(|sample| sample.index).collect(), cut);
        Ok(Self {
            replay,
            windows,
            truth: all.iter().map(|s| s.truth).collect(),
            weights: all.iter().map(weight).collect(),
        })
    }

    pub fn has_inner_steps(&self) -> bool {
        !self.windows.is_empty()
    }

    /// Some values in units of the budget.
    pub fn in_units(&self, values: impl Iterator<Item = f64>) -> Vec<f64> {
        values
            .zip(&self.weights)
            .map(|(value, weight)| Some(value * weight).filter(|x| x.is_finite()).unwrap_or(0.0))
            .collect()
    }

    /// A run's distances from `expected`, in those units.
    pub fn whole_errors(&self, trial: &Trial, expected: &[f64]) -> Vec<f64> {
        let actual = trial.outputs[self.replay.output].at(&self.replay.indices).into_iter();
        self.in_units(actual.zip(expected).map(|(actual, expected)| actual - expected))
    }

    /// The same, cut off so that a few elements cannot outweigh the rest.
    pub fn errors(&self, trial: &Trial, expected: &[f64]) -> Vec<f64> {
        self.whole_errors(trial, expected).into_iter().map(|error| error.clamp(-MAX_ERROR, MAX_ERROR)).collect()
    }

    /// How the output moves with a factor at one place, in those units.
    pub fn slope(&self, Place { step, within }: Place, operands: &[Tensor], truth: &[f64]) -> Option<Vec<f64>> {
        const STEP: f64 = 1e-7;
        if step == self.replay.root && within.is_none() {
            return Some(self.in_units(truth.iter().copied()));
        }
        let scaled = |f: &Builder, _, own: Id| {
            let Some((axis, index)) = within else { return f.mul(own, 1.0 + STEP) };
            let mut shape = vec![1; f.shape(own).len() - axis];
            shape[0] = f.shape(own)[axis];
            f.mul(own, f.choose(f.equal(f.positions(&shape)?, index as f64)?, 1.0 + STEP, 1.0)?)
        };
        let changed = self.replay.formula.changing(&[step], scaled).ok()?;
        let values = self.replay.of(&changed).values(Exact, operands).ok()?;
        Some(self.in_units(values.iter().zip(truth).map(|(value, truth)| (value - truth) / STEP)))
    }

    fn pull_back(&self, in_units: &[f64], mut visit: impl FnMut(Id, usize, &[f64])) {
        let (upstream, mut first) = (self.in_units(in_units.iter().copied()), 0);
        for (window, len) in &self.windows {
            window.pull_back(&upstream[first..first + len], &mut visit);
            first += len;
        }
    }

    /// For each step, how its elements' factors move the projection on a slope.
    pub fn couplings(&self, slope: &[f64]) -> BTreeMap<Id, Coupling> {
        let (mut all, length) = (BTreeMap::<Id, Coupling>::new(), energy(slope));
        self.pull_back(slope, |step, _, derivatives| {
            let own = all.entry(step).or_default();
            own.squares += total_of(derivatives, |x| x * x) / (length * length);
            own.sizes += total_of(derivatives, f64::abs) / length;
            own.total += total_of(derivatives, |x| x) / length;
        });
        all
    }

    /// The whole steps, and then the parts of steps, on which some errors project most plainly: `most` of each.
    pub fn suspects(&self, errors: &[f64], most: usize) -> Vec<Place> {
        let (nodes, mut all) = (&self.replay.formula.nodes, BTreeMap::<Id, Sums>::new());
        self.pull_back(errors, |step, first, derivatives| {
            let (own, shape) = (all.entry(step).or_default(), &nodes[step].shape);
            let part = (derivatives.len() * self.windows.len()).div_ceil(PARTS).max(1);
            own.parts.extend(derivatives.chunks(part).map(|part| total_of(part, |x| x)));
            own.along_axes.resize(shape.len(), Vec::new());
            for (axis, sums) in own.along_axes.iter_mut().enumerate().filter(|_| nodes[step].constant().is_none()) {
                add_along(sums, nodes[step].around(axis), first, derivatives);
            }
        });
        let (mut whole, mut partial) = (Vec::new(), Vec::new());
        for (step, Sums { parts, along_axes }) in
            all.into_iter().rev().filter(|(_, sums)| sums.parts.len() >= MIN_REPRODUCED)
        {
            let (total, count) = (parts.iter().sum::<f64>(), parts.len() as f64);
            let deviation = (energy(&parts) - total * total / count).max(0.0).sqrt();
            whole.push((total.abs() / deviation, total, Place { step, within: None }));
            for (axis, sums) in along_axes.into_iter().map(by_index).enumerate().filter(|(_, sums)| sums.len() > 1) {
                let usual = median(sums.iter().map(|own| own.1));
                let spread = 1.5 * median(sums.iter().map(|own| (own.1 - usual).abs()));
                let chance = deviation / (sums.len() as f64).sqrt();
                let (chance, usual) =
                    if sums.len() < MIN_REPRODUCED { (chance, 0.0) } else { (chance.max(spread), usual) };
                let furthest = sums.into_iter().max_by(|a, b| (a.1 - usual).abs().total_cmp(&(b.1 - usual).abs()));
                let suspect = |(index, sum): (usize, f64)| {
                    ((sum - usual).abs() / chance, sum, Place { step, within: Some((axis, index)) })
                };
                partial.extend(furthest.map(suspect));
            }
        }
        let plainest = |mut all: Vec<(f64, f64, Place)>| {
            all.retain(|entry| entry.0 > SCREENING_ERRORS);
            all.sort_by(|a, b| b.0.total_cmp(&a.0));
            // The factors of one product all have the same slope.
            let is_new = |nth: &usize| !all[..*nth].iter().any(|other| (other.1 / all[*nth].1 - 1.0).abs() < 1e-6);
            (0..all.len()).filter(is_new).take(most).map(|nth| all[nth].2).collect::<Vec<_>>()
        };
        // The parts of the result itself are the plainest places, so the furthest of them is always tried.
        let of_root = plainest(partial.iter().copied().filter(|entry| entry.2.step == self.replay.root).collect());
        let mut all = [of_root.into_iter().take(1).collect(), plainest(whole), plainest(partial)].concat();
        all.dedup();
        all
    }
}

/// One sum for each index, in order.
fn by_index(mut sums: Vec<(usize, f64)>) -> Vec<(usize, f64)> {
    sums.sort_by_key(|own| own.0);
    sums.chunk_by(|a, b| a.0 == b.0).map(|same| (same[0].0, same.iter().map(|own| own.1).sum())).collect()
}

/// Adds the values of consecutive elements to the sums for their indices along an axis.
fn add_along(sums: &mut Vec<(usize, f64)>, (outer, size, inner): (usize, usize, usize), first: usize, values: &[f64]) {
    // A single element has no sign to speak of.
    if size < 2 || outer * inner < MIN_REPRODUCED {
        return;
    }
    let (mut own, start) = (vec![0.0; size.min(values.len().div_ceil(inner) + 1)], first / inner);
    if inner == 1 {
        for row in values.chunks(size) {
            vectorised!({ own.iter_mut().zip(row).for_each(|(sum, value)| *sum += value) });
        }
    } else {
        let (head, rest) = values.split_at((inner - first % inner).min(values.len()));
        for (line, nth) in [head].into_iter().chain(rest.chunks(inner)).zip((0..own.len()).cycle()) {
            own[nth] += total_of(line, |value| value);
        }
    }
    sums.extend(own.into_iter().enumerate().filter(|own| own.1 != 0.0).map(|(nth, sum)| ((start + nth) % size, sum)));
}
