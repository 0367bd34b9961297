//! The other forms that a kernel may give a node: the same mathematics, rounded differently.

use std::f64::consts::LOG2_E;

use super::edit::{Edit, Rewritten};
use crate::Format;
use crate::formula::forms;
use crate::formula::{Fold, Id, Map, Op};
use crate::plan::{Plan, Step};

/// Gives the node that takes the place of `id`, in the form's variant of that number, if it applies.
type Rule = fn(&Edit, Id, usize) -> Option<Id>;

/// Each form's name, its number of variants, and its rule.
type Form = (&'static str, usize, Rule);

const ONE_PASS: [Form; 2] = [
    ("one-pass variance, E[x^2] - E[x]^2", 1, |edit, id, _| {
        forms::one_pass_variance(&edit.f, &edit.plan.formula, id, &unmoved(edit)).ok()?
    }),
    ("a squared distance multiplied out", 1, |edit, id, _| {
        forms::expanded_square(&edit.f, &edit.plan.formula, id, &unmoved(edit)).ok()?
    }),
];

const INDIRECT_POWER: Form = ("a power through a reciprocal or a logarithm", 2, indirect_power);

const OTHERS: [Form; 11] = [
    ("another order of products and quotients", 4, |edit, id, variant| {
        regrouped(edit, id, variant, [Map::Mul, Map::Div])
    }),
    ("another order of additions", 4, |edit, id, variant| regrouped(edit, id, variant, [Map::Add, Map::Sub])),
    ("a product with a reciprocal in place of a division", 2, times_reciprocal),
    ("a division in place of a product with a reciprocal", 2, divided),
    ("a power by multiplication", 2, multiplied_out),
    INDIRECT_POWER,
    ("exp(x) as exp2(x * log2(e))", 1, base_two),
    ("a sigmoid in place of tanh", 1, through_sigmoid),
    ("a factor scaled before the matrix product", 2, scaled_first),
    ("each term divided before the sum", 1, divided_first),
    ("normalisation as x * scale + shift", 1, scale_and_shift),
];

fn unmoved(edit: &Edit) -> Vec<Id> {
    (0..edit.plan.formula.nodes.len()).collect()
}

fn apply(plan: &Plan, forms: &[Form]) -> Vec<Rewritten> {
    let (mut found, places) = (Vec::new(), super::words::places(plan));
    for id in (0..plan.formula.nodes.len()).filter(|&id| plan.formula.nodes[id].rounds()) {
        for &(name, variants, rule) in forms {
            found.extend((0..variants).filter_map(|variant| {
                let edit = Edit::new(plan);
                let new = rule(&edit, id, variant)?;
                edit.replace(id, new, Some(&format!("{name}, at {}", places[id])))
            }));
        }
    }
    found
}

pub(super) fn one_pass(plan: &Plan) -> Vec<Rewritten> {
    apply(plan, &ONE_PASS)
}

pub(super) fn indirect_powers(plan: &Plan) -> Vec<Rewritten> {
    apply(plan, &[INDIRECT_POWER])
}

pub(super) fn all(plan: &Plan) -> Vec<Rewritten> {
    one_pass(plan).into_iter().chain(apply(plan, &OTHERS)).collect()
}

fn arguments(edit: &Edit, id: Id, wanted: Map) -> Option<Vec<Id>> {
    edit.open(id).filter(|(map, _)| *map == wanted).map(|(_, args)| args)
}

/// Of a chain of three operands, joins another two first. `join` and `part` are inverse operations.
fn regrouped(edit: &Edit, id: Id, variant: usize, [join, part]: [Map; 2]) -> Option<Id> {
    let operands = |id| match edit.open(id)? {
        (Map::Square, args) if join == Map::Mul => Some([(args[0], true); 2]),
        (map, args) => (map == join || map == part).then(|| [(args[0], true), (args[1], map == join)]),
    };
    let outer = operands(id)?;
    let ((mut inner, upright), third) = (outer[variant / 2], outer[1 - variant / 2]);
    // A guard against a zero divisor may as well stand around the whole product.
    let guard = arguments(edit, inner, Map::Where)
        .filter(|args| join == Map::Mul && upright && edit.f.node(args[1]).constant() == Some(0.0));
    inner = guard.as_ref().map_or(inner, |args| args[2]);
    let pair = operands(inner)?.map(|(id, sense)| (id, sense == upright));
    let combine = |(a, a_upright): (Id, bool), (b, b_upright): (Id, bool)| {
        let (map, args) = match (a_upright, b_upright) {
            (true, false) => (part, [a, b]),
            (false, true) => (part, [b, a]),
            _ => (join, [a, b]),
        };
        Some((edit.f.map(map, &args.map(Into::into)).ok()?, a_upright || b_upright))
    };
    let chain = combine(combine(pair[variant % 2], third)?, pair[1 - variant % 2])?.0;
    match guard {
        None => Some(chain),
        Some(args) => edit.f.choose(args[0], 0.0, edit.set_step(chain, edit.plan.step(id).clone())).ok(),
    }
}

/// Base and exponent, if `id` is a constant power.
fn as_power(edit: &Edit, id: Id) -> Option<(Id, f64)> {
    let (map, args) = edit.open(id)?;
    let exponent = match map {
        Map::Pow => edit.f.node(args[1]).constant()?,
        Map::Div if edit.f.node(args[0]).constant() == Some(1.0) => return Some((args[1], -1.0)),
        Map::Square => 2.0,
        Map::Sqrt => 0.5,
        Map::Rsqrt => -0.5,
        Map::Reciprocal => -1.0,
        _ => return None,
    };
    Some((args[0], exponent))
}

/// One over `id`, where that takes no division.
fn inverse(edit: &Edit, id: Id) -> Option<Id> {
    match edit.f.node(id).constant() {
        Some(value) => edit.f.constant(1.0 / value, &edit.f.shape(id), false).ok(),
        None => as_power(edit, id).and_then(|(base, exponent)| edit.f.power(base, -exponent).ok()),
    }
}

fn times_reciprocal(edit: &Edit, id: Id, variant: usize) -> Option<Id> {
    let args = arguments(edit, id, Map::Div).filter(|args| edit.f.node(args[0]).constant() != Some(1.0))?;
    let reciprocal = match variant {
        0 => inverse(edit, args[1])?,
        _ if edit.f.node(args[1]).constant().is_some() => return None,
        _ => edit.f.unary(Map::Reciprocal, args[1]).ok()?,
    };
    edit.f.mul(args[0], reciprocal).ok()
}

fn divided(edit: &Edit, id: Id, side: usize) -> Option<Id> {
    let args = arguments(edit, id, Map::Mul)?;
    edit.f.div(args[1 - side], inverse(edit, args[side])?).ok()
}

fn multiplied_out(edit: &Edit, id: Id, variant: usize) -> Option<Id> {
    let (f, (base, exponent)) =
        (&edit.f, as_power(edit, id).filter(|&(_, exponent)| exponent > 1.0 && exponent != 2.0)?);
    match variant {
        0 => f.mul(base, f.power(base, exponent - 1.0).ok()?).ok(),
        _ => f.unary(Map::Square, f.power(base, exponent / 2.0).ok()?).ok().filter(|_| exponent % 2.0 == 0.0),
    }
}

fn indirect_power(edit: &Edit, id: Id, variant: usize) -> Option<Id> {
    let (f, (base, exponent)) = (&edit.f, as_power(edit, id)?);
    match variant {
        0 if exponent < 0.0 && exponent != -1.0 => f.unary(Map::Reciprocal, f.power(base, -exponent).ok()?).ok(),
        1 if f.node(id).op == Op::Map(Map::Pow) => {
            f.unary(Map::Exp, f.mul(f.unary(Map::Log, base).ok()?, exponent).ok()?).ok()
        }
        _ => None,
    }
}

fn base_two(edit: &Edit, id: Id, _: usize) -> Option<Id> {
    edit.f.unary(Map::Exp2, edit.f.mul(arguments(edit, id, Map::Exp)?[0], LOG2_E).ok()?).ok()
}

/// `1 + tanh(x)` as `2 / (1 + exp(-2 x))`.
fn through_sigmoid(edit: &Edit, id: Id, _: usize) -> Option<Id> {
    let (f, args) = (&edit.f, arguments(edit, id, Map::Add)?);
    let side = (0..2).find(|&side| f.node(args[1 - side]).constant() == Some(1.0))?;
    let exponential = f.unary(Map::Exp, f.mul(arguments(edit, args[side], Map::Tanh)?[0], -2.0).ok()?).ok()?;
    f.div(2.0, f.add(1.0, exponential).ok()?).ok()
}

fn scaled_first(edit: &Edit, id: Id, side: usize) -> Option<Id> {
    let (formula, node) = (&edit.plan.formula, &edit.plan.formula.nodes[id]);
    let Op::Map(map @ (Map::Mul | Map::Div)) = node.op else { return None };
    let (product, scale) = (formula.behind_reshapes(node.args[0]), formula.nodes[node.args[1]].constant()?);
    let mut args =
        Some(&formula.nodes[product]).filter(|node| node.op == Op::Contract && node.args.len() == 2)?.args.clone();
    args[side] = edit.f.map(map, &[args[side].into(), scale.into()]).ok()?;
    edit.copy(product, args).ok()
}

fn divided_first(edit: &Edit, id: Id, _: usize) -> Option<Id> {
    let (formula, args) = (&edit.plan.formula, arguments(edit, id, Map::Div)?);
    let (sum, divisor) = (formula.behind_reshapes(args[0]), formula.nodes[args[1]].constant()?);
    let node = Some(&formula.nodes[sum]).filter(|node| {
        matches!(node.op, Op::Reduce { fold: Fold::Sum, .. }) && !node.integer && edit.plan.step(sum).welford.is_none()
    })?;
    edit.copy(sum, vec![edit.f.div(node.args[0], divisor).ok()?]).ok()
}

/// `(x - mean) * rstd * weight + bias`, with or without weight and bias.
fn scale_and_shift(edit: &Edit, id: Id, _: usize) -> Option<Id> {
    let f = &edit.f;
    let (product, bias) = arguments(edit, id, Map::Add).map_or((id, None), |args| (args[0], Some(args[1])));
    let mut factors = arguments(edit, product, Map::Mul)?;
    if let Some(inner) = arguments(edit, factors[0], Map::Mul) {
        factors = vec![inner[0], f.mul(inner[1], factors[1]).ok()?];
    }
    let (sides, scale) = (arguments(edit, factors[0], Map::Sub)?, f.label(factors[1], "scale"));
    let moved = f.mul(sides[1], scale).ok()?;
    let shift = bias.map_or_else(|| f.unary(Map::Neg, moved), |bias| f.sub(bias, moved)).ok()?;
    f.add(f.mul(sides[0], scale).ok()?, f.label(shift, "shift")).ok()
}

/// Plans in which one reader of a shared value sees it rounded, and the others do not: a kernel
/// computes its variance from the exact mean, and normalises with the stored one.
pub(super) fn rounded_for_one_reader(plan: &Plan, points: &[Id], format: Format) -> Vec<Plan> {
    let nodes = &plan.formula.nodes;
    let is_fused = |id: Id| matches!(nodes[id].op, Op::Map(_) | Op::View(_) | Op::Splice { .. });
    let sums = (0..nodes.len()).filter(|&id| !is_fused(id) && !nodes[id].args.is_empty());
    let readers: Vec<Id> = sums.chain(plan.formula.roots().into_iter().filter(|&id| is_fused(id))).collect();
    let read_by = |&reader: &Id| {
        let mut read = vec![false; nodes.len()];
        for id in (0..=reader).rev() {
            if id == reader || (read[id] && is_fused(id)) {
                nodes[id].args.iter().for_each(|&arg| read[arg] = true);
            }
        }
        read
    };
    let regions: Vec<Vec<bool>> = readers.iter().map(read_by).collect();
    let for_reader = |point: Id, reader: Id, read: &[bool]| {
        let edit = Edit::new(plan);
        edit.set_step(point, Step { round: None, ..plan.step(point).clone() });
        let mut moved = unmoved(&edit);
        moved[point] =
            edit.set_step(edit.f.unary(Map::Cast, point).ok()?, Step { round: Some(format), ..Step::default() });
        for id in (point + 1..=reader).filter(|&id| id == reader || (read[id] && is_fused(id))) {
            if nodes[id].args.iter().any(|&arg| moved[arg] != arg) {
                moved[id] = edit.copy(id, nodes[id].args.iter().map(|&arg| moved[arg]).collect()).ok()?;
            }
        }
        Some(edit.replace(reader, moved[reader], None)?.plan)
    };
    let shared = points.iter().filter(|&&point| regions.iter().filter(|read| read[point]).count() > 1);
    let pairs = shared.flat_map(|&point| {
        readers.iter().zip(&regions).filter(move |(_, read)| read[point]).map(move |pair| (point, pair))
    });
    pairs.filter_map(|(point, (&reader, read))| for_reader(point, reader, read)).collect()
}
