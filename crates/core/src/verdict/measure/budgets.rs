//! Measures outputs against budgets, in as much detail as each needs.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;

use crate::Result;
use crate::arithmetic::{Arithmetic, Budget, Detail, MOST_PLANES, Model};
use crate::eval::{Evaluation, Kept, Schedule, Windows};
use crate::formula::{Formula, Id, Op, Output};
use crate::verdict::effort::{CACHED_BYTES, Effort, LARGE, Step, THOROUGH_BYTES};
use crate::verdict::limits::{HOPELESS_SHARE, HOPELESS_Z, MARGIN, SHALLOW, SOME_UNJUDGED, USUAL_RMS, z_limit};
use crate::verdict::measure::glance::{Glance, Inside};
use crate::verdict::measure::indices::accepting_ties;
use crate::verdict::measure::probed::Probed;
use crate::verdict::measure::score::{Allowance, Sample, Score, samples, spread_widely};
use crate::verdict::measure::shares::tied_shares_add_up;
use crate::verdict::measure::summary::{Measure, WindowMeasure};
use crate::verdict::runs::{Recipe, Trial};

const TRIED_OFFENDERS: usize = 6;
const MOST_FAILED_GLANCES: usize = 2;

/// An evaluation that some outputs can be read from.
struct Recent {
    key: (Recipe, Model),
    outputs: Range<usize>,
    kept: Kept,
}

pub struct Budgets<'a> {
    pub formula: &'a Formula,
    effort: &'a Effort,
    /// Of all outputs together.
    schedule: Schedule,
    /// The latest evaluations, which the next output or the next question is likely to need.
    recent: RefCell<VecDeque<Recent>>,
    /// For each output, how many glances have left it in doubt.
    failed_glances: Vec<Cell<usize>>,
}

impl<'a> Budgets<'a> {
    pub fn new(formula: &'a Formula, effort: &'a Effort) -> Self {
        Self {
            formula,
            effort,
            schedule: Schedule::new(formula, &formula.roots()),
            recent: RefCell::default(),
            failed_glances: vec![Cell::new(0); formula.outputs.len()],
        }
    }

    /// Whether a few elements of an output take far less work than all of it.
    fn has_cheap_windows(&self, output: usize) -> bool {
        let (formula, node) = (self.formula, self.formula.outputs[output].node);
        Windows::whole(formula, node).work(formula, node) > LARGE && Windows::cheaper_by(formula, node, 6).is_some()
    }

    pub fn schedule(&self, output: usize) -> Schedule {
        Schedule::new(self.formula, &[self.formula.outputs[output].node])
    }

    pub fn is_deep(&self, output: usize) -> bool {
        self.formula.depth(self.formula.outputs[output].node) > SHALLOW
    }

    /// A wider or a repeated run has the same operands, and so the same budget, unless they follow its outputs.
    fn key(&self, trial: &Trial, model: Model) -> (Recipe, Model) {
        (
            if self.formula.follows_runs { trial.recipe } else { Recipe { wider: false, again: 0, ..trial.recipe } },
            model,
        )
    }

    fn recall(&self, (trial, output): (&Trial, usize), model: Model) -> Option<Kept> {
        let serves = |entry: &&Recent| entry.key == self.key(trial, model) && entry.outputs.contains(&output);
        self.recent.borrow().iter().find(serves).map(|entry| entry.kept.clone())
    }

    /// An evaluation that later outputs and later questions share.
    fn shared<'t>(
        &self,
        (trial, output): (&'t Trial, usize),
        budget: Budget<'t>,
        model: Model,
    ) -> Result<Evaluation<'t, Budget<'t>>>
    where
        'a: 't,
    {
        if let Some(kept) = self.recall((trial, output), model) {
            return Ok(Evaluation::resumed(self.formula, &trial.operands, budget, kept));
        }
        // Outputs are judged in order, and few of them need signed samples.
        let roots = self.formula.roots();
        let is_alone = model.has_samples() && 3 * self.schedule(output).work <= self.schedule.work;
        let outputs = output..if is_alone { output + 1 } else { roots.len() };
        let evaluation = Evaluation::new(self.formula, &trial.operands, budget, &roots[outputs.clone()])?;
        let mut recent = self.recent.borrow_mut();
        recent.push_back(Recent { key: self.key(trial, model), outputs, kept: evaluation.kept() });
        while recent.len() > 1 && recent.iter().map(|entry| entry.kept.bytes()).sum::<usize>() > CACHED_BYTES {
            recent.pop_front();
        }
        Ok(evaluation)
    }

    /// Evaluates a budget for the stretches that `choose` takes from some windows, and hands each to `inspect` with
    /// the output's node. `form` stands in for the formula.
    fn inspect<S, T>(
        &self,
        (form, model): (Option<&Formula>, Model),
        (trial, output): (&Trial, usize),
        choose: impl FnOnce(Windows) -> Vec<(Range<usize>, S)>,
        inspect: impl Fn(&Evaluation<Budget>, (Id, Range<usize>), S) -> T,
    ) -> Result<Vec<T>> {
        let formula = form.unwrap_or(self.formula);
        let accepting = accepting_ties(formula, output, trial)?;
        let (formula, operands) = accepting.as_ref().map_or((formula, &trial.operands), |(f, operands)| (f, operands));
        let (node, budget) = (formula.outputs[output].node, Budget::new(formula, model));
        let windows = Windows::for_memory(formula, node, budget.planes()).0;
        let can_share = form.is_none() && accepting.is_none() && windows.number() <= 1;
        let fits = self.schedule.peak * 8 * budget.planes() <= THOROUGH_BYTES;
        let shared = (can_share && fits).then(|| self.shared((trial, output), budget.clone(), model)).transpose()?;
        let of_window = |(range, state): (Range<usize>, S)| {
            let own = || Evaluation::window(formula, operands, budget.clone(), (node, range.clone()));
            Ok(match &shared {
                Some(shared) => inspect(shared, (node, range), state),
                None => inspect(&own()?, (node, range), state),
            })
        };
        choose(windows).into_iter().map(of_window).collect()
    }

    pub fn samples(
        &self,
        form: Option<&Formula>,
        (trial, output): (&Trial, usize),
        (model, allowance): (Model, Allowance),
        indices: &[usize],
    ) -> Result<Vec<Sample>> {
        let of_window = |budget: &Evaluation<Budget>, (node, _), places: Vec<usize>| {
            let own: Vec<usize> = places.iter().map(|&place| indices[place]).collect();
            places.into_iter().zip(samples(budget, node, &trial.outputs[output], allowance, &own))
        };
        let found = self.inspect((form, model), (trial, output), |windows| windows.holding(indices), of_window)?;
        let mut found: Vec<(usize, Sample)> = found.into_iter().flatten().collect();
        found.sort_by_key(|entry| entry.0);
        Ok(found.into_iter().map(|entry| entry.1).collect())
    }

    /// Against this very model.
    pub fn measure_once(
        &self,
        form: Option<&Formula>,
        (trial, output): (&Trial, usize),
        (model, allowance): (Model, Allowance),
    ) -> Result<Measure> {
        let choose = |windows: Windows| windows.all().into_iter().map(|window| (window, ())).collect();
        let of_window = |budget: &Evaluation<Budget>, window, ()| {
            WindowMeasure::new(budget, window, (&trial.inputs, &trial.outputs[output]), allowance)
        };
        Ok(Measure::new(self.inspect((form, model), (trial, output), choose, of_window)?, model, allowance))
    }

    /// The measure of a large output, if a glance shows that it is inside a budget which has power.
    pub fn glance(&self, (trial, output): (&Trial, usize), (model, allowance): (Model, Allowance)) -> Option<Measure> {
        let (formula, &Output { node, choice, .. }) = (self.formula, &self.formula.outputs[output]);
        let is_worth_it = self.schedule(output).work > LARGE && self.failed_glances[output].get() < MOST_FAILED_GLANCES;
        (is_worth_it && choice.is_none()).then_some(())?;
        let glance = Glance { formula, output: &trial.outputs[output], model, allowance };
        // A kernel that rounds inside shows it in any small window.
        if let Some(small) = Windows::cheaper_by(formula, node, 32).filter(|_| !model.loose) {
            let window = (node, small.around(glance.output.count() / 2));
            let budget =
                Evaluation::window(formula, &trial.operands, Budget::new(formula, model.understated()), window.clone());
            glance.window(&budget.ok()?, window)?;
        }
        let choose = |windows: Windows| windows.all().into_iter().map(|window| (window, ())).collect();
        let of_window = |budget: &Evaluation<Budget>, window, ()| glance.window(budget, window);
        let windows = self.inspect((None, model.understated()), (trial, output), choose, of_window);
        let all = windows.ok().and_then(|all| all.into_iter().try_fold(Inside::default(), |a, b| Some(a.merge(b?))));
        let measure = all.and_then(|all| glance.measure(all, node, &trial.inputs)).filter(Measure::holds);
        self.failed_glances[output].update(|count| count + usize::from(measure.is_none()));
        measure
    }

    /// For a run whose slices take turns among some probes, and repeat after `period` of them: the probes whose
    /// slices are not all plainly within a loose budget.
    pub fn doubtful_probes(
        &self,
        (trial, output): (&Trial, usize),
        model: Model,
        [slices, period, probes]: [usize; 3],
    ) -> Result<Vec<usize>> {
        let accepting = accepting_ties(self.formula, output, trial)?;
        let (formula, operands) =
            accepting.as_ref().map_or((self.formula, &trial.operands), |(f, operands)| (f, operands));
        let (node, actual, budget) =
            (formula.outputs[output].node, &trial.outputs[output], Budget::new(formula, model));
        // Indices among ties are right or wrong one by one.
        let (len, period) = (actual.count() / slices, if accepting.is_some() { slices } else { period });
        let mut all = vec![Probed::default(); probes];
        for window in Windows::for_memory(formula, node, budget.planes()).0.all() {
            let window = window.start..window.end.min(period * len);
            if !window.is_empty() {
                let budget = Evaluation::window(formula, operands, budget.clone(), (node, window.clone()))?;
                Probed::add_window(&mut all, &budget, (node, window), actual, (len, period));
            }
        }
        Ok((0..probes).filter(|&probe| !all[probe].holds(model.working)).collect())
    }

    /// The model with signed samples, if they can be afforded.
    pub fn in_detail(&self, (trial, output): (&Trial, usize), model: Model, detail: Detail) -> Model {
        let (detailed, schedule) = (Model { detail, ..model }, self.schedule(output));
        let (_, peak) = Windows::for_memory(self.formula, self.formula.outputs[output].node, MOST_PLANES);
        if peak * 8 * MOST_PLANES > THOROUGH_BYTES {
            self.effort.skip(Step::Budget, "signed samples of the error would need over 6 GiB");
            return model;
        }
        let is_allowed = self.recall((trial, output), detailed).is_some()
            || self.effort.spend(Step::Budget, schedule.work * MOST_PLANES);
        if is_allowed { detailed } else { model }
    }

    /// The quick budget; a realistic one if that may be too wide, or a thorough one if it fails; and then with
    /// tied maxima shared freely.
    pub fn measure(&self, of: (&Trial, usize), model: Model, allowance: Allowance) -> Result<Measure> {
        if let Some(measure) = (!model.loose).then(|| self.glance(of, (model, allowance))).flatten() {
            return Ok(measure);
        }
        let mut measure = self.measure_once(None, of, (model, allowance))?;
        let (power, is_deep) = (measure.power, self.is_deep(of.1));
        let thorough = Model { detail: Detail::Thorough, ..model };
        let is_far_inside = || {
            let glance = (model.loose && measure.holds()).then(|| self.glance(of, (model, allowance))).flatten();
            glance.is_some_and(|glance| glance.averages_under(USUAL_RMS))
        };
        let detail = match () {
            _ if !measure.holds() && self.is_hopeless(&measure, of.1) => Detail::Quick,
            _ if power.unjudged > SOME_UNJUDGED => Detail::Realistic,
            _ if is_deep && power.is_coarse && !is_far_inside() => Detail::Realistic,
            _ if !measure.holds() && !self.stays_outside(None, of, thorough, &measure) => Detail::Thorough,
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
                && tied_shares_add_up(self.formula, of, &|output, indices| {
                    self.samples(None, (of.0, output), (of_sums, Allowance::of(&of.0.outputs[output])), indices)
                })?
            {
                if self.formula.differentiated_by(of.1).is_empty() {
                    return Ok(shared);
                }
                // The sums of a gradient's shares were judged, so the power is that of the budget without ties.
                let score = Score { zeros_fail: measure.score.zeros_fail, ..shared.score };
                let narrowed = |(free, own): (&Sample, &Sample)| Sample { deviation: own.deviation, ..*free };
                let spread = shared.spread.iter().zip(&measure.spread).map(narrowed).collect();
                return Ok(Measure { power: measure.power, score, spread, ..shared });
            }
        }
        Ok(measure)
    }

    /// Whether some offenders of a large output are outside another budget too, and the worst beyond any margin.
    /// Evaluated alone, they spare an evaluation of the whole.
    pub fn stays_outside(&self, form: Option<&Formula>, of: (&Trial, usize), model: Model, broken: &Measure) -> bool {
        let (formula, (trial, output)) = (form.unwrap_or(self.formula), of);
        if broken.offenders.is_empty() || formula.outputs[output].choice.is_some() || !self.has_cheap_windows(output) {
            return false;
        }
        let (node, actual) = (formula.outputs[output].node, &trial.outputs[output]);
        let z_at = |index: usize| {
            let budget =
                Evaluation::window(formula, &trial.operands, Budget::new(formula, model), (node, index..index + 1));
            budget.map_or(0.0, |budget| samples(&budget, node, actual, broken.allowance, &[index])[0].z)
        };
        let mut others = spread_widely(broken.offenders.len(), TRIED_OFFENDERS).map(|nth| broken.offenders[nth].index);
        let limit = z_limit(actual.count());
        z_at(broken.score.worst) > MARGIN * limit && others.all(|index| z_at(index) > limit)
    }

    /// Whether a large output is so far outside a budget that following its errors more closely is not worth the work.
    pub fn is_hopeless(&self, measure: &Measure, output: usize) -> bool {
        let far_outside = measure.spread.iter().filter(|sample| sample.z > HOPELESS_Z).count();
        far_outside * HOPELESS_SHARE > measure.spread.len() && self.schedule(output).work > LARGE / 4
    }

    fn may_have_ties(&self, output: usize) -> bool {
        let (expected, inputs) = (&self.formula.outputs[output], self.formula.differentiated_by(output));
        self.formula.ancestry(&[expected.node]).any(|(id, node)| match inputs[..] {
            [] => expected.choice.is_none() && self.formula.unordered.contains(&id),
            _ => node.backward || matches!(node.op, Op::Select { .. }),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::testing::with_kernel;

    #[test]
    fn an_error_of_the_resolution_is_outside_and_a_rounding_is_not() {
        let tight = |gain| {
            with_kernel(1e-6, gain, |case| {
                let (trial, model) = (&*case.trials.given, Model::tight(case.storage));
                case.budgets.measure((trial, 0), model, Allowance::of(&trial.outputs[0])).unwrap()
            })
        };
        let (exact, resolution) = (tight(1.0).holds(), tight(1.0).resolution());
        assert!(exact && resolution < 0.01 && !tight(1.0 + resolution).holds());
    }
}
