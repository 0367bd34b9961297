//! Binary floating-point formats as data, and rounding to any of them.

mod cast;
mod codes;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use cast::{Cast, Mode};

use crate::machine::simd::vectorised;

/// What a format does with the codes that IEEE 754 keeps for infinity and NaN.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Specials {
    Ieee,
    /// The top exponent holds numbers too, and only its last code is NaN.
    LastCodeIsNan,
    /// There is no infinity, and the code of negative zero is NaN.
    NegativeZeroIsNan,
    /// Every code is a number, so an overflow gives the largest.
    None,
    /// Only positive powers of two, and NaN.
    PowersOfTwo,
    /// HiFloat8: fewer digits the further a value is from 1. The record has the most.
    Tapered,
}

struct Record {
    name: &'static str,
    /// Significand bits, the leading one included.
    precision: i32,
    exponent_bits: i32,
    bias: i32,
    specials: Specials,
}

macro_rules! formats {
    ($($variant:ident $name:literal $precision:literal $exponent_bits:literal $bias:literal $specials:ident;)*) => {
        /// Ordered from the least precise to the most. Files hold the name, so a row may go anywhere.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Format { $(#[serde(rename = $name)] $variant,)* }

        impl Format {
            pub const ALL: &[Format] = &[$(Self::$variant),*];

            #[inline(always)]
            const fn record(self) -> Record {
                let (name, precision, exponent_bits, bias, specials) = match self {
                    $(Self::$variant => ($name, $precision, $exponent_bits, $bias, Specials::$specials),)*
                };
                Record { name, precision, exponent_bits, bias, specials }
            }
        }
    };
}

// Precision, exponent bits, bias.
formats! {
    Float8E8M0 "float8_e8m0fnu" 1 8 127 PowersOfTwo;
    Float4E2M1 "float4_e2m1fn" 2 2 1 None;
    Float6E3M2 "float6_e3m2fn" 3 3 3 None;
    Float8E5M2Fnuz "float8_e5m2fnuz" 3 5 16 NegativeZeroIsNan;
    Float8E5M2 "float8_e5m2" 3 5 15 Ieee;
    Float6E2M3 "float6_e2m3fn" 4 2 1 None;
    HiFloat8 "hifloat8" 4 4 23 Tapered;
    Float8E4M3Fnuz "float8_e4m3fnuz" 4 4 8 NegativeZeroIsNan;
    Float8E4M3 "float8_e4m3fn" 4 4 7 LastCodeIsNan;
    BFloat16 "bfloat16" 8 8 127 Ieee;
    Float16 "float16" 11 5 15 Ieee;
    Tf32 "tf32" 11 8 127 Ieee;
    Float32 "float32" 24 8 127 Ieee;
    Float64 "float64" 53 11 1023 Ieee;
}

/// 2^exponent, for exponents of normal f64 values.
pub(crate) const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The largest power of two that is at most `|x|`; zero below the normal f64 range.
#[inline(always)]
pub(crate) fn binade(x: f64) -> f64 {
    f64::from_bits(x.to_bits() & f64::INFINITY.to_bits())
}

/// Of either sign.
#[inline(always)]
pub(crate) fn is_power_of_two(x: f64) -> bool {
    (x.abs() == binade(x)) & (x != 0.0) & x.is_finite()
}

/// `floor(log2(|x|))`, for normal f64 values.
#[inline(always)]
pub(crate) fn exponent_of(x: f64) -> i32 {
    (binade(x).to_bits() >> 52) as i32 - 1023
}

/// The fraction bits that HiFloat8 has for an exponent.
#[inline(always)]
fn tapered_fraction_bits(exponent: i32) -> i32 {
    match exponent {
        -3..=3 => 3,
        -7..=7 => 2,
        -15.. => 1,
        _ => 0,
    }
}

impl Format {
    pub fn parse(name: &str) -> crate::Result<Self> {
        if name.eq_ignore_ascii_case("tf32") {
            return Ok(Self::Tf32);
        }
        let format = crate::DType::parse(name).ok().and_then(|dtype| dtype.unpacked().format());
        let known = || Self::ALL.iter().map(|format| format.name()).collect::<Vec<_>>().join(", ");
        format.ok_or_else(|| crate::Error::Invalid(format!("{name:?} is no float format: use {}", known())))
    }

    pub const fn name(self) -> &'static str {
        self.record().name
    }

    pub const fn precision(self) -> i32 {
        self.record().precision
    }

    /// Eight bits or fewer. Nobody computes in such a format, so rounding to it is part of the mathematics.
    pub fn is_narrow(self) -> bool {
        self < Self::BFloat16
    }

    /// `2^-precision`: the largest relative error of one rounding.
    pub const fn unit_roundoff(self) -> f64 {
        power_of_two(-self.precision())
    }

    pub const fn smallest_normal(self) -> f64 {
        let Record { bias, specials, .. } = self.record();
        power_of_two(if matches!(specials, Specials::PowersOfTwo) { -bias } else { 1 - bias })
    }

    pub const fn largest(self) -> f64 {
        let Record { exponent_bits, bias, specials, .. } = self.record();
        let (step, top) = (2.0 * self.unit_roundoff(), (1 << exponent_bits) - 1 - bias);
        match specials {
            Specials::Ieee | Specials::PowersOfTwo => (2.0 - step) * power_of_two(top - 1),
            Specials::LastCodeIsNan => (2.0 - 2.0 * step) * power_of_two(top),
            Specials::NegativeZeroIsNan | Specials::None => (2.0 - step) * power_of_two(top),
            Specials::Tapered => power_of_two(15),
        }
    }

    const fn overflow(self) -> f64 {
        match self.record().specials {
            Specials::Ieee | Specials::Tapered => f64::INFINITY,
            Specials::None => self.largest(),
            _ => f64::NAN,
        }
    }

    /// Whether it has ties to even, zeros of both signs, and as many digits in every binade.
    #[inline(always)]
    fn is_regular(self) -> bool {
        matches!(self.record().specials, Specials::Ieee | Specials::LastCodeIsNan | Specials::None)
    }

    /// The distance between neighbouring values of this format around `x`.
    #[inline(always)]
    pub fn ulp(self, x: f64) -> f64 {
        let size = binade(x).max(self.smallest_normal());
        match self {
            Self::HiFloat8 => size * power_of_two(-tapered_fraction_bits(exponent_of(size))),
            _ => size * (2.0 * self.unit_roundoff()),
        }
    }

    /// The nearest value of this format, as a plain cast gives it. This is the specification of all rounding.
    pub fn round(self, x: f64) -> f64 {
        if !self.is_regular() {
            return Cast::plain(self).apply(x);
        }
        let rounded = if x.is_finite() { (x / self.ulp(x)).round_ties_even() * self.ulp(x) } else { x };
        if rounded.abs() > self.largest() { self.overflow().copysign(x) } else { rounded }
    }

    /// [`Format::round`], faster for the usual formats.
    #[inline(always)]
    pub fn round_quickly(self, x: f64) -> f64 {
        match self {
            Self::Float64 => x,
            Self::Float32 => f64::from(x as f32),
            Self::BFloat16 => Self::BFloat16.regular_rounding()(x),
            Self::Float16 => Self::Float16.regular_rounding()(x),
            _ => self.round(x),
        }
    }

    pub fn holds(self, x: f64) -> bool {
        x.is_nan() || self.round_quickly(x) == x
    }

    /// [`Format::round`] on every element.
    pub fn round_all(self, values: &mut [f64]) {
        if self == Self::Float64 {
            return;
        }
        if !self.is_regular() {
            return values.iter_mut().for_each(|value| *value = self.round(*value));
        }
        vectorised!({
            let round = self.regular_rounding();
            values.iter_mut().for_each(|value| *value = round(*value));
        })
    }

    /// [`Format::round`] without a branch, for a regular format narrower than float64.
    #[inline(always)]
    fn regular_rounding(self) -> impl Fn(f64) -> f64 {
        let (smallest, largest, overflow) = (self.smallest_normal(), self.largest(), self.overflow());
        let shift = power_of_two(53 - self.precision());
        move |value| {
            // Adding a number whose f64 ulp is this format's ulp makes the hardware round.
            let size = value.abs();
            let anchor = binade(size).max(smallest).min(4.0 * largest) * shift;
            let rounded = (size + anchor) - anchor;
            if rounded > largest { overflow } else { rounded }.copysign(value)
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::simd::{on_every_level, widen_halves};

    const SMALL: [(Format, u32); 4] =
        [(Format::Float8E5M2, 8), (Format::Float8E4M3, 8), (Format::BFloat16, 16), (Format::Float16, 16)];

    fn same(a: f64, b: f64) -> bool {
        a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
    }

    /// Every value, every tie and one f64 step either side of it, each with what it must round to.
    fn every_case(format: Format, bits: u32) -> Vec<(f64, f64)> {
        let values: Vec<f64> = (0..1 << (bits - 1)).map(|code| format.decode(code)).filter(|x| x.is_finite()).collect();
        let mut cases = vec![(f64::INFINITY, format.overflow()), (f64::MAX, format.overflow()), (f64::NAN, f64::NAN)];
        for (code, &low) in values.iter().enumerate() {
            let next = values.get(code + 1).copied();
            let (tie, high) =
                ((low + next.unwrap_or(2.0 * low - values[code.max(1) - 1])) / 2.0, next.unwrap_or(format.overflow()));
            cases.extend([(low, low), (tie.next_down(), low), (tie, [low, high][code % 2]), (tie.next_up(), high)]);
        }
        cases.into_iter().flat_map(|(x, rounded)| [(x, rounded), (-x, -rounded)]).collect()
    }

    #[test]
    fn rounds_every_value_and_both_sides_of_every_tie() {
        for (format, bits) in SMALL {
            for (x, expected) in every_case(format, bits) {
                assert!(same(format.round(x), expected), "{x:e} in {format}");
                assert!(same(format.decode(format.encode(x)), expected), "the bits of {x:e} in {format}");
            }
        }
    }

    #[test]
    fn the_table_is_in_order_of_precision() {
        assert!(Format::ALL.is_sorted_by_key(|format| format.precision()));
    }

    #[test]
    fn every_instruction_set_rounds_as_the_specification_does() {
        let key = crate::numbers::random::Key::new(0);
        let ties = SMALL.into_iter().flat_map(|(format, bits)| every_case(format, bits)).map(|case| case.0);
        let drawn = (0..100_000).map(|i| key.normal(i) * (320.0 * key.uniform(i) - 160.0).exp2());
        let values: Vec<f64> = ties.chain(drawn).collect();
        assert!(values.iter().all(|&x| same(Format::Float32.round(x), f64::from(x as f32))));
        on_every_level(|| {
            for &format in Format::ALL {
                let mut rounded = values.clone();
                format.round_all(&mut rounded);
                assert!(values.iter().zip(rounded).all(|(&x, ours)| same(ours, format.round(x))), "{format}");
            }
        });
    }

    #[test]
    fn every_instruction_set_widens_every_half() {
        let bytes: Vec<u8> = (0..=u16::MAX).chain([1, 2, 3]).flat_map(u16::to_ne_bytes).collect();
        on_every_level(|| {
            let mut floats = vec![0.0; bytes.len() / 2];
            widen_halves(&bytes, &mut floats);
            for (code, float) in bytes.as_chunks().0.iter().zip(floats) {
                assert!(same(float.into(), Format::Float16.decode(u16::from_ne_bytes(*code).into())));
            }
        });
    }

    #[test]
    fn tf32_has_the_digits_of_float16_and_the_range_of_float32() {
        for x in every_case(Format::Float16, 16).into_iter().map(|case| case.0).filter(|x| (1.0..2.0).contains(x)) {
            assert_eq!(Format::Tf32.round(x * 2f64.powi(100)), Format::Float16.round(x) * 2f64.powi(100));
        }
    }
}
