//! One output's error, beside the error of a simulated scheme. Both count in deviations of the scheme's budget.

use std::cell::OnceCell;

use super::table::Variant;
use crate::arithmetic::{Budget, Detail, Exact, Model};
use crate::eval::{Evaluation, Windows};
use crate::formula::Formula;
use crate::tensor::{coordinates, row_major_strides};
use crate::verdict::effort::{Effort, MOST_WEIGHED, Step};
use crate::verdict::hypotheses::{Edit, plain};
use crate::verdict::limits::{
    EDIT_LEAVES_OF_NOISE, LEAST_COST, LEAST_COST_SHARE, LINE_LIMIT, LOST_SHARE, MARGIN, NOISE_LIMIT, SHALLOW,
    SLOPE_SHARE, z_limit,
};
use crate::verdict::oracle::depth;
use crate::verdict::residual::{Replay, Unedited};
use crate::verdict::score::{Allowance, Sample, median, root_mean_square, samples, spread_over, spread_widely};
use crate::verdict::{Finding, Kind, Short, wording};
use crate::{Format, Result, Tensor};

/// An edit is looked for only among at least this many elements.
const FEWEST_FOR_EDITS: usize = 256;

/// A formula with one output, and a kernel's values for it.
pub(super) struct Run<'a> {
    pub formula: &'a Formula,
    inputs: &'a [Tensor],
    pub actual: &'a Tensor,
    storage: Format,
    glance: OnceCell<Option<Glance>>,
}

/// At a few elements: their indices, their true values, and the kernel's error.
type Glance = (Vec<usize>, Vec<f64>, f64);

fn distance(values: impl Iterator<Item = f64>, truth: &[f64]) -> f64 {
    root_mean_square(values.zip(truth).map(|(value, truth)| value - truth).filter(|error| error.is_finite()))
}

impl<'a> Run<'a> {
    pub fn new(formula: &'a Formula, inputs: &'a [Tensor], actual: &'a Tensor, storage: Format) -> Self {
        Self { formula, inputs, actual, storage, glance: OnceCell::new() }
    }

    fn values(&self, formula: &Formula, indices: &[usize]) -> Result<Vec<f64>> {
        let root = formula.outputs[0].node;
        Ok(Evaluation::new(formula, self.inputs, Exact, &[root])?.at(root, indices).span().values().to_vec())
    }

    /// Whether a variant's cost is near enough to the error to be worth weighing.
    pub fn may_cost(&self, variant: Variant) -> bool {
        let glance = || {
            let indices: Vec<usize> = spread_over(self.actual.count()).collect();
            let truth = self.values(self.formula, &indices).ok()?;
            let error = distance(indices.iter().map(|&index| self.actual.get(index)), &truth);
            let scale = root_mean_square(truth.iter().copied().filter(|value| value.is_finite()));
            // Even int8 costs more than a rounding to float16.
            (Format::Float16.unit_roundoff() * scale..LOST_SHARE * scale)
                .contains(&error)
                .then_some((indices, truth, error))
        };
        let Some((indices, truth, error)) = self.glance.get_or_init(glance) else { return false };
        let simulated = variant.simulated(self.formula).and_then(|formula| self.values(&formula, indices));
        simulated.is_ok_and(|values| {
            (LEAST_COST_SHARE / 2.0..2.0 * NOISE_LIMIT).contains(&(error / distance(values.into_iter(), truth)))
        })
    }
}

/// How an error is unlike the scheme's.
pub(super) enum Fault {
    Element(Vec<usize>, Sample),
    /// The factor that the results are too large by.
    Scale(f64),
    Line {
        axis: usize,
        index: usize,
        ratio: f64,
    },
    /// It is only larger.
    Noise,
}

impl Fault {
    pub fn finding(&self) -> Option<Finding> {
        Some(match *self {
            Self::Element(ref place, Sample { actual, truth, .. }) => Finding::new(
                Kind::Region,
                format!("at {place:?} it gives {}, but the truth is {}", Short(actual, 4), Short(truth, 4)),
            ),
            Self::Scale(factor) => {
                Finding::new(Kind::Scale, format!("its results are {} times the truth", Short(factor, 3)))
            }
            Self::Line { axis, index, ratio } => Finding::new(
                Kind::Region,
                format!("at index {index} of axis {axis} the error is {} times that cost", Short(ratio, 2)),
            ),
            Self::Noise => return None,
        })
    }
}

pub(super) struct Weighed {
    /// The elements whose truth and budget are finite.
    samples: Vec<Sample>,
    /// The kernel's error over the scheme's.
    pub ratio: f64,
    pub fault: Option<Fault>,
    pub has_power: bool,
    /// Most elements have their share of the error.
    pub is_all_over: bool,
}

/// The share of the truth that is in the error of `values`.
fn slope(samples: &[Sample], values: impl Iterator<Item = f64>) -> f64 {
    let terms = samples.iter().zip(values).map(|(s, value)| (s.truth / s.deviation, (value - s.truth) / s.deviation));
    let (both, own) = terms.fold((0.0, 0.0), |sums, (truth, error)| (sums.0 + truth * error, sums.1 + truth * truth));
    if own > 0.0 { both / own } else { 0.0 }
}

fn spread(samples: &[Sample], errors: impl Iterator<Item = f64>) -> f64 {
    root_mean_square(samples.iter().zip(errors).map(|(sample, error)| error / sample.deviation))
}

impl Weighed {
    pub fn new(run: &Run, variant: Variant) -> Result<Self> {
        let (budgeted, count) = (variant.budgeted(run.formula)?, run.actual.count());
        let (root, indices) = (budgeted.outputs[0].node, spread_widely(count, MOST_WEIGHED).collect::<Vec<_>>());
        let detail = if depth(&budgeted, root) > SHALLOW { Detail::Realistic } else { Detail::Quick };
        let model = Model { detail, ..Model::harmless(run.storage) };
        let budget = Evaluation::new(&budgeted, run.inputs, Budget::new(&budgeted, model), &[root])?;
        let all = samples(&budget, root, run.actual, Allowance::of(run.actual), &indices);
        let simulated = run.values(&variant.simulated(run.formula)?, &indices)?;

        // Equal values round alike, which only the simulation shows.
        let excess = |(s, simulated): &(&Sample, &f64)| match s.error().is_finite() {
            true => s.z * s.deviation / s.deviation.max((*simulated - s.truth).abs()).max(f64::MIN_POSITIVE),
            false => s.z,
        };
        let worst = all.iter().zip(&simulated).max_by(|a, b| excess(a).total_cmp(&excess(b)));
        let stray = all
            .iter()
            .find(|s| s.z.is_infinite())
            .or(worst.filter(|worst| excess(worst) > MARGIN * z_limit(count) / 2.0).map(|w| w.0));
        let stray = stray.map(|&sample| Fault::Element(coordinates(sample.index, run.actual.shape()), sample));
        let counts = |(s, simulated): &(Sample, f64)| s.deviation.is_normal() && (s.error() + simulated).is_finite();
        let (samples, simulated): (Vec<Sample>, Vec<f64>) = all.iter().copied().zip(simulated).filter(counts).unzip();

        let cost = spread(&samples, samples.iter().zip(&simulated).map(|(s, value)| value - s.truth)).max(LEAST_COST);
        let ratio = root_mean_square(samples.iter().map(|s| s.z)) / cost;
        // Where terms of one sign add up, few errors are shared by many elements, and chance evens out less.
        let signal = spread(&samples, samples.iter().map(|s| s.truth));
        let mean = samples.iter().map(|s| s.truth / s.deviation).sum::<f64>() / samples.len().max(1) as f64;
        let shared = if signal > 0.0 { (mean / signal).powi(2) } else { 0.0 };
        let chance = |count: usize| z_limit(1) / (count.max(1) as f64).sqrt() + MARGIN * shared;

        let (own, usual) =
            (slope(&samples, samples.iter().map(|s| s.actual)), slope(&samples, simulated.iter().copied()));
        let scatter = spread(&samples, samples.iter().zip(simulated).map(|(s, value)| value - (1.0 + usual) * s.truth));
        let margin =
            scatter.max(LEAST_COST) / signal * (SLOPE_SHARE + chance(samples.len())) + usual.abs() * SLOPE_SHARE;
        // An error that is too large for other reasons has some slope by chance.
        let is_scaled = (own - own.clamp(usual.min(0.0), usual.max(0.0))).abs() > margin
            && (ratio <= NOISE_LIMIT || own.abs() * signal > LOST_SHARE * ratio * cost);
        let line = || {
            let lines =
                lines(&samples, run.actual.shape()).map(|(axis, index, rms, count)| (axis, index, rms / cost, count));
            let over = lines.filter(|&(.., own, count)| own > ratio.max(1.0) * (LINE_LIMIT + chance(count)));
            over.max_by(|a, b| a.2.total_cmp(&b.2)).map(|(axis, index, ratio, _)| Fault::Line { axis, index, ratio })
        };
        let is_all_over = median(samples.iter().map(|s| s.z)) > LEAST_COST_SHARE / 2.0 * ratio * cost;
        let noise = (ratio > NOISE_LIMIT + chance(samples.len())).then_some(Fault::Noise);
        let is_lost = matches!(stray, Some(Fault::Element(_, sample)) if !sample.error().is_finite());
        let fault = match () {
            _ if is_lost => stray,
            _ if is_scaled => Some(Fault::Scale(1.0 + own)),
            _ if is_all_over => line().or(noise).or(stray),
            _ => line().or(stray).or(noise),
        };
        let is_judged = 2 * all.iter().filter(|s| s.deviation.is_finite()).count() > all.len();
        let has_power = is_judged && cost < LOST_SHARE * signal && margin + usual.abs() < LOST_SHARE;
        Ok(Self { samples, ratio, fault, has_power, is_all_over })
    }

    /// In words, the edit that takes away much of the error, and more than a mere factor does.
    pub fn edit(&self, run: &Run) -> Option<String> {
        let samples: Vec<Sample> = spread_over(self.samples.len()).map(|nth| self.samples[nth]).collect();
        (samples.len() >= FEWEST_FOR_EDITS).then_some(())?;
        let windows = Windows::whole(run.formula, run.formula.outputs[0].node);
        let replay = Replay::new(run.formula, 0, samples.iter().map(|sample| sample.index).collect(), windows);
        let factor = 1.0 + slope(&samples, samples.iter().map(|s| s.actual));
        let unedited = spread(&samples, samples.iter().map(|s| s.actual - factor * s.truth));
        let (effort, known) = (Effort::new(replay.work), Unedited::default());
        let left = |edit: Edit| {
            let values = edit.values(&replay, run.inputs, &known)?;
            Some((spread(&samples, samples.iter().zip(values).map(|(s, value)| s.actual - value)), edit))
        };
        let edits = plain(run.formula, 0).into_iter().take_while(|_| effort.spend(Step::Edits, replay.work));
        let (least, edit) =
            edits.filter_map(left).filter(|(left, _)| left.is_finite()).min_by(|a, b| a.0.total_cmp(&b.0))?;
        let is_near = least <= NOISE_LIMIT && least.powi(2) < EDIT_LEAVES_OF_NOISE * unedited.powi(2);
        is_near.then(|| wording::edit(run.formula, 0, &edit))
    }
}

/// For each index of each axis: those two, the root mean square of `z` there, and the number of elements.
fn lines(samples: &[Sample], shape: &[usize]) -> impl Iterator<Item = (usize, usize, f64, usize)> {
    shape.iter().zip(row_major_strides(shape)).enumerate().flat_map(move |(axis, (&size, span))| {
        let mut sums = vec![(0.0, 0); size];
        for sample in samples {
            let line = &mut sums[sample.index / span as usize % size];
            *line = (line.0 + sample.z * sample.z, line.1 + 1);
        }
        let rms = move |(index, (squares, count)): (usize, (f64, usize))| {
            (axis, index, (squares / count as f64).sqrt(), count)
        };
        sums.into_iter().enumerate().filter(|(_, line)| line.1 > 0).map(rms)
    })
}
