//! Rounding plans.

use lastbit_core::explain::{self, Language};
use pyo3::prelude::*;

use crate::OrRaise;
use crate::tensor::{Tensor, unwrap_all, wrap_all};
use crate::worker::interruptibly;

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

    fn differences(&self, other: &Self) -> Vec<String> {
        explain::differences(&self.0, &other.0)
    }

    fn emit(&self, language: &str) -> PyResult<String> {
        Language::parse(language).and_then(|language| explain::emit(&self.0, language)).or_raise()
    }

    fn run(&self, py: Python, inputs: Vec<Tensor>) -> PyResult<Vec<Tensor>> {
        let plan = self.0.clone();
        Ok(wrap_all(&interruptibly(py, move |_| plan.run(&unwrap_all(inputs)))?.or_raise()?))
    }
}
