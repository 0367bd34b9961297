//! Codes are judged by the scale that the kernel itself returns, wherever that is near the true one.
//!
//! Rounding may tip a scale to the next value of its format, which changes every code of its block. So a kernel's
//! codes must go with its own scale, and the scale is judged on its own.

use crate::formula::{Builder, Formula, Id, Map, Op, quantisers};
use crate::verdict::runs::Oracle;
use crate::{DType, Format, Result, Tensor};

/// A formula with two more inputs for each such scale: the run's own, and where it counts.
pub struct Scales {
    formula: Formula,
    scales: Vec<Scale>,
}

struct Scale {
    output: usize,
    /// The node that the codes are computed from.
    node: Id,
    /// The steps from there to the output, the last first.
    storing: Vec<Id>,
    /// It is rounded only for storage, so the codes may as well come from the unrounded scale.
    is_continuous: bool,
}

/// Whether a step to an output can be undone.
fn only_stores(formula: &Formula, id: Id) -> bool {
    let node = &formula.nodes[id];
    match node.op {
        Op::View(_) => formula.behind_reshapes(id) != id,
        Op::Map(Map::Add | Map::Sub) => formula.nodes[node.args[1]].constant().is_some_and(|bias| bias.fract() == 0.0),
        Op::Map(Map::Quantize(cast)) => cast.format == Format::Float8E8M0,
        Op::Map(map) => {
            matches!(map, Map::Cast | Map::Trunc | Map::Wrap(_) | Map::Encode(_) | Map::Decode(_) | Map::Exp2)
        }
        _ => false,
    }
}

impl Scale {
    fn of(formula: &Formula, output: usize, parts: &[quantisers::Part]) -> Option<Self> {
        let (mut node, dtype) = (formula.outputs[output].node, formula.outputs[output].dtype);
        let count = formula.nodes[node].count();
        let larger = formula.roots().into_iter().filter(|&root| formula.nodes[root].count() > count);
        let (used, mut storing) = (formula.needed(&larger.collect::<Vec<_>>()), Vec::new());
        while !used[node] {
            storing.push(Some(node).filter(|&id| only_stores(formula, id))?);
            node = formula.nodes[node].args[0];
        }
        let is_computed = formula.ancestry(&[node]).any(|(_, node)| matches!(node.op, Op::Reduce { .. }));
        let is_continuous = dtype.format().is_some_and(|format| !format.is_narrow());
        let is_plain = storing.iter().all(|&id| matches!(formula.nodes[id].op, Op::View(_) | Op::Map(Map::Cast)));
        let can_follow = if is_continuous { is_plain && dtype.size() == 2 } else { dtype.size() == 1 };
        (parts[node].decides && is_computed && can_follow && dtype != DType::Bool).then_some(Self {
            output,
            node,
            storing,
            is_continuous,
        })
    }

    /// From a stored scale back to the value of its node.
    fn restored(&self, formula: &Formula, f: &Builder, stored: Id) -> Result<Id> {
        let undo = |value: Id, &step: &Id| {
            let args = &formula.nodes[step].args;
            let bias = || formula.nodes[args[1]].constant().unwrap_or_default();
            match formula.nodes[step].op {
                Op::Map(Map::Add) => f.sub(value, bias()),
                Op::Map(Map::Sub) => f.add(value, bias()),
                Op::Map(Map::Encode(format)) => f.unary(Map::Decode(format), value),
                Op::Map(Map::Decode(format)) => f.unary(Map::Encode(format), value),
                Op::Map(Map::Exp2) => f.unary(Map::Round, f.unary(Map::Log2, value)?),
                _ => Ok(value),
            }
        };
        f.reshape(self.storing.iter().try_fold(stored, undo)?, &formula.nodes[self.node].shape)
    }
}

impl Scales {
    /// None if no output is the scale of another.
    pub fn of(original: &Formula) -> Option<Self> {
        let parts = (original.outputs.len() > 1).then(|| quantisers::parts(original))?;
        let is_forward = |&output: &usize| original.outputs[output].gradient.is_none();
        let outputs = (0..original.outputs.len()).filter(is_forward);
        let mut scales: Vec<Scale> = outputs.filter_map(|output| Scale::of(original, output, &parts)).collect();
        scales.sort_by_key(|scale| scale.node);
        scales.dedup_by_key(|scale| scale.node);
        (!scales.is_empty()).then(|| Self::new(original, scales).ok())?
    }

    fn new(original: &Formula, scales: Vec<Scale>) -> Result<Self> {
        let mut own_scales = Vec::new();
        let (mut formula, _) = original.rewrite(|f, id, moved| {
            let Some(scale) = scales.iter().find(|scale| scale.node == id) else { return Ok(None) };
            let (output, own) = (&original.outputs[scale.output], f.copy(&original.nodes[id], moved)?);
            let stored = f.input(&output.name, output.dtype, original.output_shape(scale.output), true)?;
            let counts = f.input("followed", DType::Bool, original.output_shape(scale.output), true)?;
            // The scale's own output stays the true one.
            let mut renamed = moved.to_vec();
            renamed[id] = own;
            let store = |_: Id, &step: &Id| {
                let node = &original.nodes[step];
                if let (Some(&bias), Some(value)) =
                    (node.args.get(1), node.args.get(1).and_then(|&arg| original.nodes[arg].constant()))
                {
                    renamed[bias] = f.constant(value, &node.shape, original.nodes[bias].integer)?;
                }
                renamed[step] = f.copy(node, &renamed)?;
                Ok(renamed[step])
            };
            own_scales.push(scale.storing.iter().rev().try_fold(own, store)?);
            f.choose(f.reshape(counts, &original.nodes[id].shape)?, scale.restored(original, f, stored)?, own).map(Some)
        })?;
        scales.iter().zip(own_scales).for_each(|(scale, node)| formula.outputs[scale.output].node = node);
        formula.follows_runs = true;
        Ok(Self { formula, scales })
    }

    /// How many elements of the larger outputs are not the truth.
    fn misses(&self, scale: &Scale, operands: &[Tensor], outputs: &[Tensor]) -> Result<usize> {
        let pairs = self.formula.truth(operands)?.into_iter().zip(outputs);
        let codes =
            pairs.filter(|(truth, own)| own.count() > outputs[scale.output].count() && own.shape() == truth.shape());
        let count = |(truth, own): (Tensor, &Tensor)| {
            truth.cast(own.dtype()).to_vec().into_iter().zip(own.to_vec()).filter(|(a, b)| a != b).count()
        };
        Ok(codes.map(count).sum())
    }
}

impl Oracle for Scales {
    fn formula(&self) -> &Formula {
        &self.formula
    }

    fn operands(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let added = &self.formula.inputs[self.formula.inputs.len() - 2 * self.scales.len()..];
        let zeros =
            added.iter().map(|input| Tensor::from_blocks(input.dtype, &input.shape, |_, block| block.fill(0.0)));
        Ok(inputs.iter().cloned().chain(zeros).collect())
    }

    fn follow(&self, operands: &mut [Tensor], outputs: &[Tensor]) -> Result<()> {
        let first = operands.len() - 2 * self.scales.len();
        for (scale, at) in self.scales.iter().zip((first..).step_by(2)) {
            let Some(own) = outputs.get(scale.output).filter(|own| own.shape() == operands[at].shape()) else {
                continue;
            };
            let truth = self.formula.keeping(&[scale.output]).truth(operands)?[0].to_vec();
            let is_near = |own_value: f64, truth: f64| match own.dtype().is_float() {
                true => (0.5..=2.0).contains(&(own_value / truth)),
                false => (own_value - truth).abs() <= 1.0,
            };
            let nowhere = own.map(DType::Bool, |_, _| 0.0);
            (operands[at], operands[at + 1]) = (own.clone(), nowhere.clone());
            let unfollowed = scale.is_continuous.then(|| self.misses(scale, operands, outputs)).transpose()?;
            operands[at + 1] = own.map(DType::Bool, |index, value| f64::from(is_near(value, truth[index])));
            if let Some(unfollowed) = unfollowed
                && unfollowed <= self.misses(scale, operands, outputs)?
            {
                operands[at + 1] = nowhere;
            }
        }
        Ok(())
    }
}
