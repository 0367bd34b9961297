//! One output of one run, against one budget: how far outside it is, and what being inside would prove.

use std::ops::Range;

use crate::arithmetic::{Budget, Model};
use crate::eval::Evaluation;
use crate::formula::Id;
use crate::verdict::effort::SAMPLES;
use crate::verdict::limits::{
    MARGIN, MAX_RMS, MAX_UNJUDGED, MIN_REPRODUCED, USUAL_RMS, ZERO_DEVIATIONS, trusted_deviation, z_limit,
};
use crate::verdict::measure::score::{
    Allowance, Sample, Score, median, root_mean_square, samples, score, spread_over, spread_widely,
};
use crate::{Format, Tensor};

pub struct Measure {
    pub model: Model,
    pub allowance: Allowance,
    pub score: Score,
    pub power: Power,
    /// Elements from all over the output, and elements outside the budget, the worst one first.
    pub spread: Vec<Sample>,
    pub offenders: Vec<Sample>,
    /// The largest element, which a spread may miss, as it does the targets in a loss's gradient.
    pub largest: Option<Sample>,
}

/// The same for one window of the output.
pub struct WindowMeasure {
    score: Score,
    spread: Vec<Sample>,
    worst: Option<Sample>,
    largest: Option<Sample>,
    offenders: Vec<Sample>,
}

impl WindowMeasure {
    /// `inputs` are the implementation's. Those of `spread` that lie in the window are sampled.
    pub fn new(
        budget: &Evaluation<Budget>,
        (node, window): (Id, Range<usize>),
        (inputs, actual): (&[Tensor], &Tensor),
        allowance: Allowance,
        spread: &[usize],
    ) -> Self {
        let spread: Vec<usize> = spread.iter().copied().filter(|index| window.contains(index)).collect();
        let score = score(budget, (node, window), actual, allowance, unchanged(inputs, actual));
        let offenders: Vec<usize> = spread_over(score.offenders.len()).map(|nth| score.offenders[nth]).collect();
        let sampled = |indices: &[usize]| samples(budget, node, actual, allowance, indices);
        let worst = (score.max_z > 0.0).then(|| sampled(&[score.worst])[0]);
        let largest = (score.largest.0 > 0.0).then(|| sampled(&[score.largest.1])[0]);
        Self { score, spread: sampled(&spread), worst, largest, offenders: sampled(&offenders) }
    }

    /// The worst element, if the window may fail a loose budget.
    pub fn accused(&self) -> Option<usize> {
        (self.score.outside > 0 || self.score.rms_z() > USUAL_RMS).then_some(self.score.worst)
    }

    pub fn share_outside(&self) -> f64 {
        self.score.outside as f64 / self.score.count as f64
    }
}

impl Measure {
    /// Of an output of `count` elements.
    pub fn new(windows: Vec<WindowMeasure>, count: usize, model: Model, allowance: Allowance) -> Self {
        let outside: usize = windows.iter().map(|window| window.score.outside).sum();
        let (mut score, mut spread, mut offenders, mut worst) = (Score::default(), Vec::new(), Vec::new(), None);
        let largest =
            windows.iter().filter_map(|window| window.largest).max_by(|a, b| a.truth.abs().total_cmp(&b.truth.abs()));
        for window in windows {
            let share = (SAMPLES * window.score.outside).div_ceil(outside.max(1));
            offenders.extend(spread_widely(window.offenders.len(), share).map(|nth| window.offenders[nth]));
            worst = if window.score.max_z > score.max_z { window.worst } else { worst };
            spread.extend(window.spread);
            score = score.merge(window.score);
        }
        (score.is_partial, score.count) = (score.count < count, count);
        offenders.retain(|sample| sample.index != score.worst);
        offenders.splice(0..0, worst);
        Self {
            power: Power::new(&spread, score.count, model, allowance),
            model,
            allowance,
            score,
            spread,
            offenders,
            largest,
        }
    }

    /// Whether the root mean square of `z` is within `limit`. A few elements are no average.
    pub fn averages_under(&self, limit: f64) -> bool {
        self.score.rms_z() <= limit.max(z_limit(1) / (self.score.count as f64).sqrt())
    }

    pub fn holds(&self) -> bool {
        self.score.outside == 0 && (!self.model.loose || self.averages_under(MAX_RMS))
    }

    /// Outside by no more than the margin, and only here and there.
    pub fn nearly_holds(&self) -> bool {
        self.score.max_z <= MARGIN * z_limit(self.score.count) && self.averages_under(MAX_RMS)
    }

    /// Whether it holds, but would let the largest element have any value. A few such elements can carry a whole
    /// gradient, as the targets do in that of a confident prediction.
    pub fn hides_largest(&self) -> bool {
        let is_hidden = |largest: Sample| z_limit(self.score.count) * largest.deviation > largest.truth.abs();
        self.model.loose && self.holds() && self.largest.is_some_and(is_hidden)
    }

    /// Whether a wrong kernel would be outside. A truth of zeros leaves nothing to tell.
    pub fn has_power(&self) -> bool {
        self.power.unjudged <= MAX_UNJUDGED && (self.score.zeros_fail || self.power.truth_is_zero)
    }

    /// The smallest factor on the whole output, less 1, that would take it outside for certain. Zero for integers
    /// and 8-bit codes, and where the truth has nothing to multiply.
    pub fn resolution(&self) -> f64 {
        let finite = || self.spread.iter().filter(|sample| sample.truth.is_finite() && sample.actual.is_finite());
        if self.allowance.format.is_none_or(|format| format.is_narrow())
            || self.power.truth_is_zero
            || finite().all(|s| s.truth == 0.0)
        {
            return 0.0;
        }
        let half_ulp = |sample: &Sample| self.allowance.half_ulp(sample.truth, sample.truth);
        let of_element =
            |s: &Sample| (2.0 * half_ulp(s) + (z_limit(self.score.count) + MARGIN) * s.deviation) / s.truth.abs();
        let signal =
            root_mean_square(finite().map(|s| s.truth / (s.deviation + half_ulp(s))).filter(|z| z.is_finite()));
        let on_average = (MAX_RMS.max(z_limit(1) / (self.score.count as f64).sqrt()) + USUAL_RMS) / signal;
        finite()
            .chain(&self.largest)
            .map(of_element)
            .fold(if self.model.loose { on_average } else { f64::INFINITY }, f64::min)
    }

    /// Whether it is the average that makes the budget fail, and not some elements.
    pub fn fails_on_average(&self) -> bool {
        // A few elements just outside are only the tip of an error that is unusually large all over.
        let are_few = self.model.loose && self.offenders.len() < MIN_REPRODUCED;
        !self.averages_under(if are_few { USUAL_RMS } else { MAX_RMS })
            && self.score.max_z <= MARGIN * z_limit(self.score.count)
    }

    /// The elements that make the budget fail.
    pub fn suspects(&self) -> &[Sample] {
        if self.fails_on_average() { &self.spread } else { &self.offenders }
    }
}

/// What a budget can tell, from elements all over an output.
#[derive(Debug, Clone, Copy)]
pub struct Power {
    /// The root mean square of the finite true values.
    pub scale: f64,
    /// The share of elements whose budget is as large as the scale, and as their own value.
    pub unjudged: f64,
    pub truth_is_zero: bool,
    /// The budget is so wide that, in a deep formula, variances alone may overstate it.
    pub is_coarse: bool,
}

impl Power {
    pub fn new(spread: &[Sample], count: usize, model: Model, allowance: Allowance) -> Self {
        let finite = || spread.iter().filter(|sample| sample.truth.is_finite());
        let scale = root_mean_square(finite().map(|sample| sample.truth));
        // What is left of terms that cancel, and what underflows.
        let cancelled = ZERO_DEVIATIONS * Format::Float64.unit_roundoff() / model.wide.unit_roundoff();
        let underflows = z_limit(1) * Format::Float32.smallest_normal();
        let is_zero = |sample: &Sample| {
            let is_tiny = allowance.excess(0.0, sample.truth) <= underflows;
            is_tiny || (sample.truth.abs() <= cancelled * sample.deviation && sample.deviation.is_finite())
        };
        let truth_is_zero = finite().all(is_zero);
        let is_unjudged = |sample: &&Sample| {
            let is_wide = z_limit(count) * sample.deviation > scale.max(sample.truth.abs());
            if truth_is_zero { sample.deviation.is_infinite() } else { is_wide }
        };
        let trusted = trusted_deviation(model).max(allowance.half_ulp(1.0, 1.0) / z_limit(1));
        Self {
            scale,
            unjudged: finite().filter(is_unjudged).count() as f64 / spread.len().max(1) as f64,
            truth_is_zero,
            is_coarse: median(finite().map(|sample| sample.deviation).filter(|d| *d > 0.0)) > trusted * scale,
        }
    }
}

/// The first input that has an output's shape and dtype.
fn unchanged<'a>(inputs: &'a [Tensor], output: &Tensor) -> Option<&'a Tensor> {
    inputs.iter().find(|input| input.shape() == output.shape() && input.dtype() == output.dtype())
}
