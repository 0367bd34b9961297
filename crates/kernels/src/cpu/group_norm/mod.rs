//! GroupNorm on the CPU.
//!
//! The moments of a group are summed around a pivot, in one pass. The pivot starts at zero, and moves to the
//! mean for another pass only if the mean is large enough to cancel digits of the variance. The backward pass
//! gets its own sums from the first pass, so recomputing the statistics costs it no extra read.

mod slab;
mod terms;

use std::sync::OnceLock;

use self::slab::{PerChannel, Slab};
use super::format::{Format, with_format};
use super::staging;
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

    fn parameter<F: Format>(&self, given: Option<&Tensor>, default: f64) -> Result<PerChannel<F::Wide>> {
        given.map_or_else(|| Ok(vec![default; self.channels]), staging::read_vector::<F>).map(PerChannel::new)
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
