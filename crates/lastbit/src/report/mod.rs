//! Every report is rendered from `results.jsonl`, a record at a time.

mod alignment;
pub mod baseline;
mod escaping;
mod html;
pub mod json;
mod junit;
pub mod markdown;
mod matrix;
pub mod message;
pub mod next_steps;
mod refusals;
mod story;
mod summary;
pub mod terminal;

use std::io;
use std::path::Path;

use lastbit_core::numbers::Short;
use lastbit_core::{Error, Result};

use crate::owned;
use crate::record::{Pair, Record};
use crate::sweep::store;
pub use crate::text::printable;
pub use refusals::Refusals;
pub use summary::Summary;

/// Writes `report.md`, `report.html` and `junit.xml` beside the results.
pub fn render(results: &Path) -> Result<Summary> {
    let folder = if results.is_dir() { results } else { results.parent().unwrap_or(results) };
    let (mut summary, mut matrix) = (Summary::default(), matrix::Matrix::default());
    store::read(results, |record| {
        matrix.add(&record);
        summary.add(record);
        Ok(())
    })?;
    store::free_report_names(folder)?;
    let mut report = markdown::report(&summary);
    if let Some(text) = matrix.text() {
        let written = owned::write(&folder.join("operators.md"), &text)?;
        report += &format!("\n[Each operator by dtype]({})\n", written.file_name().unwrap_or_default().display());
    }
    owned::write(&folder.join("report.md"), &report)?;
    owned::write_with(&folder.join("report.html"), |file| html::write(file, results, &summary))?;
    owned::write_with(&folder.join("junit.xml"), |file| junit::write(file, results, &summary))?;
    Ok(summary)
}

fn each_record(results: &Path, mut write: impl FnMut(&Record) -> io::Result<()>) -> io::Result<()> {
    let read = store::read(results, |record| write(&record).map_err(|cause| Error::System(cause.to_string())));
    read.map(drop).map_err(io::Error::other)
}

pub fn figures(pair: &Pair) -> String {
    let [largest, mean, mere, ulps] =
        [pair.max_abs_diff, pair.mean_abs_diff, pair.mere, pair.max_ulp_diff].map(|figure| Short(figure.0, 3));
    let (matched, equal) = (Short(pair.matched_ratio, 4), Short(100.0 * pair.bit_equal_ratio, 4));
    format!(
        "max abs {largest}, mean abs {mean}, max ulps {ulps}, matched_ratio {matched}, \
         mean relative error (MERE) {mere}, equal bits {equal}%"
    )
}

/// A command that a shell reads back as these arguments.
fn shell_command(arguments: &[String]) -> String {
    let quoted = |argument: &String| match argument.chars().all(|c| c.is_alphanumeric() || "-_./:=,+".contains(c)) {
        true => argument.clone(),
        false => format!("'{}'", argument.replace('\'', r"'\''")),
    };
    ["lastbit".into()].into_iter().chain(arguments.iter().map(quoted)).collect::<Vec<_>>().join(" ")
}

pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
