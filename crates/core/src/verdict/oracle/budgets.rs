//! Measures outputs against budgets, in as much detail as each needs.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::choices;
use crate::Result;
use crate::arithmetic::{Arithmetic, Budget, Detail, MOST_PLANES, Model};
use crate::eval::{Block, Demand, Evaluation, Schedule};
use crate::formula::{Formula, Id, Op};
use crate::verdict::effort::{Effort, LARGE, RERUN_BYTES, Step, THOROUGH_BYTES};
use crate::verdict::limits::{HOPELESS_SHARE, HOPELESS_Z, SHALLOW, SOME_UNJUDGED};
use crate::verdict::measure::Measure;
use crate::verdict::score::{Allowance, Sample, Score, samples};
use crate::verdict::trials::{Recipe, Trial};
use crate::verdict::{conservation, wording};

/// The stored nodes that all outputs are read from.
type Retained = HashMap<Id, Arc<Block>>;

pub(in crate::verdict) struct Budgets<'a> {
    pub formula: &'a Formula,
    effort: &'a Effort,
    /// Of all outputs together.
    schedule: Schedule,
    /// The latest evaluations, which the next output or the next question is likely to need.
    recent: RefCell<VecDeque<((Recipe, Model), Retained)>>,
}

/// The most sums in a row on the way to a node.
pub(in crate::verdict) fn depth(formula: &Formula, root: Id) -> usize {
    let mut depths = vec![0; root + 1];
    for (id, node) in formula.nodes[..=root].iter().enumerate() {
        let own = usize::from(node.is_sum() && node.rounds());
        depths[id] = own + node.args.iter().map(|&arg| depths[arg]).max().unwrap_or(0);
    }
    depths[root]
}

impl<'a> Budgets<'a> {
    pub fn new(formula: &'a Formula, effort: &'a Effort) -> Self {
        Self { formula, effort, schedule: Schedule::new(formula, &formula.roots()), recent: RefCell::default() }
    }

    pub fn schedule(&self, output: usize) -> Schedule {
        Schedule::new(self.formula, &[self.formula.outputs[output].node])
    }

    pub fn is_deep(&self, output: usize) -> bool {
        depth(self.formula, self.formula.outputs[output].node) > SHALLOW
    }

    /// A wider or a repeated run has the same operands, and so the same budget, unless they follow its outputs.
    fn key(&self, trial: &Trial, model: Model) -> (Recipe, Model) {
        (
            if self.formula.follows_runs { trial.recipe } else { Recipe { wider: false, again: 0, ..trial.recipe } },
            model,
        )
    }

    fn is_recent(&self, trial: &Trial, model: Model) -> bool {
        self.recent.borrow().iter().any(|entry| entry.0 == self.key(trial, model))
    }

    /// An evaluation of all outputs, which reuses an earlier one's stored nodes.
    fn shared<'t>(&self, trial: &'t Trial, model: Model) -> Result<Evaluation<'t, Budget<'t>>>
    where
        'a: 't,
    {
        let (formula, mut recent) = (self.formula, self.recent.borrow_mut());
        let known = recent.iter().find(|entry| entry.0 == self.key(trial, model)).map(|entry| &entry.1);
        let mut computed = Vec::new();
        let recall = |id: Id, compute: &dyn Fn() -> Block| match known {
            // A node that was not retained is read by no output.
            Some(known) => known.get(&id).cloned().unwrap_or_default(),
            None => {
                let block = Arc::new(compute());
                computed.push((id, Arc::downgrade(&block)));
                block
            }
        };
        let (budget, whole) = (Budget::new(formula, model), Demand::whole(formula));
        let evaluation = Evaluation::partial(formula, &trial.operands, budget, &formula.roots(), whole, recall)?;
        if known.is_none() {
            let alive = computed.into_iter().filter_map(|(id, block)| Some((id, block.upgrade()?)));
            recent.push_back((self.key(trial, model), alive.collect()));
            let bytes = |retained: &Retained| retained.values().map(|b| 8 * b.span().planes * b.len()).sum::<usize>();
            while recent.len() > 1 && recent.iter().map(|entry| bytes(&entry.1)).sum::<usize>() > RERUN_BYTES {
                recent.pop_front();
            }
        }
        Ok(evaluation)
    }

    /// Evaluates a budget, and hands it to `inspect` with the output's node. `form` stands in for the formula.
    fn with_budget<T>(
        &self,
        form: Option<&Formula>,
        (trial, output): (&Trial, usize),
        model: Model,
        inspect: impl FnOnce(&Evaluation<Budget>, Id) -> T,
    ) -> Result<T> {
        let formula = form.unwrap_or(self.formula);
        let accepting = choices::accepting(formula, output, trial)?;
        let (formula, operands) = accepting.as_ref().map_or((formula, &trial.operands), |(f, operands)| (f, operands));
        let (node, budget) = (formula.outputs[output].node, Budget::new(formula, model));
        if form.is_none() && accepting.is_none() && self.schedule.peak * 8 * budget.planes() <= THOROUGH_BYTES {
            return Ok(inspect(&self.shared(trial, model)?, node));
        }
        Ok(inspect(&Evaluation::new(formula, operands, budget, &[node])?, node))
    }

    pub fn samples(
        &self,
        form: Option<&Formula>,
        (trial, output): (&Trial, usize),
        (model, allowance): (Model, Allowance),
        indices: &[usize],
    ) -> Result<Vec<Sample>> {
        self.with_budget(form, (trial, output), model, |budget, node| {
            samples(budget, node, &trial.outputs[output], allowance, indices)
        })
    }

    /// Against this very model.
    pub fn measure_once(
        &self,
        form: Option<&Formula>,
        (trial, output): (&Trial, usize),
        (model, allowance): (Model, Allowance),
    ) -> Result<Measure> {
        self.with_budget(form, (trial, output), model, |budget, node| {
            Measure::new(budget, node, (&trial.inputs, &trial.outputs[output]), model, allowance)
        })
    }

    /// The model with signed samples, if they can be afforded.
    pub fn in_detail(&self, (trial, output): (&Trial, usize), model: Model, detail: Detail) -> Model {
        let (detailed, schedule) = (Model { detail, ..model }, self.schedule(output));
        if schedule.peak * 8 * MOST_PLANES > THOROUGH_BYTES {
            self.effort.skip(Step::Budget, wording::TOO_LARGE_FOR_SAMPLES);
            return model;
        }
        let is_allowed =
            self.is_recent(trial, detailed) || self.effort.spend(Step::Budget, schedule.work * MOST_PLANES);
        if is_allowed { detailed } else { model }
    }

    /// The quick budget; a realistic one if that may be too wide, or a thorough one if it fails; and then with
    /// tied maxima shared freely.
    pub fn measure(&self, of: (&Trial, usize), model: Model, allowance: Allowance) -> Result<Measure> {
        let mut measure = self.measure_once(None, of, (model, allowance))?;
        let (power, is_deep) = (measure.power, self.is_deep(of.1));
        let far_outside = measure.spread.iter().filter(|sample| sample.z > HOPELESS_Z).count();
        let is_hopeless =
            || far_outside * HOPELESS_SHARE > measure.spread.len() && self.schedule(of.1).work > LARGE / 4;
        let detail = match () {
            _ if !measure.holds() && is_hopeless() => Detail::Quick,
            _ if (is_deep && power.is_coarse) || power.unjudged > SOME_UNJUDGED => Detail::Realistic,
            _ if !measure.holds() => Detail::Thorough,
            _ => Detail::Quick,
        };
        let model = if detail == Detail::Quick { model } else { self.in_detail(of, model, detail) };
        if model.detail != Detail::Quick {
            measure = self.measure_once(None, of, (model, allowance))?;
        }
        // Variances that have grown without bound make any truth look like zero.
        measure.power.truth_is_zero &= model.detail == detail;
        if !measure.holds() && self.may_have_ties(of.1) {
            let shared = self.measure_once(None, of, (Model { free_ties: true, ..model }, allowance))?;
            // Where other elements fail as well, the ties must not be taken for their cause.
            let of_sums = if shared.holds() { model } else { Model::everywhere(self.formula.storage()) };
            if (shared.holds() || shared.score.outside < measure.score.outside)
                && conservation::tied_shares_add_up(self, of, of_sums)?
            {
                if self.formula.differentiated_by(of.1).is_empty() {
                    return Ok(shared);
                }
                // The sums of a gradient's shares were judged, so the power is that of the budget without ties.
                let score = Score { zeros_fail: measure.score.zeros_fail, ..shared.score };
                return Ok(Measure { power: measure.power, score, ..shared });
            }
        }
        Ok(measure)
    }

    fn may_have_ties(&self, output: usize) -> bool {
        let (expected, inputs) = (&self.formula.outputs[output], self.formula.differentiated_by(output));
        self.formula.ancestry(&[expected.node]).any(|(id, node)| match inputs[..] {
            [] => expected.choice.is_none() && self.formula.unordered.contains(&id),
            _ => node.backward || matches!(node.op, Op::Select { .. }),
        })
    }
}
