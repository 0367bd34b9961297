//! Launches of Triton kernels on the memory of Python's tensors. Lines cross as "path:number".

use lastbit_core::gpu::Gpu;
use lastbit_core::machine::threads::with_live_threads;
use lastbit_core::{DType, Format};
use lastbit_triton::{Argument, Buffer, Error, Fill, Host, Kernel, Launch, Line, Rounding};
use pyo3::exceptions::{PyNotImplementedError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::OrRaise;

/// The package's `Storage`.
#[derive(FromPyObject)]
pub struct Storage {
    name: String,
    address: u64,
    /// Where its bytes are, and how many. In an exact run they are not at `address`.
    memory: (usize, usize),
    element_size: usize,
    widened: Option<String>,
    poison: Option<u64>,
}

mod foreign {
    //! Borrows the memory of Python's tensors. Unsafe because only Python knows that it is there.
    #![allow(unsafe_code)]

    /// The stretches that are borrowed, so that none is borrowed twice.
    #[derive(Default)]
    pub struct Borrowed(Vec<(usize, usize)>);

    impl Borrowed {
        pub fn bytes<'a>(&mut self, (start, len): (usize, usize)) -> Option<&'a mut [u8]> {
            if len == 0 {
                return Some(&mut []);
            }
            self.0.iter().all(|&(other, size)| start + len <= other || other + size <= start).then_some(())?;
            self.0.push((start, len));
            // SAFETY: the package gives the extent of a storage on the CPU, which it keeps alive until the launch has
            // ended, and the slice does not outlive the launch. No other slice overlaps it.
            Some(unsafe { std::slice::from_raw_parts_mut(start as *mut u8, len) })
        }
    }
}

struct Process {
    borrowed: foreign::Borrowed,
    /// Gives the `Storage` at an address, or None.
    find: Py<PyAny>,
    raised: Option<PyErr>,
}

impl Process {
    fn buffer<'a>(&mut self, storage: Storage) -> Result<Buffer<'a>, Error> {
        let Storage { name, address, memory, element_size, widened, poison } = storage;
        let overlap = || Error::Unsupported(format!("`{name}`, whose storage overlaps a part of another one,"));
        let bytes = self.borrowed.bytes(memory).ok_or_else(overlap)?;
        let widened: Option<Format> = widened.and_then(|dtype| DType::parse(&dtype).ok()?.format());
        Ok(Buffer { name, address, bytes, element_size, widened, poison })
    }

    fn in_python<T>(&mut self, call: impl FnOnce(Python, &Self) -> PyResult<T>) -> Result<T, Error> {
        Python::attach(|py| call(py, self)).map_err(|cause| {
            self.raised = Some(cause);
            Error::Interrupted
        })
    }
}

impl<'a> Host<'a> for Process {
    fn buffer_at(&mut self, address: u64) -> Result<Option<Buffer<'a>>, Error> {
        let found: Option<Storage> = self.in_python(|py, own| own.find.call1(py, (address,))?.extract(py))?;
        found.map(|storage| self.buffer(storage)).transpose()
    }

    fn poll(&mut self) -> Result<(), Error> {
        self.in_python(|py, _| py.check_signals())
    }
}

#[derive(FromPyObject)]
pub enum Given {
    Int(u64),
    Float(f64),
    Pointer((usize, u64)),
    Descriptor((usize, u64), Vec<i64>, Vec<i64>, bool, bool),
}

impl From<Given> for Argument {
    fn from(given: Given) -> Self {
        match given {
            Given::Int(word) => Self::Int(word),
            Given::Float(number) => Self::Float(number),
            Given::Pointer((buffer, address)) => Self::Pointer(buffer, address),
            Given::Descriptor(pointer, shape, strides, pads_nan, rounds_to_tf32) => {
                Self::Descriptor { pointer, shape, strides, pads_nan, rounds_to_tf32 }
            }
        }
    }
}

/// The package's `Variant`.
#[derive(FromPyObject)]
pub struct Variant {
    rounding_at: Option<Vec<String>>,
    fill: Option<(Option<String>, f64)>,
    most_work: Option<u64>,
}

#[derive(IntoPyObject)]
pub struct Report {
    faults: Vec<(&'static str, String, String)>,
    stores_nan: bool,
    rounding_lines: Vec<String>,
    overflows: Vec<String>,
    hides_rounding: bool,
    uses_tf32: bool,
    work: u64,
    printed: Vec<String>,
}

fn text_of(line: &Line) -> String {
    format!("{}:{}", line.file, line.number)
}

fn line_of(text: &str) -> Line {
    let (file, number) = text.rsplit_once(':').unwrap_or_default();
    Line { file: file.into(), number: number.parse().unwrap_or_default() }
}

fn raised(error: Error) -> PyErr {
    match error {
        Error::Invalid(_) => PyValueError::new_err(error.to_string()),
        Error::Unsupported(_) => PyNotImplementedError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

#[pyclass(frozen, module = "lastbit._native")]
pub struct TritonKernel(Kernel);

#[pymethods]
impl TritonKernel {
    #[new]
    fn new(ir: &str, library: &str) -> PyResult<Self> {
        Kernel::read(ir, library).map(Self).map_err(raised)
    }

    /// The lines that have code.
    #[getter]
    fn lines(&self) -> Vec<String> {
        self.0.lines.iter().map(text_of).collect()
    }

    /// `place` is the GPU and the grid. `memory` is the storages of the arguments, and the function that finds others.
    fn launch(
        &self,
        py: Python,
        place: (String, [u32; 3]),
        arguments: Vec<Given>,
        memory: (Vec<Storage>, Py<PyAny>),
        variant: Variant,
    ) -> PyResult<Report> {
        let lines = |lines: Vec<String>| Rounding::OnlyAt(lines.iter().map(|line| line_of(line)).collect());
        let launch = Launch {
            gpu: Gpu::parse(&place.0).or_raise()?,
            grid: place.1,
            arguments: arguments.into_iter().map(Argument::from).collect(),
            rounding: variant.rounding_at.map_or(Rounding::Everywhere, lines),
            fill: variant.fill.map(|(line, number)| Fill { line: line.as_deref().map(line_of), number }),
            most_work: variant.most_work,
        };
        let mut process = Process { borrowed: foreign::Borrowed::default(), find: memory.1, raised: None };
        let run = || {
            let buffers = memory.0.into_iter().map(|storage| process.buffer(storage)).collect::<Result<_, _>>()?;
            launch.run(&self.0, buffers, &mut process)
        };
        let report = py.detach(|| with_live_threads(run));
        let report = report.map_err(|error| process.raised.take().unwrap_or_else(|| raised(error)))?;
        Ok(Report {
            faults: report.faults.into_iter().map(|own| (own.kind.name(), text_of(&own.line), own.message)).collect(),
            stores_nan: report.stores_nan,
            rounding_lines: report.rounding_lines.iter().map(text_of).collect(),
            overflows: report.overflows.iter().map(text_of).collect(),
            hides_rounding: report.hides_rounding,
            uses_tf32: report.uses_tf32,
            work: report.work,
            printed: report.printed,
        })
    }
}
