//! Inputs, and what says which outputs are right for them: a formula, a reference, or both.

use std::sync::Arc;

use super::bench::{Bench, bytes_of, kept};
use super::score::beyond_f64;
use super::variations::{Variation, widened};
use super::{Case, Implementation, Judgement, Verdict, malformed, procedure, sampled, screen};
use crate::arithmetic::Model;
use crate::formula::Formula;
use crate::{DType, Error, Format, Result, Tensor, forms};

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
    /// Overrides the storage format.
    pub precision: Option<Format>,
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
        Ok(Self { inputs, fixed, names, basis, reference: None, precision: None })
    }

    pub fn formula(&self) -> Result<Arc<Formula>> {
        match &self.basis {
            Basis::Formula(formula) => Ok(formula.clone()),
            Basis::Sampled(obstacle) => Err(Error(format!("the reference has no formula: {obstacle}"))),
        }
    }

    /// The true outputs: float64 where they are floats.
    pub fn truth(&mut self) -> Result<Vec<Tensor>> {
        match (&self.basis, self.reference.as_deref_mut()) {
            (Basis::Sampled(_), Some(reference)) => sampled::truth(reference, &self.inputs),
            _ => self.formula()?.truth(&self.inputs),
        }
    }

    /// Drops the formula unless it computes what the reference does, on the inputs or on `fresh` ones.
    /// Returns whether it stays.
    pub fn confirm(&mut self, fresh: bool) -> bool {
        let (Basis::Formula(formula), Some(reference)) = (&self.basis, self.reference.as_deref_mut()) else {
            return matches!(self.basis, Basis::Formula(_));
        };
        let nudged = fresh.then(|| Variation::Nudge(0).apply(&self.inputs, &self.fixed));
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

    /// Judges an implementation's outputs. Without the implementation, as for saved outputs, the steps
    /// that rerun it are skipped.
    pub fn judge(
        &mut self,
        outputs: &[Tensor],
        mut implementation: Option<&mut (dyn Implementation + '_)>,
    ) -> Judgement {
        if let Basis::Formula(formula) = &self.basis {
            let is_large = bytes_of(self.inputs.iter().chain(outputs)) > procedure::ALWAYS_REPEATED;
            let storage = self.precision.unwrap_or(formula.storage());
            let screened = || {
                (is_large && !has_long_integers(outputs))
                    .then(|| screen::screen(formula, &self.inputs, outputs, storage))?
            };
            if let Some(judgement) = malformed(formula, outputs).or_else(screened) {
                return judgement;
            }
        }
        let outputs = &if implementation.is_some() { kept(outputs) } else { outputs.to_vec() };
        if let Basis::Formula(formula) = self.basis.clone() {
            let implementation =
                implementation.as_deref_mut().map(|implementation| implementation as &mut dyn Implementation);
            let reference = self.reference.as_deref_mut().map(|reference| reference as &mut dyn Implementation);
            let case = Case { inputs: &self.inputs, outputs, implementation, precision: self.precision };
            let other_form = forms::through_maximum(&formula);
            let judgement = procedure::judge(Bench::new(other_form.as_ref().unwrap_or(&formula), case, reference));
            if self.reference.is_some() && has_long_integers(outputs) {
                self.basis = Basis::Sampled("integers beyond 2^53".into());
            } else if judgement.verdict() < Verdict::Lossy || self.confirm(false) {
                return judgement;
            }
        }
        let Some(reference) = self.reference.as_deref_mut() else {
            return Judgement::undecided(match &self.basis {
                Basis::Sampled(obstacle) => obstacle,
                Basis::Formula(_) => "there is no reference",
            });
        };
        let implementation = implementation.map(|implementation| implementation as &mut dyn Implementation);
        let case = Case { inputs: &self.inputs, outputs, implementation, precision: self.precision };
        sampled::judge(reference, case, &self.fixed, &self.names).unwrap_or_else(|cause| Judgement::undecided(cause.0))
    }
}

/// None if the reference refuses the inputs.
fn agrees(formula: &Formula, inputs: &[Tensor], reference: &mut dyn Implementation) -> Option<bool> {
    let (outputs, storage) = (reference.run(inputs).ok()?, formula.storage());
    let bench = Bench::new(formula, Case { inputs, outputs: &outputs, implementation: None, precision: None }, None);
    let matches = |output: usize| {
        outputs[output].shape() == formula.output_shape(output)
            && bench.leniently(&bench.base, output, Model::loose(storage)).is_ok_and(|measure| measure.is_mild())
    };
    Some(outputs.len() == formula.outputs.len() && !has_long_integers(&outputs) && (0..outputs.len()).all(matches))
}
