//! Which elements a node reads, for those who probe and rewrite a formula.

use super::{Builder, Formula, Id, Op};

impl Formula {
    /// How many terms each sum of node `id` has, a bias aside. Zero if that varies, or if it is no fold.
    pub(crate) fn terms(&self, id: Id) -> usize {
        let node = &self.nodes[id];
        match node.op {
            Op::Contract => self.nodes[node.args[0]].shape[2],
            Op::Reduce { axis, .. } | Op::Scan { axis, .. } => self.nodes[node.args[0]].shape[axis],
            _ => 0,
        }
    }

    /// The node behind any views, and the element of it that is element `index` of `id`.
    pub(crate) fn source_of(&self, mut id: Id, mut index: usize) -> (Id, usize) {
        while let Op::View(layout) = &self.nodes[id].op {
            (id, index) = (self.nodes[id].args[0], layout.position(index));
        }
        (id, index)
    }
}

impl Builder {
    /// Looks at the formula as it stands.
    pub(crate) fn read<T>(&self, look: impl FnOnce(&Formula) -> T) -> T {
        look(&self.formula.borrow())
    }
}
