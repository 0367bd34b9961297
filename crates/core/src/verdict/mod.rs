//! Judges an implementation against the truth, with no tolerance to choose. `docs/verdicts.md` gives
//! the method; `procedure` follows it step by step.

mod bench;
mod causes;
mod choices;
mod conservation;
mod patterns;
mod picture;
mod problem;
mod procedure;
mod sampled;
mod score;
mod screen;
mod symptom;
mod variations;

use std::fmt;

pub use bench::kept;
pub use picture::Picture;
pub use problem::{Basis, Problem};
pub use variations::{Statistics, statistics};
pub(crate) use variations::{Variation, variable};

use crate::arithmetic::{Budget, Model};
use crate::eval::Evaluation;
use crate::formula::Formula;
use crate::{Format, Result, Tensor};

/// Inputs in, outputs out. The procedure may call it many times, with other values and wider dtypes.
pub trait Implementation {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>>;
}

impl<F: FnMut(&[Tensor]) -> Result<Vec<Tensor>>> Implementation for F {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self(inputs)
    }
}

/// From best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Sound,
    Rounded,
    Undecided,
    Lossy,
    Wrong,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sound => "sound",
            Self::Rounded => "rounded",
            Self::Undecided => "undecided",
            Self::Lossy => "lossy",
            Self::Wrong => "wrong",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    NarrowAccumulator,
    UnstableForm,
    Overflow,
    RoundedIntermediate,
    Region,
    Scale,
    Offset,
    Sign,
    Unwritten,
    Nondeterministic,
    Adjoint,
    GradientSum,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::NarrowAccumulator => "narrow_accumulator",
            Self::UnstableForm => "unstable_form",
            Self::Overflow => "overflow",
            Self::RoundedIntermediate => "rounded_intermediate",
            Self::Region => "region",
            Self::Scale => "scale",
            Self::Offset => "offset",
            Self::Sign => "sign",
            Self::Unwritten => "unwritten",
            Self::Nondeterministic => "nondeterministic",
            Self::Adjoint => "adjoint",
            Self::GradientSum => "gradient_sum",
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Finding {
    pub kind: Kind,
    pub evidence: String,
}

impl Finding {
    fn new(kind: Kind, evidence: impl Into<String>) -> Self {
        Self { kind, evidence: evidence.into() }
    }
}

/// The elements that broke a budget.
#[derive(Debug, Clone, PartialEq)]
pub struct Excess {
    /// Which budget, and on which run.
    pub budget: String,
    pub count: usize,
    /// Their bounding box, such as `[0, 3583, :, :]`; empty where they are too many to keep.
    pub place: String,
    pub worst_index: Vec<usize>,
    pub worst_actual: f64,
    pub worst_truth: f64,
    /// The largest error that the budget allows the worst element.
    pub worst_allowed: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct OutputJudgement {
    pub name: String,
    pub verdict: Verdict,
    /// Why, in a clause.
    pub reason: String,
    pub elements: usize,
    /// Against the truth, over the elements that are finite on both sides.
    pub rms_error: f64,
    /// Zeros, or an unchanged input, would pass too.
    pub weak: bool,
    pub excess: Option<Excess>,
    /// What running it in a wider dtype showed.
    pub wider: Option<String>,
    pub findings: Vec<Finding>,
    pub picture: Option<Picture>,
}

impl OutputJudgement {
    fn sound(name: &str) -> Self {
        Self::plain(name, Verdict::Sound, "as accurate as wide intermediates with one final rounding")
    }

    fn plain(name: &str, verdict: Verdict, reason: impl Into<String>) -> Self {
        let (name, reason) = (name.into(), reason.into());
        Self {
            name,
            verdict,
            reason,
            elements: 0,
            rms_error: 0.0,
            weak: false,
            excess: None,
            wider: None,
            findings: Vec::new(),
            picture: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Judgement {
    pub outputs: Vec<OutputJudgement>,
    /// The steps of the method that ran.
    pub steps: Vec<&'static str>,
    /// The outputs have the wrong number, shape or dtype, so their values were not looked at.
    pub malformed: bool,
}

impl Judgement {
    pub fn undecided(reason: impl Into<String>) -> Self {
        Self {
            outputs: vec![OutputJudgement::plain("output", Verdict::Undecided, reason)],
            steps: Vec::new(),
            malformed: false,
        }
    }

    /// The first output with the worst verdict.
    pub fn worst(&self) -> Option<&OutputJudgement> {
        self.outputs.iter().rev().max_by_key(|output| output.verdict)
    }

    pub fn verdict(&self) -> Verdict {
        self.worst().map_or(Verdict::Undecided, |output| output.verdict)
    }

    pub fn weak(&self) -> bool {
        self.outputs.iter().all(|output| output.weak)
    }
}

/// What is judged.
struct Case<'a> {
    inputs: &'a [Tensor],
    /// The implementation's outputs for the inputs.
    outputs: &'a [Tensor],
    /// Without it, as for saved outputs, the steps that rerun it are skipped.
    implementation: Option<&'a mut dyn Implementation>,
    /// Overrides the storage format.
    precision: Option<Format>,
}

/// Why `outputs` cannot be the formula's, if they cannot.
fn malformed(formula: &Formula, outputs: &[Tensor]) -> Option<Judgement> {
    let (name, reason) = formula.mismatch(outputs)?;
    Some(Judgement {
        outputs: vec![OutputJudgement::plain(name, Verdict::Wrong, reason)],
        steps: Vec::new(),
        malformed: true,
    })
}

fn quick_budget<'a>(formula: &'a Formula, inputs: &'a [Tensor], storage: Format) -> Result<Evaluation<'a, Budget<'a>>> {
    Evaluation::new(formula, inputs, Budget::new(formula, Model::tight(storage)), &formula.roots())
}

/// A number to a few significant digits.
pub struct Short(pub f64, pub usize);

impl fmt::Display for Short {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Short(value, digits) = *self;
        let rounded: f64 = format!("{value:.*e}", digits.max(1) - 1).parse().unwrap_or(value);
        let plain = rounded == 0.0 || !rounded.is_finite() || (1e-4..1e7).contains(&rounded.abs());
        f.pad(&if plain { format!("{rounded}") } else { format!("{rounded:e}") })
    }
}
