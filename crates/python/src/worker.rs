//! Long work runs on a thread of its own, while the caller's thread waits for Ctrl-C and runs the user's code.
//!
//! Only the main thread hears a signal, and a kernel relies on its caller's thread: the stream, autocast, locks.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use lastbit_core::machine::threads::{Cancellation, with_live_threads};
use lastbit_core::{Error, Result};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// The size of a main thread's stack. Formulas are compiled by recursion.
const STACK: usize = 8 << 20;

/// Fails with an exception that must end the work, such as `KeyboardInterrupt`.
type Task = Box<dyn FnOnce(Python) -> PyResult<()> + Send>;

/// The thread that Python code is to run on. By default, the current one.
#[derive(Clone, Default)]
pub struct Caller(Option<Sender<Task>>);

impl Caller {
    pub fn call<T: Send + 'static>(&self, call: impl FnOnce(Python) -> PyResult<T> + Send + 'static) -> Result<T> {
        let Some(tasks) = &self.0 else {
            return Python::attach(|py| call(py).map_err(|cause| Error::Raised(cause.to_string())));
        };
        let (answer, answered) = mpsc::channel();
        let task = move |py: Python| {
            let result = match call(py) {
                Err(cause) if !cause.is_instance_of::<PyException>(py) => return Err(cause),
                result => result.map_err(|cause| Error::Raised(cause.to_string())),
            };
            let _nobody_waits = answer.send(result);
            Ok(())
        };
        let _caller_left = tasks.send(Box::new(task));
        answered.recv().unwrap_or_else(|_| resume_unwind(Box::new("cancelled")))
    }
}

/// Returns what `work` does, or at once an interrupt. Interrupted work ends by itself.
pub fn interruptibly<T: Send + 'static>(py: Python, work: impl FnOnce(Caller) -> T + Send + 'static) -> PyResult<T> {
    let ((sender, tasks), cancellation) = (mpsc::channel::<Task>(), Cancellation::default());
    let covered = cancellation.clone();
    let worker = std::thread::Builder::new()
        .stack_size(STACK)
        .spawn(move || with_live_threads(|| covered.covering(|| work(Caller(Some(sender))))))?;
    py.detach(move || {
        loop {
            let served = match tasks.recv_timeout(SIGNAL_INTERVAL) {
                Ok(task) => Python::attach(task),
                Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals()),
                Err(RecvTimeoutError::Disconnected) => {
                    return Ok(worker.join().unwrap_or_else(|panic| resume_unwind(panic)));
                }
            };
            served.inspect_err(|_| cancellation.cancel())?;
        }
    })
}

/// For work that is one pass over some tensors. Other Python threads run meanwhile.
pub fn briefly<T: Send>(py: Python, work: impl FnOnce() -> T + Send) -> T {
    py.detach(|| with_live_threads(work))
}
