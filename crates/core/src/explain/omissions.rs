//! A kernel that leaves out a term of the reference. It is wrong, but a plan can still have its bits, and the
//! changes to another kernel then show the missing term.

use super::edit::Edit;
use super::evidence::{Evidence, Trial};
use super::words::{FAULT, mentions, places};
use crate::formula::{Map, Op};
use crate::plan::Plan;

/// The mean distances of an element, some 2^8 and 2^2 units in the last place, above which a plan has other
/// mathematics than the kernel, and below which it has the same.
const FAR: f64 = 6.5;
const NEAR: f64 = 2.5;

const WORK: usize = 1 << 20;

/// The sentences of the plan's faults.
pub(super) fn faults(plan: &Plan) -> impl Iterator<Item = &String> {
    plan.forms.iter().filter(|form| form.starts_with(FAULT))
}

fn without_one_term(plan: &Plan) -> Vec<Plan> {
    let (names, places, mut plans) = (mentions(plan), places(plan), Vec::new());
    for (id, node) in plan.formula.nodes.iter().enumerate().filter(|(_, node)| node.rounds()) {
        let sides = match node.op {
            Op::Map(Map::Add) => &[[0, 1], [1, 0]][..],
            Op::Map(Map::Sub) => &[[0, 1]],
            _ => &[],
        };
        plans.extend(sides.iter().filter_map(|sides| {
            let [kept, dropped] = sides.map(|side| node.args[side]);
            let term = if plan.formula.nodes[plan.formula.behind_views(dropped)].args.is_empty() {
                &names[dropped]
            } else {
                &places[plan.formula.behind_views(dropped)]
            };
            let form = format!("{FAULT}: the kernel leaves out {term}, at {}", places[id]);
            Some(Edit::new(plan).replace(id, kept, Some(&form))?.plan)
        }));
    }
    plans
}

/// The plan without the term that the kernel lacks, if the kernel is far from the plan and near to that.
pub(super) fn followed(plan: Plan, trial: &Trial) -> Plan {
    let mut evidence = Evidence::new(&plan, vec![trial.clone()], WORK, 0.5);
    let count = evidence.count() as f64;
    // One wrong output among several is enough.
    let whole = evidence.distances(std::slice::from_ref(&plan))[0];
    if whole < FAR * count / trial.outputs.len() as f64 {
        return plan;
    }
    let others = without_one_term(&plan);
    let nearest = evidence.distances(&others).into_iter().zip(others).min_by(|a, b| a.0.total_cmp(&b.0));
    let is_near = |distance: f64| distance < NEAR * count && distance < whole * NEAR / FAR;
    nearest.filter(|(distance, _)| is_near(*distance)).map_or(plan, |(_, other)| other)
}
