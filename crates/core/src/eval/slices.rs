//! Cuts a result into equal slices along its leading axes, and finds what each slice depends on.

use super::demand::{Demand, read};
use crate::formula::{Formula, Id};

pub(crate) struct Slices {
    /// For each node, whether a slice of the result reads no more than the same slice of the node.
    own: Vec<bool>,
    /// For each node, whether all slices read the same elements of it, or none.
    shared: Vec<bool>,
    /// For each node, whether some step of one slice reads other elements of it than that of another slice.
    differs_by_slice: Vec<bool>,
}

impl Slices {
    /// The numbers of slices that the leading axes of a shape give, the largest first.
    pub fn counts(shape: &[usize]) -> Vec<usize> {
        let mut counts: Vec<usize> = (1..=shape.len()).rev().map(|axes| shape[..axes].iter().product()).collect();
        counts.retain(|&count| count > 1);
        counts.dedup();
        counts
    }

    /// None if the result does not have so many. It checks the first, the last and a few slices between.
    pub fn of(formula: &Formula, root: Id, count: usize) -> Option<Self> {
        let len =
            |id: Id| Some(formula.nodes[id].count()).filter(|all| *all > 0 && all % count == 0).map(|all| all / count);
        let (size, tried) = (len(root)?, [0, 1, count / 2, (count / 2 + 1).min(count - 1), count - 1]);
        let demands = tried.map(|nth| Demand::window(formula, root, nth * size..(nth + 1) * size).0);
        let is_shared = |id: Id| demands.iter().all(|demand| demand[id] == demands[0][id]);
        let is_own = |id: Id| {
            let keeps_to = |size: usize| {
                let mut reads = demands.iter().map(|demand| &demand[id]).zip(tried);
                reads.all(|(read, nth)| read.is_empty() || (read.start >= nth * size && read.end <= (nth + 1) * size))
            };
            !is_shared(id) && len(id).is_some_and(keeps_to)
        };
        let (ids, mut differs_by_slice) = (|| 0..formula.nodes.len(), vec![false; formula.nodes.len()]);
        for (id, node) in formula.nodes.iter().enumerate().rev() {
            for (nth, &arg) in node.args.iter().enumerate() {
                let reads = demands
                    .each_ref()
                    .map(|own| (!own[id].is_empty()).then(|| read(node, &own[id], nth, &formula.nodes[arg])));
                differs_by_slice[arg] |=
                    (differs_by_slice[id] && is_shared(id)) || reads.iter().any(|own| *own != reads[0]);
            }
        }
        Some(Self { own: ids().map(is_own).collect(), shared: ids().map(is_shared).collect(), differs_by_slice })
    }

    pub fn is_own(&self, id: Id) -> bool {
        self.own[id]
    }

    pub fn is_shared(&self, id: Id) -> bool {
        self.shared[id]
    }

    /// Being shared is not enough: every slice counts all of a loss's targets, but also reads its own.
    pub fn is_same_in_all_slices(&self, id: Id) -> bool {
        self.shared[id] && !self.differs_by_slice[id]
    }
}
