//! Measures outputs against budgets, in as much detail as each needs.

use std::cell::{Cell, OnceCell};
use std::ops::Range;

use crate::Result;
use crate::arithmetic::{Arithmetic, Budget, Detail, Exact, MAX_PLANES, Model};
use crate::eval::{Evaluation, Replay, Schedule, Window, Windows};
use crate::formula::{Formula, Id, Op};
use crate::machine::supervisor::size_in_words;
use crate::verdict::effort::{Effort, LARGE, Step, thorough_bytes};
use crate::verdict::limits::{HOPELESS_SHARE, HOPELESS_Z, MARGIN, SHALLOW, SOME_UNJUDGED, z_limit};
use crate::verdict::measure::evaluations::Evaluations;
use crate::verdict::measure::indices::accepting_ties;
use crate::verdict::measure::score::{Allowance, Sample, Score, samples, spread_over, spread_widely};
use crate::verdict::measure::shares::tied_shares_add_up;
use crate::verdict::measure::summary::{Measure, WindowMeasure};
use crate::verdict::runs::{Recipe, Trial};

const TRIED_OFFENDERS: usize = 6;

/// What the formula alone says of an output.
#[derive(Default, Clone)]
struct Known {
    work: OnceCell<usize>,
    is_deep: OnceCell<bool>,
    small_windows: OnceCell<Vec<Windows>>,
}

pub struct Budgets<'a> {
    pub formula: &'a Formula,
    effort: &'a Effort,
    pub evaluations: Evaluations<'a>,
    known: Vec<Known>,
    /// Whether a large output of the given run is far outside the tight budget, once that has been asked.
    rounds_inside: Cell<Option<bool>>,
}

impl<'a> Budgets<'a> {
    pub fn new(formula: &'a Formula, effort: &'a Effort) -> Self {
        let (evaluations, known) = (Evaluations::new(formula), vec![Known::default(); formula.outputs.len()]);
        Self { formula, effort, evaluations, known, rounds_inside: Cell::new(None) }
    }

    /// Roughly the element operations of one evaluation of an output.
    pub fn work(&self, output: usize) -> usize {
        *self.known[output].work.get_or_init(|| Schedule::new(self.formula, &[self.formula.outputs[output].node]).work)
    }

    pub fn is_deep(&self, output: usize) -> bool {
        *self.known[output].is_deep.get_or_init(|| self.formula.depth(self.formula.outputs[output].node) > SHALLOW)
    }

    /// See [`Windows::from_small`].
    pub fn small_windows(&self, output: usize) -> &[Windows] {
        let node = self.formula.outputs[output].node;
        self.known[output].small_windows.get_or_init(|| Windows::from_small(self.formula, node))
    }

    /// This output, and the later ones that are likely to need the same budget. Few need signed samples, and only the
    /// given run is asked for its gradients under all ones.
    fn judged_together(&self, (trial, output): (&Trial, usize), has_samples: bool) -> Vec<Window> {
        let (formula, is_given) = (self.formula, trial.recipe == Recipe::default() && !has_samples);
        let is_alike = |other: usize| formula.is_gradient_under_ones(other) == formula.is_gradient_under_ones(output);
        let is_alone = has_samples && 3 * self.work(output) <= self.effort.work;
        let later = (output + 1..formula.outputs.len()).filter(|&other| !is_alone && (is_given || is_alike(other)));
        [output].into_iter().chain(later).map(|output| self.evaluations.whole(output)).collect()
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
        let accepting = accepting_ties(form.unwrap_or(self.formula), output, trial)?;
        let other = accepting.as_ref().map(|(formula, operands)| (formula, operands));
        if let Some((formula, operands)) = other.or(form.zip(Some(&trial.operands))) {
            let (node, budget) = (formula.outputs[output].node, Budget::new(formula, model));
            let of_window = |(range, state): (Range<usize>, S)| {
                let own = Evaluation::window(formula, operands, budget.clone(), (node, range.clone()))?;
                Ok(inspect(&own, (node, range), state))
            };
            return choose(Windows::for_memory(formula, node, budget.planes()).0).into_iter().map(of_window).collect();
        }
        let (node, planes) = (self.formula.outputs[output].node, model.planes());
        let (windows, bytes) = self.evaluations.for_memory(output, planes);
        let of_window = |(range, state): (Range<usize>, S)| {
            let own = (node, range.clone());
            let is_new_whole =
                own == self.evaluations.whole(output) && !self.evaluations.knows(trial, Some(model), own.clone());
            let together = is_new_whole.then(|| self.judged_together((trial, output), model.has_samples()));
            let together = together.filter(|all| self.evaluations.fit_together(all, planes, bytes));
            Ok(inspect(&self.evaluations.budget(trial, model, &together.unwrap_or(vec![own]))?, (node, range), state))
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
        // Elements from a few small windows are evaluated there, unless the whole budget is at hand.
        let is_known = self.evaluations.knows(trial, Some(model), self.evaluations.whole(output));
        let small = self.cheap_windows(output, 6).filter(|_| !is_known);
        let few = small
            .map(|(small, saving)| (small.holding(indices), saving))
            .filter(|(own, saving)| 2 * own.len() < *saving);
        let choose = |windows: Windows| few.map_or_else(|| windows.holding(indices), |few| few.0);
        let found = self.inspect((form, model), (trial, output), choose, of_window)?;
        let mut all = vec![Sample::default(); indices.len()];
        found.into_iter().flatten().for_each(|(place, sample)| all[place] = sample);
        Ok(all)
    }

    /// The true values of a replay's elements. Where those need most of a large formula, the outputs share the work.
    pub fn truth_at(&self, trial: &Trial, replay: &Replay) -> Result<Vec<f64>> {
        let (together, is_costly) = (
            self.judged_together((trial, replay.output), false),
            replay.work > LARGE.max(self.work(replay.output) / 2),
        );
        let whole = self.evaluations.whole(replay.output);
        let windows = if self.evaluations.knows(trial, None, whole.clone()) { vec![whole] } else { together };
        match is_costly && self.evaluations.fit_together(&windows, 1, 0) {
            true => {
                Ok(self.evaluations.truth(trial, &windows)?.at(replay.root, &replay.indices).span().values().to_vec())
            }
            false => replay.values(Exact, &trial.operands),
        }
    }

    /// Against this very model.
    pub fn measure_once(
        &self,
        form: Option<&Formula>,
        (trial, output): (&Trial, usize),
        (model, allowance): (Model, Allowance),
    ) -> Result<Measure> {
        let choose = |windows: Windows| windows.all().into_iter().map(|window| (window, ())).collect();
        let actual = &trial.outputs[output];
        let spread: Vec<usize> = spread_over(actual.count()).collect();
        let of_window = |budget: &Evaluation<Budget>, window, ()| {
            let own = WindowMeasure::new(budget, window, (&trial.inputs, actual), allowance, &spread);
            if let Some(worst) = own.accused().filter(|_| model.loose && form.is_none()) {
                self.evaluations.confirm(trial, model, (self.formula.outputs[output].node, worst));
            }
            own
        };
        Ok(Measure::new(
            self.inspect((form, model), (trial, output), choose, of_window)?,
            actual.count(),
            model,
            allowance,
        ))
    }

    /// The model with signed samples, if they can be afforded.
    pub fn in_detail(&self, (trial, output): (&Trial, usize), model: Model, detail: Detail) -> Model {
        let detailed = Model { detail, ..model };
        if self.evaluations.for_memory(output, MAX_PLANES).1 > thorough_bytes() {
            let why = format!("signed samples of the error would need over {}", size_in_words(thorough_bytes()));
            self.effort.skip(Step::Budget, &why);
            return model;
        }
        let is_allowed = self.evaluations.knows(trial, Some(detailed), self.evaluations.whole(output))
            || self.effort.spend(Step::Budget, self.work(output) * MAX_PLANES);
        if is_allowed { detailed } else { model }
    }

    /// Whether some large output of the given run is far outside a tight budget, so that the case is not sound anyway.
    pub fn rounds_inside(&self, trial: &Trial, tight: Model) -> bool {
        let is_far_outside = |output: usize| {
            let measure = self.plainly_outside((trial, output), tight, 0).or_else(|| {
                let is_known = self.evaluations.knows(trial, Some(tight), self.evaluations.whole(output));
                is_known.then(|| {
                    self.measure_once(None, (trial, output), (tight, Allowance::of(&trial.outputs[output]))).ok()
                })?
            });
            measure.is_some_and(|measure| self.is_hopeless(&measure, output))
        };
        if trial.recipe != Recipe::default() || self.effort.work <= LARGE {
            return false;
        }
        let answer = self.rounds_inside.get().unwrap_or_else(|| (0..trial.outputs.len()).any(is_far_outside));
        self.rounds_inside.set(Some(answer));
        answer
    }

    /// The quick budget; a realistic one if that may be too wide, or a thorough one if it fails; and then with
    /// tied maxima shared freely.
    pub fn measure(&self, of: (&Trial, usize), model: Model, allowance: Allowance) -> Result<Measure> {
        if let Some(measure) = (!model.loose).then(|| self.plainly_inside(of, model, allowance)).flatten() {
            return Ok(measure);
        }
        let mut measure = self.measure_once(None, of, (model, allowance))?;
        let (power, is_deep) = (measure.power, self.is_deep(of.1));
        let thorough = Model { detail: Detail::Thorough, ..model };
        let detail = match () {
            _ if !measure.holds() && self.is_hopeless(&measure, of.1) => Detail::Quick,
            _ if !measure.holds() && !model.loose && self.rounds_inside(of.0, model) => Detail::Quick,
            _ if power.unjudged > SOME_UNJUDGED || measure.hides_largest() => Detail::Realistic,
            _ if is_deep && power.is_coarse && !self.is_far_inside(of, &measure) => Detail::Realistic,
            _ if !measure.holds() && !self.stays_outside(None, of, thorough, &measure) => Detail::Thorough,
            _ => Detail::Quick,
        };
        let model = if detail == Detail::Quick { model } else { self.in_detail(of, model, detail) };
        if model.detail != Detail::Quick {
            measure = self.measure_once(None, of, (model, allowance))?;
        }
        // Variances that have grown without bound make any truth look like zero.
        measure.power.truth_is_zero &= model.detail == detail;
        if !measure.holds() && self.may_have_ties(of.1) && (model.loose || !self.rounds_inside(of.0, model)) {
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
        if broken.offenders.is_empty() || self.cheap_windows(output, 6).is_none() {
            return false;
        }
        let (node, actual) = (formula.outputs[output].node, &trial.outputs[output]);
        let budget = Budget::new(formula, model);
        let z_at = |index: usize| {
            let budget = Evaluation::window(formula, &trial.operands, budget.clone(), (node, index..index + 1));
            budget.map_or(0.0, |budget| samples(&budget, node, actual, broken.allowance, &[index])[0].z)
        };
        let mut others = spread_widely(broken.offenders.len(), TRIED_OFFENDERS).map(|nth| broken.offenders[nth].index);
        let limit = z_limit(actual.count());
        z_at(broken.score.worst) > MARGIN * limit && others.all(|index| z_at(index) > limit)
    }

    /// Whether a large output is so far outside a budget that following its errors more closely is not worth the work.
    pub fn is_hopeless(&self, measure: &Measure, output: usize) -> bool {
        let far_outside = measure.spread.iter().filter(|sample| sample.z > HOPELESS_Z).count();
        far_outside * HOPELESS_SHARE > measure.spread.len() && self.work(output) > LARGE / 4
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
