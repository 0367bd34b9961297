//! What to do about a result that does not pass. The sentences are in `next_steps.toml`.

use std::sync::LazyLock;

use toml::Table;

use crate::record::{CHANGES_INPUT, Finding, Outcomes, Status};

static STEPS: LazyLock<Table> =
    LazyLock::new(|| include_str!("next_steps.toml").parse().expect("the tests read the table"));

pub fn step(section: &str, key: &str) -> Option<&'static str> {
    STEPS.get(section)?.get(key)?.as_str()
}

fn for_finding(finding: &Finding) -> Option<&'static str> {
    if finding.fix.is_some() { step("other", "fix") } else { step("finding", &finding.kind) }
}

/// None for a pass, and for a case that was skipped.
pub fn next_step(outcomes: &Outcomes, strict: bool) -> Option<&'static str> {
    if outcomes.status != Status::Done {
        let cause = outcomes.cause.as_deref().filter(|_| outcomes.status == Status::Error);
        return cause.and_then(|cause| step("cause", cause)).or_else(|| step("other", outcomes.label()));
    }
    if outcomes.passes(false) {
        let changes_input = outcomes.findings.iter().any(|finding| finding.kind == CHANGES_INPUT);
        let step = if changes_input { step("finding", CHANGES_INPUT) } else { step("other", "strict") };
        return step.filter(|_| !outcomes.passes(strict));
    }
    let specific = if outcomes.is_at_fault() {
        outcomes.findings.iter().filter(|finding| finding.kind != CHANGES_INPUT).find_map(for_finding)
    } else {
        outcomes.cause.as_deref().and_then(|cause| step("cause", cause))
    };
    specific.or_else(|| step("row", outcomes.row.as_deref()?))
}

#[cfg(test)]
mod tests {
    use lastbit_core::verdict::{Cause, Kind, Row};

    use super::*;
    use crate::record::Verdict;

    #[test]
    fn every_finding_cause_and_failing_row_has_a_step() {
        let kinds = Kind::ALL.iter().map(|kind| kind.name()).chain([CHANGES_INPUT, crate::record::STRIDES]);
        let rows = Row::all().filter(|row| !row.passes()).map(|row| ("row", row.name()));
        let causes = Cause::ALL.iter().map(|cause| ("cause", cause.name()));
        for (section, key) in kinds.map(|kind| ("finding", kind)).chain(rows).chain(causes) {
            assert!(step(section, key).is_some(), "next_steps.toml has no {section} {key}");
        }
    }

    #[test]
    fn the_most_specific_step_is_chosen() {
        let with = |verdict, row: &str, kinds: &[&str]| Outcomes {
            verdict: Some(verdict),
            row: Some(row.into()),
            findings: kinds.iter().map(|&kind| Finding { kind: kind.into(), ..Finding::default() }).collect(),
            ..Outcomes::default()
        };
        let chosen = |outcomes: Outcomes, strict| next_step(&outcomes, strict);
        assert_eq!(chosen(with(Verdict::Wrong, "lasting", &["region"]), false), step("finding", "region"));
        assert_eq!(chosen(with(Verdict::Wrong, "malformed", &[CHANGES_INPUT]), false), step("row", "malformed"));
        let random = Outcomes { cause: Some("random_values".into()), ..with(Verdict::Undecided, "no_power", &[]) };
        assert_eq!(chosen(random, false), step("cause", "random_values"));
        let rounded = with(Verdict::Rounded, "harmless", &["rounded_intermediate"]);
        assert_eq!([false, true].map(|strict| chosen(rounded.clone(), strict)), [None, step("other", "strict")]);
    }
}
