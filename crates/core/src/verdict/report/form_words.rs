//! The findings that name a way to round or to lose digits.

use crate::Format;
use crate::formula::Map;
use crate::formula::names::role;
use crate::numbers::Short;
use crate::verdict::diagnose::{Finding, Kind};
use crate::verdict::facts::{Case, Form, Prediction};

pub fn form_in_words(case: &Case, prediction: &Prediction) -> Finding {
    let formula = case.formula;
    let verb = if prediction.left.is_some() { "matches" } else { "fits" };
    let rounding = |what: String| (Kind::RoundedIntermediate, format!("the error {verb} {what}"));
    let unstable = |what: &str| (Kind::UnstableForm, format!("the error fits {what}"));
    let (kind, evidence) = match prediction.form {
        Form::ReferencesSteps => rounding("rounding each step to the dtype that the reference gives it".into()),
        Form::ReferencesCasts => rounding("rounding where the reference casts".into()),
        Form::Constant(value, format) => rounding(format!("rounding the constant {} to {format}", Short(value, 6))),
        Form::Weights(format) => rounding(format!("rounding constants and weights to {format}")),
        Form::EveryStep(format) => rounding(format!("rounding every step to {format}")),
        Form::EveryStepAndInput(format) => rounding(format!("rounding every step and constant to {format}")),
        Form::OneStep(id, format) => rounding(format!("rounding the {} to {format}", role(formula, id))),
        Form::Statistics(format) => rounding(format!("rounding statistics, such as a mean, to {format}")),
        Form::Truncation(format) => rounding(format!("rounding toward zero to {format}")),
        Form::Tf32 if case.lacks_tf32 && !case.is_named => (
            Kind::RoundedIntermediate,
            "the error matches TF32, which this device does not have; if the kernel imitates it, give precision=\"tf32\"".into(),
        ),
        Form::Tf32 => rounding("TF32 in the matrix products".into()),
        Form::MatrixUnit => rounding("a GPU's matrix unit, which truncates its running total".into()),
        Form::NarrowMatmul(format) => rounding(format!("a matrix product in {format}")),
        Form::NarrowSteps(format) => rounding(format!("rounding to {format} where the reference does not")),
        Form::NarrowResult(format) => (Kind::RoundedIntermediate, format!("its result holds only {format} values")),
        Form::Accumulator(format) => {
            (Kind::NarrowAccumulator, format!("the error {verb} a running total kept in {format}"))
        }
        Form::Stall(format) => (
            Kind::NarrowAccumulator,
            format!("a running total kept in {format} is saturated: it has grown so large that new terms are rounded away"),
        ),
        Form::Unpromoted => (
            Kind::NarrowAccumulator,
            format!(
                "the error {verb} a total of 8-bit products that is never promoted to float32: the matrix unit keeps about 14 bits of it"
            ),
        ),
        Form::LongChain(format) => (
            Kind::NarrowAccumulator,
            format!(
                "the error fits a sum kept in one long chain of {format} additions; a tree or blocks would be closer"
            ),
        ),
        Form::OnePass => unstable("a one-pass variance, E[x^2] - E[x]^2, which cancels when the mean is far from zero"),
        Form::NaiveNearZero(Map::Log1p) => unstable("log(1 + x) in place of log1p(x), which loses small results"),
        Form::NaiveNearZero(Map::Expm1) => unstable("exp(x) - 1 in place of expm1(x), which loses small results"),
        Form::NaiveNearZero(_) => unstable("tanh computed from exp, which loses small results"),
        Form::LostSmallResults(largest, format) => (
            Kind::UnstableForm,
            format!(
                "only small results are off, by under {}: as if taken from a larger {format} number",
                Short(largest, 1)
            ),
        ),
        Form::Wraps => {
            (Kind::Overflow, "rounding takes integers past the end of their dtype, and they wrap around".into())
        }
        Form::Overflow { to_zeros } => {
            let symptom = if to_zeros { "zero" } else { "NaN or infinite" };
            (
                Kind::Overflow,
                format!(
                    "elements are {symptom} where the truth is not: an intermediate leaves the range of its format"
                ),
            )
        }
    };
    let node = if let Form::OneStep(id, _) = prediction.form { Some(id) } else { None };
    Finding::new(kind, evidence).at(formula, node)
}

pub fn harmless_in_words(storage: Format) -> Finding {
    let form = if storage >= Format::Float32 {
        format!("ordinary {storage} rounding")
    } else {
        format!("intermediates rounded to {storage}")
    };
    Finding::new(Kind::RoundedIntermediate, format!("the error fits {form}"))
}

pub fn unknown_form(collapses: bool) -> Finding {
    let evidence =
        if collapses { "disappears in a wider dtype" } else { "changes completely when the inputs change slightly" };
    Finding::new(
        Kind::UnstableForm,
        format!("the error {evidence} and has no pattern in position, so it is rounding; the step was not found"),
    )
}
