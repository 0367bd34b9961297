//! The one interpreter. It evaluates a formula in any [`Arithmetic`], a block of elements at a time.
//!
//! Sums, contractions and selections are stored, as far as they are in demand. Everything between them is fused and
//! pulled when read, so a pointwise chain never needs a full-size temporary.

mod adjoint;
mod contract;
mod demand;
mod indexing;
mod outputs;
mod parts;
mod program;
mod reduce;
mod replay;
mod schedule;
mod slices;
mod staging;
mod tape;
mod windows;

use std::ops::Range;
use std::sync::{Arc, Mutex};

pub(crate) use adjoint::Linearised;
pub(crate) use demand::Demand;
pub(crate) use indexing::rank;
pub use program::{Executor, ExecutorTraits, Program};
pub(crate) use replay::{Replay, Unedited};
pub(crate) use schedule::Schedule;
pub(crate) use slices::Slices;
pub(crate) use staging::Staging;
pub(crate) use windows::{WHOLE_SHARE, Windows};

use crate::arithmetic::Arithmetic;
use crate::formula::{Formula, Id, Matrices, Op};
use crate::machine::supervisor::{memory_allowed, size_in_words};
use crate::machine::threads;
use crate::tensor::block::{self, Block, Span};
use crate::tensor::layout::{Run, push_run};
use crate::tensor::{BLOCK, TASK};
use crate::{DType, Result, Tensor, ensure};
use tape::{Machine, Tape};

/// A stretch of a node's elements.
pub(crate) type Window = (Id, Range<usize>);

pub(crate) struct Evaluation<'a, A> {
    formula: &'a Formula,
    inputs: &'a [Tensor],
    pub arithmetic: A,
    /// The elements of each node that can be read. A stored node holds just those.
    wanted: Vec<Range<usize>>,
    stored: Vec<Option<Arc<Block>>>,
}

/// The stored nodes that an evaluation's roots are read from.
#[derive(Clone)]
pub(crate) struct Kept {
    wanted: Vec<Range<usize>>,
    stored: Vec<Option<Arc<Block>>>,
}

impl Kept {
    /// For windows that another executor has computed.
    pub fn of_windows(formula: &Formula, all: impl IntoIterator<Item = (Window, Block)>) -> Self {
        let mut kept = Self { wanted: vec![0..0; formula.nodes.len()], stored: vec![None; formula.nodes.len()] };
        all.into_iter()
            .for_each(|((id, range), block)| (kept.wanted[id], kept.stored[id]) = (range, Some(block.into())));
        kept
    }

    pub fn bytes(&self) -> usize {
        self.stored.iter().flatten().map(|block| 8 * block.span().planes * block.len()).sum()
    }
}

impl<'a, A: Arithmetic + Clone> Evaluation<'a, A> {
    /// Computes and stores what is needed to read the roots.
    pub fn new(formula: &'a Formula, inputs: &'a [Tensor], arithmetic: A, roots: &[Id]) -> Result<Self> {
        let whole: Vec<Window> = roots.iter().map(|&root| (root, 0..formula.nodes[root].count())).collect();
        Self::windows(formula, inputs, arithmetic, &whole)
    }

    /// Computes and stores what is needed to read a stretch of one root.
    pub fn window(formula: &'a Formula, inputs: &'a [Tensor], arithmetic: A, window: Window) -> Result<Self> {
        Self::windows(formula, inputs, arithmetic, &[window])
    }

    /// The same for a stretch of each of several roots.
    pub fn windows(formula: &'a Formula, inputs: &'a [Tensor], arithmetic: A, windows: &[Window]) -> Result<Self> {
        let staging = Staging::new(formula, windows, arithmetic.planes());
        Self::staged(formula, inputs, arithmetic, &staging)
    }

    pub fn staged(formula: &'a Formula, inputs: &'a [Tensor], arithmetic: A, staging: &Staging) -> Result<Self> {
        let [needed, allowed] = [staging.bytes, memory_allowed()].map(size_in_words);
        ensure!(
            staging.bytes <= memory_allowed(),
            TooLarge: "the truth needs {needed} of intermediates, and the memory limit is {allowed}"
        );
        formula.check_inputs(inputs)?;
        let mut evaluation = Self::empty(formula, inputs, arithmetic, staging.demand.clone());
        match &staging.parts {
            Some(parts) => evaluation.store_in_parts(parts),
            None => evaluation.store(&staging.schedule, |_, compute| Arc::new(compute())),
        }
        Ok(evaluation)
    }
}

impl<'a, A: Arithmetic> Evaluation<'a, A> {
    /// Like [`Evaluation::new`], for no more than a demand. `recall` may know a stored node already.
    pub fn partial(
        formula: &'a Formula,
        inputs: &'a [Tensor],
        arithmetic: A,
        roots: &[Id],
        demand: Demand,
        recall: impl FnMut(Id, &dyn Fn() -> Block) -> Arc<Block>,
    ) -> Result<Self> {
        formula.check_inputs(inputs)?;
        let schedule = Schedule::under(formula, roots, &demand);
        let mut evaluation = Self::empty(formula, inputs, arithmetic, demand);
        evaluation.store(&schedule, recall);
        Ok(evaluation)
    }

    fn empty(formula: &'a Formula, inputs: &'a [Tensor], arithmetic: A, Demand(wanted): Demand) -> Self {
        Self { formula, inputs, arithmetic, wanted, stored: vec![None; formula.nodes.len()] }
    }

    fn store(&mut self, schedule: &Schedule, mut recall: impl FnMut(Id, &dyn Fn() -> Block) -> Arc<Block>) {
        for stage in &schedule.stages {
            self.stored[stage.node] = Some(recall(stage.node, &|| self.compute(stage.node)));
            stage.frees.iter().for_each(|&id| self.stored[id] = None);
        }
    }

    pub fn kept(&self) -> Kept {
        Kept { wanted: self.wanted.clone(), stored: self.stored.clone() }
    }

    /// Takes up an earlier evaluation of the same formula and inputs.
    pub fn resumed(formula: &'a Formula, inputs: &'a [Tensor], arithmetic: A, Kept { wanted, stored }: Kept) -> Self {
        Self { formula, inputs, arithmetic, wanted, stored }
    }

    /// Some consecutive elements of a node where they are stored, if it is stored with every plane.
    fn stored_run(&self, id: Id, run: Run) -> Option<Span<'_>> {
        let (stored, planes) = (self.stored[id].as_ref()?.span(), self.arithmetic.planes());
        (run.step == 1 && stored.planes >= planes)
            .then(|| stored.slice(run.start - self.wanted[id].start, run.len).first_planes(planes))
    }

    fn compute(&self, id: Id) -> Block {
        match self.formula.nodes[id].op {
            _ if self.wanted[id].is_empty() => Block::new(self.arithmetic.planes(), 0),
            Op::Reduce { fold, axis } => self.reduce(id, fold, axis),
            Op::Scan { fold, axis } => self.scan(id, fold, axis),
            Op::Contract => self.contract(id),
            Op::Scatter { axis, add } => self.scatter(id, axis, add),
            Op::Select { axis, descending } => self.select(id, axis, descending),
            Op::Splice { axis, ref segments } if self.formula.nodes[id].args.len() > schedule::MAX_FUSED_PARTS => {
                self.join(id, axis, segments)
            }
            _ if let Some(matrices) = Matrices::of(self.formula, id) => self.factorize(id, matrices),
            _ => self.stretch(id, self.wanted[id].clone(), self.arithmetic.planes_of(id)),
        }
    }

    fn factorize(&self, id: Id, matrices: Matrices) -> Block {
        let (all, [given, results]) = (self.whole(self.formula.nodes[id].args[0]), matrices.lengths());
        Block::from_chunks(
            self.arithmetic.planes(),
            self.wanted[id].len(),
            results,
            || (),
            |_, first, out| {
                let matrix = all.span().slice(first / results * given, given);
                out[0].copy_from_slice(&matrices.results(matrix.values()));
                self.arithmetic.factorized(id, matrices, matrix, out);
            },
        )
    }

    /// Every element of a node that is in demand.
    pub fn whole(&self, id: Id) -> Block {
        self.stretch(id, self.wanted[id].clone(), self.arithmetic.planes())
    }

    fn stretch(&self, id: Id, wanted: Range<usize>, planes: usize) -> Block {
        let tape = Tape::new(self, id);
        let fill = |machine: &mut Machine<A>, start: usize, chunk: &mut [&mut [f64]]| {
            let len = chunk[0].len();
            machine.read_long(Run::range(wanted.start + start, len), |at, span| block::write_chunk(chunk, at, span));
        };
        Block::from_chunks(planes, wanted.len(), TASK / 4, || tape.machine(), fill)
    }

    /// The listed elements of a node.
    pub fn at(&self, id: Id, indices: &[usize]) -> Block {
        let tape = Tape::new(self, id);
        let fill = |machine: &mut Machine<A>, start: usize, chunk: &mut [&mut [f64]]| {
            let mut runs = Vec::new();
            for (block, indices) in indices[start..][..chunk[0].len()].chunks(BLOCK).enumerate() {
                runs.clear();
                for stretch in indices.chunk_by(|a, b| a + 1 == *b) {
                    push_run(&mut runs, Run::range(stretch[0], stretch.len()));
                }
                block::write_chunk(chunk, block * BLOCK, machine.read(&runs));
            }
        };
        Block::from_chunks(self.arithmetic.planes(), indices.len(), TASK / 4, || tape.machine(), fill)
    }

    /// Passes every block of a window to `visit`, with its first index and the state of its task.
    /// Returns the tasks' states in order.
    pub fn stream<T: Send + Default>(&self, (id, range): Window, visit: impl Fn(&mut T, usize, Span) + Sync) -> Vec<T> {
        let tape = Tape::new(self, id);
        let task = |machine: &mut Machine<A>, task: usize| {
            let (mut state, start) = (T::default(), range.start + task * TASK);
            let len = TASK.min(range.end - start);
            machine.read_long(Run::range(start, len), |at, span| visit(&mut state, start + at, span));
            state
        };
        threads::map_init(range.len().div_ceil(TASK), || tape.machine(), task)
    }

    /// A node's values, rounded to `dtype`.
    pub fn tensor(&self, id: Id, dtype: DType) -> Tensor {
        let (tape, idle) = (Tape::new(self, id), Mutex::new(Vec::new()));
        Tensor::from_blocks(dtype, &self.formula.nodes[id].shape, |start, values| {
            let reused = idle.lock().ok().and_then(|mut idle| idle.pop());
            let mut machine = reused.unwrap_or_else(|| tape.machine());
            values.copy_from_slice(machine.read(&[Run::range(start, values.len())]).values());
            if let Ok(mut idle) = idle.lock() {
                idle.push(machine);
            }
        })
    }
}
