//! An error where it broke a budget: whether it survives a nudge, and whether something else reproduces it.

use super::bench::{Bench, Measure, Recipe, Trial};
use super::score::{Allowance, Sample};
use super::variations::{Variation, variable};
use crate::arithmetic::{Exact, Model, Simulated};
use crate::plan::Plan;
use crate::{Format, Result};

/// An error persists if its mean over the nudges holds this share of its energy.
const PERSISTENT: f64 = 0.8;

/// Rounding errors that correlate this much before and after a nudge have not been moved by it.
const STUCK: f64 = 0.5;

/// Errors are capped at this many deviations, so that none outweighs all the others.
const CAP: f64 = 50.0;

/// The error of one output of one trial, at the elements that matter, in units of the loose budget.
pub(super) struct Symptom<'a, 'b> {
    pub bench: &'a Bench<'b>,
    pub trial: &'a Trial,
    pub output: usize,
    pub allowance: Allowance,
    pub samples: Vec<Sample>,
    units: Vec<f64>,
}

impl<'a, 'b> Symptom<'a, 'b> {
    /// `measure` is a budget that the trial broke.
    pub fn new(bench: &'a Bench<'b>, trial: &'a Trial, output: usize, measure: &Measure) -> Result<Self> {
        let (suspects, allowance) = (measure.suspects().to_vec(), measure.allowance);
        let indices: Vec<usize> = suspects.iter().map(|sample| sample.index).collect();
        let loose = if measure.loose {
            suspects.clone()
        } else {
            bench.samples(bench.formula, (trial, output), Model::loose(bench.storage), allowance, &indices)?
        };
        let units = loose.iter().map(|s| (s.deviation + allowance.half_ulp(s.truth, s.truth)).max(1e-300)).collect();
        Ok(Self { bench, trial, output, allowance, samples: suspects, units })
    }

    /// How far `actual` is from `expected`, rounded as the output is, at each sample.
    fn errors(&self, actual: impl IntoIterator<Item = f64>, expected: &[f64]) -> Vec<f64> {
        let rounded = |value: f64| self.allowance.format.map_or(value, |format| format.round(value));
        let error = |((actual, &expected), unit): ((f64, &f64), &f64)| {
            let (actual, expected) = (rounded(actual), rounded(expected));
            let error = if actual == expected || (actual.is_nan() && expected.is_nan()) {
                0.0
            } else {
                (actual - expected) / unit
            };
            if error.is_nan() { CAP } else { error.clamp(-CAP, CAP) }
        };
        actual.into_iter().zip(expected).zip(&self.units).map(error).collect()
    }

    fn own_errors(&self) -> Vec<f64> {
        self.errors(
            self.samples.iter().map(|sample| sample.actual),
            &self.samples.iter().map(|sample| sample.truth).collect::<Vec<_>>(),
        )
    }

    /// Whether the error stays when the inputs are nudged; None if they cannot be. Rounding error
    /// changes completely, but where one rounded statistic is all of it, it can recur by chance: hence
    /// so many nudges.
    pub fn nudged(&self) -> Option<Nudged> {
        self.varied(Variation::Nudge)
    }

    pub fn varied(&self, variation: fn(u64) -> Variation) -> Option<Nudged> {
        let Self { bench, trial, output, .. } = *self;
        if variable(&bench.base.inputs, &bench.fixed).is_empty() || bench.formula.outputs[output].choice.is_some() {
            return None;
        }
        let mut sums = self.own_errors();
        let (first, mut later) = (energy(&sums), 0.0);
        let rounds = if bench.schedule(output).work + bench.bytes() < 1 << 24 { 12 } else { 5 };
        for round in 1..=rounds {
            let nudged = bench.rerun(Recipe { nudge: Some(variation(round)), ..trial.recipe }).ok()?;
            bench.note_step("nudge");
            let truth = Bench::values(bench.formula, Exact, &nudged, output, &self.samples).ok()?;
            let errors =
                self.errors(self.samples.iter().map(|sample| nudged.outputs[output].get(sample.index)), &truth);
            later += energy(&errors);
            sums.iter_mut().zip(errors).for_each(|(sum, error)| *sum += error);
            let shared = energy(&sums) / (round + 1) as f64 / (first + later);
            if shared.is_nan() || shared < if round < rounds { 0.65 } else { PERSISTENT } {
                return Some(if later < 1e-3 * first * round as f64 { Nudged::Vanishes } else { Nudged::Changes });
            }
        }
        Some(Nudged::Persists)
    }

    /// Whether the error stays where rounding error would not. A value that hardly moves, such as a
    /// saturated sigmoid, rounds the same way after a nudge; so a kernel that rounds every step is the control.
    pub fn outlasts_rounding(&self) -> bool {
        let (bench, eager) = (self.bench, self.accurate_plan().rounding_results(self.bench.storage));
        let errors_of_control = |trial: &Trial| {
            let simulated = Bench::values(&eager.formula, Simulated(&eager), trial, self.output, &self.samples).ok()?;
            let truth = Bench::values(bench.formula, Exact, trial, self.output, &self.samples).ok()?;
            Some((self.errors(simulated, &truth), truth))
        };
        let changes_rounding = |variation| {
            let nudged = bench.rerun(Recipe { nudge: Some(variation), ..self.trial.recipe }).ok()?;
            let ((before, truth), (after, moved)) = (errors_of_control(self.trial)?, errors_of_control(&nudged)?);
            let some = self.samples.len() as f64 / 4.0;
            let is_shaken_up = cosine(&before, &after) < STUCK && energy(&self.errors(truth, &moved)) > 2.0 * some;
            Some(is_shaken_up || energy(&self.own_errors()) > 9.0 * energy(&before).max(energy(&after)).max(some))
        };
        let is_coarse = self.allowance.format.is_some_and(|format| format <= bench.storage && format < Format::Float32);
        let persists = |variation| self.varied(variation) == Some(Nudged::Persists);
        persists(Variation::Nudge)
            && (!is_coarse
                || changes_rounding(Variation::Nudge(1)) != Some(false)
                || (changes_rounding(Variation::Shake(1)) == Some(true) && persists(Variation::Shake)))
    }

    /// Whether some other computation's values account for most of the error.
    fn is_reproduced_by(&self, values: &[f64]) -> bool {
        // Scaled by the error itself, since near misses of a large error would hit the cap too.
        let left = self.samples.iter().zip(values).zip(self.own_errors()).map(|((sample, &value), own)| {
            let value = self.allowance.format.map_or(value, |format| format.round(value));
            let both_lost = !value.is_finite() && !sample.actual.is_finite();
            let share = if value == sample.actual || both_lost {
                0.0
            } else {
                ((sample.actual - value) / sample.error()).powi(2)
            };
            own * own * if share < 4.0 && sample.error().is_finite() || share == 0.0 { share } else { 4.0 }
        });
        left.sum::<f64>() < 0.4 * energy(&self.own_errors())
    }

    pub fn is_simulated_by(&self, plan: &Plan) -> bool {
        Bench::values(&plan.formula, Simulated(plan), self.trial, self.output, &self.samples)
            .is_ok_and(|values| self.is_reproduced_by(&values))
    }

    pub fn is_shared_by_reference(&self) -> bool {
        let values =
            |theirs: crate::Tensor| self.samples.iter().map(|sample| theirs.get(sample.index)).collect::<Vec<_>>();
        // A kernel that narrows its inputs shares the reference's error at the narrow dtype.
        let narrow = Recipe { wider: false, ..self.trial.recipe };
        let narrow = self.trial.recipe.wider.then(|| self.bench.rerun(narrow).ok()).flatten();
        let mut theirs = [self.trial]
            .into_iter()
            .chain(narrow.as_deref())
            .filter_map(|trial| self.bench.reference_output(trial, self.output));
        theirs.any(|theirs| self.is_reproduced_by(&values(theirs)))
    }

    pub fn accurate_plan(&self) -> Plan {
        self.bench.note_step("forms");
        Plan::accurate(self.bench.formula.clone())
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Nudged {
    Persists,
    /// It is as large and different, as rounding error is.
    Changes,
    /// It needed the very values that it had.
    Vanishes,
}

pub(super) fn cosine(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>() / (energy(a) * energy(b)).sqrt().max(f64::MIN_POSITIVE)
}

fn energy(errors: &[f64]) -> f64 {
    errors.iter().map(|error| error * error).sum()
}
