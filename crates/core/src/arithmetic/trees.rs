//! A matrix product whose sums follow trees, a strip of columns at a time.

use super::totals::plus;
use crate::Format;
use crate::machine::simd::vectorised;
use crate::machine::threads;
use crate::plan::tree::{Tree, Trees};

const STRIP: usize = 64;

/// One row of the left factor, and the right factor from a strip's first column on.
struct Products<'a> {
    left: &'a [f64],
    right: &'a [f64],
    columns: usize,
    accumulator: Format,
}

impl Products<'_> {
    fn add(&self, tree: &Tree, origin: usize, totals: &mut [f64]) {
        let accumulator = self.accumulator;
        for run in &tree.0 {
            let Some(inner) = &run.of else {
                vectorised!({
                    for k in run.places(origin) {
                        let (a, pairs) = (self.left[k], totals.iter_mut().zip(&self.right[k * self.columns..]));
                        match accumulator {
                            Format::Float64 => pairs.for_each(|(total, &b)| *total = a.mul_add(b, *total)),
                            Format::Float32 => pairs
                                .for_each(|(total, &b)| *total = (a as f32).mul_add(b as f32, *total as f32).into()),
                            _ => pairs.for_each(|(total, &b)| *total = plus(accumulator, *total, a * b)),
                        }
                    }
                });
                continue;
            };
            for place in run.places(origin) {
                let mut own = [0.0; STRIP];
                self.add(inner, place, &mut own[..totals.len()]);
                totals.iter_mut().zip(own).for_each(|(total, own)| *total = plus(accumulator, *total, own));
            }
        }
    }
}

/// `out += a * b` for row-major matrices. `place` gives the index in the whole result of each row's first element.
pub(super) fn add_product(
    (trees, accumulator): (&Trees, Format),
    out: &mut [f64],
    [a, b]: [Vec<f64>; 2],
    terms: usize,
    place: impl Fn(usize) -> usize + Sync,
) {
    let columns = b.len() / terms;
    threads::for_each_row(out, columns, &|row, out| {
        let (left, mut column) = (&a[row * terms..][..terms], 0);
        while column < columns {
            let (tree, alike) = trees.at(place(row) + column);
            let width = alike.min(STRIP).min(columns - column);
            Products { left, right: &b[column..], columns, accumulator }.add(tree, 0, &mut out[column..][..width]);
            column += width;
        }
    });
}
