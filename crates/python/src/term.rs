//! The formula builder, for the lowering of a PyTorch reference.

// What PyO3 generates for operators trips this lint when it comes from inside a macro.
#![allow(unsafe_op_in_unsafe_fn)]

use std::sync::{Arc, Mutex};

use lastbit_core::formula::{
    self, Choice, Convolution, Gradient, Id, Map, Operand, Output, Pooling, Resampling, Windows,
};
use lastbit_core::{Cast, DType, Error, Format, Result};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::OrRaise;

#[pyclass(frozen, from_py_object, module = "lastbit._native")]
#[derive(Clone)]
pub struct Formula(pub Arc<formula::Formula>);

#[pymethods]
impl Formula {
    /// The formula with only the named outputs, in that order.
    fn keeping(&self, names: Vec<String>) -> PyResult<Self> {
        let place = |name: &String| {
            self.0.outputs().iter().position(|output| output.name == *name).ok_or(format!("no output is named {name}"))
        };
        Ok(Self(Arc::new(self.0.keeping(&names.iter().map(place).collect::<Result<Vec<_>, _>>().or_raise()?))))
    }
}

#[pyclass(frozen, module = "lastbit._native")]
#[derive(Clone, Default)]
pub struct Builder(Arc<Mutex<formula::Builder>>);

/// A node of a formula that is being built.
#[pyclass(frozen, from_py_object, module = "lastbit._native")]
#[derive(Clone)]
pub struct Term {
    #[pyo3(get)]
    builder: Builder,
    id: Id,
}

#[derive(FromPyObject)]
enum Value {
    Term(Term),
    Number(f64),
}

impl From<Value> for Operand {
    fn from(value: Value) -> Self {
        match value {
            Value::Term(term) => term.id.into(),
            Value::Number(number) => number.into(),
        }
    }
}

/// Along one axis: its size, the number of windows, and unless they are adaptive their kernel, stride,
/// padding and dilation.
type Axis = (usize, usize, Option<[usize; 4]>);

/// Stride, padding, dilation and groups.
type Settings = (Vec<usize>, Vec<usize>, Vec<usize>, usize);

/// An output's name, term and dtype, and for a gradient its input, forward output and upstream input.
type Declaration = (String, Term, String, Option<(usize, Option<usize>, Option<usize>)>);

fn pooling(axes: Vec<Axis>, count_padding: bool) -> Pooling {
    let windows = |(size, count, sliding): Axis| match sliding {
        Some(sliding) => Windows::sliding(size, count, sliding, count_padding),
        None => Windows::adaptive(size, count),
    };
    Pooling(axes.into_iter().map(windows).collect())
}

fn convolution((stride, padding, dilation, groups): Settings) -> Convolution {
    Convolution { stride, padding, dilation, groups }
}

fn named<T: serde::de::DeserializeOwned>(name: &str) -> Result<T> {
    serde_json::from_value(name.into()).map_err(|cause| Error::Invalid(cause.to_string()))
}

fn id(term: Option<Term>) -> Option<Id> {
    term.map(|term| term.id)
}

impl Builder {
    fn with<T>(&self, use_it: impl FnOnce(&mut formula::Builder) -> T) -> T {
        use_it(&mut self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner()))
    }

    fn terms<const N: usize>(&self, build: impl FnOnce(&formula::Builder) -> Result<[Id; N]>) -> PyResult<[Term; N]> {
        Ok(self.with(|f| build(f)).or_raise()?.map(|id| Term { builder: self.clone(), id }))
    }

    fn term(&self, build: impl FnOnce(&formula::Builder) -> Result<Id>) -> PyResult<Term> {
        self.terms(|f| Ok([build(f)?])).map(|[term]| term)
    }
}

#[pymethods]
impl Builder {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn set_backward(&self, backward: bool) {
        self.with(|f| f.set_backward(backward));
    }

    #[pyo3(signature = (name, dtype, source = None, names = Vec::new()))]
    fn begin_call(&self, name: &str, dtype: &str, source: Option<&str>, names: Vec<(f64, String)>) -> PyResult<()> {
        self.with(|f| DType::parse(dtype).map(|dtype| f.begin_call(name, dtype, source, &names))).or_raise()
    }

    fn input(&self, name: &str, dtype: &str, shape: Vec<usize>, fixed: bool) -> PyResult<Term> {
        self.term(|f| f.input(name, DType::parse(dtype)?, &shape, fixed))
    }

    fn constant(&self, value: f64, shape: Vec<usize>, integer: bool) -> PyResult<Term> {
        self.term(|f| f.constant(value, &shape, integer))
    }

    fn positions(&self, shape: Vec<usize>) -> PyResult<Term> {
        self.term(|f| f.positions(&shape))
    }

    #[pyo3(signature = (name, *operands))]
    fn map(&self, name: &str, operands: Vec<Value>) -> PyResult<Term> {
        let map = Map::ALL
            .iter()
            .find(|map| map.name() == name)
            .ok_or_else(|| Error::Invalid(format!("unknown function {name}")));
        self.term(|f| f.map(*map?, &operands.into_iter().map(Operand::from).collect::<Vec<_>>()))
    }

    fn concat(&self, parts: Vec<Term>, axis: usize) -> PyResult<Term> {
        self.term(|f| f.concat(&parts.iter().map(|part| part.id).collect::<Vec<_>>(), axis))
    }

    fn with_ones(&self, terms: Vec<Term>, ones: Vec<Term>) -> PyResult<Vec<Term>> {
        let [terms, ones] = [terms, ones].map(|all| all.iter().map(|term| term.id).collect::<Vec<_>>());
        let moved = self.with(|f| f.with_ones(&terms, &ones)).or_raise()?;
        Ok(moved.into_iter().map(|id| Term { builder: self.clone(), id }).collect())
    }

    fn finish(&self, outputs: Vec<Declaration>) -> PyResult<Formula> {
        let declared = |(name, term, dtype, gradient): Declaration| {
            let gradient = gradient.map(|(input, output, upstream)| Gradient { input, output, upstream });
            Ok(Output { gradient, ..Output::new(name, term.id, DType::parse(&dtype)?) })
        };
        let outputs = outputs.into_iter().map(declared).collect::<Result<_>>().or_raise()?;
        let formula = self.with(std::mem::take).finish(outputs).and_then(|formula| formula.with_slices_joined());
        formula.map(|formula| Formula(Arc::new(formula))).or_raise()
    }
}

/// Methods that pass `self` and their arguments to the builder and give one term.
macro_rules! terms {
    (|$f:ident, $x:ident| $(fn $name:ident($($argument:ident: $type:ty),*) = $body:expr;)* ... $($rest:item)*) => {
        #[pymethods]
        impl Term {
            $(fn $name(&self, $($argument: $type),*) -> PyResult<Term> {
                let $x = self.id;
                self.builder.term(|$f| $body)
            })*
            $($rest)*
        }
    };
}

terms! { |f, x|
    fn __neg__() = f.unary(Map::Neg, x);
    fn equal(other: Value) = f.equal(x, other);
    fn choose(a: Value, b: Value) = f.choose(x, a, b);
    fn power(exponent: f64) = f.power(x, exponent);
    fn convert(source: &str, target: &str) = f.convert(x, DType::parse(source)?, DType::parse(target)?);
    fn quantize(format: &str, rounding: Option<&str>, saturate: bool) = f.quantize(x, Cast::parse(format, rounding, saturate)?);
    fn encode(format: &str) = f.unary(Map::Encode(Format::parse(format)?), x);
    fn decode(format: &str) = f.unary(Map::Decode(Format::parse(format)?), x);
    fn wrap(dtype: &str) = f.wrap(x, DType::parse(dtype)?);
    fn reinterpret(source: &str, target: &str) = f.reinterpret(x, DType::parse(source)?, DType::parse(target)?);
    fn special(name: &str, other: Value) = f.map(Map::Special(named(name)?), &[x.into(), other.into()]);
    fn look_up(axis: usize, index: Term) = f.look_up(x, axis, index.id);
    fn strided(shape: Vec<usize>, strides: Vec<isize>, offset: usize) = f.strided(x, &shape, &strides, offset);
    fn reshape(shape: Vec<usize>) = f.reshape(x, &shape);
    fn permute(order: Vec<usize>) = f.permute(x, &order);
    fn swap_axes(first: usize, second: usize) = f.swap_axes(x, first, second);
    fn expand(shape: Vec<usize>) = f.expand(x, &shape);
    fn slice(axis: usize, start: usize, step: isize, count: usize) = f.slice(x, axis, start, step, count);
    fn take(axis: usize, positions: Vec<Option<usize>>, fill: f64) = f.take(x, axis, positions, fill);
    fn gather(axis: usize, index: Term) = f.gather(x, axis, index.id);
    fn scatter(axis: usize, index: Term, updates: Term, add: bool) = f.scatter(x, axis, index.id, updates.id, add);
    fn select(axis: usize, count: usize, descending: bool, any_tie: bool) = {
        let indices = f.select(x, axis, count, descending)?;
        if any_tie {
            f.allow_ties(Choice { keys: x, indices, axis, distinct: true });
        }
        Ok(indices)
    };
    fn in_any_order() = {
        f.allow_any_order(x);
        Ok(x)
    };
    fn reduce(kind: &str, axes: Vec<usize>) = f.reduce(named(kind)?, x, &axes);
    fn scan(kind: &str, axis: usize) = f.scan(named(kind)?, x, axis);
    fn mean(axes: Vec<usize>) = f.mean(x, &axes);
    fn rstd(eps: f64) = f.rstd(x, eps);
    fn normalize(mean: Term, rstd: Term, weight: Option<Term>, bias: Option<Term>) = f.normalize(x, mean.id, rstd.id, id(weight), id(bias));
    fn softmax(axis: usize, log: bool) = f.softmax(x, axis, log);
    fn p_norm(p: f64, axes: Vec<usize>) = f.p_norm(x, p, &axes);
    fn average_pool(axes: Vec<Axis>, count_padding: bool, divisor: Option<f64>) = f.average_pool(x, &pooling(axes, count_padding), divisor);
    fn average_pool_backward(axes: Vec<Axis>, count_padding: bool, divisor: Option<f64>) =
        f.average_pool_backward(x, &pooling(axes, count_padding), divisor);
    fn max_pool_backward(source: Term, axes: Vec<Axis>) = f.max_pool_backward(x, source.id, &pooling(axes, false));
    fn resample(axis: usize, size: usize, mode: &str, scale: Option<f64>, align_corners: bool, transposed: bool) = {
        let own = f.shape(x).get(axis).copied().unwrap_or(0);
        let (sources, targets) = if transposed { (size, own) } else { (own, size) };
        let mode = named(mode)?;
        f.resample(x, axis, &Resampling { mode, sources, targets, scale, align_corners }, transposed)
    };
    fn convolution(weight: Term, settings: Settings, space: Vec<usize>, transposed: bool) = match transposed {
        true => f.transposed_convolution(x, weight.id, &convolution(settings), &space),
        false => f.convolution(x, weight.id, &convolution(settings), &space),
    };
    fn convolution_weight_gradient(grad: Term, settings: Settings, taps: Vec<usize>) =
        f.convolution_weight_gradient(x, grad.id, &convolution(settings), &taps);
    ...

    fn __add__(&self, other: Value) -> PyResult<Term> {
        self.builder.term(|f| f.add(self.id, other))
    }

    fn __radd__(&self, other: Value) -> PyResult<Term> {
        self.builder.term(|f| f.add(other, self.id))
    }

    fn __sub__(&self, other: Value) -> PyResult<Term> {
        self.builder.term(|f| f.sub(self.id, other))
    }

    fn __rsub__(&self, other: Value) -> PyResult<Term> {
        self.builder.term(|f| f.sub(other, self.id))
    }

    fn __mul__(&self, other: Value) -> PyResult<Term> {
        self.builder.term(|f| f.mul(self.id, other))
    }

    fn __rmul__(&self, other: Value) -> PyResult<Term> {
        self.builder.term(|f| f.mul(other, self.id))
    }

    fn __truediv__(&self, other: Value) -> PyResult<Term> {
        self.builder.term(|f| f.div(self.id, other))
    }

    fn __rtruediv__(&self, other: Value) -> PyResult<Term> {
        self.builder.term(|f| f.div(other, self.id))
    }

    fn __matmul__(&self, other: Term) -> PyResult<Term> {
        self.builder.term(|f| f.matmul(self.id, other.id))
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.builder.with(|f| f.shape(self.id)))
    }

    #[getter]
    fn is_integer(&self) -> bool {
        self.builder.with(|f| f.is_integer(self.id))
    }

    fn moments(&self, axes: Vec<usize>, correction: f64) -> PyResult<[Term; 2]> {
        self.builder.terms(|f| f.moments(self.id, &axes, correction).map(Into::into))
    }

    fn factorize(&self, kind: &str) -> PyResult<Vec<Term>> {
        let ids = self.builder.with(|f| f.factorize(named(kind)?, self.id)).or_raise()?;
        Ok(ids.into_iter().map(|id| Term { builder: self.builder.clone(), id }).collect())
    }

    fn max_pool(&self, axes: Vec<Axis>) -> PyResult<[Term; 2]> {
        self.builder.terms(|f| f.max_pool(self.id, &pooling(axes, false)).map(Into::into))
    }

    fn group_norm(&self, groups: usize, weight: Option<Term>, bias: Option<Term>, eps: f64) -> PyResult<[Term; 3]> {
        self.builder.terms(|f| f.group_norm(self.id, groups, id(weight), id(bias), eps))
    }

    fn group_norm_backward(&self, saved: [Term; 3], groups: usize, weight: Option<Term>) -> PyResult<[Term; 3]> {
        self.builder.terms(|f| f.group_norm_backward(self.id, saved.map(|term| term.id), groups, id(weight)))
    }

    fn normalize_backward(&self, saved: [Term; 3], weight: Option<Term>, axes: Vec<usize>, shared: Vec<usize>) -> PyResult<[Term; 3]> {
        self.builder.terms(|f| f.normalize_backward(self.id, saved.map(|term| term.id), id(weight), &axes, &shared))
    }
}
