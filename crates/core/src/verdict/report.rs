//! Turns a decision and its evidence into an output's judgement: the reason, the worst element and the findings.

use super::decide::{Row, Size};
use super::effort::Step;
use super::evidence::Evidence;
use super::limits::{LOSSY_BREACH, z_limit};
use super::measure::Measure;
use super::oracle::Breach;
use super::trials::Recipe;
use super::variations::Variation;
use super::{
    Excess, Finding, Judgement, Kind, OutputJudgement, Verdict, conservation, naming, patterns, picture, wording,
};
use crate::tensor::{Tensor, coordinates};

pub(super) struct Decision<'a> {
    pub row: Row,
    /// The run that decided, if not the user's own.
    pub other: Option<Evidence<'a>>,
    /// The inputs on which a pass had the power that it lacks on the user's.
    pub proved_by: Option<Variation>,
    /// The input whose first values a stale kernel keeps.
    pub ignored: Option<usize>,
}

impl<'a> Decision<'a> {
    pub fn given(row: Row) -> Self {
        Self { row, other: None, proved_by: None, ignored: None }
    }

    pub fn by(row: Row, other: Evidence<'a>) -> Self {
        Self { other: Some(other), ..Self::given(row) }
    }
}

/// `differing` elements had other bits in a second, identical run.
pub(super) fn of<'a>(given: &Evidence<'a>, decision: &Decision<'a>, differing: usize) -> OutputJudgement {
    let (row, evidence) = (decision.row, decision.other.as_ref().unwrap_or(given));
    let (deciding, count) =
        (if row.verdict() >= Verdict::Lossy { &given.tight } else { given.deciding() }, given.tight.score.count);
    let mut findings = Vec::new();
    match row {
        Row::Edit | Row::Lasting | Row::Unexplained => {
            findings.extend(named_edit(evidence, given).into_iter().chain(patterns_of(evidence)))
        }
        Row::LossyForm | Row::RightForm | Row::Harmless | Row::MarginalNoise => findings.extend(rounding_of(given)),
        Row::LostDigits => findings.push(wording::unknown_form(given.collapses() == Some(true))),
        _ => {}
    }
    let reason = wording::reason(given, decision, findings.first().filter(|finding| finding.kind == Kind::Edit));
    findings.extend((differing > 0).then(|| wording::nondeterministic(differing, count)));
    let is_off = evidence.size > Size::Tight;
    let drawn = if row.passes() { deciding } else { evidence.broken() };
    OutputJudgement {
        elements: count,
        rms_error: given.tight.score.rms_error(),
        unjudged: deciding.power.unjudged,
        weak: deciding.score.weak() || decision.proved_by.is_some(),
        excess: excess(evidence, if row.passes() { &evidence.tight } else { evidence.broken() })
            .filter(|_| is_off && row != Row::NoPower),
        wider: (given.size > Size::Tight && (row.passes() || evidence.trial.recipe.probe.is_none()))
            .then(|| wording::wider(given)),
        picture: is_off.then(|| picture::picture(drawn, given.case.formula.output_shape(given.output))),
        findings,
        is_reproduced: row == Row::LossyForm && given.prediction().is_some_and(|form| form.left.is_some()),
        ..OutputJudgement::plain(&given.case.formula.outputs[given.output].name, row, reason)
    }
}

/// A defining property says more than a distance from one of many right answers does.
pub(super) fn add_breach(judgement: &mut Judgement, breach: &Breach) {
    let evidence = wording::breach(breach);
    let outputs = judgement.outputs.iter_mut().enumerate().filter(|(nth, _)| breach.outputs.contains(nth));
    for (_, output) in outputs.filter(|(_, output)| output.verdict >= Verdict::Lossy) {
        output.findings.retain(|finding| finding.kind == Kind::Edit);
        if output.findings.is_empty() {
            let row = if breach.ratio < LOSSY_BREACH { Row::LostDigits } else { Row::Unexplained };
            (output.row, output.verdict, output.reason, output.excess) = (row, row.verdict(), evidence.clone(), None);
        }
        output.findings.push(Finding::new(Kind::Residual, evidence.clone()));
    }
}

fn excess(evidence: &Evidence, measure: &Measure) -> Option<Excess> {
    let (score, shape) = (&measure.score, evidence.case.formula.output_shape(evidence.output));
    measure.offenders.first().map(|worst| Excess {
        budget: wording::budget(evidence, measure.model),
        count: score.outside,
        place: if score.offenders.len() < score.outside {
            String::new()
        } else {
            patterns::place(&score.offenders, shape)
        },
        worst_index: coordinates(worst.index, shape),
        worst_actual: worst.actual,
        worst_truth: worst.truth,
        worst_allowed: measure.allowance.half_ulp(worst.actual, worst.truth) + z_limit(score.count) * worst.deviation,
    })
}

fn named_edit<'a>(evidence: &Evidence<'a>, given: &Evidence<'a>) -> Option<Finding> {
    let edit = naming::name(evidence, given)?;
    Some(Finding::new(Kind::Edit, wording::edit(evidence.case.formula, evidence.output, &edit)))
}

fn patterns_of(evidence: &Evidence) -> Vec<Finding> {
    let (case, broken) = (evidence.case, evidence.broken());
    // A NaN that was computed, as from inf - inf, moves with the values. One that was never overwritten stays.
    let stays_nan = || {
        let shuffled = Recipe { nudge: Some(Variation::Shuffled { input: None }), ..evidence.trial.recipe };
        // An input that is NaN whole is a buffer that was poisoned.
        let is_special = |input: &Tensor| input.any(|value| !value.is_finite()) && input.any(|value| !value.is_nan());
        let is_finite = !evidence.trial.inputs.iter().any(is_special);
        let stays = |trial: std::rc::Rc<super::trials::Trial>| {
            broken.offenders.iter().all(|s| trial.outputs[evidence.output].get(s.index).is_nan())
        };
        is_finite && !case.trials.variable.is_empty() && case.rerun(Step::Probe, shuffled).is_ok_and(stays)
    };
    let region = patterns::region(broken, case.formula.output_shape(evidence.output));
    let sums = conservation::findings(&case.budgets, evidence.place(), case.harmless(case.storage)).unwrap_or_default();
    let findings = sums.into_iter().chain(region).chain(patterns::relation(broken, stays_nan));
    findings.map(|finding| wording::on_its_run(evidence, finding)).collect()
}

fn rounding_of(evidence: &Evidence) -> Option<Finding> {
    match (evidence.size > Size::Tight).then(|| evidence.prediction()).flatten() {
        _ if evidence.size == Size::Tight => None,
        Some(prediction) => Some(wording::form(evidence.case.formula, prediction)),
        None => Some(wording::harmless(evidence.tight.score.outside, evidence.storage)),
    }
}
