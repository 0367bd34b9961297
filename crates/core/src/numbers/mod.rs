//! Single numbers: float formats, elementary functions and the random generator.

pub(crate) mod format;
pub mod math;
pub mod random;
mod short;

pub use short::Short;
