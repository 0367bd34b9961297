//! The JSON case format of NPUKernelBench, in both of its dialects.

use lastbit_core::numbers::random::Key;
use lastbit_core::tensor::checked_count;
use lastbit_core::{DType, Error, Result, bail, ensure};
use serde_json::{Value as Json, json};

use super::{Argument, Call, DEEPEST, Range, TensorSpec, Value, keys};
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
        // Such an entry is a setting of the test, as a memory format is, and no argument.
        if input["dtype"] == "non_param" {
            continue;
        }
        let key = || Key::new(0).named(&Call { api: None, arguments: arguments.clone() }.to_string()).named(name);
        let value = argument(input, key).map_err(|cause| cause.within(name))?;
        arguments.push(Argument { name: Some(name.into()), value });
    }
    Ok(Call { api: None, arguments })
}

fn range_of(input: &Json, count: usize) -> Result<Option<Range>> {
    if !input["value"].is_null() {
        return Range::of_elements(&input["value"], count).map(Some);
    }
    [&input["range"], &input["range_values"]].into_iter().find(|range| !range.is_null()).map(Range::parse).transpose()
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
    let Some(count) = checked_count(&shape) else { bail!("the shape {shape:?} overflows") };
    let (dtype, range) = (DType::parse(dtype)?.into(), range_of(input, count)?);
    Ok(Value::Tensor(TensorSpec { dtype, shape, range, strides: None }))
}

/// One value of a distribution. It is part of the call, on which all draws depend, so no seed changes it.
fn drawn_scalar(range: &Json, dtype: &str, key: Key) -> Result<Value> {
    let dtype = if dtype == "int" { DType::Int64 } else { DType::parse(dtype)? };
    let dtype = dtype.part().unwrap_or(dtype);
    let value = Range::parse(range)?.tensor(key, dtype, &[])?.get(0);
    Ok(match dtype {
        DType::Bool => Value::Bool(value != 0.0),
        _ if dtype.is_float() => Value::Float(Real(value)),
        _ => Value::Int(value as i64),
    })
}

/// `key` gives the key for a scalar that must be drawn.
fn argument(input: &Json, key: impl Fn() -> Key) -> Result<Value> {
    let field = |name: &str| input.get(name).ok_or_else(|| Error::Invalid(format!("it has no {name:?}")));
    match &keys::kind(input)[..] {
        "tensor" if field("shape")?.is_null() => Ok(Value::None),
        "tensor" => tensor(input, &input["shape"]),
        "tensor_list" if input["tensors"].is_array() => {
            let member = |member| keys::normalised(member).and_then(|member| tensor(&member, &member["shape"]));
            input["tensors"].as_array().into_iter().flatten().map(member).collect::<Result<_>>().map(Value::List)
        }
        "tensor_list" => {
            let Some(shapes) = field("shapes")?.as_array() else { bail!("its shapes are not a list") };
            shapes.iter().map(|shape| tensor(input, shape)).collect::<Result<_>>().map(Value::List)
        }
        kind @ ("attr" | "scalar") => {
            let dtype = input["dtype"].as_str().unwrap_or_default().to_lowercase();
            let is_one_number = kind == "scalar" || dtype.starts_with("float");
            let value = match (input.get("value"), input.get("range_values")) {
                (None, Some(range @ Json::Object(_))) => return drawn_scalar(range, &dtype, key()),
                (None, Some(Json::Array(ends))) if is_one_number => ends.last(),
                (value, range) => value.or(range),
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

/// `entry` with the keys of a tensor.
fn with_tensor(mut entry: Json, spec: &TensorSpec) -> Json {
    (entry["dtype"], entry["shape"]) = (json!(spec.dtype), json!(spec.shape));
    if let Some((key, value)) = spec.range.as_ref().map(Range::json) {
        entry[key] = value;
    }
    entry
}

pub(super) fn line(call: &Call) -> String {
    let entry = |Argument { name, value }: &Argument| {
        let specs = Call { api: None, arguments: vec![Argument { name: None, value: value.clone() }] };
        match (value, &specs.tensors()[..]) {
            (Value::Tensor(spec), _) => with_tensor(json!({"name": name, "type": "tensor"}), spec),
            (_, specs @ [_, ..]) => {
                let tensors: Vec<Json> = specs.iter().map(|spec| with_tensor(json!({}), spec)).collect();
                json!({"name": name, "type": "tensor_list", "tensors": tensors})
            }
            (Value::Tuple(_), _) => json!({"name": name, "type": "attr", "dtype": "tuple", "value": value.json()}),
            (Value::Text(_), _) => json!({"name": name, "type": "attr", "dtype": "str", "value": value.json()}),
            _ => json!({"name": name, "type": "attr", "value": value.json()}),
        }
    };
    json!({"inputs": call.arguments.iter().map(entry).collect::<Vec<_>>()}).to_string()
}
