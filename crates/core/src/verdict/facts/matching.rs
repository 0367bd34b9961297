//! Finds the edit that reproduces a kernel, and says whether rounding could have done the same.

use std::f64::consts::LOG2_E;

use crate::Format;
use crate::edits::catalogue::{Edit, edits_with_numbers, plain_edits};
use crate::eval::{Replay, Unedited};
use crate::formula::{Curve, Map, Op};
use crate::variations::Variation;
use crate::verdict::effort::Step;
use crate::verdict::facts::evidence::{Evidence, Size, holds_all};
use crate::verdict::facts::forms::Form;
use crate::verdict::facts::prediction::overflow;
use crate::verdict::facts::simulations::best_simulation;
use crate::verdict::facts::{fits, fitting};
use crate::verdict::limits::{
    CAP, EDIT_LEAD, EDIT_LEAVES, FORM_LEAVES, MARGIN, MAX_RMS, MIN_AVERAGED, MIN_REPRODUCED, NAMED_LEAVES, NAMED_SHARE,
    NOTHING_LEFT, RANK_LEAD, SAME_ROUNDING, SCREENING_ERRORS, z_limit,
};
use crate::verdict::measure::{Point, Residual, energy, root_mean_square};
use crate::verdict::runs::Recipe;

/// An edit that reproduces a kernel.
pub struct Match {
    pub edit: Edit,
    pub is_fitted: bool,
    /// The share of the error's energy that it leaves.
    left: f64,
    /// The share of elements that then have the bits of a sound kernel.
    matched: f64,
    /// Of the run in which it was found.
    storage: Format,
}

/// Whether an edit could be told from rounding here. The last bits of a wide output hold too many small
/// biases, but under a 16-bit rounding the very bits can show a bug.
pub fn may_accuse(evidence: &Evidence) -> bool {
    let is_coarse = evidence.storage < Format::Float32 && evidence.case.oracle.has_steps();
    let has_enough = evidence.tight.score.outside >= MIN_REPRODUCED || has_spare_digits(evidence);
    evidence.size >= Size::Marginal || (is_coarse && has_enough)
}

/// Whether an output, such as a float32 loss, is wider than the case's roundings, and can be had for other inputs.
/// Any such rounding then leaves a trace in it, so none can pass for an exact edit.
fn has_spare_digits(evidence: &Evidence) -> bool {
    evidence.tight.allowance.format >= Some(Format::Float32)
        && !evidence.case.trials.variable.is_empty()
        && !evidence.has(|node| matches!(node.op, Op::Map(Map::Quantize(_))))
        && !holds_all(evidence.storage, &evidence.trial.outputs[evidence.output])
}

/// Whether a harmless error is so unlike that of a nudged run that no edit can reproduce it. An edit moves an element
/// at least as far as it is beyond its own rounding, and moves it the same way again. Only at a jump need it not.
fn is_plain_noise(evidence: &Evidence) -> Option<bool> {
    let has_jumps = evidence.has(|node| node.map().is_some_and(|map| map.curve() == Curve::Step));
    let (_, first) = evidence.focus().filter(|(_, own)| own.suspects >= MIN_AVERAGED && !has_jumps)?;
    let (_, next) = (evidence.size < Size::Marginal).then(|| evidence.nudged(Variation::Nudge(1)))??;
    let is_off = |point: &&Point| next.excess(point, point.truth) > 0.0;
    let shortfall = |(first_point, point): (&Point, &Point)| {
        let again = (first_point.actual - first_point.truth).signum() * (point.actual - point.truth);
        (first.excess(first_point, first_point.truth) / 2.0 - again) / point.unit
    };
    let shortfalls: Vec<f64> = first.suspects().iter().zip(next.suspects()).map(shortfall).collect();
    let is_short = shortfalls.iter().sum::<f64>() > SCREENING_ERRORS * energy(&shortfalls).sqrt();
    Some(is_short && next.suspects().iter().filter(is_off).count() >= MIN_REPRODUCED)
}

/// The edit that leaves least, if it leaves far less than any form.
pub fn best_edit(evidence: &Evidence) -> Option<Match> {
    let ((replay, residual), unedited) = (evidence.focus()?, Unedited::default());
    (is_plain_noise(evidence) != Some(true)).then_some(())?;
    let (formula, effort) = (evidence.case.formula, evidence.case.effort);
    let values_of = |edit: &Edit| {
        effort.spend(Step::Edits, replay.work).then(|| edit.values(replay, &evidence.trial.operands, &unedited))?
    };
    let fitted = |mut edit: Edit| {
        let start = *edit.number()?;
        let with = |number: f64| values_of(&edit.with_number(number)?);
        let fit = if edit.is_a_limit(formula) { fitting::search } else { fitting::fit };
        Some((edit.with_number(fit(residual, start, &with)?)?, true))
    };
    // Many edits lead to zeros, and an output that was never written needs none.
    if residual.points.len() > 1 && residual.points.iter().all(|point| point.actual == 0.0) {
        return None;
    }
    effort.note(Step::Edits);
    // A probe accuses only by this search, so earlier ones must not have used its allowance up.
    if evidence.size >= Size::Marginal && evidence.trial.recipe.probe.is_some() {
        effort.renew(Step::Edits);
    }
    let plain = plain_edits(formula, replay.output).into_iter().map(|edit| (edit, false));
    // A number can be fitted to any few elements.
    let with_numbers =
        edits_with_numbers(formula, replay.root).into_iter().filter(|_| residual.suspects >= MIN_REPRODUCED);

    let mut best: Option<Match> = None;
    for (edit, is_fitted) in plain.chain(with_numbers.filter_map(fitted)) {
        let Some(values) = values_of(&edit) else { continue };
        let left = residual.left_by(&values);
        let is_better = left < best.as_ref().map_or(EDIT_LEAVES, |best| best.left / RANK_LEAD);
        if is_better && root_mean_square(residual.beside(&values, CAP * evidence.storage.unit_roundoff())) <= MAX_RMS {
            let matched = residual.share_matched(&values);
            best = Some(Match { edit, is_fitted, left, matched, storage: evidence.storage });
            if left < NOTHING_LEFT && matched == 1.0 {
                break;
            }
        }
    }
    // A form that does as well is preferred where it would pass, or where it says what a fitted number means.
    let is_given = evidence.trial.recipe == Recipe::default();
    // A total that has stalled can stay under any limit, as the norm of a clip that never acts.
    let has_narrow_total = || best_simulation(evidence).is_some_and(|found| matches!(found.form, Form::Accumulator(_)));
    let is_plain = |best: &Match| {
        !best.is_fitted && (is_given || (has_narrow_total() && !matches!(best.edit, Edit::Shortened { .. })))
    };
    let is_rounding = |best: &Match| match best_simulation(evidence).and_then(|form| form.left) {
        Some(form) if evidence.size == Size::Beyond && is_plain(best) => EDIT_LEAD * form + NOTHING_LEFT < best.left,
        form => form.is_some_and(|form| form <= EDIT_LEAD * best.left + NOTHING_LEFT),
    };
    // A saturated accumulator looks like a wrong scale.
    let has_stalled =
        |best: &Match| best.is_fitted && evidence.size >= Size::Marginal && fits::stall(evidence).is_some();
    // Where the reference saturates a narrow format, a kernel that overflows it has left that step out.
    let overflows = || !evidence.has_narrow_output() && overflow(evidence).is_some();
    // What a matrix unit cuts off looks like a factor too.
    let is_tf32 =
        || best_simulation(evidence).is_some_and(|found| found.form == Form::Tf32 && found.left < Some(EDIT_LEAVES));
    let is_cut = |best: &Match| best.is_fitted && (is_tf32() || fits::matrix_unit(evidence).is_some());
    best.filter(|best| !is_rounding(best) && !overflows() && !has_stalled(best) && !is_cut(best))
}

impl Match {
    /// An edit that leaves only the kernel's own rounding.
    pub fn under_noise(edit: Edit, storage: Format) -> Self {
        Self { edit, is_fitted: true, left: 0.0, matched: 0.0, storage }
    }

    /// Whether it comes near enough to be called the cause.
    pub fn can_be_named(&self) -> bool {
        self.matched >= NAMED_SHARE || self.left < NAMED_LEAVES || self.jumps()
    }

    /// At a jump some values always fall on the other side.
    fn jumps(&self) -> bool {
        matches!(self.edit, Edit::Lookalike { lookalike, .. } if [Map::Round, Map::Floor, Map::Trunc].contains(&lookalike.of))
            || matches!(self.edit, Edit::QuantisationBug(_))
    }

    pub fn is_exact(&self) -> bool {
        self.matched >= NAMED_SHARE && self.left < NOTHING_LEFT
    }

    /// Whether in another run the kernel is further from it than rounding allows, or than from the truth. A kernel
    /// that had its very bits in the same dtype must have them there too.
    pub fn is_refuted_by(&self, witness: &Evidence) -> bool {
        let refutes = |(replay, residual): (&Replay, &Residual)| {
            let values = self.edit.values(replay, &witness.trial.operands, &Unedited::default())?;
            let roundoff = MARGIN * witness.storage.unit_roundoff();
            let [edited, unedited] =
                [&values, &residual.truth()].map(|to| root_mean_square(residual.beside(to, roundoff)));
            let had_its_bits = self.matched >= NAMED_SHARE && self.storage == witness.storage;
            let is_far = edited > MAX_RMS.min(RANK_LEAD * unedited + 1.0 / CAP)
                || residual.beside(&values, roundoff).any(|z| z > z_limit(1));
            Some(match self.jumps() {
                true => is_far && residual.left_by(&values) > FORM_LEAVES,
                false => is_far || (had_its_bits && residual.share_matched(&values) < NAMED_SHARE),
            })
        };
        witness.focus().and_then(refutes) == Some(true)
    }

    /// Whether it predicts the other runs too, and no rounding could have had its effect.
    pub fn accuses(&self, evidence: &Evidence) -> bool {
        let predicts = |round| {
            let (trial, moved) = evidence.nudged(Variation::Nudge(round))?;
            let values = self.edit.values(evidence.focus()?.0, &trial.operands, &Unedited::default())?;
            let most = if moved.points.len() < MIN_REPRODUCED { NAMED_LEAVES } else { EDIT_LEAD * EDIT_LEAVES };
            let left = Residual { suspects: moved.points.len(), ..moved }.left_by(&values);
            (!left.is_nan()).then_some(left < most)
        };
        let could_be_rounding = match evidence.size {
            Size::Beyond => evidence.trial.recipe != Recipe::default() && self.is_a_rounded_constant(evidence),
            Size::Marginal => self.is_a_rounded_constant(evidence),
            _ => {
                (self.edit.omits() && !(self.is_exact() && has_spare_digits(evidence)))
                    || self.is_a_rounded_constant(evidence)
            }
        };
        // One rounded statistic looks like a factor, but like another in the next run.
        let holds_elsewhere = || match [1, 2].map(predicts) {
            [Some(true), Some(true)] => true,
            [Some(false), _] | [_, Some(false)] => false,
            _ => evidence.size >= Size::Marginal || (!self.is_fitted && self.is_exact()),
        };
        !could_be_rounding && !self.is_a_float32_factor() && holds_elsewhere()
    }

    /// Whether, in float64, the change is no more than rounding some factor to float32 gives.
    fn is_a_float32_factor(&self) -> bool {
        let is_slight = |factor: f64| (factor - 1.0).abs() <= Format::Float32.unit_roundoff();
        self.storage == Format::Float64 && matches!(self.edit, Edit::Factor { factor, .. } if is_slight(factor))
    }

    /// Whether the change is what rounding gives a constant that a kernel might fold from the formula's.
    fn is_a_rounded_constant(&self, evidence: &Evidence) -> bool {
        let ratio = match self.edit {
            Edit::Constant { old, new, .. } => new / old,
            Edit::Factor { factor, .. } => factor,
            _ => return false,
        };
        let (formula, format) = (evidence.case.formula, evidence.case.storage);
        // Where the values are few, as under an upstream of ones, any of them may be the rounded one.
        let has_few_values = evidence.focus().is_none_or(|(_, residual)| residual.distinct_truths() < MIN_REPRODUCED);
        if has_few_values && ratio.ln().abs() <= MARGIN * format.unit_roundoff() {
            return true;
        }
        let mut factors = vec![1.0];
        for (_, node) in evidence.nodes() {
            let own: Vec<f64> = match node.op {
                Op::Map(Map::Mul | Map::Div | Map::Pow) => {
                    node.args.iter().filter_map(|&arg| formula.nodes[arg].constant()).collect()
                }
                Op::Map(Map::Exp | Map::Log) => vec![LOG2_E],
                _ => Vec::new(),
            };
            factors.extend(own.into_iter().filter(|factor| !factors.contains(factor)).collect::<Vec<_>>());
        }
        // A rate such as a decay is also folded into its complement.
        let folds = |a: f64, b: f64| [a * b, a / b, 1.0 / (a * b), 1.0 - (a * b).clamp(0.0, 1.0)];
        let folded = factors.iter().flat_map(|&a| factors.iter().flat_map(move |&b| folds(a, b)));
        let mut roundings = folded.map(|constant| (format.round(constant) / constant).ln().abs());
        roundings.any(|rounding| {
            (rounding - ratio.ln().abs()).abs() < SAME_ROUNDING * format.unit_roundoff() && rounding > 0.0
        })
    }
}
