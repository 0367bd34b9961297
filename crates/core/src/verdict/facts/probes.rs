//! Chooses other inputs to call a kernel with, where the given ones could hide a bug.

use std::cell::OnceCell;

use crate::Tensor;
use crate::arithmetic::{Detail, Model};
use crate::edits::catalogue::{Edit, detectable};
use crate::eval::{Replay, Unedited, Windows};
use crate::formula::{Formula, Id, Map, Node, Op, quantisers};
use crate::variations::{Variation, is_neutral, is_scalar};
use crate::verdict::effort::{FOCUS_WORK, LARGE, SAMPLES, Step};
use crate::verdict::facts::examined::Examined;
use crate::verdict::limits::{MARGIN, TAIL, VISIBLE_ROUNDINGS, VISIBLE_SHARE, z_limit};
use crate::verdict::measure::{root_mean_square, spread_within};
use crate::verdict::runs::Recipe;

/// How many inputs are varied one at a time.
const MAX_INPUTS: usize = 4;

/// How many of the usual probes are tried. A kernel may be slow, as in an interpreter.
const MAX_USUAL_PROBES: usize = 19;

/// Variations that keep the inputs' structure, the mildest first.
fn candidates(evidence: &Examined) -> Vec<Variation> {
    let trials = &evidence.case.trials;
    let each = trials.variable.iter().copied().take(MAX_INPUTS);
    let targets: Vec<Option<usize>> =
        each.clone().map(Some).chain((trials.variable.len() > 1).then_some(None)).collect();
    let neutral =
        (0..trials.fixed.len()).filter(|&input| !trials.fixed[input] && is_neutral(&trials.given.inputs[input]));
    let times = |exponent| targets.iter().map(move |&input| Variation::Times { input, exponent });
    let scaled = |exponent| targets.iter().map(move |&input| Variation::Scaled { input, exponent });
    let shifted = |deviations| each.clone().map(move |input| Variation::Shifted { input, deviations });
    let mild = neutral.map(|input| Variation::Noisy { input }).chain(times(3)).chain(scaled(-8)).chain(shifted(0));
    // A floor under a block's maximum shows only on tiny blocks.
    let tiny = scaled(-24).filter(|_| quantisers::scales_by_maximum(evidence.case.formula));
    mild.chain(times(6)).chain(scaled(-12)).chain(shifted(4)).chain(times(10)).chain(tiny).collect()
}

/// Those that fill most holes: a bias of zeros, a limit that is never reached, and an epsilon.
fn likely(evidence: &Examined) -> impl Iterator<Item = Variation> {
    let first = evidence.case.trials.variable.first().copied();
    candidates(evidence).into_iter().filter(move |variation| match *variation {
        Variation::Times { input, exponent: 3 } => input.is_some(),
        Variation::Scaled { input, exponent: -8 } => input == first,
        _ => matches!(variation, Variation::Noisy { .. }),
    })
}

/// No scaling makes a value equal to another, or NaN.
fn needs_special_values(formula: &Formula, edit: &Edit) -> bool {
    let Edit::Without(path) = edit else { return false };
    let source = |args: &[Id]| &formula.nodes[formula.behind_choice(formula.behind_views(args[0]))];
    let condition = formula.args_of(path[0].0, Map::Where).map(source);
    condition.is_some_and(|condition| !matches!(condition.op, Op::Map(Map::Less | Map::LessEqual)))
}

/// Elements from all over a small output, or from the ends of a large one.
fn some_elements<'a>(evidence: &Examined<'a>) -> Replay<'a> {
    let (formula, output) = (evidence.case.formula, evidence.output);
    let root = formula.outputs[output].node;
    if evidence.case.work(output) <= LARGE / 16 {
        let indices = evidence.tight.spread.iter().map(|sample| sample.index).collect();
        return Replay::new(formula, output, indices, Windows::whole(formula, root));
    }
    let windows = evidence.case.budgets.small_windows(output)[0];
    let mut ends = windows.ends();
    ends.truncate(if 2 * windows.work(formula, root) > FOCUS_WORK { 1 } else { 2 });
    Replay::new(formula, output, spread_within(&ends, SAMPLES / 16), windows)
}

/// A step that the given inputs cannot tell from its absence is a hole in the test.
#[derive(Default)]
pub struct Holes {
    /// The variations that fill the holes of this output or of an earlier one.
    pub filling: Vec<Variation>,
    /// Where it costs too much to find all of those, the likely ones.
    pub likely: Vec<Variation>,
}

pub fn for_holes(evidence: &Examined) -> Holes {
    let (found, is_complete) = search(evidence);
    let known = &mut *evidence.case.screens.holes.borrow_mut();
    known.extend(found.into_iter().filter(|own| !known.contains(own)).collect::<Vec<_>>());
    let likely = likely(evidence).filter(|own| !is_complete && !known.contains(own)).collect();
    Holes { filling: known.clone(), likely }
}

/// The variations that fill an output's holes, and whether all were tried.
fn search(evidence: &Examined) -> (Vec<Variation>, bool) {
    let (case, count) = (evidence.case, evidence.tight.score.count);
    let replay = some_elements(evidence);
    let visible = VISIBLE_SHARE.max(VISIBLE_ROUNDINGS * case.storage.unit_roundoff());

    // Removes the edits that the inputs show beyond doubt, and says whether they show any at all.
    let take_visible = |edits: &mut Vec<Edit>, inputs: &[Tensor], detail: Detail| {
        let model = Model { detail, ..case.harmless(case.storage) };
        let (unedited, deviations) = (Unedited::default(), OnceCell::new());
        let operands = &case.oracle.operands(inputs).ok()?;
        let truth = replay.edited(&[], operands, &unedited).ok()?;
        let least = TAIL * root_mean_square(truth.iter().copied().filter(|value| value.is_finite()));
        // The budget is evaluated only for a change that is large enough to be worth it.
        let deviation = |at: usize| {
            deviations.get_or_init(|| replay.deviations(model, operands)).as_ref().map_or(0.0, |all| all[at])
        };
        let z_of = |(at, edited): (usize, f64)| {
            if evidence.has_narrow_output() && truth[at].is_finite() && !edited.is_finite() {
                return Some(f64::INFINITY);
            }
            let change = (edited - truth[at]).abs();
            (edited.is_finite() && change > visible * truth[at].abs().max(least)).then(|| change / deviation(at))
        };
        let mut shows_any = false;
        edits.retain(|edit| {
            let Some(edited) = edit.values(&replay, operands, &unedited) else { return false };
            let largest = edited.into_iter().enumerate().filter_map(z_of).fold(0.0, f64::max);
            shows_any |= largest > z_limit(count);
            largest <= MARGIN * z_limit(count)
        });
        Some(shows_any)
    };
    let (mut holes, mut chosen) = (detectable(case.formula, evidence.output), Vec::new());
    holes.retain(|edit| !needs_special_values(case.formula, edit));
    // An edit that reproduces the kernel here, but too faintly to accuse, is the first to look for elsewhere.
    let suspected = evidence.suspected_edit().map(|found| found.edit.clone());
    let ends = usual_probes(evidence).into_iter().filter_map(|probe| match probe {
        Variation::Ends { input, axis, deviations: 32 } if suspected.is_some() => {
            Some([32, 1024].map(|deviations| Variation::Ends { input, axis, deviations }))
        }
        _ => None,
    });
    let candidates: Vec<Variation> = candidates(evidence).into_iter().chain(ends.flatten()).collect();
    holes.splice(0..0, suspected);
    let detail = evidence.deciding().model.detail;
    if candidates.is_empty() || holes.is_empty() {
        return (chosen, true);
    }
    if !case.effort.spend(Step::Holes, holes.len().saturating_mul(replay.work)) {
        return (chosen, false);
    }
    take_visible(&mut holes, &evidence.trial.inputs, detail);
    for variation in candidates {
        if holes.is_empty() {
            break;
        }
        if !case.effort.spend(Step::Holes, case.trials.bytes() / 16 + (1 + holes.len()) * replay.work) {
            return (chosen, false);
        }
        let inputs = case.trials.inputs(Recipe::probing(variation));
        let overflows =
            |(varied, given): (&Tensor, &Tensor)| varied.any(f64::is_infinite) && !given.any(f64::is_infinite);
        let may_overflow = matches!(variation, Variation::Times { .. });
        if !(may_overflow && inputs.iter().zip(&evidence.trial.inputs).any(overflows))
            && take_visible(&mut holes, &inputs, Detail::Realistic) == Some(true)
        {
            chosen.push(variation);
        }
    }
    (chosen, true)
}

/// Inputs of many digits hardly ever put a quantiser on a tie.
pub fn for_ties(evidence: &Examined) -> Option<Variation> {
    let (formula, input) = (evidence.case.formula, *evidence.case.trials.variable.first()?);
    quantisers::has_exact_ties(formula, formula.outputs[evidence.output].node).then_some(Variation::Coarse { input })
}

/// Probes for bugs that are no edit, the most telling first: large values at the ends of each axis, where dropped
/// tails and padded lanes hide, and the first input at other sizes, means and slopes.
pub fn usual_probes(evidence: &Examined) -> Vec<Variation> {
    let (trials, mut ranked) = (&evidence.case.trials, Vec::new());
    for (nth, &input) in trials.variable.iter().enumerate() {
        let axes = trials.given.inputs[input].shape().iter().enumerate().rev().filter(|(_, size)| **size > 1);
        for (inner, (axis, _)) in axes.enumerate() {
            ranked.push((nth + inner, Variation::Ends { input, axis, deviations: 32 }));
            ranked.push((nth + inner + 1, Variation::Ends { input, axis, deviations: 4 }));
        }
        if nth == 0 {
            ranked.push((0, Variation::Scaled { input: Some(input), exponent: -8 }));
            ranked.push((1, Variation::Shifted { input, deviations: 4 }));
            ranked.push((2, Variation::Scaled { input: Some(input), exponent: -12 }));
            ranked.push((2, Variation::Scaled { input: Some(input), exponent: 1 }));
            ranked.push((1, Variation::Times { input: Some(input), exponent: 3 }));
            let formula = evidence.case.formula;
            let has = |op: Op| formula.nodes.iter().any(|node| node.op == op);
            let has_scores = has(Op::Map(Map::Exp)) && has(Op::Contract);
            ranked.push((
                1,
                if has_scores { Variation::OppositeSigns } else { Variation::Shifted { input, deviations: -4 } },
            ));
            let has_sums = !evidence.case.oracle.has_steps() || formula.nodes.iter().any(Node::is_sum);
            ranked.extend(has_sums.then_some((1, Variation::Ramp { input })));
        }
    }
    ranked.sort_by_key(|entry| entry.0);
    let mut probes: Vec<Variation> = ranked.into_iter().map(|entry| entry.1).take(MAX_USUAL_PROBES).collect();
    // The inputs that got no probe of their own share one.
    let is_left_out = |&input: &usize| {
        !is_scalar(&trials.given.inputs[input]) && probes.iter().all(|probe| probe.input() != Some(input))
    };
    probes.extend(trials.variable.iter().any(is_left_out).then_some(Variation::Times { input: None, exponent: 3 }));
    probes
}
