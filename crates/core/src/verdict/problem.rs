//! Inputs, and what says which outputs are right for them: a formula, a reference, or both.

use std::cell::RefCell;
use std::sync::Arc;

use crate::arithmetic::Model;
use crate::compare::{Limits, compare};
use crate::eval::{Executor, Schedule};
use crate::formula::schemes::{Known, Precision};
use crate::formula::{Formula, Map, Op, forms};
use crate::machine::supervisor::{Progress, report_progress, with_extra_time, within_limits};
use crate::variations::{Variation, variable, widened};
use crate::verdict::decide::{Row, Verdict, decide, decide_by};
use crate::verdict::diagnose::scheme_to_name;
use crate::verdict::effort::{Effort, Step};
use crate::verdict::facts::{
    Answer, Case, Examined, Fact, Facts, QuantisedRun, Screens, Size, compare_by_chance, compare_samplers, is_sampled,
};
use crate::verdict::inquiry::Inquiry;
use crate::verdict::measure::{
    Allowance, Budgets, Device, Factors, Sampled, Scales, Ties, Unsorted, beyond_f64, changing_outputs, in_float64,
    names_of, uncertain_formula,
};

use crate::verdict::report::{
    Judgement, OutputJudgement, add_breach, cut_short, of_inquiry, of_random_output, under_scheme,
};
use crate::verdict::runs::{Implementation, Oracle, Trial, Trials, bytes_of, kept};
use crate::{DType, Error, Format, Result, Tensor};

#[derive(Debug, Clone, PartialEq)]
pub enum Basis {
    Formula(Arc<Formula>),
    /// With what stood in the way of a formula.
    Sampled(String),
}

pub struct Problem<'a> {
    pub inputs: Vec<Tensor>,
    /// For each input, whether reruns must keep its values.
    pub fixed: Vec<bool>,
    /// Of the outputs.
    pub names: Vec<String>,
    pub basis: Basis,
    /// The function that the formula was lowered from.
    pub reference: Option<Box<dyn Implementation + 'a>>,
    pub precision: Precision,
    /// It computes large truths and budgets in place of the interpreter.
    pub executor: Option<Arc<dyn Executor>>,
}

fn has_long_integers(tensors: &[Tensor]) -> bool {
    tensors.iter().any(|tensor| matches!(tensor.dtype(), DType::Int64 | DType::UInt64) && tensor.any(beyond_f64))
}

impl Problem<'_> {
    pub fn new(formula: Arc<Formula>, inputs: Vec<Tensor>) -> Result<Self> {
        formula.check_inputs(&inputs)?;
        let fixed = formula.inputs.iter().map(|input| input.fixed).collect();
        let names = formula.outputs.iter().map(|output| output.name.clone()).collect();
        let basis = if has_long_integers(&inputs) {
            Basis::Sampled("integers beyond 2^53".into())
        } else {
            Basis::Formula(formula)
        };
        Ok(Self { inputs, fixed, names, basis, reference: None, precision: Precision::default(), executor: None })
    }

    pub fn formula(&self) -> Result<Arc<Formula>> {
        match &self.basis {
            Basis::Formula(formula) => Ok(formula.clone()),
            Basis::Sampled(obstacle) => Err(Error::Invalid(format!("the reference has no formula: {obstacle}"))),
        }
    }

    /// The true outputs: float64 where they are floats.
    pub fn truth(&mut self) -> Result<Vec<Tensor>> {
        match (&self.basis, self.reference.as_deref_mut()) {
            (Basis::Sampled(_), Some(reference)) => in_float64(reference, &self.inputs),
            _ => self.formula()?.truth(&self.inputs),
        }
    }

    /// Drops the formula unless it computes what the reference does, on the inputs or on `fresh` ones.
    /// Returns whether it stays.
    pub fn confirm(&mut self, fresh: bool) -> bool {
        let (Basis::Formula(formula), Some(reference)) = (&self.basis, self.reference.as_deref_mut()) else {
            return matches!(self.basis, Basis::Formula(_));
        };
        let nudged = fresh.then(|| Variation::Nudge(0).apply(&self.inputs, &variable(&self.inputs, &self.fixed)));
        // A reference may refuse nudged inputs, which can leave its domain. Its own kernel may be
        // lossy, so its wider run counts too.
        let agreement = nudged.iter().chain([&self.inputs]).find_map(|inputs| {
            let own = agrees(formula, inputs, reference);
            if own == Some(true) {
                own
            } else {
                widened(inputs, formula.storage()).and_then(|wide| agrees(formula, &wide, reference)).or(own)
            }
        });
        if agreement != Some(true) {
            self.basis = Basis::Sampled("its traced formula does not give the reference's own results".into());
        }
        agreement == Some(true)
    }

    /// For each output, whether its error is within harmless rounding. None where that would prove nothing.
    pub fn within_rounding(&self, outputs: &[Tensor]) -> Vec<Option<bool>> {
        let of_all = || {
            let formula = self.formula().ok().filter(|formula| formula.mismatch(outputs).is_none())?;
            let rules = Rules::of(&formula, &self.fixed, self.precision, self.executor.as_deref());
            with_oracle(&formula, (&self.inputs, outputs), |oracle, given| {
                Ok(rules.on_case(oracle, given, None, None, within_rounding))
            })
            .ok()
        };
        of_all().unwrap_or_else(|| vec![None; outputs.len()])
    }

    pub fn without_reference(&self) -> Problem<'static> {
        Problem {
            inputs: self.inputs.clone(),
            fixed: self.fixed.clone(),
            names: self.names.clone(),
            basis: self.basis.clone(),
            reference: None,
            precision: self.precision,
            executor: self.executor.clone(),
        }
    }

    /// Judges an implementation's outputs. Without the implementation, as for saved outputs, the steps
    /// that rerun it are skipped.
    pub fn judge(&mut self, outputs: &[Tensor], implementation: Option<&mut (dyn Implementation + '_)>) -> Judgement {
        within_limits(|| self.judge_by_either(outputs, implementation))
            .unwrap_or_else(|limit| Judgement::stopped(&limit))
    }

    fn judge_by_either(
        &mut self,
        outputs: &[Tensor],
        mut implementation: Option<&mut (dyn Implementation + '_)>,
    ) -> Judgement {
        if let Basis::Formula(formula) = &self.basis
            && let Some(judgement) = malformed(formula, outputs)
        {
            return judgement;
        }
        let outputs = &if implementation.is_some() { kept(outputs) } else { outputs.to_vec() };
        if let Basis::Formula(formula) = self.basis.clone() {
            let judgement = self.judge_by_formula(&formula, outputs, implementation.as_deref_mut());
            let judgement = judgement.unwrap_or_else(|cause| Judgement::undecided(cause.to_string()));
            if self.reference.is_some() && has_long_integers(outputs) {
                self.basis = Basis::Sampled("integers beyond 2^53".into());
            } else if judgement.verdict() < Verdict::Lossy || with_extra_time(|| self.confirm(false)) {
                return judgement;
            }
        }
        let mut judgement = self.judge_by_sampling(outputs, implementation);
        if let Some(scheme) = self.precision.scheme.filter(|_| !judgement.is_malformed()) {
            for report in judgement.outputs.iter_mut().filter(|report| !report.row.passes()) {
                let reason = format!("what {scheme} quantisation costs is known only for a reference with a formula");
                *report = OutputJudgement::undecided(&report.name, reason);
            }
        }
        judgement
    }

    fn judge_by_formula(
        &mut self,
        formula: &Formula,
        outputs: &[Tensor],
        implementation: Option<&mut (dyn Implementation + '_)>,
    ) -> Result<Judgement> {
        let rules = Rules::of(formula, &self.fixed, self.precision, self.executor.as_deref());
        let (inputs, reference) = (&self.inputs, self.reference.as_deref_mut());
        let mut judgement = with_oracle(formula, (inputs, outputs), |oracle, given| {
            let mut judgement = rules.judge(oracle, given, implementation, reference);
            if judgement.verdict() >= Verdict::Lossy {
                with_extra_time(|| oracle.breaches(inputs, outputs))?
                    .iter()
                    .for_each(|breach| add_breach(&mut judgement, breach));
            }
            Ok(judgement)
        })?;
        let storage = self.precision.format.unwrap_or(formula.storage());
        let has_name = judgement.outputs.iter().any(OutputJudgement::is_named);
        for (output, (report, actual)) in judgement.outputs.iter_mut().zip(outputs).enumerate() {
            if report.row.passes()
                || [Row::NotProbed, Row::NotExamined].contains(&report.row)
                || has_name
                || self.precision.known == Known::NoRounding
                || !actual.dtype().is_float()
            {
                continue;
            }
            let formula = &formula.keeping(&[output]);
            let Some(scheme) = self.precision.scheme else {
                let offered = (report.row != Row::NoPower)
                    .then(|| within_limits(|| scheme_to_name(formula, &self.inputs, actual)).ok()?);
                report.findings.splice(0..0, offered.flatten());
                continue;
            };
            let weighed = under_scheme(scheme, &QuantisedRun::new(formula, &self.inputs, actual, storage));
            let weighed = weighed.unwrap_or_else(|cause| OutputJudgement::undecided(&report.name, cause.to_string()));
            let picture = report.picture.take().filter(|_| !weighed.row.passes());
            *report = OutputJudgement { rms_error: report.rms_error, picture, ..weighed };
        }
        Ok(judgement)
    }

    fn judge_by_sampling(
        &mut self,
        outputs: &[Tensor],
        implementation: Option<&mut (dyn Implementation + '_)>,
    ) -> Judgement {
        let Some(reference) = self.reference.as_deref_mut() else {
            return Judgement::undecided(match &self.basis {
                Basis::Sampled(obstacle) => obstacle,
                Basis::Formula(_) => "there is no reference",
            });
        };
        let sampled =
            match Sampled::new(reference, (&self.inputs, outputs), &self.fixed, &self.names, self.precision.format) {
                Ok(sampled) => sampled,
                Err(cause) => {
                    let by_chance = self.judge_by_chance(outputs, implementation);
                    return by_chance
                        .unwrap_or(Err(cause))
                        .unwrap_or_else(|cause| Judgement::undecided(cause.to_string()));
                }
            };
        malformed(sampled.formula(), outputs).unwrap_or_else(|| {
            let rules =
                Rules { fixed: &self.fixed, storage: sampled.storage, precision: self.precision, executor: None };
            let mut judgement = rules.judge(&sampled, sampled.given_run(&self.inputs, outputs), implementation, None);
            for ((report, actual), truth) in judgement.outputs.iter_mut().zip(outputs).zip(sampled.truth()) {
                let differs = || compare(actual, truth, Limits::EXACT).is_ok_and(|metrics| metrics.max_abs_diff > 0.0);
                if report.verdict == Verdict::Sound && has_long_integers(std::slice::from_ref(truth)) && differs() {
                    let row = decide(&[(Fact::Rounding, Answer::No)]);
                    *report = OutputJudgement::plain(&report.name, row, "its integers differ in their last digits");
                }
            }
            judgement
        })
    }

    /// None unless the reference is random. Its other outputs are judged as those of any function.
    fn judge_by_chance(
        &mut self,
        outputs: &[Tensor],
        mut implementation: Option<&mut (dyn Implementation + '_)>,
    ) -> Option<Result<Judgement>> {
        let reference = self.reference.as_deref_mut()?;
        let own = reference.run(&self.inputs).ok()?;
        let random = changing_outputs((&self.inputs, &own), Limits::EXACT, || reference.run(&self.inputs))
            .ok()
            .filter(|random| !random.is_empty())?;
        let names = names_of(&self.names, own.len());
        if let Some(judgement) =
            malformed(&uncertain_formula(&names, &own, own.iter().map(Tensor::dtype)).ok()?, outputs)
        {
            return Some(Ok(judgement));
        }
        let (indices, others): (Vec<usize>, Vec<usize>) =
            random.iter().partition(|&&output| is_sampled(&outputs[output]));
        let run = (&self.inputs[..], outputs);
        let mut compared = || {
            let mut all = if others.is_empty() { Vec::new() } else { compare_by_chance(reference, run, &others)? };
            for &output in &indices {
                all.push(compare_samplers(reference, implementation.as_deref_mut(), run, output)?);
            }
            let report = |(chance, &output)| of_random_output(chance, (&names, output), outputs[output].count());
            Ok(all.iter().zip(others.iter().chain(&indices)).map(report).collect())
        };
        let mut reports: Vec<OutputJudgement> = match compared() {
            Ok(reports) => reports,
            Err(cause) => return Some(Err(cause)),
        };
        let steady: Vec<usize> = (0..outputs.len()).filter(|output| !random.contains(output)).collect();
        let picked = |all: &[Tensor]| steady.iter().filter_map(|&output| all.get(output).cloned()).collect::<Vec<_>>();
        if !steady.is_empty() {
            let mut rest = Problem {
                inputs: self.inputs.clone(),
                fixed: self.fixed.clone(),
                names: steady.iter().map(|&output| names[output].clone()).collect(),
                basis: self.basis.clone(),
                reference: Some(Box::new(|inputs: &[Tensor]| Ok(picked(&reference.run(inputs)?)))),
                precision: self.precision,
                executor: None,
            };
            let mut kernel = implementation.map(|kernel| |inputs: &[Tensor]| Ok(picked(&kernel.run(inputs)?)));
            reports.extend(rest.judge_by_sampling(&picked(outputs), kernel.as_mut().map(|kernel| kernel as _)).outputs);
        }
        reports.sort_by_key(|report| names.iter().position(|name| *name == report.name));
        Some(Ok(Judgement { outputs: reports, steps: vec!["statistics"], ..Judgement::default() }))
    }
}

/// What the user's call says about reruns, rounding and the device.
#[derive(Clone, Copy)]
struct Rules<'a> {
    fixed: &'a [bool],
    storage: Format,
    precision: Precision,
    executor: Option<&'a dyn Executor>,
}

impl<'a> Rules<'a> {
    fn of(formula: &Formula, fixed: &'a [bool], precision: Precision, executor: Option<&'a dyn Executor>) -> Self {
        Self { fixed, storage: formula.storage(), precision, executor }
    }

    fn judge(
        self,
        oracle: &dyn Oracle,
        given: Trial,
        implementation: Option<&mut (dyn Implementation + '_)>,
        reference: Option<&mut (dyn Implementation + '_)>,
    ) -> Judgement {
        self.on_case(oracle, given, implementation, reference, judge_case)
    }

    fn on_case<T>(
        self,
        oracle: &dyn Oracle,
        given: Trial,
        mut implementation: Option<&mut (dyn Implementation + '_)>,
        mut reference: Option<&mut (dyn Implementation + '_)>,
        ask: impl for<'c> Fn(&'c Case<'c>) -> T,
    ) -> T {
        let (formula, storage) = (oracle.formula(), self.precision.format.unwrap_or(self.storage));
        let work = Schedule::new(formula, &formula.roots()).work + bytes_of(given.inputs.iter().chain(&given.outputs));
        let mut attempt = |executor: Option<&dyn Executor>, effort: &Effort| {
            let mut budgets = Budgets::new(formula, effort);
            budgets.evaluations.device = executor.and_then(|executor| Device::new(executor, self.storage, effort));
            let implementation = implementation.as_deref_mut().map(|own| own as &mut dyn Implementation);
            let case = Case {
                oracle,
                formula,
                storage,
                is_named: self.precision.format.is_some(),
                lacks_tf32: self.precision.lacks_tf32,
                known: self.precision.known,
                reference: reference.as_deref_mut().map(|reference| RefCell::new(reference as &mut dyn Implementation)),
                trials: Trials::new(given.clone(), self.fixed, storage, oracle, implementation),
                budgets,
                screens: Screens::default(),
                effort,
            };
            (ask(&case), case.budgets.evaluations.device.as_ref().is_some_and(Device::has_erred))
        };
        let (answer, has_erred) = attempt(self.executor, &Effort::new(work));
        if !has_erred {
            return answer;
        }
        let effort = Effort::new(work);
        effort.skip(Step::Device, "its truth differs from the interpreter's, so all was judged again without it");
        attempt(None, &effort).0
    }
}

/// Every output is measured before any is decided, and decided before any bug is named. So a limit of time leaves the
/// most useful part.
fn judge_case<'a>(case: &'a Case<'a>) -> Judgement {
    let (formula, count) = (case.formula, case.formula.outputs.len());
    let begin = |stage: usize, output: usize, doing: &str| {
        report_progress(|own| *own = Progress { done: stage * count + output, total: 3 * count, doing: doing.into() });
        if stage > 0 && formula.is_gradient_under_ones(output) {
            case.trials.include_ones();
        }
    };
    let measure = |output| {
        begin(0, output, "measuring the error");
        within_limits(|| Inquiry::new(case, output)).flatten()
    };
    let inquiries: Vec<Result<Inquiry>> = (0..count).map(measure).collect();
    let decide = |inquiry: &Inquiry| {
        begin(1, inquiry.given.output, "deciding");
        within_limits(|| decide(inquiry))
    };
    let rows: Vec<_> =
        inquiries.iter().map(|inquiry| inquiry.as_ref().map(|inquiry| (inquiry, decide(inquiry)))).collect();
    let mut outputs: Vec<OutputJudgement> = Vec::new();
    for (output, decided) in rows.into_iter().enumerate() {
        begin(2, output, "naming the cause");
        let has_name = outputs.iter().any(OutputJudgement::is_named);
        outputs.push(match decided {
            Err(cause) => OutputJudgement::failed(&formula.outputs[output].name, cause),
            Ok((inquiry, Err(limit))) => cut_short(&inquiry.given, None, &limit),
            Ok((inquiry, Ok(row))) => within_limits(|| of_inquiry(inquiry, row, has_name))
                .unwrap_or_else(|limit| cut_short(&inquiry.given, Some(row), &limit)),
        });
    }
    let passes = outputs.iter().all(|output| output.row.passes());
    let not_judged = case.trials.refusal().filter(|_| passes).map(|cause| format!("other inputs: {cause}"));
    Judgement {
        outputs,
        steps: case.effort.steps.take(),
        skipped: case.effort.skipped.take(),
        not_judged: not_judged.into_iter().collect(),
    }
}

fn within_rounding<'a>(case: &'a Case<'a>) -> Vec<Option<bool>> {
    let of_output = |output| {
        let run = Examined::new(case, case.trials.given.clone(), output).ok().filter(|run| run.has_truth())?;
        if run.size > Size::Full { Some(false) } else { (run.answer(Fact::Power) == Answer::Yes).then_some(true) }
    };
    (0..case.formula.outputs.len()).map(of_output).collect()
}

/// Gives `work` the oracle that fits a run, and that run.
fn with_oracle<T>(
    formula: &Formula,
    (inputs, outputs): (&[Tensor], &[Tensor]),
    work: impl FnOnce(&dyn Oracle, Trial) -> Result<T>,
) -> Result<T> {
    let other_form = forms::covering_backward_passes(formula);
    let form = other_form.as_ref().unwrap_or(formula);
    let following = following(form);
    let plain = following.as_deref().unwrap_or(form);
    let ties = Ties::of(plain);
    // Where the user's run shows no choice, the others would only pay for looking.
    match ties.as_ref().map(|ties| ties.trial(inputs, outputs).map(|given| (ties, given))).transpose()? {
        Some((ties, given)) if ties.has_decided(&given) => work(ties, given),
        _ => work(plain, plain.trial(inputs, outputs)?),
    }
}

/// For a formula that leaves something open, the oracle that takes it from each run.
fn following(formula: &Formula) -> Option<Box<dyn Oracle>> {
    let unsorted = Unsorted::of(formula).map(|oracle| Box::new(oracle) as _);
    let factors = || Factors::of(formula).map(|oracle| Box::new(oracle) as _);
    unsorted.or_else(factors).or_else(|| Scales::of(formula).map(|oracle| Box::new(oracle) as _))
}

/// Why `outputs` cannot be the formula's, if they cannot.
fn malformed(formula: &Formula, outputs: &[Tensor]) -> Option<Judgement> {
    let (name, reason) = formula.mismatch(outputs)?;
    Some(Judgement {
        outputs: vec![OutputJudgement::plain(name, decide_by(Fact::Malformed), reason)],
        ..Judgement::default()
    })
}

/// Whether the reference's own run is near the formula, however it rounds. None if it refuses the inputs.
fn agrees(formula: &Formula, inputs: &[Tensor], reference: &mut dyn Implementation) -> Option<bool> {
    let following = following(formula);
    let oracle = following.as_deref().unwrap_or(formula);
    let (run, effort) = (oracle.trial(inputs, &reference.run(inputs).ok()?).ok()?, Effort::default());
    // In float64, several of PyTorch's special functions are only about as good as in float32.
    let has_special = formula.nodes.iter().any(|node| matches!(node.op, Op::Map(Map::Special { .. })));
    let format = formula.storage().min(if has_special { Format::Float32 } else { Format::Float64 });
    let (budgets, model) = (
        Budgets::new(oracle.formula(), &effort),
        Model { tf32: formula.storage() == Format::Float32, ..Model::everywhere(format) },
    );
    let matches = |(output, own): (usize, &Tensor)| {
        let (place, allowance) = ((&run, output), Allowance::of(own));
        own.shape() == formula.output_shape(output)
            && (budgets.measure_once(None, place, (model, allowance)).is_ok_and(|measure| measure.holds())
                || budgets.measure(place, model, allowance).is_ok_and(|measure| measure.nearly_holds()))
    };
    let outputs = &run.outputs;
    Some(
        outputs.len() == formula.outputs.len()
            && !has_long_integers(outputs)
            && outputs.iter().enumerate().all(matches),
    )
}
