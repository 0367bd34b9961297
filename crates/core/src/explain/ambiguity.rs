//! What the data leaves open: the other plans that fit it exactly as well.

use super::search::Search;
use super::words::role;
use super::{moves, rewrites};
use crate::plan::{Order, Plan};

fn listed(mut items: Vec<String>) -> String {
    items.sort();
    items.dedup();
    items.join("; ")
}

pub(super) fn of(plan: &Plan, search: &mut Search) -> Vec<String> {
    let (distance, format) = (search.scored(plan).distance, moves::formats(plan)[0]);
    let mut twins = |plans: Vec<Plan>| -> Vec<Plan> {
        search.ranked(plans).into_iter().filter(|other| other.distance == distance).map(|other| other.plan).collect()
    };
    let mut sentences = Vec::new();

    let more_rounded = twins(moves::roundings(plan, format));
    let added = |other: &Plan| other.steps.keys().copied().find(|&id| other.step(id) != plan.step(id));
    let names: Vec<String> = more_rounded.iter().filter_map(added).map(|id| role(&plan.formula, id)).collect();
    if !names.is_empty() {
        sentences.push(format!("the data cannot tell whether these are rounded to {format} too: {}", listed(names)));
    }

    let forms = twins(rewrites::all(plan).into_iter().map(|rewritten| rewritten.plan).collect());
    let names: Vec<String> = forms.into_iter().filter_map(|mut other| other.forms.pop()).collect();
    if !names.is_empty() {
        sentences.push(format!("the data cannot rule out: {}", listed(names)));
    }

    for (id, terms) in moves::sums(plan) {
        let (name, how) = (role(&plan.formula, id), plan.step(id).sum);
        let mut orders = moves::orders(plan, Some(id), how.map_or(plan.working, |how| how.accumulator));
        let Some(how) = how else {
            // Sequential and pairwise are as far apart as orders get.
            orders.truncate(2);
            let hidden = terms > 2 && !twins(orders).is_empty();
            sentences.extend(hidden.then(|| format!("the order of the additions in {name} does not show in the bits")));
            continue;
        };
        let others: Vec<Order> = twins(orders)
            .iter()
            .filter_map(|other| other.step(id).sum)
            .map(|sum| sum.order)
            .filter(|&order| order != how.order)
            .collect();
        if let Some(example) = others.first() {
            sentences.push(format!("other orders fit {name} as well, {} in all, such as {example}", others.len()));
        }
    }
    sentences.dedup();
    sentences
}
