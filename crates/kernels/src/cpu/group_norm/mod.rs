//! GroupNorm on the CPU.
//!
//! The moments of a group are summed around a pivot, in one pass. The pivot starts at zero, and moves to the
//! mean for another pass only if the mean is large enough to cancel digits of the variance. The backward pass
//! gets its own sums from the same pass, so recomputing the statistics costs it no extra read.

mod terms;

use std::ops::Range;
use std::sync::OnceLock;

use self::terms::{FoldedInputGradient, GradientMoments, InputGradient, Moments, Normalise};
use super::format::{Format, with_format};
use super::lanes::{Real, two_to};
use super::staging;
use super::sweep::Parameters;
use super::threads::for_each_chunk;
use super::tiles::{Block, Join, units_per_task};
use crate::layout::image_order;
use crate::{GroupNorm, GroupNormGradients, Layout, Result, Tensor, TensorMut};

pub(crate) fn forward(
    op: &GroupNorm,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    out: &mut TensorMut,
) -> Result<()> {
    with_format!(x.layout.dtype(), forward_as(op, x, weight, bias, out))
}

pub(crate) fn backward(
    op: &GroupNorm,
    grad: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    out: &mut GroupNormGradients,
) -> Result<()> {
    with_format!(x.layout.dtype(), backward_as(op, grad, x, weight, out))
}

fn forward_as<F: Format>(
    op: &GroupNorm,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    out: &mut TensorMut,
) -> Result<()> {
    let geometry = Geometry::new::<F>(op, &x.layout);
    let (weight, bias) = (geometry.parameter::<F>(weight, 1.0)?, geometry.parameter::<F>(bias, 0.0)?);
    let x = staging::read::<F::Stored>(x, &geometry.order)?;
    staging::write(out, &geometry.order, |out| {
        for_each_chunk(out, geometry.elements_per_slab(), &|index, out| {
            let slab = geometry.slab(index);
            slab.normalise::<F>(&x[slab.elements.clone()], &weight, &bias, out);
        })
    })
}

fn backward_as<F: Format>(
    op: &GroupNorm,
    grad: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    out: &mut GroupNormGradients,
) -> Result<()> {
    let channels = x.layout.shape()[1];
    let mut by_channel = vec![[0.0; 2]; channels];
    if x.layout.element_count() > 0 {
        let geometry = Geometry::new::<F>(op, &x.layout);
        let weight = geometry.parameter::<F>(weight, 1.0)?;
        let (grad, x) =
            (staging::read::<F::Stored>(grad, &geometry.order)?, staging::read::<F::Stored>(x, &geometry.order)?);
        let by_slab = vec![OnceLock::new(); x.len().div_ceil(geometry.elements_per_slab())];
        staging::write(&mut out.x, &geometry.order, |out| {
            for_each_chunk(out, geometry.elements_per_slab(), &|index, out| {
                let slab = geometry.slab(index);
                let (grad, x) = (&grad[slab.elements.clone()], &x[slab.elements.clone()]);
                by_slab[index].get_or_init(|| slab.differentiate::<F>(grad, x, &weight, out));
            })
        })?;
        let rows = by_slab.into_iter().filter_map(OnceLock::into_inner).collect::<Vec<_>>().concat();
        by_channel = Join::Sum.collapse(Block { outer: 1, len: rows.len() / channels, inner: channels }, &rows);
    }
    for (kind, out) in [&mut out.weight, &mut out.bias].into_iter().enumerate() {
        if let Some(out) = out {
            staging::write(out, &[0], |out| {
                out.iter_mut().zip(&by_channel).for_each(|(out, sums)| *out = F::encode(sums[kind]))
            })?;
        }
    }
    Ok(())
}

/// A tensor that is not empty, cut into slabs of whole groups. A cell is one channel of one sample.
struct Geometry {
    order: Vec<usize>,
    channels_last: bool,
    channels: usize,
    channels_per_group: usize,
    pixels: usize,
    cells: usize,
    cells_per_slab: usize,
    eps: f64,
}

struct Slab<'a> {
    geometry: &'a Geometry,
    block: Block,
    elements: Range<usize>,
    first_channel: usize,
}

impl Geometry {
    fn new<F: Format>(op: &GroupNorm, x: &Layout) -> Self {
        let (shape, channels) = (x.shape(), x.shape()[1]);
        let (channels_per_group, pixels) = (channels / op.groups, shape[2..].iter().product());
        // With one pixel the layouts coincide, and only this one fills the vectors.
        let channels_last = x.is_channels_last() || pixels == 1;
        let whole_samples = channels_last || units_per_task::<F>(channels * pixels) > 1;
        let unit = if whole_samples { channels } else { channels_per_group };
        Self {
            order: image_order(shape.len(), channels_last),
            channels_last,
            channels,
            channels_per_group,
            pixels,
            cells: shape[0] * channels,
            cells_per_slab: unit * units_per_task::<F>(unit * pixels),
            eps: op.eps,
        }
    }

    fn parameter<F: Format>(&self, given: Option<&Tensor>, default: f64) -> Result<Vec<f64>> {
        given.map_or_else(|| Ok(vec![default; self.channels]), staging::read_vector::<F>)
    }

    fn elements_per_slab(&self) -> usize {
        self.cells_per_slab * self.pixels
    }

    fn slab(&self, index: usize) -> Slab<'_> {
        let first = index * self.cells_per_slab;
        let cells = self.cells_per_slab.min(self.cells - first);
        let inner = if self.channels_last { self.channels } else { 1 };
        Slab {
            geometry: self,
            block: Block { outer: cells / inner, len: self.pixels, inner },
            elements: first * self.pixels..(first + cells) * self.pixels,
            first_channel: first % self.channels,
        }
    }
}

/// How a group's values are brought into range: the kernels work on `d = x * scale - pivot`.
#[derive(Clone, Copy)]
struct Frame {
    scale: f64,
    pivot: f64,
}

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

    /// The values of a parameter for the channels of each group.
    fn by_group<'a>(&self, by_channel: &'a [f64]) -> impl Iterator<Item = &'a [f64]> {
        let size = self.geometry.channels_per_group;
        by_channel.chunks(size).cycle().skip(self.first_channel / size)
    }

    fn sum_by_group<const K: usize>(&self, by_cell: &[[f64; K]]) -> Vec<[f64; K]> {
        Join::Sum.collapse(Block { outer: self.groups(), len: by_cell.len() / self.groups(), inner: 1 }, by_cell)
    }

    /// Adjusts each group's frame until the sums of `d` and `d^2` that `measure` returns can be trusted.
    fn statistics<F: Format>(&self, measure: &mut dyn FnMut(&[Frame]) -> Vec<[f64; 2]>) -> Vec<Statistics> {
        // One to rescale, one to find the mean, one to refine it, and one to use it.
        const PASSES: usize = 4;
        let (eps, rescaling) = (self.geometry.eps, rescaling::<F>());
        let tolerated_cancellation = if F::SPARE_DIGITS { two_to(16) } else { 1.0 };
        let mut frames = vec![Frame { scale: 1.0, pivot: 0.0 }; self.groups()];
        let mut statistics = Vec::with_capacity(frames.len());
        for pass in 0..PASSES {
            let mut settled = true;
            statistics.clear();
            for (sums, frame) in measure(&frames).into_iter().zip(&mut frames) {
                let [offset, mean_square] = sums.map(|sum| sum / self.group_size());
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
                settled &= frame.scale == group.frame.scale && frame.pivot == group.frame.pivot;
            }
            if settled {
                break;
            }
        }
        statistics
    }

    fn normalise<F: Format>(&self, x: &[F::Stored], weight: &[f64], bias: &[f64], out: &mut [F::Stored]) {
        // With channels first a group is one run, which is cheaper to sum than its channels one by one.
        let summed = match self.block {
            Block { inner: 1, .. } => Block { outer: self.groups(), len: x.len() / self.groups(), inner: 1 },
            columns => columns,
        };
        let statistics = self.statistics::<F>(&mut |frames| {
            let frames = frames.iter().map(|frame| [frame.scale, frame.pivot]);
            let parameters = Parameters::new(frames, summed.cells() / self.groups());
            self.sum_by_group(&summed.reduce::<F, _, 1, 2, 2>(Moments, [x], &parameters))
        });
        let centred = statistics.into_iter().map(Statistics::centred::<F>);
        let groups = centred
            .map(|Statistics { frame, offset, rstd }| [frame.scale, frame.pivot, rstd, -offset * rstd, 1.0, 1.0]);
        let mut parameters = Parameters::new(groups, self.geometry.channels_per_group);
        self.multiply_by_channel(parameters.kind_mut(4), weight);
        self.multiply_by_channel(parameters.kind_mut(5), bias);
        self.block.map::<F, _, 1, 6>(Normalise, [x], &parameters, out);
    }

    fn multiply_by_channel<R: Real>(&self, mut cells: &mut [R], by_channel: &[f64]) {
        let mut factors = &by_channel[self.first_channel..];
        while !cells.is_empty() {
            let sample = cells.split_off_mut(..cells.len().min(factors.len())).expect("no longer than the cells");
            sample.iter_mut().zip(factors).for_each(|(cell, &factor)| *cell *= R::from_f64(factor));
            factors = by_channel;
        }
    }

    /// Writes the gradient of `x`, and returns the slab's part of the gradients of the weight and the bias:
    /// a pair for each cell or, if the slab is whole samples, for each channel.
    fn differentiate<F: Format>(
        &self,
        grad: &[F::Stored],
        x: &[F::Stored],
        weight: &[f64],
        out: &mut [F::Stored],
    ) -> Vec<[f64; 2]> {
        let Geometry { channels, channels_per_group, .. } = *self.geometry;
        let measure = |frames: &[Frame], grad_scales: &[f64]| {
            let groups = frames.iter().zip(grad_scales).map(|(frame, &scale)| [frame.scale, frame.pivot, scale]);
            self.block.reduce::<F, _, 2, 3, 4>(GradientMoments, [x, grad], &Parameters::new(groups, channels_per_group))
        };
        let (mut grad_scales, mut sums) = (vec![1.0; self.groups()], Vec::new());
        let statistics = self.statistics::<F>(&mut |frames| {
            sums = measure(frames, &grad_scales);
            self.sum_by_group(&sums).into_iter().map(|[d, square, ..]| [d, square]).collect()
        });
        let limit = two_to(F::Wide::MAX_EXPONENT * 3 / 4);
        for (cells, scale) in sums.chunks(channels_per_group).zip(&mut grad_scales) {
            if !F::SPARE_RANGE && !cells.iter().all(|&[.., g, product]| g.abs() + product.abs() < limit) {
                *scale = rescaling::<F>().recip();
            }
        }
        if grad_scales.iter().any(|&scale| scale != 1.0) {
            sums = measure(&statistics.iter().map(|group| group.frame).collect::<Vec<_>>(), &grad_scales);
        }

        let (mut by_cell, mut weighted) = (Vec::with_capacity(sums.len()), Vec::with_capacity(sums.len()));
        for (index, (cells, weights)) in sums.chunks(channels_per_group).zip(self.by_group(weight)).enumerate() {
            let (Statistics { offset, rstd, .. }, unscale) = (statistics[index], grad_scales[index].recip());
            let projections = cells.iter().map(|&[.., g, product]| [(product - offset * g) * rstd, g]);
            by_cell.extend(projections.clone().map(|sums| sums.map(|sum| sum * unscale)));
            weighted.extend(projections.zip(weights).map(|(sums, weight)| sums.map(|sum| sum * weight)));
        }
        let projections = self.sum_by_group(&weighted).into_iter().enumerate().map(|(index, sums)| {
            let (statistics, [along_x, mean]) =
                (statistics[index].centred::<F>(), sums.map(|sum| sum / self.group_size()));
            let mean = mean - statistics.offset * statistics.rstd * along_x;
            Projection { statistics, grad_scale: grad_scales[index], along_x, mean }
        });
        self.project::<F>(&projections.collect::<Vec<_>>(), [x, grad], weight, out);

        if self.first_channel == 0 && by_cell.len().is_multiple_of(channels) {
            return Join::Sum.collapse(Block { outer: 1, len: by_cell.len() / channels, inner: channels }, &by_cell);
        }
        by_cell
    }

    fn project<F: Format>(
        &self,
        groups: &[Projection],
        inputs: [&[F::Stored]; 2],
        weight: &[f64],
        out: &mut [F::Stored],
    ) {
        let cells_per_group = self.geometry.channels_per_group;
        let folded =
            groups.iter().map(|&Projection { statistics: Statistics { frame, rstd, .. }, along_x, mean, .. }| {
                [frame.pivot, -along_x * rstd * rstd, -mean * rstd, rstd]
            });
        // Within these limits the product of any two factors is normal.
        let limit = two_to(F::Wide::MAX_EXPONENT / 2);
        let is_moderate = |value: &f64| (*value == 0.0) | (value.abs() > limit.recip()) & (value.abs() < limit);
        let can_fold = || {
            let weights = self.by_group(weight).take(groups.len().min(weight.len() / cells_per_group));
            groups.iter().all(|group| group.statistics.frame.scale == 1.0 && group.grad_scale == 1.0)
                && folded.clone().all(|[_, factors @ ..]| factors.iter().all(is_moderate))
                && weights.flatten().all(is_moderate)
        };
        if F::SPARE_RANGE || can_fold() {
            let mut parameters = Parameters::new(folded, cells_per_group);
            self.multiply_by_channel(parameters.kind_mut(3), weight);
            self.block.map::<F, _, 2, 4>(FoldedInputGradient, inputs, &parameters, out);
        } else {
            let factors = groups.iter().map(
                |&Projection { statistics: Statistics { frame, rstd, .. }, grad_scale, along_x, mean }| {
                    [frame.scale, frame.pivot, rstd, along_x, mean, frame.scale / grad_scale, grad_scale]
                },
            );
            let mut parameters = Parameters::new(factors, cells_per_group);
            self.multiply_by_channel(parameters.kind_mut(6), weight);
            self.block.map::<F, _, 2, 7>(InputGradient, inputs, &parameters, out);
        }
    }
}
