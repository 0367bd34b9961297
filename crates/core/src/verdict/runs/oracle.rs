//! What says which outputs are right: the truth, and how far rounding may move it.

use crate::formula::Formula;
use crate::verdict::runs::trial::{Recipe, Trial};
use crate::{Result, Tensor};

/// Outputs whose results lack a defining property, by so many times its bound.
pub struct Breach {
    pub outputs: Vec<usize>,
    pub property: &'static str,
    pub ratio: f64,
    /// The residual points one way, which that of rounding errors does not.
    pub is_directed: bool,
}

pub trait Oracle {
    /// Its value is the truth, and its budget the rounding allowed.
    fn formula(&self) -> &Formula;

    /// The formula's inputs for a run on `inputs`.
    fn operands(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>>;

    /// The same for inputs that are near those of an earlier run, whose budget may serve again.
    fn operands_near(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.operands(inputs)
    }

    /// Makes the operands follow a run's outputs in what the reference leaves open.
    fn follow(&self, _operands: &mut [Tensor], _outputs: &[Tensor]) -> Result<()> {
        Ok(())
    }

    /// The defining properties that a run's outputs lack.
    fn breaches(&self, _inputs: &[Tensor], _outputs: &[Tensor]) -> Result<Vec<Breach>> {
        Ok(Vec::new())
    }

    /// The largest factor on an output that the truth would follow, less 1.
    fn followed_error(&self, _trial: &Trial, _output: usize) -> f64 {
        0.0
    }

    /// Whether the formula has the reference's steps, so that it can be edited and its budget follows any inputs.
    fn has_steps(&self) -> bool {
        true
    }

    /// The user's own run.
    fn trial(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result<Trial> {
        let mut operands = self.operands(inputs)?;
        self.follow(&mut operands, outputs)?;
        Ok(Trial { recipe: Recipe::default(), inputs: inputs.to_vec(), operands, outputs: outputs.to_vec() })
    }
}

impl Oracle for Formula {
    fn formula(&self) -> &Formula {
        self
    }

    fn operands(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(inputs.to_vec())
    }
}
