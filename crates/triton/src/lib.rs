//! Runs Triton's IR (TTIR) on a CPU, with a GPU's number formats and matrix units, and checks every access to memory.
//!
//! [`Kernel::read`] turns the text into a flat list of instructions. [`Launch::run`] runs one program after another,
//! and each instruction on a whole block of lanes. This crate knows neither Python nor verdicts.

mod ir;
mod launch;
mod memory;
mod ops;
mod pointers;
mod program;
mod schedule;
mod types;
mod value;

pub use ir::{Kernel, Line};
pub use launch::{Argument, Launch, Report, Rounding};
pub use memory::{Buffer, Fault, FaultKind, Fill, Host};

/// Why a kernel was not run to its end. Each message starts with the line, where there is one.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    /// The text is no TTIR, or the arguments do not fit it.
    #[error("{0}")]
    Invalid(String),
    #[error("{0} cannot be emulated")]
    Unsupported(String),
    /// A `device_assert` failed.
    #[error("{0}")]
    Assertion(String),
    #[error("{0}")]
    TooLong(String),
    #[error("the launch was interrupted")]
    Interrupted,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
