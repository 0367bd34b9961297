//! The changes to a plan that go with trees: a sum that no probe reaches may share another's tree, a bias may
//! start one, and a variance may follow one by Welford's update.

use std::sync::Arc;

use super::edit::Edit;
use super::{moves, units};
use crate::Format;
use crate::formula::forms;
use crate::formula::{Id, Map, Op};
use crate::plan::tree::{Run, Tree, Trees};
use crate::plan::welford::{Correction, Moment, Style, Welford, cascade};
use crate::plan::{Finish, Order, Plan, Step, Summation};

/// Building the tree of every usual order takes too long beyond so many terms.
const LONGEST_COMPARED: usize = 1 << 14;

fn probed(plan: &Plan) -> impl Iterator<Item = (Id, &Arc<Trees>)> {
    plan.steps
        .iter()
        .filter(|(_, step)| step.welford.is_none())
        .filter_map(|(&id, step)| Some((id, step.trees.as_ref()?)))
}

/// Plans in which an open sum follows the trees of another of its length, with its products fused or not.
pub(super) fn shared(plan: &Plan) -> Vec<Plan> {
    let mut plans = Vec::new();
    for (id, terms) in moves::sums(plan) {
        for (_, trees) in probed(plan).filter(|&(other, _)| plan.formula.terms(other) == terms) {
            let sharing = plan.clone().with(id, |step| (step.trees, step.sum) = (Some(trees.clone()), None));
            let product = plan.formula.behind_views(plan.formula.nodes[id].args[0]);
            let fused = moves::fusable(plan)
                .contains(&product)
                .then(|| sharing.clone().with(product, |step| step.fused = true));
            plans.extend([sharing].into_iter().chain(fused));
        }
    }
    plans
}

/// The same additions, with a total that starts from a bias meeting first its first term, or else its first block.
fn regrouped(tree: &Tree, meets_a_term: bool) -> Tree {
    let mut runs = tree.0.clone();
    let leading = runs.iter().take_while(|run| run.of.as_ref().is_none_or(|inner| inner.terms() == 1)).count();
    match (meets_a_term, runs[0].clone()) {
        (true, first @ Run { of: Some(_), .. }) if leading == 0 => {
            let rest = (first.count > 1).then(|| Run {
                at: first.at.wrapping_add_signed(first.step),
                count: first.count - 1,
                ..first.clone()
            });
            let opened = first
                .of
                .iter()
                .flat_map(|inner| regrouped(inner, true).0)
                .map(|run| Run { at: run.at + first.at, ..run });
            runs.splice(..1, opened.chain(rest));
        }
        (false, _) if leading > 0 => {
            let block = Tree(runs.drain(..leading).collect());
            runs.insert(0, Run { at: 0, count: 1, step: 1, of: Some(block) });
        }
        _ => {}
    }
    Tree(runs)
}

/// Plans in which the trees of a matrix product start from its bias.
pub(super) fn started_from_bias(plan: &Plan) -> Vec<Plan> {
    let mut plans = Vec::new();
    for (id, trees) in probed(plan).filter(|&(id, _)| plan.formula.nodes[id].op == Op::Contract) {
        let Some((started, id)) = units::with_bias_inside(plan, id) else { continue };
        for meets_a_term in [true, false] {
            let trees = Trees {
                trees: trees.trees.iter().map(|tree| regrouped(tree, meets_a_term)).collect(),
                ..(**trees).clone()
            };
            plans.push(started.clone().with(id, |step| step.trees = Some(Arc::new(trees))));
        }
    }
    plans
}

/// The plan with a usual order in place of each tree that is one.
pub(super) fn plainest(mut plan: Plan) -> Plan {
    for (id, trees) in probed(&plan.clone()).filter(|(_, trees)| trees.trees.len() == 1) {
        let (terms, tree) = (plan.formula.terms(id), Some(&trees.trees[0]));
        let orders = if terms <= LONGEST_COMPARED { Order::usual(terms) } else { vec![Order::Sequential] };
        let usual = orders.into_iter().find(|&order| Tree::of_order(order, terms).as_ref() == tree);
        // Only a tree fuses float64 products.
        let is_same = plan.working == Format::Float32 || plan.formula.nodes[id].op != Op::Contract;
        if let Some(order) = usual.filter(|_| is_same && plan.formula.nodes[id].args.len() < 3) {
            let sum = Summation { accumulator: plan.step(id).sum.map_or(plan.working, |sum| sum.accumulator), order };
            plan = plan.with(id, |step| (step.sum, step.trees) = (Some(sum), None));
        }
    }
    plan
}

/// The plan in which the squared deviations `id` and their mean are moments of their terms, with these two nodes.
fn with_moments(plan: &Plan, id: Id) -> Option<(Plan, [Id; 2])> {
    let formula = &plan.formula;
    let mean = formula.behind_views(forms::squared_distance(formula, id)?.1[1]);
    let sum = formula.behind_views(formula.args_of(mean, Map::Div).or(formula.args_of(mean, Map::Mul))?[0]);
    let (node, own) = (&formula.nodes[sum], &formula.nodes[id]);
    if node.op != own.op || node.shape != own.shape || formula.terms(sum) != formula.terms(id) {
        return None;
    }
    let marked = |moment| Step { welford: Some(Welford { moment, styles: [SCALAR; 2] }), ..Step::default() };
    let edit = Edit::new(plan);
    let moved = edit.set_step(edit.f.push(node.clone()).ok()?, marked(Moment::Squares));
    let plan = edit.replace(id, moved, None)?.plan;
    // The mean is gone if only the variance read it.
    let find = |plan: &Plan, moment| plan.steps.iter().find(|(_, step)| **step == marked(moment)).map(|(&id, _)| id);
    let squares =
        plan.steps.iter().find(|(_, step)| step.welford == marked(Moment::Squares).welford).map(|(&id, _)| id)?;
    let is_its_sum = |id: Id| id != squares && plan.formula.nodes[id] == plan.formula.nodes[squares];
    let is_mean = |id: &Id| {
        matches!(plan.formula.nodes[*id].op, Op::Map(Map::Div | Map::Mul))
            && is_its_sum(plan.formula.behind_views(plan.formula.nodes[*id].args[0]))
    };
    let Some(mean) = (0..plan.formula.nodes.len()).find(is_mean) else { return Some((plan, [squares; 2])) };
    let edit = Edit::new(&plan);
    let moved = edit.set_step(edit.f.push(plan.formula.nodes[squares].clone()).ok()?, marked(Moment::Mean));
    let rewritten = edit.replace(mean, moved, None)?;
    let nodes = [find(&rewritten.plan, Moment::Squares)?, rewritten.result];
    Some((rewritten.plan, nodes))
}

const SCALAR: Style = Style { reciprocal: false, fused: false, correction: Correction::First };
const VECTOR: Style = Style { reciprocal: true, fused: true, correction: Correction::FromStep };

/// The ways in which kernels lay Welford's update over so many terms.
fn layouts(terms: usize) -> Vec<(Tree, [Style; 2])> {
    let mut layouts = Vec::new();
    for fused in [false, true] {
        layouts.extend([4, 8, 16].map(|lanes| (cascade(terms, lanes, 16), [Style { fused, ..SCALAR }, VECTOR])));
        let counts = (2..=10).map(|level| 1 << level).filter(|&count| count < 2 * terms);
        let lanes =
            counts.flat_map(|count| [Finish::Sequential, Finish::Halving].map(|finish| Order::lanes(count, finish)));
        for tree in [Order::Sequential].into_iter().chain(lanes).filter_map(|order| Tree::of_order(order, terms)) {
            let styles = [false, true].map(|reciprocal| Style { reciprocal, fused, correction: Correction::Last });
            layouts.extend(styles.map(|style| (tree.clone(), [style; 2])));
        }
    }
    layouts
}

/// Plans with a variance and its mean by Welford's update.
pub(super) fn by_welford(plan: &Plan) -> Vec<Plan> {
    let (mut plans, may_show) = (Vec::new(), plan.working == Format::Float32 && moves::shows_last_bits(plan));
    for (id, terms) in moves::sums(plan).into_iter().filter(|&(_, terms)| terms > 1 && may_show) {
        let Some((base, nodes)) = with_moments(plan, id) else { continue };
        for (tree, styles) in layouts(terms) {
            let trees = Arc::new(Trees::new(vec![tree], &[0]));
            let lay = |step: &mut Step| {
                step.trees = Some(trees.clone());
                step.welford.iter_mut().for_each(|welford| welford.styles = styles);
            };
            plans.push(base.clone().with_each(|_, id| nodes.contains(&id), lay));
        }
    }
    plans
}
