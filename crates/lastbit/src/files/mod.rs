//! Tensor files. They are mapped, not loaded, and nothing in them is trusted or executed.

mod archive;
mod npy;
mod pickle;
pub mod safetensors;
mod torch;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;
use lastbit_core::tensor::{Storage, checked_count};
use lastbit_core::{DType, Error, Result, Tensor, bail, ensure};

use crate::cases::{Value, files_below, has_extension};
use crate::text::in_file;

const EXTENSIONS: [&str; 7] = ["npy", "npz", "safetensors", "pt", "pth", "bin", "raw"];

const DTYPE_FLAGS: &str = "--dtype (diff) or --raw-dtype (judge)";

/// A tensor may have this many axes.
const MOST_AXES: usize = 64;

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
        mapping::map(file).map(Self::new).map_err(|cause| Error(cause.to_string()))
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
        swapped.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
        Arc::new(swapped)
    }
}

fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MOST_AXES, "a tensor has {} axes; the limit is {MOST_AXES}", shape.len());
    checked_count(shape)
        .and_then(|count| count.checked_mul(dtype.size()))
        .ok_or_else(|| Error(format!("the shape {shape:?} overflows")))
}

/// What a file does not say for itself.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Hints {
    pub dtype: Option<DType>,
    pub shape: Option<Vec<usize>>,
}

#[derive(Default)]
pub struct Contents {
    /// A file's only tensor may have no name.
    pub tensors: IndexMap<String, Tensor>,
    /// What a `.pt` file holds beside its tensors, named as they are.
    pub values: IndexMap<String, Value>,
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

fn raw(bytes: Bytes, hints: &Hints) -> Result<Tensor> {
    let Some(dtype) = hints.dtype else {
        bail!("it is no known format; if it is raw data, name its dtype with {DTYPE_FLAGS}")
    };
    let len = bytes.range.len();
    let shape = hints.shape.clone().unwrap_or(vec![len / dtype.size()]);
    ensure!(
        byte_count(dtype, &shape)? == len,
        "it has {len} bytes, but {dtype} {shape:?} takes {}",
        byte_count(dtype, &shape)?
    );
    Tensor::contiguous(dtype, &shape, bytes.in_native_order(dtype, false))
}

/// The tensors in some bytes. The format is told by the content, and failing that by the extension.
pub fn parse(bytes: Bytes, path: &Path, hints: &Hints) -> Result<Contents> {
    let unnamed = |tensor| IndexMap::from([(String::new(), tensor)]);
    let tensors = match bytes.as_ref() {
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => unnamed(npy::parse(&bytes, hints)?),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => {
            let mut archive = archive::Archive::open(bytes)?;
            if torch::is_checkpoint(&archive) {
                return torch::parse(&mut archive);
            }
            npy::parse_archive(&mut archive, hints)?
        }
        _ if has_extension(path, &["safetensors"]) => return safetensors::parse(&bytes),
        _ if has_extension(path, &["pt", "pth"]) => {
            bail!("it is not the zip file that torch.save has written since PyTorch 1.6")
        }
        _ if has_extension(path, &["npy", "npz"]) => bail!("it does not begin as a NumPy file does"),
        _ => {
            let shapeless = hints.shape.is_none().then(String::new).into_iter().collect();
            return Ok(Contents { tensors: unnamed(raw(bytes, hints)?), shapeless, ..Contents::default() });
        }
    };
    Ok(Contents { tensors, ..Contents::default() })
}

/// The tensors of a file, or of every tensor file below a folder, named by their paths.
pub fn read(path: &Path, hints: &Hints) -> Result<Contents> {
    if !path.is_dir() {
        let contents = in_file(path, parse(in_file(path, Bytes::of(&in_file(path, File::open(path))?))?, path, hints))?;
        ensure!(!contents.tensors.is_empty(), "{}: it holds no tensor", path.display());
        return Ok(contents);
    }
    let mut all = Contents::default();
    for file in files_below(path)?.into_iter().filter(|file| has_extension(file, &EXTENSIONS)) {
        let stem = file.strip_prefix(path).unwrap_or(&file).with_extension("").display().to_string();
        let Contents { tensors, values, shapeless, .. } = read(&file, hints)?;
        all.values.extend(values.into_iter().map(|(name, value)| (format!("{stem}/{name}"), value)));
        all.shapeless.extend(shapeless.iter().map(|_| stem.clone()));
        let alone = tensors.len() == 1;
        for (name, tensor) in tensors {
            let name = if alone { stem.clone() } else { format!("{stem}/{name}") };
            ensure!(
                all.tensors.insert(name.clone(), tensor).is_none(),
                "{}: two files hold a tensor named {name}",
                path.display()
            );
        }
    }
    ensure!(!all.tensors.is_empty(), "{}: the folder holds no tensor file", path.display());
    Ok(all)
}
