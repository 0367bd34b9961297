//! Adaptive average pooling: its arguments, checked once for every device.

use crate::error::require;
use crate::layout::image_order;
use crate::{Layout, Result};

pub(crate) const FORWARD: &str = "adaptive_avg_pool2d";
pub(crate) const BACKWARD: &str = "adaptive_avg_pool2d_backward";

/// Averages `[N, C, H, W]` or `[C, H, W]` over windows, like `torch.nn.functional.adaptive_avg_pool2d`.
///
/// Along an axis, output `k` covers the inputs from `floor(k * in / out)` up to `ceil((k + 1) * in / out)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AdaptiveAvgPool2d {
    /// Height and width.
    pub output_size: [usize; 2],
}

/// Either pass, as sums over windows of a source.
///
/// The outputs that cover an input are given by the window formula with `in` and `out` exchanged. So the
/// backward pass gathers, as the forward pass does, and needs no atomic adds.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub backward: bool,
    pub channels_last: bool,
    pub compatible: bool,
}

impl AdaptiveAvgPool2d {
    /// The pooling whose result has the height and width of `grad`.
    pub fn for_gradient(grad: &Layout) -> Result<Self> {
        let shape = grad.shape();
        require!(BACKWARD, matches!(shape.len(), 3 | 4), "grad needs 3 or 4 axes, but has shape {shape:?}");
        Ok(Self { output_size: [shape[shape.len() - 2], shape[shape.len() - 1]] })
    }

    /// The layout of the result: channels last if `x` is, and otherwise contiguous.
    pub fn output_layout(&self, x: &Layout) -> Result<Layout> {
        let shape = self.output_shape(FORWARD, x)?;
        Layout::dense(x.dtype(), &shape, &image_order(shape.len(), is_channels_last(x)))
    }

    /// The layout in which the gradient of `x` is fastest to write.
    pub fn gradient_layout(&self, x: &Layout) -> Result<Layout> {
        Layout::dense(x.dtype(), x.shape(), &image_order(x.shape().len(), is_channels_last(x)))
    }

    pub(crate) fn output_shape(&self, operator: &'static str, x: &Layout) -> Result<Vec<usize>> {
        let (shape, size) = (x.shape(), self.output_size);
        require!(operator, matches!(shape.len(), 3 | 4), "x needs 3 or 4 axes, but has shape {shape:?}");
        require!(operator, !size.contains(&0), "the output size must be positive, but is {size:?}");
        let (leading, image) = shape.split_at(shape.len() - 2);
        // PyTorch takes an output of 1x1 as a mean, and the mean of nothing is NaN.
        require!(operator, !image.contains(&0) || size == [1, 1], "x of shape {shape:?} has no pixels to average");
        Ok([leading, &size].concat())
    }
}

pub(crate) fn is_channels_last(x: &Layout) -> bool {
    x.shape().len() == 4 && x.is_channels_last()
}

/// The height and width of a pooling operand.
pub(crate) fn image_size(layout: &Layout) -> [usize; 2] {
    *layout.shape().last_chunk().expect("the rank was checked")
}
