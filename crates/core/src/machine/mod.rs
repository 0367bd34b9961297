//! The computer that lastbit runs on: its instruction sets, memory and threads.

pub(crate) mod memory;
pub(crate) mod simd;
pub mod threads;
