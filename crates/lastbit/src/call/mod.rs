//! Judges a call as its user makes it, for the Python functions and the command line alike.
//!
//! The core's verdict sees tensors in and tensors out. This layer knows what they are to the call: which arguments
//! are written, which gradients a kernel need not give, and how the caller's tensors lie in memory.

pub mod dtypes;
pub mod inside;
mod signature;

use std::sync::Arc;

use lastbit_core::is_neutral;
use lastbit_core::machine::supervisor::{stop_if_due, within_limits};
use lastbit_core::verdict::{Basis, Implementation, Judgement, Problem, Row, Verdict, kept};
use lastbit_core::{DType, Error, Executor, Result, Tensor, bail};

use inside::{Fault, Inside, Inspected};
pub use signature::{Role, Signature, Slot};

use crate::record::{CHANGES_INPUT, Finding, Outcomes, STRIDES};

/// A kernel's run on the call's own inputs, and what was seen beside its outputs.
#[derive(Clone, Default)]
pub struct FirstRun {
    pub outputs: Vec<Tensor>,
    /// The outputs that only hold a place, and are not to be judged.
    pub left_out: Vec<usize>,
    /// Why, in words.
    pub skipped: Vec<String>,
    /// Why so much is left out that the kernel cannot pass.
    pub incomplete: Option<String>,
    /// Each input that it changed though the reference does not, and how.
    pub changes: Vec<(usize, String)>,
    /// How the inputs differ from packed copies, if they do.
    pub layout: Option<String>,
    /// It is known to have run on a device without TF32.
    pub lacks_tf32: bool,
    /// What runs a formula on that device.
    pub executor: Option<Arc<dyn Executor>>,
    pub inside: Inside,
}

/// An implementation that works on a framework's tensors, where it can do more than return outputs.
pub trait Kernel: Implementation {
    fn first_run(&mut self, inputs: &[Tensor]) -> Result<FirstRun> {
        Ok(FirstRun { outputs: self.run(inputs)?, ..FirstRun::default() })
    }

    /// A way to call its framework's own functions.
    fn borrowing(&self) -> Option<lastbit_core::explain::Borrowing> {
        None
    }

    /// Runs on row-major copies that share no memory.
    fn run_packed(&mut self, _inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        bail!("it has no other layout")
    }
}

/// An implementation that can only read its inputs.
pub struct Pure(pub Box<dyn Implementation>);

impl Implementation for Pure {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.0.run(inputs)
    }
}

impl Kernel for Pure {}

/// What to do with an output of another dtype than the reference's.
#[derive(Debug, Clone, Copy)]
pub enum Dtypes {
    Any,
    /// Refuse it, and name the option that would accept it.
    Same {
        option: &'static str,
    },
}

pub struct Judged {
    pub outcomes: Outcomes,
    /// The outputs have the wrong number, shape or dtype, so their values were not looked at.
    pub malformed: bool,
}

fn without<T: Clone>(items: &[T], left_out: &[usize]) -> Vec<T> {
    items.iter().enumerate().filter(|(nth, _)| !left_out.contains(nth)).map(|(_, item)| item.clone()).collect()
}

/// The problem without some outputs. It borrows the reference.
fn narrowed<'a>(problem: &'a mut Problem, left_out: &'a [usize]) -> Problem<'a> {
    let basis = match &problem.basis {
        Basis::Formula(formula) if !left_out.is_empty() => {
            let all: Vec<usize> = (0..formula.outputs().len()).collect();
            Basis::Formula(Arc::new(formula.keeping(&without(&all, left_out))))
        }
        basis => basis.clone(),
    };
    let reference = problem.reference.as_deref_mut().map(|reference| {
        Box::new(move |inputs: &[Tensor]| Ok(without(&reference.run(inputs)?, left_out))) as Box<dyn Implementation>
    });
    Problem {
        inputs: problem.inputs.clone(),
        fixed: problem.fixed.clone(),
        names: without(&problem.names, left_out),
        basis,
        reference,
        precision: problem.precision,
        executor: problem.executor.clone(),
    }
}

/// How a kernel's outputs become those that are judged.
#[derive(Clone, Copy)]
struct Fitting<'a> {
    left_out: &'a [usize],
    /// The dtypes of the call's own inputs.
    given: &'a [DType],
    casts: &'a [Option<DType>],
}

impl Fitting<'_> {
    /// With wider inputs the reference's float outputs are wider too.
    fn cast(self, outputs: Vec<Tensor>, is_wider: bool) -> Vec<Tensor> {
        let fit = |(nth, output): (usize, Tensor)| match self.casts.get(nth) {
            Some(&Some(dtype)) if !(is_wider && dtype.is_float()) => dtypes::converted(&output, dtype),
            _ => output,
        };
        outputs.into_iter().enumerate().map(fit).collect()
    }

    fn of_run(self, inputs: &[Tensor], outputs: &[Tensor]) -> Vec<Tensor> {
        let is_wider = inputs.iter().zip(self.given).any(|(input, &dtype)| input.dtype() != dtype);
        self.cast(without(outputs, self.left_out), is_wider)
    }
}

struct Fitted<'a, K: ?Sized>(&'a mut K, Fitting<'a>);

impl<K: Implementation + ?Sized> Implementation for Fitted<'_, K> {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(self.1.of_run(inputs, &self.0.run(inputs)?))
    }

    fn run_without_ones(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(self.1.of_run(inputs, &self.0.run_without_ones(inputs)?))
    }
}

/// The core's verdict on the outputs that count, and its basis.
fn verdict(
    whole: &mut Problem,
    (outputs, left_out): (&[Tensor], &[usize]),
    mut rerun: Option<&mut (dyn Implementation + '_)>,
    dtypes: Dtypes,
    (inside, signature): (&Inside, &Signature),
) -> (Judgement, Basis) {
    let (mut problem, outputs) = (narrowed(whole, left_out), without(outputs, left_out));
    let inspector = inside.inspector.as_deref().filter(|_| rerun.is_some());
    // No other run could clear a kernel of these.
    let has_fault = rerun.take_if(|_| inside.faults.iter().any(Fault::is_certain)).is_some();
    let given: Vec<DType> = problem.inputs.iter().map(Tensor::dtype).collect();
    let mut judge = |problem: &mut Problem, casts: &[Option<DType>]| {
        let fitting = Fitting { left_out, given: &given, casts };
        let mut rerun = rerun.as_deref_mut().map(|kernel| Fitted(kernel, fitting));
        problem.judge(&fitting.cast(outputs.clone(), false), rerun.as_mut().map(|rerun| rerun as _))
    };
    let (mut judgement, casts) = loop {
        let had_formula = matches!(problem.basis, Basis::Formula(_));
        let casts = if let Dtypes::Any = dtypes { dtypes::accept(&mut problem, &outputs) } else { Vec::new() };
        let judgement = judge(&mut problem, &casts);
        let lost_formula = had_formula && matches!(problem.basis, Basis::Sampled(_));
        if !(judgement.is_malformed() && lost_formula && matches!(dtypes, Dtypes::Any)) {
            break (judgement, casts);
        }
    };
    if let (true, Dtypes::Same { option }) = (judgement.is_malformed(), dtypes) {
        let expected = dtypes::expected(&mut problem);
        if expected.len() == outputs.len() && outputs.iter().zip(expected).any(|(own, dtype)| own.dtype() != dtype) {
            judgement
                .outputs
                .iter_mut()
                .for_each(|output| output.reason += &format!("; {option} accepts another dtype"));
        }
    }
    if has_fault {
        judgement.not_judged.clear();
    }
    let certain = inside.faults.iter().filter(|fault| fault.is_certain());
    certain.rev().for_each(|fault| inside::add_fault(&mut judgement, fault.finding()));
    if let Some(inspector) = inspector {
        let constants = &signature.constants();
        let mut kernel = Inspected { problem: &mut problem, inside, inspector, left_out, constants, outputs: &outputs };
        let finished = within_limits(|| {
            kernel.add_evidence(&mut judgement, &mut |problem| judge(problem, &casts));
            stop_if_due();
        });
        // What was left undone might have shown a bug.
        if let (Err(limit), true) = (finished, judgement.verdict() <= Verdict::Rounded) {
            judgement = Judgement::stopped(&Error::Limit(format!("{limit} before its exact run was judged")));
        }
    }
    let basis = problem.basis.clone();
    drop(problem);
    if let Basis::Sampled(_) = basis {
        whole.basis = basis.clone();
    }
    (judgement, basis)
}

/// Judges a kernel's first run. Without the kernel, as for saved outputs, the steps that rerun it are skipped.
pub fn judge(
    problem: &mut Problem,
    signature: &Signature,
    first: &FirstRun,
    mut kernel: Option<&mut (dyn Kernel + '_)>,
    dtypes: Dtypes,
) -> Judged {
    (problem.precision.lacks_tf32, problem.executor) = (first.lacks_tf32, first.executor.clone());
    let rerun = kernel.as_deref_mut().map(|kernel| kernel as &mut dyn Implementation);
    let (mut judgement, basis) =
        verdict(problem, (&first.outputs, &first.left_out), rerun, dtypes, (&first.inside, signature));
    if let Some(why) = first.incomplete.clone().filter(|_| judgement.verdict() <= Verdict::Rounded) {
        judgement = Judgement::stopped(&Error::Limit(why));
    }
    let mut outcomes = Outcomes { emulated: first.inside.emulated.clone(), ..Outcomes::new(&judgement, &basis) };
    outcomes.not_judged.splice(0..0, signature.skipped.iter().chain(&first.skipped).cloned());
    for (slot, input) in signature.slots.iter().zip(&problem.inputs) {
        // Reruns keep a module's weights, since a kernel may have packed them.
        if slot.role == Role::Weight && is_neutral(input) && outcomes.passes(false) {
            outcomes.not_judged.push(format!(
                "whether {} is used: it is all {}, so give it other values",
                slot.name,
                input.get(0)
            ));
        }
    }
    outcomes.skipped.extend(signature.skipped.iter().chain(&first.skipped).cloned());

    // Packed copies are judged from outside, which would clear a kernel that only its exact run accuses.
    let is_seen_only = judgement.worst().is_some_and(|output| output.row == Row::ExactMiss);
    let is_at_fault = judgement.verdict() >= Verdict::Lossy && !judgement.is_malformed() && !is_seen_only;
    if let (true, Some(layout), Some(kernel)) = (is_at_fault, &first.layout, kernel)
        && let Ok(outputs) = kernel.run_packed(&problem.inputs).map(|outputs| kept(&outputs))
    {
        let mut rerun = |inputs: &[Tensor]| kernel.run_packed(inputs);
        let unseen = (&Inside::default(), signature);
        let packed = verdict(problem, (&outputs, &first.left_out), Some(&mut rerun), dtypes, unseen).0.verdict();
        if packed <= Verdict::Rounded {
            let output = judgement.worst().map(|output| output.name.clone()).unwrap_or_default();
            let evidence = format!("it is {} on contiguous copies of the inputs; in this call {layout}", packed.name());
            // It is the cause of a wrong result. Lost digits have their own.
            let place = if judgement.verdict() == Verdict::Wrong { 0 } else { outcomes.findings.len() };
            outcomes.findings.insert(place, Finding { kind: STRIDES.into(), output, evidence, ..Finding::default() });
        }
    }
    outcomes.findings.extend(first.changes.iter().map(|(input, how)| Finding {
        kind: CHANGES_INPUT.into(),
        output: signature.slots[*input].name.clone(),
        evidence: format!("{how}, which the reference leaves alone"),
        ..Finding::default()
    }));
    Judged { outcomes, malformed: judgement.is_malformed() }
}
