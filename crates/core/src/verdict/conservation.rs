//! Sums that a gradient must keep, whatever its elements are.

use std::collections::HashMap;

use super::limits::z_limit;
use super::oracle::Budgets;
use super::score::{Allowance, Sample};
use super::trials::Trial;
use super::{Finding, Kind, Short};
use crate::Result;
use crate::arithmetic::Model;
use crate::formula::{Curve, Fold, Formula, Gradient, Map, Op};

/// Larger gradients are not read element by element.
const LARGEST: usize = 1 << 24;

fn every_element(budgets: &Budgets, trial: &Trial, output: usize, model: Model) -> Result<Vec<Sample>> {
    let actual = &trial.outputs[output];
    let indices: Vec<usize> = (0..actual.count()).collect();
    budgets.samples(None, (trial, output), (model, Allowance::of(actual)), &indices)
}

/// A weighted sum of an output: the implementation's, the true one, and how far rounding may part them.
#[derive(Default)]
struct Total {
    actual: f64,
    truth: f64,
    variance: f64,
    roundings: f64,
    size: f64,
}

impl Total {
    fn add(&mut self, sample: &Sample, weight: f64, allowance: Allowance) {
        self.actual += weight * sample.actual;
        self.truth += weight * sample.truth;
        self.variance += (weight * sample.deviation).powi(2);
        self.roundings += weight.abs() * allowance.half_ulp(sample.actual, sample.truth);
        self.size += (weight * sample.truth).abs();
    }

    fn of(samples: &[Sample], weights: impl Fn(usize) -> f64, allowance: Allowance) -> Self {
        let mut total = Self::default();
        samples.iter().for_each(|sample| total.add(sample, weights(sample.index), allowance));
        total
    }

    fn slack(&self) -> f64 {
        self.roundings + 2.0 * z_limit(1) * self.variance.sqrt()
    }

    fn is_off(&self) -> bool {
        (self.actual - self.truth).abs() > self.slack()
    }
}

/// Tied maxima may share a gradient in any way, but the shares must sum to the whole. Moving all
/// inputs of one size outwards together keeps their ties, so the gradient along that move is unique.
pub(super) fn tied_shares_add_up(budgets: &Budgets, (trial, output): (&Trial, usize), model: Model) -> Result<bool> {
    let outputs = &budgets.formula.outputs;
    if let Some(of) = outputs[output].gradient {
        let gradients = outputs.iter().enumerate().filter_map(|(nth, output)| Some((nth, output.gradient?)));
        let together = gradients.filter(|(_, gradient)| gradient.upstream == of.upstream);
        return sums_by_size_hold(budgets, trial, together.map(|(nth, gradient)| (nth, gradient.input)), model);
    }
    let inputs = budgets.formula.differentiated_by(output);
    inputs.iter().try_fold(inputs.is_empty(), |holds, &input| {
        Ok(holds || sums_by_size_hold(budgets, trial, [(output, input)].into_iter(), model)?)
    })
}

/// `gradients` pairs outputs with the inputs that they belong to.
fn sums_by_size_hold(
    budgets: &Budgets,
    trial: &Trial,
    gradients: impl Iterator<Item = (usize, usize)>,
    model: Model,
) -> Result<bool> {
    let mut classes: HashMap<u64, Total> = HashMap::new();
    for (output, input) in gradients {
        let (input, allowance) = (&trial.operands[input], Allowance::of(&trial.outputs[output]));
        if input.count() > LARGEST {
            return Ok(true);
        }
        for sample in every_element(budgets, trial, output, model)? {
            let value = input.get(sample.index);
            let sign = if value < 0.0 { -1.0 } else { 1.0 };
            classes.entry(value.abs().to_bits()).or_default().add(&sample, sign, allowance);
        }
    }
    Ok(!classes.values().any(Total::is_off))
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
pub(super) fn findings(budgets: &Budgets, (trial, output): (&Trial, usize), model: Model) -> Result<Vec<Finding>> {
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
