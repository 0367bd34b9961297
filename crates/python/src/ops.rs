//! The kernels, as the submodule `ops`.
//!
//! A tensor arrives as a description of memory that `lastbit.ops` keeps alive for the call. Each function asks
//! `allocate(shape, strides)` for its outputs, so they are of the caller's kind and on the caller's device.
#![expect(unsafe_code, reason = "a framework's tensor is known only by its address")]

use std::ops::Range;

use lastbit_kernels::cuda::{self, Stream, Variant};
use lastbit_kernels::{
    AdaptiveAvgPool2d, DType, Error, GroupNorm, GroupNormGradients, Layout, Mode, PNorm, Tensor, TensorMut,
};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

#[pymodule(name = "ops")]
pub mod module {
    #[pymodule_export]
    use super::{
        adaptive_avg_pool2d, adaptive_avg_pool2d_backward, compatible_by_environment, compile_cuda, group_norm,
        group_norm_backward, p_norm, p_norm_backward, prefer_nvrtc, require_gpu,
    };
}

fn raise(error: Error) -> PyErr {
    match error {
        Error::Invalid { .. } => PyValueError::new_err(error.to_string()),
        Error::OutOfMemory(_) => PyMemoryError::new_err(error.to_string()),
        Error::Cuda(_) => PyRuntimeError::new_err(error.to_string()),
    }
}

fn parse_dtype(operator: &str, name: &str) -> PyResult<DType> {
    let unsupported =
        || PyTypeError::new_err(format!("{operator}: takes float16, bfloat16, float32 or float64, not {name}"));
    DType::from_name(name).ok_or_else(unsupported)
}

fn mode(compatible: bool) -> Mode {
    if compatible { Mode::Compatible } else { Mode::Accurate }
}

/// The class of this name in `lastbit.ops`.
#[derive(FromPyObject)]
struct Description {
    dtype: String,
    shape: Vec<usize>,
    /// In elements.
    strides: Vec<isize>,
    /// Of the first element.
    address: usize,
    /// The CUDA device and the stream's handle.
    stream: Option<(usize, usize)>,
    /// Whether host memory goes to the host build of the CUDA kernels.
    host_build: bool,
}

struct Argument {
    layout: Layout,
    address: usize,
    stream: Option<Stream>,
    host_build: bool,
}

impl Argument {
    fn span(&self) -> Range<usize> {
        let span = self.layout.byte_span();
        self.address.wrapping_add_signed(span.start)..self.address.wrapping_add_signed(span.end)
    }

    /// An empty tensor may have a null address, which a slice may not.
    fn bytes(&self) -> *mut [u8] {
        let span = self.span();
        let start = if span.is_empty() { std::ptr::dangling_mut() } else { span.start as *mut u8 };
        std::ptr::slice_from_raw_parts_mut(start, span.len())
    }

    fn read(&self) -> Result<Tensor<'_>, Error> {
        // SAFETY: the description is of a live tensor, and `Call::output` found no output in the same memory.
        let tensor = match &self.stream {
            Some(stream) => unsafe { Tensor::on_stream(self.layout.clone(), self.address as u64, stream) },
            None => Tensor::new(self.layout.clone(), unsafe { &*self.bytes() }),
        }?;
        if self.host_build { tensor.via_host_build() } else { Ok(tensor) }
    }

    fn write(&mut self) -> Result<TensorMut<'_>, Error> {
        // SAFETY: the description is of a live, writable tensor, whose memory `Call::output` found nowhere else.
        let tensor = match &self.stream {
            Some(stream) => unsafe { TensorMut::on_stream(self.layout.clone(), self.address as u64, stream) },
            None => TensorMut::new(self.layout.clone(), unsafe { &mut *self.bytes() }),
        }?;
        if self.host_build { tensor.via_host_build() } else { Ok(tensor) }
    }
}

/// Collects the arguments of one call: the inputs first, then the outputs.
struct Call<'py> {
    operator: &'static str,
    allocate: Bound<'py, PyAny>,
    spans: Vec<Range<usize>>,
}

impl<'py> Call<'py> {
    fn new(operator: &'static str, allocate: Bound<'py, PyAny>) -> Self {
        Self { operator, allocate, spans: Vec::new() }
    }

    fn input(&mut self, description: Description) -> PyResult<Argument> {
        let Description { dtype, shape, strides, address, stream, host_build } = description;
        let layout = Layout::new(parse_dtype(self.operator, &dtype)?, &shape, &strides).map_err(raise)?;
        if address == 0 && layout.element_count() > 0 {
            return Err(PyValueError::new_err(format!("{}: a tensor of shape {shape:?} has no memory", self.operator)));
        }
        // SAFETY: the handle is the framework's current stream on that device.
        let stream =
            stream.map(|(device, handle)| unsafe { Stream::from_raw(device, handle) }).transpose().map_err(raise)?;
        let argument = Argument { layout, address, stream, host_build };
        self.spans.push(argument.span());
        Ok(argument)
    }

    fn optional(&mut self, description: Option<Description>) -> PyResult<Option<Argument>> {
        description.map(|description| self.input(description)).transpose()
    }

    fn output(&mut self, layout: Layout) -> PyResult<Argument> {
        let description = self.allocate.call1((layout.shape(), layout.strides()))?.extract()?;
        let output = self.input(description)?;
        let (span, others) = self.spans.split_last().expect("the output was just added");
        if others.iter().any(|other| other.start.max(span.start) < other.end.min(span.end)) {
            return Err(PyValueError::new_err(format!("{}: out shares memory with an input", self.operator)));
        }
        Ok(output)
    }

    fn run(self, kernel: impl FnOnce() -> Result<(), Error> + Send) -> PyResult<()> {
        self.allocate.py().detach(kernel).map_err(raise)
    }

    /// Python's integers have a sign, and a negative size deserves better than an `OverflowError`.
    fn size(&self, name: &str, value: isize) -> PyResult<usize> {
        let negative = |_| PyValueError::new_err(format!("{}: {name} must be positive, but is {value}", self.operator));
        value.try_into().map_err(negative)
    }
}

fn read_optional(argument: &Option<Argument>) -> Result<Option<Tensor<'_>>, Error> {
    argument.as_ref().map(Argument::read).transpose()
}

#[pyfunction]
fn p_norm(allocate: Bound<PyAny>, x: Description, attributes: (f64, Vec<isize>, bool)) -> PyResult<()> {
    let (mut call, (p, dims, keepdim)) = (Call::new("p_norm", allocate), attributes);
    let (op, x) = (PNorm { p, dims, keepdim }, call.input(x)?);
    let mut out = call.output(op.output_layout(&x.layout).map_err(raise)?)?;
    call.run(|| op.forward(&x.read()?, &mut out.write()?))
}

#[pyfunction]
fn p_norm_backward(
    allocate: Bound<PyAny>,
    grad: Description,
    x: Description,
    norm: Description,
    attributes: (f64, Vec<isize>, bool),
    compatible: bool,
) -> PyResult<()> {
    let (mut call, (p, dims, keepdim)) = (Call::new("p_norm_backward", allocate), attributes);
    let (op, grad, x, norm) = (PNorm { p, dims, keepdim }, call.input(grad)?, call.input(x)?, call.input(norm)?);
    let mut out = call.output(op.gradient_layout(&x.layout).map_err(raise)?)?;
    call.run(|| op.backward(&grad.read()?, &x.read()?, &norm.read()?, mode(compatible), &mut out.write()?))
}

#[pyfunction]
fn adaptive_avg_pool2d(
    allocate: Bound<PyAny>,
    x: Description,
    output_size: [isize; 2],
    compatible: bool,
) -> PyResult<()> {
    let mut call = Call::new("adaptive_avg_pool2d", allocate);
    let [height, width] = output_size.map(|size| call.size("the output size", size));
    let (op, x) = (AdaptiveAvgPool2d { output_size: [height?, width?] }, call.input(x)?);
    let mut out = call.output(op.output_layout(&x.layout).map_err(raise)?)?;
    call.run(|| op.forward(&x.read()?, mode(compatible), &mut out.write()?))
}

#[pyfunction]
fn adaptive_avg_pool2d_backward(
    allocate: Bound<PyAny>,
    grad: Description,
    x: Description,
    compatible: bool,
) -> PyResult<()> {
    let mut call = Call::new("adaptive_avg_pool2d_backward", allocate);
    let (grad, x) = (call.input(grad)?, call.input(x)?);
    let op = AdaptiveAvgPool2d::for_gradient(&grad.layout).map_err(raise)?;
    let mut out = call.output(op.gradient_layout(&x.layout).map_err(raise)?)?;
    call.run(|| op.backward(&grad.read()?, &x.read()?, mode(compatible), &mut out.write()?))
}

#[pyfunction]
fn group_norm(
    allocate: Bound<PyAny>,
    x: Description,
    weight: Option<Description>,
    bias: Option<Description>,
    groups: isize,
    eps: f64,
) -> PyResult<()> {
    let mut call = Call::new("group_norm", allocate);
    let op = GroupNorm { groups: call.size("num_groups", groups)?, eps };
    let (x, weight, bias) = (call.input(x)?, call.optional(weight)?, call.optional(bias)?);
    let mut out = call.output(op.output_layout(&x.layout).map_err(raise)?)?;
    call.run(|| {
        op.forward(&x.read()?, read_optional(&weight)?.as_ref(), read_optional(&bias)?.as_ref(), &mut out.write()?)
    })
}

/// Allocates the gradients of `x`, the weight and the bias, in that order.
#[pyfunction]
fn group_norm_backward(
    allocate: Bound<PyAny>,
    grad: Description,
    x: Description,
    weight: Option<Description>,
    groups: isize,
    eps: f64,
) -> PyResult<()> {
    let mut call = Call::new("group_norm_backward", allocate);
    let op = GroupNorm { groups: call.size("num_groups", groups)?, eps };
    let (grad, x, weight) = (call.input(grad)?, call.input(x)?, call.optional(weight)?);
    let (like_x, parameter) = op.gradient_layouts(&x.layout).map_err(raise)?;
    let (mut of_x, mut of_weight, mut of_bias) =
        (call.output(like_x)?, call.output(parameter.clone())?, call.output(parameter)?);
    call.run(|| {
        let mut out =
            GroupNormGradients { x: of_x.write()?, weight: Some(of_weight.write()?), bias: Some(of_bias.write()?) };
        op.backward(&grad.read()?, &x.read()?, read_optional(&weight)?.as_ref(), &mut out)
    })
}

#[pyfunction]
fn compatible_by_environment() -> bool {
    Mode::from_env() == Mode::Compatible
}

#[pyfunction]
fn require_gpu(device: usize) -> PyResult<()> {
    Stream::default_of(device).map(drop).map_err(raise)
}

#[pyfunction]
fn compile_cuda(py: Python, dtype: &str, capability: u32, wide_index: bool) -> PyResult<Vec<u8>> {
    let variant = Variant { dtype: parse_dtype("compile", dtype)?, wide_index };
    py.detach(|| cuda::compile(variant, capability)).map_err(raise)
}

#[pyfunction]
fn prefer_nvrtc(library: std::path::PathBuf) {
    cuda::prefer_nvrtc(library);
}
