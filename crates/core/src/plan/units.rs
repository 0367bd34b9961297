//! The matrix units of GPUs, as one table. Plans simulate its rows, and the budget reads their errors.
//!
//! The facts are those of Khattak and Mikaitis (arXiv 2512.07004) and of MMA-Sim.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::formula::{Formula, Id, Map, Op};
use crate::numbers::format::Cast;
use crate::{Error, Format, Result, ensure};

/// The kinds of factor that a unit tells apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Class {
    /// Floats of 4 and 6 bits.
    Float4,
    Float8,
    BFloat16,
    Float16,
    Tf32,
}

impl Class {
    pub fn of(format: Format) -> Option<Self> {
        match format {
            Format::BFloat16 => Some(Self::BFloat16),
            Format::Float16 => Some(Self::Float16),
            Format::Tf32 => Some(Self::Tf32),
            Format::HiFloat8 | Format::Float8E8M0 | Format::Float32 | Format::Float64 => None,
            _ => Some(if format.bits() == 8 { Self::Float8 } else { Self::Float4 }),
        }
    }
}

/// How a block of products joins the running total.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Rule {
    /// Products and total are cut toward zero below the largest exponent, added exactly, and cut again.
    /// That exponent has a floor, here for a float32 and for a float16 total.
    Aligned { floors: [i32; 2] },
    /// Factors widen to float16. Two aligned half blocks start from zero, and the total is added to nearest.
    Widened,
    /// Rounded products are added pairwise, and then to the total. Subnormals are flushed.
    Pairwise,
    /// The products alone are aligned, in `groups` interleaved groups, and meet the total rounded down.
    ProductsFirst { groups: usize },
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Unit {
    /// As plans store it.
    pub name: &'static str,
    pub gpus: &'static [&'static str],
    pub takes: &'static [Class],
    /// The products that are added at once.
    pub block: usize,
    /// The fraction bits that are kept below the largest exponent.
    pub bits: i32,
    pub rule: Rule,
    /// The GPUs whose recorded results confirm the row.
    pub recorded: &'static [&'static str],
}

const VOLTA: Rule = Rule::Aligned { floors: [i32::MIN, -19] };
const AMPERE: Rule = Rule::Aligned { floors: [-132, -20] };
pub(crate) const HOPPER_FLOORS: [i32; 2] = [-133, -21];
const HOPPER: Rule = Rule::Aligned { floors: HOPPER_FLOORS };

const HALVES: &[Class] = &[Class::Float16, Class::BFloat16];
const NARROW: &[Class] = &[Class::Float8, Class::Float4];
const AMPERES: &[&str] = &["a100", "a2", "ada", "l40s"];
const HOPPERS: &[&str] = &["h100", "h200", "b200"];

macro_rules! units {
    ($($name:literal $gpus:expr, $takes:expr, $block:literal, $bits:literal, $rule:expr, $recorded:expr;)*) => {
        &[$(Unit { name: $name, gpus: $gpus, takes: $takes, block: $block, bits: $bits, rule: $rule, recorded: $recorded }),*]
    };
}

/// A GPU's first row for a class is the one that it usually runs.
pub(crate) static UNITS: &[Unit] = units! {
    "hopper"         HOPPERS,           HALVES,             16, 25, HOPPER,                            HOPPERS;
    "hopper-tf32"    HOPPERS,           &[Class::Tf32],      8, 25, HOPPER,                            HOPPERS;
    "hopper-fp8"     &["h100", "h200"], &[Class::Float8],   32, 13, HOPPER,                            &["h100", "h200"];
    "blackwell-fp8"  &["b200"],         NARROW,             32, 25, HOPPER,                            &[];
    "hopper-fp8-mma" HOPPERS,           &[Class::Float8],   32, 25, Rule::Widened,                     &["b200"];
    "ampere"         AMPERES,           HALVES,              8, 24, AMPERE,                            AMPERES;
    "ampere-tf32"    AMPERES,           &[Class::Tf32],      4, 24, AMPERE,                            AMPERES;
    "ada-fp8"        &["ada", "l40s"],  &[Class::Float8],   16, 13, AMPERE,                            &["ada", "l40s"];
    "volta"          &["v100"],         &[Class::Float16],   4, 23, VOLTA,                             &["v100"];
    "cdna2"          &["mi200"],        HALVES,              4, 23, Rule::Pairwise,                    &[];
    "cdna2-bf16"     &["mi200"],        &[Class::BFloat16],  2, 23, Rule::Pairwise,                    &[];
    "cdna3"          &["mi300"],        HALVES,              8, 24, Rule::ProductsFirst { groups: 1 }, &[];
    "cdna3-tf32"     &["mi300"],        &[Class::Tf32],      4, 24, Rule::ProductsFirst { groups: 1 }, &[];
    "cdna3-fp8"      &["mi300"],        &[Class::Float8],   16, 24, Rule::ProductsFirst { groups: 2 }, &[];
};

/// Every GPU that the table names.
pub(crate) fn gpus() -> Vec<&'static str> {
    let mut gpus: Vec<&str> = UNITS.iter().flat_map(|unit| unit.gpus).copied().collect();
    gpus.sort_unstable();
    gpus.dedup();
    gpus
}

impl Unit {
    pub fn taking(class: Class) -> impl Iterator<Item = &'static Unit> {
        UNITS.iter().filter(move |unit| unit.takes.contains(&class))
    }

    /// As shares of the total's size: the step that each term is cut to, and each term's part of the cut of a
    /// block's result. None if the total is rounded to nearest.
    pub fn cuts(&self) -> Option<[f64; 2]> {
        let step = |bits: i32| 2f64.powi(-bits);
        matches!(self.rule, Rule::Aligned { .. })
            .then(|| [step(self.bits), step(self.bits.min(23)) / self.block as f64])
    }

    /// Only NVIDIA's units can keep their total in float16.
    pub fn has_float16_total(&self) -> bool {
        matches!(self.rule, Rule::Aligned { .. } | Rule::Widened) && self.takes != [Class::Tf32]
    }
}

/// A row of the table, stored by its name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Row(pub &'static Unit);

impl From<Row> for String {
    fn from(row: Row) -> Self {
        row.0.name.into()
    }
}

impl TryFrom<String> for Row {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        let unit = UNITS.iter().find(|unit| unit.name == name);
        unit.map(Row).ok_or_else(|| Error::Invalid(format!("unknown matrix unit {name:?}")))
    }
}

/// How a matrix product runs on a unit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct OnUnit {
    pub name: Row,
    /// Wider factors are rounded to these, or truncated to TF32.
    pub factors: [Format; 2],
    pub total: Format,
    /// After so many products the total is added to a float32 one, and starts again from zero.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub promote: Option<usize>,
    /// Split-K: parts of so many products are computed apart, and then added in float32, in order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<usize>,
}

impl OnUnit {
    pub fn new(unit: &'static Unit, factors: [Format; 2]) -> Self {
        Self { name: Row(unit), factors, total: Format::Float32, promote: None, split: None }
    }

    pub fn unit(&self) -> &'static Unit {
        self.name.0
    }

    pub fn validate(&self) -> Result<()> {
        let (unit, name) = (self.unit(), self.unit().name);
        for format in self.factors {
            let is_taken = Class::of(format).is_some_and(|class| unit.takes.contains(&class));
            ensure!(is_taken, "the {name} unit takes no {format} factors");
        }
        let has_total = self.total == Format::Float32 || (self.total == Format::Float16 && unit.has_float16_total());
        ensure!(has_total, "the {name} unit has no {} total", self.total);
        for products in [self.promote, self.split].into_iter().flatten() {
            let is_whole = products > 0 && products.is_multiple_of(unit.block);
            ensure!(is_whole, "the {name} unit adds {} products at a time, and {products} is no multiple", unit.block);
        }
        Ok(())
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unconfirmed = match self.recorded {
            [] => "; no recording confirms it".into(),
            some if some != self.gpus => format!("; recordings confirm it only for {}", some.join(", ").to_uppercase()),
            _ => String::new(),
        };
        write!(f, "{} ({}{unconfirmed})", self.name, self.gpus.join(", ").to_uppercase())
    }
}

impl fmt::Display for OnUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "on the matrix unit {} with a {} total", self.unit(), self.total)?;
        if let Some(products) = self.promote {
            write!(f, ", moved to float32 every {products} products")?;
        }
        self.split.map_or(Ok(()), |products| write!(f, ", split-K in parts of {products}"))
    }
}

/// The format that holds every value of a node, where the formula says so.
pub(crate) fn held_in(formula: &Formula, id: Id) -> Option<Format> {
    let node = &formula.nodes[formula.behind_views(id)];
    match node.op {
        Op::Input(input) => formula.inputs[input].dtype.format(),
        Op::Map(Map::Quantize(Cast { format, .. }) | Map::Decode(format)) => Some(format),
        Op::Map(Map::Cast) | Op::Splice { .. } | Op::Gather { .. } => held_in(formula, node.args[0]),
        _ => None,
    }
}

/// Whether a node holds 8-bit floats, or such values times their scales.
pub(crate) fn is_scaled_float8(formula: &Formula, id: Id) -> bool {
    let is_float8 = |id| held_in(formula, id).and_then(Class::of) == Some(Class::Float8);
    let node = &formula.nodes[formula.behind_views(id)];
    match node.op {
        Op::Map(Map::Mul) => is_scaled_float8(formula, node.args[0]) || is_float8(node.args[1]),
        Op::Map(Map::Div | Map::Cast) | Op::Splice { .. } => is_scaled_float8(formula, node.args[0]),
        _ => is_float8(id),
    }
}

/// The formats in which a unit would take the factors of the matrix product `id`.
pub(crate) fn factor_formats(formula: &Formula, id: Id) -> Option<[Format; 2]> {
    let own = [0, 1].map(|which| held_in(formula, formula.nodes[id].args[which]).unwrap_or(formula.storage()));
    match own[0].max(own[1]) {
        widest if widest.is_narrow() => Some(own),
        Format::Float64 => None,
        widest => Some([widest.min(Format::Tf32); 2]),
    }
}
