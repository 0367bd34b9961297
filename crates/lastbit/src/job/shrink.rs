//! Shrinks a failing call to a smaller one that fails in the same way.

use super::judge::Session;
use super::{Context, Job};
use crate::cases::{Body, Call, Case, Value};
use crate::record::Outcomes;

/// How many smaller calls are tried, and how many bytes of inputs they may have in all.
const MOST_ATTEMPTS: usize = 120;
const MOST_BYTES: usize = 64 << 20;

/// Where a size is changed. Sizes that are equal often have to stay so.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// One axis, counted from the last, of every tensor that has that size there.
    Axis(usize),
    Tensors,
    TensorsAndLists,
    Everything,
    Attributes,
}

fn resize(value: &mut Value, (old, new): (usize, usize), reach: Reach, in_list: bool) {
    match value {
        Value::Tensor(spec) if reach != Reach::Attributes => {
            let sizes = spec.shape.iter_mut().rev().enumerate();
            sizes
                .filter(|(axis, size)| **size == old && !matches!(reach, Reach::Axis(only) if only != *axis))
                .for_each(|(_, size)| *size = new);
            if let Some([_, high]) = spec.range.as_mut().filter(|range| range[1] == (old - 1) as f64) {
                *high = (new - 1) as f64;
            }
        }
        Value::List(items) | Value::Tuple(items) => {
            items.iter_mut().for_each(|item| resize(item, (old, new), reach, true))
        }
        Value::Int(size)
            if *size == old as i64
                && (matches!(reach, Reach::Everything | Reach::Attributes)
                    || (in_list && reach == Reach::TensorsAndLists)) =>
        {
            *size = new as i64;
        }
        _ => {}
    }
}

/// Smaller calls, the boldest change of the largest size first.
fn candidates(call: &Call) -> Vec<Call> {
    let mut sizes: Vec<(usize, usize)> =
        call.tensors().iter().flat_map(|spec| spec.shape.iter().rev().copied().zip(0..)).collect();
    let counts =
        call.arguments.iter().filter(|argument| argument.name.as_deref().is_some_and(|name| name.contains("groups")));
    sizes.extend(counts.filter_map(|argument| {
        if let Value::Int(count @ 2..) = argument.value { Some((count as usize, usize::MAX)) } else { None }
    }));
    sizes.sort_by_key(|size| std::cmp::Reverse(size.0));
    let mut calls = Vec::new();
    for (old, axis) in sizes {
        let reaches = if axis == usize::MAX {
            &[Reach::Attributes][..]
        } else {
            &[Reach::Tensors, Reach::Axis(axis), Reach::TensorsAndLists, Reach::Everything]
        };
        for new in [1, 2, old / 8, old / 2, if old <= 8 { old.max(1) - 1 } else { 0 }]
            .into_iter()
            .filter(|new| (1..old).contains(new))
        {
            for &reach in reaches {
                let mut smaller = call.clone();
                smaller.arguments.iter_mut().for_each(|argument| resize(&mut argument.value, (old, new), reach, false));
                if smaller != *call && !calls.contains(&smaller) {
                    calls.push(smaller);
                }
            }
        }
    }
    calls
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
    let (mut smallest, mut tried, mut bytes) = (original.clone(), Vec::new(), 0);
    let mut fails_alike = |call: &Call| {
        if tried.contains(call) || tried.len() >= MOST_ATTEMPTS || bytes + call.bytes() > MOST_BYTES {
            return false;
        }
        tried.push(call.clone());
        bytes += call.bytes();
        let mut alone = with(call);
        alone.implementations.retain(|named| named.name == name);
        Session::open(&alone, context)
            .is_ok_and(|mut session| symptom(&session.judge().impls[name]) == symptom(outcomes))
    };
    while let Some(smaller) = candidates(&smallest).into_iter().find(&mut fails_alike) {
        smallest = smaller;
    }
    (smallest != *original).then(|| with(&smallest))
}
