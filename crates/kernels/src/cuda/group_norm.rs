//! The launches of `source/group_norm.cu`.

use super::Stream;
use super::launch::{Axis, FIRST, GRAD, Join, Launcher, OUT, SECOND, SUMS, X, address, in_order_of};
use super::stream::Scratch;
use crate::{DType, GroupNorm, GroupNormGradients, Layout, Result, Tensor, TensorMut};

const EXTREMES: usize = 0;
const TOTALS: usize = 1;
const MOMENTS: usize = 2;
const PROJECTIONS: usize = 3;

/// The axes of `x`, with the channels split in two.
struct Axes {
    sample: Axis,
    group: Axis,
    channel: Axis,
    pixels: Vec<Axis>,
}

impl Axes {
    fn new(op: &GroupNorm, like_x: &[(usize, &Layout)], parameters: [Option<&Tensor>; 2]) -> Self {
        let shape = like_x[0].1.shape();
        let axis = |index: usize| {
            let strides: Vec<_> = like_x.iter().map(|(operand, layout)| (*operand, layout.strides()[index])).collect();
            Axis::new(shape[index], &strides)
        };
        let (mut sample, mut channel) = (axis(0), Axis { size: shape[1] / op.groups, ..axis(1) });
        [channel.strides[FIRST], channel.strides[SECOND]] =
            parameters.map(|tensor| tensor.map_or(0, |t| t.layout.strides()[0]));
        let mut group =
            Axis { size: op.groups, strides: channel.strides.map(|stride| stride.wrapping_mul(channel.size as isize)) };
        (sample.strides[SUMS], group.strides[SUMS]) = (op.groups as isize, 1);
        Self { sample, group, channel, pixels: (2..shape.len()).map(axis).collect() }
    }

    fn pixels_and(&self, others: &[Axis], operand: usize) -> Vec<Axis> {
        in_order_of(operand, [others, &self.pixels].concat())
    }

    fn elements(&self) -> Vec<Axis> {
        self.pixels_and(&[self.sample, self.group, self.channel], OUT)
    }

    /// Reduces each group, and shows the result to later launches as `sums[slot]`.
    fn reduce<'a>(&self, launcher: &mut Launcher<'a>, kernel: &str, slot: usize) -> Result<Scratch<'a>> {
        let join = if slot == EXTREMES { Join::Largest } else { Join::Sum };
        let result = launcher.reduce(kernel, join, &[self.sample, self.group], &self.pixels_and(&[self.channel], X))?;
        launcher.sums[slot] = result.address();
        Ok(result)
    }

    /// Prepares `launcher` for the kernels that normalise. It is valid as long as the result lives.
    fn statistics<'a>(&self, launcher: &mut Launcher<'a>, op: &GroupNorm, dtype: DType) -> Result<Vec<Scratch<'a>>> {
        let count = self.channel.size * self.pixels.iter().map(|axis| axis.size).product::<usize>();
        (launcher.eps, launcher.inverse_count) = (op.eps, (count as f64).recip());
        let mut scratch = Vec::new();
        if dtype == DType::F64 {
            scratch.push(self.reduce(launcher, "extreme", EXTREMES)?);
        }
        scratch.push(self.reduce(launcher, "group_norm_total", TOTALS)?);
        scratch.push(self.reduce(launcher, "group_norm_moments", MOMENTS)?);
        launcher.map("group_norm_statistics", &[self.sample, self.group])?;
        Ok(scratch)
    }
}

fn optional(tensor: Option<&Tensor>) -> u64 {
    tensor.map_or(0, |tensor| address(&tensor.memory))
}

pub(crate) fn forward(
    stream: &Stream,
    op: &GroupNorm,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    out: &mut TensorMut,
) -> Result<()> {
    let axes = Axes::new(op, &[(X, &x.layout), (OUT, &out.layout)], [weight, bias]);
    let mut launcher = Launcher::new("group_norm", stream, x.layout.dtype());
    launcher.tensors = [address(&x.memory), 0, optional(weight), optional(bias), address(&out.memory)];
    let _statistics = axes.statistics(&mut launcher, op, x.layout.dtype())?;
    launcher.map("group_norm_forward", &axes.elements())
}

pub(crate) fn backward(
    stream: &Stream,
    op: &GroupNorm,
    grad: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    out: &mut GroupNormGradients,
) -> Result<()> {
    let axes = Axes::new(op, &[(X, &x.layout), (GRAD, &grad.layout), (OUT, &out.x.layout)], [weight, None]);
    let mut launcher = Launcher::new("group_norm_backward", stream, x.layout.dtype());
    launcher.tensors = [address(&x.memory), address(&grad.memory), optional(weight), 0, address(&out.x.memory)];
    let _statistics = axes.statistics(&mut launcher, op, x.layout.dtype())?;
    let _projections = axes.reduce(&mut launcher, "group_norm_projections", PROJECTIONS)?;
    launcher.map("group_norm_backward", &axes.elements())?;
    if out.weight.is_none() && out.bias.is_none() {
        return Ok(());
    }

    launcher.tensors[FIRST] = 0;
    let terms = axes.pixels_and(&[axes.sample], X);
    let by_channel = launcher.reduce("group_norm_projections", Join::Sum, &[axes.group, axes.channel], &terms)?;
    launcher.sums[0] = by_channel.address();
    let mut channels = Axis::new(x.layout.shape()[1], &[(SUMS, 1)]);
    for (operand, tensor) in [(FIRST, &out.weight), (SECOND, &out.bias)] {
        if let Some(tensor) = tensor {
            (launcher.tensors[operand], channels.strides[operand]) =
                (address(&tensor.memory), tensor.layout.strides()[0]);
        }
    }
    launcher.map("group_norm_parameter_gradients", &[channels])
}
