//! Finds the line at fault by changing the kernel until it passes. Where no change does, no line is named.

use lastbit_core::Tensor;
use lastbit_core::verdict::{Judgement, Kind, Problem, Verdict};

use super::exact::{error, exactly};
use super::{Edit, Inspected, Line, Seen, Trouble, Variant, finding, fitted, source_of, worst_output};

/// The work of all runs of one search, which is some ten seconds. A few are made whatever they cost.
const MAX_WORK: u64 = 1 << 34;
const MIN_RUNS: usize = 8;

/// An edit may make a launch this many times as long.
const LONGER: u64 = 4;

/// If more lines than this must be exact, none of them is the cause.
const MAX_LOSSY_LINES: usize = 3;

pub fn passes(problem: &Problem, outputs: &[Tensor]) -> bool {
    let within = problem.within_rounding(&fitted(outputs, problem));
    within.contains(&Some(true)) && !within.contains(&Some(false))
}

impl Inspected<'_, '_> {
    /// The first edit that `accepts` takes with its outputs, and under which the kernel then passes the whole method.
    fn first_edit(
        &self,
        (trouble, problem): (&Trouble, &Problem),
        usual: Variant,
        accepts: impl Fn(&Edit, &[Tensor]) -> bool,
    ) -> Option<Edit> {
        let edits = self.inspector.edits(trouble).ok().filter(|edits| !edits.is_empty())?;
        let work = self.inspector.run(&problem.inputs, &usual).ok()?.work;
        edits.into_iter().take(((MAX_WORK / work.max(1)) as usize).max(MIN_RUNS)).find(|edit| {
            let variant = Variant { edit: Some(edit.clone()), most_work: Some(LONGER * work), ..usual.clone() };
            self.run_on(&problem.inputs, &variant).is_ok_and(|seen| {
                accepts(edit, &seen.outputs)
                    && passes(problem, &seen.outputs)
                    && self.judge_variant(problem.without_reference(), &variant, &seen.outputs).verdict()
                        <= Verdict::Rounded
            })
        })
    }

    pub(super) fn edit_that_passes(&self, trouble: &Trouble) -> Option<Edit> {
        let is_exact = |edit: &Edit, _: &[Tensor]| {
            let run = self.problem.for_exact_runs().zip(self.run(&exactly(Some(edit))).ok());
            run.is_none_or(|(exact, seen)| seen.doubt.is_some() || passes(&exact, &seen.outputs))
        };
        self.first_edit((trouble, self.problem), Variant::default(), is_exact)
    }

    fn edit_of_mathematics(&self, inputs: &[Tensor]) -> Option<Edit> {
        let exact = Problem { inputs: inputs.to_vec(), ..self.problem.for_exact_runs()? };
        let (formula, seen) = (exact.formula().ok()?, self.run_on(inputs, &exactly(None)).ok()?);
        let truth = formula.truth(inputs).ok().filter(|_| !passes(&exact, &seen.outputs))?;
        let errors =
            |outputs: &[Tensor]| outputs.iter().zip(&truth).map(|(own, truth)| error(own, truth)).collect::<Vec<_>>();
        let before = errors(&seen.outputs);
        // This spares most edits the budget.
        let is_closer =
            |_: &Edit, outputs: &[Tensor]| errors(outputs).iter().zip(&before).any(|(own, before)| 2.0 * own < *before);
        let trouble = Trouble::Mathematics { constants: formula.constants(), overflows: seen.overflows };
        self.first_edit((&trouble, &exact), exactly(None), is_closer)
    }

    pub(super) fn name_wrong_line(&self, judgement: &mut Judgement) {
        let Some(output) = worst_output(judgement) else { return };
        let inputs = self.probe_inputs(output).unwrap_or(&self.problem.inputs);
        if let Some(edit) = self.edit_of_mathematics(inputs) {
            let evidence = "with this change the kernel gives the true result";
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
                [line] if lossy.len() < MAX_LOSSY_LINES => lossy.insert(0, line.clone()),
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
        let leaves_range = || {
            let seen = self.run(&Variant { rounding_at: Some(lines.clone()), ..Variant::default() });
            seen.is_ok_and(|seen| !seen.out_of_range.is_empty())
        };
        let overflows = output.findings.iter().any(|own| own.kind == Kind::Overflow) && leaves_range();
        let mut evidence = match &sources[..] {
            [_] if overflows => {
                "a value on this line overflows its dtype: with only this line in float64, the kernel passes".into()
            }
            _ if overflows => format!(
                "a value overflows its dtype in {}: with those lines in float64, the kernel passes",
                sources.join(" and ")
            ),
            [_] => {
                "the rounding of this line loses the digits: with only this line in float64, the kernel passes".into()
            }
            _ => format!(
                "the rounding of {} loses the digits: with those lines in float64, the kernel passes",
                sources.join(" and ")
            ),
        };
        if let Some(source) = edit.as_ref().and_then(|edit| source_of(&edit.0[0].0)) {
            evidence += &format!("; it also passes with this change at {source}");
        }
        let findings = lines
            .iter()
            .enumerate()
            .map(|(nth, line)| finding(Kind::LossyLine, line, &evidence, edit.as_ref().filter(|_| nth == 0)));
        // From outside, results that cancel to zero look like an underflow.
        let has_numbers = output.excess.as_ref().is_some_and(|excess| excess.worst_actual.is_finite());
        output.findings.retain(|own| own.kind != Kind::Overflow || overflows || !has_numbers);
        // Without a fix, the kind of loss says more than its line.
        let place = if edit.is_some() { 0 } else { output.findings.len().min(1) };
        output.findings.splice(place..place, findings);
    }
}
