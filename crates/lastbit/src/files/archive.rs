//! Zip archives. Stored members are mapped in place; compressed ones go through a temporary file.

use std::io::{Cursor, Read};

use indexmap::IndexSet;
use lastbit_core::{Error, Result, ensure};
use zip::{CompressionMethod, ZipArchive};

use super::Bytes;

/// An archive may always inflate to this many bytes, and beyond that to `MAX_INFLATION` times its size.
const ALWAYS_INFLATED: u64 = 256 << 20;
const MAX_INFLATION: u64 = 100;

/// How the record that ends an archive begins.
const END: &[u8] = b"PK\x05\x06\0\0\0\0";

pub(super) struct Archive {
    bytes: Bytes,
    zip: ZipArchive<Cursor<Bytes>>,
    pub names: IndexSet<String>,
    /// How many more bytes may be inflated.
    allowance: u64,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the zip archive is damaged or truncated: {cause}"))
}

impl Archive {
    pub fn open(bytes: Bytes) -> Result<Self> {
        let mut zip = ZipArchive::new(Cursor::new(bytes.clone())).map_err(damaged)?;
        // Of archives that follow each other, as in a distributed checkpoint, only one would be read.
        let directory = bytes.as_ref().get(zip.central_directory_start() as usize..).unwrap_or_default();
        ensure!(
            zip.offset() == 0 && directory.windows(END.len()).filter(|&window| window == END).nth(1).is_none(),
            "it holds several zip archives in a row: save one object to a file"
        );
        let (mut names, mut stored, mut inflated) = (IndexSet::new(), 0u64, 0u64);
        for index in 0..zip.len() {
            let member = zip.by_index_raw(index).map_err(damaged)?;
            let name = String::from_utf8_lossy(member.name_raw());
            ensure!(names.insert(name.to_string()), "two of its members are named {name}");
            let total = if member.compression() == CompressionMethod::Stored { &mut stored } else { &mut inflated };
            *total = total.saturating_add(member.size());
        }
        if stored > bytes.range.len() as u64 {
            return Err(damaged(format!("its members claim {stored} bytes, more than it has")));
        }
        let allowance = ALWAYS_INFLATED.max(MAX_INFLATION * bytes.range.len() as u64);
        ensure!(
            inflated <= allowance,
            "it would inflate to {} MiB, over {MAX_INFLATION} times its size: save it uncompressed",
            inflated >> 20
        );
        Ok(Self { bytes, zip, names, allowance })
    }

    pub fn len(&self) -> usize {
        self.bytes.range.len()
    }

    pub fn member(&mut self, name: &str) -> Result<Bytes> {
        let index = self.names.get_index_of(name).ok_or_else(|| damaged(format!("{name} is missing")))?;
        let member = self.zip.by_index(index).map_err(damaged)?;
        let size = member.size();
        if member.compression() == CompressionMethod::Stored {
            return self.bytes.part(member.data_start().ok_or_else(|| damaged(name))? as usize, size as usize);
        }
        self.allowance = self.allowance.checked_sub(size).ok_or_else(|| damaged("it inflates too far"))?;
        let mut file =
            tempfile::tempfile().map_err(|cause| Error::System(format!("no temporary file for {name}: {cause}")))?;
        let copied = std::io::copy(&mut member.take(size + 1), &mut file).map_err(damaged)?;
        ensure!(copied == size, "{name} does not inflate to the {size} bytes that the archive says");
        Bytes::of(&file)
    }
}
