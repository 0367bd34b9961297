//! The computer that lastbit runs on: its instruction sets, memory and threads.

pub mod memory;
pub(crate) mod simd;
pub mod supervisor;
pub mod threads;
