//! Binary floating-point formats as data, and rounding to any of them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::simd::vectorised;

/// Ordered from the least precise to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[serde(rename = "float8_e5m2")]
    Float8E5M2,
    #[serde(rename = "float8_e4m3fn")]
    Float8E4M3,
    BFloat16,
    Float16,
    Tf32,
    Float32,
    Float64,
}

struct Record {
    name: &'static str,
    /// Significand bits, the leading one included.
    precision: i32,
    exponent_bits: i32,
    /// Without infinities the top exponent holds numbers too, and only its last code is NaN.
    has_infinity: bool,
}

/// 2^exponent, for exponents of normal f64 values.
const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The largest power of two that is at most `|x|`; zero below the normal f64 range.
#[inline(always)]
pub(crate) fn binade(x: f64) -> f64 {
    f64::from_bits(x.to_bits() & f64::INFINITY.to_bits())
}

impl Format {
    pub const ALL: [Format; 7] =
        [Self::Float8E5M2, Self::Float8E4M3, Self::BFloat16, Self::Float16, Self::Tf32, Self::Float32, Self::Float64];

    const fn record(self) -> Record {
        let (name, precision, exponent_bits, has_infinity) = match self {
            Self::Float8E5M2 => ("float8_e5m2", 3, 5, true),
            Self::Float8E4M3 => ("float8_e4m3fn", 4, 4, false),
            Self::BFloat16 => ("bfloat16", 8, 8, true),
            Self::Float16 => ("float16", 11, 5, true),
            Self::Tf32 => ("tf32", 11, 8, true),
            Self::Float32 => ("float32", 24, 8, true),
            Self::Float64 => ("float64", 53, 11, true),
        };
        Record { name, precision, exponent_bits, has_infinity }
    }

    pub fn parse(name: &str) -> crate::Result<Self> {
        if name.eq_ignore_ascii_case("tf32") {
            return Ok(Self::Tf32);
        }
        crate::DType::parse(name)?.format().ok_or_else(|| crate::Error(format!("{name} is not a float format")))
    }

    pub const fn name(self) -> &'static str {
        self.record().name
    }

    pub const fn precision(self) -> i32 {
        self.record().precision
    }

    const fn bias(self) -> i32 {
        (1 << (self.record().exponent_bits - 1)) - 1
    }

    /// `2^-precision`: the largest relative error of one rounding.
    pub const fn unit_roundoff(self) -> f64 {
        power_of_two(-self.precision())
    }

    pub const fn smallest_normal(self) -> f64 {
        power_of_two(1 - self.bias())
    }

    pub const fn largest(self) -> f64 {
        let step = 2.0 * self.unit_roundoff();
        if self.record().has_infinity {
            (2.0 - step) * power_of_two(self.bias())
        } else {
            (2.0 - 2.0 * step) * power_of_two(self.bias() + 1)
        }
    }

    const fn overflow(self) -> f64 {
        if self.record().has_infinity { f64::INFINITY } else { f64::NAN }
    }

    /// The distance between neighbouring values of this format around `x`.
    #[inline(always)]
    pub fn ulp(self, x: f64) -> f64 {
        binade(x).max(self.smallest_normal()) * (2.0 * self.unit_roundoff())
    }

    /// The nearest value of this format, ties to even. This is the specification of all rounding.
    pub fn round(self, x: f64) -> f64 {
        let rounded = if x.is_finite() { (x / self.ulp(x)).round_ties_even() * self.ulp(x) } else { x };
        if rounded.abs() > self.largest() { self.overflow().copysign(x) } else { rounded }
    }

    /// [`Format::round`], by the hardware where it knows the format.
    #[inline(always)]
    pub(crate) fn round_quickly(self, x: f64) -> f64 {
        match self {
            Self::Float64 => x,
            Self::Float32 => f64::from(x as f32),
            _ => self.round(x),
        }
    }

    pub fn holds(self, x: f64) -> bool {
        x.is_nan() || self.round(x) == x
    }

    /// [`Format::round`] on every element.
    pub fn round_all(self, values: &mut [f64]) {
        if self == Self::Float64 {
            return;
        }
        let (smallest, largest, overflow) = (self.smallest_normal(), self.largest(), self.overflow());
        let shift = power_of_two(53 - self.precision());
        vectorised!({
            for value in values {
                // Adding a number whose f64 ulp is this format's ulp makes the hardware round.
                let size = value.abs();
                let anchor = binade(size).max(smallest).min(4.0 * largest) * shift;
                let rounded = (size + anchor) - anchor;
                *value = if rounded > largest { overflow } else { rounded }.copysign(*value);
            }
        })
    }

    /// The value of a bit pattern.
    pub fn decode(self, bits: u64) -> f64 {
        if self == Self::Float64 {
            return f64::from_bits(bits);
        }
        let Record { precision, exponent_bits, has_infinity, .. } = self.record();
        let (leading_one, top_exponent) = (1u64 << (precision - 1), (1u64 << exponent_bits) - 1);
        let (fraction, exponent) = (bits % leading_one, (bits / leading_one) & top_exponent);
        let size = if exponent == top_exponent && has_infinity {
            if fraction == 0 { f64::INFINITY } else { f64::NAN }
        } else if exponent == top_exponent && fraction == leading_one - 1 {
            f64::NAN
        } else {
            let significand = if exponent == 0 { fraction } else { leading_one + fraction };
            significand as f64 * power_of_two(exponent.max(1) as i32 - self.bias() - precision + 1)
        };
        if (bits >> (precision - 1 + exponent_bits)) & 1 == 1 { -size } else { size }
    }

    /// The bit pattern of a value that this format holds.
    #[inline(always)]
    pub(crate) fn encode_exact(self, x: f64) -> u64 {
        if self == Self::Float64 {
            return x.to_bits();
        }
        let Record { precision, exponent_bits, .. } = self.record();
        let sign_bit = 1u64 << (precision - 1 + exponent_bits);
        // Scaling moves this format's exponent range to the bottom of float32's, subnormals included.
        let scaled = (x.abs() * power_of_two(self.bias() - 127)) as f32;
        let code = (u64::from(scaled.to_bits()) >> (24 - precision)) & (sign_bit - 1);
        if x.is_nan() { sign_bit - 1 } else { code | if x.is_sign_negative() { sign_bit } else { 0 } }
    }

    /// The bit pattern of `x`, rounded.
    pub fn encode(self, x: f64) -> u64 {
        self.encode_exact(self.round(x))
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
    use crate::simd::{on_every_level, widen_halves};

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
    fn every_instruction_set_rounds_as_the_specification_does() {
        let key = crate::random::Key::new(0);
        let ties = SMALL.into_iter().flat_map(|(format, bits)| every_case(format, bits)).map(|case| case.0);
        let drawn = (0..100_000).map(|i| key.normal(i) * (320.0 * key.uniform(i) - 160.0).exp2());
        let values: Vec<f64> = ties.chain(drawn).collect();
        assert!(values.iter().all(|&x| same(Format::Float32.round(x), f64::from(x as f32))));
        on_every_level(|| {
            for format in Format::ALL {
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
