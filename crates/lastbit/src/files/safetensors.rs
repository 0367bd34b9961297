//! The safetensors format: a length, a JSON header, and the data.

use std::io::Write;
use std::path::Path;

use indexmap::IndexMap;
use lastbit_core::{DType, Error, Result, Tensor, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Bytes, Contents, byte_count};
use crate::text::in_file;

const LONGEST_HEADER: u64 = 16 << 20;
const METADATA: &str = "__metadata__";

#[derive(Serialize, Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [usize; 2],
}

pub(super) fn parse(bytes: &Bytes) -> Result<Contents> {
    let Some(len) = bytes.as_ref().first_chunk().copied().map(u64::from_le_bytes) else {
        bail!("it is truncated before its header")
    };
    ensure!(len <= LONGEST_HEADER, "its header claims {len} bytes; the limit is {LONGEST_HEADER}");
    let (header, start) = (bytes.part(8, len as usize)?, 8 + len as usize);
    let bad_header = |cause| Error(format!("bad header: {cause}"));
    let entries: IndexMap<String, &serde_json::value::RawValue> =
        serde_json::from_slice(header.as_ref()).map_err(bad_header)?;
    let mut contents = Contents::default();
    for (name, entry) in entries {
        if name == METADATA {
            contents.metadata = serde_json::from_str::<Option<_>>(entry.get()).map_err(bad_header)?.unwrap_or_default();
            continue;
        }
        let tensor = || {
            let Entry { dtype, shape, data_offsets: [first, end] } =
                serde_json::from_str(entry.get()).map_err(bad_header)?;
            let dtype = DType::parse(&dtype)?;
            let needed = byte_count(dtype, &shape)?;
            ensure!(
                end.checked_sub(first) == Some(needed),
                "bytes {first} to {end} are not the {needed} that {dtype} {shape:?} takes"
            );
            Tensor::contiguous(
                dtype,
                &shape,
                bytes.part(start.saturating_add(first), needed)?.in_native_order(dtype, false),
            )
        };
        contents.tensors.insert(name.clone(), tensor().map_err(|cause| Error(format!("{name}: {cause}")))?);
    }
    let claimed = contents.tensors.values().map(|tensor| tensor.count() * tensor.dtype().size());
    let (claimed, present) = (claimed.fold(0, usize::saturating_add), bytes.range.len() - start);
    ensure!(claimed == present, "its header says {claimed} bytes of data, but {present} follow");
    Ok(contents)
}

fn code(dtype: DType) -> String {
    let name = dtype.name().replace("e4m3fn", "e4m3").replace("bfloat", "bf").replace("float", "f");
    name.replace("uint", "u").replace("int", "i").to_uppercase()
}

pub fn write<'a>(
    path: &Path,
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    metadata: &IndexMap<String, String>,
) -> Result<()> {
    // The widest go first, so that each is aligned.
    let mut tensors: Vec<(&str, &Tensor)> = tensors.into_iter().collect();
    let (mut header, mut end) =
        (serde_json::Map::from_iter(tensors.iter().map(|(name, _)| (name.to_string(), ().into()))), 0);
    ensure!(header.len() == tensors.len(), "{}: two tensors have one name", path.display());
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size()));
    for (name, tensor) in &tensors {
        let data_offsets = [end, end + tensor.count() * tensor.dtype().size()];
        header[*name] =
            serde_json::json!(Entry { dtype: code(tensor.dtype()), shape: tensor.shape().into(), data_offsets });
        end = data_offsets[1];
    }
    header.insert(METADATA.into(), serde_json::json!(metadata));
    let mut header = serde_json::Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let write_all = || {
        let mut file = std::io::BufWriter::new(std::fs::File::create(path)?);
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        for (_, tensor) in &tensors {
            (0..tensor.count())
                .step_by(1 << 20)
                .try_for_each(|start| file.write_all(&tensor.bytes(start, (tensor.count() - start).min(1 << 20))))?;
        }
        file.flush()
    };
    in_file(path, write_all())
}
