//! The search for the last bits of float32 and float64 results, one output at a time.
//!
//! A gradient has a dozen choices, of which each moves few bits. So its search starts from the plan of the forward
//! pass, sees many rows, and goes on from the best plan so far even if that is no better than the last. It first has
//! an upstream gradient that is nearly all zeros: sums then have no order, and only the forms are unknown.

use std::collections::HashSet;
use std::sync::Arc;

use super::edit::{Edit, compacted, joined};
use super::evidence::{Evidence, Trial};
use super::search::{Scored, Search, WORK_LIMIT};
use super::values::{Values, are_equal, true_values};
use super::{backward, identities, libraries, moves, omissions, orders, rewrites, sums};
use crate::Tensor;
use crate::formula::{Formula, Id, Op};
use crate::numbers::random::Key;
use crate::plan::Plan;
use crate::plan::tree::Trees;

/// Beyond so many steps that round, the search takes long and finds little.
const MAX_STEPS: usize = 60;

/// The element operations that scoring one plan may cost.
const SCORE_WORK: usize = 1 << 21;

/// How many plans of one kind of change are kept to go on from.
const FOLLOWED: usize = 4;

/// The search from one start ends after so many kinds of change in a row have brought nothing better.
const PATIENCE: usize = 16;

/// Runs the kernel on other inputs.
pub(super) type Rerun<'a> = dyn Fn(Vec<Tensor>) -> Option<Trial> + 'a;

/// The kinds of change, the cheapest first.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Steps,
    Variances,
    Orders,
    Identities,
}

struct Walk<'a> {
    search: Search,
    kinds: &'a [Kind],
    inputs: &'a [Tensor],
    framework: Option<&'a str>,
    probed: &'a [Arc<Trees>],
}

/// The price of a plan, with more for each operation, and less if it is exact.
fn price(scored: &Scored) -> f64 {
    let formula = &scored.plan.formula;
    let steps = formula.ancestry(&[formula.outputs[0].node]).filter(|(_, node)| node.rounds()).count();
    scored.price() + 0.4 * steps as f64 - f64::from(scored.distance == 0.0)
}

impl Walk<'_> {
    fn changed(&self, plan: &Plan, kind: Kind) -> Vec<Plan> {
        let settled = |rewritten| libraries::inherited(plan, rewritten).into_iter().map(moves::with_valid_fusions);
        let mut plans: Vec<Plan> = match kind {
            Kind::Steps => {
                let steps = [moves::fusions(plan), moves::removals(plan), moves::widenings(plan)];
                let functions = [libraries::others(plan, self.framework), libraries::with_tails(plan)];
                let forms = rewrites::all(plan).into_iter().flat_map(settled);
                steps.into_iter().chain(functions).flatten().chain(forms).collect()
            }
            Kind::Variances => sums::by_welford(plan),
            Kind::Orders => orders::all(plan, self.probed),
            Kind::Identities => identities::all(plan, self.inputs).into_iter().flat_map(settled).collect(),
        };
        // A later change may undo an earlier one, and the steps show them all.
        plans.iter_mut().for_each(|plan| plan.forms.clear());
        plans
    }

    /// Always tries the next kind of change on the cheapest plan that has one left.
    fn best_from(&mut self, start: &Plan) -> Scored {
        self.search.allow(WORK_LIMIT / 2);
        let mut best = self.search.scored(start);
        let (mut open, mut seen, mut idle) = (vec![(price(&best), best.plan.clone(), 0)], HashSet::new(), 0);
        while best.distance > 0.0 && idle < PATIENCE && !self.search.is_spent() {
            open.sort_by(|a, b| b.0.total_cmp(&a.0));
            let Some((own_price, plan, kind)) = open.pop() else { break };
            let mut ranking = self.search.ranked(self.changed(&plan, self.kinds[kind]));
            ranking.sort_by(|a, b| price(a).total_cmp(&price(b)));
            idle += 1;
            if let Some(first) = ranking.first().filter(|first| price(first) < price(&best)) {
                idle = if first.distance < best.distance { 0 } else { idle };
                best = first.clone();
            }
            // Plans at one distance nearly always have the same bits.
            seen.insert(self.search.scored(&plan).distance.to_bits());
            let unseen = ranking.into_iter().filter(|next| seen.insert(next.distance.to_bits()));
            open.extend(unseen.take(FOLLOWED).map(|next| (price(&next), next.plan, 0)));
            open.extend((kind + 1 < self.kinds.len()).then_some((own_price, plan, kind + 1)));
        }
        loop {
            let plainer = [moves::removals(&best.plan), libraries::others(&best.plan, None)].concat();
            match self.search.ranked(plainer).into_iter().next() {
                Some(simpler) if price(&simpler) < price(&best) => best = simpler,
                _ => return best,
            }
        }
    }
}

/// The plan of one output.
fn alone(plan: &Plan, nth: usize) -> Plan {
    let mut own = plan.clone();
    own.formula.outputs = vec![plan.formula.outputs[nth].clone()];
    own.forms.clear();
    compacted(&own)
}

/// The plan of one output, which reads what the `saved` plans compute too. Their outputs come after its own.
fn reading(saved: &[Plan], own: Plan, inputs: &[Tensor]) -> Plan {
    let mut both = joined(&[saved, &[own]].concat());
    let formula = &both.formula;
    let is_saved = formula.needed(&formula.roots()[..saved.len()]);
    let is_stored =
        |id: Id| formula.nodes[id].rounds() && !(is_saved[id] && (both.step(id).fused || both.step(id).wide));
    let ids: Vec<Id> = (0..formula.nodes.len()).filter(|&id| is_stored(id)).collect();
    let values = true_values(&both, formula.clone(), inputs, &ids).unwrap_or_default();
    let nodes = || ids.iter().copied().zip(&values);
    let pairs = nodes().filter(|&(id, _)| !is_saved[id]).filter_map(|(id, own)| {
        let is_same = |&(other, values): &(Id, &Values)| {
            is_saved[other] && formula.nodes[other].count() == formula.nodes[id].count() && are_equal(own, values)
        };
        Some((id, nodes().rfind(is_same)?.0))
    });
    both = moves::with_valid_fusions(Edit::new(&both).redirected(&pairs.collect::<Vec<_>>()));
    both.formula.outputs.rotate_right(1);
    compacted(&both)
}

/// Trials whose upstream gradient has one value in each row that output `nth` sums. None if it sums none.
fn sparse_trials(formula: &Formula, nth: usize, trials: &[Trial], rerun: &Rerun) -> Option<Vec<Trial>> {
    let upstream = formula.outputs[nth].gradient?.upstream?;
    let reads_upstream = |id| formula.ancestry(&[id]).any(|(_, node)| node.op == Op::Input(upstream));
    let sums = formula.ancestry(&[formula.outputs[nth].node]).filter(|(id, node)| node.is_sum() && reads_upstream(*id));
    let terms = sums.map(|(id, _)| formula.terms(id)).max().filter(|&terms| terms > 2)?;
    let thinned = |(round, trial): (usize, &Trial)| {
        let (mut inputs, key) = (trial.inputs.clone(), Key::new(round as u64));
        let is_kept = |at: usize| at % terms == key.below((at / terms) as u64, terms);
        inputs[upstream] = inputs[upstream].map(inputs[upstream].dtype(), |at, g| if is_kept(at) { g } else { 0.0 });
        rerun(inputs)
    };
    trials.iter().enumerate().map(thinned).collect()
}

pub(super) fn is_worth_trying(plan: &Plan) -> bool {
    let nodes = &plan.formula.nodes;
    let is_small = nodes.iter().filter(|node| node.rounds()).count() <= MAX_STEPS;
    moves::shows_last_bits(plan) && is_small && nodes.iter().all(|node| node.op != Op::Contract && node.count() > 0)
}

pub(super) struct Inquiry<'a> {
    pub trials: &'a [Trial],
    /// The share of each trial that may be looked at.
    pub most: f64,
    pub rerun: &'a Rerun<'a>,
    pub framework: Option<&'a str>,
}

impl Inquiry<'_> {
    fn walk<'a>(
        &'a self,
        plan: &Plan,
        trials: &[Trial],
        nth: usize,
        kinds: &'a [Kind],
        probed: &'a [Arc<Trees>],
    ) -> Walk<'a> {
        let only = |trial: &Trial| Trial { inputs: trial.inputs.clone(), outputs: vec![trial.outputs[nth].clone()] };
        let evidence = Evidence::new(plan, trials.iter().map(only).collect(), SCORE_WORK, self.most);
        Walk {
            search: Search::new(evidence, None),
            kinds,
            inputs: &self.trials[0].inputs,
            framework: self.framework,
            probed,
        }
    }

    /// `found` with each output that it misses searched again, from the `probed` plan.
    pub fn improved(&self, found: &Plan, probed: &Plan) -> Plan {
        let trees: Vec<Arc<Trees>> = probed.steps.values().filter_map(|step| step.trees.clone()).collect();
        let (inputs, mut parts, mut is_changed) = (&self.trials[0].inputs, Vec::<Plan>::new(), false);
        let forms = backward::with_other_forms(probed, inputs);
        for (nth, output) in probed.formula.outputs.iter().enumerate() {
            let kinds = [Kind::Steps, Kind::Variances, Kind::Orders, Kind::Identities];
            let mut walk = self.walk(&alone(found, nth), self.trials, nth, &kinds, &trees);
            let [apart, sharing] =
                [alone(found, nth), reading(&parts, alone(found, nth), inputs)].map(|plan| walk.search.scored(&plan));
            is_changed |= sharing.distance < apart.distance;
            let old = if sharing.distance <= apart.distance { sharing } else { apart };
            if old.distance == 0.0 && !libraries::borrows(&alone(&old.plan, 0)) {
                parts.push(alone(&old.plan, 0));
                continue;
            }
            let own = (0..forms.formula.outputs.len()).filter(|&own| forms.formula.outputs[own].name == output.name);
            let mut starts: Vec<Plan> = own.map(|own| reading(&parts, alone(&forms, own), inputs)).collect();
            if let Some(trials) = sparse_trials(&probed.formula, nth, self.trials, self.rerun) {
                starts = self.walk(&old.plan, &trials, nth, &[Kind::Steps, Kind::Identities], &trees).fitted(starts);
            }
            starts.push(old.plan.clone());
            let best = walk.fitted(starts).swap_remove(0);
            let best = walk.search.scored(&best);
            // Among so many plans some gain by chance, and their odd steps would mislead.
            let is_better =
                best.distance <= old.distance / 2.0 && (best.distance < old.distance || price(&best) < price(&old));
            is_changed |= is_better;
            parts.push(alone(if is_better { &best.plan } else { &old.plan }, 0));
        }
        let mut plan = joined(&parts);
        plan.forms = omissions::faults(found).cloned().collect();
        if is_changed { plan } else { found.clone() }
    }
}

impl Walk<'_> {
    /// The best plan from each start, the cheapest first. An exact one that borrows nothing ends the search.
    fn fitted(&mut self, starts: Vec<Plan>) -> Vec<Plan> {
        let mut all = Vec::new();
        for start in self.search.ranked(starts) {
            let best = self.best_from(&start.plan);
            if best.distance == 0.0 && !libraries::borrows(&best.plan) {
                return vec![best.plan];
            }
            all.push(best);
        }
        all.sort_by(|a, b| price(a).total_cmp(&price(b)));
        all.into_iter().take(2).map(|scored| scored.plan).collect()
    }
}
