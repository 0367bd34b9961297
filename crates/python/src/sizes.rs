//! The dimensions of a call, for hunting.

use lastbit::sizes::{self, Dimension, Site};
use pyo3::prelude::*;

use crate::OrRaise;

/// Runs `work` with a Python function as its test. After an exception the test is false, and then that is raised.
fn asking<T>(test: &Bound<PyAny>, work: impl FnOnce(&mut dyn FnMut(&[usize]) -> bool) -> T) -> PyResult<T> {
    let mut error = None;
    let result = work(&mut |sizes| {
        let answer = || test.call1((sizes.to_vec(),))?.is_truthy();
        error.is_none() && answer().map_err(|cause| error = Some(cause)).unwrap_or(false)
    });
    error.map_or(Ok(result), Err)
}

#[pyclass(module = "lastbit._native", frozen)]
pub struct Dimensions(Vec<Dimension>);

#[pymethods]
impl Dimensions {
    /// Each site is a size and its kind.
    #[new]
    fn new(sites: Vec<(usize, String)>, accepts: &Bound<PyAny>) -> PyResult<Self> {
        let site = |(size, kind): (usize, String)| serde_json::from_value(kind.into()).map(|kind| Site { size, kind });
        let sites: Vec<Site> = sites.into_iter().map(site).collect::<Result<_, _>>().or_raise()?;
        asking(accepts, |accepts| Self(sizes::learn(&sites, accepts)))
    }

    /// For each dimension, its sites and their steps.
    #[getter]
    fn steps(&self) -> Vec<Vec<(usize, usize)>> {
        self.0.iter().map(|dimension| dimension.0.clone()).collect()
    }

    fn resized(&self, sizes: Vec<usize>, dimension: usize, target: usize) -> Option<Vec<usize>> {
        self.0.get(dimension)?.resized(&sizes, target)
    }

    fn shrink(&self, sizes: Vec<usize>, dimensions: Vec<usize>, fails: &Bound<PyAny>) -> PyResult<Vec<usize>> {
        let chosen: Vec<Dimension> = dimensions.iter().filter_map(|&nth| self.0.get(nth).cloned()).collect();
        asking(fails, |fails| sizes::shrink(&chosen, &sizes, fails))
    }
}
