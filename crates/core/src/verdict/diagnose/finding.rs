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
    pub(crate) fn new(kind: Kind, evidence: impl Into<String>) -> Self {
        Self { kind, evidence: evidence.into(), source: None }
    }

    /// With the reference's line that a node comes from.
    pub(crate) fn at(self, formula: &Formula, node: Option<Id>) -> Self {
        let source = node.and_then(|id| formula.origin(formula.behind_views(id)).source.as_deref());
        Self { source: source.map(Into::into), ..self }
    }
}
