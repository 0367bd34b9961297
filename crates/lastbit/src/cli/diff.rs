//! `diff`: the tensors of two files or folders, matched by name.

use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;

use console::style;
use indexmap::IndexMap;
use lastbit_core::rule::Sides;
use lastbit_core::verdict::Short;
use lastbit_core::{Result, Tensor, ensure};

use super::options::{self, Diff};
use crate::files::{self, Contents};
use crate::implementations::stem;
use crate::record::Pair;
use crate::report::{plural, printable};
use crate::rules::Rule;

/// Twins are looked for up to this many axes, and among same-shaped tensors up to this many elements.
const MOST_AXES: usize = 5;
const MOST_ELEMENTS: usize = 1 << 26;

type Tensors = IndexMap<String, Tensor>;

fn permutations(rank: usize) -> Vec<Vec<usize>> {
    let extend = |orders: Vec<Vec<usize>>, axis: usize| {
        orders
            .iter()
            .flat_map(|order| (0..=order.len()).rev().map(move |at| [&order[..at], &[axis], &order[at..]].concat()))
            .collect()
    };
    (0..rank).fold(vec![Vec::new()], extend)
}

fn name_of(order: &[usize]) -> String {
    let rank = order.len();
    let channels_first: Vec<usize> = [0, rank - 1].into_iter().chain(1..rank - 1).collect();
    let channels_last: Vec<usize> = [0].into_iter().chain(2..rank).chain([1]).collect();
    match () {
        _ if rank > 3 && order == channels_first => "a channels-last twin".into(),
        _ if rank > 3 && order == channels_last => "a twin of a channels-last tensor".into(),
        _ => "a transposed twin".into(),
    }
}

/// Another arrangement of `actual` that agrees with `expected`, in words.
fn twin(actual: &Tensor, expected: &Tensor) -> Option<String> {
    let rank = actual.shape().len();
    let same_shape = actual.shape() == expected.shape();
    if rank != expected.shape().len()
        || actual.count() == 0
        || !(2..=MOST_AXES).contains(&rank)
        || (same_shape && actual.count() > MOST_ELEMENTS)
    {
        return None;
    }
    let distance = |candidate: &Tensor| {
        let at = (0..actual.count().min(256)).map(|nth| nth * (actual.count() / actual.count().min(256)));
        let pairs = at.map(|index| (candidate.get(index), expected.get(index))).filter(|(a, g)| (a - g).is_finite());
        pairs.fold((0.0, 0.0), |(error, size), (a, g)| (error + (a - g).abs(), size + g.abs()))
    };
    let agrees = |candidate: &Tensor| {
        let (error, size) = distance(candidate);
        let whole = || lastbit_core::compare::compare(candidate, expected, lastbit_core::compare::Limits::EXACT);
        error <= 0.02 * size
            && (!same_shape || error < 0.05 * distance(actual).0)
            && whole().is_ok_and(|metrics| metrics.cosine > 0.999)
    };
    permutations(rank).into_iter().skip(1).find_map(|order| {
        let permuted = actual.permuted(&order);
        if permuted.shape() == expected.shape() && agrees(&permuted) {
            return Some(format!("{}: it agrees once its axes are put in the order {order:?}", name_of(&order)));
        }
        // Memory in another order may have been dumped under the logical shape.
        let mut stored = vec![0; rank];
        order.iter().zip(expected.shape()).for_each(|(&axis, &size)| stored[axis] = size);
        let memory = same_shape
            .then(|| Arc::new(actual.bytes(0, actual.count()).into_owned()))
            .filter(|_| name_of(&order).contains("channels") || rank == 2)?;
        let reread = Tensor::contiguous(actual.dtype(), &stored, memory).ok()?.permuted(&order);
        agrees(&reread).then(|| format!("{}: it agrees if its memory is read as shape {stored:?}", name_of(&order)))
    })
}

fn pair(rule: &Rule, actual: Option<&Tensor>, expected: Option<&Tensor>, truth: Option<&Tensor>) -> Result<Pair> {
    let failed = |failure: String| Pair { rule: rule.name.clone(), failures: vec![failure], ..Pair::default() };
    let (Some(actual), Some(expected)) = (actual, expected) else {
        return Ok(failed(format!("missing from {}", if actual.is_none() { "ACTUAL" } else { "EXPECTED" })));
    };
    let pair = match actual.shape() == expected.shape() {
        true => rule.apply(Sides { candidate: actual, other: expected, truth, from_floats: false })?,
        false => failed(format!("shapes differ: {:?} and {:?}", actual.shape(), expected.shape())),
    };
    Ok(Pair { note: (!pair.passed).then(|| twin(actual, expected)).flatten().or(pair.note), ..pair })
}

/// Raw data without a shape takes that of the other side's tensor.
fn shape_like(contents: &mut Contents, others: &Tensors) {
    let alone = contents.tensors.len() == 1 && others.len() == 1;
    for name in contents.shapeless.clone() {
        if let Some(other) = if alone { others.values().next() } else { others.get(&name) } {
            contents.suggest_shape(&name, other.shape());
        }
    }
}

fn table(pairs: &IndexMap<String, Pair>, rule: &str) -> String {
    let failing = pairs.values().filter(|pair| !pair.passed).count();
    let (tensors, rule) = (plural(pairs.len(), "tensor"), printable(rule));
    let mut text = match failing {
        0 => format!("{}  The rule {rule} accepts {tensors}.\n", style("PASS").green().bold()),
        _ => format!("{}  The rule {rule} rejects {failing} of {tensors}.\n", style("FAIL").red().bold()),
    };
    for (name, pair) in
        pairs.iter().filter(|(_, pair)| !pair.passed).chain(pairs.iter().filter(|(_, pair)| pair.passed))
    {
        let _ = writeln!(
            text,
            "\n{}: {}",
            style(printable(name)).bold(),
            if pair.passed { "passes".into() } else { pair.failures.join("; ") }
        );
        if pair.total_elements > 0 {
            let _ = writeln!(text, "  {}", crate::report::figures(pair));
        }
        if let (Some(index), Some(actual), Some(expected)) = (&pair.worst_index, pair.worst_actual, pair.worst_expected)
        {
            let _ = writeln!(text, "  worst at {index:?}: {} against {}", Short(actual.0, 8), Short(expected.0, 8));
        }
        text.extend(pair.note.iter().map(|note| format!("  {note}\n")));
    }
    text
}

pub fn diff(options: &Diff) -> Result<u8> {
    let (rule, hints) = (Rule::parse(&options.rule)?, options::hints(options.dtype, options.shape.as_ref()));
    let needs_truth = rule.uses_truth() && rule.uses_other_side();
    ensure!(
        options.truth.is_some() || !needs_truth,
        "{} weighs two sides against the truth: give --truth FILE",
        rule.name
    );
    let read = |path: &Path| files::read(path, &hints);
    let (mut actual, mut expected) = (read(&options.actual)?, read(&options.expected)?);
    if let Some(name) = actual.values.keys().chain(expected.values.keys()).next() {
        super::warn(&format!("values that are no tensors, such as {name:?}, are not compared"));
    }
    let mut truth = options.truth.as_deref().map(read).transpose()?.unwrap_or_default();
    shape_like(&mut actual, &expected.tensors);
    shape_like(&mut expected, &actual.tensors);
    shape_like(&mut truth, &expected.tensors);
    let [mut actual, mut expected, mut truth] = [actual, expected, truth].map(|contents| contents.tensors);
    let are_lone = actual.len() == 1 && expected.len() == 1 && !(options.actual.is_dir() && options.expected.is_dir());
    let common =
        actual.keys().chain(expected.keys()).find(|name| !name.is_empty()).cloned().unwrap_or(stem(&options.actual));
    for (tensors, path) in [
        (&mut actual, &*options.actual),
        (&mut expected, &*options.expected),
        (&mut truth, options.truth.as_deref().unwrap_or(".".as_ref())),
    ] {
        if tensors.len() == 1 && (are_lone || tensors.contains_key("")) {
            *tensors = tensors
                .drain(..)
                .map(|(_, tensor)| (if are_lone { common.clone() } else { stem(path) }, tensor))
                .collect();
        }
    }
    let mut pairs = IndexMap::new();
    for name in actual.keys().chain(expected.keys().filter(|name| !actual.contains_key(*name))) {
        let lacks_truth = options.truth.is_some() && actual.contains_key(name) && !truth.contains_key(name);
        ensure!(!lacks_truth, "--truth has no tensor named {name}");
        pairs.insert(name.clone(), pair(&rule, actual.get(name), expected.get(name), truth.get(name))?);
    }
    super::print(&if options.json { format!("{:#}\n", serde_json::json!(pairs)) } else { table(&pairs, &rule.name) });
    Ok(pairs.values().any(|pair| !pair.passed).into())
}
