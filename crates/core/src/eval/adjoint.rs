//! A backward pass through a formula, for a stretch of one result.
//!
//! Give each element of each step a factor `1 + e`. One pass gives the derivative of a weighted sum of the result by
//! every such `e`.

use std::ops::Range;
use std::sync::Arc;

use super::indexing::copies;
use super::tape::Tape;
use super::{Demand, Evaluation, Schedule};
use crate::Tensor;
use crate::arithmetic::{Exact, add_strided_product};
use crate::formula::{Fold, Formula, Id, Map, Op, Segment};
use crate::machine::memory::Buffer;
use crate::machine::simd::{Aligned, pick, position_of, total_of, vectorised};
use crate::tensor::BLOCK;
use crate::tensor::block::Block;
use crate::tensor::layout::{Layout, Run, wrapped};

/// The most elements that the steps of a backward pass may have in all.
const MAX_ELEMENTS: usize = 1 << 24;

/// An input counts as a step if no more than this many of its elements are read for each of the result's.
const MAX_READS_PER_RESULT: usize = 8;

/// The right factor of a matrix product is read in pieces of this many elements.
const PIECE: usize = 1 << 20;

pub(crate) struct Linearised<'a> {
    evaluation: Evaluation<'a, Exact>,
    root: Id,
    range: Range<usize>,
    is_step: Vec<bool>,
    /// For each node, whether it is a step or depends on one.
    follows_a_step: Vec<bool>,
}

/// The derivatives by the elements of each node that are in demand. Empty until something flows there.
struct Adjoints<'a> {
    wanted: &'a [Range<usize>],
    all: Vec<Buffer<f64>>,
}

impl Adjoints<'_> {
    /// A node's, and the index of the first.
    fn of(&mut self, id: Id) -> (&mut [f64], usize) {
        if self.all[id].is_empty() {
            self.all[id] = Buffer::zeroed(self.wanted[id].len());
        }
        (&mut self.all[id], self.wanted[id].start)
    }
}

/// A masked element is infinite and has no effect.
#[inline(always)]
fn product(a: f64, b: f64) -> f64 {
    pick((a * b).abs() < f64::INFINITY, a * b, 0.0)
}

fn add_all(to: &mut [f64], amounts: &[f64]) {
    vectorised!({ to.iter_mut().zip(amounts).for_each(|(to, amount)| *to += amount) });
}

impl<'a> Linearised<'a> {
    /// None if that takes too much memory, or if a factorization or a running product or maximum is in the way.
    pub fn new(formula: &'a Formula, inputs: &'a [Tensor], root: Id, range: Range<usize>) -> Option<Self> {
        let demand = Demand::window(formula, root, range.clone());
        let [mut is_step, mut follows_a_step] = [0, 1].map(|_| vec![false; formula.nodes.len()]);
        let mut elements = 0;
        for (id, node) in formula.ancestry(&[root]).filter(|(id, _)| !demand.0[*id].is_empty()) {
            is_step[id] = match node.op {
                Op::Factorize(_) | Op::Scan { fold: Fold::Product | Fold::Max | Fold::Min, .. } => return None,
                Op::Input(_) => !node.integer && demand.0[id].len() <= MAX_READS_PER_RESULT * range.len(),
                _ => node.rounds() || id == root,
            };
            follows_a_step[id] = is_step[id] || (!node.integer && node.args.iter().any(|&arg| follows_a_step[arg]));
            if !node.args.is_empty() && (!node.is_fused() || (follows_a_step[id] && node.map().is_some())) {
                elements += demand.0[id].len();
            }
        }
        (elements <= MAX_ELEMENTS).then_some(())?;
        let mut evaluation = Evaluation::empty(formula, inputs, Exact, demand.clone());
        for stage in Schedule::under(formula, &[root], &demand).stages {
            evaluation.stored[stage.node] = Some(Arc::new(evaluation.compute(stage.node)));
        }
        Some(Self { evaluation, root, range, is_step, follows_a_step })
    }

    fn values(&self, id: Id, range: Range<usize>) -> Block {
        self.evaluation.stretch(id, range, 1)
    }

    /// Calls `visit` with each step, the index of an element, and the derivatives for the elements from there on. A
    /// constant has one element, and is visited for each of its uses.
    pub fn pull_back(&self, upstream: &[f64], mut visit: impl FnMut(Id, usize, &[f64])) {
        let (formula, wanted) = (self.evaluation.formula, &self.evaluation.wanted);
        let mut adjoints = Adjoints { wanted, all: formula.nodes.iter().map(|_| Buffer::default()).collect() };
        let (seed, first) = adjoints.of(self.root);
        seed[self.range.start - first..][..upstream.len()].copy_from_slice(upstream);
        for id in (0..=self.root).rev() {
            let mut own = std::mem::take(&mut adjoints.all[id]);
            if own.is_empty() {
                continue;
            }
            match formula.nodes[id].op {
                Op::Map(map) => self.through_map(id, map, &own, &mut adjoints, &mut visit),
                Op::Contract => self.through_product(id, &own, &mut adjoints),
                Op::Splice { axis, ref segments } => self.through_splice(id, (axis, segments), &own, &mut adjoints),
                Op::View(ref layout) if !self.is_step[id] && self.is_only_reshaped(id, layout, &adjoints) => {
                    adjoints.all[formula.nodes[id].args[0]] = own;
                    continue;
                }
                _ => self.through_indices(id, &own, &mut adjoints),
            }
            if self.is_step[id] {
                let all = Run::range(wanted[id].start, own.len());
                Tape::new(&self.evaluation, id).machine().read_long(all, |at, values| {
                    let pairs = own[at..].iter_mut().zip(values.values());
                    vectorised!({ pairs.for_each(|(own, &value)| *own = product(*own, value)) });
                });
                visit(id, wanted[id].start, &own);
            }
        }
    }

    /// Whether a view's derivatives are all that its argument has so far, element for element.
    fn is_only_reshaped(&self, id: Id, layout: &Layout, adjoints: &Adjoints) -> bool {
        let (arg, wanted) = (self.evaluation.formula.nodes[id].args[0], &self.evaluation.wanted);
        layout.is_identity() && wanted[id] == wanted[arg] && self.follows_a_step[arg] && adjoints.all[arg].is_empty()
    }

    fn through_map(
        &self,
        id: Id,
        map: Map,
        own: &[f64],
        adjoints: &mut Adjoints,
        visit: &mut impl FnMut(Id, usize, &[f64]),
    ) {
        let (nodes, range) = (&self.evaluation.formula.nodes, &self.evaluation.wanted[id]);
        let tapes: Vec<_> = nodes[id].args.iter().chain([&id]).map(|&arg| Tape::new(&self.evaluation, arg)).collect();
        let mut machines: Vec<_> = tapes.iter().map(Tape::machine).collect();
        let constant = |arg: Id| nodes[arg].constant().filter(|_| !nodes[arg].integer);
        let (Aligned(slopes), mut totals) = (&mut Aligned([0.0; BLOCK]), [0.0; 3]);
        for (own, start) in own.chunks(BLOCK).zip(range.clone().step_by(BLOCK)) {
            let read = machines.iter_mut().map(|machine| machine.read(&[Run::range(start, own.len())]).values());
            let (args, slopes) = (read.collect::<Vec<_>>(), &mut slopes[..own.len()]);
            for (which, &arg) in nodes[id].args.iter().enumerate() {
                if !self.follows_a_step[arg] && constant(arg).is_none() {
                    continue;
                }
                match map {
                    // The derivatives of these functions describe errors, not values.
                    Map::Settled | Map::Doubted => slopes.fill(f64::from(which == 0)),
                    _ => map.slopes(which, &args, slopes),
                }
                vectorised!({ slopes.iter_mut().zip(own).for_each(|(slope, &own)| *slope = product(*slope, own)) });
                if constant(arg).is_some() {
                    totals[which] += total_of(slopes, |passed| passed);
                } else {
                    let (to, first) = adjoints.of(arg);
                    add_all(&mut to[start - first..], slopes);
                }
            }
        }
        for (&arg, total) in nodes[id].args.iter().zip(totals) {
            constant(arg).into_iter().for_each(|value| visit(arg, 0, &[product(total, value)]));
        }
    }

    fn through_product(&self, id: Id, own: &[f64], adjoints: &mut Adjoints) {
        let (nodes, range) = (&self.evaluation.formula.nodes, &self.evaluation.wanted[id]);
        let ([left, right], m, n) = ([nodes[id].args[0], nodes[id].args[1]], nodes[id].shape[1], nodes[id].shape[2]);
        let (k, rows) = (nodes[left].shape[2], m.min(range.len() / n));
        for (own, row) in own.chunks(rows * n).zip((range.start / n..).step_by(rows)).filter(|_| k > 0) {
            let matrix = row / m * k * n;
            if self.follows_a_step[left] {
                let ((to, first), depth) = (adjoints.of(left), (PIECE / n).max(1));
                for term in (0..k).step_by(depth) {
                    let piece = self.values(right, matrix + term * n..matrix + (term + depth).min(k) * n);
                    let (sizes, to) = ([rows, n, piece.len() / n], &mut to[row * k + term - first..]);
                    add_strided_product(sizes, (to, [k, 1]), (own, [n, 1]), (piece.span().values(), [1, n]));
                }
            }
            if self.follows_a_step[right] {
                let (factor, (to, first)) = (self.values(left, row * k..(row + rows) * k), adjoints.of(right));
                let to = &mut to[matrix - first..];
                add_strided_product([k, rows, n], (to, [n, 1]), (factor.span().values(), [1, k]), (own, [n, 1]));
            }
        }
    }

    fn through_splice(&self, id: Id, (axis, segments): (usize, &[Segment]), own: &[f64], adjoints: &mut Adjoints) {
        let (formula, range) = (self.evaluation.formula, &self.evaluation.wanted[id]);
        for (at, part, from) in copies(formula, id, (axis, segments), range).filter(|copy| self.follows_a_step[copy.1])
        {
            let (to, first) = adjoints.of(part);
            add_all(&mut to[from.start - first..], &own[at - range.start..][..from.len()]);
        }
    }

    /// For the other nodes whose elements are copies or sums of their arguments' elements.
    fn through_indices(&self, id: Id, own: &[f64], adjoints: &mut Adjoints) {
        let (nodes, wanted) = (&self.evaluation.formula.nodes, &self.evaluation.wanted);
        let (node, range) = (&nodes[id], wanted[id].clone());
        let elements = || range.clone().zip(own.iter().copied());
        // The element of another node that differs from one of this node only along an axis.
        let moved = |(from, index): (Id, usize), axis: usize, to: Id, along: usize| {
            let (_, size, inner) = nodes[from].around(axis);
            (index / (size * inner) * nodes[to].shape[axis] + along) * inner + index % inner
        };
        for (which, &arg) in node.args.iter().enumerate().filter(|(_, arg)| self.follows_a_step[**arg]) {
            let (to, first) = adjoints.of(arg);
            let mut add = |index: usize, amount: f64| to[index - first] += amount;
            match node.op {
                Op::View(ref layout) => {
                    let mut rest = own;
                    layout.carry(Run::range(range.start, range.len()), |run| {
                        let own = rest.split_off(..run.len).unwrap_or_default();
                        match run.step {
                            0 => to[run.start - first] += total_of(own, |amount| amount),
                            1 => add_all(&mut to[run.start - first..], own),
                            _ => run.indices().zip(own).for_each(|(index, amount)| to[index - first] += amount),
                        }
                    });
                }
                Op::Reduce { fold: Fold::Sum, axis } => {
                    let ((_, size, inner), mut rest) = (nodes[arg].around(axis), own);
                    while !rest.is_empty() {
                        let index = range.end - rest.len();
                        let own = rest.split_off(..rest.len().min(inner - index % inner)).unwrap_or_default();
                        let terms =
                            to.get_mut(moved((id, index), axis, arg, 0).wrapping_sub(first)..).unwrap_or_default();
                        match own {
                            [amount] if inner == 1 => terms.iter_mut().take(size).for_each(|to| *to += amount),
                            _ => terms.chunks_mut(inner).take(size).for_each(|row| add_all(row, own)),
                        }
                    }
                }
                Op::Reduce { fold, axis } => {
                    let (_, size, inner) = nodes[arg].around(axis);
                    let [terms, results] = [arg, id].map(|id| self.values(id, wanted[id].clone()));
                    let all = terms.span().values();
                    for ((index, amount), &result) in elements().zip(results.span().values()) {
                        let places = (moved((id, index), axis, arg, 0)..).step_by(inner).take(size);
                        let mut terms = places.map(|place| (place, all[place - first]));
                        match fold {
                            Fold::Max | Fold::Min if inner == 1 => {
                                let start = moved((id, index), axis, arg, 0);
                                let found = position_of(&all[start - first..][..size], result);
                                found.into_iter().for_each(|at| add(start + at, amount))
                            }
                            Fold::Product => terms.for_each(|(place, term)| add(place, product(amount, result / term))),
                            _ => terms.find(|term| term.1 == result).into_iter().for_each(|term| add(term.0, amount)),
                        }
                    }
                }
                Op::Scan { axis, .. } => {
                    let ((_, size, inner), mut later) = (node.around(axis), own.to_vec());
                    for at in (0..own.len()).rev() {
                        later[at] += if at / inner % size + 1 < size { later[at + inner] } else { 0.0 };
                        add(range.start + at, later[at]);
                    }
                }
                Op::Gather { axis } if which == 0 => {
                    let indices = self.values(node.args[1], range.clone());
                    for ((index, amount), &along) in elements().zip(indices.span().values()) {
                        add(moved((id, index), axis, arg, wrapped(along, nodes[arg].shape[axis]).unwrap_or(0)), amount);
                    }
                }
                Op::Scatter { axis, add: adds } if which != 1 => {
                    let (places, size) = (node.args[1], node.shape[axis]);
                    let slabs = |at: usize| {
                        at / (size * node.around(axis).2) * nodes[places].shape[axis..].iter().product::<usize>()
                    };
                    let updates = slabs(range.start)..slabs(range.end);
                    let (indices, mut rest) = (self.values(places, updates.clone()), own.to_vec());
                    for (update, &along) in updates.zip(indices.span().values()).rev() {
                        let Some(along) = wrapped(along, size) else { continue };
                        let amount = &mut rest[moved((places, update), axis, id, along) - range.start];
                        let amount = if adds { *amount } else { std::mem::take(amount) };
                        (which == 2).then(|| add(update, amount));
                    }
                    range.clone().zip(rest).filter(|_| which == 0).for_each(|(index, amount)| add(index, amount));
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formula::{Builder, Output};
    use crate::numbers::random::Key;
    use crate::{DType, Draw};

    #[test]
    fn each_derivative_is_what_a_small_factor_on_its_step_gives() {
        let (f, dtype, shapes) = (Builder::default(), DType::Float64, [[3, 6, 4], [3, 4, 5]]);
        let [a, b] = [0, 1].map(|nth| f.input("x", dtype, &shapes[nth], false).unwrap());
        let built = || {
            let weights = f.softmax(f.matmul(f.mul(a, 0.3)?, f.unary(Map::Tanh, b)?)?, 2, false)?;
            let best = f.select(weights, 2, 2, true)?;
            let picked = f.unary(Map::Exp, f.gather(weights, 2, best)?)?;
            let written = f.scatter(f.scan(Fold::Sum, weights, 1)?, 2, best, picked, false)?;
            let added = f.scatter(written, 2, best, f.unary(Map::Square, picked)?, true)?;
            f.swap_axes(f.concat(&[added, f.reduce(Fold::Product, added, &[2])?], 2)?, 1, 2)
        };
        let root = built().unwrap();
        let formula = f.finish(vec![Output::new("y", root, dtype)]).unwrap();
        let inputs = [0, 1].map(|nth| Draw::NORMAL.tensor(Key::new(nth as u64), dtype, &shapes[nth]));
        for range in [0..108, 40..60] {
            let upstream: Vec<f64> = range.clone().map(|index| Key::new(2).normal(index as u64)).collect();
            let total = |step: Id, factor: f64| {
                let changed = formula.changing(&[step], |f, _, own| f.mul(own, factor)).unwrap();
                let values = changed.truth(&inputs).unwrap()[0].to_vec();
                values[range.clone()].iter().zip(&upstream).map(|(y, g)| y * g).sum::<f64>()
            };
            let mut steps = 0;
            Linearised::new(&formula, &inputs, root, range.clone()).unwrap().pull_back(&upstream, |step, _, parts| {
                let expected = (total(step, 1.0 + 1e-6) - total(step, 1.0 - 1e-6)) / 2e-6;
                assert!((parts.iter().sum::<f64>() - expected).abs() < 1e-6, "{:?}", formula.nodes[step]);
                steps += 1;
            });
            assert!(steps >= 15, "{steps}");
        }
    }
}
