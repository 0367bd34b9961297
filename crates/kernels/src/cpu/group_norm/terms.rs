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

/// Defines a term that is only summed, from how it adds to its totals.
macro_rules! sums {
    ($(#[$doc:meta])* $name:ident<$i:literal, $p:literal, $k:literal>($elements:pat, $parameters:pat, $totals:pat) $body:block) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(super) struct $name;

        impl Term<$i, $p, $k> for $name {
            // Without parameters there is no pivot.
            const IGNORES_ZEROS: bool = $p == 0;

            #[inline(always)]
            fn apply<S: Simd, F: Format>(self, elements: [Lanes<S, F>; $i], parameters: [Lanes<S, F>; $p]) -> [Lanes<S, F>; $k] {
                self.accumulate(elements, parameters, [elements[0].constant(0.0); $k])
            }

            #[inline(always)]
            fn accumulate<S: Simd, F: Format>(self, $elements: [Lanes<S, F>; $i], $parameters: [Lanes<S, F>; $p], $totals: [Lanes<S, F>; $k]) -> [Lanes<S, F>; $k] $body
        }
    };
}

sums! {
    /// `x` and `x^2`.
    PlainMoments<1, 0, 2>([x], [], [sum, squares]) { [sum + x, x.mul_add(x, squares)] }
}

sums! {
    /// `d` and `d^2`.
    Moments<1, 2, 2>([x], [scale, pivot], totals) { PlainMoments.accumulate([framed(x, scale, pivot)], [], totals) }
}

sums! {
    /// `x`, `x^2`, the gradient `g`, and `g * x`.
    PlainGradientMoments<2, 0, 4>([x, g], [], [sum, squares, grads, products]) {
        [sum + x, x.mul_add(x, squares), grads + g, g.mul_add(x, products)]
    }
}

sums! {
    /// The scaled gradient `g`, and `g * d`.
    GradientMoments<2, 3, 2>([x, grad], [scale, pivot, grad_scale], [grads, products]) {
        let g = scaled(grad, grad_scale);
        [grads + g, g.mul_add(framed(x, scale, pivot), products)]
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

/// A format with spare digits is folded only around zero, and skips the subtraction.
#[inline(always)]
fn centred<S: Simd, F: Format>(x: Lanes<S, F>, pivot: Lanes<S, F>) -> Lanes<S, F> {
    if F::SPARE_DIGITS { x } else { x - pivot }
}

/// [`Normalise`] with its factors multiplied out, for groups that were not rescaled.
#[derive(Clone, Copy)]
pub(super) struct FoldedNormalise;

impl Term<1, 3, 1> for FoldedNormalise {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], parameters: [Lanes<S, F>; 3]) -> [Lanes<S, F>; 1] {
        let [pivot, of_d, constant] = parameters;
        [centred(x, pivot).mul_add(of_d, constant)]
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
        [centred(x, pivot).mul_add(of_d, grad.mul_add(of_grad, constant))]
    }
}
