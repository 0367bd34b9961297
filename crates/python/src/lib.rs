//! `lastbit._native`. It passes dtypes, shapes, strides and bytes, and knows no framework.

mod command;
mod executor;
mod explain;
mod inspector;
mod judge;
mod ops;
mod record;
mod sizes;
mod suite;
mod tensor;
mod term;
mod triton;
mod worker;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Raises the core's errors as `ValueError`.
trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: std::fmt::Display> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|cause| PyValueError::new_err(cause.to_string()))
    }
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::command::{Refusal, dump_text, is_foreign, main, read_tensors, serve, write_report};
    #[pymodule_export]
    use crate::explain::Plan;
    #[pymodule_export]
    use crate::judge::{Problem, builtin_formula, builtin_parameters, compare};
    #[pymodule_export]
    use crate::ops::module;
    #[pymodule_export]
    use crate::record::{Entry, decide, out_of_time};
    #[pymodule_export]
    use crate::sizes::Dimensions;
    #[pymodule_export]
    use crate::suite::{Comparison, report_audit};
    #[pymodule_export]
    use crate::tensor::{Memory, Tensor, draw};
    #[pymodule_export]
    use crate::term::{Builder, Formula, Term};
    #[pymodule_export]
    use crate::triton::TritonKernel;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const MAX_PLAN_BYTES: usize = lastbit_core::plan::Plan::MAX_BYTES;

    /// Whether an error with this message leaves its device unusable.
    #[pyfunction]
    fn is_device_fault(message: &str) -> bool {
        lastbit::faults::is_device_fault(message)
    }

    /// The bytes of a size such as "8G".
    #[pyfunction]
    fn parse_size(text: &str) -> PyResult<usize> {
        crate::OrRaise::or_raise(lastbit::cli::size(text))
    }

    /// Names this process as the owner of the threads, before anything can fork.
    #[pymodule_init]
    fn init(_module: &Bound<PyModule>) -> PyResult<()> {
        lastbit_core::machine::threads::with_live_threads(|| Ok(()))
    }
}
