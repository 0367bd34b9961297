//! Holds a kernel to harmless rounding on other inputs, with as few calls and as little of the truth as will do.

use std::rc::Rc;

use crate::arithmetic::Detail;
use crate::formula::Op;
use crate::variations::Variation;
use crate::verdict::effort::{LARGE, Step};
use crate::verdict::facts::evidence::{Evidence, harmless_allowance};
use crate::verdict::runs::{MOST_MIXED, Recipe, Slicing, Trial};

/// The run for a recipe, and whether it is within harmless rounding.
pub fn held_run(given: &Evidence, recipe: Recipe) -> Option<(Rc<Trial>, bool)> {
    let case = given.case;
    let trial = case.rerun(Step::Probe, recipe).ok()?;
    let (place, model) = ((&*trial, given.output), case.harmless(case.storage));
    let allowance = |scale| harmless_allowance(&trial, given.output, case.storage, scale);
    if case.budgets.glance(place, (model, allowance(0.0))).is_some() {
        return Some((trial, true));
    }
    let quick = case.budgets.measure_once(None, place, (model, allowance(0.0))).ok()?;
    // Signed samples narrow a budget that has no power. For a gradient they cost most, so it gets them only if its
    // given run needed them too.
    let narrows = case.formula.outputs[given.output].gradient.is_none()
        || given.harmless.as_ref().unwrap_or(&given.tight).model.detail == Detail::Realistic;
    let holds = (quick.holds() && (quick.has_power() || !narrows))
        || case.budgets.measure(place, model, allowance(quick.power.scale)).ok()?.holds();
    Some((trial, holds))
}

/// Makes some probes in one call. Returns those that it does not clear.
fn doubtful_in_mix(given: &Evidence, slicing: &Slicing, probes: &[Recipe]) -> Vec<Recipe> {
    let (case, recipe) = (given.case, given.case.trials.mix_of(probes));
    let by_slices = || {
        let (trial, sizes) =
            (case.rerun(Step::Probe, recipe).ok()?, [slicing.count, slicing.period(probes.len()), probes.len()]);
        let doubtful = case.budgets.doubtful_probes((&trial, given.output), case.harmless(case.storage), sizes).ok()?;
        Some(doubtful.into_iter().map(|nth| probes[nth]).collect())
    };
    let as_a_whole = || held_run(given, recipe)?.1.then(Vec::new);
    if slicing.outputs[given.output] { by_slices() } else { as_a_whole() }.unwrap_or_else(|| probes.to_vec())
}

/// Whether a probe is cleared by a call that repeats a few slices. That only pays for a large output.
pub fn holds_in_slices(given: &Evidence, probe: Recipe) -> bool {
    let case = given.case;
    let pays = |slicing: &&Slicing| slicing.outputs[given.output] && slicing.period(1) < slicing.count;
    let slicing = (case.effort.work > LARGE / 4).then(|| case.trials.slicing().filter(pays)).flatten();
    slicing.is_some_and(|slicing| doubtful_in_mix(given, slicing, &[probe]).is_empty())
}

/// Of some variations, those that need a call of their own. The `usual` ones share calls, or else only the essential
/// ones count. One for a hole meets every slice.
pub fn doubtful<'e>(
    given: &'e Evidence,
    holes: Vec<Variation>,
    usual: Vec<Variation>,
) -> impl Iterator<Item = Variation> + 'e {
    let (trials, slicing) = (&given.case.trials, given.case.trials.slicing());
    let (mixed, mut alone): (Vec<_>, Vec<_>) =
        usual.into_iter().partition(|&variation| slicing.is_some_and(|own| own.can_mix(variation, &trials.variable)));
    alone.retain(|&own| is_essential(own));
    alone.splice(0..0, holes);
    let runs_across = move |variation: Variation| slicing.is_some_and(|own| own.runs_across(variation));
    let is_read = |input: usize| !given.case.oracle.has_steps() || given.has(|node| node.op == Op::Input(input));
    // Where slices are independent, one that has large values is just another slice.
    let is_sliced = slicing.is_some_and(|own| own.outputs[given.output]);
    alone.retain(|&own| own.input().is_none_or(is_read) && !(is_sliced && runs_across(own)));
    let size = slicing.map_or(1, |own| own.count.min(MOST_MIXED));
    let calls: Vec<Vec<Recipe>> =
        mixed.chunks(size).map(|all| all.iter().copied().map(Recipe::probing).collect()).collect();
    let in_mixes = calls
        .into_iter()
        .zip(slicing.into_iter().cycle())
        .flat_map(|(probes, own)| doubtful_in_mix(given, own, &probes));
    let alone = alone.into_iter().filter(move |&own| runs_across(own) || !holds_in_slices(given, Recipe::probing(own)));
    in_mixes.filter_map(|probe| probe.probe).chain(alone)
}

/// Whether a usual probe is worth a call of its own in any case. The others are milder forms of these.
fn is_essential(variation: Variation) -> bool {
    !matches!(variation, Variation::Ends { deviations: 4, .. } | Variation::Scaled { exponent: -12 | 1, .. })
}
