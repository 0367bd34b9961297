//! A counter-based generator: each number is a function of a key and an index, so any element of any
//! case replays alone, on any machine and with any number of threads.
//!
//! Seeds are stored by users. What a key gives here must never change.

use crate::numbers::math;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key(u64);

/// The finaliser of SplitMix64.
#[inline(always)]
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

impl Key {
    pub fn new(seed: u64) -> Self {
        Self(mix(seed.wrapping_add(GOLDEN)))
    }

    /// An independent key for a numbered part.
    pub fn part(self, number: u64) -> Self {
        Self(mix(self.bits(number) ^ GOLDEN))
    }

    /// An independent key for a named part.
    pub fn named(self, name: &str) -> Self {
        name.bytes().fold(self.part(name.len() as u64), |key, byte| key.part(byte.into()))
    }

    #[inline(always)]
    pub fn bits(self, index: u64) -> u64 {
        mix(self.0.wrapping_add(index.wrapping_mul(GOLDEN)))
    }

    /// Uniform between 0 and 1, both excluded.
    #[inline(always)]
    pub fn uniform(self, index: u64) -> f64 {
        f64::from_bits(1f64.to_bits() | self.bits(index) >> 12) - (1.0 - f64::EPSILON / 2.0)
    }

    /// Uniform on `0..count`.
    pub fn below(self, index: u64, count: usize) -> usize {
        ((u128::from(self.bits(index)) * count as u128) >> 64) as usize
    }

    /// Standard normal, by the Box-Muller transform. The platform's libm is avoided: it varies.
    #[inline(always)]
    pub fn normal(self, index: u64) -> f64 {
        let radius = (-2.0 * math::log(self.uniform(2 * index))).sqrt();
        let angle = (self.uniform(2 * index + 1) - 0.5) * std::f64::consts::PI;
        let mut series = 1.0;
        for n in (1..=10).rev() {
            series = 1.0 - series * angle * angle * (1.0 / f64::from(2 * n * (2 * n + 1)));
        }
        radius * angle * series
    }
}
