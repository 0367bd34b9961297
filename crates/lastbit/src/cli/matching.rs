//! Which tensors of `diff`'s sides belong together, and what neither side could offer.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use indexmap::IndexMap;
use lastbit_core::{Result, Tensor};

use crate::files::folder::{Origin, are_identical, is_unknown_data};
use crate::files::{self, Contents, Hints, Omission};
use crate::implementations::stem;

pub struct Side<'a> {
    path: &'a Path,
    pub contents: Contents,
}

impl<'a> Side<'a> {
    pub fn read(path: &'a Path, hints: &Hints) -> Result<Self> {
        files::survey(path, hints).map(|contents| Self::of(path, contents))
    }

    pub fn of(path: &'a Path, contents: Contents) -> Self {
        Self { path, contents }
    }

    /// A file's only tensor may have no name, and then takes the file's.
    fn label(&self, name: &str) -> String {
        if name.is_empty() { stem(self.path) } else { name.into() }
    }

    /// The tensors whose name within their file no other file of their folder has, by that folder and name.
    fn by_own_name(&self) -> HashMap<(&Path, &str), (&String, &Origin)> {
        let mut found = HashMap::new();
        for (name, origin) in self.contents.origins.iter().filter(|(_, origin)| !origin.name.is_empty()) {
            let place = found.entry((origin.folder.as_path(), &origin.name[..]));
            place.and_modify(|only| *only = None).or_insert(Some((name, origin)));
        }
        found.into_iter().filter_map(|(place, only)| Some((place, only?))).collect()
    }

    /// For each of its tensors that has one, the name of its partner in `other`.
    fn partners(&self, other: &Side) -> HashMap<String, String> {
        let (ours, theirs) = (&self.contents.tensors, &other.contents.tensors);
        if ours.len() == 1 && theirs.len() == 1 && !(self.path.is_dir() && other.path.is_dir()) {
            return ours.keys().cloned().zip(theirs.keys().cloned()).collect();
        }
        let (mut partners, elsewhere) = (HashMap::new(), other.by_own_name());
        for (place, (name, origin)) in self.by_own_name() {
            let partner = elsewhere.get(&place).filter(|(_, theirs)| origin.is_shard || theirs.is_shard);
            partners.extend(partner.map(|(partner, _)| (name.clone(), (*partner).clone())));
        }
        let taken: HashSet<String> = partners.values().cloned().collect();
        let free: HashMap<String, &String> =
            theirs.keys().filter(|name| !taken.contains(*name)).map(|name| (other.label(name), name)).collect();
        for name in ours.keys() {
            if let Some(partner) = free.get(&self.label(name)) {
                partners.entry(name.clone()).or_insert((*partner).clone());
            }
        }
        partners
    }

    /// Raw data without a shape takes that of its partner.
    fn shape_like(&mut self, other: &Side) {
        for (name, partner) in self.partners(other) {
            self.contents.suggest_shape(&name, other.contents.tensors[&partner].shape());
        }
    }
}

/// By name: the actual tensor, the expected one and the true one.
pub fn matched(mut actual: Side, mut expected: Side, mut truth: Option<Side>) -> IndexMap<String, [Option<Tensor>; 3]> {
    actual.shape_like(&expected);
    expected.shape_like(&actual);
    truth.iter_mut().for_each(|truth| truth.shape_like(&expected));
    let partners = actual.partners(&expected);
    let truths = truth.as_ref().map(|truth| actual.partners(truth)).unwrap_or_default();
    let mut rows = IndexMap::new();
    for (name, tensor) in &actual.contents.tensors {
        let partner = partners.get(name);
        let label = actual.label(partner.filter(|_| name.is_empty()).unwrap_or(name));
        let truth = truth.as_ref().zip(truths.get(name)).map(|(truth, name)| truth.contents.tensors[name].clone());
        let partner = partner.and_then(|name| expected.contents.tensors.get(name).cloned());
        insert(&mut rows, label, [Some(tensor.clone()), partner, truth]);
    }
    let taken: HashSet<&String> = partners.values().collect();
    for (name, tensor) in expected.contents.tensors.iter().filter(|(name, _)| !taken.contains(name)) {
        insert(&mut rows, expected.label(name), [None, Some(tensor.clone()), None]);
    }
    rows
}

/// No row may take another's place.
fn insert<T>(rows: &mut IndexMap<String, T>, mut label: String, row: T) {
    while rows.contains_key(&label) {
        label.push('\'');
    }
    rows.insert(label, row);
}

/// What was left out on either side, by its whole path.
pub fn omissions(actual: &Side, expected: &Side) -> Vec<Omission> {
    let mut all = Vec::new();
    for (side, is_actual) in [(actual, true), (expected, false)] {
        for Omission { name, cause, hides_tensors } in &side.contents.omitted {
            let files = [actual.path.join(name), expected.path.join(name)];
            // A file with the same bytes on both sides hides no difference.
            if name.is_empty() || !are_identical(&files[0], &files[1]) {
                let separator = if side.path.is_dir() { "/" } else { ": " };
                let path = side.path.components().as_path().display();
                let name = if name.is_empty() { path.to_string() } else { format!("{path}{separator}{name}") };
                let data_differs = is_unknown_data(&files[1]) && (is_unknown_data(&files[0]) || !files[0].exists());
                let cause = format!("{cause}{}", if data_differs { ", and the sides' bytes differ" } else { "" });
                all.push(Omission { name, cause, hides_tensors: *hides_tensors || data_differs });
            } else if is_actual {
                let cause = format!("{cause}, but both sides have the same bytes");
                all.push(Omission { name: name.clone(), cause, hides_tensors: false });
            }
        }
    }
    all
}
