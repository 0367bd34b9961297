//! The arithmetics that a formula is evaluated in: exact, edited, with an error budget, or under a plan.

mod budget;
mod edited;
mod exact;
mod gemm;
mod simulated;
mod totals;
mod trees;
mod unit;
mod unit_in_float32;

pub(crate) use budget::{Budget, Detail, MAX_CHAIN_LENGTH, Model};
pub(crate) use edited::{Change, Edited};
pub(crate) use exact::Exact;
pub(crate) use gemm::add_strided_product;
pub(crate) use simulated::Simulated;
pub(crate) use totals::{ColumnTotals, Totals};
pub(crate) use unit::add_product as add_product_on_unit;

use crate::formula::{Id, Map, Matrices};
use crate::tensor::block::{Block, Span};

pub(crate) const MAX_PLANES: usize = 10;

/// The two factors of one tile of a matrix product.
pub(crate) trait Factors {
    /// Rows, terms and columns.
    fn sizes(&self) -> (usize, usize, usize);

    /// The index in the whole result of the tile's first element, and the distance between its rows.
    fn place(&self) -> (usize, usize);

    /// How many terms at a time suit the cache.
    fn usual_depth(&self) -> usize;

    /// `depth` columns of the left factor and as many rows of the right one, both row-major.
    fn piece(&mut self, first: usize, depth: usize) -> [Span<'_>; 2];

    /// The same in whichever order is quicker to read, each with the distances between its rows and its columns.
    fn strided_piece(&mut self, first: usize, depth: usize) -> [(Span<'_>, [usize; 2]); 2];
}

type Merger<Sum> = fn(&mut Sum, &Sum);

/// What the interpreter asks of an arithmetic. With more than one plane, plane 1 is a variance.
/// A plane that a method leaves alone stays zero.
pub(crate) trait Arithmetic: Sync {
    /// A sum in progress.
    type Sum: Clone + Send;

    fn planes(&self) -> usize {
        1
    }

    /// How many of the planes can be other than zero in one node.
    fn planes_of(&self, _id: Id) -> usize {
        self.planes()
    }

    /// Completes an input or a constant whose values are in plane 0.
    fn leaf(&self, _id: Id, _block: &mut Block) {}

    fn map(&self, id: Id, map: Map, args: &[Span], out: &mut Block);

    fn start_sum(&self, id: Id, terms: usize) -> Self::Sum;

    /// Tells a reduction's sum which of the results it is.
    fn place_sum(&self, _sum: &mut Self::Sum, _result: usize) {}

    fn add_terms(&self, sum: &mut Self::Sum, terms: Span);

    /// Joins a sum with the one that follows it, if sums may be computed in pieces.
    fn merger(&self) -> Option<Merger<Self::Sum>> {
        None
    }

    fn finish_sum(&self, id: Id, sum: &Self::Sum, element: &mut [f64; MAX_PLANES]);

    /// A function that builds the sum from its terms' totals, if their order does not matter.
    fn sum_of_totals(&self, _id: Id, _terms: usize) -> Option<impl Fn(Totals) -> Self::Sum + Sync> {
        None::<fn(Totals) -> Self::Sum>
    }

    /// In a line whose largest or smallest term is `best`, the other term that matters most to the result.
    fn runner_up(&self, _terms: Span, best: usize) -> usize {
        best
    }

    /// Adds a tile of a matrix product to zeros, or to a plan's bias.
    fn contract(&self, id: Id, factors: &mut dyn Factors, out: &mut [&mut [f64]]);

    /// Completes the results of one matrix, whose values are in plane 0.
    fn factorized(&self, _id: Id, _matrices: Matrices, _matrix: Span, _out: &mut [&mut [f64]]) {}

    /// Adds the error that uncertain indices cause in the gathered values `out`.
    fn gathered(&self, _id: Id, _index: Span, _out: &mut Block) {}

    /// Gives `add` the variances that doubtful indices cause in a line of `size` places: for the place of one update,
    /// or with None for every place.
    fn misplaced(&self, _size: usize, _index: Span, _updates: Span, _add: &mut dyn FnMut(Option<usize>, f64)) {}

    /// Whether [`Arithmetic::may_swap`] can hold for any keys of a selection.
    fn doubts_order(&self, _id: Id) -> bool {
        false
    }

    /// Whether a right kernel may order two keys the other way.
    fn may_swap(&self, _id: Id, _keys: Span, _first: usize, _second: usize) -> bool {
        false
    }
}

/// The variance of a selected index into `size` keys that is in doubt. It is as large as the line, and its last digits
/// say by how many `ranks` its key may move: `size` if it may drop out of the selection.
pub(crate) fn doubtful_index(size: usize, ranks: usize) -> f64 {
    (size as f64).powi(2) + ranks as f64
}

/// Undoes [`doubtful_index`]. None if the key may drop out, or if the doubt has another cause.
fn ranks_in_doubt(variance: f64, size: usize) -> Option<usize> {
    let ranks = variance - (size as f64).powi(2);
    ((1.0..size as f64).contains(&ranks) && ranks.fract() == 0.0).then_some(ranks as usize)
}

/// The value planes of a map's arguments; short lists repeat.
fn values_of<'a>(args: &[Span<'a>]) -> [&'a [f64]; 3] {
    [0, 1, 2].map(|which| args[which % args.len()].values())
}

/// The pieces that cover `terms` terms, as first term and depth.
fn pieces(terms: usize, depth: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..terms).step_by(depth.max(1)).map(move |first| (first, depth.max(1).min(terms - first)))
}
