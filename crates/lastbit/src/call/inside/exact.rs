//! The exact run: the kernel in float64, without its casts. If that misses the truth, its mathematics is wrong.

use lastbit_core::compare::{Limits, compare};
use lastbit_core::machine::supervisor::memory_allowed;
use lastbit_core::verdict::{Fact, Judgement, Kind, Known, OutputJudgement, Problem, Row, Verdict};
use lastbit_core::{Format, Result, Tensor, bail, ensure};

use super::{Edit, Inspected, Rejudge, Seen, Variant, decide_again, fitted, is_same};

pub const STEP: &str = "exact";

/// With fewer elements than this, a small bug may move none of them across a rounding boundary.
const FEW_ELEMENTS: usize = 1 << 12;

/// The bytes that an exact run needs for each element of the inputs and outputs. Its intermediates need more.
const BYTES_PER_ELEMENT: usize = 64;

/// An exact run may be this much further from the truth than the kernel's own. Beyond that the kernel relies on
/// rounding, as one does that adds and subtracts a large number to get a whole one.
const RELIES_ON_ROUNDING: f64 = 2.0;

/// An error was rounding if the exact run's is at most this share of it.
const LEFT_BY_EXACT_RUN: f64 = 0.25;

pub fn exactly(edit: Option<&Edit>) -> Variant {
    Variant { rounding_at: Some(Vec::new()), edit: edit.cloned(), ..Variant::default() }
}

/// Its largest distance from the truth.
pub fn error(output: &Tensor, truth: &Tensor) -> f64 {
    match compare(output, truth, Limits::EXACT) {
        Ok(metrics) if metrics.nan_mismatches + metrics.infinity_mismatches == 0 => metrics.max_abs_diff,
        _ => f64::INFINITY,
    }
}

fn shows_bug(row: Row) -> bool {
    matches!(row, Row::Edit | Row::Lasting | Row::EditInOtherRun | Row::LastingInOtherRun)
}

/// Its verdict could change if its error is known to be rounding.
fn is_in_doubt(output: &OutputJudgement) -> bool {
    use Row::*;
    shows_bug(output.row)
        || matches!(output.row, Systematic | Unexplained | Stale | UnprovedLoss | MarginalUnknown | WiderUnknown)
        || (output.verdict == Verdict::Lossy && output.is_off_by_few_ulps)
}

fn is_named(output: &OutputJudgement) -> bool {
    output.findings.iter().any(|finding| finding.kind == Kind::Edit)
}

impl Inspected<'_, '_> {
    fn is_worth_it(&self, judgement: &Judgement) -> bool {
        let is_coarse = |output: &Tensor| output.dtype().format().is_some_and(|format| format < Format::Float32);
        let may_hide =
            |output: &Tensor| is_coarse(output) && (self.inside.emulated.is_some() || output.count() < FEW_ELEMENTS);
        judgement.outputs.len() == self.outputs.len()
            && !judgement.is_malformed()
            && (judgement.verdict() != Verdict::Sound || self.outputs.iter().any(may_hide))
    }

    fn exact_run(&self) -> Result<Seen> {
        let elements: usize = self.problem.inputs.iter().chain(self.outputs).map(Tensor::count).sum();
        ensure!(elements * BYTES_PER_ELEMENT <= memory_allowed(), "it does not fit the memory");
        let seen = self.run(&exactly(None))?;
        // Another path ran, as under `torch.compile`, or the kernel is random.
        let differs = |(own, first): (&Option<Tensor>, &Tensor)| {
            own.as_ref().is_some_and(|own| !is_same(&own.cast(first.dtype()), first))
        };
        if seen.outputs.len() != self.outputs.len() || seen.rounded.iter().zip(self.outputs).any(differs) {
            bail!("the kernel gives other results while its steps are watched");
        }
        Ok(seen)
    }

    /// Whether it was a run in a wider dtype that showed an output's error.
    fn is_from_wider_run(&self, output: &OutputJudgement) -> bool {
        let differs = |(own, given): (&Tensor, &Tensor)| own.dtype() != given.dtype();
        output.other_inputs.as_ref().is_some_and(|other| other.0.iter().zip(&self.problem.inputs).any(differs))
    }

    /// Those of the probe that showed an output's error. A wider run has the given values.
    pub(super) fn probe_inputs<'o>(&self, output: &'o OutputJudgement) -> Option<&'o Vec<Tensor>> {
        output.other_inputs.as_ref().filter(|_| !self.is_from_wider_run(output)).map(|other| &other.0)
    }

    /// Whether the exact run takes an output's error away, on the inputs that showed it.
    fn is_rounding(&self, (nth, output): (usize, &OutputJudgement), given: &Seen) -> Option<bool> {
        let other = self.probe_inputs(output).map(|inputs| (inputs, self.run_on(inputs, &exactly(None))));
        let (inputs, seen) = match &other {
            Some((inputs, seen)) => (*inputs, seen.as_ref().ok()?),
            None => (&self.problem.inputs, given),
        };
        let exact = Problem { inputs: inputs.clone(), ..self.problem.for_exact_runs()? };
        let truth = exact.formula().ok()?.keeping(&[nth]).truth(inputs).ok()?;
        // The gradients under all ones are made in a second pass, whose own results are not kept.
        let rounded =
            seen.rounded.get(nth).cloned().flatten().or_else(|| other.is_none().then(|| self.outputs[nth].clone()))?;
        let is_gone = error(&seen.outputs[nth], &truth[0]) < LEFT_BY_EXACT_RUN * error(&rounded, &truth[0]);
        Some(is_gone && exact.within_rounding(&fitted(&seen.outputs, &exact))[nth]?)
    }

    /// Returns whether the exact run shows a bug in any output.
    fn add_misses(&self, exact: Judgement, judgement: &mut Judgement) -> bool {
        let mut has_bug = false;
        for (own, exact) in judgement.outputs.iter_mut().zip(exact.outputs) {
            if !shows_bug(exact.row) || exact.rms_error > RELIES_ON_ROUNDING * own.rms_error {
                continue;
            }
            has_bug = true;
            own.other_inputs = exact.other_inputs.clone();
            if own.verdict < Verdict::Wrong || (is_named(&exact) && !is_named(own)) {
                decide_again(
                    own,
                    Fact::ExactMiss,
                    format!("when run in float64 and without its casts, {}", exact.reason),
                );
                (own.findings, own.picture, own.wider, own.excess) =
                    (exact.findings, exact.picture, None, exact.excess);
                own.excess.iter_mut().for_each(|excess| excess.budget = "the budget for float32, in that run".into());
            }
        }
        has_bug
    }

    /// Why a miss of the exact run would prove nothing.
    fn doubt<'s>(&self, seen: &'s Seen) -> Option<&'s str> {
        let has_rounded = || self.problem.has_rounded_inputs(self.constants);
        seen.doubt.as_deref().or_else(|| has_rounded().then_some("a 16-bit constant or unused input may be the cause"))
    }

    /// Rounding that stays in the exact run stays in a wider run too, as that of a table in float16 does.
    fn doubt_wider_runs(&self, judgement: &mut Judgement, doubt: &str) {
        for output in judgement.outputs.iter_mut().filter(|own| own.row == Row::LastingInOtherRun && !is_named(own)) {
            if self.is_from_wider_run(output) {
                let reason = format!(
                    "it is still off in a wider dtype, which may be a small bug; but {doubt}, so it may be rounding"
                );
                decide_again(output, Fact::OffWhenWider, reason);
            }
        }
    }

    fn say_undecided(&self, judgement: &mut Judgement, why: &str) {
        judgement.skipped.push(format!("{STEP}: {why}"));
        if self.inside.emulated.is_some() && judgement.verdict() <= Verdict::Rounded {
            judgement.not_judged.push(format!("its mathematics, by an exact run in float64: {why}"));
        }
    }

    /// `rejudge` gives the verdict again, for a kernel whose errors are known to be rounding.
    pub(super) fn add_exact_run(&mut self, judgement: &mut Judgement, rejudge: Rejudge) {
        let Some(exact) = self.problem.for_exact_runs().filter(|_| self.is_worth_it(judgement)) else { return };
        let is_emulated = self.inside.emulated.is_some();
        let seen = match self.exact_run() {
            Ok(seen) => seen,
            // Most other kernels are opaque, and that is no news.
            Err(_) if !is_emulated => return,
            Err(cause) => return self.say_undecided(judgement, cause.to_string().lines().next().unwrap_or_default()),
        };
        let misses = exact.within_rounding(&fitted(&seen.outputs, &exact)).contains(&Some(false));
        let (doubt, is_wrong) = (self.doubt(&seen), judgement.verdict() == Verdict::Wrong);
        // For a kernel that is wrong already, more runs could only add a name. Probes cost little beside emulation.
        let wants_name = is_emulated && self.inside.names_lines && !judgement.outputs.iter().any(is_named);
        let has_bug = doubt.is_none()
            && if misses { !is_wrong || wants_name } else { is_emulated }
            && self.add_misses(self.judge_variant(exact, &exactly(None), &seen.outputs), judgement);
        if misses && !has_bug && !is_wrong {
            let why = doubt.unwrap_or("that error changes with the inputs, as rounding does");
            self.say_undecided(judgement, &format!("it misses the truth, but {why}"));
        }
        doubt.filter(|_| is_emulated).into_iter().for_each(|doubt| self.doubt_wider_runs(judgement, doubt));
        let mut doubted = judgement.outputs.iter().enumerate().filter(|(_, output)| is_in_doubt(output)).peekable();
        if !(misses || has_bug)
            && doubted.peek().is_some()
            && doubted.all(|own| self.is_rounding(own, &seen) == Some(true))
        {
            self.problem.precision.known = Known::RightMathematics;
            *judgement = rejudge(self.problem);
            self.problem.precision.known = Known::Nothing;
        }
        judgement.steps.push(STEP);
        match judgement.verdict() {
            _ if !self.inside.names_lines => {}
            Verdict::Wrong if is_emulated => self.name_wrong_line(judgement),
            Verdict::Lossy if !misses => self.name_lossy_lines(&seen, judgement),
            _ => {}
        }
    }
}
