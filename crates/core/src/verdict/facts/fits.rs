//! Forms that cannot be simulated exactly. Each counts if its budget fits the error's size, and if what it
//! predicts of the other runs comes true.

use crate::arithmetic::{Detail, MAX_CHAIN_LENGTH, Model};
use crate::formula::{Formula, Map, Node, Op, forms};
use crate::variations::Variation;
use crate::verdict::effort::Step;
use crate::verdict::facts::evidence::{Evidence, Persistence, Size, holds_all};
use crate::verdict::facts::forms::{Form, Prediction};
use crate::verdict::limits::{
    LOST_ROUNDINGS, MARGIN, MIN_FILL, MIN_REPRODUCED, MIN_TF32_FILL, STALLED, WIDER_BUDGET, z_limit,
};
use crate::verdict::measure::{Measure, Sample, median};
use crate::verdict::runs::{Recipe, Trial};
use crate::{DType, Format};

type Fit = fn(&Evidence) -> Option<Prediction>;

/// In order of rank, each with the smallest error that it is tried for.
const FITS: [(Size, Fit); 11] = [
    (Size::Harmless, matrix_unit),
    (Size::Marginal, narrow_result),
    (Size::Marginal, tf32),
    (Size::Marginal, unpromoted),
    (Size::Harmless, long_chain),
    (Size::Harmless, naive_near_zero),
    (Size::Harmless, one_pass),
    (Size::Marginal, stall),
    (Size::Beyond, narrow_accumulator),
    (Size::Beyond, narrow_steps),
    (Size::Marginal, lost_small_results),
];

pub fn first_fit(evidence: &Evidence) -> Option<Prediction> {
    let found = FITS.iter().filter(|(least, _)| evidence.size >= *least).find_map(|(_, fit)| fit(evidence))?;
    // Lost digits keep to no region, unless a wider run shows that they are lost digits.
    (evidence.size < Size::Marginal || evidence.collapses() == Some(true) || !evidence.has_pattern()).then_some(found)
}

/// A form's budget, with signed samples and sums in any order. None if the error is plainly beyond it.
fn measure_form(evidence: &Evidence, trial: &Trial, form: Option<&Formula>, model: Model) -> Option<Measure> {
    let (case, broken) = (evidence.case, evidence.broken());
    let detail = if broken.model.detail == Detail::Realistic { Detail::Realistic } else { Detail::Thorough };
    let model = case.budgets.in_detail((trial, evidence.output), Model { any_order: true, ..model }, detail);
    case.effort.note(Step::Forms);
    if std::ptr::eq(trial, &*evidence.trial) && case.budgets.stays_outside(form, evidence.place(), model, broken) {
        return None;
    }
    case.budgets.measure_once(form, (trial, evidence.output), (model, broken.allowance)).ok()
}

/// The form's budget, if it covers the error, is much wider than the one that was broken, and is used all
/// over: a huge budget must not swallow a bug in a few elements.
fn fits(evidence: &Evidence, form: Option<&Formula>, model: Model) -> Option<Measure> {
    let fit = measure_form(evidence, &evidence.trial, form, model).filter(Measure::nearly_holds)?;
    let suspects = evidence.broken().suspects();
    let indices: Vec<usize> = suspects.iter().map(|sample| sample.index).collect();
    let widened = evidence.case.budgets.samples(form, evidence.place(), (fit.model, fit.allowance), &indices).ok()?;
    let much_wider =
        widened.iter().zip(suspects).filter(|(form, base)| form.deviation > WIDER_BUDGET * base.deviation).count();
    // Of the elements that the form would hurt as much as the suspects, a fair share must be hurt.
    let typical = median(widened.iter().map(|sample| sample.deviation));
    let exposed =
        fit.spread.iter().filter(|sample| sample.deviation >= typical).count() as f64 / fit.spread.len() as f64;
    let is_concentrated = fit.score.max_z * exposed.sqrt() > MARGIN * z_limit(fit.score.count) * fit.score.rms_z();
    (2 * much_wider >= widened.len().max(1) && !is_concentrated).then_some(fit)
}

/// Whether a rerun on other inputs is within a budget.
pub fn holds_with(
    evidence: &Evidence,
    probe: impl Fn(usize) -> Variation,
    holds: impl Fn(&Trial) -> bool,
) -> Option<bool> {
    let probe = Some(probe(*evidence.case.trials.variable.first()?));
    let trial = evidence.case.rerun(Step::Probe, Recipe { probe, ..evidence.trial.recipe }).ok()?;
    Some(holds(&trial))
}

fn has_long_sum(evidence: &Evidence) -> bool {
    let formula = evidence.case.formula;
    evidence.has(|node| node.is_sum() && formula.nodes[node.args[0]].count() > MAX_CHAIN_LENGTH * node.count())
}

/// A form of wide arithmetic errs just as much when 16-bit inputs are widened.
fn is_wide_arithmetic(evidence: &Evidence) -> bool {
    evidence.storage >= Format::Float32 || evidence.collapses() != Some(true)
}

/// A wide output that holds only narrow values.
fn narrow_result(evidence: &Evidence) -> Option<Prediction> {
    let (output, offenders) = (&evidence.trial.outputs[evidence.output], &evidence.broken().offenders);
    let is_narrow = |format: &Format| {
        let telling = offenders.iter().filter(|sample| sample.actual != 0.0 && !format.holds(sample.truth)).count();
        output.dtype().format() > Some(*format) && telling >= MIN_REPRODUCED && holds_all(*format, output)
    };
    let format = evidence.narrow_formats().into_iter().rev().find(is_narrow).filter(|_| !evidence.lasts())?;
    fits(evidence, None, Model::everywhere(format)).map(|_| Prediction::fitting(Form::NarrowResult(format)))
}

/// A difference of large numbers has few digits too. This is the form that cancels, if it fits a result that looks
/// narrow and is further off than rounding that result would take it.
pub fn cancellation_behind(evidence: &Evidence, prediction: &Prediction) -> Option<Prediction> {
    let Form::NarrowResult(format) = prediction.form else { return None };
    let is_far = |sample: &Sample| sample.error().abs() > format.ulp(sample.truth.abs());
    evidence.broken().offenders.iter().any(is_far).then(|| one_pass(evidence))?
}

/// Whether a matrix product has float32 factors. That with the twiddles of a Fourier transform is none.
pub fn has_float32_product(evidence: &Evidence) -> bool {
    let formula = evidence.case.formula;
    let is_float32_input = |op: &Op| matches!(*op, Op::Input(at) if formula.inputs[at].dtype == DType::Float32);
    evidence.nodes().filter(|(_, node)| node.op == Op::Contract).any(|(_, node)| {
        let mut factors = node.args.iter().take(2).map(|&arg| &formula.nodes[formula.behind_views(arg)].op);
        match evidence.storage {
            Format::Float32 | Format::Tf32 => factors.all(|op| *op != Op::Map(Map::Settled)),
            Format::Float16 | Format::BFloat16 => factors.all(is_float32_input),
            _ => false,
        }
    })
}

/// TF32's budget, if the case may use TF32 and the error is within it.
pub fn within_tf32(evidence: &Evidence) -> Option<Measure> {
    let may_use = !evidence.case.is_named && !evidence.case.lacks_tf32 && has_float32_product(evidence);
    let (model, allowance) = (Model { tf32: true, ..Model::harmless(Format::Float32) }, evidence.broken().allowance);
    may_use
        .then(|| evidence.case.budgets.measure(evidence.place(), model, allowance).ok())?
        .filter(Measure::nearly_holds)
}

fn tf32(evidence: &Evidence) -> Option<Prediction> {
    let licence = (evidence.is_noise() != Some(false)).then(|| within_tf32(evidence))?;
    let licence = licence.filter(|fit| fit.holds() && fit.score.rms_z() >= MIN_TF32_FILL)?;
    Some(Prediction { form: Form::Tf32, left: None, licence: Some(licence) })
}

/// From 0 to 1, how closely the size of the errors follows a budget from element to element.
fn likeness(measure: &Measure) -> f64 {
    let pairs = measure.spread.iter().map(|s| (measure.allowance.excess(s.actual, s.truth), s.deviation));
    let [both, errors, deviations] = pairs
        .filter(|(a, b)| (a + b).is_finite())
        .fold([0.0; 3], |s, (a, b)| [s[0] + a * b, s[1] + a * a, s[2] + b * b]);
    both / (errors * deviations).sqrt().max(f64::MIN_POSITIVE)
}

fn long_chain(evidence: &Evidence) -> Option<Prediction> {
    let model = Model::tight(evidence.storage);
    let is_possible = evidence.size < Size::Marginal && has_long_sum(evidence) && is_wide_arithmetic(evidence);
    let chain = is_possible.then(|| fits(evidence, None, model))??;
    // At a large mean a one-pass variance errs as much, but scales the result where a chain shifts it.
    let budget = (model, evidence.tight.allowance);
    let against = |form: Formula| evidence.case.budgets.measure_once(Some(&form), evidence.place(), budget).ok();
    let rival = forms::one_pass(evidence.case.formula).ok()?.and_then(against);
    let is_other = rival.is_some_and(|rival| rival.nearly_holds() && likeness(&rival) > likeness(&chain) + 0.02);
    (!is_other).then(|| Prediction::fitting(Form::LongChain(model.wide)))
}

/// The budgets that an unstable form is tried in: wide arithmetic, and where that is not enough, narrow.
fn arithmetics(evidence: &Evidence) -> impl Iterator<Item = Model> {
    let wide = (evidence.size < Size::Marginal && is_wide_arithmetic(evidence)).then(|| Model::tight(evidence.storage));
    let is_suspect = evidence.size >= Size::Marginal || (evidence.lasts() && evidence.collapses() == Some(true));
    wide.into_iter().chain(is_suspect.then(|| evidence.case.harmless(evidence.storage)))
}

fn naive_near_zero(evidence: &Evidence) -> Option<Prediction> {
    let map =
        [Map::Log1p, Map::Expm1, Map::Tanh].into_iter().find(|&map| evidence.has(|node| node.op == Op::Map(map)))?;
    arithmetics(evidence).find_map(|model| fits(evidence, None, Model { naive_near_zero: true, ..model }))?;
    Some(Prediction::fitting(Form::NaiveNearZero(map)))
}

fn one_pass(evidence: &Evidence) -> Option<Prediction> {
    let form = forms::one_pass(evidence.case.formula).ok()??;
    let model = arithmetics(evidence).find(|&model| fits(evidence, Some(&form), model).is_some())?;
    // Its budget is wide at a large mean. Without the mean the form is harmless, and a bug is not.
    let holds = |trial: &Trial| measure_form(evidence, trial, Some(&form), model).is_some_and(|fit| fit.nearly_holds());
    let centred = holds_with(evidence, |input| Variation::Shifted { input, deviations: 0 }, holds);
    (centred != Some(false)).then(|| Prediction::fitting(Form::OnePass))
}

/// Whether the other runs agree that a running total lost the digits.
fn behaves_like_an_accumulator(evidence: &Evidence) -> bool {
    let has_stalled =
        || evidence.broken().suspects().iter().all(|s| (f64::MIN_POSITIVE..STALLED).contains(&(s.actual / s.truth)));
    // Where the total's ulp dwarfs the terms, a nudge is too small to change how they round.
    let changes_under_large_nudge = || evidence.follow(Variation::LargeNudge, None) == Some(Persistence::Changes);
    match (evidence.collapses(), evidence.persistence()) {
        (Some(false), _) => false,
        (_, None | Some(Persistence::Changes)) => true,
        (collapses, _) => collapses == Some(true) && (has_stalled() || changes_under_large_nudge()),
    }
}

pub fn stall(evidence: &Evidence) -> Option<Prediction> {
    let model = Model { stalls: true, ..evidence.case.harmless(evidence.storage) };
    let is_possible = has_long_sum(evidence) && (evidence.collapses() == Some(true) || !evidence.lasts());
    is_possible.then(|| fits(evidence, None, model))?.map(|_| Prediction::fitting(Form::Stall(model.wide)))
}

/// Wide arithmetic, but for what a matrix unit cuts off. That is a bias, so it may last and look like a factor.
pub fn matrix_unit(evidence: &Evidence) -> Option<Prediction> {
    let has_unit = evidence.storage < Format::Float32 || evidence.has_float8_product();
    let is_possible = has_unit && evidence.size <= Size::Full && evidence.has(|node| node.op == Op::Contract);
    let model = Model { any_unit: true, ..Model::tight(evidence.storage) };
    // A 16-bit unit gets far outside the tight budget only by its bias.
    let is_too_far = || {
        evidence.case.budgets.is_hopeless(&evidence.tight, evidence.output)
            && !evidence.has_float8_product()
            && !evidence.lasts()
    };
    let fit = (is_possible && !is_too_far()).then(|| measure_form(evidence, &evidence.trial, None, model))??;
    fit.holds().then(|| Prediction::fitting(Form::MatrixUnit))
}

fn unpromoted(evidence: &Evidence) -> Option<Prediction> {
    let model = Model { stalls: true, ..evidence.case.harmless(evidence.storage) };
    let is_possible = evidence.has_float8_product() && !evidence.lasts();
    is_possible.then(|| fits(evidence, None, model))?.map(|_| Prediction::fitting(Form::Unpromoted))
}

fn narrow_accumulator(evidence: &Evidence) -> Option<Prediction> {
    let (accumulator, harmless) = (evidence.storage, evidence.case.harmless(evidence.storage));
    let is_possible =
        accumulator < Format::Float32 && evidence.has(Node::is_sum) && behaves_like_an_accumulator(evidence);
    let fit = is_possible.then(|| fits(evidence, None, Model { accumulator, stalls: true, ..harmless }))??;
    // A budget that anything would fit is no evidence.
    (fit.has_power() || evidence.collapses() == Some(true)).then(|| Prediction::fitting(Form::Accumulator(accumulator)))
}

/// Steps rounded more narrowly than the reference has them. Any small error flips integers at random, a bug's too.
fn narrow_steps(evidence: &Evidence) -> Option<Prediction> {
    // A bug is hardly ever as small as float32's rounding, so in float64 the error may last.
    let is_possible = |format: Format| format == Format::Float32 || evidence.is_noise() == Some(true);
    let is_filled = |format: Format, fit: Measure| format == Format::Float32 || fit.score.rms_z() >= MIN_FILL;
    let formats = evidence.narrow_formats().into_iter().filter(|_| evidence.tight.allowance.format.is_some());
    let mut fitting = formats
        .filter(|&f| is_possible(f) && fits(evidence, None, Model::everywhere(f)).is_some_and(|fit| is_filled(f, fit)));
    fitting.next().map(|format| Prediction::fitting(Form::NarrowSteps(format)))
}

/// A form such as `1 + tanh(x)`, which is right to the last wide bit of a typical result, but no finer.
pub fn lost_small_results(evidence: &Evidence) -> Option<Prediction> {
    let wide = evidence.tight.model.wide;
    let finest = LOST_ROUNDINGS * wide.unit_roundoff() * evidence.tight.power.scale;
    let is_fine = |sample: &Sample| sample.error().abs() < finest;
    let is_lost = evidence.has(Node::rounds) && evidence.broken().suspects().iter().all(is_fine);
    (is_lost && (evidence.size == Size::Beyond || evidence.lasts()))
        .then(|| Prediction::fitting(Form::LostSmallResults(finest, wide)))
}
