//! What GroupNorm computes for each element, in terms of `d = x * scale - pivot`.

use fearless_simd::Simd;

use crate::cpu::format::Format;
use crate::cpu::lanes::Lanes;
use crate::cpu::sweep::Term;

/// A format with spare range is never rescaled, and skips the multiplication.
#[inline(always)]
fn scaled<S: Simd, F: Format>(value: Lanes<S, F>, scale: Lanes<S, F>) -> Lanes<S, F> {
    if F::SPARE_RANGE { value } else { value * scale }
}

#[inline(always)]
fn framed<S: Simd, F: Format>(x: Lanes<S, F>, scale: Lanes<S, F>, pivot: Lanes<S, F>) -> Lanes<S, F> {
    if F::SPARE_RANGE { x - pivot } else { x.mul_add(scale, -pivot) }
}

/// `d` and `d^2`.
#[derive(Clone, Copy)]
pub(super) struct Moments;

impl Term<1, 2, 2> for Moments {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], [scale, pivot]: [Lanes<S, F>; 2]) -> [Lanes<S, F>; 2] {
        let d = framed(x, scale, pivot);
        [d, d * d]
    }
}

/// `d`, `d^2`, the scaled gradient `g`, and `g * d`.
#[derive(Clone, Copy)]
pub(super) struct GradientMoments;

impl Term<2, 3, 4> for GradientMoments {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x, grad]: [Lanes<S, F>; 2], parameters: [Lanes<S, F>; 3]) -> [Lanes<S, F>; 4] {
        let [scale, pivot, grad_scale] = parameters;
        let (d, g) = (framed(x, scale, pivot), scaled(grad, grad_scale));
        [d, d * d, g, g * d]
    }
}

#[derive(Clone, Copy)]
pub(super) struct Normalise;

impl Term<1, 6, 1> for Normalise {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], parameters: [Lanes<S, F>; 6]) -> [Lanes<S, F>; 1] {
        let [scale, pivot, rstd, shift, weight, bias] = parameters;
        [framed(x, scale, pivot).mul_add(rstd, shift).mul_add(weight, bias)]
    }
}

/// The weighted gradient, less its mean and its projection on the normalised input, over the deviation.
#[derive(Clone, Copy)]
pub(super) struct InputGradient;

impl Term<2, 7, 1> for InputGradient {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x, grad]: [Lanes<S, F>; 2], parameters: [Lanes<S, F>; 7]) -> [Lanes<S, F>; 1] {
        let [scale, pivot, rstd, along_x, mean, unscale, weight] = parameters;
        let normalised = framed(x, scale, pivot) * rstd;
        [scaled(normalised.mul_add(-along_x, grad.mul_add(weight, -mean)) * rstd, unscale)]
    }
}

/// [`InputGradient`] with its factors multiplied out, for groups that were not rescaled.
#[derive(Clone, Copy)]
pub(super) struct FoldedInputGradient;

impl Term<2, 4, 1> for FoldedInputGradient {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x, grad]: [Lanes<S, F>; 2], parameters: [Lanes<S, F>; 4]) -> [Lanes<S, F>; 1] {
        let [pivot, of_d, constant, of_grad] = parameters;
        [(x - pivot).mul_add(of_d, grad.mul_add(of_grad, constant))]
    }
}
