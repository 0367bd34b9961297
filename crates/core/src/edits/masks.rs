//! A mask that is off by one at one end of its rows, as a causal mask or a sliding window often is.

use crate::Result;
use crate::formula::{Formula, Id, Map, Node, Op};

/// Each row of a mask keeps one element more or fewer, at its start or at its end.
#[derive(Debug, Clone)]
pub struct MaskEdge {
    /// The first node that chooses by the mask.
    pub choice: Id,
    /// The mask as each such node reads it.
    conditions: Vec<Id>,
    /// The mask is true where an element is hidden.
    hides: bool,
    pub keeps_more: bool,
    pub at_start: bool,
}

impl MaskEdge {
    pub fn applied_to(&self, formula: &Formula) -> Result<Formula> {
        formula.changing(&self.conditions, |f, _, mask| {
            let (shape, looks_right) = (f.shape(mask), self.keeps_more == self.at_start);
            let (down, across) = (shape.len() - 2, shape.len() - 1);
            let moved = |x: Id, axis: usize, by: isize| {
                let places = (0..shape[axis]).map(|at| Some(at.saturating_add_signed(by).min(shape[axis] - 1)));
                f.take(x, axis, places, 0.0)
            };
            // Past the end of a row, the mask goes on as its diagonal does.
            let (by, edge) = if looks_right { (1, shape[across] - 1) } else { (-1, 0) };
            let is_edge = f.equal(f.positions(&[shape[across]])?, edge as f64)?;
            let neighbours = f.choose(is_edge, moved(mask, down, -by)?, moved(mask, across, by)?)?;
            f.map(if self.keeps_more == self.hides { Map::Min } else { Map::Max }, &[mask.into(), neighbours.into()])
        })
    }
}

/// For each mask of rows and columns that depends on no float input.
pub fn edges(formula: &Formula, output: usize) -> Vec<MaskEdge> {
    let mut masks: Vec<MaskEdge> = Vec::new();
    let is_float_input = |(_, node): (Id, &Node)| matches!(node.op, Op::Input(_)) && !node.integer;
    for (id, node) in formula.ancestry(&[formula.outputs[output].node]) {
        let (Op::Map(Map::Where), [.., _, (2..)], false) = (&node.op, &node.shape[..], node.integer) else { continue };
        let [if_true, if_false] = [1, 2].map(|which| formula.nodes[node.args[which]].constant());
        let hides = match (if_true, if_false) {
            (None, None) => continue,
            (Some(a), Some(b)) => a < b,
            (fill, _) => fill.is_some(),
        };
        let (condition, source) = (node.args[0], formula.behind_views(node.args[0]));
        if formula.nodes[source].constant().is_some() || formula.ancestry(&[source]).any(is_float_input) {
            continue;
        }
        match masks.iter_mut().find(|mask| formula.behind_views(mask.conditions[0]) == source) {
            Some(mask) => mask.conditions.push(condition),
            None => masks.push(MaskEdge {
                choice: id,
                conditions: vec![condition],
                hides,
                keeps_more: true,
                at_start: true,
            }),
        }
    }
    let kinds = [(true, true), (true, false), (false, true), (false, false)];
    let each = |mask: &MaskEdge| kinds.map(|(keeps_more, at_start)| MaskEdge { keeps_more, at_start, ..mask.clone() });
    masks.iter().flat_map(each).collect()
}
