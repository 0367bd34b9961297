//! Which kernels a budget covers.

use super::FIRST_SAMPLE;
use crate::Format;
use crate::arithmetic::MAX_PLANES;
use crate::formula::{Formula, Id, Op};

/// How closely a budget follows the errors.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Detail {
    /// Variances alone.
    Quick,
    /// Variances, widened where signed samples or the real partial sums show more.
    Thorough,
    /// Also narrowed where the samples show far less.
    Realistic,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Model {
    /// The narrowest format that a node's result is rounded to.
    pub working: Format,
    /// Each node is rounded only as narrowly as the reference has it. Otherwise all are rounded to `working`.
    pub follows_reference: bool,
    /// The format of library functions and of arithmetic before that rounding.
    pub wide: Format,
    pub accumulator: Format,
    /// Chains of additions may be as long as their sums.
    pub any_order: bool,
    /// Every float input counts as rounded once, short sums may stay narrow, and functions may be a GPU's fast ones.
    pub loose: bool,
    /// The factors of a matrix product are cut to TF32.
    pub tf32: bool,
    /// A product may run on the coarsest matrix unit that takes its factors.
    pub any_unit: bool,
    pub detail: Detail,
    /// Exactly tied maxima may share a gradient in any way.
    pub free_ties: bool,
    /// `log1p`, `expm1` and `tanh` go through a number near 1.
    pub naive_near_zero: bool,
    /// A wide accumulator may saturate, and an 8-bit matrix unit's total may never be promoted to float32.
    pub stalls: bool,
    /// The inputs of a quantiser are not rounded to `working`.
    pub exact_codes: bool,
}

impl Model {
    /// Wide intermediates and short chains of additions.
    pub fn tight(storage: Format) -> Self {
        let wide = storage.max(Format::Float32);
        Self {
            working: wide,
            follows_reference: false,
            wide,
            accumulator: wide,
            any_order: false,
            loose: false,
            tf32: false,
            any_unit: false,
            detail: Detail::Quick,
            free_ties: false,
            naive_near_zero: false,
            stalls: false,
            exact_codes: false,
        }
    }

    /// Every intermediate in one format, wide accumulators.
    pub fn everywhere(format: Format) -> Self {
        Self { working: format, any_order: true, loose: true, any_unit: true, ..Self::tight(format) }
    }

    /// The roundings that the reference has, and one of each input.
    pub fn harmless(storage: Format) -> Self {
        Self { follows_reference: true, ..Self::everywhere(storage) }
    }

    pub fn has_samples(self) -> bool {
        matches!(self.detail, Detail::Thorough | Detail::Realistic)
    }

    pub fn planes(self) -> usize {
        if self.has_samples() { MAX_PLANES } else { FIRST_SAMPLE }
    }

    /// The format that a node is rounded to.
    pub fn format_of(self, formula: &Formula, id: Id) -> Format {
        let own = match formula.nodes[id].op {
            _ if !self.follows_reference => None,
            Op::Input(input) => formula.inputs[input].dtype.format(),
            _ => formula.origin(id).format.map(|format| format.min(formula.origin(id).cast.unwrap_or(format))),
        };
        own.map_or(self.working, |own| own.clamp(self.working, self.wide))
    }
}
