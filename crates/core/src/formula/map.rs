//! The pointwise functions. One row gives a function's value, derivatives and allowed error.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};

use serde::{Deserialize, Serialize};

use super::Special;
use super::real::{Flag, Real, Term};
use crate::machine::simd::{pick, vectorised};
use crate::numbers::format::power_of_two;
use crate::numbers::math;
use crate::{Cast, DType, Format};

/// How closely a right kernel computes a function.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd)]
pub(crate) enum Accuracy {
    /// Signs, comparisons and selections.
    Exact,
    /// Correctly rounded.
    Rounded,
    /// Correctly rounded on a CPU; within two ulps on a GPU's fast path.
    Fast,
    /// A library function, good to a few ulps.
    Library,
}

/// Where a derivative stops telling how an error passes through a function.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Curve {
    /// Nowhere, but for a product of two errors.
    Linear,
    /// Where the error is not small beside 1.
    Smooth,
    /// Where it is not small beside the argument.
    Root,
    /// Likewise, and the function is unbounded at zero.
    Pole,
    /// At an edge of the domain or a pole, away from zero.
    Edge,
    /// It jumps.
    Step,
    Comparison,
    /// It returns one of its arguments.
    Choice,
}

macro_rules! functions {
    ($($(#[$doc:meta])* $variant:ident $({$setting:ident: $kind:ty = $example:expr})? $name:literal ($($arg:ident),+) -> $y:ident = $value:expr,
        [$($slope:expr),+], $accuracy:ident, $curve:ident;)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Map { $($(#[$doc])* #[serde(rename = $name)] $variant $(($kind))?,)* }

        impl Map {
            /// A function that has a setting is here with one example of it.
            pub const ALL: &[Map] = &[$(Map::$variant $(($example))?),*];

            pub fn name(self) -> &'static str {
                match self { $(Map::$variant { .. } => $name,)* }
            }

            pub(crate) fn arity(self) -> usize {
                match self { $(Map::$variant { .. } => [$(stringify!($arg)),+].len(),)* }
            }

            pub(crate) fn accuracy(self) -> Accuracy {
                match self { $(Map::$variant { .. } => Accuracy::$accuracy,)* }
            }

            pub(crate) fn curve(self) -> Curve {
                match self { $(Map::$variant { .. } => Curve::$curve,)* }
            }

            /// The function on each element.
            pub(crate) fn values(self, args: &[&[f64]], out: &mut [f64]) {
                match self { $(Map::$variant $(($setting))? => each!(out, args, ($($arg),+) => $value),)* }
            }

            /// The derivative by argument `which`. `args` ends with the function's values.
            #[allow(unused_variables)]
            pub(crate) fn slopes(self, which: usize, args: &[&[f64]], out: &mut [f64]) {
                match self { $(Map::$variant $(($setting))? => slope!(which, out, args, ($($arg,)+ $y) => $($slope),+),)* }
            }

            /// The same as a node of a formula.
            #[allow(unused_variables, unused_mut, clippy::useless_conversion)]
            pub(crate) fn slope_term<'a>(self, which: usize, args: &[Term<'a>]) -> Term<'a> {
                let mut args = args.iter().copied();
                match self { $(Map::$variant $(($setting))? => {
                    let [$($arg,)+ $y] = std::array::from_fn(|_| args.next().expect("they end with the values"));
                    let slopes: &[&dyn Fn() -> Term<'a>] = &[$(&|| $slope.into()),+];
                    slopes[which]()
                })* }
            }
        }
    };
}

macro_rules! each {
    ($out:ident, $args:ident, ($($arg:ident),+) => $value:expr) => {{
        let mut args = $args.iter();
        $(let $arg = &args.next().expect("a node has as many arguments as its function")[..$out.len()];)+
        vectorised!({
            let out = &mut *$out;
            $(let $arg = &$arg[..out.len()];)+
            for index in 0..out.len() {
                $(let $arg = $arg[index];)+
                out[index] = $value;
            }
        })
    }};
}

macro_rules! slope {
    ($which:expr, $out:ident, $args:ident, $names:tt => $first:expr) => { each!($out, $args, $names => $first) };
    ($which:expr, $out:ident, $args:ident, $names:tt => $first:expr, $($rest:expr),+) => {
        if $which == 0 { each!($out, $args, $names => $first) } else { slope!($which - 1, $out, $args, $names => $($rest),+) }
    };
}

/// In place of a choice for [`Map::Chosen`]: any choice that rounding allows, or the reference's own for certain.
pub(crate) const IN_DOUBT: f64 = -1.0;
pub(crate) const AS_REFERENCE: f64 = -2.0;

#[inline(always)]
fn flag(holds: bool) -> f64 {
    if holds { 1.0 } else { 0.0 }
}

#[inline(always)]
fn shift_factor(bits: f64) -> f64 {
    power_of_two((bits as i32).clamp(0, 64))
}

#[inline(always)]
fn wrapped(x: f64, dtype: DType) -> f64 {
    dtype
        .integer_range()
        .map_or(x, |(least, most)| x - ((x - least) / (most - least + 1.0)).floor() * (most - least + 1.0))
}

/// By a central difference, which is all that a budget needs.
pub(super) fn slope_by_difference<N: Real>(function: impl Fn(N) -> N, x: N) -> N {
    let step = x.abs().at_least(1e-6) * 1e-6;
    (function(x + step) - function(x - step)) / (step * 2.0)
}

#[inline(always)]
fn sign_of<N: Real>(x: N) -> N {
    N::from(1.0).copysign(x)
}

#[inline(always)]
fn hypot_with_one<N: Real>(x: N) -> N {
    N::from(1.0).hypot(x)
}

functions! {
    Add "add" (a, b) -> y = a + b, [1.0, 1.0], Rounded, Linear;
    Sub "sub" (a, b) -> y = a - b, [1.0, -1.0], Rounded, Linear;
    Mul "mul" (a, b) -> y = a * b, [b, a], Rounded, Linear;
    Div "div" (a, b) -> y = a / b, [1.0 / b, -y / b], Fast, Pole;
    Pow "pow" (a, b) -> y = math::pow(a, b), [b * y / a, y * Real::log(a.abs())], Library, Root;
    Fmod "fmod" (a, b) -> y = a % b, [1.0, -(a / b).trunc()], Rounded, Step;
    Atan2 "atan2" (a, b) -> y = libm::atan2(a, b), [b / (a * a + b * b), -a / (a * a + b * b)], Library, Root;
    Hypot "hypot" (a, b) -> y = libm::hypot(a, b), [y.is_above(0.0).pick(a / y, 1.0), y.is_above(0.0).pick(b / y, 1.0)], Fast, Linear;
    Max "max" (a, b) -> y = if a >= b || a.is_nan() { a } else { b }, [a.is_at_least(b).pick(1.0, 0.0), a.is_below(b).pick(1.0, 0.0)], Exact, Choice;
    Min "min" (a, b) -> y = if a <= b || a.is_nan() { a } else { b }, [a.is_at_most(b).pick(1.0, 0.0), a.is_above(b).pick(1.0, 0.0)], Exact, Choice;
    Where "where" (c, a, b) -> y = pick(c != 0.0, a, b), [a - b, c.equals(0.0).pick(0.0, 1.0), c.equals(0.0).pick(1.0, 0.0)], Exact, Linear;
    Less "lt" (a, b) -> y = flag(a < b), [0.0, 0.0], Exact, Comparison;
    LessEqual "le" (a, b) -> y = flag(a <= b), [0.0, 0.0], Exact, Comparison;
    Equal "eq" (a, b) -> y = flag(a == b), [0.0, 0.0], Exact, Comparison;
    IsNan "isnan" (x) -> y = flag(x.is_nan()), [0.0], Exact, Linear;
    CopySign "copysign" (a, b) -> y = a.copysign(b), [sign_of(a * b), 0.0], Exact, Step;
    Neg "neg" (x) -> y = -x, [-1.0], Exact, Linear;
    Abs "abs" (x) -> y = x.abs(), [sign_of(x)], Exact, Linear;
    Sign "sign" (x) -> y = flag(x > 0.0) - flag(x < 0.0), [0.0], Exact, Step;
    Floor "floor" (x) -> y = x.floor(), [0.0], Exact, Step;
    Ceil "ceil" (x) -> y = x.ceil(), [0.0], Exact, Step;
    Trunc "trunc" (x) -> y = x.trunc(), [0.0], Exact, Step;
    Round "round" (x) -> y = x.round_ties_even(), [0.0], Exact, Step;
    /// Rounding that is part of the mathematics.
    Quantize {cast: Cast = Cast::plain(Format::Float8E4M3)} "quantize" (x) -> y = cast.apply(x), [0.0], Exact, Step;
    /// From a value to its bits as an unsigned integer, and back.
    Encode {format: Format = Format::Float8E4M3} "encode" (x) -> y = format.encode(x) as f64, [0.0], Exact, Step;
    Decode {format: Format = Format::Float8E4M3} "decode" (x) -> y = format.decode(x as i64 as u64), [0.0], Exact, Step;
    /// An integer's lowest bits, as a narrower dtype holds them.
    Wrap {dtype: DType = DType::Int8} "wrap" (x) -> y = wrapped(x, dtype), [1.0], Exact, Linear;
    And "and" (a, b) -> y = (a as i64 & b as i64) as f64, [0.0, 0.0], Exact, Step;
    Or "or" (a, b) -> y = (a as i64 | b as i64) as f64, [0.0, 0.0], Exact, Step;
    Xor "xor" (a, b) -> y = (a as i64 ^ b as i64) as f64, [0.0, 0.0], Exact, Step;
    ShiftLeft "shift_left" (a, b) -> y = a * shift_factor(b), [Real::exp(b * LN_2), y], Exact, Linear;
    ShiftRight "shift_right" (a, b) -> y = (a / shift_factor(b)).floor(), [0.0, y], Exact, Step;
    /// The value, with the error of the second argument added to its own.
    Doubted "doubted" (x, _by) -> y = x, [1.0, 1.0], Exact, Linear;
    /// A place where a kernel may round.
    Cast "cast" (x) -> y = x, [1.0], Rounded, Linear;
    /// A bias that an accumulator may start from, and so round `terms` times.
    Accumulated "accumulated" (x, _terms) -> y = x, [1.0, 0.0], Exact, Linear;
    /// The value, taken as free of error.
    Settled "settled" (x) -> y = x, [0.0], Exact, Linear;
    /// A comparison's or a selection's result, or the one that a kernel chose in its place. See [`IN_DOUBT`].
    Chosen "chosen" (own, given) -> y = pick(given < 0.0, own, given), [given.is_below(0.0).pick(1.0, 0.0), given.is_below(0.0).pick(0.0, 1.0)], Exact, Linear;
    /// A value with the deviation of its error in a tight and in a loose budget.
    Uncertain "uncertain" (x, _tight, _loose) -> y = x, [1.0, 0.0, 0.0], Exact, Linear;
    Square "square" (x) -> y = x * x, [2.0 * x], Rounded, Linear;
    Sqrt "sqrt" (x) -> y = x.sqrt(), [0.5 / y], Fast, Root;
    Rsqrt "rsqrt" (x) -> y = 1.0 / x.sqrt(), [-0.5 * y / x], Library, Pole;
    Reciprocal "reciprocal" (x) -> y = 1.0 / x, [-y * y], Fast, Pole;
    Exp "exp" (x) -> y = math::exp(x), [y], Library, Smooth;
    Exp2 "exp2" (x) -> y = libm::exp2(x), [y * LN_2], Library, Smooth;
    Expm1 "expm1" (x) -> y = math::expm1(x), [y + 1.0], Library, Smooth;
    Log "log" (x) -> y = math::log(x), [1.0 / x], Library, Pole;
    Log2 "log2" (x) -> y = libm::log2(x), [LOG2_E / x], Library, Pole;
    Log1p "log1p" (x) -> y = math::log1p(x), [1.0 / (1.0 + x)], Library, Edge;
    Tanh "tanh" (x) -> y = math::tanh(x), [1.0 - y * y], Library, Smooth;
    Erf "erf" (x) -> y = math::erf(x), [FRAC_2_SQRT_PI * Real::exp(-(x * x).at_most(300.0))], Library, Smooth;
    Erfc "erfc" (x) -> y = math::erfc(x), [-FRAC_2_SQRT_PI * Real::exp(-x * x)], Library, Smooth;
    Sin "sin" (x) -> y = libm::sin(x), [Real::cos(x)], Library, Smooth;
    Cos "cos" (x) -> y = libm::cos(x), [-Real::sin(x)], Library, Smooth;
    Tan "tan" (x) -> y = libm::tan(x), [1.0 + y * y], Library, Edge;
    Asin "asin" (x) -> y = libm::asin(x), [1.0 / (1.0 - x * x).sqrt()], Library, Edge;
    Acos "acos" (x) -> y = libm::acos(x), [-1.0 / (1.0 - x * x).sqrt()], Library, Edge;
    Atan "atan" (x) -> y = libm::atan(x), [1.0 / (1.0 + x * x)], Library, Smooth;
    Sinh "sinh" (x) -> y = libm::sinh(x), [hypot_with_one(y)], Library, Smooth;
    Cosh "cosh" (x) -> y = libm::cosh(x), [Real::sinh(x)], Library, Smooth;
    Asinh "asinh" (x) -> y = libm::asinh(x), [1.0 / hypot_with_one(x)], Library, Smooth;
    Acosh "acosh" (x) -> y = libm::acosh(x), [1.0 / (x * x - 1.0).sqrt()], Library, Edge;
    Atanh "atanh" (x) -> y = libm::atanh(x), [1.0 / (1.0 - x * x)], Library, Edge;
    Special {function: Special = Special::I0} "special" (x, other) -> y = function.at(x, other),
        [function.slope(0, x, other), function.slope(1, x, other)], Library, Root;
    Lgamma "lgamma" (x) -> y = libm::lgamma(x), [slope_by_difference(Real::lgamma, x)], Library, Edge;
}

impl Map {
    pub(crate) fn rounds_to_whole(self) -> bool {
        matches!(self, Map::Floor | Map::Ceil | Map::Trunc | Map::Round)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::simd::on_every_level;

    fn at(map: Map, args: &[f64]) -> f64 {
        let mut out = [0.0];
        map.values(&args.iter().map(std::slice::from_ref).collect::<Vec<_>>(), &mut out);
        out[0]
    }

    #[test]
    fn slopes_are_the_derivatives() {
        let passes_errors = [Map::Settled, Map::Where, Map::Doubted, Map::ShiftLeft, Map::ShiftRight];
        for &map in Map::ALL.iter().filter(|map| !passes_errors.contains(map)) {
            let point = &[if map == Map::Acosh { 1.3 } else { 0.7 }, 0.3, 0.2][..map.arity()];
            for which in 0..map.arity() {
                let moved = |by: f64| {
                    let mut args = point.to_vec();
                    args[which] += by;
                    at(map, &args)
                };
                let (value, mut slope) = ([moved(0.0)], [0.0]);
                let args: Vec<&[f64]> = point.iter().map(std::slice::from_ref).chain([&value[..]]).collect();
                map.slopes(which, &args, &mut slope);
                assert!((slope[0] - (moved(1e-6) - moved(-1e-6)) / 2e-6).abs() < 1e-6, "{map:?} by {which}");
            }
        }
    }

    #[test]
    fn every_instruction_set_gives_the_bits_of_one_element_at_a_time() {
        let key = crate::numbers::random::Key::new(1);
        let mut columns = [0, 1, 2].map(|part| (0..203).map(|i| 3.0 * key.part(part).normal(i)).collect::<Vec<_>>());
        columns[0][..5].copy_from_slice(&[0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN]);
        on_every_level(|| {
            for &map in Map::ALL {
                let mut out = vec![0.0; 203];
                map.values(&columns.each_ref().map(|column| &column[..]), &mut out);
                for (index, y) in out.iter().enumerate() {
                    let single = at(map, &columns.each_ref().map(|column| column[index]));
                    assert!(y.to_bits() == single.to_bits() || (y.is_nan() && single.is_nan()), "{map:?} at {index}");
                }
            }
        });
    }
}
