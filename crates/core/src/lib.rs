//! The numerics of lastbit: float formats, tensors, comparison, formulas and their error budgets,
//! verdicts and explanations. No I/O and no Python.
//!
//! This crate serves the `lastbit` command and Python package; its Rust interface is not stable.

mod arithmetic;
pub mod compare;
mod edits;
mod error;
mod eval;
pub mod explain;
pub mod formula;
pub mod gpu;
pub mod machine;
pub mod numbers;
pub mod plan;
#[cfg(test)]
mod properties;
pub mod tensor;
pub mod variations;
pub mod verdict;

pub use error::{Error, Result};
pub use eval::{Executor, ExecutorTraits, Program};
pub use numbers::format::{Cast, Format, Mode};
pub use tensor::Tensor;
pub use tensor::draw::Draw;
pub use tensor::dtype::DType;
pub use variations::is_neutral;
