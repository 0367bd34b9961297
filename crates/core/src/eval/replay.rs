//! Evaluates one output again and again, at the same few elements.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use super::{Demand, Evaluation, Windows};
use crate::arithmetic::{Arithmetic, Budget, Change, Edited, Model};
use crate::formula::{Formula, Id};
use crate::tensor::block::Block;
use crate::{Result, Tensor};

/// Stored nodes are kept for the next edit up to this many elements.
const MAX_CACHED_ELEMENTS: usize = 1 << 25;

/// Evaluates one output at some of its elements.
pub(crate) struct Replay<'a> {
    pub formula: &'a Formula,
    pub output: usize,
    pub root: Id,
    pub indices: Vec<usize>,
    pub windows: Windows,
    /// For each window that has some of the elements: what they need, and their places among the indices.
    parts: Vec<(Demand, Vec<usize>)>,
    /// Roughly the element operations of one evaluation.
    pub work: usize,
}

/// The stored nodes of the formula as it is, for one set of operands. An edit recomputes only those after it.
#[derive(Default)]
pub(crate) struct Unedited(RefCell<HashMap<(usize, Id), Arc<Block>>>);

impl<'a> Replay<'a> {
    pub fn new(formula: &'a Formula, output: usize, indices: Vec<usize>, windows: Windows) -> Self {
        let root = formula.outputs[output].node;
        let parts = windows.holding(&indices).into_iter();
        let parts: Vec<_> = parts.map(|(range, places)| (Demand::window(formula, root, range), places)).collect();
        let work = parts.iter().map(|part| part.0.total_work(formula, root)).sum();
        Self { formula, output, root, indices, windows, parts, work }
    }

    /// The same elements of another formula.
    pub fn of<'b>(&self, formula: &'b Formula) -> Replay<'b> {
        Replay::new(formula, self.output, self.indices.clone(), self.windows)
    }

    /// `recall` may know a stored node of a part already.
    fn read(
        &self,
        arithmetic: impl Arithmetic + Clone,
        operands: &[Tensor],
        mut recall: impl FnMut(usize, Id, &dyn Fn() -> Block) -> Arc<Block>,
    ) -> Result<Block> {
        let mut all = Block::new(arithmetic.planes(), self.indices.len());
        for (part, (demand, places)) in self.parts.iter().enumerate() {
            let recall = |id: Id, compute: &dyn Fn() -> Block| recall(part, id, compute);
            let evaluation =
                Evaluation::partial(self.formula, operands, arithmetic.clone(), &[self.root], demand.clone(), recall)?;
            let own = evaluation.at(self.root, &places.iter().map(|&place| self.indices[place]).collect::<Vec<_>>());
            for (plane, to) in all.planes_mut().enumerate() {
                places.iter().zip(own.span().plane(plane)).for_each(|(&place, &number)| to[place] = number);
            }
        }
        Ok(all)
    }

    pub fn values(&self, arithmetic: impl Arithmetic + Clone, operands: &[Tensor]) -> Result<Vec<f64>> {
        Ok(self.read(arithmetic, operands, |_, _, compute| Arc::new(compute()))?.span().values().to_vec())
    }

    pub fn deviations(&self, model: Model, operands: &[Tensor]) -> Result<Vec<f64>> {
        let block = self.read(Budget::new(self.formula, model), operands, |_, _, compute| Arc::new(compute()))?;
        Ok(Budget::variances(block.span(), &mut vec![0.0; block.len()])
            .iter()
            .map(|variance| variance.sqrt())
            .collect())
    }

    pub fn edited(&self, changes: &[(Id, Change)], operands: &[Tensor], unedited: &Unedited) -> Result<Vec<f64>> {
        let mut is_changed = vec![false; self.root + 1];
        changes.iter().for_each(|change| is_changed[change.0] = true);
        for id in 0..=self.root {
            is_changed[id] |= self.formula.nodes[id].args.iter().any(|&arg| is_changed[arg]);
        }
        let kept = &mut *unedited.0.borrow_mut();
        let mut room = MAX_CACHED_ELEMENTS.saturating_sub(kept.values().map(|block| block.len()).sum());
        let block = self.read(Edited(changes), operands, |part, id, compute| match kept.get(&(part, id)) {
            Some(block) if !is_changed[id] => block.clone(),
            _ => {
                let block = Arc::new(compute());
                if !is_changed[id] && block.len() <= room {
                    room -= block.len();
                    kept.insert((part, id), block.clone());
                }
                block
            }
        })?;
        Ok(block.span().values().to_vec())
    }
}
