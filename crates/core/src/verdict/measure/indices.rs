//! Outputs of indices, where equal keys make several answers right.

use crate::formula::{Builder, Choice, Formula, Map, Output};
use crate::verdict::runs::Trial;
use crate::{Result, Tensor};

/// For an output of indices: the formula and its operands with one more input, the run's own indices. The output
/// then equals them wherever they point at a key as good as the true one.
pub fn accepting_ties(formula: &Formula, output: usize, trial: &Trial) -> Result<Option<(Formula, Vec<Tensor>)>> {
    let Some(Choice { keys, indices, axis, distinct }) = formula.outputs[output].choice else { return Ok(None) };
    let (f, original) = (Builder::from(formula.clone()), &formula.outputs[output]);
    let given = f.input("indices", original.dtype, formula.output_shape(output), true)?;
    let given = f.reshape(given, &f.shape(indices))?;
    let best = f.unary(Map::Settled, indices)?;

    let (picked, wanted) = (f.gather(keys, axis, given)?, f.gather(keys, axis, best)?);
    let both_nan = f.mul(f.unary(Map::IsNan, picked)?, f.unary(Map::IsNan, wanted)?)?;
    let mut right = f.add(f.equal(picked, wanted)?, both_nan)?;
    right = f.mul(right, f.mul(f.less(-1.0, given)?, f.less(given, f.shape(keys)[axis] as f64)?)?)?;
    if distinct {
        let [zeros, ones] = [(0.0, keys), (1.0, given)].map(|(value, like)| f.constant(value, &f.shape(like), true));
        let uses = f.gather(f.scatter(zeros?, axis, given, ones?, true)?, axis, given)?;
        right = f.mul(right, f.equal(uses, 1.0)?)?;
    }
    let node = f.reshape(f.choose(right, given, best)?, formula.output_shape(output))?;
    let mut outputs = formula.outputs.clone();
    outputs[output] = Output { node, choice: None, ..original.clone() };
    Ok(Some((f.finish(outputs)?, [&trial.operands[..], &trial.outputs[output..=output]].concat())))
}
