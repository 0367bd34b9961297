//! The changes that turn one plan into another, each as an expression before and after.
//!
//! Nodes of the two plans are paired by their true values. What lies between a pair and the pairs below it can be
//! taken from either plan, so any set of changes is a plan too, whose share of equal bits is measured.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use super::code::code;
use super::evidence::{Trial, equal_share};
use super::values::{Values, are_equal, true_values};
use super::words::{ATOM, Names, Term, lines};
use super::{A_MATCH, libraries, omissions, percent};
use crate::formula::names::{known_as, role};
use crate::formula::{Builder, Formula, Id, Node, Op, Origin};
use crate::numbers::random::Key;
use crate::plan::Plan;
use crate::{Result, Tensor, ensure};

/// The element operations of one measurement.
const WORK: usize = 1 << 22;

/// With more changes than this, each is measured alone to order them.
const MAX_REMEASURED: usize = 16;

/// A longer expression is mentioned by its name.
const MAX_INLINED: usize = 60;

pub struct Change {
    /// The step of the first plan that it is in.
    pub step: String,
    pub before: String,
    pub after: String,
    /// The new names that `after` uses, as `name = expression`.
    pub definitions: Vec<String>,
    /// The share of the second plan's bits without this change, and with it. Both have the changes before it.
    pub shares: [f64; 2],
    /// The line of the first kernel, as "file.py:42".
    pub source: Option<String>,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "in {}", self.step)?;
        self.source.iter().try_for_each(|source| write!(f, " ({source})"))?;
        write!(f, ", change `{}` to `{}`", self.before, self.after)?;
        self.definitions.iter().try_for_each(|definition| write!(f, ", with `{definition}`"))?;
        write!(f, ": equal bits go from {}% to {}%", percent(self.shares[0]), percent(self.shares[1]))
    }
}

/// A node of the first plan, and the nodes of the second that can take its place.
struct Swap {
    old: Id,
    /// In order, so the last has the value of `old`.
    new: BTreeSet<Id>,
    /// The other nodes that those read, each with its partner in the first plan.
    partners: HashMap<Id, Id>,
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
fn values_of(plan: &Plan, inputs: &[Tensor]) -> BTreeMap<Id, Values> {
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

struct Comparison<'a> {
    first: &'a Plan,
    second: &'a Plan,
    swaps: Vec<Swap>,
    /// With the outputs of the second plan.
    trial: Trial,
}

/// The first plan with some swaps, and where its own nodes and those of the second plan have gone.
struct Mixed {
    plan: Plan,
    old: Vec<Id>,
    new: BTreeMap<(usize, Id), Id>,
}

impl Comparison<'_> {
    /// The number after the last swap stands for the working format.
    fn mixed(&self, chosen: &[usize]) -> Result<Mixed> {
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

    fn share(&self, chosen: &[usize]) -> Result<f64> {
        equal_share(&self.mixed(chosen)?.plan, std::slice::from_ref(&self.trial), 0.0, WORK)
    }

    /// The names by which a change mentions nodes of the first plan. They are those of its printed steps.
    fn names(&self) -> BTreeMap<Id, String> {
        let (formula, mut names) = (&self.first.formula, BTreeMap::new());
        let mut printed: HashMap<Id, String> =
            lines(self.first).0.into_iter().map(|line| (line.id, line.name.replace(' ', "_"))).collect();
        let mut terms: Vec<Term> = Vec::new();
        for (id, node) in formula.nodes.iter().enumerate() {
            let term = code(self.first, id, &terms);
            let is_output = formula.roots().into_iter().any(|root| formula.behind_views(root) == id);
            let is_stored = !node.args.is_empty() && (!node.is_fused() || known_as(formula, id).is_some());
            let is_named = (is_output || is_stored || term.0.len() > MAX_INLINED) && !self.first.step(id).fused;
            let name = printed.remove(&id).filter(|_| is_named);
            names.extend(name.clone().map(|name| (id, name)));
            terms.push(name.map_or(term, |name| Term(name, ATOM)));
        }
        names
    }

    /// The expression of the node that swap `nth` replaces, and the definitions of the names that it brings.
    fn text(&self, chosen: &[usize], nth: usize, names: &BTreeMap<Id, String>) -> Result<(String, Vec<String>)> {
        let (Mixed { plan, old, new }, theirs) = (self.mixed(chosen)?, &self.second.formula);
        let behind = |id: Id| plan.formula.behind_reshapes(id);
        let known: HashMap<Id, &String> = names.iter().map(|(&id, name)| (behind(old[id]), name)).collect();
        let inputs = plan.formula.inputs.iter().map(|input| input.name.clone());
        let mut taken = Names(inputs.chain(names.values().cloned()).collect());
        let (root, mut terms, mut definitions) = (behind(old[self.swaps[nth].old]), Vec::<Term>::new(), Vec::new());
        for id in 0..root {
            let (term, mut name) = (code(&plan, id, &terms), known.get(&id).map(|name| (*name).clone()));
            let brought = new.iter().find(|(_, moved)| **moved == id).filter(|_| name.is_none());
            if let Some((&(swap, own), _)) = brought.filter(|_| !plan.step(id).fused) {
                let node = &theirs.nodes[own];
                let is_stored = !node.args.is_empty() && (!node.is_fused() || theirs.labels.contains_key(&own));
                if is_stored || (node.map().is_some() && term.0.len() > 2 * MAX_INLINED) {
                    let own = name.insert(taken.unique(&format!("new_{}", role(theirs, own).replace(' ', "_"))));
                    definitions.extend((swap == nth).then(|| format!("{own} = {}", term.0)));
                }
            }
            terms.push(name.map_or(term, |name| Term(name, ATOM)));
        }
        Ok((code(&plan, root, &terms).0, definitions))
    }

    /// The swaps without which some bit differs.
    fn needed(&self, names: &BTreeMap<Id, String>) -> Result<Vec<usize>> {
        let mut chosen = Vec::from_iter((self.first.working != self.second.working).then_some(self.swaps.len()));
        for (nth, swap) in self.swaps.iter().enumerate() {
            // Words leave out part of a large tree.
            let same_trees =
                swap.new.last().is_some_and(|&new| self.second.step(new).trees == self.first.step(swap.old).trees);
            chosen
                .extend((!same_trees || self.text(&[], nth, names)? != self.text(&[nth], nth, names)?).then_some(nth));
        }
        let whole = self.share(&chosen)?;
        for nth in chosen.clone().into_iter().rev() {
            let others: Vec<usize> = chosen.iter().copied().filter(|&other| other != nth).collect();
            if self.share(&others)? >= whole {
                chosen = others;
            }
        }
        Ok(chosen)
    }

    fn change(&self, done: &[usize], nth: usize, names: &BTreeMap<Id, String>) -> Result<Change> {
        let (next, formula) = ([done, &[nth]].concat(), &self.first.formula);
        let shares = [self.share(done)?, self.share(&next)?];
        let Some(&Swap { old, .. }) = self.swaps.get(nth) else {
            let [before, after] = [self.first, self.second].map(|plan| format!("arithmetic in {}", plan.working));
            return Ok(Change {
                step: "every step".into(),
                before,
                after,
                definitions: Vec::new(),
                shares,
                source: None,
            });
        };
        let step =
            names.range(formula.behind_views(old)..).find(|(id, _)| formula.needed(&[**id])[formula.behind_views(old)]);
        let ((before, _), (after, definitions)) = (self.text(done, nth, names)?, self.text(&next, nth, names)?);
        let step = step.map_or_else(|| role(formula, old), |(_, name)| name.clone());
        Ok(Change {
            step,
            before,
            after,
            definitions,
            shares,
            source: formula.origin(old).source.as_deref().map(String::from),
        })
    }
}

/// What to change in `first` to get the bits of `second`. Each is the one that mends most after those before it.
/// Borrowed functions count as correctly rounded.
pub fn changes(first: &Plan, second: &Plan) -> Result<Vec<Change>> {
    let shapes = |plan: &Plan| {
        let outputs = plan.formula.roots().into_iter().map(|root| plan.formula.nodes[root].shape.clone());
        (plan.formula.inputs.iter().map(|input| input.shape.clone()).collect::<Vec<_>>(), outputs.collect::<Vec<_>>())
    };
    ensure!(
        shapes(first) == shapes(second),
        "the plans have other inputs or outputs: explain both kernels on the same call"
    );
    let [first, second] = &[first, second].map(libraries::returned);
    let inputs = made_up_inputs(first);
    let (swaps, outputs) = (swaps(first, second, &inputs), second.run(&inputs)?);
    let comparison = Comparison { first, second, swaps, trial: Trial { inputs, outputs } };
    let names = comparison.names();
    let (mut left, mut done, mut changes) = (comparison.needed(&names)?, Vec::new(), Vec::new());
    while !left.is_empty() {
        if done.is_empty() || left.len() <= MAX_REMEASURED {
            let measured = left.iter().map(|&nth| Ok((comparison.share(&[&done[..], &[nth]].concat())?, nth)));
            let mut measured = measured.collect::<Result<Vec<_>>>()?;
            measured.sort_by(|a, b| b.0.total_cmp(&a.0));
            left = measured.into_iter().map(|(_, nth)| nth).collect();
        }
        changes.push(comparison.change(&done, left[0], &names)?);
        done.push(left.remove(0));
    }
    Ok(changes)
}

fn warnings(plan: &Plan, which: &str) -> Vec<String> {
    let fit = plan.fit.as_ref().filter(|fit| fit.matched < A_MATCH || (fit.matched < 1.0 && fit.library.is_some()));
    let missed = fit.map(|fit| {
        let cause = fit.library.as_ref().map_or("the kernels may differ in other ways too", String::as_str);
        format!("warning: the {which} plan gives only {}% of its kernel's bits; {cause}", percent(fit.matched))
    });
    let borrowed = plan.steps.iter().filter_map(|(&id, step)| {
        let (name, framework) = (plan.formula.nodes[id].map()?.name(), step.borrowed.as_ref()?);
        Some(format!("warning: the {which} plan borrows {name} from {framework}, which no change below includes"))
    });
    let faults = omissions::faults(plan).map(|fault| format!("warning: the {which} plan has {fault}"));
    missed.into_iter().chain(faults).chain(borrowed.collect::<BTreeSet<_>>()).collect()
}

/// The changes in words, after a warning for each plan that does not match its kernel.
pub fn differences(first: &Plan, second: &Plan) -> Vec<String> {
    let lines = match changes(first, second) {
        Ok(changes) => changes.iter().map(Change::to_string).collect(),
        Err(cause) => vec![format!("warning: {cause}")],
    };
    [warnings(first, "first"), warnings(second, "second"), lines].concat()
}

/// The plan with the line of `kernel`, a formula of the same inputs, that computes each of its steps.
pub fn with_source_lines(mut plan: Plan, kernel: &Formula, inputs: &[Tensor]) -> Plan {
    let (ours, theirs) = (values_of(&plan, inputs), values_of(&Plan::accurate(kernel.clone()), inputs));
    let origin = |id: Id| {
        let (node, values) = (&plan.formula.nodes[id], ours.get(&id)?);
        let equal = theirs
            .iter()
            .filter(|(other, own)| kernel.nodes[**other].count() == node.count() && are_equal(values, own));
        let lines: BTreeSet<_> = equal.filter_map(|(&other, _)| kernel.origin(other).source.clone()).collect();
        // No line is better than a guess.
        lines.first().filter(|_| lines.len() == 1).cloned()
    };
    plan.formula.origins =
        (0..plan.formula.nodes.len()).map(|id| Origin { source: origin(id), ..Origin::default() }).collect();
    plan
}
