//! Borrowed tensors, in host or device memory.

use crate::cuda::Stream;
use crate::error::require;
use crate::{Layout, Result};

/// Where a tensor's elements are. `B` is a shared or an exclusive borrow of host bytes.
#[derive(Clone, Copy)]
pub(crate) enum Memory<'a, B> {
    Host(B),
    Device { address: u64, stream: &'a Stream },
}

/// A tensor that a kernel reads.
#[derive(Clone)]
pub struct Tensor<'a> {
    pub(crate) layout: Layout,
    pub(crate) memory: Memory<'a, &'a [u8]>,
}

/// A tensor that a kernel writes.
pub struct TensorMut<'a> {
    pub(crate) layout: Layout,
    pub(crate) memory: Memory<'a, &'a mut [u8]>,
}

impl<'a> Tensor<'a> {
    /// A tensor in host memory. `bytes` starts at the lowest address of [`Layout::byte_span`].
    pub fn new(layout: Layout, bytes: &'a [u8]) -> Result<Self> {
        let span = spanned(&layout, bytes.len())?;
        Ok(Self { layout, memory: Memory::Host(&bytes[..span]) })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn operand(&self, name: &'static str) -> Operand<'_> {
        Operand { name, layout: &self.layout, stream: self.memory.stream() }
    }
}

impl<'a> TensorMut<'a> {
    /// A tensor in host memory. `bytes` starts at the lowest address of [`Layout::byte_span`].
    pub fn new(layout: Layout, bytes: &'a mut [u8]) -> Result<Self> {
        let span = spanned(&layout, bytes.len())?;
        Self::in_memory(layout, Memory::Host(&mut bytes[..span]))
    }

    pub(crate) fn in_memory(layout: Layout, memory: Memory<'a, &'a mut [u8]>) -> Result<Self> {
        let (shape, strides) = (layout.shape(), layout.strides());
        require!(
            "tensor",
            !layout.may_overlap_itself(),
            "an output of shape {shape:?} overlaps itself: strides {strides:?}"
        );
        Ok(Self { layout, memory })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn operand(&self, name: &'static str) -> Operand<'_> {
        Operand { name, layout: &self.layout, stream: self.memory.stream() }
    }
}

impl<'a, B> Memory<'a, B> {
    pub(crate) fn stream(&self) -> Option<&'a Stream> {
        match self {
            Self::Host(_) => None,
            Self::Device { stream, .. } => Some(stream),
        }
    }
}

fn spanned(layout: &Layout, available: usize) -> Result<usize> {
    let (span, dtype, shape) = (layout.byte_span().len(), layout.dtype(), layout.shape());
    require!("tensor", span <= available, "{dtype} of shape {shape:?} spans {span} bytes, but {available} were given");
    Ok(span)
}

/// What validation needs to know about an argument.
pub(crate) struct Operand<'a> {
    name: &'static str,
    layout: &'a Layout,
    stream: Option<&'a Stream>,
}

impl Operand<'_> {
    /// Requires the dtype and device of `x`, and this shape.
    pub(crate) fn require_like(&self, operator: &'static str, x: &Tensor, shape: &[usize]) -> Result<()> {
        let (name, layout, x_dtype) = (self.name, self.layout, x.layout.dtype());
        require!(operator, layout.dtype() == x_dtype, "{name} is {}, but x is {x_dtype}", layout.dtype());
        require!(
            operator,
            layout.shape() == shape,
            "{name} has shape {:?}, but x of shape {:?} needs {shape:?}",
            layout.shape(),
            x.layout.shape()
        );
        let device = |stream: Option<&Stream>| stream.map_or("the CPU".to_owned(), Stream::to_string);
        let x_stream = x.memory.stream();
        require!(
            operator,
            self.stream == x_stream,
            "{name} is on {}, but x is on {}",
            device(self.stream),
            device(x_stream)
        );
        Ok(())
    }
}
