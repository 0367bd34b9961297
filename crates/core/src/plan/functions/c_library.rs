//! The functions of this machine's C library. Rust's methods call them, and have all but `erf`.

use crate::Format;
use crate::formula::Map;

/// Declaring a foreign function is unsafe. These take and return a number, and touch no memory.
#[allow(unsafe_code)]
mod foreign {
    unsafe extern "C" {
        pub safe fn erf(x: f64) -> f64;
        pub safe fn erff(x: f32) -> f32;
    }
}

type Function = fn(f64, f64) -> f64;

macro_rules! in_both_formats {
    ($name:ident) => {
        [|x, _| (x as f32).$name().into(), |x, _| x.$name()]
    };
}

/// A function of one argument ignores the second.
pub(super) fn function(map: Map, working: Format) -> Option<Function> {
    let [single, double]: [Function; 2] = match map {
        Map::Exp => in_both_formats!(exp),
        Map::Exp2 => in_both_formats!(exp2),
        Map::Expm1 => in_both_formats!(exp_m1),
        Map::Log => in_both_formats!(ln),
        Map::Log2 => in_both_formats!(log2),
        Map::Log1p => in_both_formats!(ln_1p),
        Map::Tanh => in_both_formats!(tanh),
        Map::Sinh => in_both_formats!(sinh),
        Map::Cosh => in_both_formats!(cosh),
        Map::Sin => in_both_formats!(sin),
        Map::Cos => in_both_formats!(cos),
        Map::Tan => in_both_formats!(tan),
        Map::Asin => in_both_formats!(asin),
        Map::Acos => in_both_formats!(acos),
        Map::Atan => in_both_formats!(atan),
        Map::Pow => [|x, y| (x as f32).powf(y as f32).into(), f64::powf],
        Map::Atan2 => [|y, x| (y as f32).atan2(x as f32).into(), f64::atan2],
        Map::Erf => [|x, _| foreign::erff(x as f32).into(), |x, _| foreign::erf(x)],
        _ => return None,
    };
    Some(if working == Format::Float64 { double } else { single })
}
