//! One case under one draw, from its inputs to its record. This is what a worker does.

mod audit;
mod case_folder;
mod explain;
mod hunt;
mod inputs;
mod judge;
mod saved;
mod shrink;

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use lastbit_core::verdict::Problem;
use lastbit_core::{DType, Result, Tensor};
use serde::{Deserialize, Serialize};

pub use case_folder::folder_name;

use crate::call::{Kernel, Signature};
use crate::cases::{Body, Call, Case, Value};
use crate::files::Hints;
use crate::implementations::{Named, Spec};
use crate::record::{Outcomes, Record, SCHEMA, Status, Versions};
use crate::rules::Rule;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Mode {
    #[default]
    Check,
    Explain {
        emit: Option<String>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        borrow: bool,
    },
    Audit {
        seeds: usize,
    },
}

/// What decides the results, and so is the same throughout a run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub mode: Mode,
    pub op: Option<String>,
    pub grad: bool,
    pub strict: bool,
    pub precision: Option<String>,
    /// The rule that was named, and how.
    pub rule: Option<(String, Rule)>,
    pub hints: Hints,
    /// How many other calls are tried on each case.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hunt: Option<usize>,
    /// What those calls may differ in; empty for everything.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vary: Vec<String>,
    /// The dtype that models and float inputs are converted to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cast: Option<String>,
    /// A result may have another dtype than the reference's. Left out when off, as in the fingerprints of older runs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub any_dtype: bool,
    /// The file of the reference's weights, and what their names begin with there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights: Option<(PathBuf, String)>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: String,
    pub case: Case,
    /// What the record calls the case's file.
    pub source: String,
    /// Without one, tensors are normal unless the case gives their range.
    pub draw: Option<String>,
    pub seed: u64,
    /// The file or folder with the tensors of a JSON case, which are then not drawn.
    pub saved_inputs: Option<PathBuf>,
    pub reference: Option<PathBuf>,
    pub implementations: Vec<Named>,
    pub settings: Settings,
    /// The results folder.
    pub out: PathBuf,
    pub save: bool,
    /// Whether a case that needs a look gets a folder of its own: without a failing verdict, and with one.
    pub wants_case_folder: [bool; 2],
    pub memory_limit: usize,
    /// Implementations that an earlier attempt at this job lost.
    pub lost: IndexMap<String, Outcomes>,
    /// Implementations that died on a rerun, and so get none.
    pub once: Vec<String>,
}

/// What a worker tells its supervisor.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Event {
    Ready,
    /// Code under test starts; without a name, the reference. Loading it may take long.
    Running {
        name: Option<String>,
        rerun: bool,
        loading: bool,
    },
    /// It runs on this call, which a hunt has made.
    Trying(String),
    /// The running code raised this error.
    Raised(String),
    /// It imported these files of the user's, which have these digests.
    Imported(Versions),
    Returned,
    /// The record as it stands, in case what follows kills the worker.
    Provisional(Box<Record>),
    Done(Box<Record>),
    /// The case's files could not be written, so it has no record.
    Failed(String),
    /// The job went to another machine, and starts over.
    Restarted,
}

/// The frameworks of a Python process.
pub trait Host {
    /// `tensors` are those of the call, in order. Fails if the reference refuses them.
    fn prepare(&self, job: &Job, call: &Call, tensors: &[Tensor]) -> Result<Box<dyn Prepared>>;

    fn versions(&self) -> Versions;

    /// Code of this file is about to run, and is to see its own imports.
    fn enter(&self, file: Option<&Path>);

    /// It has returned. Reopens the standard streams, and names the user's files that it imported.
    fn leave(&self) -> Vec<String>;
}

pub trait Prepared {
    /// Or why the reference refuses the call.
    fn problem(&self) -> Result<(Problem<'static>, Signature)>;

    /// The same problem, where the reference breaks the near ties of a router in other ways.
    fn alternatives(&self) -> Result<Vec<Problem<'static>>>;

    /// Of a Paddle line whose truth is Paddle's own float64 run: why it has no other reference.
    fn missing_reference(&self) -> Option<String>;

    /// With the device that it runs on.
    fn implementation(&self, spec: &Spec) -> Result<(Box<dyn Kernel>, String)>;

    /// Whether it is PyTorch's side of a Paddle line, and takes several of PyTorch's operators.
    fn is_composed(&self, spec: &Spec) -> Result<bool>;

    /// The inputs to try an implementation on when the reference refuses them.
    fn inputs(&self) -> Vec<Tensor>;

    /// The worst outcomes on calls like the case's own, on which the implementation got `example`.
    fn hunt(&self, spec: &Spec, example: &Outcomes, tries: usize, announce: Announce) -> Result<Outcomes>;
}

/// Is told of each call that a hunt is about to try.
pub type Announce = std::rc::Rc<dyn Fn(Option<String>)>;

pub struct Context<'a> {
    pub host: Option<&'a dyn Host>,
    pub tell: std::rc::Rc<dyn Fn(Event)>,
}

impl Job {
    pub fn needs_python(&self) -> bool {
        self.settings.op.is_none()
            || self.settings.hunt.is_some()
            || self.implementations.iter().any(|named| named.spec.needs_python())
    }

    /// Whether its inputs and outputs come from files.
    fn is_saved(&self) -> bool {
        self.saved_inputs.is_some() || matches!(self.case.body, Body::Saved(_))
    }

    fn rule(&self) -> Rule {
        // NPUKernelBench's tasks have groups of inputs, and keep their own rule.
        let is_kernelbench = || {
            self.case.body == Body::Task
                && crate::text::read(&self.case.path).is_ok_and(|source| source.contains("def get_inputs"))
        };
        match &self.settings.rule {
            Some((_, rule)) => rule.clone(),
            None if is_kernelbench() => Rule::parse("kernelbench").unwrap_or_default(),
            None => Rule::default(),
        }
    }

    pub fn draw_name(&self) -> &str {
        self.draw.as_deref().unwrap_or(match self.case.body {
            Body::Task => "task",
            Body::Sample(_) => "sample",
            _ if self.is_saved() => "saved",
            _ => "normal",
        })
    }

    /// The call in words, without a range that the draw overrides.
    fn describe(&self, call: &Call) -> String {
        let mut call = call.clone();
        let first_float = call.arguments.iter_mut().find_map(|argument| match &mut argument.value {
            Value::Tensor(spec) if DType::parse(&spec.dtype).is_ok_and(DType::is_float) => Some(spec),
            _ => None,
        });
        if let Some(spec) = first_float.filter(|_| self.draw.is_some()) {
            spec.range = None;
        }
        call.summary()
    }

    /// A record without results.
    fn blank(&self) -> Record {
        let call = if let Some(call) = self.case.body.call() { call } else { &Call::default() };
        let first = call.tensors().first().map(|spec| (spec.shape.clone(), spec.dtype.clone())).unwrap_or_default();
        let (dtype, described) = match &self.case.body {
            Body::Sample(sample) => (sample.dtype.into(), sample.call()),
            _ => (first.1, self.describe(call)),
        };
        Record {
            schema: SCHEMA,
            id: self.id.clone(),
            source: self.source.clone(),
            case_idx: self.case.number,
            draw: self.draw_name().into(),
            seed: self.seed,
            shape: first.0,
            dtype,
            call: described,
            ..Record::default()
        }
    }

    /// A record in which every implementation has one status.
    pub fn abandoned(&self, status: Status, reason: &str) -> Record {
        let outcomes =
            |name: &String| self.lost.get(name).cloned().unwrap_or_else(|| Outcomes::without_verdict(status, reason));
        Record {
            impls: self.implementations.iter().map(|named| (named.name.clone(), outcomes(&named.name))).collect(),
            ..self.blank()
        }
    }

    fn invalid(&self, message: String) -> Record {
        Record { invalid: Some(message.clone()), ..self.abandoned(Status::Skipped, &message) }
    }

    /// The record of a case that need not or must not start, and so costs no allocation.
    pub fn refusal(&self) -> Option<Record> {
        match (&self.case.body, self.case.body.call()) {
            (Body::Invalid(message), _) => Some(self.invalid(message.clone())),
            (Body::Call(_) | Body::Workload(_), Some(call)) => {
                let unknown = call.tensors().into_iter().find(|spec| DType::parse(&spec.dtype).is_err());
                let refusal =
                    unknown.map(|spec| self.invalid(format!("{}: unknown dtype {:?}", self.case.place(), spec.dtype)));
                refusal.or_else(|| self.too_big(call.bytes()))
            }
            _ => None,
        }
    }

    fn too_big(&self, bytes: usize) -> Option<Record> {
        let size = |bytes: usize| indicatif::BinaryBytes(bytes as u64);
        let reason = || {
            format!(
                "its tensors take {} ({bytes} bytes), over the memory limit of {}",
                size(bytes),
                size(self.memory_limit)
            )
        };
        (bytes > self.memory_limit).then(|| self.abandoned(Status::Skipped, &reason()))
    }

    pub fn is_answered_by(&self, record: &Record) -> bool {
        record.id == self.id && self.implementations.iter().all(|named| record.impls.contains_key(&named.name))
    }

    /// Fails if the case's files cannot be written. It then has no record, so that `--resume` runs it again.
    pub fn run(&self, context: &Context) -> Result<Record> {
        let mut record = match (self.refusal(), &self.settings.mode) {
            (Some(record), _) => record,
            (None, &Mode::Audit { seeds }) => audit::audit(self, context, seeds).unwrap_or_else(|record| *record),
            (None, _) => match judge::Session::open(self, context) {
                Ok(session) => self.finish(context, session)?,
                Err(record) => *record,
            },
        };
        record.run.versions.extend(context.host.map(Host::versions).unwrap_or_default());
        record.run.threads = rayon::current_num_threads();
        Ok(record)
    }

    fn finish(&self, context: &Context, mut session: judge::Session) -> Result<Record> {
        let mut record = session.judge();
        if let Mode::Explain { emit, borrow } = &self.settings.mode {
            explain::explain(&mut session, &mut record, emit.as_deref(), *borrow)?;
        }
        if let Some(tries) = self.settings.hunt {
            hunt::hunt(&session, context, &mut record, tries);
        }
        session.withhold_passes(&mut record);
        case_folder::write(session, context, &mut record).map(|()| record)
    }
}
