//! NumPy's `.npy`, and `.npz` archives of them.

use indexmap::IndexMap;
use lastbit_core::tensor::row_major_strides;
use lastbit_core::{DType, Error, Result, Tensor, bail, ensure};

use super::archive::Archive;
use super::{Bytes, DTYPE_FLAGS, Hints, byte_count};

const LONGEST_HEADER: usize = 1 << 16;

/// What follows `'key':` in the header, which is a Python dict.
fn field<'a>(header: &'a str, key: &str) -> Result<&'a str> {
    let after = ['\'', '"'].into_iter().find_map(|quote| header.split_once(&format!("{quote}{key}{quote}")));
    let value = after.and_then(|(_, rest)| rest.trim_start().strip_prefix(':'));
    value.map(str::trim_start).ok_or_else(|| Error(format!("its header has no {key}")))
}

fn dtype_of(code: &str, hints: &Hints) -> Result<DType> {
    let hinted = |size: usize| hints.dtype.filter(|dtype| dtype.size() == size && dtype.is_float());
    Ok(match (code.get(..1), code.get(1..).and_then(|size| size.parse::<usize>().ok())) {
        // NumPy has no bfloat16 or float8, so they are saved as raw bytes, or as integers.
        (Some("V"), Some(2)) => hinted(2).unwrap_or(DType::BFloat16),
        (Some("V"), Some(1)) => {
            hinted(1).ok_or_else(|| Error(format!("it holds raw bytes: name their float8 type with {DTYPE_FLAGS}")))?
        }
        (Some("f"), Some(1)) => DType::Float8E5M2,
        (Some("u" | "i"), Some(size @ 1..=2))
            if let Some(dtype) = hinted(size).filter(|dtype| *dtype != DType::Float16) =>
        {
            dtype
        }
        (Some("b"), Some(1)) => DType::Bool,
        (Some(kind @ ("f" | "i" | "u")), Some(size @ 1..=8)) => DType::parse(&format!("{kind}{}", 8 * size))?,
        _ => bail!("its dtype {code:?} is not a real number type"),
    })
}

pub(super) fn parse(bytes: &Bytes, hints: &Hints) -> Result<Tensor> {
    let (start, len) = match *bytes.as_ref() {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, a, b, ..] => (10, usize::from(u16::from_le_bytes([a, b]))),
        [0x93, b'N', b'U', b'M', b'P', b'Y', 2 | 3, _, a, b, c, d, ..] => {
            (12, u32::from_le_bytes([a, b, c, d]) as usize)
        }
        _ => bail!("it is truncated, or not of .npy version 1, 2 or 3"),
    };
    ensure!(len <= LONGEST_HEADER, "its header claims {len} bytes; the limit is {LONGEST_HEADER}");
    let header = String::from_utf8_lossy(bytes.part(start, len)?.as_ref()).into_owned();
    let descr = field(&header, "descr")?.strip_prefix(['\'', '"']).and_then(|rest| rest.split(['\'', '"']).next());
    let Some(descr) = descr else { bail!("it holds records, not numbers") };
    let dtype = dtype_of(descr.trim_start_matches(['<', '>', '|', '=']), hints)?;
    let sizes =
        field(&header, "shape")?.strip_prefix('(').and_then(|rest| rest.split_once(')')).map(|(sizes, _)| sizes);
    let size = |size: &str| size.trim().trim_end_matches('L').parse::<usize>().ok();
    let shape = sizes.and_then(|sizes| {
        sizes.split(',').filter(|size| !size.trim().is_empty()).map(size).collect::<Option<Vec<_>>>()
    });
    let Some(shape) = shape else { bail!("its header's shape is not a list of sizes") };

    let (needed, present) = (byte_count(dtype, &shape)?, bytes.range.len() - start - len);
    ensure!(present <= needed, "its header says {needed} bytes of data, but {present} follow");
    let data = bytes.part(start + len, needed)?.in_native_order(dtype, descr.starts_with('>'));
    let order = field(&header, "fortran_order")?;
    ensure!(order.starts_with("True") || order.starts_with("False"), "its fortran_order is neither True nor False");
    if order.starts_with("False") {
        return Tensor::contiguous(dtype, &shape, data);
    }
    let reversed: Vec<usize> = shape.iter().rev().copied().collect();
    Tensor::strided(dtype, &shape, &row_major_strides(&reversed).into_iter().rev().collect::<Vec<_>>(), 0, data)
}

pub(super) fn parse_archive(archive: &mut Archive, hints: &Hints) -> Result<IndexMap<String, Tensor>> {
    let mut tensors = IndexMap::new();
    for name in archive.names.clone() {
        if let Some(stem) = name.strip_suffix(".npy") {
            let tensor = archive
                .member(&name)
                .and_then(|bytes| parse(&bytes, hints))
                .map_err(|cause| Error(format!("{name}: {cause}")))?;
            tensors.insert(stem.into(), tensor);
        }
    }
    Ok(tensors)
}
