//! What the data leaves open: the other plans that fit it exactly as well.

use super::search::Search;
use super::words::mentions;
use super::{moves, rewrites, units};
use crate::plan::Plan;

/// Longer lists end with a count.
const MAX_LISTED: usize = 4;

fn listed(mut items: Vec<String>) -> String {
    items.dedup();
    let more = items.len().saturating_sub(MAX_LISTED);
    items.truncate(MAX_LISTED);
    items.extend((more > 0).then(|| format!("and {more} more")));
    items.join("; ")
}

pub(super) fn of(plan: &Plan, search: &mut Search) -> Vec<String> {
    let (format, names) = (moves::formats(plan)[0], mentions(plan));
    let mut sentences = Vec::new();

    let mut open = moves::points(plan, format);
    open.retain(|&id| plan.step(id).round.is_none() && search.fits_alike(plan, &moves::rounded(plan, id, format)));
    if !open.is_empty() {
        let names = listed(open.into_iter().map(|id| names[id].clone()).collect());
        sentences.push(format!("the data cannot tell whether these are rounded to {format} too: {names}"));
    }

    let mut forms = rewrites::all(plan);
    forms.retain(|rewritten| search.fits_alike(plan, &rewritten.plan));
    if !forms.is_empty() {
        let forms = forms.iter().map(|other| other.plan.forms[plan.forms.len()].clone());
        sentences.push(format!("the data cannot rule out other forms: {}", listed(forms.collect())));
    }

    for id in units::products(plan) {
        let mut others = units::other_units(plan, id);
        others.retain(|other| search.fits_alike(plan, other));
        let others: Vec<String> =
            others.iter().filter_map(|other| Some(other.step(id).unit?.unit().to_string())).collect();
        if !others.is_empty() {
            sentences.push(format!("for {}, other matrix units fit as well: {}", names[id], listed(others)));
        }
    }

    for (id, terms) in moves::sums(plan) {
        let (name, how) = (&names[id], plan.step(id).sum);
        let mut others = moves::orders(plan, Some(id), how.map_or(plan.working, |how| how.accumulator));
        // Sequential and pairwise are as far apart as orders get.
        others.truncate(if how.is_none() { 2 } else { others.len() });
        others.retain(|other| other.step(id).sum != how && search.fits_alike(plan, other));
        match others.first().and_then(|other| other.step(id).sum) {
            Some(other) if how.is_some() => {
                sentences.push(format!(
                    "for {name}, {} other orders fit as well, such as {}",
                    others.len(),
                    other.order
                ));
            }
            Some(_) if terms > 2 => {
                sentences.push(format!("the order of the additions in {name} does not show in the bits"))
            }
            _ => {}
        }
    }
    sentences
}
