//! Sums that a gradient must keep, whatever its elements are.

use crate::Result;
use crate::arithmetic::Model;
use crate::formula::{Curve, Fold, Formula, Gradient, Map, Op};
use crate::numbers::Short;
use crate::verdict::diagnose::finding::{Finding, Kind};
use crate::verdict::measure::{Allowance, Budgets, Sample, Total};
use crate::verdict::runs::Trial;

/// Larger gradients are not read element by element.
const LARGEST: usize = 1 << 24;

fn every_element(budgets: &Budgets, trial: &Trial, output: usize, model: Model) -> Result<Vec<Sample>> {
    let actual = &trial.outputs[output];
    let indices: Vec<usize> = (0..actual.count()).collect();
    budgets.samples(None, (trial, output), (model, Allowance::of(actual)), &indices)
}

/// Whether an output is a linear function of one input, the others held.
fn is_linear(formula: &Formula, output: usize, input: usize) -> bool {
    // For each node: None if it does not depend on the input, else whether it is linear in it.
    let mut linear: Vec<Option<bool>> = Vec::new();
    for node in &formula.nodes {
        let dependent: Vec<bool> = node.args.iter().filter_map(|&arg| linear[arg]).collect();
        let keeps = match node.op {
            Op::Map(Map::Mul) | Op::Contract => dependent.len() == 1,
            Op::Map(Map::Div) | Op::Gather { .. } => linear[node.args[1]].is_none(),
            Op::Map(map) => map.curve() == Curve::Linear && ![Map::Square, Map::Abs].contains(&map),
            Op::Reduce { fold, .. } | Op::Scan { fold, .. } => fold == Fold::Sum,
            ref op => !matches!(op, Op::Select { .. }),
        };
        let from_args = (!dependent.is_empty()).then(|| keeps && dependent.iter().all(|linear| *linear));
        linear.push(if node.op == Op::Input(input) { Some(true) } else { from_args });
    }
    linear[formula.outputs[output].node] == Some(true)
}

/// The two findings that compare an implementation with itself. The truth only says that they apply.
pub fn broken_sums(budgets: &Budgets, (trial, output): (&Trial, usize), model: Model) -> Result<Vec<Finding>> {
    let Some(Gradient { input, output: Some(forward), upstream }) = budgets.formula.outputs[output].gradient else {
        return Ok(Vec::new());
    };
    let (dx, y) = (&trial.outputs[output], &trial.outputs[forward]);
    if dx.count().max(y.count()) > LARGEST || !is_linear(budgets.formula, forward, input) {
        return Ok(Vec::new());
    }
    let upstream_at = |index: usize| upstream.map_or(1.0, |upstream| trial.operands[upstream].get(index));
    let (gradient, mut findings) = (every_element(budgets, trial, output, model)?, Vec::new());

    let (sum, given) = (Total::of(&gradient, |_| 1.0, Allowance::of(dx)), (0..y.count()).map(upstream_at).sum::<f64>());
    if (sum.truth - given).abs() <= 1e-9 * sum.size && sum.is_off() {
        let [sum, given] = Short::apart(sum.actual, given, 6);
        findings.push(Finding::new(
            Kind::GradientSum,
            format!("the gradient sums to {sum}, but the upstream gradient to {given}"),
        ));
    }
    let backward = Total::of(&gradient, |index| trial.operands[input].get(index), Allowance::of(dx));
    let forward = Total::of(&every_element(budgets, trial, forward, model)?, upstream_at, Allowance::of(y));
    let is_transpose = (backward.truth - forward.truth).abs() <= 1e-9 * (backward.size + forward.size);
    if is_transpose && (backward.actual - forward.actual).abs() > backward.slack() + forward.slack() {
        let [forward, backward] = Short::apart(forward.actual, backward.actual, 6);
        let evidence = format!(
            "the backward pass is not the forward's transpose: <g, f(x)> = {forward}, but <dx, x> = {backward}"
        );
        findings.push(Finding::new(Kind::Adjoint, evidence));
    }
    Ok(findings)
}
