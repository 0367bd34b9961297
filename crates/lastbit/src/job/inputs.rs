//! A job's tensors, drawn or read, and the problem that a built-in operator makes of them.

use std::sync::Arc;

use indexmap::IndexMap;
use lastbit_core::formula::builtin::{Builtin, UPSTREAM, parameters};
use lastbit_core::numbers::random::Key;
use lastbit_core::verdict::Problem;
use lastbit_core::{DType, Draw, Error, Result, Tensor, ensure};

use super::Job;
use crate::call::{Role, Signature, Slot};
use crate::cases::workloads::{Origin, Workload};
use crate::cases::{Argument, Body, Call, Range, TensorSpec, Value, npu};
use crate::files::{self, Contents};

/// The key under which saved inputs carry their call's attributes, and its lists of tensors.
pub(super) const ATTRIBUTES: &str = "lastbit.attributes";

/// And the seed that made the reference's parameters, which are not saved.
pub(super) const SEED: &str = "lastbit.seed";

fn is_upstream(name: &str) -> bool {
    let suffix = name.strip_prefix(UPSTREAM);
    suffix.is_some_and(|suffix| {
        suffix.is_empty() || suffix.strip_prefix('_').is_some_and(|nth| nth.parse::<usize>().is_ok())
    })
}

/// Removes the upstream gradients, and returns them in order.
pub(super) fn take_upstream(contents: &mut Contents) -> Vec<Tensor> {
    let mut upstream: Vec<_> = contents.tensors.extract_if(.., |name, _| is_upstream(name)).collect();
    upstream.sort_by_key(|(name, _)| (name.len(), name.clone()));
    upstream.into_iter().map(|(_, tensor)| tensor).collect()
}

/// A saved upstream gradient for an output of this dtype and shape. Bytes are a raw file, since no gradient is uint8.
fn upstream_for(saved: &Tensor, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    match saved.dtype() {
        DType::UInt8 => files::from_bytes(saved, dtype, shape).map_err(|cause| cause.within(UPSTREAM)),
        _ => Ok(saved.clone()),
    }
}

#[derive(Default)]
pub(super) struct Inputs {
    pub call: Call,
    pub tensors: Vec<Tensor>,
    /// Saved upstream gradients, one for each float output.
    pub upstream: Vec<Tensor>,
    pub seed: Option<u64>,
}

fn drawn(spec: &TensorSpec, key: Key, draw: Option<Draw>) -> Result<Tensor> {
    let dtype = DType::parse(&spec.dtype)?;
    let filled = |shape: &[usize]| match (draw, &spec.range) {
        (None, Some(range)) => range.tensor(key, dtype, shape),
        _ => Ok(draw.unwrap_or(Range::usual_draw(dtype)).tensor(key, dtype, shape)),
    };
    let Some(strides) = spec.strides.as_ref().filter(|_| !spec.shape.contains(&0)) else { return filled(&spec.shape) };
    let memory = filled(&[spec.extent()])?.bytes(0, spec.extent()).into_owned();
    Tensor::strided(
        dtype,
        &spec.shape,
        &strides.iter().map(|&stride| stride as isize).collect::<Vec<_>>(),
        0,
        Arc::new(memory),
    )
}

/// The position that a name such as `2`, `arr_2` or `output_2` stands for. A file's only tensor may have no name.
pub(super) fn position(name: &str) -> Option<usize> {
    let digits = ["arr_", "input_", "output_"].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    digits.parse().ok().or(name.is_empty().then_some(0))
}

fn described(tensor: &Tensor) -> Value {
    Value::Tensor(TensorSpec { dtype: tensor.dtype().into(), shape: tensor.shape().into(), ..TensorSpec::default() })
}

/// Gathers values named like `size.0` and `size.1` into a list.
fn with_lists(values: IndexMap<String, Value>) -> IndexMap<String, Value> {
    let mut gathered = IndexMap::new();
    for (name, value) in values {
        let list = name.rsplit_once('.').filter(|(_, nth)| nth.parse::<usize>().is_ok()).map(|(list, _)| list);
        match list.map(|list| gathered.entry(list.to_string()).or_insert(Value::List(Vec::new()))) {
            Some(Value::List(items)) => items.push(value),
            _ => drop(gathered.insert(name, value)),
        }
    }
    gathered
}

impl Inputs {
    pub fn of(job: &Job) -> Result<Self> {
        match &job.case.body {
            Body::Call(call) => match &job.saved_inputs {
                Some(path) => super::saved::inputs(path, call),
                None => Self::draw(job, call),
            },
            Body::Workload(workload) => Self::draw(job, &workload.call)?.with_saved(job, workload),
            Body::Saved(attributes) => Self::read(job, attributes),
            _ => Ok(Self::default()),
        }
    }

    /// The key is the call itself, not its line, so a case draws the same values wherever it stands.
    fn draw(job: &Job, call: &Call) -> Result<Self> {
        let (key, specs) = (Key::new(job.seed).named(&call.to_string()), call.tensors());
        let first_float = specs.iter().position(|spec| DType::parse(&spec.dtype).is_ok_and(DType::is_float));
        let draw = job.draw.as_deref().map(Draw::parse).transpose()?.map(|draws| draws[0]);
        let tensor = |(nth, spec): (usize, &&TensorSpec)| {
            drawn(spec, key.part(nth as u64), draw.filter(|_| Some(nth) == first_float))
        };
        Ok(Self {
            call: call.clone(),
            tensors: specs.iter().enumerate().map(tensor).collect::<Result<_>>()?,
            ..Self::default()
        })
    }

    /// Takes the inputs that a workload has in files. Their paths start from some folder above the workload's.
    fn with_saved(mut self, job: &Job, workload: &Workload) -> Result<Self> {
        let names = self.call.arguments.iter().filter(|own| matches!(own.value, Value::Tensor(_)));
        for (name, tensor) in names.filter_map(|own| own.name.as_ref()).zip(&mut self.tensors) {
            let Some(Origin::Safetensors { path, tensor_key }) = workload.origins.get(name) else { continue };
            let home = crate::text::absolute(&job.case.path)?;
            let found = home.ancestors().skip(1).map(|folder| folder.join(path)).find(|file| file.is_file());
            let shown = path.display();
            let file = found.ok_or(Error::Invalid(format!("{name}: no folder above the workload has {shown}")))?;
            let saved = files::read(&file, &job.settings.hints)?.tensors.swap_remove(tensor_key);
            let saved = saved.ok_or(Error::Invalid(format!("{name}: {shown} has no tensor {tensor_key}")))?;
            let fits = (saved.dtype(), saved.shape()) == (tensor.dtype(), tensor.shape());
            ensure!(fits, "{name} is {saved:?} in {shown}, but {tensor:?} by the definition");
            *tensor = saved;
        }
        Ok(self)
    }

    fn read(job: &Job, attributes: &Call) -> Result<Self> {
        let mut contents = files::read(&job.case.path, &job.settings.hints)?;
        let upstream = take_upstream(&mut contents);
        let seed = contents.metadata.get(SEED).and_then(|seed| seed.parse().ok());
        let stored = contents.metadata.get(ATTRIBUTES).map(|line| npu::parse(line)).transpose()?.unwrap_or_default();
        let mut named = contents.tensors;
        let mut inputs = Self { upstream, seed, ..Self::default() };

        // The members of a list were saved one by one.
        let mut others = Vec::new();
        for Argument { name, value } in stored.arguments {
            if let Value::List(items) = &value
                && matches!(items[..], [Value::Tensor(_), ..])
            {
                let list = name.clone().unwrap_or_default();
                let member = |nth| {
                    named
                        .shift_remove(&format!("{list}_{nth}"))
                        .ok_or(Error::Invalid(format!("{list}_{nth} is missing")))
                };
                let members = (0..items.len()).map(member).collect::<Result<Vec<_>>>()?;
                inputs
                    .call
                    .arguments
                    .push(Argument { name, value: Value::List(members.iter().map(described).collect()) });
                inputs.tensors.extend(members);
            } else if attributes.arguments.iter().all(|given| given.name != name) {
                others.push(Argument { name, value });
            }
        }

        // A `.pt` file may hold the other arguments too.
        let (mut placed, values): (Vec<_>, Vec<_>) =
            with_lists(contents.values).into_iter().partition(|(name, _)| position(name).is_some());
        let values = values.into_iter().map(|(name, value)| Argument { name: Some(name), value });
        others.extend(values.filter(|own| attributes.arguments.iter().all(|given| given.name != own.name)));
        let by_position = named.len() == 1 || named.keys().all(|name| position(name).is_some());
        placed.extend(named.iter().map(|(name, tensor)| (name.clone(), described(tensor))));
        if by_position {
            placed.sort_by_cached_key(|(name, _)| position(name));
        }
        for (nth, (name, value)) in placed.into_iter().enumerate() {
            ensure!(
                job.settings.op.is_none() || matches!(value, Value::Tensor(_) | Value::None),
                "item {name} is no tensor: with --op, a list holds x, weight and bias, and the rest go by name or --attr"
            );
            inputs.tensors.extend(named.get(&name).cloned());
            let name = match (by_position, &job.settings.op) {
                (true, Some(_)) => Some(["x", "weight", "bias"].get(nth).map_or(name, |usual| usual.to_string())),
                (true, None) if position(&name).is_some() => None,
                _ => Some(name),
            };
            inputs.call.arguments.push(Argument { name, value });
        }
        inputs.call.arguments.extend(others.into_iter().chain(attributes.arguments.clone()));
        Ok(inputs)
    }

    /// Puts the saved upstream gradients in place of those that a reference's problem drew.
    pub fn restore_upstream(&self, problem: &mut Problem, signature: &Signature) -> Result<()> {
        let (saved, wanted) = (self.upstream.len(), signature.places(Role::Upstream).count());
        ensure!(saved == 0 || saved == wanted, "it holds {saved} upstream gradients, but the reference takes {wanted}");
        for (place, saved) in signature.places(Role::Upstream).zip(&self.upstream) {
            let drawn = &mut problem.inputs[place];
            let saved = upstream_for(saved, drawn.dtype(), drawn.shape())?;
            let fits = (drawn.dtype(), drawn.shape()) == (saved.dtype(), saved.shape());
            ensure!(fits, "the upstream gradient is {saved:?}, but the output is {drawn:?}");
            *drawn = saved;
        }
        Ok(())
    }

    pub fn builtin(&self, job: &Job, operator: &str) -> Result<(Builtin, Problem<'static>, Signature)> {
        ensure!(
            self.call.api.is_none() && job.case.body != Body::Task,
            "--op applies to JSON cases and saved tensors only"
        );
        let is_tensor = |argument: &&Argument| matches!(argument.value, Value::Tensor(_));
        let name = |argument: &Argument| argument.name.clone().unwrap_or_default();
        let attributes =
            self.call.arguments.iter().filter(|argument| !is_tensor(argument)).map(|a| (name(a), a.value.json()));
        let known = parameters(operator)?;
        let with_option = |cause: Error| {
            let missing = known.iter().find(|name| cause.to_string() == format!("{operator}: {name} is missing"));
            match missing.filter(|_| matches!(job.case.body, Body::Saved(_))) {
                Some(name) => Error::Invalid(format!("{cause}; give it as --attr {name}=N")),
                None => cause,
            }
        };
        let builtin = Builtin::parse(operator, &attributes.collect()).map_err(with_option)?;
        let names: Vec<String> = self.call.arguments.iter().filter(is_tensor).map(name).collect();
        let arguments: Vec<_> =
            names.iter().zip(&self.tensors).map(|(name, tensor)| (&name[..], tensor.dtype(), tensor.shape())).collect();
        let formula = builtin.formula(&arguments, job.settings.grad || !self.upstream.is_empty())?;
        let mut inputs = self.tensors.clone();
        if let Some(upstream) = formula.inputs().get(inputs.len()) {
            let drawn = || Draw::NORMAL.tensor(Key::new(job.seed).named("upstream 0"), upstream.dtype, &upstream.shape);
            let saved = self.upstream.first().map(|saved| upstream_for(saved, upstream.dtype, &upstream.shape));
            inputs.push(saved.transpose()?.unwrap_or_else(drawn));
        }
        let role = |nth: usize| if nth < self.tensors.len() { Role::Argument } else { Role::Upstream };
        let slots = formula.inputs().iter().enumerate();
        let slots = slots.map(|(nth, input)| Slot { name: input.name.clone(), role: role(nth), held: input.fixed });
        let signature = Signature { slots: slots.collect(), ..Signature::default() };
        Ok((builtin, Problem::new(Arc::new(formula), inputs)?, signature))
    }
}
