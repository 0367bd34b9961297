//! Names, patterns and advice. These run after the verdict, and cannot change it.

mod advice;
mod conservation;
mod finding;
mod naming;
mod noisy_names;
mod patterns;

pub use advice::scheme_to_name;
pub use finding::{Finding, Kind};
pub use naming::name_bug;
pub use patterns::patterns_of;
