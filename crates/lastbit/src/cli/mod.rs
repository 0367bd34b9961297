//! The `lastbit` command.

mod diff;
mod dumps;
mod filter;
mod first;
mod locate;
mod matching;
mod options;
mod run;
mod sources;
mod workers;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use clap::Parser;
use lastbit_core::{Result, ensure};

pub use options::size;

use crate::job::Mode;
use crate::report;
use crate::text::warn;
use options::{Cli, Command, Filter, Saved, Sweep};

/// Writes to standard output. A reader that has gone away, as `head` does, is no error.
fn print(text: &str) {
    let _ = std::io::stdout().lock().write_all(text.as_bytes());
}

fn execute(command: Command, environment: run::Environment) -> Result<u8> {
    match command {
        Command::Check(sweep) => run::run(sweep, Saved::default(), Mode::Check, environment),
        Command::Explain { sweep, saved, emit, borrow } => {
            run::run(sweep, saved, Mode::Explain { emit, borrow }, environment)
        }
        Command::Audit { sweep, seeds } => {
            run::run(sweep, Saved::default(), Mode::Audit { seeds: seeds as usize }, environment)
        }
        Command::Judge { case, only, judging, saved } => {
            ensure!(saved.inputs.is_some(), "judge needs --inputs FILE and --output FILE");
            let filter = Filter { only: only.map(|line| line..=line).into_iter().collect(), ..Filter::default() };
            let sweep = Sweep { cases: case.into_iter().collect(), filter, judging, ..Sweep::default() };
            run::run(sweep, saved, Mode::Check, environment)
        }
        Command::Locate(options) => locate::locate(options, environment),
        Command::Diff(options) => diff::diff(&options),
        Command::Report { folder, baseline: Some(baseline) } => {
            let (text, status) = report::baseline::compare(&folder, &baseline)?;
            print(&text);
            Ok(status)
        }
        Command::Report { folder, baseline: None } => {
            let summary = report::render(&folder)?;
            ensure!(summary.cases > 0, "{}: it holds no results", folder.display());
            let folder = if folder.is_dir() { folder } else { folder.with_file_name("") };
            print(&report::terminal::text(&summary, Some(&folder)));
            Ok(summary.exit_status())
        }
        Command::Schema => {
            print(&format!("{:#}\n", schemars::schema_for!(crate::record::Record).as_value()));
            Ok(0)
        }
    }
}

/// Runs the command, and returns its exit status. `python` runs the workers, unless LASTBIT_PYTHON does.
pub fn main(arguments: Vec<OsString>, python: Option<PathBuf>) -> u8 {
    let cli = match Cli::try_parse_from([OsString::from("lastbit")].into_iter().chain(arguments.iter().cloned())) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let python = std::env::var_os("LASTBIT_PYTHON").map(PathBuf::from).or(python).unwrap_or("python3".into());
    let flags = arguments.iter().map(|argument| argument.to_string_lossy().into()).collect();
    execute(cli.command, run::Environment { python, flags }).unwrap_or_else(|cause| {
        warn(&cause.to_string());
        2
    })
}
