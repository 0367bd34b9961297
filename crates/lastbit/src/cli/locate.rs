//! `locate`. Whole models are Python's, so this only starts the package on them.

use std::process::{Command, Stdio};

use lastbit_core::{Error, Result, bail};

use super::options::Locate;
use super::run::{Environment, default_folder};
use crate::sweep::store::{Existing, ensure_usable};
use crate::text::in_file;

/// What the package adds to its exit status, to tell it from Python's own failures.
const FINISHED: i32 = 10;

pub fn locate(mut options: Locate, environment: Environment) -> Result<u8> {
    for path in [&options.port, &options.original].into_iter().chain(&options.inputs) {
        in_file(path, path.metadata())?;
    }
    let existing = if options.overwrite { Existing::Overwrite } else { Existing::Refuse };
    let folder = options.out.get_or_insert_with(|| default_folder(existing));
    ensure_usable(folder, existing)?;
    let (python, request) =
        (&environment.python, serde_json::to_string(&options).map_err(|e| Error::System(e.to_string()))?);
    let advice = "This needs the lastbit Python package and PyTorch; LASTBIT_PYTHON names the Python that has them.";
    let status = Command::new(python).args(["-m", "lastbit._models.command", &request]).stdin(Stdio::null()).status();
    let status =
        status.map_err(|cause| Error::System(format!("cannot run {}: {cause}\n{advice}", python.display())))?;
    match status.code() {
        Some(code) if (FINISHED..=FINISHED + 2).contains(&code) => Ok((code - FINISHED) as u8),
        Some(_) => bail!("{} ended without a result ({status}).\n{advice}", python.display()),
        None => {
            super::warn(&format!("a model killed its process ({status})"));
            Ok(1)
        }
    }
}
