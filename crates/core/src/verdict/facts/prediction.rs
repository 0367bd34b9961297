//! Chooses the form that predicts an error.

use crate::variations::Variation;
use crate::verdict::facts::evidence::{Evidence, Size, harmless_allowance};
use crate::verdict::facts::fits;
use crate::verdict::facts::fits::{holds_with, lost_small_results};
use crate::verdict::facts::forms::{Form, Prediction};
use crate::verdict::facts::simulations::best_simulation;
use crate::verdict::limits::{LOST_SHARE, NAMED_LEAVES, z_limit};
use crate::verdict::measure::Sample;
use crate::verdict::runs::Trial;

/// An overflow, since a simulation of it would not say so; then the best simulation; then the first fit.
pub fn best_form(evidence: &Evidence) -> Option<Prediction> {
    // Through a deep network a form's budget soon covers anything, so only a wider run could speak for one.
    let score = &evidence.tight.score;
    let is_gross = score.lost == 0 && score.rms_error() > LOST_SHARE * evidence.tight.power.scale;
    if is_gross && evidence.case.budgets.is_deep(evidence.output) && evidence.collapses() != Some(true) {
        return None;
    }
    let simulated = || {
        let &Prediction { form, left, .. } = best_simulation(evidence)?;
        Some(Prediction { form, left, licence: if form == Form::Tf32 { fits::within_tf32(evidence) } else { None } })
    };
    // Simulations cost much, and one of dozens can come near a single statistic's error by chance. So for a harmless
    // error, one takes the place of a fit only if it leaves next to nothing.
    let is_needed = evidence.size > Size::Harmless || evidence.lasts();
    let fitted = || {
        let fit = fits::first_fit(evidence)?;
        let exact =
            (fit.form != Form::MatrixUnit).then(simulated).flatten().filter(|own| own.left < Some(NAMED_LEAVES));
        exact.or(Some(fit))
    };
    let likely = || is_needed.then(simulated)?;
    overflow(evidence)
        .or_else(|| wraps(evidence))
        .or_else(likely)
        .or_else(fitted)
        .or_else(|| evidence.bias().and_then(|_| simulated()))
}

/// Integers that rounding took past the end of their dtype, and so to its other end.
fn wraps(evidence: &Evidence) -> Option<Prediction> {
    let (least, most) = evidence.trial.outputs[evidence.output].dtype().integer_range()?;
    let wrapped = |s: &Sample| s.deviation > 0.0 && most - least + 1.0 - s.error().abs() <= z_limit(1) * s.deviation;
    (evidence.size >= Size::Marginal && evidence.broken().suspects().iter().all(wrapped))
        .then(|| Prediction::fitting(Form::Wraps))
}

/// An intermediate that leaves its format's range although the result is inside it. It must go away with more
/// range or with inputs near 1, or be simulated.
pub fn overflow(evidence: &Evidence) -> Option<Prediction> {
    let suspects = evidence.broken().suspects();
    let to_zeros = !suspects.iter().any(|sample| sample.truth.is_finite() && !sample.actual.is_finite());
    if evidence.size < Size::Marginal
        || (to_zeros && 2 * suspects.iter().filter(|s| s.actual == 0.0).count() < suspects.len())
    {
        return None;
    }
    if to_zeros && lost_small_results(evidence).is_some() {
        return None;
    }
    let holds = |trial: &Trial| {
        let (model, place) = (evidence.case.harmless(evidence.storage), (trial, evidence.output));
        let allowance = harmless_allowance(trial, evidence.output, evidence.storage, 0.0);
        evidence.case.budgets.measure(place, model, allowance).is_ok_and(|measure| measure.nearly_holds())
    };
    let near_one = || holds_with(evidence, |input| Variation::Scaled { input: Some(input), exponent: -2 }, holds);
    let (collapses, is_simulated) = (evidence.collapses() == Some(true), best_simulation(evidence).is_some());
    let is_shown = match to_zeros && !is_simulated {
        // Zeros may as well be unwritten, so they need both signs.
        true => collapses && near_one() == Some(true),
        false => collapses || near_one().unwrap_or(is_simulated),
    };
    is_shown.then(|| Prediction::fitting(Form::Overflow { to_zeros }))
}
