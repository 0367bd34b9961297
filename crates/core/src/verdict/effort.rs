//! Caps on cost. They count work and bytes, never time, so a verdict does not depend on the machine. Past a cap the
//! same question is asked in a cheaper way, or the case is undecided: none turns a failure into a pass.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::machine::supervisor::memory_allowed;

/// No call is made again beyond this many bytes of inputs and outputs, so such a case cannot pass.
pub fn rerun_bytes() -> usize {
    memory_allowed() / RERUN_SHARE
}

pub const RERUN_SHARE: usize = 3;

/// No more than this of earlier runs is kept, and twice as much of their budgets.
pub fn cached_bytes() -> usize {
    memory_allowed() / 48
}

/// The most that the stored nodes of a budget with signed samples may take.
pub fn thorough_bytes() -> usize {
    memory_allowed() / 2
}

/// A case of more element operations than this is large: it gets fewer nudges, and hypotheses are tried on a part.
pub const LARGE: usize = 1 << 22;

/// The element operations that one try of a hypothesis should take in a large case.
pub const FOCUS_WORK: usize = 1 << 21;

/// The test of an error's sign looks at windows of about this many element operations in all. Where one window takes
/// more than the second number, only a factor on the whole result is tested.
pub const SIGN_WORK: usize = 1 << 21;
pub const MAX_SIGN_WORK: usize = 1 << 27;

/// The inputs that are tried as the one which a stale kernel ignores.
pub const MAX_IGNORED: usize = 8;

/// The nudges that a large case gets, and one that fails whatever they show.
pub const FEW_NUDGES: u64 = 5;
pub const GROSS_NUDGES: u64 = 2;

/// Elements that the analysis of an error looks at, of each kind.
pub const SAMPLES: usize = 1 << 12;

/// Up to this many elements of an output, and its worst one, are weighed against a quantisation scheme's cost.
pub const MAX_WEIGHED: usize = 1 << 22;

/// A random reference runs three times this often, for outputs of up to so many elements.
pub const CHANCE_RUNS: usize = 32;
pub const MAX_RANDOM_ELEMENTS: usize = 1 << 24;

/// A sampler is run until it has made about this many draws, but no more often than the second number.
pub const SAMPLER_DRAWS: usize = 1 << 15;
pub const MAX_SAMPLER_RUNS: usize = 8192;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Step {
    Budget,
    Repeat,
    Wider,
    Nudge,
    Probe,
    Forms,
    Edits,
    Holes,
    Sign,
    Device,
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
            Self::Holes => "holes",
            Self::Sign => "sign",
            Self::Device => "device",
        }
    }

    /// The element operations that the step may take in all, and how many evaluations of the whole formula
    /// if that is more.
    fn allowance(self) -> (usize, usize) {
        match self {
            Self::Budget => (1 << 34, 64),
            Self::Probe => (1 << 27, 3),
            Self::Holes => (1 << 27, 1),
            _ => (1 << 29, 4),
        }
    }
}

/// What one judgement has done, and what it has left out.
#[derive(Default)]
pub struct Effort {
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

    /// Starts a step's allowance afresh.
    pub fn renew(&self, step: Step) {
        self.spent.borrow_mut().remove(&step);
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
            self.skip(step, "some were left out for cost");
        }
        is_allowed
    }
}
