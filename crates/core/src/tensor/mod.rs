//! Tensors: a dtype, a shape and a strided view of bytes that someone else may own.

pub(crate) mod block;
mod complex;
mod convert;
pub(crate) mod draw;
pub(crate) mod dtype;
pub(crate) mod layout;
mod narrow;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

pub use layout::{checked_count, coordinates, row_major_strides};

use crate::machine::memory::Buffer;
use crate::machine::threads;
use crate::{DType, Error, Result, ensure};
use layout::{Layout, Run};

/// Bytes in the machine's order: a vector, a mapped file, or a framework's memory.
pub type Storage = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Elements per unit of parallel work. Fixed, so that results do not depend on the thread count.
pub(crate) const TASK: usize = 1 << 16;

/// Elements handled at once; a few blocks fit in the fastest cache.
pub(crate) const BLOCK: usize = 1024;

#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<isize>,
    offset: usize,
    layout: Layout,
    storage: Storage,
}

impl Tensor {
    /// A view of `storage`. Strides and offset count elements.
    pub fn strided(dtype: DType, shape: &[usize], strides: &[isize], offset: usize, storage: Storage) -> Result<Self> {
        let count = checked_count(shape).ok_or_else(|| Error::Invalid(format!("shape {shape:?} overflows")))?;
        ensure!(shape.len() == strides.len(), "shape {shape:?} does not go with strides {strides:?}");
        let layout = Layout::new(shape, strides, offset);
        let available = (*storage).as_ref().len();
        ensure!(
            layout.fits(count, available / dtype.size()),
            "{dtype} {shape:?} with strides {strides:?} and offset {offset} reaches outside its {available} bytes"
        );
        Ok(Self { dtype, shape: shape.to_vec(), strides: strides.to_vec(), offset, layout, storage })
    }

    /// A row-major view of `storage`.
    pub fn contiguous(dtype: DType, shape: &[usize], storage: Storage) -> Result<Self> {
        Self::strided(dtype, shape, &row_major_strides(shape), 0, storage)
    }

    /// Builds a tensor in parallel. `fill` gets the index of a block's first element and the block.
    pub fn from_blocks(dtype: DType, shape: &[usize], fill: impl Fn(usize, &mut [f64]) + Sync) -> Self {
        Self::from_blocks_dyn(dtype, shape, &fill)
    }

    // The `_dyn` functions are compiled once, instead of once for each caller's closure.
    fn from_blocks_dyn(dtype: DType, shape: &[usize], fill: &(dyn Fn(usize, &mut [f64]) + Sync)) -> Self {
        let mut bytes = Buffer::<u8>::to_overwrite(shape.iter().product::<usize>() * dtype.size());
        threads::for_each_chunk(&mut bytes, TASK * dtype.size(), &|task, bytes| {
            let mut values = [0.0; BLOCK];
            for (block, bytes) in bytes.chunks_mut(BLOCK * dtype.size()).enumerate() {
                let values = &mut values[..bytes.len() / dtype.size()];
                fill(task * TASK + block * BLOCK, values);
                convert::store(dtype, values, bytes);
            }
        });
        Self::contiguous(dtype, shape, Arc::new(bytes)).expect("the bytes were sized for the shape")
    }

    /// Rounds row-major `values` to `dtype`.
    pub fn from_values(dtype: DType, shape: &[usize], values: &[f64]) -> Result<Self> {
        ensure!(checked_count(shape) == Some(values.len()), "{} values do not fill shape {shape:?}", values.len());
        Ok(Self::from_blocks(dtype, shape, |start, block| block.copy_from_slice(&values[start..][..block.len()])))
    }

    /// A tensor of `dtype` whose elements are `change(index, value)`, laid out in this one's order.
    pub fn map(&self, dtype: DType, change: impl Fn(usize, f64) -> f64 + Sync) -> Self {
        self.map_dyn(dtype, &|run, values| {
            run.indices().zip(values).for_each(|(index, value)| *value = change(index, *value));
        })
    }

    fn map_dyn(&self, dtype: DType, change: &(dyn Fn(Run, &mut [f64]) + Sync)) -> Self {
        // A kernel may take another path for another memory order, so a changed input keeps it.
        let mut order: Vec<usize> = (0..self.shape.len()).collect();
        if !self.layout.is_identity() && !self.strides.contains(&0) {
            order.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].abs()));
        }
        let (source, spans) = (self.permuted(&order), row_major_strides(&self.shape));
        let logical = Layout::new(&source.shape, &order.iter().map(|&axis| spans[axis]).collect::<Vec<_>>(), 0);
        let changed = Self::from_blocks(dtype, &source.shape, |start, mut block| {
            source.read(start, block);
            logical.carry(Run::range(start, block.len()), |run| {
                change(run, block.split_off_mut(..run.len).expect("the runs cover the block"));
            });
        });
        let mut back: Vec<usize> = (0..order.len()).collect();
        back.sort_by_key(|&axis| order[axis]);
        changed.permuted(&back)
    }

    /// These values with the strides of `model`, gaps and repeats included. Of repeats the last value stays.
    pub(crate) fn with_strides_of(self, model: &Self) -> Self {
        if self.strides == model.strides || self.count() == 0 || model.strides.iter().any(|&stride| stride < 0) {
            return self;
        }
        let (layout, size) = (Layout::new(&self.shape, &model.strides, 0), self.dtype.size());
        let (values, mut bytes) =
            (self.bytes(0, self.count()), Buffer::<u8>::zeroed(layout.hull(&(0..self.count())).end * size));
        let mut values = values.chunks(size);
        layout.carry(Run::range(0, self.count()), |run| {
            run.indices().zip(&mut values).for_each(|(at, value)| bytes[at * size..][..size].copy_from_slice(value));
        });
        Self { strides: model.strides.clone(), offset: 0, layout, storage: Arc::new(bytes), ..self.clone() }
    }

    /// A row-major tensor of slices of `len` elements. `source` gives each of the first `period` as a tensor of this
    /// one's dtype and the number of a slice in it. The later slices repeat those.
    pub(crate) fn of_slices<'a>(
        &self,
        shape: &[usize],
        (len, period): (usize, usize),
        source: impl Fn(usize) -> (&'a Self, usize),
    ) -> Self {
        let size = len * self.dtype.size();
        let mut bytes = Buffer::<u8>::to_overwrite(shape.iter().product::<usize>() * self.dtype.size());
        let end = (period * size).min(bytes.len());
        let (first, later) = bytes.split_at_mut(end);
        for (nth, to) in first.chunks_mut(size).enumerate() {
            let (tensor, slice) = source(nth);
            to.copy_from_slice(&tensor.bytes(slice * len, len));
        }
        threads::for_each_chunk(later, end, &|_, to| to.copy_from_slice(&first[..to.len()]));
        Self::contiguous(self.dtype, shape, Arc::new(bytes)).expect("the bytes were sized for the shape")
    }

    /// One value at every index, in the memory of one element.
    pub(crate) fn filled(dtype: DType, shape: &[usize], value: f64) -> Self {
        let one = Self::from_blocks(dtype, &[], |_, block| block.fill(value));
        Self::strided(dtype, shape, &vec![0; shape.len()], 0, one.storage).expect("it reads that one element")
    }

    /// Whether both show the same memory in the same way.
    pub(crate) fn is_same_view(&self, other: &Self) -> bool {
        std::ptr::eq(self.memory().0, other.memory().0)
            && (self.dtype, self.offset, &self.shape, &self.strides)
                == (other.dtype, other.offset, &other.shape, &other.strides)
    }

    /// The same view of a copy of the storage.
    pub fn copied(&self) -> Self {
        self.patched([])
    }

    /// A copy with other values at some indices.
    pub(crate) fn patched(&self, values: impl IntoIterator<Item = (usize, f64)>) -> Self {
        let (memory, size) = (self.memory().0, self.dtype.size());
        let mut bytes = Buffer::copy_of(memory);
        for (index, value) in values {
            convert::store(self.dtype, &mut [value], &mut bytes[self.layout.position(index) * size..][..size]);
        }
        Self { storage: Arc::new(bytes), ..self.clone() }
    }

    /// [`Tensor::map`] for a change that depends on the value alone. A large 16-bit tensor looks its results up.
    pub(crate) fn map_values(&self, change: impl Fn(f64) -> f64 + Sync) -> Self {
        self.map_values_dyn(&|tensor| tensor.map(tensor.dtype, |_, value| change(value)))
    }

    fn map_values_dyn(&self, map: &dyn Fn(&Self) -> Self) -> Self {
        const CODES: usize = 1 << 16;
        const HUGE_PAGE: usize = 2 << 20;
        if self.dtype.size() != 2 || self.count() < 2 * CODES || !self.layout.is_identity() {
            return map(self);
        }
        let codes: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
        let codes = Self::contiguous(self.dtype, &[CODES], Arc::new(codes)).expect("there are so many codes");
        let changed = map(&codes);
        let (table, memory) = (&changed.memory().0.as_chunks::<2>().0[..CODES], self.memory().0);
        let mut bytes = Buffer::<u8>::to_overwrite(2 * self.count());
        threads::for_each_chunk(&mut bytes, HUGE_PAGE, &|nth, to| {
            let from = &memory[nth * HUGE_PAGE..];
            for (to, from) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
                *to = table[usize::from(u16::from_ne_bytes(*from))];
            }
        });
        Self { storage: Arc::new(bytes), ..self.clone() }
    }

    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype { self.clone() } else { self.map(dtype, |_, value| value) }
    }

    /// The same memory with its axes in another order, which must be a permutation.
    pub fn permuted(&self, order: &[usize]) -> Self {
        let (shape, strides): (Vec<_>, Vec<_>) = order.iter().map(|&a| (self.shape[a], self.strides[a])).unzip();
        let layout = Layout::new(&shape, &strides, self.offset);
        Self { shape, strides, layout, ..self.clone() }
    }

    /// The same memory in another shape, if it is in row-major order.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        ensure!(
            self.layout.is_identity() && checked_count(shape) == Some(self.count()),
            "cannot view {self:?} as {shape:?}"
        );
        Self::contiguous(self.dtype, shape, self.storage.clone())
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

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The storage, and the position in it of the first element in bytes.
    pub fn memory(&self) -> (&[u8], usize) {
        ((*self.storage).as_ref(), if self.count() == 0 { 0 } else { self.offset * self.dtype.size() })
    }

    /// The bytes of the elements `start..start + len` in row-major order, copied only if they must be.
    pub fn bytes(&self, start: usize, len: usize) -> Cow<'_, [u8]> {
        let (memory, size) = (self.memory().0, self.dtype.size());
        if len == 0 {
            return Cow::Borrowed(&[]);
        }
        if let [(_, 1)] = self.layout.axes() {
            return Cow::Borrowed(&memory[self.layout.position(start) * size..][..len * size]);
        }
        let mut bytes = Vec::with_capacity(len * size);
        self.layout.carry(Run::range(start, len), |run| {
            run.indices().for_each(|position| bytes.extend_from_slice(&memory[position * size..][..size]));
        });
        Cow::Owned(bytes)
    }

    /// The bytes of up to `len` elements from `start` on, if they lie in order: what to prefetch.
    pub(crate) fn ahead(&self, start: usize, len: usize) -> &[u8] {
        let len = if let [(count, 1)] = self.layout.axes() { len.min(count.saturating_sub(start)) } else { 0 };
        if len == 0 {
            &[]
        } else {
            &self.memory().0[self.layout.position(start) * self.dtype.size()..][..len * self.dtype.size()]
        }
    }

    /// Reads consecutive elements in row-major order.
    pub fn read(&self, start: usize, values: &mut [f64]) {
        self.read_run(Run::range(start, values.len()), values);
    }

    pub(crate) fn read_run<T: convert::Real>(&self, run: Run, values: &mut [T]) {
        let (memory, mut done) = (self.memory().0, 0);
        if run.len > 0 {
            self.layout.carry(run, |run| {
                convert::load(self.dtype, memory, run, &mut values[done..][..run.len]);
                done += run.len;
            });
        }
    }

    pub fn get(&self, index: usize) -> f64 {
        let mut value = [0.0];
        self.read(index, &mut value);
        value[0]
    }

    /// The listed elements.
    pub(crate) fn at(&self, indices: &[usize]) -> Vec<f64> {
        let (mut values, mut done) = (vec![0.0; indices.len()], 0);
        for stretch in indices.chunk_by(|a, b| a + 1 == *b) {
            self.read(stretch[0], &mut values[done..][..stretch.len()]);
            done += stretch.len();
        }
        values
    }

    pub fn to_vec(&self) -> Vec<f64> {
        let mut values = vec![0.0; self.count()];
        self.read(0, &mut values);
        values
    }

    /// Maps each block of values, given the index of its first, and adds the results up in a fixed order.
    pub(crate) fn fold<T: Send + Default>(
        &self,
        of_block: impl Fn(usize, &[f64]) -> T + Sync,
        merge: impl Fn(T, T) -> T + Sync,
    ) -> T {
        let count = self.count();
        let of_task = |task: usize| {
            let mut values = [0.0; BLOCK];
            (task * TASK..count.min((task + 1) * TASK)).step_by(BLOCK).fold(T::default(), |total, start| {
                let values = &mut values[..BLOCK.min(count - start)];
                self.read(start, values);
                merge(total, of_block(start, values))
            })
        };
        threads::map(count.div_ceil(TASK), of_task).into_iter().fold(T::default(), &merge)
    }

    pub(crate) fn any(&self, test: impl Fn(f64) -> bool + Sync) -> bool {
        let in_block = |block: usize| {
            let values = &mut [0.0; BLOCK][..BLOCK.min(self.count() - block * BLOCK)];
            self.read(block * BLOCK, values);
            values.iter().any(|value| test(*value))
        };
        threads::any(self.count().div_ceil(BLOCK), TASK / BLOCK, &in_block)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}
