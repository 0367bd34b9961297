//! Pointers that know their buffer.

use lastbit_core::vectorised;

/// A pointer is an address, with the number of its buffer in the bits from here on. Buffers count from 1. A pointer that
/// was made from an integer has none, and is looked up by its address.
const TAG_SHIFT: u32 = 52;
pub const MAX_BUFFERS: usize = (1 << (64 - TAG_SHIFT)) - 1;

/// An address may be a little below zero.
#[inline(always)]
pub fn tag_of(pointer: u64) -> u64 {
    pointer.wrapping_add(1 << (TAG_SHIFT - 2)) >> TAG_SHIFT
}

#[inline(always)]
pub fn address_of(pointer: u64) -> u64 {
    pointer.wrapping_sub(tag_of(pointer) << TAG_SHIFT)
}

pub fn pointer_into(buffer: usize, address: u64) -> u64 {
    address.wrapping_add((buffer as u64 + 1) << TAG_SHIFT)
}

/// How many lanes, from the first on, are not masked and have addresses `size` apart.
#[inline(always)]
pub fn run_length(pointers: &[u64], mask: Option<&[u64]>, size: u64) -> usize {
    const STEP: usize = 16;
    let misses = |lane: usize| pointers[lane] ^ pointers[0].wrapping_add(lane as u64 * size);
    let follows = |lane: usize| misses(lane) == 0 && mask.is_none_or(|mask| mask[lane] != 0);
    if pointers.len() < 2 || !follows(1) {
        return 1;
    }
    let whole = vectorised!({
        let mut length = 0;
        for chunk in pointers.as_chunks::<STEP>().0 {
            let first = pointers[0].wrapping_add(length as u64 * size);
            let off = chunk.iter().zip(0..).fold(0, |off, (&own, nth)| off | (own ^ first.wrapping_add(nth * size)));
            if off != 0 || mask.is_some_and(|mask| mask[length..][..STEP].iter().fold(!0, |all, own| all & own) == 0) {
                break;
            }
            length += STEP;
        }
        length
    });
    (whole..pointers.len()).find(|&lane| !follows(lane)).unwrap_or(pointers.len())
}
