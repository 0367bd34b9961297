//! The two loops that p-norm and GroupNorm are made of: a reduction and a map over a dense block.
//!
//! Work is halved by size alone, and halves are merged pairwise. So the order of every sum is fixed,
//! whatever the number of threads, and no chain of additions is much longer than `CHAIN`.

use bytemuck::Zeroable;
use fearless_simd::Simd;

use super::TASK_BYTES;
use super::format::Format;
use super::lanes::{Lanes, MAX_LANES, Real};
use super::simd::with_simd;

const CHAIN: usize = 32;
/// The rows of a strip are added up in registers before they meet the totals in memory.
const STRIP: usize = 4;
/// The most columns whose totals and parameters stay in cache together.
const COLUMNS: usize = 4096;

/// A dense array of shape `[outer, len, inner]`. A *cell* is the `len` elements that share the other two indices.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
}

/// A function from `I` elements and the `P` parameters of their cell to `K` values.
pub(super) trait Term<const I: usize, const P: usize, const K: usize>: Copy + Send + Sync {
    /// How a reduction joins the values.
    const JOIN: Join = Join::Sum;

    fn apply<S: Simd, F: Format>(self, elements: [Lanes<S, F>; I], parameters: [Lanes<S, F>; P]) -> [Lanes<S, F>; K];
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Join {
    Sum,
    /// The maximum, or NaN if any value is.
    Largest,
}

impl Join {
    #[inline(always)]
    fn identity(self) -> f64 {
        if self == Self::Sum { 0.0 } else { f64::NEG_INFINITY }
    }

    #[inline(always)]
    fn lanes<S: Simd, F: Format>(self, a: Lanes<S, F>, b: Lanes<S, F>) -> Lanes<S, F> {
        if self == Self::Sum { a + b } else { a.larger(b) }
    }

    fn accumulate(self, totals: &mut [f64], values: &[f64]) {
        for (total, &value) in totals.iter_mut().zip(values) {
            match self {
                Self::Sum => *total += value,
                Self::Largest if *total < value || value.is_nan() => *total = value,
                Self::Largest => {}
            }
        }
    }

    /// Joins `values`, which have the shape of `block`, over its `len`.
    pub fn collapse<const K: usize>(self, block: Block, values: &[[f64; K]]) -> Vec<[f64; K]> {
        let mut totals = vec![[self.identity(); K]; block.cells()];
        for (totals, rows) in totals.chunks_mut(block.inner).zip(values.chunks(block.len * block.inner)) {
            self.pairwise(totals.as_flattened_mut(), rows.as_flattened());
        }
        totals
    }

    fn pairwise(self, totals: &mut [f64], rows: &[f64]) {
        let count = rows.len() / totals.len();
        if count <= CHAIN {
            return rows.chunks(totals.len()).for_each(|row| self.accumulate(totals, row));
        }
        let (first, second) = rows.split_at(count / 2 * totals.len());
        let mut others = vec![self.identity(); totals.len()];
        self.pairwise(totals, first);
        self.pairwise(&mut others, second);
        self.accumulate(totals, &others);
    }
}

/// `P` wide parameters for each cell, stored one kind after another so that neighbouring cells load as a vector.
pub(super) struct Parameters<R, const P: usize> {
    values: Vec<R>,
    pitch: usize,
}

impl<R: Real, const P: usize> Parameters<R, P> {
    pub fn new(cells: usize, of_cell: impl IntoIterator<Item = [f64; P]>) -> Self {
        let pitch = cells + MAX_LANES;
        let mut values = vec![R::zeroed(); P * pitch];
        for (cell, parameters) in of_cell.into_iter().enumerate() {
            for (kind, parameter) in parameters.into_iter().enumerate() {
                values[kind * pitch + cell] = R::from_f64(parameter);
            }
        }
        Self { values, pitch }
    }
}

impl Block {
    pub fn cells(self) -> usize {
        self.outer * self.inner
    }

    /// Joins the values of `term` over each cell.
    pub fn reduce<F: Format, T: Term<I, P, K>, const I: usize, const P: usize, const K: usize>(
        self,
        term: T,
        inputs: [&[F::Stored]; I],
        parameters: &Parameters<F::Wide, P>,
    ) -> Vec<[f64; K]> {
        let mut totals = vec![[0.0; K]; self.cells()];
        let sweep = Sweep::<F, I, P> { inputs, parameters };
        let leaf = |tile: Tile, totals: &mut [f64]| {
            let totals = totals.as_chunks_mut().0;
            match tile.pitch {
                1 => with_simd!(simd => sweep.reduce_rows(simd, term, tile, totals)),
                _ => with_simd!(simd => sweep.reduce_columns(simd, term, tile, totals)),
            }
        };
        Tile::whole::<F>(self).reduce(T::JOIN, totals.as_flattened_mut(), &leaf);
        totals
    }

    /// Writes the value of `term` for each element.
    pub fn map<F: Format, T: Term<I, P, 1>, const I: usize, const P: usize>(
        self,
        term: T,
        inputs: [&[F::Stored]; I],
        parameters: &Parameters<F::Wide, P>,
        out: &mut [F::Stored],
    ) {
        let sweep = Sweep::<F, I, P> { inputs, parameters };
        let leaf = |tile: Tile, out: &mut [F::Stored]| with_simd!(simd => sweep.map(simd, term, tile, out));
        Tile::whole::<F>(self).map(out, &leaf);
    }
}

/// A part of a block. It is cut in `len` only once `outer` is 1, and likewise in `inner`.
#[derive(Clone, Copy)]
struct Tile {
    shape: Block,
    /// The `inner` of the whole block.
    pitch: usize,
    first_element: usize,
    first_cell: usize,
    element_bytes: usize,
}

impl Tile {
    fn whole<F: Format>(shape: Block) -> Self {
        Self { shape, pitch: shape.inner, first_element: 0, first_cell: 0, element_bytes: size_of::<F::Stored>() }
    }

    fn elements(self) -> usize {
        self.shape.cells() * self.shape.len
    }

    fn is_large(self) -> bool {
        self.elements() * self.element_bytes > TASK_BYTES
    }

    /// The two halves along the axis that `size` picks. One step along it passes `elements` and `cells`.
    fn halve(self, size: fn(&mut Block) -> &mut usize, elements: usize, cells: usize) -> (Self, Self) {
        let (mut first, mut second) = (self, self);
        *size(&mut first.shape) /= 2;
        let steps = *size(&mut first.shape);
        *size(&mut second.shape) -= steps;
        second.first_element += steps * elements;
        second.first_cell += steps * cells;
        (first, second)
    }

    fn halve_outer(self) -> (Self, Self) {
        self.halve(|shape| &mut shape.outer, self.shape.len * self.pitch, self.pitch)
    }

    fn halve_len(self) -> (Self, Self) {
        self.halve(|shape| &mut shape.len, self.pitch, 0)
    }

    fn halve_inner(self) -> (Self, Self) {
        self.halve(|shape| &mut shape.inner, 1, 1)
    }

    fn reduce(self, join: Join, totals: &mut [f64], leaf: &(dyn Fn(Tile, &mut [f64]) + Sync)) {
        let Block { outer, len, inner } = self.shape;
        let too_long = if self.pitch == 1 { self.is_large() } else { len > CHAIN * STRIP };
        let mut others = Vec::new();
        let ((first, second), (first_totals, second_totals)) = if outer > 1 && (too_long || self.is_large()) {
            (self.halve_outer(), totals.split_at_mut(totals.len() / outer * (outer / 2)))
        } else if outer == 1 && inner > COLUMNS {
            (self.halve_inner(), totals.split_at_mut(totals.len() / inner * (inner / 2)))
        } else if too_long {
            others.resize(totals.len(), 0.0);
            (self.halve_len(), (&mut *totals, &mut others[..]))
        } else {
            return leaf(self, totals);
        };
        if self.is_large() {
            rayon::join(|| first.reduce(join, first_totals, leaf), || second.reduce(join, second_totals, leaf));
        } else {
            first.reduce(join, first_totals, leaf);
            second.reduce(join, second_totals, leaf);
        }
        join.accumulate(totals, &others);
    }

    fn map<T: Send>(self, out: &mut [T], leaf: &(dyn Fn(Tile, &mut [T]) + Sync)) {
        let (first, second) = match self.shape {
            _ if !self.is_large() => return leaf(self, out),
            Block { outer: 2.., .. } => self.halve_outer(),
            Block { len: 2.., .. } => self.halve_len(),
            _ => self.halve_inner(),
        };
        let (first_out, second_out) = out.split_at_mut(first.elements());
        rayon::join(|| first.map(first_out, leaf), || second.map(second_out, leaf));
    }
}

/// The vector loops over one tile.
#[derive(Clone, Copy)]
struct Sweep<'a, F: Format, const I: usize, const P: usize> {
    inputs: [&'a [F::Stored]; I],
    parameters: &'a Parameters<F::Wide, P>,
}

#[expect(clippy::needless_range_loop, reason = "iterator closures would not inherit the target features")]
impl<F: Format, const I: usize, const P: usize> Sweep<'_, F, I, P> {
    #[inline(always)]
    fn elements<S: Simd>(self, simd: S, at: usize) -> [Lanes<S, F>; I] {
        let mut elements = [Lanes::splat(simd, F::Wide::zeroed()); I];
        for input in 0..I {
            elements[input] = Lanes::load(simd, &self.inputs[input][at..]);
        }
        elements
    }

    /// The parameters of one cell in every lane or, for columns, those of the cells from there on.
    #[inline(always)]
    fn parameters<S: Simd>(self, simd: S, cell: usize, columns: bool) -> [Lanes<S, F>; P] {
        let mut parameters = [Lanes::splat(simd, F::Wide::zeroed()); P];
        for kind in 0..P {
            let values = &self.parameters.values[kind * self.parameters.pitch + cell..];
            parameters[kind] = if columns { Lanes::load_wide(simd, values) } else { Lanes::splat(simd, values[0]) };
        }
        parameters
    }

    #[inline(always)]
    fn reduce_rows<S: Simd, T: Term<I, P, K>, const K: usize>(
        self,
        simd: S,
        term: T,
        tile: Tile,
        totals: &mut [[f64; K]],
    ) {
        let identity = Lanes::<S, F>::splat(simd, F::Wide::from_f64(T::JOIN.identity()));
        for row in 0..tile.shape.outer {
            let parameters = self.parameters(simd, tile.first_cell + row, false);
            let mut at = tile.first_element + row * tile.shape.len;
            let end = at + tile.shape.len;
            let mut total = [identity; K];
            while at < end {
                let chain_end = end.min(at + CHAIN * F::LANES);
                let mut chain = [identity; K];
                while at < chain_end {
                    let mut values = term.apply(self.elements(simd, at), parameters);
                    if end - at < F::LANES {
                        std::hint::cold_path();
                        for k in 0..K {
                            values[k] = values[k].first(end - at, identity);
                        }
                    }
                    for k in 0..K {
                        chain[k] = T::JOIN.lanes(chain[k], values[k]);
                    }
                    at += F::LANES;
                }
                for k in 0..K {
                    total[k] = T::JOIN.lanes(total[k], chain[k]);
                }
            }
            for k in 0..K {
                totals[row][k] = if T::JOIN == Join::Sum { total[k].sum() } else { total[k].largest() };
            }
        }
    }

    #[inline(always)]
    fn reduce_columns<S: Simd, T: Term<I, P, K>, const K: usize>(
        self,
        simd: S,
        term: T,
        tile: Tile,
        totals: &mut [[f64; K]],
    ) {
        let Block { outer, len, inner } = tile.shape;
        let identity = F::Wide::from_f64(T::JOIN.identity());
        let padded = inner.next_multiple_of(F::LANES);
        let mut running = vec![identity; K * padded];
        for plane in 0..outer {
            let start = tile.first_element + plane * len * tile.pitch;
            for strip in (0..len).step_by(STRIP) {
                for column in (0..inner).step_by(F::LANES) {
                    let parameters = self.parameters(simd, tile.first_cell + plane * inner + column, true);
                    let mut joined = [Lanes::<S, F>::splat(simd, identity); K];
                    for row in strip..len.min(strip + STRIP) {
                        let values = term.apply(self.elements(simd, start + row * tile.pitch + column), parameters);
                        for k in 0..K {
                            joined[k] = T::JOIN.lanes(joined[k], values[k]);
                        }
                    }
                    for k in 0..K {
                        let running = &mut running[k * padded + column..];
                        T::JOIN.lanes(Lanes::load_wide(simd, running), joined[k]).store_wide(running);
                    }
                }
            }
            for (column, total) in totals[plane * inner..][..inner].iter_mut().enumerate() {
                for k in 0..K {
                    total[k] = running[k * padded + column].into();
                }
            }
            running.fill(identity);
        }
    }

    #[inline(always)]
    fn map<S: Simd>(self, simd: S, term: impl Term<I, P, 1>, tile: Tile, out: &mut [F::Stored]) {
        let Block { outer, len, inner } = tile.shape;
        if tile.pitch == 1 {
            for row in 0..outer {
                let parameters = self.parameters(simd, tile.first_cell + row, false);
                for at in (row * len..(row + 1) * len).step_by(F::LANES) {
                    term.apply(self.elements(simd, tile.first_element + at), parameters)[0].store(&mut out[at..]);
                }
            }
            return;
        }
        for plane in 0..outer {
            for row in plane * len..(plane + 1) * len {
                for column in (0..inner).step_by(F::LANES) {
                    let at = row * inner + column;
                    let parameters = self.parameters(simd, tile.first_cell + plane * inner + column, true);
                    term.apply(self.elements(simd, tile.first_element + at), parameters)[0].store(&mut out[at..]);
                }
            }
        }
    }
}

/// Calls `work(index, chunk)` for each `size` items of `items`, on all threads if there are several chunks.
pub(super) fn for_each_chunk<T: Send>(items: &mut [T], size: usize, work: &(dyn Fn(usize, &mut [T]) + Sync)) {
    use rayon::prelude::*;
    items.par_chunks_mut(size).enumerate().for_each(|(index, chunk)| work(index, chunk));
}

/// How many independent units of `elements` each make up one task.
pub(super) fn units_per_task<F: Format>(elements: usize) -> usize {
    (TASK_BYTES / size_of::<F::Stored>() / elements).max(1)
}
