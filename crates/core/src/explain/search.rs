//! A local search over plans: rounding points first, then other forms, then the order of sums.

use std::collections::HashMap;

use super::evidence::{Evidence, fingerprints};
use super::{attention, libraries, moves, rewrites, sums, units};
use crate::Format;
use crate::plan::Plan;

/// The element operations that one search may spend: some seconds.
pub(super) const WORK_LIMIT: usize = 3 << 30;

/// How many of the most promising changes get their rounding points fitted again.
const FOLLOWED: usize = 6;

#[derive(Clone)]
pub(super) struct Scored {
    pub plan: Plan,
    pub distance: f64,
}

impl Scored {
    /// What the search lowers. Chance moves a count by about its root, so each step of a plan has to
    /// gain twice that.
    pub fn price(&self) -> f64 {
        let mut sums: Vec<_> = self.plan.steps.values().filter_map(|step| step.sum).collect();
        let ordered = sums.len();
        sums.dedup();
        let marks = self.plan.steps.values().flat_map(|step| {
            let (promote, split) = step.unit.map_or((None, None), |unit| (unit.promote, unit.split));
            let own = [step.round.is_some(), step.fused, step.factors.is_some(), step.library.is_some()];
            // These can stand in for a plainer step, which must win.
            let own = own.into_iter().chain([step.borrowed.is_some(), step.wide].repeat(2));
            // A unit also rounds its factors, and so counts twice.
            let on_unit = [step.unit.is_some(), step.unit.is_some(), promote.is_some(), split.is_some()];
            own.chain(on_unit).chain([step.welford.is_some()])
        });
        let is_wider = self.plan.working > self.plan.formula.storage().max(Format::Float32);
        let steps = marks.filter(|&mark| mark).count() + sums.len() + self.plan.forms.len() + 2 * usize::from(is_wider);
        // One order for all sums is one choice, but it is not given to a sum that needs none.
        self.distance.sqrt() + steps as f64 + 0.01 * ordered as f64
    }

    fn beats(&self, other: &Self) -> bool {
        self.price() < other.price()
    }
}

pub(super) struct Search {
    pub evidence: Evidence,
    distances: HashMap<Vec<u64>, f64>,
    /// On inputs that were made to tell forms apart.
    harder: Option<Box<Search>>,
    /// The one whose functions a plan may borrow.
    framework: Option<String>,
    limit: usize,
}

fn structural(plan: &Plan, format: Format) -> Vec<Plan> {
    [moves::fusions(plan), sums::shared(plan), sums::started_from_bias(plan), moves::structural(plan, format)].concat()
}

fn identity(plan: &Plan, outputs: usize) -> Vec<u64> {
    let prints = fingerprints(plan);
    plan.formula.roots().into_iter().take(outputs).map(|root| prints[root]).collect()
}

impl Search {
    pub fn new(evidence: Evidence, framework: Option<&str>) -> Self {
        Self {
            evidence,
            distances: HashMap::new(),
            harder: None,
            framework: framework.map(String::from),
            limit: WORK_LIMIT,
        }
    }

    /// Lets the search spend so much from now on.
    pub fn allow(&mut self, work: usize) {
        self.limit = self.evidence.spent + work;
    }

    pub fn is_spent(&self) -> bool {
        self.evidence.spent > self.limit
    }

    /// The distinct plans, best first. Once the work is spent, only the first few of them.
    pub fn ranked(&mut self, plans: Vec<Plan>) -> Vec<Scored> {
        let mut distinct: Vec<(Vec<u64>, Plan)> = Vec::new();
        for (key, plan) in plans.into_iter().map(|plan| (identity(&plan, self.evidence.outputs()), plan)) {
            if distinct.iter().all(|(known, _)| *known != key) {
                distinct.push((key, plan));
            }
        }
        let (keys, unknown): (Vec<_>, Vec<_>) =
            distinct.iter().filter(|(key, _)| !self.distances.contains_key(key)).cloned().unzip();
        for (keys, plans) in keys.chunks(16).zip(unknown.chunks(16)) {
            self.distances.extend(keys.iter().cloned().zip(self.evidence.distances(plans)));
            if self.is_spent() {
                break;
            }
        }
        let scored = |(key, plan)| Some(Scored { distance: *self.distances.get(&key)?, plan });
        let mut ranking: Vec<Scored> = distinct.into_iter().filter_map(scored).collect();
        ranking.sort_by(|a, b| a.price().total_cmp(&b.price()));
        ranking
    }

    pub fn scored(&mut self, plan: &Plan) -> Scored {
        self.ranked(vec![plan.clone()]).swap_remove(0)
    }

    pub fn is_exact(&mut self, plan: &Plan) -> bool {
        self.scored(plan).distance == 0.0
    }

    /// Whether a plan gives all but a thousandth of the evidence.
    pub fn fits(&mut self, plan: &Plan) -> bool {
        self.scored(plan).distance <= 0.001 * self.evidence.count() as f64
    }

    /// Whether nothing that was looked at speaks for one of two plans.
    pub fn fits_alike(&mut self, plan: &Plan, other: &Plan) -> bool {
        let is_as_near = |search: &mut Self| search.scored(other).distance <= 1.1 * search.scored(plan).distance;
        self.scored(other).distance == self.scored(plan).distance && self.harder.as_deref_mut().is_none_or(is_as_near)
    }

    /// Adds and removes rounding points, one at a time, for as long as that pays.
    fn fitted(&mut self, mut best: Scored, format: Format) -> Scored {
        loop {
            let mut plans = moves::removals(&best.plan);
            if best.distance > 0.0 && !self.is_spent() {
                plans.extend(moves::roundings(&best.plan, format));
            }
            match self.ranked(plans).into_iter().next() {
                Some(next) if next.beats(&best) => best = next,
                _ => return best,
            }
        }
    }

    /// The best that fitting makes of the most promising plans, if it beats `best`.
    fn followed(&mut self, best: &Scored, plans: Vec<Plan>, format: Format) -> Option<Scored> {
        let mut ranking = self.ranked(plans);
        ranking.dedup_by(|a, b| a.distance == b.distance);
        let mut leader = best.clone();
        for next in ranking.into_iter().filter(|next| next.distance != best.distance).take(FOLLOWED) {
            let fitted = self.fitted(next, format);
            leader = if fitted.beats(&leader) { fitted } else { leader };
        }
        leader.beats(best).then_some(leader)
    }

    /// A kernel whose order depends on its data can mislead a probe, so probed trees have to earn their place.
    pub fn run(&mut self, plain: &Plan, probed: &Plan) -> Plan {
        let plan = self.run_from(probed);
        let have_helped = self.scored(probed).distance < 0.9 * self.scored(plain).distance || self.fits(&plan);
        if have_helped || plain.steps == probed.steps {
            return plan;
        }
        let other = self.run_from(plain);
        if self.scored(&other).beats(&self.scored(&plan)) { other } else { plan }
    }

    fn run_from(&mut self, start: &Plan) -> Plan {
        let (formats, plain) = (moves::formats(start), self.scored(start));
        let (mut best, mut format) = (plain.clone(), formats[0]);
        // Attention is dear to evaluate, so its likeliest plans come before the work is spent.
        for by_cubic in [false, true] {
            let tiled = self.ranked(attention::tiled(start, format, by_cubic)).into_iter().next();
            if let Some(tiled) = tiled.filter(|tiled| tiled.distance < 0.1 * plain.distance) {
                self.allow(WORK_LIMIT / 4);
                let fitted = self.fitted(tiled, format);
                return self.improved(fitted, start, format).plan;
            }
        }
        // Nothing in float32 data says which format a kernel rounds to.
        let likely = if start.formula.storage() < Format::Float32 { 1 } else { formats.len() };
        for &other in &formats[..likely] {
            let eager = self.scored(&start.clone().rounding_results(other));
            for from in [plain.clone(), eager] {
                let fitted = self.fitted(from, other);
                if fitted.beats(&best) {
                    (best, format) = (fitted, other);
                }
                if best.distance == 0.0 {
                    return best.plan;
                }
            }
        }
        self.improved(best, start, format).plan
    }

    fn improved(&mut self, mut best: Scored, start: &Plan, format: Format) -> Scored {
        let stages = [
            Self::other_tilings,
            Self::other_units,
            Self::other_variances,
            Self::other_forms,
            Self::other_libraries,
            Self::other_orders,
            Self::two_forms,
        ];
        while best.distance > 1.0 {
            let next = stages.iter().find_map(|stage| {
                let plans = if self.is_spent() { return None } else { stage(self, &best.plan, start, format) };
                self.followed(&best, plans, format)
            });
            let Some(next) = next else { break };
            best = next;
        }
        best
    }

    /// A unit that is left after every stretch is far from one that is not, so stretches are tried on each.
    fn other_units(&mut self, plan: &Plan, start: &Plan, _: Format) -> Vec<Plan> {
        let plain = self.ranked([units::plain(plan), units::plain(start)].concat());
        let is_exact = plain.first().is_some_and(|first| first.distance == 0.0);
        let mut plans: Vec<Plan> = plain.into_iter().map(|scored| scored.plan).collect();
        if !is_exact {
            let once = self.ranked([plan].into_iter().chain(&plans).flat_map(units::interrupted).collect());
            let twice: Vec<Plan> = once.iter().take(FOLLOWED).flat_map(|best| units::interrupted(&best.plan)).collect();
            plans.extend(once.into_iter().map(|scored| scored.plan).chain(twice));
        }
        plans
    }

    fn other_forms(&mut self, plan: &Plan, _: &Plan, format: Format) -> Vec<Plan> {
        structural(plan, format)
    }

    fn other_tilings(&mut self, plan: &Plan, start: &Plan, format: Format) -> Vec<Plan> {
        [attention::tiled(plan, format, false), attention::tiled(start, format, false)].concat()
    }

    /// Forms that were fitted to a function's error hide it, so it is changed in the plain plan too.
    fn other_libraries(&mut self, plan: &Plan, start: &Plan, _: Format) -> Vec<Plan> {
        [plan, start].into_iter().flat_map(|plan| libraries::others(plan, self.framework.as_deref())).collect()
    }

    /// In a few rows the right update shows only if the steps after it are right too, so the usual ones come with it.
    fn other_variances(&mut self, plan: &Plan, start: &Plan, _: Format) -> Vec<Plan> {
        let roots = rewrites::indirect_powers(start).into_iter().map(|rewritten| rewritten.plan);
        let bases: Vec<Plan> = [start.clone()].into_iter().chain(roots).collect();
        let fused: Vec<Plan> = bases.iter().filter_map(|base| moves::fusions(base).pop()).collect();
        [plan].into_iter().chain(&bases).chain(&fused).flat_map(sums::by_welford).collect()
    }

    /// An order shows only when it is exactly right, and rounding points that were fitted to its error
    /// hide it; so orders are tried on the plain plan too.
    fn other_orders(&mut self, plan: &Plan, start: &Plan, format: Format) -> Vec<Plan> {
        let one_pass = |plan| rewrites::one_pass(plan).into_iter().rev().take(1).map(|rewritten| rewritten.plan);
        let bases: Vec<Plan> = one_pass(start).chain([plan.clone(), start.clone()]).chain(one_pass(plan)).collect();
        let mut plans: Vec<Plan> = bases.iter().flat_map(|base| moves::orders(base, None, base.working)).collect();
        // A narrow accumulator is off by more than an ulp here and there.
        let is_far = self.scored(plan).distance > 0.02 * self.evidence.count() as f64;
        for sum in [None].into_iter().chain(moves::sums(plan).into_iter().map(|(id, _)| Some(id))) {
            plans.extend(moves::orders(plan, sum, plan.working));
            plans.extend(is_far.then(|| moves::orders(plan, sum, format)).into_iter().flatten());
        }
        plans
    }

    /// Some changes pay only in pairs.
    fn two_forms(&mut self, plan: &Plan, _: &Plan, format: Format) -> Vec<Plan> {
        let firsts = self.ranked([structural(plan, format), moves::removals(plan)].concat());
        let second = |first: &Scored| [moves::roundings(&first.plan, format), structural(&first.plan, format)].concat();
        firsts.iter().take(FOLLOWED).flat_map(second).collect()
    }

    /// Goes on from `plan` with other evidence, and keeps the result if the first evidence agrees.
    pub fn refine(&mut self, plan: Plan, harder: Evidence) -> Plan {
        let (mut other, format) = (Self::new(harder, self.framework.as_deref()), moves::formats(&plan)[0]);
        let before = other.scored(&plan);
        let mut plain = plan.clone();
        plain.steps.retain(|_, step| step.trees.is_some());
        let is_far = before.distance > 0.01 * other.evidence.count() as f64;
        let after = if is_far { other.improved(before.clone(), &plain, format) } else { before.clone() };
        let still_fits = self.scored(&after.plan).distance.sqrt() <= self.scored(&plan).distance.sqrt() + 2.0;
        self.harder = Some(Box::new(other));
        if still_fits && after.distance < 0.1 * before.distance { after.plan } else { plan }
    }
}
