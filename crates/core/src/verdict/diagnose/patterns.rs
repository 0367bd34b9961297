//! Patterns in the wrong elements: where they lie, and how they relate to the truth.

use std::rc::Rc;

use crate::Tensor;
use crate::numbers::Short;
use crate::variations::Variation;
use crate::verdict::diagnose::conservation::broken_sums;
use crate::verdict::diagnose::finding::{Finding, Kind};
use crate::verdict::effort::Step;
use crate::verdict::facts::{Evidence, region_of};
use crate::verdict::measure::{Measure, Sample};
use crate::verdict::runs::{Recipe, Trial};

pub fn patterns_of(evidence: &Evidence) -> Vec<Finding> {
    let (case, broken) = (evidence.case, evidence.broken());
    // A NaN that was computed, as from inf - inf, moves with the values. One that was never overwritten stays.
    let stays_nan = || {
        let shuffled = Recipe { nudge: Some(Variation::Shuffled { input: None }), ..evidence.trial.recipe };
        // An input that is NaN whole is a buffer that was poisoned.
        let is_special = |input: &Tensor| input.any(|value| !value.is_finite()) && input.any(|value| !value.is_nan());
        let is_finite = !evidence.trial.inputs.iter().any(is_special);
        let stays =
            |trial: Rc<Trial>| broken.offenders.iter().all(|s| trial.outputs[evidence.output].get(s.index).is_nan());
        is_finite && !case.trials.variable.is_empty() && case.rerun(Step::Probe, shuffled).is_ok_and(stays)
    };
    let region = region_of(broken, case.formula.output_shape(evidence.output)).map(|(share, name)| {
        let (count, percent) = (broken.score.outside, Short(100.0 * share, 2));
        Finding::new(Kind::Region, format!("all {count} wrong elements lie in {name}, {percent}% of the output"))
    });
    let sums = broken_sums(&case.budgets, evidence.place(), case.harmless(case.storage)).unwrap_or_default();
    sums.into_iter().chain(region).chain(relation(broken, stays_nan)).collect()
}

/// Whether `predicted` leaves at most a hundredth of the samples' squared error.
fn explains(samples: &[&Sample], measure: &Measure, predicted: impl Fn(f64) -> f64) -> bool {
    let beyond_budget =
        |s: &Sample, expected| (measure.allowance.excess(s.actual, expected) - 2.0 * s.deviation).max(0.0).powi(2);
    let (before, after) = samples.iter().fold((0.0, 0.0), |sums, s| {
        (sums.0 + beyond_budget(s, s.truth), sums.1 + beyond_budget(s, predicted(s.truth)))
    });
    after < 0.01 * before
}

/// A simple function that turns the truth into the wrong elements. `stays_nan` says whether NaN is no result of
/// arithmetic.
fn relation(measure: &Measure, stays_nan: impl Fn() -> bool) -> Option<Finding> {
    let (suspects, count) = (measure.suspects(), measure.score.outside);
    let first = suspects.first()?.actual;
    let all_same = suspects.iter().all(|sample| (sample.actual.is_nan() && first.is_nan()) || sample.actual == first);
    if all_same && count > 0 && (first == 0.0 || (first.is_nan() && stays_nan())) {
        return Some(Finding::new(
            Kind::Unwritten,
            format!("all {count} wrong elements are {first}, as if never written"),
        ));
    }
    let finite: Vec<&Sample> = suspects.iter().filter(|sample| sample.error().is_finite()).collect();
    // Any one value is a multiple of another, and any few nearly so.
    if finite.len() < 4 || finite.len() < suspects.len() {
        return None;
    }
    if explains(&finite, measure, |truth| -truth) {
        return Some(Finding::new(
            Kind::Sign,
            format!("the {count} wrong elements have the right size and the opposite sign"),
        ));
    }
    let total = |of: &dyn Fn(&Sample) -> f64| finite.iter().map(|sample| of(sample)).sum::<f64>();
    let factor = total(&|s| s.actual * s.truth) / total(&|s| s.truth * s.truth);
    let offset = total(&Sample::error) / finite.len() as f64;
    match (explains(&finite, measure, |truth| factor * truth), explains(&finite, measure, |truth| truth + offset)) {
        (true, false) => {
            let digits = 3 + (-(factor - 1.0).abs().log10()).clamp(0.0, 12.0) as usize;
            Some(Finding::new(Kind::Scale, format!("the wrong elements are {} times the truth", Short(factor, digits))))
        }
        (false, true) => {
            Some(Finding::new(Kind::Offset, format!("the wrong elements are the truth plus {}", Short(offset, 3))))
        }
        _ => None,
    }
}
