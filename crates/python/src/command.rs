//! The command line, and the worker that it starts, inside a Python process.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use lastbit::call::{Kernel, Signature};
use lastbit::cases::Call;
use lastbit::implementations::Spec;
use lastbit::job::{Announce, Host, Job, Prepared};
use lastbit::owned;
use lastbit::record::{Outcomes, Record, Versions};
use lastbit::sweep::store::{Existing, Store};
use lastbit_core::verdict;
use lastbit_core::{Error, Result};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::OrRaise;
use crate::judge::{Problem, Runner};
use crate::tensor::{Tensor, unwrap_all, wrap_all};
use crate::worker::Caller;

pyo3::create_exception!(lastbit._native, Refusal, PyException, "The reference does not accept the case.");

/// An object of the Python package, called by method name.
struct Object(Py<PyAny>);

fn attached<T>(call: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    let words = |py: Python, cause: PyErr| match cause.is_instance_of::<Refusal>(py) {
        true => cause.value(py).to_string(),
        false => cause.to_string(),
    };
    Python::attach(|py| call(py).map_err(|cause| Error::Raised(words(py, cause))))
}

impl Host for Object {
    fn prepare(&self, job: &Job, call: &Call, tensors: &[lastbit_core::Tensor]) -> Result<Box<dyn Prepared>> {
        let arguments = (serde_json::json!(job).to_string(), serde_json::json!(call).to_string(), wrap_all(tensors));
        attached(|py| self.0.call_method1(py, "prepare", arguments)).map(|prepared| Box::new(Object(prepared)) as _)
    }

    fn versions(&self) -> Versions {
        attached(|py| self.0.call_method0(py, "versions")?.extract::<Vec<(String, String)>>(py))
            .unwrap_or_default()
            .into_iter()
            .collect()
    }

    fn enter(&self, file: Option<&Path>) {
        let entered = attached(|py| self.0.call_method1(py, "enter", (file.and_then(Path::to_str),)).map(drop));
        // Code that ran with another file's imports could pass for it.
        entered.expect("the worker cannot switch to the imports of the code under test");
    }

    fn leave(&self) -> Vec<String> {
        attached(|py| self.0.call_method0(py, "leave")?.extract(py)).expect("the worker cannot reopen its streams")
    }
}

impl Prepared for Object {
    fn problem(&self) -> Result<(verdict::Problem<'static>, Signature)> {
        attached(|py| {
            let problem = self.0.bind(py).call_method0("problem")?.cast::<Problem>()?.borrow().clone();
            let signature = problem.signature.clone();
            Ok((problem.open(&Caller::default()), signature))
        })
    }

    fn alternatives(&self) -> Result<Vec<verdict::Problem<'static>>> {
        let problems: Vec<Problem> = attached(|py| {
            let others = self.0.bind(py).call_method0("alternatives")?.try_iter()?;
            others.map(|other| Ok(other?.cast::<Problem>()?.borrow().clone())).collect()
        })?;
        Ok(problems.into_iter().map(|problem| problem.open(&Caller::default())).collect())
    }

    fn missing_reference(&self) -> Option<String> {
        attached(|py| self.0.call_method0(py, "missing_reference")?.extract(py))
            .unwrap_or_else(|cause| Some(cause.to_string()))
    }

    fn implementation(&self, spec: &Spec) -> Result<(Box<dyn Kernel>, String)> {
        let (runner, device) = attached(|py| {
            self.0.call_method1(py, "implementation", (serde_json::json!(spec).to_string(),))?.extract(py)
        })?;
        Ok((Box::new(Runner(std::sync::Arc::new(runner), Caller::default())), device))
    }

    fn is_composed(&self, spec: &Spec) -> Result<bool> {
        attached(|py| self.0.call_method1(py, "is_composed", (serde_json::json!(spec).to_string(),))?.extract(py))
    }

    fn inputs(&self) -> Vec<lastbit_core::Tensor> {
        attached(|py| self.0.call_method0(py, "inputs")?.extract(py)).map(unwrap_all).unwrap_or_default()
    }

    fn hunt(&self, spec: &Spec, example: &Outcomes, tries: usize, announce: Announce) -> Result<Outcomes> {
        let (spec, example) = (serde_json::json!(spec).to_string(), serde_json::json!(example).to_string());
        let arguments = (spec, example, tries, Announcer(announce));
        attached(|py| {
            serde_json::from_str(&self.0.call_method1(py, "hunt", arguments)?.extract::<String>(py)?).or_raise()
        })
    }
}

#[pyclass(unsendable)]
struct Announcer(Announce);

#[pymethods]
impl Announcer {
    fn __call__(&self, call: String) {
        self.0(Some(call));
    }
}

#[pyfunction]
pub fn main(py: Python, arguments: Vec<OsString>, python: PathBuf) -> u8 {
    py.detach(|| lastbit::cli::main(arguments, Some(python)))
}

/// A private copy of a standard stream, which stray prints and reads cannot reach once Python has
/// pointed the original elsewhere.
#[cfg(unix)]
fn private(stream: impl std::os::fd::AsFd) -> std::io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

#[cfg(windows)]
fn private(stream: impl std::os::windows::io::AsHandle) -> std::io::Result<File> {
    stream.as_handle().try_clone_to_owned().map(File::from)
}

/// Serves jobs from standard input. `host.detach_streams()` is called first.
#[pyfunction]
pub fn serve(py: Python, host: Py<PyAny>) -> PyResult<()> {
    let (input, output) = (private(std::io::stdin())?, private(std::io::stdout())?);
    host.call_method0(py, "detach_streams")?;
    py.detach(|| lastbit::sweep::serve::serve(Rc::new(Object(host)), input, output)).or_raise()
}

/// Writes records, their reports and other files to a folder, in place of what an earlier run left there.
///
/// Returns the path of the page.
#[pyfunction]
#[pyo3(signature = (folder, records, files = Vec::new()))]
pub fn write_report(folder: PathBuf, records: Vec<String>, files: Vec<(PathBuf, PyBackedBytes)>) -> PyResult<PathBuf> {
    let records: Vec<Record> =
        records.iter().map(|text| serde_json::from_str(text).or_raise()).collect::<PyResult<_>>()?;
    let (mut store, _) = Store::open(&folder, Existing::Overwrite, "").or_raise()?;
    for (name, content) in files {
        let path = folder.join(name);
        std::fs::create_dir_all(path.with_file_name(""))?;
        owned::write(&path, content).or_raise()?;
    }
    records.iter().try_for_each(|record| store.append(record)).or_raise()?;
    lastbit::report::render(&folder).or_raise()?;
    Ok(owned::place(&folder.join("report.html")))
}

/// Whether something has this path that lastbit did not write, or that has been edited since.
#[pyfunction]
pub fn is_foreign(path: PathBuf) -> bool {
    owned::is_foreign(&path)
}

/// The text of one of a dump's JSON files, if it is within the limits.
#[pyfunction]
pub fn dump_text(path: PathBuf) -> PyResult<String> {
    lastbit::files::msprobe::text_of(&path).or_raise()
}

/// The tensors of a file or a folder, by name.
#[pyfunction]
pub fn read_tensors(path: PathBuf) -> PyResult<Vec<(String, Tensor)>> {
    let (names, tensors): (Vec<_>, Vec<_>) =
        lastbit::files::read(&path, &Default::default()).or_raise()?.tensors.into_iter().unzip();
    Ok(names.into_iter().zip(wrap_all(&tensors)).collect())
}
