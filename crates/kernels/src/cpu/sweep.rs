//! The two loops that p-norm and GroupNorm are made of: a reduction and a map over a dense block.
#![expect(clippy::needless_range_loop, reason = "iterator closures would not inherit the target features")]

use bytemuck::Zeroable;
use fearless_simd::{Simd, SimdBase};

use super::aligned::Aligned;
use super::format::Format;
use super::lanes::{Lanes, Mask, Real, spill_order};
use super::parameters::Parameters;
use super::reader::{Reader, padded_end};
use super::simd::{is_sse2, prefetch, with_simd};
use super::tiles::{Block, CHAIN, Join, Tile};

/// Columns are worked through this many rows at a time, with their parameters and sums in registers.
const STRIP: usize = 8;

/// Joins two vectors as a term does. The other way is not compiled.
macro_rules! join {
    ($term:ty, $a:expr, $b:expr) => {
        if const { <$term>::JOIN.is_sum() } { $a + $b } else { $a.larger($b) }
    };
}

/// A function from `I` elements and the `P` parameters of their cell to `K` values.
pub(super) trait Term<const I: usize, const P: usize, const K: usize>: Copy + Send + Sync {
    /// How a reduction joins the values.
    const JOIN: Join = Join::Sum;

    /// Whether elements that are zero change no total. The end of a row is then cheaper to mask.
    const IGNORES_ZEROS: bool = false;

    fn apply<S: Simd, F: Format>(self, elements: [Lanes<S, F>; I], parameters: [Lanes<S, F>; P]) -> [Lanes<S, F>; K];

    /// Joins the values to `totals`. A sum of products overrides this with fused multiply-adds.
    #[inline(always)]
    fn accumulate<S: Simd, F: Format>(
        self,
        elements: [Lanes<S, F>; I],
        parameters: [Lanes<S, F>; P],
        mut totals: [Lanes<S, F>; K],
    ) -> [Lanes<S, F>; K] {
        let values = self.apply(elements, parameters);
        for k in 0..K {
            totals[k] = join!(Self, totals[k], values[k]);
        }
        totals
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
        let ends = inputs.map(padded_end::<F>);
        let sweep = Sweep::<F, I, P> { reader: Reader::new(inputs, &ends), parameters: parameters.kinds() };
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
        let ends = inputs.map(padded_end::<F>);
        let sweep = Sweep::<F, I, P> { reader: Reader::new(inputs, &ends), parameters: parameters.kinds() };
        let leaf = |tile: Tile, out: &mut [F::Stored]| match tile.pitch {
            1 => with_simd!(simd => sweep.map_rows(simd, term, tile, out)),
            _ => with_simd!(simd => sweep.map_columns(simd, term, tile, out)),
        };
        Tile::whole::<F>(self).map(out, &leaf);
    }
}

/// Evaluates `$count` vectors. If they would not fit AVX2's registers, it does so twice and takes one half of the
/// lanes from each time: the compiler then computes no more than that half.
macro_rules! joined_by_halves {
    ($count:ident, $joined:expr) => {{
        let mut joined = $joined;
        if const { $count > 2 && S::f32s::LEN < 16 && !is_sse2::<S>() } {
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
    reader: Reader<'a, F, I>,
    parameters: [&'a [F::Wide]; P],
}

impl<F: Format, const I: usize, const P: usize> Sweep<'_, F, I, P> {
    #[inline(always)]
    fn elements<S: Simd>(self, simd: S, at: usize) -> [Lanes<S, F>; I] {
        let stored = self.reader.vectors(at);
        let mut elements = [Lanes::splat(simd, F::Wide::zeroed()); I];
        for input in 0..I {
            elements[input] = Lanes::load_whole(simd, stored[input]);
        }
        elements
    }

    /// The hardware foresees no walk down the rows of a strip, and does not run far enough ahead along one row.
    #[inline(always)]
    fn prefetch(self, at: usize) {
        for input in 0..I {
            prefetch(self.reader.inputs()[input], at, F::LANES);
        }
    }

    /// How many elements on to prefetch: at least a strip, and far enough to cover the wait for memory.
    #[inline(always)]
    fn ahead(strip: usize) -> usize {
        strip.max((4 << 10) / size_of::<F::Stored>())
    }

    /// The parameters of one cell in every lane or, for columns, those of the cells from there on.
    #[inline(always)]
    fn parameters<S: Simd, const COLUMNS: bool>(self, simd: S, cell: usize) -> [Lanes<S, F>; P] {
        let mut parameters = [Lanes::splat(simd, F::Wide::zeroed()); P];
        for kind in 0..P {
            let values = &self.parameters[kind][..self.parameters[0].len()][cell..];
            parameters[kind] = if COLUMNS { Lanes::load_wide(simd, values) } else { Lanes::splat(simd, values[0]) };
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
        let in_last = Mask::first(simd, tile.shape.len % F::LANES);
        for (row, totals) in totals.iter_mut().enumerate() {
            let parameters = self.parameters::<_, false>(simd, tile.first_cell + row);
            let mut at = tile.first_element + row * tile.shape.len;
            let (end, mut total) = (at + tile.shape.len, [T::JOIN.identity(); K]);
            while at < end {
                let chain_end = end.min(at + CHAIN * F::LANES);
                let chain = joined_by_halves!(K, self.join_chain(simd, term, parameters, [at, chain_end], in_last));
                for k in 0..K {
                    let value = if const { T::JOIN.is_sum() } { chain[k].sum() } else { chain[k].largest() };
                    total[k] = T::JOIN.numbers(total[k], value);
                }
                at = chain_end;
            }
            *totals = total;
        }
    }

    /// Joins a stretch of a row. `in_last` picks its lanes in a vector that is not full.
    #[inline(always)]
    fn join_chain<S: Simd, T: Term<I, P, K>, const K: usize>(
        self,
        simd: S,
        term: T,
        parameters: [Lanes<S, F>; P],
        [mut at, end]: [usize; 2],
        in_last: Mask<S, F>,
    ) -> [Lanes<S, F>; K] {
        let mut chain = [Lanes::<S, F>::splat(simd, F::Wide::from_f64(T::JOIN.identity())); K];
        while at + F::LANES <= end {
            self.prefetch(at + Self::ahead(0));
            chain = term.accumulate(self.elements(simd, at), parameters, chain);
            at += F::LANES;
        }
        if at < end {
            self.prefetch(at + Self::ahead(0));
            let mut elements = self.elements(simd, at);
            if T::IGNORES_ZEROS {
                for input in 0..I {
                    elements[input] = in_last.select(elements[input], elements[input].constant(0.0));
                }
            }
            let longer = term.accumulate(elements, parameters, chain);
            for k in 0..K {
                chain[k] = if T::IGNORES_ZEROS { longer[k] } else { in_last.select(longer[k], chain[k]) };
            }
        }
        chain
    }

    /// Joins a few rows of one vector of columns, from element `at` on.
    #[inline(always)]
    fn join_strip<S: Simd, T: Term<I, P, K>, const K: usize>(
        self,
        simd: S,
        term: T,
        cell: usize,
        [mut at, rows, pitch]: [usize; 3],
    ) -> [Lanes<S, F>; K] {
        let parameters = self.parameters::<_, true>(simd, cell);
        let mut joined = [Lanes::<S, F>::splat(simd, F::Wide::from_f64(T::JOIN.identity())); K];
        let end = at + rows * pitch;
        // With a count of rows, the compiler would unroll this loop and then spill the sums.
        while at < end {
            self.prefetch(at + Self::ahead(STRIP * pitch));
            joined = term.accumulate(self.elements(simd, at), parameters, joined);
            at += pitch;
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
        // For each vector of columns, its `K` totals.
        let running = &mut *Aligned::filled(F::Wide::zeroed(), K * inner.next_multiple_of(F::LANES));
        for plane in 0..outer {
            let start = tile.first_element + plane * len * tile.pitch;
            for strip in 0..len.div_ceil(STRIP) {
                let (first_row, mut column) = (strip * STRIP, 0);
                while column < inner {
                    let cell = tile.first_cell + plane * inner + column;
                    let rows = [start + first_row * tile.pitch + column, STRIP.min(len - first_row), tile.pitch];
                    let joined = joined_by_halves!(K, self.join_strip(simd, term, cell, rows));
                    let running = &mut running[K * column..][..K * F::LANES];
                    for k in 0..K {
                        let running = &mut running[k * F::LANES..];
                        let total =
                            if strip == 0 { joined[k] } else { join!(T, Lanes::load_wide(simd, running), joined[k]) };
                        total.store_wide(running);
                    }
                    column += F::LANES;
                }
            }
            copy_totals(running, &mut totals[plane * inner..][..inner]);
        }
    }

    #[inline(always)]
    fn map_rows<S: Simd>(self, simd: S, term: impl Term<I, P, 1>, tile: Tile, out: &mut [F::Stored]) {
        let Block { outer, len, .. } = tile.shape;
        for row in 0..outer {
            let parameters = self.parameters::<_, false>(simd, tile.first_cell + row);
            let mut at = row * len;
            while at < (row + 1) * len {
                prefetch(out, at + Self::ahead(0) / 2, F::LANES);
                term.apply(self.elements(simd, tile.first_element + at), parameters)[0].store(&mut out[at..]);
                at += F::LANES;
            }
        }
    }

    #[inline(always)]
    fn map_columns<S: Simd>(self, simd: S, term: impl Term<I, P, 1>, tile: Tile, out: &mut [F::Stored]) {
        let Block { outer, len, inner } = tile.shape;
        let ahead = Self::ahead(STRIP * inner);
        for plane in 0..outer {
            for strip in 0..len.div_ceil(STRIP) {
                for column in spill_order::<F>(inner) {
                    let parameters = self.parameters::<_, true>(simd, tile.first_cell + plane * inner + column);
                    let mut at = (plane * len + strip * STRIP) * inner + column;
                    let end = at + STRIP.min(len - strip * STRIP) * inner;
                    while at < end {
                        self.prefetch(tile.first_element + at + ahead);
                        prefetch(out, at + ahead, F::LANES);
                        term.apply(self.elements(simd, tile.first_element + at), parameters)[0].store(&mut out[at..]);
                        at += inner;
                    }
                }
            }
        }
    }
}

/// Copies the totals of each vector of columns to their cells.
#[inline(never)]
fn copy_totals<R: Real, const K: usize>(running: &[R], totals: &mut [[f64; K]]) {
    for (totals, running) in totals.chunks_mut(R::LANES).zip(running.chunks_exact(K * R::LANES)) {
        for (lane, total) in totals.iter_mut().enumerate().take(R::LANES) {
            *total = std::array::from_fn(|k| running[k * R::LANES + lane].into());
        }
    }
}
