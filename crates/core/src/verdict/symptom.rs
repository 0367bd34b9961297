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

/// Something reproduces an error if it leaves less than this share of its energy.
const REPRODUCED: f64 = 0.4;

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
        Self::in_units_of(Model::loose(bench.storage), bench, trial, output, measure)
    }

    /// `model` gives the units, unless the broken budget is a loose one itself.
    pub fn in_units_of(
        model: Model,
        bench: &'a Bench<'b>,
        trial: &'a Trial,
        output: usize,
        measure: &Measure,
    ) -> Result<Self> {
        let (suspects, allowance) = (measure.suspects().to_vec(), measure.allowance);
        let indices: Vec<usize> = suspects.iter().map(|sample| sample.index).collect();
        let loose = if measure.loose {
            suspects.clone()
        } else {
            bench.samples(bench.formula, (trial, output), model, allowance, &indices)?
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
        Some(self.follow(variation, None)?.0)
    }

    /// What becomes of the difference from the truth, or from a plan; and its largest mean over the runs.
    fn follow(&self, variation: fn(u64) -> Variation, plan: Option<&Plan>) -> Option<(Nudged, f64)> {
        let Self { bench, trial, output, .. } = *self;
        if variable(&bench.base.inputs, &bench.fixed).is_empty() || bench.formula.outputs[output].choice.is_some() {
            return None;
        }
        let errors_in = |run: &Trial| {
            let expected = match plan {
                Some(plan) => Bench::values(&plan.formula, Simulated(plan), run, output, &self.samples),
                None => Bench::values(bench.formula, Exact, run, output, &self.samples),
            };
            Some(self.errors(self.samples.iter().map(|sample| run.outputs[output].get(sample.index)), &expected.ok()?))
        };
        let mut sums = if plan.is_some() { errors_in(trial)? } else { self.own_errors() };
        let (first, mut later) = (energy(&sums), 0.0);
        let rounds = if bench.schedule(output).work + bench.bytes() < 1 << 24 { 12 } else { 5 };
        for round in 1..=rounds {
            let nudged = bench.rerun(Recipe { nudge: Some(variation(round)), ..trial.recipe }).ok()?;
            bench.note_step("nudge");
            let errors = errors_in(&nudged)?;
            later += energy(&errors);
            sums.iter_mut().zip(errors).for_each(|(sum, error)| *sum += error);
            let shared = energy(&sums) / (round + 1) as f64 / (first + later);
            if shared.is_nan() || shared < if round < rounds { 0.65 } else { PERSISTENT } {
                let vanishes = later < 1e-3 * first * round as f64;
                return Some((if vanishes { Nudged::Vanishes } else { Nudged::Changes }, 0.0));
            }
        }
        Some((Nudged::Persists, sums.iter().fold(0.0, |largest, sum| sum.abs().max(largest)) / (rounds + 1) as f64))
    }

    /// Whether the error stays where rounding error would not. A value that hardly moves, such as a
    /// saturated sigmoid, rounds the same way after a nudge; so a kernel that rounds every step is the control.
    pub fn outlasts_rounding(&self, collapses: bool) -> bool {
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
        let Some((Nudged::Persists, lasting)) = self.follow(Variation::Nudge, None) else { return false };
        let survives_shaking = || {
            changes_rounding(Variation::Shake(1)) == Some(true)
                && self.varied(Variation::Shake) == Some(Nudged::Persists)
        };
        !self.is_coarse()
            || lasting > self.harmless_bias(collapses)
                && (changes_rounding(Variation::Nudge(1)) != Some(false) || survives_shaking())
    }

    /// Whether the output has 16 bits or fewer.
    pub fn is_coarse(&self) -> bool {
        self.allowance.format.is_some_and(|format| format <= self.bench.storage && format < Format::Float32)
    }

    /// The lasting error that a right 16-bit kernel of another form may have. Where it can fold several
    /// constants into one, that one's rounding reaches the square root of 3 deviations. A kernel whose error
    /// `collapses` in a wider dtype is allowed as much.
    fn harmless_bias(&self, collapses: bool) -> f64 {
        let (formula, storage) = (self.bench.formula, self.bench.storage);
        let constants = formula.ancestry(&[formula.outputs[self.output].node]).filter_map(|(_, node)| node.constant());
        if collapses || constants.filter(|&value| !storage.holds(value)).count() > 1 { 3f64.sqrt() } else { 1.0 }
    }

    /// The share of the error's energy that is left beside some other computation's values.
    fn left_by(&self, values: &[f64]) -> f64 {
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
        left.sum::<f64>() / energy(&self.own_errors())
    }

    pub fn left_by_plan(&self, plan: &Plan) -> f64 {
        Bench::values(&plan.formula, Simulated(plan), self.trial, self.output, &self.samples)
            .map_or(1.0, |values| self.left_by(&values))
    }

    pub fn is_simulated_by(&self, plan: &Plan) -> bool {
        self.left_by_plan(plan) < REPRODUCED
    }

    /// Whether a plan gives the very values of nearly all the samples, which are not few.
    pub fn has_bits_of(&self, plan: &Plan) -> bool {
        Bench::values(&plan.formula, Simulated(plan), self.trial, self.output, &self.samples).is_ok_and(|values| {
            let gaps = self.errors(self.samples.iter().map(|sample| sample.actual), &values);
            gaps.len() >= 64 && 20 * gaps.iter().filter(|gap| **gap != 0.0).count() < gaps.len()
        })
    }

    /// For a plan that rounds only constants. Some constant often moves the result much as a small bug does,
    /// so where the output is fine enough to tell, no lasting error may be left.
    pub fn is_biased_by(&self, plan: &Plan) -> bool {
        let left = self.left_by_plan(plan);
        let rest_lasts = || matches!(self.follow(Variation::Nudge, Some(plan)), Some((Nudged::Persists, _)));
        left < REPRODUCED && (left < 0.01 || self.is_coarse() || !rest_lasts())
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
        theirs.any(|theirs| self.left_by(&values(theirs)) < REPRODUCED)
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
