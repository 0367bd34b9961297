//! The known forms that lose digits, and whether one of them explains an error.

use super::bench::{Measure, Recipe};
use super::score::{median, z_limit};
use super::symptom::{Nudged, Symptom, cosine};
use super::variations::{Variation, variable};
use super::{Finding, Kind, Short};
use crate::arithmetic::{LONGEST_CHAIN, Model};
use crate::formula::{Formula, Map, Node, Op};
use crate::plan::{Finish, Narrowing, Order, Plan, Step, Summation};
use crate::{Format, forms};

/// A budget that an error fills less than this, as a root mean square of z, is no evidence for its form.
const USED: f64 = 0.003;

impl Symptom<'_, '_> {
    fn has(&self, test: impl Fn(&Node) -> bool) -> bool {
        self.bench.formula.ancestry(&[self.bench.formula.outputs[self.output].node]).any(|(_, node)| test(node))
    }

    fn has_long_sum(&self) -> bool {
        self.has(|node| node.is_sum() && self.bench.formula.nodes[node.args[0]].count() > LONGEST_CHAIN * node.count())
    }

    /// Rounding that no nudge changes: of constants and weights, of addends that vanish, and truncation.
    pub fn biased_rounding(&self, storage: Format) -> Option<Finding> {
        let (formula, accurate) = (self.bench.formula, self.accurate_plan());
        let found = |evidence: String| Some(Finding::new(Kind::RoundedIntermediate, evidence));
        let is_narrowed = |formula: &Formula, id: usize| match formula.nodes[id].op {
            Op::Constant(number) => number.0.fract() != 0.0 && !storage.holds(number.0),
            Op::Input(input) => formula.inputs[input].dtype.format().is_some_and(|format| format > storage),
            _ => false,
        };
        let round = |step: &mut Step| step.round = Some(storage);
        let constants =
            formula.ancestry(&[formula.outputs[self.output].node]).filter(|(id, _)| is_narrowed(formula, *id));
        for (id, value) in constants.filter_map(|(id, node)| Some((id, node.constant()?))).take(6) {
            if self.is_biased_by(&accurate.clone().with(id, round)) {
                return found(format!("rounding the constant {} to {storage} reproduces the error", Short(value, 6)));
            }
        }
        let narrowed = accurate.clone().with_each(is_narrowed, round);
        if !narrowed.steps.is_empty() && self.is_biased_by(&narrowed) {
            return found(format!("rounding constants and weights to {storage} reproduces the error"));
        }
        let plans = [
            (accurate.clone().rounding_results(storage), "every step"),
            (narrowed.rounding_results(storage), "every step and constant"),
        ];
        if let Some((_, what)) = plans.iter().find(|(plan, _)| !plan.steps.is_empty() && self.is_simulated_by(plan)) {
            return found(format!("rounding {what} to {storage} reproduces the error"));
        }
        let is_product = |formula: &Formula, id: usize| formula.nodes[id].op == Op::Contract;
        [Narrowing::Truncate(Format::Tf32), Narrowing::Round(Format::Tf32)].into_iter().find_map(|narrowing| {
            let plan = accurate.clone().with_each(is_product, |step| step.factors = Some(narrowing));
            (!plan.steps.is_empty() && self.is_simulated_by(&plan))
                .then(|| found("TF32 factors reproduce the error".into()))?
        })
    }

    /// Whether rounding every step reproduces the error. That can lean one way by more than a budget expects.
    pub fn is_eager(&self) -> bool {
        self.is_simulated_by(&self.accurate_plan().rounding_results(self.bench.storage))
    }

    /// Casts that drop bits, as a shift to bfloat16 does. A small wrong factor leans the same way, so only
    /// equal bits are evidence, unless the error `collapses` in a wider dtype.
    pub fn truncation(&self, collapses: bool) -> Option<Finding> {
        let (formula, storage) = (self.bench.formula, self.bench.storage);
        let toggled = |plan: &Plan, id| {
            let truncates = !plan.step(id).truncates;
            plan.clone().with(id, |step| *step = Step { round: truncates.then_some(storage), truncates, ..*step })
        };
        let ancestry = formula.ancestry(&[formula.outputs[self.output].node]);
        let steps: Vec<usize> = ancestry.filter(|(_, node)| node.rounds()).map(|(id, _)| id).collect();
        let mut plan = steps.iter().fold(self.accurate_plan(), |plan, &id| toggled(&plan, id));
        let mut left = self.left_by_plan(&plan);
        let affordable = (1 << 24) / self.bench.schedule(self.output).work.max(1 << 18);
        for &id in steps.iter().cycle().take(affordable.min(2 * steps.len())) {
            let other = toggled(&plan, id);
            let other_left = self.left_by_plan(&other);
            if other_left < left {
                (plan, left) = (other, other_left);
            }
        }
        let how = match self.has_bits_of(&plan) {
            true => "reproduces",
            false => (collapses && self.is_simulated_by(&plan)).then_some("fits")?,
        };
        Some(Finding::new(Kind::RoundedIntermediate, format!("rounding toward zero to {storage} {how} the error")))
    }

    /// Whether a form's budget covers the error, is much wider than the one that was broken, and is used
    /// all over: a huge budget must not swallow a bug in a few elements.
    fn fits(&self, formula: &Formula, model: Model) -> Option<Measure> {
        self.bench.note_step("forms");
        let model = any_order(model);
        let form = self.bench.measure_with(formula, self.trial, self.output, model, self.allowance).ok()?;
        let indices: Vec<usize> = self.samples.iter().map(|sample| sample.index).collect();
        let widened = self.bench.samples(formula, (self.trial, self.output), model, self.allowance, &indices).ok()?;
        let much_wider =
            widened.iter().zip(&self.samples).filter(|(form, base)| form.deviation > 1.5 * base.deviation).count();
        // Of the elements that the form would hurt as much as the suspects, a fair share must be hurt.
        let typical = (!widened.is_empty()).then(|| median(widened.iter().map(|sample| sample.deviation)))?;
        let exposed =
            form.spread.iter().filter(|sample| sample.deviation >= typical).count() as f64 / form.spread.len() as f64;
        let concentrated =
            form.score.max_z > 3.0 * z_limit(form.score.count) * form.score.rms_z() / exposed.max(1e-9).sqrt();
        (form.is_mild() && 2 * much_wider >= widened.len() && !concentrated).then_some(form)
    }

    /// A form that loses digits to cancellation. `model` is the budget that was broken.
    pub fn unstable_form(&self, model: Model) -> Option<Finding> {
        let bench = self.bench;
        let near_zero =
            [Map::Log1p, Map::Expm1, Map::Tanh].into_iter().find(|&map| self.has(|node| node.op == Op::Map(map)));
        if let Some(map) =
            near_zero.filter(|_| self.fits(bench.formula, Model { naive_near_zero: true, ..model }).is_some())
        {
            let form = match map {
                Map::Log1p => "log(1 + x) in place of log1p(x)",
                Map::Expm1 => "exp(x) - 1 in place of expm1(x)",
                _ => "tanh computed from exp",
            };
            return Some(Finding::new(Kind::UnstableForm, format!("the error fits {form}, which loses small results")));
        }
        let one_pass = forms::one_pass(bench.formula).ok()??;
        self.fits(&one_pass, model)?;
        // Its budget is wide at a large mean. Without the mean the form is harmless, and a bug is not.
        let first = variable(&bench.base.inputs, &bench.fixed).first().copied();
        let recipe = |input| Recipe { probe: Some(Variation::Shifted { input, deviations: 0 }), ..self.trial.recipe };
        if let Some(centred) = first.and_then(|input| bench.rerun(recipe(input)).ok()) {
            let measure = bench.measure_with(&one_pass, &centred, self.output, any_order(model), self.allowance);
            measure.ok().filter(Measure::is_mild)?;
        }
        let evidence =
            "the error fits a one-pass variance, E[x^2] - E[x]^2, which cancels when the mean is far from zero";
        Some(Finding::new(Kind::UnstableForm, evidence))
    }

    /// Whether the error fits wide additions in one long chain.
    pub fn long_chain(&self) -> Option<Finding> {
        let model = Model::tight(self.bench.storage);
        let evidence = format!(
            "the error fits a sum kept in one long chain of {} additions; a tree or blocks would be closer",
            model.wide
        );
        let (bench, chain) = (self.bench, self.has_long_sum().then(|| self.fits(self.bench.formula, model))??);
        // At a large mean a one-pass variance errs as much, but scales the result where a chain shifts it.
        let measure = |form| bench.measure_with(&form, self.trial, self.output, model, self.allowance).ok();
        let one_pass = forms::one_pass(bench.formula).ok()?.and_then(measure);
        let is_other = one_pass.is_some_and(|form| form.is_mild() && likeness(&form) > likeness(&chain) + 0.02);
        (!is_other).then(|| Finding::new(Kind::NarrowAccumulator, evidence))
    }

    /// The formats narrower than a right accumulator that a kernel might use.
    fn narrow_formats(&self) -> Vec<Format> {
        match self.bench.storage {
            Format::Float64 => vec![Format::Float32],
            Format::Float32 | Format::Tf32 => vec![Format::Float16, Format::BFloat16],
            storage => vec![storage],
        }
    }

    /// `is_noise` says that the error is known to be, or may be, rounding noise; if it is not, only a
    /// sum that has visibly stalled is blamed on the accumulator.
    pub fn narrow_accumulator(&self, is_noise: bool, collapses: bool) -> Option<Finding> {
        if !self.has(|node| node.is_sum()) {
            return None;
        }
        let lanes = [2, 4, 8, 16, 32].map(|count| Order::lanes(count, Finish::Sequential));
        let affordable = self.bench.schedule(self.output).work < 1 << 22;
        let orders = [Order::Sequential].into_iter().chain(lanes).filter(|_| affordable);
        let stalled = self.samples.iter().all(|sample| (1e-9..0.9).contains(&(sample.actual / sample.truth)));
        let loose = Model::loose(self.bench.storage);
        if (collapses || is_noise)
            && self.has_long_sum()
            && self.fits(self.bench.formula, Model { stalls: true, ..loose }).is_some()
        {
            let evidence = format!("a running total kept in {} has grown so large that it loses its terms", loose.wide);
            return Some(Finding::new(Kind::NarrowAccumulator, evidence));
        }
        self.narrow_formats().into_iter().find_map(|accumulator| {
            let found = |how: &str| {
                Some(Finding::new(
                    Kind::NarrowAccumulator,
                    format!("a running total kept in {accumulator} {how} the error"),
                ))
            };
            if orders
                .clone()
                .any(|order| self.is_simulated_by(&self.accurate_plan().summing(Summation { accumulator, order })))
            {
                return found("reproduces");
            }
            let model = Model { accumulator, stalls: true, ..loose };
            // Where the total's ulp dwarfs the terms, a nudge is too small to change how they round.
            let shaken_away = || self.varied(Variation::Shake) == Some(Nudged::Changes);
            let plausible =
                accumulator == self.bench.storage && (is_noise || (collapses && (stalled || shaken_away())));
            plausible.then(|| self.fits(self.bench.formula, model))?.and_then(|_| found("fits"))
        })
    }

    /// Intermediates or constants narrower than the storage format. A bug is hardly ever as small as
    /// float32's rounding, so in float64 the error need not be noise.
    pub fn narrow_intermediates(&self, is_noise: bool) -> Option<Finding> {
        let mut narrower = self.narrow_formats();
        narrower.retain(|&format| format < self.bench.storage && (is_noise || format == Format::Float32));
        let (format, fit) = narrower
            .into_iter()
            .find_map(|format| Some((format, self.fits(self.bench.formula, Model::loose(format))?)))?;
        let storage = self.bench.storage;
        let evidence = match fit.score.rms_z() {
            USED.. => format!("the error fits intermediates rounded to {format}, where {storage} is expected"),
            _ => format!("the error is no more than a step rounded to {format} gives, where {storage} is expected"),
        };
        // Any small error flips integers at random, a bug's too.
        let is_plausible = self.allowance.format.is_some() && (fit.score.rms_z() >= USED || format == Format::Float32);
        self.biased_rounding(format).or_else(|| is_plausible.then(|| Finding::new(Kind::RoundedIntermediate, evidence)))
    }

    /// An intermediate that leaves its format's range although the result is inside it.
    pub fn overflow(&self, collapses: bool) -> Option<Finding> {
        let (bench, count) = (self.bench, self.samples.len());
        let non_finite = self.samples.iter().filter(|s| s.truth.is_finite() && !s.actual.is_finite()).count();
        let zeros = self.samples.iter().filter(|sample| sample.actual == 0.0).count();
        if non_finite == 0 && 2 * zeros < count {
            return None;
        }
        // It must go away with more range or with inputs near 1; where neither can be tried, be simulated.
        let first = variable(&bench.base.inputs, &bench.fixed).first().copied();
        let recipe = |input| Recipe { probe: Some(Variation::Scaled { input, exponent: -2 }), ..Recipe::default() };
        let holds_near_one = || {
            let trial = bench.rerun(recipe(first?)).ok()?;
            Some(bench.leniently(&trial, self.output, Model::loose(bench.storage)).is_ok_and(|m| m.is_mild()))
        };
        let confirmed = match self.is_eager() {
            // Zeros may as well be unwritten, so without a simulation they need both signs.
            false if non_finite == 0 => collapses && holds_near_one() == Some(true),
            is_simulated => collapses || holds_near_one().unwrap_or(is_simulated),
        };
        let symptom = if non_finite > 0 { "NaN or infinite" } else { "zero" };
        let evidence =
            format!("elements are {symptom} where the truth is not: an intermediate leaves the range of its format");
        confirmed.then(|| Finding::new(Kind::Overflow, evidence))
    }

    /// A form such as `1 + tanh(x)`, which is right to the last wide bit of a typical result, but no finer.
    pub fn lost_small_results(&self) -> Option<Finding> {
        let (output, wide) = (&self.trial.outputs[self.output], Model::tight(self.bench.storage).wide);
        let finest = 16.0 * self.bench.tail_error(output) * wide.unit_roundoff() / self.bench.storage.unit_roundoff();
        let evidence = format!(
            "only small results are off, by under {}: as if taken from a larger {wide} number",
            Short(finest, 1)
        );
        let is_fine = self.has(Node::rounds) && self.samples.iter().all(|sample| sample.error().abs() < finest);
        is_fine.then(|| Finding::new(Kind::UnstableForm, evidence))
    }

    /// Whether the error is small beside the values, as lost digits are.
    pub fn is_small(&self, measure: &Measure) -> bool {
        let size =
            measure.spread.iter().map(|sample| sample.truth.powi(2)).filter(|square| square.is_finite()).sum::<f64>();
        measure
            .spread
            .iter()
            .chain(&self.samples)
            .all(|s| s.z == 0.0 || s.error().powi(2) < 0.25 * size / measure.spread.len() as f64)
    }
}

fn any_order(model: Model) -> Model {
    Model { thorough: true, any_order: true, ..model }
}

/// From 0 to 1, how closely the size of the errors follows a budget from element to element.
fn likeness(measure: &Measure) -> f64 {
    let pairs = measure.spread.iter().map(|s| (measure.allowance.excess(s.actual, s.truth), s.deviation));
    let (errors, deviations): (Vec<f64>, Vec<f64>) = pairs.filter(|(a, b)| (a + b).is_finite()).unzip();
    cosine(&errors, &deviations)
}
