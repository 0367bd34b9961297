//! Which cases a run takes.

use lastbit_core::tensor::checked_count;
use lastbit_core::{DType, Error, Result};

use super::options::Filter;
use crate::cases::{Body, Case, TensorSpec};

fn matches(pattern: &str, text: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == text,
        Some((head, rest)) => text
            .strip_prefix(head)
            .is_some_and(|text| (0..=text.len()).any(|at| text.get(at..).is_some_and(|tail| matches(rest, tail)))),
    }
}

fn names(pattern: &str, api: &str) -> bool {
    matches(pattern, api) || matches(&format!("*.{pattern}"), api)
}

/// A case's function, tensors and first dtype, if they are known before it runs.
fn traits(case: &Case) -> Option<(&str, Vec<&TensorSpec>, Option<DType>)> {
    if let Body::Sample(sample) = &case.body {
        return Some((&sample.operator, Vec::new(), Some(sample.dtype)));
    }
    let call = case.body.call().filter(|_| !matches!(case.body, Body::Saved(_)))?;
    let dtype = call.tensors().first().and_then(|spec| DType::parse(&spec.dtype).ok());
    Some((call.api.as_deref().unwrap_or_default(), call.tensors(), dtype))
}

impl Filter {
    /// Drops the numbers, names and dtypes that this case has.
    pub fn tick_off(&mut self, case: &Case) {
        self.only.retain(|range| !range.contains(&case.number));
        match traits(case) {
            Some((api, _, dtype)) => {
                self.apis.retain(|pattern| !names(pattern, api));
                self.dtypes.retain(|own| Some(*own) != dtype);
            }
            None if case.body == Body::Task => self.dtypes.clear(),
            None => {}
        }
    }

    /// Fails for the first part that no case has ticked off: a pass would seem to cover it.
    pub fn ensure_all_met(&self) -> Result<()> {
        let numbers = self.only.iter().map(|range| format!("--only: there is no case {}", range.start()));
        let apis = self.apis.iter().map(|pattern| format!("--api: there is no case to run for {pattern}"));
        let dtypes = self.dtypes.iter().map(|dtype| format!("--dtype: there is no case to run in {dtype}"));
        numbers.chain(apis).chain(dtypes).next().map_or(Ok(()), |message| Err(Error::Invalid(message)))
    }

    /// `ordinal` counts the cases of all files, from 1. A bad line has nothing to filter by, and stays.
    pub fn takes(&self, case: &Case, ordinal: usize) -> bool {
        let by_place = (self.only.is_empty() || self.only.iter().any(|range| range.contains(&case.number)))
            && self.shard.is_none_or(|(index, count)| ordinal % count == index % count);
        let Some((api, tensors, dtype)) = traits(case) else { return by_place };
        let sizes = self.min_elements.unwrap_or(0)..=self.max_elements.unwrap_or(usize::MAX);
        by_place
            && (self.apis.is_empty() || self.apis.iter().any(|pattern| names(pattern, api)))
            && (self.dtypes.is_empty() || dtype.is_some_and(|dtype| self.dtypes.contains(&dtype)))
            && tensors.iter().all(|spec| sizes.contains(&checked_count(&spec.shape).unwrap_or(usize::MAX)))
    }
}
