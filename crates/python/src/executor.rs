//! The package's executor of programs, as the core sees it.

use std::sync::Arc;

use lastbit_core::{Executor, ExecutorTraits, Program, Result, Tensor};
use pyo3::prelude::*;

use crate::tensor::{unwrap_all, wrap_all};
use crate::worker::Caller;

/// The package's `Executor`.
#[derive(FromPyObject)]
pub struct Offered {
    has_float64: bool,
    memory: usize,
    is_forced: bool,
    run: Py<PyAny>,
}

struct Opened(Arc<Offered>, Caller);

impl Offered {
    pub fn open(self, caller: &Caller) -> Arc<dyn Executor> {
        Arc::new(Opened(Arc::new(self), caller.clone()))
    }
}

impl Executor for Opened {
    fn traits(&self) -> ExecutorTraits {
        let Offered { has_float64, memory, is_forced, .. } = *self.0;
        ExecutorTraits { has_float64, memory, is_forced }
    }

    fn run(&self, program: &Program) -> Result<Vec<Tensor>> {
        let (offered, arguments) = (self.0.clone(), (program.to_json(), wrap_all(&program.tensors)));
        self.1.call(move |py| Ok(unwrap_all(offered.run.call1(py, arguments)?.extract(py)?)))
    }
}
