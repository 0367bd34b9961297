//! Which runs an output is held to. The user's own run is judged first. If it would pass, other runs may still show a
//! bug, by the same table.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use crate::compare::{Limits, compare};
use crate::formula::quantisers;
use crate::formula::schemes::Known;
use crate::variations::Variation;
use crate::verdict::decide::{Row, Verdict, decide};
use crate::verdict::effort::{LARGE, MAX_IGNORED, Step};
use crate::verdict::facts::{
    Answer, Case, Examined, Fact, Facts, Holes, Size, Wider, doubtful, for_holes, for_ties, harmless_allowance, holds,
    holds_in_slices, note_level, usual_probes,
};
use crate::verdict::limits::FORM_LEAVES;
use crate::verdict::runs::{Recipe, Trial};
use crate::{Error, Format, Result};

const DOUBLED: Variation = Variation::Times { input: None, exponent: 1 };

/// One run both clears a kernel of being stale, and gives it larger values to remember.
const FRESH_AND_DOUBLED: Recipe =
    Recipe { probe: Some(Variation::LargeNudge(1)), nudge: Some(DOUBLED), mix: None, wider: false, again: 0 };

/// What another run than the user's own showed.
pub enum Found<'a> {
    /// On these inputs a pass has the power that it lacks on the user's.
    Power(Variation, Examined<'a>),
    /// With the input whose first values a stale kernel keeps.
    Fault(Fact, Examined<'a>, Option<usize>),
}

/// All that is known of one output.
pub struct Inquiry<'a> {
    pub given: Examined<'a>,
    again: Result<()>,
    /// The second run, if it differs.
    different: Option<Rc<Trial>>,
    /// How many elements had other bits in that second, identical run.
    pub differing: usize,
    found: OnceCell<Option<Found<'a>>>,
}

impl<'a> Inquiry<'a> {
    pub fn new(case: &'a Case<'a>, output: usize) -> Result<Self> {
        let given = Examined::new(case, case.trials.given.clone(), output)?;
        note_level(&given);
        // Before any other run, which might change a kernel that keeps state.
        let again = case.rerun(Step::Repeat, Recipe { again: 1, ..Recipe::default() });
        let differing = again.as_ref().map_or(0, |again| differing(again, &given.trial, output));
        let different = again.as_ref().ok().filter(|_| differing > 0).cloned();
        Ok(Self { given, again: again.map(drop), different, differing, found: OnceCell::new() })
    }

    /// None until the table has asked for other runs.
    pub fn found(&self) -> Option<&Found<'a>> {
        self.found.get()?.as_ref()
    }

    fn other_runs(&self) -> Option<&Found<'a>> {
        let given = &self.given;
        let fault = || {
            let repeated = self.different.clone().and_then(|again| unrepeatable(given, again));
            if given.case.formula.is_gradient_under_ones(given.output) {
                return repeated;
            }
            if given.case.known == Known::NoRounding {
                return on_probes(given);
            }
            let checks = [stale, remembers, when_wider, on_probes, on_zeros];
            repeated.or_else(|| checks.into_iter().find_map(|check| check(given)))
        };
        let search = || match given.answer(Fact::Power) {
            Answer::Yes => fault(),
            _ if given.has_unproved_flips => None,
            _ => on_telling_inputs(given)
                .map(|found| if let Found::Power(..) = found { fault().unwrap_or(found) } else { found }),
        };
        self.found.get_or_init(search).as_ref()
    }
}

impl Inquiry<'_> {
    /// Why the runs that a pass needs do not fit the memory. A kernel that rounds inside needs a wider one too.
    pub fn lack_of_room(&self) -> Option<Error> {
        let trials = &self.given.case.trials;
        trials.ensure_room(self.given.size > Size::Tight).err().filter(|_| trials.has_implementation())
    }
}

impl Facts for Inquiry<'_> {
    fn answer(&self, fact: Fact) -> Answer {
        use Fact::*;
        match (fact, self.found()) {
            (Unrepeatable | Stale | EditInOtherRun | LastingInOtherRun | FailsOnZeros | OffWhenWider, _) => {
                matches!(self.other_runs(), Some(Found::Fault(found, ..)) if *found == fact).into()
            }
            (Probed, _) if self.lack_of_room().is_some() => Answer::NotExamined,
            (Probed, _) => self.again.is_ok().into(),
            (Power, Some(Found::Power(..))) => Answer::Yes,
            (Tight, Some(Found::Power(_, other))) if other.size > Size::Tight => Answer::No,
            _ => self.given.answer(fact),
        }
    }
}

fn fault<'a>(fact: Fact, run: Examined<'a>) -> Found<'a> {
    Found::Fault(fact, run, None)
}

/// How many elements of an output have other bits in two runs.
fn differing(first: &Trial, second: &Trial, output: usize) -> usize {
    let metrics = compare(&first.outputs[output], &second.outputs[output], Limits::EXACT);
    metrics.map_or(0, |metrics| metrics.total_elements - metrics.bit_equal_count)
}

fn examine<'a>(given: &Examined<'a>, trial: Rc<Trial>) -> Option<(Row, Examined<'a>)> {
    let evidence = Examined::new(given.case, trial, given.output).ok()?;
    Some((decide(&evidence), evidence))
}

/// The facts that show a bug. Only those count on inputs that the user did not give, so no other is worked out.
struct BugFacts<'e, 'a>(&'e Examined<'a>);

impl Facts for BugFacts<'_, '_> {
    fn answer(&self, fact: Fact) -> Answer {
        let is_asked = matches!(fact, Fact::NoTruth | Fact::Edit | Fact::Lasting) && self.0.size >= Size::Marginal;
        if is_asked { self.0.answer(fact) } else { Answer::NotExamined }
    }
}

/// Whether a run on inputs that the user did not give is within harmless rounding.
fn passes_probe(given: &Examined, variation: Variation) -> bool {
    holds(given, Recipe::probing(variation)) == Some(true)
}

/// That run, if it is not.
fn failed_probe(given: &Examined, variation: Variation) -> Option<Rc<Trial>> {
    let recipe = Recipe::probing(variation);
    (!holds(given, recipe)?).then(|| given.case.rerun(Step::Probe, recipe).ok())?
}

/// Where the given inputs prove nothing, a pass must come from others that do.
fn on_telling_inputs<'a>(given: &Examined<'a>) -> Option<Found<'a>> {
    let case = given.case;
    let first = *case.trials.variable.first()?;
    let smaller = [0, -3].map(|exponent| Variation::Scaled { input: None, exponent });
    let others = [Variation::Shifted { input: first, deviations: 0 }]
        .into_iter()
        .chain(smaller)
        .chain([Variation::Noisy { input: first }])
        .filter(|_| case.oracle.has_steps());
    [Variation::LargeNudge(1)].into_iter().chain(others).find_map(|variation| {
        let (row, evidence) = examine(given, case.rerun(Step::Probe, Recipe::probing(variation)).ok()?)?;
        if row.passes() && !evidence.tight.power.truth_is_zero {
            return Some(Found::Power(variation, evidence));
        }
        accusation(given, variation, row, evidence).filter(|_| may_vary(given, variation))
    })
}

/// Two identical runs may differ by rounding, and by no more.
fn unrepeatable<'a>(given: &Examined<'a>, again: Rc<Trial>) -> Option<Found<'a>> {
    let (row, evidence) = examine(given, again)?;
    let fails = row.verdict() >= Verdict::Lossy || row == Row::UnprovedLoss;
    (fails && evidence.size == Size::Beyond).then(|| fault(Fact::Unrepeatable, evidence))
}

/// A kernel that keeps something from other inputs, such as their maximum.
fn remembers<'a>(given: &Examined<'a>) -> Option<Found<'a>> {
    let case = given.case;
    case.trials.variable.first()?;
    // The search for a stale result has made a call with larger values.
    let again = case.rerun(Step::Repeat, Recipe { again: 2, ..Recipe::default() }).ok()?;
    unrepeatable(given, Some(again).filter(|again| differing(again, &given.trial, given.output) > 0)?)
}

/// A kernel that is right only on the first inputs that it saw.
fn stale<'a>(given: &Examined<'a>) -> Option<Found<'a>> {
    given.case.trials.variable.first()?;
    if holds_in_slices(given, FRESH_AND_DOUBLED) || holds(given, FRESH_AND_DOUBLED) == Some(true) {
        return None;
    }
    given.case.rerun(Step::Probe, Recipe::probing(DOUBLED)).ok();
    let fails = |variation| failed_probe(given, variation);
    let fresh = fails(Variation::LargeNudge(1))?;
    // Other values may break a precondition. But sums and norms survive a turn of the rows, and order, zeros
    // and symmetry survive a doubling.
    let fails_whatever_holds =
        || given.case.oracle.has_steps() && [Variation::Rolled, DOUBLED].into_iter().all(|v| fails(v).is_some());
    let is_unchanged = differing(&fresh, &given.trial, given.output) == 0;
    let ignored = if is_unchanged { None } else { ignored_input(given, &fresh) };
    let (row, evidence) = examine(given, fresh)?;
    // An error that the old values of one input take away is no rounding, whatever form it fits.
    let is_proved = ignored.is_some() && evidence.size == Size::Beyond;
    let is_wrong = row.verdict() == Verdict::Wrong;
    if is_proved || (is_wrong && (is_unchanged || ignored.is_some() || fails_whatever_holds())) {
        return Some(Found::Fault(Fact::Stale, evidence, ignored));
    }
    (is_wrong && may_vary(given, Variation::LargeNudge(1)))
        .then(|| accusation(given, Variation::LargeNudge(1), row, evidence))?
}

/// The input whose new values alone made a fresh run fail, and changed none of its wrong elements. A kernel that works
/// that input out from the others is not meant: it fails with the old values too.
fn ignored_input(given: &Examined, fresh: &Trial) -> Option<usize> {
    let (case, output) = (given.case, given.output);
    (case.oracle.has_steps() && case.trials.variable.len() > 1).then_some(())?;
    let budget =
        (case.harmless(case.storage), harmless_allowance(fresh, output, case.storage, given.tight.power.scale));
    let wrong = case.budgets.measure_once(None, (fresh, output), budget).ok()?.offenders;
    case.trials.variable.iter().copied().take(MAX_IGNORED).find(|&kept| {
        let variation = Variation::LargeNudgeExcept { kept };
        let is_same =
            |other: Rc<Trial>| wrong.iter().all(|sample| other.outputs[output].get(sample.index) == sample.actual);
        case.rerun(Step::Probe, Recipe::probing(variation)).is_ok_and(is_same) && passes_probe(given, variation)
    })
}

/// In a wider dtype rounding error collapses, and a bug stays. Casts that the kernel hard-codes stay too, so
/// only a bug counts.
fn when_wider<'a>(given: &Examined<'a>) -> Option<Found<'a>> {
    let (Wider::Stays(trial, _) | Wider::Shrinks(trial, _)) =
        (given.size > Size::Tight && given.case.known == Known::Nothing).then(|| given.wider())?
    else {
        return None;
    };
    let evidence =
        Examined::new(given.case, trial.clone(), given.output).ok().filter(|own| own.size >= Size::Marginal)?;
    let row = if evidence.persistence().is_some() { decide(&BugFacts(&evidence)) } else { decide(&evidence) };
    match row {
        Row::Edit | Row::Lasting | Row::Unexplained if is_the_references_own(&evidence) == Some(true) => None,
        Row::Edit => Some(fault(Fact::EditInOtherRun, evidence)),
        Row::Lasting => Some(fault(Fact::LastingInOtherRun, evidence)),
        Row::Unexplained if given.collapses() == Some(false) && given.storage < Format::Float32 => {
            Some(fault(Fact::OffWhenWider, evidence))
        }
        _ => None,
    }
}

/// Whether the reference too departs from its formula in a run, as one that uses `finfo(x.dtype).eps` does when wider.
fn is_the_references_own(run: &Examined) -> Option<bool> {
    let (replay, residual) = run.focus()?;
    let outputs = run.case.reference.as_ref()?.borrow_mut().run(&run.trial.inputs).ok()?;
    let own = outputs.get(run.output).filter(|own| own.shape() == run.trial.outputs[run.output].shape())?;
    Some(residual.left_by(&replay.indices.iter().map(|&index| own.get(index)).collect::<Vec<_>>()) < FORM_LEAVES)
}

fn on_probes<'a>(given: &Examined<'a>) -> Option<Found<'a>> {
    let case = given.case;
    case.trials.can_rerun().then_some(())?;
    let Holes { filling: mut holes, mut likely } =
        if case.oracle.has_steps() { for_holes(given) } else { Holes::default() };
    holes.extend(for_ties(given));
    let usual = usual_probes(given);
    likely.retain(|own| !usual.contains(own));
    // In a small case that rounds inside, each probe gets a call of its own, and so meets every element.
    let is_small = given.size > Size::Tight && case.effort.work <= LARGE / 4 && case.oracle.has_steps();
    let mut variations: Box<dyn Iterator<Item = Variation>> = match is_small {
        true => Box::new(
            holes.clone().into_iter().chain(likely).chain(usual.into_iter().filter(|own| !holes.contains(own))),
        ),
        false => Box::new(doubtful(given, holes.clone(), [usual, likely])),
    };
    let suspected = Cell::new(None);
    let accuses = |variation: Variation| {
        let trial = failed_probe(given, variation).filter(|_| may_vary(given, variation))?;
        let evidence = Examined::new(case, trial, given.output).ok()?;
        // Lost range does not count.
        (has_finite_errors(&evidence) || evidence.has_narrow_output()).then_some(())?;
        let row = decide(&BugFacts(&evidence));
        suspected.set(suspected.get().or(variation.input().filter(|_| row == Row::Lasting)));
        accusation(given, variation, row, evidence)
    };
    // A probe that may have left float16's range cannot accuse. Others on that input can.
    let follow_up = || {
        let input = suspected.get()?;
        usual_probes(given).into_iter().filter(|usual| usual.input() == Some(input)).find_map(&accuses)
    };
    variations.find_map(&accuses).or_else(follow_up)
}

/// A row of zeros, as padding has, gives a quantiser a maximum of zero to divide by.
fn on_zeros<'a>(given: &Examined<'a>) -> Option<Found<'a>> {
    let input = *given.case.trials.variable.first()?;
    let variation = Some(Variation::ZeroRow { input }).filter(|_| quantisers::scales_by_maximum(given.case.formula))?;
    let trial = failed_probe(given, variation)?;
    let (row, evidence) = examine(given, trial)?;
    let is_lost =
        evidence.broken().offenders.iter().any(|sample| sample.truth.is_finite() && !sample.actual.is_finite());
    (is_lost && is_the_references_own(&evidence) != Some(true))
        .then(|| fault(if row == Row::Edit { Fact::EditInOtherRun } else { Fact::FailsOnZeros }, evidence))
}

/// A kernel that fails on the same values in another order relies on their structure, which a probe may break.
/// But an edit that shows on the given inputs already is no precondition.
fn may_vary(given: &Examined, variation: Variation) -> bool {
    let has_no_precondition = || passes_probe(given, Variation::Shuffled { input: variation.input() });
    given.suspected_edit().is_some() || has_no_precondition()
}

fn has_finite_errors(run: &Examined) -> bool {
    run.broken().offenders.iter().all(|sample| sample.error().is_finite())
}

/// Whether a row on inputs that the user did not give counts against the kernel. Lost digits and lost range do not.
fn accusation<'a>(given: &Examined<'a>, variation: Variation, row: Row, evidence: Examined<'a>) -> Option<Found<'a>> {
    // Small inputs reach float16's subnormals, which a kernel may flush. An edit can come near that, but not hit it.
    let may_flush = given.storage == Format::Float16 && matches!(variation, Variation::Scaled { exponent: ..0, .. });
    let fact = match row {
        Row::Edit if may_flush && !evidence.edit()?.can_be_named() => return None,
        Row::Edit if evidence.size >= Size::Marginal => Fact::EditInOtherRun,
        Row::Lasting if evidence.size == Size::Beyond && variation.is_ordinary(given.storage) => {
            Fact::LastingInOtherRun
        }
        _ => return None,
    };
    let is_finite = has_finite_errors(&evidence) || (row == Row::Edit && evidence.has_narrow_output());
    // A probe may leave the reference's domain, where its formula says nothing of it.
    let is_shared = || is_the_references_own(&evidence) == Some(true);
    (is_finite && !evidence.tight.power.truth_is_zero && !is_shared()).then(|| fault(fact, evidence))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::testing::with_kernel;

    #[test]
    fn a_probe_shows_what_the_given_inputs_hide() {
        let rows = |eps| {
            with_kernel(eps, 1.0, |case| Inquiry::new(case, 0).map(|all| [decide(&all.given), decide(&all)]).unwrap())
        };
        assert_eq!([1e-6, 1.1e-6].map(rows), [[Row::Tight; 2], [Row::Tight, Row::EditInOtherRun]]);
    }
}
