//! Aligns a factorization with another in all that is not unique: signs, phases and order.

use faer::{Mat, MatRef, Scale};

use crate::{Complex, Kind, ONE, Task, flattened, modulus};

/// The sum of `conj(own) * like` over one column, or one row.
fn overlap(own: &Mat<Complex>, like: &Mat<Complex>, index: usize, is_row: bool) -> Complex {
    let [own, like] = [own, like].map(|matrix| if is_row { matrix.transpose() } else { matrix.as_ref() });
    (0..own.nrows()).filter(|_| index < own.ncols()).map(|at| own[(at, index)].conj() * like[(at, index)]).sum()
}

/// Matches each value to the nearest known one that is not matched yet.
fn reorder(own: &mut [Mat<Complex>], like: &Mat<Complex>) {
    let (count, mut order) = (like.ncols(), Vec::new());
    for wanted in like.row(0).iter() {
        let distance = |at: &usize| modulus(own[0][(0, *at)] - wanted);
        order.extend((0..count).filter(|at| !order.contains(at)).min_by(|a, b| distance(a).total_cmp(&distance(b))));
    }
    for matrix in own {
        *matrix = Mat::from_fn(matrix.nrows(), count, |row, column| matrix[(row, order[column])]);
    }
}

impl Task {
    /// The same factorization, as near to `like` as it can be. Elements of `like` that are not known are zero.
    pub fn aligned(self, results: &[Complex], like: &[Complex]) -> Vec<Complex> {
        let (mut own, like) = (self.split(results), self.split(like));
        // The result whose columns have a free phase, and the one whose rows take the opposite phase.
        let (columns, rows) = match self.kind {
            Kind::Qr | Kind::FullQr => (0, Some(1)),
            Kind::Svd | Kind::FullSvd => (0, Some(2)),
            Kind::Eigh | Kind::Eig => (1, None),
            _ => return results.to_vec(),
        };
        if self.kind == Kind::Eig && like[0].norm_max() > 0.0 {
            reorder(&mut own, &like[0]);
        }
        for index in 0..own[columns].ncols().max(rows.map_or(0, |rows| own[rows].nrows())) {
            let of_rows = rows.map_or(Complex::ZERO, |rows| overlap(&own[rows], &like[rows], index, true).conj());
            let total = overlap(&own[columns], &like[columns], index, false) + of_rows;
            let phase = Some(total / modulus(total)).filter(|phase| phase.is_finite()).unwrap_or(ONE);
            if index < own[columns].ncols() {
                own[columns].col_mut(index).iter_mut().for_each(|element| *element *= phase);
            }
            if let Some(rows) = rows.filter(|&rows| index < own[rows].nrows()) {
                own[rows].row_mut(index).iter_mut().for_each(|element| *element *= phase.conj());
            }
        }
        flattened(&own)
    }

    /// A move of the results, without the part that would leave their vectors no longer orthonormal to first order.
    /// Vectors that are free, as those of a null space, move far, and that part is then large.
    pub fn keeping_orthonormal(self, results: &[Complex], moves: &[Complex]) -> Vec<Complex> {
        let (own, mut moves) = (self.split(results), self.split(moves));
        let turning = |vectors: MatRef<Complex>, by: MatRef<Complex>| {
            let overlaps = vectors.adjoint() * by;
            by - vectors * (&overlaps + overlaps.adjoint()) * Scale(ONE / 2.0)
        };
        let (columns, rows) = match self.kind {
            Kind::Qr | Kind::FullQr => (Some(0), None),
            Kind::Svd | Kind::FullSvd => (Some(0), Some(2)),
            Kind::Eigh => (Some(1), None),
            _ => (None, None),
        };
        if let Some(nth) = columns {
            moves[nth] = turning(own[nth].as_ref(), moves[nth].as_ref());
        }
        if let Some(nth) = rows {
            moves[nth] = turning(own[nth].transpose(), moves[nth].transpose()).transpose().to_owned();
        }
        flattened(&moves)
    }
}
