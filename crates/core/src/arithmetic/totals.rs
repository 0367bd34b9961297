//! Additions: one in an accumulator's format, and totals of terms whose order does not matter.

use std::ops::{Add, Sub};

use fearless_simd::{SimdBase, f64x8};

use super::MAX_PLANES;
use crate::Format;
use crate::machine::simd::vectorised;
use crate::tensor::block::Span;

/// A narrow accumulator takes its sum from float32 arithmetic, as hardware has it.
#[inline(always)]
pub(super) fn plus(accumulator: Format, a: f64, b: f64) -> f64 {
    match accumulator {
        Format::Float32 | Format::Float64 => accumulator.round_quickly(a + b),
        _ => accumulator.round(Format::Float32.round_quickly(a + b)),
    }
}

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
            let [mut high, mut low] = lanes;
            for width in [4, 2, 1] {
                for lane in 0..width {
                    let (sum, lost) = two_sum(high[lane], high[lane + width]);
                    (high[lane], low[lane]) = (sum, low[lane] + low[lane + width] + lost);
                }
            }
            self.merge(&Self { high: high[0], low: low[0] });
        }
        rest.iter().for_each(|&term| self.add(term));
    }

    #[inline(always)]
    pub fn value(self) -> f64 {
        if self.high.is_finite() { self.high + self.low } else { self.high }
    }
}

/// Of one sum's terms.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Totals {
    pub values: Compensated,
    /// Zero in an arithmetic of one plane.
    pub squares: f64,
    /// Of each plane after the values.
    pub errors: [f64; MAX_PLANES - 1],
}

/// The totals of sums that lie side by side, so that a row has one term of each.
pub(crate) struct ColumnTotals {
    width: usize,
    /// A row each: the rounded totals, what they lost, the squares, and the planes after the values.
    rows: Vec<f64>,
}

impl ColumnTotals {
    pub fn new(planes: usize, width: usize) -> Self {
        Self { width, rows: vec![0.0; (planes + 2) * width] }
    }

    /// `terms` has whole rows.
    pub fn add(&mut self, terms: Span) {
        let (width, mut rows) = (self.width, self.rows.chunks_mut(self.width));
        let (Some(high), Some(low), Some(squares)) = (rows.next(), rows.next(), rows.next()) else { return };
        vectorised!({
            for row in terms.values().chunks_exact(width) {
                for ((high, low), &term) in high.iter_mut().zip(&mut *low).zip(row) {
                    let (sum, lost) = two_sum(*high, term);
                    (*high, *low) = (sum, *low + lost);
                }
                if terms.planes > 1 {
                    squares.iter_mut().zip(row).for_each(|(total, term)| *total += term * term);
                }
            }
        });
        for (totals, plane) in rows.zip(1..terms.planes) {
            vectorised!({
                for row in terms.plane(plane).chunks_exact(width) {
                    totals.iter_mut().zip(row).for_each(|(total, term)| *total += term);
                }
            });
        }
    }

    pub fn merge(mut self, next: Self) -> Self {
        for column in 0..self.width {
            let (sum, lost) = two_sum(self.rows[column], next.rows[column]);
            self.rows[column] = sum;
            self.rows[self.width + column] += lost;
        }
        self.rows.iter_mut().zip(next.rows).skip(self.width).for_each(|(total, next)| *total += next);
        self
    }

    pub fn of(&self, column: usize) -> Totals {
        let at = |row: usize| self.rows.get(row * self.width + column).copied().unwrap_or(0.0);
        let values = Compensated { high: at(0), low: at(1) };
        Totals { values, squares: at(2), errors: std::array::from_fn(|plane| at(3 + plane)) }
    }
}
