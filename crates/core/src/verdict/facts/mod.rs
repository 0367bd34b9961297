//! Tests on measurements. Each answers yes, no or not examined, and none gives a verdict.

mod answer;
mod bias;
mod case;
mod chance;
mod evidence;
mod examined;
mod fits;
mod fitting;
mod forms;
mod matching;
mod outcomes;
mod prediction;
mod probes;
mod regions;
mod sampler;
mod screening;
mod screens;
mod simulations;
mod weighing;

pub use answer::{Answer, Fact, Facts};
pub use bias::Bias;
pub use case::Case;
pub use chance::{Chance, Difference, compare_by_chance};
pub use evidence::{Evidence, Size, Wider, harmless_allowance};
pub use examined::Examined;
pub use fits::cancellation_behind;
pub use forms::{Form, Prediction};
pub use matching::Match;
pub use outcomes::Statistic;
pub use probes::{Holes, for_holes, for_ties, usual_probes};
pub use regions::{bounding_box, region_of};
pub use sampler::{compare_samplers, is_sampled};
pub use screening::{doubtful, holds, holds_in_slices, note_level};
pub use screens::Screens;
pub use weighing::{QuantisedRun, Unlike, Weighed};
