//! Tensor files. They are mapped, not loaded, and nothing in them is trusted or executed.

mod archive;
pub mod folder;
mod mindspore;
pub mod msprobe;
mod ndarray;
mod npy;
mod objects;
mod pickle;
pub mod safetensors;
pub mod statistics;
mod torch;

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;
use lastbit_core::tensor::{Storage, checked_count};
use lastbit_core::{DType, Error, Result, Tensor, bail, ensure};

use crate::cases::{Value, has_extension};
use crate::text::in_file;

const DTYPE_FLAGS: &str = "--dtype (diff) or --raw-dtype (judge)";

/// A tensor may have this many axes.
const MAX_AXES: usize = 64;

mod mapping {
    //! Unsafe because another process may change a mapped file.
    #![allow(unsafe_code)]

    pub fn map(file: &std::fs::File) -> std::io::Result<memmap2::Mmap> {
        // SAFETY: the bytes are only read as numbers, for which every pattern is valid. Shortening the
        // file meanwhile kills the process, as it does any program that maps files.
        unsafe { memmap2::Mmap::map(file) }
    }
}

/// A stretch of a file.
#[derive(Clone)]
pub struct Bytes {
    whole: Storage,
    range: std::ops::Range<usize>,
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        &(*self.whole).as_ref()[self.range.clone()]
    }
}

impl Bytes {
    pub fn new(whole: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..whole.as_ref().len(), whole: Arc::new(whole) }
    }

    fn of(file: &File) -> Result<Self> {
        mapping::map(file).map(Self::new).map_err(|cause| Error::System(cause.to_string()))
    }

    fn open(path: &Path) -> Result<Self> {
        File::open(path).map_err(|cause| Error::System(cause.to_string())).and_then(|file| Self::of(&file))
    }

    fn len(&self) -> usize {
        self.range.len()
    }

    /// Removes the first `len` bytes, and returns them.
    fn split_off(&mut self, len: usize) -> Result<Self> {
        self.part(0, len).inspect(|_| self.range.start += len)
    }

    fn part(&self, start: usize, len: usize) -> Result<Self> {
        let available = self.range.len().saturating_sub(start);
        ensure!(
            start <= self.range.len() && len <= available,
            "it is truncated: {len} bytes are needed, and {available} are left"
        );
        Ok(Self { whole: self.whole.clone(), range: self.range.start + start..self.range.start + start + len })
    }

    /// The bytes in this machine's order, which takes a copy if they are in the other.
    fn in_native_order(self, dtype: DType, big_endian: bool) -> Storage {
        if big_endian == cfg!(target_endian = "big") || dtype.size() == 1 {
            return Arc::new(self);
        }
        let mut swapped = self.as_ref().to_vec();
        swapped.chunks_exact_mut(dtype.part().unwrap_or(dtype).size()).for_each(<[u8]>::reverse);
        Arc::new(swapped)
    }
}

fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MAX_AXES, TooLarge: "a tensor has {} axes; the limit is {MAX_AXES}", shape.len());
    checked_count(shape)
        .and_then(|count| count.checked_mul(dtype.size()))
        .ok_or_else(|| Error::Invalid(format!("the shape {shape:?} overflows")))
}

/// Whether the first 64 KiB have a control character that no text or log has.
fn is_binary(bytes: &[u8]) -> bool {
    bytes.iter().take(1 << 16).any(|byte| matches!(byte, 0..=6 | 14..=25))
}

/// What a file does not say for itself.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Hints {
    pub dtype: Option<DType>,
    pub shape: Option<Vec<usize>>,
    /// Raw data is read as bytes, for a caller that learns its dtype and shape later and calls [`from_bytes`].
    #[serde(skip)]
    pub raw_as_bytes: bool,
}

/// A file or a tensor that was left out.
pub struct Omission {
    pub name: String,
    pub cause: String,
    /// It is a tensor, or may well hold some. A README does not.
    pub hides_tensors: bool,
}

impl Omission {
    fn unread(name: &str, cause: &str) -> Self {
        Self { name: name.into(), cause: cause.into(), hides_tensors: true }
    }
}

#[derive(Default)]
pub struct Contents {
    /// A file's only tensor may have no name.
    pub tensors: IndexMap<String, Tensor>,
    /// The plain values that a checkpoint holds beside its tensors, named as they are.
    pub values: IndexMap<String, Value>,
    /// The names of all its parts that hold no tensor.
    pub others: Vec<String>,
    pub omitted: Vec<Omission>,
    /// Where each tensor is.
    pub origins: HashMap<String, folder::Origin>,
    pub metadata: IndexMap<String, String>,
    /// The tensors that are flat only because nothing says their shape.
    pub shapeless: Vec<String>,
}

impl Contents {
    /// Gives a tensor this shape, if it has none of its own and as many elements.
    pub fn suggest_shape(&mut self, name: &str, shape: &[usize]) {
        if self.shapeless.iter().any(|known| known == name)
            && let Ok(shaped) = self.tensors[name].reshaped(shape)
        {
            self.tensors[name] = shaped;
        }
    }
}

fn raw(bytes: Bytes, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let (len, needed) = (bytes.len(), byte_count(dtype, shape)?);
    ensure!(needed == len, "it has {len} bytes, but {dtype} {shape:?} takes {needed}");
    Tensor::contiguous(dtype, shape, bytes.in_native_order(dtype, false))
}

/// Raw data that was read as bytes, now with its dtype and shape.
pub fn from_bytes(bytes: &Tensor, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    raw(Bytes::new(bytes.bytes(0, bytes.count()).into_owned()), dtype, shape)
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Npy,
    Zip,
    Safetensors,
    LegacyTorch,
    Pickle,
}

impl Format {
    /// By the content. The extension only tells a damaged file from raw data.
    fn of(bytes: &[u8], path: &Path, hints: &Hints) -> Result<Option<Self>> {
        // Raw data may begin as a pickle does, by chance.
        let may_be_raw = (hints.dtype.is_some() || hints.raw_as_bytes)
            && !bytes.ends_with(b".")
            && !has_extension(path, &["pt", "pth"]);
        Ok(Some(match bytes {
            _ if bytes.starts_with(npy::MAGIC) => Self::Npy,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Zip,
            [_, _, _, _, 0, 0, 0, 0, b'{', b'"', b' '..=0xff, ..] => Self::Safetensors,
            _ if torch::is_legacy(bytes) => Self::LegacyTorch,
            _ if has_extension(path, &["safetensors"]) => Self::Safetensors,
            [0x80, 2..=5, ..] if !may_be_raw => Self::Pickle,
            _ if has_extension(path, &["pt", "pth"]) => bail!("it does not begin as a file of torch.save does"),
            _ if has_extension(path, &["npy", "npz"]) => bail!("it does not begin as a NumPy file does"),
            _ => return Ok(None),
        }))
    }
}

/// Without a format, the bytes are raw data.
fn parse_as(format: Option<Format>, bytes: Bytes, hints: &Hints) -> Result<Contents> {
    let unnamed = |tensor| Contents { tensors: IndexMap::from([(String::new(), tensor)]), ..Contents::default() };
    match format {
        Some(Format::Npy) => npy::parse(&bytes, hints).map(unnamed),
        Some(Format::Zip) => match archive::Archive::open(bytes)? {
            mut archive if torch::is_checkpoint(&archive) => torch::parse(&mut archive, hints),
            mut archive => npy::parse_archive(&mut archive, hints),
        },
        Some(Format::Safetensors) => safetensors::parse(&bytes),
        Some(Format::LegacyTorch) => torch::parse_legacy(&bytes, hints),
        Some(Format::Pickle) => objects::parse(&bytes, hints),
        None => {
            let Some(dtype) = hints.dtype.or(hints.raw_as_bytes.then_some(DType::UInt8)) else {
                bail!(
                    "it is no known format; if it is raw data, name its dtype with {DTYPE_FLAGS}, or give judge the case file"
                )
            };
            let shape = hints.shape.as_deref().filter(|_| !hints.raw_as_bytes);
            let (shapeless, flat) =
                (shape.is_none().then(String::new).into_iter().collect(), [bytes.len() / dtype.size()]);
            Ok(Contents { shapeless, ..unnamed(raw(bytes, dtype, shape.unwrap_or(&flat))?) })
        }
    }
}

/// The tensors in some bytes.
pub fn parse(bytes: Bytes, path: &Path, hints: &Hints) -> Result<Contents> {
    parse_as(Format::of(bytes.as_ref(), path, hints)?, bytes, hints)
}

fn first_unread(contents: &Contents, path: &Path) -> Result<()> {
    let Some(Omission { name, cause, .. }) = contents.omitted.iter().find(|omission| omission.hides_tensors) else {
        return Ok(());
    };
    bail!("{}: {name}{}{cause}", path.display(), if name.is_empty() { "" } else { ": " })
}

/// What can be read of a file or a folder, and what was left out.
pub fn survey(path: &Path, hints: &Hints) -> Result<Contents> {
    let contents = if path.is_dir() { folder::read(path, hints)? } else { in_file(path, folder::lone(path, hints))? };
    if contents.tensors.is_empty() {
        first_unread(&contents, path)?;
        let cause = if path.is_dir() { "the folder holds no tensor file" } else { "it holds no tensor" };
        bail!("{}: {cause}", path.display());
    }
    Ok(contents)
}

/// The tensors of a file, or of every tensor file below a folder. One that cannot be read is an error.
pub fn read(path: &Path, hints: &Hints) -> Result<Contents> {
    let contents = survey(path, hints)?;
    first_unread(&contents, path).map(|()| contents)
}
