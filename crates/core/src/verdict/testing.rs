//! A small case for the tests of each stage: an RMSNorm in bfloat16.

use crate::formula::{Builder, Formula, Map, Output};
use crate::numbers::random::Key;
use crate::verdict::effort::Effort;
use crate::verdict::facts::Case;
use crate::verdict::measure::Budgets;
use crate::verdict::runs::{Oracle, Trials};
use crate::{DType, Draw, Format, Result, Tensor};

pub const DTYPE: DType = DType::BFloat16;

pub fn rms_norm(eps: f64) -> Formula {
    let build = |f: Builder| {
        let (x, weight) = (f.input("x", DTYPE, &[64, 96], false)?, f.input("w", DTYPE, &[96], false)?);
        let scale = f.rstd(f.mean(f.unary(Map::Square, x)?, &[1])?, eps)?;
        let y = f.mul(f.mul(x, scale)?, weight)?;
        f.finish(vec![Output::new("y", y, DTYPE)])
    };
    build(Builder::default()).unwrap()
}

pub fn drawn(formula: &Formula) -> Vec<Tensor> {
    let draw = |(input, seed): (&crate::formula::Input, u64)| Draw::NORMAL.tensor(Key::new(seed), DTYPE, &input.shape);
    formula.inputs.iter().zip(0..).map(draw).collect()
}

/// Calls `test` with the case of a kernel that has this epsilon, and multiplies its result by `gain`.
pub fn with_kernel<T>(eps: f64, gain: f64, test: impl for<'a> FnOnce(&'a Case<'a>) -> T) -> T {
    let (formula, own, effort) = (rms_norm(1e-6), rms_norm(eps), Effort::default());
    let mut kernel = |inputs: &[Tensor]| -> Result<Vec<Tensor>> {
        Ok(vec![own.truth(inputs)?[0].map(DTYPE, |_, value| value * gain)])
    };
    let inputs = drawn(&formula);
    let (given, storage) = (formula.trial(&inputs, &kernel(&inputs).unwrap()).unwrap(), Format::BFloat16);
    test(&Case {
        oracle: &formula,
        formula: &formula,
        storage,
        is_named: false,
        lacks_tf32: true,
        known: Default::default(),
        reference: None,
        trials: Trials::new(given, &[false; 2], storage, &formula, Some(&mut kernel)),
        budgets: Budgets::new(&formula, &effort),
        screens: Default::default(),
        effort: &effort,
    })
}
