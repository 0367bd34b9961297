//! Rounding plans.

use std::sync::Arc;

use lastbit_core::explain::{self, Language};
use lastbit_core::plan::Lender;
use lastbit_core::verdict::kept;
use pyo3::prelude::*;

use crate::OrRaise;
use crate::tensor::{Tensor, unwrap_all, wrap_all};
use crate::worker::{Caller, interruptibly};

/// Code is emitted by recursion, along the longest chain of steps that a stored plan may have.
const EMIT_STACK: usize = 256 << 20;

/// Calls the package's `library_function` on the caller's thread.
pub fn lender(function: Arc<Py<PyAny>>, caller: Caller) -> Lender {
    Lender::new(move |framework, name, arguments| {
        let (function, arguments) = (function.clone(), (framework.to_string(), name.to_string(), Tensor(arguments)));
        caller.call(move |py| Ok(kept(&[function.call1(py, arguments)?.extract::<Tensor>(py)?.0]).swap_remove(0)))
    })
}

/// The fields of the package's `Change`.
type Change = (String, String, String, Vec<String>, f64, bool, Option<String>);

#[pyclass(frozen, module = "lastbit._native")]
pub struct Plan(pub lastbit_core::plan::Plan);

#[pymethods]
impl Plan {
    #[new]
    fn new(json: &str) -> PyResult<Self> {
        lastbit_core::plan::Plan::from_json(json).map(Self).or_raise()
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn steps(&self) -> Vec<String> {
        explain::steps(&self.0)
    }

    fn differences(&self, py: Python, other: &Self) -> PyResult<Vec<String>> {
        let plans = [self, other].map(|plan| plan.0.clone());
        interruptibly(py, Default::default(), move |_| explain::differences(&plans[0], &plans[1]))
    }

    fn changes(&self, py: Python, other: &Self) -> PyResult<Vec<Change>> {
        let plans = [self, other].map(|plan| plan.0.clone());
        let changes = interruptibly(py, Default::default(), move |_| explain::changes(&plans[0], &plans[1]))?;
        let fields = |own: explain::Change| {
            (own.step, own.before, own.after, own.definitions, own.shares[1], own.is_uncertain, own.source)
        };
        Ok(changes.or_raise()?.into_iter().map(fields).collect())
    }

    fn emit(&self, language: &str) -> PyResult<String> {
        let emit = || Language::parse(language).and_then(|language| explain::emit(&self.0, language)).or_raise();
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(EMIT_STACK).spawn_scoped(scope, emit)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn run(&self, py: Python, inputs: Vec<Tensor>, function: Py<PyAny>) -> PyResult<Vec<Tensor>> {
        let held = Arc::new(function);
        let (plan, function) = (self.0.clone(), held.clone());
        Ok(wrap_all(
            &interruptibly(py, Default::default(), move |caller| {
                plan.lent_by(lender(function, caller)).run(&unwrap_all(inputs))
            })?
            .or_raise()?,
        ))
    }
}
