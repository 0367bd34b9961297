//! Cases that got no verdict, grouped by cause, so that a cause is told once and not for each of a thousand lines.

use std::cmp::Reverse;

use indexmap::IndexMap;

use crate::record::{Record, Status};

/// How many cases of one cause are shown in full.
const MOST_IN_FULL: usize = 2;

/// How many causes are summed up.
const MOST_CAUSES: usize = 5;

struct Group {
    count: usize,
    first_id: String,
    first_cause: String,
}

#[derive(Default)]
pub struct Refusals(IndexMap<String, Group>);

/// Why a case could not be read or was skipped, without its file and line.
fn cause(record: &Record) -> Option<&str> {
    let is_refused = record.impls.values().all(|outcomes| outcomes.status == Status::Skipped);
    let message = &record.impls.values().next().filter(|_| is_refused)?.reason;
    let file = record.source.rsplit('/').next().unwrap_or_default();
    let after_file = message.split_once(&format!("{file}:")).map(|(_, rest)| rest);
    let cause = after_file.and_then(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit()).split_once(' '));
    cause.map_or(&message[..], |(_, cause)| cause).lines().next()
}

/// Causes that differ only in their sizes and other numbers are alike.
fn without_numbers(cause: &str) -> String {
    let words = cause.split(|c: char| !c.is_alphanumeric() && c != '_');
    words.filter(|word| !word.chars().all(|c| c.is_ascii_digit())).collect::<Vec<_>>().join(" ")
}

impl Refusals {
    /// Returns whether the case only repeats a refusal that has been shown.
    pub fn add(&mut self, record: &Record) -> bool {
        let Some(cause) = cause(record) else { return false };
        let first = || Group { count: 0, first_id: record.id.clone(), first_cause: format!("{cause:.300}") };
        let group = self.0.entry(without_numbers(cause)).or_insert_with(first);
        group.count += 1;
        group.count > MOST_IN_FULL
    }

    /// A sentence for each repeated cause, the most frequent first.
    pub fn sentences(&self) -> Vec<String> {
        let mut repeated: Vec<&Group> = self.0.values().filter(|group| group.count > MOST_IN_FULL).collect();
        repeated.sort_by_key(|group| Reverse(group.count));
        let (told, others) = repeated.split_at(repeated.len().min(MOST_CAUSES));
        let sentence = |Group { count, first_id, first_cause }: &&Group| {
            format!("{count} cases were refused like {first_id}: {first_cause}")
        };
        let rest: usize = others.iter().map(|group| group.count).sum();
        let more = (rest > 0).then(|| format!("{rest} cases have other repeated causes; results.jsonl gives each."));
        told.iter().map(sentence).chain(more).collect()
    }
}
