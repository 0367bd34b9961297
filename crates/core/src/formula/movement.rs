//! Builder methods that only move data.

use super::{Builder, Id, Op, Segment};
use crate::tensor::layout::{Layout, Run};
use crate::tensor::{checked_count, row_major_strides};
use crate::{Result, ensure};

impl Builder {
    /// Reads the row-major elements of `x` through strides.
    pub fn strided(&self, x: Id, shape: &[usize], strides: &[isize], offset: usize) -> Result<Id> {
        ensure!(shape.len() == strides.len() && checked_count(shape).is_some(), "bad view {shape:?}, {strides:?}");
        let (source, layout) = (self.node(x), Layout::new(shape, strides, offset));
        ensure!(layout.fits(shape.iter().product(), source.count()), "a view reaches outside shape {:?}", source.shape);
        if layout.is_identity() && shape == source.shape {
            return Ok(x);
        }
        if let Some(value) = source.constant().or(shape.contains(&0).then_some(0.0)) {
            return self.constant(value, shape, source.integer);
        }
        if let Op::View(inner) = &source.op
            && let Some(both) = inner.after(&layout)
        {
            let origin = source.args[0];
            let undone = both.is_identity() && self.shape(origin) == shape;
            return if undone { Ok(origin) } else { self.derive(Op::View(both), &[origin], shape, &[x]) };
        }
        self.derive(Op::View(layout), &[x], shape, &[x])
    }

    pub fn reshape(&self, x: Id, shape: &[usize]) -> Result<Id> {
        let from = self.shape(x);
        ensure!(checked_count(shape) == Some(from.iter().product()), "cannot reshape {from:?} to {shape:?}");
        self.strided(x, shape, &row_major_strides(shape), 0)
    }

    pub fn permute(&self, x: Id, order: &[usize]) -> Result<Id> {
        let from = self.shape(x);
        let is_permutation = order.len() == from.len() && (0..from.len()).all(|axis| order.contains(&axis));
        ensure!(is_permutation, "{order:?} is no order for the axes of shape {from:?}");
        let spans = row_major_strides(&from);
        let (shape, strides): (Vec<_>, Vec<_>) = order.iter().map(|&axis| (from[axis], spans[axis])).unzip();
        self.strided(x, &shape, &strides, 0)
    }

    pub fn swap_axes(&self, x: Id, first: usize, second: usize) -> Result<Id> {
        let mut order: Vec<usize> = (0..self.shape_with_axes(x, &[first, second])?.len()).collect();
        order.swap(first, second);
        self.permute(x, &order)
    }

    pub fn expand(&self, x: Id, shape: &[usize]) -> Result<Id> {
        let from = self.shape(x);
        ensure!(super::builder::broadcast_shapes(&from, shape)? == shape, "cannot expand {from:?} to {shape:?}");
        let own = row_major_strides(&from).into_iter().zip(&from).map(|(span, &size)| if size == 1 { 0 } else { span });
        let strides: Vec<isize> = std::iter::repeat_n(0, shape.len() - from.len()).chain(own).collect();
        self.strided(x, shape, &strides, 0)
    }

    /// `len` positions along an axis, from `start` in steps of `step`.
    pub fn slice(&self, x: Id, axis: usize, start: usize, step: isize, len: usize) -> Result<Id> {
        let mut strides = row_major_strides(&self.shape_with(x, axis)?);
        let offset = start * strides[axis] as usize;
        strides[axis] *= step;
        self.strided(x, &self.resized(x, axis, len)?, &strides, offset)
    }

    pub fn concat(&self, parts: &[Id], axis: usize) -> Result<Id> {
        let whole = |(part, &id)| Ok((part, Run::range(0, self.shape_with(id, axis)?[axis])));
        self.splice(parts, axis, parts.iter().enumerate().map(whole).collect::<Result<Vec<_>>>()?)
    }

    /// Fixed positions along an axis, with `fill` where there is none.
    pub fn take(
        &self,
        x: Id,
        axis: usize,
        positions: impl IntoIterator<Item = Option<usize>>,
        fill: f64,
    ) -> Result<Id> {
        let filler = self.constant(fill, &self.resized(x, axis, 1)?, self.is_integer(x))?;
        let piece = |position: Option<usize>| (usize::from(position.is_none()), Run::range(position.unwrap_or(0), 1));
        self.splice(&[x, filler], axis, positions.into_iter().map(piece))
    }

    fn splice(&self, parts: &[Id], axis: usize, pieces: impl IntoIterator<Item = (usize, Run)>) -> Result<Id> {
        ensure!(!parts.is_empty(), "nothing to concatenate");
        let (mut segments, mut size) = (Vec::<Segment>::new(), 0);
        for (part, run) in pieces.into_iter().filter(|piece| piece.1.len > 0) {
            if !segments.last_mut().is_some_and(|last| last.part == part && last.run.absorb(run)) {
                segments.push(Segment { at: size, part, run });
            }
            size += run.len;
        }
        if let [Segment { part, run, .. }] = segments[..] {
            return self.slice(parts[part], axis, run.start, run.step, run.len);
        }
        self.derive(Op::Splice { axis, segments: segments.into() }, parts, &self.resized(parts[0], axis, size)?, parts)
    }
}
