//! One vector type for all four formats, so that each kernel is written once.
//!
//! It is 128 bytes wide on every processor. That fixes the order of each sum, and gives the long
//! dependency chains of `pow` and of accumulation independent work to overlap with.

use std::ops::{Add, Div, Mul, Neg, Sub};

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, f64x8};

use super::format::Format;
use super::simd::shared_on_sse2;

/// A type that kernels compute in.
pub(super) trait Real: SimdFloatElement + Pod + Send + Sync + Into<f64> {
    type Register<S: Simd>: SimdFloat<S, Element = Self>;
    const LANES: usize = 128 / size_of::<Self>();
    const FRACTION_BITS: u32;
    const MAX_EXPONENT: i32;
    /// 0, 1, 2 and so on.
    const INDICES: [Self; MAX_LANES];

    fn from_f64(value: f64) -> Self;
    /// The value with these bits, the low ones if it is narrow.
    fn with_bits(bits: u64) -> Self;
}

macro_rules! indices {
    () => {{
        let (mut indices, mut lane) = ([0.0; MAX_LANES], 0);
        while lane < MAX_LANES {
            indices[lane] = lane as Self;
            lane += 1;
        }
        indices
    }};
}

impl Real for f32 {
    type Register<S: Simd> = f32x16<S>;
    const FRACTION_BITS: u32 = 23;
    const MAX_EXPONENT: i32 = 127;
    const INDICES: [Self; MAX_LANES] = indices!();

    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value as f32
    }

    #[inline(always)]
    fn with_bits(bits: u64) -> Self {
        f32::from_bits(bits as u32)
    }
}

impl Real for f64 {
    type Register<S: Simd> = f64x8<S>;
    const FRACTION_BITS: u32 = 52;
    const MAX_EXPONENT: i32 = 1023;
    const INDICES: [Self; MAX_LANES] = indices!();

    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn with_bits(bits: u64) -> Self {
        f64::from_bits(bits)
    }
}

/// `2^exponent`, for the exponent of a normal `f64`.
#[inline(always)]
pub(super) const fn two_to(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// The most lanes that any format has.
pub(super) const MAX_LANES: usize = 32;

/// The first channel of each vector of a pixel, for a loop that stores each vector into several pixels.
///
/// The last one comes first, since it may spill into the next pixel (see [`Lanes::store`]).
#[inline(always)]
pub(super) fn spill_order<F: Format>(channels: usize) -> impl Iterator<Item = usize> {
    let vectors = channels.div_ceil(F::LANES);
    (0..vectors).map(move |step| (if step == 0 { vectors } else { step } - 1) * F::LANES)
}

type Register<S, F> = <<F as Format>::Wide as Real>::Register<S>;
pub(super) type Registers<S, R> = [<R as Real>::Register<S>; 2];

/// `F::LANES` values of type `F::Wide`.
#[derive(Clone, Copy)]
pub(super) struct Lanes<S: Simd, F: Format>(Registers<S, F::Wide>);

#[derive(Clone, Copy)]
pub(super) struct Mask<S: Simd, F: Format>([<Register<S, F> as SimdBase<S>>::Mask; 2]);

/// Evaluates an expression on both halves of the named vectors.
macro_rules! halves {
    ($($name:ident),+ => $half:expr) => {
        [{ $(let $name = $name.0[0];)+ $half }, { $(let $name = $name.0[1];)+ $half }]
    };
}

/// Defines methods from what they do to one half of each argument.
macro_rules! lanewise {
    ($($(#[$doc:meta])* $visibility:vis fn $name:ident($first:ident $(, $rest:ident)*) -> $result:ident { $half:expr })+) => {$(
        $(#[$doc])*
        #[inline(always)]
        $visibility fn $name(self $(, $rest: Self)*) -> $result<S, F> {
            let $first = self;
            $result(shared_on_sse2!(halves!($first $(, $rest)* => $half)))
        }
    )+};
}

impl<S: Simd, F: Format> Lanes<S, F> {
    #[inline(always)]
    pub fn splat(simd: S, value: F::Wide) -> Self {
        Self([SimdBase::splat(simd, value); 2])
    }

    #[inline(always)]
    pub fn simd(self) -> S {
        self.0[0].token()
    }

    /// `value` in every lane. `self` only lends its type.
    #[inline(always)]
    pub fn constant(self, value: f64) -> Self {
        Self::splat(self.simd(), F::Wide::from_f64(value))
    }

    /// The first `LANES` elements of `stored`, with zeros where it ends before that.
    #[inline(always)]
    pub fn load(simd: S, stored: &[F::Stored]) -> Self {
        #[cold]
        fn pad<T: Pod>(short: &[T]) -> [T; MAX_LANES] {
            let mut padded = [T::zeroed(); MAX_LANES];
            padded[..short.len()].copy_from_slice(short);
            padded
        }
        let padded;
        let full = if stored.len() >= F::LANES {
            &stored[..F::LANES]
        } else {
            padded = pad(stored);
            &padded[..F::LANES]
        };
        Self::load_whole(simd, full)
    }

    /// Exactly `LANES` elements.
    #[inline(always)]
    pub fn load_whole(simd: S, stored: &[F::Stored]) -> Self {
        Self(shared_on_sse2!(F::widen(simd, &stored[..F::LANES])))
    }

    /// Rounds into the first `LANES` elements of `stored`, or as many as it has.
    ///
    /// Kernels write in ascending order and let the last vector of a row spill into the next row, which is
    /// written afterwards. So short rows need no masked or scalar stores.
    #[inline(always)]
    pub fn store(self, stored: &mut [F::Stored]) {
        #[cold]
        fn truncate<T: Pod>(full: [T; MAX_LANES], short: &mut [T]) {
            short.copy_from_slice(&full[..short.len()]);
        }
        let full = self.to_stored();
        if stored.len() >= F::LANES {
            stored[..F::LANES].copy_from_slice(&full[..F::LANES]);
        } else {
            truncate(full, stored);
        }
    }

    /// [`Lanes::load`] from `at` on. `WHOLE` promises a whole vector there: a loop that might have to pad one keeps
    /// its sums in memory instead of registers.
    #[inline(always)]
    pub fn load_at<const WHOLE: bool>(simd: S, stored: &[F::Stored], at: usize) -> Self {
        Self::load(simd, if WHOLE { &stored[at..at + F::LANES] } else { &stored[at..] })
    }

    /// The same for [`Lanes::store`].
    #[inline(always)]
    pub fn store_at<const WHOLE: bool>(self, stored: &mut [F::Stored], at: usize) {
        self.store(if WHOLE { &mut stored[at..at + F::LANES] } else { &mut stored[at..] });
    }

    /// The lanes rounded to storage, followed by zeros.
    #[inline(always)]
    pub fn to_stored(self) -> [F::Stored; MAX_LANES] {
        let mut stored = [F::Stored::zeroed(); MAX_LANES];
        shared_on_sse2!(F::narrow(self.simd(), self.0, &mut stored[..F::LANES]));
        stored
    }

    /// Rounds to the storage format, staying wide.
    #[inline(always)]
    pub fn rounded(self) -> Self {
        Self(shared_on_sse2!(F::round(self.simd(), self.0)))
    }

    #[inline(always)]
    pub fn load_wide(simd: S, wide: &[F::Wide]) -> Self {
        let (low, high) = wide[..F::LANES].split_at(F::LANES / 2);
        Self([SimdBase::from_slice(simd, low), SimdBase::from_slice(simd, high)])
    }

    #[inline(always)]
    pub fn store_wide(self, wide: &mut [F::Wide]) {
        let (low, high) = wide[..F::LANES].split_at_mut(F::LANES / 2);
        self.0[0].store_slice(low);
        self.0[1].store_slice(high);
    }

    #[inline(always)]
    pub fn with_high_half_of(self, other: Self) -> Self {
        Self([self.0[0], other.0[1]])
    }

    #[inline(always)]
    pub fn sum(self) -> f64 {
        shared_on_sse2!((self.0[0] + self.0[1]).reduce_sum().into())
    }

    /// The largest lane, or NaN if any is.
    #[inline(always)]
    pub fn largest(self) -> f64 {
        if self.is_nan().any() { f64::NAN } else { self.0[0].max(self.0[1]).reduce_max().into() }
    }

    /// -1, 0 or 1. Like PyTorch's `sgn`, it gives +0 for either zero and for NaN.
    #[inline(always)]
    pub fn sign(self) -> Self {
        let zero = self.constant(0.0);
        zero.less(self.abs()).select(self.constant(1.0).negated_by(self), zero)
    }

    lanewise! {
        pub fn abs(a) -> Lanes { a.abs() }
        pub fn round_ties_even(a) -> Lanes { a.round_ties_even() }
        /// For numbers only: what NaN gives depends on the processor.
        pub fn clamp(a, low, high) -> Lanes { a.max(low).min(high) }
        /// `self * factor + term`, fused where the processor can.
        pub fn mul_add(a, factor, term) -> Lanes { a.mul_add(factor, term) }
        pub fn less(a, b) -> Mask { a.simd_lt(b) }
        pub fn equals(a, b) -> Mask { a.simd_eq(b) }
        pub fn is_nan(a) -> Mask { a.is_nan() }
        /// The larger, or NaN if either is.
        pub fn larger(a, b) -> Lanes { (a.simd_lt(b) | b.is_nan()).select(b, a) }
        /// Negated where the sign bit of `b` is set.
        pub fn negated_by(a, b) -> Lanes { SimdFloat::from_bits(a.to_bits() ^ b.to_bits() ^ b.abs().to_bits()) }

        // Integer arithmetic on the bits.
        pub fn bits_add(a, b) -> Lanes { SimdFloat::from_bits(a.to_bits() + b.to_bits()) }
        pub fn bits_sub(a, b) -> Lanes { SimdFloat::from_bits(a.to_bits() - b.to_bits()) }
        pub fn bits_and(a, b) -> Lanes { SimdFloat::from_bits(a.to_bits() & b.to_bits()) }
        pub fn exponent_field_to_low_bits(a) -> Lanes { SimdFloat::from_bits(a.to_bits() >> F::Wide::FRACTION_BITS) }
        pub fn low_bits_to_exponent_field(a) -> Lanes { SimdFloat::from_bits(a.to_bits() << F::Wide::FRACTION_BITS) }
    }
}

impl<S: Simd, F: Format> Mask<S, F> {
    /// The first `count` lanes.
    #[inline(always)]
    pub fn first(simd: S, count: usize) -> Self {
        let indices = Lanes::<S, F>::load_wide(simd, &F::Wide::INDICES);
        indices.less(indices.constant(f64::from(count as u32)))
    }

    #[inline(always)]
    pub fn select(self, if_true: Lanes<S, F>, if_false: Lanes<S, F>) -> Lanes<S, F> {
        let mask = self;
        Lanes(shared_on_sse2!(halves!(mask, if_true, if_false => mask.select(if_true, if_false))))
    }

    #[inline(always)]
    pub fn any(self) -> bool {
        (self.0[0] | self.0[1]).any_true()
    }

    lanewise! {
        pub fn or(a, b) -> Mask { a | b }
    }
}

macro_rules! operators {
    ($($operator:ident $method:tt $arguments:tt $half:tt)+) => {$(
        impl<S: Simd, F: Format> $operator for Lanes<S, F> {
            type Output = Self;
            lanewise! { fn $method $arguments -> Lanes $half }
        }
    )+};
}

operators! {
    Add add (a, b) { a + b }
    Sub sub (a, b) { a - b }
    Mul mul (a, b) { a * b }
    Div div (a, b) { a / b }
    Neg neg (a) { -a }
}
