//! The keys of a JSON case. They count in any letter case, and an unknown one is probably misspelt.

use lastbit_core::{Result, ensure};
use serde_json::{Map, Value as Json};

/// Beside `inputs`, what the generators of the public dialects write and lastbit has no use for.
const OF_A_CASE: &[&str] = &[
    "inputs",
    "outputs",
    "id",
    "name",
    "aclnn_name",
    "version",
    "api",
    "api_type",
    "default_seed",
    "expected_error_msg",
    "backward",
    "standard",
    "triton_name",
    "aclnn_api_type",
    "triton_api_type",
    "fusion_api_type",
    "fusion_mode",
    "dist_api_type",
    "acl_json",
    "method_inputs",
    "tensor_input",
    "save_name",
    "uuid",
    "downloaded",
    "is_boundary",
    "xrun_cs_name",
    "xrun_data",
];
const OF_ANY_INPUT: &[&str] =
    &["name", "type", "dtype", "shape", "range_values", "required", "backward", "align_32b", "outlier_values"];
const REMARKS: &[&str] = &["note", "comment", "description"];

/// An object with its keys trimmed and in lower case.
pub(super) fn normalised(object: &Json) -> Result<Json> {
    let mut lower = Map::new();
    for (key, value) in object.as_object().into_iter().flatten() {
        let is_new = lower.insert(key.trim().to_lowercase(), value.clone()).is_none();
        ensure!(is_new, "the key {key:?} is given twice, in two spellings");
    }
    Ok(lower.into())
}

/// An input's `type`.
pub(super) fn kind(input: &Json) -> String {
    input["type"].as_str().unwrap_or_default().trim().to_lowercase()
}

fn unknown(object: &Json, known: &[&str], place: &str) -> Vec<String> {
    let keys = object.as_object().into_iter().flat_map(Map::keys);
    let warning = |key: &String| {
        let key: String = key.chars().take(60).collect();
        let likeness = |known: &str| strsim::jaro_winkler(&key, known);
        let nearest = known.iter().rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or(&"");
        format!("the unknown key {key:?} of {place} is ignored; the nearest known key is {nearest:?}")
    };
    keys.filter(|key| !known.contains(&&key[..]) && !REMARKS.contains(&&key[..])).map(warning).collect()
}

pub(super) fn unknown_in_case(case: &Json) -> Vec<String> {
    unknown(case, OF_A_CASE, "a case")
}

pub(super) fn unknown_in_input(input: &Json) -> Vec<String> {
    let (place, own): (_, &[&str]) = match &kind(input)[..] {
        "tensor" => ("a tensor", &["range", "value"]),
        "tensor_list" => ("a tensor_list", &["range", "shapes", "tensors", "dim"]),
        "attr" | "scalar" => ("an attribute", &["value"]),
        _ => ("an input", &["range", "shapes", "dim", "value"]),
    };
    unknown(input, &[own, OF_ANY_INPUT].concat(), place)
}
