//! Case formats, tensor files, the sweep, reports and the command line.

pub mod record;
pub mod report;
pub mod rules;
mod text;
