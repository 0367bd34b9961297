//! Shrinks a failing call to a smaller one that fails in the same way.

use super::judge::Session;
use super::{Context, Job};
use crate::cases::{Body, Call, Case, Range, Value};
use crate::record::Outcomes;
use crate::sizes::{self, Kind, Site};

/// How many smaller calls are judged, and how many bytes of inputs they may have in all. The calls that only
/// show which sizes are tied get as much again.
const MAX_ATTEMPTS: usize = 120;
const MAX_BYTES: usize = 64 << 20;

/// Offers each size in a value, and puts the answer in its place.
fn visit(value: &mut Value, integers: Kind, change: &mut dyn FnMut(Site) -> usize) {
    match value {
        Value::Tensor(spec) => {
            for size in &mut spec.shape {
                *size = change(Site { size: *size, kind: if *size > 1 { Kind::Free } else { Kind::Partner } });
            }
        }
        Value::List(items) | Value::Tuple(items) => items.iter_mut().for_each(|item| visit(item, integers, change)),
        Value::Int(size @ 2..) => *size = change(Site { size: *size as usize, kind: integers }) as i64,
        _ => {}
    }
}

fn each_size(call: &mut Call, change: &mut dyn FnMut(Site) -> usize) {
    for argument in &mut call.arguments {
        let is_count = argument.name.as_deref().is_some_and(|name| name.contains("groups"));
        visit(&mut argument.value, if is_count { Kind::Free } else { Kind::Partner }, change);
    }
}

fn sites(call: &Call) -> Vec<Site> {
    let mut sites = Vec::new();
    each_size(&mut call.clone(), &mut |site| {
        sites.push(site);
        site.size
    });
    sites
}

/// Indices that reached the end of an axis still do.
fn keep_in_range(value: &mut Value, changes: &[(usize, usize)]) {
    match value {
        Value::Tensor(spec) => {
            if let Some(Range::Between([_, high])) = &mut spec.range
                && let Some((_, new)) = changes.iter().find(|(old, new)| old != new && *high + 1.0 == *old as f64)
            {
                *high = *new as f64 - 1.0;
            }
        }
        Value::List(items) | Value::Tuple(items) => items.iter_mut().for_each(|item| keep_in_range(item, changes)),
        _ => {}
    }
}

fn resized(call: &Call, sizes: &[usize]) -> Call {
    let (mut call, mut changes) = (call.clone(), Vec::new());
    each_size(&mut call, &mut |site| {
        let new = sizes[changes.len()];
        changes.push((site.size, new));
        new
    });
    call.arguments.iter_mut().for_each(|argument| keep_in_range(&mut argument.value, &changes));
    call
}

#[derive(Default)]
struct Allowance {
    tried: Vec<Call>,
    bytes: usize,
}

impl Allowance {
    fn covers(&mut self, call: &Call) -> bool {
        let is_covered = self.tried.len() < MAX_ATTEMPTS && self.bytes.saturating_add(call.bytes()) <= MAX_BYTES;
        if is_covered {
            self.tried.push(call.clone());
            self.bytes += call.bytes();
        }
        is_covered
    }
}

/// The verdict, and for lost digits their cause. A bug's pattern changes with the shape, so it is left out.
fn symptom(outcomes: &Outcomes) -> (&'static str, Option<String>) {
    let cause = outcomes.findings.first().filter(|_| outcomes.label() == "lossy");
    (outcomes.label(), cause.map(|finding| finding.kind.clone()))
}

/// The smallest job found in which implementation `name` gets the same verdict, if any is smaller.
pub(super) fn shrink(job: &Job, context: &Context, name: &str, outcomes: &Outcomes) -> Option<Job> {
    let Body::Call(original) = &job.case.body else { return None };
    let with = |call: &Call| Job { case: Case { body: Body::Call(call.clone()), ..job.case.clone() }, ..job.clone() };
    let alone = |call: &Call| {
        let mut alone = with(call);
        alone.implementations.retain(|named| named.name == name);
        alone
    };
    let (mut smallest, mut judged, mut probed) = (original.clone(), Allowance::default(), Allowance::default());
    // Fewer groups allow fewer channels, so the ties are learnt again after each gain.
    for round in 0.. {
        let sites = sites(&smallest);
        let mut accepts = |sizes: &[usize]| {
            let call = resized(&smallest, sizes);
            probed.covers(&call) && Session::open(&alone(&call), context).is_ok()
        };
        let dimensions = if round == 0 { sizes::guess(&sites) } else { sizes::learn(&sites, &mut accepts) };
        let mut fails_alike = |sizes: &[usize]| {
            let call = resized(&smallest, sizes);
            !judged.tried.contains(&call)
                && judged.covers(&call)
                && Session::open(&alone(&call), context)
                    .is_ok_and(|mut session| symptom(&session.judge().impls[name]) == symptom(outcomes))
        };
        let before: Vec<usize> = sites.iter().map(|site| site.size).collect();
        let after = sizes::shrink(&dimensions, &before, &mut fails_alike);
        if after == before && round > 0 {
            break;
        }
        smallest = resized(&smallest, &after);
    }
    (smallest != *original).then(|| with(&smallest))
}
