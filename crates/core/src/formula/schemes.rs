//! The schemes that a kernel may quantise its operands by, and a formula as it is under each.

use crate::formula::{Builder, Fold, Formula, Id, Map, Op};
use crate::numbers::format::{binade, exponent_of};
use crate::{Cast, DType, Format, Result, bail};

/// A float format's step, as a root mean square over a binade, is this share of the step at the binade's start.
const USUAL_STEP: f64 = 0.736;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Element {
    /// With the value that a block's largest is scaled to.
    Float(Format, f64),
    /// Whole numbers up to this size.
    Integer(f64),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Block {
    Tensor,
    /// All the terms of a sum.
    Row,
    /// So many terms of a sum, under a float32 scale.
    Scaled(usize),
    /// So many, under an e4m3 scale. With `true`, a float32 one for the tensor brings the largest of those to 448.
    Narrow(usize, bool),
    /// So many, under a power of two by the floor rule, which costs the most.
    Shifted(usize),
    /// A plain cast.
    Unscaled,
}

/// Which factors of each matrix product are quantised.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Factors {
    Both,
    Only(usize),
}

/// One way to apply a scheme. Finer blocks and fewer factors cost less, and need no row.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Variant {
    pub scheme: &'static str,
    element: Element,
    block: Block,
    factors: Factors,
}

const fn floats(scheme: &'static str, format: Format, block: Block) -> Variant {
    Variant { scheme, element: Element::Float(format, format.largest()), block, factors: Factors::Both }
}

const fn integers(scheme: &'static str, largest: f64, block: Block, factors: Factors) -> Variant {
    Variant { scheme, element: Element::Integer(largest), block, factors }
}

pub const VARIANTS: [Variant; 13] = [
    integers("int8", 127.0, Block::Row, Factors::Both),
    integers("int8", 127.0, Block::Tensor, Factors::Both),
    floats("fp8", Format::Float8E4M3, Block::Tensor),
    floats("mxfp8", Format::Float8E4M3, Block::Shifted(32)),
    floats("mxfp8", Format::Float8E5M2, Block::Shifted(32)),
    // Larger values have fewer digits there.
    Variant { element: Element::Float(Format::HiFloat8, 224.0), ..floats("hifloat8", Format::HiFloat8, Block::Tensor) },
    floats("fp8_e5m2", Format::Float8E5M2, Block::Tensor),
    floats("mxfp6", Format::Float6E2M3, Block::Shifted(32)),
    floats("mxfp6", Format::Float6E3M2, Block::Shifted(32)),
    floats("nvfp4", Format::Float4E2M1, Block::Scaled(16)),
    floats("mxfp4", Format::Float4E2M1, Block::Shifted(32)),
    integers("int4", 7.0, Block::Row, Factors::Only(1)),
    integers("int4", 7.0, Block::Row, Factors::Only(0)),
];

/// The usual fp8 recipe keeps gradients in e5m2.
pub fn variants_of(scheme: &str, is_gradient: bool) -> impl Iterator<Item = Variant> {
    let takes_e5m2 = is_gradient && scheme == "fp8";
    VARIANTS.into_iter().filter(move |own| own.scheme == scheme || (takes_e5m2 && own.scheme == "fp8_e5m2"))
}

/// What a user says of a kernel's arithmetic.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Precision {
    /// Every intermediate may be rounded to this.
    pub format: Option<Format>,
    /// The operands may be quantised by this.
    pub scheme: Option<&'static str>,
    /// The kernel is known to run on a device without TF32.
    pub lacks_tf32: bool,
    pub known: Known,
}

/// What a look inside a kernel has shown.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Known {
    #[default]
    Nothing,
    /// Its exact run gives the truth, so every error is rounding.
    RightMathematics,
    /// This is its exact run, so no way to round explains an error.
    NoRounding,
}

impl Precision {
    /// A dtype, TF32 or a scheme. An 8-bit dtype stands for its scheme.
    pub fn parse(text: &str) -> Result<Self> {
        let name = match (DType::parse(text), Format::parse(text)) {
            (_, Ok(format)) if !format.is_narrow() => return Ok(Self { format: Some(format), ..Self::default() }),
            (_, Ok(Format::Float8E4M3 | Format::Float8E4M3Fnuz)) => "fp8",
            (_, Ok(Format::Float8E5M2 | Format::Float8E5M2Fnuz)) => "fp8_e5m2",
            (Ok(dtype), _) => dtype.name(),
            _ => text.trim(),
        };
        let mut schemes = VARIANTS.map(|variant| variant.scheme).to_vec();
        schemes.dedup();
        match schemes.iter().find(|scheme| scheme.eq_ignore_ascii_case(name)) {
            Some(scheme) => Ok(Self { scheme: Some(scheme), ..Self::default() }),
            None => bail!("unknown precision {text:?}: use a float dtype, tf32 or one of {}", schemes.join(", ")),
        }
    }

    pub fn name(self) -> Option<&'static str> {
        self.scheme.or(self.format.map(Format::name))
    }
}

impl Variant {
    /// For each factor of a product, the usual ways to quantise that one alone by the scheme.
    pub fn recipes(self) -> [Vec<Self>; 2] {
        let blocks = match (self.block, self.element) {
            (Block::Scaled(length), _) => vec![self.block, Block::Narrow(length, true), Block::Narrow(length, false)],
            (Block::Shifted(_), _) => vec![self.block],
            (_, Element::Float(..)) => vec![Block::Tensor, Block::Row, Block::Scaled(128), Block::Unscaled],
            _ => vec![Block::Tensor, Block::Row, Block::Scaled(128), Block::Scaled(64), Block::Scaled(32)],
        };
        [0, 1].map(|which| blocks.iter().map(|&block| Self { block, factors: Factors::Only(which), ..self }).collect())
    }

    /// The formula with its operands really quantised.
    pub fn simulated(self, formula: &Formula) -> Result<Formula> {
        self.on_operands(formula, |f, x, scale| {
            let scaled = f.div(x, scale)?;
            let code = match self.element {
                Element::Float(format, _) => f.quantize(scaled, Cast { saturates: true, ..Cast::plain(format) })?,
                Element::Integer(_) => f.unary(Map::Round, scaled)?,
            };
            f.mul(code, scale)
        })
    }

    /// The formula whose loose budget has the errors of that.
    pub fn budgeted(self, formula: &Formula) -> Result<Formula> {
        self.on_operands(formula, |f, x, scale| {
            let largest = |a: Id, b: Id| f.map(Map::Max, &[a.into(), b.into()]);
            let size = f.unary(Map::Abs, f.unary(Map::Settled, x)?)?;
            let (step, top) = match self.element {
                Element::Float(format, top) => {
                    let relative = f.mul(size, USUAL_STEP * format.ulp(top) / binade(top))?;
                    (largest(relative, f.mul(scale, format.ulp(0.0))?)?, top)
                }
                Element::Integer(top) => (scale, top),
            };
            let rounded = f.map(Map::Min, &[f.div(step, 12f64.sqrt())?.into(), size.into()])?;
            let deviation = largest(rounded, f.sub(size, f.mul(scale, top)?)?)?;
            f.map(Map::Uncertain, &[x.into(), 0.0.into(), f.unary(Map::Settled, deviation)?.into()])
        })
    }

    /// The operands are the factors of matrix products, or without any the inputs.
    fn on_operands(self, formula: &Formula, change: impl Fn(&Builder, Id, Id) -> Result<Id>) -> Result<Formula> {
        let is_product = |id: Id| formula.nodes[id].op == Op::Contract && formula.nodes[id].rounds();
        let has_products = formula.ancestry(&formula.roots()).any(|(id, _)| is_product(id));
        let changed = |f: &Builder, x: Id, axis: usize| match f.is_integer(x) || f.node(x).count() == 0 {
            true => Ok(x),
            false => change(f, x, self.scales(f, x, axis)?),
        };
        let rewritten = formula.rewrite(|f, id, moved| {
            let node = &formula.nodes[id];
            let factor = |which: usize| match self.factors {
                Factors::Only(other) if other != which => Ok(moved[node.args[which]]),
                _ => changed(f, moved[node.args[which]], 2 - which),
            };
            match (&node.op, node.shape.len()) {
                _ if is_product(id) => f.matmul(factor(0)?, factor(1)?).map(Some),
                (Op::Input(_), rank @ 1..) if !has_products => changed(f, f.copy(node, moved)?, rank - 1).map(Some),
                _ => Ok(None),
            }
        });
        Ok(rewritten?.0)
    }

    /// Each element's scale. Blocks lie along `axis`.
    fn scales(self, f: &Builder, x: Id, axis: usize) -> Result<Id> {
        let (sizes, shape) = (f.unary(Map::Abs, f.unary(Map::Settled, x)?)?, f.shape(x));
        let largest = match self.block {
            Block::Unscaled => return f.constant(1.0, &[], false),
            Block::Tensor => f.reduce(Fold::Max, sizes, &(0..shape.len()).collect::<Vec<_>>())?,
            Block::Row => f.reduce(Fold::Max, sizes, &[axis])?,
            Block::Scaled(length) | Block::Narrow(length, _) | Block::Shifted(length) => {
                let (size, blocks) = (shape[axis], shape[axis].div_ceil(length));
                let padded = f.take(sizes, axis, (0..blocks * length).map(|at| (at < size).then_some(at)), 0.0)?;
                let split = [&shape[..axis], &[blocks, length], &shape[axis + 1..]].concat();
                let maxima = f.reduce(Fold::Max, f.reshape(padded, &split)?, &[axis + 1])?;
                f.slice(f.reshape(f.expand(maxima, &split)?, &f.shape(padded))?, axis, 0, 1, size)?
            }
        };
        let largest = f.map(Map::Max, &[largest.into(), Format::Float32.smallest_normal().into()])?;
        let (Element::Float(_, top) | Element::Integer(top)) = self.element;
        let scale = match self.block {
            Block::Shifted(_) => {
                let exponent = f.unary(Map::Floor, f.unary(Map::Log2, largest)?)?;
                f.unary(Map::Exp2, f.sub(exponent, f64::from(exponent_of(top)))?)?
            }
            Block::Narrow(_, has_overall) => {
                let of_tensor = f.reduce(Fold::Max, largest, &(0..shape.len()).collect::<Vec<_>>())?;
                let overall = if has_overall {
                    f.div(of_tensor, top * Format::Float8E4M3.largest())?
                } else {
                    f.constant(1.0, &[], false)?
                };
                let cast = Cast { saturates: true, ..Cast::plain(Format::Float8E4M3) };
                f.mul(f.quantize(f.div(f.div(largest, top)?, overall)?, cast)?, overall)?
            }
            _ => f.div(largest, top)?,
        };
        f.unary(Map::Settled, scale)
    }
}
