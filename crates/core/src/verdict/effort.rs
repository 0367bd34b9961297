//! Caps on cost. They count work and bytes, never time, so a verdict does not depend on the machine.

use std::cell::RefCell;
use std::collections::HashMap;

/// A sound case is run again only up to this many bytes of inputs and outputs.
pub(super) const RERUN_WHEN_SOUND: usize = 16 << 20;

/// No case is run again beyond this many bytes, and no more than this of earlier runs is kept.
pub(super) const RERUN_BYTES: usize = 1 << 30;

/// The most that the stored nodes of a budget with signed samples may take.
pub(super) const THOROUGH_BYTES: usize = 6 << 30;

/// A case of more element operations than this is large: it gets fewer nudges, and hypotheses are tried on a part.
pub(super) const LARGE: usize = 1 << 22;

/// The element operations that one try of a hypothesis should take in a large case.
pub(super) const FOCUS_WORK: usize = 1 << 21;

/// How many probes an output is held to, given the work of evaluating all outputs, which share their runs.
pub(super) fn most_probes(work: usize) -> usize {
    let (least, evaluations) = Step::Probe.allowance();
    (least / work.max(1)).max(evaluations)
}

/// The further probes of an input that one has cast doubt on.
pub(super) const MOST_FOLLOW_UPS: usize = 2;

/// The inputs that are tried as the one which a stale kernel ignores.
pub(super) const MOST_IGNORED: usize = 8;

/// The nudges that a large case gets, and one that fails whatever they show.
pub(super) const FEW_NUDGES: u64 = 5;
pub(super) const GROSS_NUDGES: u64 = 2;

/// Elements that the analysis of an error looks at, of each kind.
pub(super) const SAMPLES: usize = 1 << 12;

/// Up to this many elements of an output are weighed against a quantisation scheme's cost.
pub(super) const MOST_WEIGHED: usize = 1 << 22;

/// A failure is tried against every scheme only up to this many element operations.
pub(super) const LARGEST_WEIGHED: usize = 1 << 28;

/// A random reference runs three times this often, for outputs of up to so many elements.
pub(super) const CHANCE_RUNS: usize = 32;
pub(super) const MOST_BY_CHANCE: usize = 1 << 24;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Step {
    Budget,
    Repeat,
    Wider,
    Nudge,
    Probe,
    Forms,
    Edits,
}

impl Step {
    pub fn name(self) -> &'static str {
        match self {
            Self::Budget => "budget",
            Self::Repeat => "repeat",
            Self::Wider => "wider",
            Self::Nudge => "nudge",
            Self::Probe => "probe",
            Self::Forms => "forms",
            Self::Edits => "edits",
        }
    }

    /// The element operations that the step may take in all, and how many evaluations of the whole formula
    /// if that is more.
    fn allowance(self) -> (usize, usize) {
        match self {
            Self::Budget => (1 << 34, 64),
            Self::Repeat | Self::Wider | Self::Nudge => (1 << 30, 32),
            Self::Probe => (1 << 27, 3),
            Self::Forms => (1 << 29, 4),
            Self::Edits => (1 << 29, 4),
        }
    }
}

/// What one judgement has done, and what it has left out.
#[derive(Default)]
pub(super) struct Effort {
    /// Of one evaluation of the whole formula.
    pub work: usize,
    spent: RefCell<HashMap<Step, usize>>,
    pub steps: RefCell<Vec<&'static str>>,
    pub skipped: RefCell<Vec<String>>,
}

impl Effort {
    pub fn new(work: usize) -> Self {
        Self { work, steps: RefCell::new(vec![Step::Budget.name()]), ..Self::default() }
    }

    pub fn note(&self, step: Step) {
        if !self.steps.borrow().contains(&step.name()) {
            self.steps.borrow_mut().push(step.name());
        }
    }

    pub fn skip(&self, step: Step, why: &str) {
        let entry = format!("{}: {why}", step.name());
        if !self.skipped.borrow().contains(&entry) {
            self.skipped.borrow_mut().push(entry);
        }
    }

    /// Takes `work` from the step's allowance, or records that it is used up.
    pub fn spend(&self, step: Step, work: usize) -> bool {
        let (least, evaluations) = step.allowance();
        let total = self.spent.borrow().get(&step).map_or(work, |spent| spent.saturating_add(work));
        let is_allowed = total <= least.max(self.work.saturating_mul(evaluations));
        if is_allowed {
            self.spent.borrow_mut().insert(step, total);
        } else {
            self.skip(step, super::wording::TOO_COSTLY);
        }
        is_allowed
    }
}
