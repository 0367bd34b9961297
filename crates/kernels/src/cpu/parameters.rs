//! What a sweep knows about each cell.

use super::aligned::Aligned;
use super::lanes::{MAX_LANES, Real};

/// `P` wide parameters for each cell, stored one kind after another so that neighbouring cells load as a vector.
pub(super) struct Parameters<R, const P: usize> {
    values: Aligned<R>,
    cells: usize,
    pitch: usize,
}

impl<R: Real> Parameters<R, 0> {
    pub fn none() -> Self {
        Self::new(&[], 0)
    }
}

impl<R: Real, const P: usize> Parameters<R, P> {
    /// Gives each of `values` to `repeat` consecutive cells.
    pub fn new(values: &[[f64; P]], repeat: usize) -> Self {
        let cells = values.len() * repeat;
        let pitch = cells.next_multiple_of(MAX_LANES) + MAX_LANES;
        let mut storage = Aligned::filled(R::zeroed(), P * pitch);
        for (kind, wide) in storage.chunks_exact_mut(pitch).enumerate() {
            spread(&values.as_flattened()[kind.min(P * values.len())..], P, repeat, wide);
        }
        Self { values: storage, cells, pitch }
    }

    pub fn kinds(&self) -> [&[R]; P] {
        std::array::from_fn(|kind| &self.values[kind * self.pitch..][..self.pitch])
    }

    /// One kind of parameter, for each cell.
    pub fn kind_mut(&mut self, kind: usize) -> &mut [R] {
        &mut self.values[kind * self.pitch..][..self.cells]
    }
}

/// Writes every `step`-th value `repeat` times.
#[inline(never)]
fn spread<R: Real>(values: &[f64], step: usize, repeat: usize, wide: &mut [R]) {
    let values = values.iter().step_by(step).map(|&value| R::from_f64(value));
    if repeat == 1 {
        return wide.iter_mut().zip(values).for_each(|(wide, value)| *wide = value);
    }
    for (index, value) in values.enumerate() {
        // Each fill spills into the next, so that all are stores of a fixed size.
        let mut cell = index * repeat;
        while cell < (index + 1) * repeat {
            wide[cell..][..16].fill(value);
            cell += 16;
        }
    }
}
