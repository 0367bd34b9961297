//! What a JSON case says about a tensor's values, and how they are drawn.

use std::fmt;

use lastbit_core::numbers::Short;
use lastbit_core::numbers::random::Key;
use lastbit_core::{DType, Draw, Error, Result, Tensor, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::keys;
use crate::record::Real;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Range {
    /// Uniform, with both ends included.
    Between([f64; 2]),
    /// Normal. Each tensor draws its mean and its deviation from these intervals.
    Normal { mean: [f64; 2], deviation: [f64; 2] },
    /// Each element is one of these, of which at least one is infinite or NaN.
    OneOf(Vec<Real>),
    /// Every element, in row-major order.
    Elements(Vec<Real>),
}

/// Also `"inf"`, `"-inf"` and `"nan"`, and flags.
fn number(json: &Json) -> Option<f64> {
    json.as_f64().or_else(|| json.as_bool().map(f64::from)).or_else(|| json.as_str()?.trim().parse().ok())
}

/// One number, or a list of them.
fn numbers(json: &Json) -> Option<Vec<f64>> {
    json.as_array().map_or(std::slice::from_ref(json), Vec::as_slice).iter().map(number).collect()
}

fn interval(json: &Json) -> Option<[f64; 2]> {
    let (low, high) = match numbers(json)?[..] {
        [only] => (only, only),
        [low, high] => (low, high),
        _ => return None,
    };
    (low <= high && low.is_finite() && high.is_finite()).then_some([low, high])
}

fn flattened(json: &Json, elements: &mut Vec<Real>) -> Option<()> {
    match json.as_array() {
        Some(items) => items.iter().try_for_each(|item| flattened(item, elements)),
        None => number(json).map(|element| elements.push(Real(element))),
    }
}

/// An integer dtype takes the nearest value that it has, and 0 for NaN. A flag is set unless the value is 0.
fn storable(dtype: DType, value: f64) -> f64 {
    match dtype.integer_range() {
        None => value,
        Some(_) if dtype == DType::Bool => f64::from(value != 0.0),
        Some(_) if value.is_nan() => 0.0,
        Some((least, most)) => value.round().clamp(least, most),
    }
}

/// `element` gets each index. A complex number takes two, one for each part.
fn filled(dtype: DType, shape: &[usize], element: &(dyn Fn(usize) -> f64 + Sync)) -> Result<Tensor> {
    if let Some(part) = dtype.part() {
        return filled(part, &[shape, &[2]].concat(), element)?.joined();
    }
    Ok(Tensor::from_blocks(dtype, shape, |start, block| {
        (start..).zip(block).for_each(|(index, value)| *value = storable(dtype, element(index)))
    }))
}

impl Range {
    /// Reads the `range` or `range_values` of an entry.
    pub(super) fn parse(json: &Json) -> Result<Self> {
        let refusal = |expected: &str| Error::Invalid(format!("the range {json} is not {expected}"));
        if json.is_object() {
            let fields = keys::normalised(json)?;
            let is_normal = fields["name"].as_str().is_some_and(|name| name.trim().eq_ignore_ascii_case("nd"));
            return match (interval(&fields["mean"]), interval(&fields["std"])) {
                (Some(mean), Some(deviation)) if is_normal && deviation[0] >= 0.0 => {
                    Ok(Self::Normal { mean, deviation })
                }
                _ => Err(refusal(r#"{"name": "nd", "mean": [low, high], "std": [low, high]}, with no negative std"#)),
            };
        }
        match numbers(json) {
            Some(values) if values.iter().any(|value| !value.is_finite()) => {
                Ok(Self::OneOf(values.into_iter().map(Real).collect()))
            }
            _ => interval(json).map(Self::Between).ok_or_else(|| refusal(r#"[low, high], a number, "inf" or "nan""#)),
        }
    }

    /// Reads the `value` of a tensor with `count` elements.
    pub(super) fn of_elements(json: &Json, count: usize) -> Result<Self> {
        let mut elements = Vec::new();
        match flattened(json, &mut elements) {
            Some(()) if elements.len() == count => Ok(Self::Elements(elements)),
            Some(()) if !json.is_array() => Self::parse(json),
            _ => Err(Error::Invalid(format!("its value is not a list of {count} numbers, as its shape asks"))),
        }
    }

    /// The key and the value that read back as this range.
    pub(super) fn json(&self) -> (&'static str, Json) {
        match self {
            Self::Between(ends) => ("range", json!(ends)),
            Self::Normal { mean, deviation } => ("range", json!({"name": "nd", "mean": mean, "std": deviation})),
            Self::OneOf(values) => ("range", json!(values)),
            Self::Elements(elements) => ("value", json!(elements)),
        }
    }

    /// What a tensor without a range is drawn from.
    pub fn usual_draw(dtype: DType) -> Draw {
        match dtype.integer_range() {
            None => Draw::NORMAL,
            Some((_, most)) if dtype != dtype.unpacked() => Draw::Integers { low: 0.0, high: most },
            Some((_, most)) => Draw::Integers { low: 0.0, high: most.min(9.0) },
        }
    }

    pub fn tensor(&self, key: Key, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        match (self, dtype.integer_range()) {
            (&Self::Between([low, high]), None) => Ok(Draw::Uniform { low, high }.tensor(key, dtype, shape)),
            (Self::Between([low, high]), Some((least, most))) => {
                Ok(Draw::Integers { low: low.ceil().max(least), high: high.floor().min(most) }
                    .tensor(key, dtype, shape))
            }
            // Converted, normal values would all be true.
            (Self::Normal { .. }, _) if dtype == DType::Bool => Ok(Self::usual_draw(dtype).tensor(key, dtype, shape)),
            (Self::Normal { mean, deviation }, limits) => {
                let within = |[low, high]: &[f64; 2], nth| low + (high - low) * key.named("parameters").uniform(nth);
                let (mean, deviation) = (within(mean, 0), within(deviation, 1));
                let normal = |index: usize| mean + deviation * key.normal(index as u64);
                match limits {
                    None => Ok(Draw::Normal { mean, deviation }.tensor(key, dtype, shape)),
                    // Cut off at zero, half of all unsigned tensors would hold little else.
                    Some((0.0, _)) => filled(dtype, shape, &|index| normal(index).abs()),
                    Some(_) => filled(dtype, shape, &normal),
                }
            }
            (Self::OneOf(values), _) => filled(dtype, shape, &|index| values[key.below(index as u64, values.len())].0),
            (Self::Elements(elements), _) => {
                let count: usize = shape.iter().product();
                ensure!(count == elements.len(), "{} values do not fill {shape:?}", elements.len());
                let values: Vec<f64> = match dtype.part() {
                    Some(_) => elements.iter().flat_map(|real| [real.0, 0.0]).collect(),
                    None => elements.iter().map(|element| element.0).collect(),
                };
                filled(dtype, shape, &|index| values[index])
            }
        }
    }
}

/// What follows a tensor's dtype and shape in a report.
impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let span = |[low, high]: &[f64; 2]| format!("{} to {}", Short(*low, 8), Short(*high, 8));
        let listed = |values: &[Real], separator: &str| {
            values.iter().map(|value| Short(value.0, 8).to_string()).collect::<Vec<_>>().join(separator)
        };
        match self {
            Self::Between(ends) => write!(f, "from {}", span(ends)),
            Self::Normal { mean, deviation } => write!(f, "normal(mean {}, std {})", span(mean), span(deviation)),
            Self::OneOf(values) => write!(f, "of {}", listed(values, " or ")),
            Self::Elements(elements) => write!(f, "holding [{}]", listed(elements, ", ")),
        }
    }
}
