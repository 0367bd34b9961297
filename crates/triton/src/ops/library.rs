//! The functions of MLIR's `math` dialect and of libdevice. Each is rounded once, so it is at least as accurate as a
//! GPU's, and need not have its bits.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use lastbit_core::Mode;
use lastbit_core::numbers::math;
use spec_math::cephes64;

use crate::ops::{FloatOp, IntOp, Pointwise};
use crate::types::unsigned;

fn erfinv(x: f64) -> f64 {
    // One step of Newton's method gives back the digits that the sum with 1 has lost.
    let guess = (-cephes64::ndtri(0.5 * (1.0 - x.abs())) * FRAC_1_SQRT_2).copysign(x);
    if x.abs() < 0.5 { guess - (libm::erf(guess) - x) * 0.5 * PI.sqrt() * (guess * guess).exp() } else { guess }
}

fn erfcx(x: f64) -> f64 {
    let series = |t: f64| (1..8).rev().fold(1.0, |rest, n| 1.0 - f64::from(2 * n - 1) * t * rest);
    if x < 25.0 { (x * x).exp() * libm::erfc(x) } else { series(0.5 / (x * x)) / (x * PI.sqrt()) }
}

fn norm(sides: [f64; 4]) -> f64 {
    sides.into_iter().fold(0.0, f64::hypot)
}

/// Each of the low four digits of `selector` picks a byte of `b` and `a`. With its top bit, it repeats that byte's sign.
pub fn permute_bytes(a: u64, b: u64, selector: u64) -> u64 {
    let bytes = (unsigned(a, 32) | b << 32).to_le_bytes();
    let byte = |digit: u64| {
        if digit & 8 == 0 { bytes[digit as usize & 7] } else { (bytes[digit as usize & 7] as i8 >> 7) as u8 }
    };
    (0..4).fold(0, |word, nth| word | u64::from(byte(selector >> (4 * nth))) << (8 * nth))
}

fn next_after([a, b, ..]: [u64; 4], bits: u32) -> u64 {
    let (a, b) = (f64::from_bits(a), f64::from_bits(b));
    f64::to_bits(if bits == 32 { libm::nextafterf(a as f32, b as f32).into() } else { libm::nextafter(a, b) })
}

fn on_words(name: &str) -> Option<fn([u64; 4], u32) -> u64> {
    Some(match name {
        "abs" | "llabs" => |[a, ..], _| (a as i64).unsigned_abs(),
        "clz" | "clzll" => |[a, ..], bits| u64::from(unsigned(a, bits).leading_zeros() + bits - 64),
        "popc" | "popcll" => |[a, ..], bits| u64::from(unsigned(a, bits).count_ones()),
        "ffs" | "ffsll" => |[a, ..], _| if a == 0 { 0 } else { u64::from(a.trailing_zeros() + 1) },
        "brev" | "brevll" => |[a, ..], bits| a.reverse_bits() >> (64 - bits),
        "mulhi" | "mul64hi" => |[a, b, ..], bits| ((i128::from(a as i64) * i128::from(b as i64)) >> bits) as u64,
        "byte_perm" => |[a, b, selector, _], _| permute_bytes(a, b, selector & 0x7777),
        "nextafter" => next_after,
        _ => return None,
    })
}

fn on_numbers(name: &str) -> Option<fn([f64; 4]) -> f64> {
    Some(match name {
        "add" => |[a, b, ..]| a + b,
        "sub" => |[a, b, ..]| a - b,
        "mul" => |[a, b, ..]| a * b,
        "div" | "fdivide" => |[a, b, ..]| a / b,
        "rcp" => |[x, ..]| 1.0 / x,
        "sqrt" => |[x, ..]| x.sqrt(),
        "fma" => |[a, b, c, _]| a.mul_add(b, c),
        "floor" => |[x, ..]| x.floor(),
        "ceil" => |[x, ..]| x.ceil(),
        "trunc" => |[x, ..]| x.trunc(),
        "round" | "llround" => |[x, ..]| x.round(),
        "rint" | "llrint" | "nearbyint" | "roundeven" => |[x, ..]| x.round_ties_even(),
        "saturate" => |[x, ..]| if x.is_nan() { 0.0 } else { x.clamp(0.0, 1.0) },
        "copysign" => |[a, b, ..]| a.copysign(b),
        "fdim" => |[a, b, ..]| libm::fdim(a, b),
        "fmod" => |[a, b, ..]| a % b,
        "remainder" => |[a, b, ..]| libm::remainder(a, b),
        "isnan" | "isnand" => |[x, ..]| x.is_nan().into(),
        "isinf" | "isinfd" => |[x, ..]| x.is_infinite().into(),
        "finite" | "isfinited" => |[x, ..]| x.is_finite().into(),
        "signbit" | "signbitd" => |[x, ..]| x.is_sign_negative().into(),
        "ldexp" | "scalbn" => |[x, n, ..]| libm::scalbn(x, n as i32),
        "ilogb" => |[x, ..]| libm::ilogb(x).into(),
        "logb" => |[x, ..]| if x.is_finite() && x != 0.0 { libm::ilogb(x).into() } else { x.abs().log2() },
        "pow" | "powi" => |[a, b, ..]| a.powf(b),
        "exp10" => |[x, ..]| libm::exp10(x),
        "expm1" => |[x, ..]| x.exp_m1(),
        "log10" => |[x, ..]| x.log10(),
        "log1p" => |[x, ..]| x.ln_1p(),
        "cbrt" => |[x, ..]| x.cbrt(),
        "rcbrt" => |[x, ..]| 1.0 / x.cbrt(),
        "hypot" | "norm3d" | "norm4d" => norm,
        "rhypot" | "rnorm3d" | "rnorm4d" => |sides| 1.0 / norm(sides),
        "sin" => |[x, ..]| x.sin(),
        "cos" => |[x, ..]| x.cos(),
        "tan" => |[x, ..]| x.tan(),
        "sinpi" => |[x, ..]| if x.fract() == 0.0 { 0.0 * x } else { (PI * (x % 2.0)).sin() },
        "cospi" => |[x, ..]| if x.fract().abs() == 0.5 { 0.0 } else { (PI * (x % 2.0)).cos() },
        "asin" => |[x, ..]| x.asin(),
        "acos" => |[x, ..]| x.acos(),
        "atan" => |[x, ..]| x.atan(),
        "atan2" => |[a, b, ..]| a.atan2(b),
        "sinh" => |[x, ..]| x.sinh(),
        "cosh" => |[x, ..]| x.cosh(),
        "asinh" => |[x, ..]| libm::asinh(x),
        "acosh" => |[x, ..]| libm::acosh(x),
        "atanh" => |[x, ..]| libm::atanh(x),
        "erfc" => |[x, ..]| math::erfc(x),
        "erfcx" => |[x, ..]| erfcx(x),
        "erfinv" => |[x, ..]| erfinv(x),
        "erfcinv" => |[x, ..]| -cephes64::ndtri(0.5 * x) * FRAC_1_SQRT_2,
        "normcdf" => |[x, ..]| 0.5 * libm::erfc(-x * FRAC_1_SQRT_2),
        "normcdfinv" => |[x, ..]| cephes64::ndtri(x),
        "lgamma" => |[x, ..]| libm::lgamma(x),
        "tgamma" => |[x, ..]| libm::tgamma(x),
        "j0" => |[x, ..]| libm::j0(x),
        "j1" => |[x, ..]| libm::j1(x),
        "y0" => |[x, ..]| libm::y0(x),
        "y1" => |[x, ..]| libm::y1(x),
        "cyl_bessel_i0" => |[x, ..]| cephes64::i0(x),
        "cyl_bessel_i1" => |[x, ..]| cephes64::i1(x),
        _ => return None,
    })
}

/// By the name of its float64 version.
pub fn function(name: &str) -> Option<Pointwise> {
    use FloatOp::*;
    Some(Pointwise::Float(match name {
        "fabs" => Abs,
        "fmin" => Min,
        "fmax" => Max,
        "fma" => Fma,
        "sqrt" => Sqrt,
        "rsqrt" => Rsqrt,
        "exp" => Exp,
        "exp2" => Exp2,
        "log" => Log,
        "log2" => Log2,
        "tanh" => Tanh,
        "erf" => Erf,
        "umulhi" | "umul64hi" => return Some(Pointwise::Int(IntOp::MulHighUnsigned)),
        _ => {
            let on_numbers = on_numbers(name).map(|function| Pointwise::Function(function, Mode::TiesToEven));
            return on_numbers.or_else(|| on_words(name).map(Pointwise::OnWords));
        }
    }))
}

/// Such as `float2int_rz` and `fmul_rd`. Float64 arithmetic has no wider format to be rounded from.
fn with_mode(name: &str, mode: Mode) -> Option<Pointwise> {
    let (is_float, has_sign) = (|name| ["float", "double"].contains(&name), |name: &str| !name.starts_with('u'));
    let is_nearest = mode == Mode::TiesToEven;
    match name.split_once('2') {
        Some((from, to)) if is_float(from) && is_float(to) => Some(Pointwise::Narrow(mode)),
        Some((from, to)) if is_float(from) => Some(Pointwise::FloatToInt { has_sign: has_sign(to), mode }),
        Some((from, _)) => {
            (is_nearest || !from.ends_with("ll")).then_some(Pointwise::IntToFloat { has_sign: has_sign(from), mode })
        }
        None if is_nearest => function(if name.starts_with("fma") { "fma" } else { name.get(1..)? }),
        None if name == "fmaf" => Some(Pointwise::Function(on_numbers("fma")?, mode)),
        None => Some(Pointwise::Function(on_numbers(name.strip_prefix('f')?)?, mode)),
    }
}

/// NVIDIA's `__nv_tanhf`, or AMD's `__ocml_tanh_f32`.
pub fn libdevice(symbol: &str) -> Option<Pointwise> {
    if let Some(name) = symbol.strip_prefix("__ocml_") {
        return function(name.rsplit_once('_')?.0);
    }
    let name = symbol.strip_prefix("__nv_")?;
    let modes = [("_rn", Mode::TiesToEven), ("_rz", Mode::TowardZero), ("_rd", Mode::Down), ("_ru", Mode::Up)];
    if let Some((name, mode)) = modes.into_iter().find_map(|(end, mode)| Some((name.strip_suffix(end)?, mode))) {
        return with_mode(name, mode);
    }
    match name {
        "fast_expf" => Some(Pointwise::Float(FloatOp::FastExp)),
        _ if name.contains("_as_") => Some(Pointwise::Bitcast),
        _ => function(name).or_else(|| function(name.trim_start_matches("fast_").strip_suffix('f')?)),
    }
}
