//! A solution of FlashInfer-Bench or SOL-ExecBench: source files inside one JSON object.

use std::path::{Component, Path, PathBuf};

use lastbit_core::{Error, Result, bail, ensure};
use serde::Deserialize;

use crate::owned;
use crate::text::{self, in_file};

/// The longest solution, in bytes.
const LONGEST: u64 = 16 << 20;

#[derive(Deserialize)]
struct Build {
    entry_point: String,
}

#[derive(Deserialize)]
struct Source {
    path: PathBuf,
    /// Without it, the file lies beside the solution.
    content: Option<String>,
}

#[derive(Deserialize)]
pub struct Solution {
    pub name: String,
    spec: Build,
    sources: Vec<Source>,
}

/// Writes a file of code. An edited one must not run in its place.
pub fn unpack_file(path: &Path, code: &str) -> Result<()> {
    ensure!(!owned::is_foreign(path), "{}: it is yours or you have edited it: move it away", path.display());
    in_file(path, std::fs::create_dir_all(path.with_file_name("")))?;
    owned::write(path, code).map(drop)
}

impl Solution {
    pub fn parse(text: &str) -> Result<Self> {
        let solution: Self =
            serde_json::from_str(text).map_err(|cause| Error::Invalid(format!("not a solution: {cause}")))?;
        let is_inside = |path: &Path| {
            path.file_name().is_some() && path.components().all(|part| matches!(part, Component::Normal(_)))
        };
        if let Some(source) = solution.sources.iter().find(|source| !is_inside(&source.path)) {
            bail!("the source {} lies outside the solution", source.path.display());
        }
        let (file, function) = solution.entry();
        let is_listed = solution.sources.iter().any(|source| source.path == Path::new(file));
        ensure!(is_listed && !function.is_empty(), "its entry_point must be FILE::function, for one of its sources");
        ensure!(file.ends_with(".py"), "{file} is not Python: build it, and give --impl FILE.py:function");
        Ok(solution)
    }

    pub fn read(path: &Path) -> Result<Self> {
        in_file(path, Self::parse(&text::read_up_to(path, LONGEST)?))
    }

    /// The file and the function to call.
    pub fn entry(&self) -> (&str, &str) {
        self.spec.entry_point.split_once("::").unwrap_or_default()
    }

    /// Writes the sources of the solution at `path` into a folder, and returns the file to call.
    pub fn unpack(path: &Path, folder: &Path) -> Result<PathBuf> {
        let solution = Self::read(path)?;
        for source in &solution.sources {
            let beside = || text::read(&path.with_file_name("").join(&source.path));
            unpack_file(&folder.join(&source.path), &source.content.clone().map_or_else(beside, Ok)?)?;
        }
        Ok(folder.join(solution.entry().0))
    }
}
