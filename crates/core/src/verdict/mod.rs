//! Judges an implementation against the truth, with no tolerance to choose. `docs/method.md` gives the method.
//!
//! Each stage uses only the ones before it: `runs`, `measure`, `facts`, `decide`, `inquiry`, `diagnose`, `report`.
//! `problem` takes a case through them. `limits` and `effort` have the numbers that they share.

mod decide;
mod diagnose;
mod effort;
mod exact;
mod facts;
mod inquiry;
mod limits;
mod measure;
mod problem;
mod report;
mod runs;
#[cfg(test)]
mod testing;

pub use decide::{Row, Verdict, decide_by};
pub use diagnose::{Finding, Kind};
pub use facts::Fact;
pub use problem::{Basis, Problem};
pub use report::{Excess, Judgement, OtherInputs, OutputJudgement, Picture};
pub use runs::{Implementation, kept};

pub use crate::formula::schemes::{Known, Precision};
