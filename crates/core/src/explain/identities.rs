//! Other short expressions for a node, found by their values: `1 - 1 / (1 + e)` is also `e / (1 + e)`.
//!
//! The operands are the values that a kernel has at hand, its saved outputs among them. Every expression of one
//! operation goes into a table. For each entry `a`, the `b` that `a + b`, `a * b` and so on would need is looked up.

use std::collections::HashMap;

use super::edit::{Edit, Rewritten};
use super::values::{SAMPLES, Values, are_equal, true_values};
use crate::Tensor;
use crate::formula::{Formula, Id, Map, Op};
use crate::plan::Plan;

const UNARY: [Map; 10] = [
    Map::Square,
    Map::Sqrt,
    Map::Reciprocal,
    Map::Abs,
    Map::Sign,
    Map::Exp,
    Map::Expm1,
    Map::Log,
    Map::Log1p,
    Map::Tanh,
];

/// The functions that may come last in an expression, each with its inverse.
const INVERSES: [(Map, Map); 4] =
    [(Map::Log, Map::Exp), (Map::Log1p, Map::Expm1), (Map::Exp, Map::Log), (Map::Expm1, Map::Log1p)];

/// The operands are the bits of a `u64`.
const MAX_OPERANDS: usize = 48;
const MAX_CONSTANTS: usize = 9;

/// Of the expressions for one node, so many of the shortest are kept.
const MAX_EXPRESSIONS: usize = 24;

/// How many operations deep the values of a row are opened, to be used beside those of its elements.
const OPENED_DEPTH: usize = 3;

#[derive(Clone, Copy)]
enum Kind {
    Node(Id),
    Constant(f64),
    /// Of two entries of the table. A function of one argument has it twice.
    Map(Map, [usize; 2]),
}

#[derive(Clone, Copy)]
struct Expression {
    kind: Kind,
    values: Values,
    /// The nodes that it reads, by their places in the table.
    operands: u64,
    operations: u8,
    /// It has a constant other than 1.
    has_constant: bool,
    /// It is positive, a weight, or a divisor already. Another divisor would bring a 0 / 0 that the kernel lacks.
    can_divide: bool,
}

fn is_positive(values: &Values) -> bool {
    values.iter().all(|&value| value > 0.0)
}

impl Expression {
    fn plain(kind: Kind, values: Values, operands: u64) -> Self {
        let has_constant = matches!(kind, Kind::Constant(value) if value != 1.0);
        Self { kind, values, operands, operations: 0, has_constant, can_divide: is_positive(&values) }
    }

    fn is_constant(&self, value: f64) -> bool {
        matches!(self.kind, Kind::Constant(own) if own == value)
    }

    /// Whether this shows that `other` has parts that cancel.
    fn is_reduced_from(&self, other: &Self) -> bool {
        let is_shorter = self.operations + u8::from(!other.has_constant) < other.operations;
        match self.operands == other.operands {
            true => is_shorter,
            false => self.operands & !other.operands == 0 && self.operations <= other.operations,
        }
    }
}

struct Table {
    entries: Vec<Expression>,
    by_value: HashMap<[u32; 2], Vec<usize>>,
}

fn key(first: f64, last: f64) -> [u32; 2] {
    [first, last].map(|value| (value as f32).to_bits())
}

fn second_operand(map: Map, first: f64, result: f64) -> f64 {
    match map {
        Map::Add => result - first,
        Map::Sub => first - result,
        Map::Mul => result / first,
        _ => first / result,
    }
}

impl Table {
    fn new(mut entries: Vec<Expression>) -> Self {
        let plain = entries.len();
        for a in 0..plain {
            let pairs = (0..plain).filter(|&b| b != a).flat_map(|b| {
                let maps = [Map::Sub, Map::Div, Map::Add, Map::Mul];
                maps.into_iter().take(if a < b { 4 } else { 2 }).map(move |map| (map, b))
            });
            for (map, b) in UNARY.map(|map| (map, a)).into_iter().chain(pairs) {
                entries.extend(applied(&entries, map, [a, b]));
            }
        }
        let mut by_value = HashMap::<_, Vec<usize>>::new();
        for (nth, entry) in entries.iter().enumerate() {
            by_value.entry(key(entry.values[0], entry.values[SAMPLES - 1])).or_default().push(nth);
        }
        Self { entries, by_value }
    }

    /// The expressions of up to three operations that have these values and read only `allowed`, the shortest first.
    fn equal_to(&self, target: &Values, allowed: u64) -> Vec<Expression> {
        let usable = |entry: &Expression| entry.operands & !allowed == 0;
        let mut found = Vec::new();
        for (a, entry) in self.entries.iter().enumerate().filter(|(_, entry)| usable(entry)) {
            found.extend(are_equal(target, &entry.values).then_some(*entry));
            for map in [Map::Add, Map::Sub, Map::Mul, Map::Div] {
                let [first, last] = [0, SAMPLES - 1].map(|at| second_operand(map, entry.values[at], target[at]));
                let partners = self.by_value.get(&key(first, last)).into_iter().flatten();
                let is_new = |b: usize| a < b || matches!(map, Map::Sub | Map::Div);
                let joined = partners
                    .filter(|&&b| is_new(b) && usable(&self.entries[b]))
                    .filter_map(|&b| applied(&self.entries, map, [a, b]));
                found.extend(joined.filter(|joined| are_equal(target, &joined.values)));
            }
        }
        for (outer, inverse) in INVERSES {
            let mut inner = [0.0; SAMPLES];
            inverse.values(&[target], &mut inner);
            let partners = self.by_value.get(&key(inner[0], inner[SAMPLES - 1])).into_iter().flatten();
            let joined = partners.filter_map(|&a| applied(&self.entries, outer, [a, a]));
            found.extend(joined.filter(|joined| usable(joined) && are_equal(target, &joined.values)));
        }
        found.sort_by_key(|expression| (expression.operations, expression.operands.count_ones()));
        let mut kept: Vec<Expression> = Vec::new();
        for expression in found {
            if !kept.iter().any(|shorter| shorter.is_reduced_from(&expression)) {
                kept.push(expression);
            }
        }
        kept
    }

    fn built(&self, edit: &Edit, expression: &Expression, shape: &[usize]) -> Option<Id> {
        match expression.kind {
            Kind::Node(id) => edit.f.reshape(id, shape).ok(),
            Kind::Constant(value) => edit.f.constant(value, shape, false).ok(),
            Kind::Map(map, args) => {
                let built = |&arg: &usize| Some(self.built(edit, &self.entries[arg], shape)?.into());
                edit.f.map(map, &args[..map.arity()].iter().map(built).collect::<Option<Vec<_>>>()?).ok()
            }
        }
    }
}

/// None for an operation that does nothing, or that gives the same value everywhere.
fn applied(entries: &[Expression], map: Map, args: [usize; 2]) -> Option<Expression> {
    let [a, b] = args.map(|arg| &entries[arg]);
    let is_idle = matches!(map, Map::Mul | Map::Div) && b.is_constant(1.0) || map == Map::Mul && a.is_constant(1.0);
    let mut values = [0.0; SAMPLES];
    map.values(&[&a.values, &b.values, &b.values], &mut values);
    let is_useful = values.iter().all(|value| value.is_finite()) && !are_equal(&values, &[values[0]; SAMPLES]);
    let is_safe = b.can_divide || !matches!(map, Map::Div | Map::Reciprocal);
    (is_useful && is_safe && !is_idle && !are_equal(&values, &a.values)).then_some(Expression {
        kind: Kind::Map(map, args),
        values,
        operands: a.operands | b.operands,
        operations: 1 + a.operations + if map.arity() == 1 { 0 } else { b.operations },
        has_constant: a.has_constant || b.has_constant,
        can_divide: a.can_divide && b.can_divide && (is_positive(&values) || matches!(map, Map::Mul | Map::Div)),
    })
}

/// The nodes of `count` elements that a kernel has at hand for the plan's first output, the latest first.
fn operands(edit: &Edit, count: usize) -> Vec<Id> {
    let formula = &edit.plan.formula;
    let saved = formula.outputs.iter().enumerate().filter(|(nth, output)| *nth == 0 || output.gradient.is_none());
    let roots: Vec<Id> = saved.map(|(_, output)| output.node).collect();
    let of_size = formula.ancestry(&roots).filter(|(_, node)| node.count() == count);
    let mut all: Vec<Id> = of_size.map(|(id, _)| formula.behind_reshapes(id)).collect();
    all.sort_by_key(|&id| std::cmp::Reverse(id));
    all.dedup();
    // A logistic function may be written with either sign.
    let mirrored =
        |&id: &Id| edit.f.unary(Map::Exp, edit.f.unary(Map::Neg, formula.args_of(id, Map::Exp)?[0]).ok()?).ok();
    all.extend(all.iter().filter_map(mirrored).collect::<Vec<_>>());
    let mut start = 0;
    for _ in 0..OPENED_DEPTH {
        let views = all[start..].iter().filter(|&&id| matches!(edit.f.node(id).op, Op::View(_)));
        let opened: Vec<Id> = views.filter_map(|&id| edit.open(id)).flat_map(|(_, args)| args).collect();
        start = all.len();
        for id in opened {
            all.extend((!all.iter().any(|&known| edit.f.node(known) == edit.f.node(id))).then_some(id));
        }
    }
    all.retain(|&id| !edit.f.is_integer(id) && edit.f.node(id).constant().is_none());
    all.truncate(MAX_OPERANDS);
    all
}

fn constants(formula: &Formula) -> Vec<f64> {
    let mut all = vec![1.0, 2.0, 0.5];
    for value in formula.constants().into_iter().flat_map(|value| [value.abs(), 1.0 / value.abs()]) {
        all.extend((value.is_normal() && !all.contains(&value)).then_some(value));
    }
    all.truncate(MAX_CONSTANTS);
    all
}

/// For each node, a bit for each choice that it depends on. Samples may all take one side of a choice, and cannot
/// show that it is needed.
fn choices(formula: &Formula) -> Vec<u64> {
    let (mut bits, mut count) = (Vec::<u64>::new(), 0);
    for node in &formula.nodes {
        let is_choice = matches!(node.op, Op::Map(Map::Where | Map::Max | Map::Min));
        count += usize::from(is_choice);
        bits.push(node.args.iter().fold(u64::from(is_choice) << (count % 64), |all, &arg| all | bits[arg]));
    }
    bits
}

/// The plans in which one of `targets`, which have `count` elements each, has another expression.
fn of_size(plan: &Plan, inputs: &[Tensor], targets: &[Id], count: usize) -> Option<Vec<Rewritten>> {
    let base = Edit::new(plan);
    let (operands, formula) = (operands(&base, count), base.formula());
    let values = true_values(plan, formula.clone(), inputs, &[&operands[..], targets].concat())?;
    let nodes = operands.iter().zip(&values).enumerate();
    let divisions = formula.nodes.iter().filter(|node| matches!(node.op, Op::Map(Map::Div | Map::Reciprocal)));
    let divisors: Vec<Id> = divisions.filter_map(|node| Some(formula.behind_views(*node.args.last()?))).collect();
    let nodes = nodes.map(|(nth, (&id, &values))| {
        let plain = Expression::plain(Kind::Node(id), values, 1 << nth);
        let source = formula.behind_views(id);
        let is_weight = formula.nodes[source].args.is_empty() && formula.nodes[source].count() < count;
        Expression { can_divide: plain.can_divide || is_weight || divisors.contains(&source), ..plain }
    });
    let constants = constants(&formula).into_iter();
    let constants = constants.map(|value| Expression::plain(Kind::Constant(value), [value; SAMPLES], 0));
    let (table, choices) = (Table::new(nodes.chain(constants).collect()), choices(&formula));
    let ancestries: Vec<Vec<bool>> = operands.iter().map(|&id| formula.needed(&[id])).collect();
    let chosen = |bits: u64| (0..operands.len()).filter(move |nth| bits >> nth & 1 == 1);

    let mut found = Vec::new();
    for (&target, values) in targets.iter().zip(&values[operands.len()..]) {
        let allowed = (0..operands.len()).filter(|&nth| !ancestries[nth][target]).fold(0, |bits, nth| bits | 1 << nth);
        let keeps_choices = |expression: &&Expression| {
            choices[target] & !chosen(expression.operands).fold(0, |all, nth| all | choices[operands[nth]]) == 0
        };
        for expression in table.equal_to(values, allowed).iter().filter(keeps_choices).take(MAX_EXPRESSIONS) {
            let edit = base.copied();
            let new = table.built(&edit, expression, &formula.nodes[target].shape);
            found.extend(new.and_then(|new| edit.replace(target, new, None)));
        }
    }
    Some(found)
}

/// The plans in which one pointwise step of the first output has another expression.
pub(super) fn all(plan: &Plan, inputs: &[Tensor]) -> Vec<Rewritten> {
    let formula = &plan.formula;
    let steps = formula.ancestry(&[formula.outputs[0].node]);
    let mut targets: Vec<Id> =
        steps.filter(|(_, node)| node.map().is_some() && node.rounds() && node.count() > 0).map(|(id, _)| id).collect();
    let count = |id: Id| formula.nodes[id].count();
    targets.sort_by_key(|&id| count(id));
    let sizes = targets.chunk_by(|&a, &b| count(a) == count(b));
    sizes.filter_map(|targets| of_size(plan, inputs, targets, count(targets[0]))).flatten().collect()
}
