//! Each operator's passes. They check their tensors, and call the kernel of the device that those are on.

use crate::group_norm::{self, GroupNorm, GroupNormGradients};
use crate::p_norm::{self, PNorm};
use crate::pool::{self, AdaptiveAvgPool2d};
use crate::{Mode, Result, Tensor, TensorMut, cpu, cuda};

impl PNorm {
    pub fn forward(&self, x: &Tensor, out: &mut TensorMut) -> Result<()> {
        let plan = self.plan(p_norm::FORWARD, &x.layout)?;
        out.operand("out").require_like(p_norm::FORWARD, x, &plan.norm_shape)?;
        match x.memory.stream() {
            Some(stream) => cuda::p_norm::forward(stream, &plan, x, out),
            None => cpu::p_norm::forward(&plan, x, out),
        }
    }

    /// Writes the gradient of `x`, given the gradient of its norm.
    ///
    /// Only the compatible mode reads the values of `norm`. The accurate mode recomputes it, since a
    /// norm that was rounded to storage has lost digits, or has overflowed.
    pub fn backward(&self, grad: &Tensor, x: &Tensor, norm: &Tensor, mode: Mode, out: &mut TensorMut) -> Result<()> {
        let plan = self.plan(p_norm::BACKWARD, &x.layout)?;
        grad.operand("grad").require_like(p_norm::BACKWARD, x, &plan.norm_shape)?;
        norm.operand("norm").require_like(p_norm::BACKWARD, x, &plan.norm_shape)?;
        out.operand("out").require_like(p_norm::BACKWARD, x, x.layout.shape())?;
        if x.layout.element_count() == 0 {
            return Ok(());
        }
        let saved_norm = mode.imitates(x.layout.dtype()).then_some(norm);
        match x.memory.stream() {
            Some(stream) => cuda::p_norm::backward(stream, &plan, grad, x, saved_norm, out),
            None => cpu::p_norm::backward(&plan, grad, x, saved_norm, out),
        }
    }
}

impl AdaptiveAvgPool2d {
    pub fn forward(&self, x: &Tensor, mode: Mode, out: &mut TensorMut) -> Result<()> {
        out.operand("out").require_like(pool::FORWARD, x, &self.output_shape(pool::FORWARD, &x.layout)?)?;
        run_pool(false, x, mode, x, out)
    }

    /// Writes the gradient of `x`, whose layout matters but whose values are not read.
    pub fn backward(&self, grad: &Tensor, x: &Tensor, mode: Mode, out: &mut TensorMut) -> Result<()> {
        grad.operand("grad").require_like(pool::BACKWARD, x, &self.output_shape(pool::BACKWARD, &x.layout)?)?;
        out.operand("out").require_like(pool::BACKWARD, x, x.layout.shape())?;
        run_pool(true, x, mode, grad, out)
    }
}

fn run_pool(backward: bool, x: &Tensor, mode: Mode, source: &Tensor, out: &mut TensorMut) -> Result<()> {
    if out.layout.element_count() == 0 {
        return Ok(());
    }
    let plan = pool::Plan {
        backward,
        channels_last: pool::is_channels_last(&x.layout),
        compatible: mode.imitates(x.layout.dtype()),
    };
    match x.memory.stream() {
        Some(stream) => cuda::pool::run(stream, plan, source, out),
        None => cpu::pool::run(plan, source, out),
    }
}

impl GroupNorm {
    pub fn forward(
        &self,
        x: &Tensor,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        out: &mut TensorMut,
    ) -> Result<()> {
        let channels = self.channels(group_norm::FORWARD, &x.layout)?;
        let parameters = [weight.map(|weight| weight.operand("weight")), bias.map(|bias| bias.operand("bias"))];
        for parameter in parameters.iter().flatten() {
            parameter.require_like(group_norm::FORWARD, x, &[channels])?;
        }
        out.operand("out").require_like(group_norm::FORWARD, x, x.layout.shape())?;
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
        let channels = self.channels(group_norm::BACKWARD, &x.layout)?;
        grad.operand("grad").require_like(group_norm::BACKWARD, x, x.layout.shape())?;
        out.x.operand("the gradient of x").require_like(group_norm::BACKWARD, x, x.layout.shape())?;
        let parameters = [
            weight.map(|weight| weight.operand("weight")),
            out.weight.as_ref().map(|out| out.operand("the gradient of weight")),
            out.bias.as_ref().map(|out| out.operand("the gradient of bias")),
        ];
        for parameter in parameters.iter().flatten() {
            parameter.require_like(group_norm::BACKWARD, x, &[channels])?;
        }
        match x.memory.stream() {
            Some(stream) => cuda::group_norm::backward(stream, self, grad, x, weight, out),
            None => cpu::group_norm::backward(self, grad, x, weight, out),
        }
    }
}
