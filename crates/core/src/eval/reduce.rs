//! Reductions and scans along one axis.

use super::Evaluation;
use super::tape::{Machine, Tape};
use crate::arithmetic::{Arithmetic, ColumnTotals, MAX_PLANES, Totals};
use crate::formula::{Fold, Id};
use crate::machine::simd::{largest_of, pick, position_of};
use crate::machine::threads;
use crate::tensor::block::{Block, Span, write_chunk};
use crate::tensor::layout::Run;
use crate::tensor::{BLOCK, TASK};

/// From this length on, a line is searched for its largest term. Shorter ones are folded side by side.
const SEARCHED: usize = 64;

/// The lines of a tensor along one axis. A reduction has one result per line.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    pub size: usize,
    pub inner: usize,
}

impl Lines {
    /// `len` terms of a line from term `first` on.
    pub fn run(self, line: usize, first: usize, len: usize) -> Run {
        Run {
            start: (line / self.inner * self.size + first) * self.inner + line % self.inner,
            step: self.inner as isize,
            len,
        }
    }

    /// Whether neighbouring lines are nearer in memory than neighbouring terms.
    fn side_by_side(self) -> bool {
        self.inner >= 8
    }

    /// How many lines, and how many terms of each, make a block.
    fn tile(self) -> (usize, usize) {
        let terms = self.size.clamp(1, if self.side_by_side() { 32 } else { BLOCK });
        (BLOCK / terms, terms)
    }

    /// The runs of a tile in memory order: term by term if the lines are side by side, else line by line.
    fn runs(self, (line, lines): (usize, usize), (term, terms): (usize, usize), runs: &mut Vec<Run>) {
        runs.clear();
        if !self.side_by_side() {
            return runs.extend((line..line + lines).map(|line| self.run(line, term, terms)));
        }
        for term in term..term + terms {
            let mut next = line;
            while next < line + lines {
                let len = (self.inner - next % self.inner).min(line + lines - next);
                runs.push(Run::range(self.run(next, term, 1).start, len));
                next += len;
            }
        }
    }
}

pub(super) struct Reader<'a, A> {
    machine: Machine<'a, A>,
    lines: Lines,
    runs: Vec<Run>,
    transposed: Block,
}

impl<'a, A: Arithmetic> Reader<'a, A> {
    pub fn new(machine: Machine<'a, A>, lines: Lines, planes: usize) -> Self {
        Self { machine, lines, runs: Vec::new(), transposed: Block::new(planes, BLOCK) }
    }

    /// Whole lines, one after the other.
    pub fn read_lines(&mut self, (first, count): (usize, usize), out: &mut Block) {
        let (lines, (height, width)) = (self.lines, self.lines.tile());
        out.resize(count * lines.size);
        if width < lines.size {
            return self.machine.read_into((first..first + count).map(|line| lines.run(line, 0, lines.size)), out);
        }
        for at in (0..count).step_by(height) {
            out.write(at * lines.size, self.tile((first + at, height.min(count - at)), (0, lines.size), true));
        }
    }

    /// A tile, with each line's terms together if `by_line`, else with each term's lines together.
    fn tile(&mut self, lines: (usize, usize), terms: (usize, usize), by_line: bool) -> Span<'_> {
        self.lines.runs(lines, terms, &mut self.runs);
        let span = self.machine.read(&self.runs);
        if by_line != self.lines.side_by_side() || lines.1 == 1 || terms.1 == 1 {
            return span;
        }
        self.transposed.transpose_from(span, if by_line { lines.1 } else { terms.1 });
        self.transposed.span()
    }
}

impl<A: Arithmetic> Evaluation<'_, A> {
    pub(super) fn lines(&self, id: Id, axis: usize) -> Lines {
        let (_, size, inner) = self.formula.nodes[id].around(axis);
        Lines { size, inner }
    }

    pub(super) fn reduce(&self, id: Id, fold: Fold, axis: usize) -> Block {
        let (node, planes) = (&self.formula.nodes[id], self.arithmetic.planes());
        let (tape, lines) = (Tape::new(self, node.args[0]), self.lines(node.args[0], axis));
        match fold {
            Fold::Sum if lines.side_by_side() => {
                if let Some(sum_of) = self.arithmetic.sum_of_totals(id, lines.size) {
                    return self.sums_down_columns(id, &tape, lines, sum_of);
                }
            }
            Fold::Max | Fold::Min if lines.inner == 1 && lines.size >= SEARCHED => {
                return self.extremes(id, fold, &tape, lines.size);
            }
            _ => {}
        }
        let reader = || Reader::new(tape.machine(), lines, planes);
        let (height, width) = lines.tile();
        let chunk = height * (TASK / 4 / (height * lines.size.max(1))).max(1);
        let start = || (reader(), Folder::new(planes, fold));
        Block::from_chunks(planes, self.wanted[id].len(), chunk, start, |(own, folder), first, out| {
            for at in (0..out[0].len()).step_by(height) {
                let group = (self.wanted[id].start + first + at, height.min(out[0].len() - at));
                if fold == Fold::Sum {
                    for (line, sum) in self.sums(id, own, &reader, group).iter().enumerate() {
                        self.write_sum(id, sum, out, at + line);
                    }
                } else {
                    let tiles = (0..lines.size).step_by(width).map(|term| (term, width.min(lines.size - term)));
                    folder.lanes = 0;
                    tiles.for_each(|terms| folder.take(&self.arithmetic, id, fold, own.tile(group, terms, false)));
                    write_chunk(out, at, folder.finish(&self.arithmetic, id, fold, group.1));
                }
            }
        })
    }

    /// Long columns are cut at fixed places and added up in parallel.
    fn sums_down_columns(
        &self,
        id: Id,
        tape: &Tape<A>,
        lines: Lines,
        sum_of: impl Fn(Totals) -> A::Sum + Sync,
    ) -> Block {
        let (wanted, planes) = (&self.wanted[id], self.arithmetic.planes_of(id));
        let chunk = if lines.inner > BLOCK {
            BLOCK
        } else {
            lines.inner * (TASK / 4 / (lines.inner * lines.size).max(1)).max(1)
        };
        let add_up = |machine: &mut Machine<A>, (line, width): (usize, usize), terms: std::ops::Range<usize>| {
            let (mut totals, mut runs) = (ColumnTotals::new(planes, width), Vec::new());
            for term in terms.clone().step_by(BLOCK / width) {
                runs.clear();
                let rows = term..terms.end.min(term + BLOCK / width);
                runs.extend(rows.map(|term| Run::range(lines.run(line, term, 1).start, width)));
                totals.add(machine.read(&runs).first_planes(planes));
            }
            totals
        };
        let fill = |machine: &mut Machine<A>, first: usize, out: &mut [&mut [f64]]| {
            let mut at = 0;
            while at < out[0].len() {
                let line = wanted.start + first + at;
                let width = (lines.inner - line % lines.inner).min(out[0].len() - at);
                let rows = (4 * TASK / lines.inner.min(BLOCK)).max(1);
                let piece = |machine: &mut Machine<A>, nth: usize| {
                    add_up(machine, (line, width), nth * rows..lines.size.min((nth + 1) * rows))
                };
                let own = piece(machine, 0);
                let more = lines.size.div_ceil(rows).saturating_sub(1);
                let later = threads::map_init(more, || tape.machine(), |machine, nth| piece(machine, nth + 1));
                let totals = later.into_iter().fold(own, ColumnTotals::merge);
                (0..width).for_each(|column| self.write_sum(id, &sum_of(totals.of(column)), out, at + column));
                at += width;
            }
        };
        Block::from_chunks(planes, wanted.len(), chunk, || tape.machine(), fill)
    }

    /// The largest or the smallest term of lines that lie together. Of each block only two terms are folded.
    fn extremes(&self, id: Id, fold: Fold, tape: &Tape<A>, size: usize) -> Block {
        let (wanted, planes) = (&self.wanted[id], self.arithmetic.planes());
        let start = || (tape.machine(), Folder::new(planes, fold), Block::new(planes, 2 * BLOCK));
        let chunk = (TASK / 4 / size).clamp(1, BLOCK);
        Block::from_chunks(planes, wanted.len(), chunk, start, |(machine, folder, found), first, out| {
            let count = out[0].len();
            folder.lanes = 0;
            for term in (0..size).step_by(BLOCK) {
                for line in 0..count {
                    let run = Run::range((wanted.start + first + line) * size + term, BLOCK.min(size - term));
                    let terms = machine.read(&[run]);
                    let best = best_of(terms.values(), if fold == Fold::Max { 1.0 } else { -1.0 });
                    found.write(line, terms.slice(best, 1));
                    found.write(count + line, terms.slice(self.arithmetic.runner_up(terms, best), 1));
                }
                for at in [0, count] {
                    folder.take(&self.arithmetic, id, fold, found.span().slice(at, count));
                }
            }
            write_chunk(out, 0, folder.finish(&self.arithmetic, id, fold, count));
        })
    }

    pub(super) fn write_sum(&self, id: Id, sum: &A::Sum, out: &mut [&mut [f64]], at: usize) {
        let mut element = [0.0; MAX_PLANES];
        self.arithmetic.finish_sum(id, sum, &mut element);
        out.iter_mut().zip(element).for_each(|(plane, number)| plane[at] = number);
    }

    /// The sums of a group of lines. Long lines are cut at fixed places and added up in parallel.
    fn sums<'a>(
        &self,
        id: Id,
        own: &mut Reader<'a, A>,
        another: &(impl Fn() -> Reader<'a, A> + Sync + Send),
        group: (usize, usize),
    ) -> Vec<A::Sum>
    where
        A: 'a,
    {
        let (size, width) = (own.lines.size, own.lines.tile().1);
        let add_up = |reader: &mut Reader<A>, first: usize, end: usize| {
            let mut sums = vec![self.arithmetic.start_sum(id, size); group.1];
            sums.iter_mut().zip(group.0..).for_each(|(sum, line)| self.arithmetic.place_sum(sum, line));
            for term in (first..end).step_by(width) {
                let terms = width.min(end - term);
                let tile = reader.tile(group, (term, terms), true);
                for (line, sum) in sums.iter_mut().enumerate() {
                    self.arithmetic.add_terms(sum, tile.slice(line * terms, terms));
                }
            }
            sums
        };
        let Some(merge) = self.arithmetic.merger().filter(|_| size > TASK) else { return add_up(own, 0, size) };
        let piece = |reader: &mut Reader<A>, piece: usize| add_up(reader, piece * TASK, size.min((piece + 1) * TASK));
        let pieces = threads::map_init(size.div_ceil(TASK), another, piece);
        let merged = pieces.into_iter().reduce(|mut total, next| {
            total.iter_mut().zip(&next).for_each(|(total, next)| merge(total, next));
            total
        });
        merged.unwrap_or_default()
    }

    pub(super) fn scan(&self, id: Id, fold: Fold, axis: usize) -> Block {
        let (node, planes) = (&self.formula.nodes[id], self.arithmetic.planes());
        let (tape, lines) = (Tape::new(self, node.args[0]), self.lines(id, axis));
        let slab = lines.size * lines.inner;
        let start = || (tape.machine(), Folder::new(planes, fold));
        Block::from_chunks(
            planes,
            self.wanted[id].len(),
            slab * (TASK / 4 / slab).max(1),
            start,
            |(machine, folder), first, out| {
                let (first, len) = (self.wanted[id].start + first, out[0].len());
                if fold == Fold::Sum {
                    let mut sums = vec![self.arithmetic.start_sum(id, lines.size); lines.inner];
                    return machine.read_long(Run::range(first, len), |start, span| {
                        for at in start..start + span.len {
                            let sum = &mut sums[at % lines.inner];
                            if at % slab < lines.inner {
                                *sum = self.arithmetic.start_sum(id, lines.size);
                            }
                            self.arithmetic.add_terms(sum, span.slice(at - start, 1));
                            self.write_sum(id, sum, out, at);
                        }
                    });
                }
                for (line, within) in
                    (0..len).step_by(slab).flat_map(|line| (0..lines.inner).step_by(BLOCK).map(move |i| (line, i)))
                {
                    folder.lanes = 0;
                    for at in (line + within..line + slab).step_by(lines.inner) {
                        let terms = machine.read(&[Run::range(first + at, BLOCK.min(lines.inner - within))]);
                        folder.take(&self.arithmetic, id, fold, terms);
                        write_chunk(out, at, folder.total.span().slice(0, terms.len));
                    }
                }
            },
        )
    }
}

/// The first of the terms that is NaN, or else the first that is largest when multiplied by `sign`.
fn best_of(terms: &[f64], sign: f64) -> usize {
    // NaN counts as infinity here, and is told from it below.
    let rank = |term: f64| pick(term.is_nan(), f64::INFINITY, term * sign);
    let best = largest_of([terms], |[term]| rank(term));
    let first_nan = (best == f64::INFINITY).then(|| terms.iter().position(|term| term.is_nan())).flatten();
    first_nan.or_else(|| position_of(terms, best * sign)).unwrap_or(0)
}

/// Folds blocks of terms lane by lane with the arithmetic's own pointwise function.
struct Folder {
    total: Block,
    next: Block,
    /// How many lanes hold terms.
    lanes: usize,
}

impl Folder {
    fn new(planes: usize, fold: Fold) -> Self {
        let size = if fold == Fold::Sum { 0 } else { BLOCK };
        Self { total: Block::new(planes, size), next: Block::new(planes, size), lanes: 0 }
    }

    /// The first block of a line is its longest.
    fn take(&mut self, arithmetic: &impl Arithmetic, id: Id, fold: Fold, terms: Span) {
        if self.lanes == 0 {
            self.lanes = terms.len;
            return self.total.write(0, terms);
        }
        self.next.resize(terms.len);
        arithmetic.map(id, fold.step().0, &[self.total.span().slice(0, terms.len), terms], &mut self.next);
        if terms.len == self.total.len() {
            std::mem::swap(&mut self.total, &mut self.next);
        } else {
            self.total.write(0, self.next.span());
        }
    }

    /// Folds the lanes down to one per line.
    fn finish(&mut self, arithmetic: &impl Arithmetic, id: Id, fold: Fold, lines: usize) -> Span<'_> {
        if self.lanes == 0 {
            self.total.plane_mut(0).fill(fold.step().1);
        }
        while self.lanes > lines {
            let (total, half) = (self.total.span(), self.lanes / lines / 2 * lines);
            self.lanes -= half;
            self.next.resize(half);
            arithmetic.map(id, fold.step().0, &[total.slice(0, half), total.slice(self.lanes, half)], &mut self.next);
            self.total.write(0, self.next.span());
        }
        self.total.span().slice(0, lines)
    }
}
