//! The plans that take `exp`, `pow` and the like from another library, or borrow them from a framework.

use super::edit::{Edit, Rewritten};
use super::moves;
use crate::formula::{Id, Map, Op};
use crate::plan::functions::Library;
use crate::plan::{Plan, Step};

/// The numbers of elements that one turn of a vector loop may take.
const VECTOR_WIDTHS: [usize; 4] = [4, 8, 16, 32];

pub(super) fn nodes_of(plan: &Plan, map: Map) -> Vec<Id> {
    (0..plan.formula.nodes.len()).filter(|&id| plan.formula.nodes[id].op == Op::Map(map)).collect()
}

/// The plan's library functions. A 16-bit result hides their last bits.
pub(super) fn functions(plan: &Plan) -> Vec<Map> {
    let is_used =
        |map: &Map| moves::shows_last_bits(plan) && map.varies_by_library() && !nodes_of(plan, *map).is_empty();
    Map::ALL.iter().copied().filter(is_used).collect()
}

/// Plans that take from one source all functions that it has, all calls of one function, or a single call.
pub(super) fn others(plan: &Plan, framework: Option<&str>) -> Vec<Plan> {
    let mut plans = Vec::new();
    let mut offer = |has: &dyn Fn(Map) -> bool, source: (Option<Library>, Option<&str>)| {
        let calls: Vec<Vec<Id>> =
            functions(plan).into_iter().filter(|&map| has(map)).map(|map| nodes_of(plan, map)).collect();
        let all = calls.concat();
        for chosen in [&all[..]].into_iter().chain(calls.iter().map(Vec::as_slice)).chain(all.chunks(1)) {
            let take = |step: &mut Step| (step.library, step.borrowed) = (source.0, source.1.map(String::from));
            plans.push(plan.clone().with_each(|_, id| chosen.contains(&id), take));
        }
    };
    for library in Library::ALL {
        offer(&|map| library.has(map, plan.working), (Some(library), None));
    }
    if let Some(name) = framework {
        offer(
            &|map| map.arity() == 1 && plan.lender.values(name, map, plan.working, &[0.5]).is_ok(),
            (None, framework),
        );
    }
    plans.extend(as_powers(plan, &Vec::from_iter(0..plan.formula.nodes.len())));
    plans
}

pub(super) fn borrows(plan: &Plan) -> bool {
    plan.steps.values().any(|step| step.borrowed.is_some())
}

pub(super) fn returned(plan: &Plan) -> Plan {
    plan.clone().with_each(|_, _| true, |step| step.borrowed = None)
}

/// A kernel for any exponent takes a square or a root with its `pow` too. Plans for each such step among `ids`.
fn as_powers(plan: &Plan, ids: &[Id]) -> Vec<Plan> {
    let inexact = [Library::Eigen, Library::Sleef].into_iter().filter(|library| library.has(Map::Pow, plan.working));
    let as_power = |id: Id, library| {
        let node = Some(&plan.formula.nodes[id]).filter(|node| node.rounds() && moves::shows_last_bits(plan))?;
        let exponents = [(Map::Square, 2.0), (Map::Sqrt, 0.5), (Map::Rsqrt, -0.5)];
        let (exponent, edit) = (exponents.into_iter().find(|row| node.map() == Some(row.0))?.1, Edit::new(plan));
        let power = edit.f.map(Map::Pow, &[node.args[0].into(), exponent.into()]).ok()?;
        edit.set_step(power, Step { library: Some(library), ..Step::default() });
        Some(edit.replace(id, power, None)?.plan)
    };
    ids.iter().flat_map(|&id| inexact.clone().filter_map(move |library| as_power(id, library))).collect()
}

/// A rewritten plan whose new functions come from the library that `before` has for them, or for its others.
pub(super) fn inherited(before: &Plan, Rewritten { plan, fresh, .. }: Rewritten) -> Vec<Plan> {
    let used = || before.steps.iter().filter_map(|(&id, step)| Some((before.formula.nodes[id].map()?, step.library?)));
    let plan = fresh.iter().fold(plan, |plan, &id| {
        let Some(map) = plan.formula.nodes[id].map().filter(|_| *plan.step(id) == Step::default()) else { return plan };
        let library = used().filter(|own| own.1.has(map, plan.working)).max_by_key(|own| own.0 == map);
        plan.with(id, |step| step.library = library.map(|own| own.1))
    });
    let mut plans = if used().any(|own| own.0 == Map::Pow) { as_powers(&plan, &fresh) } else { Vec::new() };
    plans.insert(0, plan);
    plans
}

/// Plans in which the elements after the last whole vector, of a row or of the tensor, call the C library.
pub(super) fn with_tails(plan: &Plan) -> Vec<Plan> {
    let with_tail = |id: Id, period: usize, width: usize| {
        let (edit, node) = (Edit::new(plan), &plan.formula.nodes[id]);
        let (f, tail) = (&edit.f, period % width);
        // A call with the same arguments would be the same node.
        let apart = [&[f.unary(Map::Settled, node.args[0]).ok()?], &node.args[1..]].concat();
        let scalar =
            edit.set_step(edit.copy(id, apart).ok()?, Step { library: Some(Library::Libm), ..Step::default() });
        let mut place = f.positions(&node.shape).ok()?;
        if period < node.count() {
            place = f.map(Map::Fmod, &[place.into(), (period as f64).into()]).ok()?;
        }
        let (is_body, vector) = (f.less(place, (period - tail) as f64).ok()?, edit.copy(id, node.args.clone()).ok()?);
        let chosen = f.choose(is_body, vector, scalar).ok().filter(|_| tail > 0 && tail < period)?;
        Some(edit.replace(id, chosen, None)?.plan)
    };
    let mut plans = Vec::new();
    for (&id, _) in plan.steps.iter().filter(|(_, step)| step.library.is_some_and(|own| own != Library::Libm)) {
        let node = &plan.formula.nodes[id];
        for period in [node.count()].into_iter().chain(node.shape.iter().rev().copied().find(|&size| size > 1)) {
            plans.extend(VECTOR_WIDTHS.into_iter().filter_map(|width| with_tail(id, period, width)));
        }
    }
    plans
}
