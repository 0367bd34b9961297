//! The definitions and workloads of FlashInfer-Bench and SOL-ExecBench.
//!
//! A definition has an operator's axes, tensors and reference. Each line of a workload file gives sizes and inputs.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use lastbit_core::{DType, Error, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Argument, Body, Call, Case, DEEPEST, Entries, TensorSpec, Value, expression, has_extension};
use crate::record::Real;
use crate::text::{self, in_file};

/// The longest definition, in bytes.
const LONGEST: u64 = 1 << 20;
const MAX_AXES: usize = 32;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Axis {
    Const { value: usize },
    Var {},
    Expr { expression: String },
}

#[derive(Deserialize)]
struct Declared {
    /// The names of its axes. A Python number has none.
    shape: Option<Vec<String>>,
    dtype: String,
}

#[derive(Deserialize)]
pub struct Definition {
    axes: IndexMap<String, Axis>,
    inputs: IndexMap<String, Declared>,
    outputs: IndexMap<String, Declared>,
    /// Python source with a function `run`.
    pub reference: String,
    custom_inputs_entrypoint: Option<String>,
}

/// Where an input's values come from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Origin {
    Random {},
    Scalar { value: serde_json::Value },
    Safetensors { path: PathBuf, tensor_key: String },
    Custom {},
}

#[derive(Deserialize)]
struct Line {
    axes: IndexMap<String, usize>,
    inputs: IndexMap<String, Origin>,
}

/// A line of a workload file, joined with its definition.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    pub call: Call,
    pub origins: IndexMap<String, Origin>,
    /// The reference's function that makes the custom inputs.
    maker: Option<String>,
    sizes: IndexMap<String, usize>,
    /// The axes that the definition fixes, and so a hunt must not change.
    constants: Vec<String>,
    /// The names of each tensor's axes.
    shapes: IndexMap<String, Vec<String>>,
    /// Each output's dtype and the names of its axes.
    outputs: Vec<(String, Vec<String>)>,
}

/// The size of each axis that is known so far, and whether it is the same in every workload.
type Sizes = IndexMap<String, (usize, bool)>;

fn scalar(name: &str, dtype: &str, origin: Option<&Origin>) -> Result<Value> {
    let Some(Origin::Scalar { value }) = origin else {
        return Ok(match DType::parse(dtype)? {
            DType::Bool => Value::Bool(true),
            dtype if dtype.is_float() => Value::Float(Real(0.5)),
            _ => Value::Int(1),
        });
    };
    let number = value.as_i64().map(Value::Int).or(value.as_f64().map(|number| Value::Float(Real(number))));
    number.or(value.as_bool().map(Value::Bool)).ok_or(Error::Invalid(format!("the value of {name} is no number")))
}

impl Definition {
    pub fn parse(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|cause| Error::Invalid(format!("not a definition: {cause}")))
    }

    pub fn read(path: &Path) -> Result<Self> {
        in_file(path, Self::parse(&text::read_up_to(path, LONGEST)?))
    }

    fn size(&self, name: &str, line: &Line, known: &mut Sizes, depth: usize) -> Result<(usize, bool)> {
        if let Some(size) = known.get(name) {
            return Ok(*size);
        }
        ensure!(depth < DEEPEST, "it depends on itself, or on a chain of more than {DEEPEST} others");
        let size = match (self.axes.get(name), line.axes.get(name)) {
            (Some(Axis::Const { value }), _) => (*value, true),
            (Some(Axis::Var {}), Some(size)) => (*size, false),
            (Some(Axis::Var {}), None) => bail!("the workload gives no size for {name}"),
            (Some(Axis::Expr { expression }), _) => {
                let mut is_constant = true;
                let mut size_of = |other: &str| {
                    self.size(other, line, known, depth + 1).inspect(|own| is_constant &= own.1).map(|own| own.0)
                };
                (expression::size(expression, &mut size_of)?, is_constant)
            }
            (None, _) => (name.parse().map_err(|_| Error::Invalid(format!("there is no axis {name}")))?, true),
        };
        known.insert(name.into(), size);
        Ok(size)
    }

    pub fn workload(&self, text: &str) -> Result<Workload> {
        let refuse = |cause: serde_json::Error| Error::Invalid(format!("not a workload: {cause}"));
        let json: serde_json::Value = serde_json::from_str(text).map_err(refuse)?;
        // FlashInfer-Bench wraps it in a trace.
        let line = Line::deserialize(json.get("workload").unwrap_or(&json)).map_err(refuse)?;
        if let Some(name) = line.inputs.keys().find(|name| !self.inputs.contains_key(*name)) {
            bail!("the definition has no input {name}");
        }
        let (mut sizes, declared) = (Sizes::new(), self.inputs.values().chain(self.outputs.values()));
        for axis in self.axes.keys().chain(declared.flat_map(|own| own.shape.iter().flatten())) {
            self.size(axis, &line, &mut sizes, 0).map_err(|cause| Error::Invalid(format!("axis {axis}: {cause}")))?;
        }
        let (mut call, mut shapes) = (Call::default(), IndexMap::new());
        for (name, Declared { shape, dtype }) in &self.inputs {
            let origin = line.inputs.get(name);
            let lacks_maker = origin == Some(&Origin::Custom {}) && self.custom_inputs_entrypoint.is_none();
            ensure!(!lacks_maker, "{name} is custom, but the definition has no custom_inputs_entrypoint");
            let value = match shape.as_ref().filter(|_| !matches!(origin, Some(Origin::Scalar { .. }))) {
                None => scalar(name, dtype, origin)?,
                Some(axes) => {
                    ensure!(axes.len() <= MAX_AXES, "{name} has more than {MAX_AXES} axes");
                    shapes.insert(name.clone(), axes.clone());
                    let shape = axes.iter().map(|axis| sizes[axis].0).collect();
                    Value::Tensor(TensorSpec { dtype: dtype.clone(), shape, ..TensorSpec::default() })
                }
            };
            call.arguments.push(Argument { name: Some(name.clone()), value });
        }
        let outputs = self.outputs.values().map(|own| (own.dtype.clone(), own.shape.clone().unwrap_or_default()));
        Ok(Workload {
            call,
            origins: line.inputs,
            maker: self.custom_inputs_entrypoint.clone(),
            constants: sizes.iter().filter(|(_, own)| own.1).map(|(name, _)| name.clone()).collect(),
            sizes: sizes.into_iter().map(|(name, own)| (name, own.0)).collect(),
            shapes,
            outputs: outputs.collect(),
        })
    }
}

/// The file in the same place of a sibling tree, as `definitions/gemm/a.json` is for `workloads/gemm/a.jsonl`.
fn in_sibling_tree(path: &Path, ours: &str, theirs: &str, extension: &str) -> Option<PathBuf> {
    let whole = std::path::absolute(path).ok()?;
    let path = if path.ancestors().any(|folder| folder.ends_with(ours)) { path } else { &whole };
    let tree = path.ancestors().skip(1).find(|folder| folder.ends_with(ours))?;
    Some(tree.with_file_name(theirs).join(path.strip_prefix(tree).ok()?).with_extension(extension))
}

/// The file of a workload file's definition. None for any other file.
pub fn definition_of(path: &Path) -> Option<PathBuf> {
    let beside = Some(path.with_file_name("definition.json"))
        .filter(|beside| beside.is_file() && (path.ends_with("workload.jsonl") || super::has_keys(path, &["axes"])));
    let places = [in_sibling_tree(path, "workloads", "definitions", "json"), beside];
    places.into_iter().flatten().find(|place| has_extension(path, &["jsonl"]) && place.is_file())
}

pub fn is_definition(path: &Path) -> bool {
    has_extension(path, &["json"]) && super::has_keys(path, &["axes", "reference"])
}

/// The workload file of a definition.
pub fn workloads_of(definition: &Path) -> Result<PathBuf> {
    let beside = Some(definition.with_file_name("workload.jsonl")).filter(|_| definition.ends_with("definition.json"));
    let places = [beside, in_sibling_tree(definition, "definitions", "workloads", "jsonl")];
    let advice = "put workload.jsonl beside definition.json, or workloads/NAME.jsonl beside definitions/NAME.json";
    let missing = || Error::Invalid(format!("{}: it has no workloads: {advice}", definition.display()));
    places.into_iter().flatten().find(|place| place.is_file()).ok_or_else(missing)
}

pub(super) fn cases<'a>(path: &'a Path, definition: &Path) -> Result<impl Iterator<Item = Case> + use<'a>> {
    let definition = Definition::read(definition)?;
    Ok(Entries::new(text::open(path)?).map(move |entry| {
        let body = match entry.text.and_then(|text| definition.workload(&text)) {
            Ok(workload) => Body::Workload(Box::new(workload)),
            Err(cause) => Body::Invalid(format!("{}:{}: {cause}", path.display(), entry.line)),
        };
        Case { number: entry.number, line: entry.line, ..Case::whole_file(path, body) }
    }))
}
