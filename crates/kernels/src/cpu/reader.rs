//! Reads whole vectors from slices of one length, with zeros past their end.
#![expect(unsafe_code, reason = "safe slicing takes three checks for each vector, which slows the short loops")]

use bytemuck::Zeroable;

use super::format::Format;
use super::lanes::MAX_LANES;

/// The last vector's worth of an input, followed by zeros.
pub(super) type End<F> = [<F as Format>::Stored; 2 * MAX_LANES];

pub(super) fn padded_end<F: Format>(input: &[F::Stored]) -> End<F> {
    let (mut end, count) = ([F::Stored::zeroed(); 2 * MAX_LANES], input.len().min(F::LANES));
    end[F::LANES - count..F::LANES].copy_from_slice(&input[input.len() - count..]);
    end
}

/// It calls no function to pad a vector: a loop that might do so keeps its sums in memory instead of registers.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a, F: Format, const I: usize> {
    inputs: [&'a [F::Stored]; I],
    ends: &'a [End<F>; I],
    /// A vector that starts before this index lies inside every input.
    whole_until: usize,
}

impl<'a, F: Format, const I: usize> Reader<'a, F, I> {
    /// `ends` has the [`padded_end`] of each input.
    pub fn new(inputs: [&'a [F::Stored]; I], ends: &'a [End<F>; I]) -> Self {
        assert!(inputs.iter().all(|input| input.len() == inputs[0].len()));
        Self { inputs, ends, whole_until: (inputs[0].len() + 1).saturating_sub(F::LANES) }
    }

    #[inline(always)]
    pub fn inputs(self) -> [&'a [F::Stored]; I] {
        self.inputs
    }

    /// `LANES` elements of each input.
    #[inline(always)]
    pub fn vectors(self, at: usize) -> [&'a [F::Stored]; I] {
        let mut vectors = self.inputs;
        if at < self.whole_until {
            for vector in &mut vectors {
                // SAFETY: `new` chose `whole_until` so.
                *vector = unsafe { vector.get_unchecked(at..at + F::LANES) };
            }
        } else {
            std::hint::cold_path();
            let start = (at + F::LANES - self.inputs[0].len()).min(F::LANES);
            for (vector, end) in vectors.iter_mut().zip(self.ends) {
                *vector = &end[start..start + F::LANES];
            }
        }
        vectors
    }
}
