//! The cases of PyTorch's operator database. Only the installed PyTorch knows them.

use std::path::Path;
use std::process::{Command, Stdio};

use lastbit_core::{DType, Error, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Body, Case};

/// What stands for the database where a case file is named.
pub const NAME: &str = "opinfo";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub operator: String,
    pub dtype: DType,
    pub index: usize,
}

impl Sample {
    /// As a record has it. [`operator_in`] reads it back.
    pub fn call(&self) -> String {
        format!("{}, sample {}", self.operator, self.index + 1)
    }
}

/// The operator of a record's call, if the record is from the database.
pub fn operator_in(record: &crate::record::Record) -> Option<&str> {
    record.call.split_once(", sample ").map(|(operator, _)| operator).filter(|_| record.source == NAME)
}

/// A file of that name comes first, since it always has.
pub fn is_named_by(path: &Path) -> bool {
    path == Path::new(NAME) && !path.exists()
}

pub fn cases(python: &Path) -> Result<Vec<Case>> {
    let listing = Command::new(python).args(["-m", "lastbit._worker.opinfo"]).stdin(Stdio::null()).output();
    let listing = listing.map_err(|cause| Error::System(format!("cannot run {}: {cause}", python.display())))?;
    let complaint = String::from_utf8_lossy(&listing.stderr);
    ensure!(listing.status.success(), "{NAME}: {}", complaint.trim().lines().last().unwrap_or("it cannot be listed"));
    let samples = String::from_utf8_lossy(&listing.stdout);
    let samples = samples.lines().filter_map(|line| serde_json::from_str(line).ok());
    let case =
        |(sample, number)| Case { number, line: number, ..Case::whole_file(NAME.as_ref(), Body::Sample(sample)) };
    Ok(samples.zip(1..).map(case).collect())
}
