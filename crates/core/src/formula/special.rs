//! Special functions. Their values come from `libm` and from `spec_math`, a port of Cephes.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use serde::{Deserialize, Serialize};
use spec_math::cephes64 as cephes;

use super::map::slope_by_difference;
use super::real::{Flag, Real};

/// A polynomial of a higher degree is NaN, so that a stray argument cannot take hours.
const HIGHEST_DEGREE: f64 = 1e5;

/// Each is a function of `x` and of one more argument, which most ignore. The names are PyTorch's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Special {
    AiryAi,
    BesselJ0,
    BesselJ1,
    BesselY0,
    BesselY1,
    SphericalBesselJ0,
    I0,
    I0e,
    I1,
    I1e,
    K0,
    K0e,
    K1,
    K1e,
    Erfcx,
    Erfinv,
    Ndtri,
    LogNdtr,
    /// The other argument is the order.
    Polygamma,
    /// Of `x` and `q`.
    Zeta,
    /// Of `x` and `a`.
    Igamma,
    Igammac,
    /// The other argument is the degree.
    ChebyshevT,
    ChebyshevU,
    ChebyshevV,
    ChebyshevW,
    HermiteH,
    HermiteHe,
    LaguerreL,
    LegendreP,
}

/// `next(k, p[k], p[k - 1])` gives `p[k + 1]`. PyTorch has zero for a negative degree.
fn recurrence(degree: f64, first: f64, next: impl Fn(f64, f64, f64) -> f64) -> f64 {
    match degree.trunc() {
        ..0.0 => 0.0,
        0.0 => 1.0,
        ..HIGHEST_DEGREE => {
            (1..degree as usize).fold((first, 1.0), |(now, before), k| (next(k as f64, now, before), now)).0
        }
        _ => f64::NAN,
    }
}

fn erfcx(x: f64) -> f64 {
    // Beyond this the factors leave the range, and the asymptotic series is good to the last bit.
    if x > 25.0 {
        return (1..8).rev().fold(1.0, |rest, k| 1.0 - f64::from(2 * k - 1) / (2.0 * x * x) * rest) / (x * PI.sqrt());
    }
    (x * x).exp() * (1.0 + x.mul_add(x, -x * x).clamp(-1.0, 1.0)) * libm::erfc(x)
}

fn erfinv(x: f64) -> f64 {
    let guess = -cephes::ndtri((1.0 - x.abs()) / 2.0) * FRAC_1_SQRT_2;
    // Near zero the difference from 1 has lost digits, which a step of Newton's method brings back.
    let step = (libm::erf(guess) - x.abs()) * PI.sqrt() / 2.0 * (guess * guess).exp();
    if x.abs() < 0.5 { guess - step } else { guess }.copysign(x)
}

fn polygamma(x: f64, order: f64) -> f64 {
    let sign = if order % 2.0 == 0.0 { -1.0 } else { 1.0 };
    match order {
        0.0 if x == 0.0 => -f64::INFINITY.copysign(x),
        0.0 => cephes::psi(x),
        // The series would take a step for each whole number below zero.
        1.0 if x < 0.0 && x.fract() != 0.0 => (PI / cephes::sinpi(x)).powi(2) - cephes::zeta(2.0, 1.0 - x),
        _ => sign * libm::tgamma(order + 1.0) * Special::Zeta.at(order + 1.0, x),
    }
}

impl Special {
    pub(crate) fn at(self, x: f64, other: f64) -> f64 {
        let chebyshev = |first: f64| recurrence(other, first, |_, now, before| 2.0 * x * now - before);
        match self {
            _ if x.is_nan() || other.is_nan() => f64::NAN,
            Self::AiryAi => cephes::airy(x).0,
            Self::BesselJ0 => libm::j0(x),
            Self::BesselJ1 => libm::j1(x),
            Self::BesselY0 => libm::y0(x),
            Self::BesselY1 => libm::y1(x),
            Self::SphericalBesselJ0 if x == 0.0 => 1.0,
            Self::SphericalBesselJ0 if x.is_infinite() => 0.0,
            Self::SphericalBesselJ0 => libm::sin(x) / x,
            Self::I0 => cephes::i0(x),
            Self::I0e => cephes::i0e(x),
            Self::I1 => cephes::i1(x),
            Self::I1e => cephes::i1e(x),
            Self::K0 => cephes::k0(x),
            Self::K0e => cephes::k0e(x),
            Self::K1 => cephes::k1(x),
            Self::K1e => cephes::k1e(x),
            Self::Erfcx => erfcx(x),
            Self::Erfinv => erfinv(x),
            Self::Ndtri => cephes::ndtri(x),
            Self::LogNdtr if x < 0.0 => (erfcx(-x * FRAC_1_SQRT_2) / 2.0).ln() - x * x / 2.0,
            Self::LogNdtr => (-libm::erfc(x * FRAC_1_SQRT_2) / 2.0).ln_1p(),
            Self::Polygamma => polygamma(x, other),
            Self::Zeta if other < -HIGHEST_DEGREE => f64::NAN,
            Self::Zeta => cephes::zeta(x, other),
            Self::Igamma => cephes::igam(other, x),
            Self::Igammac => cephes::igamc(other, x),
            Self::ChebyshevT => chebyshev(x),
            Self::ChebyshevU => chebyshev(2.0 * x),
            Self::ChebyshevV => chebyshev(2.0 * x - 1.0),
            Self::ChebyshevW => chebyshev(2.0 * x + 1.0),
            Self::HermiteH => recurrence(other, 2.0 * x, |k, now, before| 2.0 * x * now - 2.0 * k * before),
            Self::HermiteHe => recurrence(other, x, |k, now, before| x * now - k * before),
            Self::LaguerreL => {
                recurrence(other, 1.0 - x, |k, now, before| ((2.0 * k + 1.0 - x) * now - k * before) / (k + 1.0))
            }
            Self::LegendreP => {
                recurrence(other, x, |k, now, before| ((2.0 * k + 1.0) * x * now - k * before) / (k + 1.0))
            }
        }
    }

    /// A degree or an order has no error.
    pub(crate) fn slope<N: Real>(self, which: usize, x: N, other: N) -> N {
        let slope = match which {
            0 => slope_by_difference(|x: N| x.special(other, self), x),
            _ if matches!(self, Self::Zeta | Self::Igamma | Self::Igammac) => {
                slope_by_difference(|other| x.special(other, self), other)
            }
            _ => 0.0.into(),
        };
        slope.equals(slope).pick(slope, 0.0)
    }

    /// The size of the terms that the function is computed from, beside its value and its argument's rounding.
    pub(crate) fn term_size(self, x: f64, other: f64, value: f64) -> f64 {
        let degree = other.abs().max(1.0);
        match self {
            // Both come from the exponential of `a log(x) - x - lgamma(a)`.
            Self::Igamma | Self::Igammac => {
                value.abs().min(1.0) * (x + (other * x.ln()).abs() + libm::lgamma(other).abs())
            }
            Self::Polygamma => self.at(x.abs() + 1.0, other).abs() + f64::from(other == 0.0) + degree * value.abs(),
            Self::ChebyshevT
            | Self::ChebyshevU
            | Self::ChebyshevV
            | Self::ChebyshevW
            | Self::HermiteH
            | Self::HermiteHe
            | Self::LaguerreL
            | Self::LegendreP => degree * value.hypot(self.at(x, other - 1.0)),
            _ => 0.0,
        }
    }
}
