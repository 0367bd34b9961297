//! The four storage formats, and how each converts to the type that it is computed in.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, f64x8, u16x16, u32x16};

use super::lanes::{MAX_LANES, Real, Registers};

pub(super) trait Format: Copy + Send + Sync + 'static {
    type Stored: Pod + Send + Sync;
    type Wide: Real;
    /// Whether `Wide` has so much more range that sums and squares of stored values are always normal.
    const SPARE_RANGE: bool;
    const IS_16_BIT: bool = size_of::<Self::Stored>() == 2;
    /// Whether `Wide` has so many more digits that a long sum, or some cancellation, costs nothing.
    const SPARE_DIGITS: bool = false;
    const LANES: usize = Self::Wide::LANES;

    fn decode(stored: Self::Stored) -> f64;
    /// Rounds once, to nearest even.
    fn encode(value: f64) -> Self::Stored;
    /// Converts exactly `LANES` elements.
    fn widen<S: Simd>(simd: S, stored: &[Self::Stored]) -> Registers<S, Self::Wide>;
    fn narrow<S: Simd>(simd: S, wide: Registers<S, Self::Wide>, stored: &mut [Self::Stored]);

    /// Narrows and widens again.
    #[inline(always)]
    fn round<S: Simd>(simd: S, wide: Registers<S, Self::Wide>) -> Registers<S, Self::Wide> {
        let stored = &mut [Self::Stored::zeroed(); MAX_LANES][..Self::LANES];
        Self::narrow(simd, wide, stored);
        Self::widen(simd, stored)
    }
}

/// Calls a function that is generic over `Format` with the one for a dtype.
macro_rules! with_format {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            $crate::DType::F16 => $function::<$crate::cpu::format::F16>($($argument),*),
            $crate::DType::BF16 => $function::<$crate::cpu::format::BF16>($($argument),*),
            $crate::DType::F32 => $function::<$crate::cpu::format::F32>($($argument),*),
            $crate::DType::F64 => $function::<$crate::cpu::format::F64>($($argument),*),
        }
    };
}
pub(super) use with_format;

#[derive(Clone, Copy)]
pub(super) struct F16;
#[derive(Clone, Copy)]
pub(super) struct BF16;
#[derive(Clone, Copy)]
pub(super) struct F32;
#[derive(Clone, Copy)]
pub(super) struct F64;

impl Format for F16 {
    type Stored = u16;
    type Wide = f32;
    const SPARE_RANGE: bool = true;

    fn decode(stored: u16) -> f64 {
        f16_to_f32(stored).into()
    }

    fn encode(value: f64) -> u16 {
        f32_to_f16(round_to_odd(value))
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, stored: &[u16]) -> [f32x16<S>; 2] {
        [widen_f16(simd, &stored[..16]), widen_f16(simd, &stored[16..])]
    }

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, wide: [f32x16<S>; 2], stored: &mut [u16]) {
        narrow_f16(simd, wide[0]).store_slice(&mut stored[..16]);
        narrow_f16(simd, wide[1]).store_slice(&mut stored[16..]);
    }
}

impl Format for BF16 {
    type Stored = u16;
    type Wide = f32;
    const SPARE_RANGE: bool = false;

    fn decode(stored: u16) -> f64 {
        f32::from_bits(u32::from(stored) << 16).into()
    }

    fn encode(value: f64) -> u16 {
        let bits = round_to_odd(value).to_bits();
        if value.is_nan() { 0x7fc0 } else { ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, stored: &[u16]) -> [f32x16<S>; 2] {
        let (low, high) = simd.widen_u16x32(SimdBase::from_slice(simd, stored));
        [(low << 16).bitcast(), (high << 16).bitcast()]
    }

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, wide: [f32x16<S>; 2], stored: &mut [u16]) {
        simd.narrow_u32x16(round_bf16(simd, wide[0]), round_bf16(simd, wide[1])).store_slice(stored);
    }

    #[inline(always)]
    fn round<S: Simd>(simd: S, wide: [f32x16<S>; 2]) -> [f32x16<S>; 2] {
        [(round_bf16(simd, wide[0]) << 16).bitcast(), (round_bf16(simd, wide[1]) << 16).bitcast()]
    }
}

impl Format for F32 {
    type Stored = f32;
    type Wide = f64;
    const SPARE_RANGE: bool = true;
    const SPARE_DIGITS: bool = true;

    fn decode(stored: f32) -> f64 {
        stored.into()
    }

    fn encode(value: f64) -> f32 {
        value as f32
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, stored: &[f32]) -> [f64x8<S>; 2] {
        let (low, high) = simd.widen_f32x16(f32x16::from_slice(simd, stored));
        [low, high]
    }

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, wide: [f64x8<S>; 2], stored: &mut [f32]) {
        simd.narrow_f64x8(wide[0], wide[1]).store_slice(stored);
    }
}

impl Format for F64 {
    type Stored = f64;
    type Wide = f64;
    const SPARE_RANGE: bool = false;

    fn decode(stored: f64) -> f64 {
        stored
    }

    fn encode(value: f64) -> f64 {
        value
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, stored: &[f64]) -> [f64x8<S>; 2] {
        [f64x8::from_slice(simd, &stored[..8]), f64x8::from_slice(simd, &stored[8..])]
    }

    #[inline(always)]
    fn narrow<S: Simd>(_: S, wide: [f64x8<S>; 2], stored: &mut [f64]) {
        wide[0].store_slice(&mut stored[..8]);
        wide[1].store_slice(&mut stored[8..]);
    }
}

/// Keeps inexactness in the last bit, so that a second rounding, to 16 bits, acts as the only one.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || value.is_nan() {
        return nearest;
    }
    let went_up = f64::from(nearest).abs() > value.abs();
    f32::from_bits((nearest.to_bits() - u32::from(went_up)) | 1)
}

#[inline(always)]
fn round_bf16<S: Simd>(simd: S, wide: f32x16<S>) -> u32x16<S> {
    let bits: u32x16<S> = wide.bitcast();
    wide.is_nan().select(u32x16::splat(simd, 0x7fc0), (bits + 0x7fff + ((bits >> 16) & 1)) >> 16)
}

/// The difference between the exponent biases of float32 and float16, in place.
const F16_REBIAS: u32 = (127 - 15) << 23;

#[inline]
fn f16_to_f32(stored: u16) -> f32 {
    let magnitude = u32::from(stored & 0x7fff);
    let bits = match magnitude {
        ..0x0400 => (magnitude as f32 / 16_777_216.0).to_bits(),
        0x0400..0x7c00 => (magnitude << 13) + F16_REBIAS,
        _ => magnitude << 13 | f32::INFINITY.to_bits(),
    };
    f32::from_bits(bits | u32::from(stored & 0x8000) << 16)
}

#[inline]
fn f32_to_f16(value: f32) -> u16 {
    let (magnitude, bits) = (value.abs(), value.abs().to_bits());
    let rounded = if value.is_nan() {
        0x7e00
    } else if magnitude < 1.0 / 16384.0 {
        // Above one half, float32 has the spacing of float16's subnormals.
        (magnitude + 0.5).to_bits() - 0.5f32.to_bits()
    } else {
        ((bits - F16_REBIAS + 0x0fff + (bits >> 13 & 1)) >> 13).min(0x7c00)
    };
    (rounded | (value.to_bits() >> 16 & 0x8000)) as u16
}

#[inline(always)]
fn widen_f16<S: Simd>(simd: S, stored: &[u16]) -> f32x16<S> {
    #[inline(never)]
    fn portable(stored: [u16; 16]) -> [f32; 16] {
        stored.map(f16_to_f32)
    }
    let stored = u16x16::from_slice(simd, stored).to_array();
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        return f32x16::load_array(simd, x86::widen_avx512(avx512, stored));
    } else if let Some(avx2) = simd.level().as_avx2() {
        return f32x16::load_array(simd, x86::widen_avx2(avx2, stored));
    }
    f32x16::load_array(simd, portable(stored))
}

#[inline(always)]
fn narrow_f16<S: Simd>(simd: S, wide: f32x16<S>) -> u16x16<S> {
    #[inline(never)]
    fn portable(wide: [f32; 16]) -> [u16; 16] {
        wide.map(f32_to_f16)
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        return u16x16::load_array(simd, x86::narrow_avx512(avx512, wide.to_array()));
    } else if let Some(avx2) = simd.level().as_avx2() {
        return u16x16::load_array(simd, x86::narrow_avx2(avx2, wide.to_array()));
    }
    u16x16::load_array(simd, portable(wide.to_array()))
}

/// The float16 conversion instructions, which `fearless_simd` does not wrap.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use fearless_simd::kernel;

    kernel!(
        #[inline(always)]
        pub fn widen_avx512(_token: Avx512, stored: [u16; 16]) -> [f32; 16] {
            cast(_mm512_cvtph_ps(cast(stored)))
        }
    );
    kernel!(
        #[inline(always)]
        pub fn narrow_avx512(_token: Avx512, wide: [f32; 16]) -> [u16; 16] {
            cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(wide)))
        }
    );
    kernel!(
        #[inline(always)]
        pub fn widen_avx2(_token: Avx2, stored: [u16; 16]) -> [f32; 16] {
            let [low, high]: [__m128i; 2] = cast(stored);
            cast([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
        }
    );
    kernel!(
        #[inline(always)]
        pub fn narrow_avx2(_token: Avx2, wide: [f32; 16]) -> [u16; 16] {
            let [low, high]: [__m256; 2] = cast(wide);
            cast([
                _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(low),
                _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(high),
            ])
        }
    );
}

#[cfg(test)]
mod tests {
    use super::super::simd::with_simd;
    use super::*;

    /// Checks every finite value, every tie between neighbours, and the nearest numbers around each tie.
    fn rounds_to_nearest_even<F: Format<Stored = u16, Wide = f32>>(infinity: u16, one: u16) {
        assert_eq!((F::decode(one), F::decode(infinity)), (1.0, f64::INFINITY));
        assert!(F::decode(F::encode(f64::NAN)).is_nan());
        for bits in 0..infinity {
            let value = F::decode(bits);
            let gap = if bits + 1 == infinity { value - F::decode(bits - 1) } else { F::decode(bits + 1) - value };
            let (tie, even) = (value + gap / 2.0, bits + bits % 2);
            let expected = [bits, bits, even, bits + 1, even | 0x8000];
            assert_eq!([value, tie.next_down(), tie, tie.next_up(), -tie].map(F::encode), expected);

            let (mut wide, mut stored, tie) = ([f32::NAN; 32], [0; 32], tie as f32);
            wide[14..19].copy_from_slice(&[value as f32, tie.next_down(), tie, tie.next_up(), -tie]);
            let (low, high) = wide.split_at(16);
            let widened = with_simd!(simd => {
                F::narrow(simd, [f32x16::from_slice(simd, low), f32x16::from_slice(simd, high)], &mut stored);
                F::widen(simd, &stored)[0].to_array()
            });
            assert_eq!(stored[14..19], expected);
            assert!(widened[0].is_nan() && f64::from(widened[14]) == value);
        }
    }

    #[test]
    fn float16_rounds_to_nearest_even() {
        rounds_to_nearest_even::<F16>(0x7c00, 0x3c00);
    }

    #[test]
    fn bfloat16_rounds_to_nearest_even() {
        rounds_to_nearest_even::<BF16>(0x7f80, 0x3f80);
    }
}
