//! One output's error, beside the error of a simulated scheme. Both count in deviations of the scheme's budget.

use crate::arithmetic::{Budget, Detail, Exact, Model};
use crate::edits::catalogue::{Edit, plain_edits};
use crate::eval::{Evaluation, Replay, Unedited, Windows};
use crate::formula::Formula;
use crate::formula::schemes::Variant;
use crate::tensor::{coordinates, row_major_strides};
use crate::verdict::effort::{Effort, MAX_WEIGHED, Step};
use crate::verdict::limits::{
    EDIT_LEAVES_OF_NOISE, LINE_LIMIT, LOST_SHARE, MARGIN, MIN_COST, MIN_COST_SHARE, NOISE_LIMIT, SHALLOW, SLOPE_SHARE,
    z_limit,
};
use crate::verdict::measure::{
    Allowance, Sample, median, root_mean_square, samples, score, spread_over, spread_widely,
};
use crate::{Format, Result, Tensor};

/// An edit is looked for only among at least this many elements.
const MIN_FOR_EDITS: usize = 256;

/// A formula with one output, and a kernel's values for it.
pub struct QuantisedRun<'a> {
    pub formula: &'a Formula,
    pub inputs: &'a [Tensor],
    pub actual: &'a Tensor,
    storage: Format,
}

impl<'a> QuantisedRun<'a> {
    pub fn new(formula: &'a Formula, inputs: &'a [Tensor], actual: &'a Tensor, storage: Format) -> Self {
        Self { formula, inputs, actual, storage }
    }

    fn values(&self, formula: &Formula, indices: &[usize]) -> Result<Vec<f64>> {
        let root = formula.outputs[0].node;
        Ok(Evaluation::new(formula, self.inputs, Exact, &[root])?.at(root, indices).span().values().to_vec())
    }
}

/// How an error is unlike the scheme's.
pub enum Unlike {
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

pub struct Weighed {
    /// The elements whose truth and budget are finite.
    samples: Vec<Sample>,
    /// The kernel's error over the scheme's.
    pub ratio: f64,
    pub fault: Option<Unlike>,
    pub has_power: bool,
    /// The smallest factor on the whole output, less 1, that would be a fault.
    pub resolution: f64,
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
    pub fn new(run: &QuantisedRun, variant: Variant) -> Result<Self> {
        let (budgeted, count) = (variant.budgeted(run.formula)?, run.actual.count());
        let (root, mut indices) = (budgeted.outputs[0].node, spread_widely(count, MAX_WEIGHED).collect::<Vec<_>>());
        let detail = if budgeted.depth(root) > SHALLOW { Detail::Realistic } else { Detail::Quick };
        let model = Model { detail, ..Model::harmless(run.storage) };
        let budget = Evaluation::new(&budgeted, run.inputs, Budget::new(&budgeted, model), &[root])?;
        if indices.len() < count {
            indices.push(score(&budget, (root, 0..count), run.actual, Allowance::of(run.actual), None).worst);
        }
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
        let stray = stray.map(|&sample| Unlike::Element(coordinates(sample.index, run.actual.shape()), sample));
        let counts = |(s, simulated): &(Sample, f64)| s.deviation.is_normal() && (s.error() + simulated).is_finite();
        let (samples, simulated): (Vec<Sample>, Vec<f64>) = all.iter().copied().zip(simulated).filter(counts).unzip();

        let cost = spread(&samples, samples.iter().zip(&simulated).map(|(s, value)| value - s.truth)).max(MIN_COST);
        let ratio = root_mean_square(samples.iter().map(|s| s.z)) / cost;
        // Where terms of one sign add up, few errors are shared by many elements, and chance evens out less.
        let signal = spread(&samples, samples.iter().map(|s| s.truth));
        let mean = samples.iter().map(|s| s.truth / s.deviation).sum::<f64>() / samples.len().max(1) as f64;
        let shared = if signal > 0.0 { (mean / signal).powi(2) } else { 0.0 };
        let chance = |count: usize| z_limit(1) / (count.max(1) as f64).sqrt() + MARGIN * shared;

        let (own, usual) =
            (slope(&samples, samples.iter().map(|s| s.actual)), slope(&samples, simulated.iter().copied()));
        let scatter = spread(&samples, samples.iter().zip(simulated).map(|(s, value)| value - (1.0 + usual) * s.truth));
        let margin = scatter.max(MIN_COST) / signal * (SLOPE_SHARE + chance(samples.len())) + usual.abs() * SLOPE_SHARE;
        // An error that is too large for other reasons has some slope by chance.
        let is_scaled = (own - own.clamp(usual.min(0.0), usual.max(0.0))).abs() > margin
            && (ratio <= NOISE_LIMIT || own.abs() * signal > LOST_SHARE * ratio * cost);
        let line = || {
            let lines =
                lines(&samples, run.actual.shape()).map(|(axis, index, rms, count)| (axis, index, rms / cost, count));
            let over = lines.filter(|&(.., own, count)| own > ratio.max(1.0) * (LINE_LIMIT + chance(count)));
            over.max_by(|a, b| a.2.total_cmp(&b.2)).map(|(axis, index, ratio, _)| Unlike::Line { axis, index, ratio })
        };
        let is_all_over = median(samples.iter().map(|s| s.z)) > MIN_COST_SHARE / 2.0 * ratio * cost;
        let noise = (ratio > NOISE_LIMIT + chance(samples.len())).then_some(Unlike::Noise);
        let is_lost = matches!(stray, Some(Unlike::Element(_, sample)) if !sample.error().is_finite());
        let fault = match () {
            _ if is_lost => stray,
            _ if is_scaled => Some(Unlike::Scale(1.0 + own)),
            _ if is_all_over => line().or(noise).or(stray),
            _ => line().or(stray).or(noise),
        };
        let is_judged = 2 * all.iter().filter(|s| s.deviation.is_finite()).count() > all.len();
        let has_power = is_judged && cost < LOST_SHARE * signal && margin + usual.abs() < LOST_SHARE;
        Ok(Self { samples, ratio, fault, has_power, resolution: margin + (own - usual).abs().max(own.abs()) })
    }

    /// The edit that takes away much of the error, and more than a mere factor does.
    pub fn edit(&self, run: &QuantisedRun) -> Option<Edit> {
        let samples: Vec<Sample> = spread_over(self.samples.len()).map(|nth| self.samples[nth]).collect();
        (samples.len() >= MIN_FOR_EDITS).then_some(())?;
        let windows = Windows::whole(run.formula, run.formula.outputs[0].node);
        let replay = Replay::new(run.formula, 0, samples.iter().map(|sample| sample.index).collect(), windows);
        let factor = 1.0 + slope(&samples, samples.iter().map(|s| s.actual));
        let unedited = spread(&samples, samples.iter().map(|s| s.actual - factor * s.truth));
        let (effort, known) = (Effort::new(replay.work), Unedited::default());
        let left = |edit: Edit| {
            let values = edit.values(&replay, run.inputs, &known)?;
            Some((spread(&samples, samples.iter().zip(values).map(|(s, value)| s.actual - value)), edit))
        };
        let edits = plain_edits(run.formula, 0).into_iter().take_while(|_| effort.spend(Step::Edits, replay.work));
        let (least, edit) =
            edits.filter_map(left).filter(|(left, _)| left.is_finite()).min_by(|a, b| a.0.total_cmp(&b.0))?;
        let is_near = least <= NOISE_LIMIT && least.powi(2) < EDIT_LEAVES_OF_NOISE * unedited.powi(2);
        is_near.then_some(edit)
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
