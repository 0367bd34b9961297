//! The launches of `source/p_norm.cu`.

use super::Stream;
use super::launch::{Axis, FIRST, GRAD, Join, Launcher, OUT, SUMS, X, address, in_order_of};
use super::stream::Scratch;
use crate::p_norm::Plan;
use crate::{DType, Layout, Result, Tensor, TensorMut};

const EXTREMES: usize = 0;
const TOTALS: usize = 1;

/// The kept and the reduced axes of `x`, each in the order of its memory.
struct Axes {
    kept: Vec<Axis>,
    reduced: Vec<Axis>,
}

impl Axes {
    /// `like_x` and `like_norm` give the operands that have those shapes.
    fn new(plan: &Plan, x: &Layout, like_x: &[(usize, &Layout)], like_norm: &[(usize, &Layout)]) -> Self {
        let (mut kept, mut reduced, mut outputs) = (Vec::new(), Vec::new(), 1);
        for index in x.by_stride().into_iter().rev() {
            let mut axis = Axis::new(x.shape()[index], &[(X, x.strides()[index])]);
            like_x.iter().for_each(|(operand, layout)| axis.strides[*operand] = layout.strides()[index]);
            match plan.norm_axis[index] {
                Some(place) if !plan.reduced[index] => {
                    like_norm.iter().for_each(|(operand, layout)| axis.strides[*operand] = layout.strides()[place]);
                    axis.strides[SUMS] = outputs;
                    outputs *= axis.size as isize;
                    kept.insert(0, axis);
                }
                _ => reduced.insert(0, axis),
            }
        }
        Self { kept, reduced }
    }

    /// Runs a reduction, and shows its result to later launches as `sums[slot]`.
    fn reduce<'a>(&self, launcher: &mut Launcher<'a>, kernel: &str, slot: usize) -> Result<Scratch<'a>> {
        let join = if slot == EXTREMES { Join::Largest } else { Join::Sum };
        let result = launcher.reduce(kernel, join, &self.kept, &self.reduced)?;
        launcher.sums[slot] = result.address();
        Ok(result)
    }
}

/// Counts, sums of magnitudes, and squares of anything narrower than float64 cannot leave its range too early.
fn needs_extremes(p: f64, dtype: DType) -> bool {
    !(p == 0.0 || p == 1.0 || (p == 2.0 && dtype != DType::F64))
}

pub(crate) fn forward(stream: &Stream, plan: &Plan, x: &Tensor, out: &mut TensorMut) -> Result<()> {
    let (p, dtype) = (plan.p, x.layout.dtype());
    let axes = Axes::new(plan, &x.layout, &[], &[(OUT, &out.layout)]);
    let mut launcher = Launcher::new("p_norm", stream, dtype);
    (launcher.tensors[X], launcher.tensors[OUT], launcher.p) = (address(&x.memory), address(&out.memory), p);
    let _extremes = needs_extremes(p, dtype).then(|| axes.reduce(&mut launcher, "extreme", EXTREMES)).transpose()?;
    let _totals = p.is_finite().then(|| axes.reduce(&mut launcher, "p_norm_total", TOTALS)).transpose()?;
    launcher.map("p_norm_forward", &axes.kept)
}

/// `saved_norm` selects the compatible mode.
pub(crate) fn backward(
    stream: &Stream,
    plan: &Plan,
    grad: &Tensor,
    x: &Tensor,
    saved_norm: Option<&Tensor>,
    out: &mut TensorMut,
) -> Result<()> {
    let (p, dtype, norm) = (plan.p, x.layout.dtype(), saved_norm.unwrap_or(grad));
    let axes = Axes::new(plan, &x.layout, &[(OUT, &out.layout)], &[(GRAD, &grad.layout), (FIRST, &norm.layout)]);
    let elements = in_order_of(OUT, [&axes.kept[..], &axes.reduced].concat());
    let mut launcher = Launcher::new("p_norm_backward", stream, dtype);
    launcher.tensors = [address(&x.memory), address(&grad.memory), address(&norm.memory), 0, address(&out.memory)];
    launcher.p = p;

    // At p = 0 and 1 nothing is rounded, so the modes agree.
    if p == 0.0 || p == 1.0 {
        return launcher.map("p_norm_backward", &elements);
    }
    if saved_norm.is_some() {
        let _ties = p.is_infinite().then(|| axes.reduce(&mut launcher, "p_norm_saved_ties", TOTALS)).transpose()?;
        return launcher.map("p_norm_backward_compatible", &elements);
    }
    let _extremes = needs_extremes(p, dtype).then(|| axes.reduce(&mut launcher, "extreme", EXTREMES)).transpose()?;
    let _totals = axes.reduce(&mut launcher, "p_norm_total", TOTALS)?;
    if p.is_finite() {
        launcher.map("p_norm_factor", &axes.kept)?;
    }
    launcher.map("p_norm_backward", &elements)
}
