//! The plans that have names: typical kernels, and GPUs.

use super::units::Gpu;
use crate::formula::Formula;
use crate::formula::forms;
use crate::plan::units;
use crate::plan::{Finish, Order, Plan, Summation};
use crate::{Result, ensure};

const TYPICAL: [&str; 4] = ["accurate", "eager", "one-pass", "narrow-accumulator"];

impl Plan {
    /// Fails unless [`Plan::named`] knows the name.
    pub fn check_name(name: &str) -> Result<()> {
        let is_known = TYPICAL.contains(&name) || Gpu::parse(name)?.is_some();
        ensure!(is_known, "unknown plan {name:?}: use {}, or a GPU: {}", TYPICAL.join(", "), units::gpus().join(", "));
        Ok(())
    }

    /// A typical kernel for a formula, or the accurate one with its matrix products on a GPU's unit.
    pub fn named(name: &str, formula: Formula) -> Result<Self> {
        Self::check_name(name)?;
        let storage = formula.storage();
        let accurate = Self::accurate(formula);
        let lanes = Summation { accumulator: accurate.working, order: Order::lanes(64, Finish::Halving) };
        Ok(match name {
            _ if let Some(gpu) = Gpu::parse(name)? => gpu.plan(accurate)?,
            "eager" => accurate.rounding_results(storage),
            "one-pass" => {
                Self::accurate(forms::one_pass(&accurate.formula)?.unwrap_or(accurate.formula)).summing(lanes)
            }
            "narrow-accumulator" => accurate.summing(Summation { accumulator: storage, order: Order::Sequential }),
            _ => accurate,
        })
    }
}
