//! The JSON case format of NPUKernelBench, in both of its dialects.

use lastbit_core::tensor::checked_count;
use lastbit_core::{DType, Error, Result, bail, ensure};
use serde_json::{Value as Json, json};

use super::{Argument, Call, DEEPEST, TensorSpec, Value, keys};
use crate::record::Real;

/// Python writes these bare words, which JSON lacks; they are read as text.
fn quote_non_finite(text: &str) -> String {
    let outside_strings = |(nth, part): (usize, &str)| match nth % 2 {
        0 => part.replace("-Infinity", "\"-inf\"").replace("Infinity", "\"inf\"").replace("NaN", "\"nan\""),
        _ => part.into(),
    };
    text.split('"').enumerate().map(outside_strings).collect::<Vec<_>>().join("\"")
}

pub fn parse(text: &str) -> Result<Call> {
    parse_noting(text, &mut Vec::new())
}

/// Adds a warning for each key that it does not know.
pub fn parse_noting(text: &str, warnings: &mut Vec<String>) -> Result<Call> {
    let case: Json = serde_json::from_str(text)
        .or_else(|cause| serde_json::from_str(&quote_non_finite(text)).map_err(|_| cause))
        .map_err(|cause| {
            let message = cause.to_string();
            Error::Invalid(format!(
                "bad JSON: {}",
                if cause.line() == 1 { message.replace(" line 1 ", " ") } else { message + " of this case" }
            ))
        })?;
    let case = keys::normalised(&case)?;
    warnings.extend(keys::unknown_in_case(&case));
    let Some(inputs) = case.get("inputs").and_then(Json::as_array) else {
        bail!("the case has no list named \"inputs\"")
    };
    let mut arguments: Vec<Argument> = Vec::new();
    for (nth, input) in inputs.iter().enumerate() {
        let input = &keys::normalised(input)?;
        warnings.extend(keys::unknown_in_input(input));
        let Some(name) = input["name"].as_str().map(str::trim) else { bail!("input {} has no name", nth + 1) };
        ensure!(arguments.iter().all(|known| known.name.as_deref() != Some(name)), "{name} is given twice");
        let value = argument(input).map_err(|cause| cause.within(name))?;
        arguments.push(Argument { name: Some(name.into()), value });
    }
    Ok(Call { api: None, arguments })
}

fn range_of(input: &Json) -> Result<Option<[f64; 2]>> {
    let range = if input["range"].is_null() { &input["range_values"] } else { &input["range"] };
    match range.as_array().map(|ends| ends.iter().map(Json::as_f64).collect::<Vec<_>>()).as_deref() {
        Some(&[Some(low), Some(high)]) if low <= high => Ok(Some([low, high])),
        _ if range.is_null() => Ok(None),
        _ => range
            .as_f64()
            .map(|only| Some([only; 2]))
            .ok_or_else(|| Error::Invalid(format!("the range {range} is not [low, high]"))),
    }
}

fn tensor(input: &Json, shape: &Json) -> Result<Value> {
    let Some(dtype) = input["dtype"].as_str() else { bail!("the tensor has no dtype") };
    let size = |size: &Json| {
        size.as_u64().or_else(|| size.as_f64().filter(|n| n.fract() == 0.0 && *n >= 0.0).map(|n| n as u64))
    };
    let sizes = shape
        .as_array()
        .and_then(|sizes| sizes.iter().map(|n| size(n).map(|n| n as usize)).collect::<Option<Vec<_>>>());
    let Some(shape) = sizes.filter(|sizes| sizes.len() <= DEEPEST) else {
        bail!("the shape {shape} is not a short list of sizes")
    };
    ensure!(checked_count(&shape).is_some(), "the shape {shape:?} overflows");
    Ok(Value::Tensor(TensorSpec { dtype: DType::parse(dtype)?.into(), shape, range: range_of(input)?, strides: None }))
}

fn argument(input: &Json) -> Result<Value> {
    let field = |name: &str| input.get(name).ok_or_else(|| Error::Invalid(format!("it has no {name:?}")));
    match &keys::kind(input)[..] {
        "tensor" if field("shape")?.is_null() => Ok(Value::None),
        "tensor" => tensor(input, &input["shape"]),
        "tensor_list" => {
            let Some(shapes) = field("shapes")?.as_array() else { bail!("its shapes are not a list") };
            shapes.iter().map(|shape| tensor(input, shape)).collect::<Result<_>>().map(Value::List)
        }
        kind @ ("attr" | "scalar") => {
            let dtype = input["dtype"].as_str().unwrap_or_default().to_lowercase();
            let value = match input.get("value").or(input.get("range_values")) {
                Some(Json::Array(ends)) if kind == "scalar" && input.get("value").is_none() => ends.last(),
                value => value,
            };
            Ok(match attribute(value.map_or_else(|| field("value"), Ok)?, 0)? {
                Value::List(items) if dtype == "tuple" => Value::Tuple(items),
                Value::Int(whole) if dtype.starts_with("float") => Value::Float(Real(whole as f64)),
                Value::Float(Real(number)) if dtype.starts_with("int") && number.fract() == 0.0 => {
                    Value::Int(number as i64)
                }
                Value::Text(text) if !dtype.starts_with("str") => scalar_from(&text),
                value => value,
            })
        }
        _ => bail!("unknown type {}: use tensor, tensor_list, attr or scalar", input["type"]),
    }
}

/// A number or flag that was written as text, or else the text.
pub fn scalar_from(text: &str) -> Value {
    match text.trim().to_lowercase().as_str() {
        "true" => Value::Bool(true),
        "false" => Value::Bool(false),
        word => word
            .parse()
            .map(Value::Int)
            .or_else(|_| word.parse().map(|x| Value::Float(Real(x))))
            .unwrap_or(Value::Text(text.into())),
    }
}

pub fn attribute(value: &Json, depth: usize) -> Result<Value> {
    ensure!(depth <= DEEPEST, "the value nests deeper than {DEEPEST}");
    Ok(match value {
        Json::Null => Value::None,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(number) => {
            number.as_i64().map_or_else(|| Value::Float(Real(number.as_f64().unwrap_or(f64::NAN))), Value::Int)
        }
        Json::String(text) => Value::Text(text.clone()),
        Json::Array(items) => Value::List(items.iter().map(|item| attribute(item, depth + 1)).collect::<Result<_>>()?),
        Json::Object(_) => bail!("an attribute cannot be an object"),
    })
}

pub(super) fn line(call: &Call) -> String {
    let entry = |Argument { name, value }: &Argument| {
        let specs = Call { api: None, arguments: vec![Argument { name: None, value: value.clone() }] };
        match (value, &specs.tensors()[..]) {
            (Value::Tensor(_), [spec]) => {
                json!({"name": name, "type": "tensor", "dtype": spec.dtype, "shape": spec.shape, "range": spec.range})
            }
            (_, specs @ [first, ..]) => {
                let shapes: Vec<_> = specs.iter().map(|spec| &spec.shape).collect();
                json!({"name": name, "type": "tensor_list", "dtype": first.dtype, "shapes": shapes, "range": first.range})
            }
            (Value::Tuple(_), _) => json!({"name": name, "type": "attr", "dtype": "tuple", "value": value.json()}),
            (Value::Text(_), _) => json!({"name": name, "type": "attr", "dtype": "str", "value": value.json()}),
            _ => json!({"name": name, "type": "attr", "value": value.json()}),
        }
    };
    json!({"inputs": call.arguments.iter().map(entry).collect::<Vec<_>>()}).to_string()
}
