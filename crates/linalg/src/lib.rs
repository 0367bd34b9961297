//! Solves and factorizations in complex float64, by `faer`, and the properties that define them.
//!
//! A crate of its own, so that `faer`'s generic code is compiled once. Real matrices stay real through it. Each matrix
//! is row-major, and a kind's results lie one after the other.

mod alignment;
mod properties;

use faer::linalg::solvers::Solve;
use faer::{Mat, MatRef, Side};
use serde::{Deserialize, Serialize};

pub use faer::c64 as Complex;
pub use properties::Breach;

const ONE: Complex = Complex::ONE;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Of `[A B]`, the `X` with `A X = B`.
    Solve,
    /// The determinant, its sign, and the logarithm of its size.
    Determinant,
    /// `L` and `U` in one matrix, and LAPACK's row exchanges.
    PackedLu,
    /// `P`, `L` and `U`.
    Lu,
    /// Of a row of LAPACK's row exchanges, one for each row: the matrix `P`.
    Permutation,
    /// From the lower triangle.
    Cholesky,
    Qr,
    FullQr,
    /// Values in rising order and vectors, from the lower triangle.
    Eigh,
    Eig,
    /// `U`, the values in falling order, and the adjoint of `V`.
    Svd,
    FullSvd,
}

/// A kind, for matrices of one shape.
#[derive(Debug, Clone, Copy)]
pub struct Task {
    pub kind: Kind,
    pub rows: usize,
    pub columns: usize,
}

fn modulus(z: Complex) -> f64 {
    z.re.hypot(z.im)
}

fn matrix(elements: &[Complex], (rows, columns): (usize, usize)) -> Mat<Complex> {
    Mat::from_fn(rows, columns, |row, column| elements[row * columns + column])
}

fn row_of(len: usize, element: impl Fn(usize) -> Complex) -> Mat<Complex> {
    Mat::from_fn(1, len, |_, at| element(at))
}

fn flattened(matrices: &[Mat<Complex>]) -> Vec<Complex> {
    matrices.iter().flat_map(|own| own.row_iter().flat_map(|row| row.iter().copied())).collect()
}

/// The matrix `P` of `A = P L U`, where row `i` of `L U` is row `sources[i]` of `A`.
fn permutation(sources: &[usize]) -> Mat<Complex> {
    Mat::from_fn(sources.len(), sources.len(), |row, column| f64::from(sources[column] == row).into())
}

/// Exchanges count from 1. None if one names no row.
fn sources_after(exchanges: MatRef<Complex>, rows: usize) -> Option<Vec<usize>> {
    let mut sources: Vec<usize> = (0..rows).collect();
    for (row, other) in exchanges.row(0).iter().enumerate() {
        sources.swap(row, (other.re as usize).checked_sub(1).filter(|&other| other < rows)?);
    }
    Some(sources)
}

fn exchanges_for(sources: &[usize]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..sources.len()).collect();
    let exchange = |(row, source): (usize, &usize)| {
        let other = row + order[row..].iter().position(|own| own == source).unwrap_or_default();
        order.swap(row, other);
        other
    };
    sources.iter().enumerate().map(exchange).collect()
}

fn determinant(a: &Mat<Complex>) -> Vec<Mat<Complex>> {
    let lu = a.partial_piv_lu();
    let exchanges = exchanges_for(lu.P().arrays().0).into_iter().enumerate();
    let mut sign: Complex = exchanges.map(|(row, other)| if row == other { ONE } else { -ONE }).product();
    let mut size = 0.0;
    // What follows a zero pivot is not defined.
    for pivot in lu.U().diagonal().column_vector().iter() {
        (sign, size) = if sign * pivot == Complex::ZERO || size == f64::NEG_INFINITY {
            (Complex::ZERO, f64::NEG_INFINITY)
        } else {
            (sign * pivot / modulus(*pivot), size + modulus(*pivot).ln())
        };
    }
    [sign * size.exp(), sign, size.into()].map(|value| row_of(1, |_| value)).into()
}

impl Task {
    /// The rows and columns of each result. None if the kind is not for such matrices.
    pub fn shapes(self) -> Option<Vec<(usize, usize)>> {
        let (m, n, k) = (self.rows, self.columns, self.rows.min(self.columns));
        Some(match self.kind {
            _ if k == 0 => return None,
            Kind::Solve if n > m => vec![(m, n - m)],
            Kind::Determinant if m == n => vec![(1, 1); 3],
            Kind::PackedLu => vec![(m, n), (1, k)],
            Kind::Lu => vec![(m, m), (m, k), (k, n)],
            Kind::Permutation if m == 1 => vec![(n, n)],
            Kind::Cholesky if m == n => vec![(n, n)],
            Kind::Qr => vec![(m, k), (k, n)],
            Kind::FullQr => vec![(m, m), (m, n)],
            Kind::Eigh | Kind::Eig if m == n => vec![(1, n), (n, n)],
            Kind::Svd => vec![(m, k), (1, k), (k, n)],
            Kind::FullSvd => vec![(m, m), (1, k), (n, n)],
            _ => return None,
        })
    }

    /// The number of elements in each result.
    pub fn sizes(self) -> Vec<usize> {
        self.shapes().unwrap_or_default().into_iter().map(|(rows, columns)| rows * columns).collect()
    }

    fn split(self, mut results: &[Complex]) -> Vec<Mat<Complex>> {
        let next = |shape: (usize, usize)| matrix(results.split_off(..shape.0 * shape.1).unwrap_or_default(), shape);
        self.shapes().unwrap_or_default().into_iter().map(next).collect()
    }

    /// NaN where there are none, as for a matrix that is not finite.
    pub fn results(self, elements: &[Complex]) -> Vec<Complex> {
        let is_finite = elements.iter().all(|element| element.is_finite());
        let found = is_finite.then(|| self.factors(&matrix(elements, (self.rows, self.columns)))).flatten();
        found.map_or_else(|| vec![f64::NAN.into(); self.sizes().iter().sum()], |found| flattened(&found))
    }

    fn factors(self, a: &Mat<Complex>) -> Option<Vec<Mat<Complex>>> {
        let (m, n, k) = (self.rows, self.columns, self.rows.min(self.columns));
        Some(match self.kind {
            Kind::Solve => vec![a.subcols(0, m).partial_piv_lu().solve(a.subcols(m, n - m))],
            Kind::Determinant => determinant(a),
            Kind::PackedLu => {
                let lu = a.partial_piv_lu();
                let packed = Mat::from_fn(m, n, |i, j| if i > j { lu.L()[(i, j)] } else { lu.U()[(i, j)] });
                let exchanges = exchanges_for(lu.P().arrays().0);
                vec![packed, row_of(k, |row| (exchanges[row] as f64 + 1.0).into())]
            }
            Kind::Lu => {
                let lu = a.partial_piv_lu();
                vec![permutation(lu.P().arrays().0), lu.L().to_owned(), lu.U().to_owned()]
            }
            Kind::Permutation => vec![permutation(&sources_after(a.as_ref(), n)?)],
            Kind::Cholesky => vec![a.llt(Side::Lower).ok()?.L().to_owned()],
            Kind::Qr => {
                let qr = a.qr();
                vec![qr.compute_thin_Q(), qr.thin_R().to_owned()]
            }
            Kind::FullQr => {
                let qr = a.qr();
                let padded = Mat::from_fn(m, n, |i, j| if i < k { qr.thin_R()[(i, j)] } else { Complex::ZERO });
                vec![qr.compute_Q(), padded]
            }
            Kind::Eigh => {
                let eigen = properties::hermitian(a).self_adjoint_eigen(Side::Lower).ok()?;
                vec![row_of(n, |at| eigen.S()[at]), eigen.U().to_owned()]
            }
            Kind::Eig => {
                let eigen = a.eigen().ok()?;
                let sizes: Vec<f64> = eigen.U().col_iter().map(|column| column.norm_l2()).collect();
                vec![row_of(n, |at| eigen.S()[at]), Mat::from_fn(n, n, |i, j| eigen.U()[(i, j)] / sizes[j])]
            }
            Kind::Svd | Kind::FullSvd => {
                let svd = if self.kind == Kind::Svd { a.thin_svd() } else { a.svd() }.ok()?;
                vec![svd.U().to_owned(), row_of(k, |at| svd.S()[at]), svd.V().adjoint().to_owned()]
            }
        })
    }
}
