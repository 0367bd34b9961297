//! A tie, or a near one, is a choice. Where the outputs show which choice a kernel made, the truth takes it.
//!
//! One mechanism serves routers, sorts, pools and kinks: make the other choice, and see what changes. If nothing does,
//! nothing was in doubt. If a slice of an output does, the kernel is held to the choice that fits that slice best. A
//! choice that no output shows stays in doubt, which widens the budget.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use crate::arithmetic::{Arithmetic, Budget, Exact, Model};
use crate::eval::{Evaluation, Slices, rank};
use crate::formula::{AS_REFERENCE, Builder, Curve, Formula, IN_DOUBT, Id, Map, Op};
use crate::numbers::random::Key;
use crate::tensor::block::Span;
use crate::verdict::limits::{SHOWS_CHOICE, z_limit};
use crate::verdict::measure::score::{Allowance, Sample, samples};
use crate::verdict::runs::{Breach, Oracle, Trial};
use crate::{DType, Error, Result, Tensor};

/// The most other choices that are tried for one slice, and the longest selection that they are tried for.
const MAX_TRIED: usize = 8;
const MAX_SELECTION: usize = 16;

/// Slices are looked at together up to this many elements.
const PIECE: usize = 1 << 22;

/// A formula with one more input for each comparison and selection that a kernel may decide in another way.
pub struct Ties<'a> {
    inner: &'a dyn Oracle,
    formula: Formula,
    /// Those nodes. All comparisons of one pair of values are one group, since they must agree.
    groups: Vec<Vec<Site>>,
}

#[derive(Clone, Copy)]
struct Site {
    node: Id,
    operand: usize,
}

/// Values for elements of the added inputs.
type Writes = Vec<(usize, usize, f64)>;

/// One pair of values, or one line of keys, that is in doubt.
struct Tie {
    group: usize,
    /// Of its first element in the group's nodes.
    index: usize,
    is_exact: bool,
    as_reference: Writes,
    others: Vec<Writes>,
    /// No choice is possible beside those.
    is_complete: bool,
}

/// What became of the other choices of one tie.
#[derive(Clone, Default)]
struct Tried {
    chosen: Option<usize>,
    /// Those that give the slice the same elements as the chosen one.
    hidden: Vec<usize>,
    /// How many changed the slice.
    shown: usize,
    /// One of them changed too little to tell, or the kernel lies between two, as a share of a gradient may.
    is_open: bool,
}

fn with_writes<'w>(operands: &[Tensor], writes: impl IntoIterator<Item = &'w Writes>) -> Vec<Tensor> {
    let (mut changed, mut by_operand) = (operands.to_vec(), BTreeMap::<usize, Vec<(usize, f64)>>::new());
    writes
        .into_iter()
        .flatten()
        .for_each(|&(operand, at, value)| by_operand.entry(operand).or_default().push((at, value)));
    for (operand, values) in by_operand {
        changed[operand] = operands[operand].map(DType::Int32, |_, value| value).patched(values);
    }
    changed
}

impl<'a> Ties<'a> {
    /// None if the formula has no selection, and no kink that a gradient passes.
    pub fn of(inner: &'a dyn Oracle) -> Option<Self> {
        let (original, mut groups) = (inner.formula(), BTreeMap::<[Id; 2], Vec<Id>>::new());
        for (id, node) in original.ancestry(&original.roots()).filter(|(_, node)| node.count() > 0) {
            let key = match (&node.op, &node.args[..]) {
                (Op::Map(map), &[a, b]) if node.backward && map.curve() == Curve::Comparison => [a.min(b), a.max(b)],
                (Op::Select { axis, .. }, _) if node.shape[*axis] <= MAX_SELECTION => [id, id],
                _ => continue,
            };
            groups.entry(key).or_default().push(id);
        }
        // A maximum's gradient may be shared among any number of equal values, and the sum of the shares is tested.
        groups.retain(|_, ids| ids.iter().any(|&id| original.nodes[id].op != Op::Map(Map::Equal)));
        let sites = RefCell::new(HashMap::new());
        let followed = |f: &Builder, id: Id, own: Id| {
            let given = f.input("choice", DType::Int32, &f.shape(own), true)?;
            sites.borrow_mut().insert(id, Site { node: own, operand: f.read(|formula| formula.inputs.len() - 1) });
            f.map(Map::Chosen, &[own.into(), given.into()])
        };
        let ids: Vec<Id> = groups.values().flatten().copied().collect();
        let mut formula = (!ids.is_empty()).then(|| original.changing(&ids, followed).ok())??;
        formula.unordered =
            formula.unordered.iter().filter(|&&id| id != Id::MAX).map(|&id| formula.behind_choice(id)).collect();
        formula.follows_runs = true;
        let groups = groups.values().map(|ids| ids.iter().map(|id| sites.borrow()[id]).collect()).collect();
        Some(Self { inner, formula, groups })
    }

    /// Whether any tie of a run is no longer in doubt.
    pub fn has_decided(&self, trial: &Trial) -> bool {
        self.groups.iter().flatten().any(|site| trial.operands[site.operand].any(|value| value != IN_DOUBT))
    }

    fn budget(&self, free_ties: bool) -> Budget<'_> {
        Budget::new(&self.formula, Model { free_ties, ..Model::harmless(self.formula.storage()) })
    }

    fn find(&self, operands: &[Tensor]) -> Result<Vec<Tie>> {
        let is_equality = |site: &&Site| self.formula.nodes[site.node].op == Op::Map(Map::Equal);
        let firsts: Vec<Id> =
            self.groups.iter().filter_map(|group| Some(group.iter().find(|site| !is_equality(site))?.node)).collect();
        let roots: Vec<Id> =
            firsts.iter().flat_map(|&id| self.formula.nodes[id].args.iter().copied().chain([id])).collect();
        let (budget, mut ties) = (Evaluation::new(&self.formula, operands, self.budget(true), &roots)?, Vec::new());
        for (group, &id) in firsts.iter().enumerate() {
            let note = |found: &mut Vec<usize>, start: usize, span: Span| {
                found.extend((0..span.len).filter(|&at| span.plane(1)[at] > 0.0).map(|at| start + at));
            };
            let doubtful = budget.stream((id, 0..self.formula.nodes[id].count()), note).concat();
            match self.formula.nodes[id].op {
                Op::Select { axis, descending } => {
                    ties.extend(self.lines(&budget, group, (axis, descending), doubtful))
                }
                _ => ties.extend(self.pairs(&budget, (group, id), &doubtful)),
            }
        }
        Ok(ties)
    }

    /// The first value may be less than the second, or greater.
    fn pairs(&self, budget: &Evaluation<Budget>, (group, id): (usize, Id), doubtful: &[usize]) -> Vec<Tie> {
        let args = &self.formula.nodes[id].args;
        let [a, b] = [0, 1].map(|which| budget.at(args[which], doubtful));
        let tie = |((&index, &a), &b): ((&usize, &f64), &f64)| {
            let under = |gap: f64| -> Writes {
                let flag = |site: &Site| {
                    let (node, mut flag) = (&self.formula.nodes[site.node], [0.0]);
                    node.map().inspect(|map| {
                        map.values(&[&[if node.args == *args { gap } else { -gap }], &[0.0]], &mut flag)
                    });
                    (site.operand, index, flag[0])
                };
                self.groups[group].iter().map(flag).collect()
            };
            let own = under(if a == b { 0.0 } else { a - b });
            // Rounding may make two values equal, which lies between these.
            let others = [-1.0, 1.0].map(under).into_iter().filter(|other| *other != own).collect();
            let as_reference = own.iter().map(|&(operand, index, _)| (operand, index, AS_REFERENCE)).collect();
            Tie { group, index, is_exact: a == b, as_reference, others, is_complete: true }
        };
        doubtful.iter().zip(a.span().values()).zip(b.span().values()).map(tie).collect()
    }

    /// Two keys that are too close to tell apart may change places.
    fn lines(
        &self,
        budget: &Evaluation<Budget>,
        group: usize,
        (axis, descending): (usize, bool),
        doubtful: Vec<usize>,
    ) -> Vec<Tie> {
        let Site { node: id, operand } = self.groups[group][0];
        let (node, keys) = (&self.formula.nodes[id], self.formula.nodes[id].args[0]);
        let ((_, kept, inner), size) = (node.around(axis), self.formula.nodes[keys].shape[axis]);
        let mut lines: Vec<(usize, usize)> = doubtful.into_iter().map(|at| (at / (kept * inner), at % inner)).collect();
        lines.sort_unstable();
        lines.dedup();
        let places = |(outer, within): (usize, usize), size: usize| {
            (0..size).map(move |at| (outer * size + at) * inner + within)
        };
        let all = budget.at(keys, &lines.iter().flat_map(|&line| places(line, size)).collect::<Vec<_>>());
        let tie = |(nth, &line): (usize, &(usize, usize))| {
            let (keys, mut order) = (all.span().slice(nth * size, size), Vec::new());
            rank(keys.values(), kept, descending, &mut order);
            let pairs = (0..kept).flat_map(|first| (first + 1..size).map(move |second| (first, second)));
            let swapped = |(first, second): (usize, usize)| {
                let at = |rank: usize| {
                    order[if rank == first {
                        second
                    } else if rank == second {
                        first
                    } else {
                        rank
                    }]
                    .1
                };
                places(line, kept).enumerate().map(|(rank, index)| (operand, index, at(rank) as f64)).collect()
            };
            let close = pairs.filter(|&(a, b)| budget.arithmetic.may_swap(id, keys, order[a].1, order[b].1));
            let others: Vec<Writes> = close.take(MAX_TRIED + 1).map(swapped).collect();
            let as_reference: Writes = places(line, kept).map(|index| (operand, index, AS_REFERENCE)).collect();
            // Keys that all tie with the one that is kept have no order among themselves to get wrong.
            let is_complete = kept == 1 && self.formula.backward_start.is_none();
            Tie { group, index: as_reference[0].1, is_exact: false, as_reference, others, is_complete }
        };
        lines.iter().enumerate().map(tie).collect()
    }

    /// Whether any other choice of some ties changes any element of some outputs.
    fn matters(&self, operands: &[Tensor], choices: &[&[Writes]], roots: &[Id]) -> Result<bool> {
        let checksums = |operands: &[Tensor]| {
            let exact = Evaluation::new(&self.formula, operands, Exact, roots)?;
            let add = |sums: &mut [f64; 2], start: usize, span: Span| {
                for (index, value) in (start as u64..).zip(span.values()).filter(|(_, value)| value.is_finite()) {
                    *sums = [sums[0] + value * (Key::new(0).uniform(index) - 0.5), sums[1] + value.abs()];
                }
            };
            let of_root = |&root: &Id| {
                exact
                    .stream((root, 0..self.formula.nodes[root].count()), add)
                    .into_iter()
                    .fold([0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]])
            };
            Ok::<Vec<[f64; 2]>, Error>(roots.iter().map(of_root).collect())
        };
        let own = checksums(operands)?;
        for nth in 0..choices.iter().map(|others| others.len()).max().unwrap_or(0) {
            let other = checksums(&with_writes(operands, choices.iter().filter_map(|others| others.get(nth))))?;
            if own.iter().zip(other).any(|(own, other)| (own[0] - other[0]).abs() > 1e-12 * own[1]) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The finest slices that some outputs have in common with ties: their number, those outputs, and for each group
    /// whether all of those outputs that depend on it keep to their own slices of it.
    fn slices(&self, ties: &[Tie]) -> Option<(usize, Vec<usize>, Vec<bool>)> {
        let (formula, first) = (&self.formula, &self.formula.nodes[self.groups[ties.first()?.group][0].node]);
        let axes = if let Op::Select { axis, .. } = first.op { axis } else { first.shape.len() };
        let shapes = (0..formula.outputs.len()).map(|output| formula.output_shape(output));
        let mut counts: Vec<usize> = shapes.chain([&first.shape[..axes]]).flat_map(Slices::counts).collect();
        counts.retain(|count| first.shape[..axes].iter().product::<usize>() % count == 0);
        counts.sort_unstable_by(|a, b| b.cmp(a));
        counts.dedup();
        counts.into_iter().find_map(|count| {
            let (mut outputs, mut is_sliced) = (Vec::new(), vec![true; self.groups.len()]);
            for (output, root) in formula.roots().into_iter().enumerate() {
                let (Some(slices), needed) = (Slices::of(formula, root, count), formula.needed(&[root])) else {
                    continue;
                };
                let keeps_to =
                    |group: &Vec<Site>| group.iter().all(|site| slices.is_own(site.node) || !needed[site.node]);
                if self.groups.iter().any(|group| keeps_to(group) && group.iter().any(|site| needed[site.node])) {
                    outputs.push(output);
                    is_sliced.iter_mut().zip(&self.groups).for_each(|(is_sliced, group)| *is_sliced &= keeps_to(group));
                }
            }
            (!outputs.is_empty()).then_some((count, outputs, is_sliced))
        })
    }

    /// The samples of some slices, which are in order, over all the outputs that show them.
    fn measured(
        &self,
        operands: &[Tensor],
        outputs: &[(Id, &Tensor)],
        count: usize,
        slices: &[usize],
    ) -> Result<Vec<Vec<Sample>>> {
        let (first, end) = (slices[0], slices[slices.len() - 1] + 1);
        let len = |output: &Tensor| output.count() / count;
        let windows: Vec<_> = outputs.iter().map(|&(root, own)| (root, first * len(own)..end * len(own))).collect();
        let (budget, mut all) = (
            Evaluation::windows(&self.formula, operands, self.budget(false), &windows)?,
            vec![Vec::new(); slices.len()],
        );
        for &(root, own) in outputs {
            let indices: Vec<usize> =
                slices.iter().flat_map(|slice| slice * len(own)..(slice + 1) * len(own)).collect();
            let allowance = Allowance::of(own);
            // An index that differs counts as far outside.
            let least = |s: &Sample| if own.dtype().is_float() { allowance.half_ulp(s.truth, s.truth) } else { 0.01 };
            let widened = |sample: &Sample| Sample { deviation: sample.deviation + least(sample), ..*sample };
            for (all, own) in all.iter_mut().zip(samples(&budget, root, own, allowance, &indices).chunks(len(own))) {
                all.extend(own.iter().map(widened));
            }
        }
        Ok(all)
    }

    /// Tries the other choices of each slice's ties in turn, and keeps those that fit better. Also says whether each
    /// slice then holds.
    fn search(
        &self,
        operands: &[Tensor],
        outputs: &[(Id, &Tensor)],
        count: usize,
        piece: &[(usize, Vec<&Tie>)],
    ) -> Result<Vec<(Vec<Tried>, bool)>> {
        let slices: Vec<usize> = piece.iter().map(|entry| entry.0).collect();
        let mut tried: Vec<Vec<Tried>> = piece.iter().map(|(_, ties)| vec![Tried::default(); ties.len()]).collect();
        let turns = |ties: &[&Tie], round: usize| {
            ties.iter()
                .enumerate()
                .flat_map(|(tie, own)| (0..own.others.len()).map(move |other| (tie, other)))
                .nth(round)
        };
        let under = |tried: &[Vec<Tried>], round: usize| {
            let of_slice = piece.iter().zip(tried).flat_map(|((_, ties), tried)| {
                let turn = turns(ties, round);
                let chosen =
                    move |nth: usize| turn.filter(|turn| turn.0 == nth).map(|turn| turn.1).or(tried[nth].chosen);
                ties.iter()
                    .enumerate()
                    .map(move |(nth, tie)| chosen(nth).map_or(&tie.as_reference, |other| &tie.others[other]))
            });
            self.measured(&with_writes(operands, of_slice), outputs, count, &slices)
        };
        let mut best = under(&tried, usize::MAX)?;
        for round in (0..MAX_TRIED).take_while(|&round| piece.iter().any(|(_, ties)| turns(ties, round).is_some())) {
            for (slice, other) in under(&tried, round)?.into_iter().enumerate() {
                let Some((tie, nth)) = turns(&piece[slice].1, round) else { continue };
                // The squared length of the change, and the error's projection on it.
                let [mut change, mut along] = [0.0; 2];
                for (now, then) in best[slice].iter().zip(&other) {
                    let [moved, error] =
                        [then.truth - now.truth, now.error()].map(|x| x / now.deviation.max(then.deviation));
                    if (moved * error).is_finite() {
                        (change, along) = (change + moved * moved, along + moved * error);
                    }
                }
                let (own, share) = (&mut tried[slice][tie], along / change);
                own.hidden.extend((change < 1e-12).then_some(nth));
                own.shown += usize::from(change >= 1e-12);
                own.is_open |= (1e-12..SHOWS_CHOICE).contains(&change)
                    || ((0.0..1.0).contains(&share)
                        && share.min(1.0 - share).powi(2) * change > z_limit(1).powi(2)
                        && is_between(&best[slice], &other, share));
                if change >= 1e-12 && share > 0.5 {
                    (own.chosen, own.hidden, best[slice]) = (Some(nth), Vec::new(), other);
                }
            }
        }
        Ok(tried.into_iter().zip(best).map(|(tried, best)| (tried, best.iter().all(|s| s.z <= z_limit(1)))).collect())
    }

    fn decide(&self, operands: &mut [Tensor], outputs: &[Tensor]) -> Result<()> {
        let (mut ties, roots) = (self.find(operands)?, self.formula.roots());
        for group in 0..self.groups.len() {
            let is_exact = |tie: &Tie| tie.group == group && tie.is_exact;
            let choices: Vec<&[Writes]> = ties.iter().filter(|tie| is_exact(tie)).map(|tie| &tie.others[..]).collect();
            if !choices.is_empty() && !self.matters(operands, &choices, &roots)? {
                let settled =
                    with_writes(operands, ties.iter().filter(|tie| is_exact(tie)).map(|tie| &tie.as_reference));
                operands.clone_from_slice(&settled);
                ties.retain(|tie| !is_exact(tie));
            }
        }
        let Some((count, shown, is_sliced)) = self.slices(&ties) else { return Ok(()) };
        let mut by_slice = BTreeMap::<usize, Vec<&Tie>>::new();
        for tie in ties.iter().filter(|tie| is_sliced[tie.group]) {
            let len = self.formula.nodes[self.groups[tie.group][0].node].count() / count;
            by_slice.entry(tie.index / len).or_default().push(tie);
        }
        by_slice.retain(|_, ties| ties.iter().map(|tie| tie.others.len()).sum::<usize>() <= MAX_TRIED);
        let witnesses: Vec<(Id, &Tensor)> = shown.iter().map(|&output| (roots[output], &outputs[output])).collect();
        let (by_slice, len) =
            (Vec::from_iter(by_slice), witnesses.iter().map(|own| own.1.count() / count).sum::<usize>());
        let (mut decided, mut hidden) = (Vec::new(), Vec::new());
        for piece in by_slice.chunks((PIECE / len).max(1)) {
            for ((_, ties), (tried, holds)) in piece.iter().zip(self.search(operands, &witnesses, count, piece)?) {
                // A slice that fits none of several choices may well have a mixture that was not tried.
                let shown: usize = tried.iter().map(|tried| tried.shown).sum();
                let is_certain = holds || shown <= 1 || (ties.len() == 1 && ties[0].is_complete);
                for (tie, tried) in ties.iter().zip(tried).filter(|(_, tried)| is_certain && !tried.is_open) {
                    let writes = tried.chosen.map_or(&tie.as_reference, |other| &tie.others[other]);
                    let others: Vec<Writes> = tried.hidden.iter().map(|&nth| tie.others[nth].clone()).collect();
                    if others.is_empty() { &mut decided } else { &mut hidden }.push((writes, others));
                }
            }
        }
        let settled = with_writes(operands, decided.iter().map(|entry| entry.0));
        let all = with_writes(&settled, hidden.iter().map(|entry| entry.0));
        // What the slices do not show may still change an output that sums over them.
        let others: Vec<Id> =
            (0..roots.len()).filter(|output| !shown.contains(output)).map(|output| roots[output]).collect();
        let choices: Vec<&[Writes]> = hidden.iter().map(|entry| &entry.1[..]).collect();
        let is_open = !(others.is_empty() || choices.is_empty()) && self.matters(&all, &choices, &others)?;
        operands.clone_from_slice(if is_open { &settled } else { &all });
        Ok(())
    }
}

/// Whether a kernel's values lie this share of the way from one truth to another.
fn is_between(from: &[Sample], to: &[Sample], share: f64) -> bool {
    let is_far = |(a, b): (&Sample, &Sample)| {
        (a.error() - share * (b.truth - a.truth)).abs() > z_limit(1) * a.deviation.max(b.deviation)
    };
    !from.iter().zip(to).any(is_far)
}

impl Oracle for Ties<'_> {
    fn formula(&self) -> &Formula {
        &self.formula
    }

    fn operands(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut operands = self.inner.operands(inputs)?;
        let added = &self.formula.inputs[operands.len()..];
        operands.extend(added.iter().map(|input| Tensor::filled(input.dtype, &input.shape, IN_DOUBT)));
        Ok(operands)
    }

    fn follow(&self, operands: &mut [Tensor], outputs: &[Tensor]) -> Result<()> {
        let (own, added) = operands.split_at_mut(self.inner.formula().inputs.len());
        added.iter_mut().for_each(|added| *added = Tensor::filled(added.dtype(), added.shape(), IN_DOUBT));
        self.inner.follow(own, outputs)?;
        match self.decide(operands, outputs) {
            // The ties then stay in doubt, which lowers the power of a pass.
            Err(Error::TooLarge(_)) => Ok(()),
            result => result,
        }
    }

    fn breaches(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result<Vec<Breach>> {
        self.inner.breaches(inputs, outputs)
    }

    fn followed_error(&self, trial: &Trial, output: usize) -> f64 {
        let operands = trial.operands[..self.inner.formula().inputs.len()].to_vec();
        let own =
            Trial { recipe: trial.recipe, inputs: trial.inputs.clone(), operands, outputs: trial.outputs.clone() };
        self.inner.followed_error(&own, output)
    }
}
