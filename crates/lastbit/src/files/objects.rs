//! Finds the tensors among a pickle's objects, and names each by the keys that lead to it.

use std::collections::HashSet;

use lastbit_core::{DType, Result, Tensor, ensure};

use super::ndarray::Array;
use super::pickle::{Call, Object, Pickle, Ref};
use super::torch::Storages;
use super::{Bytes, Contents, Format, Hints, Omission};
use crate::cases::Value;
use crate::record::Real;

const DEEPEST: usize = 32;
const MAX_VISITS: usize = 1 << 18;

/// Views may repeat a storage: all tensors together may show this many bytes, plus `MAX_REPEATS` times the file's.
const ALWAYS_SHOWN: usize = 1 << 30;
const MAX_REPEATS: usize = 200;

/// The key under which `paddle.save` adds its own names to a state dict.
const PADDLE_NAMES: &str = "StructuredToParameterName@@";

/// What these make is neither a tensor nor a plain value, and is not searched.
const OPAQUE: [&str; 6] = ["Size", "device", "dtype", "set", "frozenset", "_encode"];

/// Keys, and the objects under them.
type Members = Vec<(String, Ref)>;

struct Walker<'a> {
    pickle: &'a Pickle,
    storages: Storages,
    hints: &'a Hints,
    /// Whether the file has shown itself to be Paddle's.
    is_paddle: bool,
    /// The objects that lead to this one. An object may refer back to them.
    ancestors: Vec<Ref>,
    /// Instances that hold no tensor. Those of a configuration often refer to each other many times.
    barren: HashSet<Ref>,
    visits: usize,
    /// For each object, whether the walk came to it.
    reached: Vec<bool>,
    /// How many more bytes the tensors may show.
    allowance: usize,
    contents: Contents,
}

/// A file that is one pickle, as `paddle.save` and `pickle.dump` write.
pub(super) fn parse(bytes: &Bytes, hints: &Hints) -> Result<Contents> {
    let pickle = Pickle::parse(bytes)?;
    let rest = bytes.len() - pickle.bytes.len();
    ensure!(rest == 0, "{rest} bytes follow its pickle: save one object to a file");
    contents(&pickle, Storages::default(), bytes.len(), hints)
}

pub(super) fn contents(pickle: &Pickle, storages: Storages, file_size: usize, hints: &Hints) -> Result<Contents> {
    let mut walker = Walker {
        pickle,
        storages,
        hints,
        is_paddle: false,
        ancestors: Vec::new(),
        barren: HashSet::new(),
        visits: 0,
        reached: vec![false; pickle.objects.len()],
        allowance: ALWAYS_SHOWN + MAX_REPEATS * file_size,
        contents: Contents::default(),
    };
    walker.walk(pickle.root, "")?;
    // The parts of a tensor that could not be read are not reached either.
    if walker.contents.omitted.is_empty() && walker.has_missed_a_tensor() {
        let cause = "it has a tensor where none is read, as in a set, a key or an attribute of another tensor";
        walker.contents.omitted.push(Omission::unread("", cause));
    }
    Ok(walker.contents)
}

fn numbered(items: &[Ref]) -> Members {
    items.iter().enumerate().map(|(nth, &item)| (nth.to_string(), item)).collect()
}

fn scalar(tensor: &Tensor) -> Value {
    match tensor.dtype() {
        DType::Bool => Value::Bool(tensor.get(0) != 0.0),
        dtype if dtype.is_float() => Value::Float(Real(tensor.get(0))),
        _ => Value::Int(tensor.get(0) as i64),
    }
}

impl Walker<'_> {
    fn spend(&mut self, visits: usize) -> Result<()> {
        self.visits += visits;
        ensure!(
            self.ancestors.len() <= DEEPEST && self.visits <= MAX_VISITS,
            "it nests deeper than {DEEPEST}, or holds over {MAX_VISITS} objects"
        );
        Ok(())
    }

    fn found(&self) -> usize {
        self.contents.tensors.len() + self.contents.omitted.len()
    }

    fn has_missed_a_tensor(&self) -> bool {
        let pickle = self.pickle;
        let makes_a_tensor = |call: &Call| match Array::made_by(pickle, call) {
            Some(array) => array.holds_numbers(pickle) && !array.is_scalar(),
            None => pickle.text(call.function).starts_with("_rebuild"),
        };
        let mut missed = pickle.objects.iter().zip(&self.reached).filter(|(_, reached)| !**reached);
        missed.any(|(object, _)| matches!(object, Object::Call(call) if makes_a_tensor(call)))
    }

    /// Bytes may be a tensor file of their own, as a module's extra state often is.
    fn bytes(&mut self, object: Ref, name: &str) {
        let format = self.pickle.data(object).and_then(|data| Format::of(data.as_ref(), "".as_ref(), self.hints));
        match format {
            Ok(None | Some(Format::Pickle)) | Err(_) => self.other(name, None),
            Ok(Some(_)) => self.contents.omitted.push(Omission::unread(name, "it is a file within the file")),
        }
    }

    fn walk(&mut self, object: Ref, name: &str) -> Result<()> {
        self.spend(1)?;
        self.reached[object] = true;
        if self.ancestors.contains(&object) || self.barren.contains(&object) {
            return Ok(());
        }
        let (pickle, found, listed) = (self.pickle, self.found(), self.contents.others.len());
        self.ancestors.push(object);
        match &pickle.objects[object] {
            Object::Sequence(items) => self.members(numbered(items), name)?,
            Object::Dict(entries) => self.members(self.keyed(entries), name)?,
            Object::Call(call) => self.call(object, call, name)?,
            Object::Persistent(_) => self.contents.omitted.push(Omission::unread(name, "it is a bare storage")),
            Object::None => self.other(name, Some(Value::None)),
            &Object::Bool(flag) => self.other(name, Some(Value::Bool(flag))),
            &Object::Int(number) => self.other(name, Some(Value::Int(number))),
            &Object::Float(number) => self.other(name, Some(Value::Float(Real(number)))),
            Object::Text(_) => self.other(name, Some(Value::Text(pickle.text(object)))),
            Object::Bytes(_) => self.bytes(object, name),
            Object::Global(_) => self.other(name, None),
        }
        self.ancestors.pop();
        // What holds no tensor is listed by its own name, not by those of its parts.
        if self.found() == found && self.contents.others.len() > listed {
            self.contents.others.truncate(listed);
            self.other(name, None);
        }
        Ok(())
    }

    fn other(&mut self, name: &str, value: Option<Value>) {
        self.contents.others.push(name.into());
        self.contents.values.extend(value.map(|value| (name.into(), value)));
    }

    /// A key that is no text or integer stands for its place.
    fn keyed(&self, entries: &[Ref]) -> Members {
        let key = |nth: usize, key: Ref| match self.pickle.objects[key] {
            Object::Text(_) | Object::Int(_) | Object::Global(_) => self.pickle.text(key),
            _ => format!("#{nth}"),
        };
        entries.chunks_exact(2).enumerate().map(|(nth, pair)| (key(nth, pair[0]), pair[1])).collect()
    }

    fn members(&mut self, mut members: Members, name: &str) -> Result<()> {
        let count = members.len();
        members.retain(|(key, _)| key != PADDLE_NAMES);
        self.is_paddle |= members.len() < count;
        self.spend(count - members.len())?;
        members.into_iter().try_for_each(|(key, member)| {
            self.walk(member, &if name.is_empty() { key } else { format!("{name:.400}.{key}") })
        })
    }

    fn call(&mut self, object: Ref, call: &Call, name: &str) -> Result<()> {
        let pickle = self.pickle;
        if let Some(array) = Array::made_by(pickle, call) {
            return self.array(&array, name);
        }
        let (mut function, mut arguments) = (pickle.text(call.function), pickle.items(call.arguments));
        if let ("_rebuild_from_type_v2" | "_rebuild_parameter_with_state", &[_, _, _, state]) =
            (&function[..], arguments)
            && matches!(&pickle.objects[state], Object::Dict(attributes) if !attributes.is_empty())
        {
            self.other(&format!("{name}.__dict__"), None);
        }
        // A subclass of Tensor, or one with attributes, wraps the call that makes the plain tensor.
        if let ("_rebuild_from_type_v2", &[inner, _, inner_arguments, ..]) = (&function[..], arguments) {
            (function, arguments) = (pickle.text(inner), pickle.items(inner_arguments));
        }
        match (&function[..], arguments) {
            ("_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", _) => {
                let tensor = self.storages.tensor(pickle, arguments);
                self.add(name, tensor)
            }
            (
                "_rebuild_parameter" | "_rebuild_parameter_with_state" | "_rebuild_device_tensor_from_cpu_tensor",
                &[data, ..],
            ) => self.walk(data, name),
            // Paddle's two kinds of tensor: `tuple((name, array))` and `eval("data", {"data": array})`.
            ("tuple", &[pair]) if let &[_, array] = pickle.items(pair) => self.paddle_tensor(array, name),
            ("eval", &[_, scope])
                if let Object::Dict(entries) = &pickle.objects[scope]
                    && let [_, array] = entries[..] =>
            {
                self.paddle_tensor(array, name)
            }
            ("encode", _) => {
                self.bytes(object, name);
                Ok(())
            }
            (function, _) if OPAQUE.contains(&function) => {
                self.other(name, None);
                Ok(())
            }
            // The parts of a sparse, quantised or masked tensor mean nothing one by one.
            ("_load_from_bytes" | "_reconstruct" | "_reconstruct_array" | "_mareconstruct" | "_frombuffer", _) => {
                self.unread(name, &function)
            }
            (function, _) if function.starts_with("_rebuild") => self.unread(name, function),
            _ => self.instance(object, call, name),
        }
    }

    fn unread(&mut self, name: &str, function: &str) -> Result<()> {
        let cause = format!("it is made by {function}, which is not run: save a plain, dense tensor");
        self.contents.omitted.push(Omission::unread(name, &cause));
        Ok(())
    }

    fn paddle_tensor(&mut self, array: Ref, name: &str) -> Result<()> {
        self.is_paddle = true;
        self.walk(array, name)
    }

    /// Any other object: a named tuple, a dataclass, a module. Its entries and attributes are searched.
    fn instance(&mut self, object: Ref, call: &Call, name: &str) -> Result<()> {
        let (pickle, found) = (self.pickle, self.found());
        let (function, mut arguments) = (pickle.text(call.function), pickle.items(call.arguments));
        // PyTorch's own named tuples are made from a tuple and an empty dict.
        if let [tuple, extra] = *arguments
            && matches!(&pickle.objects[extra], Object::Dict(entries) if entries.is_empty())
            && matches!(pickle.objects[tuple], Object::Sequence(_))
        {
            arguments = pickle.items(tuple);
        }
        let mut members = [self.keyed(&call.entries), numbered(&call.items)].concat();
        if let "OrderedDict" | "defaultdict" = &function[..] {
            // Python 2 passes the entries as a list of pairs.
            let pairs = arguments.first().map_or(&[][..], |&list| pickle.items(list));
            self.spend(pairs.len())?;
            let entries: Vec<Ref> = pairs.iter().flat_map(|&pair| pickle.items(pair).iter().take(2)).copied().collect();
            members.extend(self.keyed(&entries));
            return self.members(members, name);
        }
        let attributes = call.state.map(|state| match &pickle.objects[state] {
            Object::Dict(entries) => self.keyed(entries),
            _ => vec![("state".into(), state)],
        });
        // A class that is both a dict and a dataclass saves each field three times.
        for more in [attributes.unwrap_or_default(), numbered(arguments)] {
            let (known, count): (HashSet<Ref>, _) = (members.iter().map(|member| member.1).collect(), members.len());
            let offered = more.len();
            members.extend(more.into_iter().filter(|member| !known.contains(&member.1)));
            self.spend(count + offered - members.len())?;
        }
        self.members(members, name)?;
        if self.found() == found {
            self.barren.insert(object);
            self.other(name, None);
        }
        Ok(())
    }

    fn array(&mut self, array: &Array, name: &str) -> Result<()> {
        let pickle = self.pickle;
        if !array.holds_numbers(pickle) {
            self.other(name, None);
            return self.members(numbered(pickle.items(array.data)), name);
        }
        let tensor = array.tensor(pickle, self.hints, self.is_paddle);
        if array.is_scalar() {
            self.other(name, tensor.ok().as_ref().map(scalar));
            return Ok(());
        }
        self.add(name, tensor)
    }

    fn add(&mut self, name: &str, tensor: Result<Tensor>) -> Result<()> {
        match tensor {
            Err(cause) => self.contents.omitted.push(Omission::unread(name, &cause.to_string())),
            Ok(tensor) => {
                let (bytes, shape) = (tensor.count() * tensor.dtype().size(), tensor.shape());
                ensure!(bytes <= self.allowance, "tensor {name:?}: its shape {shape:?} is far larger than its data");
                self.allowance -= bytes;
                ensure!(self.contents.tensors.insert(name.into(), tensor).is_none(), "two tensors are named {name:?}");
            }
        }
        Ok(())
    }
}
