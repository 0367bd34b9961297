//! The sentences of a verdict. Each is made from the one fact that it states, so no two can disagree.

mod edits;
mod forms;
mod slips;

pub(super) use edits::edit;
pub(super) use forms::{form, harmless, unknown_form};

use super::decide::{Row, Size};
use super::evidence::{Evidence, Wider};
use super::oracle::Breach;
use super::report::Decision;
use super::score::Score;
use super::variations::Variation;
use super::{Finding, Kind, Short};
use crate::arithmetic::Model;
use crate::{Error, Format};

pub(super) const SOUND: &str = "as accurate as wide intermediates with one final rounding";
pub(super) const ONLY_OUTPUTS: &str = "it is not called again";
pub(super) const TOO_LARGE_TO_RERUN: &str = "that would need over 1 GiB";
pub const LARGE_AND_SOUND: &str = "a sound case of over 16 MiB is not run again";
pub(super) const TOO_LARGE_FOR_SAMPLES: &str = "signed samples of the error would need over 6 GiB";
pub(super) const TOO_COSTLY: &str = "some were left out for cost";
pub(super) const NO_WIDER_DTYPE: &str = "its inputs have no wider dtype";
pub(super) const OTHER_SHAPES: &str = "its outputs then have other shapes";

/// An exception may have no message after its name.
pub(super) fn refusal(cause: &Error) -> String {
    format!("it raises {:.120}", cause.to_string().lines().next().unwrap_or_default().trim_end_matches([':', ' ']))
}

pub(super) fn nondeterministic(differing: usize, count: usize) -> Finding {
    Finding::new(Kind::Nondeterministic, format!("{differing} of {count} elements differ between two identical runs"))
}

pub(super) fn breach(Breach { property, ratio, .. }: &Breach) -> String {
    match ratio.is_finite() {
        true => format!("its residual in \"{property}\" is {} times the backward-error bound", Short(*ratio, 2)),
        false => format!("it does not hold that {property}"),
    }
}

fn wider_format(evidence: &Evidence) -> Format {
    if evidence.case.storage < Format::Float32 { Format::Float32 } else { Format::Float64 }
}

fn inputs(evidence: &Evidence, variation: Variation) -> String {
    let names = evidence.case.oracle.has_steps().then_some(&evidence.case.formula.inputs);
    let name = variation.input().zip(names).map_or("the inputs", |(input, names)| &names[input].name);
    match variation {
        Variation::Nudge(_) | Variation::Shake(_) | Variation::ShakeAllBut { .. } => "slightly different inputs".into(),
        Variation::Ends { axis, deviations, .. } => {
            format!("values of {deviations} deviations at the ends of axis {axis} of {name}")
        }
        Variation::Times { exponent, .. } => format!("{name} {} times as large", f64::from(exponent).exp2()),
        Variation::Scaled { exponent, .. } => {
            format!("{name} scaled to about {}", Short(f64::from(exponent).exp2(), 1))
        }
        Variation::Shifted { deviations: 0, .. } => format!("{name} moved to a mean of zero"),
        Variation::Shifted { deviations, .. } => format!("{name} moved to a mean of {deviations} deviations"),
        Variation::ZeroRow { .. } => format!("a row of zeros in {name}"),
        Variation::Coarse { .. } => format!("{name} rounded to a few digits, which puts values on ties"),
        Variation::Spread { .. } => format!("noise added to {name}"),
        Variation::Shuffled { .. } | Variation::Turned => format!("{name} in another order"),
    }
}

/// Which budget, and on which run.
pub(super) fn budget(evidence: &Evidence, model: Model) -> String {
    let name =
        if model.loose { "the rounding budget".into() } else { format!("the budget for {} intermediates", model.wide) };
    match evidence.trial.recipe {
        recipe if recipe.wider => format!("{name}, when run in {}", wider_format(evidence)),
        recipe if recipe.again > 0 => format!("{name}, in a later run"),
        recipe => recipe.probe.map_or(name.clone(), |probe| format!("{name}, with {}", inputs(evidence, probe))),
    }
}

/// A finding that a probe gave says so.
pub(super) fn on_its_run(evidence: &Evidence, mut finding: Finding) -> Finding {
    if let Some(probe) = evidence.trial.recipe.probe {
        finding.evidence = format!("with {}, {}", inputs(evidence, probe), finding.evidence);
    }
    finding
}

fn errors(score: &Score) -> String {
    match score.lost {
        0 => format!("rms error {}", Short(score.rms_error(), 2)),
        lost => format!("{lost} of them by NaN or infinity"),
    }
}

pub(super) fn wider(evidence: &Evidence) -> String {
    let (dtype, before) = (wider_format(evidence), &evidence.tight.score);
    match evidence.wider() {
        Wider::NotRun(cause) => format!("not run wider: {cause}"),
        Wider::Garbage => {
            format!("run in {dtype} it is far worse, as if it took no other dtype; that run does not count")
        }
        Wider::Pinned => {
            format!("run in {dtype} it is still off, and gives only values that {} holds", evidence.case.storage)
        }
        Wider::Collapses(_) => format!("run in {dtype}, the error collapses"),
        Wider::Shrinks(_, after) => {
            let (before, after) = (Short(before.rms_error(), 2), Short(after.score.rms_error(), 2));
            format!("run in {dtype}, the rms error shrinks from {before} to {after}")
        }
        Wider::Stays(_, after) => {
            let from = if before.lost + after.score.lost == 0 {
                format!(", from {}", Short(before.rms_error(), 2))
            } else {
                String::new()
            };
            format!(
                "run in {dtype}, {} of {} elements are still off ({}{from})",
                after.score.outside,
                after.score.count,
                errors(&after.score)
            )
        }
    }
}

/// Where a bug showed, if not on the user's own run.
fn shown_by(given: &Evidence, other: Option<&Evidence>) -> String {
    match other.map(|other| (other, other.trial.recipe.probe)) {
        Some((other, Some(probe))) => {
            format!("; the given inputs hide that, but it shows with {}", inputs(other, probe))
        }
        Some((other, None)) => format!("; rounding hides that, but a run in {} shows it", wider_format(other)),
        None if given.size >= Size::Marginal && matches!(given.wider(), Wider::Collapses(_)) => {
            ", although its wider code path is right".into()
        }
        None => String::new(),
    }
}

fn power(given: &Evidence, decision: &Decision) -> String {
    let (deciding, count) = (given.deciding(), given.tight.score.count);
    let unjudged = (deciding.power.unjudged * count as f64).round();
    let about = if deciding.spread.len() < count { "about " } else { "" };
    let lack = match unjudged {
        0.0 => "zeros would pass too".into(),
        _ => format!(
            "{about}{unjudged} of {count} elements could not be judged, since rounding alone can move them as far as they are large"
        ),
    };
    match decision.proved_by {
        Some(variation) => format!(", also with {}; on the given inputs {lack}", inputs(given, variation)),
        None if decision.row == Row::NoPower => format!("a pass would prove nothing: {lack}"),
        None if unjudged > 0.0 => format!("; but {lack}"),
        None => String::new(),
    }
}

/// Why, in a clause. `edit` is the bug's name, if it has one.
pub(super) fn reason(given: &Evidence, decision: &Decision, edit: Option<&Finding>) -> String {
    let (storage, other) = (given.storage, decision.other.as_ref());
    let bug = |otherwise: &str| format!("{}{}", edit.map_or(otherwise, |edit| &edit.evidence), shown_by(given, other));
    let passes = |how: &str| format!("{how}{}", power(given, decision));
    match decision.row {
        Row::NoTruth => "a step of the reference overflows even in float64; give it in a stable form".into(),
        Row::Edit => bug("it computes something near a small edit of the reference, which no rounding gives"),
        Row::Lasting => {
            bug("it computes something else: the error stays when the inputs are nudged, and no rounding explains it")
        }
        Row::Unexplained | Row::Malformed => bug("it computes something else: no rounding explains the error"),
        Row::LossyForm => "it loses more digits than the reference's own rounding would cost".into(),
        Row::LostDigits => {
            "its error behaves like rounding, but is far more than the reference's own would cost".into()
        }
        Row::NoPower if given.has_unproved_flips => {
            "its error could be codes that rounding flips before the sum, or as well another quantisation; give both \
             sides the same codes, or float32 inputs"
                .into()
        }
        Row::NoPower => power(given, decision),
        Row::Tight => passes(SOUND),
        Row::Harmless => {
            passes(&format!("its error is within harmless rounding to {storage}, and no bug was found under it"))
        }
        Row::RightForm => passes("a right way to round predicts its error, and no bug was found under it"),
        Row::MarginalNoise => passes(&format!(
            "its error behaves like rounding to {storage} in another form, and no bug was found under it"
        )),
        Row::MarginalUnknown => {
            "its error is a little beyond harmless rounding, and no rerun could show whether it is rounding".into()
        }
        Row::WiderUnknown => {
            format!(
                "it is still off in {}, and with no float input to nudge a small bug cannot be told from a hard-coded cast",
                wider_format(given)
            )
        }
        Row::Quantised | Row::Statistical => unreachable!("these have procedures and words of their own"),
        Row::Unrepeatable => "a later, identical call gives another result, by more than rounding".into(),
        Row::Stale if let Some(input) = decision.ignored => {
            let name = &given.case.formula.inputs[input].name;
            format!(
                "it keeps to the first values of {name}, and does not follow others; if it is meant to, give hold=\"{name}\""
            )
        }
        Row::Stale => {
            "it is right on the first inputs that it gets, but does not follow others of the same kind".into()
        }
    }
}
