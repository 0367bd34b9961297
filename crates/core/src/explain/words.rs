//! A plan in words: its steps.

use crate::formula::names::{known_as, role};
use crate::formula::{Id, Map, Op};
use crate::numbers::Short;
use crate::plan::welford::Moment;
use crate::plan::{Narrowing, Plan};

/// Longer expressions get a step of their own.
const LONGEST_INLINED: usize = 40;

/// What a form starts with that changes the mathematics.
pub(super) const FAULT: &str = "a fault in the mathematics";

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
    let borrowed = step.borrowed.as_ref().map(|framework| format!("borrowed from {framework}"));
    let library = step.library.map(|library| format!("from {library}"));
    let wide = step.wide.then(|| "kept in float64".to_string());
    let fused = step.fused.then(|| "fused into its addition".to_string());
    [factors, sum, bias, library, borrowed, wide, fused, step.round.map(|format| format!("rounded to {format}"))]
        .into_iter()
        .flatten()
        .collect()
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
pub(super) struct Term(pub String, pub u8);

pub(super) const ATOM: u8 = 9;

impl Term {
    pub fn binding(&self, least: u8) -> String {
        if self.1 < least { format!("({})", self.0) } else { self.0.clone() }
    }
}

pub(super) fn expression(plan: &Plan, id: Id, terms: &[Term]) -> Term {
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
            call(if welford.moment == Moment::Mean { "mean" } else { "squared_deviations" })
        }
        Op::Reduce { fold: kind, .. } => call(&fold(kind)),
        Op::Scan { fold: kind, .. } => call(&format!("running {}", fold(kind))),
        Op::Contract if node.args.len() > 2 => Term(format!("{} + {}", arg(2).binding(1), infix(" @ ", 2).0), 1),
        Op::Contract => infix(" @ ", 2),
        Op::Gather { .. } | Op::Scatter { .. } | Op::Select { .. } | Op::Factorize(_) => call(&role(formula, id)),
    }
}

/// A node that gets a line of its own.
pub(super) struct Line {
    pub id: Id,
    pub name: String,
    pub expression: String,
}

/// The lines, and for each node how later lines mention it.
pub(super) fn lines(plan: &Plan) -> (Vec<Line>, Vec<Term>) {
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

/// For each node its expression, in words that do not depend on where the plan rounds.
pub(super) fn places(plan: &Plan) -> Vec<String> {
    let mut plain = plan.clone();
    plain.steps.retain(|_, step| step.welford.is_some());
    let (lines, terms) = lines(&plain);
    let mut places: Vec<String> = terms.into_iter().map(|term| term.0).collect();
    lines.into_iter().for_each(|line| places[line.id] = line.expression);
    places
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
    let forms =
        plan.forms.iter().map(|form| if form.starts_with(FAULT) { form.clone() } else { format!("form: {form}") });
    [opening].into_iter().chain(forms).chain(lines(plan).0.into_iter().map(step)).collect()
}
