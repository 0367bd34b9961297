//! How large the error of one output in one run is, and how it behaves in other runs. Those are made when first needed.

use std::cell::OnceCell;
use std::rc::Rc;

use crate::arithmetic::{Exact, Model, Simulated};
use crate::eval::{Evaluation, Replay};
use crate::formula::schemes::Known;
use crate::formula::{Id, Map, Node, Op};
use crate::plan::Plan;
use crate::plan::units::is_scaled_float8;
use crate::tensor::block::Span;
use crate::variations::Variation;
use crate::verdict::effort::{FEW_NUDGES, GROSS_NUDGES, LARGE, Step};
use crate::verdict::facts::bias::{Bias, SignTest, test_sign};
use crate::verdict::facts::case::Case;
use crate::verdict::facts::forms::Prediction;
use crate::verdict::facts::regions::region_of;
use crate::verdict::limits::{
    COLLAPSE, EDIT_LEAVES, FAR_WORSE, FEW_ULPS, LASTING, LOST_SHARE, MARGIN, MAX_BIAS, NOTHING_LEFT, NUDGES, PASSING,
    TAIL, USUAL_RMS, z_limit,
};
use crate::verdict::measure::{Allowance, Focus, Measure, Residual, Sample, energy, root_mean_square, steady_energy};
use crate::verdict::runs::{Recipe, Trial};
use crate::{Format, Result, Tensor};

/// How large an error is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Size {
    /// Within the tight budget.
    Tight,
    /// Within harmless rounding.
    Harmless,
    /// Within it, but more on average than kernels that round as the reference does.
    Full,
    /// Beyond it, by no more than another right form may be.
    Marginal,
    Beyond,
}

pub struct Evidence<'a> {
    pub case: &'a Case<'a>,
    pub trial: Rc<Trial>,
    pub output: usize,
    /// The case's, or for a wider run the wide format.
    pub storage: Format,
    pub size: Size,
    pub tight: Measure,
    /// Against harmless rounding, unless the tight budget holds.
    pub harmless: Option<Measure>,
    focus: OnceCell<Option<(Replay<'a>, Residual)>>,
    persistence: OnceCell<Option<Persistence>>,
    wider: OnceCell<Wider>,
    sign: OnceCell<Option<SignTest>>,
    /// Where `simulations` keeps its best form.
    pub simulation: OnceCell<Option<Prediction>>,
}

/// What becomes of an error when the inputs are nudged.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Persistence {
    /// With its largest mean over the runs, in deviations of harmless rounding.
    Stays(f64),
    /// It is as large and different, as rounding error is.
    Changes,
    /// The error disappears on the nudged inputs.
    Vanishes,
}

impl Persistence {
    pub fn is_beyond_bias(self) -> bool {
        matches!(self, Self::Stays(size) if size > MAX_BIAS)
    }
}

/// What a run in the next wider dtype showed.
pub enum Wider {
    /// With the reason.
    NotRun(String),
    /// It is far worse, as when a kernel reads any bytes as its own dtype.
    Garbage,
    /// Its output still has only values of the narrow format, and is still off.
    Pinned,
    /// It is within the tight budget.
    Collapses(Rc<Trial>),
    /// It is not, but the error is far smaller.
    Shrinks(Rc<Trial>, Box<Measure>),
    Stays(Rc<Trial>, Box<Measure>),
}

/// What is forgiven beside harmless rounding, for an output whose typical value is `scale`.
pub fn harmless_allowance(trial: &Trial, output: usize, storage: Format, scale: f64) -> Allowance {
    // In another order, steps may pass through the subnormals where the formula's do not. On generated inputs, ignore
    // any error far below the output's typical size.
    let largest = if trial.recipe.is_probe() { f64::INFINITY } else { storage.smallest_normal() };
    let floor = TAIL * (storage.unit_roundoff() * scale).min(largest);
    let own = Allowance::of(&trial.outputs[output]);
    Allowance { floor: if own.format.is_some() { floor * floor } else { 0.0 }, ..own }
}

pub fn holds_all(format: Format, tensor: &Tensor) -> bool {
    !tensor.any(|value| !format.holds(value))
}

impl<'a> Evidence<'a> {
    /// With `exact_codes`, rounding may flip no code of a quantiser.
    pub fn new(case: &'a Case<'a>, trial: Rc<Trial>, output: usize, exact_codes: bool) -> Result<Self> {
        let storage = if trial.recipe.wider { case.storage.max(Format::Float32) } else { case.storage };
        let (place, model) = ((&*trial, output), Model::tight(storage));
        let whole = || case.budgets.measure(place, model, Allowance::of(&trial.outputs[output]));
        let tight = case.budgets.plainly_outside(place, model, 0).map_or_else(whole, Ok)?;
        let mut evidence = Self {
            case,
            trial,
            output,
            storage,
            size: Size::Tight,
            tight,
            harmless: None,
            focus: OnceCell::new(),
            persistence: OnceCell::new(),
            wider: OnceCell::new(),
            simulation: OnceCell::new(),
            sign: OnceCell::new(),
        };
        if !evidence.tight.holds() {
            let (size, harmless) = evidence.against_harmless_rounding(exact_codes)?;
            (evidence.size, evidence.harmless) = (size, Some(harmless));
        }
        Ok(evidence)
    }

    fn against_harmless_rounding(&mut self, exact_codes: bool) -> Result<(Size, Measure)> {
        let (budgets, scale, trial) = (&self.case.budgets, self.tight.power.scale, self.trial.clone());
        let (place, tight) = ((&*trial, self.output), (self.tight.model, self.tight.allowance));
        let mut allowance = harmless_allowance(&self.trial, self.output, self.storage, scale);
        // An upstream of ones has no rounding of its own, which would stand for that of what it multiplies.
        // An exact run's rounded constants leave as much where another form cancels.
        if self.case.formula.is_gradient_under_ones(self.output) || self.case.known == Known::NoRounding {
            allowance.floor = allowance.floor.max((self.storage.unit_roundoff() * scale).powi(2));
        }
        let whole_tight = || budgets.measure(place, tight.0, tight.1);
        // What only moves data has no cause to round it.
        if !self.has(|node| node.rounds() || node.op == Op::Map(Map::Uncertain)) {
            self.tight = whole_tight()?;
            return Ok((Size::Beyond, whole_tight()?));
        }
        let harmless =
            budgets.measure(self.place(), Model { exact_codes, ..self.case.harmless(self.storage) }, allowance)?;
        if self.tight.score.is_partial {
            // This measure has seen every element, and tells where else to look.
            let more =
                (harmless.score.not_finite == 0).then(|| budgets.plainly_outside(place, tight.0, harmless.score.worst));
            self.tight = more.flatten().map_or_else(whole_tight, Ok)?;
            self.tight.score.error_squares = harmless.score.error_squares;
            if self.tight.score.is_partial {
                self.tight.power.scale = harmless.power.scale;
            }
        }
        // Rounding that can give any value, NaN included, is not harmless.
        let is_lost = |s: &Sample| !s.actual.is_finite() && allowance.excess(s.actual, s.truth) > s.truth.abs();
        if harmless.score.lost == 0 && self.tight.offenders.iter().any(is_lost) {
            return Ok((Size::Beyond, whole_tight()?));
        }
        let cancels = || {
            let Some(wider) = self.when_cancelling(&harmless) else { return false };
            let largest = MARGIN * z_limit(harmless.score.count);
            let stays_far = |s: &Sample| wider.z(s.actual, s.truth, s.deviation * s.deviation) > largest;
            !harmless.offenders.iter().any(stays_far)
                && budgets.measure_once(None, self.place(), (harmless.model, wider)).is_ok_and(|m| m.nearly_holds())
        };
        let size = match harmless.holds() {
            true if harmless.averages_under(USUAL_RMS) => Size::Harmless,
            true => Size::Full,
            false if harmless.nearly_holds() || cancels() => Size::Marginal,
            false => Size::Beyond,
        };
        Ok((size, harmless))
    }

    /// Another form may err by a rounding of the output's typical value where the reference does not: at a true
    /// zero, in a running sum taken as the difference of two longer ones, and in a convolution by a wide transform.
    fn when_cancelling(&self, harmless: &Measure) -> Option<Allowance> {
        let rounding = |format: Format| (format.unit_roundoff() * self.tight.power.scale).powi(2);
        let everywhere = match () {
            _ if self.has(|node| node.is_sum() && matches!(node.op, Op::Scan { .. })) => rounding(self.storage),
            _ if self.has(|node| node.op == Op::Contract) => rounding(harmless.model.wide),
            _ => 0.0,
        };
        let Allowance { format, floor, .. } = harmless.allowance;
        (everywhere > 0.0 || harmless.offenders.iter().any(|sample| sample.truth == 0.0)).then(|| Allowance {
            format,
            floor: floor.max(everywhere),
            at_zero: rounding(self.storage),
        })
    }

    pub fn place(&self) -> (&Trial, usize) {
        (&self.trial, self.output)
    }

    pub fn nodes(&self) -> impl Iterator<Item = (Id, &'a Node)> + use<'a> {
        self.case.formula.ancestry(&[self.case.formula.outputs[self.output].node])
    }

    pub fn has(&self, test: impl Fn(&Node) -> bool) -> bool {
        self.nodes().any(|(_, node)| test(node))
    }

    pub fn has_narrow_output(&self) -> bool {
        self.trial.outputs[self.output].dtype().format().is_some_and(Format::is_narrow)
    }

    /// Whether the error is about as large as the output itself.
    pub fn is_gross(&self) -> bool {
        let score = &self.tight.score;
        self.size == Size::Beyond && score.lost == 0 && score.rms_error() > LOST_SHARE * self.tight.power.scale
    }

    /// Whether a 16-bit output is off by no more than two further roundings of it could be, as when it is stored, read
    /// again and scaled.
    pub fn is_off_by_few_ulps(&self) -> bool {
        let broken = self.broken();
        let format = broken.allowance.format.filter(|format| format.bits() == 16 && self.size >= Size::Marginal);
        let is_near = |format: Format, sample: &Sample| sample.error().abs() <= FEW_ULPS * format.ulp(sample.truth);
        format.is_some_and(|format| broken.suspects().iter().chain(&broken.offenders).all(|own| is_near(format, own)))
    }

    /// The widest budget that the error breaks.
    pub fn broken(&self) -> &Measure {
        self.harmless.as_ref().filter(|_| self.size >= Size::Marginal).unwrap_or(&self.tight)
    }

    /// The elements that hypotheses are tried on, and how to evaluate them.
    pub fn focus(&self) -> Option<(&Replay<'a>, &Residual)> {
        let choose = || {
            let (formula, broken) = (self.case.formula, self.broken());
            let harmless = self.harmless.as_ref().unwrap_or(&self.tight);
            let Focus { indices, suspects, windows } =
                Focus::of(broken, harmless.score.worst, (&self.case.budgets, self.output), self.case.work(self.output));
            let [tight, loose] = [&self.tight, harmless]
                .map(|m| self.case.budgets.samples(None, self.place(), (m.model, m.allowance), &indices));
            let residual = Residual::new(&tight.ok()?, &loose.ok()?, suspects, self.tight.allowance);
            Some((Replay::new(formula, self.output, indices, windows), residual))
        };
        let is_a_choice = self.case.formula.outputs[self.output].choice.is_some();
        let focus = self.focus.get_or_init(|| if is_a_choice { None } else { choose() });
        focus.as_ref().map(|(replay, residual)| (replay, residual))
    }

    /// The same elements in a run on nudged inputs.
    pub fn nudged(&self, nudge: Variation) -> Option<(Rc<Trial>, Residual)> {
        let (replay, residual) = self.focus().filter(|_| !self.case.trials.variable.is_empty())?;
        let trial = self.case.rerun(Step::Nudge, Recipe { nudge: Some(nudge), ..self.trial.recipe }).ok()?;
        let actual = replay.indices.iter().map(|&index| trial.outputs[self.output].get(index));
        let moved = residual.moved(actual, &self.case.budgets.truth_at(&trial, replay).ok()?);
        Some((trial, moved))
    }

    /// What becomes of the distance from the truth, or from a plan. None if nudges cannot tell.
    pub fn follow(&self, nudge: fn(u64) -> Variation, plan: Option<&Plan>) -> Option<Persistence> {
        let (replay, residual) = self.focus()?;
        let errors_in = |trial: &Trial, residual: &Residual| match plan {
            Some(plan) => Some(residual.errors(&replay.values(Simulated(plan), &trial.operands).ok()?)),
            None => Some(residual.errors(&residual.truth())),
        };
        let mut sums = errors_in(&self.trial, residual)?;
        let (first, mut later) = (energy(&sums), 0.0);
        let rounds = match self.case.work(self.output) > 4 * LARGE {
            true if self.is_gross() => GROSS_NUDGES,
            true => FEW_NUDGES,
            false => NUDGES,
        };
        for round in 1..=rounds {
            let (trial, moved) = self.nudged(nudge(round))?;
            // Where the truth stays as it was, as behind a ReLU's mask, so does every rounding.
            let unmoved = moved.suspects().iter().zip(residual.suspects()).filter(|(a, b)| a.truth == b.truth).count();
            if self.size < Size::Marginal && 2 * unmoved > residual.suspects {
                return None;
            }
            let errors = errors_in(&trial, &moved)?;
            later += energy(&errors);
            sums.iter_mut().zip(errors).for_each(|(sum, error)| *sum += error);
            let shared = energy(&sums) / (round + 1) as f64 / (first + later);
            if shared.is_nan() || shared < if round < rounds { PASSING } else { LASTING } {
                let vanishes = later < 10.0 * NOTHING_LEFT * first * round as f64;
                return Some(if vanishes { Persistence::Vanishes } else { Persistence::Changes });
            }
        }
        Some(Persistence::Stays(sums.iter().fold(0.0, |largest, sum| sum.abs().max(largest)) / (rounds + 1) as f64))
    }

    pub fn persistence(&self) -> Option<Persistence> {
        *self.persistence.get_or_init(|| self.follow(Variation::Nudge, None))
    }

    pub fn wider(&self) -> &Wider {
        self.wider.get_or_init(|| self.run_wider().unwrap_or_else(|cause| Wider::NotRun(cause.to_string())))
    }

    fn run_wider(&self) -> Result<Wider> {
        crate::ensure!(!self.trial.recipe.wider, "its inputs have no wider dtype");
        let trial = self.case.rerun(Step::Wider, Recipe { wider: true, ..self.trial.recipe })?;
        let output = &trial.outputs[self.output];
        let is_pinned = output.dtype().is_float() && !self.has_narrow_output() && holds_all(self.storage, output);
        let format = output.dtype().format().map(|own| if is_pinned { own.min(self.storage) } else { own });
        let allowance = Allowance { format, ..Allowance::of(output) };
        let wide = self.case.budgets.measure((&trial, self.output), Model::tight(self.storage), allowance)?;
        let (before, after) = (&self.tight.score, &wide.score);
        let harmless = self.harmless.iter().flat_map(|measure| &measure.spread).map(|sample| sample.deviation);
        let expected = before.rms_error().max(root_mean_square(harmless.filter(|deviation| deviation.is_finite())));
        Ok(match () {
            _ if wide.holds() => Wider::Collapses(trial),
            _ if after.lost > before.lost || (before.lost == 0 && after.rms_error() > FAR_WORSE * expected) => {
                Wider::Garbage
            }
            _ if after.lost == 0 && COLLAPSE * after.rms_error() < before.rms_error() => {
                Wider::Shrinks(trial, wide.into())
            }
            _ if is_pinned => Wider::Pinned,
            _ => Wider::Stays(trial, wide.into()),
        })
    }

    /// Whether the error goes away in a wider dtype. None if no wider run can tell.
    pub fn collapses(&self) -> Option<bool> {
        match self.wider() {
            Wider::Collapses(_) | Wider::Shrinks(..) => Some(true),
            Wider::Stays(..) => Some(false),
            Wider::NotRun(_) | Wider::Garbage | Wider::Pinned => None,
        }
    }

    /// Whether the error is as far outside the wider dtype's own budget. An unstable form is unstable in every
    /// format, while a bug in one dtype's code leaves the wider run clean.
    fn is_unstable_when_wider(&self) -> bool {
        let (Wider::Collapses(trial) | Wider::Shrinks(trial, _)) = self.wider() else { return false };
        let wider = if self.storage < Format::Float32 { Format::Float32 } else { Format::Float64 };
        let output = &trial.outputs[self.output];
        self.case.oracle.has_steps()
            && !holds_all(self.storage, output)
            && self
                .case
                .budgets
                .measure((trial, self.output), Model::tight(wider), Allowance::of(output))
                .is_ok_and(|m| !m.holds())
    }

    /// Whether the wrong elements lie in one region, and not by chance.
    pub fn has_pattern(&self) -> bool {
        let shape = self.case.formula.output_shape(self.output);
        region_of(self.broken(), shape).is_some() && self.persistence() != Some(Persistence::Changes)
    }

    /// Whether the error stays under nudges, larger than a rounding that stays.
    pub fn lasts(&self) -> bool {
        self.persistence().is_some_and(Persistence::is_beyond_bias)
    }

    /// Whether the error behaves like rounding in other runs. None if no run can tell.
    pub fn is_noise(&self) -> Option<bool> {
        self.persistence().map(|persistence| !persistence.is_beyond_bias()).or_else(|| self.collapses())
    }

    /// The share of the error's energy that is the same in all nudged runs. None if there are none.
    pub fn steady_share(&self) -> Option<f64> {
        let errors = |round| self.nudged(Variation::Nudge(round)).map(|(_, moved)| moved.errors(&moved.truth()));
        let runs: Vec<Vec<f64>> = (1..=FEW_NUDGES).map(errors).collect::<Option<_>>()?;
        let (steady, chance) = steady_energy(&runs);
        Some((steady - MARGIN * chance) * runs.len() as f64 / runs.iter().map(|errors| energy(errors)).sum::<f64>())
    }

    /// None for an error that is within the tight budget or gross, and where rounding is too fine or too coarse to hide
    /// a bug by size.
    pub fn sign(&self) -> Option<&SignTest> {
        let measure = self.harmless.as_ref().filter(|measure| measure.model.loose && self.storage < Format::Float32)?;
        let applies = measure.allowance.format.is_some_and(|format| !format.is_narrow())
            && !self.case.formula.is_gradient_under_ones(self.output)
            && !self.is_gross();
        self.sign.get_or_init(|| applies.then(|| test_sign(self.case, self.place(), measure))?).as_ref()
    }

    pub fn bias(&self) -> Option<&Bias> {
        self.sign()?.bias.as_ref()
    }

    /// The formats that a kernel might round to.
    pub fn narrow_formats(&self) -> Vec<Format> {
        match self.case.storage {
            _ if self.case.known == Known::NoRounding => Vec::new(),
            Format::Float64 => vec![Format::Float32],
            Format::Float32 | Format::Tf32 => vec![Format::Float16, Format::BFloat16],
            storage => vec![storage],
        }
    }

    pub fn has_float8_product(&self) -> bool {
        self.has(|node| {
            node.op == Op::Contract && node.args.iter().all(|&arg| is_scaled_float8(self.case.formula, arg))
        })
    }

    /// Whether finite inputs give an infinite exponential on the way to the output.
    fn truth_overflows(&self) -> bool {
        let (formula, operands) = (self.case.formula, &self.trial.operands);
        let root = formula.behind_views(formula.outputs[self.output].node);
        let grows = |node: &Node| matches!(node.op, Op::Map(Map::Exp | Map::Exp2 | Map::Expm1 | Map::Sinh | Map::Cosh));
        let steps: Vec<Id> = self.nodes().filter(|(id, node)| *id != root && grows(node)).map(|(id, _)| id).collect();
        let note = |seen: &mut bool, _, span: Span| *seen |= span.values().iter().any(|value| value.is_infinite());
        let overflows = |exact: Evaluation<Exact>| {
            steps.iter().any(|&id| exact.stream((id, 0..formula.nodes[id].count()), note).contains(&true))
        };
        Evaluation::new(formula, operands, Exact, &steps).is_ok_and(overflows)
            && !operands.iter().any(|operand| operand.any(|value| value == f64::INFINITY))
    }

    pub fn has_truth(&self) -> bool {
        let is_lost = |sample: &Sample| sample.actual.is_finite() && !sample.truth.is_finite();
        self.size == Size::Tight || !self.broken().offenders.iter().any(is_lost) || !self.truth_overflows()
    }

    /// Whether it is rounding error of a form that is not known.
    pub fn is_lost_digits(&self) -> bool {
        let is_small = || {
            let (broken, largest) = (self.broken(), LOST_SHARE * self.tight.power.scale);
            broken.allowance.format.is_some() && broken.offenders.iter().all(|sample| sample.error().abs() < largest)
        };
        let repeats = || {
            let again = self.case.rerun(Step::Repeat, Recipe { again: 1, ..self.trial.recipe });
            let (replay, residual) = self.focus()?;
            let values: Vec<f64> = replay
                .indices
                .iter()
                .map(|&index| Some(again.as_ref().ok()?.outputs[self.output].get(index)))
                .collect::<Option<_>>()?;
            Some(residual.left_by(&values) < EDIT_LEAVES)
        };
        let changes = self.persistence() == Some(Persistence::Changes);
        !self.has_pattern()
            && (self.is_unstable_when_wider()
                || (changes && (self.collapses() == Some(true) || is_small()) && repeats() == Some(true)))
    }
}
