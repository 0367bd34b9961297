//! `diff --first`: the tensors in the order of execution, and the first at which the error jumps.

use std::fmt::Write;

use indexmap::IndexMap;
use lastbit_core::compare::{Limits, compare};
use lastbit_core::numbers::Short;
use lastbit_core::variations::statistics;
use lastbit_core::{DType, Result, Tensor};

use super::dumps::{self, Sides};
use super::options::Diff;
use crate::files::Hints;
use crate::record::{Pair, Real};
use crate::report::printable;

/// An error jumps if it is this many times every earlier one, and this many roundings.
const JUMP: f64 = 5.0;

/// A long float32 sum errs by about this much, so no rounding counts as smaller.
const MIN_ROUNDING: f64 = 2e-6;

/// A name as its stretches of text, each with the number that follows it. Layer 2 sorts before layer 10.
fn natural(name: &str) -> Vec<(&str, Option<u128>)> {
    let (mut parts, mut rest) = (Vec::new(), name);
    while !rest.is_empty() {
        let (text, after) = rest.split_at(rest.find(|c: char| c.is_ascii_digit()).unwrap_or(rest.len()));
        let (digits, after) = after.split_at(after.find(|c: char| !c.is_ascii_digit()).unwrap_or(after.len()));
        parts.push((text, digits.parse().ok()));
        rest = after;
    }
    parts
}

/// Whether the names that differ only in their numbers come in the order of those.
fn counts_up<'a>(names: impl Iterator<Item = &'a String>) -> bool {
    let mut last = std::collections::HashMap::new();
    names.map(|name| natural(name)).all(|parts| {
        let texts: Vec<&str> = parts.iter().map(|part| part.0).collect();
        last.insert(texts, parts.clone()).is_none_or(|earlier| earlier <= parts)
    })
}

/// Both sides, with ACTUAL's tensors in order.
pub fn sides<'a>(options: &'a Diff, hints: &Hints) -> Result<Sides<'a>> {
    if let Some(dumps) = dumps::find(options)? {
        return Sides::of_dumps(options, hints, dumps);
    }
    let mut sides = Sides::of_files(options, hints)?;
    let ours = &mut sides.actual.contents;
    // A safetensors file sorts what it holds, and a folder has no order.
    let keeps_order = !options.actual.is_dir() && ours.origins.values().all(|origin| !origin.is_shard);
    if keeps_order && counts_up(ours.tensors.keys()) {
        return Ok(Sides { order: "that they were saved in", ..sides });
    }
    ours.tensors.sort_by(|a, _, b, _| natural(a).cmp(&natural(b)));
    Ok(Sides { order: "of their names and numbers", ..sides })
}

/// Follows the error from tensor to tensor.
#[derive(Default)]
pub struct Growth {
    /// Each tensor's error as a share of its norm, where it has one.
    errors: IndexMap<String, Option<f64>>,
    largest: f64,
    /// The first tensor that stands out, and how.
    first: Option<(String, String)>,
}

fn nans(tensor: &Tensor) -> usize {
    let zeros = tensor.map(DType::Float32, |_, _| 0.0);
    compare(tensor, &zeros, Limits::EXACT).map_or(0, |metrics| metrics.nan_mismatches)
}

impl Growth {
    pub fn add(&mut self, name: &str, pair: &Pair, tensors: Option<(&Tensor, &Tensor)>) {
        self.errors.insert(name.into(), None);
        let Some((actual, expected)) = tensors else { return };
        // Their shapes differ.
        if !pair.passed && pair.total_elements == 0 {
            self.first.get_or_insert((name.into(), pair.failures.join("; ")));
            return;
        }
        let size = statistics(expected);
        let size = size.mean.hypot(size.deviation);
        let error = if pair.rmse.0 > 0.0 { pair.rmse.0 / if size > 0.0 { size } else { pair.rmse.0 } } else { 0.0 };
        let formats = [actual, expected].into_iter().filter_map(|tensor| tensor.dtype().format());
        let rounding = formats.map(|format| format.unit_roundoff()).fold(MIN_ROUNDING, f64::max);
        let (mismatches, before) = (pair.nan_mismatches + pair.inf_mismatches, Short(self.largest, 2));
        let event = match () {
            _ if mismatches > 0 => Some(format!("NaN or infinity starts here, in {mismatches} elements")),
            _ if pair.finite_count < pair.total_elements && nans(actual) > 0 => {
                Some("NaN starts here, on both sides".into())
            }
            _ if error > JUMP * self.largest.max(rounding) => {
                Some(format!("the error jumps from {before} to {} of the norm", Short(error, 2)))
            }
            _ => None,
        };
        self.first = self.first.take().or(event.map(|event| (name.into(), event)));
        self.largest = self.largest.max(error);
        self.errors.insert(name.into(), Some(error));
    }

    /// Adds `relative_error` to each tensor's figures, and `first` to one.
    pub fn annotate(&self, figures: &mut serde_json::Value) {
        for (name, error) in &self.errors {
            figures[name]["relative_error"] = serde_json::json!(error.map(Real));
        }
        self.first.iter().for_each(|(name, how)| figures[name]["first"] = serde_json::json!(how));
    }

    pub fn table(&self, pairs: &IndexMap<String, Pair>, order: &str) -> String {
        let mut text = match &self.first {
            Some((name, how)) => format!("First: {name}: {how}.\n"),
            None => format!("The error never jumps. It grows to {} of the norm.\n", Short(self.largest, 2)),
        };
        let _ = writeln!(text, "\nEach tensor's error as a share of its norm, in the order {order}:");
        for (name, error) in &self.errors {
            let pair = &pairs[name];
            let mark = if self.first.as_ref().is_some_and(|first| first.0 == *name) { '>' } else { ' ' };
            let figure = error.map_or("-".into(), |error| Short(error, 2).to_string());
            let remark = match error {
                None => format!("  ({})", pair.failures.join("; ")),
                _ if pair.nan_mismatches + pair.inf_mismatches > 0 => "  (NaN or infinity on one side)".into(),
                _ => pair
                    .note
                    .as_ref()
                    .filter(|note| note.contains("twin"))
                    .map_or(String::new(), |note| format!("  ({note})")),
            };
            let _ = writeln!(text, "{mark} {figure:>9}  {name}{remark}");
        }
        printable(&text)
    }
}
