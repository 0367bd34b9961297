//! The changes that turn one plan into another. Steps are paired by their mathematics, not by their names.

use super::words::{clauses, lines};
use super::{A_MATCH, percent};
use crate::formula::{Fold, Formula, Op};
use crate::numbers::random::Key;
use crate::plan::Plan;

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

/// A way in which a plan departs from plain arithmetic.
struct Departure {
    /// The mathematics of its place, and what happens there.
    key: (String, String),
    words: String,
}

fn departures(plan: &Plan) -> Vec<Departure> {
    let whole =
        plan.forms.iter().map(|form| format!("form: {form}")).chain([format!("arithmetic in {}", plan.working)]);
    let mut found: Vec<Departure> =
        whole.map(|words| Departure { key: (String::new(), words.clone()), words }).collect();
    let meanings = meanings(&plan.formula);
    for line in lines(plan).0 {
        // Words leave out part of a large tree.
        let trees = plan.step(line.id).trees.as_ref().map_or(String::new(), |trees| format!("{trees:?}"));
        found.extend(clauses(plan, line.id).into_iter().map(|clause| Departure {
            words: format!("{}, {clause}: {}", line.name, line.expression),
            key: (meanings[line.id].clone(), if clause.contains('[') { clause + &trees } else { clause }),
        }));
    }
    found
}

fn warning(plan: &Plan, which: &str) -> Option<String> {
    let fit = plan.fit.as_ref().filter(|fit| fit.matched < A_MATCH || (fit.matched < 1.0 && fit.library.is_some()))?;
    let cause = fit.library.as_ref().map_or("the kernels may differ in other ways too", String::as_str);
    Some(format!("warning: the {which} plan gives only {}% of its kernel's bits; {cause}", percent(fit.matched)))
}

/// What to drop from `first` and what to add to it to make it `second`, after a warning for each plan that does not
/// match its kernel.
pub fn differences(first: &Plan, second: &Plan) -> Vec<String> {
    let only_in = |one: &Plan, other: &Plan, verb: &str| -> Vec<String> {
        let shared = departures(other);
        let own = departures(one).into_iter().filter(|own| shared.iter().all(|other| other.key != own.key));
        own.map(|own| format!("{verb} {}", own.words)).collect()
    };
    let warnings = [warning(first, "first"), warning(second, "second")].into_iter().flatten().collect();
    [warnings, only_in(first, second, "drop"), only_in(second, first, "add")].concat()
}
