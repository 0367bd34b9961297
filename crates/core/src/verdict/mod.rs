//! Judges an implementation against the truth, with no tolerance to choose. `docs/verdicts.md` gives the method.
//!
//! `evidence` gathers facts about one output of one run, `decide` turns them into a row of the table, and
//! `inquiry` says which runs are made and which of them count.

mod case;
mod chance;
mod conservation;
mod decide;
mod effort;
mod evidence;
mod focus;
mod glance;
mod hypotheses;
mod inquiry;
mod limits;
mod measure;
mod naming;
mod oracle;
mod patterns;
mod picture;
mod probes;
mod problem;
mod report;
mod residual;
mod schemes;
mod score;
mod screen;
mod trials;
mod variations;
mod wording;

use std::fmt;

pub use decide::Row;
pub use picture::Picture;
pub use problem::{Basis, Problem};
pub use schemes::Precision;
pub use trials::kept;
pub use variations::{Statistics, statistics};
pub(crate) use variations::{Variation, variable};
pub use wording::LARGE_AND_SOUND;

use crate::{Result, Tensor};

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
    Edit,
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
    Quantisation,
    Distribution,
    Residual,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Edit => "edit",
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
            Self::Quantisation => "quantisation",
            Self::Distribution => "distribution",
            Self::Residual => "residual",
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Finding {
    pub kind: Kind,
    pub evidence: String,
    /// The reference's line that it is about, as "file.py:42".
    pub source: Option<String>,
}

impl Finding {
    fn new(kind: Kind, evidence: impl Into<String>) -> Self {
        Self { kind, evidence: evidence.into(), source: None }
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
    /// The row of the decision table that gave the verdict.
    pub row: Row,
    /// Why, in a clause.
    pub reason: String,
    pub elements: usize,
    /// Against the truth, over the elements that are finite on both sides. NaN if all are wrong and none is.
    pub rms_error: f64,
    /// The share of elements that rounding alone can move as far as they are large.
    pub unjudged: f64,
    /// Zeros, or an unchanged input, would pass too.
    pub weak: bool,
    pub excess: Option<Excess>,
    /// What running it in a wider dtype showed.
    pub wider: Option<String>,
    pub findings: Vec<Finding>,
    pub picture: Option<Picture>,
    /// A simulated form gives its error, so no other cause need be sought.
    is_reproduced: bool,
}

impl OutputJudgement {
    fn plain(name: &str, row: Row, reason: impl Into<String>) -> Self {
        let (name, reason) = (name.into(), reason.into());
        Self {
            name,
            verdict: row.verdict(),
            row,
            unjudged: 0.0,
            reason,
            elements: 0,
            rms_error: 0.0,
            weak: false,
            excess: None,
            wider: None,
            findings: Vec::new(),
            picture: None,
            is_reproduced: false,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Judgement {
    pub outputs: Vec<OutputJudgement>,
    /// The steps of the method that ran.
    pub steps: Vec<&'static str>,
    /// Those that were left out, in whole or in part, each with its reason.
    pub skipped: Vec<String>,
    /// The outputs have the wrong number, shape or dtype, so their values were not looked at.
    pub malformed: bool,
}

impl Judgement {
    pub fn undecided(reason: impl Into<String>) -> Self {
        Self::at_once("output", Row::NoTruth, reason)
    }

    fn at_once(output: &str, row: Row, reason: impl Into<String>) -> Self {
        let outputs = vec![OutputJudgement::plain(output, row, reason)];
        Self { outputs, steps: Vec::new(), skipped: Vec::new(), malformed: row == Row::Malformed }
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

    /// The share of all outputs' elements that could not be judged.
    pub fn unjudged(&self) -> f64 {
        let elements: usize = self.outputs.iter().map(|output| output.elements).sum();
        self.outputs.iter().map(|output| output.unjudged * output.elements as f64).sum::<f64>() / elements.max(1) as f64
    }
}

/// A number to a few significant digits.
pub struct Short(pub f64, pub usize);

impl Short {
    /// Two numbers, with more than `digits` if it takes more to tell them apart.
    fn apart(a: f64, b: f64, digits: usize) -> [Self; 2] {
        let differ = |digits: &usize| Self(a, *digits).to_string() != Self(b, *digits).to_string();
        let digits = (digits..=17).find(differ).unwrap_or(digits);
        [Self(a, digits), Self(b, digits)]
    }
}

impl fmt::Display for Short {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Short(value, digits) = *self;
        let rounded: f64 = format!("{value:.*e}", digits.max(1) - 1).parse().unwrap_or(value);
        let plain = rounded == 0.0 || !rounded.is_finite() || (1e-4..1e7).contains(&rounded.abs());
        f.pad(&if plain { format!("{rounded}") } else { format!("{rounded:e}") })
    }
}
