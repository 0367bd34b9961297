//! What emitted source could not compute with the plan's bits. It is refused, with the reason.

use super::program::Program;
use crate::formula::names::role;
use crate::formula::{Curve, Fold, Id, Map, Op};
use crate::plan::order::Order;
use crate::plan::{Narrowing, Plan};
use crate::{Format, Result, bail, ensure};

/// Whether a sum is a float64 one that may take any order. No wider format can then hide the order.
pub(super) fn is_free_in_float64(plan: &Plan, id: Id) -> bool {
    let (node, step) = (&plan.formula.nodes[id], plan.step(id));
    let is_free = step.sum.is_none_or(|sum| sum.order == Order::Exact && sum.accumulator == Format::Float64);
    plan.working == Format::Float64 && node.is_sum() && !node.integer && is_free && step.trees.is_none()
}

fn check_node(plan: &Plan, id: Id) -> Result<()> {
    let (nodes, step) = (&plan.formula.nodes, plan.step(id));
    let (node, accumulator) = (&nodes[id], step.sum.map_or(plan.working, |sum| sum.accumulator));
    ensure!(node.count() > 0, "has no elements");
    if let Some(unit) = step.unit {
        bail!("runs {unit}, and plain arithmetic cannot give those bits. Use the plan's `run` to get them on a CPU");
    }
    match node.op {
        Op::Scan { .. } => bail!("is a running total, which is not supported"),
        Op::Reduce { fold: Fold::Product, .. } => bail!("multiplies along an axis, which is not supported"),
        Op::Factorize(_) => bail!("has no fixed order of operations"),
        Op::Select { axis, .. } if node.shape[axis] > 1 => bail!("sorts, and only argmax and argmin are supported"),
        Op::Input(input) if plan.formula.inputs[input].dtype.format() > Some(plan.working) && step.round.is_none() => {
            bail!("is float64 in {} arithmetic. Convert it before the call", plan.working)
        }
        Op::Contract | Op::Scatter { .. } if is_free_in_float64(plan, id) => {
            bail!("is added in float64 in an unknown order, and the order decides its bits")
        }
        Op::Contract if plan.working == Format::Float64 && accumulator < plan.working => {
            bail!("adds float64 products in {accumulator}, which is not supported")
        }
        Op::Contract if matches!(step.factors, Some(Narrowing::Truncate(format)) if format != Format::Tf32) => {
            bail!("truncates its factors, which is supported only to TF32")
        }
        Op::Scatter { add: true, .. } => {
            let is_in_turn = step.sum.is_none_or(|sum| matches!(sum.order, Order::Exact | Order::Sequential));
            ensure!(is_in_turn, "adds its updates in lanes or blocks, which is not supported");
            let is_wide = accumulator >= plan.working && step.round.is_none();
            let starts_empty = nodes[node.args[0]].constant() == Some(0.0);
            ensure!(is_wide || starts_empty, "rounds only the elements that it updates, which is not supported");
        }
        _ => {}
    }
    Ok(())
}

/// Emitted source holds integers in the working format. Larger ones may only be moved, converted or used as indices,
/// or be compared with small ones.
fn check_integers(plan: &Plan) -> Result<()> {
    let (formula, limit) = (&plan.formula, 2f64.powi(plan.working.precision()));
    let (mut largest, roots) = (vec![0.0; formula.nodes.len()], formula.roots());
    for (id, node) in formula.ancestry(&roots) {
        let args = || node.args.iter().map(|&arg| largest[arg]);
        let (most, axis_size) =
            (args().fold(0.0, f64::max), |axis: usize| formula.nodes[node.args[0]].shape[axis] as f64);
        // A bound on the node's integers, and one on those that must be exact here.
        let (own, exact) = match node.op {
            Op::Input(input) => (formula.inputs[input].dtype.integer_range().map_or(1.0, |range| range.1 + 1.0), 0.0),
            Op::Constant(number) => (number.0.abs(), 0.0),
            Op::Position => (node.count() as f64, 0.0),
            Op::View(_) | Op::Splice { .. } | Op::Map(Map::Settled | Map::Cast | Map::Where) if node.integer => {
                (most, 0.0)
            }
            Op::Map(Map::Cast) => (0.0, 0.0),
            Op::Gather { axis } => (largest[node.args[0]], axis_size(axis)),
            Op::Select { axis, .. } => (axis_size(axis), most.max(axis_size(axis))),
            Op::Scatter { axis, .. } => {
                let updates = formula.nodes[node.args[2]].shape[axis] as f64;
                let total = largest[node.args[0]] + updates * largest[node.args[2]];
                (total, total.max(axis_size(axis)))
            }
            Op::Map(map) if map.curve() == Curve::Comparison => (1.0, args().fold(most, f64::min)),
            Op::Map(Map::IsNan | Map::Sign) => (1.0, 0.0),
            _ if !node.integer => (0.0, most),
            Op::Map(_) if node.args.iter().any(|&arg| !formula.nodes[arg].integer) => (f64::INFINITY, 0.0),
            Op::Map(Map::Add | Map::Sub) => (args().sum(), args().sum()),
            Op::Map(Map::Mul) => (args().product(), most.max(args().product())),
            Op::Map(Map::Square) => (most * most, most * most),
            Op::Contract | Op::Reduce { fold: Fold::Sum, .. } => {
                let total = args().product::<f64>() * formula.terms(id) as f64;
                (total, total)
            }
            _ => (most, most),
        };
        largest[id] = if node.integer { own } else { 0.0 };
        let fits = exact < limit && (largest[id] < limit || !roots.contains(&id));
        ensure!(fits, "its {} works on integers that {} may not hold exactly", role(formula, id), plan.working);
    }
    Ok(())
}

pub(super) fn check_plan(plan: &Plan) -> Result<()> {
    let formula = &plan.formula;
    for (id, _) in formula.ancestry(&formula.roots()) {
        if let Err(cause) = check_node(plan, id) {
            bail!("its {} {cause}", role(formula, id));
        }
    }
    check_integers(plan)
}

pub(super) fn check_formats(program: &Program) -> Result<()> {
    for format in program.formats() {
        ensure!(format >= Format::BFloat16, "it rounds to {format}, and only floats of 16 bits or more are supported");
        let is_direct = format < Format::Float32 && program.plan.working == Format::Float64;
        ensure!(!is_direct, "it rounds float64 straight to {format}");
    }
    Ok(())
}
