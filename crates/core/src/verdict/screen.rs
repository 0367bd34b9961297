//! The short way to `sound` for a large case: a budget that is cheaper than the tight one and never wider.
//!
//! Nearly every element of a right 16-bit output is the rounded truth, and needs no budget at all.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::effort::Step;
use super::limits::{HOPELESS_Z, SHALLOW, z_limit};
use super::measure::{Power, unchanged};
use super::oracle::depth;
use super::score::{Allowance, Sample, samples, spread_over};
use super::{Judgement, OutputJudgement, Row, wording};
use crate::arithmetic::{Budget, Model};
use crate::eval::{Evaluation, Windows};
use crate::formula::{Formula, Id, Output};
use crate::machine::simd::{Aligned, pick, total_of, vectorised};
use crate::tensor::block::Span;
use crate::tensor::{BLOCK, TASK};
use crate::{Format, Tensor};

/// None unless every output is sound, the budget is plainly realistic, and the case is plainly not weak.
pub(super) fn screen(formula: &Formula, inputs: &[Tensor], outputs: &[Tensor], storage: Format) -> Option<Judgement> {
    let screen = Screen { formula, inputs, model: Model::tight(storage) };
    let pairs = || formula.outputs.iter().zip(outputs);
    if pairs().any(|(expected, y)| screen.fails_at_once(expected.node, y)) {
        return None;
    }
    let windows = |node: Id| Windows::for_memory(formula, node, 2).0;
    let is_whole = formula.roots().into_iter().all(|node| windows(node).number() <= 1);
    let shared =
        is_whole.then(|| Evaluation::new(formula, inputs, screen.cheap(), &formula.roots())).transpose().ok()?;
    let judge = |(expected, y): (&Output, &Tensor)| {
        let (node, mut spread, mut squares) = (expected.node, Vec::new(), 0.0);
        for window in windows(node).all() {
            let own = if shared.is_some() { None } else { screen.evaluate(node, &window) };
            let cheap = shared.as_ref().or(own.as_ref())?;
            let indices = spread_over(y.count()).step_by(4).filter(|index| window.contains(index));
            spread.extend(samples(&screen.detailed(cheap), node, y, Allowance::of(y), &indices.collect::<Vec<_>>()));
            squares += screen.error_squares(cheap, (node, window), y)?;
        }
        Some(OutputJudgement {
            elements: y.count(),
            rms_error: (squares / y.count().max(1) as f64).sqrt(),
            weak: screen.is_weak(node, y, &spread)?,
            ..OutputJudgement::plain(&expected.name, Row::Tight, wording::SOUND)
        })
    };
    let outputs = pairs().map(judge).collect::<Option<_>>()?;
    let skipped = vec![format!("{}: {}", Step::Repeat.name(), wording::LARGE_AND_SOUND)];
    Some(Judgement { outputs, steps: vec![Step::Budget.name()], skipped, malformed: false }).filter(|all| !all.weak())
}

struct Screen<'a> {
    formula: &'a Formula,
    inputs: &'a [Tensor],
    model: Model,
}

type Budgeted<'a> = Evaluation<'a, Budget<'a>>;

impl<'a> Screen<'a> {
    fn cheap(&self) -> Budget<'a> {
        Budget::understated(self.formula, self.model)
    }

    fn detailed(&self, cheap: &Budgeted<'a>) -> Budgeted<'a> {
        cheap.continued_in(Budget::new(self.formula, self.model))
    }

    fn evaluate(&self, node: Id, window: &Range<usize>) -> Option<Budgeted<'a>> {
        Evaluation::window(self.formula, self.inputs, self.cheap(), (node, window.clone())).ok()
    }

    /// A kernel that rounds inside shows it in any small window.
    fn fails_at_once(&self, node: Id, output: &Tensor) -> bool {
        let (formula, small) = (self.formula, Windows::from_small(self.formula, node)[0]);
        let is_cheap = small.work(formula, node) <= Windows::whole(formula, node).work(formula, node) / 32;
        let window = small.around(output.count() / 2);
        let cheap = is_cheap.then(|| self.evaluate(node, &window)).flatten();
        cheap.is_some_and(|cheap| self.error_squares(&cheap, (node, window), output).is_none())
    }

    fn error_squares(&self, cheap: &Budgeted<'a>, window: (Id, Range<usize>), output: &Tensor) -> Option<f64> {
        let is_narrow = output.dtype().format().is_some_and(|format| format < self.model.wide);
        let detailed = self.detailed(cheap);
        error_squares(if is_narrow { cheap } else { &detailed }, &detailed, window, output)
    }

    /// Whether zeros or an unchanged input might pass. None if the budget's power is in doubt.
    fn is_weak(&self, node: Id, output: &Tensor, spread: &[Sample]) -> Option<bool> {
        let allowance = Allowance::of(output);
        // They must miss this narrower budget by far, to be sure that they miss the tight one.
        let fails = |value: &dyn Fn(usize) -> f64| {
            spread.iter().any(|s| allowance.z(value(s.index), s.truth, s.deviation * s.deviation) > HOPELESS_Z)
        };
        let (power, zeros_fail) = (Power::new(spread, output.count(), self.model, allowance), fails(&|_| 0.0));
        let is_realistic = depth(self.formula, node) <= SHALLOW || !power.is_coarse;
        let has_power = is_realistic && power.unjudged == 0.0 && (zeros_fail || power.truth_is_zero);
        let passes_unchanged = || unchanged(self.inputs, output).is_some_and(|x| !fails(&|index| x.get(index)));
        has_power.then(|| !zeros_fail || passes_unchanged())
    }
}

#[derive(Default)]
struct Progress {
    squares: f64,
    doubtful: Vec<usize>,
}

/// The sum of the squared errors, if every element is inside what `first` or else `second` allows it.
fn error_squares(
    first: &Budgeted,
    second: &Budgeted,
    (node, window): (Id, Range<usize>),
    output: &Tensor,
) -> Option<f64> {
    let (allowance, limit, failed) = (Allowance::of(output), z_limit(output.count()), AtomicBool::new(false));
    let visit = |progress: &mut Progress, start: usize, span: Span| {
        let (Aligned(actual), mut doubts) = (&mut Aligned([0.0; BLOCK]), [0u8; BLOCK]);
        output.read(start, &mut actual[..span.len]);
        progress.squares += mark_doubts(allowance, limit, actual, span, &mut doubts);
        for (word, _) in doubts.as_chunks::<8>().0.iter().enumerate().filter(|(_, marks)| **marks != [0; 8]) {
            progress.doubtful.extend((8 * word..8 * word + 8).filter(|&at| doubts[at] != 0).map(|at| start + at));
        }
        let end = start + span.len;
        if ((end - window.start).is_multiple_of(TASK) || end == window.end) && !progress.doubtful.is_empty() {
            let doubtful = std::mem::take(&mut progress.doubtful);
            let outside = samples(second, node, output, allowance, &doubtful)
                .iter()
                .any(|sample| sample.z > limit || sample.deviation.is_infinite());
            failed.fetch_or(outside, Ordering::Relaxed);
        }
    };
    let parts = first.stream_until((node, window.clone()), &failed, visit);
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
            (*doubt, *y) = (u8::from(!is_inside), pick(error < f64::INFINITY, error * error, 0.0));
        }
    });
    total_of(actual, |square| square)
}
