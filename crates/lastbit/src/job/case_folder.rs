//! `cases/<id>/`: the analysis, tensors and reproducer of a case that needs a look.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use lastbit_core::numbers::random::Key;
use lastbit_core::{Result, Tensor};

use super::inputs::{ATTRIBUTES, SEED};
use super::judge::Session;
use super::{Context, Event, Job, Mode, hunt, shrink};
use crate::cases::{Body, Call, Value};
use crate::files::safetensors;
use crate::implementations::Named;
use crate::owned;
use crate::record::Record;
use crate::text::in_file;

/// Without `--save`, larger tensors are left to the reproducer, which draws them again.
const MAX_SAVED: usize = 16 << 20;

/// A name from a user's file as one harmless, distinct part of a path.
pub fn folder_name(name: &str) -> String {
    let safe = |c: char| if c.is_alphanumeric() || "-_.,()+~ ".contains(c) { c } else { '_' };
    let cleaned: String = name
        .trim_start_matches('.')
        .chars()
        .map(safe)
        .scan(0, |len, c| {
            (*len < 180).then(|| {
                *len += c.len_utf8();
                c
            })
        })
        .collect();
    if cleaned == name && !name.is_empty() {
        cleaned
    } else {
        format!("{cleaned}-{:08x}", Key::new(0).named(name).bits(0) as u32)
    }
}

impl Job {
    pub(super) fn folder(&self) -> Result<PathBuf> {
        let folder = self.out.join("cases").join(folder_name(&self.id));
        in_file(&folder, std::fs::create_dir_all(&folder)).map(|()| folder)
    }

    /// The options that make `lastbit check` judge a case as this job does.
    fn options(&self) -> Vec<String> {
        let settings = &self.settings;
        let valued = [
            ("--op", settings.op.clone()),
            (
                "--reference",
                self.reference
                    .as_ref()
                    .filter(|path| **path != self.case.path && !matches!(self.case.body, Body::Workload(_)))
                    .map(|path| path.display().to_string()),
            ),
            ("--hunt", settings.hunt.map(|tries| tries.to_string())),
            ("--vary", Some(settings.vary.join(",")).filter(|kinds| !kinds.is_empty())),
            ("--cast", settings.cast.clone()),
            ("--draw", self.draw.clone()),
            ("--seed", (self.seed != 0).then(|| self.seed.to_string())),
            ("--precision", settings.precision.clone()),
            ("--weights", settings.weights.as_ref().map(|weights| weights.0.display().to_string())),
            ("--weights-prefix", settings.weights.clone().map(|weights| weights.1).filter(|text| !text.is_empty())),
            ("--rule", settings.rule.as_ref().map(|rule| rule.0.clone())),
        ];
        let implementations = self.implementations.iter().map(|named| {
            (
                "--impl",
                Some(
                    [named.name.clone(), named.spec.text()]
                        .into_iter()
                        .find(|short| Named::parse(short).is_ok_and(|parsed| parsed == *named))
                        .unwrap_or_else(|| format!("{}={}", named.name, named.spec.text())),
                ),
            )
        });
        let valued = valued
            .into_iter()
            .chain(implementations)
            .filter_map(|(flag, value)| Some([flag.to_string(), value?]))
            .flatten();
        valued
            .chain(
                [("--grad", settings.grad), ("--strict", settings.strict), ("--no-check-dtype", settings.any_dtype)]
                    .into_iter()
                    .filter(|flag| flag.1)
                    .map(|flag| flag.0.into()),
            )
            .collect()
    }

    /// The arguments of a command that runs this case alone.
    pub fn command(&self) -> Vec<String> {
        if self.is_saved() {
            return Vec::new();
        }
        let start =
            ["check".into(), self.case.path.display().to_string(), "--only".into(), self.case.number.to_string()];
        // Like the case file, what lies below the working folder is named from there.
        let here = std::env::current_dir().map(|here| format!("{}{}", here.display(), std::path::MAIN_SEPARATOR));
        let shortened = |option: String| match &here {
            Ok(here) if here.len() > 2 => {
                let at = option.find(here).filter(|&at| at == 0 || option[..at].ends_with(['=', ':']));
                at.map_or(option.clone(), |at| format!("{}./{}", &option[..at], &option[at + here.len()..]))
            }
            _ => option,
        };
        start.into_iter().chain(self.options().into_iter().map(shortened)).collect()
    }
}

fn save_tensors(session: &mut Session, folder: &Path) -> Result<()> {
    let call = &session.inputs.call;
    let attributes = Call {
        api: None,
        arguments: call
            .arguments
            .iter()
            .filter(|a| a.name.is_some() && !matches!(a.value, Value::Tensor(_)))
            .cloned()
            .collect(),
    };
    let metadata =
        IndexMap::from([(ATTRIBUTES.to_string(), attributes.line()), (SEED.into(), session.job.seed.to_string())]);
    let inputs = session.signature.slots.iter().zip(&session.problem.inputs);
    let inputs = inputs.filter(|(slot, _)| slot.is_given()).map(|(slot, tensor)| (&slot.name[..], tensor));
    safetensors::write(&folder.join("inputs.safetensors"), inputs, &metadata)?;

    let mut files: Vec<(String, Vec<Tensor>)> =
        session.runners.iter().map(|runner| (runner.name.clone(), runner.outputs.clone())).collect();
    files.extend(session.truth().map(|truth| ("truth".into(), truth)));
    for (nth, (name, outputs)) in files.iter().enumerate() {
        let is_taken = name == "inputs" || files[nth + 1..].iter().any(|later| later.0 == *name);
        let names: Vec<String> = (0..outputs.len())
            .map(|nth| session.problem.names.get(nth).cloned().unwrap_or(format!("output_{nth}")))
            .collect();
        let path = folder.join(format!("{}{}.safetensors", folder_name(name), if is_taken { "-output" } else { "" }));
        safetensors::write(&path, names.iter().map(String::as_str).zip(outputs), &IndexMap::new())?;
    }
    Ok(())
}

fn script(job: &Job) -> String {
    // JSON strings are Python strings too, so nothing from a case file can become code.
    let case = match &job.case.body {
        Body::Call(call) => serde_json::json!({"line": call.line()}),
        Body::Sample(_) => serde_json::json!({"path": job.case.path}),
        _ => serde_json::json!({"path": std::path::absolute(&job.case.path).unwrap_or_default().display().to_string()}),
    };
    let template = include_str!("reproduce.py.in");
    let (before, after) = template.split_once("@DATA@").unwrap_or((template, ""));
    let only =
        matches!(job.case.body, Body::Sample(_) | Body::Workload(_)).then(|| format!("--only={}", job.case.number));
    format!(
        "{before}CASE = {case}\nOPTIONS = {}{after}",
        serde_json::json!(only.into_iter().chain(job.options()).collect::<Vec<_>>())
    )
}

pub(super) fn write<'a>(mut session: Session<'a>, context: &'a Context<'a>, record: &mut Record) -> Result<()> {
    let job = session.job;
    if job.save {
        save_tensors(&mut session, &job.folder()?)?;
    }
    if !record.needs_a_look() {
        return Ok(());
    }
    record.reproduce = job.command();
    if !job.wants_case_folder[usize::from(record.has_fault())] || record.reproduce.is_empty() {
        return Ok(());
    }
    // Written once now, in case a smaller case kills the worker.
    let folder = job.folder()?;
    owned::write(&folder.join("reproduce.py"), script(job))?;
    owned::write(&folder.join("analysis.md"), crate::report::markdown::analysis(record, None))?;
    (context.tell)(Event::Provisional(Box::new(record.clone())));
    // A hunt has shrunk its own failures.
    let shrinks = job.settings.mode == Mode::Check && job.settings.hunt.is_none();
    let failing = record.impls.iter().filter(|(_, outcomes)| outcomes.is_at_fault() && shrinks);
    let worst = failing.max_by_key(|(_, outcomes)| outcomes.verdict);
    let smaller = worst.and_then(|(name, outcomes)| shrink::shrink(job, context, name, outcomes));
    let smaller_task = worst
        .filter(|_| job.case.body == Body::Task)
        .and_then(|(name, outcomes)| hunt::shrunk_task(&session, context, name, outcomes));
    let (mut session, mut shrunk) = (session, None);
    if let Some(Ok(mut small)) = smaller.as_ref().map(|smaller| Session::open(smaller, context)) {
        shrunk = Some(small.judge());
        session = small;
    }
    record.shrunk = shrunk.as_ref().map(|shrunk| shrunk.call.clone()).or(smaller_task);
    if !job.save
        && session.problem.inputs.iter().map(|input| input.count() * input.dtype().size()).sum::<usize>() <= MAX_SAVED
    {
        save_tensors(&mut session, &folder)?;
    }
    owned::write(&folder.join("reproduce.py"), script(session.job))?;
    owned::write(&folder.join("analysis.md"), crate::report::markdown::analysis(record, shrunk.as_ref())).map(drop)
}
