//! A cause or a pattern, with its evidence.

use crate::formula::{Formula, Id};

named_enum! {
    /// Each has its next step in `next_steps.toml`, in the crate `lastbit`.
    Kind {
        Edit "edit",
        NarrowAccumulator "narrow_accumulator",
        UnstableForm "unstable_form",
        Overflow "overflow",
        RoundedIntermediate "rounded_intermediate",
        Region "region",
        Scale "scale",
        Offset "offset",
        Sign "sign",
        Unwritten "unwritten",
        Nondeterministic "nondeterministic",
        Adjoint "adjoint",
        GradientSum "gradient_sum",
        Quantisation "quantisation",
        Distribution "distribution",
        Residual "residual",
        OutOfBounds "out_of_bounds",
        Race "race",
        Hang "hang",
        WrongLine "wrong_line",
        LossyLine "lossy_line",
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
