//! Cuts a dense block into tiles for the cache and for the threads.
//!
//! Work is halved by size alone, and halves are merged pairwise. So the order of every sum is fixed,
//! whatever the number of threads, and no chain of additions is much longer than `CHAIN`.

use super::format::Format;
use super::threads;

pub(super) const CHAIN: usize = 32;
/// The most rows whose columns are summed in one tile.
const ROWS: usize = 128;
/// The most columns whose totals and parameters stay in cache together.
const COLUMNS: usize = 4096;
/// The bytes of input that one task works on: it stays in the L2 cache between passes.
const TASK_BYTES: usize = 128 << 10;

/// How many independent units of `elements` each make up one task.
pub(super) fn units_per_task<F: Format>(elements: usize) -> usize {
    (TASK_BYTES / size_of::<F::Stored>() / elements).max(1)
}

/// A dense array of shape `[outer, len, inner]`. A *cell* is the `len` elements that share the other two indices.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
}

impl Block {
    pub fn cells(self) -> usize {
        self.outer * self.inner
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Join {
    Sum,
    /// The maximum, or NaN if any value is.
    Largest,
}

impl Join {
    pub const fn is_sum(self) -> bool {
        matches!(self, Self::Sum)
    }

    #[inline(always)]
    pub fn numbers(self, total: f64, value: f64) -> f64 {
        match self {
            Self::Sum => total + value,
            Self::Largest if total < value || value.is_nan() => value,
            Self::Largest => total,
        }
    }

    #[inline(always)]
    pub fn identity(self) -> f64 {
        if self == Self::Sum { 0.0 } else { f64::NEG_INFINITY }
    }

    #[inline(always)]
    fn accumulate(self, totals: &mut [f64], values: &[f64]) {
        let pairs = totals.iter_mut().zip(values);
        match self {
            Self::Sum => pairs.for_each(|(total, value)| *total += value),
            Self::Largest => pairs.for_each(|(total, value)| *total = self.numbers(*total, *value)),
        }
    }

    /// Joins `values`, which have the shape of `block`, over its `len`.
    pub fn collapse<const K: usize>(self, block: Block, values: &[[f64; K]]) -> Vec<[f64; K]> {
        let mut totals = vec![[self.identity(); K]; block.cells()];
        for (totals, rows) in totals.chunks_mut(block.inner).zip(values.chunks(block.len * block.inner)) {
            self.pairwise(totals, rows, block.len);
        }
        totals
    }

    /// The sum of a function of `values`, in chains and halves like every other.
    #[inline]
    pub fn sum_of<T, const K: usize>(values: &[T], of: impl Fn(usize, &T) -> [f64; K]) -> [f64; K] {
        let chain = |(index, chain): (usize, &[T])| {
            chain.iter().zip(index * CHAIN..).fold([0.0; K], |total, (value, at)| {
                let value = of(at, value);
                std::array::from_fn(|k| total[k] + value[k])
            })
        };
        if values.len() <= CHAIN {
            return chain((0, values));
        }
        let chains: Vec<_> = values.chunks(CHAIN).enumerate().map(chain).collect();
        Self::Sum.collapse(Block { outer: 1, len: chains.len(), inner: 1 }, &chains)[0]
    }

    fn pairwise<const K: usize>(self, totals: &mut [[f64; K]], rows: &[[f64; K]], count: usize) {
        if count > CHAIN {
            let (first, second) = rows.split_at(count / 2 * totals.len());
            let mut others = vec![[self.identity(); K]; totals.len()];
            self.pairwise(totals, first, count / 2);
            self.pairwise(&mut others, second, count - count / 2);
            self.accumulate(totals.as_flattened_mut(), others.as_flattened());
        } else if let [total] = totals {
            rows.iter().for_each(|values| self.accumulate(total, values));
        } else {
            rows.chunks(totals.len()).for_each(|row| self.accumulate(totals.as_flattened_mut(), row.as_flattened()));
        }
    }
}

/// A part of a block. It is cut in `len` only once `outer` is 1, and likewise in `inner`.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub shape: Block,
    /// The `inner` of the whole block.
    pub pitch: usize,
    pub first_element: usize,
    pub first_cell: usize,
    element_bytes: usize,
}

impl Tile {
    pub fn whole<F: Format>(shape: Block) -> Self {
        Self { shape, pitch: shape.inner, first_element: 0, first_cell: 0, element_bytes: size_of::<F::Stored>() }
    }

    fn elements(self) -> usize {
        self.shape.cells() * self.shape.len
    }

    fn is_large(self) -> bool {
        self.elements() * self.element_bytes > TASK_BYTES
    }

    /// How often to halve the tile, so that each thread gets several tasks.
    fn sharing_depth(self) -> u32 {
        match self.is_large().then(threads::available) {
            None | Some(1) => 0,
            Some(threads) => (16 * threads).ilog2(),
        }
    }

    /// The two halves along the axis that `size` picks. One step along it passes `elements` and `cells`.
    fn halve(self, size: fn(&mut Block) -> &mut usize, elements: usize, cells: usize) -> [Self; 2] {
        let (mut first, mut second) = (self, self);
        *size(&mut first.shape) /= 2;
        let steps = *size(&mut first.shape);
        *size(&mut second.shape) -= steps;
        second.first_element += steps * elements;
        second.first_cell += steps * cells;
        [first, second]
    }

    fn halve_outer(self) -> [Self; 2] {
        self.halve(|shape| &mut shape.outer, self.shape.len * self.pitch, self.pitch)
    }

    fn halve_len(self) -> [Self; 2] {
        self.halve(|shape| &mut shape.len, self.pitch, 0)
    }

    fn halve_inner(self) -> [Self; 2] {
        self.halve(|shape| &mut shape.inner, 1, 1)
    }

    /// The halves of a reduction, or `None` if the tile is small enough.
    fn reduction_halves(self) -> Option<[Self; 2]> {
        let Block { outer, len, inner } = self.shape;
        let too_long = if self.pitch == 1 { self.is_large() } else { len > ROWS };
        if outer > 1 {
            (too_long || self.is_large()).then(|| self.halve_outer())
        } else if inner > COLUMNS {
            Some(self.halve_inner())
        } else {
            too_long.then(|| self.halve_len())
        }
    }

    /// The halves of a map, each consecutive in memory.
    fn map_halves(self) -> Option<[Self; 2]> {
        self.is_large().then(|| match self.shape {
            Block { outer: 2.., .. } => self.halve_outer(),
            Block { len: 2.., .. } => self.halve_len(),
            _ => self.halve_inner(),
        })
    }

    fn pieces(self, halves: fn(Self) -> Option<[Self; 2]>, depth: u32) -> Vec<Self> {
        match halves(self) {
            Some(both) if depth > 0 => both.map(|half| half.pieces(halves, depth - 1)).concat(),
            _ => vec![self],
        }
    }

    /// Fills `totals`, which has the same number of values for each cell, from what `leaf` gives for small tiles.
    pub fn reduce(self, join: Join, totals: &mut [f64], leaf: &(dyn Fn(Tile, &mut [f64]) + Sync)) {
        let depth = self.sharing_depth();
        if depth == 0 {
            return self.descend(u32::MAX, join, totals, &mut |tile, totals| leaf(tile, totals));
        }
        // The threads work out the subtrees, and then the top of the same tree is walked over their results.
        let (pieces, per_cell) = (self.pieces(Self::reduction_halves, depth), totals.len() / self.shape.cells());
        let mut results: Vec<_> = pieces.iter().map(|piece| vec![0.0; per_cell * piece.shape.cells()]).collect();
        threads::for_each(results.iter_mut().map(Vec::as_mut_slice), &|index, totals| {
            pieces[index].descend(u32::MAX, join, totals, &mut |tile, totals| leaf(tile, totals));
        });
        let mut results = results.into_iter();
        self.descend(depth, join, totals, &mut |_, totals| {
            totals.copy_from_slice(&results.next().expect("one for each piece"))
        });
    }

    fn descend(self, depth: u32, join: Join, totals: &mut [f64], leaf: &mut dyn FnMut(Tile, &mut [f64])) {
        let Some([first, second]) = self.reduction_halves().filter(|_| depth > 0) else { return leaf(self, totals) };
        if first.first_cell == second.first_cell {
            let mut others = vec![0.0; totals.len()];
            first.descend(depth - 1, join, totals, leaf);
            second.descend(depth - 1, join, &mut others, leaf);
            join.accumulate(totals, &others);
        } else {
            let (first_totals, second_totals) =
                totals.split_at_mut(totals.len() / self.shape.cells() * first.shape.cells());
            first.descend(depth - 1, join, first_totals, leaf);
            second.descend(depth - 1, join, second_totals, leaf);
        }
    }

    /// Calls `leaf` with tiles that cover this one, and the part of `out` that belongs to each.
    pub fn map<T: Send>(self, mut out: &mut [T], leaf: &(dyn Fn(Tile, &mut [T]) + Sync)) {
        let pieces = self.pieces(Self::map_halves, self.sharing_depth());
        let outs = pieces.iter().map(|piece| out.split_off_mut(..piece.elements()).expect("the pieces cover the tile"));
        threads::for_each(outs, &|index, out| leaf(pieces[index], out));
    }
}
