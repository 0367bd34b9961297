//! The questions that the table asks, and their three answers.

use serde::Deserialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Yes,
    No,
    NotExamined,
}

impl From<bool> for Answer {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

impl From<Option<bool>> for Answer {
    fn from(holds: Option<bool>) -> Self {
        holds.map_or(Self::NotExamined, Self::from)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fact {
    // One output of one run.
    /// The outputs have the wrong number, shape or dtype.
    Malformed,
    NoTruth,
    /// An edit of the formula reproduces the error, in a way that no rounding could.
    Edit,
    /// The error stays under nudges, and no form predicts it.
    Lasting,
    /// A form predicts the error, which is larger than that form may cost.
    CostlyForm,
    /// The error behaves like rounding, in a form that is not known.
    LostDigits,
    /// There is evidence that the kernel's mathematics is the reference's.
    RightMathematics,
    /// The error follows a factor on one step, further than rounding could move it.
    Systematic,
    /// Rounding accounts for the error: by its size, by a form, or by how it behaves in other runs.
    Rounding,
    /// A pass would rule out a wrong kernel.
    Power,
    Tight,
    Harmless,
    /// A form predicts the error.
    Form,

    // Other runs of the kernel.
    /// They were made. No if the caller gave only outputs, and not examined if the case is too large.
    Probed,
    Unrepeatable,
    Stale,
    EditInOtherRun,
    LastingInOtherRun,
    /// It gives NaN or infinity for a row of zeros.
    FailsOnZeros,
    /// It is still off in a wider dtype, and there is nothing to nudge.
    OffWhenWider,

    // A kernel whose steps can be seen.
    /// It goes outside a tensor, races, hangs, or uses memory that nothing wrote.
    KernelFault,
    /// In float64 and without its casts, it still misses the truth.
    ExactMiss,

    // Errors that are judged by statistics.
    FitsScheme,
    FitsDistribution,

    // A module of a model, or an operator in it.
    /// Its own code only passes tensors along.
    NoArithmetic,
    /// It has the original's bits in every run, so the fault is the original's too.
    SharedWithOriginal,
    /// Its result is the original's in another order, which its caller undoes.
    Rearranged,
    OtherWeights,
    /// Its weights are the original's rounded, and that changes its result.
    RoundedWeights,
    /// Its dtype cannot hold the true result.
    Overflow,
    /// It makes NaN or infinity that no wider dtype would avoid.
    NotFinite,
    /// A gradient is too small for its dtype.
    Underflow,
    /// Rounding takes away most of the updates of a weight.
    LostUpdates,
    /// After the ranks' reduction, a gradient is not the single model's.
    OtherReduction,
    /// After it, every gradient is the single model's, as nearly as that model's own rounding allows.
    SameReduction,
    /// A row's bits change with the batch around it, as far as rounding can move them.
    OtherOrder,
    /// A row's result changes with the batch around it, by more than rounding.
    Leak,
}

/// Each answer is worked out when a row first asks for it.
pub trait Facts {
    fn answer(&self, fact: Fact) -> Answer;
}

/// What is not listed was not examined.
impl<const N: usize> Facts for [(Fact, Answer); N] {
    fn answer(&self, fact: Fact) -> Answer {
        self.iter().find(|known| known.0 == fact).map_or(Answer::NotExamined, |known| known.1)
    }
}
