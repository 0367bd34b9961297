//! The comparison on vectors of float32. It takes several passes over a chunk, since the totals of one would not
//! fit the registers of AVX2.

use fearless_simd::prelude::*;

use super::{CHUNK, Limits, RELATIVE_ERROR_EPSILON, Setting, Tally};
use crate::Format;
use crate::machine::simd::{Aligned, prefetch_on, vectorised};

/// The actual values and the expected ones.
type Pair<'a> = [&'a [f32; CHUNK]; 2];

/// Elements between two prefetches.
const STRETCH: usize = 256;

/// None where squares leave float32's range, which the scalar path handles. `expects_specials` saves a
/// try without clearing them, and `ahead` is the memory that comes next.
pub(super) fn tally(
    actual: &[f32; CHUNK],
    expected: &[f32; CHUNK],
    setting: Setting,
    expects_specials: bool,
    ahead: [&[u8]; 2],
    room: &mut [Aligned<[f32; CHUNK]>; 2],
) -> Option<Tally> {
    let tally = vectorised!(simd => {
        let plain = if expects_specials { None } else { Some(totals(simd, [actual, expected], setting, ahead)) };
        match plain.filter(|plain| plain.sum_absolute.is_finite()) {
            Some(plain) => with_close(simd, plain, [actual, expected], setting.limits),
            None => {
                let [Aligned(a), Aligned(g)] = room;
                let specials = without_shared_specials(simd, [actual, expected], [a, g])
                    .unwrap_or_else(#[inline(always)] || without_specials(simd, [actual, expected], [a, g]));
                let mut all = with_close(simd, totals(simd, [a, g], setting, ahead), [a, g], setting.limits);
                // The zeros that stand for the special values are equal, close and matched.
                let zeros = CHUNK - specials.finite;
                (all.finite, all.close, all.matched) = (0, all.close - zeros, all.matched - zeros);
                all.equal_bits -= specials.mismatches();
                all.merge(specials)
            }
        }
    });
    let overflows =
        !(tally.sum_squared + tally.actual_squared + tally.expected_squared + tally.sum_relative + tally.max_ulps)
            .is_finite();
    let faint = |sum: f64, values: &[f32]| sum < 1e-25 && values.iter().any(|value| value.is_finite() && *value != 0.0);
    let underflows = (tally.max_absolute > 0.0 && tally.sum_squared < 1e-25)
        || faint(tally.actual_squared, actual)
        || faint(tally.expected_squared, expected);
    (!overflows && !underflows).then_some(tally)
}

/// [`without_specials`], if each special value has the same bits on both sides, as a mask's infinities do.
#[inline(always)]
fn without_shared_specials<S: Simd>(
    simd: S,
    [actual, expected]: Pair,
    cleaned: [&mut [f32; CHUNK]; 2],
) -> Option<Tally> {
    let infinity = S::f32s::splat(simd, f32::INFINITY);
    let ([mut finite, mut nans], mut differing) = ([S::i32s::splat(simd, 0); 2], S::u32s::splat(simd, 0));
    for at in (0..CHUNK).step_by(S::f32s::LEN).map(|start| start..start + S::f32s::LEN) {
        let (a, g) = (S::f32s::from_slice(simd, &actual[at.clone()]), S::f32s::from_slice(simd, &expected[at.clone()]));
        let is_finite = (a - g).abs().simd_lt(infinity);
        count::<S>(&mut finite, is_finite);
        count::<S>(&mut nans, a.is_nan());
        let kept: S::u32s = is_finite.to_vector().bitcast();
        differing |= (a.to_bits() ^ g.to_bits()) & !kept;
        S::f32s::from_bits(a.to_bits() & kept).store_slice(&mut cleaned[0][at.clone()]);
        S::f32s::from_bits(g.to_bits() & kept).store_slice(&mut cleaned[1][at]);
    }
    let are_shared = differing.as_slice().iter().all(|&bits| bits == 0);
    are_shared.then_some(Tally { finite: total::<S>(finite), shared_nans: total::<S>(nans), ..Tally::default() })
}

/// Copies the pairs to `cleaned`, with zeros for those that are not both finite, and counts those by kind.
#[inline(always)]
fn without_specials<S: Simd>(simd: S, [actual, expected]: Pair, cleaned: [&mut [f32; CHUNK]; 2]) -> Tally {
    let infinity = S::f32s::splat(simd, f32::INFINITY);
    let [mut finite, mut both_nan, mut any_nan, mut same_infinity] = [S::i32s::splat(simd, 0); 4];
    for at in (0..CHUNK).step_by(S::f32s::LEN).map(|start| start..start + S::f32s::LEN) {
        let (a, g) = (S::f32s::from_slice(simd, &actual[at.clone()]), S::f32s::from_slice(simd, &expected[at.clone()]));
        let is_finite = a.abs().simd_lt(infinity) & g.abs().simd_lt(infinity);
        count::<S>(&mut finite, is_finite);
        count::<S>(&mut both_nan, a.is_nan() & g.is_nan());
        count::<S>(&mut any_nan, a.is_nan() | g.is_nan());
        count::<S>(&mut same_infinity, a.simd_eq(g) & !is_finite);
        let kept: S::u32s = is_finite.to_vector().bitcast();
        S::f32s::from_bits(a.to_bits() & kept).store_slice(&mut cleaned[0][at.clone()]);
        S::f32s::from_bits(g.to_bits() & kept).store_slice(&mut cleaned[1][at]);
    }
    let [finite, both_nan, any_nan, same_infinity] = [finite, both_nan, any_nan, same_infinity].map(total::<S>);
    Tally {
        finite,
        shared_nans: both_nan,
        nan_mismatches: any_nan - both_nan,
        infinity_mismatches: CHUNK - finite - any_nan - same_infinity,
        ..Tally::default()
    }
}

#[inline(always)]
fn count<S: Simd>(counts: &mut S::i32s, holds: S::mask32s) {
    *counts -= holds.to_vector();
}

#[inline(always)]
fn total<S: Simd>(counts: S::i32s) -> usize {
    counts.as_slice().iter().sum::<i32>() as usize
}

/// Non-negative floats sort as their bits do, and the processor has more execution units for integers.
#[inline(always)]
fn bits<S: Simd>(numbers: S::f32s) -> S::i32s {
    numbers.to_bits().bitcast()
}

#[inline(always)]
fn largest<S: Simd>(bits: S::i32s) -> f64 {
    f32::from_bits(bits.reduce_max() as u32).into()
}

/// All but the count of close pairs. `sum_absolute` is finite only if all values are.
#[inline(always)]
fn totals<S: Simd>(simd: S, pair: Pair, setting: Setting, ahead: [&[u8]; 2]) -> Tally {
    let format = setting.ulp.unwrap_or(Format::Float32);
    sums(simd, pair, format, ahead[0]).merge(relative_errors(simd, pair, setting.limits, ahead[1]))
}

/// Visits each pair of vectors, and meanwhile asks for the memory `ahead`.
#[inline(always)]
fn each<S: Simd>(simd: S, [actual, expected]: Pair, ahead: &[u8], mut visit: impl FnMut(S::f32s, S::f32s)) {
    let len = ahead.len() / (CHUNK / STRETCH);
    for (nth, (actual, expected)) in actual.chunks_exact(STRETCH).zip(expected.chunks_exact(STRETCH)).enumerate() {
        prefetch_on(simd.level(), ahead.get(nth * len..(nth + 1) * len).unwrap_or_default());
        for (a, g) in actual.chunks_exact(S::f32s::LEN).zip(expected.chunks_exact(S::f32s::LEN)) {
            visit(S::f32s::from_slice(simd, a), S::f32s::from_slice(simd, g));
        }
    }
}

#[inline(always)]
fn sums<S: Simd>(simd: S, pair: Pair, format: Format, ahead: &[u8]) -> Tally {
    let [mut absolute, mut squared, mut actual_squared, mut expected_squared, mut dot] = [S::f32s::splat(simd, 0.0); 5];
    let [mut max_absolute, mut max_binades, mut equal_bits] = [S::i32s::splat(simd, 0); 3];
    let [smallest_normal, infinity] = [format.smallest_normal() as f32, f32::INFINITY].map(|x| S::f32s::splat(simd, x));
    each(
        simd,
        pair,
        ahead,
        #[inline(always)]
        |a, g| {
            let error = (a - g).abs();
            count::<S>(&mut equal_bits, bits::<S>(a).simd_eq(bits::<S>(g)));
            absolute += error;
            squared = error.mul_add(error, squared);
            dot = a.mul_add(g, dot);
            actual_squared = a.mul_add(a, actual_squared);
            expected_squared = g.mul_add(g, expected_squared);
            max_absolute = max_absolute.max(bits::<S>(error));
            // Inverting the exponent's bits gives 2 / binade.
            let inverse = !bits::<S>(g.abs()).max(bits::<S>(smallest_normal)) & bits::<S>(infinity);
            max_binades = max_binades.max(bits::<S>(error * S::f32s::from_bits(inverse.bitcast())));
        },
    );
    Tally {
        equal_bits: total::<S>(equal_bits),
        sum_absolute: absolute.reduce_sum().into(),
        sum_squared: squared.reduce_sum().into(),
        dot: dot.reduce_sum().into(),
        actual_squared: actual_squared.reduce_sum().into(),
        expected_squared: expected_squared.reduce_sum().into(),
        max_absolute: largest::<S>(max_absolute),
        max_ulps: largest::<S>(max_binades) / (4.0 * format.unit_roundoff()),
        ..Tally::default()
    }
}

#[inline(always)]
fn relative_errors<S: Simd>(simd: S, pair: Pair, limits: Limits, ahead: &[u8]) -> Tally {
    let [small, small_error, relative, guard] =
        [limits.small, limits.small_error, limits.relative, RELATIVE_ERROR_EPSILON]
            .map(|limit| S::f32s::splat(simd, limit as f32));
    let mut relatives = S::f32s::splat(simd, 0.0);
    let [mut max_relative, mut unmatched, mut small_errors] = [S::i32s::splat(simd, 0); 3];
    each(
        simd,
        pair,
        ahead,
        #[inline(always)]
        |a, g| {
            let (size, error) = (g.abs(), (a - g).abs());
            let (relative_error, is_small) = (error / (size + guard), size.simd_lt(small));
            count::<S>(&mut unmatched, !is_small & relative_error.simd_gt(relative));
            count::<S>(&mut small_errors, is_small & error.simd_gt(small_error));
            relatives += relative_error;
            max_relative = max_relative.max(bits::<S>(relative_error));
        },
    );
    let small_errors = total::<S>(small_errors);
    Tally {
        finite: CHUNK,
        matched: CHUNK - total::<S>(unmatched) - small_errors,
        small_errors,
        sum_relative: relatives.reduce_sum().into(),
        max_relative: largest::<S>(max_relative),
        ..Tally::default()
    }
}

/// Adds the count of close pairs to their [`totals`].
#[inline(always)]
fn with_close<S: Simd>(simd: S, totals: Tally, [actual, expected]: Pair, limits: Limits) -> Tally {
    let mut far = S::i32s::splat(simd, 0);
    if totals.max_absolute > f64::from(limits.atol as f32) {
        let [atol, rtol] = [limits.atol, limits.rtol].map(|limit| S::f32s::splat(simd, limit as f32));
        for (a, g) in actual.chunks_exact(S::f32s::LEN).zip(expected.chunks_exact(S::f32s::LEN)) {
            let (a, g) = (S::f32s::from_slice(simd, a), S::f32s::from_slice(simd, g));
            count::<S>(&mut far, (a - g).abs().simd_gt(atol + rtol * g.abs()));
        }
    }
    Tally { close: CHUNK - total::<S>(far), ..totals }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::scalar;
    use crate::machine::simd::on_every_level;
    use crate::numbers::random::Key;
    use crate::tensor::layout::Run;
    use crate::{DType, Draw};

    #[test]
    fn every_instruction_set_agrees_with_the_scalar_path() {
        let limits = Limits { atol: 1e-3, rtol: 1e-3, small: 0.05, small_error: 1e-4, relative: 1e-3 };
        for dtype in [DType::Float16, DType::BFloat16, DType::Float32, DType::Float8E5M2] {
            for (seed, draw) in (0..40).zip([Draw::NORMAL, Draw::Special].into_iter().cycle()) {
                let key = Key::new(seed);
                let expected = draw.tensor(key, dtype, &[CHUNK]);
                let other = draw.tensor(key.part(1), dtype, &[CHUNK]);
                let actual = expected.map(dtype, |i, g| if i % 3 == 0 { g } else { g + 2e-3 * other.get(i) });
                let setting = Setting { limits, ulp: dtype.format(), in_float32: true };
                let run = Run::range(0, CHUNK);
                let specified = scalar::tally(&actual, &expected, run, setting).0;
                on_every_level(|| {
                    let (mut a, mut g) = ([0.0; CHUNK], [0.0; CHUNK]);
                    let room = &mut [const { Aligned([0.0; CHUNK]) }; 2];
                    actual.read_run(run, &mut a);
                    expected.read_run(run, &mut g);
                    let Some(mut ours) = tally(&a, &g, setting, seed % 3 == 0, [&[]; 2], room) else {
                        return assert!(specified.max_ulps > 1e30, "only an overflow leaves the vector path");
                    };
                    macro_rules! nearly {
                        ($($sum:ident)*) => {$(
                            assert!((ours.$sum - specified.$sum).abs() <= 1e-5 * specified.$sum.abs());
                            ours.$sum = specified.$sum;
                        )*};
                    }
                    nearly!(sum_absolute sum_relative sum_squared dot actual_squared expected_squared);
                    assert_eq!(ours, specified, "{dtype} {draw}");
                });
            }
        }
    }
}
