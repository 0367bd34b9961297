//! Which cases a run takes.

use lastbit_core::DType;
use lastbit_core::tensor::checked_count;

use super::options::Filter;
use crate::cases::{Body, Case};

fn matches(pattern: &str, text: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == text,
        Some((head, rest)) => text
            .strip_prefix(head)
            .is_some_and(|text| (0..=text.len()).any(|at| text.get(at..).is_some_and(|tail| matches(rest, tail)))),
    }
}

impl Filter {
    /// `ordinal` counts the cases of all files, from 1. A bad line has nothing to filter by, and stays.
    pub fn takes(&self, case: &Case, ordinal: usize) -> bool {
        let by_place = (self.only.is_empty() || self.only.iter().any(|range| range.contains(&case.number)))
            && self.shard.is_none_or(|(index, count)| ordinal % count == index % count);
        let (api, tensors, dtype) = match &case.body {
            Body::Call(call) => {
                let dtype = call.tensors().first().and_then(|spec| DType::parse(&spec.dtype).ok());
                (call.api.as_deref().unwrap_or_default(), call.tensors(), dtype)
            }
            Body::Sample(sample) => (&sample.operator[..], Vec::new(), Some(sample.dtype)),
            _ => return by_place,
        };
        let sizes = self.min_elements.unwrap_or(0)..=self.max_elements.unwrap_or(usize::MAX);
        by_place
            && (self.apis.is_empty()
                || self.apis.iter().any(|pattern| matches(pattern, api) || matches(&format!("*.{pattern}"), api)))
            && (self.dtypes.is_empty() || dtype.is_some_and(|dtype| self.dtypes.contains(&dtype)))
            && tensors.iter().all(|spec| sizes.contains(&checked_count(&spec.shape).unwrap_or(usize::MAX)))
    }
}
