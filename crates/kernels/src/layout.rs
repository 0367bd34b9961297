//! Where a tensor's elements lie.

use std::cmp::Reverse;
use std::fmt;
use std::ops::Range;

use crate::Result;
use crate::error::require;

/// The storage formats that the kernels take.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DType {
    F16,
    BF16,
    F32,
    F64,
}

impl DType {
    pub const ALL: [Self; 4] = [Self::F16, Self::BF16, Self::F32, Self::F64];

    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F16 | Self::BF16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// The name that NumPy and PyTorch use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.name() == name)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// A dtype, a shape, and strides that count elements. Every offset in it fits an `isize`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<isize>,
}

impl Layout {
    pub fn new(dtype: DType, shape: &[usize], strides: &[isize]) -> Result<Self> {
        require!("tensor", shape.len() == strides.len(), "shape {shape:?} does not match strides {strides:?}");
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
        let reach = shape.iter().zip(strides).try_fold(1usize, |reach, (&size, stride)| {
            reach.checked_add(size.saturating_sub(1).checked_mul(stride.unsigned_abs())?)
        });
        let fits = |elements: Option<usize>| elements.is_some_and(|n| n <= isize::MAX as usize / dtype.size());
        require!("tensor", fits(count) && fits(reach), "shape {shape:?} is too large to address");
        Ok(Self { dtype, shape: shape.to_vec(), strides: strides.to_vec() })
    }

    /// The row-major layout.
    pub fn contiguous(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::dense(dtype, shape, &row_major(shape.len()))
    }

    /// The layout without gaps whose axes run from `order[0]`, the slowest, to the fastest.
    pub(crate) fn dense(dtype: DType, shape: &[usize], order: &[usize]) -> Result<Self> {
        Self::new(dtype, shape, &dense_strides(shape, order))
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes that the elements span, counted from the first element. Negative strides reach below it.
    pub fn byte_span(&self) -> Range<isize> {
        if self.element_count() == 0 {
            return 0..0;
        }
        let reaches = || self.shape.iter().zip(&self.strides).map(|(&size, stride)| (size as isize - 1) * stride);
        let lowest: isize = reaches().filter(|&reach| reach < 0).sum();
        let highest: isize = reaches().filter(|&reach| reach > 0).sum();
        let size = self.dtype.size() as isize;
        lowest * size..(highest + 1) * size
    }

    pub(crate) fn is_dense(&self, order: &[usize]) -> bool {
        let dense = dense_strides(&self.shape, order);
        order.iter().all(|&axis| self.shape[axis] <= 1 || self.strides[axis] == dense[axis])
    }

    /// The order in which the layout is dense, or row-major if there is none.
    pub(crate) fn memory_order(&self) -> Vec<usize> {
        let row_major = row_major(self.shape.len());
        let sorted = self.by_stride();
        if !self.is_dense(&row_major) && self.is_dense(&sorted) { sorted } else { row_major }
    }

    /// Whether axis 1 is the fastest. A layout that is also contiguous counts as channels first, as in PyTorch.
    pub(crate) fn is_channels_last(&self) -> bool {
        let mut axes = self.by_stride().into_iter().filter(|&axis| self.shape[axis] > 1 && self.strides[axis] != 0);
        axes.next_back() == Some(1) && axes.any(|axis| axis > 1)
    }

    /// Whether two elements may share an address.
    pub(crate) fn may_overlap_itself(&self) -> bool {
        let mut reach = 0;
        let mut axes = self.by_stride().into_iter().rev().filter(|&axis| self.shape[axis] > 1);
        self.element_count() > 0
            && axes.any(|axis| {
                let stride = self.strides[axis].unsigned_abs();
                let overlaps = stride <= reach;
                reach += stride * (self.shape[axis] - 1);
                overlaps
            })
    }

    /// The axes from the longest stride to the shortest.
    pub(crate) fn by_stride(&self) -> Vec<usize> {
        let mut order = row_major(self.shape.len());
        order.sort_by_key(|&axis| Reverse(self.strides[axis].unsigned_abs()));
        order
    }
}

pub(crate) fn row_major(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

/// The order of the axes of a batch of images.
pub(crate) fn image_order(rank: usize, channels_last: bool) -> Vec<usize> {
    let mut order = row_major(rank);
    if channels_last {
        order[1..].rotate_left(1);
    }
    order
}

pub(crate) fn dense_strides(shape: &[usize], order: &[usize]) -> Vec<isize> {
    let mut strides = vec![0; shape.len()];
    let mut stride = 1isize;
    for &axis in order.iter().rev() {
        strides[axis] = stride;
        // A shape that overflows here is refused by `Layout::new`.
        stride = stride.saturating_mul(shape[axis].max(1) as isize);
    }
    strides
}
