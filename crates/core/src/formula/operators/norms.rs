//! Statistics, normalisation, softmax and p-norms. Reduced axes are kept, with size 1.

use crate::formula::{Builder, Fold, Id, Map};
use crate::{Result, ensure};

/// Above this, and below zero, powers may overflow even f64, and are taken of ratios.
const LARGEST_PLAIN_POWER: f64 = 8.0;

impl Builder {
    fn count_over(&self, x: Id, axes: &[usize]) -> Result<f64> {
        let shape = self.shape_with_axes(x, axes)?;
        Ok(axes.iter().map(|&axis| shape[axis] as f64).product())
    }

    pub fn mean(&self, x: Id, axes: &[usize]) -> Result<Id> {
        self.div(self.sum(x, axes)?, self.count_over(x, axes)?)
    }

    /// Mean and variance, by two passes.
    pub fn moments(&self, x: Id, axes: &[usize], correction: f64) -> Result<(Id, Id)> {
        let mean = self.label(self.mean(x, axes)?, "mean");
        let squares = self.sum(self.unary(Map::Square, self.sub(x, mean)?)?, axes)?;
        let variance = self.div(squares, (self.count_over(x, axes)? - correction).max(0.0))?;
        Ok((mean, self.label(variance, "variance")))
    }

    pub fn rstd(&self, variance: Id, eps: f64) -> Result<Id> {
        Ok(self.label(self.unary(Map::Rsqrt, self.add(variance, eps)?)?, "rstd"))
    }

    /// `(x - mean) * rstd * weight + bias`, all broadcast.
    pub fn normalize(&self, x: Id, mean: Id, rstd: Id, weight: Option<Id>, bias: Option<Id>) -> Result<Id> {
        // A stored mean counts as rounded: kernels fold it into a shift, which costs that much.
        let stored = !self.node(self.behind_views(mean)).rounds();
        let mean = if stored { self.unary(Map::Cast, mean)? } else { mean };
        let normalised = self.label(self.mul(self.sub(x, mean)?, rstd)?, "normalised");
        let scaled = weight.map_or(Ok(normalised), |weight| self.mul(normalised, weight))?;
        bias.map_or(Ok(scaled), |bias| self.add(scaled, bias))
    }

    fn behind_views(&self, id: Id) -> Id {
        let node = self.node(id);
        if matches!(node.op, crate::formula::Op::View(_)) { self.behind_views(node.args[0]) } else { id }
    }

    /// Gradients of x, weight and bias, for statistics over `axes` (none: they are constants) and
    /// parameters that are shared along `shared`.
    pub fn normalize_backward(
        &self,
        grad: Id,
        [x, mean, rstd]: [Id; 3],
        weight: Option<Id>,
        axes: &[usize],
        shared: &[usize],
    ) -> Result<[Id; 3]> {
        let normalised = self.normalize(x, mean, rstd, None, None)?;
        let mut inner = weight.map_or(Ok(grad), |weight| self.mul(grad, weight))?;
        if !axes.is_empty() {
            let along = self.mul(normalised, self.mean(self.mul(inner, normalised)?, axes)?)?;
            inner = self.sub(self.sub(inner, self.mean(inner, axes)?)?, along)?;
        }
        Ok([self.mul(inner, rstd)?, self.sum(self.mul(grad, normalised)?, shared)?, self.sum(grad, shared)?])
    }

    /// `x` as `[batch, group, channel in group, space]`, and the shape that parameters take beside it.
    fn grouped(&self, x: Id, groups: usize) -> Result<(Id, [usize; 3])> {
        let shape = self.shape(x);
        ensure!(shape.len() >= 2, "group_norm needs a batch and a channel axis, but x has shape {shape:?}");
        ensure!(groups > 0 && shape[1].is_multiple_of(groups), "{groups} groups do not divide {} channels", shape[1]);
        let members = shape[1] / groups;
        Ok((self.reshape(x, &[shape[0], groups, members, shape[2..].iter().product()])?, [groups, members, 1]))
    }

    /// The result, mean and rstd.
    pub fn group_norm(&self, x: Id, groups: usize, weight: Option<Id>, bias: Option<Id>, eps: f64) -> Result<[Id; 3]> {
        let (rows, per_channel) = self.grouped(x, groups)?;
        let (mean, variance) = self.moments(rows, &[2, 3], 0.0)?;
        let rstd = self.rstd(variance, eps)?;
        let [weight, bias] = [weight, bias].map(|id| id.map(|id| self.reshape(id, &per_channel)).transpose());
        Ok([self.reshape(self.normalize(rows, mean, rstd, weight?, bias?)?, &self.shape(x))?, mean, rstd])
    }

    /// Gradients of x, weight and bias.
    pub fn group_norm_backward(
        &self,
        grad: Id,
        [x, mean, rstd]: [Id; 3],
        groups: usize,
        weight: Option<Id>,
    ) -> Result<[Id; 3]> {
        let (rows, per_channel) = self.grouped(x, groups)?;
        let shape = self.shape(x);
        let per_group = |id| self.reshape(id, &[shape[0], groups, 1, 1]);
        let weight = weight.map(|id| self.reshape(id, &per_channel)).transpose()?;
        let saved = [rows, per_group(mean)?, per_group(rstd)?];
        let [dx, dw, db] = self.normalize_backward(self.grouped(grad, groups)?.0, saved, weight, &[2, 3], &[0, 3])?;
        Ok([self.reshape(dx, &shape)?, self.reshape(dw, &shape[1..2])?, self.reshape(db, &shape[1..2])?])
    }

    /// Softmax, or its logarithm.
    pub fn softmax(&self, x: Id, axis: usize, log: bool) -> Result<Id> {
        let shifted = self.sub(x, self.label(self.reduce(Fold::Max, x, &[axis])?, "max"))?;
        let exponentials = self.unary(Map::Exp, shifted)?;
        let total = self.label(self.sum(exponentials, &[axis])?, "denominator");
        if log { self.sub(shifted, self.unary(Map::Log, total)?) } else { self.div(exponentials, total) }
    }

    pub fn p_norm(&self, x: Id, p: f64, axes: &[usize]) -> Result<Id> {
        ensure!(!p.is_nan(), "p_norm: p is NaN");
        let size = self.unary(Map::Abs, x)?;
        let extreme = || self.reduce(if p > 0.0 { Fold::Max } else { Fold::Min }, size, axes);
        let root_of_powers = |base| self.power(self.sum(self.power(base, p)?, axes)?, 1.0 / p);
        let norm = match p {
            0.0 => self.unary(Map::Abs, self.sum(self.sub(1.0, self.equal(x, 0.0)?)?, axes)?)?,
            2.0 => root_of_powers(x)?,
            _ if p.is_infinite() => extreme()?,
            _ if (0.0..=LARGEST_PLAIN_POWER).contains(&p) => root_of_powers(size)?,
            _ => {
                let usable = self.mul(self.less(0.0, extreme()?)?, self.less(extreme()?, f64::INFINITY)?)?;
                let scale = self.choose(usable, extreme()?, 1.0)?;
                self.mul(scale, root_of_powers(self.div(size, scale)?)?)?
            }
        };
        Ok(self.label(norm, "norm"))
    }

    pub fn p_norm_backward(&self, grad: Id, x: Id, norm: Id, p: f64, axes: &[usize]) -> Result<Id> {
        let (sign, size) = (self.unary(Map::Sign, x)?, self.unary(Map::Abs, x)?);
        let unless_zero = |id, value| self.choose(self.equal(id, 0.0)?, 0.0, value);
        match p {
            0.0 => self.constant(0.0, &self.shape(x), false),
            1.0 => self.mul(sign, grad),
            2.0 => self.mul(unless_zero(norm, self.div(x, norm)?)?, grad),
            _ if p.is_infinite() => {
                let tied = self.map(Map::Max, &[self.equal(size, norm)?.into(), self.unary(Map::IsNan, x)?.into()])?;
                self.mul(sign, self.mul(self.div(grad, self.sum(tied, axes)?)?, tied)?)
            }
            // As in PyTorch, a zero is masked before the product, so a norm of NaN reaches its gradient too.
            _ => {
                let (base, scale) = match (0.0..=LARGEST_PLAIN_POWER).contains(&p) {
                    true => (size, self.div(grad, self.power(norm, p - 1.0)?)?),
                    false => (self.div(size, norm)?, self.choose(self.unary(Map::IsNan, norm)?, norm, grad)?),
                };
                unless_zero(norm, self.mul(self.mul(sign, unless_zero(x, self.power(base, p - 1.0)?)?)?, scale)?)
            }
        }
    }
}
