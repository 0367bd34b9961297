//! Eigen's square roots: the processor's estimate, and one step of Newton's method. Each maker's estimate has other bits.

use crate::formula::Map;

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn estimate(x: f32) -> f32 {
    use std::arch::x86_64::{_mm_cvtss_f32, _mm_rsqrt_ss, _mm_set_ss};
    // SAFETY: these need only SSE, which every x86-64 processor has.
    unsafe { _mm_cvtss_f32(_mm_rsqrt_ss(_mm_set_ss(x))) }
}

#[cfg(not(target_arch = "x86_64"))]
fn estimate(x: f32) -> f32 {
    1.0 / x.sqrt()
}

fn inverse_root(x: f32) -> f32 {
    let y = estimate(x);
    if x.is_normal() { y * (y * (x * -0.5 * y) + 1.5) } else { y }
}

fn root(x: f32) -> f32 {
    let y = estimate(x);
    match x.is_subnormal() {
        true => 0.0,
        false if x.is_normal() => x * (y * (x * -0.5 * (y * y) + 1.5)),
        false => x.sqrt(),
    }
}

pub(super) fn function(map: Map) -> Option<fn(f64, f64) -> f64> {
    match map {
        Map::Sqrt => Some(|x, _| root(x as f32).into()),
        Map::Rsqrt => Some(|x, _| inverse_root(x as f32).into()),
        _ => None,
    }
}
