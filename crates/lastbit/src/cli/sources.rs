//! What a run calls each of its case files.

use std::collections::HashMap;
use std::path::{Component, PathBuf};

/// Each file's name, after as many of its folders as tell it from the other files of that name.
pub fn labels(paths: &[PathBuf]) -> Vec<String> {
    let parts = |path: &PathBuf| -> Vec<String> {
        let whole = std::path::absolute(path).unwrap_or(path.clone());
        let parts = whole.components().filter(|part| *part != Component::RootDir);
        parts.map(|part| part.as_os_str().to_string_lossy().into()).collect()
    };
    let all: Vec<Vec<String>> = paths.iter().map(parts).collect();
    // For each ending of a path: the one path that has it, or none if several do.
    let mut owners: HashMap<&[String], Option<&Vec<String>>> = HashMap::new();
    for parts in &all {
        for start in 0..parts.len() {
            owners.entry(&parts[start..]).or_insert(Some(parts)).take_if(|owner| *owner != parts);
        }
    }
    let label = |parts: &Vec<String>| {
        let start = (0..parts.len()).rev().find(|&start| owners[&parts[start..]].is_some());
        parts[start.unwrap_or(0)..].join("/")
    };
    all.iter().map(label).collect()
}
