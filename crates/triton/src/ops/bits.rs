//! Between lanes and the bit patterns that memory holds.

use lastbit_core::machine::simd::widen_half;
use lastbit_core::{Format, vectorised};

use crate::types::{Element, signed, unsigned};

#[inline(always)]
fn each(words: &mut [u64], function: impl Fn(u64) -> u64) {
    vectorised!({
        for word in words {
            *word = function(*word);
        }
    })
}

#[inline(always)]
fn widened(single: f32) -> u64 {
    f64::from(single).to_bits()
}

/// Turns bit patterns into lanes.
pub fn decode(element: Element, words: &mut [u64]) {
    match element {
        Element::Pointer(_) | Element::Int(64) | Element::Float(Format::Float64) => {}
        Element::Int(bits) => each(words, |word| signed(word, bits)),
        Element::Float(Format::Float32) => each(words, |word| widened(f32::from_bits(word as u32))),
        Element::Float(Format::BFloat16) => each(words, |word| widened(f32::from_bits((word as u32) << 16))),
        Element::Float(Format::Float16) => each(words, |word| widened(widen_half(word as u16))),
        Element::Float(format) if words.len() < 256 => words.iter_mut().for_each(|w| *w = format.decode(*w).to_bits()),
        Element::Float(format) => {
            let table: [u64; 256] = std::array::from_fn(|code| format.decode(code as u64).to_bits());
            words.iter_mut().for_each(|word| *word = table[usize::from(*word as u8)]);
        }
    }
}

/// Turns lanes into bit patterns. The floats must be values of their format.
pub fn encode(element: Element, words: &mut [u64]) {
    let single = |word: u64| u64::from((f64::from_bits(word) as f32).to_bits());
    match element {
        Element::Pointer(_) | Element::Int(64) | Element::Float(Format::Float64) => {}
        Element::Int(bits) => each(words, |word| unsigned(word, bits)),
        Element::Float(Format::Float32) => each(words, single),
        Element::Float(Format::BFloat16) => each(words, |word| single(word) >> 16),
        Element::Float(Format::Float16) => each(words, |word| Format::Float16.encode_exact(f64::from_bits(word))),
        Element::Float(format) => words.iter_mut().for_each(|word| *word = format.encode_exact(f64::from_bits(*word))),
    }
}
