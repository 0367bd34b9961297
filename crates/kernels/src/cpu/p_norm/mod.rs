//! The p-norm on the CPU.

mod compatible;
mod reduction;
mod terms;

use self::reduction::{Slab, Slabs};
use self::terms::{
    Extreme, NonZero, PowerGradient, RelativePower, SignTimes, Square, Tie, TieGradient, WholePower, WholePowerGradient,
};
use super::format::{Format, with_format};
use super::lanes::{Real, two_to};
use super::power::{Power, split};
use super::staging;
use super::threads::for_each_chunk;
use crate::p_norm::Plan;
use crate::{Layout, Result, Tensor, TensorMut};

pub(crate) fn forward(plan: &Plan, x: &Tensor, out: &mut TensorMut) -> Result<()> {
    with_format!(x.layout.dtype(), forward_as(plan, x, out))
}

/// `saved_norm` selects the compatible mode.
pub(crate) fn backward(
    plan: &Plan,
    grad: &Tensor,
    x: &Tensor,
    saved_norm: Option<&Tensor>,
    out: &mut TensorMut,
) -> Result<()> {
    with_format!(x.layout.dtype(), backward_as(plan, grad, x, saved_norm, out))
}

/// The order in which to walk the axes of `x`, and the same for those of its norm.
fn orders(plan: &Plan, x: &Layout) -> (Vec<usize>, Vec<usize>) {
    let order = x.memory_order();
    let norm_order = order.iter().filter_map(|&axis| plan.norm_axis[axis]).collect();
    (order, norm_order)
}

fn slabs<F: Format>(plan: &Plan, x: &Layout, order: &[usize]) -> Slabs {
    Slabs::new::<F>(order.iter().map(|&axis| (x.shape()[axis], plan.reduced[axis])))
}

fn forward_as<F: Format>(plan: &Plan, x: &Tensor, out: &mut TensorMut) -> Result<()> {
    let (order, norm_order) = orders(plan, &x.layout);
    if x.layout.element_count() == 0 {
        return staging::write(out, &norm_order, |out| out.fill(F::encode(0.0)));
    }
    let slabs = slabs::<F>(plan, &x.layout, &order);
    let x = staging::read::<F::Stored>(x, &order)?;
    staging::write(out, &norm_order, |out| {
        for_each_chunk(out, slabs.outputs_per_slab(), &|index, out| {
            let slab = slabs.get(index);
            let norms = norms::<F>(&slab, &x[slab.elements.clone()], plan.p);
            out.iter_mut().zip(norms).for_each(|(out, norm)| *out = F::encode(norm));
        })
    })
}

fn backward_as<F: Format>(
    plan: &Plan,
    grad: &Tensor,
    x: &Tensor,
    saved_norm: Option<&Tensor>,
    out: &mut TensorMut,
) -> Result<()> {
    let (order, norm_order) = orders(plan, &x.layout);
    let slabs = slabs::<F>(plan, &x.layout, &order);
    let x = staging::read::<F::Stored>(x, &order)?;
    let grad = staging::read::<F::Stored>(grad, &norm_order)?;
    let saved_norm = saved_norm.map(|norm| staging::read::<F::Stored>(norm, &norm_order)).transpose()?;
    // At p = 0 and 1 nothing is rounded, so the modes agree.
    let saved_norm = saved_norm.filter(|_| plan.p != 0.0 && plan.p != 1.0);
    let imitation = saved_norm.map(|norm| (compatible::Backward::<F>::new(plan.p, &x, norm.len()), norm));
    staging::write(out, &order, |out| {
        for_each_chunk(out, slabs.elements_per_slab(), &|index, out| {
            let slab = slabs.get(index);
            let (x, grad) = (&x[slab.elements.clone()], &grad[slab.outputs.clone()]);
            // The constant keeps the compatible loops from being compiled for the wide formats.
            if F::IS_16_BIT
                && let Some((imitation, norm)) = &imitation
            {
                imitation.run(&slab, grad, x, &norm[slab.outputs.clone()], out);
            } else {
                gradient::<F>(&slab, grad, x, plan.p, out);
            }
        })
    })
}

fn norms<F: Format>(slab: &Slab, x: &[F::Stored], p: f64) -> Vec<f64> {
    match p {
        0.0 => slab.reduce::<F, _, 0>(NonZero, x, |_| []),
        1.0 => slab.reduce::<F, _, 0>(WholePower(1), x, |_| []),
        _ if p.is_infinite() => extremes::<F>(slab, x, p),
        _ => power_sums::<F>(slab, x, p).into_iter().map(|sum| sum.norm(p)).collect(),
    }
}

fn gradient<F: Format>(slab: &Slab, grad: &[F::Stored], x: &[F::Stored], p: f64, out: &mut [F::Stored]) {
    let grad = |output: usize| F::decode(grad[output]);
    if p == 0.0 {
        return out.fill(F::encode(0.0));
    }
    if p == 1.0 {
        return slab.map::<F, _, 1>(SignTimes, x, |output| [grad(output)], out);
    }
    if p.is_infinite() {
        let norms = extremes::<F>(slab, x, p);
        let ties = slab.reduce::<F, _, 1>(Tie, x, |output| [norms[output]]);
        return slab.map::<F, _, 2>(TieGradient, x, |output| [norms[output], grad(output) / ties[output]], out);
    }
    let sums = power_sums::<F>(slab, x, p);
    let factors: Vec<_> = sums.iter().enumerate().map(|(output, sum)| sum.gradient_factor(p, grad(output))).collect();
    let fits = |&[_, exponent]: &[f64; 2]| exponent.abs() < f64::from(F::Wide::MAX_EXPONENT - 1);
    if let Some(whole) = small_whole(p)
        && sums.iter().all(|sum| sum.pivot == 1.0)
        && factors.iter().all(fits)
    {
        let factor = |output: usize| [factors[output][0] * two_to(factors[output][1] as i32)];
        return slab.map::<F, _, 1>(WholePowerGradient(whole), x, factor, out);
    }
    let parameters = |output: usize| {
        let (pivot, factor) = (split(sums[output].pivot), factors[output]);
        [pivot[0], pivot[1], factor[0], factor[1]]
    };
    slab.map::<F, _, 4>(PowerGradient(Power::new::<F>(p - 1.0).masking_zero()), x, parameters, out);
}

/// `p`, if multiplying is quicker than `pow`.
fn small_whole(p: f64) -> Option<u32> {
    (p.fract() == 0.0 && (2.0..=8.0).contains(&p)).then_some(p as u32)
}

/// The magnitude that dominates each norm: the largest for a positive `p`, and the smallest for a negative one.
fn extremes<F: Format>(slab: &Slab, x: &[F::Stored], p: f64) -> Vec<f64> {
    slab.reduce::<F, _, 0>(Extreme { sign: p.signum() }, x, |_| []).into_iter().map(f64::abs).collect()
}

/// `sum(|x / pivot|^p)`, with a pivot that keeps it in range.
#[derive(Clone, Copy)]
struct PowerSum {
    pivot: f64,
    total: f64,
}

/// Tries a pivot of 1. Outputs whose sum leaves the safe range are done again around their extreme magnitude.
fn power_sums<F: Format>(slab: &Slab, x: &[F::Stored], p: f64) -> Vec<PowerSum> {
    let powers = RelativePower(Power::new::<F>(p));
    let totals = match small_whole(p) {
        Some(2) => slab.reduce::<F, _, 0>(Square, x, |_| []),
        Some(whole) => slab.reduce::<F, _, 0>(WholePower(whole), x, |_| []),
        None => slab.reduce::<F, _, 2>(powers, x, |_| split(1.0)),
    };
    let mut sums: Vec<_> = totals.into_iter().map(|total| PowerSum { pivot: 1.0, total }).collect();
    // In this range no term that matters has underflowed, and the root is far from the limits of `f64`.
    let limit = (500.0 * p.abs()).min(60.0).exp2();
    let is_safe = |sum: &PowerSum| (limit.recip()..=limit).contains(&sum.total);
    if sums.iter().all(is_safe) {
        return sums;
    }

    let mut again = Vec::new();
    for (output, extreme) in extremes::<F>(slab, x, p).into_iter().enumerate() {
        if extreme == 0.0 || !extreme.is_finite() {
            sums[output].total = extreme.powf(p);
        } else if !is_safe(&sums[output]) {
            sums[output].pivot = extreme;
            again.push(output);
        }
    }
    if !again.is_empty() {
        let totals = slab.reduce::<F, _, 2>(powers, x, |output| split(sums[output].pivot));
        again.into_iter().for_each(|output| sums[output].total = totals[output]);
    }
    sums
}

impl PowerSum {
    fn norm(self, p: f64) -> f64 {
        let relative = root(self.total, p);
        if relative.is_normal() || !self.total.is_normal() {
            return self.pivot * relative;
        }
        // With a tiny `p` the root alone can leave the range that its product with the pivot is in.
        let half = root(self.total, 2.0 * p);
        self.pivot * half * half
    }

    /// `grad * (norm / pivot)^(1 - p)`, split. Like PyTorch's, the gradient of a zero norm is zero.
    fn gradient_factor(self, p: f64, grad: f64) -> [f64; 2] {
        let factor = match root(self.total, p) {
            0.0 => 0.0,
            relative if self.total.is_normal() => relative / self.total,
            relative => relative.powf(1.0 - p),
        };
        let ([grad_mantissa, grad_exponent], [mantissa, exponent]) = (split(grad), split(factor));
        [grad_mantissa * mantissa, grad_exponent + exponent]
    }
}

/// `total^(1/p)`, corrected for the rounding of `1/p`, which the logarithm of the result would magnify.
fn root(total: f64, p: f64) -> f64 {
    if p == 2.0 {
        return total.sqrt();
    }
    let (inverse, octaves) = (p.recip(), split(total)[1]);
    let root = total.powf(inverse);
    let correction = inverse.mul_add(-p, 1.0) * inverse * octaves * std::f64::consts::LN_2;
    if root.is_normal() && correction.is_finite() { root + root * correction } else { root }
}
