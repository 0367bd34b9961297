//! Truths that take something from each run: what the reference leaves open, or all of it where there is no formula.

pub mod factors;
pub mod sampled;
pub mod scales;
pub mod ties;
pub mod unsorted;
