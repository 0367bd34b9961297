//! `results.jsonl`: a run's only state. Each record is one write, so a kill tears at most the last line.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use lastbit_core::{Error, Result, bail, ensure};

use crate::owned;
use crate::record::{Record, SCHEMA};
use crate::text::in_file;

pub const FILE_NAME: &str = owned::RESULTS;
/// Each report's name, and words that are near its start.
const REPORTS: [(&str, &str); 3] =
    [("report.md", "## lastbit: "), ("report.html", "<title>lastbit"), ("junit.xml", "<testsuites name=\"lastbit\"")];

/// The folders in which a run writes further files.
const PARTS: [&str; 3] = ["cases", "faults", SOURCES];
pub const SOURCES: &str = "sources";

pub fn parse(line: &[u8]) -> Result<Record> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        schema: u32,
    }
    let unreadable = |cause: serde_json::Error| {
        Error::Invalid(format!("not a result: {}", cause.to_string().replace(" line 1 ", " ")))
    };
    let Versioned { schema } = serde_json::from_slice(line).map_err(unreadable)?;
    ensure!(schema == SCHEMA, "it has schema {schema}, and this release reads {SCHEMA}");
    serde_json::from_slice(line).map_err(unreadable)
}

/// Passes each record to `visit`. Returns the length of the file without a torn last line.
pub fn read(path: &Path, mut visit: impl FnMut(Record) -> Result<()>) -> Result<u64> {
    let path = if path.is_dir() { path.join(FILE_NAME) } else { path.into() };
    let (mut reader, mut line, mut whole) = (BufReader::new(in_file(&path, File::open(&path))?), Vec::new(), 0);
    for number in 1.. {
        line.clear();
        if in_file(&path, reader.read_until(b'\n', &mut line))? == 0 {
            break;
        }
        match parse(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line)) {
            Ok(record) => visit(record)?,
            Err(_) if !line.ends_with(b"\n") => break,
            Err(_) if line.trim_ascii().is_empty() => {}
            Err(cause) => return Err(Error::Invalid(format!("{}:{number}: {cause}", path.display()))),
        }
        whole += line.len() as u64;
    }
    Ok(whole)
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Existing {
    Refuse,
    Resume,
    Overwrite,
}

fn beginning(path: &Path) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(1024).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into()
}

/// Fails unless a run may write its results to this folder.
pub fn ensure_usable(folder: &Path, existing: Existing) -> Result<()> {
    let (path, shown) = (folder.join(FILE_NAME), folder.display());
    let holds = |name: &str| folder.join(name).metadata().is_ok_and(|file| file.len() > 0);
    let (start, mut has_record) = (beginning(&path), false);
    let _ = read(&path, |_| {
        has_record = true;
        bail!("one is enough")
    });
    // A kill may have torn the first record.
    let opening = format!("{{\"schema\":{SCHEMA},\"id\":");
    let is_ours = has_record || opening.starts_with(start.trim()) || start.starts_with(&opening);
    ensure!(is_ours, "{}: it is kept, since it holds no results of lastbit: choose another folder", path.display());
    ensure!(
        existing != Existing::Refuse || !(holds(FILE_NAME) || REPORTS.iter().any(|(name, _)| holds(name))),
        "{shown} holds results already: add --overwrite, or --resume for a sweep, or choose another --out"
    );
    Ok(())
}

/// A folder may have lost its list of files, as a copy without hidden files does. Its reports must not pass for new.
pub fn free_report_names(folder: &Path) -> Result<()> {
    let is_report = |(name, words): &&(&str, &str)| beginning(&folder.join(name)).contains(words);
    let mut unlisted = REPORTS.iter().filter(|_| !folder.join(owned::LIST).exists()).filter(is_report);
    unlisted.try_for_each(|(name, _)| owned::move_aside(&folder.join(name)))
}

pub struct Store {
    path: PathBuf,
    file: File,
    /// Whether it holds only what lastbit wrote.
    is_own: bool,
}

impl Drop for Store {
    fn drop(&mut self) {
        if self.is_own {
            // Results that are not listed only cost a copy when they are overwritten.
            let _ = owned::list(&self.path, &self.path);
        }
    }
}

impl Store {
    /// Opens a results folder for writing. Returns the ids that it holds already.
    pub fn open(folder: &Path, existing: Existing, fingerprint: &str) -> Result<(Self, HashSet<String>)> {
        let (path, shown) = (folder.join(FILE_NAME), folder.display());
        ensure_usable(folder, existing)?;
        in_file(folder, std::fs::create_dir_all(folder))?;
        let mut file = in_file(&path, File::options().create(true).append(true).open(&path))?;
        ensure!(
            !matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)),
            "another lastbit is writing to {shown}"
        );
        let may_be_edited = !beginning(&path).is_empty() && owned::is_foreign(&path);
        let (mut done, mut whole) = (HashSet::new(), 0);
        if existing == Existing::Resume {
            whole = read(&path, |record| {
                ensure!(
                    record.run.fingerprint == fingerprint,
                    "cannot resume {shown}: a case file, an implementation or a setting has changed since"
                );
                if let Some(helper) = super::helpers::edited(&record.run.versions) {
                    bail!("cannot resume {shown}: {helper} has changed since");
                }
                done.insert(record.id);
                Ok(())
            })?;
        } else {
            may_be_edited.then(|| owned::copy_aside(&path)).transpose()?;
            PARTS.iter().for_each(|part| owned::remove_tree(&folder.join(part)));
        }
        // They would describe another run if this one were interrupted.
        free_report_names(folder)?;
        owned::clear(folder);
        in_file(&path, file.set_len(whole))?;
        if whole > 0 && in_file(&path, last_byte(&path))? != b'\n' {
            in_file(&path, file.write_all(b"\n"))?;
        }
        Ok((Self { path, file, is_own: !may_be_edited || whole == 0 }, done))
    }

    pub fn append(&mut self, record: &Record) -> Result<()> {
        let line = in_file(&self.path, serde_json::to_string(record))? + "\n";
        in_file(&self.path, self.file.write_all(line.as_bytes()))
    }
}

fn last_byte(path: &Path) -> std::io::Result<u8> {
    use std::io::{Seek, SeekFrom};
    let (mut file, mut byte) = (File::open(path)?, [0]);
    file.seek(SeekFrom::End(-1))?;
    file.read_exact(&mut byte).map(|()| byte[0])
}
