//! Turns an inquiry and its row into an output's judgement: the reason, the worst element and the findings.

use crate::Error;
use crate::edits::words::edit_in_words;
use crate::formula::schemes::Known;
use crate::tensor::coordinates;
use crate::verdict::decide::{Row, Verdict, decide};
use crate::verdict::diagnose::{Finding, Kind, name_bug, patterns_of};
use crate::verdict::facts::{Answer, Evidence, Fact, Size, bounding_box, cancellation_behind};
use crate::verdict::inquiry::{Found, Inquiry};
use crate::verdict::limits::{LOSSY_BREACH, z_limit};
use crate::verdict::measure::Measure;
use crate::verdict::report::form_words::{form_in_words, harmless_in_words, unknown_form};
use crate::verdict::report::judgement::{Cause, Excess, Judgement, OtherInputs, OutputJudgement};
use crate::verdict::report::{picture, wording};
use crate::verdict::runs::Breach;

/// One bug needs one name, so none is sought where an earlier output `has_name`.
pub fn of_inquiry(inquiry: &Inquiry, row: Row, has_name: bool) -> OutputJudgement {
    let given = &inquiry.given;
    // Under the noise a bias need not be most of the error. Far beyond it, one that is not is no cause.
    let is_no_cause = || given.size == Size::Beyond && given.bias().is_some_and(|bias| !bias.is_most);
    let row = if row == Row::Systematic && is_no_cause() { Row::Unexplained } else { row };
    let (evidence, proof) = match inquiry.found() {
        Some(Found::Fault(_, other, _)) => (other, None),
        Some(Found::Power(_, other)) => (given, Some(other)),
        None => (given, None),
    };
    let (formula, count, is_off) = (given.case.formula, given.tight.score.count, evidence.size > Size::Tight);
    let deciding = if row.verdict() >= Verdict::Lossy { &given.tight } else { given.deciding() };
    let name = || {
        let edit = (!has_name).then(|| name_bug(evidence, given))??;
        Some(Finding::new(Kind::Edit, edit_in_words(formula, given.output, &edit)).at(formula, edit.node()))
    };
    let mut findings: Vec<Finding> = match row {
        Row::Systematic => name()
            .into_iter()
            .chain(given.bias().map(|bias| wording::systematic(formula, given.output, bias)))
            .collect(),
        Row::Edit
        | Row::Lasting
        | Row::Unexplained
        | Row::EditInOtherRun
        | Row::LastingInOtherRun
        | Row::FailsOnZeros => {
            let patterns = patterns_of(evidence).into_iter().map(|finding| wording::on_its_run(evidence, finding));
            name().into_iter().chain(patterns).collect()
        }
        // A large case pays for a name only after a failure.
        Row::Harmless if given.case.budgets.rounds_inside(&given.trial, given.tight.model) => {
            vec![harmless_in_words(given.storage)]
        }
        Row::MarginalNoise | Row::RightForm if given.is_off_by_few_ulps() && given.case.known != Known::Nothing => {
            vec![harmless_in_words(given.storage)]
        }
        Row::LossyForm | Row::RightForm | Row::Harmless | Row::MarginalNoise if is_off => match given.prediction() {
            Some(prediction) => {
                vec![form_in_words(given.case, cancellation_behind(given, prediction).as_ref().unwrap_or(prediction))]
            }
            None => vec![harmless_in_words(given.storage)],
        },
        Row::LostDigits => vec![unknown_form(given.collapses() == Some(true))],
        _ => Vec::new(),
    };
    let reason = wording::reason(inquiry, row, findings.first());
    findings.extend((inquiry.differing > 0).then(|| wording::nondeterministic(inquiry.differing, count)));
    let has_wider_run = if row.passes() {
        !formula.is_gradient_under_ones(given.output)
    } else {
        evidence.trial.recipe.probe.is_none()
    };
    let can_be_called = given.case.trials.has_implementation();
    let drawn = if row.passes() { deciding } else { evidence.broken() };
    OutputJudgement {
        elements: count,
        rms_error: given.tight.score.rms_error(),
        unjudged: deciding.power.unjudged,
        resolution: if row.passes() { proof.unwrap_or(given).resolution() } else { 0.0 },
        weak: deciding.score.weak() || proof.is_some(),
        excess: excess(evidence, if row.passes() { &evidence.tight } else { evidence.broken() })
            .filter(|_| is_off && ![Row::NoPower, Row::NotProbed, Row::Systematic].contains(&row)),
        wider: (given.size > Size::Tight && has_wider_run && can_be_called).then(|| wording::wider(given)),
        cause: match row {
            Row::NoTruth => Some(Cause::ReferenceOverflows),
            Row::NoPower if given.has_unproved_flips => Some(Cause::FlippedCodes),
            _ => None,
        },
        picture: is_off.then(|| picture::picture(drawn, formula.output_shape(given.output))),
        findings,
        other_inputs: (evidence.trial.recipe != given.trial.recipe).then(|| OtherInputs(evidence.trial.inputs.clone())),
        is_off_by_few_ulps: given.is_off_by_few_ulps(),
        ..OutputJudgement::plain(&formula.outputs[given.output].name, row, reason)
    }
}

/// What was found before a limit of time or memory was reached: the row if the table had given one.
pub fn cut_short(given: &Evidence, row: Option<Row>, limit: &Error) -> OutputJudgement {
    let row = row.filter(|row| !row.passes()).unwrap_or(decide(&[]));
    let (name, elements) = (&given.case.formula.outputs[given.output].name, given.tight.score.count);
    OutputJudgement {
        elements,
        rms_error: given.tight.score.rms_error(),
        excess: excess(given, given.broken()).filter(|_| given.size >= Size::Marginal),
        ..OutputJudgement::plain(name, row, wording::cut_short(given, row, limit))
    }
}

/// A defining property says more than a distance from one of many right answers does.
pub fn add_breach(judgement: &mut Judgement, breach: &Breach) {
    let evidence = wording::breach(breach);
    let outputs = judgement.outputs.iter_mut().enumerate().filter(|(nth, _)| breach.outputs.contains(nth));
    for (_, output) in outputs.filter(|(_, output)| output.verdict >= Verdict::Lossy) {
        output.findings.retain(|finding| finding.kind == Kind::Edit);
        if output.findings.is_empty() {
            let is_small = Answer::from(breach.ratio < LOSSY_BREACH && !breach.is_directed);
            let row = decide(&[
                (Fact::Rounding, Answer::No),
                (Fact::LostDigits, is_small),
                (Fact::RightMathematics, is_small),
            ]);
            (output.row, output.verdict, output.reason, output.excess) = (row, row.verdict(), evidence.clone(), None);
        }
        output.findings.push(Finding::new(Kind::Residual, evidence.clone()));
    }
}

fn excess(evidence: &Evidence, measure: &Measure) -> Option<Excess> {
    let (score, shape) = (&measure.score, evidence.case.formula.output_shape(evidence.output));
    measure.offenders.first().filter(|_| !score.is_partial).map(|worst| Excess {
        budget: wording::budget(evidence, measure.model),
        count: score.outside,
        place: if score.offenders.len() < score.outside {
            String::new()
        } else {
            bounding_box(&score.offenders, shape)
        },
        worst_index: coordinates(worst.index, shape),
        worst_actual: worst.actual,
        worst_truth: worst.truth,
        worst_allowed: measure.allowance.half_ulp(worst.actual, worst.truth) + z_limit(score.count) * worst.deviation,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::testing::with_kernel;

    #[test]
    fn only_a_pass_has_a_resolution_and_it_comes_first() {
        let judged = |gain| {
            with_kernel(1e-6, gain, |case| {
                let output = Inquiry::new(case, 0).map(|inquiry| of_inquiry(&inquiry, decide(&inquiry), false));
                Judgement { outputs: vec![output.unwrap()], ..Judgement::default() }
            })
        };
        assert!(judged(1.0).reason().starts_with("right to within 0.39%"));
        assert_eq!((judged(2.0).resolution(), &judged(2.0).reason()[..]), (None, "it computes the reference times 2"));
    }
}
