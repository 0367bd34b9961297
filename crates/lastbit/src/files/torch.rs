//! What `torch.save` writes: a pickle, and the storages that it refers to. Since PyTorch 1.6 they are the
//! members of a zip archive; in the legacy format they follow each other.

use std::collections::HashMap;

use lastbit_core::tensor::Storage;
use lastbit_core::{DType, Error, Result, Tensor, bail, ensure};

use super::archive::Archive;
use super::pickle::{Object, Pickle, Ref};
use super::{Bytes, Contents, Hints, Omission, byte_count, objects};

/// The number that a legacy file pickles first.
const LEGACY_MAGIC: [u8; 10] = [0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19];

/// The data of a pickle's tensors, by their keys.
#[derive(Default)]
pub(super) struct Storages {
    data: HashMap<String, Bytes>,
    big_endian: bool,
    /// Many views may share a storage whose bytes had to be swapped or decoded.
    native: HashMap<(String, DType), Storage>,
    inline: HashMap<Ref, (DType, Storage)>,
}

pub(super) fn is_checkpoint(archive: &Archive) -> bool {
    archive.names.iter().any(|name| name.ends_with("/data.pkl"))
}

pub(super) fn is_legacy(bytes: &[u8]) -> bool {
    bytes.starts_with(&[0x80]) && bytes.windows(LEGACY_MAGIC.len()).take(16).any(|window| window == LEGACY_MAGIC)
}

pub(super) fn parse(archive: &mut Archive, hints: &Hints) -> Result<Contents> {
    let folder = archive.names.iter().find_map(|name| name.strip_suffix("/data.pkl")).unwrap_or_default().to_string();
    let pickle = Pickle::parse(&archive.member(&format!("{folder}/data.pkl"))?)?;
    let big_endian = archive.member(&format!("{folder}/byteorder")).is_ok_and(|order| order.as_ref() == b"big");
    let (mut storages, prefix) = (Storages { big_endian, ..Storages::default() }, format!("{folder}/data/"));
    for name in archive.names.clone() {
        if let Some(key) = name.strip_prefix(&prefix) {
            storages.data.insert(key.into(), archive.member(&name)?);
        }
    }
    let mut contents = objects::contents(&pickle, storages, archive.len(), hints)?;
    if archive.names.iter().any(|name| name.starts_with(&format!("{folder}/constants/"))) {
        contents.omitted.push(Omission::unread("constants", "the constants of TorchScript code are not read"));
    }
    Ok(contents)
}

pub(super) fn parse_legacy(bytes: &Bytes, hints: &Hints) -> Result<Contents> {
    let (pickle, storages) = legacy(bytes)?;
    objects::contents(&pickle, storages, bytes.len(), hints)
}

/// Five pickles, of which the fourth is what was saved and the fifth lists the storages that follow.
fn legacy(bytes: &Bytes) -> Result<(Pickle, Storages)> {
    let mut rest = bytes.clone();
    let mut next = || Pickle::parse(&rest).and_then(|pickle| rest.split_off(pickle.bytes.len()).map(|_| pickle));
    for _magic_version_system in 0..3 {
        next()?;
    }
    let (pickle, keys) = (next()?, next()?);
    let ids = pickle.objects.iter().filter_map(|object| match *object {
        Object::Persistent(id) if let [_, class, key, ..] = *pickle.items(id) => Some((pickle.text(key), class)),
        _ => None,
    });
    let (classes, mut storages): (HashMap<_, _>, _) = (ids.collect(), Storages::default());
    for key in keys.items(keys.root).iter().map(|&key| keys.text(key)) {
        let Some(&class) = classes.get(&key) else { bail!("no tensor refers to its storage {key}") };
        let count = rest.split_off(8)?.as_ref().iter().rev().fold(0, |count, &byte| count << 8 | usize::from(byte));
        storages.data.insert(key, rest.split_off(count.saturating_mul(element_size(&pickle.text(class))?))?);
    }
    ensure!(rest.len() == 0, "{} bytes follow its last storage", rest.len());
    Ok((pickle, storages))
}

/// Of a storage's class, or of a dtype's name.
fn dtype_of(name: &str) -> Result<DType> {
    match name.trim_end_matches("Storage") {
        "Byte" | "Untyped" => Ok(DType::UInt8),
        "Char" => Ok(DType::Int8),
        name => DType::parse(name),
    }
}

/// A storage that cannot be read must still be stepped over.
fn element_size(class: &str) -> Result<usize> {
    match class.trim_end_matches("Storage") {
        "QInt32" => Ok(4),
        "QInt8" | "QUInt8" | "QUInt4x2" | "QUInt2x4" => Ok(1),
        _ => dtype_of(class).map(DType::size),
    }
}

impl Storages {
    /// A storage that the pickle refers to by its key. `stated` overrides the dtype of its class.
    fn referred(&mut self, pickle: &Pickle, storage: Ref, stated: Option<DType>) -> Result<(DType, Storage)> {
        let Object::Persistent(id) = pickle.objects[storage] else { bail!("it has no storage") };
        let [_, class, key, ref rest @ ..] = *pickle.items(id) else { bail!("it has no storage") };
        let is_view = rest.get(2).is_some_and(|&view| !pickle.items(view).is_empty());
        ensure!(!is_view, "its storage is a view, as before PyTorch 0.4: load it and save it again");
        let (key, dtype) = (pickle.text(key), stated.map_or_else(|| dtype_of(&pickle.text(class)), Ok)?);
        let bytes = self.data.get(&key).ok_or_else(|| Error::Invalid(format!("its storage {key} is missing")))?;
        let native = self.native.entry((key, dtype));
        Ok((dtype, native.or_insert_with(|| bytes.clone().in_native_order(dtype, self.big_endian)).clone()))
    }

    /// Under plain `pickle.dump`, each storage is a legacy file of its own inside the pickle.
    fn storage(&mut self, pickle: &Pickle, storage: Ref, stated: Option<DType>) -> Result<(DType, Storage)> {
        let Some(&[file]) = pickle.call_of(storage, "_load_from_bytes").map(|call| pickle.items(call.arguments)) else {
            return self.referred(pickle, storage, stated);
        };
        if let Some(known) = self.inline.get(&file) {
            return Ok(known.clone());
        }
        let (inner, mut storages) = legacy(&pickle.data(file)?)?;
        storages.referred(&inner, inner.root, stated).inspect(|read| drop(self.inline.insert(file, read.clone())))
    }

    /// From the arguments of `_rebuild_tensor`, in any of its versions.
    pub fn tensor(&mut self, pickle: &Pickle, arguments: &[Ref]) -> Result<Tensor> {
        let [storage, offset, shape, strides, ref rest @ ..] = *arguments else {
            bail!("its description is incomplete")
        };
        let stated = rest.get(2).filter(|&&dtype| matches!(pickle.objects[dtype], Object::Global(_)));
        let stated = stated.map(|&dtype| dtype_of(&pickle.text(dtype))).transpose()?;
        let (dtype, storage) = self.storage(pickle, storage, stated)?;
        let is_negated = |&flags: &Ref| matches!(&pickle.objects[flags], Object::Dict(items) if !items.is_empty());
        ensure!(
            !rest.iter().any(is_negated),
            "it is a lazily negated or conjugated view: call resolve_neg() and resolve_conj() before saving"
        );
        let shape = pickle.sizes(shape)?;
        byte_count(dtype, &shape)?;
        let strides: Vec<isize> = pickle.sizes(strides)?.into_iter().map(|stride| stride as isize).collect();
        Tensor::strided(dtype, &shape, &strides, pickle.size(offset)?, storage)
    }
}
