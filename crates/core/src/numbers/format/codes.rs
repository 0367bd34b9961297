//! Between a format's values and their bit patterns.

use super::{Format, Record, Specials, exponent_of, power_of_two, tapered_fraction_bits};

/// After its sign, HiFloat8 has a prefix that says how many exponent bits follow. By that number: the prefix, in
/// its place. The exponent is a sign and a size whose leading one is not stored.
const TAPER_PREFIXES: [u64; 5] = [0b000_1000, 0b001_0000, 0b010_0000, 0b100_0000, 0b110_0000];
const TAPER_INFINITY: u64 = 0b110_1111;

impl Format {
    /// How many bits a value takes.
    pub const fn bits(self) -> u32 {
        let Record { precision, exponent_bits, specials, .. } = self.record();
        (precision + exponent_bits - matches!(specials, Specials::PowersOfTwo) as i32) as u32
    }

    /// The value of a bit pattern.
    pub fn decode(self, bits: u64) -> f64 {
        if self == Self::Float64 {
            return f64::from_bits(bits);
        }
        let Record { precision, exponent_bits, bias, specials, .. } = self.record();
        let (leading_one, top_exponent) = (1u64 << (precision - 1), (1u64 << exponent_bits) - 1);
        let (fraction, exponent) = (bits % leading_one, (bits / leading_one) & top_exponent);
        let is_negative = specials != Specials::PowersOfTwo && (bits >> (self.bits() - 1)) & 1 == 1;
        let size = match specials {
            Specials::Ieee if exponent == top_exponent && fraction == 0 => f64::INFINITY,
            Specials::Ieee | Specials::PowersOfTwo if exponent == top_exponent => f64::NAN,
            Specials::LastCodeIsNan if exponent == top_exponent && fraction == leading_one - 1 => f64::NAN,
            Specials::NegativeZeroIsNan | Specials::Tapered if is_negative && exponent + fraction == 0 => f64::NAN,
            Specials::PowersOfTwo => power_of_two(exponent as i32 - bias),
            Specials::Tapered => tapered_size(bits & 0x7f, bias),
            _ => {
                let significand = if exponent == 0 { fraction } else { leading_one + fraction };
                significand as f64 * power_of_two(exponent.max(1) as i32 - bias - precision + 1)
            }
        };
        if is_negative { -size } else { size }
    }

    /// The bit pattern of a value that this format holds. A format without NaN gets negative zero for it.
    #[inline(always)]
    pub fn encode_exact(self, x: f64) -> u64 {
        if self == Self::Float64 {
            return x.to_bits();
        }
        let Record { precision, exponent_bits, bias, specials, .. } = self.record();
        let sign_bit = 1u64 << (precision - 1 + exponent_bits);
        let nan = match specials {
            Specials::Ieee | Specials::LastCodeIsNan | Specials::PowersOfTwo => sign_bit - 1,
            _ => sign_bit,
        };
        // Scaling moves this format's exponent range to the bottom of float32's, subnormals included.
        let scaled = (x.abs() * power_of_two(bias - 127)) as f32;
        let code = match specials {
            Specials::Tapered => tapered_code(x.abs(), bias),
            _ => (u64::from(scaled.to_bits()) >> (24 - precision)) & (sign_bit - 1),
        };
        if x.is_nan() { nan } else { code | if x.is_sign_negative() { sign_bit } else { 0 } }
    }

    /// The bit pattern of `x`, rounded.
    pub fn encode(self, x: f64) -> u64 {
        self.encode_exact(self.round_quickly(x))
    }
}

fn tapered_size(code: u64, bias: i32) -> f64 {
    let Some(width) = TAPER_PREFIXES.iter().rposition(|&prefix| prefix <= code) else {
        return if code == 0 { 0.0 } else { power_of_two(code as i32 - bias) };
    };
    let leading_one = (1 << width) / 2;
    let fraction_bits = tapered_fraction_bits(leading_one);
    let field = ((code - TAPER_PREFIXES[width]) >> fraction_bits) as i32;
    let exponent = if field < leading_one { leading_one + field } else { -field };
    let significand = (1 << fraction_bits) + code % (1 << fraction_bits);
    if code == TAPER_INFINITY { f64::INFINITY } else { significand as f64 * power_of_two(exponent - fraction_bits) }
}

fn tapered_code(size: f64, bias: i32) -> u64 {
    let exponent = exponent_of(size);
    let fraction_bits = tapered_fraction_bits(exponent);
    if !size.is_finite() {
        return TAPER_INFINITY;
    }
    if fraction_bits == 0 {
        return (exponent + bias).max(0) as u64;
    }
    let width = 32 - exponent.abs().leading_zeros() as usize;
    let field = if exponent > 0 { exponent - (1 << width) / 2 } else { -exponent };
    let fraction = (size * power_of_two(fraction_bits - exponent)) as u64 - (1 << fraction_bits);
    TAPER_PREFIXES[width] + ((field as u64) << fraction_bits) + fraction
}
