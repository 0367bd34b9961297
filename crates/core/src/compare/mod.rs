//! Compares two tensors in one pass, without copies.

pub mod audit;
pub mod rule;
mod scalar;
mod vector;

use crate::machine::simd::Aligned;
use crate::machine::threads;
use crate::tensor::layout::Run;
use crate::tensor::{TASK, coordinates};
use crate::{DType, Result, Tensor, ensure};

/// Elements widened at once.
const CHUNK: usize = 2048;

/// Added to the golden value's size in a relative error.
const RELATIVE_ERROR_EPSILON: f64 = 1e-7;

/// The thresholds behind `allclose` and `matched_ratio`. `a` is the actual value, `g` the golden one.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Limits {
    /// Close means `|a - g| <= atol + rtol * |g|`.
    pub atol: f64,
    pub rtol: f64,
    /// Where `|g| < small`, an element matches if `|a - g| <= small_error`.
    pub small: f64,
    pub small_error: f64,
    /// Elsewhere it matches if its relative error is at most this.
    pub relative: f64,
}

impl Limits {
    pub const EXACT: Limits = Limits { atol: 0.0, rtol: 0.0, small: 0.0, small_error: 0.0, relative: 0.0 };
}

/// Counts and sums over some elements. Errors count only where both sides are finite.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Tally {
    finite: usize,
    equal_bits: usize,
    close: usize,
    matched: usize,
    small_errors: usize,
    nan_mismatches: usize,
    infinity_mismatches: usize,
    shared_nans: usize,
    sum_absolute: f64,
    sum_relative: f64,
    sum_squared: f64,
    dot: f64,
    actual_squared: f64,
    expected_squared: f64,
    max_absolute: f64,
    max_relative: f64,
    max_ulps: f64,
    /// The first element of the chunk that holds the worst one.
    worst_chunk: usize,
}

impl Tally {
    fn mismatches(&self) -> usize {
        self.nan_mismatches + self.infinity_mismatches
    }

    fn merge(mut self, next: Self) -> Self {
        if self.mismatches() == 0 && (next.mismatches() > 0 || next.max_absolute > self.max_absolute) {
            self.worst_chunk = next.worst_chunk;
        }
        macro_rules! add {
            ($($field:ident)*) => { $(self.$field += next.$field;)* };
        }
        add!(finite equal_bits close matched small_errors nan_mismatches infinity_mismatches shared_nans);
        add!(sum_absolute sum_relative sum_squared dot actual_squared expected_squared);
        self.max_absolute = self.max_absolute.max(next.max_absolute);
        self.max_relative = self.max_relative.max(next.max_relative);
        self.max_ulps = self.max_ulps.max(next.max_ulps);
        self
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Worst {
    pub index: Vec<usize>,
    pub actual: f64,
    pub expected: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Metrics {
    pub total_elements: usize,
    /// Elements that are finite on both sides; the errors below are over these.
    pub finite_count: usize,
    /// +0 differs from -0, and any NaN equals any NaN.
    pub bit_equal_count: usize,
    pub close_count: usize,
    pub matched_count: usize,
    /// Elements with a small golden value that do not match.
    pub small_error_count: usize,
    pub nan_mismatches: usize,
    pub infinity_mismatches: usize,
    /// Elements that are NaN on both sides.
    pub shared_nans: usize,
    pub max_abs_diff: f64,
    pub mean_abs_diff: f64,
    pub max_rel_diff: f64,
    /// The mean of `|a - g| / (|g| + 1e-7)`.
    pub mere: f64,
    /// In ulps of the narrower dtype at the golden value.
    pub max_ulp_diff: f64,
    pub rmse: f64,
    pub cosine: f64,
    /// The first NaN or infinity mismatch, or else the largest absolute error. None if all are equal.
    pub worst: Option<Worst>,
}

fn share(part: usize, whole: usize) -> f64 {
    if whole == 0 { 1.0 } else { part as f64 / whole as f64 }
}

impl Metrics {
    pub fn bit_equal_ratio(&self) -> f64 {
        share(self.bit_equal_count, self.total_elements)
    }

    pub fn matched_ratio(&self) -> f64 {
        share(self.matched_count, self.finite_count)
    }

    pub fn close_ratio(&self) -> f64 {
        share(self.close_count, self.finite_count)
    }

    pub fn specials_match(&self) -> bool {
        self.nan_mismatches + self.infinity_mismatches == 0
    }

    pub fn allclose(&self) -> bool {
        self.specials_match() && self.close_count == self.finite_count
    }
}

/// The settings that the scalar and the vector path share.
#[derive(Clone, Copy)]
struct Setting {
    limits: Limits,
    /// The narrower dtype, for ulps.
    ulp: Option<crate::Format>,
    /// The rules are defined on float32 arithmetic, which is used wherever it holds both sides.
    in_float32: bool,
}

pub fn compare(actual: &Tensor, expected: &Tensor, limits: Limits) -> Result<Metrics> {
    ensure!(actual.shape() == expected.shape(), "shapes differ: {:?} and {:?}", actual.shape(), expected.shape());
    let dtypes = [actual.dtype(), expected.dtype()];
    let ulp = dtypes.into_iter().filter_map(DType::format).min();
    let setting = Setting { limits, ulp, in_float32: dtypes.iter().all(|dtype| dtype.is_float() && dtype.size() <= 4) };
    let count = actual.count();
    let of_task = |task: usize| {
        let [Aligned(a), Aligned(g)] = &mut [const { Aligned([0f32; CHUNK]) }; 2];
        let room = &mut [const { Aligned([0f32; CHUNK]) }; 2];
        (task * TASK..count.min((task + 1) * TASK)).step_by(CHUNK).fold(Tally::default(), |total, start| {
            let run = Run::range(start, CHUNK.min(count - start));
            let quick = (setting.in_float32 && run.len == CHUNK).then(|| {
                actual.read_run(run, a);
                expected.read_run(run, g);
                let ahead = [actual, expected].map(|tensor| tensor.ahead(start + CHUNK, CHUNK));
                vector::tally(a, g, setting, total.finite < start % TASK, ahead, room)
            });
            let tally = quick.flatten().unwrap_or_else(|| scalar::tally(actual, expected, run, setting).0);
            total.merge(Tally { worst_chunk: start, ..tally })
        })
    };
    let tallies = threads::map(count.div_ceil(TASK), of_task);
    let tally = tallies.into_iter().fold(Tally::default(), Tally::merge);

    let worst = (tally.mismatches() > 0 || tally.max_absolute > 0.0).then(|| {
        let chunk = Run::range(tally.worst_chunk, CHUNK.min(count - tally.worst_chunk));
        let index = scalar::tally(actual, expected, chunk, setting).1;
        Worst { index: coordinates(index, actual.shape()), actual: actual.get(index), expected: expected.get(index) }
    });
    let finite = tally.finite.max(1) as f64;
    let lengths = tally.actual_squared.sqrt() * tally.expected_squared.sqrt();
    Ok(Metrics {
        total_elements: count,
        finite_count: tally.finite,
        bit_equal_count: tally.equal_bits,
        close_count: tally.close,
        matched_count: tally.matched,
        small_error_count: tally.small_errors,
        nan_mismatches: tally.nan_mismatches,
        infinity_mismatches: tally.infinity_mismatches,
        shared_nans: tally.shared_nans,
        max_abs_diff: tally.max_absolute,
        mean_abs_diff: tally.sum_absolute / finite,
        max_rel_diff: tally.max_relative,
        mere: tally.sum_relative / finite,
        max_ulp_diff: tally.max_ulps,
        rmse: (tally.sum_squared / finite).sqrt(),
        cosine: if tally.max_absolute == 0.0 {
            1.0
        } else if lengths > 0.0 {
            (tally.dot / lengths).clamp(-1.0, 1.0)
        } else {
            0.0
        },
        worst,
    })
}
