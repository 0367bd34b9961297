//! The launches of `source/pool.cu`.

use super::Stream;
use super::launch::{Axis, FIRST, Images, Launcher, OUT, SECOND, X, address, in_order_of};
use crate::pool::{Plan, image_size};
use crate::{Result, Tensor, TensorMut};

pub(crate) fn run(stream: &Stream, plan: Plan, source: &Tensor, out: &mut TensorMut) -> Result<()> {
    let (from, to, height_axis) = (source.layout.strides(), out.layout.strides(), out.layout.shape().len() - 2);
    let axes = out.layout.shape().iter().enumerate().map(|(axis, &size)| {
        let along = match axis.checked_sub(height_axis) {
            None => (X, from[axis]),
            Some(0) => (FIRST, 1),
            Some(_) => (SECOND, 1),
        };
        Axis::new(size, &[along, (OUT, to[axis])])
    });
    let mut launcher = Launcher::new("adaptive_avg_pool2d", stream, source.layout.dtype());
    (launcher.tensors[X], launcher.tensors[OUT]) = (address(&source.memory), address(&out.memory));
    launcher.images = Images {
        source: image_size(&source.layout),
        target: image_size(&out.layout),
        source_strides: [from[height_axis], from[height_axis + 1]],
        channels_last: plan.channels_last,
    };
    let kernel = match (plan.backward, plan.compatible) {
        (true, true) => "pool_backward_compatible",
        (true, false) => "pool_backward",
        // PyTorch takes an output of 1x1 as a mean, which rounds once.
        (false, true) if launcher.images.target != [1, 1] => "pool_forward_compatible",
        (false, _) => "pool_forward",
    };
    launcher.map(kernel, &in_order_of(OUT, axes))
}
