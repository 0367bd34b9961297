//! Runs each implementation on a job's inputs, judges it, and pairs it with the earlier ones.

use std::rc::Rc;
use std::sync::Arc;

use lastbit_core::compare::rule::Sides;
use lastbit_core::formula::builtin::{Builtin, UPSTREAM};
use lastbit_core::verdict::{Basis, Implementation, Judgement, Precision, Problem};
use lastbit_core::{Error, Result, Tensor, bail, ensure};

use super::inputs::{Inputs, position};
use super::{Context, Event, Job, Prepared};
use crate::call::{self, Dtypes, FirstRun, Kernel, Pure, Signature};
use crate::cases::Body;
use crate::files::{self, Hints};
use crate::implementations::{self, Named, Spec};
use crate::record::{Outcomes, Pair, Record, RuleResult, Status, Verdict};

const THE_TRUTH: &str = "the truth";

/// Tells the supervisor when code under test runs, so that it knows whom to blame.
struct Watched {
    inner: Box<dyn Kernel>,
    name: Option<String>,
    calls: usize,
    tell: Rc<dyn Fn(Event)>,
}

fn watched<T>(
    tell: &dyn Fn(Event),
    name: Option<String>,
    (rerun, loading): (bool, bool),
    work: impl FnOnce() -> T,
) -> T {
    tell(Event::Running { name, rerun, loading });
    let result = work();
    tell(Event::Returned);
    result
}

impl Watched {
    fn call<T>(&mut self, call: impl FnOnce(&mut dyn Kernel) -> Result<T>) -> Result<T> {
        self.calls += 1;
        // A device error in a rerun is sticky too, and must not be blamed on the next kernel.
        let told = || call(&mut *self.inner).inspect_err(|cause| (self.tell)(Event::Raised(cause.to_string())));
        watched(&*self.tell, self.name.clone(), (self.calls > 1, false), told)
    }
}

impl Implementation for Watched {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.call(|kernel| kernel.run(inputs))
    }
}

impl Kernel for Watched {
    fn borrowing(&self) -> Option<lastbit_core::explain::Borrowing> {
        self.inner.borrowing()
    }

    fn first_run(&mut self, inputs: &[Tensor]) -> Result<FirstRun> {
        self.call(|kernel| kernel.first_run(inputs))
    }

    fn run_packed(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.call(|kernel| kernel.run_packed(inputs))
    }
}

impl Runner {
    pub fn placed(&self) -> impl Iterator<Item = (usize, &Tensor)> {
        self.places.iter().copied().zip(&self.outputs).filter(|(place, _)| !self.first.left_out.contains(place))
    }
}

/// An implementation that has given its outputs.
pub(super) struct Runner {
    pub name: String,
    pub outputs: Vec<Tensor>,
    /// Which of the problem's outputs each of them is.
    places: Vec<usize>,
    first: FirstRun,
    pub implementation: Option<Box<dyn Kernel>>,
    device: Option<String>,
    /// For saved outputs: the problem with only the outputs that were saved.
    pub narrowed: Option<Problem<'static>>,
}

pub(super) struct Session<'a> {
    pub job: &'a Job,
    context: &'a Context<'a>,
    pub inputs: Inputs,
    pub problem: Problem<'static>,
    pub signature: Signature,
    builtin: Option<Builtin>,
    pub prepared: Option<Box<dyn Prepared>>,
    pub runners: Vec<Runner>,
    truth: Option<Result<Vec<Tensor>>>,
}

impl<'a> Session<'a> {
    /// Fails with the record of a case that cannot be judged at all.
    pub fn open(job: &'a Job, context: &'a Context<'a>) -> Result<Self, Box<Record>> {
        let invalid = |cause: Error| {
            let (cause, place) = (cause.to_string(), job.case.place());
            let is_of_reference = job.is_saved()
                && job.reference.as_ref().is_some_and(|path| cause.starts_with(&path.display().to_string()));
            Box::new(job.invalid(if is_of_reference || cause.starts_with(&place) {
                cause
            } else {
                format!("{place}: {cause}")
            }))
        };
        let inputs = Inputs::of(job).map_err(invalid)?;
        let builtin =
            job.settings.op.as_ref().map(|operator| inputs.builtin(job, operator)).transpose().map_err(invalid)?;
        let prepare = |host: &dyn super::Host| {
            let mut job = Job { seed: inputs.seed.unwrap_or(job.seed), ..job.clone() };
            job.settings.grad |= !inputs.upstream.is_empty();
            watched(&*context.tell, None, (false, true), || host.prepare(&job, &inputs.call, &inputs.tensors))
        };
        let prepared = context.host.filter(|_| job.needs_python()).map(prepare).transpose().map_err(invalid)?;
        let (builtin, mut problem, signature) = match (builtin, &prepared) {
            (Some((builtin, problem, signature)), _) => (Some(builtin), problem, signature),
            (None, Some(prepared)) => {
                let problem = watched(&*context.tell, None, (false, true), || prepared.problem());
                let (mut problem, signature) = problem.map_err(|cause| match job.is_saved() {
                    true => invalid(Error::Invalid(format!("the reference refuses these inputs: {cause}"))),
                    false => Box::new(refused(job, context, &**prepared, cause)),
                })?;
                inputs.restore_upstream(&mut problem, &signature).map_err(invalid)?;
                (None, problem, signature)
            }
            (None, None) => return Err(invalid(Error::Invalid("a reference needs Python".into()))),
        };
        problem.precision =
            job.settings.precision.as_deref().map(Precision::parse).transpose().map_err(invalid)?.unwrap_or_default();
        problem.reference = problem.reference.map(|inner| {
            Box::new(Watched { inner: Box::new(Pure(inner)), name: None, calls: 1, tell: context.tell.clone() }) as _
        });
        if let Basis::Formula(formula) = &problem.basis {
            let bytes = |(nth, output): (usize, &lastbit_core::formula::Output)| {
                formula.output_shape(nth).iter().product::<usize>() * output.dtype.size()
            };
            if let Some(record) =
                job.too_big(formula.outputs().iter().enumerate().map(bytes).fold(0, usize::saturating_add))
            {
                return Err(Box::new(record));
            }
        }
        Ok(Self { job, context, inputs, problem, signature, builtin, prepared, runners: Vec::new(), truth: None })
    }

    fn load(&self, spec: &Spec) -> Result<(Box<dyn Kernel>, String)> {
        let native = match (spec, &self.prepared, &self.builtin) {
            (Spec::NamedPlan { name }, ..) => implementations::named_plan(name, self.problem.formula()?),
            (Spec::SavedPlan { path }, ..) => implementations::saved_plan(path)?,
            (Spec::Kernels { compatible }, _, Some(builtin)) => {
                implementations::kernels::implementation(builtin, &*self.problem.formula()?, *compatible)?
            }
            (Spec::Kernels { .. }, ..) => bail!("the built-in kernels need --op"),
            (_, Some(prepared), _) => return prepared.implementation(spec),
            _ => bail!("it needs Python"),
        };
        Ok((Box::new(Pure(native)), "cpu".into()))
    }

    /// Saved outputs, matched to the problem's by name; a file with one tensor holds the first.
    fn saved(&mut self, name: &str, path: &std::path::Path) -> Result<Runner> {
        // With a case, raw data has the dtype of the reference's result, unless the user names another.
        let given = &self.job.settings.hints;
        let hints = Hints { raw_as_bytes: self.job.saved_inputs.is_some() && given.dtype.is_none(), ..given.clone() };
        let contents = files::read(path, &hints)?;
        let expected =
            if contents.shapeless.is_empty() { Vec::new() } else { call::dtypes::layouts(&mut self.problem) };
        let (mut tensors, shown, names) = (contents.tensors, path.display(), &self.problem.names);
        let is_gradient = |name: &str| name.starts_with("grad_");
        // A drawn upstream gradient is not the one that the saved gradient was computed under.
        let is_judged =
            |name: &String| names.contains(name) && (name.ends_with("_ones") || !self.inputs.upstream.is_empty());
        if let Some(name) = tensors.keys().find(|name| is_gradient(name) && !is_judged(name)) {
            ensure!(
                !self.inputs.upstream.is_empty(),
                "{shown}: it holds {name}, but the inputs hold no upstream gradient named {UPSTREAM:?}"
            );
            bail!("{shown}: it holds {name}, which is none of {}", names.join(", "));
        }
        let mut kept: Vec<usize> = (0..names.len()).filter(|&nth| tensors.contains_key(&names[nth])).collect();
        let saved: Vec<(String, Tensor)> = if kept.is_empty() {
            let by_position = tensors.len() <= names.len() && tensors.keys().all(|name| position(name).is_some());
            ensure!(by_position || tensors.len() == 1, "{shown}: none of its tensors is named {}", names.join(" or "));
            tensors.sort_by_cached_key(|name, _| position(name));
            kept = (0..tensors.len()).collect();
            let is_blind = kept.iter().any(|&nth| names.get(nth).is_none_or(|name| is_gradient(name)));
            ensure!(!is_blind, "{shown}: gradients must have their names: {}", names.join(", "));
            tensors.into_iter().collect()
        } else {
            kept.iter().map(|&nth| (names[nth].clone(), tensors[&names[nth]].clone())).collect()
        };
        let shaped = |(&nth, (name, tensor)): (&usize, (String, Tensor))| match expected.get(nth) {
            _ if !contents.shapeless.contains(&name) => Ok(tensor),
            Some((dtype, shape)) if hints.raw_as_bytes => files::from_bytes(&tensor, *dtype, shape)
                .map_err(|cause| cause.within(format!("{shown}: {}", names[nth]))),
            None if hints.raw_as_bytes => {
                bail!("{shown}: the reference gives no dtype for it; name one with --raw-dtype")
            }
            known => Ok(known.and_then(|(_, shape)| tensor.reshaped(shape).ok()).unwrap_or(tensor)),
        };
        let outputs = kept.iter().zip(saved).map(shaped).collect::<Result<Vec<Tensor>>>()?;
        let narrow = || Problem::new(Arc::new(self.problem.formula()?.keeping(&kept)), self.problem.inputs.clone());
        let narrowed = (kept.len() < names.len())
            .then(narrow)
            .transpose()?
            .map(|problem| Problem { precision: self.problem.precision, ..problem });
        let first = FirstRun { outputs: outputs.clone(), ..FirstRun::default() };
        Ok(Runner { name: name.into(), outputs, first, places: kept, implementation: None, device: None, narrowed })
    }

    pub fn start(&mut self, Named { name, spec }: &Named) -> Result<Runner> {
        if let Spec::Saved { path } = spec {
            return self.saved(name, path);
        }
        let tell = self.context.tell.clone();
        let (inner, device) = watched(&*tell, Some(name.clone()), (false, true), || self.load(spec))?;
        let mut watched = Watched { inner, name: Some(name.clone()), calls: 0, tell };
        let first = watched.first_run(&self.problem.inputs)?;
        let outputs = first.outputs.clone();
        let implementation = (!self.job.once.contains(name)).then(|| Box::new(watched) as _);
        let places = (0..outputs.len()).collect();
        Ok(Runner { name: name.clone(), outputs, first, places, implementation, device: Some(device), narrowed: None })
    }

    pub fn truth(&mut self) -> Result<Vec<Tensor>> {
        self.truth.get_or_insert_with(|| self.problem.truth()).clone()
    }

    /// The truth, rounded as `like` is stored.
    pub fn rounded_truth(&mut self, like: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(self.truth()?.iter().zip(like).map(|(truth, like)| truth.cast(like.dtype())).collect())
    }

    /// The rule on each output: the first to fail, or else the least alike.
    pub fn pair(&mut self, candidate: &[Tensor], other: &[Tensor]) -> Result<Pair> {
        self.pair_at(candidate.iter().zip(other).enumerate())
    }

    /// The same, for only some of the problem's outputs.
    fn pair_at<'t>(&mut self, outputs: impl Iterator<Item = (usize, (&'t Tensor, &'t Tensor))>) -> Result<Pair> {
        let rule = self.job.rule();
        let truth = rule.uses_truth().then(|| self.truth()).transpose()?;
        let from_floats = self.problem.inputs.iter().any(|input| input.dtype().is_float());
        let mut pairs = Vec::new();
        for (nth, (candidate, other)) in outputs {
            let pair = rule.for_output(self.problem.names.get(nth).map_or("", String::as_str)).apply(Sides {
                candidate,
                other,
                truth: truth.as_ref().and_then(|truth| truth.get(nth)),
                from_floats,
            })?;
            pairs.push(Pair {
                output: self.problem.names.get(nth).filter(|_| self.problem.names.len() > 1).cloned(),
                ..pair
            });
        }
        let rank = |pair: &Pair| if pair.passed { pair.bit_equal_ratio } else { -1.0 };
        pairs
            .into_iter()
            .min_by(|a, b| rank(a).total_cmp(&rank(b)))
            .ok_or_else(|| Error::Invalid("the two sides share no output".into()))
    }

    fn verdict(&mut self, runner: &mut Runner) -> Outcomes {
        let is_whole = runner.narrowed.is_none();
        let problem = runner.narrowed.as_mut().unwrap_or(&mut self.problem);
        let dtypes =
            if self.job.settings.any_dtype { Dtypes::Any } else { Dtypes::Same { option: "--no-check-dtype" } };
        let mut under = |problem: &mut Problem<'static>| {
            call::judge(problem, &self.signature, &runner.first, runner.implementation.as_deref_mut(), dtypes)
        };
        let mut judged = under(problem);
        if let Some(prepared) = self.prepared.as_ref().filter(|_| judged.outcomes.is_at_fault() && is_whole) {
            let mut others = prepared.alternatives().into_iter().flatten().map(|mut other| under(&mut other));
            if let Some(other) = others.find(|other| other.outcomes.passes(false)) {
                judged = other;
                judged.outcomes.notes.push("it breaks near ties in the reference's choices another way".into());
            }
        }
        let mut outcomes = Outcomes { device: runner.device.clone(), ..judged.outcomes };
        if judged.malformed {
            let error =
                |place: String| Outcomes::without_verdict(Status::Error, format!("{place}: {}", outcomes.reason));
            return match self.job.implementations.iter().find(|named| named.name == runner.name).map(|own| &own.spec) {
                Some(Spec::Saved { path }) => {
                    Outcomes { cause: Some("saved_layout".into()), ..error(path.display().to_string()) }
                }
                _ => error(self.job.case.place()),
            };
        }
        if self.job.once.contains(&runner.name) {
            outcomes.reason += "; it crashed or hung when called again, so no rerun counts";
        }
        outcomes
    }

    pub fn judge(&mut self) -> Record {
        let (job, first) = (self.job, self.problem.inputs.first());
        let mut record = job.blank();
        if !matches!(job.case.body, Body::Sample(_)) {
            record.call = job.describe(&self.inputs.call);
        }
        if let Some(first) = first.filter(|_| record.dtype.is_empty()) {
            (record.shape, record.dtype) = (first.shape().into(), first.dtype().into());
        }
        for named in &job.implementations {
            let failed =
                |cause| Box::new(Outcomes::without_verdict(Status::Error, format!("{}: {cause}", job.case.place())));
            let started = match job.lost.get(&named.name) {
                Some(outcomes) => Err(Box::new(outcomes.clone())),
                None => self.start(named).map_err(failed),
            };
            let outcomes = match started {
                Ok(mut runner) => {
                    let mut outcomes = self.verdict(&mut runner);
                    if outcomes.status == Status::Done {
                        outcomes.rule = self.add_pairs(&runner, &mut record);
                        self.runners.push(runner);
                    }
                    outcomes
                }
                Err(mut outcomes) => {
                    if matches!(named.spec, Spec::Saved { .. }) && outcomes.status == Status::Error {
                        outcomes.reason = outcomes.reason.replacen(&format!("{}: ", job.case.place()), "", 1);
                        record.invalid = Some(outcomes.reason.clone());
                    }
                    *outcomes
                }
            };
            record.weak |= outcomes.weak && outcomes.verdict != Some(Verdict::Undecided);
            record.impls.insert(named.name.clone(), outcomes);
        }
        record
    }

    /// Paddle's own float64 run can show that Paddle loses digits, but never that its formula is right.
    pub fn withhold_passes(&self, record: &mut Record) {
        let Some(cause) = self.prepared.as_ref().and_then(|prepared| prepared.missing_reference()) else { return };
        for named in self.job.implementations.iter().filter(|named| matches!(named.spec, Spec::Paddle { .. })) {
            let own = &mut record.impls[&named.name];
            own.rule.take_if(|rule| rule.passed && rule.against == THE_TRUTH);
            if own.passes(false) {
                (own.verdict, own.no_reference) = (Some(Verdict::Undecided), true);
                own.reason =
                    format!("{cause}. It matches Paddle's own float64 run, which cannot show a wrong formula.");
                (own.outputs, own.resolution, own.row, own.weak) = Default::default();
            }
        }
        record.weak &= record.impls.values().any(|own| own.weak);
    }

    /// Pairs a runner with the earlier ones. The rule holds it to the first; a lone one, to the truth.
    fn add_pairs(&mut self, runner: &Runner, record: &mut Record) -> Option<RuleResult> {
        let (rule, mut result) = (self.job.rule(), None);
        let of = |against: &str, pair: Result<Pair>| {
            let failures = pair.map_or_else(|cause| vec![cause.to_string()], |pair| pair.failures);
            RuleResult { name: rule.name.clone(), against: against.into(), passed: failures.is_empty(), failures }
        };
        let earlier = std::mem::take(&mut self.runners);
        for other in &earlier {
            let theirs = |place: usize| other.placed().find(|output| output.0 == place).map(|output| output.1);
            let shared: Vec<_> =
                runner.placed().filter_map(|(place, ours)| Some((place, (ours, theirs(place)?)))).collect();
            if !shared.is_empty() {
                let pair = self.pair_at(shared.into_iter());
                record.pairs.extend(pair.clone().map(|pair| (format!("{}_vs_{}", runner.name, other.name), pair)));
                result = result.or(Some(of(if rule.uses_other_side() { &other.name } else { THE_TRUTH }, pair)));
            }
        }
        self.runners = earlier;
        let is_golden = self.job.implementations.len() > 1 && self.job.implementations[0].name == runner.name;
        if result.is_none() && self.job.settings.rule.is_some() && !(is_golden && rule.uses_other_side()) {
            let pair = self.truth().and_then(|truth| {
                let rounded: Vec<Tensor> =
                    runner.placed().filter_map(|(place, ours)| Some(truth.get(place)?.cast(ours.dtype()))).collect();
                self.pair_at(runner.placed().zip(&rounded).map(|((place, ours), truth)| (place, (ours, truth))))
            });
            result = Some(of(THE_TRUTH, pair));
        }
        result
    }
}

/// A call that both sides refuse is skipped; one that only the reference refuses is reported.
fn refused(job: &Job, context: &Context, prepared: &dyn Prepared, cause: Error) -> Record {
    let mut record =
        job.abandoned(Status::Skipped, &format!("both sides refuse the call; the reference says: {cause}"));
    for Named { name, spec } in job.implementations.iter().filter(|named| !job.lost.contains_key(&named.name)) {
        let run = || prepared.implementation(spec)?.0.run(&prepared.inputs());
        if watched(&*context.tell, Some(name.clone()), (false, true), run).is_ok() {
            let judgement = Judgement::undecided(format!("it accepts a call that the reference refuses: {cause}"));
            record.impls[name] = Outcomes { cause: Some("invalid_call".into()), ..Outcomes::unmeasured(&judgement) };
        }
    }
    record
}
