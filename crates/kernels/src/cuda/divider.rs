//! The constants that let a kernel divide by a multiply and a shift (Granlund and Montgomery, 1994).

/// `[divisor, multiplier, shift]` for `bits`-bit indices, with `n / divisor = (mulhi(n, multiplier) + n) >> shift`.
///
/// The sum cannot overflow while `n` and the divisor are below `2^(bits - 1)`. A divisor of 0, the size of an
/// empty axis, gets constants that divide by 1.
pub(super) fn divider(divisor: usize, bits: u32) -> [u64; 3] {
    let nonzero = divisor.max(1) as u128;
    let shift = nonzero.next_power_of_two().ilog2();
    let multiplier = (((1 << shift) - nonzero) << bits) / nonzero + 1;
    [divisor as u64, multiplier as u64, shift.into()]
}

#[cfg(test)]
#[expect(unsafe_code, reason = "the division under test is the kernels' own, in a library built from their source")]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    use super::super::{Variant, host};
    use super::divider;
    use crate::DType;

    const PROBE: &str = r#"
        extern "C" void probe(u64 n, const Divider* by, u64* out) {
            out[0] = floor_divide(n, *by), out[1] = remainder_of(n, *by), out[2] = ceil_divide(n, *by);
        }"#;

    fn divides_like_the_processor(wide_index: bool) {
        let variant = Variant { dtype: DType::F32, wide_index };
        let library = host::build(&(variant.source() + PROBE)).unwrap();
        // SAFETY: this is the signature of the probe.
        let probe = unsafe { library.get::<extern "C" fn(u64, &[u64; 3], &mut [u64; 3])>("probe") }.unwrap();

        let bits = variant.index_bits();
        let largest = (1u64 << (bits - 1)) - 1;
        let near_power = (0..bits, -2i64..=2).prop_map(|(power, step)| (1u64 << power).saturating_add_signed(step));
        let any_size = (0..bits, 0..=largest).prop_map(|(shift, value)| value >> shift);
        let number = prop_oneof![near_power, any_size].prop_map(move |value| value.min(largest));
        let config =
            Config { cases: 50_000, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() };
        let outcome = TestRunner::new(config).run(&(number.clone(), number), |(n, divisor)| {
            let divisor = divisor.max(1);
            // The error of the multiplier grows with n, and shows first just below a multiple.
            let (multiple, last_multiple) = (n / divisor * divisor, largest / divisor * divisor);
            for n in [n, multiple, multiple.saturating_sub(1), last_multiple, last_multiple - 1, largest, 0] {
                let mut results = [0; 3];
                probe(n, &divider(divisor as usize, bits), &mut results);
                prop_assert_eq!(results, [n / divisor, n % divisor, n.div_ceil(divisor)], "{} / {}", n, divisor);
            }
            Ok(())
        });
        outcome.unwrap();
    }

    #[test]
    fn with_32_bit_indices() {
        divides_like_the_processor(false);
    }

    #[test]
    fn with_64_bit_indices() {
        divides_like_the_processor(true);
    }
}
