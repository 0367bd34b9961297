//! The summary in a terminal, with the answer first. Colour appears only on a terminal.

use std::fmt::Write;
use std::path::Path;

use console::{StyledObject, style};

use super::story::story;
use super::{Summary, message, plural, printable};
use crate::record::{Explanation, Record};

/// Cases shown in full, unless they carry a plan or an audit.
const MAX_SHOWN: usize = 3;

fn coloured(label: &str) -> StyledObject<&str> {
    match label {
        "sound" | "PASS" => style(label).green().bold(),
        "rounded" | "skipped" | "undecided" | "INCOMPLETE" => style(label).yellow().bold(),
        _ => style(label).red().bold(),
    }
}

fn indented(text: &mut String, depth: usize, lines: impl IntoIterator<Item = impl AsRef<str>>) {
    for line in lines {
        text.extend(printable(line.as_ref()).lines().map(|line| format!("{:depth$}{line}\n", "")));
    }
}

/// The first plan's steps, and for each other plan the changes to them.
fn plan(text: &mut String, plan: &Explanation, first: &str) {
    indented(text, 4, [&plan.summary]);
    match &plan.differences {
        Some(differences) if differences.is_empty() => {
            indented(text, 4, [format!("Its plan is the same as {first}'s.")])
        }
        Some(differences) => {
            indented(text, 4, [format!("From {first}'s plan to this one:")]);
            indented(text, 6, differences);
        }
        None => indented(text, 6, &plan.steps),
    }
    indented(text, 4, &plan.ambiguities);
    text.extend(plan.source.iter().map(|source| format!("\n{}\n", printable(source))));
}

fn case(text: &mut String, record: &Record, is_alone: bool) {
    let _ = writeln!(text, "\n{}  {}", style(printable(&record.id)).bold(), printable(&record.call));
    if let Some(audit) = &record.audit {
        return indented(text, 2, audit.answer.iter().skip(usize::from(is_alone)));
    }
    if let Some(message) =
        record.invalid.as_ref().filter(|_| record.impls.values().all(|outcomes| outcomes.verdict.is_none()))
    {
        return indented(text, 2, [message]);
    }
    indented(text, 2, story(record));
    let planned: Vec<&String> = record
        .impls
        .iter()
        .filter(|(_, outcomes)| outcomes.plan.as_ref().is_some_and(|p| !p.steps.is_empty()))
        .map(|entry| entry.0)
        .collect();
    for (name, outcomes) in &record.impls {
        let (reason, more) = outcomes.reason.split_once('\n').unwrap_or((&outcomes.reason, ""));
        let _ = writeln!(text, "  {} {}: {}", printable(name), coloured(outcomes.label()), printable(reason));
        indented(text, 4, [more]);
        match &outcomes.plan {
            Some(found) => plan(text, found, planned.first().map_or("", |name| name)),
            None if outcomes.passes(record.run.strict) => {
                indented(text, 4, outcomes.findings.iter().take(1).map(|f| format!("{}: {}", f.kind, f.evidence)));
                indented(text, 4, outcomes.hunt.iter().flat_map(|hunt| &hunt.summary));
            }
            None => indented(text, 4, message::details(outcomes, record.run.strict)),
        }
    }
    indented(text, 2, record.shrunk.iter().map(|call| format!("It also fails as small as {call}")));
}

pub fn text(summary: &Summary, folder: Option<&Path>) -> String {
    let (status, sentences) = (summary.status(), summary.answer());
    let mut text = String::new();
    for (nth, sentence) in sentences.iter().enumerate() {
        let lead = if nth == 0 { coloured(status).to_string() } else { " ".repeat(status.len()) };
        let _ = writeln!(text, "{lead}  {}", printable(sentence));
    }
    let table = summary.alignment.text();
    // The table stands for the plans of a whole file.
    let is_shown = |(nth, record): &(usize, &Record)| match table.is_empty() || summary.cases == 1 {
        true => *nth < MAX_SHOWN || record.has_answer(),
        false => record.impls.values().any(|own| own.plan.as_ref().is_some_and(|plan| plan.source.is_some())),
    };
    let shown: Vec<_> = summary.shown.iter().enumerate().filter(is_shown).collect();
    text += &table;
    shown.iter().for_each(|(_, record)| case(&mut text, record, summary.cases == 1));
    text.push('\n');
    if summary.notable > shown.len() {
        let _ = writeln!(text, "The report has {} to look at.", plural(summary.notable - shown.len(), "more case"));
    }
    text.extend(
        folder.map(|folder| format!("Report: {}\n", crate::owned::place(&folder.join("report.html")).display())),
    );
    text
}
