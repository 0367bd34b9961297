//! What an understated budget leaves out. Leaving out an error can only narrow a budget.

use super::{Budget, Detail, Model};
use crate::formula::{Formula, Id, Node, Op};

/// For each node, whether it has a variance. No error passes through a pointwise function that is about as large as
/// the formula's largest node, nor into a matrix product. In a loose budget an output keeps its own last rounding.
pub(super) fn followed(formula: &Formula, model: Model) -> Vec<bool> {
    let largest = formula.nodes.iter().filter(|node| node.rounds()).map(Node::count).max().unwrap_or(0);
    let [mut is_followed, mut is_last] = [0, 1].map(|_| vec![false; formula.nodes.len()]);
    for root in formula.roots() {
        (is_followed[root], is_last[root]) = (model.loose, true);
    }
    for (id, node) in formula.nodes.iter().enumerate().rev() {
        let is_large = node.is_fused() && 4 * node.count() >= largest;
        // The last sums, and the small steps after them, serve the elements that are looked at in detail.
        is_followed[id] |= is_last[id] && !is_large && !node.args.is_empty();
        let is_cut = node.op == Op::Contract || (is_large && node.rounds());
        for &arg in &node.args {
            let is_summed =
                !node.is_fused() && formula.nodes[arg].is_fused() && 4 * formula.nodes[arg].count() >= largest;
            is_followed[arg] |= is_followed[id] && !is_cut && !is_summed;
            is_last[arg] |= is_last[id] && node.is_fused();
        }
    }
    is_followed
}

impl Budget<'_> {
    /// Whether a sum or a product takes the variances of an argument as they are.
    pub(super) fn inherits(&self, id: Id, arg: Id) -> bool {
        let is_cut = self.model.detail == Detail::Understated && self.formula.nodes[id].op == Op::Contract;
        self.inexact[arg] && !is_cut
    }

    /// The last roundings of the arguments that it does not take so, per unit of a term's square.
    pub(super) fn rounding_of_terms(&self, id: Id) -> f64 {
        let left_out = self.formula.nodes[id].args.iter().filter(|&&arg| !self.inherits(id, arg));
        let last_rounding = |&arg: &Id| {
            let traits = self.traits[self.formula.behind_views(arg)];
            if traits.always_rounds && self.model.detail == Detail::Understated {
                traits.rounding.relative
            } else {
                0.0
            }
        };
        left_out.map(last_rounding).sum()
    }
}
