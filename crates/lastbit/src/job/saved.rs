//! The saved tensors of a JSON case. The case gives their names, dtypes and shapes, so their files may be raw.

use std::path::Path;

use lastbit_core::{DType, Error, Result, Tensor, ensure};

use super::inputs::{Inputs, SEED, position, take_upstream};
use crate::cases::{Call, TensorSpec, Value};
use crate::files::{self, Contents, Hints};

/// How many of a folder's tensors a message names.
const MOST_LISTED: usize = 10;

/// The members of a list `xs` are `xs_0`, `xs_1` and so on.
fn collect<'a>(name: String, value: &'a Value, named: &mut Vec<(String, &'a TensorSpec)>) {
    match value {
        Value::Tensor(spec) => named.push((name, spec)),
        Value::List(items) | Value::Tuple(items) => {
            items.iter().enumerate().for_each(|(nth, item)| collect(format!("{name}_{nth}"), item, named))
        }
        _ => {}
    }
}

/// What the `nth` tensor of a case is saved as: `x`, `input_x`, or its number.
fn saved_name<'a>(contents: &'a Contents, name: &str, nth: usize) -> Option<&'a String> {
    let find = |test: &dyn Fn(&str) -> bool| contents.tensors.keys().find(|saved| test(saved));
    find(&|saved| saved == name)
        .or_else(|| find(&|saved| saved.strip_prefix("input_") == Some(name)))
        .or_else(|| find(&|saved| !saved.starts_with("output") && position(saved) == Some(nth)))
}

fn tensor(contents: &Contents, name: &str, nth: usize, spec: &TensorSpec) -> Result<Tensor> {
    let saved = saved_name(contents, name, nth).ok_or_else(|| {
        let held: Vec<&str> = contents.tensors.keys().take(MOST_LISTED).map(String::as_str).collect();
        let held = if held == [""] { "one tensor".into() } else { held.join(", ") };
        Error::Invalid(format!(
            "the case's {name} is missing: save it in a folder as {name}.bin, input_{name}.bin or input_{nth}.bin (found {held})"
        ))
    })?;
    let (tensor, dtype) = (&contents.tensors[saved], DType::parse(&spec.dtype)?);
    if contents.shapeless.contains(saved) {
        return files::from_bytes(tensor, dtype, &spec.shape).map_err(|cause| cause.within(name));
    }
    let fits = (tensor.dtype(), tensor.shape()) == (dtype, &spec.shape);
    ensure!(fits, "{name} is {tensor:?}, but the case has {dtype} {:?}", spec.shape);
    Ok(tensor.clone())
}

/// Other tensors may lie beside those of the case.
pub(super) fn inputs(path: &Path, call: &Call) -> Result<Inputs> {
    let mut contents = files::survey(path, &Hints { raw_as_bytes: true, ..Hints::default() })?;
    let (upstream, mut named) = (take_upstream(&mut contents), Vec::new());
    call.arguments.iter().for_each(|own| collect(own.name.clone().unwrap_or_default(), &own.value, &mut named));
    let tensors = named.iter().enumerate().map(|(nth, (name, spec))| tensor(&contents, name, nth, spec));
    let tensors = crate::text::in_file(path, tensors.collect::<Result<_>>())?;
    let seed = contents.metadata.get(SEED).and_then(|seed| seed.parse().ok());
    Ok(Inputs { call: call.clone(), tensors, upstream, seed })
}
