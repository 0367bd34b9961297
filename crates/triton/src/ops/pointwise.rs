//! Arithmetic, comparisons and casts, lane by lane. Floats are computed in float64 and then rounded, which for the basic
//! operations gives the bits of IEEE 754.

use std::f64::consts::{LN_2, LOG2_E};

use lastbit_core::numbers::math;
use lastbit_core::{Cast, Format, Mode};

use crate::ops::{decode, encode};
use crate::pointers::address_of;
use crate::types::{Element, signed, unsigned};
use crate::value::Value;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum IntOp {
    Add,
    Sub,
    Mul,
    MulHighUnsigned,
    Div,
    DivUnsigned,
    Rem,
    RemUnsigned,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    ShiftRightUnsigned,
    Min,
    MinUnsigned,
    Max,
    MaxUnsigned,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FloatOp {
    Add,
    Sub,
    Mul,
    Div,
    Fma,
    /// These two ignore a NaN.
    Min,
    Max,
    MinOrNan,
    MaxOrNan,
    Negate,
    Abs,
    Sqrt,
    Rsqrt,
    Exp,
    /// `exp2(x * log2(e))`, with the product rounded.
    FastExp,
    Exp2,
    Log,
    Log2,
    Tanh,
    Erf,
}

/// For which outcomes a comparison is true: less, equal, greater, or a NaN on either side.
#[derive(Debug, Clone, Copy)]
pub struct Comparison([bool; 4]);

#[derive(Debug, Clone, Copy)]
pub enum Pointwise {
    Int(IntOp),
    Float(FloatOp),
    /// A rarer function. Integer arguments and results are converted; the mode is for its one rounding.
    Function(fn([f64; 4]) -> f64, Mode),
    /// A rarer function of the lanes' words, and of the first argument's number of bits.
    OnWords(fn([u64; 4], u32) -> u64),
    Clamp {
        keeps_nan: bool,
    },
    /// With whether they have a sign.
    CompareInts(Comparison, bool),
    CompareFloats(Comparison),
    Select,
    AddToPointer,
    Address,
    Bitcast,
    ExtendUnsigned,
    Truncate,
    Narrow(Mode),
    IntToFloat {
        has_sign: bool,
        mode: Mode,
    },
    FloatToInt {
        has_sign: bool,
        mode: Mode,
    },
}

/// The types of an operation, and whether it rounds.
#[derive(Clone, Copy)]
pub struct Signature {
    pub args: [Element; 4],
    pub result: Element,
    /// Its result stays a float64. Casts to eight bits or fewer remain: they are part of the mathematics.
    pub is_exact: bool,
}

impl Signature {
    pub fn rounding(self) -> Option<Format> {
        self.result.format().filter(|format| !self.is_exact || format.is_narrow())
    }
}

impl Comparison {
    pub const LESS: Self = Self([true, false, false, false]);

    /// `how` is `eq`, `lt` and so on.
    pub fn named(how: &str, with_nan: bool) -> Option<Self> {
        let all = ["false", "gt", "eq", "ge", "lt", "ne", "le", "true"];
        let bits = all.iter().position(|&name| name == how)?;
        Some(Self([bits & 4 != 0, bits & 2 != 0, bits & 1 != 0, with_nan]))
    }

    /// Also whether it takes its operands as signed.
    pub fn of_ints(predicate: i64) -> Option<(Self, bool)> {
        let how = ["eq", "ne", "lt", "le", "gt", "ge", "lt", "le", "gt", "ge"].get(usize::try_from(predicate).ok()?)?;
        Some((Self::named(how, false)?, predicate < 6))
    }

    pub fn of_floats(predicate: i64) -> Option<Self> {
        let all =
            ["false", "eq", "gt", "ge", "lt", "le", "ne", "true", "eq", "gt", "ge", "lt", "le", "ne", "false", "true"];
        Self::named(all.get(usize::try_from(predicate).ok()?)?, predicate >= 8)
    }

    #[inline(always)]
    pub fn holds<T: PartialOrd + Copy>(self, a: T, b: T) -> bool {
        let (Self([less, equal, greater, with_nan]), is_ordered) = (self, (a <= b) | (a > b));
        (less & (a < b)) | (equal & (a == b)) | (greater & (a > b)) | (with_nan & !is_ordered)
    }
}

#[inline(always)]
fn truth(holds: bool) -> u64 {
    u64::from(holds).wrapping_neg()
}

#[inline(always)]
fn one(a: &Value, function: impl Fn(f64) -> f64) -> Value {
    a.map(
        #[inline(always)]
        |a| function(f64::from_bits(a)).to_bits(),
    )
}

#[inline(always)]
fn two(args: &[&Value], function: impl Fn(f64, f64) -> f64) -> Value {
    args[0].zip(args[1], |a, b| function(f64::from_bits(a), f64::from_bits(b)).to_bits())
}

/// The division is done in float64, which is exact for 32 bits and can be vectorised. A GPU does not trap on a zero.
#[inline(always)]
fn quotient_of_short(a: u64, b: u64) -> u64 {
    let rounder = (3u64 << 51) as f64;
    let quotient = (f64::from(a as i32) / f64::from(b as i32)).trunc();
    if b == 0 { u64::MAX } else { (quotient + rounder).to_bits() }
}

impl IntOp {
    pub fn apply(self, a: &Value, b: &Value, bits: u32) -> Value {
        let (wrap, plain) = (move |word| signed(word, bits), move |word| unsigned(word, bits));
        let slowly =
            |function: &dyn Fn(u64, u64) -> u64| Value::zip_slowly(&[a, b], &|[a, b, ..]| wrap(function(a, b)));
        // A shift by the width or more shifts all bits out, as on a GPU.
        let fits = move |by: u64| truth(by < u64::from(bits));
        match self {
            Self::Add => a.zip(b, |a, b| wrap(a.wrapping_add(b))),
            Self::Sub => a.zip(b, |a, b| wrap(a.wrapping_sub(b))),
            Self::Mul => a.zip(b, |a, b| wrap(a.wrapping_mul(b))),
            Self::And => a.zip(b, |a, b| a & b),
            Self::Or => a.zip(b, |a, b| a | b),
            Self::Xor => a.zip(b, |a, b| a ^ b),
            Self::ShiftLeft => a.zip(b, |a, b| wrap(a << (b & 63)) & fits(b)),
            Self::ShiftRight => a.zip(b, |a, b| (a as i64 >> b.min(63)) as u64),
            Self::ShiftRightUnsigned => a.zip(b, |a, b| wrap(plain(a) >> (b & 63)) & fits(b)),
            Self::Min => a.zip(b, |a, b| (a as i64).min(b as i64) as u64),
            Self::Max => a.zip(b, |a, b| (a as i64).max(b as i64) as u64),
            Self::Div if bits <= 32 => a.zip(b, |a, b| wrap(quotient_of_short(a, b))),
            Self::Rem if bits <= 32 => a.zip(b, |a, b| wrap(a.wrapping_sub(quotient_of_short(a, b).wrapping_mul(b)))),
            Self::MulHighUnsigned if bits <= 32 => a.zip(b, |a, b| wrap((plain(a) * plain(b)) >> bits)),
            Self::MulHighUnsigned => slowly(&|a, b| ((u128::from(a) * u128::from(b)) >> 64) as u64),
            Self::Div => slowly(&|a, b| if b == 0 { u64::MAX } else { (a as i64).wrapping_div(b as i64) as u64 }),
            Self::Rem => slowly(&|a, b| if b == 0 { a } else { (a as i64).wrapping_rem(b as i64) as u64 }),
            Self::DivUnsigned => slowly(&|a, b| plain(a).checked_div(plain(b)).unwrap_or(u64::MAX)),
            Self::RemUnsigned => slowly(&|a, b| plain(a).checked_rem(plain(b)).unwrap_or(a)),
            Self::MinUnsigned => slowly(&u64::min),
            Self::MaxUnsigned => slowly(&u64::max),
        }
    }
}

/// Exact for a whole number, as the hardware's is.
#[inline(always)]
fn exp2(x: f64) -> f64 {
    let x = x.clamp(-1100.0, 1100.0);
    let (whole, power) =
        (x.round_ties_even(), |k: f64| f64::from_bits((k + ((3u64 << 51) + 1023) as f64).to_bits() << 52));
    let half = (0.5 * whole).floor();
    math::exp((x - whole) * LN_2) * power(half) * power(whole - half)
}

impl FloatOp {
    /// Before the result is rounded.
    pub fn apply(self, args: &[&Value], format: Option<Format>) -> Value {
        let a = args[0];
        let or_nan = |a: f64, b: f64, result: f64| if a.is_nan() | b.is_nan() { f64::NAN } else { result };
        match self {
            Self::Add => two(args, |a, b| a + b),
            Self::Sub => two(args, |a, b| a - b),
            Self::Mul => two(args, |a, b| a * b),
            Self::Div => two(args, |a, b| a / b),
            Self::Fma => Value::zip_three([a, args[1], args[2]], |a, b, c| {
                f64::from_bits(a).mul_add(f64::from_bits(b), f64::from_bits(c)).to_bits()
            }),
            Self::Min => two(args, f64::min),
            Self::Max => two(args, f64::max),
            Self::MinOrNan => two(args, |a, b| or_nan(a, b, a.min(b))),
            Self::MaxOrNan => two(args, |a, b| or_nan(a, b, a.max(b))),
            Self::Negate => one(a, |a| -a),
            Self::Abs => one(a, f64::abs),
            Self::Sqrt => one(a, f64::sqrt),
            Self::Rsqrt => one(a, |a| 1.0 / a.sqrt()),
            Self::FastExp if format == Some(Format::Float32) => {
                Self::Exp2.apply(&[&one(a, |a| f64::from(a as f32 * LOG2_E as f32))], format)
            }
            Self::Exp | Self::FastExp => one(a, math::exp),
            Self::Exp2 => one(a, exp2),
            Self::Log => one(a, math::log),
            // The quantisers of MX formats take the floor of this, so a power of two must give a whole number.
            Self::Log2 => Value::zip_slowly(args, &|[a, ..]| f64::from_bits(a).log2().to_bits()),
            Self::Tanh => one(a, math::tanh),
            Self::Erf => one(a, math::erf),
        }
    }
}

/// Conversions to eight bits saturate on a GPU.
fn narrowed(value: Value, format: Option<Format>, mode: Mode) -> Value {
    match format {
        Some(format) if mode != Mode::TiesToEven => {
            let cast = Cast { format, mode, saturates: format.is_narrow() };
            Value::zip_slowly(&[&value], &|[a, ..]| cast.apply(f64::from_bits(a)).to_bits())
        }
        Some(format) if format.is_narrow() => {
            let largest = format.largest();
            one(&value, |a| if a.abs() > largest { largest.copysign(a) } else { a }).rounded(Some(format))
        }
        _ => value.rounded(format),
    }
}

/// Out of range it saturates, as a GPU's conversions do. There is none to eight bits, so those wrap.
fn whole(x: f64, has_sign: bool, bits: u32) -> u64 {
    let unused = 64 - bits.max(16);
    let word = match has_sign {
        true => (x as i64).clamp(i64::MIN >> unused, i64::MAX >> unused) as u64,
        false => (x as u64).min(u64::MAX >> unused),
    };
    signed(word, bits)
}

impl Pointwise {
    pub fn apply(self, args: &[&Value], signature: Signature) -> Value {
        let (a, from, to, format) = (args[0], signature.args[0], signature.result, signature.rounding());
        let (from_bits, bits) = (from.bits(), to.bits());
        match self {
            Self::Int(op) => op.apply(a, args[1], bits),
            Self::Float(op) if !self.rounds() => op.apply(args, format),
            Self::Float(op) => op.apply(args, format).rounded(format),
            Self::Function(function, mode) => {
                let number = |nth: usize, word: u64| match signature.args[nth] {
                    Element::Float(_) => f64::from_bits(word),
                    _ => word as i64 as f64,
                };
                let word = |x: f64| if to.format().is_some() { x.to_bits() } else { whole(x, true, bits) };
                let lane = |words: [u64; 4]| word(function(std::array::from_fn(|nth| number(nth, words[nth]))));
                narrowed(Value::zip_slowly(args, &lane), format, mode)
            }
            Self::OnWords(function) => Value::zip_slowly(args, &|words| {
                let word = function(words, from_bits);
                if to.format().is_some() { word } else { signed(word, bits) }
            }),
            Self::Clamp { keeps_nan } => {
                let [max, min] =
                    if keeps_nan { [FloatOp::MaxOrNan, FloatOp::MinOrNan] } else { [FloatOp::Max, FloatOp::Min] };
                min.apply(&[&max.apply(&args[..2], format), args[2]], format)
            }
            Self::CompareInts(how, has_sign) => {
                // With its top bit flipped, an unsigned number sorts as a signed one does.
                let flip = u64::from(!has_sign) << 63;
                a.zip(args[1], |a, b| truth(how.holds((a ^ flip) as i64, (b ^ flip) as i64)))
            }
            Self::CompareFloats(how) => a.zip(args[1], |a, b| truth(how.holds(f64::from_bits(a), f64::from_bits(b)))),
            Self::Select if a.len() == 1 => args[if a.at(0) != 0 { 1 } else { 2 }].clone(),
            Self::Select => Value::zip_three([args[1], args[2], a], |yes, no, mask| (yes & mask) | (no & !mask)),
            Self::AddToPointer => {
                let shift = if let Element::Pointer(size) = to { size.trailing_zeros() } else { 0 };
                a.zip(args[1], |pointer, offset| pointer.wrapping_add(offset << shift))
            }
            Self::Address => a.map(address_of),
            Self::Bitcast if from == to || matches!(to, Element::Pointer(_)) => a.clone(),
            Self::Bitcast => {
                let mut words = a.clone().rounded(from.format()).lanes(a.len()).into_owned();
                encode(from, &mut words);
                decode(to, &mut words);
                words.into()
            }
            Self::ExtendUnsigned => a.map(|a| unsigned(a, from_bits)),
            Self::Truncate => a.map(|a| signed(a, bits)),
            Self::Narrow(mode) => narrowed(a.clone(), format, mode),
            Self::IntToFloat { has_sign: true, mode } => narrowed(a.map(|a| (a as i64 as f64).to_bits()), format, mode),
            Self::IntToFloat { mode, .. } => {
                narrowed(a.map(|a| (unsigned(a, from_bits) as f64).to_bits()), format, mode)
            }
            Self::FloatToInt { has_sign, mode } => {
                Value::zip_slowly(args, &|[a, ..]| whole(mode.to_whole(f64::from_bits(a)), has_sign, bits))
            }
        }
    }

    /// Whether a float result may need rounding.
    pub fn rounds(self) -> bool {
        use FloatOp::*;
        match self {
            Self::Float(op) => !matches!(op, Min | Max | MinOrNan | MaxOrNan | Negate | Abs),
            _ => matches!(self, Self::Function(..) | Self::Narrow(_) | Self::IntToFloat { .. }),
        }
    }
}
