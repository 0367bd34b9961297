//! Chooses the instruction set at run time.

use fearless_simd::{Simd, SimdBase};

/// Evaluates `$body` with `$simd` bound to the best instruction set, compiled once for each.
///
/// Whatever the body calls with vectors must be `#[inline(always)]`, and no vector may enter a closure:
/// code that is not inlined loses the target features.
macro_rules! with_simd {
    ($simd:ident => $body:expr) => {{
        #[cfg(target_arch = "x86_64")]
        {
            use fearless_simd::Simd as _;
            // Three levels, where `dispatch!` has four: SSE4.2 would add a third to the build for little use.
            let level = $crate::cpu::simd::x86_level();
            if let Some($simd) = level.as_avx512() {
                $simd.vectorize(
                    #[inline(always)]
                    || $body,
                )
            } else if let Some($simd) = level.as_avx2() {
                $simd.vectorize(
                    #[inline(always)]
                    || $body,
                )
            } else {
                let $simd = level.as_sse2().expect("x86-64 has SSE2");
                $body
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            fearless_simd::dispatch!(fearless_simd::Level::new(), $simd => $body)
        }
    }};
}
pub(super) use with_simd;

pub(super) const fn is_sse2<S: Simd>() -> bool {
    cfg!(target_arch = "x86_64") && S::f32s::LEN == 4
}

/// Inlines a long vector expression, except under SSE2, where it is a call. There its code is longest, and
/// processors without AVX2 are too rare to be worth a third of the build.
macro_rules! shared_on_sse2 {
    ($expression:expr) => {
        if const { $crate::cpu::simd::is_sse2::<S>() } { $crate::cpu::simd::call(|| $expression) } else { $expression }
    };
}
pub(super) use shared_on_sse2;

#[inline(never)]
pub(super) fn call<T>(function: impl FnOnce() -> T) -> T {
    function()
}

/// The best level of this processor, unless `LASTBIT_SIMD` (`avx2` or `sse2`) holds it lower.
#[cfg(target_arch = "x86_64")]
pub(super) fn x86_level() -> fearless_simd::Level {
    use fearless_simd::Level;
    static LEVEL: std::sync::LazyLock<Level> = std::sync::LazyLock::new(|| {
        let best = Level::new();
        match std::env::var("LASTBIT_SIMD").as_deref() {
            Ok("avx2") => best.as_avx2().map_or(best, Level::Avx2),
            Ok("sse2") => best.as_sse2().map_or(best, Level::Sse2),
            _ => best,
        }
    });
    *LEVEL
}

/// Hints that `count` elements from `at` on will be read soon. They need not exist.
#[inline(always)]
pub(super) fn prefetch<T>(elements: &[T], at: usize, count: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..count * size_of::<T>()).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        #[expect(unsafe_code, reason = "the intrinsic needs SSE, which x86-64 always has")]
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(elements.as_ptr().wrapping_add(at).cast::<i8>().wrapping_add(offset))
        };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (elements, at, count);
}
