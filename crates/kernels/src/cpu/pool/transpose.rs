//! Moves bands of channels-first planes into channels-last order and back, a square of vectors at a time.

use bytemuck::Pod;
use fearless_simd::prelude::*;
use fearless_simd::{u16x16, u32x8, u64x8};

use crate::cpu::simd::with_simd;

/// The side of the largest square. Scratch has room for a multiple of this many planes and pixels.
pub(super) const SIDE: usize = 16;

/// `pixels` consecutive pixels in each of `planes` planes.
#[derive(Clone, Copy)]
pub(super) struct Band {
    pub planes: usize,
    pub pixels: usize,
    /// From one plane to the next, in the tensor.
    pub plane_pitch: usize,
    /// From one pixel to the next, in the scratch.
    pub pixel_pitch: usize,
}

impl Band {
    pub fn gather<T: Pod>(self, planes: &[T], scratch: &mut [T]) {
        use bytemuck::{cast_slice as bits, cast_slice_mut as bits_mut};
        match size_of::<T>() {
            2 => with_simd!(simd => self.gather_as::<_, u16x16<_>, 16>(simd, bits(planes), bits_mut(scratch))),
            4 => with_simd!(simd => self.gather_as::<_, u32x8<_>, 8>(simd, bits(planes), bits_mut(scratch))),
            _ => with_simd!(simd => self.gather_as::<_, u64x8<_>, 8>(simd, bits(planes), bits_mut(scratch))),
        }
    }

    pub fn scatter<T: Pod>(self, scratch: &[T], planes: &mut [T]) {
        use bytemuck::{cast_slice as bits, cast_slice_mut as bits_mut};
        match size_of::<T>() {
            2 => with_simd!(simd => self.scatter_as::<_, u16x16<_>, 16>(simd, bits(scratch), bits_mut(planes))),
            4 => with_simd!(simd => self.scatter_as::<_, u32x8<_>, 8>(simd, bits(scratch), bits_mut(planes))),
            _ => with_simd!(simd => self.scatter_as::<_, u64x8<_>, 8>(simd, bits(scratch), bits_mut(planes))),
        }
    }

    #[inline(always)]
    fn gather_as<S: Simd, V: SimdInt<S>, const N: usize>(
        self,
        simd: S,
        planes: &[V::Element],
        scratch: &mut [V::Element],
    ) {
        for plane in (0..self.planes).step_by(N) {
            for pixel in (0..self.pixels).step_by(N) {
                let mut square = [V::splat(simd, Default::default()); N];
                for (row, vector) in square.iter_mut().enumerate() {
                    // Rows and columns beyond the band hold other elements, which nothing uses.
                    let rest = &planes[(plane + row).min(self.planes - 1) * self.plane_pitch + pixel..];
                    *vector = match rest.get(..N) {
                        Some(full) => V::from_slice(simd, full),
                        None => V::from_slice(simd, &pad(rest)[..N]),
                    };
                }
                for (row, vector) in transposed(square).iter().enumerate() {
                    vector.store_slice(&mut scratch[(pixel + row) * self.pixel_pitch + plane..][..N]);
                }
            }
        }
    }

    #[inline(always)]
    fn scatter_as<S: Simd, V: SimdInt<S>, const N: usize>(
        self,
        simd: S,
        scratch: &[V::Element],
        planes: &mut [V::Element],
    ) {
        for plane in (0..self.planes).step_by(N) {
            for pixel in (0..self.pixels).step_by(N) {
                // The last square steps back to end with the band.
                let pixel = pixel.min(self.pixels.saturating_sub(N));
                let mut square = [V::splat(simd, Default::default()); N];
                for (row, vector) in square.iter_mut().enumerate() {
                    *vector = V::from_slice(simd, &scratch[(pixel + row) * self.pixel_pitch + plane..][..N]);
                }
                let square = transposed(square);
                if self.pixels >= N && plane + N <= self.planes {
                    for (row, vector) in square.iter().enumerate() {
                        vector.store_slice(&mut planes[(plane + row) * self.plane_pitch + pixel..][..N]);
                    }
                } else {
                    let (square, length) = ({ square }, self.pixels.min(N));
                    for (row, vector) in square.iter().enumerate().take(self.planes - plane) {
                        planes[(plane + row) * self.plane_pitch + pixel..][..length]
                            .copy_from_slice(&vector.as_slice()[..length]);
                    }
                }
            }
        }
    }
}

#[cold]
fn pad<T: Copy + Default>(short: &[T]) -> [T; SIDE] {
    let mut padded = [T::default(); SIDE];
    padded[..short.len()].copy_from_slice(short);
    padded
}

/// Each perfect shuffle rotates the bits of an element's position by one, so `log2(N)` of them transpose.
#[inline(always)]
fn transposed<S: Simd, V: SimdInt<S>, const N: usize>(mut square: [V; N]) -> [V; N] {
    for _ in 0..N.ilog2() {
        let before = square;
        for row in 0..N / 2 {
            (square[2 * row], square[2 * row + 1]) = before[row].interleave(before[row + N / 2]);
        }
    }
    square
}
