//! One implementation's result in a few lines, for a failed test and for every report.

use lastbit_core::numbers::Short;
use lastbit_core::verdict::Kind;

use super::next_steps::next_step;
use crate::record::{Excess, Finding, Outcomes, Output, Verdict};

const MAX_FINDINGS: usize = 4;

/// The source of every other finding is a line of the reference.
const KERNEL_LINE_KINDS: [Kind; 6] =
    [Kind::OutOfBounds, Kind::Race, Kind::Hang, Kind::Unwritten, Kind::WrongLine, Kind::LossyLine];

fn worst_element(excess: &Excess) -> String {
    let (actual, truth, allowed) = (excess.worst_actual.0, excess.worst_truth.0, excess.worst_allowed.0);
    let error = (actual - truth).abs();
    // Enough digits to show where the two differ.
    let digits = (3.0 + (truth.abs() / error).log10().ceil()).clamp(4.0, 17.0) as usize;
    let (actual, truth) = (Short(actual, digits.max(4)), Short(truth, digits.max(4)));
    let how_far = match error.is_finite() {
        true => format!("; off by {} where the budget is {}", Short(error, 3), Short(allowed, 3)),
        false => String::new(),
    };
    format!("worst at {:?}: {actual}, but the truth is {truth}{how_far}", excess.worst_index)
}

fn diff(finding: &Finding) -> impl Iterator<Item = String> {
    finding.fix.iter().flat_map(|fix| fix.lines()).map(|line| format!("  {line}"))
}

/// The line at fault: the kernel's where that is known, else the reference's.
fn source_line(findings: &[Finding]) -> Option<String> {
    let with_source = || findings.iter().filter_map(|finding| Some((finding, finding.source.as_ref()?)));
    let in_kernel = with_source().find(|(finding, _)| KERNEL_LINE_KINDS.iter().any(|kind| kind.name() == finding.kind));
    let in_reference = || with_source().next().map(|(_, source)| format!("at {source}, in the reference"));
    in_kernel.map(|(_, source)| format!("at {source}")).or_else(in_reference)
}

/// Which elements are off and by how much, and what a wider dtype changes.
fn error_lines(output: &Output) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(excess) = &output.excess {
        let (name, count, elements) = (&output.name, excess.count, output.elements);
        lines.push(match count {
            0 => format!("{name}: taken together, the errors of its {elements} elements exceed {}", excess.budget),
            _ if excess.place.is_empty() => format!("{name}: {count} of {elements} elements exceed {}", excess.budget),
            _ => format!("{name}: {count} of {elements} elements, in {}, exceed {}", excess.place, excess.budget),
        });
        lines.push(worst_element(excess));
    }
    lines.extend(output.wider.clone());
    lines.extend(output.wider_refused.iter().map(|cause| format!("not run in a wider dtype: {cause}")));
    lines
}

/// The findings that the reason does not state. Each kind is shown for one output only.
fn finding_lines(outcomes: &Outcomes, passes: bool) -> Vec<String> {
    let mut shown: Vec<&Finding> = Vec::new();
    for finding in outcomes.findings.iter().filter(|finding| !outcomes.reason.contains(&finding.evidence)) {
        let repeats = |other: &&Finding| {
            other.kind == finding.kind && (other.output != finding.output || other.evidence == finding.evidence)
        };
        let is_harmless = passes && finding.kind == Kind::RoundedIntermediate.name();
        if !is_harmless && !shown.iter().any(repeats) && shown.len() < MAX_FINDINGS {
            shown.push(finding);
        }
    }
    let lines = |finding: &Finding| {
        let is_elsewhere = outcomes.worst().is_some_and(|worst| worst.name != finding.output);
        let place = if is_elsewhere { format!(" in {}", finding.output) } else { String::new() };
        [format!("{}{place}: {}", finding.kind, finding.evidence)].into_iter().chain(diff(finding)).collect::<Vec<_>>()
    };
    shown.into_iter().flat_map(lines).collect()
}

/// What was seen, beyond the verdict and its reason.
pub fn evidence(outcomes: &Outcomes, strict: bool) -> Vec<String> {
    let (mut lines, worst, is_right) = (Vec::new(), outcomes.worst(), outcomes.passes(false));
    if !is_right {
        lines.extend(source_line(&outcomes.findings));
        let in_reason = outcomes.findings.first().filter(|first| outcomes.reason.contains(&first.evidence));
        lines.extend(in_reason.into_iter().flat_map(diff));
        lines.extend(worst.into_iter().flat_map(error_lines));
    }
    lines.extend(finding_lines(outcomes, outcomes.passes(strict)));
    let also_fails =
        |output: &&Output| output.verdict > Verdict::Rounded && worst.is_some_and(|w| w.name != output.name);
    let others: Vec<&str> = outcomes.outputs.iter().filter(also_fails).map(|output| output.name.as_str()).collect();
    if !others.is_empty() {
        lines.push(format!("also failing: {}", others.join(", ")));
    }
    lines.extend(outcomes.not_judged.iter().map(|entry| format!("not judged: {entry}")));
    let sampled = |obstacle| format!("judged on a sampled basis, against the reference's own float64 runs: {obstacle}");
    lines.extend(outcomes.obstacle.iter().map(sampled));
    if outcomes.weak && is_right {
        lines.push("weak: zeros, or an unchanged input, would pass too; other inputs would prove more".into());
    }
    lines.extend(outcomes.emulated.iter().map(|gpu| format!("Triton was emulated on the CPU, for the {gpu}")));
    lines.extend(outcomes.notes.iter().chain(outcomes.hunt.iter().flat_map(|hunt| &hunt.summary)).cloned());
    lines
}

/// The lines that follow the verdict and its reason: the evidence, and what to do next.
pub fn details(outcomes: &Outcomes, strict: bool) -> Vec<String> {
    evidence(outcomes, strict)
        .into_iter()
        .chain(next_step(outcomes, strict).map(|step| format!("next: {step}")))
        .collect()
}

/// A few lines, the verdict first.
pub fn message(outcomes: &Outcomes, strict: bool) -> String {
    let aside = match outcomes.verdict {
        _ if outcomes.passes(strict) == outcomes.passes(false) => "",
        Some(Verdict::Rounded) => ", which strict mode fails",
        _ => ", but it changes an input, which strict mode fails",
    };
    let first = format!("{}{aside}: {}", outcomes.label(), outcomes.reason);
    [first].into_iter().chain(details(outcomes, strict)).collect::<Vec<_>>().join("\n  ")
}
