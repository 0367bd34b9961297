//! The plan of an evaluation. It does not depend on the input values, so many runs can share it.

use super::parts::Parts;
use super::{Demand, Schedule, Window};
use crate::formula::{Formula, Id};

pub(crate) struct Staging {
    pub(super) demand: Demand,
    pub(super) schedule: Schedule,
    pub(super) parts: Option<Parts>,
    /// The most that is stored at once.
    pub bytes: usize,
}

impl Staging {
    /// For an arithmetic of so many planes.
    pub fn new(formula: &Formula, windows: &[Window], planes: usize) -> Self {
        let roots: Vec<Id> = windows.iter().map(|window| window.0).collect();
        let demand = Demand::windows(formula, windows.iter().cloned());
        let schedule = Schedule::under(formula, &roots, &demand);
        let parts = Parts::of(formula, &schedule, &demand, planes);
        let parallel_count = || schedule.peak_of(&demand).saturating_mul(8 * planes);
        let bytes = parts.as_ref().map_or_else(parallel_count, |parts| parts.bytes(&demand, planes));
        Self { demand, schedule, parts, bytes }
    }
}
