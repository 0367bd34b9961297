//! The short way to `sound` for a large case: a budget that is cheaper than the tight one and never wider.
//!
//! Nearly every element of a right 16-bit output is the rounded truth, and needs no budget at all.

use std::sync::atomic::{AtomicBool, Ordering};

use super::effort::Step;
use super::limits::{HOPELESS_Z, SHALLOW, z_limit};
use super::measure::{Power, unchanged};
use super::oracle::depth;
use super::score::{Allowance, samples, spread_over};
use super::{Judgement, OutputJudgement, Row, wording};
use crate::arithmetic::{Budget, Model};
use crate::eval::{Evaluation, Span};
use crate::formula::{Formula, Id};
use crate::simd::{Aligned, total_of, vectorised};
use crate::tensor::{BLOCK, TASK};
use crate::{Format, Tensor};

/// None unless every output is sound, the budget is plainly realistic, and the case is plainly not weak.
pub(super) fn screen(formula: &Formula, inputs: &[Tensor], outputs: &[Tensor], storage: Format) -> Option<Judgement> {
    let model = Model::tight(storage);
    let cheap = Evaluation::new(formula, inputs, Budget::understated(formula, model), &formula.roots()).ok()?;
    let detailed = cheap.continued_in(Budget::new(formula, model));
    let pairs = || formula.outputs.iter().zip(outputs);
    let weak: Vec<bool> = pairs()
        .map(|(expected, y)| is_weak(formula, (&detailed, model), expected.node, y, inputs))
        .collect::<Option<_>>()?;
    if weak.iter().all(|&weak| weak) {
        return None;
    }
    let judge = |((expected, y), weak): ((&crate::formula::Output, &Tensor), bool)| {
        let is_narrow = y.dtype().format().is_some_and(|format| format < model.wide);
        let squares = error_squares(if is_narrow { &cheap } else { &detailed }, &detailed, expected.node, y)?;
        let rms_error = (squares / y.count().max(1) as f64).sqrt();
        Some(OutputJudgement {
            elements: y.count(),
            rms_error,
            weak,
            ..OutputJudgement::plain(&expected.name, Row::Tight, wording::SOUND)
        })
    };
    let outputs = pairs().zip(weak).map(judge).collect::<Option<_>>()?;
    let skipped = vec![format!("{}: {}", Step::Repeat.name(), wording::LARGE_AND_SOUND)];
    Some(Judgement { outputs, steps: vec![Step::Budget.name()], skipped, malformed: false })
}

/// Whether zeros or an unchanged input might pass. None if the budget's power is in doubt.
fn is_weak(
    formula: &Formula,
    (budget, model): (&Evaluation<Budget>, Model),
    node: Id,
    output: &Tensor,
    inputs: &[Tensor],
) -> Option<bool> {
    let (allowance, indices) = (Allowance::of(output), spread_over(output.count()).step_by(4).collect::<Vec<_>>());
    let samples = samples(budget, node, output, allowance, &indices);
    // They must miss this narrower budget by far, to be sure that they miss the tight one.
    let fails = |value: &dyn Fn(usize) -> f64| {
        samples.iter().any(|s| allowance.z(value(s.index), s.truth, s.deviation * s.deviation) > HOPELESS_Z)
    };
    let (power, zeros_fail) = (Power::new(&samples, output.count(), model, allowance), fails(&|_| 0.0));
    let is_realistic = depth(formula, node) <= SHALLOW || !power.is_coarse;
    let has_power = is_realistic && power.unjudged == 0.0 && (zeros_fail || power.truth_is_zero);
    has_power.then(|| !zeros_fail || unchanged(inputs, output).is_some_and(|input| !fails(&|index| input.get(index))))
}

#[derive(Default)]
struct Progress {
    squares: f64,
    doubtful: Vec<usize>,
}

/// The sum of the squared errors, if every element is inside what `first` or else `second` allows it.
fn error_squares(first: &Evaluation<Budget>, second: &Evaluation<Budget>, node: Id, output: &Tensor) -> Option<f64> {
    let (allowance, limit, failed) = (Allowance::of(output), z_limit(output.count()), AtomicBool::new(false));
    let visit = |progress: &mut Progress, start: usize, span: Span| {
        let (Aligned(actual), mut doubts) = (&mut Aligned([0.0; BLOCK]), [0u8; BLOCK]);
        output.read(start, &mut actual[..span.len]);
        progress.squares += mark_doubts(allowance, limit, actual, span, &mut doubts);
        for (word, _) in doubts.as_chunks::<8>().0.iter().enumerate().filter(|(_, marks)| **marks != [0; 8]) {
            progress.doubtful.extend((8 * word..8 * word + 8).filter(|&at| doubts[at] != 0).map(|at| start + at));
        }
        let end = start + span.len;
        if (end.is_multiple_of(TASK) || end == output.count()) && !progress.doubtful.is_empty() {
            let doubtful = std::mem::take(&mut progress.doubtful);
            let outside = samples(second, node, output, allowance, &doubtful)
                .iter()
                .any(|sample| sample.z > limit || sample.deviation.is_infinite());
            failed.fetch_or(outside, Ordering::Relaxed);
        }
    };
    let parts = first.stream_until(node, &failed, visit);
    (!failed.into_inner()).then(|| parts.iter().map(|part| part.squares).sum())
}

/// Marks the elements that may be outside, and returns the sum of the finite squared errors.
fn mark_doubts(
    allowance: Allowance,
    limit: f64,
    actual: &mut [f64; BLOCK],
    span: Span,
    doubts: &mut [u8; BLOCK],
) -> f64 {
    vectorised!({
        let half_ulp = allowance.plain_half_ulp();
        for (((y, &truth), &variance), doubt) in
            actual.iter_mut().zip(span.values()).zip(span.plane(1)).zip(&mut *doubts)
        {
            let error = (*y - truth).abs();
            let excess = error - half_ulp(*y, truth);
            let is_inside = (*y == truth)
                | ((error + variance < f64::INFINITY) & (excess * excess.abs() <= limit * limit * variance));
            (*doubt, *y) = (u8::from(!is_inside), if error < f64::INFINITY { error * error } else { 0.0 });
        }
    });
    total_of(actual, |square| square)
}
