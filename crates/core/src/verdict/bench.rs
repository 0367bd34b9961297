//! Runs the implementation on varied inputs, remembers the runs, and measures them against budgets.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use super::score::{Allowance, Sample, Score, samples, score, spread_over, z_limit};
use super::variations::{Variation, widened};
use super::{Case, Implementation, choices, conservation};
use crate::arithmetic::{Arithmetic, Budget, Exact, MOST_PLANES, Model};
use crate::eval::{Evaluation, Schedule, Span};
use crate::formula::{Formula, Map, Node, Op};
use crate::{Error, Format, Result, Tensor, ensure};

/// Reruns that would need more memory than this are skipped.
const RERUN_LIMIT: usize = 1 << 30;

/// A thorough budget is skipped where its stored nodes would need more memory than this.
const THOROUGH_LIMIT: usize = 6 << 30;

/// Which inputs a run had.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Recipe {
    pub probe: Option<Variation>,
    pub nudge: Option<Variation>,
    pub wider: bool,
}

/// One run of the implementation.
pub(super) struct Trial {
    pub recipe: Recipe,
    pub inputs: Vec<Tensor>,
    /// The formula's inputs: the same, unless the truth is sampled.
    pub operands: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
}

/// One output of a trial, against one budget.
pub(super) struct Measure {
    pub score: Score,
    pub allowance: Allowance,
    pub loose: bool,
    /// Elements from all over the output, and elements outside the budget, the worst one first.
    pub spread: Vec<Sample>,
    pub offenders: Vec<Sample>,
}

impl Measure {
    pub fn holds(&self) -> bool {
        self.score.outside == 0 && (!self.loose || self.score.spread_holds(1.0))
    }

    /// Outside by less than two bits, and only here and there.
    pub fn is_mild(&self) -> bool {
        self.score.max_z <= 3.0 * z_limit(self.score.count) && self.score.spread_holds(1.0)
    }

    /// Some elements are outside, but fewer than one in a hundred.
    pub fn is_rare(&self) -> bool {
        self.score.outside > 0 && self.score.outside * 100 < self.score.count
    }

    /// The elements that make the budget fail.
    pub fn suspects(&self) -> &[Sample] {
        if self.score.spread_holds(1.0)
            || self.offenders.len() * 8 > self.spread.len()
            || self.score.max_z > 3.0 * z_limit(self.score.count)
        {
            &self.offenders
        } else {
            &self.spread
        }
    }
}

pub(super) type Sampler<'a> = Box<dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>> + 'a>;

pub(super) struct Bench<'a> {
    pub formula: &'a Formula,
    pub storage: Format,
    pub base: Rc<Trial>,
    /// For each of the implementation's inputs, whether reruns must keep its values.
    pub fixed: Vec<bool>,
    /// Turns inputs into operands where the truth is sampled.
    pub sampler: Option<RefCell<Sampler<'a>>>,
    pub steps: RefCell<Vec<&'static str>>,
    implementation: Option<RefCell<&'a mut dyn Implementation>>,
    reference: Option<RefCell<&'a mut dyn Implementation>>,
    trials: RefCell<HashMap<Recipe, Result<Rc<Trial>>>>,
    remembered_bytes: Cell<usize>,
}

/// Outputs that the next run cannot overwrite, as a kernel that reuses its buffer would. Those that
/// are too large to be run again stay where they are.
pub fn kept(outputs: &[Tensor]) -> Vec<Tensor> {
    if bytes_of(outputs) > RERUN_LIMIT { outputs.to_vec() } else { outputs.iter().map(Tensor::copied).collect() }
}

pub(super) fn bytes_of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> usize {
    tensors.into_iter().map(|tensor| tensor.count() * tensor.dtype().size()).sum()
}

impl<'a> Bench<'a> {
    pub fn new(formula: &'a Formula, case: Case<'a>, reference: Option<&'a mut dyn Implementation>) -> Self {
        let (inputs, outputs) = (case.inputs.to_vec(), case.outputs.to_vec());
        Self {
            formula,
            storage: case.precision.unwrap_or(formula.storage()),
            base: Rc::new(Trial { recipe: Recipe::default(), operands: inputs.clone(), inputs, outputs }),
            fixed: formula.inputs.iter().map(|input| input.fixed).collect(),
            sampler: None,
            steps: RefCell::new(vec!["budget"]),
            implementation: case.implementation.map(RefCell::new),
            reference: reference.map(RefCell::new),
            trials: RefCell::default(),
            remembered_bytes: Cell::new(0),
        }
    }

    pub fn note_step(&self, step: &'static str) {
        if !self.steps.borrow().contains(&step) {
            self.steps.borrow_mut().push(step);
        }
    }

    /// The bytes of one run's inputs and outputs.
    pub fn bytes(&self) -> usize {
        bytes_of(self.base.inputs.iter().chain(&self.base.outputs))
    }

    /// An error so far below an output's own size that it may be a tail that underflowed.
    pub fn tail_error(&self, output: &Tensor) -> f64 {
        let size = super::statistics(output);
        self.storage.unit_roundoff() * size.mean.hypot(size.deviation) / 4.0
    }

    /// Whether finite inputs give an infinite exponential on the way to an output.
    pub fn truth_overflows(&self, output: usize) -> Result<bool> {
        let (root, operands) = (self.formula.behind_views(self.formula.outputs[output].node), &self.base.operands);
        let grows = |node: &Node| matches!(node.op, Op::Map(Map::Exp | Map::Exp2 | Map::Expm1 | Map::Sinh | Map::Cosh));
        let steps: Vec<usize> =
            self.formula.ancestry(&[root]).filter(|(id, node)| *id != root && grows(node)).map(|(id, _)| id).collect();
        let exact = Evaluation::new(self.formula, operands, Exact, &steps)?;
        let note = |seen: &mut bool, _, span: Span| *seen |= span.values().iter().any(|value| value.is_infinite());
        let overflows = steps.iter().any(|&id| exact.stream(id, note).contains(&true));
        Ok(overflows && !operands.iter().any(|operand| operand.any(|value| value == f64::INFINITY)))
    }

    pub fn schedule(&self, output: usize) -> Schedule {
        Schedule::new(self.formula, &[self.formula.outputs[output].node])
    }

    /// The run for a recipe, or why there is none. The default recipe gives a second, identical run.
    pub fn rerun(&self, recipe: Recipe) -> Result<Rc<Trial>> {
        if let Some(known) = self.trials.borrow().get(&recipe) {
            return known.clone();
        }
        let trial = self.run(recipe).map(Rc::new);
        let bytes =
            self.remembered_bytes.get() + trial.as_ref().map_or(0, |t| bytes_of(t.inputs.iter().chain(&t.outputs)));
        if bytes <= RERUN_LIMIT {
            self.remembered_bytes.set(bytes);
            self.trials.borrow_mut().insert(recipe, trial.clone());
        }
        trial
    }

    fn run(&self, recipe: Recipe) -> Result<Trial> {
        let implementation =
            self.implementation.as_ref().ok_or_else(|| Error("only its outputs are at hand".into()))?;
        ensure!(self.bytes() << usize::from(recipe.wider) <= RERUN_LIMIT, "that would need over 1 GiB");
        let variations = recipe.probe.into_iter().chain(recipe.nudge);
        let mut inputs =
            variations.fold(self.base.inputs.clone(), |inputs, variation| variation.apply(&inputs, &self.fixed));
        let operands = match &self.sampler {
            Some(_) if recipe.probe.is_none() && recipe.nudge.is_none() => self.base.operands.clone(),
            Some(sampler) => sampler.borrow_mut()(&inputs)?,
            None => inputs.clone(),
        };
        if recipe.wider {
            inputs = widened(&inputs, self.storage).ok_or_else(|| Error("its inputs have no wider dtype".into()))?;
        }
        let outputs = implementation
            .borrow_mut()
            .run(&inputs)
            .map_err(|cause| Error(format!("it refuses: {:.120}", cause.0.lines().next().unwrap_or_default())))?;
        ensure!(self.fits(&outputs), "its outputs then have other shapes");
        Ok(Trial { recipe, inputs, operands, outputs })
    }

    fn fits(&self, outputs: &[Tensor]) -> bool {
        outputs.len() == self.base.outputs.len()
            && outputs.iter().zip(&self.base.outputs).all(|(a, b)| a.shape() == b.shape())
    }

    /// The reference's own output for a trial's inputs.
    pub fn reference_output(&self, trial: &Trial, output: usize) -> Option<Tensor> {
        let mut outputs = self.reference.as_ref()?.borrow_mut().run(&trial.inputs).ok()?;
        self.fits(&outputs).then(|| outputs.swap_remove(output))
    }

    /// Some values of an output of `formula`, in any arithmetic.
    pub fn values(
        formula: &Formula,
        arithmetic: impl Arithmetic,
        trial: &Trial,
        output: usize,
        at: &[Sample],
    ) -> Result<Vec<f64>> {
        let (node, indices) = (formula.outputs[output].node, at.iter().map(|sample| sample.index).collect::<Vec<_>>());
        Ok(Evaluation::new(formula, &trial.operands, arithmetic, &[node])?.at(node, &indices).span().values().to_vec())
    }

    /// Evaluates a budget for one output, and hands it to `inspect` with the output's node.
    fn with_budget<T>(
        &self,
        formula: &Formula,
        (trial, output): (&Trial, usize),
        mut model: Model,
        inspect: impl FnOnce(&Evaluation<Budget>, usize) -> T,
    ) -> Result<T> {
        let (mut formula, mut operands) = (Cow::Borrowed(formula), Cow::Borrowed(&trial.operands));
        if let Some(choice) = formula.outputs[output].choice {
            formula = Cow::Owned(choices::accepting(&formula, output, choice)?);
            operands.to_mut().push(trial.outputs[output].clone());
        }
        let node = formula.outputs[output].node;
        // Moving data gives no cause to narrow it.
        model.narrows_inputs &= formula.ancestry(&[node]).any(|(_, node)| node.rounds());
        model.thorough &= self.schedule(output).peak * 8 * MOST_PLANES <= THOROUGH_LIMIT;
        Ok(inspect(&Evaluation::new(&formula, &operands, Budget::new(&formula, model), &[node])?, node))
    }

    pub fn samples(
        &self,
        formula: &Formula,
        of: (&Trial, usize),
        model: Model,
        allowance: Allowance,
        indices: &[usize],
    ) -> Result<Vec<Sample>> {
        self.with_budget(formula, of, model, |budget, node| {
            samples(budget, node, &of.0.outputs[of.1], allowance, indices)
        })
    }

    pub fn measure_with(
        &self,
        formula: &Formula,
        trial: &Trial,
        output: usize,
        model: Model,
        allowance: Allowance,
    ) -> Result<Measure> {
        let actual = &trial.outputs[output];
        self.with_budget(formula, (trial, output), model, |budget, node| {
            let score = score(budget, node, actual, allowance, unchanged(&trial.inputs, actual));
            let others = spread_over(score.offenders.len())
                .map(|nth| score.offenders[nth])
                .filter(|&index| index != score.worst);
            let offenders: Vec<usize> = (score.max_z > 0.0).then_some(score.worst).into_iter().chain(others).collect();
            let spread: Vec<usize> = spread_over(actual.count()).collect();
            let [spread, offenders] =
                [spread, offenders].map(|indices| samples(budget, node, actual, allowance, &indices));
            Measure { score, allowance, loose: model.loose, spread, offenders }
        })
    }

    pub fn leniently(&self, trial: &Trial, output: usize, model: Model) -> Result<Measure> {
        self.leniently_with(trial, output, model, Allowance::of(&trial.outputs[output]))
    }

    /// The quick budget; if that fails the thorough one; and then with tied maxima shared freely.
    pub fn leniently_with(&self, trial: &Trial, output: usize, model: Model, allowance: Allowance) -> Result<Measure> {
        let quick = self.measure_with(self.formula, trial, output, model, allowance)?;
        // No correlation of errors makes up for so much, and a large case would pay dearly to learn it.
        let work = self.schedule(output).work;
        let mut hopeless =
            work > 1 << 20 && quick.spread.iter().filter(|s| s.z > 200.0).count() * 16 > quick.spread.len();
        if !hopeless && work > 1 << 28 && quick.score.outside > 0 {
            let (thorough, worst) = (Model { thorough: true, ..model }, [quick.score.worst]);
            hopeless = self.samples(self.formula, (trial, output), thorough, allowance, &worst)?[0].z > 200.0;
        }
        let (model, mut measure) = (Model { thorough: !hopeless, ..model }, quick);
        if !measure.holds() && model.thorough {
            measure = self.measure_with(self.formula, trial, output, model, allowance)?;
        }
        let (expected, inputs) = (&self.formula.outputs[output], self.formula.differentiated_by(output));
        let has_ties = self.formula.ancestry(&[expected.node]).any(|(id, node)| match inputs[..] {
            [] => expected.choice.is_none() && self.formula.unordered.contains(&id),
            _ => node.backward || matches!(node.op, Op::Select { .. }),
        });
        if has_ties && !measure.holds() {
            let shared =
                self.measure_with(self.formula, trial, output, Model { free_ties: true, ..model }, allowance)?;
            // Where other elements fail as well, the ties must not be taken for their cause.
            let of_sums = if shared.holds() { model } else { Model::loose(self.storage) };
            if (shared.holds() || shared.score.outside < measure.score.outside)
                && conservation::tied_shares_add_up(self, trial, output, of_sums)?
            {
                return Ok(shared);
            }
        }
        Ok(measure)
    }
}

/// The first input that has an output's shape and dtype.
pub(super) fn unchanged<'a>(inputs: &'a [Tensor], output: &Tensor) -> Option<&'a Tensor> {
    inputs.iter().find(|input| input.shape() == output.shape() && input.dtype() == output.dtype())
}
