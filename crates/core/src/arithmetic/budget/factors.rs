//! The error of a solve or a factorization. A stable one gives the exact results of a nearby matrix, so the budget
//! is how far the results move when the matrix does.

use super::{Budget, FIRST_SAMPLE, or_zero};
use crate::arithmetic::MAX_PLANES;
use crate::formula::{Factorization, Id, Matrices};
use crate::numbers::random::Key;
use crate::tensor::block::Span;

/// The backward error of each element, in roundings of a typical element, times the square root of the matrix's size.
const BACKWARD_ROUNDINGS: f64 = 2.0;

/// A smaller perturbation would be lost in float64's rounding. So this one is applied, and its effect is scaled down.
const MIN_PERTURBATION: f64 = 1e-11;

fn mean_square(values: impl Iterator<Item = f64>) -> f64 {
    let (total, count) =
        values.filter(|value| value.is_finite()).fold((0.0, 0.0), |sums, v| (sums.0 + v * v, sums.1 + 1.0));
    or_zero(total / count)
}

impl Budget<'_> {
    pub(super) fn factor_errors(&self, id: Id, matrices: Matrices, matrix: Span, out: &mut [&mut [f64]]) {
        let (task, values, variances) = (matrices.task, matrix.values(), matrix.plane(1));
        let is_exact = !self.formula.nodes[id].rounds();
        if is_exact || variances.iter().any(|variance| variance.is_infinite()) {
            return out[1].fill(if variances.iter().any(|&variance| variance > 0.0) { f64::INFINITY } else { 0.0 });
        }
        // A right-hand side is not mixed with the matrix, and is only rounded.
        let is_mixed =
            |at: usize| task.kind != Factorization::Solve || at / matrices.parts[0] % task.columns < task.rows;
        let typical = mean_square((0..values.len()).filter(|&at| is_mixed(at)).map(|at| values[at]));
        let (unit, size) =
            (self.traits[id].format.unit_roundoff(), task.rows.max(task.columns.min(4 * task.rows)) as f64);
        let magnified = (MIN_PERTURBATION / unit).max(1.0);
        let deviation = |at: usize| {
            let own = if is_mixed(at) { size * typical } else { values[at] * values[at] };
            magnified * (variances[at] + (BACKWARD_ROUNDINGS * unit).powi(2) * own).sqrt()
        };
        let truth = out[0].to_vec();
        let moves = (0..MAX_PLANES - FIRST_SAMPLE).map(|sample| {
            let key = Key::new(id as u64).part(sample as u64);
            let moved: Vec<f64> =
                (0..values.len()).map(|at| values[at] + deviation(at) * key.normal(at as u64)).collect();
            let results = matrices.aligned(&matrices.results(&moved), &truth).into_iter().zip(&truth);
            results.map(|(moved, truth)| if truth.is_finite() { (moved - truth) / magnified } else { 0.0 }).collect()
        });
        let moves: Vec<Vec<f64>> = moves.collect();
        let mut first = 0;
        for len in task.sizes().into_iter().map(|size| size * matrices.parts[1]) {
            // Few samples give one element's error only roughly, so the error of the whole result is added to it.
            let usual = mean_square(moves.iter().flat_map(|moves| moves[first..][..len].iter().copied()));
            for at in first..first + len {
                let own = moves.iter().map(|moves| moves[at] * moves[at]).sum::<f64>() / moves.len() as f64;
                let variance = 2.0 * own + usual / 2.0 + (BACKWARD_ROUNDINGS * unit * truth[at]).powi(2);
                out[1][at] = if own == 0.0 {
                    0.0
                } else if own.is_finite() {
                    variance
                } else {
                    f64::INFINITY
                };
            }
            first += len;
        }
        // The perturbed results are exact. A kernel also rounds its results, which adds an independent error.
        let own_rounding = BACKWARD_ROUNDINGS * unit * size.sqrt().sqrt();
        for (sample, (plane, moves)) in out.iter_mut().skip(FIRST_SAMPLE).zip(moves).enumerate() {
            let key = Key::new(id as u64).part((MAX_PLANES + sample) as u64);
            for (at, (error, moved)) in plane.iter_mut().zip(matrices.keeping_orthonormal(&truth, &moves)).enumerate() {
                let rounded =
                    if moves[at] == 0.0 { 0.0 } else { moved + own_rounding * truth[at] * key.normal(at as u64) };
                *error = if rounded.is_finite() { rounded } else { 0.0 };
            }
        }
    }
}
