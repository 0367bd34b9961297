//! Judging and comparing. Results cross as the JSON of their records.

use std::sync::{Arc, Mutex};

use lastbit::record::Outcomes;
use lastbit::rules::Rule;
use lastbit_core::formula::builtin::{self, Builtin};
use lastbit_core::rule::Sides;
use lastbit_core::verdict::{self, Basis, Implementation, kept};
use lastbit_core::{DType, Error, Format, Result};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::OrRaise;
use crate::explain::Plan;
use crate::tensor::{Tensor, unwrap_all, wrap_all};
use crate::term::Formula;

/// An interrupt in the code under test. It stops every later call, and is raised once Rust returns.
pub type Interrupt = Arc<Mutex<Option<PyErr>>>;

/// A Python function from a list of tensors to a list of tensors.
pub struct Runner(pub Py<PyAny>, pub Interrupt);

impl Implementation for Runner {
    fn run(&mut self, inputs: &[lastbit_core::Tensor]) -> Result<Vec<lastbit_core::Tensor>> {
        if self.1.lock().is_ok_and(|interrupt| interrupt.is_some()) {
            return Err(Error("interrupted".into()));
        }
        Python::attach(|py| {
            let outputs = self.0.bind(py).call1((wrap_all(inputs),)).and_then(|outputs| outputs.extract());
            outputs.map(|outputs| kept(&unwrap_all(outputs))).map_err(|cause: PyErr| {
                let message = Error(cause.to_string());
                if let Ok(mut interrupt) = self.1.lock()
                    && !cause.is_instance_of::<PyException>(py)
                {
                    *interrupt = Some(cause);
                }
                message
            })
        })
    }
}

#[pyclass(module = "lastbit._native")]
pub struct Problem {
    inputs: Vec<lastbit_core::Tensor>,
    fixed: Vec<bool>,
    names: Vec<String>,
    basis: Basis,
    reference: Option<Py<PyAny>>,
    precision: Option<Format>,
}

impl Problem {
    /// The core's view of this.
    pub fn open(&self, py: Python, interrupt: &Interrupt) -> impl FnOnce() -> verdict::Problem<'static> + Send + use<> {
        let reference = self.reference.as_ref().map(|reference| Runner(reference.clone_ref(py), interrupt.clone()));
        let (inputs, fixed, names, basis, precision) =
            (self.inputs.clone(), self.fixed.clone(), self.names.clone(), self.basis.clone(), self.precision);
        move || verdict::Problem {
            inputs,
            fixed,
            names,
            basis,
            reference: reference.map(|runner| Box::new(runner) as _),
            precision,
        }
    }

    /// Works on the problem while other Python threads run.
    pub fn solve<T: Send>(
        &mut self,
        py: Python,
        work: impl FnOnce(&mut verdict::Problem, &Interrupt) -> T + Send,
    ) -> PyResult<T> {
        let interrupt = Interrupt::default();
        let open = self.open(py, &interrupt);
        let (result, basis) = py.detach(|| {
            let mut problem = open();
            (work(&mut problem, &interrupt), problem.basis)
        });
        self.basis = basis;
        interrupt.lock().ok().and_then(|mut interrupt| interrupt.take()).map_or(Ok(result), Err)
    }
}

#[derive(FromPyObject)]
enum FormulaOrObstacle {
    Formula(Formula),
    Obstacle(String),
}

#[pymethods]
impl Problem {
    #[new]
    fn new(
        inputs: Vec<Tensor>,
        fixed: Vec<bool>,
        names: Vec<String>,
        basis: FormulaOrObstacle,
        reference: Option<Py<PyAny>>,
        precision: Option<&str>,
    ) -> PyResult<Self> {
        let (inputs, precision) = (unwrap_all(inputs), precision.map(Format::parse).transpose().or_raise()?);
        Ok(match basis {
            FormulaOrObstacle::Obstacle(obstacle) => {
                Self { inputs, fixed, names, basis: Basis::Sampled(obstacle), reference, precision }
            }
            FormulaOrObstacle::Formula(formula) => {
                let verdict::Problem { inputs, fixed, names, basis, .. } =
                    verdict::Problem::new(formula.0, inputs).or_raise()?;
                Self { inputs, fixed, names, basis, reference, precision }
            }
        })
    }

    #[getter]
    fn inputs(&self) -> Vec<Tensor> {
        wrap_all(&self.inputs)
    }

    /// Makes reruns keep an input's values.
    fn hold(&mut self, input: usize) {
        self.fixed[input] = true;
    }

    /// What stands in the way of a formula.
    #[getter]
    fn obstacle(&self) -> Option<&str> {
        if let Basis::Sampled(obstacle) = &self.basis { Some(obstacle) } else { None }
    }

    /// Drops the formula unless it agrees with the reference on fresh inputs.
    fn confirm(&mut self, py: Python) -> PyResult<bool> {
        self.solve(py, |problem, _| problem.confirm(true))
    }

    fn truth(&mut self, py: Python) -> PyResult<Vec<Tensor>> {
        Ok(wrap_all(&self.solve(py, |problem, _| problem.truth())?.or_raise()?))
    }

    /// The record of the result, and its message.
    fn judge(&mut self, py: Python, outputs: Vec<Tensor>, runner: Option<Py<PyAny>>) -> PyResult<(String, String)> {
        let outcomes = self.solve(py, |problem, interrupt| {
            let mut runner = runner.map(|runner| Runner(runner, interrupt.clone()));
            let judgement = problem.judge(&unwrap_all(outputs), runner.as_mut().map(|runner| runner as _));
            Outcomes::new(&judgement, &problem.basis)
        })?;
        Ok((serde_json::to_string(&outcomes).or_raise()?, lastbit::report::message::message(&outcomes)))
    }

    /// The plan, its share of equal bits, what the data cannot tell, and a summary.
    fn explain(
        &mut self,
        py: Python,
        outputs: Vec<Tensor>,
        runner: Option<Py<PyAny>>,
    ) -> PyResult<(Plan, f64, Vec<String>, String)> {
        let found = self.solve(py, |problem, interrupt| {
            let mut runner = runner.map(|runner| Runner(runner, interrupt.clone()));
            let (formula, outputs) = (problem.formula()?, kept(&unwrap_all(outputs)));
            lastbit_core::explain::explain(
                &formula,
                &problem.inputs,
                &outputs,
                runner.as_mut().map(|runner| runner as _),
            )
        })?;
        let found = found.or_raise()?;
        let summary = found.summary();
        Ok((Plan(found.plan), found.matched, found.ambiguities, summary))
    }
}

#[pyfunction]
pub fn builtin_parameters(operator: &str) -> PyResult<Vec<&'static str>> {
    builtin::parameters(operator).map(<[_]>::to_vec).or_raise()
}

/// The formula, and the shape of its forward output.
#[pyfunction]
pub fn builtin_formula(
    operator: &str,
    attributes: &str,
    tensors: Vec<(String, Tensor)>,
    grad: bool,
) -> PyResult<(Formula, Vec<usize>)> {
    let builtin = Builtin::parse(operator, &serde_json::from_str(attributes).or_raise()?).or_raise()?;
    let arguments: Vec<(&str, DType, &[usize])> =
        tensors.iter().map(|(name, tensor)| (&name[..], tensor.0.dtype(), tensor.0.shape())).collect();
    let formula = builtin.formula(&arguments, grad).or_raise()?;
    let shape = formula.output_shape(0).to_vec();
    Ok((Formula(Arc::new(formula)), shape))
}

#[pyfunction]
pub fn compare(py: Python, actual: Tensor, expected: Tensor, truth: Option<Tensor>, rule: &str) -> PyResult<String> {
    let sides = Sides {
        candidate: &actual.0,
        other: &expected.0,
        truth: truth.as_ref().map(|truth| &truth.0),
        from_floats: false,
    };
    serde_json::to_string(&py.detach(|| Rule::parse(rule)?.apply(sides)).or_raise()?).or_raise()
}
