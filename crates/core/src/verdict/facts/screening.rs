//! Holds a kernel to harmless rounding on other inputs, with as few calls and as little of the truth as will do.
//!
//! A large run is first held to the level of error that the given run has. One evaluation of the truth serves all its
//! outputs. Only what that leaves in doubt gets a budget.

use crate::arithmetic::{Detail, Model};
use crate::formula::{Node, Op};
use crate::variations::Variation;
use crate::verdict::effort::{LARGE, Step};
use crate::verdict::facts::case::Case;
use crate::verdict::facts::evidence::{Evidence, Size, harmless_allowance};
use crate::verdict::limits::{MIN_AVERAGED, ROUNDING_LEVEL, SAME_LEVEL};
use crate::verdict::measure::{Doubt, Look, Sample, level_of, median, root_mean_square};
use crate::verdict::runs::{MAX_MIXED, Recipe, Slicing, Trial};

/// Levels are given up only after so many runs that they did not clear.
const MIN_MISSES: usize = 2;

fn is_large(case: &Case) -> bool {
    case.effort.work > LARGE / 4
}

/// Records the level that a large output's probes are first held to: its own error's, but no more than its budget's.
pub fn note_level(given: &Evidence) {
    let (case, measure) = (given.case, given.harmless.as_ref().unwrap_or(&given.tight));
    let is_judged_alone =
        case.formula.is_gradient_under_ones(given.output) || case.formula.outputs[given.output].choice.is_some();
    // Signed samples narrow a budget that has no power. For a gradient they cost most, so it gets them only if its
    // given run needed them too.
    if case.formula.outputs[given.output].gradient.is_none() || measure.model.detail == Detail::Realistic {
        case.screens.narrowed.borrow_mut().push(given.output);
    }
    if !is_large(case) || given.size > Size::Full || is_judged_alone || !measure.has_power() {
        return;
    }
    let is_rounded = measure.allowance.format == Some(case.storage) && given.has(Node::rounds);
    let allowed = median(level_of(&measure.spread, |sample| sample.deviation)).max(if is_rounded {
        ROUNDING_LEVEL * case.storage.unit_roundoff()
    } else {
        0.0
    });
    let own = SAME_LEVEL * root_mean_square(level_of(&measure.spread, Sample::error));
    let level = if measure.spread.len() < MIN_AVERAGED { allowed } else { own.min(allowed) };
    case.screens.levels.borrow_mut().insert(given.output, level);
}

/// Takes from each chosen look the probes that it clears: by a budget, or else by its level.
fn narrow(
    case: &Case,
    trial: &Trial,
    all: &mut [(Look, Vec<Doubt>)],
    is_chosen: impl Fn(&Look) -> bool,
    model: Option<Model>,
) {
    let mut chosen: Vec<_> = all.iter_mut().filter(|(look, left)| is_chosen(look) && !left.is_empty()).collect();
    let only_doubtful = |(look, left): &&mut (Look, Vec<Doubt>)| {
        let mut slices =
            look.slices.clone().filter(|slice| left.iter().any(|doubt| doubt.probe == slice % look.probes));
        let first = slices.next().unwrap_or(0);
        Look { slices: first..slices.next_back().unwrap_or(first) + 1, ..look.clone() }
    };
    let looks: Vec<Look> = chosen.iter().map(only_doubtful).collect();
    let found = (!looks.is_empty()).then(|| case.budgets.doubtful_probes(trial, &looks, model, case.storage).ok());
    for ((_, left), doubtful) in chosen.iter_mut().zip(found.flatten().unwrap_or_default()) {
        let again = |old: &Doubt| {
            doubtful.iter().find(|new| new.probe == old.probe).map(|new| if model.is_some() { *new } else { *old })
        };
        *left = left.iter().filter_map(again).collect();
    }
}

/// Looks at all outputs of a run that has so many probes, unless that was done. A run that is no mix counts as one
/// probe, and so does a mix for an output that has no slices. None if the kernel refuses the run.
fn first_look(given: &Evidence, recipe: Recipe, mix: Option<(&Slicing, usize)>) -> Option<Vec<Doubt>> {
    let (case, doubts) = (given.case, &given.case.screens.doubts);
    if let Some(known) = doubts.borrow().get(&(recipe, given.output)) {
        return Some(known.clone());
    }
    let (trial, model) = (case.rerun(Step::Probe, recipe).ok()?, case.harmless(case.storage));
    let level = |output: usize| case.screens.levels.borrow().get(&output).copied();
    let slicing = |output: usize| mix.filter(|(slicing, _)| slicing.outputs[output]);
    let look_at = |output: usize| {
        let whole = Look::whole(output, trial.outputs[output].count(), level(output).unwrap_or(0.0));
        let whole = Look { needs_power: case.screens.narrowed.borrow().contains(&output), ..whole };
        let Some((slicing, probes)) = slicing(output) else { return whole };
        Look {
            len: whole.len / slicing.count,
            period: slicing.period(probes),
            probes,
            slices: 0..slicing.period(probes),
            ..whole
        }
    };
    let outputs =
        (0..trial.outputs.len()).filter(|&own| own == given.output || (own > given.output && level(own).is_some()));
    let mut all: Vec<(Look, Vec<Doubt>)> = outputs
        .map(look_at)
        .map(|look| (look.clone(), (0..look.probes).map(|probe| Doubt { probe, has_lost_range: false }).collect()))
        .collect();
    let has_level = |look: &Look| level(look.output).is_some();
    let is_choice = |look: &Look| case.formula.outputs[look.output].choice.is_some();
    let gets_budget = |look: &Look| (slicing(look.output).is_some() || is_large(case)) && !is_choice(look);
    // Where levels have seldom been enough, the budget comes first. Its truth then serves them too.
    let [cleared, missed] = case.screens.by_levels.get();
    if missed < MIN_MISSES || missed <= cleared {
        narrow(case, &trial, &mut all, has_level, None);
        let is_clear = all.iter().all(|(look, left)| left.is_empty() || !has_level(look));
        case.screens.by_levels.set([cleared + usize::from(is_clear), missed + usize::from(!is_clear)]);
        narrow(case, &trial, &mut all, gets_budget, Some(model));
    } else {
        narrow(case, &trial, &mut all, gets_budget, Some(model));
        narrow(case, &trial, &mut all, has_level, None);
    }
    for (look, left) in all.iter_mut().filter(|(look, _)| slicing(look.output).is_some() && is_choice(look)) {
        *left = case.budgets.doubtful_choices(&trial, look, model).unwrap_or(left.clone());
    }
    let is_last_use = all.len()
        == (given.output..trial.outputs.len()).filter(|&own| !case.formula.is_gradient_under_ones(own)).count();
    if is_large(case) && is_last_use && all.iter().all(|(look, left)| left.is_empty() || slicing(look.output).is_some())
    {
        case.budgets.evaluations.forget(&trial);
        case.trials.forget(recipe);
    }
    let own = all[0].1.clone();
    doubts.borrow_mut().extend(all.into_iter().map(|(look, left)| ((recipe, look.output), left)));
    Some(own)
}

/// Whether the run for a recipe is within harmless rounding. None if there is no such run.
pub fn holds(given: &Evidence, recipe: Recipe) -> Option<bool> {
    if first_look(given, recipe, None)?.is_empty() {
        return Some(true);
    }
    let (case, trial) = (given.case, given.case.rerun(Step::Probe, recipe).ok()?);
    let (place, model) = ((&*trial, given.output), case.harmless(case.storage));
    let allowance = |scale| harmless_allowance(&trial, given.output, case.storage, scale);
    let quick = case.budgets.measure_once(None, place, (model, allowance(0.0))).ok()?;
    let narrows = case.screens.narrowed.borrow().contains(&given.output);
    Some(
        (quick.holds() && (quick.has_power() || !narrows))
            || case.budgets.measure(place, model, allowance(quick.power.scale)).ok()?.holds(),
    )
}

/// Makes some probes in one call. Returns those that it does not clear.
fn doubtful_in_mix(given: &Evidence, slicing: &Slicing, probes: &[Recipe]) -> Vec<Doubt> {
    let recipe = given.case.trials.mix_of(probes);
    match first_look(given, recipe, Some((slicing, probes.len()))) {
        Some(doubts) if slicing.outputs[given.output] => doubts,
        Some(_) if holds(given, recipe) == Some(true) => Vec::new(),
        _ => (0..probes.len()).map(|probe| Doubt { probe, has_lost_range: false }).collect(),
    }
}

/// Whether a probe is cleared by a call that repeats a few slices. That only pays for a large output.
pub fn holds_in_slices(given: &Evidence, probe: Recipe) -> bool {
    let case = given.case;
    let pays = |slicing: &&Slicing| slicing.period(1) < slicing.count;
    let slicing = is_large(case).then(|| case.trials.slicing().filter(pays)).flatten();
    slicing.is_some_and(|slicing| doubtful_in_mix(given, slicing, &[probe]).is_empty())
}

/// A probe that leaves a format's range does not count, unless the output is a code that should have saturated.
fn may_accuse(given: &Evidence, doubt: &Doubt) -> bool {
    !doubt.has_lost_range || given.has_narrow_output()
}

/// Of some variations, those that need a call of their own. Each list of `usual` ones shares calls. Where few of them
/// fit in a large call, only the essential ones count. One for a hole meets every slice.
pub fn doubtful<'e>(
    given: &'e Evidence,
    holes: Vec<Variation>,
    usual: [Vec<Variation>; 2],
) -> impl Iterator<Item = Variation> + 'e {
    let (trials, slicing) = (&given.case.trials, given.case.trials.slicing());
    let size = slicing.map_or(1, |own| own.count.min(MAX_MIXED));
    let (mut calls, mut alone) = (Vec::<Vec<Recipe>>::new(), holes);
    for all in usual {
        let (mut mixed, others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|&variation| slicing.is_some_and(|own| own.can_mix(variation, &trials.variable)));
        mixed.retain(|&own| is_essential(own) || size == MAX_MIXED || !is_large(given.case));
        let slices = slicing.map_or(1, |own| own.count);
        mixed.chunks_mut(size).for_each(|probes| give_last_slice_large_values(probes, slices));
        calls.extend(mixed.chunks(size).map(|all| all.iter().copied().map(Recipe::probing).collect()));
        alone.extend(others.into_iter().filter(|&own| is_essential(own) && !alone.contains(&own)).collect::<Vec<_>>());
    }
    let runs_across = move |variation: Variation| slicing.is_some_and(|own| own.runs_across(variation));
    let is_read = |input: usize| !given.case.oracle.has_steps() || given.has(|node| node.op == Op::Input(input));
    // Where slices are independent, one that has large values is just another slice.
    let is_sliced = slicing.is_some_and(|own| own.outputs[given.output]);
    alone.retain(|&own| own.input().is_none_or(is_read) && !(is_sliced && runs_across(own)));
    let in_mixes = calls.into_iter().zip(slicing.into_iter().cycle()).flat_map(|(probes, own)| {
        let doubts = doubtful_in_mix(given, own, &probes).into_iter().filter(|doubt| may_accuse(given, doubt));
        doubts.map(move |doubt| probes[doubt.probe])
    });
    let alone = alone.into_iter().filter(move |&own| runs_across(own) || !holds_in_slices(given, Recipe::probing(own)));
    let is_open = |own: &Variation| {
        first_look(given, Recipe::probing(*own), None)
            .is_some_and(|all| all.iter().any(|doubt| may_accuse(given, doubt)))
    };
    in_mixes.filter_map(|probe| probe.probe).chain(alone).filter(is_open)
}

/// A tail block is the likeliest to have code of its own, and large values show the most.
fn give_last_slice_large_values(probes: &mut [Variation], slices: usize) {
    if let Some(at) = probes.iter().position(|probe| matches!(probe, Variation::Times { .. })) {
        probes.swap(at, (slices - 1) % probes.len());
    }
}

/// Whether a usual probe is worth a call of its own in any case. The others are milder forms of these.
fn is_essential(variation: Variation) -> bool {
    !matches!(variation, Variation::Ends { deviations: 4, .. } | Variation::Scaled { exponent: -12 | 1, .. })
}
