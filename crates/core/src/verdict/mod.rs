//! Judges an implementation against the truth, with no tolerance to choose. `docs/method.md` gives the method.
//!
//! Each stage uses only the ones before it: `runs`, `measure`, `facts`, `decide`, `inquiry`, `diagnose`, `report`.
//! `problem` takes a case through them. `limits` and `effort` have the numbers that they share.

/// Declares an enum whose variants have the names that records store.
macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($variant:ident $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum $name { $($variant),* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),* }
            }
        }
    };
}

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
pub use report::{Cause, Excess, Judgement, OtherInputs, OutputJudgement, Picture};
pub use runs::{Implementation, kept};

pub use crate::formula::schemes::{Known, Precision};
