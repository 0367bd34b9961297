//! Blocks of elements. An arithmetic keeps several numbers per element, each in its own plane;
//! plane 0 holds the values.

use std::sync::{Mutex, PoisonError};

use crate::machine::memory::Buffer;
use crate::machine::threads;

#[derive(Debug, Default)]
pub(crate) struct Block {
    data: Buffer<f64>,
    capacity: usize,
    planes: usize,
    len: usize,
}

/// A stretch of a block.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    data: &'a [f64],
    stride: usize,
    pub planes: usize,
    pub len: usize,
}

impl<'a> Span<'a> {
    #[inline(always)]
    pub fn plane(self, plane: usize) -> &'a [f64] {
        &self.data[plane * self.stride..][..self.len]
    }

    #[inline(always)]
    pub fn values(self) -> &'a [f64] {
        self.plane(0)
    }

    #[inline(always)]
    pub fn slice(self, start: usize, len: usize) -> Self {
        Self { data: &self.data[start..], len, ..self }
    }

    /// Without its later planes.
    #[inline(always)]
    pub fn first_planes(self, planes: usize) -> Self {
        Self { planes, ..self }
    }
}

impl Block {
    /// All zeros, and full.
    pub fn new(planes: usize, len: usize) -> Self {
        Self { data: Buffer::zeroed(planes * len), capacity: len, planes, len }
    }

    /// For a caller that writes every element of every plane.
    pub fn to_overwrite(planes: usize, len: usize) -> Self {
        Self { data: Buffer::to_overwrite(planes * len), capacity: len, planes, len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Sets the length, within the capacity that the block was made with.
    pub fn resize(&mut self, len: usize) {
        assert!(len <= self.capacity);
        self.len = len;
    }

    /// Sets the length, growing the block if need be; its contents are then unspecified.
    pub fn reserve(&mut self, planes: usize, len: usize) {
        if len > self.capacity {
            *self = Self::to_overwrite(planes, len);
        }
        self.len = len;
    }

    pub fn span(&self) -> Span<'_> {
        Span { data: &self.data, stride: self.capacity, planes: self.planes, len: self.len }
    }

    #[inline(always)]
    pub fn plane_mut(&mut self, plane: usize) -> &mut [f64] {
        &mut self.data[plane * self.capacity..][..self.len]
    }

    pub fn planes_mut(&mut self) -> impl Iterator<Item = &mut [f64]> {
        let len = self.len;
        self.data.chunks_mut(self.capacity.max(1)).map(move |plane| &mut plane[..len])
    }

    pub fn write(&mut self, at: usize, source: Span) {
        for plane in 0..self.planes {
            self.plane_mut(plane)[at..][..source.len].copy_from_slice(source.plane(plane));
        }
    }

    /// Becomes the transpose of a row-major matrix with `columns` columns.
    pub fn transpose_from(&mut self, source: Span, columns: usize) {
        const BAND: usize = 8;
        self.resize(source.len);
        let rows = source.len / columns;
        for (plane, to) in self.planes_mut().enumerate() {
            let from = source.plane(plane);
            // A few rows at a time, which stay in the cache while their columns are taken.
            for (band, from) in from.chunks(BAND * columns).enumerate() {
                let lines = to.chunks_exact_mut(rows).map(|to| &mut to[band * BAND..]).enumerate();
                if from.len() == BAND * columns {
                    let from: [&[f64]; BAND] = std::array::from_fn(|row| &from[row * columns..][..columns]);
                    lines.for_each(|(column, to)| to[..BAND].copy_from_slice(&from.map(|row| row[column])));
                } else {
                    for (column, to) in lines {
                        to.iter_mut().zip(from[column..].iter().step_by(columns)).for_each(|(to, from)| *to = *from);
                    }
                }
            }
        }
    }

    /// Fills a new block in parallel. `fill` gets a worker's state, the first index of a chunk, and
    /// that chunk of each plane, which holds zeros.
    pub fn from_chunks<S>(
        planes: usize,
        len: usize,
        chunk: usize,
        start: impl Fn() -> S + Sync + Send,
        fill: impl Fn(&mut S, usize, &mut [&mut [f64]]) + Sync + Send,
    ) -> Self {
        let firsts: Vec<usize> = (0..len).step_by(chunk.max(1)).collect();
        Self::from_stretches(planes, len, &firsts, start, fill)
    }

    /// The same for chunks that begin at `firsts`.
    pub fn from_stretches<S>(
        planes: usize,
        len: usize,
        firsts: &[usize],
        start: impl Fn() -> S + Sync + Send,
        fill: impl Fn(&mut S, usize, &mut [&mut [f64]]) + Sync + Send,
    ) -> Self {
        let mut block = Self::to_overwrite(planes, len);
        let chunks = block.cut_at(firsts);
        threads::for_each_init(chunks.len(), start, |state, nth| {
            let mut planes = chunks[nth].lock().unwrap_or_else(PoisonError::into_inner);
            planes.iter_mut().for_each(|plane| plane.fill(0.0));
            fill(state, firsts[nth], &mut planes)
        });
        drop(chunks);
        block
    }

    /// Each chunk of every plane, for the one thread that fills it.
    fn cut_at(&mut self, firsts: &[usize]) -> Vec<Mutex<Vec<&mut [f64]>>> {
        let mut chunks: Vec<Vec<&mut [f64]>> = firsts.iter().map(|_| Vec::new()).collect();
        for mut plane in self.planes_mut() {
            for (chunk, &first) in chunks.iter_mut().zip(firsts).rev() {
                chunk.extend(plane.split_off_mut(first..));
            }
        }
        chunks.into_iter().map(Mutex::new).collect()
    }
}

/// Copies a span into a chunk of planes.
pub(crate) fn write_chunk(chunk: &mut [&mut [f64]], at: usize, source: Span) {
    for (plane, to) in chunk.iter_mut().enumerate() {
        to[at..][..source.len].copy_from_slice(source.plane(plane));
    }
}
