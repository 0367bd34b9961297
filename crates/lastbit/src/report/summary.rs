//! What every report leads with: the counts, the answer, and the story of each case that needs a look.

use indexmap::IndexMap;
use lastbit_core::verdict::Short;

use super::plural;
use crate::record::{Outcomes, Pair, Record, Run, Status};

/// In the order that reports list them.
pub const LABELS: [&str; 9] =
    ["sound", "rounded", "lossy", "wrong", "undecided", "error", "crashed", "timeout", "skipped"];

/// How many cases are kept to be shown in full.
const MOST_SHOWN: usize = 10;

#[derive(Default)]
pub struct Summary {
    pub cases: usize,
    pub failing: usize,
    pub invalid: usize,
    /// Results that were skipped because their case is invalid.
    pub unread: usize,
    /// Valid cases on which some implementation was skipped.
    pub skipped: usize,
    pub weak: usize,
    pub unfair: usize,
    pub audits: usize,
    /// For each implementation, how many cases have each of [`LABELS`], and how many fail the run.
    pub counts: IndexMap<String, ([usize; LABELS.len()], usize)>,
    /// The cases that most need a look, and how many do.
    pub shown: Vec<Record>,
    pub notable: usize,
    pub run: Run,
    pub seed: u64,
    pub devices: Vec<String>,
}

/// Lower is more urgent.
pub fn urgency(record: &Record) -> u8 {
    let has = |label: &str| record.impls.values().any(|outcomes| outcomes.label() == label);
    let fails = record.impls.values().any(|outcomes| record.fails(outcomes));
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
        self.run.versions.extend(record.run.versions.clone());
        self.run.planned = record.run.planned;
        self.run.threads = self.run.threads.max(record.run.threads);
        for (name, outcomes) in &record.impls {
            let (counts, failing) = self.counts.entry(name.clone()).or_default();
            counts[LABELS.iter().position(|label| *label == outcomes.label()).unwrap_or(0)] += 1;
            *failing += usize::from(record.fails(outcomes));
            self.unread += usize::from(record.invalid.is_some() && outcomes.status == Status::Skipped);
            self.devices.extend(outcomes.device.clone().filter(|device| !self.devices.contains(device)));
        }
        self.failing += usize::from(record.impls.values().any(|outcomes| record.fails(outcomes)));
        self.invalid += usize::from(record.invalid.is_some());
        self.skipped += usize::from(
            record.invalid.is_none() && record.impls.values().any(|outcomes| outcomes.status == Status::Skipped),
        );
        self.weak += usize::from(record.weak);
        self.audits += usize::from(record.audit.is_some());
        self.unfair += usize::from(record.audit.as_ref().is_some_and(|audit| audit.conclusion != "fair"));
        if record.needs_a_look() || record.has_answer() {
            self.notable += 1;
            self.shown.insert(self.shown.partition_point(|known| urgency(known) <= urgency(&record)), record);
            self.shown.truncate(MOST_SHOWN);
        }
    }

    /// Cases that an interrupted run never reached.
    fn missing(&self) -> usize {
        self.run.planned.saturating_sub(self.cases)
    }

    /// Skipped cases are no passes, so a run of nothing else is as bad as unreadable input.
    pub fn exit_status(&self) -> u8 {
        let failing = if self.audits == self.cases { self.unfair } else { self.failing };
        let proves_nothing = self.skipped == self.cases || self.missing() > 0;
        if self.invalid > 0 || (proves_nothing && failing == 0) { 2 } else { u8::from(failing > 0) }
    }

    /// PASS, FAIL or INCOMPLETE, and the answer in sentences.
    pub fn answer(&self) -> (&'static str, Vec<String>) {
        let mut sentences: Vec<String> = self
            .shown
            .iter()
            .filter(|_| self.cases == 1)
            .filter_map(|record| record.audit.as_ref()?.answer.first().cloned())
            .collect();
        if self.audits > 1 {
            sentences.push(format!("{} of {} audited are not fair.", self.unfair, plural(self.audits, "case")));
        }
        let mut by_failures: Vec<_> = self.counts.iter().filter(|_| self.audits < self.cases).collect();
        by_failures.sort_by_key(|(_, (_, failing))| std::cmp::Reverse(*failing));
        for (name, (counts, failing)) in by_failures {
            let present: Vec<_> = LABELS.iter().zip(counts).filter(|(_, count)| **count > 0).collect();
            let tally = match present[..] {
                [(label, 1)] if LABELS[..5].contains(label) => format!(" is {label}"),
                [(label, count)] if LABELS[..5].contains(label) => format!(" is {label} on all {count} cases"),
                _ => format!(
                    ": {}",
                    present.iter().map(|(label, count)| format!("{count} {label}")).collect::<Vec<_>>().join(", ")
                ),
            };
            let by_rule = self
                .run
                .rule
                .as_ref()
                .filter(|_| *failing > 0)
                .map(|rule| format!("; it fails {rule} on {}", plural(*failing, "case")));
            sentences.push(format!("{name}{tally}{}.", by_rule.unwrap_or_default()));
        }
        let remarks = [
            (self.invalid, "could not be read or used"),
            (self.missing(), "never ran: the run was interrupted"),
            (self.skipped, "got skipped, which is no pass"),
            (self.weak, "proved little (weak): zeros or an unchanged input would pass too"),
        ];
        sentences.extend(
            remarks
                .into_iter()
                .filter(|remark| remark.0 > 0)
                .map(|(count, remark)| format!("{} {remark}.", plural(count, "case"))),
        );
        let status = self.exit_status();
        (
            if status == 1 || (status == 2 && self.failing > 0) {
                "FAIL"
            } else if status == 2 {
                "INCOMPLETE"
            } else {
                "PASS"
            },
            sentences,
        )
    }

    /// Versions, devices, threads, seed and flags.
    pub fn provenance(&self) -> String {
        let versions = self.run.versions.iter().map(|(name, version)| format!("{name} {version}"));
        let rest = [plural(self.run.threads, "thread"), format!("seed {}", self.seed)];
        versions
            .chain(self.devices.iter().map(|device| format!("device {device}")))
            .chain(rest)
            .collect::<Vec<_>>()
            .join(", ")
    }
}

fn error_of(outcomes: &Outcomes, pair: &Pair) -> Option<f64> {
    outcomes
        .outputs
        .iter()
        .find(|output| pair.output.as_ref().is_none_or(|name| *name == output.name))
        .map(|output| output.rms_error.0)
}

/// Which side of a disagreement is nearer the truth.
fn nearer(sides: [(&String, &Outcomes); 2], pair: &Pair) -> Option<String> {
    let mut sides = [(sides[0], error_of(sides[0].1, pair)?), (sides[1], error_of(sides[1].1, pair)?)];
    let by_specials = pair.nan_mismatches + pair.inf_mismatches > 0;
    sides.sort_by(|a, b| if by_specials { a.0.1.verdict.cmp(&b.0.1.verdict) } else { a.1.total_cmp(&b.1) });
    let [((best, best_outcomes), least), ((other, other_outcomes), most)] = sides;
    Some(match () {
        _ if best_outcomes.label() == "undecided" || other_outcomes.label() == "undecided" => return None,
        _ if by_specials && best_outcomes.verdict < other_outcomes.verdict => {
            format!("{best} is nearer the truth than {other}, whose NaN or infinities are not the truth's.")
        }
        _ if most <= 1.1 * least || by_specials => {
            format!("Neither is nearer the truth: their rms errors are {} and {}.", Short(least, 2), Short(most, 2))
        }
        _ => format!(
            "{best} is nearer the truth than {other}: an rms error of {} against {}.",
            Short(least, 2),
            Short(most, 2)
        ),
    })
}

/// In sentences: who disagrees with the first implementation, who is nearer the truth, and where the
/// rule and the verdict part.
pub fn story(record: &Record) -> Vec<String> {
    let mut sentences = Vec::new();
    for (name, outcomes) in &record.impls {
        let Some(rule) = &outcomes.rule else { continue };
        let is_right = outcomes.passes(false);
        if !rule.passed {
            let aside = if is_right { "has the right mathematics, yet " } else { "" };
            sentences.push(format!(
                "{name} {aside}fails {} against {} ({}).",
                rule.name,
                rule.against,
                rule.failures.join("; ")
            ));
            let sides =
                record.impls.get_key_value(&rule.against).zip(record.pairs.get(&format!("{name}_vs_{}", rule.against)));
            if let Some((sentence, more)) =
                sentences.last_mut().zip(sides.and_then(|(golden, pair)| nearer([golden, (name, outcomes)], pair)))
            {
                *sentence += &format!(" {more}");
            }
        } else if matches!(outcomes.label(), "wrong" | "lossy") {
            sentences.push(format!(
                "{name} is {}, yet passes {} against {}: the rule misses it.",
                outcomes.label(),
                rule.name,
                rule.against
            ));
        }
    }
    sentences
}
