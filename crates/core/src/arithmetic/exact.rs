//! The truth: f64 with compensated sums.

use std::ops::{Add, Sub};

use fearless_simd::{SimdBase, f64x8};

use super::{Arithmetic, Factors, MOST_PLANES, Scratch, gemm, pieces, values_of};
use crate::formula::{Id, Map};
use crate::machine::simd::vectorised;
use crate::tensor::block::{Block, Span};

#[derive(Clone, Copy)]
pub(crate) struct Exact;

/// A sum with the rounding errors of its additions kept beside it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Compensated {
    high: f64,
    low: f64,
}

/// Knuth's two-sum: the rounded sum, and what the rounding lost.
#[inline(always)]
fn two_sum<T: Copy + Add<Output = T> + Sub<Output = T>>(a: T, b: T) -> (T, T) {
    let sum = a + b;
    let taken = sum - a;
    (sum, (a - (sum - taken)) + (b - taken))
}

impl Compensated {
    #[inline(always)]
    pub fn add(&mut self, term: f64) {
        let (sum, lost) = two_sum(self.high, term);
        (self.high, self.low) = (sum, self.low + lost);
    }

    pub fn merge(&mut self, other: &Self) {
        self.add(other.high);
        self.low += other.low;
    }

    #[inline]
    pub fn add_all(&mut self, terms: &[f64]) {
        let (rows, rest) = terms.as_chunks::<8>();
        if !rows.is_empty() {
            let lanes = vectorised!(simd => {
                let [mut high, mut low] = [f64x8::splat(simd, 0.0); 2];
                for row in rows {
                    let (sum, lost) = two_sum(high, f64x8::from_slice(simd, row));
                    (high, low) = (sum, low + lost);
                }
                [high, low].map(<[f64; 8]>::from)
            });
            lanes[0].into_iter().zip(lanes[1]).for_each(|(high, low)| self.merge(&Self { high, low }));
        }
        rest.iter().for_each(|&term| self.add(term));
    }

    #[inline(always)]
    pub fn value(self) -> f64 {
        if self.high.is_finite() { self.high + self.low } else { self.high }
    }
}

impl Arithmetic for Exact {
    type Sum = Compensated;

    fn map(&self, _: Id, map: Map, args: &[Span], out: &mut Block, _: &mut Scratch) {
        map.values(&values_of(args), out.plane_mut(0));
    }

    fn start_sum(&self, _: Id, _: usize) -> Compensated {
        Compensated::default()
    }

    fn add_terms(&self, sum: &mut Compensated, terms: Span) {
        sum.add_all(terms.values());
    }

    fn merger(&self) -> Option<fn(&mut Compensated, &Compensated)> {
        Some(Compensated::merge)
    }

    fn finish_sum(&self, _: Id, sum: &Compensated, element: &mut [f64; MOST_PLANES]) {
        element[0] = sum.value();
    }

    fn contract(&self, _: Id, factors: &mut dyn Factors, out: &mut Block) {
        for (first, depth) in pieces(factors.sizes().1, factors.usual_depth()) {
            let [a, b] = factors.piece(first, depth);
            gemm::add_product(out.plane_mut(0), a.values(), b.values(), depth);
        }
    }
}
