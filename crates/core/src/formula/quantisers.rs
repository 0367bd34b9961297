//! Finds the quantisers in a formula, however they are written.

use super::{Curve, Fold, Formula, Id, Map, Node, Op};
use crate::Format;
use crate::numbers::format::is_power_of_two;

/// A constant of up to this many elements that codes are decided by is a grid of values, which every kernel has exactly.
const LARGEST_GRID: usize = 256;

/// What a node is to the quantisers of a formula.
#[derive(Clone, Copy, Default)]
pub(crate) struct Part {
    /// Something discrete is decided from it, with no sum on the way.
    pub decides: bool,
    /// An input that only exact steps lead from, until codes are decided. No form of the formula rounds it.
    pub is_never_rounded: bool,
    /// A code times its scale. A kernel may hold that in the storage format, as it does an input.
    pub dequantises: bool,
    /// Only its bits are read, so its rounding is the one that gives them.
    pub is_only_encoded: bool,
    /// It multiplies or divides by a power of two that is no constant.
    pub is_block_scaling: bool,
}

/// Whether a node's result is discrete in one argument.
fn is_discrete(node: &Node, which: usize) -> bool {
    match node.op {
        Op::Map(Map::Quantize(_) | Map::Encode(_) | Map::Sign | Map::IsNan) | Op::Select { .. } => true,
        Op::Map(Map::CopySign) => which == 1,
        Op::Map(map) => map.rounds_to_whole() || map.curve() == Curve::Comparison,
        _ => false,
    }
}

/// For each node, whether it is a power of two but for special cases. The budget itself looks at the values.
fn powers_of_two(formula: &Formula) -> Vec<bool> {
    let (mut powers, mut whole) = (Vec::<bool>::new(), Vec::<bool>::new());
    for node in &formula.nodes {
        let all = node.args.iter().all(|&arg| powers[arg]);
        let moves_exponent = |id: Id| {
            let bits = &formula.nodes[formula.behind_views(id)];
            matches!(bits.op, Op::Map(Map::ShiftLeft | Map::And)) || (bits.integer && powers[id])
        };
        powers.push(match node.op {
            Op::Constant(number) => is_power_of_two(number.0) && !node.integer,
            Op::Input(input) => formula.inputs[input].dtype.format() == Some(Format::Float8E8M0),
            Op::Map(Map::Exp2) => whole[node.args[0]],
            Op::Map(Map::Pow) => powers[node.args[0]] && whole[node.args[1]],
            Op::Map(Map::Quantize(cast)) => cast.format == Format::Float8E8M0,
            Op::Map(Map::Decode(format)) => format == Format::Float8E8M0 || moves_exponent(node.args[0]),
            Op::Map(Map::Wrap(_)) => moves_exponent(node.args[0]),
            Op::Map(Map::Mul | Map::Div | Map::Reciprocal | Map::Cast) | Op::View(_) => all,
            Op::Map(Map::Max | Map::Min | Map::Where) => {
                node.args.iter().any(|&arg| powers[arg] && formula.nodes[arg].constant().is_none())
            }
            _ => false,
        });
        whole.push(match node.op {
            _ if node.integer => true,
            Op::Constant(number) => number.0.fract() == 0.0,
            Op::Map(Map::Add | Map::Sub | Map::Neg | Map::Max | Map::Min | Map::Where | Map::Cast) | Op::View(_) => {
                node.args.iter().all(|&arg| whole[arg])
            }
            _ => node.map().is_some_and(Map::rounds_to_whole),
        });
    }
    powers
}

pub(crate) fn parts(formula: &Formula) -> Vec<Part> {
    let (count, powers) = (formula.nodes.len(), powers_of_two(formula));
    let mut parts = vec![Part { is_only_encoded: true, ..Part::default() }; count];
    // Before anything is decided from it: whether a value reaches a sum or an output, and whether it is rounded.
    let (mut leaks, mut is_rounded, mut needed) = (vec![false; count], vec![false; count], vec![false; count]);
    for root in formula.roots() {
        (leaks[root], needed[root], parts[root].is_only_encoded) = (true, true, false);
    }
    for (id, node) in formula.nodes.iter().enumerate().rev() {
        if !needed[id] {
            parts[id] = Part::default();
            continue;
        }
        let is_sum = node.is_sum() && node.rounds();
        let scales_exactly = match node.op {
            Op::Map(Map::Mul) => node.args.iter().any(|&arg| powers[arg]),
            Op::Map(Map::Div) => powers[node.args[1]],
            _ => false,
        };
        parts[id].is_block_scaling =
            scales_exactly && node.args.iter().all(|&arg| formula.nodes[arg].constant().is_none());
        // What is done to a block's maximum is the scale's own rounding.
        let passes_rounding = is_rounded[id] && !matches!(node.op, Op::Reduce { fold: Fold::Max | Fold::Min, .. });
        let encodes =
            matches!(node.op, Op::Map(Map::Encode(_))) || (matches!(node.op, Op::View(_)) && parts[id].is_only_encoded);
        for (which, &arg) in node.args.iter().enumerate() {
            let is_decided = is_discrete(node, which);
            needed[arg] = true;
            parts[arg].decides |= (is_decided && !node.backward) || (parts[id].decides && !is_sum);
            parts[arg].is_only_encoded &= encodes;
            leaks[arg] |= !is_decided && (is_sum || leaks[id]);
            is_rounded[arg] |= !is_decided && (passes_rounding || (node.rounds() && !scales_exactly));
        }
    }
    let mut is_code = vec![false; count];
    for (id, node) in formula.nodes.iter().enumerate() {
        let has_code = node.args.iter().any(|&arg| is_code[arg]);
        is_code[id] = match node.op {
            Op::Map(Map::Quantize(_) | Map::Decode(_) | Map::Round | Map::And | Map::ShiftRight | Map::Doubted) => true,
            Op::Map(Map::Mul | Map::Div) => false,
            _ => has_code && !node.is_sum(),
        };
        parts[id].dequantises = has_code && matches!(node.op, Op::Map(Map::Mul | Map::Div)) && !parts[id].decides;
        if let (Op::Input(input), true) = (&node.op, parts[id].decides) {
            let is_a_grid = formula.inputs[*input].name == "captured" && node.count() <= LARGEST_GRID;
            parts[id].is_never_rounded = is_a_grid || !(leaks[id] || is_rounded[id]);
        }
    }
    parts
}

fn quantises((_, node): (Id, &Node)) -> bool {
    matches!(node.op, Op::Map(Map::Quantize(_) | Map::Encode(_) | Map::Round | Map::Doubted))
}

/// Whether an output sums values that the formula itself quantises.
pub(crate) fn sums_own_codes(formula: &Formula, root: Id) -> bool {
    let sums = formula.ancestry(&[root]).filter(|(_, node)| node.is_sum() && node.rounds()).map(|(id, _)| id);
    formula.ancestry(&sums.collect::<Vec<_>>()).any(quantises)
}

/// Whether the formula finds a scale from a largest magnitude, and quantises by it.
pub(crate) fn scales_by_maximum(formula: &Formula) -> bool {
    let parts = parts(formula);
    let is_maximum =
        |(id, node): (Id, &Node)| parts[id].decides && matches!(node.op, Op::Reduce { fold: Fold::Max, .. });
    formula.ancestry(&formula.roots()).any(is_maximum) && formula.ancestry(&formula.roots()).any(quantises)
}

/// Whether an output rests on codes that a value on a tie would settle exactly.
pub(crate) fn has_exact_ties(formula: &Formula, root: Id) -> bool {
    let parts = parts(formula);
    formula.ancestry(&[root]).any(|(id, node)| {
        matches!(node.op, Op::Map(Map::Quantize(_) | Map::Encode(_)))
            || (parts[id].decides && parts[id].is_block_scaling)
    })
}
