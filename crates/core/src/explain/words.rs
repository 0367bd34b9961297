//! A plan in words: its steps, and where two plans differ.

use std::collections::HashMap;

use crate::formula::names::{known_as, role};
use crate::formula::{Fold, Formula, Id, Map, Op};
use crate::plan::{Narrowing, Plan};
use crate::random::Key;
use crate::verdict::Short;
use crate::welford::Moment;

/// Longer expressions get a step of their own.
const LONGEST_INLINED: usize = 40;

/// How a step departs from plain arithmetic, in clauses.
pub(super) fn clauses(plan: &Plan, id: Id) -> Vec<String> {
    let step = plan.step(id);
    let factors = step.factors.map(|narrowing| match narrowing {
        Narrowing::Round(format) => format!("its factors rounded to {format}"),
        Narrowing::Truncate(format) => format!("its factors truncated to {format}"),
    });
    let accumulator = step.sum.map_or(plan.working, |sum| sum.accumulator);
    let manner = step.welford.map_or(format!("added in {accumulator}"), |welford| welford.to_string());
    let order = step.trees.as_ref().map(ToString::to_string).or(step.sum.map(|sum| sum.order.to_string()));
    let sum = step.unit.map(|unit| unit.to_string()).or(order.map(|order| format!("{manner} {order}")));
    let node = &plan.formula.nodes[id];
    let bias = (node.op == Op::Contract && node.args.len() > 2).then(|| "starting from its bias".to_string());
    let fused = step.fused.then(|| "fused into its addition".to_string());
    [factors, sum, bias, fused, step.round.map(|format| format!("rounded to {format}"))].into_iter().flatten().collect()
}

/// Hands out each name once; a later request gets a number.
#[derive(Default)]
pub(super) struct Names(pub Vec<String>);

impl Names {
    pub fn unique(&mut self, name: &str) -> String {
        let mut numbered = [name.to_string()].into_iter().chain((2..).map(|nth| format!("{name}_{nth}")));
        let free = numbered.find(|name| !self.0.contains(name)).unwrap_or_default();
        self.0.push(free.clone());
        free
    }
}

/// An expression, and how tightly its outermost operation binds.
#[derive(Clone, Default)]
struct Term(String, u8);

const ATOM: u8 = 9;

impl Term {
    fn binding(&self, least: u8) -> String {
        if self.1 < least { format!("({})", self.0) } else { self.0.clone() }
    }
}

fn expression(plan: &Plan, id: Id, terms: &[Term]) -> Term {
    let formula = &plan.formula;
    let node = &formula.nodes[id];
    let arg = |nth: usize| &terms[node.args[nth]];
    let infix =
        |sign: &str, binds| Term(format!("{}{sign}{}", arg(0).binding(binds), arg(1).binding(binds + 1)), binds);
    let call = |name: &str| {
        let args: Vec<&str> = node.args.iter().map(|&arg| &terms[arg].0[..]).collect();
        Term(format!("{name}({})", args.join(", ")), ATOM)
    };
    let fold = |fold| format!("{fold:?}").to_lowercase();
    match node.op {
        Op::Constant(number) => Term(Short(number.0, 7).to_string(), ATOM),
        Op::Input(_) | Op::Position => Term(role(formula, id), ATOM),
        Op::View(_) | Op::Map(Map::Cast | Map::Settled | Map::Accumulated) => arg(0).clone(),
        Op::Splice { .. } if node.args[1..].iter().all(|&arg| formula.nodes[arg].constant().is_some()) => {
            arg(0).clone()
        }
        Op::Splice { .. } => call("concat"),
        Op::Map(Map::Equal) => infix(" == ", 0),
        Op::Map(Map::Less) => infix(" < ", 0),
        Op::Map(Map::LessEqual) => infix(" <= ", 0),
        Op::Map(Map::Add) => infix(" + ", 1),
        Op::Map(Map::Sub) => infix(" - ", 1),
        Op::Map(Map::Mul) => infix(" * ", 2),
        Op::Map(Map::Div) => infix(" / ", 2),
        Op::Map(Map::Reciprocal) => Term(format!("1 / {}", arg(0).binding(3)), 2),
        Op::Map(Map::Neg) => Term(format!("-{}", arg(0).binding(3)), 2),
        Op::Map(Map::Pow) => Term(format!("{}^{}", arg(0).binding(ATOM), arg(1).binding(ATOM)), 3),
        Op::Map(Map::Square) => Term(format!("{}^2", arg(0).binding(ATOM)), 3),
        Op::Map(Map::Abs) => Term(format!("|{}|", arg(0).0), ATOM),
        Op::Map(map) => call(map.name()),
        Op::Reduce { .. } if let Some(welford) = plan.step(id).welford => {
            call(if welford.moment == Moment::Mean { "mean" } else { "squared deviations" })
        }
        Op::Reduce { fold: kind, .. } => call(&fold(kind)),
        Op::Scan { fold: kind, .. } => call(&format!("running {}", fold(kind))),
        Op::Contract if node.args.len() > 2 => Term(format!("{} + {}", arg(2).binding(1), infix(" @ ", 2).0), 1),
        Op::Contract => infix(" @ ", 2),
        Op::Gather { .. } | Op::Scatter { .. } | Op::Select { .. } => call(&role(formula, id)),
    }
}

/// A node that gets a line of its own.
struct Line {
    id: Id,
    name: String,
    expression: String,
}

/// The lines, and for each node how later lines mention it.
fn lines(plan: &Plan) -> (Vec<Line>, Vec<Term>) {
    let formula = &plan.formula;
    let mut names = Names(formula.inputs.iter().map(|input| input.name.clone()).collect());
    let (mut terms, mut lines) = (vec![Term::default(); formula.nodes.len()], Vec::new());
    for (id, node) in formula.ancestry(&formula.roots()) {
        let (term, known) = (expression(plan, id, &terms), known_as(formula, id));
        let output = formula.outputs.iter().find(|output| formula.behind_views(output.node) == id);
        let is_named = known.is_some() && !matches!(node.op, Op::Input(_));
        terms[id] = if node.integer && is_named && output.is_none() {
            Term(role(formula, id), ATOM)
        } else if is_named || output.is_some() || plan.steps.contains_key(&id) || term.0.len() > LONGEST_INLINED {
            let name = output.filter(|_| !is_named).map_or_else(|| role(formula, id), |output| output.name.clone());
            let name = names.unique(&name);
            lines.push(Line { id, name: name.clone(), expression: term.0 });
            Term(name, ATOM)
        } else {
            term
        };
    }
    (lines, terms)
}

/// For each node its name among the plan's steps, or else its expression.
pub(super) fn mentions(plan: &Plan) -> Vec<String> {
    lines(plan).1.into_iter().map(|term| term.0).collect()
}

/// The plan as short steps, such as "mean, rounded to float16: sum(x) / 512".
pub fn steps(plan: &Plan) -> Vec<String> {
    let step = |line: Line| {
        let output = plan.formula.outputs.iter().find(|output| plan.formula.behind_views(output.node) == line.id);
        let stored = output.filter(|output| plan.step(line.id).round != output.dtype.format());
        let stored = stored.map(|output| format!("stored as {}", output.dtype));
        let words: Vec<String> = [line.name].into_iter().chain(clauses(plan, line.id)).chain(stored).collect();
        format!("{}: {}", words.join(", "), line.expression)
    };
    let opening = format!("arithmetic in {}", plan.working);
    let forms = plan.forms.iter().map(|form| format!("form: {form}"));
    [opening].into_iter().chain(forms).chain(lines(plan).0.into_iter().map(step)).collect()
}

/// For each node, a key that is equal for equal mathematics in any form: its value on a tiny made-up row.
fn meanings(formula: &Formula) -> Vec<String> {
    const ROW: usize = 6;
    let mut values: Vec<[f64; ROW]> = Vec::new();
    for node in &formula.nodes {
        let arg = |nth: usize| values[node.args[nth % node.args.len()]];
        let made_up =
            |seed| std::array::from_fn(|at| (0.5 + Key::new(seed).uniform(at as u64)) * [1.0, 1.0, -1.0][at % 3]);
        let mut value = [0.0; ROW];
        match node.op {
            Op::Input(input) => value = made_up(input as u64),
            Op::Position => value = made_up(u64::MAX - node.count() as u64),
            Op::Constant(number) => value.fill(number.0),
            Op::View(_) | Op::Splice { .. } => value = arg(0),
            Op::Map(map) => map.values(&[&arg(0), &arg(1), &arg(2)], &mut value),
            Op::Reduce { fold: Fold::Sum, axis } => {
                let terms = formula.nodes[node.args[0]].shape[axis] as f64;
                value.fill(arg(0).iter().sum::<f64>() * terms / ROW as f64);
            }
            _ => value.fill(arg(0).iter().zip(arg(1)).zip(made_up(1 << 32)).map(|((a, b), c)| a * c + b * b).sum()),
        }
        values.push(value);
    }
    values.iter().map(|value| value.map(|number| format!("{number:.7e}")).concat()).collect()
}

/// What `second` does that `first` does not, and the reverse: the change that turns one into the other.
pub fn differences(first: &Plan, second: &Plan) -> Vec<String> {
    let departures = |plan: &Plan| {
        let meanings = meanings(&plan.formula);
        let mut found: Vec<((String, String), String)> = Vec::new();
        for line in lines(plan).0 {
            let worded = |clause: String| {
                ((meanings[line.id].clone(), clause.clone()), format!("{}, {clause}: {}", line.name, line.expression))
            };
            found.extend(clauses(plan, line.id).into_iter().map(worded));
        }
        let whole =
            plan.forms.iter().map(|form| format!("form: {form}")).chain([format!("arithmetic in {}", plan.working)]);
        whole.map(|words| ((String::new(), words.clone()), words)).chain(found).collect::<Vec<_>>()
    };
    let only_in = |one: &Plan, other: &Plan, verb: &str| -> Vec<String> {
        let shared: HashMap<_, _> = departures(other).into_iter().collect();
        departures(one)
            .into_iter()
            .filter(|(key, _)| !shared.contains_key(key))
            .map(|(_, words)| format!("{verb} {words}"))
            .collect()
    };
    [only_in(first, second, "drop"), only_in(second, first, "add")].concat()
}
