//! Has the user's device compute a truth or a quick budget.
//!
//! The device is the suspect. So the interpreter repeats a sample of what it computes, and the worst element of each
//! accusation. If the two differ, the device is not asked again.

use std::cell::Cell;
use std::ops::Range;

use crate::arithmetic::{Arithmetic, Budget, Exact, Model};
use crate::eval::{Demand, Evaluation, Executor, ExecutorTraits, Kept, Program, Window};
use crate::formula::{Formula, Id};
use crate::machine::supervisor::Supervisor;
use crate::machine::threads;
use crate::numbers::random::Key;
use crate::tensor::block::Block;
use crate::tensor::{TASK, row_major_strides};
use crate::verdict::effort::{Effort, Step};
use crate::verdict::limits::{MARGIN, z_limit};
use crate::{Format, Result, Tensor, ensure};

/// A device gains only on this many element operations: in all, for each node, and for each element that travels.
const MIN_WORK: usize = 1 << 26;
const MIN_NODE_WORK: usize = 1 << 18;
const MIN_WORK_PER_ELEMENT: usize = 16;

/// After the first evaluation, a sample is repeated only if that takes no more than this share of the work.
const SAMPLE_SHARE: usize = 64;
const SAMPLE: usize = 64;

/// In float32, a larger variance may have come from an overflow.
const MAX_FLOAT32_VARIANCE: f64 = 1e30;

pub struct Device<'a> {
    executor: &'a dyn Executor,
    traits: ExecutorTraits,
    effort: &'a Effort,
    evaluations: Cell<u64>,
    has_raised: Cell<bool>,
    has_erred: Cell<bool>,
}

/// A formula's operands, and the budget to compute, if any.
#[derive(Clone, Copy)]
pub struct Task<'t> {
    pub formula: &'t Formula,
    pub operands: &'t [Tensor],
    pub model: Option<Model>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The budget may be narrower than the interpreter's, which lets doubt about a maximum pass along a chain of
    /// near terms. That excuses nothing.
    Sample,
    Accusation,
}

impl<'a> Device<'a> {
    /// A float32 truth serves only a case that rounds to fewer bits.
    pub fn new(executor: &'a dyn Executor, storage: Format, effort: &'a Effort) -> Option<Self> {
        let (traits, [has_raised, has_erred]) = (executor.traits(), Default::default());
        (traits.has_float64 || storage < Format::Float32).then(|| Self {
            executor,
            traits,
            effort,
            evaluations: Cell::new(0),
            has_raised,
            has_erred,
        })
    }

    /// Whether it has given a result that the interpreter does not.
    pub fn has_erred(&self) -> bool {
        self.has_erred.get()
    }

    /// None where the interpreter is to do the work.
    pub fn evaluate(&self, task: Task, windows: &[Window]) -> Option<Kept> {
        let Task { formula, model, .. } = task;
        let (demand, roots) = (Demand::windows(formula, windows.iter().cloned()), windows.iter().map(|own| own.0));
        let (roots, elements) = (roots.collect::<Vec<Id>>(), windows.iter().map(|own| own.1.len()).sum::<usize>());
        let work = demand.work_of_all(formula, &roots, 0);
        let least = MIN_WORK.max(MIN_NODE_WORK * formula.ancestry(&roots).count()).max(MIN_WORK_PER_ELEMENT * elements);
        let has_one_stretch = |own: &Window| windows.iter().all(|other| other.0 != own.0 || other.1 == own.1);
        let is_possible = !model.is_some_and(Model::has_samples) && elements > 0 && windows.iter().all(has_one_stretch);
        (is_possible && (work >= least || self.traits.is_forced) && !self.has_raised.get() && !self.has_erred())
            .then_some(())?;
        let blocks =
            self.compute(task, windows, &roots).inspect_err(|cause| self.effort.skip(Step::Device, &cause.to_string()));
        let kept = Kept::of_windows(formula, windows.iter().cloned().zip(blocks.ok()?));
        self.effort.note(Step::Device);

        let nth = self.evaluations.replace(self.evaluations.get() + 1);
        let sample = |(root, range): &Window| {
            let start = range.start + Key::new(nth).below(*root as u64, range.len());
            let window = (*root, start..range.end.min(start + SAMPLE));
            (Demand::window(formula, *root, window.1.clone()).total_work(formula, *root), window)
        };
        let mut samples: Vec<_> = windows.iter().filter(|own| !own.1.is_empty()).map(sample).collect();
        samples.sort_by_key(|own| own.0);
        let is_cheap = |own: &(usize, Window)| own.0 <= work / SAMPLE_SHARE || self.traits.is_forced;
        let count = samples.iter().filter(|own| is_cheap(own)).count().max(usize::from(nth == 0));
        samples
            .into_iter()
            .take(count)
            .all(|(_, window)| self.confirm(task, &kept, window, Purpose::Sample))
            .then_some(kept)
    }

    /// Whether the interpreter has the same results in a window.
    pub fn confirm(
        &self,
        Task { formula, operands, model }: Task,
        kept: &Kept,
        window: Window,
        purpose: Purpose,
    ) -> bool {
        fn read<A: Arithmetic>(evaluation: Evaluation<A>, (root, range): &Window) -> Block {
            evaluation.at(*root, &range.clone().collect::<Vec<_>>())
        }
        let by_interpreter = |model| {
            Ok(read(Evaluation::window(formula, operands, Budget::new(formula, model), window.clone())?, &window))
        };
        let format = if self.traits.has_float64 { Format::Float64 } else { Format::Float32 };
        let agrees = || -> Result<bool> {
            // The device is a kernel like any other, so its own format's budget says how far it may be.
            let (own, truth) = (
                read(Evaluation::resumed(formula, operands, Exact, kept.clone()), &window),
                by_interpreter(Model::everywhere(format))?,
            );
            let is_near = |((own, truth), variance): ((&f64, &f64), &f64)| {
                own == truth
                    || (own.is_nan() && truth.is_nan())
                    || (own - truth).abs() <= MARGIN * z_limit(1) * variance.sqrt()
            };
            let has_truth =
                own.span().values().iter().zip(truth.span().values()).zip(truth.span().plane(1)).all(is_near);
            let Some(model) = model else { return Ok(has_truth) };
            let own = read(Evaluation::resumed(formula, operands, Budget::new(formula, model), kept.clone()), &window);
            let is_alike = |(own, expected): (&f64, &f64)| {
                let is_within = |a: f64, b: f64| a <= MARGIN * b + MAX_FLOAT32_VARIANCE.recip();
                is_within(*own, *expected) && (purpose == Purpose::Sample || is_within(*expected, *own))
            };
            Ok(has_truth && own.span().plane(1).iter().zip(by_interpreter(model)?.span().plane(1)).all(is_alike))
        };
        // A window that is too large for the interpreter leaves the device's result unconfirmed too.
        self.has_erred.update(|has_erred| has_erred || !agrees().unwrap_or(false));
        !self.has_erred()
    }

    fn compute(&self, Task { formula, operands, model }: Task, windows: &[Window], roots: &[Id]) -> Result<Vec<Block>> {
        let budget = model.map(|model| Budget::new(formula, model).as_formula(roots)).transpose()?;
        let planes = 1 + usize::from(budget.is_some());
        // A window for each plane of each root.
        let all: Vec<Window> = match &budget {
            Some(budget) => {
                budget.roots().into_iter().enumerate().map(|(nth, root)| (root, windows[nth / 2].1.clone())).collect()
            }
            None => windows.to_vec(),
        };
        let (formula, supervisor) = (budget.as_ref().unwrap_or(formula), Supervisor::current());
        let mut blocks: Vec<Block> = windows.iter().map(|own| Block::to_overwrite(planes, own.1.len())).collect();
        for part in self.parts(formula, all)? {
            supervisor.stop_if_due();
            let program = Program::new(formula, operands, &part, self.traits.has_float64)?;
            let results = self.executor.run(&program).inspect_err(|_| self.has_raised.set(true))?;
            let has_shapes = results.iter().map(Tensor::count).eq(part.iter().map(|own| own.1.len()));
            ensure!(has_shapes, "the executor gave results of other sizes");
            for (nth, (result, (_, range))) in results.iter().zip(&part).enumerate() {
                let is_lost = !self.traits.has_float64
                    && result.any(|value| value.is_nan() || value.abs() > MAX_FLOAT32_VARIANCE);
                ensure!(!is_lost, "some values need more range than float32 has");
                let to =
                    &mut blocks[nth / planes].plane_mut(nth % planes)[range.start - windows[nth / planes].1.start..];
                threads::for_each_chunk(&mut to[..range.len()], TASK, &|task, to| result.read(task * TASK, to));
            }
        }
        Ok(blocks)
    }

    /// Halves the windows until the program for each part fits the device's memory.
    fn parts(&self, formula: &Formula, windows: Vec<Window>) -> Result<Vec<Vec<Window>>> {
        let peak = Program::peak(formula, &windows);
        if peak.saturating_mul(if self.traits.has_float64 { 8 } else { 4 }) <= self.traits.memory {
            return Ok(vec![windows]);
        }
        let half = |later: bool| -> Vec<Window> {
            let of = |(root, range): &Window| {
                let middle = middle_of(range, &formula.nodes[*root].shape);
                (*root, if later { middle..range.end } else { range.start..middle })
            };
            windows.iter().map(of).collect()
        };
        let halves = [half(false), half(true)];
        ensure!(
            halves.iter().all(|half| Program::peak(formula, half) < peak / 8 * 7),
            "a step needs more memory than it has"
        );
        Ok(halves.map(|half| self.parts(formula, half)).into_iter().collect::<Result<Vec<_>>>()?.concat())
    }
}

/// Where to cut some elements of a tensor: between slices of the outermost axis along which they lie in several.
fn middle_of(range: &Range<usize>, shape: &[usize]) -> usize {
    let between = |span: isize| {
        let slices = range.start / span as usize..range.end.div_ceil(span as usize);
        (slices.len() > 1).then(|| (slices.start + slices.len() / 2) * span as usize)
    };
    row_major_strides(shape).into_iter().find_map(between).unwrap_or(range.end)
}
