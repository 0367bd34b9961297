//! Matrix products, a tile of the result at a time. Factors are pulled in pieces, so the patches of a
//! convolution never exist whole.

use std::sync::{Mutex, PoisonError};

use super::Evaluation;
use super::tape::{Machine, Tape};
use crate::arithmetic::{Arithmetic, Factors};
use crate::formula::{Id, Op};
use crate::machine::threads;
use crate::tensor::block::{Block, Span, write_chunk};
use crate::tensor::layout::{Layout, Run};

const TILE: usize = 512;

/// A result of up to so many elements is one tile, which is computed where it is stored.
const WHOLE: usize = 1 << 17;

/// The most terms of a sum that one piece of the factors holds, unless an arithmetic asks for more.
const DEPTH: usize = 256;

/// A transposed factor with fewer rows is read by rows anyway.
const MIN_TRANSPOSED_ROWS: usize = 16;

/// How many nodes are searched to find a factor's memory order.
const MAX_SOURCE_DEPTH: usize = 8;

/// One thread's reader of a factor.
struct Factor<'a, A> {
    machine: Machine<'a, A>,
    planes: usize,
    /// Its columns lie together in memory, as those of `weight.T` do.
    is_transposed: bool,
    piece: Block,
    transposed: Block,
}

impl<A: Arithmetic> Factor<'_, A> {
    /// A rectangle from element `first` on, with the distances between its rows and between its columns. The
    /// factor's rows are `width` long.
    fn read(&mut self, first: usize, width: usize, [rows, columns]: [usize; 2]) -> [usize; 2] {
        self.piece.reserve(self.planes, rows * columns);
        if self.is_transposed && rows >= MIN_TRANSPOSED_ROWS {
            let runs = (first..first + columns).map(|start| Run { start, step: width as isize, len: rows });
            self.machine.read_into(runs, &mut self.piece);
            return [1, rows];
        }
        self.machine.read_into((0..rows).map(|row| Run::range(first + row * width, columns)), &mut self.piece);
        [columns, 1]
    }

    fn in_row_major_order(&mut self, steps: [usize; 2]) -> Span<'_> {
        if steps[1] == 1 {
            return self.piece.span();
        }
        self.transposed.reserve(self.planes, self.piece.len());
        self.transposed.transpose_from(self.piece.span(), steps[1]);
        self.transposed.span()
    }
}

struct Tile<'a, 'b, A> {
    factors: &'b mut [Factor<'a, A>; 2],
    /// Of the whole product.
    sizes: [usize; 3],
    batch: usize,
    rows: (usize, usize),
    columns: (usize, usize),
}

impl<A: Arithmetic> Tile<'_, '_, A> {
    fn read(&mut self, first: usize, depth: usize) -> [[usize; 2]; 2] {
        let ([m, k, n], [left, right]) = (self.sizes, &mut *self.factors);
        [
            left.read((self.batch * m + self.rows.0) * k + first, k, [self.rows.1, depth]),
            right.read((self.batch * k + first) * n + self.columns.0, n, [depth, self.columns.1]),
        ]
    }
}

impl<A: Arithmetic> Factors for Tile<'_, '_, A> {
    fn sizes(&self) -> (usize, usize, usize) {
        (self.rows.1, self.sizes[1], self.columns.1)
    }

    fn place(&self) -> (usize, usize) {
        let [m, _, n] = self.sizes;
        ((self.batch * m + self.rows.0) * n + self.columns.0, n)
    }

    fn usual_depth(&self) -> usize {
        DEPTH.max((1 << 15) / (self.rows.1 + self.columns.1))
    }

    fn piece(&mut self, first: usize, depth: usize) -> [Span<'_>; 2] {
        let (steps, [left, right]) = (self.read(first, depth), &mut *self.factors);
        [left.in_row_major_order(steps[0]), right.in_row_major_order(steps[1])]
    }

    fn strided_piece(&mut self, first: usize, depth: usize) -> [(Span<'_>, [usize; 2]); 2] {
        let steps = self.read(first, depth);
        [0, 1].map(|which| (self.factors[which].piece.span(), steps[which]))
    }
}

impl<A: Arithmetic> Evaluation<'_, A> {
    /// How far apart the sources of two elements of a node lie, if they are `step` apart in the node.
    fn step_in_memory(&self, id: Id, step: isize, depth_left: usize) -> Option<usize> {
        let node = &self.formula.nodes[id];
        let through = |layout: &Layout| layout.position(step.unsigned_abs()) as isize - layout.position(0) as isize;
        match &node.op {
            _ if step.unsigned_abs() >= node.count() || depth_left == 0 => None,
            _ if self.stored[id].is_some() => Some(step.unsigned_abs()),
            Op::Input(input) => Some(through(self.inputs[*input].layout()).unsigned_abs()),
            Op::View(layout) => self.step_in_memory(node.args[0], through(layout), depth_left - 1),
            Op::Map(_) => node.args.iter().filter_map(|&arg| self.step_in_memory(arg, step, depth_left - 1)).max(),
            _ => None,
        }
    }

    pub(super) fn contract(&self, id: Id) -> Block {
        let (node, planes) = (&self.formula.nodes[id], self.arithmetic.planes_of(id));
        let (m, k, n) = (node.shape[1], self.formula.nodes[node.args[0]].shape[2], node.shape[2]);
        let tapes = [0, 1].map(|which| Tape::new(self, node.args[which]));
        let bias = node.args.get(2).map(|&bias| Tape::new(self, bias));
        let even = |size: usize, most: usize| size.div_ceil(size.div_ceil(most));
        // Either some rows of one matrix, or whole matrices.
        let wanted = &self.wanted[id];
        let (first_batch, top) = (wanted.start / (m * n), wanted.start / n % m);
        let (batches, tall) = (wanted.len().div_ceil(m * n), m.min(wanted.len() / n));
        let height = even(tall, if n > TILE || k > 4 * TILE { TILE } else { TILE / 2 });
        let width = if tall * n <= WHOLE { n } else { even(n, (TILE * 64 / tall).clamp(TILE, 4096)) };
        let (down, across) = (tall.div_ceil(height), n.div_ceil(width));
        let is_transposed = [(0, k), (1, n)].map(|(which, width)| {
            let step = |step: usize| self.step_in_memory(node.args[which], step as isize, MAX_SOURCE_DEPTH);
            step(width) == Some(1) && step(1).is_some_and(|step| step > 1)
        });
        let factor = |which: usize| Factor {
            machine: tapes[which].machine(),
            planes: self.arithmetic.planes_of(node.args[which]),
            is_transposed: is_transposed[which],
            piece: Block::default(),
            transposed: Block::default(),
        };
        let start = || [0, 1].map(factor);
        let tile = |factors: &mut _, (batch, row, column): (usize, usize, usize), out: &mut [&mut [f64]]| {
            let (rows, columns) = ((row, height.min(top + tall - row)), (column, width.min(n - column)));
            if let Some(mut bias) = bias.as_ref().map(Tape::machine) {
                for line in 0..rows.1 {
                    let run = Run::range((batch * m + row + line) * n + column, columns.1);
                    bias.read_long(run, |at, span| write_chunk(out, line * columns.1 + at, span));
                }
            }
            self.arithmetic.contract(id, &mut Tile { factors, sizes: [m, k, n], batch, rows, columns }, out);
        };
        let place = |band: usize| (first_batch + band / down, top + band % down * height);
        let first_of = |(batch, row): (usize, usize)| (batch * m + row) * n - wanted.start;
        if across == 1 {
            let firsts: Vec<usize> = (0..batches * down).map(place).map(first_of).collect();
            return Block::from_stretches(planes, wanted.len(), &firsts, start, |factors, first, out| {
                let line = (wanted.start + first) / n;
                tile(factors, (line / m, line % m, 0), out)
            });
        }
        let result = Mutex::new(Block::to_overwrite(planes, wanted.len()));
        threads::for_each_init(batches * down * across, start, |factors, nth| {
            let ((batch, row), column) = (place(nth / across), nth % across * width);
            let (rows, columns) = (height.min(top + tall - row), width.min(n - column));
            let mut out = Block::new(planes, rows * columns);
            tile(factors, (batch, row, column), &mut out.planes_mut().collect::<Vec<_>>());
            let mut result = result.lock().unwrap_or_else(PoisonError::into_inner);
            for line in 0..rows {
                result.write(first_of((batch, row + line)) + column, out.span().slice(line * columns, columns));
            }
        });
        result.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}
