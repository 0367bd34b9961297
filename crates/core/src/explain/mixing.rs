//! Plans between two others. Their nodes are paired by their true values. What lies between a pair and the pairs below
//! it can be taken from either plan, so any set of such swaps is a plan too.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::evidence::{Trial, equal_share};
use super::values::{Values, are_equal, true_values};
use crate::formula::names::known_as;
use crate::formula::{Builder, Formula, Id, Node, Op};
use crate::numbers::random::Key;
use crate::plan::Plan;
use crate::{Result, Tensor};

/// The element operations of one measurement.
const WORK: usize = 1 << 22;

/// The search keeps no step that moves fewer bits than this leaves.
const MIN_HIDDEN: f64 = 0.999;

/// A node of the first plan, and the nodes of the second that can take its place.
pub(super) struct Swap {
    pub old: Id,
    /// In order, so the last has the value of `old`.
    pub new: BTreeSet<Id>,
    /// The other nodes that those read, each with its partner in the first plan.
    pub partners: HashMap<Id, Id>,
}

/// Seeded normal values, or their sizes if the plan needs positive ones.
fn made_up_inputs(plan: &Plan) -> Vec<Tensor> {
    let drawn = |change: fn(f64) -> f64| -> Vec<Tensor> {
        let inputs = plan.formula.inputs.iter().zip(0..);
        let tensors = inputs.map(|(input, nth)| {
            let value = |at| if input.dtype.is_float() { change(Key::new(nth).normal(at as u64)) } else { 0.0 };
            let fill = |start, values: &mut [f64]| (start..).zip(values).for_each(|(at, own)| *own = value(at));
            Tensor::from_blocks(input.dtype, &input.shape, fill)
        });
        tensors.collect()
    };
    let signed = drawn(|x| x);
    let is_defined = values_of(plan, &signed).values().flatten().all(|value| !value.is_nan());
    if is_defined { signed } else { drawn(f64::abs) }
}

/// The values of the nodes that can be paired. A fused or wide one is part of the step that reads it.
pub(super) fn values_of(plan: &Plan, inputs: &[Tensor]) -> BTreeMap<Id, Values> {
    let nodes = plan.formula.ancestry(&plan.formula.roots()).filter(|&(id, node)| {
        let is_own = !matches!(node.op, Op::View(_) | Op::Constant(_)) && !plan.step(id).fused && !plan.step(id).wide;
        is_own && (!node.integer || matches!(node.op, Op::Input(_))) && node.count() > 0
    });
    let ids: Vec<Id> = nodes.map(|(id, _)| id).collect();
    let values = true_values(plan, plan.formula.clone(), inputs, &ids);
    ids.into_iter().zip(values.unwrap_or_default()).collect()
}

fn swaps(first: &Plan, second: &Plan, inputs: &[Tensor]) -> Vec<Swap> {
    let ([old_values, new_values], formula) = ([first, second].map(|plan| values_of(plan, inputs)), &first.formula);
    let roots = |plan: &Plan| plan.formula.roots().into_iter().map(|id| plan.formula.behind_reshapes(id)).collect();
    let [old_roots, new_roots]: [Vec<Id>; 2] = [first, second].map(roots);
    let mut paired: BTreeMap<Id, Id> = old_roots.iter().copied().zip(new_roots).rev().collect();
    let mut swaps = Vec::new();
    // Partners come before their readers, so no set of swaps makes a circle.
    for old in (0..formula.nodes.len()).rev() {
        let Some(&root) = paired.get(&old) else { continue };
        let (below, mut pending) = (formula.needed(&[old]), second.formula.nodes[root].args.clone());
        let mut swap = Swap { old, new: [root].into(), partners: HashMap::new() };
        while let Some(id) = pending.pop() {
            let node = &second.formula.nodes[id];
            let fits = |&(&other, values): &(&Id, &Values)| {
                let is_at_hand = below[other] || old_roots.contains(&other) || known_as(formula, other).is_some();
                let is_equal = match node.op {
                    Op::Input(_) => formula.nodes[other].op == node.op,
                    _ => {
                        !formula.nodes[other].args.is_empty()
                            && new_values.get(&id).is_some_and(|own| are_equal(own, values))
                    }
                };
                let is_free = paired.get(&other).is_none_or(|&own| own == id);
                is_at_hand && is_equal && is_free && formula.nodes[other].count() == node.count()
            };
            let partners = old_values.range(..old).filter(fits).map(|(&other, _)| other);
            match partners
                .max_by_key(|other| (paired.contains_key(other), below[*other], formula.nodes[*other].op == node.op))
            {
                Some(partner) => drop((paired.insert(partner, id), swap.partners.insert(id, partner))),
                None if swap.new.insert(id) => pending.extend(&node.args),
                None => {}
            }
        }
        swaps.push(swap);
    }
    swaps.reverse();
    swaps
}

pub(super) struct Comparison<'a> {
    pub first: &'a Plan,
    pub second: &'a Plan,
    pub swaps: Vec<Swap>,
    /// With the outputs of the second plan.
    trial: Trial,
    /// With those of the first.
    own: Trial,
}

/// The first plan with some swaps, and where its own nodes and those of the second plan have gone.
pub(super) struct Mixed {
    pub plan: Plan,
    pub old: Vec<Id>,
    pub new: BTreeMap<(usize, Id), Id>,
}

impl<'a> Comparison<'a> {
    /// The plans must have inputs and outputs of the same shapes.
    pub fn new(first: &'a Plan, second: &'a Plan) -> Result<Self> {
        let inputs = made_up_inputs(first);
        let (swaps, outputs) = (swaps(first, second, &inputs), second.run(&inputs)?);
        let own = Trial { outputs: first.run(&inputs)?, inputs: inputs.clone() };
        Ok(Self { first, second, swaps, trial: Trial { inputs, outputs }, own })
    }

    /// The number after the last swap stands for the working format.
    pub fn mixed(&self, chosen: &[usize]) -> Result<Mixed> {
        let (first, second) = (self.first, self.second);
        let mut plan = first.clone();
        plan.working = if chosen.contains(&self.swaps.len()) { second.working } else { first.working };
        plan.formula = Formula { nodes: Vec::new(), labels: BTreeMap::new(), ..first.formula.clone() };
        plan.steps.clear();
        let (mut old, mut new) = (Vec::new(), BTreeMap::new());
        let add = |plan: &mut Plan, from: &Plan, id: Id, args: Vec<Id>| {
            plan.steps.extend(from.steps.get(&id).map(|step| (plan.formula.nodes.len(), step.clone())));
            plan.formula.nodes.push(Node { args, ..from.formula.nodes[id].clone() });
            plan.formula.nodes.len() - 1
        };
        let reshaped = |plan: &mut Plan, id: Id, shape: &[usize]| {
            let f = Builder::from(std::mem::take(&mut plan.formula));
            let id = f.reshape(id, shape);
            plan.formula = f.into_formula();
            id
        };
        for (id, node) in first.formula.nodes.iter().enumerate() {
            let Some(&nth) = chosen.iter().find(|&&nth| self.swaps.get(nth).is_some_and(|swap| swap.old == id)) else {
                old.push(add(&mut plan, first, id, node.args.iter().map(|&arg| old[arg]).collect()));
                continue;
            };
            let mut last = 0;
            for &own in &self.swaps[nth].new {
                let moved = |&arg: &Id| match new.get(&(nth, arg)) {
                    Some(&known) => Ok(known),
                    None => reshaped(&mut plan, old[self.swaps[nth].partners[&arg]], &second.formula.nodes[arg].shape),
                };
                let args = second.formula.nodes[own].args.iter().map(moved).collect::<Result<_>>()?;
                last = add(&mut plan, second, own, args);
                new.insert((nth, own), last);
            }
            old.push(reshaped(&mut plan, last, &node.shape)?);
        }
        plan.formula.outputs.iter_mut().for_each(|output| output.node = old[output.node]);
        Ok(Mixed { plan, old, new })
    }

    /// Whether the first plan has nearly the same bits with this swap alone. Its kernel may then have the swap already.
    pub fn is_hidden(&self, nth: usize) -> Result<bool> {
        Ok(equal_share(&self.mixed(&[nth])?.plan, std::slice::from_ref(&self.own), 0.0, WORK)? >= MIN_HIDDEN)
    }

    pub fn share(&self, chosen: &[usize]) -> Result<f64> {
        equal_share(&self.mixed(chosen)?.plan, std::slice::from_ref(&self.trial), 0.0, WORK)
    }
}
