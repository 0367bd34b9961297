//! Whether a library function is all that stands between a plan and a kernel's bits.
//!
//! If the framework's own function gives the bits, that is a proof. A kernel may have a private one, so otherwise
//! each result of the function is moved by a few units, to see whether some such function would give them.

use std::sync::Arc;

use super::evidence::{Trial, affordable, demand, part};
use super::libraries::{functions, nodes_of};
use super::percent;
use crate::arithmetic::Simulated;
use crate::eval::{Demand, Evaluation};
use crate::formula::{Formula, Id, Map, Node, Op};
use crate::plan::{Displacement, Plan};
use crate::tensor::block::Block;

/// The element operations of one evaluation.
const WORK: usize = 1 << 18;

/// The most units by which one function may be off, by which each of two may, and by which that may move a sum.
const MAX_UNITS: [i32; 2] = [8, 2];
const MAX_COARSE_UNITS: i32 = 4 * 12;
const MAX_SUM_UNITS: i32 = 4;

/// With that freedom, no more than this share of the elements that differed may still differ.
const LEFT_OVER: f64 = 0.002;

/// These are often good only to the last bit of a result near 1.
const BOUNDED: [Map; 4] = [Map::Erf, Map::Tanh, Map::Sin, Map::Cos];

fn listed(maps: &[Map]) -> String {
    let names: Vec<&str> = maps.iter().map(|map| map.name()).collect();
    format!("{} {}", names.join(" and "), if maps.len() == 1 { "is what differs" } else { "are what differ" })
}

fn units(count: f64) -> String {
    format!("{count} unit{}", if count == 1.0 { "" } else { "s" })
}

fn first_values(plan: &Plan, trial: &Trial, id: Id) -> Option<Vec<f64>> {
    let demand = Demand::of(&plan.formula, [(id, plan.formula.nodes[id].count().min(WORK))]);
    let evaluation = Evaluation::partial(&plan.formula, &trial.inputs, Simulated(plan), &[id], demand, |_, compute| {
        compute().into()
    });
    Some(evaluation.ok()?.whole(id).span().values().to_vec())
}

/// How far the borrowed functions are from correctly rounded, in a sentence. None if that does not show.
pub(super) fn proved(plan: &Plan, matched: f64, trial: &Trial) -> Option<String> {
    let (mut maps, mut lender, mut gaps) = (Vec::new(), None, Vec::new());
    for (&id, step) in &plan.steps {
        let (Some(framework), Op::Map(map)) = (&step.borrowed, &plan.formula.nodes[id].op) else { continue };
        let own = first_values(&plan.clone().with(id, |step| step.borrowed = None), trial, id)?;
        let pairs = first_values(plan, trial, id)?.into_iter().zip(own).filter(|(a, b)| (a - b).is_finite());
        gaps.extend(pairs.map(|(theirs, ours)| ((theirs - ours).abs() / plan.working.ulp(ours)).ceil()));
        maps.extend((!maps.contains(map)).then_some(*map));
        lender = Some(framework);
    }
    let share = gaps.iter().filter(|gap| **gap > 0.0).count() as f64 / gaps.len().max(1) as f64;
    lender = lender.filter(|_| share > 0.0);
    Some(format!(
        "{}: that of {} is up to {} in the last place from correctly rounded, in {}% of its results. Borrowed, it gives {}% equal bits",
        listed(&maps),
        lender?,
        units(gaps.into_iter().fold(0.0, f64::max)),
        (100.0 * share).ceil(),
        percent(matched),
    ))
}

/// A plan's first output elements beside a kernel's, with some functions under suspicion.
struct Suspicion<'a> {
    plan: &'a Plan,
    trial: &'a Trial,
    suspects: &'a [Map],
    coarse: bool,
    share: f64,
    /// The one sum of the suspects' results, if there is one.
    sum: Option<Id>,
    /// For each element of the first output, the suspect's result and the sum that it reads.
    reads: Vec<(usize, usize)>,
}

impl<'a> Suspicion<'a> {
    /// None where other unknowns could hide behind the suspects.
    fn new(plan: &'a Plan, trial: &'a Trial, suspects: &'a [Map], coarse: bool) -> Option<Self> {
        let (formula, root) = (&plan.formula, plan.formula.outputs.first()?.node);
        let ids: Vec<Id> = suspects.iter().flat_map(|&map| nodes_of(plan, map)).collect();
        let sums = formula.ancestry(&[root]).filter(|(_, node)| node.is_sum() && node.rounds()).map(|(id, _)| id);
        let (later, others): (Vec<Id>, Vec<Id>) =
            sums.partition(|&sum| formula.ancestry(&[sum]).any(|(id, _)| ids.contains(&id)));
        // Welford's update has too many variants to be sure of.
        let is_known = |&sum: &Id| {
            (plan.step(sum).trees.is_some() && plan.step(sum).welford.is_none())
                || plan.step(sum).sum.is_some()
                || formula.terms(sum) == 2
        };
        let is_other = |(_, node): (Id, &Node)| matches!(node.op, Op::Map(map) if map.varies_by_library() && !suspects.contains(&map));
        if later.len() > 1 || formula.ancestry(&ids).any(is_other) || !others.iter().chain(&later).all(is_known) {
            return None;
        }
        let routes: Vec<_> =
            ids.iter().filter_map(|&id| Some((formula.nodes[id].count(), formula.route(root, id)?))).collect();
        let to_suspect = &routes.iter().max_by_key(|(count, _)| *count)?.1;
        let to_sum = if let Some(&sum) = later.first() { Some(formula.route(root, sum)?) } else { None };
        let share = affordable(formula, trial, WORK, 1.0);
        let read = |index| (to_suspect.position(index), to_sum.as_ref().map_or(0, |route| route.position(index)));
        let reads = (0..part(&trial.outputs[0], share)).map(read).collect();
        Some(Self { plan, trial, suspects, coarse, share, sum: later.first().copied(), reads })
    }

    /// Which elements match when each suspect is moved by its units, and the sum is `total`.
    fn matches(&self, moves: &[i32], total: Option<&Arc<Block>>) -> Option<Vec<bool>> {
        let mut plan = self.plan.clone();
        for (&map, &units) in self.suspects.iter().zip(moves) {
            let displacement = Some(Displacement { units, coarse: self.coarse });
            plan = plan
                .with_each(|formula, id| formula.nodes[id].op == Op::Map(map), |step| step.displaced = displacement);
        }
        let (formula, actual) = (&plan.formula, &self.trial.outputs[0]);
        let recall = |id, compute: &dyn Fn() -> Block| {
            total.filter(|_| Some(id) == self.sum).cloned().unwrap_or_else(|| compute().into())
        };
        let (root, demand) = (formula.outputs[0].node, demand(formula, self.trial, self.share));
        let evaluation =
            Evaluation::partial(formula, &self.trial.inputs, Simulated(&plan), &[root], demand, recall).ok()?;
        let (ours, format) =
            (evaluation.at(root, &(0..self.reads.len()).collect::<Vec<_>>()), actual.dtype().format()?);
        let is_equal = |(index, &ours): (usize, &f64)| {
            format.round(ours) == actual.get(index) || (ours.is_nan() && actual.get(index).is_nan())
        };
        Some(ours.span().values().iter().enumerate().map(is_equal).collect())
    }

    /// The plan's own sums, each moved by so many units.
    fn total(&self, units: i32) -> Option<Arc<Block>> {
        let (formula, sum) = (&self.plan.formula, self.sum?);
        let demand = demand(formula, self.trial, self.share);
        let evaluation =
            Evaluation::partial(formula, &self.trial.inputs, Simulated(self.plan), &[sum], demand, |_, compute| {
                compute().into()
            });
        let mut block = evaluation.ok()?.whole(sum);
        block
            .plane_mut(0)
            .iter_mut()
            .for_each(|total| *total = Displacement { units, coarse: false }.apply(self.plan.working, *total));
        Some(block.into())
    }

    /// For each element, the fewest units that make all readers of its suspect's result match.
    fn needed(&self, total: Option<&Arc<Block>>) -> Option<Vec<Option<i32>>> {
        let most = if self.coarse { MAX_COARSE_UNITS } else { MAX_UNITS[self.suspects.len() - 1] };
        let grid = (-most..=most).flat_map(|a| (-most..=most).map(move |b| [a, b]));
        let mut moves: Vec<[i32; 2]> = grid.filter(|moves| self.suspects.len() > 1 || moves[1] == 0).collect();
        moves.sort_by_key(|moves| moves[0].abs().max(moves[1].abs()));
        let mut needed = vec![None; self.reads.iter().map(|read| read.0 + 1).max()?];
        for moves in moves {
            let mut holds = vec![true; needed.len()];
            self.reads.iter().zip(self.matches(&moves, total)?).for_each(|(read, matches)| holds[read.0] &= matches);
            let units = moves[0].abs().max(moves[1].abs());
            needed.iter_mut().zip(holds).for_each(|(needed, holds)| *needed = needed.or(holds.then_some(units)));
        }
        Some(self.reads.iter().map(|read| needed[read.0]).collect())
    }

    /// `matched` is the plan's share of equal bits as it is.
    fn sentence(&self, matched: f64) -> Option<String> {
        let (lines, most) =
            (self.reads.iter().map(|read| read.1 + 1).max()?, if self.sum.is_some() { MAX_SUM_UNITS } else { 0 });
        // Each sum takes the move under which its elements need least.
        let (mut best, mut needed) = (vec![(i32::MAX, 0); lines], vec![None; self.reads.len()]);
        for by in (0..=2 * most).map(|nth| if nth % 2 == 0 { nth / 2 } else { -(nth + 1) / 2 }) {
            let (own, mut costs) = (self.needed(self.total(by).as_ref())?, vec![0; lines]);
            self.reads.iter().zip(&own).for_each(|(read, units)| costs[read.1] += units.unwrap_or(MAX_COARSE_UNITS));
            for ((read, needed), own) in self.reads.iter().zip(&mut needed).zip(own) {
                *needed = if costs[read.1] < best[read.1].0 { own } else { *needed };
            }
            best.iter_mut()
                .zip(costs)
                .filter(|(best, cost)| *cost < best.0)
                .for_each(|(best, cost)| *best = (cost, by.abs()));
        }
        let share = |test: &dyn Fn(i32) -> bool| {
            needed.iter().flatten().filter(|&&units| test(units)).count() as f64 / needed.len() as f64
        };
        let (largest, moved) = (*needed.iter().flatten().max()?, best.iter().map(|line| line.1).max()?);
        let size = units((f64::from(largest) / if self.coarse { 4.0 } else { 1.0 }).ceil());
        let place =
            if self.coarse { format!("of 2^-{}", self.plan.working.precision()) } else { "in the last place".into() };
        let off =
            format!("off by up to {size} {place} in {}% of the elements", (100.0 * share(&|units| units > 0)).ceil());
        let clauses = [(largest, off), (moved, format!("moving the sum by up to {}", units(moved.into())))];
        let clauses: Vec<String> = clauses.into_iter().filter(|clause| clause.0 > 0).map(|clause| clause.1).collect();
        // Behind a sum and a second function, the first shows only in how it moves that sum.
        let is_shown = largest > 0 || (moved > 0 && self.suspects.len() > 1);
        let (names, all) = (listed(self.suspects), share(&|_| true));
        let outputs = &self.plan.formula.outputs;
        let place = if outputs.len() > 1 { format!(" in {}", outputs[0].name) } else { String::new() };
        (is_shown && 1.0 - all <= LEFT_OVER * (1.0 - matched)).then(|| {
            format!(
                "{names}, as far as the bits tell: {}, it gives {}% equal bits{place}",
                clauses.join(", and "),
                percent(all)
            )
        })
    }
}

/// The functions that would give the kernel's bits if they were a few units off, in a sentence.
pub(super) fn suspected(plan: &Plan, matched: f64, trial: &Trial) -> Option<String> {
    let mut maps = functions(plan);
    maps.retain(|&map| nodes_of(plan, map).iter().all(|&id| plan.step(id).library.is_none()));
    let choices = maps.chunks(1).chain((maps.len() == 2).then_some(&maps[..])).filter(|_| matched < 1.0);
    let under = |plan: &Plan| {
        choices.clone().find_map(|suspects| {
            let can_be_coarse = matches!(suspects, [map] if BOUNDED.contains(map));
            let ways = [false, true].into_iter().filter(|&coarse| !coarse || can_be_coarse);
            ways.filter_map(|coarse| Suspicion::new(plan, trial, suspects, coarse))
                .find_map(|suspicion| suspicion.sentence(matched))
        })
    };
    // While a function is off, the search cannot see that `h * (1 + f)` is one fused `h * f + h`.
    let adds_to_one = |formula: &Formula, id: Id| {
        let is_bounded = |&arg: &Id| formula.nodes[arg].map().is_some_and(|map| BOUNDED.contains(&map));
        formula.nodes[id].op == Op::Map(Map::Add) && formula.nodes[id].args.iter().any(is_bounded)
    };
    let fused = Some(plan.clone().with_each(adds_to_one, |step| step.fused = true)).filter(|f| f.steps != plan.steps);
    under(plan).or_else(|| Some(format!("{}, if the addition after it is not rounded", under(&fused?)?)))
}
