//! The outputs that a plan must reproduce, and how far a plan is from them.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use rayon::prelude::*;

use crate::arithmetic::Simulated;
use crate::eval::{Demand, Evaluation};
use crate::formula::{Formula, Id, Op};
use crate::plan::Plan;
use crate::tensor::block::Block;
use crate::{Format, Result, Tensor};

/// The elements of one output that a score looks at, over all trials.
const SAMPLES: usize = 1 << 13;

/// The stored elements that are remembered, so that a plan pays only for the sums that it changes.
const REMEMBERED: usize = 1 << 23;

/// One run of the implementation.
#[derive(Clone)]
pub(super) struct Trial {
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
}

/// How many elements are the first `share` of a tensor.
pub(super) fn part(tensor: &Tensor, share: f64) -> usize {
    (tensor.count() as f64 * share).ceil() as usize
}

pub(super) fn demand(formula: &Formula, trial: &Trial, share: f64) -> Demand {
    Demand::of(formula, formula.roots().into_iter().zip(trial.outputs.iter().map(|output| part(output, share))))
}

/// The largest share of the outputs, up to `most`, that `work` pays for, or below which little is saved.
pub(super) fn affordable(formula: &Formula, trial: &Trial, work: usize, most: f64) -> f64 {
    let cost = |share| {
        let demand = demand(formula, trial, share);
        (0..formula.nodes.len()).map(|id| demand.work(formula, id)).sum::<usize>()
    };
    let mut share = most;
    while cost(share) > work && cost(share / 2.0) < cost(share) / 10 * 9 {
        share /= 2.0;
    }
    share
}

/// A trial's index, a node's fingerprint, and how much of the node is known.
type Key = (usize, u64, usize);

pub(super) struct Evidence {
    trials: Vec<Trial>,
    share: f64,
    /// For each output, the indices that are scored; for each trial and output, the values there.
    indices: Vec<Vec<usize>>,
    values: Vec<Vec<Vec<f64>>>,
    known: HashMap<Key, Arc<Block>>,
    /// The element operations spent so far. Limits count these, not time, so results repeat.
    pub spent: usize,
}

#[derive(Default)]
struct Scoring {
    distance: f64,
    work: usize,
    learnt: Vec<(Key, Arc<Block>)>,
}

impl Evidence {
    /// Looks at the first rows of each trial, no more than `most` of them.
    pub fn new(plan: &Plan, trials: Vec<Trial>, work: usize, most: f64) -> Self {
        let share = affordable(&plan.formula, &trials[0], work / trials.len(), most);
        let spread = |output: &Tensor| {
            // An odd stride meets every column of a row whose length is a power of two.
            let count = part(output, share);
            (0..count).step_by((count * trials.len() / SAMPLES) | 1).collect::<Vec<_>>()
        };
        let indices: Vec<Vec<usize>> = trials[0].outputs.iter().map(spread).collect();
        let picked = |(output, indices): (&Tensor, &Vec<usize>)| indices.iter().map(|&at| output.get(at)).collect();
        let values = trials.iter().map(|trial| trial.outputs.iter().zip(&indices).map(picked).collect()).collect();
        Self { trials, share, indices, values, known: HashMap::new(), spent: 0 }
    }

    pub fn share_seen(&self) -> f64 {
        self.share
    }

    /// A plan may have more outputs after these, which are not scored.
    pub fn outputs(&self) -> usize {
        self.indices.len()
    }

    pub fn count(&self) -> usize {
        self.trials.len() * self.indices.iter().map(Vec::len).sum::<usize>()
    }

    /// For each plan, about the number of elements that differ, each weighted by how far.
    pub fn distances(&mut self, plans: &[Plan]) -> Vec<f64> {
        let scorings: Vec<Scoring> = plans.par_iter().map(|plan| self.score(plan)).collect();
        if self.known.values().map(|block| block.len() + 16).sum::<usize>() > REMEMBERED {
            self.known.clear();
        }
        let note = |scoring: Scoring| {
            self.spent += scoring.work;
            self.known.extend(scoring.learnt);
            scoring.distance
        };
        scorings.into_iter().map(note).collect()
    }

    fn score(&self, plan: &Plan) -> Scoring {
        let (formula, prints) = (&plan.formula, fingerprints(plan));
        let roots = &formula.roots()[..self.outputs()];
        let recipe = |id: Id| plan.step(id).library?.recipe(formula.nodes[id].map()?);
        let steps: usize = formula.ancestry(roots).map(|(id, _)| recipe(id).map_or(1, |recipe| recipe.result)).sum();
        let mut scoring = Scoring { work: self.count() * steps / 2, ..Scoring::default() };
        let wanted = demand(formula, &self.trials[0], self.share);
        for (nth, trial) in self.trials.iter().enumerate() {
            let recall = |id: Id, compute: &dyn Fn() -> Block| {
                let key = (nth, prints[id], wanted.work(formula, id));
                self.known.get(&key).cloned().unwrap_or_else(|| {
                    let block = Arc::new(compute());
                    let step = plan.step(id);
                    let is_gemm = formula.nodes[id].op == Op::Contract
                        && step.sum.is_none()
                        && step.unit.is_none()
                        && step.trees.is_none();
                    scoring.work += 4 * key.2 / if is_gemm { 16 } else { 1 };
                    scoring.learnt.extend((block.len() <= SAMPLES).then(|| (key, block.clone())));
                    block
                })
            };
            let evaluation =
                Evaluation::partial(formula, &trial.inputs, Simulated(plan), roots, wanted.clone(), recall);
            let Ok(evaluation) = evaluation else { return Scoring { distance: f64::INFINITY, ..scoring } };
            for ((output, indices), actual) in formula.outputs.iter().zip(&self.indices).zip(&self.values[nth]) {
                let format = output.dtype.format().unwrap_or(Format::Float64);
                let mut block = evaluation.at(output.node, indices);
                format.round_all(block.plane_mut(0));
                let pairs = block.span().values().iter().zip(actual);
                scoring.distance += pairs.map(|(&ours, &theirs)| distance(format, ours, theirs)).sum::<f64>();
            }
        }
        scoring
    }
}

/// Nothing for equal values. It grows with the logarithm of the gap, so that a right step shows before
/// any bit matches, and no cancelled element outweighs the rest.
fn distance(format: Format, ours: f64, theirs: f64) -> f64 {
    if ours == theirs || (ours.is_nan() && theirs.is_nan()) {
        return 0.0;
    }
    let ulps = ((ours - theirs).abs() / format.ulp(theirs)).min(1.0 / format.unit_roundoff()).max(1.0);
    // A float's bits are its logarithm, to within a tenth.
    1.0 + 0.7 * (ulps.to_bits() - 1f64.to_bits()) as f64 / (1u64 << 52) as f64
}

/// For each node, a hash of everything that its bits depend on.
pub(super) fn fingerprints(plan: &Plan) -> Vec<u64> {
    let mut prints = Vec::with_capacity(plan.formula.nodes.len());
    for (id, node) in plan.formula.nodes.iter().enumerate() {
        let mut hasher = DefaultHasher::new();
        (&node.op, &node.shape, node.integer, plan.step(id), plan.working).hash(&mut hasher);
        node.args.iter().for_each(|&arg| hasher.write_u64(prints[arg]));
        prints.push(hasher.finish());
    }
    prints
}

/// The share of elements with equal bits, after the first `skipped` share of each output.
pub(super) fn equal_share(plan: &Plan, trials: &[Trial], skipped: f64, work: usize) -> Result<f64> {
    let counts = equal_counts(plan, trials, skipped, work)?.into_iter();
    let [equal, count] = counts.fold([0, 0], |all, own| [all[0] + own[0], all[1] + own[1]]);
    Ok(equal as f64 / count.max(1) as f64)
}

/// For each output, how many of those elements have equal bits, and how many there are.
pub(super) fn equal_counts(plan: &Plan, trials: &[Trial], skipped: f64, work: usize) -> Result<Vec<[usize; 2]>> {
    let formula = &plan.formula;
    let share = affordable(formula, &trials[0], work / trials.len(), 1.0).max(4.0 * skipped).min(1.0);
    let mut counts = vec![[0, 0]; formula.outputs.len()];
    for trial in trials {
        let (demand, roots) = (demand(formula, trial, share), formula.roots());
        let evaluation = Evaluation::partial(formula, &trial.inputs, Simulated(plan), &roots, demand, |_, compute| {
            compute().into()
        })?;
        for ((output, actual), [equal, count]) in formula.outputs.iter().zip(&trial.outputs).zip(&mut counts) {
            let indices: Vec<usize> = (part(actual, skipped)..part(actual, share)).collect();
            let (block, mut theirs) = (evaluation.at(output.node, &indices), vec![0.0; indices.len()]);
            actual.read(part(actual, skipped), &mut theirs);
            let ours = Tensor::from_values(output.dtype, &[indices.len()], block.span().values())?.to_vec();
            let is_equal = |(a, b): &(&f64, &f64)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
            *equal += ours.iter().zip(&theirs).filter(is_equal).count();
            *count += indices.len();
        }
    }
    Ok(counts)
}
