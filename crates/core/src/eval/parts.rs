//! Computes what the roots are read from in parts, so that the far larger nodes before it stay in the caches.
//!
//! An attention's scores are then stored for a few hundred queries at a time, each part on one thread.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rayon::prelude::*;

use super::{Demand, Evaluation, Schedule, Windows};
use crate::arithmetic::Arithmetic;
use crate::formula::{Formula, Id};
use crate::machine::threads::Cancellation;
use crate::tensor::block::Block;

/// Parts are made smaller until one stores no more numbers than this at once.
const PART_NUMBERS: usize = 1 << 18;

/// A stretch of each of the nodes that are kept.
type Part = Vec<(Id, Range<usize>)>;

/// Equal shares of the kept nodes, if that makes the intermediates far smaller and repeats little work.
pub(super) fn parts(formula: &Formula, schedule: &Schedule, demand: &Demand, planes: usize) -> Option<Vec<Part>> {
    let (kept, count, wanted) = (schedule.kept(), |id: Id| formula.nodes[id].count(), &demand.0);
    let (peak, largest) = (schedule.peak_of(demand), *kept.iter().max_by_key(|&&id| wanted[id].len())?);
    let kept_elements: usize = kept.iter().map(|&id| wanted[id].len()).sum();
    if peak * planes <= 2 * PART_NUMBERS || peak < 2 * kept_elements || kept_elements == 0 {
        return None;
    }
    let edge = |id: Id, at: usize| match () {
        _ if at <= wanted[largest].start => wanted[id].start,
        _ if at >= wanted[largest].end => wanted[id].end,
        _ => {
            ((at as u128 * count(id) as u128 / count(largest) as u128) as usize).clamp(wanted[id].start, wanted[id].end)
        }
    };
    let part_at = |window: Range<usize>| -> Part {
        kept.iter().map(|&id| (id, edge(id, window.start)..edge(id, window.end))).collect()
    };
    let (affordable, mut best) = (demand.work_of_all(formula, &kept) / 4 * 5, None);
    for windows in Windows::halvings(formula, largest).skip(1) {
        let all: Vec<Part> = windows.meeting(&wanted[largest]).into_iter().map(part_at).collect();
        let demands = all.iter().map(|part| Demand::windows(formula, part.clone()));
        let (work, peak) = demands.fold((0usize, 0), |(work, peak), part| {
            (work.saturating_add(part.work_of_all(formula, &kept)), schedule.peak_of(&part).max(peak))
        });
        if work > affordable {
            break;
        }
        best = Some(all).filter(|all| all.len() > 1);
        if peak * planes <= PART_NUMBERS {
            break;
        }
    }
    best
}

impl<A: Arithmetic + Clone> Evaluation<'_, A> {
    pub(super) fn store_in_parts(&mut self, kept: &[Id], parts: Vec<Part>) {
        let (formula, cancellation) = (self.formula, Cancellation::current());
        let empty = |&id: &Id| Mutex::new(Block::new(self.arithmetic.planes_of(id), self.wanted[id].len()));
        let blocks: Vec<Mutex<Block>> = kept.iter().map(empty).collect();
        let compute = |part: Part| {
            let demand = Demand::windows(formula, part.clone());
            let schedule = Schedule::under(formula, kept, &demand);
            let mut own = Self::empty(formula, self.inputs, self.arithmetic.clone(), demand);
            own.store(&schedule, |_, compute| Arc::new(compute()));
            for ((id, range), block) in part.into_iter().zip(&blocks) {
                let (at, values) =
                    (range.start - self.wanted[id].start, own.stretch(id, range, own.arithmetic.planes_of(id)));
                block.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).write(at, values.span());
            }
        };
        parts.into_par_iter().for_each(|part| cancellation.covering(|| compute(part)));
        for (&id, block) in kept.iter().zip(blocks) {
            self.stored[id] = Some(Arc::new(block.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arithmetic::{Budget, Model};
    use crate::formula::{Builder, Output};
    use crate::numbers::random::Key;
    use crate::{DType, Draw, Format};

    #[test]
    fn parts_give_the_values_and_variances_of_the_whole() {
        let (f, dtype, shapes) = (Builder::default(), DType::Float16, [[3, 333, 8], [3, 700, 8], [3, 700, 5]]);
        let [q, k, v] = [0, 1, 2].map(|nth| f.input(["q", "k", "v"][nth], dtype, &shapes[nth], false).unwrap());
        let scores = f.matmul(q, f.swap_axes(k, 1, 2).unwrap()).unwrap();
        let y = f.matmul(f.softmax(scores, 2, false).unwrap(), v).unwrap();
        let outputs = [("y", y), ("sums", f.sum(scores, &[2]).unwrap())];
        let formula = f.finish(outputs.map(|(name, node)| Output::new(name, node, dtype)).into()).unwrap();
        let inputs = [0, 1, 2].map(|nth| Draw::NORMAL.tensor(Key::new(nth as u64), dtype, &shapes[nth]));

        let (roots, budget) = (formula.roots(), Budget::new(&formula, Model::harmless(Format::Float16)));
        let whole = Demand::whole(&formula);
        assert!(parts(&formula, &Schedule::new(&formula, &roots), &whole, 2).unwrap().len() > 3);
        let at_once = Evaluation::partial(&formula, &inputs, budget.clone(), &roots, whole, |_, all| all().into());
        let [in_parts, at_once] =
            [Evaluation::new(&formula, &inputs, budget.clone(), &roots), at_once].map(Result::unwrap);
        let middle = 1001..4321;
        let window = Evaluation::window(&formula, &inputs, budget, (roots[0], middle.clone())).unwrap();
        for (evaluation, root, range) in
            [(&in_parts, roots[0], 0..4995), (&in_parts, roots[1], 0..999), (&window, roots[0], middle)]
        {
            let [ours, expected] = [evaluation, &at_once].map(|all| all.stretch(root, range.clone(), 2));
            for plane in 0..2 {
                let mut pairs = ours.span().plane(plane).iter().zip(expected.span().plane(plane));
                assert!(pairs.all(|(a, b)| (a - b).abs() <= 1e-9 * b.abs()));
            }
        }
    }
}
