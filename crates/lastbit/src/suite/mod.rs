//! The audit of a test suite: what an assertion's tolerance is worth, and the report on all assertions.

mod comparison;
mod flakiness;
mod page;
mod summary;
mod terminal;

use std::path::{Path, PathBuf};

use lastbit_core::Result;

pub use comparison::{Comparison, Tolerance};
pub use summary::Suite;
pub use terminal::summary;

use crate::owned;
use crate::sweep::store::FILE_NAME;
use crate::text::in_file;

/// The audit's page, and that of the suite's own checks.
pub type Pages = (PathBuf, Option<PathBuf>);

/// Writes `audit.jsonl`, as a copy of `lines`, and `report.html`.
///
/// If the suite calls `check` too, `checks` is the page of those results, which gets another name. Otherwise their
/// empty reports are removed.
pub fn write(folder: &Path, lines: &Path, suite: &Suite, checks: Option<&Path>) -> Result<Pages> {
    let copy = |source: &Path, name: &str| {
        owned::write_with(&folder.join(name), |file| std::io::copy(&mut std::fs::File::open(source)?, file).map(drop))
    };
    let checks = checks.map(|page| copy(page, "checks.html")).transpose()?;
    if checks.is_none() {
        owned::clear(folder);
        let results = folder.join(FILE_NAME);
        if results.metadata().is_ok_and(|file| file.len() == 0) {
            in_file(&results, std::fs::remove_file(&results))?;
        }
    }
    copy(lines, "audit.jsonl")?;
    Ok((owned::write(&folder.join("report.html"), page::page(suite))?, checks))
}
