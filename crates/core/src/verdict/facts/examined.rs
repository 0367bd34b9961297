//! Answers the table's questions about one output of one run.

use std::cell::OnceCell;
use std::ops::Deref;
use std::rc::Rc;

use crate::formula::quantisers;
use crate::formula::schemes::Known;
use crate::verdict::effort::SAMPLES;
use crate::verdict::facts::answer::{Answer, Fact, Facts};
use crate::verdict::facts::case::Case;
use crate::verdict::facts::evidence::{Evidence, Size};
use crate::verdict::facts::forms::{Form, Prediction, Standing};
use crate::verdict::facts::matching::{Match, best_edit, may_accuse};
use crate::verdict::facts::prediction::best_form;
use crate::verdict::facts::simulations::best_simulation;
use crate::verdict::limits::{COARSEST_RESOLUTION, FLIPS_RMS, HARMLESS_ROUNDINGS, MIN_REPRODUCED, STEADY_SHARE};
use crate::verdict::measure::Measure;
use crate::verdict::runs::Trial;
use crate::{Format, Result};

/// The evidence, with the hypotheses that were tried on it.
pub struct Examined<'a> {
    evidence: Evidence<'a>,
    /// Only flipped codes would make the error harmless, and nothing shows that they are its cause.
    pub has_unproved_flips: bool,
    prediction: OnceCell<Option<Prediction>>,
    edit: OnceCell<Option<Match>>,
}

impl<'a> Deref for Examined<'a> {
    type Target = Evidence<'a>;

    fn deref(&self) -> &Evidence<'a> {
        &self.evidence
    }
}

impl<'a> Examined<'a> {
    /// Where a formula sums codes of its own, a budget in which they may flip is about as wide as quantising itself,
    /// and hides most bugs. So flips count only if they are shown to be the cause.
    pub fn new(case: &'a Case<'a>, trial: Rc<Trial>, output: usize) -> Result<Self> {
        let of = |evidence, has_unproved_flips| {
            Ok(Self { evidence, has_unproved_flips, prediction: OnceCell::new(), edit: OnceCell::new() })
        };
        let exact_codes = quantisers::sums_own_codes(case.formula, case.formula.outputs[output].node);
        let strict = Evidence::new(case, trial.clone(), output, exact_codes)?;
        if !exact_codes || strict.size <= Size::Full {
            return of(strict, false);
        }
        let flipping = Evidence::new(case, trial, output, false)?;
        if flipping.size == Size::Beyond || flipping.collapses() == Some(true) || best_simulation(&flipping).is_some() {
            return of(flipping, false);
        }
        let has_few = flipping.size == Size::Harmless
            && flipping.harmless.as_ref().is_some_and(|own| own.averages_under(FLIPS_RMS));
        of(if has_few { flipping } else { strict }, has_few)
    }

    /// The form that predicts the error.
    pub fn prediction(&self) -> Option<&Prediction> {
        self.prediction.get_or_init(|| (self.case.known != Known::NoRounding).then(|| best_form(self))?).as_ref()
    }

    /// The edit that reproduces the error.
    pub fn edit(&self) -> Option<&Match> {
        self.edit.get_or_init(|| best_edit(self)).as_ref()
    }

    /// The edit that reproduces the very bits of a 16-bit kernel, however few of them show it.
    pub fn suspected_edit(&self) -> Option<&Match> {
        (self.size > Size::Tight && self.storage < Format::Float32)
            .then(|| self.edit())?
            .filter(|found| found.is_exact())
    }

    /// The budget that would pass the error.
    pub fn deciding(&self) -> &Measure {
        let licensed = (self.size == Size::Beyond).then(|| self.prediction()?.licence.as_ref()).flatten();
        licensed.or(self.harmless.as_ref()).unwrap_or(&self.tight)
    }

    /// The smallest factor on the whole output, less 1, that would have failed. Zero where there is nothing to
    /// multiply, or where another output stands for this one.
    pub fn resolution(&self) -> f64 {
        let (by_size, unit) = (self.deciding().resolution(), self.storage.unit_roundoff());
        match self.sign() {
            _ if by_size == 0.0 || self.case.formula.is_gradient_under_ones(self.output) => return 0.0,
            Some(test) => test.resolution.min(by_size),
            // An error that is not tight may still be harmless, and only many elements would give its edit away.
            None if self.tight.score.count < SAMPLES / 16 => by_size.max(HARMLESS_ROUNDINGS * unit),
            None => by_size,
        }
        .max(self.case.oracle.followed_error(&self.trial, self.output))
    }

    fn has_power(&self) -> bool {
        let fails_others = || self.deciding().has_power() && self.resolution() <= COARSEST_RESOLUTION;
        !self.has_unproved_flips && (self.case.formula.is_gradient_under_ones(self.output) || fails_others())
    }

    /// Whether a form predicts the error, and may not cost so much.
    fn has_costly_form(&self) -> bool {
        let excused = |form: &Prediction| match form.standing() {
            Standing::Licensed if self.tight.score.lost == 0 => Size::Beyond,
            Standing::Licensed => Size::Marginal,
            Standing::Usual => Size::Marginal,
            Standing::Fitted if self.size == Size::Marginal && self.is_noise() == Some(true) => Size::Marginal,
            Standing::Fitted => Size::Full,
            Standing::Wasteful => Size::Harmless,
        };
        self.size > Size::Harmless && self.prediction().is_some_and(|form| self.size > excused(form))
    }

    /// A form that reproduces the error or predicts another run shows it. A budget that is merely wide enough does
    /// not: then the error must go away in a wider dtype, or have no part that stays under nudges.
    fn has_right_mathematics(&self) -> Option<bool> {
        let is_shown = |found: &Prediction| match found.form {
            _ if found.left.is_some() => self.focus().is_some_and(|(_, own)| own.suspects >= MIN_REPRODUCED),
            Form::NaiveNearZero(_) => false,
            Form::Accumulator(_) | Form::NarrowResult(_) | Form::NarrowSteps(Format::Float16 | Format::BFloat16) => {
                false
            }
            Form::Overflow { .. } | Form::Wraps => true,
            _ => self.case.oracle.has_steps(),
        };
        if self.prediction().is_some_and(is_shown) || self.collapses() == Some(true) {
            return Some(true);
        }
        self.steady_share().map(|share| share < STEADY_SHARE)
    }
}

impl Facts for Examined<'_> {
    fn answer(&self, fact: Fact) -> Answer {
        let (is_off, is_rounding) = (self.size > Size::Tight, self.case.known == Known::RightMathematics);
        match fact {
            Fact::Edit | Fact::Lasting | Fact::Systematic if is_rounding => Answer::No,
            Fact::LostDigits | Fact::RightMathematics if is_rounding => Answer::Yes,
            Fact::CostlyForm | Fact::Rounding if is_rounding && self.is_off_by_few_ulps() => {
                (fact == Fact::Rounding).into()
            }
            Fact::NoTruth => (!self.has_truth()).into(),
            Fact::Edit => (is_off && may_accuse(self) && self.edit().is_some_and(|found| found.accuses(self))).into(),
            Fact::Lasting => (is_off && self.lasts() && self.prediction().is_none()).into(),
            Fact::CostlyForm => self.has_costly_form().into(),
            Fact::LostDigits => self.is_lost_digits().into(),
            Fact::RightMathematics => self.has_right_mathematics().into(),
            // Casts that drop bits, matrix units and unstable forms have a sign too.
            Fact::Systematic => {
                let has_form =
                    || best_simulation(self).is_some() || (self.prediction().is_some() && !self.has_costly_form());
                self.sign().map(|test| test.bias.is_some() && !has_form()).into()
            }
            Fact::Rounding if self.size <= Size::Full || self.prediction().is_some() => Answer::Yes,
            Fact::Rounding => {
                if self.size == Size::Marginal {
                    self.is_noise().into()
                } else {
                    Answer::No
                }
            }
            Fact::Power => self.has_power().into(),
            Fact::Tight => (!is_off).into(),
            Fact::Harmless => (self.size <= Size::Full).into(),
            Fact::Form => self.prediction().is_some().into(),
            Fact::Probed => Answer::No,
            _ => Answer::NotExamined,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::testing::with_kernel;

    #[test]
    fn only_an_error_with_a_sign_is_systematic() {
        let answer = |gain| {
            with_kernel(1e-6, gain, |case| {
                Examined::new(case, case.trials.given.clone(), 0).unwrap().answer(Fact::Systematic)
            })
        };
        assert_eq!([1.0, 1.003, 1.015, 0.985].map(answer), [Answer::NotExamined, Answer::No, Answer::Yes, Answer::Yes]);
    }
}
