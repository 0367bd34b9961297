//! GroupNorm: its arguments, checked once for every device.

use crate::error::require;
use crate::layout::image_order;
use crate::{Layout, Result, Tensor, TensorMut, cpu, cuda};

const FORWARD: &str = "group_norm";
const BACKWARD: &str = "group_norm_backward";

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

    pub fn forward(
        &self,
        x: &Tensor,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        out: &mut TensorMut,
    ) -> Result<()> {
        let channels = self.channels(FORWARD, &x.layout)?;
        let parameters = [weight.map(|weight| weight.operand("weight")), bias.map(|bias| bias.operand("bias"))];
        for parameter in parameters.iter().flatten() {
            parameter.require_like(FORWARD, x, &[channels])?;
        }
        out.operand("out").require_like(FORWARD, x, x.layout.shape())?;
        if x.layout.element_count() == 0 {
            return Ok(());
        }
        match x.memory.stream() {
            Some(stream) => cuda::group_norm::forward(stream, self, x, weight, bias, out),
            None => cpu::group_norm::forward(self, x, weight, bias, out),
        }
    }

    /// Writes the gradients, given that of the result. The statistics are recomputed, so none is ever rounded.
    pub fn backward(
        &self,
        grad: &Tensor,
        x: &Tensor,
        weight: Option<&Tensor>,
        out: &mut GroupNormGradients,
    ) -> Result<()> {
        let channels = self.channels(BACKWARD, &x.layout)?;
        grad.operand("grad").require_like(BACKWARD, x, x.layout.shape())?;
        out.x.operand("the gradient of x").require_like(BACKWARD, x, x.layout.shape())?;
        let parameters = [
            weight.map(|weight| weight.operand("weight")),
            out.weight.as_ref().map(|out| out.operand("the gradient of weight")),
            out.bias.as_ref().map(|out| out.operand("the gradient of bias")),
        ];
        for parameter in parameters.iter().flatten() {
            parameter.require_like(BACKWARD, x, &[channels])?;
        }
        match x.memory.stream() {
            Some(stream) => cuda::group_norm::backward(stream, self, grad, x, weight, out),
            None => cpu::group_norm::backward(self, grad, x, weight, out),
        }
    }

    fn channels(&self, operator: &'static str, x: &Layout) -> Result<usize> {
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
