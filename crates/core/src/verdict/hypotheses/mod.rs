//! What may have made an error: another way to round, a form that loses digits, or an edit of the formula.
//!
//! Each kind is a ranked list. A hypothesis counts only if it reproduces the error, or fits its size and
//! holds in the other runs too.

mod edits;
mod fits;
mod fitting;
mod matching;
mod scale_rules;
mod simulations;
mod slips;

pub(super) use edits::{Edit, plain, to_be_shown};
pub(super) use matching::{Match, best_edit, may_accuse};
pub(super) use scale_rules::Rule;
pub(super) use simulations::best_simulation;
pub(super) use slips::{Nibbles, Slip, Source};

use super::decide::Standing;
use super::evidence::Evidence;
use super::limits::LOST_SHARE;
use super::measure::Measure;
use crate::Format;
use crate::formula::{Id, Map};

/// A way to compute the reference's mathematics.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Form {
    ReferencesCasts,
    ReferencesSteps,
    Constant(f64, Format),
    Weights(Format),
    EveryStep(Format),
    EveryStepAndInput(Format),
    OneStep(Id, Format),
    Truncation(Format),
    Tf32,
    NarrowMatmul(Format),
    Accumulator(Format),
    Stall(Format),
    MatrixUnit,
    /// The total of 8-bit products never leaves the matrix unit.
    Unpromoted,
    LongChain(Format),
    OnePass,
    NaiveNearZero(Map),
    NarrowResult(Format),
    NarrowSteps(Format),
    /// With the largest error that it makes, and the format of the larger number.
    LostSmallResults(f64, Format),
    Wraps,
    /// To zeros, or else to NaN or infinity.
    Overflow {
        to_zeros: bool,
    },
}

pub(super) struct Prediction {
    pub form: Form,
    /// The share of the error's energy that a simulation of the form leaves. None if it only fits.
    pub left: Option<f64>,
    /// The form's own budget, if it passes at its own cost.
    pub licence: Option<Measure>,
}

impl Prediction {
    fn fitting(form: Form) -> Self {
        Self { form, left: None, licence: None }
    }

    pub fn standing(&self) -> Standing {
        match (self.form, self.left) {
            _ if self.licence.is_some() => Standing::Licensed,
            (Form::Accumulator(_), Some(_)) => Standing::Wasteful,
            (_, Some(_)) => Standing::Usual,
            (_, None) => Standing::Fitted,
        }
    }
}

/// An overflow, since a simulation of it would not say so; then the best simulation; then the first fit.
pub(super) fn best_form(evidence: &Evidence) -> Option<Prediction> {
    // Through a deep network a form's budget soon covers anything, so only a wider run could speak for one.
    let score = &evidence.tight.score;
    let is_gross = score.lost == 0 && score.rms_error() > LOST_SHARE * evidence.tight.power.scale;
    if is_gross && evidence.case.budgets.is_deep(evidence.output) && evidence.collapses() != Some(true) {
        return None;
    }
    fits::overflow(evidence)
        .or_else(|| fits::wraps(evidence))
        .or_else(|| simulations::predicting(evidence))
        .or_else(|| fits::first(evidence))
}
