//! Tensors across the boundary, as NumPy arrays of bytes. Neither direction copies.

use std::sync::Arc;

use lastbit_core::machine::memory::Buffer;
use lastbit_core::numbers::random::Key;
use lastbit_core::{Cast, DType, Draw, Format};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::OrRaise;
use crate::worker::briefly;

mod foreign {
    //! Borrows the memory of a Python array. Unsafe because only Python knows that it is there.
    #![allow(unsafe_code)]

    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    pub struct Bytes {
        address: usize,
        len: usize,
        _owner: Py<PyAny>,
    }

    impl Bytes {
        pub fn of(array: &Bound<PyAny>) -> PyResult<Self> {
            let interface = array.getattr("__array_interface__")?;
            let ((address, _), (len,)): ((usize, bool), (usize,)) =
                (interface.get_item("data")?.extract()?, interface.get_item("shape")?.extract()?);
            if !interface.get_item("typestr")?.eq("|u1")? || !interface.get_item("strides")?.is_none() {
                return Err(PyValueError::new_err("expected a contiguous array of bytes"));
            }
            Ok(Self { address, len, _owner: array.clone().unbind() })
        }
    }

    impl AsRef<[u8]> for Bytes {
        fn as_ref(&self) -> &[u8] {
            // SAFETY: the array said that it has `len` bytes there, and `_owner` keeps it alive. Code
            // under test gets copies, so it cannot write to them.
            if self.len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) } }
        }
    }
}

#[pyclass(frozen, from_py_object, module = "lastbit._native")]
#[derive(Clone)]
pub struct Tensor(pub lastbit_core::Tensor);

pub fn unwrap_all(tensors: Vec<Tensor>) -> Vec<lastbit_core::Tensor> {
    tensors.into_iter().map(|tensor| tensor.0).collect()
}

pub fn wrap_all(tensors: &[lastbit_core::Tensor]) -> Vec<Tensor> {
    tensors.iter().cloned().map(Tensor).collect()
}

#[pymethods]
impl Tensor {
    /// `memory` begins at the first element. Strides count elements.
    #[new]
    fn new(memory: &Bound<PyAny>, dtype: &str, shape: Vec<usize>, strides: Vec<isize>) -> PyResult<Self> {
        let storage = Arc::new(foreign::Bytes::of(memory)?);
        lastbit_core::Tensor::strided(DType::parse(dtype).or_raise()?, &shape, &strides, 0, storage)
            .map(Self)
            .or_raise()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn itemsize(&self) -> usize {
        self.0.dtype().size()
    }

    #[getter]
    fn is_float(&self) -> bool {
        self.0.dtype().is_float()
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.strides())
    }

    /// The bytes from the first element to the last, read-only.
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (memory, first) = self.0.memory();
        let reach = self
            .0
            .shape()
            .iter()
            .zip(self.0.strides())
            .map(|(&size, &stride)| size.saturating_sub(1) * stride.max(0) as usize);
        let len = if self.0.count() == 0 { 0 } else { (reach.sum::<usize>() + 1) * self.0.dtype().size() };
        array_interface(py, memory[first..][..len].as_ptr() as usize, len, true)
    }

    /// The same view of a copy of the memory.
    fn copied(&self, py: Python) -> PyResult<Self> {
        briefly(py, || Self(self.0.copied()))
    }

    fn cast(&self, py: Python, dtype: &str) -> PyResult<Self> {
        let dtype = DType::parse(dtype).or_raise()?;
        briefly(py, || Self(self.0.cast(dtype)))
    }

    /// A complex tensor's real and imaginary parts, along a last axis.
    fn parts(&self) -> Self {
        Self(self.0.parts())
    }

    fn joined(&self) -> PyResult<Self> {
        self.0.joined().map(Self).or_raise()
    }

    fn quantize(&self, py: Python, format: &str, rounding: Option<&str>, saturate: bool) -> PyResult<Self> {
        briefly(py, || Cast::parse(format, rounding, saturate)?.on_tensor(&self.0))?.map(Self).or_raise()
    }

    fn encode(&self, py: Python, format: &str) -> PyResult<Self> {
        briefly(py, || Format::parse(format)?.codes_of(&self.0))?.map(Self).or_raise()
    }

    fn decode(&self, py: Python, format: &str) -> PyResult<Self> {
        briefly(py, || Format::parse(format)?.values_of(&self.0))?.map(Self).or_raise()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// Memory that Python may write to, from the start of a cache line on.
#[pyclass(module = "lastbit._native")]
pub struct Memory(Buffer<u8>);

#[pymethods]
impl Memory {
    /// A copy of a contiguous array of bytes.
    #[new]
    fn new(py: Python, source: &Bound<PyAny>) -> PyResult<Self> {
        let source = foreign::Bytes::of(source)?;
        briefly(py, || Self(Buffer::copy_of(source.as_ref())))
    }

    #[getter]
    fn __array_interface__<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        array_interface(py, self.0.as_mut_ptr() as usize, self.0.len(), false)
    }
}

fn array_interface(py: Python<'_>, address: usize, len: usize, is_read_only: bool) -> PyResult<Bound<'_, PyDict>> {
    let interface = PyDict::new(py);
    interface.set_item("data", (address, is_read_only))?;
    interface.set_item("shape", (len,))?;
    interface.set_item("typestr", "|u1")?;
    interface.set_item("version", 3)?;
    Ok(interface)
}

/// A seeded tensor. `name` tells apart the tensors of one seed.
#[pyfunction]
pub fn draw(py: Python, draw: &str, seed: u64, name: &str, dtype: &str, shape: Vec<usize>) -> PyResult<Tensor> {
    let (draw, dtype) = (Draw::parse(draw).or_raise()?[0], DType::parse(dtype).or_raise()?);
    briefly(py, || Tensor(draw.tensor(Key::new(seed).named(name), dtype, &shape)))
}
