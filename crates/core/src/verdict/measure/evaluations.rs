//! Evaluates a case's formula for its runs, and keeps the latest evaluations for the next output or the next question.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use crate::Result;
use crate::arithmetic::{Arithmetic, Budget, Exact, Model};
use crate::eval::{Evaluation, Kept, Staging, WHOLE_SHARE, Window, Windows};
use crate::formula::{Formula, Id};
use crate::machine::supervisor::memory_allowed;
use crate::verdict::effort::cached_bytes;
use crate::verdict::measure::device::{Device, Purpose, Task};
use crate::verdict::runs::{Recipe, Trial};

const MAX_RECENT: usize = 32;

/// By windows and number of planes.
type Stagings = HashMap<(Vec<Window>, usize), Rc<Staging>>;

struct Recent {
    recipe: Recipe,
    /// None for the truth alone.
    model: Option<Model>,
    windows: Vec<Window>,
    kept: Kept,
    is_from_device: bool,
}

pub struct Evaluations<'a> {
    formula: &'a Formula,
    pub device: Option<Device<'a>>,
    budgets: RefCell<HashMap<Model, Budget<'a>>>,
    stagings: RefCell<Stagings>,
    recent: RefCell<VecDeque<Recent>>,
}

impl<'a> Evaluations<'a> {
    pub fn new(formula: &'a Formula) -> Self {
        Self {
            formula,
            device: None,
            budgets: RefCell::default(),
            stagings: RefCell::default(),
            recent: RefCell::default(),
        }
    }

    pub fn whole(&self, output: usize) -> Window {
        let node = self.formula.outputs[output].node;
        (node, 0..self.formula.nodes[node].count())
    }

    fn staging(&self, windows: &[Window], planes: usize) -> Rc<Staging> {
        let stagings = &mut *self.stagings.borrow_mut();
        if stagings.len() > MAX_RECENT {
            stagings.clear();
        }
        let new = || Rc::new(Staging::new(self.formula, windows, planes));
        stagings.entry((windows.to_vec(), planes)).or_insert_with(new).clone()
    }

    /// The windows that keep an output's memory low, and the most bytes that one of them needs.
    pub fn for_memory(&self, output: usize, planes: usize) -> (Windows, usize) {
        let whole = self.whole(output);
        let at_once = (Windows::whole(self.formula, whole.0), self.staging(std::slice::from_ref(&whole), planes).bytes);
        if at_once.1 <= memory_allowed() / WHOLE_SHARE {
            return at_once;
        }
        let (windows, elements) = Windows::for_memory(self.formula, whole.0, planes);
        if 8 * planes * elements < at_once.1 { (windows, 8 * planes * elements) } else { at_once }
    }

    /// Whether some windows may be evaluated together, where one of them alone needs so many bytes.
    pub fn fit_together(&self, windows: &[Window], planes: usize, alone: usize) -> bool {
        let most = (memory_allowed() / WHOLE_SHARE).max(2 * alone).min(memory_allowed() / 2);
        self.staging(windows, planes).bytes <= most
    }

    /// A wider or a repeated run has the same operands, and so the same budget, unless they follow its outputs.
    fn recipe(&self, trial: &Trial) -> Recipe {
        if self.formula.follows_runs { trial.recipe } else { Recipe { wider: false, again: 0, ..trial.recipe } }
    }

    /// Also whether a device computed it. Any budget has the truth too.
    fn recall(&self, trial: &Trial, model: Option<Model>, windows: &[Window]) -> Option<(Kept, bool)> {
        let covers = |own: &Window, wanted: &Window| {
            own.0 == wanted.0 && own.1.start <= wanted.1.start && wanted.1.end <= own.1.end
        };
        let serves = |entry: &&Recent| {
            entry.recipe == self.recipe(trial)
                && (model.is_none() || entry.model == model)
                && windows.iter().all(|wanted| entry.windows.iter().any(|own| covers(own, wanted)))
        };
        self.recent.borrow().iter().find(serves).map(|entry| (entry.kept.clone(), entry.is_from_device))
    }

    pub fn knows(&self, trial: &Trial, model: Option<Model>, window: Window) -> bool {
        self.recall(trial, model, &[window]).is_some()
    }

    /// Has the interpreter repeat one element of the latest evaluation, if a device made that.
    pub fn confirm(&self, trial: &Trial, model: Model, (root, index): (Id, usize)) {
        let window = (root, index..index + 1);
        if let Some((device, (kept, true))) =
            self.device.as_ref().zip(self.recall(trial, Some(model), std::slice::from_ref(&window)))
        {
            device.confirm(
                Task { formula: self.formula, operands: &trial.operands, model: Some(model) },
                &kept,
                window,
                Purpose::Accusation,
            );
        }
    }

    pub fn forget(&self, trial: &Trial) {
        self.recent.borrow_mut().retain(|entry| entry.recipe != self.recipe(trial));
    }

    pub fn truth<'t>(&self, trial: &'t Trial, windows: &[Window]) -> Result<Evaluation<'t, Exact>>
    where
        'a: 't,
    {
        self.evaluate(trial, (Exact, None), windows)
    }

    pub fn budget<'t>(&self, trial: &'t Trial, model: Model, windows: &[Window]) -> Result<Evaluation<'t, Budget<'t>>>
    where
        'a: 't,
    {
        let budget = self.budgets.borrow_mut().entry(model).or_insert_with(|| Budget::new(self.formula, model)).clone();
        self.evaluate(trial, (budget, Some(model)), windows)
    }

    fn evaluate<'t, A: Arithmetic + Clone>(
        &self,
        trial: &'t Trial,
        (arithmetic, model): (A, Option<Model>),
        windows: &[Window],
    ) -> Result<Evaluation<'t, A>>
    where
        'a: 't,
    {
        if let Some((kept, _)) = self.recall(trial, model, windows) {
            return Ok(Evaluation::resumed(self.formula, &trial.operands, arithmetic, kept));
        }
        self.make_room(0);
        let task = Task { formula: self.formula, operands: &trial.operands, model };
        let computed = self.device.as_ref().and_then(|device| device.evaluate(task, windows));
        let (is_from_device, planes) = (computed.is_some(), arithmetic.planes());
        let evaluation = match computed {
            Some(kept) => Evaluation::resumed(self.formula, &trial.operands, arithmetic, kept),
            None => Evaluation::staged(self.formula, &trial.operands, arithmetic, &self.staging(windows, planes))?,
        };
        let (recipe, windows, kept) = (self.recipe(trial), windows.to_vec(), evaluation.kept());
        self.recent.borrow_mut().push_back(Recent { recipe, model, windows, kept, is_from_device });
        self.make_room(1);
        Ok(evaluation)
    }

    /// Drops the oldest evaluations, but keeps at least so many.
    fn make_room(&self, least: usize) {
        let recent = &mut *self.recent.borrow_mut();
        let is_full = |recent: &VecDeque<Recent>| {
            recent.len() > MAX_RECENT
                || recent.iter().map(|entry| entry.kept.bytes()).sum::<usize>() > 2 * cached_bytes()
        };
        while recent.len() > least && is_full(recent) {
            recent.pop_front();
        }
    }
}
