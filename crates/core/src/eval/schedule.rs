//! Decides which nodes are stored, and when each can be dropped.

use std::collections::HashSet;

use super::Demand;
use crate::formula::{Formula, Id, Op};

pub(crate) struct Stage {
    pub node: Id,
    /// Stored nodes that nothing reads after this one.
    pub frees: Vec<Id>,
}

pub(crate) struct Schedule {
    pub stages: Vec<Stage>,
    /// The most elements stored at once.
    pub peak: usize,
    /// Roughly the number of element operations.
    pub work: usize,
}

/// A fused node is stored to save work only up to this many elements.
const MAX_STORED_FUSED_ELEMENTS: usize = 1 << 24;

/// Fused operations per element beyond which a shared node is stored, not recomputed.
const LONG_CHAIN: usize = 48;

/// A chain that several sums read is stored from this length on, if it is small enough to stay in the caches.
const SHARED_CHAIN: usize = 3;
const CACHED: usize = 1 << 21;

/// Storing a node takes as long as so many element operations.
const STORING_WORK: usize = 1 << 13;

/// A splice of more parts than this is assembled once. Reading it would visit each part for each block.
pub(super) const MAX_FUSED_PARTS: usize = 16;

/// A splice reads each part anew, so splices of splices multiply. A node that is read through more is stored.
const MAX_SPLICES: usize = 256;

/// For each node, whether its users would compute it in several passes.
fn read_in_several_passes(formula: &Formula, roots: &[Id]) -> Vec<bool> {
    let (mut passes, mut several) = (vec![None; formula.nodes.len()], vec![false; formula.nodes.len()]);
    roots.iter().for_each(|&root| passes[root] = Some(root));
    for (id, node) in formula.nodes.iter().enumerate().rev() {
        let Some(users_pass) = passes[id] else { continue };
        // A view is never stored for this reason, so its passes count for its argument.
        let is_view = matches!(node.op, Op::View(_));
        let pass = if node.is_fused() && !several[id] { users_pass } else { id };
        for &arg in &node.args {
            several[arg] |= *passes[arg].get_or_insert(pass) != pass || (is_view && several[id]);
        }
    }
    several
}

impl Schedule {
    pub fn new(formula: &Formula, roots: &[Id]) -> Self {
        Self::under(formula, roots, &Demand::whole(formula))
    }

    pub(super) fn under(formula: &Formula, roots: &[Id], demand: &Demand) -> Self {
        let nodes = &formula.nodes;
        let (mut uses, mut reread) = (vec![0usize; nodes.len()], vec![false; nodes.len()]);
        for (_, node) in formula.ancestry(roots) {
            for &arg in &node.args {
                uses[arg] += 1;
                let source = formula.behind_views(arg);
                reread[source] |=
                    matches!(node.op, Op::View(_) | Op::Splice { .. }) && node.count() >= 2 * nodes[source].count();
            }
        }
        let several = read_in_several_passes(formula, roots);
        let [mut chain, mut splices] = [0, 1].map(|_| vec![0usize; nodes.len()]);
        let mut stored = Vec::new();
        let mut work = 0usize;
        for (id, node) in formula.ancestry(roots) {
            let fused = node.is_fused();
            let own = usize::from(matches!(node.op, Op::Map(_) | Op::Gather { .. }));
            chain[id] = node.args.iter().fold(own, |total, &arg| total.saturating_add(chain[arg]));
            let own_splices = usize::from(matches!(node.op, Op::Splice { .. }));
            splices[id] = node.args.iter().fold(own_splices, |total, &arg| total.saturating_add(splices[arg]));
            let is_shared = several[id]
                && own > 0
                && chain[id] >= SHARED_CHAIN
                && (STORING_WORK / chain[id]..=CACHED).contains(&demand.0[id].len());
            let saves_work = is_shared
                || node.args.len() > MAX_FUSED_PARTS
                || splices[id] > MAX_SPLICES
                || (reread[id] && chain[id] > 0)
                || (uses[id] > 1 && chain[id] > LONG_CHAIN)
                || chain[id] > 8 * LONG_CHAIN;
            if if fused { saves_work && demand.0[id].len() <= MAX_STORED_FUSED_ELEMENTS } else { !node.args.is_empty() }
            {
                stored.push(id);
                (chain[id], splices[id]) = (0, 0);
            }
            let per_element = match node.op {
                Op::Contract => 1 + nodes[node.args[0]].shape[2] / 16,
                Op::Factorize(_) => 8 * nodes[node.args[0]].shape[1],
                _ => own,
            };
            let read = if fused { 0 } else { node.args.iter().map(|&arg| nodes[arg].count()).sum() };
            work = work.saturating_add(node.count().saturating_mul(per_element)).saturating_add(read);
        }

        // A fused node is read for as long as its last reader is.
        let mut last_read = vec![0; nodes.len()];
        roots.iter().for_each(|&root| last_read[root] = Id::MAX);
        for id in (0..nodes.len()).rev().filter(|&id| uses[id] > 0 || roots.contains(&id)) {
            let until = if stored.binary_search(&id).is_ok() { id } else { last_read[id] };
            nodes[id].args.iter().for_each(|&arg| last_read[arg] = last_read[arg].max(until));
        }
        let mut stages: Vec<Stage> = stored.iter().map(|&node| Stage { node, frees: Vec::new() }).collect();
        for &id in &stored {
            if let Ok(stage) = stored.binary_search(&last_read[id]) {
                stages[stage].frees.push(id);
            }
        }
        Self { peak: peak(&stages, |id| nodes[id].count()), stages, work }
    }

    /// The stored nodes that are never freed, since the roots are read from them.
    pub(super) fn kept(&self) -> Vec<Id> {
        let freed: HashSet<Id> = self.stages.iter().flat_map(|stage| stage.frees.iter().copied()).collect();
        self.stages.iter().map(|stage| stage.node).filter(|id| !freed.contains(id)).collect()
    }

    /// The most elements stored at once under a demand.
    pub fn peak_of(&self, demand: &Demand) -> usize {
        peak(&self.stages, |id| demand.0[id].len())
    }
}

fn peak(stages: &[Stage], size: impl Fn(Id) -> usize) -> usize {
    let (mut live, mut peak) = (0usize, 0);
    for stage in stages {
        live = live.saturating_add(size(stage.node));
        peak = peak.max(live);
        live = stage.frees.iter().fold(live, |live, &id| live.saturating_sub(size(id)));
    }
    peak
}
