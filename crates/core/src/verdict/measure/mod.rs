//! The truth, the budget and the projections of one run's error.

mod budgets;
mod device;
mod evaluations;
mod focus;
mod indices;
mod oracles;
mod projections;
mod residual;
mod score;
mod screen;
mod shares;
mod shortcuts;
mod summary;

pub use budgets::Budgets;
pub use device::Device;
pub use focus::Focus;
pub use oracles::factors::Factors;
pub use oracles::sampled::{Sampled, changing_outputs, in_float64, names_of, uncertain_formula};
pub use oracles::scales::Scales;
pub use oracles::ties::Ties;
pub use oracles::unsorted::Unsorted;
pub use projections::{Coupling, Place, Projections};
pub use residual::{Point, Residual, dot, energy, steady_energy};
pub use score::{
    Allowance, Sample, Score, beyond_f64, median, root_mean_square, samples, score, spread_over, spread_widely,
    spread_within,
};
pub use screen::{Doubt, Look, level_of};
pub use shares::Total;
pub use summary::Measure;
