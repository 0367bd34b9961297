//! Forms that can be simulated: each is a rounding plan, and counts if it reproduces the error.

use crate::Format;
use crate::arithmetic::{Model, Simulated};
use crate::formula::{Formula, Id, Op};
use crate::plan::units::{Class, OnUnit, Unit};
use crate::plan::{Finish, Narrowing, Order, Plan, Step as Rounding, Summation, Tiles};
use crate::variations::Variation;
use crate::verdict::effort::{LARGE, Step};
use crate::verdict::facts::evidence::{Evidence, Persistence, Size};
use crate::verdict::facts::fits;
use crate::verdict::facts::forms::{Form, Prediction};
use crate::verdict::limits::{EDIT_LEAVES, FORM_LEAVES, MIN_REPRODUCED, NAMED_LEAVES, NOTHING_LEFT, RANK_LEAD};

/// How many constants, and how many single steps, are tried one at a time.
const MAX_CONSTANTS: usize = 6;
const MAX_STEPS: usize = 32;

const LONG_PRODUCT: usize = 256;

fn rounding(plan: Plan, ids: impl IntoIterator<Item = Id>, format: Format) -> Plan {
    ids.into_iter().fold(plan, |plan, id| plan.with(id, |step| step.round = Some(format)))
}

/// The values that no nudge changes, where they meet those that it does: constants, weights and tables.
fn steady_values(evidence: &Evidence) -> Vec<Id> {
    let (formula, mut steady) = (evidence.case.formula, Vec::new());
    let mut varies = vec![false; formula.nodes.len()];
    for (id, node) in evidence.nodes() {
        varies[id] = match node.op {
            Op::Input(input) => evidence.case.trials.variable.contains(&input),
            _ => node.args.iter().any(|&arg| varies[arg]),
        };
        let met = node.args.iter().filter(|&&arg| varies[id] && !varies[arg]);
        steady.extend(met.map(|&arg| formula.behind_views(arg)).filter(|&arg| !formula.nodes[arg].integer));
    }
    steady
}

/// Plans with other rounding points, the likeliest first.
fn rounding_plans(evidence: &Evidence, accurate: &Plan) -> Vec<(Form, Plan)> {
    let (formula, plain) = (evidence.case.formula, || accurate.clone());
    let ids_of = |test: fn(&crate::formula::Node) -> bool| {
        evidence.nodes().filter(move |(_, node)| test(node)).map(|(id, _)| id)
    };
    let as_reference = |mut plan: Plan, format_of: &dyn Fn(Id) -> Option<Format>| {
        for (id, format) in ids_of(|node| node.rounds()).filter_map(|id| Some((id, format_of(id)?))) {
            plan = plan.with(id, |step| step.round = Some(format).filter(|format| *format < accurate.working));
        }
        plan
    };
    let (eager, harmless) = (plain().rounding_results(evidence.case.storage), Model::harmless(evidence.case.storage));
    let products =
        |narrowing| plain().with_each(|f, id| f.nodes[id].op == Op::Contract, |step| step.factors = Some(narrowing));
    let mut plans = vec![
        (
            Form::ReferencesSteps,
            as_reference(plain(), &|id| eager.step(id).round.map(|_| harmless.format_of(formula, id))),
        ),
        (Form::ReferencesCasts, as_reference(plain(), &|id| formula.origin(id).cast)),
        (Form::Tf32, products(Narrowing::Round(Format::Tf32))),
        (Form::Tf32, products(Narrowing::Truncate(Format::Tf32))),
    ];
    // A last cast that drops bits looks like a factor of half a rounding.
    let (last, storage) = (ids_of(|node| node.rounds()).max(), evidence.case.storage);
    let truncating = |id| plain().with(id, |step| (step.round, step.truncates) = (Some(storage), true));
    plans.extend(last.filter(|_| storage < Format::Float32).map(|id| (Form::Truncation(storage), truncating(id))));
    // Over many terms, what a unit cuts from its total shows beside what TF32 cuts from the factors.
    let is_long = |f: &Formula, id: Id| f.nodes[id].op == Op::Contract && f.terms(id) >= LONG_PRODUCT;
    for unit in Unit::taking(Class::Tf32).filter(|unit| unit.cuts().is_some()) {
        let on_unit = |step: &mut Rounding| step.unit = Some(OnUnit::new(unit, [Format::Tf32; 2]));
        let narrowings = [Narrowing::Round(Format::Tf32), Narrowing::Truncate(Format::Tf32)];
        plans.extend(narrowings.map(|narrowing| (Form::Tf32, products(narrowing).with_each(is_long, on_unit))));
    }
    plans.retain(|(form, _)| *form != Form::Tf32 || fits::has_float32_product(evidence));
    for format in evidence.narrow_formats() {
        let constants =
            evidence.nodes().filter(|(_, node)| !node.integer).filter_map(|(id, node)| Some((id, node.constant()?)));
        for (id, value) in constants.filter(|(_, value)| !format.holds(*value)).take(MAX_CONSTANTS) {
            plans.push((Form::Constant(value, format), rounding(plain(), [id], format)));
        }
        let leaves = || ids_of(|node| node.args.is_empty() && !node.integer);
        let inputs = || ids_of(|node| matches!(node.op, Op::Input(_)) && !node.integer);
        plans.push((Form::Weights(format), rounding(plain(), steady_values(evidence), format)));
        plans.push((Form::EveryStep(format), rounding(plain().rounding_results(format), inputs(), format)));
        plans.push((Form::EveryStepAndInput(format), rounding(plain().rounding_results(format), leaves(), format)));
        let narrowed = products(Narrowing::Round(format));
        plans.push((
            Form::NarrowMatmul(format),
            rounding(narrowed.clone(), ids_of(|node| node.op == Op::Contract), format),
        ));
        plans.push((Form::NarrowMatmul(format), narrowed));
        let steps = ids_of(|node| node.rounds()).take(MAX_STEPS).filter(|_| format == evidence.case.storage);
        plans.extend(steps.map(|id| (Form::OneStep(id, format), rounding(plain(), [id], format))));
        let shared = evidence.nodes().filter(|(_, node)| node.rounds()).flat_map(|(_, node)| {
            let sources = node.args.iter().map(|&arg| formula.behind_views(arg));
            sources.filter(|&arg| formula.nodes[arg].rounds() && formula.nodes[arg].count() < node.count())
        });
        plans.extend(
            (format == evidence.case.storage).then(|| (Form::Statistics(format), rounding(plain(), shared, format))),
        );
    }
    plans
}

/// Plans that keep running totals narrow.
fn accumulating_plans(evidence: &Evidence, accurate: &Plan) -> Vec<(Form, Plan)> {
    let mut plans = Vec::new();
    for total in evidence.narrow_formats() {
        for (size, rounded) in [16, 32, 64, 128, 256].into_iter().flat_map(|size| [(size, true), (size, false)]) {
            let is_tiled = |formula: &Formula, id: Id| formula.nodes[id].is_sum() && formula.terms(id) > size;
            let plan =
                accurate.clone().with_each(is_tiled, |step| step.tiles = Some(Tiles { terms: size, total, rounded }));
            plans.push((Form::Accumulator(total), plan));
        }
        // These add one term at a time, which a large product cannot afford.
        let lanes = [2, 4, 8, 16, 32].map(|count| Order::lanes(count, Finish::Sequential));
        let has_small_focus = evidence.focus().is_some_and(|(replay, _)| replay.work < LARGE / 2);
        let is_affordable = has_small_focus || evidence.case.work(evidence.output) < 4 * LARGE;
        for order in [Order::Sequential].into_iter().chain(lanes).filter(|_| is_affordable) {
            plans.push((Form::Accumulator(total), accurate.clone().summing(Summation { accumulator: total, order })));
        }
    }
    plans
}

fn left_by(evidence: &Evidence, plan: &Plan) -> Option<f64> {
    let (replay, residual) = evidence.focus()?;
    let is_slow = plan.steps.values().any(|step| step.sum.is_some() || step.unit.is_some());
    evidence.case.effort.spend(Step::Forms, replay.work * if is_slow { 8 } else { 1 }).then_some(())?;
    evidence.case.effort.note(Step::Forms);
    Some(residual.left_by(&replay.values(Simulated(plan), &evidence.trial.operands).ok()?))
}

/// An 8-bit matrix unit that keeps the whole total, if one reproduces the error.
fn unpromoted(evidence: &Evidence) -> Option<Prediction> {
    let (focus, residual) =
        evidence.focus().filter(|_| evidence.size > Size::Tight && evidence.has_float8_product())?;
    fits::matrix_unit(evidence).is_none().then_some(())?;
    evidence.case.effort.note(Step::Forms);
    // Its plan moves the scales, so it has a formula of its own.
    let left_on = |gpu: &str| {
        let plan = Plan::named(gpu, evidence.case.formula.clone()).ok()?;
        let replay = focus.of(&plan.formula);
        Some(residual.left_by(&replay.values(Simulated(&plan), &evidence.trial.operands).ok()?))
    };
    let left = ["h100", "ada"].into_iter().filter_map(left_on).min_by(f64::total_cmp)?;
    // Its bias looks like a wrong factor, so it must leave next to nothing.
    (left < NAMED_LEAVES).then_some(Prediction { form: Form::Unpromoted, left: Some(left), licence: None })
}

/// Casts that drop bits, as a shift to bfloat16 does, at the steps where that helps.
fn truncating_plan(evidence: &Evidence, accurate: &Plan, format: Format) -> Option<Plan> {
    let toggled = |plan: Plan, id| {
        let truncates = !plan.step(id).truncates;
        plan.with(id, |step| *step = Rounding { round: truncates.then_some(format), truncates, ..step.clone() })
    };
    let steps: Vec<Id> = evidence.nodes().filter(|(_, node)| node.rounds()).map(|(id, _)| id).collect();
    let mut plan = steps.iter().fold(accurate.clone(), |plan, &id| toggled(plan, id));
    let mut left = left_by(evidence, &plan)?;
    for &id in steps.iter().cycle().take(2 * steps.len().min(MAX_STEPS)) {
        let other = toggled(plan.clone(), id);
        let Some(less) = left_by(evidence, &other) else { break };
        if less < left {
            (plan, left) = (other, less);
        }
    }
    Some(plan)
}

/// Of the plans that reproduce the error, the one that leaves least. If the error lasts, what it leaves must not.
pub fn best_simulation<'e>(evidence: &'e Evidence) -> Option<&'e Prediction> {
    evidence.simulation.get_or_init(|| simulate(evidence)).as_ref()
}

fn simulate(evidence: &Evidence) -> Option<Prediction> {
    let suspects = evidence.focus().filter(|_| evidence.case.oracle.has_steps())?.1.suspects;
    if let Some(found) = unpromoted(evidence) {
        return Some(found);
    }
    let accurate = Plan::accurate(evidence.case.formula.clone());
    let mut plans = rounding_plans(evidence, &accurate);
    if evidence.size == Size::Beyond
        || ((evidence.size >= Size::Full || evidence.bias().is_some()) && suspects >= MIN_REPRODUCED)
    {
        plans.extend(accumulating_plans(evidence, &accurate));
    }
    let storage = evidence.case.storage;
    let truncating = || {
        (storage < Format::Float32 && (evidence.lasts() || evidence.bias().is_some()))
            .then(|| truncating_plan(evidence, &accurate, storage))?
    };
    let last = std::iter::once_with(truncating).flatten().map(|plan| (Form::Truncation(storage), plan));

    let (mut best, mut tried): (Option<(Form, f64)>, Vec<Plan>) = (None, Vec::new());
    for (form, plan) in plans.into_iter().chain(last) {
        if plan.steps.is_empty() || tried.iter().any(|other| other.steps == plan.steps) {
            continue;
        }
        let to_beat = best.map_or(FORM_LEAVES, |(_, left)| left / RANK_LEAD);
        let rest_lasts = || match evidence.lasts() {
            true => evidence.follow(Variation::Nudge, Some(&plan)).is_some_and(Persistence::is_beyond_bias),
            false => {
                evidence.size <= Size::Marginal
                    && evidence.bias().is_some_and(|bias| bias.remains_beside(&plan, evidence.place()))
            }
        };
        match left_by(evidence, &plan) {
            Some(left) if left < NOTHING_LEFT => return Some(Prediction { form, left: Some(left), licence: None }),
            // A small wrong factor leans as a truncation does. So that takes the very bits, or a clean wider run.
            Some(left)
                if matches!(form, Form::Truncation(_)) && left >= EDIT_LEAVES && evidence.collapses() != Some(true) => {
            }
            Some(left) if left < to_beat && !rest_lasts() => best = Some((form, left)),
            _ => {}
        }
        tried.push(plan);
    }
    best.map(|(form, left)| Prediction { form, left: Some(left), licence: None })
}
