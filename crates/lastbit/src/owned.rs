//! The one way to write and remove files in a results folder.
//!
//! Each folder has a list of the files that lastbit wrote there, with their digests. Only a file that still has its
//! digest is replaced or removed. A file appears whole or not at all, whatever a full disk or a kill interrupts.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use lastbit_core::Result;
use sha2::{Digest, Sha256};

use crate::text::{in_file, warn};

/// The file of a folder's results.
pub const RESULTS: &str = "results.jsonl";

/// The name of the list. Its lines are those of `sha256sum`.
pub const LIST: &str = ".lastbit-files";

fn entry(name: &Path, content: &Path) -> io::Result<String> {
    let mut digest = Sha256::new();
    io::copy(&mut File::open(content)?, &mut digest)?;
    Ok(format!("{:x}  {}", digest.finalize(), name.file_name().unwrap_or_default().display()))
}

/// Notes that the file `name` is lastbit's own for as long as it has this content.
pub fn list(name: &Path, content: &Path) -> io::Result<()> {
    let line = format!("\n{}", entry(name, content)?);
    File::options().create(true).append(true).open(name.with_file_name(LIST))?.write_all(line.as_bytes())
}

fn entries(list: &Path) -> HashSet<String> {
    std::fs::read_to_string(list).unwrap_or_default().lines().map(String::from).collect()
}

fn is_unchanged(path: &Path, known: &HashSet<String>) -> bool {
    path.symlink_metadata().is_ok_and(|file| file.is_file()) && entry(path, path).is_ok_and(|own| known.contains(&own))
}

/// Whether something has this name that lastbit did not write, or that has been edited since.
pub fn is_foreign(path: &Path) -> bool {
    path.symlink_metadata().is_ok() && !is_unchanged(path, &entries(&path.with_file_name(LIST)))
}

/// `report.md`, then `report_2.md`, and so on.
fn names(path: &Path) -> impl Iterator<Item = PathBuf> {
    let (stem, extension) = (path.file_stem().unwrap_or_default(), path.extension().unwrap_or_default());
    let numbered = move |nth| path.with_file_name(format!("{}_{nth}", stem.display())).with_added_extension(extension);
    [path.into()].into_iter().chain((2..).map(numbered))
}

/// Where a file that is meant for `path` goes.
pub fn place(path: &Path) -> PathBuf {
    names(path).find(|name| !is_foreign(name)).unwrap_or_default()
}

/// Returns the path that was written, which is another if `path` is the user's.
pub fn write_with(path: &Path, fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<PathBuf> {
    // The name is fixed, so that a resumed run writes over what a killed one left.
    let draft = path.with_file_name(format!(".{}.part", path.file_name().unwrap_or_default().display()));
    let target = place(path);
    let attempt = || {
        let mut file = BufWriter::new(File::create(&draft)?);
        fill(&mut file)?;
        // A network file system may report a full disk only now.
        file.into_inner()?.sync_data()?;
        // Listed first, so that no kill leaves a file of ours that looks like the user's.
        list(&target, &draft)?;
        std::fs::rename(&draft, &target)
    };
    in_file(path, attempt().inspect_err(|_| drop(std::fs::remove_file(&draft))))?;
    if target != path {
        let (kept, written) = (path.display(), target.display());
        warn(&format!("{kept} is kept, since it is yours or you have edited it; the new one is {written}"));
    }
    Ok(target)
}

pub fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<PathBuf> {
    write_with(path, |file| file.write_all(content.as_ref()))
}

fn aside(path: &Path) -> PathBuf {
    let old = path.with_added_extension("old");
    let free = names(&old).find(|name| name.symlink_metadata().is_err()).unwrap_or_default();
    warn(&format!("{} may hold your edits, so it is kept as {}", path.display(), free.display()));
    free
}

/// Frees a name without losing what has it.
pub fn move_aside(path: &Path) -> Result<()> {
    in_file(path, std::fs::rename(path, aside(path)))
}

/// For a file that is about to be emptied in place.
pub fn copy_aside(path: &Path) -> Result<()> {
    in_file(path, std::fs::copy(path, aside(path))).map(drop)
}

/// Removes lastbit's own files from a folder, but not from those below it. The results are left to their store.
pub fn clear(folder: &Path) {
    let list = folder.join(LIST);
    let known = entries(&list);
    let names: HashSet<&str> =
        known.iter().filter_map(|line| Some(line.split_once("  ")?.1)).filter(|&name| name != RESULTS).collect();
    // The list is only compared with what is there, so it cannot name a file elsewhere.
    let files = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let ours = files.filter(|file| names.contains(&*file.file_name().to_string_lossy())).map(|file| file.path());
    let stuck = ours.filter(|path| is_unchanged(path, &known) && std::fs::remove_file(path).is_err()).count();
    if stuck == 0 {
        let _ = File::options().write(true).truncate(true).open(list);
    }
}

/// Removes lastbit's own files from a folder and those below it, and each folder that held nothing else.
pub fn remove_tree(folder: &Path) {
    let entries = || std::fs::read_dir(folder).into_iter().flatten().flatten();
    let (list, was_empty) = (folder.join(LIST), entries().next().is_none());
    // A folder with results of its own belongs to another run.
    if was_empty || folder.is_symlink() || folder.join(RESULTS).exists() {
        return;
    }
    entries().filter(|entry| entry.path().is_dir()).for_each(|entry| remove_tree(&entry.path()));
    clear(folder);
    if list.metadata().is_ok_and(|list| list.len() == 0) {
        let _ = std::fs::remove_file(list);
    }
    let _ = std::fs::remove_dir(folder);
}
