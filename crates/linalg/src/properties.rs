//! The properties that define a right result, for any choice of signs, pivots or bases.

use faer::{Mat, MatRef};

use crate::{Complex, Kind, ONE, Task, matrix, modulus, permutation, sources_after};

/// A property, and how far results are from it: as a multiple of the backward-error bound for a unit roundoff of 1.
#[derive(Debug, Clone, Copy)]
pub struct Breach {
    pub property: &'static str,
    pub size: f64,
    /// The residual is systematic: it lies along one direction, unlike rounding error.
    pub is_directed: bool,
}

fn relative(property: &'static str, residual: f64, scale: f64) -> Breach {
    let size = if residual == 0.0 { 0.0 } else { residual / scale };
    Breach { property, size: if size.is_nan() { f64::INFINITY } else { size }, is_directed: false }
}

fn exact(property: &'static str, holds: bool) -> Breach {
    Breach { property, size: if holds { 0.0 } else { f64::INFINITY }, is_directed: false }
}

pub(crate) fn hermitian(a: &Mat<Complex>) -> Mat<Complex> {
    Mat::from_fn(a.nrows(), a.ncols(), |i, j| match i.cmp(&j) {
        std::cmp::Ordering::Greater => a[(i, j)],
        std::cmp::Ordering::Equal => a[(i, j)].re.into(),
        std::cmp::Ordering::Less => a[(j, i)].conj(),
    })
}

fn is_upper(a: MatRef<Complex>) -> bool {
    (0..a.nrows()).all(|i| (0..i.min(a.ncols())).all(|j| a[(i, j)] == Complex::ZERO))
}

fn orthonormal(property: &'static str, q: &Mat<Complex>) -> Breach {
    let identity = Mat::<Complex>::identity(q.ncols(), q.ncols());
    relative(property, (q.adjoint() * q - &identity).norm_l2(), identity.norm_l2())
}

/// The first columns of `left`, each times its value.
fn scaled(left: &Mat<Complex>, values: &Mat<Complex>) -> Mat<Complex> {
    Mat::from_fn(left.nrows(), values.ncols(), |i, j| left[(i, j)] * values[(0, j)])
}

/// The worst column of a residual. Elimination does not care how the columns of `a` are scaled, or its rows if it
/// works on the transpose, so small rows or columns must not hide behind large ones.
fn worst_column(a: MatRef<Complex>, x: MatRef<Complex>, residual: MatRef<Complex>) -> Breach {
    let (rows, columns): (Vec<f64>, Vec<f64>) =
        (0..a.nrows()).map(|at| (a.row(at).norm_l2(), a.col(at).norm_l2())).unzip();
    let norm = |values: &dyn Fn(usize) -> f64| (0..a.nrows()).map(values).fold(0.0, f64::hypot);
    let size = |k: usize| {
        let by_columns = relative("", residual.col(k).norm_l2(), norm(&|at| columns[at] * modulus(x[(at, k)])));
        let by_rows = relative("", norm(&|at| modulus(residual[(at, k)]) / rows[at]), x.col(k).norm_l2());
        by_columns.size.min(by_rows.size)
    };
    relative("A X = B", (0..x.ncols()).map(size).fold(0.0, f64::max), 1.0)
}

/// The part of a residual that lies along the solution, the right-hand side or a column of `a`, or in one row, beyond
/// what chance puts there. A wrong factor, ridge, unknown or row leaves such a residual, however ill-conditioned
/// `a` is.
fn directed_part(
    a: MatRef<Complex>,
    b: MatRef<Complex>,
    x: MatRef<Complex>,
    residual: MatRef<Complex>,
) -> Mat<Complex> {
    const CHANCE: f64 = 6.0;
    let (on_columns, lengths) =
        (a.adjoint() * residual, a.col_iter().map(|column| column.norm_l2()).collect::<Vec<_>>());
    let share = |k: usize| {
        let (own, whole) = (residual.col(k), residual.col(k).norm_l2());
        let along = [b.col(k), x.col(k)].map(|direction| modulus(direction.adjoint() * own) / direction.norm_l2());
        let columns = on_columns.col(k).iter().zip(&lengths).map(|(&along, length)| modulus(along) / length);
        let most = own.iter().map(|&element| modulus(element)).chain(along).chain(columns).fold(0.0, f64::max) / whole;
        (most - CHANCE * ((1.0 - most * most).max(0.0) / own.nrows() as f64).sqrt()).max(0.0)
    };
    let shares: Vec<f64> = (0..x.ncols()).map(share).collect();
    Mat::from_fn(x.nrows(), x.ncols(), |row, k| residual[(row, k)] * shares[k])
}

/// An inverse may be good from the left and not from the right. `bound` is that of the whole residual.
fn solved(a: MatRef<Complex>, b: MatRef<Complex>, x: &Mat<Complex>, bound: f64) -> Breach {
    // Few unknowns share a residual of some roundings among few directions, and long sums lose more.
    let root = (a.nrows() as f64).sqrt();
    let bound_of_direction = (64.0 / root).max(4.0 + root / 2.0);
    let worst = |a, b, x, residual: MatRef<Complex>| {
        let (whole, part) =
            (worst_column(a, x, residual), worst_column(a, x, directed_part(a, b, x, residual).as_ref()));
        let size = part.size * bound / bound_of_direction;
        Breach { size: whole.size.max(size), is_directed: size >= whole.size, ..whole }
    };
    let right = worst(a, b, x.as_ref(), (a * x - b).as_ref());
    let is_inverse = b.ncols() == b.nrows() && b == Mat::<Complex>::identity(a.nrows(), a.nrows());
    let left = is_inverse.then(|| worst(a.transpose(), b, x.transpose(), (x * a - b).transpose()));
    left.filter(|left| left.size < right.size).unwrap_or(right)
}

impl Task {
    /// The property that results are furthest from. None for a kind whose results are unique and have none.
    pub fn breach(self, elements: &[Complex], results: &[Complex]) -> Option<Breach> {
        let (m, n, k) = (self.rows, self.columns, self.rows.min(self.columns));
        let (a, own) = (matrix(elements, (m, n)), self.split(results));
        let equals = |property, a: &Mat<Complex>, product: Mat<Complex>| {
            relative(property, (product - a).norm_l2(), a.norm_l2())
        };
        let real_parts = |values: &Mat<Complex>| values.row(0).iter().map(|value| value.re).collect::<Vec<_>>();
        // LAPACK's own tests allow 30 n in the 1-norm. Its residuals are near 5 for small n, and under n for large.
        let bound = 32.0 + 2.0 * if self.kind == Kind::Solve { m } else { m.max(n) } as f64;
        let breaches = match (self.kind, &own[..]) {
            (Kind::Solve, [x]) => vec![solved(a.subcols(0, m), a.subcols(m, n - m), x, bound)],
            (Kind::PackedLu, [packed, exchanges]) => {
                let lower = Mat::from_fn(m, k, |i, j| if i > j { packed[(i, j)] } else { f64::from(i == j).into() });
                let upper = Mat::from_fn(k, n, |i, j| if i <= j { packed[(i, j)] } else { Complex::ZERO });
                let sources = sources_after(exchanges.as_ref(), m);
                let product = sources.map(|sources| equals("A = P L U", &a, permutation(&sources) * (lower * upper)));
                vec![product.unwrap_or(exact("each pivot is a row", false))]
            }
            (Kind::Lu, [p, lower, upper]) => {
                let has_bits =
                    p.col_iter().flat_map(|column| column.iter()).all(|own| [Complex::ZERO, ONE].contains(own));
                let is_unit = is_upper(lower.transpose()) && (0..k).all(|at| lower[(at, at)] == ONE);
                vec![
                    exact("P is a permutation", has_bits && orthonormal("", p).size == 0.0),
                    exact("L is lower triangular with ones, and U upper", is_unit && is_upper(upper.as_ref())),
                    equals("A = P L U", &a, p * (lower * upper)),
                ]
            }
            (Kind::Cholesky, [lower]) => {
                let is_positive = (0..n).all(|at| lower[(at, at)].re > 0.0 && lower[(at, at)].im == 0.0);
                // The algorithm does not care how the diagonal is scaled.
                let leveled = |of: Mat<Complex>| {
                    Mat::from_fn(n, n, |i, j| of[(i, j)] / (a[(i, i)].re.sqrt() * a[(j, j)].re.sqrt()))
                };
                vec![
                    exact(
                        "the factor is triangular, with a positive diagonal",
                        is_positive && is_upper(lower.transpose()),
                    ),
                    equals("A = L L^H", &leveled(hermitian(&a)), leveled(lower * lower.adjoint())),
                ]
            }
            (Kind::Qr | Kind::FullQr, [q, r]) => vec![
                exact("R is upper triangular", is_upper(r.as_ref())),
                orthonormal("Q is orthonormal", q),
                equals("A = Q R", &a, q * r),
            ],
            (Kind::Eigh, [values, vectors]) => vec![
                exact("the values rise", real_parts(values).is_sorted()),
                orthonormal("V is orthonormal", vectors),
                equals("A = V diag(w) V^H", &hermitian(&a), scaled(vectors, values) * vectors.adjoint()),
            ],
            (Kind::Eig, [values, vectors]) => {
                let lengths = vectors.col_iter().map(|column| (column.norm_l2() - 1.0).abs()).fold(0.0, f64::max);
                // The residual alone would accept one pair given twice.
                let trace: Complex = (0..n).map(|at| a[(at, at)] - values[(0, at)]).sum();
                vec![
                    relative("each vector has length 1", lengths, 1.0),
                    relative("A V = V diag(w)", (&a * vectors - scaled(vectors, values)).norm_l2(), a.norm_l2()),
                    relative("the values sum to the trace", modulus(trace), a.norm_l2() * (n as f64).sqrt()),
                ]
            }
            (Kind::Svd | Kind::FullSvd, [u, values, vh]) => vec![
                exact(
                    "the values fall, and are not negative",
                    [real_parts(values), vec![0.0]].concat().is_sorted_by(|a, b| a >= b),
                ),
                orthonormal("U is orthonormal", u),
                orthonormal("V is orthonormal", &vh.adjoint().to_owned()),
                equals("A = U diag(S) V^H", &a, scaled(u, values) * vh.subrows(0, k)),
            ],
            _ => return None,
        };
        let worst = breaches.into_iter().reduce(|a, b| if b.size > a.size { b } else { a })?;
        Some(Breach { size: worst.size / bound, ..worst })
    }
}
