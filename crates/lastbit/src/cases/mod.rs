//! Cases: calls without values, read one at a time from the formats in use.

mod entries;
mod expression;
mod keys;
pub mod npu;
pub mod opinfo;
pub mod paddle;
mod ranges;
pub mod workloads;

use std::fmt;
use std::io::{BufRead, Cursor, Read};
use std::path::{Path, PathBuf};

use lastbit_core::tensor::checked_count;
use lastbit_core::{DType, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::record::Real;
use crate::text::{self, in_file};
use crate::tree::Tree;
pub use entries::Entries;
pub use ranges::Range;

/// Values may nest this deep.
const DEEPEST: usize = 32;

const ALL_CASES: &str = "_all_case";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TensorSpec {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub range: Option<Range>,
    pub strides: Option<Vec<usize>>,
}

impl TensorSpec {
    /// The elements that its memory holds; the most that a count can be, if that overflows.
    pub fn extent(&self) -> usize {
        let count = checked_count(&self.shape).unwrap_or(usize::MAX);
        let reach = |strides: &Vec<usize>| {
            self.shape
                .iter()
                .zip(strides)
                .fold(1usize, |reach, (size, stride)| reach.saturating_add((size - 1).saturating_mul(*stride)))
        };
        self.strides
            .as_ref()
            .filter(|_| count > 0 && !self.shape.contains(&0))
            .map_or(count, |strides| reach(strides).max(count))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "kind", content = "value")]
pub enum Value {
    Tensor(TensorSpec),
    List(Vec<Value>),
    Tuple(Vec<Value>),
    Slice(Vec<Value>),
    None,
    Ellipsis,
    Bool(bool),
    Int(i64),
    Float(Real),
    Complex(Real, Real),
    Text(String),
    Dtype(String),
    Place(String),
}

impl Value {
    fn visit<'a>(&'a self, found: &mut Vec<&'a TensorSpec>) {
        match self {
            Self::Tensor(spec) => found.push(spec),
            Self::List(items) | Self::Tuple(items) | Self::Slice(items) => {
                items.iter().for_each(|item| item.visit(found))
            }
            _ => {}
        }
    }

    /// As an attribute of a built-in operator.
    pub fn json(&self) -> serde_json::Value {
        match self {
            Self::List(items) | Self::Tuple(items) => items.iter().map(Self::json).collect(),
            Self::None => serde_json::Value::Null,
            Self::Bool(flag) => (*flag).into(),
            Self::Int(whole) => (*whole).into(),
            Self::Float(Real(number)) if number.is_finite() => (*number).into(),
            Self::Float(Real(number)) => number.to_string().into(),
            Self::Text(text) => text.clone().into(),
            other => other.to_string().into(),
        }
    }
}

/// In the syntax of a Paddle config, which can say everything that a value can be.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joined = |items: &[Value]| items.iter().map(Value::to_string).collect::<Vec<_>>().join(",");
        match self {
            Self::Tensor(TensorSpec { dtype, shape, strides, .. }) => {
                let strides = strides.as_ref().map(|strides| format!(",is_contiguous=False,strides={strides:?}"));
                write!(f, "Tensor({shape:?},\"{dtype}\"{})", strides.unwrap_or_default())
            }
            Self::List(items) => write!(f, "list[{}]", joined(items)),
            Self::Tuple(items) => write!(f, "tuple({})", joined(items)),
            Self::Slice(items) => write!(f, "slice({})", joined(items)),
            Self::None => f.write_str("None"),
            Self::Ellipsis => f.write_str("Ellipsis"),
            Self::Bool(flag) => f.write_str(if *flag { "True" } else { "False" }),
            Self::Int(whole) => write!(f, "{whole}"),
            Self::Float(Real(number)) => {
                f.write_str(&format!("{number:?}").replace("inf", "math.inf").replace("NaN", "nan"))
            }
            Self::Complex(re, im) => write!(f, "complex({},{})", Self::Float(*re), Self::Float(*im)),
            Self::Text(text) => write!(f, "\"{text}\""),
            Self::Dtype(name) => write!(f, "Dtype({name})"),
            Self::Place(name) => write!(f, "Place({name})"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Argument {
    pub name: Option<String>,
    pub value: Value,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The Paddle function; other formats leave the function to the reference.
    pub api: Option<String>,
    pub arguments: Vec<Argument>,
}

impl Call {
    pub fn tensors(&self) -> Vec<&TensorSpec> {
        let mut found = Vec::new();
        self.arguments.iter().for_each(|argument| argument.value.visit(&mut found));
        found
    }

    pub fn bytes(&self) -> usize {
        let size = |spec: &TensorSpec| DType::parse(&spec.dtype).map_or(16, DType::size);
        self.tensors().into_iter().fold(0, |total, spec| total.saturating_add(spec.extent().saturating_mul(size(spec))))
    }

    /// A line of a case file that reads back as this call.
    pub fn line(&self) -> String {
        if self.api.is_some() { self.to_string() } else { npu::line(self) }
    }

    /// Short enough for a table.
    pub fn summary(&self) -> String {
        let argument = |argument: &Argument| {
            let value = match &argument.value {
                Value::Tensor(TensorSpec { dtype, shape, range, .. }) => {
                    let range = range.as_ref().map(|range| format!(" {range}"));
                    format!("{dtype}{shape:?}{}", range.unwrap_or_default())
                }
                other => other.to_string(),
            };
            argument.name.as_ref().map_or(value.clone(), |name| format!("{name}={value}"))
        };
        let whole = if self.api.is_some() {
            self.to_string()
        } else {
            self.arguments.iter().map(argument).collect::<Vec<_>>().join(", ")
        };
        if whole.chars().count() > 600 { format!("{whole:.600}...") } else { whole }
    }
}

/// Seeds depend on this text, so it must never change.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}(", self.api.as_deref().unwrap_or_default())?;
        for Argument { name, value } in &self.arguments {
            write!(f, "{}{value}, ", name.as_ref().map(|name| format!("{name}=")).unwrap_or_default())?;
        }
        f.write_str(")")
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Body {
    Call(Call),
    /// A KernelBench task, which makes its own inputs.
    #[default]
    Task,
    /// From PyTorch's database, which makes its inputs too.
    Sample(opinfo::Sample),
    /// Saved tensors, and these attributes.
    Saved(Call),
    /// From FlashInfer-Bench or SOL-ExecBench.
    Workload(Box<workloads::Workload>),
    /// With the line and the cause.
    Invalid(String),
}

impl Body {
    /// None if only Python knows its arguments.
    pub fn call(&self) -> Option<&Call> {
        match self {
            Self::Call(call) | Self::Saved(call) => Some(call),
            Self::Workload(workload) => Some(&workload.call),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub path: PathBuf,
    /// The line it is on; in a file of pretty-printed cases, which one it is.
    pub number: usize,
    /// Where it starts.
    pub line: usize,
    pub body: Body,
    /// What was ignored in reading it, and may be a mistake.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

impl Case {
    pub fn whole_file(path: &Path, body: Body) -> Self {
        Self { path: path.into(), number: 1, line: 1, body, warnings: Vec::new() }
    }

    /// The file and line, for a message.
    pub fn place(&self) -> String {
        match self.body {
            Body::Call(_) | Body::Workload(_) => format!("{}:{}", self.path.display(), self.line),
            Body::Sample(ref sample) => format!("{}, {}", opinfo::NAME, sample.call()),
            _ => self.path.display().to_string(),
        }
    }
}

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|extension| own.eq_ignore_ascii_case(extension)))
}

/// Whether a file begins with a JSON object that has these keys.
fn has_keys(path: &Path, keys: &[&str]) -> bool {
    type Object = std::collections::HashMap<String, serde::de::IgnoredAny>;
    let first = |text| serde_json::Deserializer::from_reader(text).into_iter::<Object>().next()?.ok();
    let object = path.is_file().then(|| text::open(path).ok()).flatten().and_then(|text| first(text.take(16 << 20)));
    object.is_some_and(|object| keys.iter().all(|key| object.contains_key(*key)))
}

/// The Python file beside a case file. NPUKernelBench keeps more cases for `NAME.py` in `NAME_all_case.json`.
pub fn reference_beside(path: &Path) -> Option<PathBuf> {
    let stem = path.file_stem()?.to_str()?;
    let stems = [Some(stem), stem.strip_suffix(ALL_CASES)].into_iter().flatten();
    stems.map(|stem| path.with_file_name(format!("{stem}.py"))).find(|file| file.is_file())
}

/// The case files among some files and folders.
pub fn case_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let is_case_file = |path: &PathBuf| {
        let is_task = || {
            let has_cases = ["json", "jsonl"].iter().any(|extension| path.with_extension(extension).exists());
            !has_cases
                && text::read(path)
                    .is_ok_and(|source| source.contains("def get_inputs") && source.contains("class Model("))
        };
        let is_results = path.with_file_name("results.jsonl").exists() || path.with_file_name("analysis.md").exists();
        // Of FlashInfer-Bench and SOL-ExecBench only the workloads are cases, not solutions, traces or settings.
        let is_companion = || {
            has_extension(path, &["json", "jsonl"])
                && ([path, &path.with_file_name("definition.json")].iter().any(|own| workloads::is_definition(own))
                    || has_keys(path, &["definition"]))
                && workloads::definition_of(path).is_none()
        };
        let is_text = has_extension(path, &["json", "jsonl", "txt"]);
        !is_results && ((is_text && !is_companion()) || (has_extension(path, &["py"]) && is_task()))
    };
    let mut files = Vec::new();
    for path in paths {
        // Among several, a file that is missing is reported in its turn, and the others run.
        if paths.len() == 1 && !opinfo::is_named_by(path) {
            in_file(path, path.metadata())?;
        }
        if path.is_dir() {
            let found: Vec<PathBuf> = Tree::of(path)?.files.into_iter().filter(is_case_file).collect();
            ensure!(!found.is_empty(), "{}: the folder holds no case file", path.display());
            files.extend(found);
        } else if workloads::is_definition(path) {
            files.push(workloads::workloads_of(path)?);
        } else {
            files.push(path.clone());
        }
    }
    Ok(files)
}

/// The cases of a text, each with its number. A bad one comes as [`Body::Invalid`].
pub fn parse<'a>(path: &'a Path, reader: impl BufRead + 'a) -> impl Iterator<Item = Case> + 'a {
    Entries::new(reader).map(move |entry| {
        let mut warnings = Vec::new();
        let call = entry.text.and_then(|text| match text.starts_with(['{', '[']) {
            true => npu::parse_noting(&text, &mut warnings),
            false => paddle::parse(&text),
        });
        let body =
            call.map_or_else(|cause| Body::Invalid(format!("{}:{}: {cause}", path.display(), entry.line)), Body::Call);
        Case { path: path.into(), number: entry.number, line: entry.line, body, warnings }
    })
}

/// A task of NPUKernelBench makes one group of inputs for each case of the file beside it.
fn tasks_in(path: &Path) -> Result<usize> {
    let (source, cases) = (text::read(path)?, path.with_extension("json"));
    let has_groups = source.contains("def get_input_groups") && !source.contains("def get_inputs") && cases.is_file();
    Ok(if has_groups { Entries::new(text::open(&cases)?).count().max(1) } else { 1 })
}

pub fn read(path: &Path) -> Result<Box<dyn Iterator<Item = Case> + '_>> {
    if let Some(definition) = workloads::definition_of(path) {
        return Ok(Box::new(workloads::cases(path, &definition)?));
    }
    let mut reader = text::open(path)?;
    let mut start = Vec::new();
    in_file(path, reader.by_ref().take(16).read_to_end(&mut start))?;
    ensure!(
        !start.contains(&0),
        "{}: it is not a text file; `lastbit diff` and `lastbit judge` read tensors",
        path.display()
    );
    Ok(match has_extension(path, &["py"]) {
        true => Box::new((1..=tasks_in(path)?).map(|number| Case { number, ..Case::whole_file(path, Body::Task) })),
        false => Box::new(parse(path, Cursor::new(start).chain(reader))),
    })
}
