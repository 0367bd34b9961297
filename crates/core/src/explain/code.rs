//! A step of a plan as an expression of code, which shows how it rounds.

use super::words::{ATOM, Term, clauses, expression};
use crate::Format;
use crate::formula::names::known_as;
use crate::formula::{Id, Map, Op};
use crate::plan::Plan;

fn call(name: &str, args: &[&str]) -> Term {
    Term(format!("{name}({})", args.join(", ")), ATOM)
}

/// `fma(a, b, c)`, for an addition or a subtraction with a fused product.
fn fused(plan: &Plan, id: Id, terms: &[Term]) -> Option<Term> {
    let (formula, node) = (&plan.formula, &plan.formula.nodes[id]);
    let side = node.args.iter().position(|&arg| plan.step(formula.behind_views(arg)).fused)?;
    let factors = &formula.nodes[formula.behind_views(node.args[side])].args;
    let signed = |id: Id, own: usize| match node.op == Op::Map(Map::Sub) && own == 1 {
        true => format!("-{}", terms[id].binding(ATOM)),
        false => terms[id].0.clone(),
    };
    let last = &terms[*factors.last()?].0;
    Some(call("fma", &[&signed(factors[0], side), last, &signed(node.args[1 - side], 1 - side)]))
}

/// `terms` has the expressions or the names of the nodes before it.
pub(super) fn code(plan: &Plan, id: Id, terms: &[Term]) -> Term {
    let (node, step) = (&plan.formula.nodes[id], plan.step(id));
    let args: Vec<&str> = node.args.iter().map(|&arg| &terms[arg].0[..]).collect();
    let plain = match node.op {
        _ if node.integer
            && let Some(name) = known_as(&plan.formula, id) =>
        {
            Term(name.replace(' ', "_"), ATOM)
        }
        Op::View(ref layout) if (1..plan.formula.nodes[node.args[0]].count()).contains(&node.count()) => {
            call("slice", &[args[0], &layout.position(0).to_string()])
        }
        Op::Constant(number) => {
            let is_wide = step.wide || plan.working == Format::Float64;
            let text = if is_wide { format!("{:?}", number.0) } else { format!("{:?}", number.0 as f32) };
            Term(text.trim_end_matches(".0").into(), ATOM)
        }
        Op::Map(Map::Add | Map::Sub) if let Some(term) = fused(plan, id, terms) => term,
        Op::Map(map) if let Some(library) = step.library => {
            call(&format!("{}_{}", library.prefix(), map.name()), &args)
        }
        Op::Map(map @ (Map::Pow | Map::Abs)) => call(map.name(), &args),
        Op::Map(Map::Square) if terms[node.args[0]].0.contains([' ', '(', '-']) => call("square", &args),
        Op::Map(Map::Square) => Term(format!("{0} * {0}", args[0]), 2),
        Op::Map(_) | Op::View(_) | Op::Input(_) => expression(plan, id, terms),
        _ => {
            let mut how = clauses(&plan.clone().with(id, |step| step.round = None), id);
            let is_fused = node.args.iter().any(|&arg| plan.step(plan.formula.behind_views(arg)).fused);
            how.extend(is_fused.then(|| "products fused".into()));
            let (Term(text, binds), how) = (expression(plan, id, terms), format!("\"{}\"", how.join(", ")));
            match text.strip_suffix(')').filter(|_| binds == ATOM) {
                _ if how.len() == 2 => Term(text, binds),
                Some(open) => Term(format!("{open}, {how})"), ATOM),
                None => call("matmul", &[&text, &how]),
            }
        }
    };
    let format = step.round.or(step.wide.then_some(Format::Float64));
    format.map_or(plain.clone(), |format| call(&format.to_string(), &[&plain.0]))
}
