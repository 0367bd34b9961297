//! What people call the nodes of a formula.

use super::{Fold, Formula, Id, Map, Op};
use crate::formula::forms::squared_distance;

/// The name that a person would give a node, if it has more of one than its operation.
pub(crate) fn known_as(formula: &Formula, id: Id) -> Option<String> {
    let node = &formula.nodes[id];
    let arg = |nth: usize| formula.behind_views(node.args[nth]);
    let is_spread = |id| known_as(formula, id).is_some_and(|name| name == "variance" || name == "mean square");
    let name = match node.op {
        Op::Input(input) => &formula.inputs[input].name,
        _ if formula.labels.contains_key(&id) => &formula.labels[&id],
        Op::Map(Map::Cast) => return known_as(formula, arg(0)).map(|name| format!("stored {name}")),
        Op::Map(Map::Div) if formula.nodes[arg(1)].constant().is_some() && formula.nodes[arg(0)].is_sum() => {
            let terms = formula.behind_views(formula.nodes[arg(0)].args[0]);
            match formula.nodes[terms].op {
                _ if squared_distance(formula, arg(0)).is_some() => "variance",
                Op::Map(Map::Square) => "mean square",
                _ => "mean",
            }
        }
        Op::Map(Map::Rsqrt) if formula.nodes[arg(0)].args.iter().any(|&id| is_spread(formula.behind_views(id))) => {
            "rstd"
        }
        _ => return None,
    };
    Some(name.into())
}

/// A node's name, or else what its operation is called.
pub(crate) fn role(formula: &Formula, id: Id) -> String {
    let node = &formula.nodes[id];
    let is_exponent = || formula.nodes.iter().any(|user| user.op == Op::Map(Map::Pow) && user.args[1] == id);
    let operation = match node.op {
        Op::Constant(_) if is_exponent() => "exponent",
        Op::Constant(_) => "constant",
        Op::Map(Map::Add) => "addition",
        Op::Map(Map::Sub) => "difference",
        Op::Map(Map::Mul) => "product",
        Op::Map(Map::Div) => "quotient",
        Op::Map(Map::Pow) => "power",
        Op::Map(Map::Sqrt) => "root",
        Op::Map(Map::Rsqrt) => "inverse root",
        Op::Map(Map::Exp | Map::Exp2) => "exponential",
        Op::Map(Map::Log) => "logarithm",
        Op::Map(Map::Cast) => "copy",
        Op::Map(Map::Where) => "choice",
        Op::Map(Map::Abs) => "magnitude",
        Op::Map(map) => map.name(),
        Op::Reduce { fold, .. } | Op::Scan { fold, .. } => match fold {
            Fold::Sum => "sum",
            Fold::Product => "product",
            Fold::Max => "max",
            Fold::Min => "min",
        },
        Op::Contract => "matmul",
        Op::Factorize(_) => "factorization",
        Op::Position => "index",
        Op::Gather { .. } => "gather",
        Op::Scatter { .. } => "scatter",
        Op::Select { .. } => "argsort",
        Op::Input(_) | Op::View(_) | Op::Splice { .. } => "window",
    };
    known_as(formula, id).unwrap_or_else(|| operation.into())
}
