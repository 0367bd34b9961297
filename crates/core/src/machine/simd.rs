//! Chooses the instruction set at run time.
//!
//! Loops are plain Rust that the compiler vectorises once per level. A multiply is fused with an
//! add only where the source says so, so every level gives the same bits.

use std::sync::LazyLock;

use fearless_simd::Level;

/// The best level of this processor, unless `LASTBIT_SIMD` holds it lower.
static ALLOWED: LazyLock<Level> = LazyLock::new(|| match std::env::var("LASTBIT_SIMD").as_deref() {
    #[cfg(target_arch = "x86_64")]
    Ok("avx2") if let Some(avx2) = Level::new().as_avx2() => Level::Avx2(avx2),
    Ok("sse2") => Level::baseline(),
    _ => Level::new(),
});

/// Compiles a block once per instruction set and runs the best one that this processor has.
/// Whatever the block calls must be `#[inline(always)]` to benefit.
#[macro_export]
macro_rules! vectorised {
    ($body:block) => {
        $crate::vectorised!(_simd => $body)
    };
    ($simd:ident => $body:block) => {{
        // `dispatch!` would also compile for SSE4.2, which lengthens the build and serves few users.
        #[cfg(target_arch = "x86_64")]
        match $crate::machine::simd::level() {
            fearless_simd::Level::Avx512($simd) => fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body),
            fearless_simd::Level::Avx2($simd) => fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body),
            level => {
                let $simd = level.as_sse2().expect("x86-64 has SSE2");
                $body
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            fearless_simd::dispatch!($crate::machine::simd::level(), $simd => $body)
        }
    }};
}
pub(crate) use vectorised;

/// `if` with both sides computed. A load on one side alone would keep its loop from being vectorised.
#[inline(always)]
pub(crate) fn pick(condition: bool, yes: f64, no: f64) -> f64 {
    std::hint::select_unpredictable(condition, yes, no)
}

/// Starts on a cache line, so that no vector lies across two.
#[repr(align(64))]
pub(crate) struct Aligned<T>(pub T);

/// The sum of a function of each number, in an order that no instruction set changes.
#[inline]
pub(crate) fn total_of(numbers: &[f64], of: impl Fn(f64) -> f64) -> f64 {
    let (rows, rest) = numbers.as_chunks::<16>();
    let total = rest.iter().map(|&number| of(number)).sum::<f64>();
    if rows.is_empty() {
        return total;
    }
    let lanes = vectorised!({
        let mut lanes = [0.0; 16];
        for row in rows {
            for (lane, &number) in lanes.iter_mut().zip(row) {
                *lane += of(number);
            }
        }
        lanes
    });
    let half = |lanes: &[f64]| lanes[0] + lanes[1];
    let eight: [f64; 8] = std::array::from_fn(|lane| lanes[lane] + lanes[lane + 8]);
    let four: [f64; 4] = std::array::from_fn(|lane| eight[lane] + eight[lane + 4]);
    total + (half(&four[..2]) + half(&four[2..]))
}

/// The largest value of a function of the numbers that some slices have at one index. NaN does not count.
#[inline(always)]
pub(crate) fn largest_of<const N: usize>(slices: [&[f64]; N], of: impl Fn([f64; N]) -> f64) -> f64 {
    let (len, larger) = (slices[0].len(), |a: f64, b: f64| pick(b > a, b, a));
    let lanes = vectorised!({
        let mut lanes = [f64::NEG_INFINITY; 16];
        for first in (0..len / 16).map(|row| 16 * row) {
            let mut rows = [[0.0; 16]; N];
            rows.iter_mut().zip(slices).for_each(|(row, slice)| row.copy_from_slice(&slice[first..first + 16]));
            for (nth, lane) in lanes.iter_mut().enumerate() {
                let mut numbers = [0.0; N];
                numbers.iter_mut().zip(&rows).for_each(|(number, row)| *number = row[nth]);
                *lane = larger(*lane, of(numbers));
            }
        }
        lanes
    });
    lanes
        .into_iter()
        .chain((len / 16 * 16..len).map(|at| of(slices.map(|slice| slice[at]))))
        .fold(f64::NEG_INFINITY, larger)
}

/// The position of the first number that equals `value`.
pub(crate) fn position_of(numbers: &[f64], value: f64) -> Option<usize> {
    let rows = numbers.as_chunks::<32>().0;
    let row = vectorised!({ rows.iter().position(|row| row.iter().fold(false, |any, &own| any | (own == value))) });
    let first = 32 * row.unwrap_or(rows.len());
    numbers[first..].iter().position(|&own| own == value).map(|at| first + at)
}

/// [`slice::fill`], with the widest stores where there is room for them.
#[inline(always)]
pub(crate) fn fill<T: Copy>(slice: &mut [T], value: T) {
    if slice.len() < 32 { slice.fill(value) } else { vectorised!({ slice.fill(value) }) }
}

#[cfg(test)]
thread_local!(static FORCED: std::cell::Cell<Option<Level>> = const { std::cell::Cell::new(None) });

#[inline]
pub fn level() -> Level {
    #[cfg(test)]
    if let Some(level) = FORCED.get() {
        return level;
    }
    *ALLOWED
}

/// Runs `test` on this thread once for each instruction set that the processor has.
#[cfg(test)]
pub(crate) fn on_every_level(mut test: impl FnMut()) {
    let best = Level::new();
    let levels = [best, Level::baseline()];
    #[cfg(target_arch = "x86_64")]
    let levels = levels.into_iter().chain(best.as_avx2().map(Level::Avx2));
    for level in levels {
        FORCED.set(Some(level));
        test();
    }
    FORCED.set(None);
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    fn widen_with_f16c(_avx2: Avx2, halves: &[[u8; 16]], floats: &mut [[f32; 8]]) {
        for (from, to) in halves.iter().zip(floats) {
            *to = bytemuck::cast(std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(*from)));
        }
    }
);

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    fn prefetch_lines(_avx2: Avx2, bytes: &[u8]) {
        for byte in bytes.iter().step_by(64) {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(std::ptr::from_ref(byte).cast());
        }
    }
);

/// Asks for memory that will be read after the next stretch of arithmetic.
#[inline(always)]
pub(crate) fn prefetch(bytes: &[u8]) {
    prefetch_on(level(), bytes);
}

/// For a vectorised loop, in which looking the level up would drive the totals out of their registers.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
#[inline(always)]
pub(crate) fn prefetch_on(level: Level, bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = level.as_avx2() {
        prefetch_lines(avx2, bytes);
    }
}

#[inline(always)]
pub fn widen_half(bits: u16) -> f32 {
    let size = u32::from(bits & 0x7fff) << 13;
    let wide = match bits & 0x7c00 {
        0x7c00 => f32::from_bits(size | 0x7f80_0000),
        0 => f32::from_bits(size + (113 << 23)) - f32::from_bits(113 << 23),
        _ => f32::from_bits(size + (112 << 23)),
    };
    f32::from_bits(wide.to_bits() | u32::from(bits & 0x8000) << 16)
}

/// Converts packed float16 values to float32.
pub(crate) fn widen_halves(bytes: &[u8], floats: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    let done = level().as_avx2().map_or(0, |avx2| {
        widen_with_f16c(avx2, bytes.as_chunks().0, floats.as_chunks_mut().0);
        floats.len() / 8 * 8
    });
    #[cfg(not(target_arch = "x86_64"))]
    let done = 0;
    for (from, to) in bytes[2 * done..].as_chunks().0.iter().zip(&mut floats[done..]) {
        *to = widen_half(u16::from_ne_bytes(*from));
    }
}
