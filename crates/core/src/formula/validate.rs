//! What makes a node well formed. The interpreter relies on it, for built and for loaded formulas.

use super::{Formula, Matrices, Node, Op};
use crate::tensor::checked_count;
use crate::{Result, ensure};

/// The limits on a formula from a file: its longest chain of nodes, since the interpreter recurses; the elements of a
/// node; and those of a node that is held in memory.
const MAX_DEPTH: usize = 1 << 14;
const MAX_ELEMENTS: usize = 1 << 40;
const MAX_STORED_ELEMENTS: usize = 1 << 32;

/// Whether two shapes have `axis` and agree everywhere else.
fn agree_off_axis(a: &[usize], b: &[usize], axis: usize) -> bool {
    a.len() == b.len() && axis < a.len() && a[..axis] == b[..axis] && a[axis + 1..] == b[axis + 1..]
}

impl Formula {
    /// Checks a node that would come after the first `known` nodes.
    pub(super) fn check_node(&self, node: &Node, known: usize) -> Result<()> {
        ensure!(node.args.iter().all(|&arg| arg < known), "a node uses a later or missing node");
        ensure!(checked_count(&node.shape).is_some(), "shape {:?} overflows", node.shape);
        let shape = &node.shape[..];
        let args: Vec<&[usize]> = node.args.iter().map(|&arg| &self.nodes[arg].shape[..]).collect();
        let well_formed = match (&node.op, &args[..]) {
            (Op::Input(index), []) => self.inputs.get(*index).is_some_and(|input| input.shape == shape),
            (Op::Constant(_) | Op::Position, []) => true,
            (Op::Map(map), args) => args.len() == map.arity() && args.iter().all(|arg| *arg == shape),
            (Op::View(layout), [arg]) => layout.fits(node.count(), arg.iter().product()),
            (Op::Splice { axis, segments }, parts) => {
                let end = segments.iter().try_fold(0usize, |at, segment| {
                    let (run, size) = (segment.run, *parts.get(segment.part)?.get(*axis)?);
                    let last = run.start as i128 + (run.len as i128 - 1) * run.step as i128;
                    let inside = run.len > 0 && run.start < size && (0..size as i128).contains(&last);
                    at.checked_add(run.len).filter(|_| segment.at == at && inside)
                });
                parts.iter().all(|part| agree_off_axis(part, shape, *axis))
                    && end.is_some()
                    && end == shape.get(*axis).copied()
            }
            (Op::Reduce { axis, .. }, [arg]) => agree_off_axis(arg, shape, *axis) && shape[*axis] == 1,
            (Op::Scan { axis, .. }, [arg]) => *arg == shape && *axis < shape.len(),
            (Op::Contract, [[batch, m, k], [other_batch, other_k, n], start @ ..]) => {
                batch == other_batch
                    && k == other_k
                    && shape == [*batch, *m, *n]
                    && (start.is_empty() || start == [shape])
            }
            (Op::Gather { axis }, [source, index]) => {
                *index == shape && agree_off_axis(source, shape, *axis) && (source[*axis] > 0 || node.count() == 0)
            }
            (Op::Scatter { axis, .. }, [base, index, updates]) => {
                *base == shape && index == updates && agree_off_axis(index, shape, *axis)
            }
            (Op::Select { axis, .. }, [keys]) => agree_off_axis(keys, shape, *axis) && shape[*axis] <= keys[*axis],
            (Op::Factorize(kind), [matrices]) => Matrices::new(*kind, matrices).is_some_and(|(_, own)| own == shape),
            _ => false,
        };
        ensure!(well_formed, "{:.60} cannot give shape {shape:?} from shapes {args:?}", format!("{:?}", node.op));
        Ok(())
    }

    pub(super) fn check_outputs(&self) -> Result<()> {
        let (nodes, inputs) = (self.nodes.len(), self.inputs.len());
        for output in &self.outputs {
            let choice = output.choice.is_none_or(|choice| choice.keys < nodes && choice.indices < nodes);
            let gradient = output.gradient.is_none_or(|gradient| {
                gradient.input < inputs
                    && gradient.upstream.is_none_or(|upstream| upstream < inputs)
                    && gradient.output.is_none_or(|forward| forward < self.outputs.len())
            });
            ensure!(output.node < nodes && choice && gradient, "{} refers to something missing", output.name);
        }
        Ok(())
    }

    /// Checks a formula that was read from a file.
    pub(crate) fn validate(&self) -> Result<()> {
        self.nodes.iter().enumerate().try_for_each(|(id, node)| self.check_node(node, id))?;
        self.check_outputs()?;
        let outputs: std::collections::HashSet<usize> = self.outputs.iter().map(|output| output.node).collect();
        let mut depths = Vec::with_capacity(self.nodes.len());
        for (id, node) in self.nodes.iter().enumerate() {
            let depth = node.args.iter().map(|&arg| depths[arg] + 1).max().unwrap_or(0);
            ensure!(depth <= MAX_DEPTH, TooLarge: "the formula has a chain of more than {MAX_DEPTH} steps");
            depths.push(depth);
            let is_fused = matches!(node.op, Op::Input(_) | Op::Constant(_) | Op::Position | Op::Map(_) | Op::View(_));
            let limit = if is_fused && !outputs.contains(&id) { MAX_ELEMENTS } else { MAX_STORED_ELEMENTS };
            ensure!(node.count() <= limit, TooLarge: "node {id} has more than {limit} elements");
        }
        Ok(())
    }
}
