//! Between stored bytes and the floats that arithmetic works on.

use std::sync::LazyLock;

use super::layout::Run;
use crate::machine::simd::{Aligned, fill, prefetch, vectorised, widen_half, widen_halves};
use crate::{DType, Format};

/// A type that elements are loaded as.
pub(crate) trait Real: Copy {
    fn from_f32(value: f32) -> Self;
    fn from_f64(value: f64) -> Self;
    fn from_halves(bytes: &[u8], values: &mut [Self]);
}

impl Real for f32 {
    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value as f32
    }

    fn from_halves(bytes: &[u8], values: &mut [Self]) {
        widen_halves(bytes, values);
    }
}

impl Real for f64 {
    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        value.into()
    }

    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value
    }

    fn from_halves(bytes: &[u8], values: &mut [Self]) {
        let Aligned(floats) = &mut Aligned([0f32; 512]);
        for (bytes, values) in bytes.chunks(2 * floats.len()).zip(values.chunks_mut(floats.len())) {
            widen_halves(bytes, &mut floats[..values.len()]);
            vectorised!({ values.iter_mut().zip(&*floats).for_each(|(to, from)| *to = f64::from(*from)) });
        }
    }
}

/// For each format of up to eight bits, the value of each byte.
static BYTE_VALUES: LazyLock<Vec<[f32; 256]>> = LazyLock::new(|| {
    let narrow = Format::ALL.iter().filter(|format| format.is_narrow());
    narrow.map(|format| std::array::from_fn(|byte| format.decode(byte as u64) as f32)).collect()
});

fn byte_format(dtype: DType) -> Format {
    dtype.format().expect("every other dtype has its own case")
}

/// Shorter runs are not worth choosing an instruction set for.
const SHORT: usize = 16;

#[inline(always)]
fn gather<const N: usize, T: Real>(memory: &[u8], run: Run, values: &mut [T], decode: impl Fn([u8; N]) -> T) {
    let elements = memory.as_chunks::<N>().0;
    if run.step == 1 && run.len >= SHORT {
        let elements = &elements[run.start..][..run.len];
        vectorised!({ values.iter_mut().zip(elements).for_each(|(to, from)| *to = decode(*from)) });
    } else if run.step == 0 {
        fill(values, decode(elements[run.start]));
    } else {
        values.iter_mut().zip(run.indices()).for_each(|(to, position)| *to = decode(elements[position]));
    }
}

pub(super) fn load<T: Real>(dtype: DType, memory: &[u8], run: Run, values: &mut [T]) {
    macro_rules! numbers {
        ($type:ty) => {
            gather(memory, run, values, |bytes| T::from_f64(<$type>::from_ne_bytes(bytes) as f64))
        };
    }
    match dtype {
        DType::Float16 if run.step == 1 && run.len >= SHORT => {
            T::from_halves(&memory[2 * run.start..][..2 * run.len], values)
        }
        DType::Float16 => gather(memory, run, values, |bytes| T::from_f32(widen_half(u16::from_ne_bytes(bytes)))),
        DType::BFloat16 => {
            gather(memory, run, values, |bytes| T::from_f32(f32::from_bits(u32::from(u16::from_ne_bytes(bytes)) << 16)))
        }
        DType::Float32 => gather(memory, run, values, |bytes| T::from_f32(f32::from_ne_bytes(bytes))),
        DType::Float64 => gather(memory, run, values, |bytes| T::from_f64(f64::from_ne_bytes(bytes))),
        DType::Float8E5M2 => gather(memory, run, values, |[byte]| T::from_f32(widen_half(u16::from(byte) << 8))),
        DType::Int64 => numbers!(i64),
        DType::Int32 => numbers!(i32),
        DType::Int16 => numbers!(i16),
        DType::Int8 => numbers!(i8),
        DType::UInt64 => numbers!(u64),
        DType::UInt32 => numbers!(u32),
        DType::UInt16 => numbers!(u16),
        DType::UInt8 | DType::Float4E2M1Pair => numbers!(u8),
        DType::Bool => gather(memory, run, values, |[byte]| T::from_f32(u8::from(byte != 0).into())),
        // Read as real, a complex number is its modulus.
        _ if let Some(part) = dtype.part() => {
            for (value, position) in values.iter_mut().zip(run.indices()) {
                let mut parts = [0f64; 2];
                load(part, memory, Run::range(2 * position, 2), &mut parts);
                *value = T::from_f64(parts[0].hypot(parts[1]));
            }
        }
        _ => {
            let decoded = &BYTE_VALUES[byte_format(dtype) as usize];
            gather(memory, run, values, |[byte]| T::from_f32(decoded[usize::from(byte)]))
        }
    }
    // Blocks are read in bursts, which the processor's own prefetcher does not run ahead of.
    if run.step == 1 && (16 * SHORT..=super::BLOCK).contains(&run.len) {
        let next = &memory[(run.start + run.len) * dtype.size()..];
        prefetch(&next[..next.len().min(run.len * dtype.size())]);
    }
}

#[inline(always)]
fn scatter<const N: usize>(values: &[f64], bytes: &mut [u8], encode: impl Fn(f64) -> [u8; N]) {
    vectorised!({ bytes.as_chunks_mut().0.iter_mut().zip(values).for_each(|(to, from)| *to = encode(*from)) })
}

/// Rounds `values` in place and writes them to `bytes`.
pub(super) fn store(dtype: DType, values: &mut [f64], bytes: &mut [u8]) {
    macro_rules! write_as {
        ($type:ty) => {
            scatter(values, bytes, |value| (value as $type).to_ne_bytes())
        };
        ($type:ty, $format:expr) => {{
            $format.round_all(values);
            scatter(values, bytes, |value| ($format.encode_exact(value) as $type).to_ne_bytes())
        }};
    }
    match dtype {
        DType::Float64 => scatter(values, bytes, f64::to_ne_bytes),
        DType::Float32 => write_as!(f32),
        DType::Float16 => write_as!(u16, Format::Float16),
        DType::BFloat16 => write_as!(u16, Format::BFloat16),
        DType::Int64 => write_as!(i64),
        DType::Int32 => write_as!(i32),
        DType::Int16 => write_as!(i16),
        DType::Int8 => write_as!(i8),
        DType::UInt64 => write_as!(u64),
        DType::UInt32 => write_as!(u32),
        DType::UInt16 => write_as!(u16),
        DType::UInt8 | DType::Float4E2M1Pair => write_as!(u8),
        DType::Bool => scatter(values, bytes, |value| [u8::from(value != 0.0)]),
        _ if let Some(part) = dtype.part() => {
            store(part, &mut values.iter().flat_map(|&value| [value, 0.0]).collect::<Vec<_>>(), bytes)
        }
        _ => write_as!(u8, byte_format(dtype)),
    }
}
