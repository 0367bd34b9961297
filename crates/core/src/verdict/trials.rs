//! Runs the implementation on varied inputs, and remembers the runs.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use super::effort::RERUN_BYTES;
use super::oracle::Oracle;
use super::variations::{Statistics, Variation, statistics, variable, widened};
use super::{Implementation, wording};
use crate::{Error, Format, Result, Tensor, ensure};

/// Which inputs a run had. The default is the user's own run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Recipe {
    pub probe: Option<Variation>,
    pub nudge: Option<Variation>,
    pub wider: bool,
    /// How many runs on the same inputs came before.
    pub again: u8,
}

impl Recipe {
    pub fn probing(variation: Variation) -> Self {
        Self { probe: Some(variation), ..Self::default() }
    }
}

/// One run of the implementation.
pub(super) struct Trial {
    pub recipe: Recipe,
    pub inputs: Vec<Tensor>,
    /// The formula's inputs, which the oracle makes of them.
    pub operands: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
}

pub(super) struct Trials<'a> {
    pub given: Rc<Trial>,
    /// For each input, whether reruns must keep its values.
    pub fixed: &'a [bool],
    /// The inputs whose values reruns change.
    pub variable: Vec<usize>,
    /// Of the given inputs.
    statistics: Vec<OnceCell<Statistics>>,
    storage: Format,
    oracle: &'a dyn Oracle,
    implementation: Option<RefCell<&'a mut dyn Implementation>>,
    known: RefCell<HashMap<Recipe, Result<Rc<Trial>>>>,
    known_bytes: Cell<usize>,
}

/// Outputs that the next run cannot overwrite, as a kernel that reuses its buffer would. Those that
/// are too large to be run again stay where they are.
pub fn kept(outputs: &[Tensor]) -> Vec<Tensor> {
    if bytes_of(outputs) > RERUN_BYTES { outputs.to_vec() } else { outputs.iter().map(Tensor::copied).collect() }
}

pub(super) fn bytes_of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> usize {
    tensors.into_iter().map(|tensor| tensor.count() * tensor.dtype().size()).sum()
}

pub(super) fn same_shapes(a: &[Tensor], b: &[Tensor]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.shape() == b.shape())
}

impl<'a> Trials<'a> {
    pub fn new(
        given: Trial,
        fixed: &'a [bool],
        storage: Format,
        oracle: &'a dyn Oracle,
        implementation: Option<&'a mut dyn Implementation>,
    ) -> Self {
        Self {
            variable: if implementation.is_some() { variable(&given.inputs, fixed) } else { Vec::new() },
            statistics: vec![OnceCell::new(); given.inputs.len()],
            given: Rc::new(given),
            fixed,
            storage,
            oracle,
            implementation: implementation.map(RefCell::new),
            known: RefCell::default(),
            known_bytes: Cell::new(0),
        }
    }

    /// The bytes of one run's inputs and outputs.
    pub fn bytes(&self) -> usize {
        bytes_of(self.given.inputs.iter().chain(&self.given.outputs))
    }

    pub fn has_implementation(&self) -> bool {
        self.implementation.is_some()
    }

    pub fn can_rerun(&self) -> bool {
        self.has_implementation() && self.bytes() <= RERUN_BYTES
    }

    pub fn has(&self, recipe: Recipe) -> bool {
        self.known.borrow().contains_key(&recipe)
    }

    /// The run for a recipe, or why there is none.
    pub fn get(&self, recipe: Recipe) -> Result<Rc<Trial>> {
        if let Some(known) = self.known.borrow().get(&recipe) {
            return known.clone();
        }
        let trial = self.run(recipe).map(Rc::new);
        let bytes = trial.as_ref().map_or(0, |trial| bytes_of(trial.inputs.iter().chain(&trial.outputs)));
        if self.known_bytes.get() + bytes <= RERUN_BYTES {
            self.known_bytes.set(self.known_bytes.get() + bytes);
            self.known.borrow_mut().insert(recipe, trial.clone());
        }
        trial
    }

    /// A recipe's inputs, before any are widened.
    pub fn inputs(&self, recipe: Recipe) -> Vec<Tensor> {
        let (given, mut variations) = (&self.given.inputs, recipe.probe.into_iter().chain(recipe.nudge));
        let known = |input: usize| *self.statistics[input].get_or_init(|| statistics(&given[input]));
        let first = variations.next().map_or_else(|| given.clone(), |v| v.apply_knowing(given, &self.variable, known));
        variations.fold(first, |inputs, variation| variation.apply(&inputs, &self.variable))
    }

    fn run(&self, recipe: Recipe) -> Result<Trial> {
        let implementation =
            self.implementation.as_ref().ok_or_else(|| Error::Invalid(wording::ONLY_OUTPUTS.into()))?;
        ensure!(self.bytes() << usize::from(recipe.wider) <= RERUN_BYTES, TooLarge: "{}", wording::TOO_LARGE_TO_RERUN);
        let mut inputs = self.inputs(recipe);
        let is_varied = recipe.probe.is_some() || recipe.nudge.is_some();
        let mut operands = if is_varied { self.oracle.operands(&inputs)? } else { self.given.operands.clone() };
        if recipe.wider {
            inputs = widened(&inputs, self.storage).ok_or_else(|| Error::Invalid(wording::NO_WIDER_DTYPE.into()))?;
        }
        let outputs =
            implementation.borrow_mut().run(&inputs).map_err(|cause| Error::Raised(wording::refusal(&cause)))?;
        ensure!(same_shapes(&outputs, &self.given.outputs), "{}", wording::OTHER_SHAPES);
        self.oracle.follow(&mut operands, &outputs)?;
        Ok(Trial { recipe, inputs, operands, outputs })
    }
}
