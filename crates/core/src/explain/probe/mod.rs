//! Recovers the trees of a kernel's sums by calling it on inputs made for that.
//!
//! `site` finds how to set a sum's terms and read its result, `calls` packs many probes into each call,
//! `questions` turns probes into facts about the tree, and `recover` builds the tree from those. Where that
//! would take too many calls, `regular` relies on the tree repeating itself.

mod calls;
mod questions;
mod recover;
mod regular;
mod site;

use std::collections::HashMap;
use std::sync::Arc;

use super::moves;
use crate::formula::{Id, Op};
use crate::plan::Plan;
use crate::plan::tree::{Tree, Trees};
use crate::{Format, Tensor};
use calls::{Calls, Carriers, Failure};
use questions::Questions;
use site::Site;

/// The element operations that all probes may cost, the kernel's own included: some seconds.
const WORK_LIMIT: usize = 1 << 33;

/// Beyond this, asking about each term takes seconds.
const MANY_CALLS: usize = 4096;

/// A kernel with more orders than this for one sum has no fixed order.
const MAX_TREES: usize = 32;

/// Runs the kernel, and gives the outputs that the plan has.
pub(super) type Kernel<'a> = dyn FnMut(&[Tensor]) -> Option<Vec<Tensor>> + 'a;

pub(super) struct Probed {
    /// With the trees that were recovered.
    pub plan: Plan,
    /// The sums that were too long for it.
    pub too_long: Vec<Id>,
}

pub(super) fn probed(start: &Plan, inputs: &[Tensor], kernel: &mut Kernel) -> Probed {
    let (mut found, mut work) = (Probed { plan: start.clone(), too_long: Vec::new() }, WORK_LIMIT);
    for (id, _) in moves::sums(start).into_iter().filter(|&(_, terms)| terms > 2) {
        let Some(site) = Site::of(start, id, inputs) else { continue };
        let product = start.formula.behind_views(start.formula.nodes[id].args[0]);
        let may_fuse =
            site.multiplies && (start.formula.nodes[id].op == Op::Contract || moves::fusable(start).contains(&product));
        match trees(&mut Calls::new(&site, kernel, &mut work), may_fuse) {
            Ok(trees) => {
                found.plan = found.plan.with(id, |step| step.trees = Some(Arc::new(trees)));
                if may_fuse && start.formula.nodes[id].op != Op::Contract && start.working == Format::Float32 {
                    found.plan = found.plan.with(product, |step| step.fused = true);
                }
            }
            Err(Failure::TooLong) => found.too_long.push(id),
            Err(Failure::NoTree) => {}
        }
    }
    found
}

fn trees(calls: &mut Calls, may_fuse: bool) -> Result<Trees, Failure> {
    let site = calls.site;
    // Most kernels without a tree fail here, after a call or two.
    let everywhere = Carriers::of(site, &site.open_lines());
    Questions::new(calls, everywhere)?.sizes(&[(0, vec![1, 2])])?;

    let (mut trees, mut chosen) = (Vec::<Tree>::new(), vec![None; site.lines]);
    for class in classes(calls)? {
        let mut questions = Questions::new(calls, Carriers::of(site, &class))?;
        let calls = questions.calls_for_all();
        let is_long = site.is_plain() && calls.is_none_or(|calls| calls > MANY_CALLS);
        let tree = match is_long.then(|| regular::tree(&mut questions, may_fuse)) {
            Some(Ok(tree)) => tree,
            _ if calls.is_some() => recover::tree(&mut questions, site.terms, may_fuse)?,
            Some(Err(failure)) => return Err(failure),
            None => return Err(Failure::TooLong),
        };
        let nth = trees.iter().position(|known| *known == tree).unwrap_or(trees.len());
        trees.extend((nth == trees.len()).then_some(tree));
        class.into_iter().for_each(|line| chosen[line] = Some(nth));
    }
    // Where padding hides some terms, a result takes the tree of the one before it.
    let mut last = chosen.iter().flatten().next().copied().unwrap_or_default();
    let mut filled = |tree: Option<usize>| {
        last = tree.unwrap_or(last);
        last
    };
    Ok(Trees::new(trees, &chosen.into_iter().map(&mut filled).collect::<Vec<_>>()))
}

/// The results that are added alike, the largest class first: given the same terms, they have the same bits.
fn classes(calls: &mut Calls) -> Result<Vec<Vec<usize>>, Failure> {
    let lines = calls.site.open_lines();
    let mut classes: HashMap<u64, Vec<usize>> = HashMap::new();
    for (print, line) in calls.fingerprints(&lines)?.into_iter().zip(lines) {
        classes.entry(print).or_default().push(line);
    }
    let mut classes: Vec<Vec<usize>> = classes.into_values().collect();
    classes.sort_by_key(|class| (std::cmp::Reverse(class.len()), class[0]));
    if classes.len() > MAX_TREES { Err(Failure::NoTree) } else { Ok(classes) }
}
