//! An edit in the user's terms: the reference's own operators, arguments and numbers.

use crate::edits::catalogue::Edit;
use crate::edits::masks::MaskEdge;
use crate::edits::quantisation_words::bug_in_words;
use crate::formula::names::{known_as, role};
use crate::formula::{Formula, Id, Map, Op};
use crate::numbers::Short;

const DIGITS: usize = 7;

/// The most levels and characters of an expression that is still easy to read.
const MAX_DEPTH: usize = 9;
const MAX_LENGTH: usize = 80;

/// As Python prints it, which is how the user wrote it.
fn written(value: Short) -> String {
    match value.to_string().split_once("e-") {
        Some((digits, exponent)) => format!("{digits}e-{exponent:0>2}"),
        None => value.to_string(),
    }
}

fn number(value: f64) -> String {
    written(Short(value, DIGITS))
}

/// The reference's own name for a number that a node uses, in brackets.
fn name_of(formula: &Formula, id: Id, number: f64) -> Option<String> {
    formula.origin(id).names.iter().find(|known| known.0 == number).map(|known| format!(" ({})", known.1))
}

/// The operator that the reference called, as its user knows it.
fn call(formula: &Formula, id: Id) -> Option<String> {
    let name = formula.origin(id).call.as_deref()?.trim_start_matches('_');
    let name = if name.starts_with("scaled_dot_product") { "attention" } else { name.trim_start_matches("linalg_") };
    Some(name.trim_start_matches("native_").trim_end_matches("_data").trim_end_matches("_forward").into())
}

pub fn value_in_words(formula: &Formula, id: Id) -> String {
    let id = formula.behind_views(id);
    match (&formula.nodes[id].op, known_as(formula, id)) {
        (Op::Constant(constant), _) => number(constant.0),
        (Op::Map(Map::Cast | Map::Accumulated), _) => value_in_words(formula, formula.nodes[id].args[0]),
        (Op::Input(_), Some(name)) if !["captured", "constant"].contains(&&name[..]) => name,
        (Op::Input(_), _) => "a captured tensor".into(),
        (Op::Map(Map::Sub), None) if call(formula, id).is_some_and(|call| call.ends_with("softmax")) => {
            "the softmax's input".into()
        }
        (Op::Map(Map::Neg), None) => format!("minus {}", value_in_words(formula, formula.nodes[id].args[0])),
        (Op::Map(Map::Mul), None) => {
            let [a, b] = [0, 1].map(|which| &formula.nodes[formula.behind_views(formula.nodes[id].args[which])]);
            let names = || [0, 1].map(|which| value_in_words(formula, formula.nodes[id].args[which])).join(" * ");
            if a.args.is_empty() && b.args.is_empty() { names() } else { "the product".into() }
        }
        _ => format!("the {}", role(formula, id)),
    }
}

/// The sign of an arithmetic step that has no name.
fn sign_of(formula: &Formula, id: Id) -> Option<&'static str> {
    let sign = match formula.nodes[id].op {
        Op::Map(Map::Add) => "+",
        Op::Map(Map::Sub) => "-",
        Op::Map(Map::Mul) => "*",
        Op::Map(Map::Div) => "/",
        _ => return None,
    };
    known_as(formula, id).is_none().then_some(sign)
}

/// A value as it would be written in code. None if that takes more than `depth` levels, or a step that is not plain.
fn expression(formula: &Formula, id: Id, depth: usize) -> Option<String> {
    let id = formula.behind_views(id);
    let node = &formula.nodes[id];
    let arg = |nth: usize| expression(formula, node.args[nth], depth.checked_sub(1)?);
    match (&node.op, sign_of(formula, id)) {
        (Op::Map(Map::Mul), _) if formula.nodes[node.args[1]].constant() == Some(1.0) => arg(0),
        (Op::Map(Map::Neg), _) => Some(format!("-{}", arg(0)?)),
        (Op::Map(Map::Reciprocal), _) => Some(format!("(1 / {})", arg(0)?)),
        (_, Some(sign)) => Some(format!("({} {sign} {})", arg(0)?, arg(1)?)),
        (Op::Constant(_) | Op::Input(_), _) => Some(value_in_words(formula, id)),
        (Op::Map(Map::Cast | Map::Accumulated), _) => expression(formula, node.args[0], depth),
        _ if let Some(name) = known_as(formula, id) => Some(name),
        (Op::Map(map), _) if node.args.len() == 1 => {
            let inner = arg(0)?;
            Some(if inner.starts_with('(') {
                format!("{}{inner}", map.name())
            } else {
                format!("{}({inner})", map.name())
            })
        }
        _ => None,
    }
}

/// Whether a node is a limit that keeps values inside the dtype which they are cast to next.
fn saturates(formula: &Formula, id: Id) -> bool {
    let is_limit = |id: Id| matches!(formula.nodes[id].op, Op::Map(Map::Max | Map::Min));
    let users = formula.nodes.iter().enumerate().filter(|(_, user)| user.args.first() == Some(&id));
    is_limit(id)
        && users.into_iter().any(|(user, node)| {
            matches!(node.op, Op::Map(Map::Quantize(_)))
                || (node.integer && node.op == Op::Map(Map::Trunc))
                || saturates(formula, user)
        })
}

/// One step that passes on its argument `kept`.
fn without(formula: &Formula, id: Id, kept: usize) -> String {
    let node = &formula.nodes[id];
    let other = || {
        let name = formula.nodes[node.args[1 - kept]].constant().and_then(|number| name_of(formula, id, number));
        value_in_words(formula, node.args[1 - kept]) + &name.unwrap_or_default()
    };
    let named = |otherwise: &str| call(formula, id).unwrap_or(otherwise.into());
    let has_no_name = || {
        let id = formula.behind_views(node.args[1 - kept]);
        sign_of(formula, id).is_some() && (formula.nodes[id].op != Op::Map(Map::Mul) || other() == "the product")
    };
    let spelt = || expression(formula, node.args[1 - kept], MAX_DEPTH).filter(|text| text.len() <= MAX_LENGTH);
    match node.op {
        Op::Map(Map::Mul) if has_no_name() => {
            spelt().map_or("one of its factors".into(), |factor| format!("multiplying by {factor}"))
        }
        Op::Map(Map::Div) if has_no_name() => {
            spelt().map_or("one of its divisors".into(), |divisor| format!("dividing by {divisor}"))
        }
        Op::Map(Map::Add) => format!("adding {}", other()),
        Op::Map(Map::Sub) => format!("subtracting {}", other()),
        Op::Map(Map::Mul) => format!("multiplying by {}", other()),
        Op::Map(Map::Div) => format!("dividing by {}", other()),
        Op::Map(Map::Max | Map::Min) if saturates(formula, id) => format!("saturating at {}", other()),
        Op::Map(Map::Max) => format!("the {}'s lower limit, {}", named("maximum"), other()),
        Op::Map(Map::Min) => format!("the {}'s upper limit, {}", named("minimum"), other()),
        Op::Map(Map::Where) => format!("the {}'s choice", named("where")),
        Op::Map(Map::Abs) => "the abs".into(),
        Op::Map(Map::Neg) => "the minus sign".into(),
        _ => format!("the {}", role(formula, id)),
    }
}

fn sum(formula: &Formula, sums: &[Id]) -> String {
    match sums {
        [id] => known_as(formula, *id)
            .or(call(formula, *id).filter(|call| call != "mm"))
            .map_or_else(|| value_in_words(formula, *id), |name| format!("the {name}")),
        _ => "each sum".into(),
    }
}

pub fn edit_in_words(formula: &Formula, output: usize, edit: &Edit) -> String {
    let how = match *edit {
        Edit::Without(ref path) => match path[..] {
            [(id, kept)] => format!("without {}", without(formula, id, kept)),
            _ if saturates(formula, path[0].0) => "without saturation: the clamp before the cast is missing".into(),
            _ => format!("without the {}", call(formula, path[0].0).unwrap_or_default()),
        },
        Edit::Constant { ref uses, old, new } => {
            let place = known_as(formula, uses[0].0).filter(|_| uses.len() == 1).map(|name| format!(" in the {name}"));
            let name = uses.iter().find_map(|&(id, _)| name_of(formula, id, old)).unwrap_or_default();
            let [new, old] = Short::apart(new, old, DIGITS).map(written);
            format!("with {new} in place of {old}{name}{}", place.unwrap_or_default())
        }
        Edit::Factor { node, factor } => {
            let [factor, _] = Short::apart(factor, 1.0, DIGITS).map(written);
            match node == formula.behind_views(formula.outputs[output].node) {
                true => format!("times {factor}"),
                false => format!("with {} times {factor}", value_in_words(formula, node)),
            }
        }
        Edit::Added { at: (id, _), amount } if formula.nodes[id].args.is_empty() => {
            format!("with {} added to {}", number(amount), value_in_words(formula, id))
        }
        Edit::Added { at: (id, 1), amount } => {
            format!(
                "with {} added to the divisor, {}",
                number(amount),
                value_in_words(formula, formula.nodes[id].args[1])
            )
        }
        Edit::Added { at: (id, _), amount } => {
            format!("with {} added inside the {}", number(amount), role(formula, id))
        }
        Edit::Lookalike { lookalike, .. } => format!("with {}", lookalike.words),
        Edit::Epsilon { epsilon, outside, .. } => {
            format!("with {} added {} the root", number(epsilon), if outside { "outside" } else { "inside" })
        }
        Edit::Index { at: (id, _), by } => match formula.nodes[id].op {
            Op::Input(_) => {
                format!("with {0} {1} 1 in place of {0}", value_in_words(formula, id), if by > 0.0 { "+" } else { "-" })
            }
            _ => format!("with an index off by one in the {}", call(formula, id).unwrap_or_else(|| role(formula, id))),
        },
        Edit::Shortened { ref sums, kept, terms, .. } => {
            format!("without the last {} of the {terms} terms of {}", terms - kept, sum(formula, sums))
        }
        Edit::FirstTerm { sum: id, times: 0.0 } => format!("without the first term of {}", sum(formula, &[id])),
        Edit::FirstTerm { sum: id, .. } => format!("with the first term of {} counted twice", sum(formula, &[id])),
        Edit::QuantisationBug(ref bug) => bug_in_words(formula, output, bug),
        Edit::MaskEdge(MaskEdge { keeps_more, at_start, .. }) => format!(
            "with its mask off by one: each row keeps one element {} at its {}",
            if keeps_more { "more" } else { "fewer" },
            if at_start { "start" } else { "end" }
        ),
        Edit::Exchanged(first, second) => {
            format!("with {} and {} exchanged", formula.inputs[first].name, formula.inputs[second].name)
        }
    };
    format!("it computes the reference {how}")
}
