//! What a long computation needs inside someone else's process: threads after a fork, and a way to stop.

use std::cell::RefCell;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

/// Runs parallel work. A forked child has none of the threads of rayon's global pool, so it gets a pool of its own.
///
/// The first call names the process that owns the global pool, and must come before any fork.
pub fn with_live_threads<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    static OWNER: OnceLock<u32> = OnceLock::new();
    if *OWNER.get_or_init(std::process::id) == std::process::id() {
        return work();
    }
    rayon::ThreadPoolBuilder::new().build().expect("threads can be started").install(work)
}

thread_local! {
    static CURRENT: RefCell<Cancellation> = RefCell::default();
}

/// Lets one thread end the evaluations of another.
#[derive(Debug, Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    /// Runs `work`, which unwinds without a message soon after [`Cancellation::cancel`].
    pub fn covering<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(self.clone());
        let result = work();
        CURRENT.set(outer);
        result
    }

    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// The one that covers this thread's work.
    pub(crate) fn current() -> Self {
        CURRENT.with_borrow(Self::clone)
    }

    #[inline]
    pub(crate) fn unwind_if_cancelled(&self) {
        if self.0.load(Ordering::Relaxed) {
            resume_unwind(Box::new("cancelled"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formula::{Builder, Map, Output};
    use crate::{DType, Tensor};

    #[test]
    fn a_cancelled_evaluation_gives_no_result() {
        let f = Builder::default();
        let y = f.unary(Map::Exp, f.input("x", DType::Float32, &[3], false).unwrap()).unwrap();
        let formula = f.finish(vec![Output::new("y", y, DType::Float32)]).unwrap();
        let inputs = [Tensor::from_values(DType::Float32, &[3], &[0.0; 3]).unwrap()];
        let cancellation = Cancellation::default();
        let attempt = || {
            std::thread::scope(|scope| scope.spawn(|| cancellation.covering(|| formula.truth(&inputs))).join().is_ok())
        };
        assert!(attempt());
        cancellation.cancel();
        assert!(!attempt());
    }
}
