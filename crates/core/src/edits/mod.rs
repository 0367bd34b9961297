//! The small edits of a formula: what its likely bugs would look like, and what to call them.

pub(crate) mod catalogue;
pub(crate) mod masks;
pub(crate) mod quantisation;
pub(crate) mod quantisation_words;
pub(crate) mod scale_rules;
pub(crate) mod words;
