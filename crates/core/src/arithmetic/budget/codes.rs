//! What a budget knows of quantisers. A code is exact, unless rounding can move a value across a boundary.

use super::{REACH, rounds_to_whole};
use crate::Format;
use crate::eval::Span;
use crate::format::is_power_of_two;
use crate::formula::{Curve, Fold, Formula, Id, Map, Node, Op};

/// A constant of up to this many elements that codes are decided by is a grid of values, which every kernel has exactly.
const LARGEST_GRID: usize = 256;

/// What a node is to the quantisers of a formula.
#[derive(Clone, Copy, Default)]
pub(super) struct Part {
    /// Something discrete is decided from it, with no sum on the way.
    pub decides: bool,
    /// An input that only exact steps lead from, until codes are decided. No form of the formula rounds it.
    pub is_never_rounded: bool,
    /// A code times its scale. A kernel may hold that in the storage format, as it does an input.
    pub dequantises: bool,
    /// Only its bits are read, so its rounding is the one that gives them.
    pub is_only_encoded: bool,
}

/// Whether a node's result is discrete in one argument.
fn is_discrete(node: &Node, which: usize) -> bool {
    match node.op {
        Op::Map(Map::Quantize(_) | Map::Encode(_) | Map::Sign | Map::IsNan) | Op::Select { .. } => true,
        Op::Map(Map::CopySign) => which == 1,
        Op::Map(map) => rounds_to_whole(map) || map.curve() == Curve::Comparison,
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
            _ => node.map().is_some_and(rounds_to_whole),
        });
    }
    powers
}

pub(super) fn parts(formula: &Formula) -> Vec<Part> {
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

/// Clears a function's own variance where every right kernel has its very value. `args` ends with its values.
pub(super) fn clear_exact(map: Map, format: Format, args: &[&[f64]; 4], variance: &mut [f64]) {
    let (x, other, y) = (args[0], args[1], args[map.arity()]);
    let is_exact: fn(f64, f64) -> bool = match map {
        Map::Add | Map::Sub | Map::Mul | Map::Cast => |_, _| true,
        Map::Div => |_, divisor| is_power_of_two(divisor),
        Map::Reciprocal | Map::Log2 => |x, _| is_power_of_two(x),
        Map::Exp2 => |x, _| x.fract() == 0.0,
        Map::Pow => |base, exponent| is_power_of_two(base) && exponent.fract() == 0.0,
        _ => return,
    };
    for (at, variance) in variance.iter_mut().enumerate() {
        if is_exact(x[at], other[at]) && format.round_quickly(y[at]) == y[at] {
            *variance = 0.0;
        }
    }
}

/// Whether [`add_jumps`] says how errors pass through a function.
pub(super) fn makes_codes(map: Map) -> bool {
    matches!(map, Map::Quantize(_) | Map::Encode(_) | Map::Decode(_) | Map::And | Map::Or | Map::Xor | Map::ShiftRight)
}

/// Adds the variance that one argument's error gives a code. A jump that does happen scores a `z` of 2, as it
/// does in the argument. So doubt does not grow on its way through shifts and masks.
pub(super) fn add_jumps(
    map: Map,
    (which, arg, is_whole): (usize, Span, bool),
    args: &[&[f64]; 4],
    variance: &mut [f64],
    [moved, image, near, far]: [&mut [f64]; 4],
) {
    let (x, y, incoming) = (arg.values(), args[map.arity()], arg.plane(1));
    if incoming.iter().all(|&variance| variance == 0.0) {
        return;
    }
    for (deviations, largest) in [(2.0, &mut *near), (REACH, &mut *far)] {
        largest.fill(0.0);
        for direction in [1.0, -1.0] {
            for (at, moved) in moved.iter_mut().enumerate() {
                let step = deviations * incoming[at].sqrt();
                *moved = x[at] + direction * if is_whole && step > 0.0 { step.round().max(1.0) } else { step };
            }
            let mut shifted = *args;
            shifted[which] = moved;
            map.values(&shifted, image);
            largest.iter_mut().zip(&*image).zip(y).for_each(|((most, image), y)| *most = most.max((image - y).abs()));
        }
    }
    for at in (0..x.len()).filter(|&at| incoming[at] > 0.0 && y[at].is_finite()) {
        let mut deviation = (near[at] / 2.0).max(far[at] / if near[at] > 0.0 { REACH } else { 2.0 });
        if map == Map::And {
            // An error of whole periods of a mask leaves no trace at these few points, but smaller ones may hide in it.
            let mask = args[1 - which][at] as i64;
            let reaches_mask = mask != 0 && 2.0 * incoming[at].sqrt() >= f64::from(mask.trailing_zeros()).exp2();
            let most = if mask > 0 { mask as f64 / 2.0 } else { f64::INFINITY };
            deviation = if reaches_mask { deviation.max(incoming[at].sqrt().min(most)) } else { deviation };
        }
        variance[at] += if incoming[at].is_finite() { deviation * deviation } else { f64::INFINITY };
    }
}
