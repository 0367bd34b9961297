//! A first look at a run: every element is held to its truth, with as little of a budget as will do.
//!
//! The cheapest look has no budget at all. It allows each element an error in proportion to its *size*: its own true
//! value together with the usual one of its row. That proportion is a *level*, which a real budget has vouched for on
//! other elements. A look can only clear a run. What it leaves in doubt is measured in full.

use std::ops::Range;

use crate::arithmetic::Arithmetic;
use crate::eval::Evaluation;
use crate::formula::Id;
use crate::machine::simd::{Aligned, pick, total_of, vectorised};
use crate::tensor::BLOCK;
use crate::tensor::block::Span;
use crate::verdict::limits::{MAX_RMS, MAX_WIDE_SHARE, TAIL, z_limit};
use crate::verdict::measure::score::{Allowance, Sample, median};
use crate::{Format, Tensor};

/// The usual value of shorter rows is taken over several of them.
const SHORTEST_ROW: usize = 32;

/// Of normal values: the mean size over the median one.
const MEAN_PER_MEDIAN: f64 = 1.18;

/// The level of something that each sample has, such as its error.
pub fn level_of(samples: &[Sample], of: impl Fn(&Sample) -> f64) -> impl Iterator<Item = f64> {
    let usual = MEAN_PER_MEDIAN * median(samples.iter().map(|sample| sample.truth.abs()));
    samples.iter().map(move |sample| of(sample).abs() / sample.truth.hypot(usual)).filter(|level| level.is_finite())
}

/// One output, whose slices take turns among some probes.
#[derive(Debug, Clone)]
pub struct Look {
    pub output: usize,
    /// The elements of a slice.
    pub len: usize,
    /// After so many slices the truth repeats.
    pub period: usize,
    pub probes: usize,
    /// The slices to look at, with their repeats.
    pub slices: Range<usize>,
    /// For a look without a budget.
    pub level: f64,
    /// A budget that is as wide as most of its elements leaves doubt.
    pub needs_power: bool,
}

/// The elements that belong to one probe.
#[derive(Clone, Copy, Default)]
pub struct Seen {
    count: f64,
    truth_squares: f64,
    z_squares: f64,
    pub error_squares: f64,
    /// The largest error among the elements outside.
    largest_outside: f64,
    /// How many of those are NaN or infinite, or should be.
    lost: usize,
    /// How many elements have a budget as large as themselves.
    wide: f64,
}

/// A probe that a look does not clear.
#[derive(Debug, Clone, Copy)]
pub struct Doubt {
    pub probe: usize,
    /// Some element is NaN or infinite, or should be.
    pub has_lost_range: bool,
}

/// Cuts `len` elements from index `start` on at each multiple of `size`.
fn cut(start: usize, len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    let next = move |at: usize| (at < len).then(|| at..len.min(at + size - (start + at) % size));
    std::iter::successors(next(0), move |last| next(last.end))
}

impl Look {
    pub fn whole(output: usize, count: usize, level: f64) -> Self {
        Self { output, len: count, period: 1, probes: 1, slices: 0..1, level, needs_power: true }
    }

    /// The probes that it does not clear. As in any probe, an error far below a rounding of the typical value does not
    /// count.
    pub fn doubtful(&self, all: &[Seen], storage: Format) -> Vec<Doubt> {
        let clears = |seen: Seen| {
            let tail = z_limit(1) * TAIL * storage.unit_roundoff() * (seen.truth_squares / seen.count).sqrt();
            let is_slight = seen.is_inside() || (seen.largest_outside <= tail && tail.is_finite());
            is_slight && seen.averages_under(MAX_RMS) && (seen.wide <= MAX_WIDE_SHARE * seen.count || !self.needs_power)
        };
        let doubt = |probe: usize| Doubt { probe, has_lost_range: all[probe].lost > 0 };
        (0..all.len()).filter(|&probe| !clears(all[probe])).map(doubt).collect()
    }

    pub fn elements(&self) -> Range<usize> {
        self.slices.start * self.len..self.slices.end * self.len
    }

    /// Adds to `all`, which has an entry for each probe, the elements of the output that repeat one of the window.
    pub fn add_window<A: Arithmetic>(
        &self,
        all: &mut [Seen],
        evaluation: &Evaluation<A>,
        window: (Id, Range<usize>),
        (output, allowance): (&Tensor, Allowance),
    ) {
        let (limit, row) = (z_limit(output.count()), output.shape().last().map_or(1, |&size| size.max(1)));
        let visit = |own: &mut Vec<Seen>, start: usize, span: Span| {
            own.resize(self.probes, Seen::default());
            let Aligned([values, levelled]) = &mut Aligned([[0.0; BLOCK]; 2]);
            let variances = if span.planes > 1 {
                span.plane(1)
            } else {
                self.fill_variances(levelled, start, span.values(), SHORTEST_ROW.next_multiple_of(row));
                levelled
            };
            let first = output.bytes(start, span.len);
            for from in (start..output.count()).step_by(self.period * self.len) {
                let len = span.len.min(output.count() - from);
                if from > start && first.starts_with(&output.bytes(from, len)) {
                    continue;
                }
                output.read(from, &mut values[..len]);
                for part in cut(start, len, self.len) {
                    let own = &mut own[(start + part.start) / self.len % self.probes];
                    own.add([&values[part.clone()], &span.values()[part.clone()], &variances[part]], allowance, limit);
                }
            }
        };
        for part in evaluation.stream(window, visit) {
            all.iter_mut().zip(part).for_each(|(all, own)| all.merge(own));
        }
    }

    fn fill_variances(&self, variances: &mut [f64], start: usize, truth: &[f64], row: usize) {
        for slice in cut(start, truth.len(), self.len) {
            for part in cut((start + slice.start) % self.len, slice.len(), row) {
                let part = slice.start + part.start..slice.start + part.end;
                let (truth, variances) = (&truth[part.clone()], &mut variances[part]);
                let usual = total_of(truth, |t| pick(t.abs() < f64::INFINITY, t.abs(), 0.0)) / truth.len() as f64;
                let (per_square, least) = (self.level * self.level, (self.level * usual).powi(2));
                vectorised!({
                    for (to, t) in variances.iter_mut().zip(truth) {
                        let variance = per_square * t * t + least;
                        *to = pick(variance < f64::INFINITY, variance, 0.0);
                    }
                });
            }
        }
    }
}

impl Seen {
    fn add(&mut self, [actual, truth, variances]: [&[f64]; 3], allowance: Allowance, limit: f64) {
        const LANES: usize = 8;
        let rows = [actual, truth, variances].map(|all| all.as_chunks::<LANES>().0);
        let [squares, z_squares, errors, wide, outside] = vectorised!({
            let (half_ulp, mut sums) = (allowance.plain_half_ulp(), [[0.0; LANES]; 5]);
            for ((y, t), variance) in rows[0].iter().zip(rows[1]).zip(rows[2]) {
                for lane in 0..LANES {
                    let (y, t, variance) = (y[lane], t[lane], variance[lane]);
                    let excess = (y - t).abs() - half_ulp(y, t);
                    let square = pick(excess > 0.0, excess * excess / variance, 0.0);
                    sums[0][lane] += t * t;
                    sums[1][lane] += square;
                    sums[2][lane] += (y - t) * (y - t);
                    sums[3][lane] += pick(limit * limit * variance > t * t, 1.0, 0.0);
                    sums[4][lane] += pick(square <= limit * limit, 0.0, 1.0);
                }
            }
            sums
        })
        .map(|lanes| lanes.iter().sum::<f64>());
        let mut done = 0;
        if outside == 0.0 && (squares + errors).is_finite() {
            done = LANES * rows[0].len();
            let count = done as f64;
            self.merge(Self {
                count,
                truth_squares: squares,
                z_squares,
                error_squares: errors,
                largest_outside: 0.0,
                lost: 0,
                wide,
            });
        }
        for ((&y, &t), &variance) in actual.iter().zip(truth).zip(variances).skip(done) {
            let (z, finite_square) = (allowance.z(y, t, variance), |x: f64| pick(x.is_finite(), x * x, 0.0));
            self.merge(Self {
                count: 1.0,
                truth_squares: finite_square(t),
                z_squares: pick(z > limit, 0.0, z * z),
                error_squares: finite_square(y - t),
                largest_outside: if z > limit { allowance.excess(y, t) } else { 0.0 },
                lost: usize::from(z > limit && !(y - t).is_finite()),
                wide: f64::from(limit * limit * variance > t * t),
            });
        }
    }

    #[inline]
    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.truth_squares += other.truth_squares;
        self.z_squares += other.z_squares;
        self.error_squares += other.error_squares;
        self.wide += other.wide;
        self.lost += other.lost;
        self.largest_outside = self.largest_outside.max(other.largest_outside);
    }

    pub fn is_inside(self) -> bool {
        self.largest_outside == 0.0
    }

    pub fn averages_under(self, limit: f64) -> bool {
        self.z_squares <= limit * limit * self.count + z_limit(1).powi(2)
    }
}
