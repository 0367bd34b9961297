//! Cuts a node into windows that are evaluated one at a time: to bound memory, or to look at a few of them only.

use std::ops::Range;

use super::{Demand, Schedule};
use crate::formula::{Formula, Id};
use crate::machine::supervisor::memory_allowed;

/// A node is evaluated whole if that takes no more than this share of the memory allowed, and else in windows that take
/// a quarter as much.
pub(crate) const WHOLE_SHARE: usize = 12;

/// Windows may repeat each other's work up to this many times the whole.
const MAX_RECOMPUTATION: usize = 4;

/// A window of this many element operations is small enough to be evaluated hundreds of times.
const SMALL_WORK: usize = 1 << 18;

/// A small window has at most one in so many elements, even where that seems to save nothing: a demand
/// overstates the work of a sum down columns.
const MIN_SMALL_WINDOWS: usize = 8;

/// Stretches of whole slices along one axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Windows {
    count: usize,
    /// The elements that share their coordinates before the axis. No window lies in two such slabs.
    slab: usize,
    len: usize,
}

impl Windows {
    pub fn whole(formula: &Formula, root: Id) -> Self {
        let count = formula.nodes[root].count();
        Self { count, slab: count.max(1), len: count.max(1) }
    }

    /// From the whole node down to single elements, each about half the size of the one before.
    pub(super) fn halvings(formula: &Formula, root: Id) -> impl Iterator<Item = Self> {
        let (shape, whole) = (&formula.nodes[root].shape, Self::whole(formula, root));
        std::iter::successors(Some(whole), move |larger| {
            let (most, mut slice) = (larger.len.div_ceil(2), whole.count);
            (larger.len > 1).then_some(())?;
            let size = *shape.iter().find(|&&size| {
                slice /= size;
                slice <= most
            })?;
            Some(Self { slab: size * slice, len: size.div_ceil(size.div_ceil(most / slice)) * slice, ..whole })
        })
    }

    /// The largest windows that keep memory low, with the most elements that one of them stores at once.
    pub fn for_memory(formula: &Formula, root: Id, planes: usize) -> (Self, usize) {
        let (schedule, whole) = (Schedule::new(formula, &[root]), Self::whole(formula, root));
        let (mut best, most) = ((whole, schedule.peak), memory_allowed() / WHOLE_SHARE / 8 / planes);
        if schedule.peak <= most {
            return best;
        }
        let affordable = MAX_RECOMPUTATION.saturating_mul(whole.work(formula, root));
        for windows in Self::halvings(formula, root) {
            if best.1 <= most / 4 || windows.work(formula, root).saturating_mul(windows.number()) > affordable {
                break;
            }
            let peak =
                windows.ends().into_iter().map(|end| schedule.peak_of(&Demand::window(formula, root, end))).max();
            best = peak.filter(|peak| 4 * peak <= 3 * best.1).map_or(best, |peak| (windows, peak));
        }
        best
    }

    /// Ever larger windows, from those that are small or as cheap as any, up to the whole node.
    pub fn from_small(formula: &Formula, root: Id) -> Vec<Self> {
        let (mut sizes, mut last_work) = (Vec::<Self>::new(), usize::MAX);
        for windows in Self::halvings(formula, root) {
            let work = windows.work(formula, root);
            let saves_work = last_work > SMALL_WORK && work <= last_work / 4 * 3;
            if !saves_work && sizes.last().is_some_and(|last| last.number() >= MIN_SMALL_WINDOWS) {
                break;
            }
            sizes.push(windows);
            last_work = work;
        }
        sizes.into_iter().rev().collect()
    }

    /// Roughly the element operations of one window.
    pub fn work(self, formula: &Formula, root: Id) -> usize {
        let of_window = |window| Demand::window(formula, root, window).total_work(formula, root);
        self.ends().into_iter().map(of_window).max().unwrap_or(0)
    }

    pub fn number(self) -> usize {
        self.count / self.slab * self.slab.div_ceil(self.len)
    }

    /// The window that an element lies in.
    pub fn around(self, index: usize) -> Range<usize> {
        let (slab, within) = (index / self.slab * self.slab, index % self.slab);
        let start = slab + within / self.len * self.len;
        start..(start + self.len).min(slab + self.slab).min(self.count)
    }

    pub fn all(self) -> Vec<Range<usize>> {
        self.meeting(&(0..self.count))
    }

    pub fn meeting(self, stretch: &Range<usize>) -> Vec<Range<usize>> {
        let next = |last: &Range<usize>| (last.end < stretch.end).then(|| self.around(last.end));
        std::iter::successors(Some(self.around(stretch.start)), next).collect()
    }

    /// The first window and the last.
    pub fn ends(self) -> Vec<Range<usize>> {
        let mut ends = vec![self.around(0), self.around(self.count.saturating_sub(1))];
        ends.dedup();
        ends
    }

    /// For each window that has some of the elements: the stretch that they span, and their places in the list.
    pub fn holding(self, indices: &[usize]) -> Vec<(Range<usize>, Vec<usize>)> {
        let mut places: Vec<usize> = (0..indices.len()).collect();
        if self.number() > 1 && !indices.is_sorted() {
            places.sort_by_cached_key(|&place| self.around(indices[place]).start);
        }
        let (mut groups, mut rest) = (Vec::new(), &places[..]);
        while let Some(&first) = rest.first() {
            let window = self.around(indices[first]);
            let (inside, later) = rest.split_at(rest.partition_point(|&place| indices[place] < window.end));
            let own = || inside.iter().map(|&place| indices[place]);
            groups.push((own().min().unwrap_or(0)..own().max().unwrap_or(0) + 1, inside.to_vec()));
            rest = later;
        }
        groups
    }
}
