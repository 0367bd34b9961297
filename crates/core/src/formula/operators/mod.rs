//! Whole operators in terms of the primitives, each in its numerically stable form.

mod convolution;
mod norms;
mod pooling;
mod resample;

pub use convolution::Convolution;
pub use pooling::{Pooling, Windows};
pub use resample::Resampling;
