//! Brings the formula of a version 1 plan up to date.

use serde_json::{Value, json};

use super::{Map, Op};
use crate::{Cast, Format};

/// Version 1 gave `quantize` a second argument: a constant, which was a place in this list.
const NUMBERED_FORMATS: [Format; 7] = {
    use Format::*;
    [Float8E5M2, Float8E4M3, BFloat16, Float16, Tf32, Float32, Float64]
};

/// Puts each format's name where its number was. What is malformed stays so, and is refused when it is read.
pub(crate) fn name_formats(formula: &mut Value) {
    let Some(nodes) = formula.get_mut("nodes").and_then(Value::as_array_mut) else { return };
    let numbered = |nodes: &[Value], id: usize| {
        let [x, number] = serde_json::from_value::<[usize; 2]>(nodes[id]["args"].clone()).ok()?;
        let Op::Constant(number) = serde_json::from_value(nodes.get(number)?["op"].clone()).ok()? else { return None };
        Some((x, *NUMBERED_FORMATS.get(number.0 as usize)?))
    };
    for id in 0..nodes.len() {
        if let Some((x, format)) = (nodes[id]["op"]["map"] == "quantize").then(|| numbered(nodes, id)).flatten() {
            nodes[id]["op"] = json!(Op::Map(Map::Quantize(Cast::plain(format))));
            nodes[id]["args"] = json!([x]);
        }
    }
}
