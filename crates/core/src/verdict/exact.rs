//! What a kernel's exact run is held to.

use std::sync::Arc;

use crate::formula::schemes::{Known, Precision};
use crate::formula::{Map, Node, Op};
use crate::verdict::problem::{Basis, Problem};
use crate::{DType, Format};

impl Problem<'_> {
    /// The problem for a kernel that runs in float64 and without its casts. Its constants are still written with
    /// float32's digits, so it is held to float32's budget. None where rounding is a part of what is asked for.
    pub fn for_exact_runs(&self) -> Option<Problem<'static>> {
        let formula =
            self.formula().ok().filter(|own| own.storage() < Format::Float64 && self.precision.scheme.is_none())?;
        let rounds = |node: &Node| matches!(node.op, Op::Map(Map::Quantize(cast)) if !cast.format.is_narrow());
        (!formula.nodes.iter().any(rounds)).then_some(())?;
        let wide =
            |dtype: DType| if dtype.format().is_some_and(|own| !own.is_narrow()) { DType::Float32 } else { dtype };
        let dtypes: Vec<DType> = formula.outputs.iter().map(|output| wide(output.dtype)).collect();
        Some(Problem {
            basis: Basis::Formula(Arc::new(formula.with_output_dtypes(&dtypes))),
            precision: Precision { format: Some(Format::Float32), known: Known::NoRounding, ..self.precision },
            ..self.without_reference()
        })
    }

    /// Whether a 16-bit input may be the rounded form of something that a kernel works out for itself, or the other way
    /// round: a constant of the reference, or an input that the reference ignores.
    pub fn has_rounded_inputs(&self, constants: &[bool]) -> bool {
        let Ok(formula) = self.formula() else { return false };
        let is_read = |nth| formula.ancestry(&formula.roots()).any(|(_, node)| node.op == Op::Input(nth));
        self.inputs.iter().zip(constants).enumerate().any(|(nth, (input, &is_constant))| {
            input.dtype().format().is_some_and(|format| !format.is_narrow() && format < Format::Float32)
                && (is_constant || !is_read(nth))
                && input.any(|value| !Format::Float8E5M2.holds(value))
        })
    }
}
