//! Solves and factorizations are judged by their defining property.
//!
//! Where the outputs hold all of one's results and they have the property, they are the truth, for the gradients
//! too. Where they hold only some, the truth takes their signs and order.

use crate::arithmetic::Exact;
use crate::eval::Evaluation;
use crate::formula::{Factorization, Formula, Id, Map, Matrices};
use crate::verdict::runs::{Breach, Oracle, Trial};
use crate::{DType, Format, Result, Tensor};

/// The numbers that stand for a node's elements start here, above any constant that an output may hold.
const FIRST_MARK: f64 = 4096.0;

/// A formula with three more inputs for each factorization: other results, where they count, and where the
/// budget still does.
pub struct Factors {
    formula: Formula,
    /// The factorizations, in the order of those inputs.
    nodes: Vec<Id>,
}

/// What the outputs hold of a node.
struct Shown {
    values: Vec<Option<f64>>,
    /// Those outputs, and the narrowest of their formats.
    outputs: Vec<usize>,
    format: Format,
}

/// Of the matrices of one node, in multiples of the bound.
#[derive(Default)]
struct Residuals {
    largest_ratio: Option<f64>,
    /// The worst of those that count against the kernel.
    breach: Option<Breach>,
}

impl Factors {
    /// None if the formula has no factorization.
    pub fn of(original: &Formula) -> Option<Self> {
        let has_choices = |id: Id| {
            let kind = Matrices::of(original, id).map(|matrices| matrices.task.kind);
            kind.is_some_and(|kind| ![Factorization::Determinant, Factorization::Permutation].contains(&kind))
        };
        let forward = original.outputs.iter().filter(|output| output.gradient.is_none()).map(|output| output.node);
        let ids: Vec<Id> =
            original.ancestry(&forward.collect::<Vec<_>>()).map(|(id, _)| id).filter(|&id| has_choices(id)).collect();
        let nodes = std::cell::RefCell::new(Vec::new());
        let followed = |f: &crate::formula::Builder, _, own: Id| {
            let shape = f.shape(own);
            let [given, counts, has_budget] =
                [DType::Float64, DType::Bool, DType::Bool].map(|dtype| f.input("factors", dtype, &shape, true));
            nodes.borrow_mut().push(own);
            let value = f.unary(Map::Settled, f.choose(counts?, given?, own)?)?;
            let doubted = f.map(Map::Doubted, &[value.into(), f.choose(has_budget?, own, 0.0)?.into()])?;
            Ok(f.label(doubted, "factorization"))
        };
        let formula = (!ids.is_empty()).then(|| original.changing(&ids, followed).ok())??;
        Some(Self { formula: Formula { follows_runs: true, ..formula }, nodes: nodes.into_inner() })
    }

    fn first_input(&self, nth: usize) -> usize {
        self.formula.inputs.len() - 3 * (self.nodes.len() - nth)
    }

    fn set(&self, nth: usize, operands: &mut [Tensor], values: [&dyn Fn(usize) -> f64; 3]) -> Result<()> {
        for (at, value) in (self.first_input(nth)..).zip(values) {
            let input = &self.formula.inputs[at];
            operands[at] = Tensor::from_values(
                input.dtype,
                &input.shape,
                &(0..input.shape.iter().product()).map(value).collect::<Vec<_>>(),
            )?;
        }
        Ok(())
    }

    /// Finds which output elements are copies of the node's, by giving the node marks for values, twice.
    fn shown(&self, nth: usize, operands: &[Tensor], outputs: &[Tensor]) -> Result<Shown> {
        let is_forward = |&output: &usize| {
            self.formula.outputs[output].gradient.is_none()
                && outputs.get(output).is_some_and(|own| own.shape() == self.formula.output_shape(output))
        };
        let kept: Vec<usize> = (0..self.formula.outputs.len()).filter(is_forward).collect();
        let marked = |step: f64| {
            let mut operands = operands.to_vec();
            self.set(nth, &mut operands, [&|at| FIRST_MARK + step * at as f64, &|_| 1.0, &|_| 0.0])?;
            self.formula.keeping(&kept).truth(&operands)
        };
        let count = self.formula.nodes[self.nodes[nth]].count();
        let mut shown = Shown { values: vec![None; count], outputs: Vec::new(), format: Format::Float64 };
        for ((&output, first), second) in kept.iter().zip(marked(1.0)?).zip(marked(3.0)?) {
            let elements = first.to_vec().into_iter().zip(second.to_vec()).zip(outputs[output].to_vec());
            let mut copies = elements
                .filter_map(|((first, second), own)| {
                    let at = first.abs() - FIRST_MARK;
                    let is_a_copy = at.fract() == 0.0
                        && (0.0..count as f64).contains(&at)
                        && second == (FIRST_MARK + 3.0 * at).copysign(first);
                    is_a_copy.then_some((at as usize, own * first.signum()))
                })
                .peekable();
            if copies.peek().is_some() {
                shown.outputs.push(output);
                shown.format = shown.format.min(outputs[output].dtype().format().unwrap_or(Format::Float64));
            }
            copies.for_each(|(at, value)| shown.values[at] = Some(value));
        }
        Ok(shown)
    }

    /// Sets one node's inputs.
    fn follow_one(&self, nth: usize, operands: &mut [Tensor], outputs: &[Tensor]) -> Result<Residuals> {
        let (id, shown) = (self.nodes[nth], self.shown(nth, operands, outputs)?);
        let Some(matrices) = Matrices::of(&self.formula, id).filter(|_| !shown.outputs.is_empty()) else {
            return Ok(Residuals::default());
        };
        let (argument, [given, results]) = (self.formula.nodes[id].args[0], matrices.lengths());
        // Where the matrix is itself computed, it is not known which one the kernel had. A few wide roundings of each
        // element, though, give a residual no direction.
        let is_given = !self.formula.ancestry(&[argument]).any(|(_, node)| node.rounds());
        let is_nearly_given = self.formula.depth(argument) == 0 && self.formula.storage() >= Format::Float32;
        let all = Evaluation::new(&self.formula, operands, Exact, &[argument])?.whole(argument);
        let (mut values, mut has_budget, mut worst) = (Vec::new(), Vec::new(), Residuals::default());
        for (matrix, known) in all.span().values().chunks(given).zip(shown.values.chunks(results)) {
            let (truth, own) =
                (matrices.results(matrix), known.iter().map(|own| own.unwrap_or(0.0)).collect::<Vec<_>>());
            let is_whole =
                known.iter().zip(&truth).all(|(own, truth)| own.is_some() || *truth == 0.0 || truth.is_nan());
            let exists = truth.iter().any(|truth| truth.is_finite());
            let breach = (is_whole && exists).then(|| matrices.breach(matrix, &own)).flatten();
            let ratio = breach.map(|breach| breach.size / shown.format.unit_roundoff());
            let is_right = ratio.is_some_and(|ratio| ratio <= 1.0);
            let is_breached =
                !is_right && breach.is_some_and(|breach| is_given || (is_nearly_given && breach.is_directed));
            worst.largest_ratio = ratio.into_iter().chain(worst.largest_ratio).reduce(f64::max);
            if let Some((breach, ratio)) = breach.zip(ratio).filter(|_| is_breached)
                && worst.breach.as_ref().is_none_or(|worst| ratio > worst.ratio)
            {
                let (outputs, property) = (shown.outputs.clone(), breach.property);
                worst.breach = Some(Breach { outputs, property, ratio, is_directed: breach.is_directed });
            }
            values.extend(if is_right { own } else { matrices.aligned(&truth, &own) });
            has_budget.push(f64::from(!(is_breached || (is_right && is_given))));
        }
        self.set(nth, operands, [&|at| values[at], &|_| 1.0, &|at| has_budget[at / results]])?;
        Ok(worst)
    }
}

impl Oracle for Factors {
    fn formula(&self) -> &Formula {
        &self.formula
    }

    fn operands(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let added = self.formula.inputs[self.first_input(0)..].iter().zip([0.0, 0.0, 1.0].into_iter().cycle());
        let added =
            added.map(|(input, value)| Tensor::from_blocks(input.dtype, &input.shape, |_, block| block.fill(value)));
        Ok(inputs.iter().cloned().chain(added).collect())
    }

    fn follow(&self, operands: &mut [Tensor], outputs: &[Tensor]) -> Result<()> {
        (0..self.nodes.len()).try_for_each(|nth| self.follow_one(nth, operands, outputs).map(drop))
    }

    /// The residual of a result grows in step with a factor on it.
    fn followed_error(&self, trial: &Trial, output: usize) -> f64 {
        const TRIED: f64 = 1.0 / 16.0;
        let mut scaled = trial.outputs.clone();
        scaled[output] = scaled[output].map_values(|value| value * (1.0 + TRIED));
        let of_node = |nth: usize| {
            let is_shown = self.shown(nth, &trial.operands, &scaled).ok()?.outputs.contains(&output);
            let followed = is_shown.then(|| self.follow_one(nth, &mut trial.operands.clone(), &scaled).ok())??;
            followed.largest_ratio.map(|ratio| 2.0 * TRIED / ratio)
        };
        (0..self.nodes.len()).filter_map(of_node).fold(0.0, f64::max)
    }

    fn breaches(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result<Vec<Breach>> {
        let mut operands = self.operands(inputs)?;
        let breach = |nth| self.follow_one(nth, &mut operands, outputs).map(|residuals| residuals.breach);
        (0..self.nodes.len()).map(breach).filter_map(Result::transpose).collect()
    }
}
