//! The plans that are one change away from a plan.

use super::edit::Rewritten;
use super::rewrites;
use crate::Format;
use crate::formula::{Accuracy, Curve, Formula, Id, Map, Op};
use crate::plan::{Narrowing, Order, Plan, Step, Summation};

/// The formats that a kernel may round to between its steps, the likeliest first.
pub(super) fn formats(plan: &Plan) -> Vec<Format> {
    match plan.formula.storage() {
        Format::Float64 => vec![Format::Float32],
        _ if plan.working == Format::Float64 => vec![Format::Float32],
        Format::BFloat16 => vec![Format::BFloat16, Format::Float16],
        _ => vec![Format::Float16, Format::BFloat16],
    }
}

/// Whether an output is wide enough to show the last bits of the arithmetic.
pub(super) fn shows_last_bits(plan: &Plan) -> bool {
    plan.formula.outputs.iter().any(|output| output.dtype.format() >= Some(plan.working))
}

/// Whether every value of a node is -1, 0 or 1.
fn is_sign(formula: &Formula, id: Id) -> bool {
    let node = &formula.nodes[formula.behind_views(id)];
    match node.op {
        Op::Map(map) => map == Map::Sign || map.curve() == Curve::Comparison,
        _ => node.constant().is_some_and(|value| value.abs() == 1.0),
    }
}

/// The nodes where rounding to `format` can change an output.
pub(super) fn points(plan: &Plan, format: Format) -> Vec<Id> {
    let formula = &plan.formula;
    let only_passes_on = |id: Id| match formula.nodes[id].op {
        Op::Map(Map::Mul) => formula.nodes[id].args.iter().any(|&arg| is_sign(formula, arg)),
        Op::Map(map) => map.accuracy() == Accuracy::Exact && matches!(map.curve(), Curve::Linear | Curve::Choice),
        Op::View(_) | Op::Splice { .. } => true,
        _ => false,
    };
    let mut matters = vec![false; formula.nodes.len()];
    formula.outputs.iter().for_each(|output| matters[output.node] |= output.dtype.format() != Some(format));
    for (id, node) in formula.nodes.iter().enumerate().rev() {
        let computes = matters[id] || !only_passes_on(id);
        node.args.iter().for_each(|&arg| matters[arg] |= computes);
    }
    let is_inexact = |id: Id| match formula.nodes[id].op {
        Op::Constant(number) => !format.holds(number.0) && format.round(number.0).is_finite(),
        Op::Input(input) => formula.inputs[input].dtype.format().is_some_and(|own| own > format),
        _ => formula.nodes[id].rounds() && !only_passes_on(id),
    };
    (0..formula.nodes.len()).filter(|&id| matters[id] && is_inexact(id)).collect()
}

pub(super) fn rounded(plan: &Plan, id: Id, format: Format) -> Plan {
    plan.clone().with(id, |step| (step.round, step.fused) = (Some(format), false))
}

/// Plans with one step fewer.
pub(super) fn removals(plan: &Plan) -> Vec<Plan> {
    let without = |&id: &Id| {
        let edits = [
            plan.clone().with(id, |step| step.round = None),
            plan.clone().with(id, |step| step.fused = false),
            plan.clone().with(id, |step| step.sum = None),
            plan.clone().with(id, |step| step.factors = None),
            super::units::without_unit(plan, id),
            plan.clone().with(id, |step| (step.library, step.borrowed) = (None, None)),
            plan.clone().with(id, |step| step.wide = false),
        ];
        edits.into_iter().filter(|edited| edited.steps != plan.steps)
    };
    plan.steps.keys().flat_map(without).collect()
}

/// Plans that round one more node to `format`. Of equals the search takes the first, so named nodes lead.
pub(super) fn roundings(plan: &Plan, format: Format) -> Vec<Plan> {
    let mut points = points(plan, format);
    points.retain(|&id| plan.step(id).round != Some(format));
    points.sort_by_key(|&id| (!plan.formula.labels.contains_key(&id), std::cmp::Reverse(id)));
    points.into_iter().map(|id| rounded(plan, id, format)).collect()
}

/// The products that may go into their addition unrounded.
pub(super) fn fusable(plan: &Plan) -> Vec<Id> {
    let formula = &plan.formula;
    let mut only_added = vec![true; formula.nodes.len()];
    formula.outputs.iter().for_each(|output| only_added[formula.behind_views(output.node)] = false);
    for (id, node) in formula.nodes.iter().enumerate().filter(|(_, node)| !matches!(node.op, Op::View(_))) {
        let adds = matches!(node.op, Op::Map(Map::Add | Map::Sub))
            || (node.is_sum() && matches!(node.op, Op::Reduce { .. }) && plan.step(id).welford.is_none());
        let mut products = node.args.iter().map(|&arg| formula.behind_views(arg));
        // An addition takes one fused product at most.
        let taken = products.clone().any(|id| plan.step(id).fused);
        products.by_ref().for_each(|id| only_added[id] &= adds && !taken);
    }
    let fusable = |&id: &Id| {
        let node = &formula.nodes[id];
        only_added[id]
            && node.rounds()
            && matches!(node.op, Op::Map(Map::Mul | Map::Square))
            && plan.step(id).round.is_none()
    };
    (0..formula.nodes.len()).filter(fusable).filter(|_| plan.working == Format::Float32).collect()
}

/// Plans with those products fused: each alone, and last all at once.
pub(super) fn fusions(plan: &Plan) -> Vec<Plan> {
    let mut plans: Vec<Plan> =
        fusable(plan).into_iter().map(|id| plan.clone().with(id, |step| step.fused = true)).collect();
    if plans.len() > 1 {
        plans.extend(fusions(&plans[0]).pop());
    }
    plans
}

/// The plan without the fusions that a change of form has made impossible.
pub(super) fn with_valid_fusions(plan: Plan) -> Plan {
    let fused: Vec<Id> = plan.steps.iter().filter(|(_, step)| step.fused).map(|(&id, _)| id).collect();
    fused.into_iter().fold(plan, |plan, id| {
        let plain = plan.with(id, |step| step.fused = false);
        if fusable(&plain).contains(&id) { plain.with(id, |step| step.fused = true) } else { plain }
    })
}

/// Plans in which one more step is done in float64, with its constants, as C does beside a `double`.
pub(super) fn widenings(plan: &Plan) -> Vec<Plan> {
    let formula = &plan.formula;
    let mut is_stored = vec![false; formula.nodes.len()];
    let readers = formula.nodes.iter().filter(|node| node.map().is_none()).flat_map(|node| &node.args);
    readers.copied().chain(formula.roots()).for_each(|id| is_stored[id] = true);
    let steps = formula.ancestry(&[formula.outputs[0].node]).filter(|&(id, node)| {
        plan.working == Format::Float32 && node.map().is_some() && node.rounds() && *plan.step(id) == Step::default()
    });
    let mut plans = Vec::new();
    for (id, node) in steps {
        let is_inexact = |arg: &Id| formula.nodes[*arg].constant().is_some_and(|value| !plan.working.holds(value));
        let constants = node.args.iter().copied().filter(is_inexact);
        let exact = constants.fold(plan.clone(), |plan, arg| plan.with(arg, |step| step.wide = true));
        plans.extend((!is_stored[id]).then(|| exact.clone().with(id, |step| step.wide = true)));
        plans.push(exact);
    }
    plans
}

/// The sums that may run in many orders, each with its number of terms.
pub(super) fn sums(plan: &Plan) -> Vec<(Id, usize)> {
    let nodes = &plan.formula.nodes;
    let is_open = |id: Id| plan.step(id).unit.is_none() && plan.step(id).trees.is_none();
    let is_fold = |id: Id| matches!(nodes[id].op, Op::Reduce { .. } | Op::Contract) && nodes[id].is_sum();
    let sums = (0..nodes.len()).filter(|&id| is_fold(id) && nodes[id].rounds() && is_open(id));
    sums.map(|id| (id, plan.formula.terms(id))).collect()
}

/// The usual orders for one sum, or for all sums at once.
pub(super) fn orders(plan: &Plan, sum: Option<Id>, accumulator: Format) -> Vec<Plan> {
    let chosen = |id: Id| sum.is_none_or(|sum| sum == id);
    let (ids, terms): (Vec<Id>, Vec<usize>) = sums(plan).into_iter().filter(|&(id, _)| chosen(id)).unzip();
    let summed = |order| {
        plan.clone().with_each(|_, id| ids.contains(&id), |step| step.sum = Some(Summation { accumulator, order }))
    };
    terms.into_iter().max().map_or(Vec::new(), Order::usual).into_iter().map(summed).collect()
}

/// A rewritten plan with its new nodes left wide, rounded, and rounded with their constants.
fn with_new_nodes_rounded(Rewritten { plan, fresh, result }: Rewritten, format: Format) -> Vec<Plan> {
    let points = points(&plan, format);
    let rounding = |chosen: &dyn Fn(Id) -> bool| {
        let chosen = |_: &Formula, id| fresh.contains(&id) && points.contains(&id) && chosen(id);
        plan.clone().with_each(chosen, |step| step.round = Some(format))
    };
    let inner = |id: Id| id != result && plan.formula.nodes[id].rounds();
    vec![plan.clone(), rounding(&inner), rounding(&|id| id != result), rounding(&|_| true)]
}

/// The changes other than a fusion, rounding one more node to `format`, and the order of a wide sum.
pub(super) fn structural(plan: &Plan, format: Format) -> Vec<Plan> {
    let mut plans = Vec::new();
    plans.extend(formats(plan).into_iter().filter(|&other| other != format).flat_map(|other| roundings(plan, other)));
    plans.extend(rewrites::all(plan).into_iter().flat_map(|rewritten| with_new_nodes_rounded(rewritten, format)));
    plans.extend(rewrites::rounded_for_one_reader(plan, &points(plan, format), format));
    for (id, _) in plan.formula.nodes.iter().enumerate().filter(|(_, node)| node.is_sum() && node.rounds()) {
        let in_turn = [format, plan.working].map(|accumulator| Summation { accumulator, order: Order::Sequential });
        let is_open = plan.step(id).trees.is_none() && plan.step(id).unit.is_none();
        plans.extend(
            in_turn
                .into_iter()
                .filter(|_| is_open)
                .map(|how| plan.clone().with(id, |step| (step.sum, step.round) = (Some(how), None))),
        );
        let narrowings = [Narrowing::Round(Format::Tf32), Narrowing::Truncate(Format::Tf32), Narrowing::Round(format)];
        let narrowings = narrowings.into_iter().filter(|_| plan.formula.nodes[id].op == Op::Contract);
        plans.extend(narrowings.map(|narrowing| plan.clone().with(id, |step| step.factors = Some(narrowing))));
    }
    if plan.working == Format::Float32 && plan.formula.storage() == Format::Float32 && plan.steps.is_empty() {
        let mut wider = plan.clone();
        wider.working = Format::Float64;
        plans.push(wider);
    }
    plans
}
