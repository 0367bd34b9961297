//! Files that appear whole or not at all, whatever a full disk or a kill interrupts.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use lastbit_core::Result;

use crate::text::in_file;

pub fn write_with(path: &Path, fill: impl FnOnce(&mut BufWriter<File>) -> std::io::Result<()>) -> Result<()> {
    // The name is fixed, so that a resumed run writes over what a killed one left.
    let draft = path.with_file_name(format!(".{}.part", path.file_name().unwrap_or_default().display()));
    let attempt = || {
        let mut file = BufWriter::new(File::create(&draft)?);
        fill(&mut file)?;
        // A network file system may report a full disk only now.
        file.into_inner()?.sync_data()?;
        std::fs::rename(&draft, path)
    };
    in_file(path, attempt().inspect_err(|_| drop(std::fs::remove_file(&draft))))
}

pub fn write(path: &Path, text: &str) -> Result<()> {
    write_with(path, |file| file.write_all(text.as_bytes()))
}
