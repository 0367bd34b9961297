//! Tests for a systematic error by its sign. Rounding has no sign and a bug has, so this sees bugs under the noise.
//!
//! A step accuses if the error follows a factor on it, in fresh runs too, by more than chance gives and by more than
//! a rounded factor anywhere could. The user's own run only chooses the steps to try.

use std::collections::BTreeMap;

use crate::arithmetic::{Model, Simulated};
use crate::eval::{Replay, Windows};
use crate::formula::{Id, Op};
use crate::plan::Plan;
use crate::variations::{Variation, is_scalar};
use crate::verdict::effort::Step;
use crate::verdict::facts::case::Case;
use crate::verdict::limits::{MARGIN, NUDGES, RANK_LEAD, SCREENING_ERRORS, SIGN_ERRORS, TRUNCATIONS};
use crate::verdict::measure::{Coupling, Measure, Place, Projections, dot, energy};
use crate::verdict::runs::{Recipe, Trial};

/// So many whole steps are tried, and as many parts of steps.
const MAX_SUSPECTS: usize = 4;

/// The fewest fresh runs that can accuse.
const MIN_RUNS: usize = 4;

/// A term that moves an element by fewer units of its budget than this may be rounded away whole.
const ABSORBED: f64 = 3.0;

/// A factor is most of an error if it leaves at most this share of its energy.
const MOST_LEFT: f64 = 0.2;

pub struct SignTest {
    pub bias: Option<Bias>,
    /// The smallest factor on the whole output, less 1, that would accuse.
    pub resolution: f64,
}

pub struct Bias {
    pub place: Place,
    /// The factor, less 1.
    pub size: f64,
    /// Whether that factor is most of the error. It is fitted to errors that are cut off, so it need not be.
    pub is_most: bool,
    limit: f64,
    /// The projection is the sum of the errors at these elements, times these weights.
    indices: Vec<usize>,
    weights: Vec<f64>,
    windows: Windows,
}

impl Bias {
    /// Whether it is still there beside a rounding plan.
    pub fn remains_beside(&self, plan: &Plan, (trial, output): (&Trial, usize)) -> bool {
        let values = Replay::new(&plan.formula, output, self.indices.clone(), self.windows)
            .values(Simulated(plan), &trial.operands);
        let error =
            |((&index, value), weight): ((&usize, f64), &f64)| weight * (trial.outputs[output].get(index) - value);
        let projection = |values: Vec<f64>| {
            self.indices.iter().zip(values).zip(&self.weights).map(error).filter(|x| x.is_finite()).sum::<f64>()
        };
        !values.is_ok_and(|values| projection(values).abs() <= self.limit)
    }
}

struct Test<'a, 'c> {
    case: &'a Case<'c>,
    trial: &'a Trial,
    model: Model,
    projections: Projections<'a>,
    errors: Vec<f64>,
    /// For each node, whether fresh runs change it, and so its rounding.
    varies: Vec<bool>,
}

/// How far rounding can move the projection on one slope.
#[derive(Clone, Copy)]
struct Reach {
    /// In every run alike: down, and up.
    steady: [f64; 2],
    /// From run to run, as a standard error.
    chance: f64,
}

impl Test<'_, '_> {
    fn reach(&self, slope: &[f64], couplings: BTreeMap<Id, Coupling>) -> Reach {
        let (formula, unit, length) = (self.case.formula, self.case.storage.unit_roundoff(), energy(slope));
        let absorbed: f64 = slope.iter().filter(|x| x.abs() < ABSORBED).map(|x| x * x).sum();
        // Noise that passes through a curve has a mean of about its square.
        let second_order = (absorbed + energy(&self.errors)) / length;
        let chance = (energy(&self.errors) / self.errors.len() as f64).sqrt().max(0.25) / length.sqrt();
        if !self.projections.has_inner_steps() {
            let one_deviation = (slope.len() as f64 / length).sqrt();
            let steady = (2.0 * unit).max(one_deviation / 2.0) + second_order;
            return Reach { steady: [steady; 2], chance: chance.max(unit / 2.0) };
        }
        let (mut one_factor, [mut constants, mut sizes, mut squares, mut varying]) = ([0f64; 2], [0.0; 4]);
        for (id, coupling) in couplings {
            let (node, size) = (&formula.nodes[id], unit * coupling.total.abs());
            let truncated = usize::from(coupling.total < 0.0);
            one_factor[truncated] = one_factor[truncated].max(TRUNCATIONS * size);
            one_factor[1 - truncated] = one_factor[1 - truncated].max(size);
            let own = match node.op {
                Op::Input(input) if formula.inputs[input].dtype.format() <= Some(self.case.storage) => 0.0,
                _ => self.model.format_of(formula, id).unit_roundoff(),
            };
            match node.constant() {
                Some(value) => {
                    constants += ((self.case.storage.round(value) / value - 1.0) * coupling.total).abs().min(size)
                }
                None if self.varies[id] => varying += coupling.squares * unit * unit / 3.0,
                None => (sizes, squares) = (sizes + coupling.sizes * own, squares + coupling.squares * own * own / 3.0),
            }
        }
        let others = constants + sizes.min(SCREENING_ERRORS * squares.sqrt()) + second_order;
        Reach { steady: one_factor.map(|one| one + others), chance: chance.max(varying.sqrt()) }
    }

    /// The mean projection in fresh runs, if it is plainly beyond `limit` on the side of `first`.
    fn in_fresh_runs(&self, place: Place, first: f64, (limit, chance): (f64, f64)) -> Option<f64> {
        let mut sizes = Vec::new();
        for round in 1..=NUDGES {
            // Without scalars, these are the runs that other questions have made.
            let has_scalars = self.case.trials.variable.iter().any(|&input| is_scalar(&self.trial.inputs[input]));
            let nudge = if has_scalars { Variation::NudgeTensors(round) } else { Variation::Nudge(round) };
            let recipe = Recipe { nudge: Some(nudge), ..self.trial.recipe };
            let trial = self.case.rerun(Step::Nudge, recipe).ok()?;
            let truth = self.case.budgets.truth_at(&trial, &self.projections.replay).ok()?;
            let slope = self.projections.slope(place, &trial.operands, &truth)?;
            sizes.push(first.signum() * dot(&self.projections.errors(&trial, &truth), &slope) / energy(&slope));
            let (count, mean) = (sizes.len() as f64, sizes.iter().sum::<f64>() / sizes.len() as f64);
            let spread = ((energy(&sizes) - count * mean * mean) / (count - 1.0).max(1.0)).max(0.0).sqrt();
            let error = spread.max(chance) / count.sqrt();
            if sizes.len() >= MIN_RUNS && mean > (SIGN_ERRORS * error).max(limit + MARGIN * error) {
                return Some(first.signum() * mean);
            }
            (mean + error > limit).then_some(())?;
        }
        None
    }

    /// `reach` is worked out only for a projection that is worth it, unless it is known.
    fn accuse(&self, place: Place, slope: &[f64], reach: Option<Reach>) -> Option<Bias> {
        let (length, replay) = (energy(slope), &self.projections.replay);
        let first =
            Some(dot(&self.errors, slope) / length).filter(|size| size.abs() > self.case.storage.unit_roundoff())?;
        let Reach { steady, chance } = reach.unwrap_or_else(|| self.reach(slope, self.projections.couplings(slope)));
        let limit = steady[usize::from(first > 0.0)];
        let size = match self.has_fresh_runs() {
            true if first.abs() > limit.max(2.0 * chance) => self.in_fresh_runs(place, first, (limit, chance))?,
            false if first.abs() > Self::alone(limit, chance) => first,
            _ => return None,
        };
        let weights = self.projections.in_units(slope.iter().map(|slope| slope / length));
        let whole = self.projections.whole_errors(self.trial, &self.projections.truth);
        let left: f64 = whole.iter().zip(slope).map(|(error, slope)| (error - size * slope).powi(2)).sum();
        let is_most = left <= MOST_LEFT * energy(&whole);
        Some(Bias { place, size, is_most, limit, indices: replay.indices.clone(), weights, windows: replay.windows })
    }

    fn has_fresh_runs(&self) -> bool {
        self.varies[self.projections.replay.root]
    }

    /// What one run must exceed. Its equal values round alike, which the reach does not know.
    fn alone(limit: f64, chance: f64) -> f64 {
        MARGIN * limit + SIGN_ERRORS * chance
    }
}

/// `measure` is against harmless rounding.
pub fn test_sign(case: &Case, (trial, output): (&Trial, usize), measure: &Measure) -> Option<SignTest> {
    let (formula, mut varies) = (case.formula, Vec::<bool>::new());
    for node in &formula.nodes {
        let is_variable = matches!(node.op, Op::Input(input) if case.trials.variable.contains(&input) && !is_scalar(&trial.inputs[input]));
        varies.push(is_variable || node.args.iter().any(|&arg| varies[arg]));
    }
    let projections = Projections::new(&case.budgets, (trial, output), measure, case.oracle.has_steps()).ok()?;
    let whole = Place { step: formula.outputs[output].node, within: None };
    let slope = projections.slope(whole, &trial.operands, &projections.truth).filter(|slope| energy(slope) > 0.0)?;
    case.effort.note(Step::Sign);
    if case.oracle.has_steps() && !projections.has_inner_steps() {
        case.effort.skip(Step::Sign, "only a factor on the whole result was tested, not one on an inner step");
    }
    let errors = projections.errors(trial, &projections.truth);
    let (couplings, suspects) =
        rayon::join(|| projections.couplings(&slope), || projections.suspects(&errors, MAX_SUSPECTS));
    let test = Test { case, trial, model: measure.model, projections, errors, varies };
    let reach = test.reach(&slope, couplings);
    let (limit, chance) = (reach.steady[0].max(reach.steady[1]), reach.chance);
    let least =
        if test.has_fresh_runs() { limit.max(2.0 * chance) + MARGIN * chance } else { Test::alone(limit, chance) };
    let resolution = least + (dot(&test.errors, &slope) / energy(&slope)).abs();
    let suspects = suspects.into_iter().filter(|place| *place != whole);
    let sloped = suspects
        .filter_map(|place| Some((place, test.projections.slope(place, &trial.operands, &test.projections.truth)?)));
    let mut all: Vec<(Place, Vec<f64>)> = [(whole, slope)].into_iter().chain(sloped).collect();
    // The place that explains most is tried first. The whole result is the plainest, so another must do better.
    let explained = |(place, slope): &(Place, Vec<f64>)| {
        dot(&test.errors, slope).powi(2) / energy(slope) * if *place == whole { RANK_LEAD } else { 1.0 }
    };
    all.retain(|own| explained(own).is_finite());
    all.sort_by(|a, b| explained(b).total_cmp(&explained(a)));
    let bias = all.iter().find_map(|(place, slope)| test.accuse(*place, slope, (*place == whole).then_some(reach)));
    Some(SignTest { bias, resolution })
}
