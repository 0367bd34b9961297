//! What says which outputs are right: the truth, and how far rounding may move it.

mod budgets;
mod choices;
mod factors;
pub(super) mod sampled;
mod scales;
mod unsorted;

pub(super) use budgets::{Budgets, depth};
pub(super) use factors::Breach;

use crate::formula::Formula;
use crate::{Result, Tensor};

pub(super) trait Oracle {
    /// Its value is the truth, and its budget the rounding allowed.
    fn formula(&self) -> &Formula;

    /// The formula's inputs for a run on `inputs`.
    fn operands(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>>;

    /// Makes the operands follow a run's outputs in what the reference leaves open.
    fn follow(&self, _operands: &mut [Tensor], _outputs: &[Tensor]) -> Result<()> {
        Ok(())
    }

    /// The defining properties that a run's outputs lack.
    fn breaches(&self, _inputs: &[Tensor], _outputs: &[Tensor]) -> Result<Vec<Breach>> {
        Ok(Vec::new())
    }

    /// Whether the formula has the reference's steps, so that it can be edited and its budget follows any inputs.
    fn has_steps(&self) -> bool;
}

/// For a formula that leaves something open, the oracle that takes it from each run.
pub(super) fn following(formula: &Formula) -> Option<Box<dyn Oracle>> {
    let unsorted = unsorted::Unsorted::of(formula).map(|oracle| Box::new(oracle) as _);
    let factors = || factors::Factors::of(formula).map(|oracle| Box::new(oracle) as _);
    unsorted.or_else(factors).or_else(|| scales::Scales::of(formula).map(|oracle| Box::new(oracle) as _))
}

impl Oracle for Formula {
    fn formula(&self) -> &Formula {
        self
    }

    fn operands(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(inputs.to_vec())
    }

    fn has_steps(&self) -> bool {
        true
    }
}
