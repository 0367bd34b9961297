//! Which runs an output is held to, and how their rows add up to its verdict.
//!
//! The user's own run is judged first. If it passes, other runs may still show a bug, by the same table.

use std::cell::Cell;
use std::rc::Rc;

use super::case::Case;
use super::decide::{Facts, Row, Size, decide};
use super::effort::{MOST_FOLLOW_UPS, MOST_IGNORED, RERUN_WHEN_SOUND, Step, most_probes};
use super::evidence::{Evidence, Wider, harmless_allowance};
use super::limits::{FORM_LEAVES, LARGEST_RMS};
use super::report::{self, Decision};
use super::trials::{Recipe, Trial};
use super::variations::Variation;
use super::{Judgement, OutputJudgement, Verdict, probes, wording};
use crate::compare::{Limits, compare};
use crate::formula::quantisers;
use crate::{Format, Result};

const DOUBLED: Variation = Variation::Times { input: None, exponent: 1 };

/// One run both clears a kernel of being stale, and gives it larger values to remember.
const FRESH_AND_DOUBLED: Recipe =
    Recipe { probe: Some(Variation::Shake(1)), nudge: Some(DOUBLED), wider: false, again: 0 };

pub(super) fn judge<'a>(case: &'a Case<'a>) -> Judgement {
    let judge_output = |output: usize| {
        let undecided = |cause: crate::Error| {
            OutputJudgement::plain(&case.formula.outputs[output].name, Row::NoTruth, cause.to_string())
        };
        judge_output(case, output).unwrap_or_else(undecided)
    };
    let outputs = (0..case.formula.outputs.len()).map(judge_output).collect();
    Judgement { outputs, steps: case.effort.steps.take(), skipped: case.effort.skipped.take(), malformed: false }
}

fn judge_output<'a>(case: &'a Case<'a>, output: usize) -> Result<OutputJudgement> {
    let given = Evidence::new(case, case.trials.given.clone(), output)?;
    if given.size == Size::Tight && given.has_power() && case.trials.bytes() > RERUN_WHEN_SOUND {
        case.effort.skip(Step::Repeat, wording::LARGE_AND_SOUND);
        return Ok(report::of(&given, &Decision::given(Row::Tight), 0));
    }
    // Before any other run, which might change a kernel that keeps state.
    let again = case.rerun(Step::Repeat, Recipe { again: 1, ..Recipe::default() }).ok();
    let differing = again.as_ref().map_or(0, |again| differing(again, &given.trial, output));

    let mut decision = Decision::given(decide(&given));
    if decision.row == Row::NoPower && !given.has_unproved_flips {
        decision = on_telling_inputs(&given).unwrap_or(decision);
    }
    if decision.row.passes() {
        let repeated = || unrepeatable(&given, again.filter(|_| differing > 0)?);
        let failure = repeated()
            .or_else(|| stale(&given))
            .or_else(|| remembers(&given))
            .or_else(|| when_wider(&given))
            .or_else(|| on_probes(&given))
            .or_else(|| on_zeros(&given));
        decision = failure.unwrap_or(decision);
    }
    Ok(report::of(&given, &decision, differing))
}

/// How many elements of an output have other bits in two runs.
fn differing(first: &Trial, second: &Trial, output: usize) -> usize {
    let metrics = compare(&first.outputs[output], &second.outputs[output], Limits::EXACT);
    metrics.map_or(0, |metrics| metrics.total_elements - metrics.bit_equal_count)
}

fn examine<'a>(given: &Evidence<'a>, trial: Rc<Trial>) -> Option<(Row, Evidence<'a>)> {
    let evidence = Evidence::new(given.case, trial, given.output).ok()?;
    Some((decide(&evidence), evidence))
}

/// A run on inputs that the user did not give, and whether it is within harmless rounding.
fn probe(given: &Evidence, variation: Variation) -> Option<(Rc<Trial>, bool)> {
    held_run(given, Recipe::probing(variation))
}

fn held_run(given: &Evidence, recipe: Recipe) -> Option<(Rc<Trial>, bool)> {
    let case = given.case;
    let trial = case.rerun(Step::Probe, recipe).ok()?;
    let (place, model) = ((&*trial, given.output), case.harmless(case.storage));
    let allowance = |scale| harmless_allowance(&trial, given.output, case.storage, scale);
    if case.budgets.plainly_holds(place, (model, allowance(0.0)), LARGEST_RMS) {
        return Some((trial, true));
    }
    let quick = case.budgets.measure_once(None, place, (model, allowance(0.0))).ok()?;
    let holds = (quick.holds() && quick.has_power())
        || case.budgets.measure(place, model, allowance(quick.power.scale)).ok()?.holds();
    Some((trial, holds))
}

/// Where the given inputs prove nothing, a pass must come from others that do.
fn on_telling_inputs<'a>(given: &Evidence<'a>) -> Option<Decision<'a>> {
    let case = given.case;
    let first = *case.trials.variable.first()?;
    let smaller = [0, -3].map(|exponent| Variation::Scaled { input: None, exponent });
    let others = [Variation::Shifted { input: first, deviations: 0 }]
        .into_iter()
        .chain(smaller)
        .chain([Variation::Spread { input: first }])
        .filter(|_| case.oracle.has_steps());
    [Variation::Shake(1)].into_iter().chain(others).find_map(|variation| {
        let (row, evidence) = examine(given, case.rerun(Step::Probe, Recipe::probing(variation)).ok()?)?;
        if row.passes() && !evidence.tight.power.truth_is_zero {
            let row = if given.size == Size::Tight && row == Row::Tight { Row::Tight } else { Row::Harmless };
            return Some(Decision { proved_by: Some(variation), ..Decision::given(row) });
        }
        accusation(given, variation, row, evidence).filter(|_| may_vary(given, variation))
    })
}

/// Two identical runs may differ by rounding, and by no more.
fn unrepeatable<'a>(given: &Evidence<'a>, again: Rc<Trial>) -> Option<Decision<'a>> {
    let (row, evidence) = examine(given, again)?;
    (row.verdict() >= Verdict::Lossy && evidence.size == Size::Beyond)
        .then(|| Decision::by(Row::Unrepeatable, evidence))
}

/// A kernel that keeps something from other inputs, such as their maximum.
fn remembers<'a>(given: &Evidence<'a>) -> Option<Decision<'a>> {
    let case = given.case;
    case.trials.variable.first()?;
    case.rerun(Step::Probe, FRESH_AND_DOUBLED).or_else(|_| case.rerun(Step::Probe, Recipe::probing(DOUBLED))).ok()?;
    let again = case.rerun(Step::Repeat, Recipe { again: 2, ..Recipe::default() }).ok()?;
    unrepeatable(given, Some(again).filter(|again| differing(again, &given.trial, given.output) > 0)?)
}

/// A kernel that is right only on the first inputs that it saw.
fn stale<'a>(given: &Evidence<'a>) -> Option<Decision<'a>> {
    given.case.trials.variable.first()?;
    if held_run(given, FRESH_AND_DOUBLED).is_some_and(|(_, holds)| holds) {
        return None;
    }
    let fails = |variation| probe(given, variation).filter(|(_, holds)| !holds).map(|(trial, _)| trial);
    let fresh = fails(Variation::Shake(1))?;
    // Other values may break a precondition. But sums and norms survive a turn of the rows, and order, zeros
    // and symmetry survive a doubling.
    let fails_whatever_holds =
        || given.case.oracle.has_steps() && [Variation::Turned, DOUBLED].into_iter().all(|v| fails(v).is_some());
    let is_unchanged = differing(&fresh, &given.trial, given.output) == 0;
    let ignored = if is_unchanged { None } else { ignored_input(given, &fresh) };
    let (row, evidence) =
        (is_unchanged || ignored.is_some() || fails_whatever_holds()).then(|| examine(given, fresh))??;
    // An error that the old values of one input take away is no rounding, whatever form it fits.
    let is_proved = ignored.is_some() && evidence.size == Size::Beyond;
    (is_proved || row.verdict() == Verdict::Wrong).then(|| Decision { ignored, ..Decision::by(Row::Stale, evidence) })
}

/// The input whose new values alone made a fresh run fail, and changed none of its wrong elements. A kernel that works
/// that input out from the others is not meant: it fails with the old values too.
fn ignored_input(given: &Evidence, fresh: &Trial) -> Option<usize> {
    let (case, output) = (given.case, given.output);
    (case.oracle.has_steps() && case.trials.variable.len() > 1).then_some(())?;
    let budget =
        (case.harmless(case.storage), harmless_allowance(fresh, output, case.storage, given.tight.power.scale));
    let wrong = case.budgets.measure_once(None, (fresh, output), budget).ok()?.offenders;
    case.trials.variable.iter().copied().take(MOST_IGNORED).find(|&kept| {
        let variation = Variation::ShakeAllBut { kept };
        let is_same =
            |other: Rc<Trial>| wrong.iter().all(|sample| other.outputs[output].get(sample.index) == sample.actual);
        case.rerun(Step::Probe, Recipe::probing(variation)).is_ok_and(is_same)
            && probe(given, variation).is_some_and(|(_, holds)| holds)
    })
}

/// In a wider dtype rounding error collapses, and a bug stays. Casts that the kernel hard-codes stay too, so
/// only a bug counts.
fn when_wider<'a>(given: &Evidence<'a>) -> Option<Decision<'a>> {
    let (Wider::Stays(trial, _) | Wider::Shrinks(trial, _)) = (given.size > Size::Tight).then(|| given.wider())? else {
        return None;
    };
    let (row, evidence) = examine(given, trial.clone())?;
    match row {
        _ if !row.passes() && is_the_references_own(&evidence) == Some(true) => None,
        Row::Edit | Row::Lasting if evidence.size >= Size::Marginal => Some(Decision::by(row, evidence)),
        Row::Unexplained
            if evidence.persistence().is_none()
                && given.collapses() == Some(false)
                && given.storage < Format::Float32 =>
        {
            Some(Decision::by(Row::WiderUnknown, evidence))
        }
        _ => None,
    }
}

/// Whether the reference too departs from its formula in a run, as one that uses `finfo(x.dtype).eps` does when wider.
fn is_the_references_own(run: &Evidence) -> Option<bool> {
    let (replay, residual) = run.focus()?;
    let outputs = run.case.reference.as_ref()?.borrow_mut().run(&run.trial.inputs).ok()?;
    let own = outputs.get(run.output).filter(|own| own.shape() == run.trial.outputs[run.output].shape())?;
    Some(residual.left_by(&replay.indices.iter().map(|&index| own.get(index)).collect::<Vec<_>>()) < FORM_LEAVES)
}

fn on_probes<'a>(given: &Evidence<'a>) -> Option<Decision<'a>> {
    let case = given.case;
    if !case.oracle.has_steps() || !case.trials.can_rerun() {
        return None;
    }
    let mut variations = probes::for_holes(given);
    variations.extend(probes::for_ties(given));
    if given.size > Size::Tight {
        variations
            .extend(probes::usual(given).into_iter().filter(|usual| !variations.contains(usual)).collect::<Vec<_>>());
    }
    let is_affordable = |variation: &Variation| {
        case.trials.has(Recipe::probing(*variation)) || case.effort.spend(Step::Probe, case.work(given.output))
    };
    if variations.len() > most_probes(case.effort.work) {
        variations.truncate(most_probes(case.effort.work));
        case.effort.skip(Step::Probe, wording::TOO_COSTLY);
    }
    let suspected = Cell::new(None);
    let accuses = |variation: Variation| {
        let (trial, _) = probe(given, variation).filter(|(_, holds)| !holds && may_vary(given, variation))?;
        let (row, evidence) = examine(given, trial)?;
        suspected.set(suspected.get().or(variation.input().filter(|_| row == Row::Lasting)));
        accusation(given, variation, row, evidence)
    };
    // An error that lasts on inputs which prove nothing earns other probes of that input, whatever they cost.
    let follow_up = || {
        let input = suspected.get()?;
        probes::usual(given)
            .into_iter()
            .filter(|usual| usual.input() == Some(input))
            .take(MOST_FOLLOW_UPS)
            .find_map(&accuses)
    };
    variations.into_iter().filter(is_affordable).find_map(&accuses).or_else(follow_up)
}

/// A row of zeros, as padding has, gives a quantiser a maximum of zero to divide by.
fn on_zeros<'a>(given: &Evidence<'a>) -> Option<Decision<'a>> {
    let input = *given.case.trials.variable.first()?;
    let variation = Some(Variation::ZeroRow { input }).filter(|_| quantisers::scales_by_maximum(given.case.formula))?;
    let (trial, _) = probe(given, variation).filter(|(_, holds)| !holds)?;
    let (row, evidence) = examine(given, trial)?;
    let is_lost =
        evidence.broken().offenders.iter().any(|sample| sample.truth.is_finite() && !sample.actual.is_finite());
    is_lost.then(|| Decision::by(if row == Row::Edit { row } else { Row::Unexplained }, evidence))
}

/// A kernel that fails on the same values in another order relies on their structure, which a probe may break.
/// But an edit that shows on the given inputs already is no precondition.
fn may_vary(given: &Evidence, variation: Variation) -> bool {
    let has_no_precondition =
        || probe(given, Variation::Shuffled { input: variation.input() }).is_some_and(|(_, holds)| holds);
    given.suspected_edit().is_some() || has_no_precondition()
}

/// Whether a row on inputs that the user did not give counts against the kernel. Lost digits and lost range do not.
fn accusation<'a>(
    given: &Evidence<'a>,
    variation: Variation,
    row: Row,
    evidence: Evidence<'a>,
) -> Option<Decision<'a>> {
    let is_a_bug = match row {
        Row::Edit => evidence.size >= Size::Marginal,
        Row::Lasting => evidence.size == Size::Beyond && variation.is_ordinary(given.storage),
        _ => false,
    };
    let is_finite = evidence.broken().offenders.iter().all(|sample| sample.error().is_finite())
        || (row == Row::Edit && evidence.has_narrow_output());
    // A probe may leave the reference's domain, where its formula says nothing of it.
    let is_shared = || is_the_references_own(&evidence) == Some(true);
    (is_a_bug && is_finite && !evidence.tight.power.truth_is_zero && !is_shared()).then(|| Decision::by(row, evidence))
}
