//! Scatters and selections, whose addresses depend on data, and splices of many parts.

use std::cmp::Ordering;
use std::ops::Range;

use super::Evaluation;
use super::reduce::Reader;
use super::tape::Tape;
use crate::arithmetic::{Arithmetic, doubtful_index};
use crate::formula::{Formula, Id, Segment};
use crate::tensor::TASK;
use crate::tensor::block::write_chunk;
use crate::tensor::block::{Block, Span};
use crate::tensor::layout::{Run, wrapped};

/// Orders floats as sorting does: zeros are equal, and NaN is the largest.
fn ascending(a: f64, b: f64) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

/// A stretch of a splice, a segment at a time: an index in it, and the part and the elements that are copied there.
pub(super) fn copies<'a>(
    formula: &'a Formula,
    id: Id,
    (axis, segments): (usize, &'a [Segment]),
    wanted: &'a Range<usize>,
) -> impl Iterator<Item = (usize, Id, Range<usize>)> + 'a {
    let (_, size, inner) = formula.nodes[id].around(axis);
    let slabs = wanted.start / (size * inner)..wanted.end.div_ceil(size * inner);
    segments.iter().flat_map(move |&Segment { at, part, run }| {
        let (part, together) = (formula.nodes[id].args[part], if run.step == 1 { run.len } else { 1 });
        let places = slabs.clone().flat_map(move |slab| (0..run.len).step_by(together).map(move |nth| (slab, nth)));
        places.filter_map(move |(slab, nth)| {
            let (to, from) =
                ((slab * size + at + nth) * inner, (slab * formula.nodes[part].shape[axis] + run.at(nth)) * inner);
            let needed = to.max(wanted.start)..(to + together * inner).min(wanted.end);
            (!needed.is_empty()).then(|| (needed.start, part, from + needed.start - to..from + needed.end - to))
        })
    })
}

impl<A: Arithmetic> Evaluation<'_, A> {
    pub(super) fn join(&self, id: Id, axis: usize, segments: &[Segment]) -> Block {
        let wanted = &self.wanted[id];
        let (mut out, mut copies) = (
            Block::to_overwrite(self.arithmetic.planes_of(id), wanted.len()),
            copies(self.formula, id, (axis, segments), wanted).peekable(),
        );
        while let Some(&(_, part, _)) = copies.peek() {
            let tape = Tape::new(self, part);
            let mut machine = tape.machine();
            while let Some((to, _, from)) = copies.next_if(|copy| copy.1 == part) {
                machine
                    .read_long(Run::range(from.start, from.len()), |at, span| out.write(to - wanted.start + at, span));
            }
        }
        out
    }

    pub(super) fn scatter(&self, id: Id, axis: usize, add: bool) -> Block {
        let (node, planes) = (&self.formula.nodes[id], self.arithmetic.planes());
        let tapes = [0, 1, 2].map(|which| Tape::new(self, node.args[which]));
        let (lines, updates) = (self.lines(id, axis), self.lines(node.args[1], axis));
        let slab = lines.size * lines.inner;
        let start = || {
            (tapes.each_ref().map(Tape::machine), [updates.size, updates.size, 1].map(|len| Block::new(planes, len)))
        };
        Block::from_chunks(
            planes,
            self.wanted[id].len(),
            slab * (TASK / 4 / slab).max(1),
            start,
            |state, first, out| {
                let ([bases, indices, values], [index, value, base]) = state;
                let (first, len) = (self.wanted[id].start + first, out[0].len());
                bases.read_long(Run::range(first, len), |at, span| write_chunk(out, at, span));
                let mut order: Vec<(usize, usize)> = Vec::new();
                for line in first / lines.size..(first + len) / lines.size {
                    indices.read_into([updates.run(line, 0, updates.size)].into_iter(), index);
                    values.read_into([updates.run(line, 0, updates.size)].into_iter(), value);
                    let (places, value) = (lines.run(line - first / lines.size, 0, lines.size), value.span());
                    let targets = index.span().values().iter().enumerate();
                    order.clear();
                    order.extend(targets.filter_map(|(term, &index)| Some((wrapped(index, lines.size)?, term))));
                    order.sort_unstable();
                    for same in order.chunk_by(|a, b| a.0 == b.0) {
                        let at = places.at(same[0].0);
                        if add {
                            base.planes_mut().zip(out.iter()).for_each(|(to, from)| to[0] = from[at]);
                            self.add_up(id, base.span(), value, same, out, at);
                        } else {
                            self.write_last(value, same, out, at);
                        }
                    }
                    self.arithmetic.misplaced(lines.size, index.span(), value, &mut |update, variance| match update {
                        Some(update) => {
                            let along = wrapped(index.span().values()[update], lines.size);
                            along.into_iter().for_each(|along| out[1][places.at(along)] += variance);
                        }
                        None => places.indices().for_each(|at| out[1][at] += variance),
                    });
                }
            },
        )
    }

    fn add_up(&self, id: Id, base: Span, value: Span, same: &[(usize, usize)], out: &mut [&mut [f64]], at: usize) {
        // Adding an exact zero does not round, so zeros do not count as terms.
        let counts = |term: &Span| (0..term.planes).any(|plane| term.plane(plane)[0] != 0.0);
        let terms = || [base].into_iter().chain(same.iter().map(|&(_, term)| value.slice(term, 1))).filter(counts);
        let mut sum = self.arithmetic.start_sum(id, terms().count());
        terms().for_each(|term| self.arithmetic.add_terms(&mut sum, term));
        self.write_sum(id, &sum, out, at);
    }

    /// Any of several writes to one place may win, so their spread is added to the variance.
    fn write_last(&self, value: Span, same: &[(usize, usize)], out: &mut [&mut [f64]], at: usize) {
        let last = same[same.len() - 1].1;
        write_chunk(out, at, value.slice(last, 1));
        if let Some(variance) = out.get_mut(1) {
            let distances = same.iter().map(|&(_, term)| (value.values()[term] - value.values()[last]).abs());
            variance[at] += distances.fold(0.0, f64::max).powi(2) / 4.0;
        }
    }

    pub(super) fn select(&self, id: Id, axis: usize, descending: bool) -> Block {
        let (node, planes) = (&self.formula.nodes[id], self.arithmetic.planes());
        let tape = Tape::new(self, node.args[0]);
        let (lines, kept) = (self.lines(node.args[0], axis), self.lines(id, axis));
        let slab = kept.size * kept.inner;
        let chunk = slab * (TASK / 4 / (lines.size * lines.inner)).max(1);
        // Short lines are read in batches.
        let together = (TASK / 16 / lines.size).max(1);
        let start =
            || (Reader::new(tape.machine(), lines, planes), Block::new(planes, together * lines.size), Vec::new());
        let has_doubt = self.arithmetic.doubts_order(id);
        Block::from_chunks(planes, self.wanted[id].len(), chunk, start, |(reader, keys, order), first, out| {
            let (first, count) = ((self.wanted[id].start + first) / kept.size, out[0].len() / kept.size);
            for group in (0..count).step_by(together) {
                let group = group..count.min(group + together);
                reader.read_lines((first + group.start, group.len()), keys);
                for (nth, line) in group.enumerate() {
                    let keys = keys.span().slice(nth * lines.size, lines.size);
                    rank(keys.values(), kept.size, descending, order);
                    let may_swap = |a: usize, b: usize| self.arithmetic.may_swap(id, keys, order[a].1, order[b].1);
                    // Check every key that was not selected: the nearest may be exact while a farther one is uncertain.
                    let rivals: Vec<usize> =
                        (kept.size..order.len()).filter(|&other| has_doubt && may_swap(kept.size - 1, other)).collect();
                    for (rank, at) in kept.run(line, 0, kept.size).indices().enumerate() {
                        out[0][at] = order[rank].1 as f64;
                        if !has_doubt {
                            continue;
                        }
                        let before = furthest(rank, |by| may_swap(rank, rank - by));
                        let after = furthest(kept.size - 1 - rank, |by| may_swap(rank, rank + by));
                        if rivals.iter().any(|&other| may_swap(rank, other)) {
                            out[1][at] = doubtful_index(lines.size, lines.size);
                        } else if before + after > 0 {
                            out[1][at] = doubtful_index(lines.size, before.max(after));
                        }
                    }
                }
            }
        })
    }
}

/// A distance of at most `most` that is no less than the largest at which `holds` does, and under twice that.
fn furthest(most: usize, holds: impl Fn(usize) -> bool) -> usize {
    let mut distance = 1;
    while distance <= most && holds(distance) {
        distance *= 2;
    }
    (distance - 1).min(most)
}

/// Puts the first `count` keys in stable order, before the others, each with its position.
pub(crate) fn rank(keys: &[f64], count: usize, descending: bool, order: &mut Vec<(f64, usize)>) {
    // Like argmin, a search for the one least key finds NaN first.
    let flipped = !descending && count == 1 && keys.len() > 1;
    order.clear();
    order.extend(keys.iter().map(|&key| if flipped { -key } else { key }).zip(0..));
    let compare = |a: &(f64, usize), b: &(f64, usize)| {
        if descending || flipped { ascending(b.0, a.0) } else { ascending(a.0, b.0) }.then(a.1.cmp(&b.1))
    };
    if count == 1 {
        let first = (0..order.len()).min_by(|&a, &b| compare(&order[a], &order[b])).unwrap_or_default();
        return order.swap(0, first);
    }
    if count < order.len() {
        order.select_nth_unstable_by(count, compare);
    }
    order[..count].sort_unstable_by(compare);
}
