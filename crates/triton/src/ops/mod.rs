//! The operations on values. None of them touches memory.

mod bits;
mod dot;
mod folds;
pub mod library;
pub mod movement;
mod pointwise;
mod ptx;
mod window;

pub use bits::{decode, encode};
pub use dot::{Dot, DotPrecision, ScaledDot};
pub use folds::{map, reduce, scan};
pub use pointwise::{Comparison, FloatOp, IntOp, Pointwise, Signature};
pub use ptx::Ptx;

#[derive(Debug, Clone, Copy)]
pub enum Atomic {
    /// Of the old value and the operand.
    Combine(Pointwise),
    Exchange,
    CompareAndSwap,
}
