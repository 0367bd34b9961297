//! The truth: f64 with compensated sums.

use super::totals::{Compensated, Totals};
use super::{Arithmetic, Factors, MAX_PLANES, gemm, pieces, values_of};
use crate::formula::{Id, Map};
use crate::tensor::block::{Block, Span};

#[derive(Clone, Copy)]
pub(crate) struct Exact;

impl Arithmetic for Exact {
    type Sum = Compensated;

    fn map(&self, _: Id, map: Map, args: &[Span], out: &mut Block) {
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

    fn finish_sum(&self, _: Id, sum: &Compensated, element: &mut [f64; MAX_PLANES]) {
        element[0] = sum.value();
    }

    fn sum_of_totals(&self, _: Id, _: usize) -> Option<impl Fn(Totals) -> Compensated + Sync> {
        Some(|totals: Totals| totals.values)
    }

    fn contract(&self, _: Id, factors: &mut dyn Factors, out: &mut [&mut [f64]]) {
        add_first_terms(factors.sizes().1, factors, out[0]);
    }
}

/// Adds so many terms of each sum of a matrix product.
pub(super) fn add_first_terms(terms: usize, factors: &mut dyn Factors, out: &mut [f64]) {
    let (rows, _, columns) = factors.sizes();
    for (first, depth) in pieces(terms, factors.usual_depth()) {
        let [a, b] = factors.strided_piece(first, depth).map(|(factor, steps)| (factor.values(), steps));
        gemm::add_strided_product([rows, depth, columns], (out, [columns, 1]), a, b);
    }
}
