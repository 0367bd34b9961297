//! The two loops that p-norm and GroupNorm are made of: a reduction and a map over a dense block.

use std::ops::Range;

use bytemuck::Zeroable;
use fearless_simd::{Simd, SimdBase};

use super::aligned::Aligned;
use super::format::Format;
use super::lanes::{Lanes, MAX_LANES, Real, spill_order};
use super::simd::{prefetch, with_simd};
use super::tiles::{Block, CHAIN, Join, Tile};

/// Columns are worked through this many rows at a time, with their parameters and sums in registers.
const STRIP: usize = 4;

/// A function from `I` elements and the `P` parameters of their cell to `K` values.
pub(super) trait Term<const I: usize, const P: usize, const K: usize>: Copy + Send + Sync {
    /// How a reduction joins the values.
    const JOIN: Join = Join::Sum;

    fn apply<S: Simd, F: Format>(self, elements: [Lanes<S, F>; I], parameters: [Lanes<S, F>; P]) -> [Lanes<S, F>; K];
}

impl Join {
    #[inline(always)]
    fn lanes<S: Simd, F: Format>(self, a: Lanes<S, F>, b: Lanes<S, F>) -> Lanes<S, F> {
        if self == Self::Sum { a + b } else { a.larger(b) }
    }
}

/// `P` wide parameters for each cell, stored one kind after another so that neighbouring cells load as a vector.
pub(super) struct Parameters<R, const P: usize> {
    values: Aligned<R>,
    cells: usize,
    pitch: usize,
}

impl<R: Real, const P: usize> Parameters<R, P> {
    /// Gives each of `values` to `repeat` consecutive cells.
    pub fn new(values: impl ExactSizeIterator<Item = [f64; P]>, repeat: usize) -> Self {
        let cells = values.len() * repeat;
        let pitch = cells.next_multiple_of(MAX_LANES) + MAX_LANES;
        let mut storage = Aligned::filled(R::zeroed(), P * pitch);
        let wide = &mut *storage;
        for (index, parameters) in values.enumerate() {
            for (kind, parameter) in parameters.into_iter().enumerate() {
                // Each fill spills into the next, so that most are one store of a fixed size.
                for cell in (0..repeat).step_by(8) {
                    wide[kind * pitch + index * repeat + cell..][..8].fill(R::from_f64(parameter));
                }
            }
        }
        Self { values: storage, cells, pitch }
    }

    fn kinds(&self) -> [&[R]; P] {
        std::array::from_fn(|kind| &self.values[kind * self.pitch..][..self.pitch])
    }

    /// One kind of parameter, for each cell.
    pub fn kind_mut(&mut self, kind: usize) -> &mut [R] {
        &mut self.values[kind * self.pitch..][..self.cells]
    }
}

impl Block {
    /// Joins the values of `term` over each cell.
    pub fn reduce<F: Format, T: Term<I, P, K>, const I: usize, const P: usize, const K: usize>(
        self,
        term: T,
        inputs: [&[F::Stored]; I],
        parameters: &Parameters<F::Wide, P>,
    ) -> Vec<[f64; K]> {
        let mut totals = vec![[0.0; K]; self.cells()];
        let sweep = Sweep::<F, I, P> { inputs, parameters: parameters.kinds() };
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
        let sweep = Sweep::<F, I, P> { inputs, parameters: parameters.kinds() };
        let leaf = |tile: Tile, out: &mut [F::Stored]| with_simd!(simd => sweep.map(simd, term, tile, out));
        Tile::whole::<F>(self).map(out, &leaf);
    }
}

/// Evaluates `$count` vectors. If they would not fit the registers, it does so twice and takes one half of the lanes
/// from each time: the compiler then computes no more than that half.
macro_rules! joined_by_halves {
    ($count:ident, $joined:expr) => {{
        let mut joined = $joined;
        if $count > 2 && S::f32s::LEN < 16 {
            let again = $joined;
            for k in 0..$count {
                joined[k] = joined[k].with_high_half_of(again[k]);
            }
        }
        joined
    }};
}

/// The vector loops over one tile.
#[derive(Clone, Copy)]
struct Sweep<'a, F: Format, const I: usize, const P: usize> {
    inputs: [&'a [F::Stored]; I],
    parameters: [&'a [F::Wide]; P],
}

#[expect(clippy::needless_range_loop, reason = "iterator closures would not inherit the target features")]
impl<F: Format, const I: usize, const P: usize> Sweep<'_, F, I, P> {
    #[inline(always)]
    fn elements<S: Simd, const WHOLE: bool>(self, simd: S, at: usize) -> [Lanes<S, F>; I] {
        let mut elements = [Lanes::splat(simd, F::Wide::zeroed()); I];
        for input in 0..I {
            // Inputs of visibly equal length share one bounds check.
            elements[input] = Lanes::load_at::<WHOLE>(simd, &self.inputs[input][..self.inputs[0].len()], at);
        }
        elements
    }

    /// The hardware foresees no walk down the rows of a strip, and does not run far enough ahead along one row.
    #[inline(always)]
    fn prefetch(self, at: usize) {
        for input in 0..I {
            prefetch(self.inputs[input], at, F::LANES);
        }
    }

    /// How many elements on to prefetch: at least a strip, and far enough to cover the wait for memory.
    #[inline(always)]
    fn ahead(pitch: usize) -> usize {
        (STRIP * pitch).max((8 << 10) / size_of::<F::Stored>())
    }

    /// The parameters of one cell in every lane or, for columns, those of the cells from there on.
    #[inline(always)]
    fn parameters<S: Simd>(self, simd: S, cell: usize, columns: bool) -> [Lanes<S, F>; P] {
        let mut parameters = [Lanes::splat(simd, F::Wide::zeroed()); P];
        for kind in 0..P {
            let values = &self.parameters[kind][..self.parameters[0].len()][cell..];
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
        for row in 0..tile.shape.outer {
            let (cell, start) = (tile.first_cell + row, tile.first_element + row * tile.shape.len);
            let elements = start..start + tile.shape.len;
            let total = if start + tile.shape.len.next_multiple_of(F::LANES) <= self.inputs[0].len() {
                joined_by_halves!(K, self.join_row::<_, _, K, true>(simd, term, cell, elements.clone()))
            } else {
                self.join_row::<_, _, K, false>(simd, term, cell, elements)
            };
            for k in 0..K {
                totals[row][k] = if T::JOIN == Join::Sum { total[k].sum() } else { total[k].largest() };
            }
        }
    }

    #[inline(always)]
    fn join_row<S: Simd, T: Term<I, P, K>, const K: usize, const WHOLE: bool>(
        self,
        simd: S,
        term: T,
        cell: usize,
        Range { start: mut at, end }: Range<usize>,
    ) -> [Lanes<S, F>; K] {
        let identity = Lanes::<S, F>::splat(simd, F::Wide::from_f64(T::JOIN.identity()));
        let (parameters, mut total) = (self.parameters(simd, cell, false), [identity; K]);
        while at < end {
            let chain_end = end.min(at + CHAIN * F::LANES);
            let mut chain = [identity; K];
            while at + F::LANES <= chain_end {
                self.prefetch(at + Self::ahead(1));
                let values = term.apply(self.elements::<_, true>(simd, at), parameters);
                for k in 0..K {
                    chain[k] = T::JOIN.lanes(chain[k], values[k]);
                }
                at += F::LANES;
            }
            if at < chain_end {
                self.prefetch(at + Self::ahead(1));
                let values = term.apply(self.elements::<_, WHOLE>(simd, at), parameters);
                for k in 0..K {
                    chain[k] = T::JOIN.lanes(chain[k], values[k].first(end - at, identity));
                }
                at = end;
            }
            for k in 0..K {
                total[k] = T::JOIN.lanes(total[k], chain[k]);
            }
        }
        total
    }

    /// Joins a few rows of one vector of columns, from element `at` on.
    #[inline(always)]
    fn join_strip<S: Simd, T: Term<I, P, K>, const K: usize, const WHOLE: bool>(
        self,
        simd: S,
        term: T,
        cell: usize,
        [at, rows, pitch]: [usize; 3],
    ) -> [Lanes<S, F>; K] {
        let parameters = self.parameters(simd, cell, true);
        let mut joined = [Lanes::<S, F>::splat(simd, F::Wide::from_f64(T::JOIN.identity())); K];
        for row in 0..rows {
            self.prefetch(at + row * pitch + Self::ahead(pitch));
            let values = term.apply(self.elements::<_, WHOLE>(simd, at + row * pitch), parameters);
            for k in 0..K {
                joined[k] = T::JOIN.lanes(joined[k], values[k]);
            }
        }
        joined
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
        let running = &mut *Aligned::filled(identity, K * padded);
        for plane in 0..outer {
            let start = tile.first_element + plane * len * tile.pitch;
            for strip in (0..len).step_by(STRIP) {
                for column in (0..inner).step_by(F::LANES) {
                    let cell = tile.first_cell + plane * inner + column;
                    let rows = [start + strip * tile.pitch + column, STRIP.min(len - strip), tile.pitch];
                    let joined = if rows[0] + (rows[1] - 1) * tile.pitch + F::LANES <= self.inputs[0].len() {
                        joined_by_halves!(K, self.join_strip::<_, _, K, true>(simd, term, cell, rows))
                    } else {
                        self.join_strip::<_, _, K, false>(simd, term, cell, rows)
                    };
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
            let whole_rows = (out.len() + len).saturating_sub(len.next_multiple_of(F::LANES)) / len;
            self.map_rows::<_, true>(simd, term, tile, 0..whole_rows.min(outer), out);
            return self.map_rows::<_, false>(simd, term, tile, whole_rows.min(outer)..outer, out);
        }
        for plane in 0..outer {
            for strip in (0..len).step_by(STRIP) {
                let (cell, rows) =
                    (tile.first_cell + plane * inner, plane * len + strip..plane * len + len.min(strip + STRIP));
                if (rows.end - 1) * inner + inner.next_multiple_of(F::LANES) <= out.len() {
                    self.map_strip::<_, true>(simd, term, tile, (cell, rows), out);
                } else {
                    self.map_strip::<_, false>(simd, term, tile, (cell, rows), out);
                }
            }
        }
    }

    #[inline(always)]
    fn map_rows<S: Simd, const WHOLE: bool>(
        self,
        simd: S,
        term: impl Term<I, P, 1>,
        tile: Tile,
        rows: Range<usize>,
        out: &mut [F::Stored],
    ) {
        for row in rows {
            let parameters = self.parameters(simd, tile.first_cell + row, false);
            for at in (row * tile.shape.len..(row + 1) * tile.shape.len).step_by(F::LANES) {
                prefetch(out, at + Self::ahead(1) / 4, F::LANES);
                let elements = self.elements::<_, WHOLE>(simd, tile.first_element + at);
                term.apply(elements, parameters)[0].store_at::<WHOLE>(out, at);
            }
        }
    }

    #[inline(always)]
    fn map_strip<S: Simd, const WHOLE: bool>(
        self,
        simd: S,
        term: impl Term<I, P, 1>,
        tile: Tile,
        (first_cell, rows): (usize, Range<usize>),
        out: &mut [F::Stored],
    ) {
        let inner = tile.shape.inner;
        for column in spill_order::<F>(inner) {
            let parameters = self.parameters(simd, first_cell + column, true);
            for row in rows.clone() {
                let at = row * inner + column;
                self.prefetch(tile.first_element + at + Self::ahead(inner));
                prefetch(out, at + Self::ahead(inner), F::LANES);
                let elements = self.elements::<_, WHOLE>(simd, tile.first_element + at);
                term.apply(elements, parameters)[0].store_at::<WHOLE>(out, at);
            }
        }
    }
}
