//! Ways to answer a question about a large output without its whole budget.

use crate::Result;
use crate::arithmetic::{Arithmetic, Budget, Detail, Model};
use crate::eval::{Evaluation, Window, Windows};
use crate::verdict::effort::{LARGE, SAMPLES};
use crate::verdict::limits::{FAR_INSIDE, FINE_RESOLUTION, ROUNDED_SHARE, trusted_deviation};
use crate::verdict::measure::budgets::Budgets;
use crate::verdict::measure::indices::accepting_ties;
use crate::verdict::measure::score::{Allowance, median, spread_widely, spread_within};
use crate::verdict::measure::screen::{Doubt, Look, Seen, level_of};
use crate::verdict::measure::summary::{Measure, WindowMeasure};
use crate::verdict::runs::Trial;

/// The windows that stand for an output take about this share of its work. There are at least three.
const SHARE_OF_WORK: usize = 32;
const MAX_WINDOWS: usize = 8;

impl Budgets<'_> {
    /// Small windows, if each takes so many times less work than all of a large output.
    pub(super) fn cheap_windows(&self, output: usize, times: usize) -> Option<(Windows, usize)> {
        let (formula, node) = (self.formula, self.formula.outputs[output].node);
        (self.work(output) > LARGE && formula.outputs[output].choice.is_none()).then_some(())?;
        let small = self.small_windows(output)[0];
        let saving = Windows::whole(formula, node).work(formula, node) / small.work(formula, node).max(1);
        (saving >= times).then_some((small, saving))
    }

    /// Of a few windows: the first, the last, some between, and the one around an element. Also the least share of a
    /// window that is outside.
    fn in_few_windows(
        &self,
        (trial, output): (&Trial, usize),
        model: Model,
        allowance: Allowance,
        around: usize,
    ) -> Option<(Measure, f64)> {
        let ((small, saving), actual) = (self.cheap_windows(output, 12)?, &trial.outputs[output]);
        let between = spread_widely(actual.count(), (saving / SHARE_OF_WORK).clamp(3, MAX_WINDOWS) - 2);
        let mut ranges: Vec<_> = between.chain([0, actual.count() - 1, around]).map(|at| small.around(at)).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup();
        let (node, spread) = (self.formula.outputs[output].node, spread_within(&ranges, SAMPLES / 4));
        let of_window = |range: std::ops::Range<usize>| {
            let budget = self.evaluations.budget(trial, model, &[(node, range.clone())]).ok()?;
            Some(WindowMeasure::new(&budget, (node, range), (&trial.inputs, actual), allowance, &spread))
        };
        let windows: Vec<WindowMeasure> = ranges.into_iter().map(of_window).collect::<Option<_>>()?;
        let least = windows.iter().map(WindowMeasure::share_outside).fold(1.0, f64::min);
        Some((Measure::new(windows, actual.count(), model, allowance), least))
    }

    /// A part of the measure against a tight budget, if many elements all over a large output are outside it.
    pub fn plainly_outside(&self, of: (&Trial, usize), model: Model, around: usize) -> Option<Measure> {
        let (measure, least) = self.in_few_windows(of, model, Allowance::of(&of.0.outputs[of.1]), around)?;
        let thorough = Model { detail: Detail::Thorough, ..model };
        (least >= ROUNDED_SHARE
            && (self.is_hopeless(&measure, of.1) || self.stays_outside(None, of, thorough, &measure)))
        .then_some(measure)
    }

    /// The measure against a tight budget, if a few windows are inside it, and no element errs more than is usual there.
    pub(super) fn plainly_inside(&self, of: (&Trial, usize), model: Model, allowance: Allowance) -> Option<Measure> {
        (!self.evaluations.knows(of.0, Some(model), self.evaluations.whole(of.1))).then_some(())?;
        let (mut measure, _) = self.in_few_windows(of, model, allowance, 0)?;
        let is_realistic = !(self.is_deep(of.1) && measure.power.is_coarse);
        (measure.holds() && is_realistic && measure.power.unjudged == 0.0 && !measure.score.weak()).then_some(())?;
        let level = median(level_of(&measure.spread, |sample| sample.deviation));
        let seen = self.at_level(of, allowance, level).filter(|seen| seen.is_inside())?;
        (measure.score.error_squares, measure.score.is_partial) = (seen.error_squares, false);
        Some(measure)
    }

    /// Whether the error of a large output is so small that signed samples would not narrow a coarse budget down to it.
    pub(super) fn is_far_inside(&self, of: (&Trial, usize), measure: &Measure) -> bool {
        let is_telling = measure.holds() && measure.resolution() <= FINE_RESOLUTION;
        let seen = || self.at_level(of, measure.allowance, trusted_deviation(measure.model));
        is_telling
            && self.work(of.1) > LARGE
            && seen().is_some_and(|seen| seen.is_inside() && seen.averages_under(FAR_INSIDE))
    }

    fn at_level(&self, (trial, output): (&Trial, usize), allowance: Allowance, level: f64) -> Option<Seen> {
        let look = Look::whole(output, trial.outputs[output].count(), level);
        let truth = |windows: &[Window]| self.evaluations.truth(trial, windows);
        Some(self.look_by(trial, &[(look, allowance)], 1, truth).ok()?[0][0])
    }

    /// For each look, the probes that it does not clear. Without a model, the looks have their levels.
    pub fn doubtful_probes(
        &self,
        trial: &Trial,
        looks: &[Look],
        model: Option<Model>,
        storage: crate::Format,
    ) -> Result<Vec<Vec<Doubt>>> {
        let looks: Vec<_> =
            looks.iter().map(|look| (look.clone(), Allowance::of(&trial.outputs[look.output]))).collect();
        let seen = match model {
            None => self.look_by(trial, &looks, 1, |windows| self.evaluations.truth(trial, windows)),
            Some(model) => self.look_by(trial, &looks, 2, |windows| self.evaluations.budget(trial, model, windows)),
        };
        Ok(looks.iter().zip(seen?).map(|((look, _), seen)| look.doubtful(&seen, storage)).collect())
    }

    /// The same for an output of indices. Among ties they are right or wrong one by one, so no slice stands for another.
    pub fn doubtful_choices(&self, trial: &Trial, look: &Look, model: Model) -> Result<Vec<Doubt>> {
        let (actual, mut all) = (&trial.outputs[look.output], vec![Seen::default(); look.probes]);
        let look = Look { period: actual.count() / look.len, ..look.clone() };
        let Some((formula, operands)) = accepting_ties(self.formula, look.output, trial)? else {
            return Ok(Vec::new());
        };
        let (node, budget) = (formula.outputs[look.output].node, Budget::new(&formula, model));
        for window in Windows::for_memory(&formula, node, budget.planes()).0.all() {
            let budget = Evaluation::window(&formula, &operands, budget.clone(), (node, window.clone()))?;
            look.add_window(&mut all, &budget, (node, window), (actual, Allowance::of(actual)));
        }
        Ok(look.doubtful(&all, model.working))
    }

    /// All outputs share one evaluation, if memory allows.
    fn look_by<'t, A: Arithmetic>(
        &self,
        trial: &Trial,
        looks: &[(Look, Allowance)],
        planes: usize,
        evaluate: impl Fn(&[Window]) -> Result<Evaluation<'t, A>>,
    ) -> Result<Vec<Vec<Seen>>> {
        let node = |look: &Look| self.formula.outputs[look.output].node;
        let all: Vec<Window> = looks.iter().map(|(look, _)| (node(look), look.elements())).collect();
        let alone = || looks.iter().map(|(look, _)| self.evaluations.for_memory(look.output, planes).1).max();
        let fit = |alone: usize| self.evaluations.fit_together(&all, planes, alone);
        let shared = (fit(0) || alone().is_some_and(fit)).then(|| evaluate(&all)).transpose()?;
        let of_look = |((look, allowance), (node, range)): (&(Look, Allowance), &Window)| {
            let (mut seen, actual) = (vec![Seen::default(); look.probes], (&trial.outputs[look.output], *allowance));
            if let Some(shared) = &shared {
                look.add_window(&mut seen, shared, (*node, range.clone()), actual);
                return Ok(seen);
            }
            for window in self.evaluations.for_memory(look.output, planes).0.meeting(range) {
                let window = (*node, window.start.max(range.start)..window.end.min(range.end));
                look.add_window(&mut seen, &evaluate(std::slice::from_ref(&window))?, window, actual);
            }
            Ok(seen)
        };
        looks.iter().zip(&all).map(of_look).collect()
    }
}
