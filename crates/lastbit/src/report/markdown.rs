//! `report.md`, short enough for a pull request, and a case's `analysis.md`.

use std::fmt::Write;

use super::escaping::escaped;
use super::story::story;
use super::summary::LABELS;
use super::{Summary, figures, message, plural, printable, shell_command};
use crate::record::Record;

const MAX_SHOWN: usize = 3;

/// A fence longer than any run of backticks inside it.
fn code(text: &str) -> String {
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    format!("{fence}\n{}\n{fence}\n\n", printable(text))
}

fn case(text: &mut String, record: &Record, in_full: bool) {
    let _ = writeln!(text, "{}\n", escaped(&record.call));
    let audit = record.audit.iter().flat_map(|audit| audit.answer.clone());
    text.extend(
        record
            .invalid
            .clone()
            .into_iter()
            .chain(audit)
            .chain(story(record))
            .map(|sentence| format!("{}\n\n", escaped(&sentence))),
    );
    for (name, outcomes) in
        record.impls.iter().filter(|(_, outcomes)| record.invalid.as_ref() != Some(&outcomes.reason))
    {
        let _ = writeln!(text, "- {}: **{}**, {}", escaped(name), outcomes.label(), escaped(&outcomes.reason));
        let details = if in_full || !outcomes.passes(record.run.strict) {
            message::details(outcomes, record.run.strict)
        } else {
            Vec::new()
        };
        let plan = outcomes.plan.iter().flat_map(|plan| {
            [plan.summary.clone()].into_iter().chain(plan.differences.clone().unwrap_or(plan.steps.clone()))
        });
        text.extend(details.into_iter().chain(plan).map(|line| format!("  - {}\n", escaped(&line))));
    }
    for (name, pair) in record.pairs.iter().filter(|_| in_full) {
        let _ = writeln!(
            text,
            "- {} {} {}: {}",
            escaped(name),
            if pair.passed { "passes" } else { "fails" },
            escaped(&pair.rule),
            figures(pair)
        );
    }
    text.push('\n');
}

pub fn report(summary: &Summary) -> String {
    let answer: Vec<String> = [summary.headline()].into_iter().chain(summary.remarks()).collect();
    let mut text = format!("## lastbit: {}\n\n{}\n\n", summary.status(), escaped(&answer.join(" ")));
    let used: Vec<usize> =
        (0..LABELS.len()).filter(|&nth| summary.standings.values().any(|standing| standing.counts[nth] > 0)).collect();
    let row = |first: &str, cell: &dyn Fn(usize) -> String| {
        format!("| {first} |{}\n", used.iter().map(|&nth| format!(" {} |", cell(nth))).collect::<String>())
    };
    text += &(row("Implementation", &|nth| LABELS[nth].into()) + &row("---", &|_| "---:".into()));
    text.extend(
        summary.ranked().into_iter().map(|(name, own)| row(&escaped(name), &|nth| own.counts[nth].to_string())),
    );
    text.push('\n');
    text += &summary.alignment.markdown();
    for record in summary.shown.iter().take(MAX_SHOWN) {
        let _ = writeln!(text, "### {}\n", escaped(&record.id));
        case(&mut text, record, false);
    }
    if summary.notable > MAX_SHOWN {
        let _ = writeln!(text, "report.html has {}.\n", plural(summary.notable - MAX_SHOWN, "more case"));
    }
    text + &escaped(&summary.provenance()) + "\n"
}

pub fn analysis(record: &Record, shrunk: Option<&Record>) -> String {
    let mut text = format!("# {}\n\n", escaped(&record.id));
    case(&mut text, record, true);
    text += &format!("## Run it again\n\n{}", code(&shell_command(&record.reproduce)));
    for (name, outcomes) in &record.impls {
        let of_others = outcomes.hunt.iter().flat_map(|hunt| hunt.faults.iter().skip(1)).map(|fault| &fault.test);
        for test in outcomes.hunt.iter().map(|hunt| &hunt.test).chain(of_others).flatten() {
            // Indented, so that nothing in it can end the block.
            let lines: String = test.lines().map(|line| format!("    {line}\n")).collect();
            text += &format!("## A test for {}\n\n{lines}\n", escaped(name));
        }
    }
    if let Some(shrunk) = shrunk {
        text += "## The smallest case that still fails\n\n`reproduce.py` and, unless they were saved in full, the tensors here are of this case.\n\n";
        case(&mut text, shrunk, true);
    }
    text
}
