//! Outputs of another dtype than the reference's.

use std::sync::Arc;

use lastbit_core::verdict::{Basis, Problem};
use lastbit_core::{DType, Format, Tensor};

/// The dtype and shape that each output should have. Nothing where that cannot be found out.
pub fn layouts(problem: &mut Problem) -> Vec<(DType, Vec<usize>)> {
    match (&problem.basis, problem.reference.as_deref_mut()) {
        (Basis::Formula(formula), _) => {
            let outputs = formula.outputs().iter().enumerate();
            outputs.map(|(nth, output)| (output.dtype, formula.output_shape(nth).into())).collect()
        }
        (_, Some(reference)) => {
            let outputs = reference.run(&problem.inputs).unwrap_or_default();
            outputs.iter().map(|output| (output.dtype(), output.shape().into())).collect()
        }
        (_, None) => Vec::new(),
    }
}

pub fn expected(problem: &mut Problem) -> Vec<DType> {
    layouts(problem).into_iter().map(|(dtype, _)| dtype).collect()
}

/// Makes a problem accept outputs of these dtypes. Returns for each the dtype that it must be cast to first, if any.
///
/// A formula judges floats in their own dtype. A sampled budget exists only for the reference's.
pub(super) fn accept(problem: &mut Problem, outputs: &[Tensor]) -> Vec<Option<DType>> {
    let expected = expected(problem);
    let pairs = || outputs.iter().map(Tensor::dtype).zip(expected.iter().copied());
    let narrowed = pairs().filter_map(|(own, wanted)| own.format().filter(|own| Some(*own) < wanted.format()));
    // A kernel that returns a narrower dtype computes in it. Nobody computes in 8 bits.
    let narrowest = narrowed.filter(|format| *format >= Format::BFloat16).min();
    let inputs = problem.inputs.iter().filter_map(|input| input.dtype().format());
    let inputs = inputs.filter(|format| *format >= Format::BFloat16).min();
    problem.precision.format =
        problem.precision.format.or(narrowest.map(|format| format.min(inputs.unwrap_or(format))));

    let mut judged_in = expected.clone();
    if let Basis::Formula(formula) = &mut problem.basis
        && outputs.len() == expected.len()
    {
        judged_in =
            pairs().map(|(own, wanted)| if own.is_float() && wanted.is_float() { own } else { wanted }).collect();
        *formula = Arc::new(formula.with_output_dtypes(&judged_in));
    }
    outputs.iter().zip(judged_in).map(|(output, dtype)| (output.dtype() != dtype).then_some(dtype)).collect()
}

/// The output in `dtype`, unless that is an integer dtype which would hide a fraction or an overflow.
pub(super) fn converted(output: &Tensor, dtype: DType) -> Tensor {
    let cast = output.cast(dtype);
    if dtype.is_float() || cast.to_vec() == output.to_vec() { cast } else { output.clone() }
}
