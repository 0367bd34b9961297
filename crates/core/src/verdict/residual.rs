//! An error at some thousands of elements, and how much of it another computation leaves.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::limits::{CAP, SLACK_DEVIATIONS};
use super::score::{Allowance, Sample};
use crate::arithmetic::{Arithmetic, Budget, Change, Edited, Model};
use crate::eval::{Demand, Evaluation, Windows};
use crate::formula::{Formula, Id};
use crate::tensor::block::Block;
use crate::{Format, Result, Tensor};

/// Stored nodes are kept for the next edit up to this many elements.
const MOST_KEPT: usize = 1 << 25;

/// Evaluates one output at some of its elements.
pub(super) struct Replay<'a> {
    pub formula: &'a Formula,
    pub output: usize,
    pub root: Id,
    pub indices: Vec<usize>,
    windows: Windows,
    /// For each window that has some of the elements: what they need, and their places among the indices.
    parts: Vec<(Demand, Vec<usize>)>,
    /// Roughly the element operations of one evaluation.
    pub work: usize,
}

/// The stored nodes of the formula as it is, for one set of operands. An edit recomputes only those after it.
#[derive(Default)]
pub(super) struct Unedited(RefCell<HashMap<(usize, Id), Arc<Block>>>);

impl<'a> Replay<'a> {
    pub fn new(formula: &'a Formula, output: usize, indices: Vec<usize>, windows: Windows) -> Self {
        let root = formula.outputs[output].node;
        let parts = windows.holding(&indices).into_iter();
        let parts: Vec<_> = parts.map(|(range, places)| (Demand::window(formula, root, range), places)).collect();
        let work = parts.iter().map(|part| part.0.total_work(formula, root)).sum();
        Self { formula, output, root, indices, windows, parts, work }
    }

    /// The same elements of another formula.
    pub fn of<'b>(&self, formula: &'b Formula) -> Replay<'b> {
        Replay::new(formula, self.output, self.indices.clone(), self.windows)
    }

    /// `recall` may know a stored node of a part already.
    fn read(
        &self,
        arithmetic: impl Arithmetic + Clone,
        operands: &[Tensor],
        mut recall: impl FnMut(usize, Id, &dyn Fn() -> Block) -> Arc<Block>,
    ) -> Result<Block> {
        let mut all = Block::new(arithmetic.planes(), self.indices.len());
        for (part, (demand, places)) in self.parts.iter().enumerate() {
            let recall = |id: Id, compute: &dyn Fn() -> Block| recall(part, id, compute);
            let evaluation =
                Evaluation::partial(self.formula, operands, arithmetic.clone(), &[self.root], demand.clone(), recall)?;
            let own = evaluation.at(self.root, &places.iter().map(|&place| self.indices[place]).collect::<Vec<_>>());
            for (plane, to) in all.planes_mut().enumerate() {
                places.iter().zip(own.span().plane(plane)).for_each(|(&place, &number)| to[place] = number);
            }
        }
        Ok(all)
    }

    pub fn values(&self, arithmetic: impl Arithmetic + Clone, operands: &[Tensor]) -> Result<Vec<f64>> {
        Ok(self.read(arithmetic, operands, |_, _, compute| Arc::new(compute()))?.span().values().to_vec())
    }

    pub fn deviations(&self, model: Model, operands: &[Tensor]) -> Result<Vec<f64>> {
        let block = self.read(Budget::new(self.formula, model), operands, |_, _, compute| Arc::new(compute()))?;
        Ok(Budget::variances(block.span(), &mut vec![0.0; block.len()])
            .iter()
            .map(|variance| variance.sqrt())
            .collect())
    }

    pub fn edited(&self, changes: &[(Id, Change)], operands: &[Tensor], unedited: &Unedited) -> Result<Vec<f64>> {
        let mut is_changed = vec![false; self.root + 1];
        changes.iter().for_each(|change| is_changed[change.0] = true);
        for id in 0..=self.root {
            is_changed[id] |= self.formula.nodes[id].args.iter().any(|&arg| is_changed[arg]);
        }
        let kept = &mut *unedited.0.borrow_mut();
        let mut room = MOST_KEPT.saturating_sub(kept.values().map(|block| block.len()).sum());
        let block = self.read(Edited(changes), operands, |part, id, compute| match kept.get(&(part, id)) {
            Some(block) if !is_changed[id] => block.clone(),
            _ => {
                let block = Arc::new(compute());
                if !is_changed[id] && block.len() <= room {
                    room -= block.len();
                    kept.insert((part, id), block.clone());
                }
                block
            }
        })?;
        Ok(block.span().values().to_vec())
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Point {
    pub actual: f64,
    pub truth: f64,
    /// One deviation of harmless rounding, the output's own included.
    pub unit: f64,
    /// What wide arithmetic may add.
    slack: f64,
}

/// The suspects of a broken budget, and after them elements from all over the output.
#[derive(Clone)]
pub(super) struct Residual {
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

pub(super) fn energy(errors: &[f64]) -> f64 {
    errors.iter().map(|error| error * error).sum()
}
