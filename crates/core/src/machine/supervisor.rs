//! Ends a long computation early: when it is cancelled, or at a limit of time or memory. It also reports progress.
//!
//! The computation unwinds with a [`Stop`], so the loops inside it need no error path.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::numbers::Short;
use crate::{Error, Result};

/// The memory that evaluations are planned for, unless the user gives a limit.
const DEFAULT_MEMORY: usize = 12 << 30;

thread_local! {
    static CURRENT: RefCell<Supervisor> = RefCell::default();
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Limits {
    pub time: Option<Duration>,
    /// How much of that time has passed already.
    pub elapsed: Duration,
    /// In bytes, beyond the caller's own tensors.
    pub memory: Option<usize>,
}

/// Why a computation unwinds.
#[derive(Debug, Clone, Copy)]
pub enum Stop {
    Cancelled,
    TimeLimit(Duration),
    MemoryLimit(usize),
    /// The system refused so many bytes.
    OutOfMemory(usize),
}

impl Stop {
    /// Unlike a panic, this prints nothing.
    pub fn unwind(self) -> ! {
        resume_unwind(Box::new(self))
    }

    /// Runs `work`, and returns the stop that ends it early.
    pub fn catching<T>(work: impl FnOnce() -> T) -> Result<T, Self> {
        catch_unwind(AssertUnwindSafe(work)).map_err(|cause| *cause.downcast().unwrap_or_else(|bug| resume_unwind(bug)))
    }
}

impl std::fmt::Display for Stop {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match *self {
            Self::Cancelled => write!(f, "it was cancelled"),
            Self::TimeLimit(time) => write!(f, "the time limit of {} s was reached", Short(time.as_secs_f64(), 3)),
            Self::MemoryLimit(bytes) => write!(f, "the memory limit of {} was reached", size_in_words(bytes)),
            Self::OutOfMemory(bytes) => write!(
                f,
                "the system has no memory for {} more; give a memory_limit, or check a smaller shape",
                size_in_words(bytes)
            ),
        }
    }
}

pub(crate) fn size_in_words(bytes: usize) -> String {
    let (unit, name) = if bytes >= 1 << 30 { (1 << 30, "GiB") } else { (1 << 20, "MiB") };
    format!("{} {name}", Short(bytes as f64 / f64::from(unit), 4))
}

/// The progress of a computation.
#[derive(Debug, Clone, Default)]
pub struct Progress {
    pub done: usize,
    pub total: usize,
    pub doing: String,
}

#[derive(Debug, Default)]
struct State {
    limits: Limits,
    deadline: Option<Instant>,
    is_cancelled: AtomicBool,
    has_extra_time: AtomicBool,
    used_bytes: AtomicUsize,
    progress: Mutex<Progress>,
}

#[derive(Debug, Clone, Default)]
pub struct Supervisor(Arc<State>);

/// Memory that counts against a limit until this is dropped.
#[derive(Debug)]
pub(crate) struct Reservation(Supervisor, usize);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.0.used_bytes.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl Supervisor {
    pub fn new(limits: Limits) -> Self {
        let deadline = limits.time.and_then(|time| Instant::now().checked_add(time.saturating_sub(limits.elapsed)));
        Self(Arc::new(State { limits, deadline, ..State::default() }))
    }

    /// The supervisor of this thread's work.
    pub(crate) fn current() -> Self {
        CURRENT.with_borrow(Self::clone)
    }

    /// Runs `work` under this supervisor.
    pub fn covering<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(self.clone());
        let result = Stop::catching(work);
        CURRENT.set(outer);
        result.unwrap_or_else(|stop| stop.unwind())
    }

    pub fn cancel(&self) {
        self.0.is_cancelled.store(true, Ordering::Relaxed);
    }

    pub fn progress(&self) -> Progress {
        self.0.progress.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    #[inline]
    pub(crate) fn stop_if_due(&self) {
        let State { limits, deadline, is_cancelled, has_extra_time, .. } = &*self.0;
        if is_cancelled.load(Ordering::Relaxed) {
            Stop::Cancelled.unwind();
        }
        if deadline.is_some_and(|deadline| Instant::now() > deadline) && !has_extra_time.load(Ordering::Relaxed) {
            Stop::TimeLimit(limits.time.unwrap_or_default()).unwind();
        }
    }

    pub(crate) fn reserve(self, bytes: usize) -> Reservation {
        let used = self.0.used_bytes.fetch_add(bytes, Ordering::Relaxed).saturating_add(bytes);
        let reservation = Reservation(self, bytes);
        match reservation.0.0.limits.memory {
            Some(limit) if used > limit => Stop::MemoryLimit(limit).unwind(),
            _ => reservation,
        }
    }
}

/// The bytes that the current computation may plan for.
pub fn memory_allowed() -> usize {
    CURRENT.with_borrow(|current| current.0.limits.memory.unwrap_or(DEFAULT_MEMORY))
}

/// Unwinds if the current computation is cancelled, or past its time limit.
pub fn stop_if_due() {
    Supervisor::current().stop_if_due();
}

pub(crate) fn report_progress(change: impl FnOnce(&mut Progress)) {
    CURRENT.with_borrow(|current| change(&mut current.0.progress.lock().unwrap_or_else(PoisonError::into_inner)));
}

/// Runs `work`, and fails with [`Error::Limit`] if it reaches one of the user's limits.
pub fn within_limits<T>(work: impl FnOnce() -> T) -> Result<T> {
    Stop::catching(work).map_err(|stop| match stop {
        Stop::TimeLimit(_) | Stop::MemoryLimit(_) => Error::Limit(stop.to_string()),
        Stop::Cancelled | Stop::OutOfMemory(_) => stop.unwind(),
    })
}

/// Runs `work` to its end, even past the time limit.
pub(crate) fn with_extra_time<T>(work: impl FnOnce() -> T) -> T {
    let current = Supervisor::current();
    let before = current.0.has_extra_time.swap(true, Ordering::Relaxed);
    let result = Stop::catching(work);
    current.0.has_extra_time.store(before, Ordering::Relaxed);
    result.unwrap_or_else(|stop| stop.unwind())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formula::{Builder, Map, Output};
    use crate::{DType, Tensor};

    /// What stops the truth of a formula whose result takes 8 MiB.
    fn stop_under(supervisor: &Supervisor) -> Option<Stop> {
        let f = Builder::default();
        let y = f.unary(Map::Exp, f.input("x", DType::Float32, &[1 << 20], false).unwrap()).unwrap();
        let formula = f.finish(vec![Output::new("y", y, DType::Float32)]).unwrap();
        let inputs = [Tensor::filled(DType::Float32, &[1 << 20], 0.0)];
        Stop::catching(|| supervisor.covering(|| formula.truth(&inputs))).err()
    }

    #[test]
    fn a_cancelled_evaluation_gives_no_result() {
        let supervisor = Supervisor::default();
        assert!(stop_under(&supervisor).is_none());
        supervisor.cancel();
        assert!(matches!(stop_under(&supervisor), Some(Stop::Cancelled)));
    }

    #[test]
    fn memory_counts_until_it_is_freed() {
        let within = |bytes| Supervisor::new(Limits { memory: Some(bytes), ..Limits::default() });
        let enough = within(9 << 20);
        assert!(stop_under(&enough).is_none() && stop_under(&enough).is_none());
        assert!(matches!(stop_under(&within(7 << 20)), Some(Stop::MemoryLimit(_))));
    }

    #[test]
    fn time_that_has_passed_already_counts() {
        let hour = Duration::from_secs(3600);
        let after = |elapsed| stop_under(&Supervisor::new(Limits { time: Some(hour), elapsed, memory: None }));
        assert!(after(hour / 2).is_none() && matches!(after(hour), Some(Stop::TimeLimit(_))));
    }
}
