//! `check`, `explain`, `audit` and `judge`: from options to jobs, and from records to reports.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use lastbit_core::formula::builtin;
use lastbit_core::{Draw, Error, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::options::{self, Filter, Saved, Sweep};
use super::sources::labels;
use super::workers::{pool, total_memory};
use crate::cases::opinfo;
use crate::cases::workloads::{self, Definition};
use crate::cases::{self, Argument, Body, Call, Case, Value, npu};
use crate::implementations::solution::{self, Solution};
use crate::implementations::{Named, Spec, split_name, stem};
use crate::job::{Job, Mode, Settings, folder_name};
use crate::record::{Record, Run};
use crate::report::{self, Refusals};
use crate::rules::Rule;
use crate::sweep::store::{Existing, SOURCES, Store};
use crate::sweep::{devices, helpers};
use crate::text::{self, in_file};

const DEFAULT_FOLDER: &str = "lastbit-results";

/// The exit status after Ctrl-C, by the shell's convention.
const INTERRUPTED: u8 = 130;

pub struct Environment {
    pub python: PathBuf,
    pub flags: Vec<String>,
}

/// A file of cases, and what judges them.
struct Source {
    path: PathBuf,
    /// Begins its ids, and differs from every other source's.
    name: String,
    /// The `source` of its records.
    label: String,
    reference: Option<PathBuf>,
    saved: Option<Call>,
    /// The cases of PyTorch's database.
    listed: Option<Vec<Case>>,
}

/// Everything that jobs are made from.
struct Agenda {
    sources: Vec<Source>,
    filter: Filter,
    draws: Vec<Option<String>>,
    /// A job without its case.
    template: Job,
    done: HashSet<String>,
}

impl Agenda {
    /// Offers each job in turn, until one is declined. Cases are read as they are needed.
    fn each_job(&self, offer: &mut dyn FnMut(Job) -> bool) -> Result<()> {
        let (mut ordinal, mut unmet) = (0, self.filter.clone());
        for Source { path, name, label, reference, saved, listed } in &self.sources {
            let one =
                |body| Box::new(std::iter::once(Case::whole_file(path, body))) as Box<dyn Iterator<Item = Case> + '_>;
            let cases = match (saved, listed) {
                (Some(call), _) => Ok(one(Body::Saved(call.clone()))),
                (_, Some(listed)) => Ok(Box::new(listed.iter().cloned()) as _),
                _ => cases::read(path),
            };
            let is_unreadable = cases.is_err();
            for case in cases.unwrap_or_else(|cause| one(Body::Invalid(cause.to_string()))) {
                ordinal += 1;
                unmet.tick_off(&case);
                if is_unreadable {
                    unmet = Filter::default();
                }
                if !is_unreadable && !self.filter.takes(&case, ordinal) {
                    continue;
                }
                let mut job =
                    Job { case, source: label.clone(), reference: reference.clone(), ..self.template.clone() };
                let is_paddle = matches!(&job.case.body, Body::Call(call) if call.api.is_some());
                let aligns = is_paddle && matches!(job.settings.mode, Mode::Explain { .. });
                if job.implementations.is_empty() && aligns {
                    job.implementations = vec![Named::parse("paddle")?, Named::parse("torch")?];
                    job.settings.grad = true;
                } else if job.implementations.is_empty() {
                    job.implementations.push(Named::parse(if job.settings.op.is_some() {
                        "lastbit"
                    } else if is_paddle {
                        "paddle"
                    } else {
                        "torch"
                    })?);
                }
                let has_no_judge = job.settings.op.is_none()
                    && reference.is_none()
                    && !is_paddle
                    && !matches!(job.case.body, Body::Invalid(_) | Body::Sample(_));
                ensure!(
                    !has_no_judge,
                    "{}: nothing says what is right: give --op or --reference, or put a .py with a Model beside it",
                    path.display()
                );
                let changes_the_call = job.settings.op.is_some() || reference.is_some() || job.settings.cast.is_some();
                ensure!(
                    listed.is_none() || !(changes_the_call || job.settings.hunt.is_some() || self.draws != [None]),
                    "opinfo brings its own operators and inputs, so it takes no --op, --reference, --cast, --draw or --hunt"
                );
                let built_in = job.implementations.iter().find(|named| !named.spec.needs_python());
                if let Some(named) = built_in.filter(|_| job.settings.hunt.is_some()) {
                    bail!("--hunt needs implementations that run in Python, and {} does not", named.name);
                }
                ensure!(
                    job.settings.cast.is_none() || !is_paddle,
                    "--cast needs a Model; a Paddle line names its dtypes"
                );
                ensure!(
                    job.saved_inputs.is_none()
                        || (!is_paddle && matches!(job.case.body, Body::Call(_) | Body::Invalid(_))),
                    "{}: --inputs goes with a JSON case, or with no case file",
                    path.display()
                );
                for draw in &self.draws {
                    job.draw = draw.clone();
                    job.id = format!("{name}-{}-{}", job.case.number, job.draw_name());
                    if !self.done.contains(&job.id) && !offer(job.clone()) {
                        return Ok(());
                    }
                }
            }
        }
        unmet.ensure_all_met()
    }

    /// Writes the code inside definitions and solutions to files, which is what the workers load.
    fn unpack(&mut self, folder: &Path) -> Result<()> {
        for Source { name, reference, .. } in &mut self.sources {
            // One that cannot be read is reported with its cases.
            if let Some(path) = reference.as_mut().filter(|path| cases::has_extension(path, &["json"]))
                && let Ok(definition) = Definition::read(path)
            {
                *path = folder.join("definitions").join(folder_name(name)).join("reference.py");
                solution::unpack_file(path, &definition.reference)?;
            }
        }
        for Named { name, spec } in &mut self.template.implementations {
            if let Spec::File { path, .. } = spec
                && cases::has_extension(path, &["json"])
            {
                *path = Solution::unpack(path, &folder.join("solutions").join(folder_name(name)))?;
            }
        }
        Ok(())
    }

    /// A digest of all that decides a record. Filters are left out, so a run may resume with more cases.
    fn fingerprint(&self) -> String {
        let (mut digest, job) = (Sha256::new(), &self.template);
        let settings =
            Settings { rule: job.settings.rule.clone().map(|(_, rule)| (String::new(), rule)), ..job.settings.clone() };
        digest.update(serde_json::json!([settings, job.implementations, job.seed, self.draws]).to_string());
        let of_sources = self
            .sources
            .iter()
            .flat_map(|source| [source.saved.is_none().then_some(source.path.as_path()), source.reference.as_deref()]);
        let code = job
            .implementations
            .iter()
            .filter(|named| !matches!(named.spec, Spec::Saved { .. }))
            .map(|named| named.spec.path());
        for path in of_sources.chain(code).flatten() {
            digest.update(stem(path));
            let _ = std::fs::File::open(path).and_then(|mut file| std::io::copy(&mut file, &mut digest));
        }
        format!("{:.16x}", digest.finalize())
    }
}

/// A name that `taken` lacks, and now has.
fn distinct(name: &str, taken: &mut HashSet<String>) -> String {
    let mut names = [name.to_string()].into_iter().chain((2..).map(|nth| format!("{name}~{nth}")));
    names.find(|name| taken.insert(name.clone())).unwrap_or_default()
}

fn attribute(text: &str) -> Result<Argument> {
    let Some((name, value)) = text.split_once('=') else { bail!("--attr {text}: expected KEY=VALUE") };
    let items = value.trim().trim_matches(['[', ']', '(', ')']);
    let scalar =
        |item: &str| if ["None", "null"].contains(&item.trim()) { Value::None } else { npu::scalar_from(item) };
    let is_list = items.contains(',') || items != value.trim();
    let value = if is_list {
        Value::List(items.split(',').filter(|item| !item.trim().is_empty()).map(scalar).collect())
    } else {
        scalar(value)
    };
    Ok(Argument { name: Some(name.trim().into()), value })
}

fn sources(sweep: &Sweep, saved: &Saved, python: &Path) -> Result<Vec<Source>> {
    let absolute = |path: &Path| in_file(path, path.metadata()).and_then(|_| text::absolute(path));
    let reference = sweep.judging.reference.as_deref().map(absolute).transpose()?;
    ensure!(
        saved.inputs.is_none()
            || (sweep.implementations.is_empty() && (sweep.cases.is_empty() || sweep.draws.is_empty())),
        "--inputs and --output are judged as they were saved, so they take no --impl or --draw"
    );
    if let Some(path) = saved.inputs.as_ref().filter(|_| sweep.cases.is_empty()) {
        text::absolute(path)?;
        let arguments = saved.attributes.iter().map(|text| attribute(text)).collect::<Result<_>>()?;
        return Ok(vec![Source {
            path: path.clone(),
            name: stem(path),
            label: labels(std::slice::from_ref(path)).concat(),
            reference,
            saved: Some(Call { api: None, arguments }),
            listed: None,
        }]);
    }
    ensure!(!sweep.cases.is_empty(), "name at least one case file");
    let mut names = HashSet::new();
    let paths = cases::case_files(&sweep.cases)?;
    let source = |(label, path): (String, PathBuf)| {
        text::absolute(&path)?;
        let sibling = cases::reference_beside(&path).filter(|_| sweep.judging.op.is_none());
        let definition = workloads::definition_of(&path);
        ensure!(
            definition.is_none() || (reference.is_none() && sweep.judging.op.is_none()),
            "{}: its definition says what is right, so it takes no --op or --reference",
            path.display()
        );
        // Every workload file of SOL-ExecBench has the same name.
        let is_plain = definition.as_ref().is_some_and(|own| own.ends_with("definition.json"));
        let home = text::absolute(&path)?.parent().and_then(Path::file_name).map(|name| name.display().to_string());
        let name = home.filter(|_| is_plain).unwrap_or_else(|| stem(&path));
        let sibling = definition.or(sibling);
        let reference = reference.clone().or(sibling.as_deref().map(absolute).transpose()?);
        let listed = opinfo::is_named_by(&path).then(|| opinfo::cases(python)).transpose()?;
        Ok(Source { name: distinct(&name, &mut names), label, path, reference, saved: None, listed })
    };
    labels(&paths).into_iter().zip(paths).map(source).collect()
}

fn implementations(sweep: &Sweep, saved: &Saved) -> Result<Vec<Named>> {
    let outputs = saved.outputs.iter().map(|text| {
        let (name, path) = split_name(text);
        Ok(Named {
            name: name.map_or_else(|| stem(path.as_ref()), String::from),
            spec: Spec::Saved { path: path.into() },
        })
    });
    let mut names = HashSet::new();
    let all = sweep.implementations.iter().map(|text| Named::parse(text)).chain(outputs);
    all.map(|named| named.map(|named| Named { name: distinct(&named.name, &mut names), ..named })).collect()
}

fn agenda(sweep: &Sweep, saved: &Saved, mode: Mode, python: &Path) -> Result<Agenda> {
    let judging = &sweep.judging;
    ensure!(
        (saved.inputs.is_some() && sweep.cases.is_empty()) || saved.attributes.is_empty(),
        "--attr goes with --inputs; a case file has its own"
    );
    judging.op.as_deref().map(builtin::parameters).transpose()?;
    let mut draws: Vec<Option<String>> = Vec::new();
    for draw in sweep.draws.iter().map(|text| Draw::parse(text)).collect::<Result<Vec<_>>>()?.concat() {
        if !draws.contains(&Some(draw.to_string())) {
            draws.push(Some(draw.to_string()));
        }
    }
    let rule = |text: &String| {
        let place = std::path::absolute(text).ok().filter(|_| cases::has_extension(text.as_ref(), &["toml"]));
        Rule::parse(text).map(|rule| (place.map_or(text.clone(), |path| path.display().to_string()), rule))
    };
    ensure!(sweep.hunt.is_none() || mode == Mode::Check, "--hunt goes with `lastbit check`");
    let weights = |path: &Path| {
        let path = in_file(path, path.metadata()).and_then(|_| text::absolute(path));
        path.map(|path| (path, saved.weights_prefix.clone().unwrap_or_default()))
    };
    let settings = Settings {
        mode,
        hunt: sweep.hunt,
        vary: sweep.vary.clone(),
        cast: sweep.cast.map(|dtype| dtype.to_string()),
        op: judging.op.clone(),
        grad: judging.grad,
        strict: judging.strict,
        precision: judging.precision.and_then(|precision| precision.name()).map(String::from),
        rule: judging.rule.as_ref().map(rule).transpose()?,
        any_dtype: judging.no_check_dtype,
        weights: saved.weights.as_deref().map(weights).transpose()?,
        hints: options::hints(saved.raw_dtype, saved.shape.as_ref()),
    };
    let template = Job {
        seed: judging.seed,
        saved_inputs: saved.inputs.clone().filter(|_| !sweep.cases.is_empty()),
        implementations: implementations(sweep, saved)?,
        settings,
        save: sweep.save,
        ..Job::default()
    };
    let draws = if draws.is_empty() { vec![None] } else { draws };
    Ok(Agenda {
        sources: sources(sweep, saved, python)?,
        filter: sweep.filter.clone(),
        draws,
        template,
        done: HashSet::new(),
    })
}

/// The first default folder that is free; to resume or overwrite, the last that is not.
pub fn default_folder(existing: Existing) -> PathBuf {
    let folder =
        |nth: usize| PathBuf::from(if nth <= 1 { DEFAULT_FOLDER.into() } else { format!("{DEFAULT_FOLDER}-{nth}") });
    let free = (1..).find(|&nth| !folder(nth).exists()).unwrap_or(1);
    folder(if existing == Existing::Refuse { free } else { free - 1 })
}

pub fn run(sweep: Sweep, saved: Saved, mode: Mode, environment: Environment) -> Result<u8> {
    // Judging saved tensors leaves nothing behind unless it is asked to.
    let is_transient = saved.inputs.is_some() && sweep.judging.out.is_none() && mode == Mode::Check;
    let mut agenda = agenda(&sweep, &saved, mode, &environment.python)?;
    let (mut total, mut warned) = (0, HashSet::new());
    agenda.each_job(&mut |job| {
        for warning in job.case.warnings.iter().filter(|&warning| warned.insert((job.source.clone(), warning.clone())))
        {
            super::warn(&format!("{}:{}: {warning}", job.case.path.display(), job.case.line));
        }
        total += 1;
        true
    })?;
    ensure!(total > 0, "there is no case to run: the files are empty, or no case passes the filters");
    ensure!(total == 1 || saved.inputs.is_none(), "there are {total} cases: say with --only N which one was saved");

    let existing = if sweep.resume {
        Existing::Resume
    } else if sweep.judging.overwrite {
        Existing::Overwrite
    } else {
        Existing::Refuse
    };
    let scratch = is_transient
        .then(tempfile::tempdir)
        .transpose()
        .map_err(|cause| Error::System(format!("no temporary folder: {cause}")))?;
    let folder = scratch
        .as_ref()
        .map(|scratch| scratch.path().into())
        .or(sweep.judging.out.clone())
        .unwrap_or_else(|| default_folder(existing));
    let settings = &agenda.template.settings;
    let rule = settings.rule.as_ref().map(|(_, rule)| rule.name.clone());
    let mut run = Run {
        flags: environment.flags,
        strict: settings.strict,
        rule,
        planned: total,
        fingerprint: agenda.fingerprint(),
        ..Run::default()
    };
    let devices = devices::visibility(
        &sweep.workers.devices.iter().flat_map(|range| range.clone().take(1024)).collect::<Vec<_>>(),
    )?;
    let mut store;
    (store, agenda.done) = Store::open(&folder, existing, &run.fingerprint)?;
    agenda.unpack(&text::absolute(&folder)?.join(SOURCES))?;
    // The filters may have changed, and then the records at hand must not stand in for cases that never run.
    if !agenda.done.is_empty() {
        run.planned = agenda.done.len();
        agenda.each_job(&mut |_| {
            run.planned += 1;
            true
        })?;
    }

    let (pool, keeper) = pool(&sweep.workers, devices, &agenda.template, environment.python, sweep.case_folders)?;
    // Before and after the jobs there is nothing to clean up, and a signal ends the process as usual.
    let is_idle = Arc::new(AtomicBool::new(false));
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
        let _ = signal_hook::flag::register_conditional_default(signal, is_idle.clone());
        let _ = signal_hook::flag::register(signal, pool.stopping.clone());
    }
    let local_workers = if pool.ray.is_some() { 1 } else { pool.workers };
    let share = || total_memory().map(|total| total / 5 / local_workers);
    agenda.template.memory_limit = sweep.workers.memory_limit.map_or_else(share, Ok)?;
    agenda.template.out = text::absolute(&folder)?;
    let style =
        ProgressStyle::with_template("{bar:32} {pos}/{len}  {eta} left  {msg}").unwrap_or(ProgressStyle::default_bar());
    let progress = ProgressBar::new(run.planned as u64).with_style(style).with_position(agenda.done.len() as u64);

    let (mut failures, mut noted, mut refusals) = (0, HashSet::new(), Refusals::default());
    let mut was_told = false;
    let finished = pool.run(
        move |offer| drop(agenda.each_job(offer)),
        |mut record| {
            record.run.versions.shift_insert(0, "lastbit".into(), env!("CARGO_PKG_VERSION").into());
            record
                .run
                .versions
                .retain(|path, version| !helpers::is_digest(version) || noted.insert(format!("{path} {version}")));
            record.run = Run { versions: record.run.versions, threads: record.run.threads, ..run.clone() };
            if let Some(message) = record.invalid.as_ref().filter(|_| !refusals.add(&record)) {
                progress.suspend(|| super::warn(message));
                was_told = true;
            }
            failures += usize::from(record.impls.values().any(|outcomes| record.fails(outcomes)));
            progress.set_message(format!("{failures} failing"));
            progress.inc(1);
            store.append(&record)
        },
    );
    is_idle.store(true, Ordering::Relaxed);
    progress.finish_and_clear();
    if let Some(mut keeper) = keeper {
        keeper.dismiss(Duration::from_secs(20));
    }
    let hint = format!("; to go on, give the same command with --resume --out {}", folder.display());
    let hint = if is_transient { "" } else { &hint };
    if !finished.map_err(|cause| Error::System(format!("{cause}\nThe run has stopped{hint}")))? {
        super::warn(&format!("interrupted{hint}"));
        return Ok(INTERRUPTED);
    }
    let mut summary = report::render(&folder)?;
    // A lone case that was refused has just been told on standard error.
    let is_refused =
        |record: &Record| record.invalid.is_some() && record.impls.values().all(|own| own.verdict.is_none());
    if was_told && !sweep.judging.json && summary.cases == 1 && summary.shown.iter().all(is_refused) {
        (summary.shown, summary.notable) = (Vec::new(), 0);
    }
    super::print(&match sweep.judging.json {
        true => format!("{:#}\n", report::json::object(&folder, &summary)?),
        false => report::terminal::text(&summary, (!is_transient).then_some(&folder)),
    });
    Ok(summary.exit_status())
}
