//! Joins the slices that a loop writes one by one.
//!
//! Each step of a recurrence writes one slice of its result, and the gradient of a slice is a whole tensor that is zero
//! elsewhere. Taken as they are, T steps would cost T times the whole tensor.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::{Builder, Formula, Id, Map, Op};
use crate::Result;

/// Fewer steps than this cost little, and stay as the reference has them.
const FEWEST_STEPS: usize = 8;

/// Some columns of a node, seen as a matrix.
#[derive(Clone)]
struct Piece {
    source: Id,
    columns: Range<usize>,
}

/// A node as a matrix whose columns are those of other nodes.
struct Joined {
    rows: usize,
    /// From left to right: how many columns, and the pieces that add up to them.
    bands: Vec<(usize, Vec<Piece>)>,
    /// Whole nodes that are added to that.
    addends: Vec<Id>,
}

impl Formula {
    fn columns(&self, id: Id, rows: usize) -> usize {
        self.nodes[id].count() / rows
    }

    /// If a view takes consecutive columns of its argument, the first of them.
    fn first_column(&self, id: Id, rows: usize) -> Option<usize> {
        let node = &self.nodes[id];
        let Op::View(layout) = &node.op else { return None };
        let (own, all) = (self.columns(id, rows), self.columns(node.args[0], rows));
        let is_slice = match *layout.axes() {
            [(_, 1)] if rows == 1 || own == all => true,
            [(count, pitch)] => own == 1 && (count, pitch) == (rows, all as isize),
            [(len, 1), (count, pitch)] => (len, count, pitch) == (own, rows, all as isize),
            _ => false,
        };
        let first = layout.position(0);
        (is_slice && all * rows == self.nodes[node.args[0]].count() && first + own <= all).then_some(first)
    }

    /// How many rows the splice behind some views has.
    fn spliced_rows(&self, id: Id) -> Option<usize> {
        let node = &self.nodes[self.behind_views(id)];
        let Op::Splice { axis, .. } = node.op else { return None };
        Some(node.around(axis).0).filter(|&rows| rows > 0 && self.nodes[id].count().is_multiple_of(rows))
    }

    /// What a node's columns are copies of, from left to right, and how many splices lie on the way there.
    fn pieces(&self, root: Id, rows: usize) -> (Vec<Piece>, usize) {
        let (mut pending, mut found, mut splices) = (vec![(root, 0..self.columns(root, rows))], Vec::new(), 0);
        while let Some((id, columns)) = pending.pop() {
            let node = &self.nodes[id];
            match &node.op {
                _ if let Some(first) = self.first_column(id, rows) => {
                    pending.push((node.args[0], first + columns.start..first + columns.end))
                }
                Op::Splice { axis, segments }
                    if node.around(*axis).0 == rows
                        && segments.iter().all(|own| own.run.step == 1 || own.run.len == 1) =>
                {
                    let inner = node.around(*axis).2;
                    for segment in segments.iter().rev() {
                        let (start, from) = (segment.at * inner, segment.run.start * inner);
                        let shared = columns.start.max(start)..columns.end.min(start + segment.run.len * inner);
                        if !shared.is_empty() {
                            pending.push((
                                node.args[segment.part],
                                shared.start - start + from..shared.end - start + from,
                            ));
                        }
                    }
                    splices += 1;
                }
                _ => found.push(Piece { source: id, columns }),
            }
        }
        (found, splices)
    }

    fn is_zero(&self, piece: &Piece) -> bool {
        self.nodes[piece.source].constant() == Some(0.0)
    }

    /// A node that is read through many splices in a row.
    fn nested_splices(&self, id: Id) -> Option<Joined> {
        let rows = self.spliced_rows(id)?;
        let (pieces, splices) = self.pieces(id, rows);
        let bands = pieces.into_iter().map(|piece| (piece.columns.len(), vec![piece])).collect();
        (splices >= FEWEST_STEPS).then_some(Joined { rows, bands, addends: Vec::new() })
    }

    /// A sum of many tensors that are each zero but for a slice. `is_inner` marks the additions that only it reads.
    fn padded_terms(&self, root: Id, is_inner: &[bool]) -> Option<Joined> {
        let (mut pending, mut terms) = (self.nodes[root].args.clone(), Vec::new());
        while let Some(id) = pending.pop() {
            if is_inner[id] { pending.extend(&self.nodes[id].args) } else { terms.push(id) }
        }
        let rows = terms.iter().find_map(|&term| self.spliced_rows(term))?;
        let (mut by_start, mut addends, mut padded) = (BTreeMap::<usize, Vec<Piece>>::new(), Vec::new(), 0);
        for term in terms {
            let (pieces, mut start) = (self.pieces(term, rows).0, 0);
            if !pieces.iter().any(|piece| self.is_zero(piece)) {
                addends.push(term);
                continue;
            }
            for piece in pieces {
                start += piece.columns.len();
                if !self.is_zero(&piece) {
                    by_start.entry(start - piece.columns.len()).or_default().push(piece);
                }
            }
            padded += 1;
        }
        let (mut bands, mut end) = (Vec::new(), 0);
        for (start, pieces) in by_start {
            let len = pieces[0].columns.len();
            (start >= end && pieces.iter().all(|piece| piece.columns.len() == len)).then_some(())?;
            bands.extend([(start - end, Vec::new()), (len, pieces)]);
            end = start + len;
        }
        bands.push((self.columns(root, rows) - end, Vec::new()));
        (padded >= FEWEST_STEPS).then_some(Joined { rows, bands, addends })
    }

    /// The same formula, with a cost that grows as its number of steps does.
    pub fn with_slices_joined(self) -> Result<Self> {
        let mut uses = vec![0usize; self.nodes.len()];
        let (mut needed, mut is_inner) = (vec![false; uses.len()], vec![false; uses.len()]);
        for root in self.all_roots() {
            (needed[root], uses[root]) = (true, 2);
        }
        self.ancestry(&self.all_roots()).flat_map(|(_, node)| &node.args).for_each(|&arg| uses[arg] += 1);
        let is_addition = |id: Id| self.nodes[id].op == Op::Map(Map::Add) && self.nodes[id].count() > 0;
        for (_, node) in self.ancestry(&self.all_roots()).filter(|(id, _)| is_addition(*id)) {
            let is_plain = |arg: Id| is_addition(arg) && uses[arg] == 1 && self.origin(arg).cast.is_none();
            node.args.iter().for_each(|&arg| is_inner[arg] = is_plain(arg));
        }
        let mut all = HashMap::new();
        for (id, node) in self.nodes.iter().enumerate().rev() {
            let joined = match () {
                _ if !needed[id] => continue,
                _ if is_addition(id) => (!is_inner[id]).then(|| self.padded_terms(id, &is_inner)).flatten(),
                _ => (node.count() > 0).then(|| self.nested_splices(id)).flatten(),
            };
            let Some(joined) = joined else {
                node.args.iter().for_each(|&arg| needed[arg] = true);
                continue;
            };
            let pieces = joined.bands.iter().flat_map(|band| &band.1).map(|piece| &piece.source);
            pieces.chain(&joined.addends).for_each(|&source| needed[source] = true);
            all.insert(id, joined);
        }
        if all.is_empty() {
            return Ok(self);
        }
        let replace = |f: &Builder, id, moved: &[Id]| all.get(&id).map(|own| self.build(f, id, own, moved)).transpose();
        // The second pass drops what the first has left unused.
        Ok(self.rewrite(replace)?.0.rewrite(|_, _, _| Ok(None))?.0)
    }

    fn build(&self, f: &Builder, id: Id, Joined { rows, bands, addends }: &Joined, moved: &[Id]) -> Result<Id> {
        let node = &self.nodes[id];
        let of_piece = |Piece { source, columns }: &Piece| {
            let matrix = f.reshape(moved[*source], &[*rows, self.columns(*source, *rows)])?;
            f.slice(matrix, 1, columns.start, 1, columns.len())
        };
        let of_band = |(len, pieces): &(usize, Vec<Piece>)| {
            let sum = pieces.iter().map(of_piece).reduce(|sum, next| f.add(sum?, next?));
            sum.unwrap_or_else(|| f.constant(0.0, &[*rows, *len], node.integer))
        };
        let bands = bands.iter().filter(|band| band.0 > 0).map(of_band).collect::<Result<Vec<_>>>()?;
        let joined = f.reshape(f.concat(&bands, 1)?, &node.shape)?;
        let sum = addends.iter().try_fold(joined, |sum, &addend| f.add(sum, moved[addend]))?;
        // A cast in the reference still needs a place to round.
        if self.origin(id).cast.is_some() && addends.is_empty() { f.unary(Map::Cast, sum) } else { Ok(sum) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::eval::Schedule;
    use crate::formula::Output;
    use crate::numbers::random::Key;
    use crate::{DType, Draw};

    /// The steps of `x` written in place, and summed as their gradients are.
    fn loops(rows: usize, steps: usize) -> Result<Formula> {
        let (f, shape) = (Builder::default(), [rows, steps, 3]);
        let x = f.input("x", DType::Float64, &shape, false)?;
        let with_step = |base: Id, step: usize, value: Id| {
            f.concat(&[f.slice(base, 1, 0, 1, step)?, value, f.slice(base, 1, step + 1, 1, steps - step - 1)?], 1)
        };
        let (mut written, mut summed) = (x, f.mul(x, 5.0)?);
        for step in (0..steps - 1).chain([2]) {
            let next = f.unary(Map::Tanh, f.slice(written, 1, step, 1, 1)?)?;
            written = with_step(written, step + 1, next)?;
            summed = f.add(summed, with_step(f.constant(0.0, &shape, false)?, step, next)?)?;
        }
        f.finish([written, summed].map(|node| Output::new("y", node, DType::Float64)).into())
    }

    #[test]
    fn the_values_stay_and_the_work_grows_as_the_steps_do() {
        for rows in [1, 4] {
            let (formula, x) =
                (loops(rows, 40).unwrap(), [Draw::NORMAL.tensor(Key::new(0), DType::Float64, &[rows, 40, 3])]);
            let [before, after] =
                [formula.clone(), formula.with_slices_joined().unwrap()].map(|f| f.truth(&x).unwrap());
            for (before, after) in before.iter().zip(after) {
                assert!(before.to_vec().iter().zip(after.to_vec()).all(|(a, b)| (a - b).abs() < 1e-14));
            }
            let work = |steps| {
                let joined = loops(rows, steps).unwrap().with_slices_joined().unwrap();
                Schedule::new(&joined, &joined.roots()).work
            };
            assert!(work(400) < 11 * work(40));
        }
    }
}
