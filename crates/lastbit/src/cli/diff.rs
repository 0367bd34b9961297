//! `diff`: the tensors of two files or folders, matched by name.

use std::fmt::Write;
use std::sync::Arc;

use console::style;
use indexmap::{IndexMap, IndexSet};
use lastbit_core::compare::rule::Sides;
use lastbit_core::numbers::Short;
use lastbit_core::{Result, Tensor, ensure};

use super::dumps;
use super::first::{self, Growth};
use super::matching::{self, Side};
use super::options::{self, Diff};
use crate::files::Omission;
use crate::record::Pair;
use crate::report::{plural, printable};
use crate::rules::Rule;

/// Twins are looked for up to this many axes, and among same-shaped tensors up to this many elements.
const MAX_AXES: usize = 5;
const MAX_ELEMENTS: usize = 1 << 26;

/// How many values that are no tensors get named.
const MAX_LISTED: usize = 100;

const BY_STATISTICS: &str = "A dump holds no values, so tensors are compared by their statistics alone: shape, Max, Min, \
                             Mean and Norm. Those can agree where elements differ.\n";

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
        || !(2..=MAX_AXES).contains(&rank)
        || (same_shape && actual.count() > MAX_ELEMENTS)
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

fn headline(pairs: &IndexMap<String, Pair>, rule: &str, basis: &str, omitted: &[Omission]) -> String {
    let failing = pairs.values().filter(|pair| !pair.passed).count();
    let (tensors, rule) = (plural(pairs.len(), "tensor"), printable(rule));
    let mut text = match failing {
        0 if omitted.iter().any(|omission| omission.hides_tensors) => format!(
            "{}  The rule {rule} accepts {tensors}, but not every tensor could be read.\n",
            style("INCOMPLETE").yellow().bold()
        ),
        0 => format!("{}  The rule {rule} accepts {tensors}.\n", style("PASS").green().bold()),
        _ => format!("{}  The rule {rule} rejects {failing} of {tensors}.\n", style("FAIL").red().bold()),
    };
    text += basis;
    if !omitted.is_empty() {
        text += "\nNot compared:\n";
        text.extend(omitted.iter().map(|Omission { name, cause, .. }| printable(&format!("  {name}: {cause}\n"))));
    }
    text
}

fn table(pairs: &IndexMap<String, Pair>) -> String {
    let mut text = String::new();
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
    let dumps::Sides { actual, expected, order, statistics } =
        if options.first { first::sides(options, &hints)? } else { dumps::Sides::read(options, &hints)? };
    let truth = options.truth.as_deref().map(|path| Side::read(path, &hints)).transpose()?;
    let omitted = matching::omissions(&actual, &expected);
    let others: IndexSet<&String> = actual.contents.others.iter().chain(&expected.contents.others).collect();
    if !others.is_empty() {
        let names: Vec<&str> = others.iter().take(MAX_LISTED).map(|name| &name[..]).collect();
        let more = (others.len() > MAX_LISTED).then(|| format!(" and {} more", others.len() - MAX_LISTED));
        let list = names.join(", ") + &more.unwrap_or_default();
        super::warn(&format!("values that are no tensors are not compared: {list}"));
    }
    let (mut pairs, mut growth) = (IndexMap::new(), options.first.then(Growth::default));
    for (name, [actual, expected, truth]) in matching::matched(actual, expected, truth) {
        ensure!(options.truth.is_none() || actual.is_none() || truth.is_some(), "--truth has no tensor named {name}");
        let [actual, expected, truth] = [actual, expected, truth]
            .map(|side| side.map(|own| own.as_codes_of(options.dtype.unwrap_or(own.dtype())).unpacked()));
        let pair = match statistics.as_ref().and_then(|[ours, theirs]| ours.get(&name).zip(theirs.get(&name))) {
            Some((ours, theirs)) => ours.pair(theirs, &rule)?,
            None => pair(&rule.for_output(&name), actual.as_ref(), expected.as_ref(), truth.as_ref())?,
        };
        growth.iter_mut().for_each(|growth| growth.add(&name, &pair, actual.as_ref().zip(expected.as_ref())));
        pairs.insert(name, pair);
    }
    let basis = if statistics.is_some() { BY_STATISTICS } else { "" };
    if options.json {
        statistics.iter().for_each(|_| super::warn(basis.trim()));
        omitted.iter().for_each(|Omission { name, cause, .. }| super::warn(&format!("not compared: {name}: {cause}")));
        let mut figures = serde_json::json!(pairs);
        growth.iter().for_each(|growth| growth.annotate(&mut figures));
        super::print(&format!("{figures:#}\n"));
    } else {
        let rows = growth.map_or_else(|| table(&pairs), |growth| format!("\n{}", growth.table(&pairs, order)));
        super::print(&(headline(&pairs, &rule.name, basis, &omitted) + &rows));
    }
    Ok(match pairs.values().all(|pair| pair.passed) {
        true if omitted.iter().any(|omission| omission.hides_tensors) => 2,
        all_pass => u8::from(!all_pass),
    })
}
