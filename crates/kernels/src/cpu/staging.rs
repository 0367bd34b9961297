//! Presents tensors to the kernels as dense slices: in place when they are, and through a copy when not.

use std::borrow::Cow;

use bytemuck::Pod;

use super::format::Format;
use super::pages::prefer_huge_pages;
use crate::tensor::Memory;
use crate::{Error, Layout, Result, Tensor, TensorMut};

/// The elements of `tensor`, with its axes in `order`.
pub(super) fn read<'a, T: Pod>(tensor: &Tensor<'a>, order: &[usize]) -> Result<Cow<'a, [T]>> {
    let Memory::Host(bytes) = tensor.memory else { unreachable!("the devices were checked") };
    if tensor.layout.is_dense(order)
        && let Ok(elements) = bytemuck::try_cast_slice(bytes)
    {
        return Ok(Cow::Borrowed(elements));
    }
    let mut dense = allocate(tensor.layout.element_count())?;
    let mut elements = dense.iter_mut();
    for_each_offset(&tensor.layout, order, |offset| {
        let element = elements.next().expect("one offset per element");
        *element = bytemuck::pod_read_unaligned(&bytes[offset..][..size_of::<T>()]);
    });
    Ok(Cow::Owned(dense))
}

/// The values of a vector.
pub(super) fn read_vector<F: Format>(vector: &Tensor) -> Result<Vec<f64>> {
    Ok(read(vector, &[0])?.iter().map(|&stored| F::decode(stored)).collect())
}

/// Lets `fill` write every element of `tensor`, with its axes in `order`.
pub(super) fn write<T: Pod>(tensor: &mut TensorMut, order: &[usize], fill: impl FnOnce(&mut [T])) -> Result<()> {
    let Memory::Host(bytes) = &mut tensor.memory else { unreachable!("the devices were checked") };
    prefer_huge_pages(bytes);
    if tensor.layout.is_dense(order)
        && let Ok(elements) = bytemuck::try_cast_slice_mut(bytes)
    {
        fill(elements);
        return Ok(());
    }
    let mut dense = allocate(tensor.layout.element_count())?;
    fill(&mut dense);
    let mut elements = dense.iter();
    for_each_offset(&tensor.layout, order, |offset| {
        let element = elements.next().expect("one offset per element");
        bytes[offset..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(element));
    });
    Ok(())
}

pub(super) fn allocate<T: Pod>(count: usize) -> Result<Vec<T>> {
    let out_of_memory = |()| Error::OutOfMemory(count.saturating_mul(size_of::<T>()));
    let mut elements = bytemuck::allocation::try_zeroed_vec(count).map_err(out_of_memory)?;
    prefer_huge_pages(bytemuck::cast_slice_mut(&mut elements));
    Ok(elements)
}

/// Visits the offset of each element, in bytes from the lowest address.
fn for_each_offset(layout: &Layout, order: &[usize], mut visit: impl FnMut(usize)) {
    fn walk(axes: &[(usize, isize)], start: isize, visit: &mut impl FnMut(usize)) {
        match *axes {
            [] => visit(start as usize),
            [(size, step)] => (0..size as isize).for_each(|index| visit((start + index * step) as usize)),
            [(size, step), ..] => (0..size as isize).for_each(|index| walk(&axes[1..], start + index * step, visit)),
        }
    }
    if layout.element_count() > 0 {
        let (shape, strides, size) = (layout.shape(), layout.strides(), layout.dtype().size() as isize);
        let moving = order.iter().filter(|&&axis| shape[axis] > 1);
        let axes: Vec<_> = moving.map(|&axis| (shape[axis], strides[axis] * size)).collect();
        walk(&axes, -layout.byte_span().start, &mut visit);
    }
}
