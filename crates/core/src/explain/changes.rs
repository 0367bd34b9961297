//! The changes that turn one plan into another, each as an expression before and after.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use super::code::code;
use super::mixing::{Comparison, Mixed, Swap, values_of};
use super::values::are_equal;
use super::words::{ATOM, Names, Term, lines};
use super::{A_MATCH, libraries, omissions, percent};
use crate::formula::names::{known_as, role};
use crate::formula::{Formula, Id, Origin};
use crate::plan::Plan;
use crate::{Result, Tensor, ensure};

/// With more changes than this, each is measured alone to order them.
const MAX_REMEASURED: usize = 16;

/// An expression with more letters is mentioned by its name, and a new one with more operations gets a name.
const MAX_INLINED: usize = 100;
const MAX_OPERATIONS: usize = 10;

pub struct Change {
    /// The step of the first plan that it is in.
    pub step: String,
    pub before: String,
    pub after: String,
    /// The new names that `after` uses, as `name = expression`.
    pub definitions: Vec<String>,
    /// The share of the second plan's bits without this change, and with it. Both have the changes before it.
    pub shares: [f64; 2],
    /// It does not show in the first kernel's bits, so that kernel may have it already.
    pub is_uncertain: bool,
    /// The line of the first kernel, as "file.py:42".
    pub source: Option<String>,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "in {}", self.step)?;
        self.source.iter().try_for_each(|source| write!(f, " ({source})"))?;
        write!(f, ", change `{}` to `{}`", self.before, self.after)?;
        self.definitions.iter().try_for_each(|definition| write!(f, ", with `{definition}`"))?;
        write!(f, ": equal bits go from {}% to {}%", percent(self.shares[0]), percent(self.shares[1]))?;
        f.write_str(if self.is_uncertain {
            ", unless the kernel has this already, which its bits do not show"
        } else {
            ""
        })
    }
}

/// The names of nodes of the first plan, and of those that each swap brings.
struct Mentions {
    old: BTreeMap<Id, String>,
    new: BTreeMap<(usize, Id), String>,
}

impl Comparison<'_> {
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

    /// The names of the nodes that swaps bring: sums, named steps, and the parts of long expressions.
    fn new_names(&self, chosen: &[usize], old: &BTreeMap<Id, String>) -> BTreeMap<(usize, Id), String> {
        let (theirs, mut names) = (&self.second.formula, BTreeMap::new());
        let mut taken =
            Names(theirs.inputs.iter().map(|input| input.name.clone()).chain(old.values().cloned()).collect());
        for (nth, swap) in self.swaps.iter().enumerate().filter(|(nth, _)| chosen.contains(nth)) {
            let mut sizes = HashMap::new();
            for &id in swap.new.iter().take(swap.new.len() - 1) {
                let node = &theirs.nodes[id];
                let size = usize::from(node.map().is_some())
                    + node.args.iter().filter_map(|arg| sizes.get(arg)).sum::<usize>();
                let is_stored =
                    !node.args.is_empty() && !node.integer && (!node.is_fused() || theirs.labels.contains_key(&id));
                if (is_stored || (node.map().is_some() && size > MAX_OPERATIONS)) && !self.second.step(id).fused {
                    names.insert((nth, id), taken.unique(&format!("new_{}", role(theirs, id).replace(' ', "_"))));
                } else {
                    sizes.insert(id, size);
                }
            }
        }
        names
    }

    /// The expression of the node that swap `nth` replaces, and the definitions of the names that it brings.
    fn text(&self, chosen: &[usize], nth: usize, names: &Mentions) -> Result<(String, Vec<String>)> {
        let Mixed { plan, old, new } = self.mixed(chosen)?;
        let behind = |id: Id| plan.formula.behind_reshapes(id);
        let brought = names.new.iter().filter_map(|(key, name)| Some((*new.get(key)?, (name, key.0 == nth))));
        let known = names.old.iter().rev().map(|(&id, name)| (behind(old[id]), (name, false)));
        let known: HashMap<Id, (&String, bool)> = known.chain(brought).collect();
        let (root, mut terms, mut definitions) = (behind(old[self.swaps[nth].old]), Vec::<Term>::new(), Vec::new());
        for id in 0..root {
            let (term, name) = (code(&plan, id, &terms), known.get(&id));
            definitions.extend(name.filter(|own| own.1).map(|(name, _)| format!("{name} = {}", term.0)));
            terms.push(name.map_or(term, |(name, _)| Term((*name).clone(), ATOM)));
        }
        Ok((code(&plan, root, &terms).0, definitions))
    }

    /// The swaps without which some bit differs.
    fn needed(&self, names: &Mentions) -> Result<Vec<usize>> {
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

    fn change(&self, done: &[usize], nth: usize, names: &Mentions) -> Result<Change> {
        let (next, formula) = ([done, &[nth]].concat(), &self.first.formula);
        let shares = [self.share(done)?, self.share(&next)?];
        let is_uncertain = self.is_hidden(nth)?;
        let Some(&Swap { old, .. }) = self.swaps.get(nth) else {
            let [before, after] = [self.first, self.second].map(|plan| format!("arithmetic in {}", plan.working));
            return Ok(Change {
                step: "every step".into(),
                before,
                after,
                definitions: Vec::new(),
                shares,
                is_uncertain,
                source: None,
            });
        };
        let step = names
            .old
            .range(formula.behind_views(old)..)
            .find(|(id, _)| formula.needed(&[**id])[formula.behind_views(old)]);
        let ((before, _), (after, definitions)) = (self.text(done, nth, names)?, self.text(&next, nth, names)?);
        let step = step.map_or_else(|| role(formula, old), |(_, name)| name.clone());
        Ok(Change {
            step,
            before,
            after,
            definitions,
            shares,
            is_uncertain,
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
    let comparison = Comparison::new(first, second)?;
    let old = comparison.names();
    let mut names = Mentions { new: comparison.new_names(&Vec::from_iter(0..comparison.swaps.len()), &old), old };
    let (mut left, mut done, mut changes) = (comparison.needed(&names)?, Vec::new(), Vec::new());
    names.new = comparison.new_names(&left, &names.old);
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
        let cause = cause.replace('\n', "; ");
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
