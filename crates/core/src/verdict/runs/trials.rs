//! Runs the implementation on varied inputs, and remembers the runs.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use crate::machine::supervisor::size_in_words;
use crate::variations::{Statistics, statistics, variable, widened};
use crate::verdict::effort::{RERUN_SHARE, cached_bytes, rerun_bytes};
use crate::verdict::runs::mix::Slicing;
use crate::verdict::runs::oracle::Oracle;
use crate::verdict::runs::trial::{Implementation, Recipe, Trial, bytes_of, same_shapes};
use crate::{Error, Format, Result, Tensor};

pub struct Trials<'a> {
    pub given: Rc<Trial>,
    /// For each input, whether reruns must keep its values.
    pub fixed: &'a [bool],
    /// The inputs whose values reruns change.
    pub variable: Vec<usize>,
    /// Of the given inputs.
    statistics: Vec<OnceCell<Statistics>>,
    slicing: OnceCell<Option<Slicing>>,
    /// The probes of each mix.
    mixes: RefCell<Vec<Vec<Recipe>>>,
    storage: Format,
    oracle: &'a dyn Oracle,
    implementation: Option<RefCell<&'a mut dyn Implementation>>,
    known: RefCell<HashMap<Recipe, Result<Rc<Trial>>>>,
    /// The runs among those that worked, the oldest first.
    order: RefCell<VecDeque<(Recipe, usize)>>,
    has_probed: Cell<bool>,
    /// Whether probes and wider runs need their gradients under all ones.
    needs_ones: Cell<bool>,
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
            slicing: OnceCell::new(),
            mixes: RefCell::default(),
            given: Rc::new(given),
            fixed,
            storage,
            oracle,
            implementation: implementation.map(RefCell::new),
            known: RefCell::default(),
            order: RefCell::default(),
            has_probed: Cell::new(false),
            needs_ones: Cell::new(false),
        }
    }

    /// The bytes of one run's inputs and outputs.
    pub fn bytes(&self) -> usize {
        bytes_of(self.given.inputs.iter().chain(&self.given.outputs))
    }

    /// Fails if the memory has no room for another run, and says how much would do.
    pub fn ensure_room(&self, wider: bool) -> Result<()> {
        let bytes = self.bytes() << usize::from(wider && self.storage < Format::Float64);
        let needed = || size_in_words((RERUN_SHARE * bytes).next_multiple_of(1 << 20));
        crate::ensure!(bytes <= rerun_bytes(), TooLarge: "another call needs a memory_limit of {}", needed());
        Ok(())
    }

    pub fn has_implementation(&self) -> bool {
        self.implementation.is_some()
    }

    pub fn can_rerun(&self) -> bool {
        self.has_implementation() && self.ensure_room(false).is_ok()
    }

    pub fn slicing(&self) -> Option<&Slicing> {
        let find = || Slicing::of(self.oracle.formula(), &self.given.inputs, &self.variable);
        self.slicing.get_or_init(|| self.oracle.has_steps().then(find)?).as_ref()
    }

    /// The recipe of one call that has all these probes.
    pub fn mix_of(&self, probes: &[Recipe]) -> Recipe {
        let mixes = &mut *self.mixes.borrow_mut();
        let known = mixes.iter().position(|mix| mix == probes);
        mixes.extend(known.is_none().then(|| probes.to_vec()));
        Recipe { mix: known.or(Some(mixes.len() - 1)), ..Recipe::default() }
    }

    /// Why no probe could be made, if none could.
    pub fn refusal(&self) -> Option<Error> {
        if !self.has_implementation() {
            return self.run(Recipe::default()).err();
        }
        let known = self.known.borrow();
        let causes = known.iter().filter(|(recipe, _)| recipe.is_probe()).filter_map(|(_, trial)| trial.as_ref().err());
        causes.min_by_key(|cause| cause.to_string()).cloned().filter(|_| !self.has_probed.get())
    }

    /// The run for a recipe, or why there is none.
    pub fn get(&self, recipe: Recipe) -> Result<Rc<Trial>> {
        if let Some(known) = self.known.borrow().get(&recipe) {
            return known.clone();
        }
        // The next question is likelier to need the latest runs than the first.
        let bytes = self.bytes() << usize::from(recipe.wider);
        let oldest = || {
            let order = self.order.borrow();
            order.front().copied().filter(|_| order.iter().map(|own| own.1).sum::<usize>() + bytes > cached_bytes())
        };
        std::iter::from_fn(oldest).for_each(|(oldest, _)| self.forget(oldest));
        let trial = self.run(recipe).map(Rc::new);
        if trial.is_ok() {
            self.order.borrow_mut().push_back((recipe, bytes));
            self.has_probed.update(|has| has || recipe.is_probe());
        }
        self.known.borrow_mut().insert(recipe, trial.clone());
        trial
    }

    pub fn forget(&self, recipe: Recipe) {
        self.known.borrow_mut().remove(&recipe);
        self.order.borrow_mut().retain(|own| own.0 != recipe);
    }

    /// From now on, all runs have their gradients under all ones too.
    pub fn include_ones(&self) {
        if !self.needs_ones.replace(true) {
            let probes: Vec<Recipe> =
                self.order.borrow().iter().map(|own| own.0).filter(|own| own.may_skip_ones()).collect();
            probes.into_iter().for_each(|recipe| self.forget(recipe));
        }
    }

    /// A recipe's inputs, before any are widened.
    pub fn inputs(&self, recipe: Recipe) -> Vec<Tensor> {
        let given = &self.given.inputs;
        let known = |input: usize| *self.statistics[input].get_or_init(|| statistics(&given[input]));
        let vary = |recipe: Recipe, inputs: &[Tensor]| {
            let mut variations = recipe.probe.into_iter().chain(recipe.nudge);
            let first = variations
                .next()
                .map_or_else(|| inputs.to_vec(), |v| v.apply_with_statistics(inputs, &self.variable, known));
            variations.fold(first, |inputs, variation| variation.apply(&inputs, &self.variable))
        };
        match recipe.mix.and_then(|mix| Some((mix, self.slicing()?))) {
            Some((mix, slicing)) => slicing.mixed(given, &self.mixes.borrow()[mix], vary),
            None => vary(recipe, given),
        }
    }

    fn run(&self, recipe: Recipe) -> Result<Trial> {
        let Some(implementation) = &self.implementation else { crate::bail!("it is not called again") };
        self.ensure_room(recipe.wider)?;
        let mut inputs = self.inputs(recipe);
        let mut operands = match (recipe.probe, recipe.nudge, recipe.mix) {
            (None, None, None) => self.given.operands.clone(),
            (Some(probe), None, _) if !probe.is_slight() => self.oracle.operands(&inputs)?,
            _ => self.oracle.operands_near(&inputs)?,
        };
        if recipe.wider {
            inputs = widened(&inputs, self.storage).ok_or(Error::Invalid("its inputs have no wider dtype".into()))?;
        }
        // An exception may have no message after its name.
        let refusal = |cause: Error| {
            let cause = cause.to_string();
            Error::Raised(format!(
                "it raises {:.120}",
                cause.lines().next().unwrap_or_default().trim_end_matches([':', ' '])
            ))
        };
        let is_followed = self.oracle.formula().follows_runs && recipe.mix.is_none();
        let outputs = match recipe.may_skip_ones() && !self.needs_ones.get() && !is_followed && self.oracle.has_steps()
        {
            true => implementation.borrow_mut().run_without_ones(&inputs),
            false => implementation.borrow_mut().run(&inputs),
        };
        let outputs = outputs.map_err(refusal)?;
        crate::ensure!(same_shapes(&outputs, &self.given.outputs), "its outputs then have other shapes");
        // A mix only shows which probes to make, and following would cost the truth of every slice.
        if recipe.mix.is_none() {
            self.oracle.follow(&mut operands, &outputs)?;
        }
        Ok(Trial { recipe, inputs, operands, outputs })
    }
}
