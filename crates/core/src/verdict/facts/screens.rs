//! What the outputs of one case learn from each other about its probes.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use crate::variations::Variation;
use crate::verdict::measure::Doubt;
use crate::verdict::runs::Recipe;

#[derive(Default)]
pub struct Screens {
    /// By output: the level of error that its given run has, and that a budget has allowed.
    pub(super) levels: RefCell<HashMap<usize, f64>>,
    /// How many runs the levels have cleared, and how many not.
    pub(super) by_levels: Cell<[usize; 2]>,
    /// The outputs whose probes get signed samples where a quick budget has no power.
    pub(super) narrowed: RefCell<Vec<usize>>,
    /// By run and output: the probes in that run which a first look did not clear.
    pub(super) doubts: RefCell<HashMap<(Recipe, usize), Vec<Doubt>>>,
    /// The probes that fill a hole of some output.
    pub(super) holes: RefCell<Vec<Variation>>,
}
