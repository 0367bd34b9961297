//! The short way to `sound` for a large case: one glance at each output, and no other run.

use std::ops::Range;

use super::effort::Step;
use super::glance::{Glance, Inside};
use super::score::Allowance;
use super::{Judgement, OutputJudgement, Row, wording};
use crate::arithmetic::{Budget, Model};
use crate::eval::{Evaluation, Windows};
use crate::formula::{Formula, Id, Output};
use crate::{Format, Tensor};

/// None unless every output is sound, the budget is plainly realistic, and the case is plainly not weak.
pub(super) fn screen(formula: &Formula, inputs: &[Tensor], outputs: &[Tensor], storage: Format) -> Option<Judgement> {
    let (model, pairs) = (Model::tight(storage), || formula.outputs.iter().zip(outputs));
    let budget = || Budget::new(formula, model.understated());
    let glance_at = |output| Glance { formula, output, model, allowance: Allowance::of(output) };
    let alone = |node: Id, output, window: Range<usize>| {
        let own = Evaluation::window(formula, inputs, budget(), (node, window.clone())).ok()?;
        glance_at(output).window(&own, (node, window))
    };
    // A kernel that rounds inside shows it in any small window.
    for (&Output { node, .. }, output) in pairs() {
        if let Some(small) = Windows::cheaper_by(formula, node, 32) {
            alone(node, output, small.around(output.count() / 2))?;
        }
    }
    let windows = |node: Id| Windows::for_memory(formula, node, 2).0;
    let is_whole = formula.roots().into_iter().all(|node| windows(node).number() <= 1);
    let shared = is_whole.then(|| Evaluation::new(formula, inputs, budget(), &formula.roots())).transpose().ok()?;
    let judge = |(&Output { node, ref name, .. }, output)| {
        let glance = glance_at(output);
        let of_window = |window| match &shared {
            Some(shared) => glance.window(shared, (node, window)),
            None => alone(node, output, window),
        };
        let all =
            windows(node).all().into_iter().try_fold(Inside::default(), |all, w| Some(all.merge(of_window(w)?)))?;
        Some(OutputJudgement {
            elements: output.count(),
            rms_error: (all.error_squares / output.count().max(1) as f64).sqrt(),
            weak: glance.is_weak(&all, node, inputs)?,
            ..OutputJudgement::plain(name, Row::Tight, wording::SOUND)
        })
    };
    let outputs = pairs().map(judge).collect::<Option<_>>()?;
    let skipped = vec![format!("{}: {}", Step::Repeat.name(), wording::LARGE_AND_SOUND)];
    Some(Judgement { outputs, steps: vec![Step::Budget.name()], skipped, malformed: false }).filter(|all| !all.weak())
}
