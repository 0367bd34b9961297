//! Builds the tree of a long sum from the bottom, in far fewer probes than it has terms.
//!
//! One probe tells whether any of a set of terms meets a subtree sooner than a given term does, so a bisection finds
//! the next sibling. A sibling that covers the terms of a shifted earlier subtree is taken to be a copy of it, and
//! copies at equal distances are counted by bisection too. Only the comparison of bits confirms such a tree.

use std::collections::HashMap;

use super::calls::{Failure, Probe};
use super::questions::{HUGE, Questions};
use crate::Tensor;
use crate::plan::tree::{Additions, Tree};

/// A mean may hide the last bit of its sum, so several large terms are tried.
const LARGE: [f64; 4] = [1.0, 1.25, 1.5, 1.75];

/// Its terms, the lowest first, and its additions in order. Each side of one is a place in these two lists.
#[derive(Clone, Default)]
struct Subtree {
    terms: Vec<usize>,
    additions: Vec<[Place; 2]>,
}

#[derive(Clone, Copy)]
enum Place {
    Term(usize),
    Sum(usize),
}

impl Subtree {
    fn root(&self) -> Place {
        self.additions.len().checked_sub(1).map_or(Place::Term(0), Place::Sum)
    }

    fn shifted(&self, first: usize) -> Self {
        let terms = self.terms.iter().map(|term| (term + first).wrapping_sub(self.terms[0])).collect();
        Self { terms, additions: self.additions.clone() }
    }

    /// The subtree that this one was when it had so many terms.
    fn prefix(&self, terms: usize) -> Self {
        Self { terms: self.terms[..terms].to_vec(), additions: self.additions[..terms - 1].to_vec() }
    }

    fn add(&mut self, other: &Self) {
        let (root, terms, sums) = (self.root(), self.terms.len(), self.additions.len());
        let moved = |place| match place {
            Place::Term(nth) => Place::Term(terms + nth),
            Place::Sum(nth) => Place::Sum(sums + nth),
        };
        self.terms.extend(&other.terms);
        self.additions.extend(other.additions.iter().map(|sides| sides.map(moved)));
        self.additions.push([root, moved(other.root())]);
    }
}

struct Climb<'q, 'c, 'a, 'k> {
    questions: &'q mut Questions<'c, 'a, 'k>,
    zeros: Vec<Tensor>,
    large: f64,
    unmoved: f64,
    taken: Vec<bool>,
    /// Finished subtrees by their size.
    known: HashMap<usize, Subtree>,
    /// For each term, the one that it is a copy of, or itself.
    originals: Vec<usize>,
}

/// The least count in `1..=most` that passes a test which all larger ones pass too. Small ones cost least.
fn least(most: usize, mut passes: impl FnMut(usize) -> Result<bool, Failure>) -> Result<usize, Failure> {
    let (mut low, mut high) = (0, 1);
    while high < most && !passes(high)? {
        (low, high) = (high, most.min(4 * high));
    }
    while high - low > 1 {
        let middle = low.midpoint(high);
        (low, high) = if passes(middle)? { (low, middle) } else { (middle, high) };
    }
    Ok(high)
}

impl Climb<'_, '_, '_, '_> {
    fn output(&mut self, values: Vec<(usize, f64)>) -> Result<f64, Failure> {
        Ok(self.questions.run_on(&self.zeros, &[Probe { values, read_at: 0 }])?[0])
    }

    /// Whether any of `terms` meets `pivot` before `other` does. Half an ulp is a tie, which any trifle breaks.
    fn is_any_closer(&mut self, pivot: usize, other: usize, terms: &[usize]) -> Result<bool, Failure> {
        let working = self.questions.site().working;
        let half = working.ulp(self.large) / 2.0;
        let trifles = terms.iter().map(|&term| (term, working.ulp(half)));
        Ok(self.output(trifles.chain([(pivot, half), (other, self.large)]).collect())? != self.unmoved)
    }

    fn size(&mut self, pivot: usize, other: usize) -> Result<usize, Failure> {
        Ok(self.questions.sizes(&[(pivot, vec![other])])?[0])
    }

    /// The first term of the next subtree that `pivot` meets, and the size of their lowest common node.
    fn next_sibling(&mut self, pivot: usize) -> Result<(usize, usize), Failure> {
        let free: Vec<usize> = (0..self.taken.len()).filter(|&term| !self.taken[term]).collect();
        let (mut at, mut size) = (0, self.size(pivot, *free.first().ok_or(Failure::NoTree)?)?);
        while self.is_any_closer(pivot, free[at], &free[at + 1..])? {
            let (other, later) = (free[at], &free[at + 1..]);
            at += least(later.len(), |count| self.is_any_closer(pivot, other, &later[..count]))?;
            let smaller = self.size(pivot, *free.get(at).ok_or(Failure::NoTree)?)?;
            size = Some(smaller).filter(|&smaller| smaller < size).ok_or(Failure::NoTree)?;
        }
        Ok((free[at], size))
    }

    fn are_free(&self, terms: &[usize]) -> bool {
        terms.iter().all(|&term| self.taken.get(term) == Some(&false))
    }

    /// Whether all of `terms` lie under the lowest common node of `pivot` and the first of them.
    fn are_under(&mut self, pivot: usize, terms: &[usize]) -> Result<bool, Failure> {
        let ones = terms[1..].iter().map(|&term| (term, 1.0));
        Ok(self.are_free(terms) && self.output(ones.chain([(pivot, HUGE), (terms[0], -HUGE)]).collect())? == 0.0)
    }

    fn take_copy(&mut self, copy: &Subtree, model: &Subtree) {
        for (&term, &of) in copy.terms.iter().zip(&model.terms) {
            (self.taken[term], self.originals[term]) = (true, self.originals[of]);
        }
    }

    /// Adds further copies of `sibling`, `step` apart, for as long as each makes the node larger by its own size.
    fn repeat(&mut self, own: &mut Subtree, sibling: &Subtree, step: usize, size: usize) -> Result<(), Failure> {
        let (before, each, pivot) = (own.terms.len(), sibling.terms.len(), own.terms[0]);
        let mut is_next = |nth: usize| {
            let first = sibling.terms[0] + nth * step;
            Ok(nth == 0 || (self.are_free(&[first]) && self.size(pivot, first)? == before + nth * each))
        };
        // The last term of a later block has the size that it would have in one long chain, so two are asked.
        let end = least((size - before) / each + 1, |nth| Ok(!(is_next(nth)? && is_next(nth - 1)?)))?;
        for nth in 1..end {
            let copy = sibling.shifted(sibling.terms[0] + nth * step);
            if !self.are_free(&copy.terms) {
                break;
            }
            self.take_copy(&copy, sibling);
            own.add(&copy);
        }
        Ok(())
    }

    /// The subtree of `size` terms that starts at `pivot`.
    fn subtree(&mut self, pivot: usize, size: usize) -> Result<Subtree, Failure> {
        let (mut own, mut previous) = (Subtree { terms: vec![pivot], ..Subtree::default() }, pivot);
        let mut stages = Vec::new();
        self.taken[pivot] = true;
        while own.terms.len() < size {
            stages.push(own.terms.len());
            let (first, joined) = self.next_sibling(pivot)?;
            let count = joined
                .checked_sub(own.terms.len())
                .filter(|&count| count > 0 && joined <= size)
                .ok_or(Failure::NoTree)?;
            let model = if stages.contains(&count) { Some(own.prefix(count)) } else { self.known.get(&count).cloned() };
            let sibling = match model.filter(|_| count > 1).map(|model| (model.shifted(first), model)) {
                Some((copy, model)) if self.are_under(pivot, &copy.terms)? => {
                    self.take_copy(&copy, &model);
                    copy
                }
                _ => self.subtree(first, count)?,
            };
            own.add(&sibling);
            if first > previous {
                self.repeat(&mut own, &sibling, first - previous, size)?;
            }
            previous = first;
        }
        self.known.insert(size, own.clone());
        Ok(own)
    }
}

pub(super) fn tree(questions: &mut Questions, may_fuse: bool) -> Result<Tree, Failure> {
    let (terms, working, zeros) = (questions.site().terms, questions.site().working, questions.filled(0.0));
    let (taken, originals) = (vec![false; terms], (0..terms).collect());
    let mut climb = Climb { questions, zeros, large: 0.0, unmoved: 0.0, taken, known: HashMap::new(), originals };
    for large in LARGE {
        (climb.large, climb.unmoved) = (large, climb.output(vec![(0, large)])?);
        if climb.output(vec![(0, large + working.ulp(large))])? != climb.unmoved {
            break;
        }
    }
    let (whole, mut additions) = (climb.subtree(0, terms)?, Additions::new(terms));
    // For each addition a term under it, and for each original term one under its sibling.
    let (mut under, mut pairs) = (Vec::new(), Vec::new());
    for sides in &whole.additions {
        let [a, b] = sides.map(|side| match side {
            Place::Term(nth) => whole.terms[nth],
            Place::Sum(nth) => under[nth],
        });
        let lone = [(sides[0], (a, b)), (sides[1], (b, a))].into_iter().filter(|side| matches!(side.0, Place::Term(_)));
        pairs.extend(lone.map(|side| side.1).filter(|&(term, _)| may_fuse && climb.originals[term] == term));
        under.push(a);
    }
    if may_fuse {
        let is_fused: HashMap<usize, bool> =
            pairs.iter().map(|pair| pair.0).zip(climb.questions.fused(&pairs)?).collect();
        (0..terms).filter(|&term| !is_fused[&climb.originals[term]]).for_each(|term| additions.round_first(term));
    }
    let mut root = 0;
    for sides in &whole.additions {
        let [a, b] = sides.map(|side| match side {
            Place::Term(nth) => whole.terms[nth],
            Place::Sum(nth) => terms + nth,
        });
        root = additions.join(a, b);
    }
    Ok(additions.tree(root))
}
