//! The operators that have a formula without any framework.

use serde_json::{Map as Object, Value};

use super::{Builder, Formula, Gradient, Id, Output, Pooling, Windows};
use crate::{DType, Error, Result, bail, ensure};

#[derive(Debug, Clone, PartialEq)]
pub enum Builtin {
    /// Without `dim`, over all axes.
    PNorm {
        p: f64,
        dim: Option<Vec<i64>>,
        keepdim: bool,
    },
    /// A missing size keeps the input's.
    AdaptiveAvgPool2d {
        output_size: [Option<usize>; 2],
    },
    GroupNorm {
        num_groups: usize,
        eps: f64,
    },
}

/// Each operator's parameters, in the order of its Python signature.
const SIGNATURES: [(&str, &[&str]); 3] = [
    ("p_norm", &["x", "p", "dim", "keepdim"]),
    ("adaptive_avg_pool2d", &["x", "output_size"]),
    ("group_norm", &["x", "num_groups", "weight", "bias", "eps"]),
];

const ALIASES: [(&str, &str); 7] = [
    ("input", "x"),
    ("ord", "p"),
    ("porder", "p"),
    ("axis", "dim"),
    ("keep_dim", "keepdim"),
    ("epsilon", "eps"),
    ("groups", "num_groups"),
];

/// The name that the built-in operators use for a parameter.
pub fn canonical(name: &str) -> &str {
    ALIASES.iter().find(|alias| alias.0 == name).map_or(name, |alias| alias.1)
}

pub fn parameters(operator: &str) -> Result<&'static [&'static str]> {
    let known = SIGNATURES.iter().find(|row| row.0 == operator).map(|row| row.1);
    known.ok_or_else(|| {
        Error::Invalid(format!("unknown operator {operator:?}: use {}", SIGNATURES.map(|row| row.0).join(", ")))
    })
}

/// The name of the input that holds the random upstream gradient.
pub const UPSTREAM: &str = "upstream";

/// The name of the output that holds an input's gradient.
pub fn gradient_name(input: &str, all_ones: bool) -> String {
    format!("grad_{input}{}", if all_ones { "_ones" } else { "" })
}

struct Attributes<'a>(&'a str, &'a Object<String, Value>);

impl Attributes<'_> {
    fn read<T>(&self, name: &str, expected: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let value = self.1.iter().find(|(key, value)| canonical(key) == name && !value.is_null()).map(|entry| entry.1);
        let refuse = |value| Error::Invalid(format!("{}: {name} must be {expected}, not {value}", self.0));
        value.map(|value| convert(value).ok_or_else(|| refuse(value))).transpose()
    }

    fn require<T>(&self, name: &str, expected: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<T> {
        self.read(name, expected, convert)?.ok_or_else(|| Error::Invalid(format!("{}: {name} is missing", self.0)))
    }
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|number| !number.is_nan())
}

fn positive(value: &Value) -> Option<usize> {
    value.as_u64().filter(|&size| size > 0 && size < 1 << 31).map(|size| size as usize)
}

fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// A tensor argument: its name, dtype and shape.
pub type Argument<'a> = (&'a str, DType, &'a [usize]);

type Backward<'a> = Box<dyn Fn(Id) -> Result<Vec<(&'static str, Id)>> + 'a>;

impl Builtin {
    pub fn parse(operator: &str, attributes: &Object<String, Value>) -> Result<Self> {
        let known = parameters(operator)?;
        for (name, value) in attributes {
            let is_tensor = ["x", "weight", "bias"].contains(&canonical(name));
            ensure!(
                known.contains(&canonical(name)),
                "{operator} has no parameter {name:?}: it takes {}",
                known.join(", ")
            );
            ensure!(!is_tensor || value.is_null(), "{operator}: {name} must be a tensor, not {value}");
        }
        let attributes = Attributes(operator, attributes);
        Ok(match operator {
            "p_norm" => Self::PNorm {
                p: attributes.read("p", "a number", number)?.unwrap_or(2.0),
                dim: attributes
                    .read("dim", "an axis or a list of axes", |v| listed(v).iter().map(Value::as_i64).collect())?,
                keepdim: attributes.read("keepdim", "true or false", Value::as_bool)?.unwrap_or(false),
            },
            "adaptive_avg_pool2d" => {
                let side = |value: &Value| if value.is_null() { Some(None) } else { positive(value).map(Some) };
                let sides = |value: &Value| match listed(value) {
                    [both] => Some([side(both)?; 2]),
                    [height, width] => Some([side(height)?, side(width)?]),
                    _ => None,
                };
                Self::AdaptiveAvgPool2d {
                    output_size: attributes.require("output_size", "one or two positive sizes", sides)?,
                }
            }
            _ => Self::GroupNorm {
                num_groups: attributes.require("num_groups", "a positive integer", positive)?,
                eps: attributes.read("eps", "a number", number)?.unwrap_or(1e-5),
            },
        })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::PNorm { .. } => SIGNATURES[0].0,
            Self::AdaptiveAvgPool2d { .. } => SIGNATURES[1].0,
            Self::GroupNorm { .. } => SIGNATURES[2].0,
        }
    }

    /// The formula for these tensor arguments, in their order. With `grad` a last input holds the
    /// upstream gradient, and the outputs go on with each argument's gradient under it, and then with
    /// each argument's gradient under all ones.
    pub fn formula(&self, arguments: &[Argument], grad: bool) -> Result<Formula> {
        self.build(arguments, grad).map_err(|cause| cause.within(self.name()))
    }

    fn build(&self, arguments: &[Argument], grad: bool) -> Result<Formula> {
        let f = Builder::default();
        let mut tensors = Vec::new();
        for &(name, dtype, shape) in arguments {
            let takes_affine = matches!(self, Self::GroupNorm { .. }) && ["weight", "bias"].contains(&name);
            ensure!(canonical(name) == "x" || takes_affine, "there is no tensor parameter {name:?}");
            ensure!(dtype.is_float(), "{name} is {dtype}, not a float type");
            ensure!(tensors.iter().all(|(known, _)| *known != canonical(name)), "{name} is given twice");
            tensors.push((canonical(name), f.input(name, dtype, shape, false)?));
        }
        let Some(first) = tensors.iter().position(|tensor| tensor.0 == "x") else { bail!("the tensor x is missing") };
        let dtype = arguments[first].1;
        let (y, backward) = self.define(&f, &tensors, tensors[first].1)?;
        let mut outputs = vec![Output::new("output", y, dtype)];
        if grad {
            f.set_backward(true);
            let random = (f.input(UPSTREAM, dtype, &f.shape(y), false)?, Some(arguments.len()));
            for (node, upstream) in [random, (f.constant(1.0, &f.shape(y), false)?, None)] {
                let gradients = backward(node)?;
                for (input, &(name, dtype, _)) in arguments.iter().enumerate() {
                    let nodes = gradients.iter().filter(|gradient| gradient.0 == canonical(name));
                    outputs.extend(nodes.map(|&(_, node)| Output {
                        gradient: Some(Gradient { input, output: Some(0), upstream }),
                        ..Output::new(gradient_name(name, upstream.is_none()), node, dtype)
                    }));
                }
            }
        }
        drop(backward);
        f.finish(outputs)
    }

    fn define<'a>(&'a self, f: &'a Builder, tensors: &[(&str, Id)], x: Id) -> Result<(Id, Backward<'a>)> {
        let shape = f.shape(x);
        match self {
            Self::PNorm { p, dim, keepdim } => {
                let axes = axes_of(dim.as_deref(), shape.len())?;
                let has_identity = *p >= 0.0 && p.is_finite();
                ensure!(
                    has_identity || axes.iter().all(|&axis| shape[axis] > 0),
                    "p = {p} is undefined on an empty axis"
                );
                let norm = f.p_norm(x, *p, &axes)?;
                let left: Vec<usize> =
                    (0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]).collect();
                let y = if *keepdim { norm } else { f.reshape(norm, &left)? };
                let backward =
                    move |g| Ok(vec![("x", f.p_norm_backward(f.reshape(g, &f.shape(norm))?, x, norm, *p, &axes)?)]);
                Ok((y, Box::new(backward)))
            }
            Self::AdaptiveAvgPool2d { output_size } => {
                ensure!(matches!(shape.len(), 3 | 4), "x has shape {shape:?}, not 3 or 4 axes");
                let sides = &shape[shape.len() - 2..];
                ensure!(!sides.contains(&0), "x has shape {shape:?}: there is nothing to average");
                let windows =
                    sides.iter().zip(output_size).map(|(&size, count)| Windows::adaptive(size, count.unwrap_or(size)));
                let pooling = Pooling(windows.collect());
                let y = f.average_pool(x, &pooling, None)?;
                Ok((y, Box::new(move |g| Ok(vec![("x", f.average_pool_backward(g, &pooling, None)?)]))))
            }
            Self::GroupNorm { num_groups, eps } => {
                let [weight, bias] = ["weight", "bias"].map(|name| tensors.iter().find(|t| t.0 == name).map(|t| t.1));
                for (name, id) in tensors.iter().filter(|tensor| tensor.0 != "x") {
                    ensure!(
                        shape.get(1..2) == Some(&f.shape(*id)),
                        "{name} has shape {:?}, but x has {shape:?}",
                        f.shape(*id)
                    );
                }
                let [y, mean, rstd] = f.group_norm(x, *num_groups, weight, bias, *eps)?;
                let backward = move |g| {
                    let gradients = f.group_norm_backward(g, [x, mean, rstd], *num_groups, weight)?;
                    Ok(["x", "weight", "bias"].into_iter().zip(gradients).collect())
                };
                Ok((y, Box::new(backward)))
            }
        }
    }
}

fn axes_of(dim: Option<&[i64]>, rank: usize) -> Result<Vec<usize>> {
    let Some(dim) = dim.filter(|dim| !dim.is_empty()) else { return Ok((0..rank).collect()) };
    let (mut axes, bound) = (Vec::new(), rank.max(1) as i64);
    for &axis in dim {
        ensure!((-bound..bound).contains(&axis), "axis {axis} is out of range for {rank} axes");
        ensure!(!axes.contains(&(axis.rem_euclid(bound) as usize)), "axis {axis} is given twice");
        axes.push(axis.rem_euclid(bound) as usize);
    }
    axes.retain(|&axis| axis < rank);
    Ok(axes)
}
