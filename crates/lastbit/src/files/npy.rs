//! NumPy's `.npy`, and `.npz` archives of them.
//!
//! The header goes to a parser of Python literals. `npyz` would refuse files that NumPy reads: `<f1` from
//! `ml_dtypes`, `=f4`, and Python 2's `3L`.

use lastbit_core::tensor::row_major_strides;
use lastbit_core::{DType, Error, Result, Tensor, bail, ensure};
use py_literal::Value;

use super::archive::Archive;
use super::{Bytes, Contents, DTYPE_FLAGS, Hints, Omission, byte_count, is_binary};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
const MAX_HEADER: usize = 1 << 16;

/// A header of numbers opens two brackets. Each further one can double the time to parse it.
const MAX_BRACKETS: usize = 4;

pub(super) fn dtype_of(code: &str, hints: &Hints) -> Result<DType> {
    let hinted = |size: usize| hints.dtype.filter(|dtype| dtype.size() == size && dtype.unpacked().is_float());
    Ok(match (code.get(..1), code.get(1..).and_then(|size| size.parse::<usize>().ok())) {
        // NumPy has no bfloat16 or float8, so they are saved as raw bytes, or as integers.
        (Some("V"), Some(2)) => hinted(2).unwrap_or(DType::BFloat16),
        (Some("V"), Some(1)) => hinted(1)
            .ok_or_else(|| Error::Invalid(format!("it holds raw bytes: name their type with {DTYPE_FLAGS}")))?,
        (Some("f"), Some(1)) => DType::Float8E5M2,
        (Some("u" | "i"), Some(size @ 1..=2))
            if let Some(dtype) = hinted(size).filter(|dtype| *dtype != DType::Float16) =>
        {
            dtype
        }
        (Some("c"), Some(size @ (8 | 16))) => DType::parse(&format!("c{}", 8 * size))?,
        (Some("b"), Some(1)) => DType::Bool,
        (Some(kind @ ("f" | "i" | "u")), Some(size @ 1..=8)) => DType::parse(&format!("{kind}{}", 8 * size))?,
        _ => bail!("its dtype {code:?} is not a number type"),
    })
}

/// An array whose data is all of `data`.
pub(super) fn tensor(data: Bytes, dtype: DType, shape: &[usize], big_endian: bool, is_fortran: bool) -> Result<Tensor> {
    let (needed, present) = (byte_count(dtype, shape)?, data.len());
    ensure!(present <= needed, "its header says {needed} bytes of data, but {present} follow");
    let data = data.part(0, needed)?.in_native_order(dtype, big_endian);
    if !is_fortran {
        return Tensor::contiguous(dtype, shape, data);
    }
    let reversed: Vec<usize> = shape.iter().rev().copied().collect();
    Tensor::strided(dtype, shape, &row_major_strides(&reversed).into_iter().rev().collect::<Vec<_>>(), 0, data)
}

pub(super) fn parse(bytes: &Bytes, hints: &Hints) -> Result<Tensor> {
    let (start, len) = match bytes.as_ref().strip_prefix(MAGIC) {
        Some(&[1, _, a, b, ..]) => (10, usize::from(u16::from_le_bytes([a, b]))),
        Some(&[2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => bail!("it is truncated, or not of .npy version 1, 2 or 3"),
    };
    ensure!(len <= MAX_HEADER, TooLarge: "its header claims {len} bytes; the limit is {MAX_HEADER}");
    let mut rest = bytes.clone();
    rest.split_off(start)?;
    // Python 2 wrote sizes as `3L`, and some writers in C pad with zeros.
    let header = String::from_utf8_lossy(rest.split_off(len)?.as_ref()).replace(['L', '\0', '\n'], " ");
    ensure!(header.matches(['(', '[', '{']).count() <= MAX_BRACKETS, "it holds records, not numbers");
    let Ok(Value::Dict(fields)) = header.trim().parse() else { bail!("its header is no Python dict") };
    let field = |key: &str| {
        let field = fields.iter().find(|field| field.0.as_string().is_some_and(|own| own == key));
        field.map(|field| &field.1).ok_or_else(|| Error::Invalid(format!("its header has no {key}")))
    };
    let Some(descr) = field("descr")?.as_string() else { bail!("it holds records, not numbers") };
    let dtype = dtype_of(descr.trim_start_matches(['<', '>', '|', '=']), hints)?;
    let size = |size: &Value| usize::try_from(size.as_integer()?).ok();
    let shape = field("shape")?.as_tuple().and_then(|sizes| sizes.iter().map(size).collect::<Option<Vec<_>>>());
    let Some(shape) = shape else { bail!("its header's shape is not a list of sizes") };
    let Some(is_fortran) = field("fortran_order")?.as_boolean() else {
        bail!("its fortran_order is neither True nor False")
    };
    tensor(rest, dtype, &shape, descr.starts_with('>'), is_fortran)
}

pub(super) fn parse_archive(archive: &mut Archive, hints: &Hints) -> Result<Contents> {
    let mut contents = Contents::default();
    if !archive.names.is_empty() && !archive.names.iter().any(|name| name.ends_with(".npy")) {
        contents.omitted.push(Omission::unread("", "it is a zip archive of neither NumPy nor torch.save"));
        return Ok(contents);
    }
    for name in archive.names.clone() {
        match name.strip_suffix(".npy") {
            Some(stem) => match parse(&archive.member(&name)?, hints) {
                Ok(tensor) => drop(contents.tensors.insert(stem.into(), tensor)),
                Err(cause) => contents.omitted.push(Omission::unread(stem, &cause.to_string())),
            },
            None if name.ends_with('/') => {}
            None if is_binary(archive.member(&name)?.as_ref()) => {
                contents.omitted.push(Omission::unread(&name, "it is no .npy file"))
            }
            None => contents.others.push(name),
        }
    }
    Ok(contents)
}
