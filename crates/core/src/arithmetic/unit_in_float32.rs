//! The usual matrix unit, several times as fast. Where no factor is very large or very small, each product is exact in
//! float32, and truncating it is a conversion to an integer. The bits are those of `unit`.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use crate::Format;
use crate::machine::simd::vectorised;
use crate::machine::threads;
use crate::numbers::format::power_of_two;
use crate::plan::units::{OnUnit, Rule};

const LANES: usize = 16;
const EXPONENT: u32 = 0x7f80_0000;

/// The exponents of factors and of first totals must be within these.
const MAX_FACTOR_EXPONENT: i32 = 40;
const MAX_TOTAL_EXPONENT: i32 = 100;

/// Fewer products than this are not worth another thread.
const TASK: usize = 1 << 21;

/// None if the exponent of a number other than zero is out of range.
fn singles(values: &[f64], reach: i32) -> Option<Vec<f32>> {
    let (least, most, mut out) = (power_of_two(-reach), power_of_two(reach), vec![0.0; values.len()]);
    let fits = vectorised!({
        out.iter_mut().zip(values).for_each(|(single, &value)| *single = value as f32);
        values.iter().fold(true, |all, &x| all & ((x == 0.0) | ((x.abs() >= least) & (x.abs() <= most))))
    });
    fits.then_some(out)
}

/// Two to the power of the exponent that each number is stored with; zero for a zero.
fn scales(values: &[f32], format: Format) -> Vec<f32> {
    let (smallest, mut out) = ((format.smallest_normal() as f32).to_bits(), vec![0.0; values.len()]);
    vectorised!({
        for (scale, &x) in out.iter_mut().zip(values) {
            *scale = f32::from_bits(if x == 0.0 { 0 } else { (x.to_bits() & EXPONENT).max(smallest) });
        }
    });
    out
}

/// Adds one block of products to some totals. `left` and `right` have values and scales; `right` starts at the totals' first
/// column, and its rows are `width` apart.
#[inline(always)]
fn add_block<S: Simd>(
    simd: S,
    totals: &mut [f32; LANES],
    left: [&[f32]; 2],
    (right, width): ([&[f32]; 2], usize),
    bits: i32,
) {
    let row = |plane: usize, term: usize| f32x16::from_slice(simd, &right[plane][term * width..][..LANES]);
    let (total, fineness) = (f32x16::from_slice(simd, totals), bits << 23);
    // Below this floor `steps` would overflow, and a total there is a whole number of steps already.
    let own: f32x16<S> = (total.bitcast::<i32x16<S>>() & EXPONENT as i32).max(i32x16::splat(simd, fineness)).bitcast();
    let mut tops = [own; 2];
    for (nth, pair) in left[1].as_chunks::<2>().0.iter().enumerate() {
        tops = [tops[0].max(row(1, 2 * nth) * pair[0]), tops[1].max(row(1, 2 * nth + 1) * pair[1])];
    }
    let top: i32x16<S> = tops[0].max(tops[1]).bitcast();
    let steps: f32x16<S> = (i32x16::splat(simd, 254 << 23) - top + fineness).bitcast();
    // One sum of 32 bits could overflow.
    let mut sums: [i32x16<S>; 2] = [(total * steps).to_int(), i32x16::splat(simd, 0)];
    for (nth, pair) in left[0].as_chunks::<2>().0.iter().enumerate() {
        let cut = |odd: usize| (row(0, 2 * nth + odd) * pair[odd] * steps).to_int::<i32x16<S>>();
        sums = [sums[0] + cut(0), sums[1] + cut(1)];
    }
    let (kept, step) = (u64::MAX << (52 - bits.min(23)), power_of_two(-bits));
    let (tops, even, odd): ([i32; LANES], [i32; LANES], [i32; LANES]) = (top.into(), sums[0].into(), sums[1].into());
    for lane in 0..LANES {
        let sum = (f64::from(even[lane]) + f64::from(odd[lane])) * step * f64::from(f32::from_bits(tops[lane] as u32));
        totals[lane] = f64::from_bits(sum.to_bits() & kept) as f32;
    }
}

/// `out += a * b` for factors that are values of their formats. Returns None, with `out` unchanged, if this fast path
/// does not apply.
pub(super) fn add_product(how: &OnUnit, out: &mut [f64], [a, b]: [&[f64]; 2], terms: usize) -> Option<()> {
    let (unit, columns) = (how.unit(), b.len() / terms);
    let is_plain = matches!(unit.rule, Rule::Aligned { .. })
        && how.total == Format::Float32
        && how.split.or(how.promote).is_none();
    (is_plain && unit.block << (unit.bits + 2) <= 1 << 31 && columns.is_multiple_of(LANES) && terms.is_multiple_of(2))
        .then_some(())?;
    let (left, right, mut totals) =
        (singles(a, MAX_FACTOR_EXPONENT)?, singles(b, MAX_FACTOR_EXPONENT)?, singles(out, MAX_TOTAL_EXPONENT)?);
    let (left_scales, right_scales) = (scales(&left, how.factors[0]), scales(&right, how.factors[1]));
    let rows = TASK.div_ceil(b.len());
    let add_rows = |(task, totals): (usize, &mut [f32])| {
        vectorised!(simd => {
            for first in (0..terms).step_by(unit.block) {
                let count = unit.block.min(terms - first);
                for (row, totals) in totals.chunks_mut(columns).enumerate() {
                    let start = (task * rows + row) * terms + first;
                    let left = [&left[start..][..count], &left_scales[start..][..count]];
                    for (nth, totals) in totals.as_chunks_mut().0.iter_mut().enumerate() {
                        let start = first * columns + nth * LANES;
                        add_block(simd, totals, left, ([&right[start..], &right_scales[start..]], columns), unit.bits);
                    }
                }
            }
        })
    };
    match totals.len() > rows * columns {
        true => threads::for_each_chunk(&mut totals, rows * columns, &|nth, totals| add_rows((nth, totals))),
        false => add_rows((0, &mut totals)),
    }
    vectorised!({ out.iter_mut().zip(&totals).for_each(|(out, &total)| *out = total.into()) });
    Some(())
}
