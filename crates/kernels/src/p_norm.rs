//! The p-norm: its arguments, checked once for every device.

use crate::error::require;
use crate::{Layout, Result};

pub(crate) const FORWARD: &str = "p_norm";
pub(crate) const BACKWARD: &str = "p_norm_backward";

/// `sum(|x|^p)^(1/p)`, like `torch.linalg.vector_norm`. p = 0 counts non-zeros; p = ±inf takes the extreme `|x|`.
#[derive(Debug, Clone, PartialEq)]
pub struct PNorm {
    pub p: f64,
    /// The axes to reduce. Negative ones count from the end; an empty list means all.
    pub dims: Vec<isize>,
    pub keepdim: bool,
}

/// A p-norm resolved against an input.
pub(crate) struct Plan {
    pub p: f64,
    /// For each axis of the input, whether it is reduced.
    pub reduced: Vec<bool>,
    /// For each axis of the input, its place in the norm, if it has one.
    pub norm_axis: Vec<Option<usize>>,
    pub norm_shape: Vec<usize>,
}

impl PNorm {
    /// The contiguous layout of the norm of `x`.
    pub fn output_layout(&self, x: &Layout) -> Result<Layout> {
        Layout::contiguous(x.dtype(), &self.plan(FORWARD, x)?.norm_shape)
    }

    /// The layout in which the gradient of `x` is fastest to write.
    pub fn gradient_layout(&self, x: &Layout) -> Result<Layout> {
        Layout::dense(x.dtype(), x.shape(), &x.memory_order())
    }

    pub(crate) fn plan(&self, operator: &'static str, x: &Layout) -> Result<Plan> {
        let (p, dims, shape) = (self.p, &self.dims, x.shape());
        require!(operator, !p.is_nan(), "p is NaN");
        // As in PyTorch, a scalar has axes 0 and -1.
        let rank = shape.len().max(1) as isize;
        let mut reduced = vec![dims.is_empty(); rank as usize];
        for &dim in dims {
            require!(operator, (-rank..rank).contains(&dim), "dim {dim} is out of range for shape {shape:?}");
            let axis = dim.rem_euclid(rank) as usize;
            require!(operator, !reduced[axis], "dim {dims:?} names axis {axis} twice");
            reduced[axis] = true;
        }
        reduced.truncate(shape.len());

        let (mut norm_axis, mut norm_shape) = (Vec::new(), Vec::new());
        for (axis, (&size, &is_reduced)) in shape.iter().zip(&reduced).enumerate() {
            require!(
                operator,
                !is_reduced || size > 0 || (0.0..f64::INFINITY).contains(&p),
                "p = {p} has no value over an empty axis, and axis {axis} of shape {shape:?} is empty"
            );
            let stays = self.keepdim || !is_reduced;
            norm_axis.push(stays.then_some(norm_shape.len()));
            norm_shape.extend(stays.then_some(if is_reduced { 1 } else { size }));
        }
        Ok(Plan { p, reduced, norm_axis, norm_shape })
    }
}
