//! The user's files that a reference or an implementation imports. A run notes each one's digest among the
//! versions of the first record that used it, so that `--resume` can tell whether it was edited.

use std::path::Path;

use sha2::{Digest, Sha256};

use crate::record::Versions;

const PREFIX: &str = "sha256:";

fn digest(path: &str) -> Option<String> {
    let mut digest = Sha256::new();
    std::io::copy(&mut std::fs::File::open(path).ok()?, &mut digest).ok()?;
    Some(format!("{PREFIX}{:.16x}", digest.finalize()))
}

pub(super) fn digests(paths: &[String]) -> Versions {
    paths.iter().filter_map(|path| Some((path.clone(), digest(path)?))).collect()
}

/// As opposed to a package's version.
pub fn is_digest(version: &str) -> bool {
    version.starts_with(PREFIX)
}

/// The first helper that is no longer what these versions say. A framework's generated modules vanish with their
/// temporary folder, and do not count.
pub(super) fn edited(versions: &Versions) -> Option<&String> {
    let is_edited = |path: &str, version: &String| {
        is_digest(version) && Path::new(path).with_file_name("").exists() && digest(path).as_ref() != Some(version)
    };
    versions.iter().find(|(path, version)| is_edited(path, version)).map(|(path, _)| path)
}
