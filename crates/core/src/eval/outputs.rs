//! Whole outputs as tensors: the truth of a formula, and the bits of a plan.

use super::Evaluation;
use crate::arithmetic::{Exact, Simulated};
use crate::formula::builtin::UPSTREAM;
use crate::formula::{Formula, Id, Input};
use crate::plan::Plan;
use crate::{DType, Result, Tensor};

impl Formula {
    pub(crate) fn roots(&self) -> Vec<Id> {
        self.outputs.iter().map(|output| output.node).collect()
    }

    /// The same mathematics, with its results rounded to other dtypes.
    pub fn with_output_dtypes(&self, dtypes: &[DType]) -> Self {
        let mut formula = self.clone();
        formula.outputs.iter_mut().zip(dtypes).for_each(|(output, &dtype)| output.dtype = dtype);
        formula
    }

    /// The true outputs: float64 where they are floats.
    pub fn truth(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let exact = Evaluation::new(self, inputs, Exact, &self.roots())?;
        let wide = |dtype: DType| if dtype.is_float() { DType::Float64 } else { dtype };
        Ok(self.outputs.iter().map(|output| exact.tensor(output.node, wide(output.dtype))).collect())
    }
}

impl Plan {
    /// The formula's outputs under this plan.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.check_borrowed()?;
        let evaluation = Evaluation::new(&self.formula, inputs, Simulated(self), &self.formula.roots())?;
        Ok(self.formula.outputs.iter().map(|output| evaluation.tensor(output.node, output.dtype)).collect())
    }

    /// The outputs as a check wants them: the gradients under an all-ones upstream follow, which a
    /// plan that was found by search leaves out.
    pub fn run_with_ones(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (formula, mut outputs) = (&self.formula, self.run(inputs)?);
        let gradients: Vec<_> = formula.outputs.iter().filter_map(|output| output.gradient).collect();
        if !gradients.is_empty() && gradients.iter().all(|gradient| gradient.upstream.is_some()) {
            let swapped = |(tensor, input): (&Tensor, &Input)| match input.name.starts_with(UPSTREAM) {
                true => tensor.map(tensor.dtype(), |_, _| 1.0),
                false => tensor.clone(),
            };
            let mut again = self.run(&inputs.iter().zip(&formula.inputs).map(swapped).collect::<Vec<_>>())?;
            outputs.extend(again.split_off(again.len() - gradients.len()));
        }
        Ok(outputs)
    }
}
