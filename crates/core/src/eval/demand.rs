//! How much of each node the first elements of some roots depend on.

use crate::formula::{Formula, Id, Op};

/// For each node, a number of leading elements that covers all that is read of it.
#[derive(Clone)]
pub(crate) struct Demand(pub(super) Vec<usize>);

impl Demand {
    pub fn whole(formula: &Formula) -> Self {
        Self(formula.nodes.iter().map(|node| node.count()).collect())
    }

    /// `roots` pairs each node with how many of its first elements are read.
    pub fn of(formula: &Formula, roots: impl IntoIterator<Item = (Id, usize)>) -> Self {
        let (nodes, mut wanted) = (&formula.nodes, vec![0; formula.nodes.len()]);
        roots.into_iter().for_each(|(root, count)| wanted[root] = count.max(wanted[root]));
        for (id, node) in nodes.iter().enumerate().rev().filter(|(_, node)| node.count() > 0) {
            if wanted[id] == 0 {
                continue;
            }
            wanted[id] = match node.op {
                Op::Scan { .. } | Op::Scatter { .. } | Op::Select { .. } | Op::Factorize(_) => node.count(),
                Op::Contract if wanted[id] <= node.shape[1] * node.shape[2] => {
                    wanted[id].next_multiple_of(node.shape[2])
                }
                Op::Contract => wanted[id].next_multiple_of(node.shape[1] * node.shape[2]),
                _ => wanted[id],
            };
            let count = wanted[id];
            for (nth, &arg) in node.args.iter().enumerate() {
                let source = &nodes[arg];
                let read = match &node.op {
                    Op::Map(_) => count,
                    Op::View(layout) => layout.reach(count),
                    Op::Splice { axis, .. } | Op::Reduce { axis, .. } => {
                        let (_, size, inner) = node.around(*axis);
                        count.div_ceil(size * inner) * source.shape[*axis] * inner
                    }
                    Op::Contract if nth == 0 => count / node.shape[2] * source.shape[2],
                    Op::Contract if nth == 2 => count,
                    _ => source.count(),
                };
                wanted[arg] = wanted[arg].max(read.min(source.count()));
            }
        }
        Self(wanted)
    }

    /// Roughly the element operations that node `id` itself costs.
    pub fn work(&self, formula: &Formula, id: Id) -> usize {
        let node = &formula.nodes[id];
        match node.op {
            Op::View(_) | Op::Constant(_) => 0,
            Op::Contract => self.0[id] * formula.nodes[node.args[0]].shape[2],
            Op::Factorize(_) => self.0[id] * 8 * formula.nodes[node.args[0]].shape[1],
            Op::Reduce { axis, .. } => self.0[id] * formula.nodes[node.args[0]].shape[axis],
            _ => self.0[id],
        }
    }
}
