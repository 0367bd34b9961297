//! The CPU kernels.
//!
//! 16-bit tensors are computed in float32, and wider ones in float64. Where that leaves no spare range
//! (bfloat16 and float64), a kernel first tries the values as they are, and rescales only if it must.

mod aligned;
mod format;
pub(crate) mod group_norm;
mod lanes;
pub(crate) mod p_norm;
mod pages;
mod parameters;
pub(crate) mod pool;
mod power;
mod reader;
mod simd;
mod staging;
mod sweep;
mod threads;
mod tiles;
