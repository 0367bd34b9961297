//! The comparison on vectors of float32. NaN and infinity are masked, not branched on.

use fearless_simd::prelude::*;

use super::{CHUNK, GUARD, Setting, Tally};
use crate::simd::{prefetch, vectorised};

/// Elements between two looks at whether all is finite, and between two prefetches.
const STRETCH: usize = 256;

/// None where squares leave float32's range, which the scalar path handles. `expects_specials` saves a
/// try without masks, and `ahead` is the memory that comes next.
pub(super) fn tally(
    actual: &[f32; CHUNK],
    expected: &[f32; CHUNK],
    setting: Setting,
    expects_specials: bool,
    ahead: [&[u8]; 2],
) -> Option<Tally> {
    let tally = vectorised!(simd => {
        let plain = if expects_specials { None } else { lanes::<_, false>(simd, actual, expected, setting, ahead) };
        if plain.is_some() { plain } else { lanes::<_, true>(simd, actual, expected, setting, ahead) }
    })?;
    let overflows =
        !(tally.sum_squared + tally.actual_squared + tally.expected_squared + tally.sum_relative + tally.max_ulps)
            .is_finite();
    let faint = |sum: f64, values: &[f32]| sum < 1e-25 && values.iter().any(|value| value.is_finite() && *value != 0.0);
    let underflows = (tally.max_absolute > 0.0 && tally.sum_squared < 1e-25)
        || faint(tally.actual_squared, actual)
        || faint(tally.expected_squared, expected);
    (!overflows && !underflows).then_some(tally)
}

/// Without `MASKED`, gives up as soon as it has met a value that is not finite.
#[inline(always)]
fn lanes<S: Simd, const MASKED: bool>(
    simd: S,
    actual: &[f32],
    expected: &[f32],
    setting: Setting,
    ahead: [&[u8]; 2],
) -> Option<Tally> {
    let splat = |value: f64| S::f32s::splat(simd, value as f32);
    let count = |bits: u64| bits.count_ones() as usize;
    let (limits, format) = (setting.limits, setting.ulp.unwrap_or(crate::Format::Float32));
    let (zero, infinity) = (splat(0.0), splat(f64::INFINITY));
    let [atol, rtol, small, small_error, relative] =
        [limits.atol, limits.rtol, limits.small, limits.small_error, limits.relative].map(splat);
    let (guard, smallest_normal) = (splat(GUARD), splat(format.smallest_normal()));
    let [mut absolute, mut relatives, mut squared, mut actual_squared, mut expected_squared, mut dot] = [zero; 6];
    let [mut max_absolute, mut max_relative, mut max_binades] = [zero; 3];
    let (mut tally, mut skipped, mut far, mut unmatched, mut nans, mut differing) = (Tally::default(), 0, 0, 0, 0, 0);

    for (nth, (actual, expected)) in actual.chunks_exact(STRETCH).zip(expected.chunks_exact(STRETCH)).enumerate() {
        for bytes in ahead {
            let len = bytes.len() / (CHUNK / STRETCH);
            prefetch(&bytes[nth * len..][..len]);
        }
        for (a, g) in actual.chunks_exact(S::f32s::LEN).zip(expected.chunks_exact(S::f32s::LEN)) {
            let (mut a, mut g) = (S::f32s::from_slice(simd, a), S::f32s::from_slice(simd, g));
            let same_bits = a.to_bits().simd_eq(g.to_bits()).to_bitmask();
            if MASKED {
                let finite = a.abs().simd_lt(infinity) & g.abs().simd_lt(infinity);
                let (a_nan, special) = (a.is_nan().to_bitmask(), (!finite).to_bitmask());
                tally.shared_nans += count(a_nan & same_bits);
                skipped += count(special);
                let unlike = special & !same_bits;
                if unlike != 0 {
                    let g_nan = g.is_nan().to_bitmask();
                    tally.equal_bits += count(a_nan & g_nan & unlike);
                    tally.shared_nans += count(a_nan & g_nan & unlike);
                    nans += count(a_nan ^ g_nan);
                    differing += count(unlike & !(a_nan & g_nan));
                }
                (a, g) = (finite.select(a, zero), finite.select(g, zero));
            }
            tally.equal_bits += count(same_bits);
            let (size, error) = (g.abs(), (a - g).abs());
            let relative_error = error / (size + guard);
            let is_small = size.simd_lt(small);
            let small_miss = is_small & error.simd_gt(small_error);
            far += count(error.simd_gt(atol + rtol * size).to_bitmask());
            unmatched += count((!is_small & relative_error.simd_gt(relative)).to_bitmask());
            tally.small_errors += count(small_miss.to_bitmask());
            absolute += error;
            relatives += relative_error;
            squared = error.mul_add(error, squared);
            dot = a.mul_add(g, dot);
            actual_squared = a.mul_add(a, actual_squared);
            expected_squared = g.mul_add(g, expected_squared);
            max_absolute = max_absolute.max(error);
            max_relative = max_relative.max(relative_error);
            // Inverting the exponent's bits gives 2 / binade.
            let inverse = S::f32s::from_bits(!size.max(smallest_normal).to_bits() & infinity.to_bits());
            max_binades = max_binades.max(error * inverse);
        }
        if !MASKED && !absolute.simd_lt(infinity).all_true() {
            return None;
        }
    }
    let finite = actual.len() - skipped;
    Some(Tally {
        finite,
        close: finite - far,
        matched: finite - unmatched - tally.small_errors,
        nan_mismatches: nans,
        infinity_mismatches: differing - nans,
        sum_absolute: absolute.reduce_sum().into(),
        sum_relative: relatives.reduce_sum().into(),
        sum_squared: squared.reduce_sum().into(),
        dot: dot.reduce_sum().into(),
        actual_squared: actual_squared.reduce_sum().into(),
        expected_squared: expected_squared.reduce_sum().into(),
        max_absolute: max_absolute.reduce_max().into(),
        max_relative: max_relative.reduce_max().into(),
        max_ulps: f64::from(max_binades.reduce_max()) / (4.0 * format.unit_roundoff()),
        ..tally
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::{Limits, scalar};
    use crate::random::Key;
    use crate::simd::on_every_level;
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
                    actual.read_run(run, &mut a);
                    expected.read_run(run, &mut g);
                    let Some(mut ours) = tally(&a, &g, setting, seed % 3 == 0, [&[]; 2]) else {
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
