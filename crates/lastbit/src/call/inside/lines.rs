//! Finds the line at fault by changing the kernel until it passes. Where no change does, no line is named.

use lastbit_core::Tensor;
use lastbit_core::compare::{Limits, compare};
use lastbit_core::verdict::{Judgement, Kind, Problem};

use super::exact::{exactly, fitted, output_dtypes};
use super::{Edit, Inspected, Line, Seen, Trouble, Variant, finding, source_of, worst_output};

/// The work of all runs of one search, which is some ten seconds. A few are made whatever they cost.
const MOST_WORK: u64 = 1 << 35;
const FEWEST_RUNS: usize = 8;

/// An edit may make a launch this many times as long.
const LONGER: u64 = 4;

/// If more lines than this must be exact, none of them is the cause.
const MOST_LOSSY_LINES: usize = 3;

fn passes(problem: &Problem, outputs: &[Tensor]) -> bool {
    let within = problem.within_rounding(&fitted(outputs, &output_dtypes(problem)));
    within.contains(&Some(true)) && !within.contains(&Some(false))
}

/// For each output, its largest distance from the truth.
fn errors(outputs: &[Tensor], truth: &[Tensor]) -> Vec<f64> {
    let error = |(own, truth)| match compare(own, truth, Limits::EXACT) {
        Ok(metrics) if metrics.nan_mismatches + metrics.infinity_mismatches == 0 => metrics.max_abs_diff,
        _ => f64::INFINITY,
    };
    outputs.iter().zip(truth).map(error).collect()
}

impl Inspected<'_, '_> {
    /// The first edit under which the kernel runs without a fault, and gives outputs that `accepts` takes.
    fn first_edit(&self, trouble: &Trouble, usual: Variant, accepts: impl Fn(&[Tensor]) -> bool) -> Option<Edit> {
        let edits = self.inspector.edits(trouble).ok().filter(|edits| !edits.is_empty())?;
        // A kernel with a fault does not run to its end.
        let work = self.run(&usual).map_or(MOST_WORK / 64, |seen| seen.work);
        edits.into_iter().take(((MOST_WORK / work.max(1)) as usize).max(FEWEST_RUNS)).find(|edit| {
            let variant = Variant { edit: Some(edit.clone()), most_work: Some(LONGER * work), ..usual.clone() };
            self.run(&variant).is_ok_and(|seen| accepts(&seen.outputs))
        })
    }

    pub(super) fn edit_that_passes(&self, trouble: &Trouble) -> Option<Edit> {
        self.first_edit(trouble, Variant::default(), |outputs| passes(self.problem, outputs))
    }

    pub(super) fn name_wrong_line(&self, exact: &Problem, seen: &Seen, judgement: &mut Judgement) {
        let Some(formula) = exact.formula().ok().filter(|_| self.inside.emulated.is_some()) else { return };
        let Ok(truth) = formula.truth(&exact.inputs) else { return };
        let (before, trouble) = (
            errors(&seen.outputs, &truth),
            Trouble::Mathematics { constants: formula.constants(), overflows: seen.overflows.clone() },
        );
        // This spares most edits the budget.
        let is_closer =
            |outputs: &[Tensor]| errors(outputs, &truth).iter().zip(&before).any(|(own, before)| 2.0 * own < *before);
        let edit = self.first_edit(&trouble, exactly(), |outputs| is_closer(outputs) && passes(exact, outputs));
        if let Some((edit, output)) = edit.zip(worst_output(judgement)) {
            let evidence = "with this change its exact run gives the truth on these inputs";
            output.findings.insert(0, finding(Kind::WrongLine, &edit.0[0].0, evidence, Some(&edit)));
        }
    }

    /// The fewest lines that must be exact for a pass, the last to run first. They are found by halving.
    fn lossy_lines(&self, all: &[Line]) -> Option<Vec<Line>> {
        let (mut harmless, mut lossy, mut pending) = (Vec::new(), Vec::new(), vec![all]);
        while let Some(lines) = pending.pop() {
            let rounding_at = [&harmless[..], lines].concat();
            let seen = self.run(&Variant { rounding_at: Some(rounding_at.clone()), ..Variant::default() }).ok()?;
            match lines {
                _ if passes(self.problem, &seen.outputs) => harmless = rounding_at,
                [line] if lossy.len() < MOST_LOSSY_LINES => lossy.insert(0, line.clone()),
                [] | [_] => return None,
                _ => pending.extend([&lines[lines.len() / 2..], &lines[..lines.len() / 2]]),
            }
        }
        Some(lossy)
    }

    pub(super) fn name_lossy_lines(&self, seen: &Seen, judgement: &mut Judgement) {
        let Some(lines) = passes(self.problem, &seen.outputs).then(|| self.lossy_lines(&seen.rounding_lines)).flatten()
        else {
            return;
        };
        let sources: Option<Vec<String>> = lines.iter().map(|line| source_of(line)).collect();
        let (Some(sources), Some(output)) = (sources.filter(|all| !all.is_empty()), worst_output(judgement)) else {
            return;
        };
        let edit = self.edit_that_passes(&Trouble::Digits { lines: lines.clone() });
        let mut evidence = match &sources[..] {
            [_] => "the rounding of this line loses the digits: with it alone exact, the kernel passes".into(),
            _ => format!(
                "the rounding of {} loses the digits: with those lines exact, the kernel passes",
                sources.join(" and ")
            ),
        };
        if let Some(source) = edit.as_ref().and_then(|edit| source_of(&edit.0[0].0)) {
            evidence += &format!("; so it does with this change at {source}");
        }
        let findings = lines
            .iter()
            .enumerate()
            .map(|(nth, line)| finding(Kind::LossyLine, line, &evidence, edit.as_ref().filter(|_| nth == 0)));
        // From outside, results that cancel to zero look like an underflow.
        let has_numbers = output.excess.as_ref().is_some_and(|excess| excess.worst_actual.is_finite());
        output.findings.retain(|own| own.kind != Kind::Overflow || !has_numbers);
        output.findings.splice(0..0, findings);
    }
}
