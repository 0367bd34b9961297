//! Both passes of GroupNorm on some whole groups, which stay in the cache between their sweeps.

use std::ops::Range;

use super::Geometry;
use super::terms::{
    FoldedInputGradient, FoldedNormalise, GradientMoments, InputGradient, Moments, Normalise, PlainGradientMoments,
    PlainMoments,
};
use crate::cpu::format::Format;
use crate::cpu::lanes::{Real, two_to};
use crate::cpu::parameters::Parameters;
use crate::cpu::tiles::{Block, Join};

pub(super) struct Slab<'a> {
    pub geometry: &'a Geometry,
    pub block: Block,
    pub elements: Range<usize>,
    pub first_channel: usize,
}

/// The weight or the bias.
pub(super) struct PerChannel<R> {
    values: Vec<R>,
    is_moderate: bool,
}

impl<R: Real> PerChannel<R> {
    pub fn new(values: Vec<f64>) -> Self {
        let is_moderate = values.iter().all(is_moderate::<R>);
        Self { values: values.into_iter().map(R::from_f64).collect(), is_moderate }
    }
}

/// Whether the product of any two such factors is normal, or zero.
fn is_moderate<R: Real>(value: &f64) -> bool {
    let limit = two_to(R::MAX_EXPONENT / 2);
    (*value == 0.0) | (value.abs() > limit.recip()) & (value.abs() < limit)
}

/// How a group's values are brought into range: the kernels work on `d = x * scale - pivot`.
#[derive(Clone, Copy, PartialEq)]
struct Frame {
    scale: f64,
    pivot: f64,
}

const PLAIN: Frame = Frame { scale: 1.0, pivot: 0.0 };

/// A group's normalised value is `(d - offset) * rstd`.
#[derive(Clone, Copy)]
struct Statistics {
    frame: Frame,
    offset: f64,
    rstd: f64,
}

impl Statistics {
    /// The same, with the pivot as near to the mean as the wide type allows.
    fn centred<F: Format>(self) -> Self {
        let pivot: f64 = F::Wide::from_f64(self.frame.pivot + self.offset).into();
        Self { frame: Frame { pivot, ..self.frame }, offset: (self.frame.pivot - pivot) + self.offset, ..self }
    }

    /// The form in which results are computed. With spare digits, the pivot that served the sums is near enough.
    fn for_results<F: Format>(self) -> Self {
        if F::SPARE_DIGITS { self } else { self.centred::<F>() }
    }

    /// Whether the folded terms can work in this frame.
    fn can_fold<F: Format>(self) -> bool {
        self.frame.scale == 1.0 && (!F::SPARE_DIGITS || self.frame.pivot == 0.0)
    }
}

/// What the gradient of `x` lacks of the weighted, scaled gradient: `mean + along_x * d * rstd`.
#[derive(Clone, Copy)]
struct Projection {
    statistics: Statistics,
    grad_scale: f64,
    along_x: f64,
    mean: f64,
}

/// A power of two that brings the largest and the smallest values to where their squares are normal.
fn rescaling<F: Format>() -> f64 {
    two_to(F::Wide::MAX_EXPONENT * 5 / 8)
}

impl Slab<'_> {
    fn groups(&self) -> usize {
        self.block.cells() / self.geometry.channels_per_group
    }

    fn group_size(&self) -> f64 {
        (self.geometry.channels_per_group * self.geometry.pixels) as f64
    }

    /// The sums of `d` and `d^2` in each group, from those of its cells, which may have other sums after them.
    fn moments_by_group<const K: usize>(&self, by_cell: &[[f64; K]]) -> Vec<[f64; 2]> {
        let groups = by_cell.chunks_exact(by_cell.len() / self.groups());
        groups.map(|cells| Join::sum_of(cells, |_, sums| [sums[0], sums[1]])).collect()
    }

    /// With channels first a group is one run, which is cheaper to sum than its channels one by one.
    fn block_for_moments(&self) -> Block {
        match self.block {
            Block { inner: 1, .. } => {
                Block { outer: self.groups(), len: self.elements.len() / self.groups(), inner: 1 }
            }
            columns => columns,
        }
    }

    /// Starts from the sums of `x` and `x^2`, and adjusts each group's frame until its sums can be trusted.
    fn statistics<F: Format>(&self, x: &[F::Stored], mut moments: Vec<[f64; 2]>) -> Vec<Statistics> {
        // One to rescale, one to find the mean, one to refine it, and one to use it.
        const PASSES: usize = 4;
        let (eps, rescaling, size) = (self.geometry.eps, rescaling::<F>(), self.group_size());
        let tolerated_cancellation = if F::SPARE_DIGITS { two_to(16) } else { 1.0 };
        let mut frames = vec![PLAIN; self.groups()];
        let mut statistics = Vec::with_capacity(frames.len());
        for pass in 0..PASSES {
            if pass > 0 {
                let (block, frames) = (self.block_for_moments(), frames.iter().map(|frame| [frame.scale, frame.pivot]));
                let parameters = Parameters::new(&frames.collect::<Vec<_>>(), block.cells() / self.groups());
                moments = self.moments_by_group(&block.reduce::<F, _, 1, 2, 2>(Moments, [x], &parameters));
            }
            let mut settled = true;
            statistics.clear();
            for (sums, frame) in moments.iter().zip(&mut frames) {
                let [offset, mean_square] = sums.map(|sum| sum / size);
                let variance = (mean_square - offset * offset).clamp(0.0, f64::INFINITY);
                let deviation = match frame.scale {
                    1.0 => (variance + eps).sqrt(),
                    scale => variance.sqrt().hypot(eps.sqrt() * scale),
                };
                let group = Statistics { frame: *frame, offset, rstd: deviation.recip() };
                statistics.push(group);
                if !F::SPARE_RANGE && pass == 0 && (mean_square > rescaling || mean_square + eps < rescaling.recip()) {
                    frame.scale = if mean_square > 1.0 { rescaling.recip() } else { rescaling };
                } else if offset * offset > tolerated_cancellation * variance {
                    *frame = group.centred::<F>().frame;
                }
                settled &= *frame == group.frame;
            }
            if settled {
                break;
            }
        }
        statistics
    }

    pub fn normalise<F: Format>(
        &self,
        x: &[F::Stored],
        weight: &PerChannel<F::Wide>,
        bias: &PerChannel<F::Wide>,
        out: &mut [F::Stored],
    ) {
        let sums = self.block_for_moments().reduce::<F, _, 1, 0, 2>(PlainMoments, [x], &Parameters::none());
        let statistics = self.statistics::<F>(x, self.moments_by_group(&sums));
        let groups = statistics.iter().map(|group| group.for_results::<F>());
        let can_fold = |group: Statistics| group.can_fold::<F>() && is_moderate::<F::Wide>(&group.rstd);
        if weight.is_moderate && groups.clone().all(can_fold) {
            let mut parameters =
                self.by_group(groups.map(|Statistics { frame, offset, rstd }| [frame.pivot, rstd, -offset * rstd]));
            self.multiply(parameters.kind_mut(1), weight);
            self.multiply(parameters.kind_mut(2), weight);
            self.combine(parameters.kind_mut(2), bias, |cell, bias| *cell += bias);
            self.block.map::<F, _, 1, 3>(FoldedNormalise, [x], &parameters, out);
        } else {
            let mut parameters =
                self.by_group(groups.map(|Statistics { frame, offset, rstd }| {
                    [frame.scale, frame.pivot, rstd, -offset * rstd, 1.0, 1.0]
                }));
            self.multiply(parameters.kind_mut(4), weight);
            self.multiply(parameters.kind_mut(5), bias);
            self.block.map::<F, _, 1, 6>(Normalise, [x], &parameters, out);
        }
    }

    fn by_group<R: Real, const P: usize>(&self, groups: impl Iterator<Item = [f64; P]>) -> Parameters<R, P> {
        Parameters::new(&groups.collect::<Vec<_>>(), self.geometry.channels_per_group)
    }

    fn combine<R: Real>(&self, mut cells: &mut [R], with: &PerChannel<R>, change: impl Fn(&mut R, R)) {
        let mut values = &with.values[self.first_channel..];
        while !cells.is_empty() {
            let sample = cells.split_off_mut(..cells.len().min(values.len())).expect("no longer than the cells");
            sample.iter_mut().zip(values).for_each(|(cell, &value)| change(cell, value));
            values = &with.values;
        }
    }

    #[inline(never)]
    fn multiply<R: Real>(&self, cells: &mut [R], by: &PerChannel<R>) {
        self.combine(cells, by, |cell, factor| *cell *= factor);
    }

    /// The statistics, the scale of each group's gradient `g`, and each cell's sums of `g` and `g * d`.
    fn gradient_sums<F: Format>(&self, [x, grad]: [&[F::Stored]; 2]) -> (Vec<Statistics>, Vec<f64>, Vec<[f64; 2]>) {
        let plain = self.block.reduce::<F, _, 2, 0, 4>(PlainGradientMoments, [x, grad], &Parameters::none());
        let statistics = self.statistics::<F>(x, self.moments_by_group(&plain));
        let measure = |grad_scales: &[f64]| {
            let groups = statistics.iter().zip(grad_scales);
            let parameters = self.by_group(groups.map(|(group, &scale)| [group.frame.scale, group.frame.pivot, scale]));
            self.block.reduce::<F, _, 2, 3, 2>(GradientMoments, [x, grad], &parameters)
        };
        let mut grad_scales = vec![1.0; statistics.len()];
        let mut sums = if statistics.iter().all(|group| group.frame == PLAIN) {
            plain.iter().map(|&[.., g, product]| [g, product]).collect()
        } else {
            measure(&grad_scales)
        };
        let limit = two_to(F::Wide::MAX_EXPONENT * 3 / 4);
        let fit = |cells: &[[f64; 2]]| cells.iter().all(|&[g, product]| g.abs() + product.abs() < limit);
        if !F::SPARE_RANGE && !fit(&sums) {
            for (cells, scale) in sums.chunks(self.geometry.channels_per_group).zip(&mut grad_scales) {
                *scale = if fit(cells) { 1.0 } else { rescaling::<F>().recip() };
            }
            sums = measure(&grad_scales);
        }
        (statistics, grad_scales, sums)
    }

    /// Writes the gradient of `x`, and returns the slab's part of the gradients of the weight and the bias:
    /// a pair for each cell or, if the slab is whole samples, for each channel.
    pub fn differentiate<F: Format>(
        &self,
        grad: &[F::Stored],
        x: &[F::Stored],
        weight: &PerChannel<F::Wide>,
        out: &mut [F::Stored],
    ) -> Vec<[f64; 2]> {
        let (&Geometry { channels, channels_per_group, .. }, size) = (self.geometry, self.group_size());
        let (statistics, grad_scales, mut by_cell) = self.gradient_sums::<F>([x, grad]);
        let (mut projections, mut channel) = (Vec::with_capacity(statistics.len()), self.first_channel);
        for (index, cells) in by_cell.chunks_exact_mut(channels_per_group).enumerate() {
            let (Statistics { offset, rstd, .. }, grad_scale) = (statistics[index], grad_scales[index]);
            cells.iter_mut().for_each(|sums| *sums = [(sums[1] - offset * sums[0]) * rstd, sums[0]]);
            let weights = &weight.values[channel..][..cells.len()];
            let weighted = Join::sum_of(cells, |at, sums| sums.map(|sum| sum * Into::<f64>::into(weights[at])));
            let (statistics, [along_x, mean]) = (statistics[index].for_results::<F>(), weighted.map(|sum| sum / size));
            let mean = mean - statistics.offset * statistics.rstd * along_x;
            projections.push(Projection { statistics, grad_scale, along_x, mean });
            if grad_scale != 1.0 {
                cells.as_flattened_mut().iter_mut().for_each(|sum| *sum /= grad_scale);
            }
            channel = if channel + cells.len() < channels { channel + cells.len() } else { 0 };
        }
        self.project::<F>(&projections, [x, grad], weight, out);

        if self.first_channel == 0 && by_cell.len() > channels && by_cell.len().is_multiple_of(channels) {
            return Join::Sum.collapse(Block { outer: 1, len: by_cell.len() / channels, inner: channels }, &by_cell);
        }
        by_cell
    }

    fn project<F: Format>(
        &self,
        groups: &[Projection],
        inputs: [&[F::Stored]; 2],
        weight: &PerChannel<F::Wide>,
        out: &mut [F::Stored],
    ) {
        let folded = |&Projection { statistics: Statistics { frame, rstd, .. }, along_x, mean, .. }: &Projection| {
            [frame.pivot, -along_x * rstd * rstd, -mean * rstd, rstd]
        };
        let can_fold = |group: &Projection| {
            let is_in_range = F::SPARE_RANGE
                || weight.is_moderate
                    && group.grad_scale == 1.0
                    && folded(group)[1..].iter().all(is_moderate::<F::Wide>);
            group.statistics.can_fold::<F>() && is_in_range
        };
        // The constant keeps the other loop from being compiled for float16, which can always be folded.
        if const { F::SPARE_RANGE && !F::SPARE_DIGITS } || groups.iter().all(can_fold) {
            let mut parameters = self.by_group(groups.iter().map(folded));
            self.multiply(parameters.kind_mut(3), weight);
            self.block.map::<F, _, 2, 4>(FoldedInputGradient, inputs, &parameters, out);
        } else {
            let mut parameters = self.by_group(groups.iter().map(
                |&Projection { statistics: Statistics { frame, rstd, .. }, grad_scale, along_x, mean }| {
                    [frame.scale, frame.pivot, rstd, along_x, mean, frame.scale / grad_scale, grad_scale]
                },
            ));
            self.multiply(parameters.kind_mut(6), weight);
            self.block.map::<F, _, 2, 7>(InputGradient, inputs, &parameters, out);
        }
    }
}
