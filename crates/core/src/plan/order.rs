//! The order of a sum's additions: terms go into partial sums, which are then merged.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How partial sums are added up at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    Sequential,
    /// The upper half onto the lower half, as a warp's shuffles do.
    Halving,
    /// Neighbours first.
    Pairwise,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// Without error, then rounded once: the stand-in for an order that does not show in the bits.
    Exact,
    Sequential,
    Pairwise,
    /// Term `i` goes to lane `i % count`. An unrolled vector loop first adds its registers of `width` lanes.
    Lanes {
        count: usize,
        width: usize,
        finish: Finish,
    },
    /// Term `i` goes to block `i / size`.
    Blocks {
        size: usize,
        finish: Finish,
    },
}

/// How terms are dealt to `parts` partial sums of up to `length` terms each.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Split {
    pub parts: usize,
    pub length: usize,
    /// Neighbouring terms go to neighbouring parts.
    pub interleaved: bool,
}

impl Split {
    pub fn lanes(count: usize, terms: usize) -> Self {
        let parts = count.min(terms).max(1);
        Self { parts, length: terms.div_ceil(parts), interleaved: parts > 1 }
    }

    /// The number of partial sums with the zeros that make it a power of two.
    pub fn padded(self) -> usize {
        self.parts.next_power_of_two()
    }
}

/// One round of adding partial sums.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Merge {
    /// Partial sum `i` goes, in order, to `i % width`.
    Onto(usize),
    Neighbours,
}

impl Order {
    pub(crate) fn lanes(count: usize, finish: Finish) -> Self {
        Self::Lanes { count, width: count.next_power_of_two(), finish }
    }

    pub(crate) fn is_possible(self) -> bool {
        match self {
            Self::Lanes { count, width, .. } => count > 0 && width.is_power_of_two(),
            Self::Blocks { size, .. } => size > 0,
            _ => true,
        }
    }

    pub(crate) fn split(self, terms: usize) -> Split {
        match self {
            Self::Exact | Self::Sequential => Split::lanes(1, terms),
            Self::Pairwise => Split::lanes(terms, terms),
            Self::Lanes { count, .. } => Split::lanes(count, terms),
            Self::Blocks { size, .. } => Split { parts: terms.div_ceil(size).max(1), length: size, interleaved: false },
        }
    }

    /// The rounds that leave one of `parts` partial sums, a power of two.
    pub(crate) fn merges(self, parts: usize) -> Vec<Merge> {
        let (width, finish) = match self {
            Self::Exact | Self::Sequential => (parts, Finish::Sequential),
            Self::Pairwise => (parts, Finish::Pairwise),
            Self::Lanes { width, finish, .. } => (width.min(parts), finish),
            Self::Blocks { finish, .. } => (parts, finish),
        };
        let halves = (0..width.ilog2()).rev().map(|level| 1 << level);
        let last: Vec<Merge> = match finish {
            Finish::Sequential => halves.take(1).map(|_| Merge::Onto(1)).collect(),
            Finish::Halving => halves.map(Merge::Onto).collect(),
            Finish::Pairwise => halves.map(|_| Merge::Neighbours).collect(),
        };
        (width < parts).then_some(Merge::Onto(width)).into_iter().chain(last).collect()
    }

    /// The orders that kernels use for so many terms, the plainest first.
    pub(crate) fn usual(terms: usize) -> Vec<Self> {
        let finishes = [Finish::Sequential, Finish::Halving, Finish::Pairwise];
        let mut orders = vec![Self::Sequential, Self::Pairwise];
        for size in (1..=12).map(|level| 1 << level).filter(|&size| size < 2 * terms) {
            orders.extend(finishes.map(|finish| Self::lanes(size, finish)));
            for width in [4, 8, 16, 32].into_iter().filter(|width| (2 * width..=8 * width).contains(&size)) {
                orders.extend(finishes.map(|finish| Self::Lanes { count: size, width, finish }));
            }
            orders.extend(finishes.iter().filter(|_| size < terms).map(|&finish| Self::Blocks { size, finish }));
        }
        orders
    }
}

impl fmt::Display for Finish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sequential => "one by one",
            Self::Halving => "by halves",
            Self::Pairwise => "pairwise",
        })
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exact => f.write_str("in any accurate order"),
            Self::Sequential => Finish::Sequential.fmt(f),
            Self::Pairwise => Finish::Pairwise.fmt(f),
            Self::Lanes { count, width, finish } if width < count => {
                write!(f, "in {count} lanes, folded to {width}, then {finish}")
            }
            Self::Lanes { count, finish, .. } => write!(f, "in {count} lanes, then {finish}"),
            Self::Blocks { size, finish } => write!(f, "in blocks of {size}, then {finish}"),
        }
    }
}
