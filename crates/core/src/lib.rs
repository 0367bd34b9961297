//! The numerics of lastbit: float formats, tensors, comparison, formulas and their error budgets,
//! verdicts and explanations. No I/O and no Python.
//!
//! This crate serves the `lastbit` command and Python package; its Rust interface is not stable.

mod arithmetic;
pub mod audit;
pub mod compare;
mod draw;
mod dtype;
mod error;
mod eval;
pub mod explain;
mod format;
mod forms;
pub mod formula;
mod library;
mod math;
mod memory;
mod order;
pub mod plan;
#[cfg(test)]
mod properties;
pub mod random;
pub mod rule;
mod simd;
pub mod tensor;
pub mod threads;
mod tree;
mod units;
pub mod verdict;
mod welford;

pub use draw::Draw;
pub use dtype::DType;
pub use error::{Error, Result};
pub use format::{Cast, Format, Mode};
pub use tensor::Tensor;
