//! The safetensors format: a length, a header, and the data. The library reads, checks and writes the header;
//! the data is mapped, and written a block at a time.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;
use lastbit_core::{DType, Error, Result, Tensor, bail, ensure};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::{Bytes, Contents, Omission, byte_count};
use crate::owned;
use crate::text::in_file;

/// The limit of the format's own library.
const MAX_HEADER: u64 = 100_000_000;

/// A dtype that the format lacks is stored as bytes, and named in the metadata under this and the tensor's name.
const DTYPE_OF: &str = "lastbit.dtype.";

/// Elements of fewer than eight `bits` are packed, the first in the lowest bits.
fn tensor(data: Bytes, dtype: DType, bits: usize, shape: &[usize]) -> Result<Tensor> {
    let bytes = byte_count(dtype, shape)?;
    match (bits, shape) {
        (8.., _) => Tensor::contiguous(dtype, shape, data.in_native_order(dtype, false)),
        // As PyTorch loads it.
        (4, &[ref others @ .., last]) if last % 2 == 0 => {
            Tensor::contiguous(DType::Float4E2M1Pair, &[others, &[last / 2]].concat(), Arc::new(data))
        }
        _ => {
            let byte = |at: usize| data.as_ref().get(at).copied().unwrap_or(0);
            let code = |first: usize| u16::from_le_bytes([byte(first / 8), byte(first / 8 + 1)]) >> (first % 8);
            let codes: Vec<u8> = (0..bytes).map(|nth| (code(nth * bits) % (1 << bits)) as u8).collect();
            Tensor::contiguous(dtype, shape, Arc::new(codes))
        }
    }
}

pub(super) fn parse(bytes: &Bytes) -> Result<Contents> {
    let Some(len) = bytes.as_ref().first_chunk().copied().map(u64::from_le_bytes) else {
        bail!("it is truncated before its header")
    };
    ensure!(len <= MAX_HEADER, TooLarge: "its header claims {len} bytes; the limit is {MAX_HEADER}");
    let mut data = bytes.part(8, bytes.len() - 8)?;
    let header: Metadata = serde_json::from_slice(data.split_off(len as usize)?.as_ref())
        .map_err(|cause| Error::Invalid(format!("bad header: {cause}")))?;
    let (claimed, present) = (header.data_len(), data.len());
    ensure!(present <= claimed, "its header says {claimed} bytes of data, but {present} follow");
    let metadata = header.metadata().clone().into_iter().flatten().collect();
    let mut contents = Contents { metadata, ..Contents::default() };
    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    entries.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    for (name, TensorInfo { dtype, shape, data_offsets: (first, end) }) in entries {
        let data = data.part(*first, end - first)?;
        let declared = contents.metadata.shift_remove(&format!("{DTYPE_OF}{name}")).filter(|_| *dtype == Dtype::U8);
        let declared = declared.filter(|own| DType::parse(own).is_ok_and(|own| own.size() == 1));
        match DType::parse(&declared.unwrap_or(dtype.to_string().replace("F4", "e2m1"))) {
            Ok(own) => {
                let tensor = tensor(data, own, dtype.bitsize(), shape).map_err(|cause| cause.within(&name));
                contents.tensors.insert(name, tensor?);
            }
            Err(cause) => contents.omitted.push(Omission::unread(&name, &cause.to_string())),
        }
    }
    Ok(contents)
}

fn header(
    tensors: &[(&str, &Tensor)],
    metadata: &IndexMap<String, String>,
) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let (mut entries, mut end, mut metadata) = (Vec::new(), 0, metadata.clone());
    for (name, tensor) in tensors {
        let (own, mut shape) = (tensor.dtype(), tensor.shape().to_vec());
        let code = own
            .name()
            .replace("complex", "c")
            .replace("bfloat", "bf")
            .replace("float", "f")
            .replace("uint", "u")
            .replace("int", "i");
        let code = code.trim_end_matches("fn").trim_end_matches("fnu").to_uppercase();
        let known = serde_json::from_value(code.into()).ok().filter(|dtype: &Dtype| dtype.bitsize() >= 8);
        let dtype = match (known, shape.last_mut()) {
            (Some(dtype), _) => dtype,
            (None, Some(last)) if own == DType::Float4E2M1Pair => {
                *last *= 2;
                Dtype::F4
            }
            (None, _) => {
                metadata.insert(format!("{DTYPE_OF}{name}"), own.into());
                Dtype::U8
            }
        };
        let data_offsets = (end, end + tensor.count() * own.size());
        entries.push((name.to_string(), TensorInfo { dtype, shape, data_offsets }));
        end = data_offsets.1;
    }
    let metadata = (!metadata.is_empty()).then(|| metadata.into_iter().collect());
    let mut header = serde_json::to_vec(&Metadata::new(metadata, entries)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok(header)
}

/// A name that repeats gets a number.
pub fn write<'a>(
    path: &Path,
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    metadata: &IndexMap<String, String>,
) -> Result<()> {
    let mut named: IndexMap<String, &Tensor> = IndexMap::new();
    for (name, tensor) in tensors {
        let mut names = [name.to_string()].into_iter().chain((2..).map(|nth| format!("{name}~{nth}")));
        named.insert(names.find(|name| !named.contains_key(name)).unwrap_or_default(), tensor);
    }
    let mut tensors: Vec<(&str, &Tensor)> = named.iter().map(|(name, tensor)| (&name[..], *tensor)).collect();
    // The widest go first, so that each is aligned.
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size()));
    let header = in_file(path, header(&tensors, metadata))?;
    owned::write_with(path, |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        tensors.iter().try_for_each(|(_, tensor)| {
            (0..tensor.count())
                .step_by(1 << 20)
                .try_for_each(|start| file.write_all(&tensor.bytes(start, (tensor.count() - start).min(1 << 20))))
        })
    })
    .map(drop)
}
