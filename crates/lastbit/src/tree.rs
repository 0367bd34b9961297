//! The files below a folder.

use std::path::{Path, PathBuf};

use lastbit_core::Result;

use crate::text::in_file;

#[derive(Default)]
pub struct Tree {
    /// In the order of their leading numbers, and then of their names.
    pub files: Vec<PathBuf>,
    /// The hidden files and folders, and Python's caches, which are not entered.
    pub hidden: Vec<PathBuf>,
}

impl Tree {
    /// Follows links, except those back to a folder that it is in.
    pub fn of(folder: &Path) -> Result<Self> {
        let mut tree = Self::default();
        tree.add(folder, &[]).map(|()| tree)
    }

    fn add(&mut self, folder: &Path, ancestors: &[PathBuf]) -> Result<()> {
        let real = in_file(folder, folder.canonicalize())?;
        if ancestors.contains(&real) {
            return Ok(());
        }
        let ancestors = [ancestors, &[real]].concat();
        let mut entries = in_file(folder, std::fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>))?;
        let name = |entry: &std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let number =
            |name: &str| name.split(|c: char| !c.is_ascii_digit()).next().and_then(|digits| digits.parse::<u64>().ok());
        entries.sort_by_key(|entry| (number(&name(entry)), name(entry)));
        for entry in entries {
            match entry.path() {
                _ if name(&entry) == crate::owned::LIST => {}
                path if name(&entry).starts_with('.') || name(&entry) == "__pycache__" => self.hidden.push(path),
                path if path.is_dir() => self.add(&path, &ancestors)?,
                path => self.files.push(path),
            }
        }
        Ok(())
    }
}
