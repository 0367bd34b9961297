//! Moves bands of channels-first planes into channels-last order and back, a square of vectors at a time.

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use fearless_simd::{u16x16, u32x8, u64x8};

use crate::cpu::format::Format;
use crate::cpu::simd::{prefetch, with_simd};

/// The side of the largest square. Scratch has room for a multiple of this many pixels, of `F::LANES` planes each.
pub(super) const SIDE: usize = 16;

/// `pixels` consecutive pixels in each of `planes` planes, at most `F::LANES` of them.
#[derive(Clone, Copy)]
pub(super) struct Band {
    pub planes: usize,
    pub pixels: usize,
    /// From one plane to the next, in the tensor.
    pub plane_pitch: usize,
}

/// Calls a method with the integer vector that has the elements of `F`.
macro_rules! with_vector {
    ($band:ident.$method:ident($($argument:expr),*)) => {
        match const { size_of::<F::Stored>() } {
            2 => with_simd!(simd => $band.$method::<_, F, u16x16<_>, 16>(simd, $($argument),*)),
            4 => with_simd!(simd => $band.$method::<_, F, u32x8<_>, 8>(simd, $($argument),*)),
            _ => with_simd!(simd => $band.$method::<_, F, u64x8<_>, 8>(simd, $($argument),*)),
        }
    };
}

impl Band {
    /// The band to be gathered after this one starts `next` elements on.
    pub fn gather<F: Format>(self, planes: &[F::Stored], next: usize, scratch: &mut [F::Stored]) {
        with_vector!(self.gather_as(cast_slice(planes), next, cast_slice_mut(scratch)))
    }

    pub fn scatter<F: Format>(self, scratch: &[F::Stored], planes: &mut [F::Stored]) {
        with_vector!(self.scatter_as(cast_slice(scratch), cast_slice_mut(planes)))
    }

    #[inline(always)]
    fn gather_as<S: Simd, F: Format, V: SimdInt<S>, const N: usize>(
        self,
        simd: S,
        planes: &[V::Element],
        next: usize,
        scratch: &mut [V::Element],
    ) {
        for plane in (0..self.planes).step_by(N) {
            for pixel in (0..self.pixels).step_by(N) {
                // Rows and columns beyond the band hold other elements, which nothing uses.
                let (mut rows, mut pitch) = (&planes[plane * self.plane_pitch + pixel..], self.plane_pitch);
                let padded;
                if rows.len() < (N - 1) * pitch + N {
                    padded = pad::<_, N>(rows, pitch);
                    (rows, pitch) = (padded.as_flattened(), N);
                }
                let mut square = [V::splat(simd, Default::default()); N];
                for (row, vector) in square.iter_mut().enumerate() {
                    prefetch(rows, row * pitch + next, 1);
                    *vector = V::from_slice(simd, &rows[row * pitch..][..N]);
                }
                let columns = &mut scratch[pixel * F::LANES + plane..][..(N - 1) * F::LANES + N];
                for (column, vector) in transposed(square).iter().enumerate() {
                    vector.store_slice(&mut columns[column * F::LANES..][..N]);
                }
            }
        }
    }

    #[inline(always)]
    fn scatter_as<S: Simd, F: Format, V: SimdInt<S>, const N: usize>(
        self,
        simd: S,
        scratch: &[V::Element],
        planes: &mut [V::Element],
    ) {
        for plane in (0..self.planes).step_by(N) {
            for pixel in (0..self.pixels).step_by(N) {
                // The last square steps back to end with the band.
                let pixel = pixel.min(self.pixels.saturating_sub(N));
                let columns = &scratch[pixel * F::LANES + plane..][..(N - 1) * F::LANES + N];
                let mut square = [V::splat(simd, Default::default()); N];
                for (column, vector) in square.iter_mut().enumerate() {
                    *vector = V::from_slice(simd, &columns[column * F::LANES..][..N]);
                }
                let (square, rows) = (transposed(square), &mut planes[plane * self.plane_pitch + pixel..]);
                // A whole plane that is shorter than a vector may spill into the next, which is written afterwards.
                let fits = self.pixels >= N || self.pixels == self.plane_pitch;
                if fits && rows.len() >= (N - 1) * self.plane_pitch + N {
                    for (row, vector) in square.iter().enumerate() {
                        prefetch(rows, row * self.plane_pitch + 4 * N, 1);
                        vector.store_slice(&mut rows[row * self.plane_pitch..][..N]);
                    }
                } else {
                    let (square, length) = ({ square }, self.pixels.min(N));
                    for (row, vector) in square.iter().enumerate().take(self.planes - plane) {
                        rows[row * self.plane_pitch..][..length].copy_from_slice(&vector.as_slice()[..length]);
                    }
                }
            }
        }
    }
}

/// A square that reaches past the end of the tensor, filled up with zeros.
#[inline(never)]
fn pad<T: Copy + Default, const N: usize>(rows: &[T], pitch: usize) -> [[T; N]; N] {
    let mut padded = [[T::default(); N]; N];
    for (padded, row) in padded.iter_mut().zip(rows.chunks(pitch)) {
        match row.first_chunk() {
            Some(full) => *padded = *full,
            None => padded[..row.len()].copy_from_slice(row),
        }
    }
    padded
}

/// Each perfect shuffle rotates the bits of an element's position by one, so `log2(N)` of them transpose.
#[inline(always)]
fn transposed<S: Simd, V: SimdInt<S>, const N: usize>(square: [V; N]) -> [V; N] {
    let thrice = shuffled(shuffled(shuffled(square)));
    if N == 8 { thrice } else { shuffled(thrice) }
}

#[inline(always)]
fn shuffled<S: Simd, V: SimdInt<S>, const N: usize>(before: [V; N]) -> [V; N] {
    let mut after = before;
    for row in 0..N / 2 {
        (after[2 * row], after[2 * row + 1]) = before[row].interleave(before[row + N / 2]);
    }
    after
}
