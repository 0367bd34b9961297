//! The true values of a few elements of a node. Nodes with equal values have the same mathematics, in any form.

use crate::arithmetic::Simulated;
use crate::eval::{Demand, Evaluation};
use crate::formula::{Formula, Id};
use crate::plan::{Plan, Step};
use crate::{Format, Tensor};

pub(super) const SAMPLES: usize = 12;

/// The samples are spread over the same share of each node: so many elements of the largest input.
const SPAN: usize = 1 << 13;

pub(super) type Values = [f64; SAMPLES];

pub(super) fn are_equal(a: &Values, b: &Values) -> bool {
    a.iter().zip(b).all(|(a, b)| a.is_finite() && (a - b).abs() <= 1e-9 * a.abs())
}

/// `formula` is that of `plan`, and may have more nodes after those. Each of `ids` must have elements.
pub(super) fn true_values(plan: &Plan, formula: Formula, inputs: &[Tensor], ids: &[Id]) -> Option<Vec<Values>> {
    let mut wide = Plan::accurate(formula);
    wide.working = Format::Float64;
    for (&id, step) in plan.steps.iter().filter(|(_, step)| step.welford.is_some()) {
        wide.steps.insert(id, Step { welford: step.welford, trees: step.trees.clone(), ..Step::default() });
    }
    let parts = inputs.iter().map(Tensor::count).max().unwrap_or(0).div_ceil(SPAN).max(1);
    let span = |id: Id| {
        let count = wide.formula.nodes[id].count();
        (count / parts).clamp(count.min(SAMPLES), SPAN)
    };
    let demand = Demand::of(&wide.formula, ids.iter().map(|&id| (id, span(id))));
    let evaluation =
        Evaluation::partial(&wide.formula, inputs, Simulated(&wide), ids, demand, |_, compute| compute().into())
            .ok()?;
    let sampled = |&id: &Id| {
        let count = span(id).min(SAMPLES);
        let indices: Vec<usize> = (0..count).map(|nth| nth * (span(id) - 1) / (count - 1).max(1)).collect();
        let block = evaluation.at(id, &indices);
        std::array::from_fn(|nth| block.span().values()[nth * count / SAMPLES])
    };
    Some(ids.iter().map(sampled).collect())
}
