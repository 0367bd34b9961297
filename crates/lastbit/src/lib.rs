//! Case formats, tensor files, the sweep, reports and the command line.
//!
//! This library serves the `lastbit` command and the Python package; its Rust interface is not stable.

pub mod call;
pub mod cases;
pub mod cli;
pub mod faults;
pub mod files;
pub mod implementations;
pub mod job;
pub mod owned;
pub mod record;
pub mod report;
pub mod rules;
pub mod sizes;
pub mod suite;
pub mod sweep;
pub mod text;
pub mod tree;
