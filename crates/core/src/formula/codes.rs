//! Builder methods for quantised values: rounding to a format, bit casts and tables.

use super::{Builder, Id, Map, Op};
use crate::{Cast, DType, Result, ensure};

/// A table of up to this many entries may hold the values of codes.
const LONGEST_TABLE: usize = 256;

impl Builder {
    /// Rounding to a format as part of the mathematics.
    pub fn quantize(&self, x: Id, cast: Cast) -> Result<Id> {
        let x = if self.node(x).op == Op::Map(Map::Cast) { self.node(x).args[0] } else { x };
        self.unary(Map::Quantize(cast), x)
    }

    /// An integer as `dtype` holds it.
    pub fn wrap(&self, x: Id, dtype: DType) -> Result<Id> {
        if dtype.size() == 8 || dtype == DType::Bool { Ok(x) } else { self.unary(Map::Wrap(dtype), x) }
    }

    /// The bits of a vector, read as another dtype. Of a wider element the lowest bits come first.
    pub fn reinterpret(&self, x: Id, from: DType, to: DType) -> Result<Id> {
        let (count, [old, new]) = (self.node(x).count(), [from, to].map(DType::size));
        ensure!(old < 8 && new < 8, "a view of {from} as {to} has no formula");
        ensure!((count * old).is_multiple_of(new), "{count} elements of {from} do not fill elements of {to}");
        let mut bits = from.format().map_or(Ok(x), |format| self.unary(Map::Encode(format), x))?;
        let (parts, width) = (old.max(new) / old.min(new), 8 * old.min(new));
        if parts > 1 {
            let shifts = self.mul(self.positions(&[parts])?, width as f64)?;
            bits = if old > new {
                self.map(Map::ShiftRight, &[self.reshape(bits, &[count, 1])?.into(), shifts.into()])?
            } else {
                let unsigned = self.wrap(bits, if old == 1 { DType::UInt8 } else { DType::UInt16 })?;
                let fields = self.reshape(unsigned, &[count / parts, parts])?;
                self.sum(self.map(Map::ShiftLeft, &[fields.into(), shifts.into()])?, &[1])?
            };
        }
        let bits = self.reshape(bits, &[count * old / new])?;
        to.format().map_or_else(|| self.wrap(bits, to), |format| self.unary(Map::Decode(format), bits))
    }

    /// `gather`, where the source may be a table of codes' values. A code that rounding may change by one then
    /// changes the result by the distance to a neighbouring entry, and not without bound.
    pub fn look_up(&self, source: Id, axis: usize, index: Id) -> Result<Id> {
        let size = self.shape_with(source, axis)?[axis];
        if size > LONGEST_TABLE || size != self.node(source).count() || !self.is_a_code(index) {
            return self.gather(source, axis, index);
        }
        let certain = self.unary(Map::Settled, index)?;
        let value = self.gather(source, axis, certain)?;
        let gap = |limit: Map, end: f64, step: f64| {
            let neighbour = self.map(limit, &[self.add(certain, step)?.into(), end.into()])?;
            self.unary(Map::Abs, self.sub(self.gather(source, axis, neighbour)?, value)?)
        };
        let gaps = [gap(Map::Max, 0.0, -1.0)?.into(), gap(Map::Min, size as f64 - 1.0, 1.0)?.into()];
        let slope = self.unary(Map::Settled, self.map(Map::Max, &gaps)?)?;
        self.map(Map::Doubted, &[value.into(), self.mul(slope, self.sub(index, certain)?)?.into()])
    }

    /// Whether an index is decided from floats, in a way that keeps near values on near indices.
    fn is_a_code(&self, index: Id) -> bool {
        let (mut pending, mut seen, mut meets_floats) = (vec![index], std::collections::HashSet::new(), false);
        while let Some(node) = pending.pop().map(|id| self.node(id)) {
            match node.op {
                _ if !node.integer => meets_floats = true,
                Op::Select { .. } => return false,
                _ => pending.extend(node.args.into_iter().filter(|&arg| seen.insert(arg))),
            }
        }
        meets_floats
    }
}
