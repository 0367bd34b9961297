//! Pairs the names in a dump of MindSpore with those in a dump of PyTorch.

use std::collections::{HashMap, HashSet};

/// What a training script puts around a model, at the start of every module's path.
const WRAPPERS: &[&str] = &["module", "network", "network_with_loss", "_backbone", "_orig_mod"];

/// MindSpore's names for parameters, and PyTorch's.
const PARAMETERS: &[(&str, &str)] = &[("gamma", "weight"), ("beta", "bias"), ("embedding_table", "weight")];

/// MindSpore's prefixes, and PyTorch's.
const PREFIXES: &[(&str, &str)] =
    &[("Cell", "Module"), ("Mint", "Torch"), ("MintFunctional", "Functional"), ("MintDistributed", "Distributed")];

fn translated<'a>(word: &'a str, table: &[(&str, &'a str)]) -> &'a str {
    table.iter().find(|row| row.0 == word).map_or(word, |row| row.1)
}

/// A name as both frameworks would have it. A module loses its class, since `Dense` is `Linear`.
fn neutral(name: &str) -> Vec<&str> {
    let mut parts: Vec<&str> = name.split('.').collect();
    parts[0] = translated(parts[0], PREFIXES);
    let pass = parts.iter().position(|part| ["forward", "backward", "parameters_grad"].contains(part));
    let Some(pass) = pass.filter(|&pass| parts[0] == "Module" && pass > 1) else { return parts };
    let path = parts[1..pass - 1].iter().copied().skip_while(|part| WRAPPERS.contains(part));
    let rest = parts[pass..].iter().map(|part| translated(part, PARAMETERS));
    ["Module"].into_iter().chain(path).chain(rest).collect()
}

/// `mindspore.ops`, whose prefix is `Functional`, also has what PyTorch keeps in `torch`.
fn without_namespace(name: &str) -> Vec<&str> {
    let mut parts = neutral(name);
    parts[0] = translated(parts[0], &[("Torch", "Functional")]);
    parts
}

/// The names by their keys, but for those that share a key.
fn unique<'a>(names: impl Iterator<Item = &'a str>, key: fn(&str) -> Vec<&str>) -> HashMap<Vec<&'a str>, &'a str> {
    let mut found = HashMap::new();
    for name in names {
        found.entry(key(name)).and_modify(|only| *only = None).or_insert(Some(name));
    }
    found.into_iter().filter_map(|(key, only)| Some((key, only?))).collect()
}

/// For each of `theirs` that has exactly one, its partner among `ours`.
pub(super) fn partners(ours: &[&str], theirs: &[&str]) -> HashMap<String, String> {
    let as_it_is: fn(&str) -> Vec<&str> = |name| vec![name];
    let mut partners: HashMap<String, String> = HashMap::new();
    for key in [as_it_is, neutral, without_namespace] {
        let taken: HashSet<String> = partners.values().cloned().collect();
        let ours = unique(ours.iter().copied().filter(|name| !taken.contains(*name)), key);
        let theirs = unique(theirs.iter().copied().filter(|name| !partners.contains_key(*name)), key);
        partners.extend(theirs.iter().filter_map(|(key, name)| Some((name.to_string(), ours.get(key)?.to_string()))));
    }
    partners
}
