//! Which elements of each node some elements of the roots depend on.

use std::ops::Range;

use crate::formula::{Formula, Id, Node, Op, Segment};

/// Setting a node up costs as much as this many element operations.
const NODE_WORK: usize = 4096;

/// For each node, a stretch of elements that covers all that is read of it.
#[derive(Clone)]
pub(crate) struct Demand(pub(super) Vec<Range<usize>>);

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

/// What the interpreter computes in order to have `wanted`.
fn computed(node: &Node, wanted: Range<usize>) -> Range<usize> {
    let together = match node.op {
        Op::Scan { axis, .. } | Op::Scatter { axis, .. } | Op::Select { axis, .. } => slab(node, axis),
        Op::Factorize(_) => node.count(),
        Op::Contract if groups(&wanted, slab(node, 1)).len() == 1 => node.shape[2],
        Op::Contract => slab(node, 1),
        _ => 1,
    };
    elements(groups(&wanted, together), together)
}

/// The positions of one part that a stretch of a spliced axis takes.
fn positions_in(segments: &[Segment], part: usize, along: Range<usize>) -> Range<usize> {
    let mut positions = 0..0;
    for Segment { at, run, .. } in segments.iter().filter(|segment| segment.part == part) {
        let shared = along.start.max(*at)..along.end.min(at + run.len);
        if !shared.is_empty() {
            let [first, last] = [shared.start, shared.end - 1].map(|position| run.at(position - at));
            include(&mut positions, first.min(last)..first.max(last) + 1);
        }
    }
    positions
}

/// What some elements of a node read of `source`, its `nth` argument.
fn read(node: &Node, own: &Range<usize>, nth: usize, source: &Node) -> Range<usize> {
    let by_slabs = |axis: usize| elements(groups(own, slab(node, axis)), slab(source, axis));
    match (&node.op, nth) {
        (Op::Map(_), _) | (Op::Gather { .. }, 1) | (Op::Contract, 2) => own.clone(),
        (Op::View(layout), _) => layout.hull(own),
        (Op::Splice { axis, segments }, _) if groups(own, slab(node, *axis)).len() == 1 => {
            let (inner, first) = (slab(node, axis + 1), by_slabs(*axis).start);
            let along = groups(&(own.start % slab(node, *axis)..(own.end - 1) % slab(node, *axis) + 1), inner);
            let part = elements(positions_in(segments, nth, along), inner);
            first + part.start..first + part.end
        }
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
        Self::covering(formula, roots.into_iter().map(|(root, count)| (root, 0..count)), true)
    }

    pub fn window(formula: &Formula, root: Id, range: Range<usize>) -> Self {
        Self::windows(formula, [(root, range)])
    }

    pub(super) fn windows(formula: &Formula, roots: impl IntoIterator<Item = (Id, Range<usize>)>) -> Self {
        Self::covering(formula, roots.into_iter(), false)
    }

    fn covering(formula: &Formula, roots: impl Iterator<Item = (Id, Range<usize>)>, from_zero: bool) -> Self {
        let (nodes, mut wanted) = (&formula.nodes, vec![0..0; formula.nodes.len()]);
        roots.for_each(|(root, range)| include(&mut wanted[root], range));
        for (id, node) in nodes.iter().enumerate().rev() {
            let own = if from_zero { 0 } else { wanted[id].start }..wanted[id].end.min(node.count());
            wanted[id] = if own.is_empty() { 0..0 } else { computed(node, own) };
            let own = wanted[id].clone();
            for (nth, &arg) in node.args.iter().enumerate().filter(|_| !own.is_empty()) {
                include(&mut wanted[arg], read(node, &own, nth, &nodes[arg]));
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
        self.work_of_all(formula, &[root])
    }

    pub(super) fn work_of_all(&self, formula: &Formula, roots: &[Id]) -> usize {
        // A matrix product does many operations at once.
        let of_node =
            |(id, node): (Id, &Node)| self.work(formula, id) / if node.op == Op::Contract { 16 } else { 1 } + NODE_WORK;
        formula.ancestry(roots).map(of_node).sum()
    }
}
