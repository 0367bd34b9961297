//! One implementation's result in a few lines, for a failed test and for every report.

use lastbit_core::numbers::Short;
use lastbit_core::verdict::Kind;

use crate::record::{Excess, Finding, Outcomes, Status};

const MAX_FINDINGS: usize = 3;

/// The source of every other finding is a line of the reference.
const KERNEL_LINE_KINDS: [Kind; 6] =
    [Kind::OutOfBounds, Kind::Race, Kind::Hang, Kind::Unwritten, Kind::WrongLine, Kind::LossyLine];

fn worst_element(excess: &Excess) -> String {
    let (actual, truth, allowed) = (excess.worst_actual.0, excess.worst_truth.0, excess.worst_allowed.0);
    let error = (actual - truth).abs();
    // Enough digits to show where the two part.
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

/// The lines that follow the verdict and its reason.
pub fn details(outcomes: &Outcomes) -> Vec<String> {
    let mut lines = Vec::new();
    let hunted = outcomes.hunt.iter().flat_map(|hunt| hunt.summary.clone());
    let Some(worst) = outcomes.worst().filter(|_| outcomes.status == Status::Done) else { return hunted.collect() };
    let passes = outcomes.passes(false);
    let is_kernels =
        |own: &&Finding| own.source.is_some() && KERNEL_LINE_KINDS.iter().any(|kind| kind.name() == own.kind);
    let place = |own: &Finding| {
        Some(format!("at {}{}", own.source.as_ref()?, if is_kernels(&own) { "" } else { ", in the reference" }))
    };
    lines.extend(
        outcomes.findings.iter().find(is_kernels).or(outcomes.findings.first()).filter(|_| !passes).and_then(place),
    );
    let in_reason = outcomes.findings.first().filter(|first| outcomes.reason.starts_with(&first.evidence));
    lines.extend(in_reason.into_iter().flat_map(diff));
    if let Some(excess) = worst.excess.as_ref().filter(|_| !passes) {
        let (name, count, elements) = (&worst.name, excess.count, worst.elements);
        lines.push(match count {
            0 => format!("{name}: taken together, the errors of its {elements} elements exceed {}", excess.budget),
            _ if excess.place.is_empty() => format!("{name}: {count} of {elements} elements exceed {}", excess.budget),
            _ => format!("{name}: {count} of {elements} elements, in {}, exceed {}", excess.place, excess.budget),
        });
        lines.push(worst_element(excess));
    }
    lines.extend(worst.wider.clone().filter(|_| !passes));
    let mut kinds = Vec::new();
    for finding in outcomes.findings.iter().filter(|finding| !outcomes.reason.starts_with(&finding.evidence)) {
        if !kinds.contains(&&finding.kind) && kinds.len() < MAX_FINDINGS {
            kinds.push(&finding.kind);
            let place = if finding.output == worst.name { String::new() } else { format!(" in {}", finding.output) };
            lines.push(format!("{}{place}: {}", finding.kind, finding.evidence));
            lines.extend(diff(finding));
        }
    }
    let others = outcomes
        .outputs
        .iter()
        .filter(|output| output.name != worst.name && output.verdict > crate::record::Verdict::Rounded);
    let others: Vec<&str> = others.map(|output| output.name.as_str()).collect();
    if !others.is_empty() {
        lines.push(format!("also failing: {}", others.join(", ")));
    }
    lines.extend(outcomes.not_judged.iter().map(|entry| format!("not judged: {entry}")));
    if let Some(obstacle) = &outcomes.obstacle {
        lines.push(format!("judged on a sampled basis: {obstacle}"));
    }
    if outcomes.weak && passes {
        lines.push("weak: zeros, or an unchanged input, would pass too".into());
    }
    lines.extend(outcomes.emulated.iter().map(|gpu| format!("Triton was emulated on the CPU, for the {gpu}")));
    lines.extend(hunted);
    lines
}

/// A few lines, the verdict first.
pub fn message(outcomes: &Outcomes) -> String {
    let lines: Vec<String> =
        [format!("{}: {}", outcomes.label(), outcomes.reason)].into_iter().chain(details(outcomes)).collect();
    lines.join("\n  ")
}
