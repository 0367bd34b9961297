//! What `torch.save` writes: a zip of a pickle and the storages that it refers to.

use std::collections::HashMap;

use lastbit_core::tensor::Storage;
use lastbit_core::{DType, Error, Result, Tensor, bail, ensure};

use super::archive::Archive;
use super::pickle::{self, Object, Ref};
use super::{Contents, byte_count};
use crate::cases::Value;
use crate::record::Real;

const DEEPEST: usize = 32;
const MOST_VISITS: usize = 1 << 18;

/// Views may repeat a storage: all tensors together may show this many bytes, plus `MOST_REPEATS` times the file's.
const ALWAYS_SHOWN: usize = 1 << 30;
const MOST_REPEATS: usize = 200;

pub(super) fn is_checkpoint(archive: &Archive) -> bool {
    archive.names.iter().any(|name| name.ends_with("/data.pkl"))
}

struct Walker<'a> {
    archive: &'a mut Archive,
    objects: &'a [Object],
    folder: String,
    big_endian: bool,
    storages: HashMap<(String, DType), Storage>,
    visits: usize,
    /// How many more bytes the tensors may show.
    allowance: usize,
    contents: Contents,
}

pub(super) fn parse(archive: &mut Archive) -> Result<Contents> {
    let folder = archive.names.iter().find_map(|name| name.strip_suffix("/data.pkl")).unwrap_or_default().to_string();
    let (objects, root) = pickle::parse(archive.member(&format!("{folder}/data.pkl"))?.as_ref())?;
    let big_endian = archive.member(&format!("{folder}/byteorder")).is_ok_and(|order| order.as_ref() == b"big");
    let mut walker = Walker {
        allowance: ALWAYS_SHOWN + MOST_REPEATS * archive.len(),
        archive,
        objects: &objects,
        folder,
        big_endian,
        storages: HashMap::new(),
        visits: 0,
        contents: Contents::default(),
    };
    walker.walk(root, "", 0)?;
    Ok(walker.contents)
}

fn plain_value(object: &Object) -> Option<Value> {
    Some(match *object {
        Object::None => Value::None,
        Object::Bool(flag) => Value::Bool(flag),
        Object::Int(number) => Value::Int(number),
        Object::Float(number) => Value::Float(Real(number)),
        Object::Text(ref text) => Value::Text(text.clone()),
        _ => return None,
    })
}

impl<'a> Walker<'a> {
    fn items(&self, object: Ref) -> &'a [Ref] {
        if let Object::Sequence(items) = &self.objects[object] { items } else { &[] }
    }

    fn text(&self, object: Ref) -> String {
        match &self.objects[object] {
            Object::Text(text) | Object::Global(text) => text.chars().take(400).collect(),
            Object::Int(number) => number.to_string(),
            _ => "?".into(),
        }
    }

    fn size(&self, object: Ref) -> Result<usize> {
        if let Object::Int(size @ 0..) = self.objects[object] {
            Ok(size as usize)
        } else {
            bail!("a size, stride or offset is no natural number")
        }
    }

    fn walk(&mut self, object: Ref, name: &str, depth: usize) -> Result<()> {
        self.visits += 1;
        ensure!(
            depth <= DEEPEST && self.visits <= MOST_VISITS,
            "it nests deeper than {DEEPEST}, or holds over {MOST_VISITS} objects"
        );
        let below = |key: String| if name.is_empty() { key } else { format!("{name:.400}.{key}") };
        match &self.objects[object] {
            Object::Sequence(items) => {
                (0..).zip(items).try_for_each(|(nth, &item)| self.walk(item, &below(format!("{nth}")), depth + 1))
            }
            Object::Dict(items) => {
                items.chunks_exact(2).try_for_each(|pair| self.walk(pair[1], &below(self.text(pair[0])), depth + 1))
            }
            &Object::Call(function, arguments) => match (self.text(function).as_str(), self.items(arguments)) {
                ("_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", arguments) => {
                    self.add(name, arguments)
                }
                ("_rebuild_parameter" | "_rebuild_parameter_with_state", [data, ..]) => {
                    self.walk(*data, name, depth + 1)
                }
                ("_rebuild_from_type_v2", [_, _, arguments, ..]) => self.add(name, self.items(*arguments)),
                ("OrderedDict" | "defaultdict" | "Size" | "device" | "set" | "_encode" | "encode", _) => Ok(()),
                (other, _) => {
                    bail!("it holds an object made by {other}, which is not run: save plain tensors, lists and dicts")
                }
            },
            other => {
                self.contents.values.extend(plain_value(other).map(|value| (name.into(), value)));
                Ok(())
            }
        }
    }

    fn add(&mut self, name: &str, arguments: &[Ref]) -> Result<()> {
        let tensor = self.tensor(arguments).map_err(|cause| Error(format!("tensor {name:?}: {cause}")))?;
        ensure!(self.contents.tensors.insert(name.into(), tensor).is_none(), "two tensors are named {name:?}");
        Ok(())
    }

    fn tensor(&mut self, arguments: &[Ref]) -> Result<Tensor> {
        let [storage, offset, shape, strides, rest @ ..] = arguments else { bail!("its description is incomplete") };
        let Object::Persistent(id) = self.objects[*storage] else { bail!("it has no storage") };
        let [_, kind, key, ..] = *self.items(id) else { bail!("it has no storage") };
        let is_negated = |&flags: &Ref| matches!(&self.objects[flags], Object::Dict(items) if !items.is_empty());
        ensure!(!rest.iter().any(is_negated), "it is a lazily negated view: call resolve_neg() before saving");
        let stated = rest.get(2).filter(|&&dtype| matches!(self.objects[dtype], Object::Global(_)));
        let dtype = match stated.map_or_else(|| self.text(kind), |&dtype| self.text(dtype)).trim_end_matches("Storage")
        {
            "Byte" => DType::UInt8,
            "Char" => DType::Int8,
            name => DType::parse(name)?,
        };
        let [shape, strides] = [shape, strides]
            .map(|&list| self.items(list).iter().take(99).map(|&n| self.size(n)).collect::<Result<Vec<_>>>());
        let (shape, strides, key) =
            (shape?, strides?.into_iter().map(|stride| stride as isize).collect::<Vec<_>>(), (self.text(key), dtype));
        if !self.storages.contains_key(&key) {
            let bytes = self.archive.member(&format!("{}/data/{}", self.folder, key.0))?;
            self.storages.insert(key.clone(), bytes.in_native_order(dtype, self.big_endian));
        }
        let storage = self.storages[&key].clone();
        let Some(left) = self.allowance.checked_sub(byte_count(dtype, &shape)?) else {
            bail!("its shape {shape:?} is far larger than its data")
        };
        self.allowance = left;
        Tensor::strided(dtype, &shape, &strides, self.size(*offset)?, storage)
    }
}
