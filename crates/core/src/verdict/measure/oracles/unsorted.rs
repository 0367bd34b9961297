//! Selections whose order the reference leaves open, as `topk(sorted=False)` does. The truth takes each run's order.

use crate::formula::{Formula, Id, Op};
use crate::tensor::row_major_strides;
use crate::verdict::runs::Oracle;
use crate::{DType, Result, Tensor};

/// A formula with one more input for each such selection: the rank of the element at each place.
pub struct Unsorted {
    formula: Formula,
    selections: Vec<Selection>,
}

struct Selection {
    ranks: usize,
    axis: usize,
    /// The output that shows a run's order: the indices, or else what they pick.
    witness: Option<usize>,
}

impl Unsorted {
    /// None if the formula fixes every order.
    pub fn of(original: &Formula) -> Option<Self> {
        original.origins.iter().any(|origin| origin.any_order).then(|| Self::new(original).ok())?
    }

    fn new(original: &Formula) -> Result<Self> {
        let (mut selections, mut sorted) = (Vec::new(), Vec::new());
        let (mut formula, _) = original.rewrite(|f, id, moved| {
            let node = &original.nodes[id];
            let (Op::Select { axis, descending }, true) = (&node.op, original.origin(id).any_order) else {
                return Ok(None);
            };
            let in_order = f.select(moved[node.args[0]], *axis, node.shape[*axis], *descending)?;
            let ranks = original.inputs.len() + selections.len();
            selections.push(Selection { ranks, axis: *axis, witness: witness(original, id, *axis) });
            sorted.push(in_order);
            f.gather(in_order, *axis, f.input("order", DType::Int64, &node.shape, true)?).map(Some)
        })?;
        formula.unordered.extend(sorted);
        formula.follows_runs = true;
        Ok(Self { formula, selections })
    }

    /// For each line of a selection, `ranks_of` gets the indices of the line's elements.
    fn ranks(&self, selection: &Selection, ranks_of: impl Fn(&[usize]) -> Vec<usize>) -> Result<Tensor> {
        let shape = &self.formula.inputs[selection.ranks].shape;
        let (size, step) = (shape[selection.axis], row_major_strides(shape)[selection.axis] as usize);
        let mut ranks = vec![0.0; shape.iter().product()];
        for first in (0..ranks.len()).filter(|index| index / step % size == 0) {
            let line: Vec<usize> = (0..size).map(|place| first + place * step).collect();
            line.iter().zip(ranks_of(&line)).for_each(|(&index, rank)| ranks[index] = rank as f64);
        }
        Tensor::from_values(DType::Int64, shape, &ranks)
    }
}

fn witness(formula: &Formula, selection: Id, axis: usize) -> Option<usize> {
    let node = &formula.nodes[selection];
    let shows_order = |&output: &usize| {
        let (root, is_last_axis) = (formula.outputs[output].node, axis + 1 == node.shape.len());
        formula.outputs[output].gradient.is_none()
            && formula.nodes[root].count() == node.count()
            && (is_last_axis || formula.nodes[root].shape == node.shape)
            && formula.needed(&[root])[selection]
    };
    (0..formula.outputs.len()).filter(shows_order).min_by_key(|&output| formula.outputs[output].dtype.is_float())
}

/// For each of `actual`, the position of its partner in `truth`: an equal value, or else the one of its rank.
fn partners(actual: &[f64], truth: &[f64]) -> Vec<usize> {
    let ascending = |values: &[f64]| {
        let mut places: Vec<usize> = (0..values.len()).collect();
        places.sort_by(|&a, &b| values[a].total_cmp(&values[b]));
        places
    };
    let (mut partners, mut single, mut spare) = (vec![0; actual.len()], Vec::new(), Vec::new());
    let mut free = ascending(truth).into_iter().peekable();
    for place in ascending(actual) {
        spare.extend(std::iter::from_fn(|| free.next_if(|&rank| truth[rank] < actual[place])));
        match free.next_if(|&rank| truth[rank] == actual[place]) {
            Some(rank) => partners[place] = rank,
            None => single.push(place),
        }
    }
    single.into_iter().zip(spare.into_iter().chain(free)).for_each(|(place, rank)| partners[place] = rank);
    partners
}

impl Oracle for Unsorted {
    fn formula(&self) -> &Formula {
        &self.formula
    }

    fn operands(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let sorted = self.selections.iter().map(|selection| self.ranks(selection, |line| (0..line.len()).collect()));
        inputs.iter().cloned().map(Ok).chain(sorted).collect()
    }

    fn follow(&self, operands: &mut [Tensor], outputs: &[Tensor]) -> Result<()> {
        for (selection, output) in self.selections.iter().filter_map(|s| Some((s, s.witness?))) {
            let sorted = self.ranks(selection, |line| (0..line.len()).collect())?;
            let Some(actual) = outputs.get(output).filter(|actual| actual.count() == sorted.count()) else { continue };
            operands[selection.ranks] = sorted;
            let (actual, truth) = (actual.to_vec(), self.formula.keeping(&[output]).truth(operands)?[0].to_vec());
            let at = |values: &[f64], line: &[usize]| line.iter().map(|&index| values[index]).collect::<Vec<_>>();
            operands[selection.ranks] =
                self.ranks(selection, |line| partners(&at(&actual, line), &at(&truth, line)))?;
        }
        Ok(())
    }
}
