//! Other ways to compute the reference's mathematics, and how far each excuses an error.

use crate::Format;
use crate::formula::{Id, Map};
use crate::verdict::limits::NAMED_LEAVES;
use crate::verdict::measure::Measure;

/// A way to compute the reference's mathematics.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Form {
    ReferencesCasts,
    ReferencesSteps,
    Constant(f64, Format),
    Weights(Format),
    EveryStep(Format),
    EveryStepAndInput(Format),
    OneStep(Id, Format),
    /// The results of steps that many elements share, as a mean and a scale.
    Statistics(Format),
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

/// How far a form that predicts an error excuses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// Accepted at whatever it costs: TF32, and the very roundings that the harmless budget stands for.
    Licensed,
    /// Rounding points that reproduce the error.
    Usual,
    /// A form whose budget fits the error's size.
    Fitted,
    /// A narrow accumulator that reproduces the error.
    Wasteful,
}

pub struct Prediction {
    pub form: Form,
    /// The share of the error's energy that a simulation of the form leaves. None if it only fits.
    pub left: Option<f64>,
    /// The form's own budget, if it passes at its own cost.
    pub licence: Option<Measure>,
}

impl Prediction {
    pub fn fitting(form: Form) -> Self {
        Self { form, left: None, licence: None }
    }

    pub fn standing(&self) -> Standing {
        match (self.form, self.left) {
            _ if self.licence.is_some() => Standing::Licensed,
            (Form::ReferencesSteps, Some(..NAMED_LEAVES)) => Standing::Licensed,
            (Form::Accumulator(_), Some(_)) => Standing::Wasteful,
            (_, Some(_)) => Standing::Usual,
            (_, None) => Standing::Fitted,
        }
    }
}
