//! Which calls of the implementation to make, and their cache.

mod mix;
mod oracle;
mod trial;
mod trials;

pub use mix::{MAX_MIXED, Slicing};
pub use oracle::{Breach, Oracle};
pub use trial::{Implementation, Recipe, Trial, bytes_of, kept, same_shapes};
pub use trials::Trials;
