//! Long work runs on a thread of its own, while the caller's thread waits for Ctrl-C and runs the user's code.
//!
//! Only the main thread hears a signal, and a kernel relies on its caller's thread: the stream, autocast, locks.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use lastbit_core::machine::memory;
use lastbit_core::machine::supervisor::{Limits, Progress, Stop, Supervisor};
use lastbit_core::machine::threads::with_live_threads;
use lastbit_core::{Error, Result};
use pyo3::exceptions::{PyException, PyMemoryError};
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
                Err(cause) if !cause.is_instance_of::<PyException>(py) || cause.is_instance_of::<PyMemoryError>(py) => {
                    return Err(cause);
                }
                result => result.map_err(|cause| Error::Raised(cause.to_string())),
            };
            let _nobody_waits = answer.send(result);
            Ok(())
        };
        let _caller_left = tasks.send(Box::new(task));
        answered.recv().unwrap_or_else(|_| Stop::Cancelled.unwind())
    }
}

/// The package's `CoreLimits`.
#[derive(FromPyObject, Default)]
pub struct Supervision {
    time: Option<f64>,
    elapsed: f64,
    memory: Option<usize>,
    /// It gets the steps that are done, their number, and what is being done.
    show: Option<Py<PyAny>>,
}

impl Supervision {
    fn limits(&self) -> Limits {
        let duration = |seconds: f64| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        Limits { time: self.time.map(duration), elapsed: duration(self.elapsed), memory: self.memory }
    }
}

fn raised(stop: Stop) -> PyErr {
    PyMemoryError::new_err(format!("lastbit stopped: {stop}"))
}

/// Returns what `work` does, or at once an interrupt. Interrupted work ends by itself.
pub fn interruptibly<T: Send + 'static>(
    py: Python,
    supervision: Supervision,
    work: impl FnOnce(Caller) -> T + Send + 'static,
) -> PyResult<T> {
    let ((sender, tasks), supervisor) = (mpsc::channel::<Task>(), Supervisor::new(supervision.limits()));
    let covered = supervisor.clone();
    let worker = std::thread::Builder::new().stack_size(STACK).spawn(move || {
        let result = Stop::catching(|| with_live_threads(|| covered.covering(|| work(Caller(Some(sender))))));
        memory::release();
        result
    })?;
    let show = |py: Python| {
        let Progress { done, total, doing } = supervisor.progress();
        supervision.show.iter().try_for_each(|show| show.call1(py, (done, total, &doing)).map(drop))
    };
    let (supervisor, tasks) = (&supervisor, tasks);
    py.detach(move || {
        loop {
            let served = match tasks.recv_timeout(SIGNAL_INTERVAL) {
                Ok(task) => Python::attach(|py| show(py).and_then(|()| task(py))),
                Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals().and_then(|()| show(py))),
                Err(RecvTimeoutError::Disconnected) => {
                    return worker.join().unwrap_or_else(|panic| resume_unwind(panic)).map_err(raised);
                }
            };
            served.inspect_err(|_| supervisor.cancel())?;
        }
    })
}

/// For work that is one pass over some tensors. Other Python threads run meanwhile.
pub fn briefly<T: Send>(py: Python, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    py.detach(|| Stop::catching(|| with_live_threads(work))).map_err(raised)
}
