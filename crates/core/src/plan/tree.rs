//! Any order of a sum's additions, stored compactly: what repeats at equal distances is stored once.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::plan::order::{Merge, Order};
use crate::{Result, ensure};

/// A total that starts from zero and takes each run in turn.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Tree(pub Vec<Run>);

/// `count` addends at `at`, `at + step` and so on: terms, or the sums of `of` counted from those places.
/// A product that is a term goes into its addition unrounded; one that is a sum of one term is rounded first.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Run {
    pub at: usize,
    pub count: usize,
    pub step: isize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub of: Option<Tree>,
}

impl Run {
    #[inline(always)]
    pub fn places(&self, origin: usize) -> impl Iterator<Item = usize> + use<> {
        let (first, step) = (origin.wrapping_add(self.at), self.step);
        (0..self.count).map(move |nth| first.wrapping_add_signed(step.wrapping_mul(nth as isize)))
    }

    fn terms(&self) -> usize {
        self.count.saturating_mul(self.of.as_ref().map_or(1, Tree::terms))
    }
}

/// A binary tree of additions as it is built. Nodes `0..terms` are the terms.
pub(crate) struct Additions {
    nodes: Vec<Addition>,
    shapes: HashMap<[usize; 3], usize>,
}

#[derive(Clone, Copy)]
struct Addition {
    sides: Option<[usize; 2]>,
    first: usize,
    terms: usize,
    /// Equal for subtrees that differ only by a shift.
    shape: usize,
}

/// The shapes of a term, and of a product that is rounded before it is added.
const TERM: usize = 0;
const ROUNDED: usize = 1;

impl Additions {
    pub fn new(terms: usize) -> Self {
        let nodes = (0..terms).map(|first| Addition { sides: None, first, terms: 1, shape: TERM }).collect();
        Self { nodes, shapes: HashMap::new() }
    }

    /// Must come before the term is joined.
    pub fn round_first(&mut self, term: usize) {
        self.nodes[term].shape = ROUNDED;
    }

    pub fn join(&mut self, a: usize, b: usize) -> usize {
        let sides = if self.nodes[a].first < self.nodes[b].first { [a, b] } else { [b, a] };
        let ([low, high], next) = (sides.map(|side| self.nodes[side]), self.shapes.len() + 2);
        let shape = *self.shapes.entry([low.shape, high.shape, high.first - low.first]).or_insert(next);
        self.nodes.push(Addition { sides: Some(sides), first: low.first, terms: low.terms + high.terms, shape });
        self.nodes.len() - 1
    }

    /// The addends of the longest chain that ends in `node` and keeps equal subtrees whole.
    fn chain(&self, mut node: usize) -> Vec<usize> {
        let mut addends: Vec<usize> = Vec::new();
        while let Some(sides) = self.nodes[node].sides {
            let [low, high] = sides.map(|side| self.nodes[side]);
            let previous = addends.last().map(|&last| self.nodes[last].shape);
            // A chain's first addend meets only a zero, and so is rounded. A lone product must not lead.
            let high_leads = match (low.terms, high.terms) {
                (1, 1) => high.shape == ROUNDED && low.shape == TERM,
                (2.., 2..) if previous == Some(high.shape) => false,
                (2.., 2..) if previous == Some(low.shape) => true,
                _ => high.terms > low.terms,
            };
            addends.push(sides[usize::from(!high_leads)]);
            node = sides[usize::from(high_leads)];
            if low.shape == high.shape {
                break;
            }
        }
        addends.push(node);
        addends.reverse();
        addends
    }

    /// The compact form of the sum `root`, counted from its first term.
    pub fn tree(&self, root: usize) -> Tree {
        let (origin, mut runs) = (self.nodes[root].first, Vec::<(usize, Run)>::new());
        let addends = self.chain(root);
        for (nth, &addend) in addends.iter().enumerate() {
            let node = self.nodes[addend];
            // The first term is rounded either way, so it is written as the next one is.
            let next_is_rounded = || addends.get(1).is_some_and(|&next| self.nodes[next].shape == ROUNDED);
            let shape = if nth == 0 && node.terms == 1 { usize::from(next_is_rounded()) } else { node.shape };
            let at = node.first - origin;
            if let Some((_, run)) = runs.last_mut().filter(|(known, _)| *known == shape) {
                let step = if run.count == 1 { at as isize - run.at as isize } else { run.step };
                if run.at as isize + step * run.count as isize == at as isize {
                    (run.count, run.step) = (run.count + 1, step);
                    continue;
                }
            }
            runs.push((shape, Run { at, count: 1, step: 1, of: (shape != TERM).then(|| self.tree(addend)) }));
        }
        Tree(runs.into_iter().map(|(_, run)| run).collect())
    }
}

impl Tree {
    /// The tree of a usual order. None for the exact one, or without terms.
    pub fn of_order(order: Order, terms: usize) -> Option<Self> {
        let (split, mut additions) = (order.split(terms), Additions::new(terms));
        let mut plus = |a: Option<usize>, b: Option<usize>| a.zip(b).map(|(a, b)| additions.join(a, b)).or(a).or(b);
        let mut level = vec![None; split.padded()];
        for term in 0..terms {
            let part = &mut level[if split.interleaved { term % split.parts } else { term / split.length }];
            *part = plus(*part, Some(term));
        }
        for merge in order.merges(level.len()) {
            level = match merge {
                Merge::Onto(width) => {
                    (0..width).map(|lane| level[lane..].iter().step_by(width).copied().fold(None, &mut plus)).collect()
                }
                Merge::Neighbours => level.chunks(2).map(|pair| plus(pair[0], pair[1])).collect(),
            };
        }
        level[0].filter(|_| order != Order::Exact).map(|root| additions.tree(root))
    }

    pub fn terms(&self) -> usize {
        self.0.iter().fold(0, |total, run| total.saturating_add(run.terms()))
    }

    fn visit(&self, origin: usize, term: &mut impl FnMut(usize)) {
        for run in &self.0 {
            for place in run.places(origin) {
                match &run.of {
                    Some(tree) => tree.visit(place, term),
                    None => term(place),
                }
            }
        }
    }

    fn has_no_empty_run(&self) -> bool {
        !self.0.is_empty()
            && self.0.iter().all(|run| run.count > 0 && run.of.as_ref().is_none_or(Self::has_no_empty_run))
    }

    fn takes_each_once(&self, terms: usize) -> bool {
        if !self.has_no_empty_run() || self.terms() != terms || terms > MAX_TERMS {
            return false;
        }
        let mut taken = vec![false; terms];
        self.visit(0, &mut |term| taken.get_mut(term).into_iter().for_each(|taken| *taken = true));
        taken.into_iter().all(|taken| taken)
    }

    /// The sum of terms, with `plus` as the addition.
    pub fn sum(&self, terms: &[f64], origin: usize, plus: &impl Fn(f64, f64) -> f64) -> f64 {
        self.0.iter().fold(0.0, |total, run| match &run.of {
            Some(tree) => run.places(origin).fold(total, |total, place| plus(total, tree.sum(terms, place, plus))),
            None => run.places(origin).fold(total, |total, place| plus(total, terms[place])),
        })
    }

    /// For each length and step of a run of terms, how many terms lie in such runs.
    fn tally(&self, copies: usize, runs: &mut HashMap<(usize, usize), usize>) {
        for run in &self.0 {
            match &run.of {
                Some(tree) if tree.terms() > 1 => tree.tally(copies * run.count, runs),
                _ => *runs.entry((run.count, run.step.unsigned_abs())).or_default() += copies * run.count,
            }
        }
    }

    /// What most terms go through first.
    fn headline(&self) -> String {
        let mut runs = HashMap::new();
        self.tally(1, &mut runs);
        let ((count, lanes), _) = runs.into_iter().max_by_key(|&(run, terms)| (terms, run)).unwrap_or_default();
        match lanes {
            _ if count <= 2 => "in pairs".into(),
            _ if count == self.terms() => "one by one".into(),
            1 => format!("in blocks of {count}"),
            _ if (count + 1) * lanes > self.terms() => format!("in {lanes} lanes"),
            _ => format!("in {lanes} lanes, in blocks of {count}"),
        }
    }

    /// As in "2 x (16 terms 8 apart) + 1 term".
    fn outline(&self) -> String {
        let of_run = |run: &Run| {
            let apart = if run.count == 1 || run.step == 1 { String::new() } else { format!(" {} apart", run.step) };
            let plural = if run.count == 1 { "" } else { "s" };
            match &run.of {
                None => format!("{} term{plural}{apart}", run.count),
                Some(tree) if tree.terms() == 1 => format!("{} rounded term{plural}{apart}", run.count),
                Some(tree) if run.count == 1 => format!("({})", tree.outline()),
                Some(tree) => format!("{} sums{apart} of ({})", run.count, tree.outline()),
            }
        };
        self.0.iter().map(of_run).collect::<Vec<_>>().join(" + ")
    }
}

/// Longer outlines are left to the saved plan and the emitted source.
const LONGEST_OUTLINE: usize = 160;

/// The most terms of a stored tree.
const MAX_TERMS: usize = 1 << 26;

impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.outline() {
            outline if outline.len() <= LONGEST_OUTLINE => write!(f, "{} [{outline}]", self.headline()),
            _ => write!(f, "{} [an irregular tree]", self.headline()),
        }
    }
}

/// The trees of a node's sums. The last rows or columns of a vector loop often have their own.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Trees {
    pub trees: Vec<Tree>,
    /// Stretches of results in row-major order, each as its end and its tree. The pattern repeats.
    pub stretches: Vec<(usize, usize)>,
}

/// The length of the shortest prefix that the sequence repeats, by its longest border.
fn period(sequence: &[usize]) -> usize {
    let mut borders = vec![0; sequence.len()];
    for at in 1..sequence.len() {
        let mut border = borders[at - 1];
        while border > 0 && sequence[at] != sequence[border] {
            border = borders[border - 1];
        }
        borders[at] = border + usize::from(sequence[at] == sequence[border]);
    }
    sequence.len() - borders.last().unwrap_or(&0)
}

impl Trees {
    /// `chosen` has the tree of each result.
    pub fn new(trees: Vec<Tree>, chosen: &[usize]) -> Self {
        let mut end = 0;
        let stretches = chosen[..period(chosen)].chunk_by(|a, b| a == b).map(|stretch| {
            end += stretch.len();
            (end, stretch[0])
        });
        Self { trees, stretches: stretches.collect() }
    }

    pub fn period(&self) -> usize {
        self.stretches.last().map_or(1, |last| last.0)
    }

    /// The tree of a result, and for how many results from there on it holds.
    pub fn at(&self, result: usize) -> (&Tree, usize) {
        let within = result % self.period();
        let (end, tree) = self.stretches[self.stretches.partition_point(|stretch| stretch.0 <= within)];
        (&self.trees[tree], if self.stretches.len() == 1 { usize::MAX } else { end - within })
    }

    pub fn validate(&self, terms: usize) -> Result<()> {
        ensure!(
            self.trees.iter().all(|tree| tree.takes_each_once(terms)),
            "a tree must take each of {terms} terms once"
        );
        let rises =
            self.stretches.first().is_some_and(|first| first.0 > 0) && self.stretches.is_sorted_by(|a, b| a.0 < b.0);
        ensure!(
            rises && self.stretches.iter().all(|stretch| stretch.1 < self.trees.len()),
            "its stretches do not suit its trees"
        );
        Ok(())
    }

    /// The results within a period that have tree `nth`.
    pub fn ranges(&self, nth: usize) -> impl Iterator<Item = Range<usize>> {
        let starts = [0].into_iter().chain(self.stretches.iter().map(|stretch| stretch.0));
        starts
            .zip(&self.stretches)
            .filter(move |(_, stretch)| stretch.1 == nth)
            .map(|(start, stretch)| start..stretch.0)
    }

    fn results_of(&self, nth: usize) -> String {
        let mut ranges: Vec<String> =
            self.ranges(nth).take(3).map(|own| format!("{}:{}", own.start, own.end)).collect();
        ranges.iter_mut().skip(2).for_each(|range| *range = "...".into());
        format!("results {} of every {}", ranges.join(", "), self.period())
    }
}

impl fmt::Display for Trees {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_LISTED: usize = 3;
        for (nth, tree) in self.trees.iter().enumerate().take(MAX_LISTED) {
            match nth {
                0 => write!(f, "{tree}")?,
                _ => write!(f, "; {} {tree}", self.results_of(nth))?,
            }
        }
        match self.trees.len().saturating_sub(MAX_LISTED) {
            0 => Ok(()),
            more => write!(f, "; others in {more} more ways"),
        }
    }
}
