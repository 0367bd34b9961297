//! Results and their sentences, from typed facts. No code reads a sentence back.

mod assemble;
mod form_words;
mod judgement;
mod picture;
mod quantised;
mod random;
mod wording;

pub use assemble::{add_breach, cut_short, of_inquiry};
pub use judgement::{Cause, Excess, Judgement, OtherInputs, OutputJudgement};
pub use picture::Picture;
pub use quantised::under_scheme;
pub use random::of_random_output;
