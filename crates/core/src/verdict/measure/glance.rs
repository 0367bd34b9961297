//! Shows that an output is inside a budget without computing all of that budget.
//!
//! Most elements of a right output are inside the understated budget already. Only the others get the real one's
//! pointwise steps. Every element is looked at, and doubt means that the caller must measure in full.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Tensor;
use crate::arithmetic::{Budget, Model};
use crate::eval::Evaluation;
use crate::formula::{Formula, Id};
use crate::machine::simd::{Aligned, pick, total_of, vectorised};
use crate::tensor::block::Span;
use crate::tensor::{BLOCK, TASK};
use crate::verdict::limits::{HOPELESS_Z, MARGIN, SHALLOW, z_limit};
use crate::verdict::measure::score::{Allowance, Sample, Score, samples, spread_over};
use crate::verdict::measure::summary::{Measure, Power, unchanged};

type Budgeted<'a> = Evaluation<'a, Budget<'a>>;

/// One output, and the budget that it is to be inside.
#[derive(Clone, Copy)]
pub struct Glance<'a> {
    pub formula: &'a Formula,
    pub output: &'a Tensor,
    pub model: Model,
    pub allowance: Allowance,
}

/// Some elements, all of them inside.
#[derive(Default)]
pub struct Inside {
    count: usize,
    error_squares: f64,
    /// No less than in the real budget. Only a loose one needs it.
    z_squares: f64,
    spread: Vec<Sample>,
}

impl Inside {
    pub fn merge(mut self, next: Self) -> Self {
        self.count += next.count;
        self.error_squares += next.error_squares;
        self.z_squares += next.z_squares;
        self.spread.extend(next.spread);
        self
    }
}

impl Glance<'_> {
    /// None unless every element of the window is plainly inside.
    pub fn window(&self, understated: &Budgeted, (node, window): (Id, Range<usize>)) -> Option<Inside> {
        let Self { output, allowance, model, .. } = *self;
        let detailed = understated.continued_in(Budget::new(self.formula, model));
        // A wide output is hardly ever the rounded truth, so a tight budget needs its details everywhere.
        let is_narrow = output.dtype().format().is_some_and(|format| format < model.wide);
        let first = if is_narrow { understated } else { &detailed };
        let (limit, failed) = (z_limit(output.count()), AtomicBool::new(false));
        let visit = |(inside, doubtful): &mut (Inside, Vec<usize>), start: usize, span: Span| {
            self.mark_doubts(start, span, inside, doubtful);
            let end = start + span.len;
            if ((end - window.start).is_multiple_of(TASK) || end == window.end) && !doubtful.is_empty() {
                for sample in samples(&detailed, node, output, allowance, &std::mem::take(doubtful)) {
                    inside.z_squares += sample.z * sample.z;
                    if sample.z > limit || sample.deviation.is_infinite() {
                        return failed.store(true, Ordering::Relaxed);
                    }
                }
            }
        };
        let parts = first.stream_until((node, window.clone()), &failed, visit);
        (!failed.into_inner()).then(|| {
            let indices: Vec<usize> = spread_over(output.count()).step_by(4).filter(|at| window.contains(at)).collect();
            let own = Inside {
                count: window.len(),
                spread: samples(&detailed, node, output, allowance, &indices),
                ..Inside::default()
            };
            parts.into_iter().map(|part| part.0).fold(own, Inside::merge)
        })
    }

    /// Adds up a block's elements that are inside, and lists the others.
    fn mark_doubts(&self, start: usize, span: Span, inside: &mut Inside, doubtful: &mut Vec<usize>) {
        let (allowance, limit) = (self.allowance, z_limit(self.output.count()));
        let (Aligned(squares), mut doubts) = (&mut Aligned([0.0; BLOCK]), [0u8; BLOCK]);
        let squares = &mut squares[..span.len];
        self.output.read(start, squares);
        vectorised!({
            let half_ulp = allowance.plain_half_ulp();
            let elements = squares.iter_mut().zip(span.values()).zip(span.plane(1)).zip(&mut doubts);
            if self.model.loose {
                for (((y, &truth), &variance), doubt) in elements {
                    let excess = (*y - truth).abs() - half_ulp(*y, truth);
                    let square = pick(excess <= 0.0, 0.0, excess * excess / (variance + allowance.floor));
                    let is_inside = (square <= limit * limit) & (variance < f64::INFINITY);
                    (*doubt, *y) = (u8::from(!is_inside & (*y != truth)), pick(is_inside, square, 0.0));
                }
            } else {
                for (((y, &truth), &variance), doubt) in elements {
                    let error = (*y - truth).abs();
                    let excess = error - half_ulp(*y, truth);
                    let is_inside = (*y == truth)
                        | ((error + variance < f64::INFINITY) & (excess * excess.abs() <= limit * limit * variance));
                    (*doubt, *y) = (u8::from(!is_inside), pick(error < f64::INFINITY, error * error, 0.0));
                }
            }
        });
        *if self.model.loose { &mut inside.z_squares } else { &mut inside.error_squares } +=
            total_of(squares, |square| square);
        for (word, _) in doubts.as_chunks::<8>().0.iter().enumerate().filter(|(_, marks)| **marks != [0; 8]) {
            doubtful.extend((8 * word..8 * word + 8).filter(|&at| doubts[at] != 0).map(|at| start + at));
        }
    }

    /// For all of an output. None if the budget's power is in doubt.
    pub fn measure(&self, all: Inside, node: Id, inputs: &[Tensor]) -> Option<Measure> {
        let Self { output, allowance, model, .. } = *self;
        // They must miss this narrower budget by far, to be sure that they miss the real one.
        let far = if model.loose { MARGIN * z_limit(output.count()) } else { HOPELESS_Z };
        let fails = |value: &dyn Fn(usize) -> f64| {
            all.spread.iter().any(|s| allowance.z(value(s.index), s.truth, s.deviation * s.deviation) > far)
        };
        let (power, zeros_fail) = (Power::new(&all.spread, output.count(), model, allowance), fails(&|_| 0.0));
        let is_realistic = self.formula.depth(node) <= SHALLOW || !power.is_coarse;
        let has_power = is_realistic && power.unjudged == 0.0 && (zeros_fail || power.truth_is_zero);
        let unchanged_fails = unchanged(inputs, output).is_none_or(|x| fails(&|index| x.get(index)));
        let Inside { count, error_squares, z_squares, spread } = all;
        let score = Score { count, error_squares, z_squares, zeros_fail, unchanged_fails, ..Score::default() };
        has_power.then_some(Measure { model, allowance, score, power, spread, offenders: Vec::new() })
    }
}
