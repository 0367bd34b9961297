//! Strided layouts, and how they carry runs of indices.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The indices `start, start + step, ...`, `len` of them. The unit in which elements are addressed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Run {
    pub start: usize,
    pub step: isize,
    pub len: usize,
}

impl Run {
    pub fn range(start: usize, len: usize) -> Self {
        Self { start, step: 1, len }
    }

    #[inline(always)]
    pub fn at(self, position: usize) -> usize {
        self.start.wrapping_add_signed(self.step.wrapping_mul(position as isize))
    }

    pub fn indices(self) -> impl Iterator<Item = usize> {
        (0..self.len).map(move |position| self.at(position))
    }

    /// Drops the first `count` indices.
    pub fn skip(self, count: usize) -> Self {
        Self { start: self.at(count), step: self.step, len: self.len - count }
    }

    /// Extends this run by the next one if together they are a run.
    #[inline]
    pub fn absorb(&mut self, next: Run) -> bool {
        let step = if self.len == 1 { next.start.wrapping_sub(self.start) as isize } else { self.step };
        let joined = Run { start: self.start, step, len: self.len + next.len };
        let fits = joined.at(self.len) == next.start && (next.len == 1 || next.step == step);
        if fits {
            *self = joined;
        }
        fits
    }
}

/// Appends a run, merged with the last one where possible.
#[inline]
pub fn push_run(runs: &mut Vec<Run>, run: Run) {
    if !runs.last_mut().is_some_and(|last| last.absorb(run)) {
        runs.push(run);
    }
}

/// How many times `step` can be added to `position` before it leaves `0..size`, plus one.
#[inline]
pub fn steps_within(position: usize, step: isize, size: usize) -> usize {
    match step {
        0 => usize::MAX,
        1 => size - position,
        2.. => (size - position).div_ceil(step as usize),
        _ => position / step.unsigned_abs() + 1,
    }
}

/// An index along an axis, counted from the end if negative.
#[inline]
pub(crate) fn wrapped(index: f64, size: usize) -> Option<usize> {
    let index = if index < 0.0 { index + size as f64 } else { index };
    (index >= 0.0 && index < size as f64).then_some(index as usize)
}

pub fn row_major_strides(shape: &[usize]) -> Vec<isize> {
    let mut strides = vec![1isize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].wrapping_mul(shape[axis].max(1) as isize);
    }
    strides
}

/// The coordinates of a row-major index.
pub fn coordinates(mut index: usize, shape: &[usize]) -> Vec<usize> {
    let mut at = vec![0; shape.len()];
    for (coordinate, &size) in at.iter_mut().zip(shape).rev() {
        (*coordinate, index) = (index % size.max(1), index / size.max(1));
    }
    at
}

/// The number of elements of a shape, unless it overflows.
pub fn checked_count(shape: &[usize]) -> Option<usize> {
    let bound = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)))?;
    (bound < 1 << 59).then(|| shape.iter().product())
}

/// A map from row-major indices to positions, with as few axes as will do.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    /// Size and stride of each axis, innermost first. There is always one.
    axes: Vec<(usize, isize)>,
    offset: usize,
}

impl Layout {
    pub fn new(shape: &[usize], strides: &[isize], offset: usize) -> Self {
        if shape.contains(&0) {
            return Self { axes: vec![(0, 1)], offset: 0 };
        }
        let mut axes: Vec<(usize, isize)> = Vec::new();
        for (&size, &stride) in shape.iter().zip(strides).rev().filter(|(size, _)| **size != 1) {
            match axes.last_mut() {
                Some(inner) if inner.1.checked_mul(inner.0 as isize) == Some(stride) => inner.0 *= size,
                _ => axes.push((size, stride)),
            }
        }
        if axes.is_empty() {
            axes.push((1, 1));
        }
        Self { axes, offset }
    }

    /// Size and stride of each axis, innermost first.
    pub fn axes(&self) -> &[(usize, isize)] {
        &self.axes
    }

    /// Whether every index maps to itself.
    pub fn is_identity(&self) -> bool {
        self.offset == 0 && matches!(self.axes[..], [(_, 1)])
    }

    /// Whether this maps exactly the indices `0..count`, all into `0..limit`.
    pub fn fits(&self, count: usize, limit: usize) -> bool {
        let sizes: Vec<usize> = self.axes.iter().map(|axis| axis.0).collect();
        if sizes.is_empty() || checked_count(&sizes) != Some(count) {
            return false;
        }
        let reaches = || self.axes.iter().map(|&(size, stride)| (size as i128 - 1) * stride as i128);
        let lowest = self.offset as i128 + reaches().filter(|reach| *reach < 0).sum::<i128>();
        let highest = self.offset as i128 + reaches().filter(|reach| *reach > 0).sum::<i128>();
        count == 0 || (lowest >= 0 && highest < limit as i128)
    }

    /// The smallest box that holds a stretch of indices, which must not be empty: its first index, and the size and
    /// the stride of each axis, outermost first.
    pub fn covering(&self, indices: &Range<usize>) -> (usize, Vec<(usize, isize)>) {
        let (mut start, mut span, mut axes) = (0, 1, Vec::new());
        for (([from, to], stride), &(size, _)) in self.sides(indices).zip(&self.axes) {
            (start, span) = (start + from * span, span * size);
            axes.insert(0, (to - from + 1, stride));
        }
        (start, axes)
    }

    /// That box's first and last coordinate on each axis, innermost first, and the axis's stride.
    fn sides(&self, indices: &Range<usize>) -> impl Iterator<Item = ([usize; 2], isize)> {
        let (mut first, mut last) = (indices.start, indices.end - 1);
        self.axes.iter().map(move |&(size, stride)| {
            let along = if first / size == last / size { [first % size, last % size] } else { [0, size - 1] };
            (first, last) = (first / size, last / size);
            (along, stride)
        })
    }

    /// A stretch that holds the positions of that box.
    pub fn hull(&self, indices: &Range<usize>) -> Range<usize> {
        let (mut lowest, mut highest) = (self.offset as isize, self.offset as isize);
        for (along, stride) in self.sides(indices) {
            let [from, to] = along.map(|coordinate| coordinate as isize * stride);
            (lowest, highest) = (lowest + from.min(to), highest + from.max(to));
        }
        lowest as usize..highest as usize + 1
    }

    #[inline]
    pub fn position(&self, mut index: usize) -> usize {
        let mut position = self.offset;
        for &(size, stride) in &self.axes {
            position = position.wrapping_add_signed((index % size) as isize * stride);
            index /= size;
        }
        position
    }

    /// Emits the positions of a run of indices, in order.
    #[inline]
    pub fn carry(&self, mut run: Run, mut emit: impl FnMut(Run)) {
        if let [(_, stride)] = self.axes[..] {
            let start = self.offset.wrapping_add_signed(run.start as isize * stride);
            return emit(Run { start, step: run.step.wrapping_mul(stride), len: run.len });
        }
        if let (1, [(size, stride), (rows, pitch), ..]) = (run.step, &self.axes[..]) {
            // From one row to the next, no division is needed.
            while run.len > 0 {
                let (mut column, first_row) = (run.start % size, run.start / size % rows);
                let mut start = self.position(run.start - column);
                for _ in first_row..*rows {
                    let len = run.len.min(size - column);
                    emit(Run { start: start.wrapping_add_signed(column as isize * stride), step: *stride, len });
                    (run, column, start) = (run.skip(len), 0, start.wrapping_add_signed(*pitch));
                    if run.len == 0 {
                        break;
                    }
                }
            }
            return;
        }
        // The run moves along the outermost axis whose span divides its step, until that axis wraps.
        let (mut axis, mut span) = (0, 1);
        while axis + 1 < self.axes.len() && run.step.unsigned_abs().is_multiple_of(span * self.axes[axis].0) {
            span *= self.axes[axis].0;
            axis += 1;
        }
        let ((size, stride), step) = (self.axes[axis], run.step / span as isize);
        while run.len > 0 {
            let len = run.len.min(steps_within(run.start / span % size, step, size));
            emit(Run { start: self.position(run.start), step: step.wrapping_mul(stride), len });
            run = run.skip(len);
        }
    }

    /// The one layout that applies `outer` and then this, if there is one: no axis of `outer` may
    /// carry from one of this layout's axes into the next.
    pub fn after(&self, outer: &Layout) -> Option<Layout> {
        if let [(_, stride)] = self.axes[..] {
            let (shape, strides): (Vec<_>, Vec<_>) = outer.axes.iter().rev().map(|&(n, s)| (n, s * stride)).unzip();
            return Some(Self::new(&shape, &strides, self.offset.wrapping_add_signed(outer.offset as isize * stride)));
        }
        let sizes: Vec<usize> = self.axes.iter().rev().map(|axis| axis.0).collect();
        let spans = row_major_strides(&sizes);
        let mut reach = coordinates(outer.offset, &sizes);
        let (mut shape, mut strides) = (Vec::new(), Vec::new());
        for &(mut size, mut stride) in &outer.axes {
            while size > 1 {
                let axis = (0..sizes.len()).find(|&axis| stride % spans[axis] == 0)?;
                let step = usize::try_from(stride / spans[axis]).ok()?;
                // An outer axis that covers a whole inner axis several times splits in two.
                let whole = if step > 0 && sizes[axis].is_multiple_of(step) { sizes[axis] / step } else { size };
                let taken = if whole > 1 && size.is_multiple_of(whole) { whole } else { size };
                reach[axis] += (taken - 1) * step;
                shape.insert(0, taken);
                strides.insert(0, step as isize * self.axes[sizes.len() - 1 - axis].1);
                (size, stride) = (size / taken, stride * taken as isize);
            }
        }
        let no_carry = reach.iter().zip(&sizes).all(|(reach, size)| reach < size);
        no_carry.then(|| Self::new(&shape, &strides, self.position(outer.offset)))
    }
}
