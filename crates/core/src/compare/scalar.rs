//! The specification of a comparison, one element at a time. It also serves float64 and integers.

use super::{Limits, RELATIVE_ERROR_EPSILON, Setting, Tally};
use crate::tensor::layout::Run;
use crate::{DType, Tensor};

/// Integers as they are stored: f64 cannot tell the largest ones apart.
fn long_integers(tensor: &Tensor, run: Run) -> Option<Vec<i128>> {
    let read = match tensor.dtype() {
        DType::Int64 => |bytes: &[u8; 8]| i128::from(i64::from_ne_bytes(*bytes)),
        DType::UInt64 => |bytes: &[u8; 8]| i128::from(u64::from_ne_bytes(*bytes)),
        _ => return None,
    };
    Some(tensor.bytes(run.start, run.len).as_chunks().0.iter().map(read).collect())
}

/// The tally of a run, and the index of its worst element.
pub(super) fn tally(actual: &Tensor, expected: &Tensor, run: Run, setting: Setting) -> (Tally, usize) {
    let [a, g] = [actual, expected].map(|tensor| {
        let mut values = vec![0f64; run.len];
        tensor.read_run(run, &mut values);
        values
    });
    let integers = long_integers(actual, run).zip(long_integers(expected, run));
    let round = |x: f64| if setting.in_float32 { f64::from(x as f32) } else { x };
    let Limits { atol, rtol, small, small_error, relative } = setting.limits;
    let (mut tally, mut worst) = (Tally::default(), 0);
    for (at, (&a, &g)) in a.iter().zip(&g).enumerate() {
        let error = integers.as_ref().map_or_else(|| (a - g).abs(), |(a, g)| (a[at] - g[at]).abs() as f64);
        let both_nan = a.is_nan() && g.is_nan();
        tally.shared_nans += usize::from(both_nan);
        tally.equal_bits +=
            usize::from(both_nan || (a.to_bits() == g.to_bits() && (integers.is_none() || error == 0.0)));
        if !a.is_finite() || !g.is_finite() {
            if !both_nan && a != g {
                worst = if tally.mismatches() == 0 { at } else { worst };
                *if a.is_nan() || g.is_nan() { &mut tally.nan_mismatches } else { &mut tally.infinity_mismatches } += 1;
            }
            continue;
        }
        let (size, error) = (g.abs(), round(error));
        let relative_error = round(error / round(size + round(RELATIVE_ERROR_EPSILON)));
        let is_small = size < round(small);
        let matches = if is_small { error <= round(small_error) } else { relative_error <= round(relative) };
        tally.finite += 1;
        tally.close += usize::from(error <= round(round(atol) + round(round(rtol) * size)));
        tally.matched += usize::from(matches);
        tally.small_errors += usize::from(is_small && !matches);
        tally.sum_absolute += error;
        tally.sum_relative += relative_error;
        tally.sum_squared += error * error;
        tally.dot += a * g;
        tally.actual_squared += a * a;
        tally.expected_squared += g * g;
        if error > tally.max_absolute {
            tally.max_absolute = error;
            worst = if tally.mismatches() == 0 { at } else { worst };
        }
        tally.max_relative = tally.max_relative.max(relative_error);
        tally.max_ulps = tally.max_ulps.max(error / setting.ulp.map_or(1.0, |format| format.ulp(g)));
    }
    (tally, run.start + worst)
}
