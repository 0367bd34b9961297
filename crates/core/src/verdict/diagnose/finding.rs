//! A cause or a pattern, with its evidence.

use crate::formula::{Formula, Id};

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
    OutOfBounds,
    Race,
    Hang,
    WrongLine,
    LossyLine,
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
            Self::OutOfBounds => "out_of_bounds",
            Self::Race => "race",
            Self::Hang => "hang",
            Self::WrongLine => "wrong_line",
            Self::LossyLine => "lossy_line",
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Finding {
    pub kind: Kind,
    pub evidence: String,
    /// The line that it is about, as "file.py:42": the kernel's where that is known, else the reference's.
    pub source: Option<String>,
    /// A change to the kernel that was tried and passes, as the lines of a diff.
    pub fix: Option<String>,
}

impl Finding {
    pub(crate) fn new(kind: Kind, evidence: impl Into<String>) -> Self {
        Self { kind, evidence: evidence.into(), source: None, fix: None }
    }

    /// With the reference's line that a node comes from.
    pub(crate) fn at(self, formula: &Formula, node: Option<Id>) -> Self {
        let source = node.and_then(|id| formula.origin(formula.behind_views(id)).source.as_deref());
        Self { source: source.map(Into::into), ..self }
    }
}
