//! A safe face for the GEMM library, whose interface is raw pointers.
#![allow(unsafe_code)]

use std::ops::Range;

/// The types that the library multiplies.
pub(crate) trait Float: Copy + 'static {
    const ONE: Self;
}

impl Float for f32 {
    const ONE: Self = 1.0;
}

impl Float for f64 {
    const ONE: Self = 1.0;
}

/// `out += a * b` for row-major matrices of `rows x depth` and `depth x columns`, on this thread.
pub(super) fn add_product(out: &mut [f64], a: &[f64], b: &[f64], depth: usize) {
    add_terms(out, a, b, depth, 0..depth);
}

/// The same for only some terms of each sum.
pub(super) fn add_terms(out: &mut [f64], a: &[f64], b: &[f64], depth: usize, terms: Range<usize>) {
    let (rows, columns) = (a.len() / depth, b.len() / depth);
    assert!(out.len() == rows * columns && terms.start < terms.end && terms.end <= depth);
    let sizes = [rows, terms.len(), columns];
    let (a, b) = (&a[terms.start..], &b[terms.start * columns..]);
    add_strided_product(sizes, (out, [columns, 1]), (a, [depth, 1]), (b, [columns, 1]));
}

/// The same for matrices that come with the distances between their rows and between their columns.
pub(crate) fn add_strided_product<T: Float>(
    [rows, depth, columns]: [usize; 3],
    (out, to): (&mut [T], [usize; 2]),
    (a, left): (&[T], [usize; 2]),
    (b, right): (&[T], [usize; 2]),
) {
    if rows * depth * columns == 0 {
        return;
    }
    let last = |steps: [usize; 2], down: usize, across: usize| steps[0] * (down - 1) + steps[1] * (across - 1);
    assert!(last(to, rows, columns) < out.len() && last(left, rows, depth) < a.len());
    assert!(last(right, depth, columns) < b.len() && to[0] >= columns && to[1] == 1);
    // SAFETY: the slices hold whole matrices, the rows of `out` do not overlap, and it is borrowed exclusively.
    unsafe {
        gemm::gemm(
            rows,
            columns,
            depth,
            out.as_mut_ptr(),
            1,
            to[0] as isize,
            true,
            a.as_ptr(),
            left[1] as isize,
            left[0] as isize,
            b.as_ptr(),
            right[1] as isize,
            right[0] as isize,
            T::ONE,
            T::ONE,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}
