//! GroupNorm: its arguments, checked once for every device.

use crate::error::require;
use crate::layout::image_order;
use crate::{Layout, Result, TensorMut};

pub(crate) const FORWARD: &str = "group_norm";
pub(crate) const BACKWARD: &str = "group_norm_backward";

/// Normalises `[N, C, ...]` over groups of channels, like `torch.nn.functional.group_norm`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct GroupNorm {
    pub groups: usize,
    pub eps: f64,
}

/// Where [`GroupNorm::backward`] writes. The gradients of the parameters have shape `[C]`.
pub struct GroupNormGradients<'a> {
    pub x: TensorMut<'a>,
    pub weight: Option<TensorMut<'a>>,
    pub bias: Option<TensorMut<'a>>,
}

impl GroupNorm {
    /// The layout of the result: channels last if `x` is, and otherwise contiguous.
    pub fn output_layout(&self, x: &Layout) -> Result<Layout> {
        self.channels(FORWARD, x)?;
        image_layout(x)
    }

    /// The layout in which the gradient of `x` is fastest to write, and that of a parameter's gradient.
    pub fn gradient_layouts(&self, x: &Layout) -> Result<(Layout, Layout)> {
        let channels = self.channels(BACKWARD, x)?;
        Ok((image_layout(x)?, Layout::contiguous(x.dtype(), &[channels])?))
    }

    pub(crate) fn channels(&self, operator: &'static str, x: &Layout) -> Result<usize> {
        let (Self { groups, eps }, shape) = (*self, x.shape());
        require!(operator, shape.len() >= 2, "x needs at least 2 axes, but has shape {shape:?}");
        require!(operator, groups > 0, "num_groups must be positive, but is {groups}");
        require!(
            operator,
            shape[1].is_multiple_of(groups),
            "{groups} groups do not divide the channels of shape {shape:?}"
        );
        require!(operator, (0.0..f64::INFINITY).contains(&eps), "eps must be finite and not negative, but is {eps}");
        Ok(shape[1])
    }
}

fn image_layout(x: &Layout) -> Result<Layout> {
    Layout::dense(x.dtype(), x.shape(), &image_order(x.shape().len(), x.is_channels_last()))
}
