//! The sentences of a verdict. Each is made from the one fact that it states, so no two can disagree.

use crate::arithmetic::Model;
use crate::edits::words::value_in_words;
use crate::formula::Formula;
use crate::formula::schemes::Known;
use crate::numbers::Short;
use crate::variations::Variation;
use crate::verdict::decide::{Row, Verdict};
use crate::verdict::diagnose::{Finding, Kind};
use crate::verdict::facts::{Bias, Evidence, Examined, Size, Wider};
use crate::verdict::inquiry::{Found, Inquiry};
use crate::verdict::limits::COARSEST_RESOLUTION;
use crate::verdict::measure::{Place, Score};
use crate::verdict::runs::Breach;
use crate::{Error, Format};

pub fn nondeterministic(differing: usize, count: usize) -> Finding {
    Finding::new(Kind::Nondeterministic, format!("{differing} of {count} elements differ between two identical runs"))
}

pub fn systematic(formula: &Formula, output: usize, bias: &Bias) -> Finding {
    let Place { step, within } = bias.place;
    let what = if step == formula.outputs[output].node { "its result".into() } else { value_in_words(formula, step) };
    let part =
        within.map(|(axis, index)| format!(", at index {index} of axis {axis} of {:?},", formula.nodes[step].shape));
    let (percent, side) = (Short(100.0 * bias.size.abs(), 2), if bias.size > 0.0 { "large" } else { "small" });
    let evidence = format!(
        "its error is systematic: on average it is as if {what}{} were {percent}% too {side}",
        part.unwrap_or_default()
    );
    Finding::new(Kind::Scale, evidence).at(formula, Some(step))
}

pub fn breach(Breach { property, ratio, .. }: &Breach) -> String {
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
        Variation::Nudge(_)
        | Variation::NudgeTensors(_)
        | Variation::LargeNudge(_)
        | Variation::LargeNudgeExcept { .. } => "slightly different inputs".into(),
        Variation::Ends { axis, deviations, .. } => {
            format!("values of {deviations} standard deviations at the ends of axis {axis} of {name}")
        }
        Variation::Times { exponent, .. } => format!("{name} {} times as large", f64::from(exponent).exp2()),
        Variation::Scaled { exponent, .. } => {
            format!("{name} scaled to about {}", Short(f64::from(exponent).exp2(), 1))
        }
        Variation::Shifted { deviations: 0, .. } => format!("{name} moved to a mean of zero"),
        Variation::Shifted { deviations, .. } => format!("{name} moved to a mean of {deviations} standard deviations"),
        Variation::OppositeSigns => "the first input moved below zero and the others above".into(),
        Variation::Ramp { .. } => format!("{name} rising along its last axis"),
        Variation::ZeroRow { .. } => format!("a row of zeros in {name}"),
        Variation::Coarse { .. } => format!("{name} rounded to a few digits, which puts values on ties"),
        Variation::Noisy { .. } => format!("noise added to {name}"),
        Variation::Shuffled { .. } | Variation::Rolled => format!("{name} in another order"),
    }
}

/// Which budget, and on which run.
pub fn budget(evidence: &Evidence, model: Model) -> String {
    let name =
        if model.loose { "the rounding budget".into() } else { format!("the budget for {} intermediates", model.wide) };
    match evidence.trial.recipe {
        recipe if recipe.wider => format!("{name}, when run in {}", wider_format(evidence)),
        recipe if recipe.again > 0 => format!("{name}, in a later run"),
        recipe => recipe.probe.map_or(name.clone(), |probe| format!("{name}, with {}", inputs(evidence, probe))),
    }
}

/// A finding that a probe gave says so.
pub fn on_its_run(evidence: &Evidence, mut finding: Finding) -> Finding {
    if let Some(probe) = evidence.trial.recipe.probe {
        finding.evidence = format!("with {}, {}", inputs(evidence, probe), finding.evidence);
    }
    finding
}

fn errors(score: &Score) -> String {
    match score.lost {
        0 => format!("rms error {}", Short(score.rms_error(), 2)),
        lost => format!("{lost} of them with NaN or infinity"),
    }
}

/// What a run in a wider dtype showed, or why there was none.
pub fn wider(evidence: &Evidence) -> Result<String, String> {
    let (dtype, before) = (wider_format(evidence), &evidence.tight.score);
    Ok(match evidence.wider() {
        Wider::NotRun(cause) => return Err(cause.to_string()),
        Wider::Garbage => {
            format!("run in {dtype} it is far worse, so it seems not to support that dtype; that run was ignored")
        }
        Wider::Pinned => {
            format!("run in {dtype} it is still off, and its results are still rounded to {}", evidence.case.storage)
        }
        Wider::Collapses(_) => format!("run in {dtype}, the error disappears"),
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
    })
}

/// Where a bug showed, if not on the user's own run.
fn shown_by(given: &Evidence, other: Option<&Examined>) -> String {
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

/// Why the given inputs prove nothing, or less than they might.
fn lack_of_power(given: &Examined) -> String {
    let (deciding, count) = (given.deciding(), given.tight.score.count);
    let unjudged = (deciding.power.unjudged * count as f64).round();
    let about = if deciding.spread.len() < count { "about " } else { "" };
    match given.resolution() {
        error if deciding.has_power() && error > COARSEST_RESOLUTION => {
            format!("rounding alone could hide an error of {}% in the whole result", Short(100.0 * error.min(1.0), 2))
        }
        _ if unjudged == 0.0 => "zeros would pass too".into(),
        _ => format!(
            "{about}{unjudged} of {count} elements could not be judged, since rounding alone can change them completely"
        ),
    }
}

fn is_all_nan(given: &Evidence) -> bool {
    let spread = &given.tight.spread;
    !spread.is_empty()
        && spread.iter().all(|sample| sample.truth.is_nan())
        && !given.trial.outputs[given.output].any(|value| !value.is_nan())
}

pub fn cut_short(given: &Evidence, row: Row, limit: &Error) -> String {
    match row.verdict() {
        Verdict::Wrong => format!("it computes something else; {limit} before the bug was named"),
        Verdict::Lossy => format!("it loses too many digits; {limit} before the cause was named"),
        _ if given.size >= Size::Marginal => {
            format!("its error is beyond the budget, but {limit} before the cause was found")
        }
        _ => format!("its error is within the budget on these inputs, but {limit} before the other tests were done"),
    }
}

/// Why, in a clause. `first` is the output's first finding.
pub fn reason(inquiry: &Inquiry, row: Row, first: Option<&Finding>) -> String {
    let (given, storage) = (&inquiry.given, inquiry.given.storage);
    let (other, ignored) = if let Some(Found::Fault(_, other, ignored)) = inquiry.found() {
        (Some(other), *ignored)
    } else {
        (None, None)
    };
    let cause = first.filter(|finding| finding.kind == Kind::Edit || row == Row::Systematic);
    let bug =
        |otherwise: &str| format!("{}{}", cause.map_or(otherwise, |cause| &cause.evidence), shown_by(given, other));
    let passes = |how: &str| match inquiry.found() {
        Some(Found::Power(variation, _)) => {
            format!("{how}, also with {}; on the given inputs {}", inputs(given, *variation), lack_of_power(given))
        }
        _ if is_all_nan(given) => {
            let name = &given.case.formula.outputs[given.output].name;
            format!("{how}; but all of {name} is NaN, in the reference too, so these inputs show nothing of its values")
        }
        _ if given.deciding().power.unjudged > 0.0 => format!("{how}; but {}", lack_of_power(given)),
        _ => how.into(),
    };
    let wide = storage.max(Format::Float32);
    let rounding = match storage {
        Format::Float32 | Format::Float64 => format!("it has normal {storage} rounding inside"),
        _ => format!("it rounds to {storage} inside"),
    };
    match row {
        Row::NoTruth => "a step of the reference overflows even in float64".into(),
        Row::Edit | Row::EditInOtherRun => bug(
            "it computes something else: most of the error matches a change to one step of the reference, and rounding cannot cause it",
        ),
        Row::Lasting | Row::LastingInOtherRun => {
            bug("it computes something else: the error stays when the inputs change slightly, so it is not rounding")
        }
        Row::LossyForm => "the formula is right, but it loses more digits than the reference's own dtypes would".into(),
        Row::LostDigits if given.case.known == Known::RightMathematics => {
            "the formula is right, as a run in float64 shows, but it loses more digits than the reference's own dtypes would"
                .into()
        }
        Row::LostDigits => {
            "its error behaves like rounding, but is far larger than the reference's own dtypes would cause".into()
        }
        Row::UnprovedLoss => "its error is far larger than normal rounding, and nothing shows whether it loses digits or has a bug".into(),
        Row::NoPower if given.has_unproved_flips => {
            "its error could come from quantised codes that rounding flips, or from another quantisation"
                .into()
        }
        Row::NoPower => format!("a pass would prove nothing: {}", lack_of_power(given)),
        Row::NotProbed => format!(
            "only the given inputs were judged, and no fault shows on them: {}; reruns=False accepts that",
            inquiry.lack_of_room().map_or_else(String::new, |cause| cause.to_string())
        ),
        Row::Tight => passes(&format!("as accurate as {wide} arithmetic with one final rounding")),
        Row::Harmless => passes(&rounding),
        Row::RightForm => passes(first.map_or(&rounding, |form| &form.evidence)),
        Row::MarginalNoise => passes(&format!("{rounding}, at other steps than the reference")),
        Row::MarginalUnknown => {
            "its error is a little larger than normal rounding, and no other run could show why".into()
        }
        Row::WiderUnknown => format!(
            "it is still off in {}, and that may be a small bug or a fixed cast; it has no float input that may change to tell which",
            wider_format(given)
        ),
        Row::Unrepeatable => "a later, identical call gives another result, by more than rounding".into(),
        Row::Stale if let Some(input) = ignored => {
            let name = &given.case.formula.inputs[input].name;
            format!("the output ignores changes to {name}; it looks cached; if it is meant to, give hold=\"{name}\"")
        }
        Row::Stale => {
            "it is right on the first inputs that it gets, but wrong on new values of the same kind; its result looks cached".into()
        }
        _ => bug("it computes something else: rounding cannot explain the error"),
    }
}
