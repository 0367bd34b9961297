//! Which sizes of a call move together, learnt from what its reference accepts. Hunting and shrinking both
//! change sizes through this.

use std::collections::HashMap;

use serde::Deserialize;

/// How many calls the reference is asked about, in all and for the parts of one group of sizes.
const MAX_PROBES: usize = 1500;
const MAX_SUBSETS: usize = 200;

/// From here on a size is probed at its half, which is cheaper than its double.
const HALVED_FROM: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// An axis of a tensor, or a count that may change by itself.
    Free,
    /// It changes only where the reference needs it to.
    Partner,
    /// A kernel may rely on it although the reference does not, so it stays equal to the sizes that it equals.
    Follower,
}

/// One size in a call.
#[derive(Debug, Clone, Copy)]
pub struct Site {
    pub size: usize,
    pub kind: Kind,
}

/// Sites that move together, each with its step. The first is the one that is named and aimed at.
#[derive(Debug, Clone, PartialEq)]
pub struct Dimension(pub Vec<(usize, usize)>);

impl Dimension {
    fn has(&self, site: usize) -> bool {
        self.0.iter().any(|step| step.0 == site)
    }

    /// The sizes with this dimension at `target`, or as little above it as its steps allow.
    pub fn resized(&self, sizes: &[usize], target: usize) -> Option<Vec<usize>> {
        let (lead, step) = *self.0.first()?;
        let steps = -(sizes[lead] as isize - target as isize).div_euclid(step as isize);
        let mut resized = sizes.to_vec();
        for &(site, step) in &self.0 {
            resized[site] = sizes[site].checked_add_signed(steps.checked_mul(step as isize)?)?;
        }
        Some(resized)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Probe {
    Half,
    Double,
    /// For sizes such as `n` and `n + 1`.
    OneMore,
}

struct Learner<'a> {
    sites: &'a [Site],
    accepts: &'a mut dyn FnMut(&[usize]) -> bool,
    answers: HashMap<Vec<usize>, bool>,
}

/// The subsets of `items` with `count` members, up to a limit.
fn subsets<T: Clone>(items: &[T], count: usize) -> Vec<Vec<T>> {
    if count == 0 {
        return vec![Vec::new()];
    }
    let starting_at = |first: usize| {
        subsets(&items[first + 1..], count - 1).into_iter().map(move |rest| [vec![items[first].clone()], rest].concat())
    };
    (0..(items.len() + 1).saturating_sub(count)).flat_map(starting_at).take(MAX_SUBSETS).collect()
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

/// The sites of each size, the largest first.
fn classes(sites: &[Site]) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..sites.len()).filter(|&site| sites[site].size > 0).collect();
    order.sort_by_key(|&site| std::cmp::Reverse(sites[site].size));
    order.chunk_by(|&a, &b| sites[a].size == sites[b].size).map(<[_]>::to_vec).collect()
}

impl Learner<'_> {
    fn asks(&mut self, moved: &[usize], change: impl Fn(usize) -> usize) -> bool {
        let mut sizes: Vec<usize> = self.sites.iter().map(|site| site.size).collect();
        moved.iter().for_each(|&site| sizes[site] = change(sizes[site]));
        match self.answers.get(&sizes) {
            Some(&answer) => answer,
            None if self.answers.len() >= MAX_PROBES => false,
            None => {
                let answer = (self.accepts)(&sizes);
                self.answers.insert(sizes, answer);
                answer
            }
        }
    }

    fn allows(&mut self, moved: &[usize], probe: Probe) -> bool {
        match probe {
            // A size that becomes 1 would be accepted by broadcasting.
            Probe::Half => {
                moved.iter().all(|&site| self.sites[site].size.is_multiple_of(2) && self.sites[site].size > 2)
                    && self.asks(moved, |size| size / 2)
            }
            Probe::Double => self.asks(moved, |size| 2 * size),
            Probe::OneMore => self.asks(moved, |size| size + 1),
        }
    }

    /// The fewest of `others` that must move with `lead`. None if no few of them will do, nor all.
    fn fewest(&mut self, lead: usize, others: &[usize], probe: Probe) -> Option<Vec<usize>> {
        let with_lead = |rest: &[usize]| [&[lead], rest].concat();
        let few = (0..=others.len().min(5)).flat_map(|count| subsets(others, count)).take(MAX_SUBSETS);
        if let Some(found) = few.map(|rest| with_lead(&rest)).find(|moved| self.allows(moved, probe)) {
            return Some(found);
        }
        let mut moved = Some(with_lead(others)).filter(|all| self.allows(all, probe))?;
        for other in others {
            let without: Vec<usize> = moved.iter().copied().filter(|site| site != other).collect();
            if self.allows(&without, probe) {
                moved = without;
            }
        }
        Some(moved)
    }

    /// With sites of the same size if that will do, and else with those of one or two other sizes too.
    fn company(&mut self, lead: usize) -> Option<(Vec<usize>, Probe)> {
        let (sites, size) = (self.sites, self.sites[lead].size);
        let (own, others): (Vec<_>, Vec<_>) = classes(sites).into_iter().partition(|class| class.contains(&lead));
        let equal: Vec<usize> = own.concat().into_iter().filter(|&site| site != lead).collect();
        let scalings = &[Probe::Half, Probe::Double][usize::from(size < HALVED_FROM)..];
        if let Some(found) = scalings.iter().find_map(|&probe| Some((self.fewest(lead, &equal, probe)?, probe))) {
            return Some(found);
        }
        // Another size may have sites that only happen to be equal, so each is also tried alone.
        let singles = others.iter().filter(|class| class.len() > 1).flatten().map(|&site| vec![site]);
        let companies =
            others.iter().cloned().chain(singles).chain(subsets(&others, 2).into_iter().map(|two| two.concat()));
        for company in companies {
            let rest = [&equal[..], &company].concat();
            for probe in [Probe::Double, Probe::OneMore] {
                if self.allows(&[&[lead], &rest[..]].concat(), probe) {
                    return Some((self.fewest(lead, &rest, probe)?, probe));
                }
            }
        }
        None
    }

    /// Finds the finest step, as for a size that must be a multiple of a number of groups.
    fn dimension(&mut self, mut moved: Vec<usize>, probe: Probe) -> Dimension {
        let sites = self.sites;
        moved.sort_by_key(|&site| (sites[site].kind != Kind::Free, std::cmp::Reverse(sites[site].size), site));
        if probe == Probe::OneMore {
            return Dimension(moved.into_iter().map(|site| (site, 1)).collect());
        }
        let whole = moved.iter().fold(0, |whole, &site| common_divisor(whole, sites[site].size));
        let mut parts = (1..whole.min(1 << 12)).filter(|&part| whole.is_multiple_of(part));
        let part = parts.find(|part| self.asks(&moved, |size| size + size / whole * part)).unwrap_or(whole);
        Dimension(moved.into_iter().map(|site| (site, sites[site].size / whole * part)).collect())
    }

    /// Joins each follower that is in no dimension to all those that have a site of its size.
    fn attach_followers(&mut self, dimensions: &mut Vec<Dimension>) {
        let sites = self.sites;
        for class in classes(sites) {
            let is_loose =
                |&site: &usize| sites[site].kind == Kind::Follower && !dimensions.iter().any(|d| d.has(site));
            let mut moved: Vec<usize> = class.iter().copied().filter(is_loose).collect();
            let is_touched = |dimension: &Dimension| class.iter().any(|&site| dimension.has(site));
            if moved.is_empty() || sites[class[0]].size == 1 || !dimensions.iter().any(is_touched) {
                continue;
            }
            moved.extend(dimensions.iter().filter(|d| is_touched(d)).flat_map(|d| d.0.iter().map(|step| step.0)));
            moved.sort_unstable();
            moved.dedup();
            // If the reference refuses that, it does read the follower, which is equal by chance.
            if let Some(probe) = [Probe::Double, Probe::OneMore].into_iter().find(|&probe| self.allows(&moved, probe)) {
                dimensions.retain(|dimension| !is_touched(dimension));
                dimensions.push(self.dimension(moved, probe));
            }
        }
    }
}

/// The ways in which a call's sizes can change, by asking whether the reference `accepts` other sizes.
pub fn learn(sites: &[Site], accepts: &mut dyn FnMut(&[usize]) -> bool) -> Vec<Dimension> {
    let mut learner = Learner { sites, accepts, answers: HashMap::new() };
    let mut dimensions: Vec<Dimension> = Vec::new();
    for lead in classes(sites).concat().into_iter().filter(|&site| sites[site].kind == Kind::Free) {
        if !dimensions.iter().any(|dimension| dimension.has(lead))
            && let Some((moved, probe)) = learner.company(lead)
        {
            // A gather tolerates rows that its index lacks, and a slice a longer table. A kernel need not.
            let is_part = |earlier: &Dimension| {
                earlier.0.iter().all(|&(site, _)| moved.contains(&site) && sites[site].size == sites[lead].size)
            };
            dimensions.retain(|earlier| !is_part(earlier));
            dimensions.push(learner.dimension(moved, probe));
        }
    }
    learner.attach_followers(&mut dimensions);
    dimensions
}

/// Takes equal sizes for tied, without asking. It serves to cut down a call that is too large to learn from.
pub fn guess(sites: &[Site]) -> Vec<Dimension> {
    let free = |class: Vec<usize>| class.into_iter().filter(|&site| sites[site].kind == Kind::Free);
    let all = classes(sites).into_iter().map(|class| Dimension(free(class).map(|site| (site, 1)).collect()));
    all.filter(|dimension| !dimension.0.is_empty()).collect()
}

/// The smallest sizes found at which the call still `fails`. No size becomes 0.
pub fn shrink(dimensions: &[Dimension], sizes: &[usize], fails: &mut dyn FnMut(&[usize]) -> bool) -> Vec<usize> {
    let (mut smallest, mut tried) = (sizes.to_vec(), vec![sizes.to_vec()]);
    loop {
        let before = smallest.clone();
        let mut order: Vec<&Dimension> = dimensions.iter().collect();
        order.sort_by_key(|dimension| std::cmp::Reverse(smallest[dimension.0[0].0]));
        for dimension in order {
            let old = smallest[dimension.0[0].0];
            // Many bugs need one element more than a tile.
            let past_tiles = (0..usize::BITS - 1).map(|exponent| (1 << exponent) + 1);
            let mut targets: Vec<usize> =
                past_tiles.chain([1, old / 2, if old <= 8 { old.saturating_sub(1) } else { 0 }]).collect();
            targets.retain(|target| (1..old).contains(target));
            targets.sort_unstable();
            let mut smaller = targets.into_iter().filter_map(|target| dimension.resized(&smallest, target));
            let found = smaller.find(|sizes| {
                let is_new = dimension.0.iter().all(|&(site, _)| sizes[site] > 0) && !tried.contains(sizes);
                tried.push(sizes.clone());
                is_new && fails(sizes)
            });
            smallest = found.unwrap_or(smallest);
        }
        if smallest == before {
            return smallest;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn learnt(sizes: &[usize], followers: &[usize], accepts: fn(&[usize]) -> bool) -> Vec<Vec<(usize, usize)>> {
        let kind = |site| if followers.contains(&site) { Kind::Follower } else { Kind::Free };
        let sites: Vec<Site> = sizes.iter().enumerate().map(|(site, &size)| Site { size, kind: kind(site) }).collect();
        learn(&sites, &mut |sizes| accepts(sizes)).into_iter().map(|dimension| dimension.0).collect()
    }

    #[test]
    fn tells_tied_sizes_from_those_that_happen_to_be_equal() {
        assert_eq!(learnt(&[64; 4], &[], |s| s[1] == s[2]), [vec![(0, 1)], vec![(1, 1), (2, 1)], vec![(3, 1)]]);
    }

    #[test]
    fn learns_multiples_steps_and_differences() {
        assert_eq!(learnt(&[128, 1], &[], |s| s[0] == 128 * s[1]), [[(0, 128), (1, 1)]]);
        assert_eq!(learnt(&[24], &[], |s| s[0] % 4 == 0), [[(0, 4)]]);
        assert_eq!(learnt(&[7, 8], &[], |s| s[0] + 1 == s[1]), [[(1, 1), (0, 1)]]);
    }

    #[test]
    fn keeps_together_what_the_reference_only_tolerates_apart() {
        assert_eq!(learnt(&[16, 16], &[], |s| s[0] >= s[1]), [[(0, 1), (1, 1)]]);
        assert_eq!(learnt(&[16, 16, 16], &[2], |_| true), [[(0, 1), (1, 1), (2, 1)]]);
    }

    #[test]
    fn shrinks_to_one_past_a_tile() {
        let dimensions = [Dimension(vec![(0, 1)]), Dimension(vec![(1, 1)])];
        assert_eq!(shrink(&dimensions, &[300, 1000], &mut |s| s[1] > 64 && s[1] % 64 != 0), [1, 65]);
    }
}
