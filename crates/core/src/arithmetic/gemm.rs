//! A safe face for the GEMM library, whose interface is raw pointers.
#![allow(unsafe_code)]

/// `out += a * b` for row-major matrices of `rows x depth` and `depth x columns`, on this thread.
pub(super) fn add_product(out: &mut [f64], a: &[f64], b: &[f64], depth: usize) {
    let (rows, columns) = (a.len() / depth, b.len() / depth);
    assert_eq!(out.len(), rows * columns);
    let (wide, deep) = (columns as isize, depth as isize);
    // SAFETY: the three slices hold whole matrices of these sizes, and `out` is borrowed exclusively.
    unsafe {
        gemm::gemm(
            rows,
            columns,
            depth,
            out.as_mut_ptr(),
            1,
            wide,
            true,
            a.as_ptr(),
            1,
            deep,
            b.as_ptr(),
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
