//! The audit of a test suite.

use std::path::PathBuf;

use lastbit::suite::{self, Pages, Suite, Tolerance};
use pyo3::prelude::*;

use crate::OrRaise;
use crate::tensor::Tensor;
use crate::worker::briefly;

#[pyclass(frozen, module = "lastbit._native")]
pub struct Comparison(suite::Comparison);

#[pymethods]
impl Comparison {
    #[new]
    fn new(py: Python, expected: Tensor, right: Tensor, truth: Tensor, runs: usize) -> PyResult<Self> {
        briefly(py, || suite::Comparison::new(&expected.0, &right.0, &truth.0, runs))?.map(Self).or_raise()
    }

    fn failure_chance(&self, atol: f64, rtol: f64) -> f64 {
        self.0.failure_chance(Tolerance { atol, rtol })
    }

    fn scale_passed(&self, atol: f64, rtol: f64) -> f64 {
        self.0.scale_passed(Tolerance { atol, rtol })
    }

    fn tightest(&self, has_rtol: bool) -> (f64, f64) {
        let Tolerance { atol, rtol } = self.0.tightest(has_rtol);
        (atol, rtol)
    }

    fn factor_on(&self, atol: f64, rtol: f64) -> f64 {
        self.0.factor_on(Tolerance { atol, rtol })
    }

    fn spread(&self) -> f64 {
        self.0.spread()
    }

    fn roughest(&self, py: Python) -> PyResult<Tensor> {
        briefly(py, || Tensor(self.0.roughest()))
    }
}

/// The summary of a file of audited assertions. With a folder, also what [`suite::write`] returns.
#[pyfunction]
pub fn report_audit(
    lines: PathBuf,
    folder: Option<PathBuf>,
    checks: Option<PathBuf>,
    is_verbose: bool,
) -> PyResult<(String, Option<Pages>)> {
    let suite = Suite::read(&lines).or_raise()?;
    let pages = folder.map(|folder| suite::write(&folder, &lines, &suite, checks.as_deref())).transpose().or_raise()?;
    Ok((suite::summary(&suite, is_verbose), pages))
}
