//! Orders for a sum that no probe reaches, such as one that follows another sum.

use std::sync::Arc;

use crate::formula::{Formula, Id, Op};
use crate::plan::tree::{Additions, Tree, Trees};
use crate::plan::{Finish, Order, Plan, Summation};

/// Building so many trees takes too long beyond this many terms.
const MAX_TREE_TERMS: usize = 1 << 14;

/// A vector loop with a scalar tail, over each `block` of terms in turn.
#[derive(Clone, Copy)]
struct VectorLoop {
    block: usize,
    lanes: usize,
    /// How the lanes of a block are added up. Without one, each goes straight into the total of all blocks.
    finish: Option<Finish>,
}

impl VectorLoop {
    fn tree(self, terms: usize) -> Option<Tree> {
        let (mut additions, mut total) = (Additions::new(terms), None);
        let mut plus = |a: Option<usize>, b: Option<usize>| a.zip(b).map(|(a, b)| additions.join(a, b)).or(a).or(b);
        for start in (0..terms).step_by(self.block) {
            let (body, end) = (start + self.block / self.lanes * self.lanes, start + self.block);
            let lane = |first| (first..body).step_by(self.lanes).map(Some).fold(None, &mut plus);
            let mut sums: Vec<Option<usize>> = (start..start + self.lanes).map(lane).collect();
            while sums.len() > 1 && matches!(self.finish, Some(Finish::Halving | Finish::Pairwise)) {
                let half = sums.len() / 2;
                let sides =
                    |nth| if self.finish == Some(Finish::Halving) { [nth, nth + half] } else { [2 * nth, 2 * nth + 1] };
                sums = (0..half).map(sides).map(|[a, b]| plus(sums[a], sums[b])).collect();
            }
            let addends = sums.into_iter().chain((body..end).map(Some));
            total = match self.finish {
                None => addends.fold(total, &mut plus),
                Some(_) => {
                    let own = addends.fold(None, &mut plus);
                    plus(total, own)
                }
            };
        }
        total.map(|root| additions.tree(root))
    }
}

/// The sizes of the last axes of an input, which a kernel may sum one at a time, and all the terms.
fn blocks(formula: &Formula, terms: usize) -> Vec<usize> {
    let of_input =
        |shape: &[usize]| (1..shape.len()).map(|axis| shape[axis..].iter().product()).collect::<Vec<usize>>();
    let sizes = formula.inputs.iter().flat_map(|input| of_input(&input.shape));
    let mut sizes: Vec<usize> = sizes.chain([terms]).filter(|&size| size > 4 && terms.is_multiple_of(size)).collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

fn trees(plan: &Plan, terms: usize) -> Vec<Arc<Trees>> {
    let mut loops = Vec::new();
    for block in blocks(&plan.formula, terms).into_iter().filter(|_| terms <= MAX_TREE_TERMS) {
        // The usual orders have the single loops without a tail.
        for lanes in [4, 8, 16, 32].into_iter().filter(|&lanes| lanes <= block && (block < terms || block % lanes > 0))
        {
            let finishes = [None, Some(Finish::Sequential), Some(Finish::Halving), Some(Finish::Pairwise)];
            loops.extend(finishes.map(|finish| VectorLoop { block, lanes, finish }));
        }
    }
    let built = loops.into_iter().filter_map(|own| Some(Trees::new(vec![own.tree(terms)?], &[0])));
    let others = plan
        .steps
        .iter()
        .filter(|(id, step)| step.welford.is_none() && step.trees.is_some() && plan.formula.terms(**id) == terms);
    others.filter_map(|(_, step)| step.trees.as_deref().cloned()).chain(built).map(Arc::new).collect()
}

/// The plans with another order for one sum of the first output, or for all its sums of one length.
/// `probed` has the trees that are known.
pub(super) fn all(plan: &Plan, probed: &[Arc<Trees>]) -> Vec<Plan> {
    let formula = &plan.formula;
    let is_open = |id: Id| {
        let (node, step) = (&formula.nodes[id], plan.step(id));
        let is_probed = step.trees.as_ref().is_some_and(|own| probed.iter().any(|known| Arc::ptr_eq(own, known)));
        matches!(node.op, Op::Reduce { .. }) && node.is_sum() && node.rounds() && step.welford.is_none() && !is_probed
    };
    let sums = formula.ancestry(&[formula.outputs[0].node]).map(|(id, _)| id);
    let mut sums: Vec<Id> = sums.filter(|&id| is_open(id) && formula.terms(id) > 2).collect();
    sums.sort_by_key(|&id| formula.terms(id));
    let mut plans = Vec::new();
    for alike in sums.chunk_by(|&a, &b| formula.terms(a) == formula.terms(b)) {
        let terms = formula.terms(alike[0]);
        let usual =
            Order::usual(terms).into_iter().map(|order| (Some(Summation { accumulator: plan.working, order }), None));
        let ways: Vec<_> = usual.chain(trees(plan, terms).into_iter().map(|trees| (None, Some(trees)))).collect();
        for chosen in (alike.len() > 1).then_some(alike).into_iter().chain(alike.chunks(1)) {
            let summed = |way: &(Option<Summation>, Option<Arc<Trees>>)| {
                plan.clone().with_each(|_, id| chosen.contains(&id), |step| (step.sum, step.trees) = way.clone())
            };
            plans.extend(ways.iter().map(summed));
        }
    }
    plans
}
