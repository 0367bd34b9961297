//! Convolutions as matrix products with a view of patches, which the interpreter reads in tiles.

use crate::formula::{Builder, Id};
use crate::tensor::row_major_strides;
use crate::{Result, ensure};

/// One entry per spatial axis. Inputs are `[batch, channel, space..]`, and weights
/// `[output channel, input channel in group, taps..]`.
#[derive(Debug, Clone)]
pub struct Convolution {
    pub stride: Vec<usize>,
    pub padding: Vec<usize>,
    pub dilation: Vec<usize>,
    pub groups: usize,
}

/// Along one axis, output `i` reads the positions `first + i * stride + tap * dilation`.
#[derive(Clone, Copy)]
struct Reach {
    first: isize,
    outputs: usize,
    stride: usize,
    taps: usize,
    dilation: usize,
}

impl Convolution {
    fn reaches(&self, outputs: &[usize], taps: &[usize]) -> Result<Vec<Reach>> {
        let ranks = [taps.len(), self.stride.len(), self.padding.len(), self.dilation.len()];
        let positive = self.groups > 0 && self.stride.iter().chain(&self.dilation).chain(taps).all(|&n| n > 0);
        ensure!(ranks == [outputs.len(); 4] && positive, "{self:?} does not suit taps {taps:?}");
        let reach = |axis: usize| Reach {
            first: -(self.padding[axis] as isize),
            outputs: outputs[axis],
            stride: self.stride[axis],
            taps: taps[axis],
            dilation: self.dilation[axis],
        };
        Ok((0..outputs.len()).map(reach).collect())
    }
}

impl Builder {
    /// `x` as `[batch, group, channel in group and tap, output position]`, zero outside its bounds.
    fn patches(&self, x: Id, reaches: &[Reach], groups: usize) -> Result<Id> {
        let mut padded = x;
        for (axis, reach) in (2..2 + reaches.len()).zip(reaches).rev() {
            let size = self.shape_with(x, axis)?[axis];
            let extent = reach.outputs.saturating_sub(1) * reach.stride + (reach.taps - 1) * reach.dilation + 1;
            let positions = (0..extent).map(|at| at.checked_add_signed(reach.first).filter(|&at| at < size));
            padded = self.take(padded, axis, positions, 0.0)?;
        }
        let from = self.shape_with(padded, 1)?;
        let spans = row_major_strides(&from);
        let taps = reaches.iter().zip(&spans[2..]).map(|(reach, span)| (reach.taps, span * reach.dilation as isize));
        let outputs =
            reaches.iter().zip(&spans[2..]).map(|(reach, span)| (reach.outputs, span * reach.stride as isize));
        let (shape, strides): (Vec<_>, Vec<_>) =
            [(from[0], spans[0]), (from[1], spans[1])].into_iter().chain(taps).chain(outputs).unzip();
        let (depth, positions) = shape[2..].split_at(reaches.len());
        let matrices =
            [from[0], groups, from[1] / groups * depth.iter().product::<usize>(), positions.iter().product()];
        self.reshape(self.strided(padded, &shape, &strides, 0)?, &matrices)
    }

    fn correlate(&self, x: Id, weight: Id, reaches: &[Reach], groups: usize) -> Result<Id> {
        let (patches, channels) = (self.patches(x, reaches, groups)?, self.shape(weight)[0]);
        let shape = self.shape(patches);
        let product = self.matmul(self.reshape(weight, &[groups, channels / groups, shape[2]])?, patches)?;
        self.reshape(
            product,
            &[shape[0], channels].into_iter().chain(reaches.iter().map(|r| r.outputs)).collect::<Vec<_>>(),
        )
    }

    /// `space` is the result's spatial shape.
    pub fn convolution(&self, x: Id, weight: Id, settings: &Convolution, space: &[usize]) -> Result<Id> {
        let reaches = settings.reaches(space, &self.shape_with(weight, 1)?[2..])?;
        self.correlate(x, weight, &reaches, settings.groups)
    }

    /// The gradient of a weight with the given taps.
    pub fn convolution_weight_gradient(&self, x: Id, grad: Id, settings: &Convolution, taps: &[usize]) -> Result<Id> {
        let (upstream, groups) = (self.shape_with(grad, 1)?, settings.groups);
        let patches = self.patches(x, &settings.reaches(&upstream[2..], taps)?, groups)?;
        let shape = self.shape(patches);
        let (rows, terms) = (upstream[1] / groups, shape[0] * shape[3]);
        let left = self.permute(self.reshape(grad, &[shape[0], groups, rows, shape[3]])?, &[1, 2, 0, 3])?;
        let right = self.reshape(self.permute(patches, &[1, 2, 0, 3])?, &[groups, shape[2], terms])?;
        // Transposed, both factors are read along their rows.
        let left = self.swap_axes(self.reshape(left, &[groups, rows, terms])?, 1, 2)?;
        let product = self.swap_axes(self.matmul(right, left)?, 1, 2)?;
        self.reshape(product, &[&[upstream[1], self.shape(x)[1] / groups], taps].concat())
    }

    /// The transpose of [`Builder::convolution`] with the same weight: also its input's gradient.
    pub fn transposed_convolution(&self, x: Id, weight: Id, settings: &Convolution, space: &[usize]) -> Result<Id> {
        let (shape, groups) = (self.shape_with(weight, 1)?, settings.groups);
        let reaches = settings.reaches(space, &shape[2..])?;
        let grouped = self.reshape(weight, &[&[groups, shape[0] / groups], &shape[1..]].concat())?;
        let swapped = [&[groups * shape[1], shape[0] / groups], &shape[2..]].concat();
        self.phases(x, self.reshape(self.swap_axes(grouped, 1, 2)?, &swapped)?, &reaches, &[], groups)
    }

    /// Outputs that agree modulo the stride use the same taps. Each such phase is a small plain
    /// convolution, so no work goes into inserted zeros. `done` describes the axes split so far.
    fn phases(&self, x: Id, weight: Id, reaches: &[Reach], done: &[Reach], groups: usize) -> Result<Id> {
        let Some(&Reach { first, outputs, stride, taps, dilation }) = reaches.get(done.len()) else {
            return self.correlate(x, weight, done, groups);
        };
        let (axis, per_phase) = (2 + done.len(), outputs.div_ceil(stride));
        let mut parts = Vec::new();
        for phase in 0..stride {
            let source = |tap: usize| phase as isize - first - (tap * dilation) as isize;
            let used: Vec<usize> = (0..taps).rev().filter(|&tap| source(tap) % stride as isize == 0).collect();
            let reach = Reach {
                first: used.first().map_or(0, |&tap| source(tap) / stride as isize),
                outputs: per_phase,
                stride: 1,
                taps: used.len().max(1),
                dilation: if let [high, low, ..] = used[..] { (high - low) * dilation / stride } else { 1 },
            };
            let weight = self.take(weight, axis, (0..reach.taps).map(|k| used.get(k).copied()), 0.0)?;
            let part = self.phases(x, weight, reaches, &[done, &[reach]].concat(), groups)?;
            parts.push(if used.is_empty() { self.constant(0.0, &self.shape(part), false)? } else { part });
        }
        let positions = (0..outputs).map(|at| Some(at % stride * per_phase + at / stride));
        self.take(self.concat(&parts, axis)?, axis, positions, 0.0)
    }
}
