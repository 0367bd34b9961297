//! An operator as a small graph of primitive nodes. It states the mathematics and no rounding.

mod builder;
pub mod builtin;
mod codes;
mod factorization;
pub(crate) mod forms;
mod map;
mod migration;
mod movement;
pub(crate) mod names;
mod operators;
pub(crate) mod quantisers;
pub(crate) mod real;
pub(crate) mod schemes;
mod slices;
mod special;
mod tracing;
mod validate;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use builder::{Builder, Operand};
pub(crate) use factorization::Matrices;
pub use lastbit_linalg::Kind as Factorization;
pub use map::Map;
pub(crate) use map::{AS_REFERENCE, Accuracy, Curve, IN_DOUBT};
pub(crate) use migration::name_formats;
pub use operators::{Convolution, Pooling, Resampling, Windows};
pub use special::Special;
pub(crate) use tracing::Route;

use crate::tensor::layout::{Layout, Run};
use crate::{DType, Format, Result, Tensor, ensure};

/// A node's place in its formula. Arguments come before their users.
pub type Id = usize;

/// A constant that compares by its bits and survives JSON when it is not finite.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Number(pub f64);

impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Number {}

impl Hash for Number {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

impl From<Number> for String {
    fn from(number: Number) -> Self {
        format!("{:?}", number.0)
    }
}

impl TryFrom<String> for Number {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Number)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fold {
    Sum,
    Product,
    Max,
    Min,
}

impl Fold {
    /// The pointwise function that folds two terms, and its neutral element.
    pub(crate) fn step(self) -> (Map, f64) {
        match self {
            Fold::Sum => (Map::Add, 0.0),
            Fold::Product => (Map::Mul, 1.0),
            Fold::Max => (Map::Max, f64::NEG_INFINITY),
            Fold::Min => (Map::Min, f64::INFINITY),
        }
    }
}

/// A stretch of a spliced axis: from position `at` on, the positions `run` of argument `part`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Segment {
    pub(crate) at: usize,
    pub(crate) part: usize,
    pub(crate) run: Run,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    Input(usize),
    Constant(Number),
    /// Each element's own row-major index.
    Position,
    Map(Map),
    /// Reads the argument's row-major elements through a layout.
    View(Layout),
    /// Assembles an axis from fixed positions of its arguments: concatenation, padding, windows.
    Splice {
        axis: usize,
        segments: Arc<[Segment]>,
    },
    /// Keeps the axis, with size 1.
    Reduce {
        fold: Fold,
        axis: usize,
    },
    Scan {
        fold: Fold,
        axis: usize,
    },
    /// `[batch, m, k] x [batch, k, n]`. In a plan, the totals may start from a third argument.
    Contract,
    /// Of source and index.
    Gather {
        axis: usize,
    },
    /// Of base, index and updates; adds them or writes them.
    Scatter {
        axis: usize,
        add: bool,
    },
    /// The first positions along an axis in sorted order: argmax, top-k, argsort.
    Select {
        axis: usize,
        descending: bool,
    },
    /// Of `[batch, rows, columns, parts]`: all results as `[batch, elements, parts]`. Complex numbers have two parts.
    Factorize(Factorization),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Node {
    pub op: Op,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<Id>,
    pub shape: Vec<usize>,
    /// Holds integers or booleans, so it is never rounded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub integer: bool,
    /// Part of a backward pass, where a comparison of equal values may go either way.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub backward: bool,
}

impl Node {
    /// Whether its elements can be computed one by one, as they are read.
    pub(crate) fn is_fused(&self) -> bool {
        matches!(self.op, Op::Map(_) | Op::View(_) | Op::Splice { .. } | Op::Gather { .. })
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The sizes before, along and after an axis.
    pub(crate) fn around(&self, axis: usize) -> (usize, usize, usize) {
        (self.shape[..axis].iter().product(), self.shape[axis], self.shape[axis + 1..].iter().product())
    }

    pub(crate) fn constant(&self) -> Option<f64> {
        if let Op::Constant(Number(value)) = self.op { Some(value) } else { None }
    }

    pub(crate) fn is_sum(&self) -> bool {
        use Fold::Sum;
        matches!(
            self.op,
            Op::Reduce { fold: Sum, .. } | Op::Scan { fold: Sum, .. } | Op::Scatter { add: true, .. } | Op::Contract
        )
    }

    pub(crate) fn map(&self) -> Option<Map> {
        if let Op::Map(map) = self.op { Some(map) } else { None }
    }

    /// Whether a kernel has to round this node's result.
    pub(crate) fn rounds(&self) -> bool {
        !self.integer
            && match self.op {
                Op::Map(map) => map.accuracy() != Accuracy::Exact,
                Op::Reduce { fold: Fold::Product, .. } | Op::Scan { fold: Fold::Product, .. } => true,
                Op::Factorize(kind) => kind != Factorization::Permutation,
                _ => self.is_sum(),
            }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Input {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// A weight or constant that an implementation may hold a copy of, so reruns keep its values.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fixed: bool,
}

/// An output of indices that is right wherever it points at an equal key.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub keys: Id,
    /// Shaped like the keys, except along `axis`.
    pub indices: Id,
    pub axis: usize,
    /// No index may come twice along the axis.
    pub distinct: bool,
}

/// Says that an output is the gradient of `input`, for the one forward `output`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Gradient {
    pub input: usize,
    pub output: Option<usize>,
    /// The input that holds the upstream gradient; without one it is all ones.
    pub upstream: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub name: String,
    pub node: Id,
    pub dtype: DType,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub choice: Option<Choice>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gradient: Option<Gradient>,
}

impl Output {
    pub fn new(name: impl Into<String>, node: Id, dtype: DType) -> Self {
        Self { name: name.into(), node, dtype, choice: None, gradient: None }
    }
}

/// The call of the reference that a node came from.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Origin {
    /// The operator's name, such as "clamp". The nodes of one call share the allocation.
    pub call: Option<Arc<str>>,
    /// The reference's line that made the call, as "file.py:42".
    pub source: Option<Arc<str>>,
    /// The reference's own names for the numbers that it gave the call, such as `self.scaling`.
    pub names: Vec<(f64, Arc<str>)>,
    /// The format of the call's result, where the reference is known to have one.
    pub format: Option<Format>,
    /// The narrowest format that the reference casts the node to.
    pub cast: Option<Format>,
    /// A selection whose elements may come in any order.
    pub any_order: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Formula {
    pub(crate) inputs: Vec<Input>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<Output>,
    /// Names that a person recognises, such as "mean".
    #[serde(default)]
    pub(crate) labels: std::collections::BTreeMap<Id, String>,
    /// The narrowest format that the reference itself casts to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) narrowest_cast: Option<Format>,
    /// The selections that may give equal keys in any order. Only a budget asks, so plans do not keep it.
    #[serde(skip)]
    pub(crate) unordered: Vec<Id>,
    /// The first node of a backward pass. Plans do not keep this either.
    #[serde(skip)]
    pub(crate) backward_start: Option<Id>,
    /// Some inputs take their values from each run's outputs.
    #[serde(skip)]
    pub(crate) follows_runs: bool,
    /// For each node. Nor do plans keep these.
    #[serde(skip)]
    pub(crate) origins: Vec<Origin>,
}

impl Formula {
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    pub fn output_shape(&self, output: usize) -> &[usize] {
        &self.nodes[self.outputs[output].node].shape
    }

    /// The narrowest float format of 16 bits or more among inputs, outputs and casts.
    pub fn storage(&self) -> Format {
        let filled = self.inputs.iter().filter(|input| !input.shape.contains(&0));
        let dtypes = filled.map(|input| input.dtype).chain(self.outputs.iter().map(|output| output.dtype));
        let formats = dtypes.filter_map(DType::format).chain(self.narrowest_cast);
        formats.filter(|format| *format >= Format::BFloat16).min().unwrap_or(Format::Float32)
    }

    /// The distinct numbers that it has.
    pub fn constants(&self) -> Vec<f64> {
        let mut all: Vec<f64> = self.nodes.iter().filter_map(Node::constant).filter(|own| own.is_finite()).collect();
        all.sort_by(f64::total_cmp);
        all.dedup();
        all
    }

    pub(crate) fn origin(&self, id: Id) -> &Origin {
        static UNKNOWN: Origin =
            Origin { call: None, source: None, names: Vec::new(), format: None, cast: None, any_order: false };
        self.origins.get(id).unwrap_or(&UNKNOWN)
    }

    pub fn check_inputs(&self, tensors: &[Tensor]) -> Result<()> {
        ensure!(tensors.len() == self.inputs.len(), "got {} inputs, not {}", tensors.len(), self.inputs.len());
        for (tensor, input) in tensors.iter().zip(&self.inputs) {
            ensure!(
                tensor.shape() == input.shape,
                "{} has shape {:?}, not {:?}",
                input.name,
                tensor.shape(),
                input.shape
            );
        }
        Ok(())
    }

    /// The first output that has the wrong shape or dtype, and how.
    pub(crate) fn mismatch(&self, outputs: &[Tensor]) -> Option<(&str, String)> {
        if outputs.len() != self.outputs.len() {
            return Some(("output", format!("it gave {} tensors, not {}", outputs.len(), self.outputs.len())));
        }
        self.outputs.iter().zip(outputs).find_map(|(expected, actual)| {
            let (name, shape) = (&expected.name[..], &self.nodes[expected.node].shape);
            if actual.shape() != shape {
                return Some((name, format!("{name} has shape {:?}, not {shape:?}", actual.shape())));
            }
            (actual.dtype() != expected.dtype)
                .then(|| (name, format!("{name} has dtype {}, not {}", actual.dtype(), expected.dtype)))
        })
    }

    /// The same formula for inputs of other dtypes; outputs follow the inputs that shared their dtype.
    pub fn retyped(&self, tensors: &[Tensor]) -> Self {
        let mut formula = self.clone();
        for output in &mut formula.outputs {
            let like = self.inputs.iter().zip(tensors).find(|(input, _)| input.dtype == output.dtype);
            output.dtype = like.map_or(output.dtype, |(_, tensor)| tensor.dtype());
        }
        formula.inputs.iter_mut().zip(tensors).for_each(|(input, tensor)| input.dtype = tensor.dtype());
        formula
    }

    /// The formula with only some of its outputs.
    pub fn keeping(&self, kept: &[usize]) -> Self {
        let renumbered =
            |gradient: Gradient| Gradient { output: kept.iter().position(|&k| Some(k) == gradient.output), ..gradient };
        let output =
            |&nth: &usize| Output { gradient: self.outputs[nth].gradient.map(renumbered), ..self.outputs[nth].clone() };
        Self { outputs: kept.iter().map(output).collect(), ..self.clone() }
    }

    /// The inputs that an output may be the gradient of. Where the reference itself runs a backward pass and
    /// returns the result, only the shape tells.
    pub(crate) fn differentiated_by(&self, output: usize) -> Vec<usize> {
        let Output { node, dtype, gradient, .. } = self.outputs[output];
        let is_returned = dtype.is_float()
            && self.backward_start.is_some_and(|start| node >= start)
            && self.outputs.iter().all(|output| output.gradient.is_none());
        let fits = |input: &Input| is_returned && input.dtype.is_float() && input.shape == self.nodes[node].shape;
        let is_named = |nth: usize| gradient.is_some_and(|gradient| gradient.input == nth);
        (0..self.inputs.len()).filter(|&nth| is_named(nth) || fits(&self.inputs[nth])).collect()
    }

    /// The outputs, and what their choices are judged by.
    fn all_roots(&self) -> Vec<Id> {
        let choices = self.outputs.iter().filter_map(|output| output.choice).flat_map(|c| [c.keys, c.indices]);
        self.outputs.iter().map(|output| output.node).chain(choices).collect()
    }

    /// Whether an output is a gradient under all ones, and the same gradient under a random upstream is an output too.
    /// The former may well cancel, and its equal values round alike.
    pub(crate) fn is_gradient_under_ones(&self, output: usize) -> bool {
        let mut gradients = self.outputs.iter().filter_map(|output| output.gradient);
        let own = self.outputs[output].gradient.filter(|own| own.upstream.is_none());
        own.is_some_and(|own| gradients.any(|other| other.input == own.input && other.upstream.is_some()))
    }

    /// Which nodes the roots depend on.
    pub(crate) fn needed(&self, roots: &[Id]) -> Vec<bool> {
        let mut needed = vec![false; self.nodes.len()];
        roots.iter().for_each(|&root| needed[root] = true);
        for id in (0..self.nodes.len()).rev() {
            if needed[id] {
                self.nodes[id].args.iter().for_each(|&arg| needed[arg] = true);
            }
        }
        needed
    }

    /// The nodes that the roots depend on, in order.
    pub(crate) fn ancestry(&self, roots: &[Id]) -> impl Iterator<Item = (Id, &Node)> + use<'_> {
        let needed = self.needed(roots);
        self.nodes.iter().enumerate().filter(move |(id, _)| needed[*id])
    }

    /// The node behind any number of views.
    pub(crate) fn behind_views(&self, mut id: Id) -> Id {
        while let Op::View(_) = self.nodes[id].op {
            id = self.nodes[id].args[0];
        }
        id
    }

    /// The comparison or the selection that a kernel's choice stands for, or else the node itself.
    pub(crate) fn behind_choice(&self, id: Id) -> Id {
        if self.nodes[id].op == Op::Map(Map::Chosen) { self.nodes[id].args[0] } else { id }
    }

    /// The node behind any number of reshapes.
    pub(crate) fn behind_reshapes(&self, mut id: Id) -> Id {
        while let Node { op: Op::View(layout), args, .. } = &self.nodes[id]
            && layout.is_identity()
            && self.nodes[args[0]].count() == self.nodes[id].count()
        {
            id = args[0];
        }
        id
    }

    /// The arguments of `id` if, reshapes aside, it applies `map`.
    pub(crate) fn args_of(&self, id: Id, map: Map) -> Option<&[Id]> {
        let node = &self.nodes[self.behind_reshapes(id)];
        (node.op == Op::Map(map)).then_some(&node.args)
    }

    /// A copy in which some nodes' users get `change` of them.
    pub(crate) fn changing(&self, ids: &[Id], change: impl Fn(&Builder, Id, Id) -> Result<Id>) -> Result<Formula> {
        let changed = |f: &Builder, id: Id, moved: &[Id]| {
            ids.contains(&id).then(|| change(f, id, f.copy(&self.nodes[id], moved)?)).transpose()
        };
        Ok(self.rewrite(changed)?.0)
    }

    /// A copy in which `replace` may give a node another definition. It is called in order with each
    /// node and the new ids of the earlier ones. Returns the new id of each node that was needed.
    pub(crate) fn rewrite(
        &self,
        mut replace: impl FnMut(&Builder, Id, &[Id]) -> Result<Option<Id>>,
    ) -> Result<(Formula, Vec<Id>)> {
        let builder = Builder::from(Formula {
            inputs: self.inputs.clone(),
            narrowest_cast: self.narrowest_cast,
            ..Formula::default()
        });
        let mut moved = vec![Id::MAX; self.nodes.len()];
        for (id, node) in self.ancestry(&self.all_roots()) {
            if self.backward_start.is_some_and(|start| id >= start) {
                builder.set_backward(true);
            }
            builder.set_backward(node.backward);
            builder.set_origin(Origin { cast: None, ..self.origin(id).clone() });
            moved[id] = match replace(&builder, id, &moved)? {
                Some(replacement) => builder.reshape(replacement, &node.shape)?,
                None => builder.copy(node, &moved)?,
            };
            if let Some(format) = self.origin(id).cast {
                builder.note_cast(moved[id], format);
            }
            if let Some(label) = self.labels.get(&id) {
                builder.label(moved[id], label);
            }
        }
        let outputs = self.outputs.iter().map(|output| Output {
            node: moved[output.node],
            choice: output.choice.map(|c| Choice { keys: moved[c.keys], indices: moved[c.indices], ..c }),
            ..output.clone()
        });
        let unordered = self.unordered.iter().filter_map(|&id| moved.get(id).copied()).collect();
        Ok((Formula { unordered, ..builder.finish(outputs.collect())? }, moved))
    }
}
