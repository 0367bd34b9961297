//! The bits of a matrix product on a GPU's matrix unit. Products of narrow factors, and sums of aligned ones,
//! are exact in f64. Each loop runs along a strip of columns, so that it vectorises.

use std::ops::Range;

use super::unit_in_float32;
use crate::Format;
use crate::machine::simd::vectorised;
use crate::machine::threads;
use crate::numbers::format::binade;
use crate::plan::Narrowing;
use crate::plan::units::{HOPPER_FLOORS, OnUnit, Rule};

const STRIP: usize = 64;

type Strip = [f64; STRIP];

/// Stands for the exponent of an infinity or a NaN, and below for that of an empty block.
const HUGE: f64 = 1.157920892373162e77;
const LEAST: i32 = -600;

/// Factors, and two to the power of the exponent that each is stored with; zero for a zero.
#[derive(Default)]
struct Stored {
    values: Vec<f64>,
    scales: Vec<f64>,
}

#[inline(always)]
fn scale_of(x: f64, format: Format) -> f64 {
    if x == 0.0 { 0.0 } else { larger(binade(x), format.smallest_normal()).min(HUGE) }
}

#[inline(always)]
fn larger(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}

#[inline(always)]
fn single(x: f64) -> f64 {
    f64::from(x as f32)
}

#[inline(always)]
fn flushed(x: f64, format: Format) -> f64 {
    if x.abs() < format.smallest_normal() { 0.0 } else { x }
}

impl Stored {
    fn new(mut values: Vec<f64>, format: Format, rule: Rule) -> Self {
        if rule == Rule::Pairwise {
            values.iter_mut().for_each(|value| *value = flushed(*value, format));
        }
        let format = if rule == Rule::Widened { Format::Float16 } else { format };
        Self { scales: values.iter().map(|&value| scale_of(value, format)).collect(), values }
    }
}

/// One row of the left factor, and a strip of `width` columns of the right one.
struct Products<'a> {
    how: &'a OnUnit,
    left: (&'a [f64], &'a [f64]),
    right: &'a Stored,
    width: usize,
}

impl Products<'_> {
    /// Raises `top` to the largest exponent among the products.
    #[inline(always)]
    fn raise(&self, terms: impl Iterator<Item = usize>, top: &mut [f64]) {
        for k in terms {
            let (scale, scales) = (self.left.1[k], &self.right.scales[k * self.width..][..self.width]);
            top.iter_mut().zip(scales).for_each(|(top, other)| *top = larger(*top, scale * other));
        }
    }

    /// Adds the products, each as a whole number of steps. `steps` says how many of those make 1.
    #[inline(always)]
    fn add_cut(&self, terms: impl Iterator<Item = usize>, steps: &[f64], sums: &mut [f64]) {
        for k in terms {
            let (value, values) = (self.left.0[k], &self.right.values[k * self.width..][..self.width]);
            for ((sum, other), steps) in sums.iter_mut().zip(values).zip(steps) {
                *sum += (value * other * steps).trunc();
            }
        }
    }

    #[inline(always)]
    fn aligned(&self, terms: impl Iterator<Item = usize> + Clone, floors: [i32; 2], totals: &mut [f64]) {
        let (format, bits) = (self.how.total, self.how.unit().bits);
        let floor = 2f64.powi(floors[usize::from(format == Format::Float16)].max(LEAST));
        let (mut steps, fineness, kept) = ([0.0; STRIP], 2f64.powi(bits), 2f64.powi(-bits.min(23)));
        let steps = &mut steps[..totals.len()];
        steps.iter_mut().zip(&*totals).for_each(|(top, &total)| *top = larger(scale_of(total, format), floor));
        self.raise(terms.clone(), steps);
        for (steps, total) in steps.iter_mut().zip(&mut *totals) {
            *steps = fineness / *steps;
            *total = (*total * *steps).trunc();
        }
        self.add_cut(terms, steps, totals);
        totals.iter_mut().zip(&*steps).for_each(|(total, steps)| *total = *total / steps + 0.0);
        if format == Format::Float16 {
            return format.round_all(totals);
        }
        for total in totals {
            let step = larger(scale_of(*total, Format::Float32), Format::Float32.smallest_normal()) * kept;
            *total = single((*total / step).trunc() * step);
        }
    }

    #[inline(always)]
    fn widened(&self, terms: Range<usize>, totals: &mut [f64]) {
        let mut own = [0.0; STRIP];
        for half in [0, 1] {
            self.aligned(terms.clone().filter(move |k| k % 4 / 2 == half), HOPPER_FLOORS, &mut own[..totals.len()]);
        }
        totals.iter_mut().zip(own).for_each(|(total, own)| *total += own);
        self.how.total.round_all(totals);
    }

    #[inline(always)]
    fn pairwise(&self, terms: Range<usize>, totals: &mut [f64]) {
        let rounded = |x: f64| flushed(single(x), Format::Float32);
        let mut products = [[0.0; STRIP]; 4];
        for (products, k) in products.iter_mut().zip(terms) {
            let (value, values) = (self.left.0[k], &self.right.values[k * self.width..][..self.width]);
            products.iter_mut().zip(values).for_each(|(product, other)| *product = rounded(value * other));
        }
        for (at, total) in totals.iter_mut().enumerate() {
            let pair = |first: usize| rounded(products[first][at] + products[first + 1][at]);
            *total = rounded(flushed(*total, Format::Float32) + rounded(pair(0) + pair(2)));
        }
    }

    #[inline(always)]
    fn products_first(&self, terms: Range<usize>, groups: usize, totals: &mut [f64]) {
        let (width, fineness) = (totals.len(), 2f64.powi(self.how.unit().bits));
        let (mut tops, mut sums) = ([[2f64.powi(LEAST); STRIP]; 2], [[0.0; STRIP]; 2]);
        for group in 0..groups {
            let members = (terms.start + group..terms.end).step_by(groups);
            self.raise(members.clone(), &mut tops[group][..width]);
            let steps: Strip = std::array::from_fn(|at| fineness / tops[group][at]);
            self.add_cut(members, &steps, &mut sums[group][..width]);
            sums[group].iter_mut().zip(steps).for_each(|(sum, steps)| *sum /= steps);
        }
        let down = |x: f64, step: f64| (x / step).floor() * step;
        for (at, total) in totals.iter_mut().enumerate() {
            let (own, of_products) = (scale_of(*total, Format::Float32), larger(tops[0][at], tops[1][at]));
            let sum = down(sums[0][at], of_products / fineness) + down(sums[1][at], of_products / fineness);
            let top = larger(own, of_products);
            let kept = if groups > 1 && 2.0 * fineness * own < top { 0.0 } else { *total };
            *total = single(down(sum, top / (128.0 * fineness)) + down(kept, top / fineness));
        }
    }

    /// Adds a stretch of products to the totals, which stay in the unit.
    fn chain(&self, terms: Range<usize>, totals: &mut [f64]) {
        let unit = self.how.unit();
        vectorised!({
            for block in stretches(terms.clone(), unit.block) {
                match unit.rule {
                    Rule::Aligned { floors } => self.aligned(block, floors, totals),
                    Rule::Widened => self.widened(block, totals),
                    Rule::Pairwise => self.pairwise(block, totals),
                    Rule::ProductsFirst { groups } => self.products_first(block, groups, totals),
                }
            }
        })
    }

    /// `lengths` cut the terms into parts, the coarsest first. Each part starts from zero and is added in float32.
    fn add(&self, terms: Range<usize>, lengths: &[usize], totals: &mut [f64]) {
        let Some((&length, finer)) = lengths.split_first() else {
            self.how.total.round_all(totals);
            return self.chain(terms, totals);
        };
        for part in stretches(terms, length) {
            let mut own = [0.0; STRIP];
            self.add(part, finer, &mut own[..totals.len()]);
            totals.iter_mut().zip(own).for_each(|(total, own)| *total = single(*total + own));
        }
    }
}

#[inline(always)]
fn stretches(terms: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let end = terms.end;
    terms.step_by(length).map(move |first| first..end.min(first.saturating_add(length)))
}

/// `out += a * b` for row-major matrices of `rows x terms` and `terms x columns`.
pub(crate) fn add_product(how: &OnUnit, out: &mut [f64], mut factors: [Vec<f64>; 2], terms: usize) {
    for (values, format) in factors.iter_mut().zip(how.factors) {
        match format {
            Format::Tf32 => values.iter_mut().for_each(|value| *value = Narrowing::Truncate(format).apply(*value)),
            _ => format.round_all(values),
        }
    }
    if unit_in_float32::add_product(how, out, [&factors[0], &factors[1]], terms).is_none() {
        add_in_float64(how, out, factors, terms);
    }
}

fn add_in_float64(how: &OnUnit, out: &mut [f64], [a, b]: [Vec<f64>; 2], terms: usize) {
    let (columns, rule) = (b.len() / terms, how.unit().rule);
    let lengths: Vec<usize> = [how.split, how.promote].into_iter().flatten().collect();
    let left = Stored::new(a, how.factors[0], rule);
    for strip in stretches(0..columns, STRIP) {
        let values = b.chunks(columns).flat_map(|row| &row[strip.clone()]).copied().collect();
        let right = Stored::new(values, how.factors[1], rule);
        threads::for_each_row(out, columns, &|row, out| {
            let left = (&left.values[row * terms..][..terms], &left.scales[row * terms..][..terms]);
            Products { how, left, right: &right, width: strip.len() }.add(0..terms, &lengths, &mut out[strip.clone()]);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::simd::on_every_level;
    use crate::numbers::random::Key;
    use crate::plan::units::{Class, UNITS};

    #[test]
    fn the_float32_way_gives_the_same_bits() {
        let (rows, terms, columns, mut compared) = (3, 38, 32, 0);
        let formats = [Format::BFloat16, Format::Float16, Format::Tf32, Format::Float8E4M3];
        for (unit, format) in UNITS.iter().flat_map(|unit| formats.map(|format| (unit, format))) {
            for seed in (0..40).filter(|_| unit.takes.contains(&Class::of(format).unwrap())) {
                // Sizes that differ little and much, with zeros; and equal factors just below 2, whose sum is the largest.
                let draw = |part, count: u64, format: Format, spread: f64| -> Vec<f64> {
                    let key = Key::new(seed).part(part);
                    let size = |i| {
                        (spread * (seed % 4) as f64 * (key.uniform(i) - 0.7)).exp2() * key.below(i, 4).min(1) as f64
                    };
                    let value = |i| if seed == 0 { 2.0 - format.ulp(1.0) } else { key.part(9).normal(i) * size(i) };
                    (0..count).map(|i| format.round(value(i).clamp(-400.0, 400.0))).collect()
                };
                let (a, b) = (draw(0, rows * terms, format, 12.0), draw(1, terms * columns, format, 12.0));
                let (how, start) = (OnUnit::new(unit, [format; 2]), draw(2, rows * columns, Format::Float32, 40.0));
                let mut expected = start.clone();
                add_in_float64(&how, &mut expected, [a.clone(), b.clone()], terms as usize);
                on_every_level(|| {
                    let mut own = start.clone();
                    if unit_in_float32::add_product(&how, &mut own, [&a, &b], terms as usize).is_some() {
                        assert_eq!(
                            bytemuck::cast_slice::<_, u64>(&own),
                            bytemuck::cast_slice::<_, u64>(&expected),
                            "{unit}, {seed}"
                        );
                        compared += 1;
                    }
                });
            }
        }
        assert!(compared > 500, "{compared}");
    }
}
