//! Chooses the edit to call a bug by. Several may reproduce a kernel on one input, so a name must hold on others too.

use std::cell::LazyCell;

use crate::edits::catalogue::Edit;
use crate::eval::Unedited;
use crate::variations::Variation;
use crate::verdict::diagnose::noisy_names::edits_under_noise;
use crate::verdict::effort::{LARGE, Step};
use crate::verdict::facts::{Evidence, Examined, Match, Size, Wider};
use crate::verdict::limits::{MIN_NAMED, NOTHING_LEFT, z_limit};
use crate::verdict::measure::energy;
use crate::verdict::runs::Recipe;

const STRETCHES: usize = 16;

/// `evidence` is the run that showed the bug, which may not be the user's own.
pub fn name_bug<'a>(evidence: &Examined<'a>, given: &Examined<'a>) -> Option<Edit> {
    // Under an upstream of ones, edits that differ have the same effect.
    (!evidence.case.formula.is_gradient_under_ones(evidence.output)).then_some(())?;
    let wider = wider_witness(evidence);
    let first = wider.as_ref().and_then(nameable).or_else(|| nameable(evidence));
    let noisy = LazyCell::new(|| edits_under_noise(evidence));
    (first.is_some() || !noisy.is_empty()).then_some(())?;
    let others = other_witnesses(evidence);
    let shown_by: usize = others.iter().chain([evidence]).map(|witness| witness.tight.score.outside).sum();
    (shown_by >= MIN_NAMED).then_some(())?;
    let holds = |found: &&Match| {
        is_pinned_down(&found.edit, evidence)
            && is_absent_somewhere(&found.edit, evidence) != Some(true)
            && !others.iter().chain([evidence, given]).any(|witness| found.is_refuted_by(witness))
    };
    let exact = first.into_iter().chain(others.iter().filter(|_| first.is_some()).filter_map(nameable)).find(holds);
    exact.or_else(|| noisy.iter().find(holds)).map(|found| found.edit.clone())
}

/// Whether the kernel fixes an edit's number. A divisor that is only huge makes a term vanish, as any other would.
fn is_pinned_down(edit: &Edit, evidence: &Evidence) -> bool {
    let differs = |number: f64| {
        let (replay, residual) = evidence.focus()?;
        let at = |number: f64| edit.with_number(number)?.values(replay, &evidence.trial.operands, &Unedited::default());
        let [own, doubled] = [at(number)?, at(2.0 * number)?].map(|values| residual.in_units(&values));
        let gap: Vec<f64> = own.iter().zip(doubled).map(|(own, doubled)| own - doubled).collect();
        Some(energy(&gap) > NOTHING_LEFT * energy(&residual.in_units(&residual.truth())))
    };
    let left = |edit: &Edit| {
        let (replay, residual) = evidence.focus()?;
        Some(energy(&residual.in_units(&edit.values(replay, &evidence.trial.operands, &Unedited::default())?)))
    };
    match *edit {
        // A large last term hides how many more are dropped.
        Edit::Shortened { ref sums, kept, terms, ref counts } => [4, 8].into_iter().all(|times| {
            let longer = |kept| Edit::Shortened { sums: sums.clone(), kept, terms, counts: counts.clone() };
            terms
                .checked_sub(times * (terms - kept))
                .and_then(|kept| left(&longer(kept)))
                .is_none_or(|other| Some(other) >= left(edit))
        }),
        Edit::Constant { old, new, .. } if new.abs() > 16.0 * old.abs() => differs(new) != Some(false),
        Edit::Added { amount: number, .. } | Edit::Factor { factor: number, .. } if number.abs() > 16.0 => {
            differs(number) != Some(false)
        }
        _ => true,
    }
}

/// Whether some stretch of the output plainly lacks an edit's effect, as when only one head has the bug.
fn is_absent_somewhere(edit: &Edit, evidence: &Evidence) -> Option<bool> {
    let (replay, residual) = evidence.focus()?;
    let edited = residual.in_units(&edit.values(replay, &evidence.trial.operands, &Unedited::default())?);
    let mut all: Vec<_> = replay.indices.iter().zip(residual.in_units(&residual.truth())).zip(edited).collect();
    all.sort_by_key(|((index, _), _)| **index);
    Some(
        all.chunk_by(|a, b| {
            a.0.0 * STRETCHES / evidence.tight.score.count == b.0.0 * STRETCHES / evidence.tight.score.count
        })
        .any(|stretch| {
            let [before, after] =
                stretch.iter().fold([0.0; 2], |[a, b], ((_, error), left)| [a + error * error, b + left * left]);
            after > 2.0 * before + z_limit(1).powi(2)
        }),
    )
}

fn nameable<'e>(evidence: &'e Examined) -> Option<&'e Match> {
    (evidence.size > Size::Tight).then(|| evidence.edit())?.filter(|found| found.can_be_named())
}

/// A wider run has more digits to tell edits apart, so it is asked where the narrow one leaves doubt.
fn wider_witness<'a>(evidence: &Examined<'a>) -> Option<Examined<'a>> {
    let is_certain = evidence.edit().is_some_and(|found| found.is_exact() && !found.is_fitted);
    // Rounding hides nothing of a gross error that is far from every edit.
    let is_hopeless = evidence.is_gross() && evidence.edit().is_none() && evidence.case.work(evidence.output) > LARGE;
    let Wider::Stays(trial, _) = (!is_certain && !is_hopeless).then(|| evidence.wider())? else { return None };
    let wider = Examined::new(evidence.case, trial.clone(), evidence.output).ok()?;
    (nameable(&wider).is_some() && (wider.persistence().is_none() || wider.lasts())).then_some(wider)
}

/// Runs with the first input small, large, centred and peaked, where it keeps in range.
fn other_witnesses<'a>(evidence: &Examined<'a>) -> Vec<Examined<'a>> {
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
        Examined::new(case, trial, evidence.output).ok().filter(|witness| witness.tight.score.lost == 0)
    };
    variations.into_iter().flatten().filter_map(witness).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::testing::with_kernel;

    #[test]
    fn a_constant_is_named_with_its_value() {
        let name = with_kernel(0.25, 1.0, |case| {
            let given = Examined::new(case, case.trials.given.clone(), 0).unwrap();
            name_bug(&given, &given)
        });
        assert!(matches!(name, Some(Edit::Constant { old: 1e-6, new, .. }) if (new - 0.25).abs() < 1e-3));
    }
}
