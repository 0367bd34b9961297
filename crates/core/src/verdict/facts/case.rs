//! All that the outputs of one judgement share.

use std::cell::RefCell;
use std::rc::Rc;

use crate::arithmetic::Model;
use crate::formula::Formula;
use crate::formula::schemes::Known;
use crate::machine::supervisor::report_progress;
use crate::verdict::effort::{Effort, Step};
use crate::verdict::facts::screens::Screens;
use crate::verdict::measure::Budgets;
use crate::verdict::runs::{Implementation, Oracle, Recipe, Trial, Trials};
use crate::{Error, Format, Result};

pub struct Case<'a> {
    pub oracle: &'a dyn Oracle,
    pub formula: &'a Formula,
    /// The narrowest format that anything may be rounded to.
    pub storage: Format,
    /// Whether the user named that format. Then any step may be rounded to it, and none to TF32 unless it is that.
    pub is_named: bool,
    /// The kernel is known to run on a device without TF32.
    pub lacks_tf32: bool,
    pub known: Known,
    /// The function that the formula was lowered from.
    pub reference: Option<RefCell<&'a mut dyn Implementation>>,
    pub trials: Trials<'a>,
    pub budgets: Budgets<'a>,
    pub screens: Screens,
    pub effort: &'a Effort,
}

impl Case<'_> {
    /// The budget of harmless rounding.
    pub fn harmless(&self, storage: Format) -> Model {
        match storage {
            _ if self.known == Known::NoRounding => Model { any_unit: false, ..Model::everywhere(storage) },
            Format::Tf32 => Model { tf32: true, ..Model::everywhere(Format::Float32) },
            _ if self.is_named => Model::everywhere(storage),
            _ => Model::harmless(storage),
        }
    }

    /// Runs the implementation again, as part of a step.
    pub fn rerun(&self, step: Step, recipe: Recipe) -> Result<Rc<Trial>> {
        report_progress(|progress| progress.doing = format!("running the kernel again ({})", step.name()));
        let trial = self.trials.get(recipe).inspect_err(|cause| {
            if matches!(cause, Error::TooLarge(_)) || !self.trials.has_implementation() {
                self.effort.skip(step, &cause.to_string());
            }
        })?;
        self.effort.note(step);
        Ok(trial)
    }

    /// Roughly the element operations of one run and one evaluation of an output.
    pub fn work(&self, output: usize) -> usize {
        self.budgets.work(output) + self.trials.bytes()
    }
}
