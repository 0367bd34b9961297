//! The computer that lastbit runs on: its instruction sets, memory and threads.

pub mod memory;
pub mod simd;
pub mod supervisor;
pub mod threads;
