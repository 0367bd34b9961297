//! Judging and comparing. Results cross as the JSON of their records.

use std::sync::Arc;

use lastbit::call::{self, Dtypes, FirstRun, Kernel, Role, Signature, Slot};
use lastbit::rules::Rule;
use lastbit_core::compare::rule::Sides;
use lastbit_core::explain::{Borrowing, explain, with_source_lines};
use lastbit_core::formula::builtin::{self, Builtin};
use lastbit_core::machine::supervisor::within_limits;
use lastbit_core::verdict::{self, Basis, Implementation, Precision, kept};
use lastbit_core::{DType, Result};
use pyo3::prelude::*;

use crate::OrRaise;
use crate::executor::Offered;
use crate::explain::{Plan, lender};
use crate::inspector;
use crate::tensor::{Tensor, unwrap_all, wrap_all};
use crate::term::Formula;
use crate::worker::{Caller, Supervision, briefly, interruptibly};

/// The package's `Runner`: a Python function from a list of tensors to a list of tensors.
pub struct Runner(pub Arc<Py<PyAny>>, pub Caller);

/// The package's `FirstRun`.
#[derive(FromPyObject)]
struct Observed {
    outputs: Vec<Tensor>,
    left_out: Vec<usize>,
    skipped: Vec<String>,
    incomplete: Option<String>,
    changes: Vec<(usize, String)>,
    layout: Option<String>,
    lacks_tf32: bool,
    executor: Option<Offered>,
    inspector: Option<inspector::Offered>,
}

impl Observed {
    fn open(self, caller: &Caller) -> FirstRun {
        let Self { outputs, left_out, skipped, incomplete, changes, layout, lacks_tf32, executor, inspector } = self;
        let inside = inspector.map(|inspector| inspector.open(caller)).unwrap_or_default();
        let executor = executor.map(|executor| executor.open(caller));
        let outputs = unwrap_all(outputs);
        FirstRun { outputs, left_out, skipped, incomplete, changes, layout, lacks_tf32, executor, inside }
    }
}

impl Runner {
    fn outputs(&self, method: &'static str, inputs: &[lastbit_core::Tensor]) -> Result<Vec<lastbit_core::Tensor>> {
        let (runner, inputs) = (self.0.clone(), wrap_all(inputs));
        Ok(kept(&self.1.call(move |py| Ok(unwrap_all(runner.call_method1(py, method, (inputs,))?.extract(py)?)))?))
    }
}

impl Implementation for Runner {
    fn run(&mut self, inputs: &[lastbit_core::Tensor]) -> Result<Vec<lastbit_core::Tensor>> {
        self.outputs("__call__", inputs)
    }

    fn run_without_ones(&mut self, inputs: &[lastbit_core::Tensor]) -> Result<Vec<lastbit_core::Tensor>> {
        self.outputs("run_without_ones", inputs)
    }
}

impl Kernel for Runner {
    fn first_run(&mut self, inputs: &[lastbit_core::Tensor]) -> Result<FirstRun> {
        let (runner, inputs) = (self.0.clone(), wrap_all(inputs));
        let observed =
            self.1.call(move |py| runner.call_method1(py, "first_run", (inputs,))?.extract::<Observed>(py))?;
        let first = observed.open(&self.1);
        Ok(FirstRun { outputs: kept(&first.outputs), ..first })
    }

    fn borrowing(&self) -> Option<Borrowing> {
        let runner = self.0.clone();
        let (framework, function) = self.1.call(move |py| runner.call_method0(py, "lender")?.extract(py)).ok()?;
        Some(Borrowing { framework, lender: lender(Arc::new(function), self.1.clone()), keeps: true })
    }

    fn run_packed(&mut self, inputs: &[lastbit_core::Tensor]) -> Result<Vec<lastbit_core::Tensor>> {
        self.outputs("run_packed", inputs)
    }
}

#[pyclass(module = "lastbit._native")]
#[derive(Clone)]
pub struct Problem {
    inputs: Vec<lastbit_core::Tensor>,
    pub signature: Signature,
    names: Vec<String>,
    basis: Basis,
    reference: Option<Arc<Py<PyAny>>>,
    precision: Precision,
}

impl Problem {
    /// The core's view of this.
    pub fn open(self, caller: &Caller) -> verdict::Problem<'static> {
        verdict::Problem {
            inputs: self.inputs,
            fixed: self.signature.fixed(),
            names: self.names,
            basis: self.basis,
            reference: self.reference.map(|reference| Box::new(Runner(reference, caller.clone())) as _),
            precision: self.precision,
            executor: None,
        }
    }

    fn solve<T: Send + 'static>(
        &mut self,
        py: Python,
        (runner, supervision): (Option<Py<PyAny>>, Supervision),
        work: impl FnOnce(&mut verdict::Problem, Option<&mut Runner>, &Caller) -> T + Send + 'static,
    ) -> PyResult<T> {
        // Held here too, so that Python's objects are freed now and not by the other thread.
        let (copy, runner) = (self.clone(), runner.map(Arc::new));
        let lent = runner.clone();
        let (result, basis) = interruptibly(py, supervision, move |caller| {
            let mut problem = copy.open(&caller);
            (work(&mut problem, lent.map(|runner| Runner(runner, caller.clone())).as_mut(), &caller), problem.basis)
        })?;
        self.basis = basis;
        Ok(result)
    }
}

#[derive(FromPyObject)]
enum FormulaOrObstacle {
    Formula(Formula),
    Obstacle(String),
}

#[pymethods]
impl Problem {
    /// Each slot is an input's name and role, and whether it is held.
    #[new]
    fn new(
        inputs: Vec<Tensor>,
        signature: (Vec<(String, String, bool)>, Vec<String>),
        names: Vec<String>,
        basis: FormulaOrObstacle,
        reference: Option<Py<PyAny>>,
        precision: Option<&str>,
    ) -> PyResult<Self> {
        let (inputs, precision) =
            (unwrap_all(inputs), precision.map(Precision::parse).transpose().or_raise()?.unwrap_or_default());
        let (slots, skipped) = signature;
        let slot = |(name, role, held): (String, String, bool)| {
            serde_json::from_value::<Role>(role.into()).map(|role| Slot { name, role, held }).or_raise()
        };
        let signature = Signature { slots: slots.into_iter().map(slot).collect::<PyResult<_>>()?, skipped };
        let (names, basis) = match basis {
            FormulaOrObstacle::Obstacle(obstacle) => (names, Basis::Sampled(obstacle)),
            FormulaOrObstacle::Formula(formula) => {
                let posed = || verdict::Problem::new(formula.0, inputs.clone()).map(|posed| (posed.names, posed.basis));
                lastbit_core::machine::threads::with_live_threads(posed).or_raise()?
            }
        };
        Ok(Self { inputs, signature, names, basis, reference: reference.map(Arc::new), precision })
    }

    #[getter]
    fn inputs(&self) -> Vec<Tensor> {
        wrap_all(&self.inputs)
    }

    /// What stands in the way of a formula.
    #[getter]
    fn obstacle(&self) -> Option<&str> {
        if let Basis::Sampled(obstacle) = &self.basis { Some(obstacle) } else { None }
    }

    /// Drops the formula unless it agrees with the reference on fresh inputs.
    fn confirm(&mut self, py: Python, supervision: Supervision) -> PyResult<bool> {
        self.solve(py, (None, supervision), |problem, _, _| within_limits(|| problem.confirm(true)) == Ok(true))
    }

    fn truth(&mut self, py: Python) -> PyResult<Vec<Tensor>> {
        Ok(wrap_all(&self.solve(py, Default::default(), |problem, _, _| problem.truth())?.or_raise()?))
    }

    fn output_dtypes(&mut self, py: Python) -> PyResult<Vec<String>> {
        self.solve(py, Default::default(), |problem, _, _| {
            call::dtypes::expected(problem).iter().map(ToString::to_string).collect()
        })
    }

    /// The result, as the JSON of its record.
    #[pyo3(signature = (first, runner, check_dtype, supervision = None))]
    fn judge(
        &mut self,
        py: Python,
        first: Observed,
        runner: Option<Py<PyAny>>,
        check_dtype: bool,
        supervision: Option<Supervision>,
    ) -> PyResult<String> {
        let signature = self.signature.clone();
        let dtypes = if check_dtype { Dtypes::Same { option: "check_dtype=False" } } else { Dtypes::Any };
        let outcomes = self.solve(py, (runner, supervision.unwrap_or_default()), move |problem, runner, caller| {
            call::judge(problem, &signature, &first.open(caller), runner.map(|runner| runner as _), dtypes).outcomes
        })?;
        serde_json::to_string(&outcomes).or_raise()
    }

    fn named_plan(&self, name: &str) -> PyResult<Plan> {
        let formula = self.clone().open(&Caller::default()).formula().or_raise()?;
        lastbit_core::plan::Plan::named(name, (*formula).clone()).map(Plan).or_raise()
    }

    /// The plan, its share of equal bits, what the data cannot tell, and a summary. `borrowing` is the candidate's
    /// framework, the function that calls it, and whether the plan keeps what it borrows.
    #[pyo3(signature = (outputs, runner, borrowing = None))]
    fn explain(
        &mut self,
        py: Python,
        outputs: Vec<Tensor>,
        runner: Option<Py<PyAny>>,
        borrowing: Option<(String, Py<PyAny>, bool)>,
    ) -> PyResult<(Plan, f64, Vec<String>, String)> {
        // Held here too, so that Python's objects are freed now and not by the other thread.
        let held = (
            borrowing.map(|(framework, function, keeps)| (framework, Arc::new(function), keeps)),
            runner.map(Arc::new),
        );
        let ((borrowing, runner), copy) = (held.clone(), self.clone());
        let found = interruptibly(py, Supervision::default(), move |caller| {
            let (problem, mut runner) = (copy.open(&caller), runner.map(|runner| Runner(runner, caller.clone())));
            let borrowing = borrowing.map(|(framework, function, keeps)| Borrowing {
                framework,
                lender: lender(function, caller),
                keeps,
            });
            let (formula, outputs, kernel) =
                (problem.formula()?, kept(&unwrap_all(outputs)), runner.as_mut().map(|runner| runner as _));
            explain(&formula, &problem.inputs, &outputs, kernel, borrowing)
        })?;
        let found = found.or_raise()?;
        let summary = found.summary();
        Ok((Plan(found.plan), found.matched, found.ambiguities, summary))
    }

    /// The plan with the source lines of this problem's reference, which is the kernel that the plan was found for.
    fn with_source_lines(&self, py: Python, plan: &Plan) -> PyResult<Plan> {
        let (copy, plan) = (self.clone(), plan.0.clone());
        let marked = interruptibly(py, Supervision::default(), move |caller| {
            let problem = copy.open(&caller);
            problem.formula().map(|formula| with_source_lines(plan, &formula, &problem.inputs))
        })?;
        marked.map(Plan).or_raise()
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
    serde_json::to_string(&briefly(py, || Rule::parse(rule)?.apply(sides))?.or_raise()?).or_raise()
}
