//! Chooses the elements that hypotheses are tried on. In a large output they lie in a few small windows, so that
//! each try costs a small part of the formula's work.

use std::collections::HashSet;
use std::ops::Range;

use crate::eval::Windows;
use crate::verdict::effort::{FOCUS_WORK, LARGE, SAMPLES};
use crate::verdict::measure::budgets::Budgets;
use crate::verdict::measure::score::{spread_widely, spread_within};
use crate::verdict::measure::summary::Measure;

/// Windows with fewer suspects than this say too little.
const MIN_SUSPECTS: usize = 64;

pub struct Focus {
    /// The suspects, and after them other elements.
    pub indices: Vec<usize>,
    pub suspects: usize,
    pub windows: Windows,
}

impl Focus {
    fn new(mut indices: Vec<usize>, others: impl IntoIterator<Item = usize>, windows: Windows) -> Self {
        let (suspects, taken) = (indices.len(), indices.iter().copied().collect::<HashSet<_>>());
        indices.extend(others.into_iter().filter(|index| !taken.contains(index)));
        Self { indices, suspects, windows }
    }

    /// `work` is that of the whole output, and `worst` the element that is furthest from harmless rounding.
    pub fn of(broken: &Measure, worst: usize, (budgets, output): (&Budgets, usize), work: usize) -> Self {
        let (formula, root) = (budgets.formula, budgets.formula.outputs[output].node);
        let sizes = if work > LARGE / 8 { budgets.small_windows(output) } else { &[] };
        let in_few = sizes.iter().copied().filter(|windows| windows.number() > 1).find_map(|windows| {
            // An edit that fits a failure must also fit the ends of the output, which may be right.
            let least = if broken.model.loose { 3 } else { 1 };
            let chosen = telling_windows(broken, worst, windows, least.max(FOCUS_WORK / windows.work(formula, root)));
            let others = spread_within(&chosen, SAMPLES / 8);
            let suspects = if broken.fails_on_average() { others.clone() } else { offenders_in(broken, &chosen) };
            let has_enough = suspects.len() >= MIN_SUSPECTS || suspects.len() >= broken.suspects().len();
            has_enough.then(|| Self::new(suspects, others, windows))
        });
        in_few.unwrap_or_else(|| {
            let [suspects, others] = [broken.suspects(), &broken.spread].map(|all| all.iter().map(|s| s.index));
            Self::new(suspects.collect(), others, Windows::for_memory(formula, root, 1).0)
        })
    }
}

/// Up to `most` windows, in order: that of the worst element, the last, the first, and some between with offenders.
fn telling_windows(broken: &Measure, worst: usize, windows: Windows, most: usize) -> Vec<Range<usize>> {
    let offenders = &broken.score.offenders;
    let between = [1, 2].into_iter().filter_map(|thirds| offenders.get(offenders.len() * thirds / 3));
    let mut chosen = vec![windows.around(worst)];
    for window in windows.ends().into_iter().rev().chain(between.map(|&index| windows.around(index))) {
        if chosen.len() < most && !chosen.contains(&window) {
            chosen.push(window);
        }
    }
    chosen.sort_by_key(|window| window.start);
    chosen
}

/// Some from all over the windows, and first the worst if it lies there.
fn offenders_in(broken: &Measure, windows: &[Range<usize>]) -> Vec<usize> {
    let (all, worst) = (&broken.score.offenders, broken.score.worst);
    let before = |end: usize| all.partition_point(|&index| index < end);
    let inside: Vec<usize> = windows.iter().flat_map(|w| &all[before(w.start)..before(w.end)]).copied().collect();
    let has_worst = broken.score.max_z > 0.0 && windows.iter().any(|window| window.contains(&worst));
    let others = spread_widely(inside.len(), SAMPLES / 8).map(|nth| inside[nth]).filter(|&index| index != worst);
    has_worst.then_some(worst).into_iter().chain(others).collect()
}
