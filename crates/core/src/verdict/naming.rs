//! Chooses the edit to call a bug by. Several may reproduce a kernel on one input, so a name must hold on others too.

use super::decide::{Facts, Size};
use super::effort::{LARGE, Step};
use super::evidence::{Evidence, Wider};
use super::hypotheses::{Edit, Match};
use super::limits::FEWEST_NAMED;
use super::trials::Recipe;
use super::variations::Variation;

/// `evidence` is the run that showed the bug, which may not be the user's own.
pub(super) fn name<'a>(evidence: &Evidence<'a>, given: &Evidence<'a>) -> Option<Edit> {
    let wider = wider_witness(evidence);
    let first = wider.as_ref().and_then(nameable).or_else(|| nameable(evidence))?;
    let others = other_witnesses(evidence);
    let shown_by: usize = others.iter().chain([evidence]).map(|witness| witness.tight.score.outside).sum();
    if shown_by < FEWEST_NAMED {
        return None;
    }
    let holds = |found: &&Match| !others.iter().chain([evidence, given]).any(|witness| found.is_refuted_by(witness));
    [first].into_iter().chain(others.iter().filter_map(nameable)).find(holds).map(|found| found.edit.clone())
}

fn nameable<'e>(evidence: &'e Evidence) -> Option<&'e Match> {
    (evidence.size > Size::Tight).then(|| evidence.edit())?.filter(|found| found.can_be_named())
}

/// A wider run has more digits to tell edits apart, so it is asked where the narrow one leaves doubt.
fn wider_witness<'a>(evidence: &Evidence<'a>) -> Option<Evidence<'a>> {
    let is_certain = evidence.edit().is_some_and(|found| found.is_exact() && !found.is_fitted);
    // Rounding hides nothing of a gross error that is far from every edit.
    let is_hopeless = evidence.is_gross() && evidence.edit().is_none() && evidence.case.work(evidence.output) > LARGE;
    let Wider::Stays(trial, _) = (!is_certain && !is_hopeless).then(|| evidence.wider())? else { return None };
    let wider = Evidence::new(evidence.case, trial.clone(), evidence.output).ok()?;
    (nameable(&wider).is_some() && (wider.persistence().is_none() || wider.lasts())).then_some(wider)
}

/// Runs with the first input small, large, centred and peaked, where it keeps in range.
fn other_witnesses<'a>(evidence: &Evidence<'a>) -> Vec<Evidence<'a>> {
    let case = evidence.case;
    let variations = case.trials.variable.first().map(|&input| {
        let scaled = |exponent| Variation::Scaled { input: Some(input), exponent };
        let last_axis = case.trials.given.inputs[input].shape().len().checked_sub(1);
        let peaked = last_axis.map(|axis| Variation::Ends { input, axis, deviations: 32 });
        [scaled(-10), scaled(2), Variation::Shifted { input, deviations: 0 }].into_iter().chain(peaked)
    });
    let witness = |variation| {
        case.effort.spend(Step::Probe, case.work(evidence.output)).then_some(())?;
        let trial = case.rerun(Step::Probe, Recipe::probing(variation)).ok()?;
        Evidence::new(case, trial, evidence.output).ok().filter(|witness| witness.tight.score.lost == 0)
    };
    variations.into_iter().flatten().filter_map(witness).collect()
}
