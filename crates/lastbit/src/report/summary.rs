//! What every report leads with: the counts, the answer, and the cases that most need a look.

use std::cmp::Reverse;

use indexmap::IndexMap;

use super::alignment::Alignment;
use super::{Refusals, plural};
use crate::record::{Outcomes, Record, Run, Status};
use crate::sweep::helpers;

/// In the order that reports list them.
pub const LABELS: [&str; 9] =
    ["sound", "rounded", "lossy", "wrong", "undecided", "error", "crashed", "timeout", "skipped"];

/// How many cases are kept to be shown in full.
const MAX_SHOWN: usize = 10;

/// How one implementation fared over all cases.
#[derive(Default)]
pub struct Standing {
    /// How many cases have each of [`LABELS`].
    pub counts: [usize; LABELS.len()],
    /// How many fail the run.
    pub failing: usize,
    pub worst: Option<Example>,
}

/// The first case with an implementation's worst result.
#[derive(serde::Serialize)]
pub struct Example {
    pub id: String,
    pub label: &'static str,
    pub why: String,
}

/// Higher is worse.
pub(super) fn severity(label: &str) -> usize {
    let order = ["sound", "skipped", "rounded", "undecided", "error", "timeout", "crashed", "lossy", "wrong"];
    order.iter().position(|known| *known == label).unwrap_or(0)
}

impl Standing {
    fn add(&mut self, record: &Record, outcomes: &Outcomes) {
        let label = outcomes.label();
        self.counts[LABELS.iter().position(|known| *known == label).unwrap_or(0)] += 1;
        self.failing += usize::from(record.fails(outcomes));
        if self.worst.is_none() || severity(label) > self.severity() {
            let why = outcomes.findings.first().map_or(&outcomes.reason, |finding| &finding.evidence);
            let why = format!("{:.300}", why.lines().next().unwrap_or_default());
            self.worst = Some(Example { id: record.id.clone(), label, why });
        }
    }

    fn severity(&self) -> usize {
        self.worst.as_ref().map_or(0, |worst| severity(worst.label))
    }

    /// What follows the implementation's name in a sentence.
    fn tally(&self) -> String {
        let mut present: Vec<_> = LABELS.iter().zip(self.counts).filter(|(_, count)| *count > 0).collect();
        present.sort_by_key(|(label, _)| Reverse(severity(label)));
        match present[..] {
            [(label, count)] if LABELS[..5].contains(label) => match count {
                1 => format!(" is {label}"),
                2 => format!(" is {label} on both cases"),
                _ => format!(" is {label} on all {count} cases"),
            },
            _ => {
                let parts: Vec<_> = present.iter().map(|(label, count)| format!("{count} {label}")).collect();
                format!(": {}", parts.join(", "))
            }
        }
    }
}

#[derive(Default)]
pub struct Summary {
    pub cases: usize,
    pub failing: usize,
    pub invalid: usize,
    /// Results that were skipped because their case is invalid.
    pub unread: usize,
    /// Valid cases on which some implementation was skipped.
    pub skipped: usize,
    refusals: Refusals,
    pub weak: usize,
    /// Cases that are undecided for want of an independent reference.
    pub no_reference: usize,
    pub unfair: usize,
    /// Cases with a `wrong` or `lossy` verdict, an error, a crash or a time-out, whatever a rule says.
    at_fault: usize,
    pub audits: usize,
    /// The cases that are parts of a model; and the first of them at fault, or else the first without a verdict.
    parts: usize,
    pub first: Option<Example>,
    pub standings: IndexMap<String, Standing>,
    /// Results that pass by their verdict but fail the rule, and the other way round.
    pub rejected: usize,
    pub missed: usize,
    /// The rules that those results were held to.
    rules: Vec<String>,
    /// The calls that hunts judged, beside the cases' own.
    hunted: usize,
    /// The cases that most need a look, and how many do.
    pub shown: Vec<Record>,
    pub notable: usize,
    pub run: Run,
    pub seed: u64,
    pub devices: Vec<String>,
    pub alignment: Alignment,
}

/// Lower is more urgent.
pub fn urgency(record: &Record) -> u8 {
    let has = |label: &str| record.impls.values().any(|outcomes| outcomes.label() == label);
    let fails = record.impls.values().any(|outcomes| record.fails(outcomes) && !outcomes.no_reference);
    [has("wrong"), fails, record.pairs.values().any(|pair| !pair.passed), !has("skipped"), true]
        .iter()
        .position(|is| *is)
        .unwrap_or(0) as u8
}

impl Summary {
    pub fn add(&mut self, record: Record) {
        if self.cases == 0 {
            (self.run, self.seed) = (record.run.clone(), record.seed);
        }
        self.cases += 1;
        self.alignment.add(&record);
        self.run.versions.extend(record.run.versions.clone());
        self.run.planned = record.run.planned;
        self.run.threads = self.run.threads.max(record.run.threads);
        for (name, outcomes) in &record.impls {
            self.standings.entry(name.clone()).or_default().add(&record, outcomes);
            if let Some(rule) = &outcomes.rule {
                self.rejected += usize::from(!rule.passed && outcomes.passes(false));
                self.missed += usize::from(rule.passed && outcomes.is_at_fault());
                self.rules.extend(Some(rule.name.clone()).filter(|name| !self.rules.contains(name)));
            }
            self.hunted += outcomes.hunt.iter().flat_map(|hunt| hunt.tried.values()).sum::<usize>();
            self.unread += usize::from(record.invalid.is_some() && outcomes.status == Status::Skipped);
            self.devices.extend(outcomes.device.clone().filter(|device| !self.devices.contains(device)));
        }
        self.failing += usize::from(record.impls.values().any(|outcomes| record.fails(outcomes)));
        self.invalid += usize::from(record.invalid.is_some());
        self.skipped += usize::from(
            record.invalid.is_none() && record.impls.values().any(|outcomes| outcomes.status == Status::Skipped),
        );
        let is_broken = |own: &Outcomes| own.is_at_fault() || !matches!(own.status, Status::Done | Status::Skipped);
        self.at_fault += usize::from(record.impls.values().any(is_broken));
        self.weak += usize::from(record.weak);
        self.no_reference += usize::from(record.impls.values().any(|outcomes| outcomes.no_reference));
        self.audits += usize::from(record.audit.is_some());
        self.parts += usize::from(record.module.is_some());
        for outcomes in record.impls.values().filter(|outcomes| record.module.is_some() && record.fails(outcomes)) {
            let label = outcomes.label();
            if self.first.as_ref().is_none_or(|first| first.label == "undecided" && label != "undecided") {
                self.first = Some(Example { id: record.id.clone(), label, why: outcomes.reason.clone() });
            }
        }
        self.unfair += usize::from(record.audit.as_ref().is_some_and(|audit| audit.conclusion != "fair"));
        let is_notable = record.needs_a_look() || record.has_answer();
        self.notable += usize::from(is_notable);
        if is_notable && !self.refusals.add(&record) {
            self.shown.insert(self.shown.partition_point(|known| urgency(known) <= urgency(&record)), record);
            self.shown.truncate(MAX_SHOWN);
        }
    }

    /// Cases that an interrupted run never reached.
    fn missing(&self) -> usize {
        self.run.planned.saturating_sub(self.cases)
    }

    /// Skipped cases are no passes, so a run of nothing else is as bad as unreadable input.
    pub fn exit_status(&self) -> u8 {
        let failing = if self.audits == self.cases { self.unfair + self.at_fault } else { self.failing };
        let proves_nothing = self.skipped == self.cases || self.missing() > 0;
        if self.invalid > 0 || (proves_nothing && failing == 0) { 2 } else { u8::from(failing > 0) }
    }

    pub fn status(&self) -> &'static str {
        match self.exit_status() {
            0 => "PASS",
            2 if self.failing == 0 => "INCOMPLETE",
            _ if self.parts == self.cases && self.first.as_ref().is_some_and(|x| x.label == "undecided") => {
                "INCOMPLETE"
            }
            _ => "FAIL",
        }
    }

    pub fn rule(&self) -> String {
        let applied = || if self.rules.is_empty() { crate::rules::DEFAULT.into() } else { self.rules.join(" or ") };
        self.run.rule.clone().unwrap_or_else(applied)
    }

    /// The implementations, the worst first.
    pub fn ranked(&self) -> Vec<(&String, &Standing)> {
        let mut ranked: Vec<_> = self.standings.iter().collect();
        ranked.sort_by_key(|(_, standing)| Reverse((standing.failing > 0, standing.severity())));
        ranked
    }

    /// The answer in one sentence.
    pub fn headline(&self) -> String {
        if self.audits > 0 {
            let only =
                self.shown.first().filter(|_| self.cases == 1).and_then(|record| record.audit.as_ref()?.answer.first());
            let of_many = || {
                format!(
                    "{} audited: {} fair, {} not.",
                    plural(self.audits, "case"),
                    self.audits - self.unfair,
                    self.unfair
                )
            };
            return only.cloned().unwrap_or_else(of_many);
        }
        match &self.first {
            _ if self.parts < self.cases.max(1) => {}
            Some(first) if first.label == "undecided" => return format!("No fault, but {} was not judged.", first.id),
            Some(first) => return format!("The first fault is {}.", first.id),
            None => return format!("Nothing is at fault in {}.", plural(self.parts, "call")),
        }
        let failing: Vec<&str> =
            self.ranked().into_iter().filter(|(_, standing)| standing.failing > 0).map(|(name, _)| &name[..]).collect();
        let rule = self.run.rule.as_ref().map(|rule| format!(" {rule}")).unwrap_or_default();
        let cases = format!("on {} of {}", self.failing, plural(self.cases, "case"));
        match &failing[..] {
            [] if self.status() == "PASS" => {
                format!("Nothing fails{rule} on {}.", plural(self.cases - self.skipped, "case"))
            }
            [] => "Not every case got a verdict.".into(),
            [only] => format!("{only} fails{rule} {cases}."),
            [first @ .., last] => format!("{} and {last} fail{rule}, {cases}.", first.join(", ")),
        }
    }

    /// What else a reader should know, in sentences.
    pub fn remarks(&self) -> Vec<String> {
        let of_cases = [
            (self.invalid, "could not be read or used"),
            (self.missing(), "never ran: the run was interrupted"),
            (self.skipped, "got skipped, which is no pass"),
            (self.no_reference, "had no independent reference, which is undecided and no pass"),
            (self.weak, "proved little (weak): zeros or an unchanged input would pass too"),
        ];
        let of_cases = of_cases.map(|(count, remark)| (count, format!("{} {remark}.", plural(count, "case"))));
        let of_hunts = [(self.hunted, format!("Hunting judged {}.", plural(self.hunted, "other call")))];
        let of_rule = [
            (self.rejected, "rejects", "with the right mathematics"),
            (self.missed, "accepts", "with a failing verdict"),
        ]
        .map(|(count, verb, kind)| {
            (count, format!("The rule {} {verb} {} {kind}.", self.rule(), plural(count, "result")))
        });
        let of_rule = of_rule.into_iter().filter(|_| self.audits == 0);
        of_cases
            .into_iter()
            .chain(of_hunts)
            .chain(of_rule)
            .filter(|remark| remark.0 > 0)
            .map(|remark| remark.1)
            .chain(self.refusals.sentences())
            .collect()
    }

    /// The answer in sentences: one for each implementation, then the remarks.
    pub fn answer(&self) -> Vec<String> {
        let of_implementation = |(name, standing): (&String, &Standing)| {
            let rule = self.run.rule.as_ref().filter(|_| standing.failing > 0);
            let by_rule = rule.map(|rule| format!("; it fails {rule} on {}", plural(standing.failing, "case")));
            format!("{name}{}{}.", standing.tally(), by_rule.unwrap_or_default())
        };
        let standings = self.ranked().into_iter().filter(|_| self.audits < self.cases).map(of_implementation);
        (self.audits > 0).then(|| self.headline()).into_iter().chain(standings).chain(self.remarks()).collect()
    }

    /// Versions, devices, threads, seed and flags.
    pub fn provenance(&self) -> String {
        let versions = self.run.versions.iter().filter(|(_, version)| !helpers::is_digest(version));
        let versions = versions.map(|(name, version)| format!("{name} {version}"));
        let rest = [plural(self.run.threads, "thread"), format!("seed {}", self.seed)];
        versions
            .chain(self.devices.iter().map(|device| format!("device {device}")))
            .chain(rest)
            .collect::<Vec<_>>()
            .join(", ")
    }
}
