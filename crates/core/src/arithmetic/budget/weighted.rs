//! Matrix products of numbers that are not negative, such as squares and variances. A budget needs few of their digits,
//! so they are made in float32 wherever its range allows.

use super::columns::fill;
use crate::arithmetic::gemm::add_strided_product;
use crate::formula::real::Real;
use crate::machine::memory::Buffer;
use crate::machine::simd::vectorised;
use crate::numbers::format::power_of_two;
use crate::tensor::block::Span;

/// An infinite variance times a zero factor must give zero.
const MAX_VARIANCE: f64 = 1e200;

/// A product of fewer multiplications gains nothing in float32.
const MIN_PRODUCTS_FOR_FLOAT32: usize = 1 << 16;

/// Each factor's largest number is scaled to this power of two, which leaves room for a sum of 2^15 products.
const SCALED_EXPONENT: i32 = 55;

/// The function of each element of a factor that is multiplied in its place.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Weight {
    Size,
    Square {
        times: f64,
    },
    /// Its variance, and a multiple of its square.
    Variance {
        per_square: f64,
    },
}

impl Weight {
    pub const SQUARE: Self = Self::Square { times: 1.0 };
    pub const VARIANCE: Self = Self::Variance { per_square: 0.0 };

    #[inline(always)]
    pub fn of<N: Real>(self, value: N, variance: N) -> N {
        match self {
            Self::Size => value.abs(),
            Self::Square { times } => value * times * value,
            Self::Variance { per_square } => value * per_square * value + variance.at_most(MAX_VARIANCE),
        }
    }
}

/// Buffers that are reused for each piece of a product.
#[derive(Default)]
pub(super) struct Scratch {
    wide: [Buffer<f64>; 2],
    narrow: [Buffer<f32>; 3],
}

fn sized<T: bytemuck::Pod>(buffer: &mut Buffer<T>, len: usize) -> &mut [T] {
    if buffer.len() < len {
        *buffer = Buffer::to_overwrite(len);
    }
    &mut buffer[..len]
}

/// Fills `out` with a factor's weights. Returns the exponent of the largest, and how far below it the least one lies
/// that is not zero.
fn weigh(factor: Span, weight: Weight, out: &mut [f64]) -> (i32, i32) {
    let (values, variances) = (factor.values(), factor.plane(usize::from(matches!(weight, Weight::Variance { .. }))));
    let (largest, least) = vectorised!({
        fill(out, [values, variances], |[value, variance]| weight.of(value, variance));
        out.iter()
            .map(|own| own.to_bits())
            .fold((0, u64::MAX), |all, own| (all.0.max(own), all.1.min(own.wrapping_sub(1))))
    });
    let exponent = |bits: u64| (bits >> 52) as i32 - 1023;
    if largest == 0 { (0, 0) } else { (exponent(largest), exponent(largest) - exponent(least)) }
}

impl Scratch {
    /// Adds the product of two factors' weights to a row-major matrix.
    pub fn add_product(
        &mut self,
        sizes: [usize; 3],
        out: &mut [f64],
        piece: [(Span, [usize; 2]); 2],
        weights: [Weight; 2],
    ) {
        let ([(left, left_steps), (right, right_steps)], [a, b]) = (piece, &mut self.wide);
        let (a, b, to) = (sized(a, left.len), sized(b, right.len), [sizes[2], 1]);
        let ((top_a, span_a), (top_b, span_b)) = (weigh(left, weights[0], a), weigh(right, weights[1], b));
        let lowest = f32::MIN_EXP - SCALED_EXPONENT;
        let is_in_range = top_a.abs().max(top_b.abs()) < 400
            && -span_a.max(span_b) > lowest
            && -span_a - span_b > lowest - SCALED_EXPONENT;
        if !is_in_range || sizes.iter().product::<usize>() < MIN_PRODUCTS_FOR_FLOAT32 {
            return add_strided_product(sizes, (out, to), (a, left_steps), (b, right_steps));
        }
        let [narrow_a, narrow_b, product] = &mut self.narrow;
        let [narrow_a, narrow_b] = [(narrow_a, a, top_a), (narrow_b, b, top_b)].map(|(narrow, wide, top)| {
            let (narrow, scale) = (sized(narrow, wide.len()), power_of_two(SCALED_EXPONENT - top));
            vectorised!({ narrow.iter_mut().zip(&*wide).for_each(|(to, from)| *to = (from * scale) as f32) });
            narrow
        });
        let (product, scale) = (sized(product, out.len()), power_of_two(top_a + top_b - 2 * SCALED_EXPONENT));
        product.fill(0.0);
        add_strided_product(sizes, (product, to), (narrow_a, left_steps), (narrow_b, right_steps));
        vectorised!({ out.iter_mut().zip(&*product).for_each(|(to, from)| *to += f64::from(*from) * scale) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numbers::random::Key;
    use crate::tensor::block::Block;

    #[test]
    fn every_element_is_right_whatever_the_range() {
        for (middle, binades) in [(0.0, 4.0), (-150.0, 55.0), (100.0, 60.0), (0.0, 200.0)] {
            // Rows differ in magnitude, so the test fails if a small one underflows.
            let [a, b] = [0, 1].map(|seed| {
                let (mut block, key) = (Block::new(1, 64 * 64), Key::new(seed));
                for (at, value) in block.plane_mut(0).iter_mut().enumerate() {
                    *value = key.normal(at as u64) * (middle + binades * ((at / 64) as f64 / 64.0 - 0.5)).exp2();
                }
                block
            });
            let mut out = vec![0.0; 64 * 64];
            Scratch::default().add_product(
                [64; 3],
                &mut out,
                [(a.span(), [64, 1]), (b.span(), [1, 64])],
                [Weight::SQUARE; 2],
            );
            for (at, &sum) in out.iter().enumerate() {
                let terms = a.span().values()[at / 64 * 64..][..64].iter().zip(&b.span().values()[at % 64 * 64..]);
                let expected: f64 = terms.map(|(a, b)| (a * b).powi(2)).sum();
                assert!((sum / expected - 1.0).abs() < 1e-5, "{middle} {binades}");
            }
        }
    }
}
