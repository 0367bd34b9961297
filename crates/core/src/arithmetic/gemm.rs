//! A safe face for the GEMM library, whose interface is raw pointers.
#![allow(unsafe_code)]

use std::ops::Range;

/// `out += a * b` for row-major matrices of `rows x depth` and `depth x columns`, on this thread.
pub(super) fn add_product(out: &mut [f64], a: &[f64], b: &[f64], depth: usize) {
    add_terms(out, a, b, depth, 0..depth);
}

/// The same for only some terms of each sum.
pub(super) fn add_terms(out: &mut [f64], a: &[f64], b: &[f64], depth: usize, terms: Range<usize>) {
    let (rows, columns) = (a.len() / depth, b.len() / depth);
    assert!(out.len() == rows * columns && terms.start < terms.end && terms.end <= depth);
    let (wide, deep) = (columns as isize, depth as isize);
    // SAFETY: the three slices hold whole matrices, the terms lie within them, and `out` is borrowed exclusively.
    unsafe {
        gemm::gemm(
            rows,
            columns,
            terms.len(),
            out.as_mut_ptr(),
            1,
            wide,
            true,
            a[terms.start..].as_ptr(),
            1,
            deep,
            b[terms.start * columns..].as_ptr(),
            1,
            wide,
            1.0,
            1.0,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}
