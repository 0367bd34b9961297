//! Computes what the roots are read from in parts, so that the far larger nodes before it stay in the caches.
//!
//! An attention's scores are then stored for a few hundred queries at a time, each part on one thread.

use std::sync::{Arc, Mutex, PoisonError};

use super::{Demand, Evaluation, Schedule, Window, Windows};
use crate::arithmetic::Arithmetic;
use crate::formula::{Formula, Id};
use crate::machine::supervisor::{Supervisor, memory_allowed};
use crate::machine::threads;
use crate::tensor::block::Block;

/// Parts are made smaller until one stores no more numbers than this at once.
const PART_NUMBERS: usize = 1 << 18;

/// The parts that are computed side by side take at most this share of the memory allowed, unless one alone does.
const SHARE_OF_MEMORY: usize = 12;

/// A part costs so many element operations for each node, whatever its size.
const SETUP_WORK: usize = 128;

pub(super) struct Parts {
    kept: Vec<Id>,
    /// For each part, a stretch of each of the nodes that are kept.
    all: Vec<Vec<Window>>,
    /// The most bytes that one of them stores at once.
    bytes: usize,
}

impl Parts {
    /// Equal shares of the kept nodes, if that makes the intermediates far smaller and repeats little work.
    pub fn of(formula: &Formula, schedule: &Schedule, demand: &Demand, planes: usize) -> Option<Self> {
        let (count, wanted) = (|id: Id| formula.nodes[id].count(), &demand.0);
        let kept: Vec<Id> = schedule.kept().into_iter().filter(|&id| !wanted[id].is_empty()).collect();
        let (peak, largest) = (schedule.peak_of(demand), *kept.iter().max_by_key(|&&id| wanted[id].len())?);
        if peak * planes <= 2 * PART_NUMBERS || peak < 2 * kept.iter().map(|&id| wanted[id].len()).sum::<usize>() {
            return None;
        }
        let edge = |id: Id, at: usize| match () {
            _ if at <= wanted[largest].start => wanted[id].start,
            _ if at >= wanted[largest].end => wanted[id].end,
            _ => {
                let share = at as u128 * count(id) as u128 / count(largest) as u128;
                (share as usize).clamp(wanted[id].start, wanted[id].end)
            }
        };
        let part_at = |window: std::ops::Range<usize>| -> Vec<Window> {
            kept.iter().map(|&id| (id, edge(id, window.start)..edge(id, window.end))).collect()
        };
        let (affordable, mut best) = (demand.work_of_all(formula, &kept, 0) / 4 * 5, None);
        for windows in Windows::halvings(formula, largest).skip(1) {
            let all: Vec<_> = windows.meeting(&wanted[largest]).into_iter().map(part_at).collect();
            // Parts are much alike, so a few stand for all.
            let some = [0, all.len() / 2, all.len() - 1].map(|nth| Demand::windows(formula, all[nth].clone()));
            let work: usize = some.iter().map(|part| part.work_of_all(formula, &kept, SETUP_WORK)).sum();
            if (work / some.len()).saturating_mul(all.len()) > affordable {
                break;
            }
            let numbers = planes * some.iter().map(|part| schedule.peak_of(part)).max().unwrap_or(0);
            best = (all.len() > 1).then(|| Self { kept: kept.clone(), all, bytes: 8 * numbers });
            if numbers <= PART_NUMBERS {
                break;
            }
        }
        best
    }

    /// How many are computed side by side.
    fn parallel_count(&self) -> usize {
        (memory_allowed() / SHARE_OF_MEMORY / self.bytes.max(1)).clamp(1, self.all.len())
    }

    /// The most bytes that they store at once, with the kept nodes.
    pub fn bytes(&self, demand: &Demand, planes: usize) -> usize {
        self.parallel_count() * self.bytes + 8 * planes * self.kept.iter().map(|&id| demand.0[id].len()).sum::<usize>()
    }
}

impl<A: Arithmetic + Clone> Evaluation<'_, A> {
    pub(super) fn store_in_parts(&mut self, parts: &Parts) {
        let (formula, kept, supervisor) = (self.formula, &parts.kept, Supervisor::current());
        let empty = |&id: &Id| Mutex::new(Block::to_overwrite(self.arithmetic.planes_of(id), self.wanted[id].len()));
        let blocks: Vec<Mutex<Block>> = kept.iter().map(empty).collect();
        let compute = |part: &Vec<Window>| {
            let demand = Demand::windows(formula, part.clone());
            let schedule = Schedule::under(formula, kept, &demand);
            let mut own = Self::empty(formula, self.inputs, self.arithmetic.clone(), demand);
            own.store(&schedule, |_, compute| Arc::new(compute()));
            for ((id, range), block) in part.iter().zip(&blocks) {
                let values = own.stretch(*id, range.clone(), own.arithmetic.planes_of(*id));
                let at = range.start - self.wanted[*id].start;
                block.lock().unwrap_or_else(PoisonError::into_inner).write(at, values.span());
            }
        };
        for together in parts.all.chunks(parts.parallel_count()) {
            threads::for_each_range(together.len(), &|some| {
                together[some].iter().for_each(|part| supervisor.covering(|| compute(part)))
            });
        }
        for (&id, block) in kept.iter().zip(blocks) {
            self.stored[id] = Some(Arc::new(block.into_inner().unwrap_or_else(PoisonError::into_inner)));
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
        assert!(Parts::of(&formula, &Schedule::new(&formula, &roots), &whole, 2).unwrap().all.len() > 3);
        let parallel_count =
            Evaluation::partial(&formula, &inputs, budget.clone(), &roots, whole, |_, all| all().into());
        let [in_parts, parallel_count] =
            [Evaluation::new(&formula, &inputs, budget.clone(), &roots), parallel_count].map(Result::unwrap);
        let middle = 1001..4321;
        let window = Evaluation::window(&formula, &inputs, budget, (roots[0], middle.clone())).unwrap();
        for (evaluation, root, range) in
            [(&in_parts, roots[0], 0..4995), (&in_parts, roots[1], 0..999), (&window, roots[0], middle)]
        {
            let [ours, expected] = [evaluation, &parallel_count].map(|all| all.stretch(root, range.clone(), 2));
            // The variances of a product are summed in float32.
            for (plane, share) in [(0, 1e-9), (1, 1e-4)] {
                let mut pairs = ours.span().plane(plane).iter().zip(expected.span().plane(plane));
                assert!(pairs.all(|(a, b)| (a - b).abs() <= share * b.abs()));
            }
        }
    }
}
