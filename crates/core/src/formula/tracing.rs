//! Which elements a node reads, for those who probe and rewrite a formula.

use super::{Builder, Formula, Id, Map, Op};
use crate::tensor::layout::Layout;

/// A way from a node to one that it reads, through pointwise functions and views.
#[derive(Default)]
pub(crate) struct Route<'a> {
    layouts: Vec<&'a Layout>,
    pub maps: Vec<Map>,
}

impl Route<'_> {
    /// The element at its end that element `index` at its start reads.
    pub fn position(&self, index: usize) -> usize {
        self.layouts.iter().fold(index, |index, layout| layout.position(index))
    }
}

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

    /// The most sums in a row on the way to a node.
    pub(crate) fn depth(&self, root: Id) -> usize {
        let mut depths = vec![0; root + 1];
        for (id, node) in self.nodes[..=root].iter().enumerate() {
            let own = usize::from(node.is_sum() && node.rounds());
            depths[id] = own + node.args.iter().map(|&arg| depths[arg]).max().unwrap_or(0);
        }
        depths[root]
    }

    /// The first route from one node to an earlier one, if there is any.
    pub(crate) fn route(&self, from: Id, to: Id) -> Option<Route<'_>> {
        let mut leads = vec![false; self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate().skip(to) {
            let passes = matches!(node.op, Op::Map(_) | Op::View(_));
            leads[id] = id == to || (passes && node.args.iter().any(|&arg| leads[arg]));
        }
        let (mut route, mut id) = (Route::default(), Some(from).filter(|&from| leads[from])?);
        while id != to {
            match &self.nodes[id].op {
                Op::View(layout) => route.layouts.push(layout),
                Op::Map(map) => route.maps.push(*map),
                _ => {}
            }
            id = *self.nodes[id].args.iter().find(|&&arg| leads[arg])?;
        }
        Some(route)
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
