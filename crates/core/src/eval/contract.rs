//! Matrix products, a tile of the result at a time. Factors are pulled in pieces, so the patches of a
//! convolution never exist whole.

use std::sync::Mutex;

use rayon::prelude::*;

use super::Evaluation;
use super::tape::{Machine, Tape};
use crate::arithmetic::{Arithmetic, Factors};
use crate::formula::Id;
use crate::tensor::block::{Block, Span};
use crate::tensor::layout::Run;

const TILE: usize = 512;

/// The most terms of a sum that one piece of the factors holds, unless an arithmetic asks for more.
const DEPTH: usize = 256;

struct Tile<'a, 'b, A> {
    machines: &'b mut [Machine<'a, A>; 2],
    pieces: &'b mut [Block; 2],
    planes: usize,
    /// Of the whole product.
    sizes: [usize; 3],
    batch: usize,
    rows: (usize, usize),
    columns: (usize, usize),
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
        let [m, k, n] = self.sizes;
        for (piece, len) in self.pieces.iter_mut().zip([self.rows.1 * depth, depth * self.columns.1]) {
            piece.reserve(self.planes, len);
        }
        let left = (0..self.rows.1).map(|row| Run::range((self.batch * m + self.rows.0 + row) * k + first, depth));
        self.machines[0].read_into(left, &mut self.pieces[0]);
        let right =
            (first..first + depth).map(|term| Run::range((self.batch * k + term) * n + self.columns.0, self.columns.1));
        self.machines[1].read_into(right, &mut self.pieces[1]);
        [self.pieces[0].span(), self.pieces[1].span()]
    }
}

impl<A: Arithmetic> Evaluation<'_, A> {
    pub(super) fn contract(&self, id: Id) -> Block {
        let (node, planes) = (&self.formula.nodes[id], self.arithmetic.planes());
        let (m, k, n) = (node.shape[1], self.formula.nodes[node.args[0]].shape[2], node.shape[2]);
        let tapes = [0, 1].map(|which| Tape::new(self, node.args[which]));
        let bias = node.args.get(2).map(|&bias| Tape::new(self, bias));
        let even = |size: usize, most: usize| size.div_ceil(size.div_ceil(most));
        // Either some rows of one matrix, or whole matrices.
        let wanted = &self.wanted[id];
        let (first_batch, top) = (wanted.start / (m * n), wanted.start / n % m);
        let (batches, tall) = (wanted.len().div_ceil(m * n), m.min(wanted.len() / n));
        let (height, width) = (even(tall, TILE), even(n, (TILE * 64 / tall).clamp(TILE, 4096)));
        let (down, across) = (tall.div_ceil(height), n.div_ceil(width));
        let result = Mutex::new(Block::new(planes, wanted.len()));
        let start = || (tapes.each_ref().map(Tape::machine), <[Block; 2]>::default());
        (0..batches * down * across).into_par_iter().for_each_init(start, |(machines, pieces), tile| {
            let (batch, row, column) =
                (first_batch + tile / (down * across), top + tile / across % down * height, tile % across * width);
            let (rows, columns) = ((row, height.min(top + tall - row)), (column, width.min(n - column)));
            let mut out = Block::new(planes, rows.1 * columns.1);
            if let Some(bias) = &bias {
                let lines = (row..row + rows.1).map(|line| Run::range((batch * m + line) * n + column, columns.1));
                bias.machine().read_into(lines, &mut out);
            }
            self.arithmetic.contract(
                id,
                &mut Tile { machines, pieces, planes, sizes: [m, k, n], batch, rows, columns },
                &mut out,
            );
            let mut result = result.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
            for line in 0..rows.1 {
                let at = (batch * m + row + line) * n + column - wanted.start;
                result.write(at, out.span().slice(line * columns.1, columns.1));
            }
        });
        result.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}
