//! Which elements of each node some elements of the roots depend on.

use std::ops::Range;

use crate::formula::{Formula, Id, Node, Op, Segment};

/// Setting a node up costs as much as this many element operations.
const NODE_WORK: usize = 4096;

/// For each node, a stretch of elements that covers all that is read of it.
#[derive(Clone)]
pub(crate) struct Demand(pub(super) Vec<Range<usize>>);

#[derive(Clone, Copy, PartialEq)]
enum Widening {
    Least,
    FromZero,
    /// Splices and gathers work on whole slabs.
    Slabs,
}

/// The groups of `size` elements that a stretch touches.
fn groups(range: &Range<usize>, size: usize) -> Range<usize> {
    range.start / size..range.end.div_ceil(size)
}

fn elements(groups: Range<usize>, size: usize) -> Range<usize> {
    groups.start * size..groups.end * size
}

fn include(hull: &mut Range<usize>, more: Range<usize>) {
    if Range::is_empty(hull) {
        *hull = more;
    } else if !more.is_empty() {
        *hull = hull.start.min(more.start)..hull.end.max(more.end);
    }
}

/// The elements that share their coordinates before an axis.
fn slab(node: &Node, axis: usize) -> usize {
    node.shape[axis..].iter().product()
}

/// What is computed in order to have `wanted`.
fn computed(node: &Node, wanted: Range<usize>, widening: Widening) -> Range<usize> {
    let together = match node.op {
        Op::Gather { axis } if widening == Widening::Slabs => slab(node, axis),
        Op::Scan { axis, .. } | Op::Scatter { axis, .. } | Op::Select { axis, .. } => slab(node, axis),
        Op::Factorize(_) => node.count(),
        Op::Contract if groups(&wanted, slab(node, 1)).len() == 1 => node.shape[2],
        Op::Contract => slab(node, 1),
        _ => 1,
    };
    elements(groups(&wanted, together), together)
}

/// What some elements of a splice read of each part, if they lie in one slab.
fn read_of_parts(formula: &Formula, node: &Node, own: &Range<usize>, wanted: &mut [Range<usize>]) -> Option<()> {
    let Op::Splice { axis, ref segments } = node.op else { return None };
    let (size, inner) = (slab(node, axis), slab(node, axis + 1));
    (groups(own, size).len() == 1).then_some(())?;
    let along = groups(&(own.start % size..(own.end - 1) % size + 1), inner);
    for &Segment { at, part, run } in &segments[segments.partition_point(|segment| segment.at <= along.start) - 1..] {
        let shared = along.start.max(at)..along.end.min(at + run.len);
        if shared.is_empty() {
            break;
        }
        let [first, last] = [shared.start, shared.end - 1].map(|position| run.at(position - at));
        let before = own.start / size * formula.nodes[node.args[part]].shape[axis];
        include(&mut wanted[node.args[part]], elements(before + first.min(last)..before + first.max(last) + 1, inner));
    }
    Some(())
}

/// What some elements of a node read of `source`, its `nth` argument.
pub(super) fn read(node: &Node, own: &Range<usize>, nth: usize, source: &Node) -> Range<usize> {
    let by_slabs = |axis: usize| elements(groups(own, slab(node, axis)), slab(source, axis));
    match (&node.op, nth) {
        (Op::Map(_), _) | (Op::Gather { .. }, 1) | (Op::Contract, 2) => own.clone(),
        (Op::View(layout), _) => layout.hull(own),
        (Op::Contract, 0) => by_slabs(2),
        (Op::Contract, _) => by_slabs(1),
        (Op::Splice { axis, .. } | Op::Reduce { axis, .. } | Op::Scan { axis, .. }, _)
        | (Op::Gather { axis } | Op::Scatter { axis, .. } | Op::Select { axis, .. }, _) => by_slabs(*axis),
        _ => 0..source.count(),
    }
}

impl Demand {
    pub fn whole(formula: &Formula) -> Self {
        Self(formula.nodes.iter().map(|node| 0..node.count()).collect())
    }

    /// `roots` pairs each node with how many of its first elements are read. Every stretch starts at zero.
    pub fn of(formula: &Formula, roots: impl IntoIterator<Item = (Id, usize)>) -> Self {
        Self::covering(formula, roots.into_iter().map(|(root, count)| (root, 0..count)), Widening::FromZero)
    }

    pub fn window(formula: &Formula, root: Id, range: Range<usize>) -> Self {
        Self::windows(formula, [(root, range)])
    }

    pub fn windows(formula: &Formula, roots: impl IntoIterator<Item = (Id, Range<usize>)>) -> Self {
        Self::covering(formula, roots.into_iter(), Widening::Least)
    }

    /// For an executor of whole tensors.
    pub(super) fn in_slabs(formula: &Formula, roots: &[(Id, Range<usize>)]) -> Self {
        Self::covering(formula, roots.iter().cloned(), Widening::Slabs)
    }

    fn covering(formula: &Formula, roots: impl Iterator<Item = (Id, Range<usize>)>, widening: Widening) -> Self {
        let (nodes, mut wanted) = (&formula.nodes, vec![0..0; formula.nodes.len()]);
        roots.for_each(|(root, range)| include(&mut wanted[root], range));
        for (id, node) in nodes.iter().enumerate().rev() {
            let own =
                if widening == Widening::FromZero { 0 } else { wanted[id].start }..wanted[id].end.min(node.count());
            wanted[id] = if own.is_empty() { 0..0 } else { computed(node, own, widening) };
            let own = wanted[id].clone();
            if !own.is_empty()
                && (widening == Widening::Slabs || read_of_parts(formula, node, &own, &mut wanted).is_none())
            {
                for (nth, &arg) in node.args.iter().enumerate() {
                    include(&mut wanted[arg], read(node, &own, nth, &nodes[arg]));
                }
            }
        }
        Self(wanted)
    }

    /// Roughly the element operations that node `id` itself costs.
    pub fn work(&self, formula: &Formula, id: Id) -> usize {
        let (node, count) = (&formula.nodes[id], self.0[id].len());
        match node.op {
            Op::View(_) | Op::Constant(_) => 0,
            Op::Contract => count * formula.nodes[node.args[0]].shape[2],
            Op::Factorize(_) => count * 8 * formula.nodes[node.args[0]].shape[1],
            Op::Reduce { axis, .. } => count * formula.nodes[node.args[0]].shape[axis],
            _ => count,
        }
    }

    /// Roughly the element operations of an evaluation of `root`.
    pub fn total_work(&self, formula: &Formula, root: Id) -> usize {
        self.work_of_all(formula, &[root], NODE_WORK)
    }

    /// The same for several roots, where setting a node up costs `setup`.
    pub fn work_of_all(&self, formula: &Formula, roots: &[Id], setup: usize) -> usize {
        // A matrix product does many operations at once.
        let of_node =
            |(id, node): (Id, &Node)| self.work(formula, id) / if node.op == Op::Contract { 16 } else { 1 } + setup;
        formula.ancestry(roots).map(of_node).sum()
    }
}
