//! Scores an output against a budget: `z = max(0, |y - truth| - ulp / 2) / sigma` for each element.

use std::ops::Range;

use crate::arithmetic::Budget;
use crate::eval::Evaluation;
use crate::formula::Id;
use crate::machine::simd::{largest_of, pick, position_of, total_of, vectorised};
use crate::numbers::random::Key;
use crate::tensor::block::Span;
use crate::tensor::{BLOCK, TASK};
use crate::verdict::effort::SAMPLES;
use crate::verdict::limits::z_limit;
use crate::{Format, Tensor};

/// Whether an integer may have lost digits on its way into f64.
pub fn beyond_f64(value: f64) -> bool {
    value.abs() >= (1u64 << 53) as f64
}

/// Of the finite values.
pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.filter(|value| value.is_finite()).collect();
    let middle = values.len() / 2;
    if values.is_empty() { 0.0 } else { *values.select_nth_unstable_by(middle, f64::total_cmp).1 }
}

pub fn root_mean_square(values: impl Iterator<Item = f64>) -> f64 {
    let values: Vec<f64> = values.collect();
    // Squares of float64's largest and smallest numbers leave its range.
    let largest = values.iter().fold(f64::MIN_POSITIVE, |largest, value| value.abs().max(largest));
    largest * (values.iter().map(|value| (value / largest).powi(2)).sum::<f64>() / values.len().max(1) as f64).sqrt()
}

/// What is forgiven before the budget is charged.
#[derive(Debug, Clone, Copy)]
pub struct Allowance {
    /// One rounding to this; none for integers.
    pub format: Option<Format>,
    /// Added to every variance.
    pub floor: f64,
    /// Added to the variance of a true zero.
    pub at_zero: f64,
}

impl Allowance {
    pub fn of(output: &Tensor) -> Self {
        Self { format: output.dtype().format(), floor: 0.0, at_zero: 0.0 }
    }

    pub fn half_ulp(self, actual: f64, truth: f64) -> f64 {
        self.format.map_or(0.0, |format| format.ulp(actual.abs().min(truth.abs())) / 2.0)
    }

    /// [`Allowance::half_ulp`] for finite values, without a branch.
    #[inline(always)]
    pub fn plain_half_ulp(self) -> impl Fn(f64, f64) -> f64 {
        let (smallest, unit) =
            self.format.map_or((0.0, 0.0), |format| (format.smallest_normal(), format.unit_roundoff()));
        move |actual, truth| {
            let size = crate::numbers::format::binade(if actual.abs() < truth.abs() { actual } else { truth });
            unit * if size > smallest { size } else { smallest }
        }
    }

    /// The error beyond one rounding. NaN and infinity are right where the rounded truth has them.
    pub fn excess(self, actual: f64, truth: f64) -> f64 {
        if actual == truth || (actual.is_nan() && truth.is_nan()) {
            return 0.0;
        }
        if let Some(format) = self.format.filter(|_| truth.is_finite() && !actual.is_finite()) {
            let overflow = format.round(f64::INFINITY.copysign(truth));
            let threshold = format.largest() + format.ulp(format.largest()) / 2.0;
            let overflowed = actual == overflow || (actual.is_nan() && overflow.is_nan());
            return if overflowed { (threshold - truth.abs()).max(0.0) } else { f64::INFINITY };
        }
        let error = (actual - truth).abs();
        if error.is_finite() { (error - self.half_ulp(actual, truth)).max(0.0) } else { f64::INFINITY }
    }

    #[inline(always)]
    fn widen(self, truth: f64, variance: f64) -> f64 {
        variance + self.floor + pick(truth == 0.0, self.at_zero, 0.0)
    }

    pub fn z(self, actual: f64, truth: f64, variance: f64) -> f64 {
        let excess = self.excess(actual, truth);
        if excess == 0.0 || variance == f64::INFINITY { 0.0 } else { excess / self.widen(truth, variance).sqrt() }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Score {
    pub count: usize,
    /// Only some windows were looked at, so more elements may be outside.
    pub is_partial: bool,
    pub outside: usize,
    /// Those of them that are NaN or infinite, or should be.
    pub lost: usize,
    /// Such elements, whether outside or not: an unbounded budget allows anything.
    pub not_finite: usize,
    /// Indices of elements outside, in order; thinned in very large tensors.
    pub offenders: Vec<usize>,
    pub max_z: f64,
    pub worst: usize,
    pub z_squares: f64,
    pub error_squares: f64,
    /// Of the block whose errors follow the truth's sign most plainly: how plainly, and its first index.
    pub most_biased: (f64, usize),
    /// The largest size of a finite true value, and its index.
    pub largest: (f64, usize),
    pub zeros_fail: bool,
    pub unchanged_fails: bool,
}

impl Score {
    pub fn rms_z(&self) -> f64 {
        (self.z_squares / self.count.max(1) as f64).sqrt()
    }

    pub fn rms_error(&self) -> f64 {
        if self.count == 0 { 0.0 } else { (self.error_squares / (self.count - self.lost) as f64).sqrt() }
    }

    pub fn weak(&self) -> bool {
        !(self.zeros_fail && self.unchanged_fails)
    }

    pub fn merge(mut self, next: Self) -> Self {
        if next.max_z > self.max_z {
            (self.max_z, self.worst) = (next.max_z, next.worst);
        }
        if next.most_biased.0 > self.most_biased.0 {
            self.most_biased = next.most_biased;
        }
        if next.largest.0 > self.largest.0 {
            self.largest = next.largest;
        }
        self.count += next.count;
        self.outside += next.outside;
        self.lost += next.lost;
        self.not_finite += next.not_finite;
        self.offenders.extend(next.offenders);
        self.z_squares += next.z_squares;
        self.error_squares += next.error_squares;
        self.zeros_fail |= next.zeros_fail;
        self.unchanged_fails |= next.unchanged_fails;
        self
    }
}

/// Fills `squares` with z squared. Returns the largest and their sum, and the summed error squared: not finite
/// unless all is plain.
fn plain_block(allowance: Allowance, [actual, truth, variance]: [&[f64]; 3], squares: &mut [f64]) -> (f64, f64, f64) {
    let errors = &mut [0.0; BLOCK][..actual.len()];
    let largest = vectorised!({
        let half_ulp = allowance.plain_half_ulp();
        for ((((square, error), &y), &t), &variance) in
            squares.iter_mut().zip(&mut *errors).zip(actual).zip(truth).zip(variance)
        {
            let excess = (y - t).abs() - half_ulp(y, t);
            *square = pick(excess > 0.0, excess * excess / allowance.widen(t, variance), 0.0);
            *error = y - t;
        }
        // Numbers that are not negative are in the order of their bits.
        squares.iter().fold(0, |largest, square| square.to_bits().max(largest))
    });
    (f64::from_bits(largest), total_of(squares, |square| square), total_of(errors, |error| error * error))
}

/// `unchanged` is an input that a kernel which did nothing might return.
pub fn score(
    budget: &Evaluation<Budget>,
    window: (Id, Range<usize>),
    output: &Tensor,
    allowance: Allowance,
    unchanged: Option<&Tensor>,
) -> Score {
    let limit = z_limit(output.count());
    let kept_per_task = TASK / output.count().div_ceil(1 << 22).clamp(1, TASK / 4);
    let visit = |score: &mut Score, start: usize, span: Span| {
        let (mut actual, mut widened) = ([0.0; BLOCK], [0.0; BLOCK]);
        let (actual, truth) = (&mut actual[..span.len], span.values());
        let variance = Budget::variances(span, &mut widened[..span.len]);
        let fails = |values: &[f64]| (0..span.len).any(|at| allowance.z(values[at], truth[at], variance[at]) > limit);
        score.zeros_fail = score.zeros_fail || fails(actual);
        score.unchanged_fails = score.unchanged_fails
            || unchanged.is_none_or(|input| {
                input.read(start, actual);
                fails(actual)
            });
        output.read(start, actual);
        score.count += span.len;
        let largest = largest_of([truth], |[t]| pick(t.abs() < f64::INFINITY, t.abs(), 0.0));
        if largest > score.largest.0 {
            score.largest =
                (largest, start + position_of(truth, largest).or(position_of(truth, -largest)).unwrap_or(0));
        }

        let squares = &mut [0.0; BLOCK][..span.len];
        if budget.arithmetic.is_loose() {
            vectorised!({
                for (sign, (&y, &t)) in squares.iter_mut().zip(actual.iter().zip(truth)) {
                    *sign = pick((y - t) * t > 0.0, 1.0, 0.0) - pick((y - t) * t < 0.0, 1.0, 0.0);
                }
            });
            let bias = total_of(squares, |sign| sign).abs();
            score.most_biased = if bias > score.most_biased.0 { (bias, start) } else { score.most_biased };
        }
        let (largest, z_squares, error_squares) = plain_block(allowance, [actual, truth, variance], squares);
        if (z_squares + error_squares).is_finite() && largest.sqrt() <= score.max_z {
            score.z_squares += z_squares;
            score.error_squares += error_squares;
            if largest.sqrt() > limit {
                // With no branch, since which elements are outside cannot be predicted.
                let (mut places, mut outside) = ([0u16; BLOCK], 0);
                for (at, &square) in squares.iter().enumerate() {
                    places[outside % BLOCK] = at as u16;
                    outside += usize::from(square > limit * limit);
                }
                let kept = &places[..outside.min(kept_per_task - score.offenders.len())];
                score.offenders.extend(kept.iter().map(|&at| start + usize::from(at)));
                score.outside += outside;
            }
            return;
        }
        for at in 0..span.len {
            let (z, error) = (allowance.z(actual[at], truth[at], variance[at]), actual[at] - truth[at]);
            score.z_squares += z * z;
            score.error_squares += if error.is_finite() { error * error } else { 0.0 };
            score.not_finite += usize::from(!error.is_finite() && allowance.excess(actual[at], truth[at]) > 0.0);
            if z > score.max_z {
                (score.max_z, score.worst) = (z, start + at);
            }
            if z > limit {
                score.outside += 1;
                score.lost += usize::from(!error.is_finite());
                if score.offenders.len() < kept_per_task {
                    score.offenders.push(start + at);
                }
            }
        }
    };
    budget.stream(window, visit).into_iter().fold(Score::default(), Score::merge)
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Sample {
    pub index: usize,
    pub actual: f64,
    pub truth: f64,
    pub deviation: f64,
    pub z: f64,
}

impl Sample {
    pub fn error(&self) -> f64 {
        self.actual - self.truth
    }
}

pub fn samples(
    budget: &Evaluation<Budget>,
    node: Id,
    output: &Tensor,
    allowance: Allowance,
    indices: &[usize],
) -> Vec<Sample> {
    let block = budget.at(node, indices);
    let mut widened = vec![0.0; indices.len()];
    let variances = Budget::variances(block.span(), &mut widened);
    let (actual, truth) = (output.at(indices), block.span().values());
    let sample = |(at, &index): (usize, &usize)| {
        let (actual, truth, variance) = (actual[at], truth[at], variances[at]);
        Sample {
            index,
            actual,
            truth,
            deviation: allowance.widen(truth, variance).sqrt(),
            z: allowance.z(actual, truth, variance),
        }
    };
    indices.iter().enumerate().map(sample).collect()
}

/// All of `0..count` if that is few, else one at random from each of many equal stretches.
pub fn spread_over(count: usize) -> impl Iterator<Item = usize> {
    spread_widely(count, SAMPLES)
}

pub fn spread_widely(count: usize, most: usize) -> impl Iterator<Item = usize> {
    let taken = count.min(most);
    let edge = move |nth: usize| (nth as u128 * count as u128 / taken as u128) as usize;
    (0..taken).map(move |nth| edge(nth) + Key::new(0).below(nth as u64, edge(nth + 1) - edge(nth)))
}

/// [`spread_widely`] over some windows, which must be in order.
pub fn spread_within(windows: &[Range<usize>], most: usize) -> Vec<usize> {
    let (mut window, mut before) = (0, 0);
    let locate = |nth: usize| {
        while nth - before >= windows[window].len() {
            (window, before) = (window + 1, before + windows[window].len());
        }
        windows[window].start + nth - before
    };
    spread_widely(windows.iter().map(Range::len).sum(), most).map(locate).collect()
}
