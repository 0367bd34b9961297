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
mod reduce;
mod replay;
mod schedule;
mod slices;
mod tape;
mod windows;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rayon::prelude::*;

pub(crate) use adjoint::Linearised;
pub(crate) use demand::Demand;
pub(crate) use indexing::rank;
pub(crate) use replay::{Replay, Unedited};
pub(crate) use schedule::Schedule;
pub(crate) use slices::Slices;
pub(crate) use windows::Windows;

use crate::arithmetic::Arithmetic;
use crate::formula::{Formula, Id, Matrices, Op};
use crate::tensor::block::{self, Block, Span};
use crate::tensor::layout::{Run, push_run};
use crate::tensor::{BLOCK, TASK};
use crate::{DType, Result, Tensor, ensure};
use tape::{Machine, Tape};

/// The most memory that stored nodes may take at once.
const MEMORY_LIMIT: usize = 12 << 30;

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
    pub fn bytes(&self) -> usize {
        self.stored.iter().flatten().map(|block| 8 * block.span().planes * block.len()).sum()
    }
}

impl<'a, A: Arithmetic + Clone> Evaluation<'a, A> {
    /// Computes and stores what is needed to read the roots.
    pub fn new(formula: &'a Formula, inputs: &'a [Tensor], arithmetic: A, roots: &[Id]) -> Result<Self> {
        Self::within_limit(formula, inputs, arithmetic, roots, Demand::whole(formula))
    }

    /// Computes and stores what is needed to read a stretch of one root.
    pub fn window(
        formula: &'a Formula,
        inputs: &'a [Tensor],
        arithmetic: A,
        (root, range): (Id, Range<usize>),
    ) -> Result<Self> {
        Self::within_limit(formula, inputs, arithmetic, &[root], Demand::window(formula, root, range))
    }

    /// The same for a stretch of each of several roots.
    pub fn windows(
        formula: &'a Formula,
        inputs: &'a [Tensor],
        arithmetic: A,
        windows: &[(Id, Range<usize>)],
    ) -> Result<Self> {
        let roots: Vec<Id> = windows.iter().map(|window| window.0).collect();
        Self::within_limit(formula, inputs, arithmetic, &roots, Demand::windows(formula, windows.iter().cloned()))
    }

    fn within_limit(
        formula: &'a Formula,
        inputs: &'a [Tensor],
        arithmetic: A,
        roots: &[Id],
        demand: Demand,
    ) -> Result<Self> {
        let schedule = Schedule::under(formula, roots, &demand);
        let bytes = schedule.peak_of(&demand).saturating_mul(8 * arithmetic.planes());
        ensure!(
            bytes <= MEMORY_LIMIT,
            TooLarge: "the truth needs {} GiB of intermediates; the limit is {}",
            bytes >> 30,
            MEMORY_LIMIT >> 30
        );
        formula.check_inputs(inputs)?;
        let parts = parts::parts(formula, &schedule, &demand, arithmetic.planes());
        let mut evaluation = Self::empty(formula, inputs, arithmetic, demand);
        match parts {
            Some(parts) => evaluation.store_in_parts(&schedule.kept(), parts),
            None => evaluation.store(&schedule, |_, compute| Arc::new(compute())),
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

    /// Reads the same stored nodes, and computes the fused ones in another arithmetic with as many planes.
    pub fn continued_in(&self, arithmetic: A) -> Self {
        Self::resumed(self.formula, self.inputs, arithmetic, self.kept())
    }

    fn compute(&self, id: Id) -> Block {
        match self.formula.nodes[id].op {
            _ if self.wanted[id].is_empty() => Block::new(self.arithmetic.planes(), 0),
            Op::Reduce { fold, axis } => self.reduce(id, fold, axis),
            Op::Scan { fold, axis } => self.scan(id, fold, axis),
            Op::Contract => self.contract(id),
            Op::Scatter { axis, add } => self.scatter(id, axis, add),
            Op::Select { axis, descending } => self.select(id, axis, descending),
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
                indices.iter().for_each(|&index| push_run(&mut runs, Run::range(index, 1)));
                block::write_chunk(chunk, block * BLOCK, machine.read(&runs));
            }
        };
        Block::from_chunks(self.arithmetic.planes(), indices.len(), TASK / 4, || tape.machine(), fill)
    }

    /// Passes every block of a node to `visit`, with its first index and the state of its task.
    /// Returns the tasks' states in order.
    pub fn stream<T: Send + Default>(&self, id: Id, visit: impl Fn(&mut T, usize, Span) + Sync) -> Vec<T> {
        self.stream_until((id, 0..self.formula.nodes[id].count()), &AtomicBool::new(false), visit)
    }

    /// Like [`Evaluation::stream`], for a stretch of the node. It starts no task once `stop` is set.
    pub fn stream_until<T: Send + Default>(
        &self,
        (id, range): (Id, Range<usize>),
        stop: &AtomicBool,
        visit: impl Fn(&mut T, usize, Span) + Sync,
    ) -> Vec<T> {
        let tape = Tape::new(self, id);
        let task = |machine: &mut Machine<A>, task: usize| {
            let (mut state, start) = (T::default(), range.start + task * TASK);
            let len = if stop.load(Ordering::Relaxed) { 0 } else { TASK.min(range.end - start) };
            machine.read_long(Run::range(start, len), |at, span| visit(&mut state, start + at, span));
            state
        };
        (0..range.len().div_ceil(TASK)).into_par_iter().map_init(|| tape.machine(), task).collect()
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
