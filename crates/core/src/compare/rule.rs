//! An organisation's acceptance rule, as a set of gates. `docs/rules-and-formats.md` describes each field.

use serde::Deserialize;

use crate::compare::{Limits, Metrics, compare};
use crate::{Error, Result, Tensor};

/// The gates for one dtype. A gate that is absent does not apply.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gates {
    /// Errors are taken against the truth, and the other side is only a baseline.
    pub against_truth: bool,
    pub equal_bits: bool,
    pub nan_fails: bool,
    /// What integers that were computed from floats may be off by.
    pub integer_slack: f64,

    pub atol: Option<f64>,
    pub rtol: Option<f64>,
    /// The share of elements that must be close; all, if absent.
    pub close_share: Option<f64>,
    pub rtol_scales_candidate: bool,
    /// Closeness is evaluated in the tensors' own dtype, as `torch.isclose` does.
    pub in_own_dtype: bool,

    pub small: f64,
    pub small_error: f64,
    pub relative: f64,
    pub matched_share: Option<f64>,
    pub mere_below: Option<f64>,
    pub mare_below: Option<f64>,
    /// No error may exceed both this and `largest_ulps`.
    pub largest_error: Option<f64>,
    pub largest_ulps: f64,

    /// Limits on the candidate's error over the baseline's.
    pub largest_error_ratio: Option<f64>,
    pub mare_ratio: Option<f64>,
    pub mere_ratio: Option<f64>,
    pub rmse_ratio: Option<f64>,
    pub small_error_ratio: Option<f64>,
}

/// What a rule is applied to.
#[derive(Clone, Copy)]
pub struct Sides<'a> {
    pub candidate: &'a Tensor,
    /// The golden tensor, or the baseline.
    pub other: &'a Tensor,
    pub truth: Option<&'a Tensor>,
    /// Some input was a float.
    pub from_floats: bool,
}

pub struct Outcome {
    /// Of the candidate against the other side.
    pub metrics: Metrics,
    /// Each gate that failed, with its figures. Empty if the rule passes.
    pub failures: Vec<String>,
}

/// How many pairs of finite elements satisfy `test`.
fn count_where(actual: &Tensor, golden: &Tensor, test: impl Fn(f64, f64) -> bool + Sync) -> usize {
    let of_block = |start, actual: &[f64]| {
        let mut block = vec![0.0; actual.len()];
        golden.read(start, &mut block);
        actual.iter().zip(block).filter(|&(&a, g)| a.is_finite() && g.is_finite() && test(a, g)).count()
    };
    actual.fold(of_block, |a, b| a + b)
}

impl Gates {
    pub fn needs_baseline(&self) -> bool {
        [self.largest_error_ratio, self.mare_ratio, self.mere_ratio, self.rmse_ratio, self.small_error_ratio]
            .iter()
            .any(Option::is_some)
    }

    fn limits(&self) -> Limits {
        let Self { small, small_error, relative, .. } = *self;
        Limits { atol: self.atol.unwrap_or(0.0), rtol: self.rtol.unwrap_or(0.0), small, small_error, relative }
    }

    /// Compares, with `close_count` as this rule counts it.
    fn measure(&self, actual: &Tensor, golden: &Tensor) -> Result<Metrics> {
        let limits = self.limits();
        let mut metrics = compare(actual, golden, limits)?;
        let own = golden.dtype().format().filter(|_| self.in_own_dtype);
        if own.is_some() || self.rtol_scales_candidate {
            let round = |x: f64| own.map_or(x, |own| own.round(own.max(crate::Format::Float32).round_quickly(x)));
            let wide = |x: f64| own.map_or(x, |own| own.max(crate::Format::Float32).round(x));
            let (atol, rtol) = (round(limits.atol), wide(limits.rtol));
            let allowed = |scale: f64| round(atol + round(rtol * scale.abs()));
            let close =
                |a: f64, g: f64| round((a - g).abs()) <= allowed(if self.rtol_scales_candidate { a } else { g });
            metrics.close_count = count_where(actual, golden, close);
        }
        if self.matched_share.is_none() {
            metrics.matched_count = metrics.close_count;
        }
        Ok(metrics)
    }

    pub fn apply(&self, sides: Sides) -> Result<Outcome> {
        let Sides { candidate, other, truth, from_floats } = sides;
        if !candidate.dtype().is_float() && !other.dtype().is_float() {
            let slack = if from_floats && other.dtype() != crate::DType::Bool { self.integer_slack } else { 0.0 };
            let metrics = compare(
                candidate,
                other,
                Limits { atol: slack, small: f64::INFINITY, small_error: slack, ..Limits::EXACT },
            )?;
            let failures = (!metrics.allclose()).then(|| format!("integers differ by up to {}", metrics.max_abs_diff));
            return Ok(Outcome { metrics, failures: failures.into_iter().collect() });
        }
        let metrics = self.measure(candidate, other)?;
        let failures = match truth.filter(|_| self.against_truth) {
            None if self.needs_baseline() => {
                return Err(Error::Invalid("this rule needs the truth as well as a baseline".into()));
            }
            None => self.failures(&metrics, candidate, other, None),
            Some(truth) => {
                let baseline = self.needs_baseline().then(|| self.measure(other, truth)).transpose()?;
                self.failures(&self.measure(candidate, truth)?, candidate, truth, baseline.as_ref())
            }
        };
        Ok(Outcome { metrics, failures })
    }

    fn failures(&self, metrics: &Metrics, actual: &Tensor, golden: &Tensor, baseline: Option<&Metrics>) -> Vec<String> {
        let short = |value: f64| crate::numbers::Short(value, 3);
        let mut failures = Vec::new();
        let mut gate = |holds: bool, failure: String| failures.extend((!holds).then_some(failure));
        gate(metrics.nan_mismatches == 0, format!("{} NaN mismatches", metrics.nan_mismatches));
        gate(metrics.infinity_mismatches == 0, format!("{} infinity mismatches", metrics.infinity_mismatches));
        gate(!self.nan_fails || metrics.shared_nans == 0, format!("{} NaN on both sides", metrics.shared_nans));
        let differing = metrics.total_elements - metrics.bit_equal_count;
        gate(!self.equal_bits || differing == 0, format!("{differing} elements differ in their bits"));
        if self.atol.or(self.rtol).is_some() {
            let far = metrics.finite_count - metrics.close_count;
            gate(
                self.close_share.map_or(far == 0, |share| metrics.close_ratio() >= share),
                format!("{far} elements are not close"),
            );
        }
        if let Some(share) = self.matched_share {
            gate(
                metrics.matched_ratio() >= share,
                format!("matched_ratio {} < {share}", short(metrics.matched_ratio())),
            );
        }
        for (name, value, limit) in
            [("MERE", metrics.mere, self.mere_below), ("MARE", metrics.max_rel_diff, self.mare_below)]
        {
            if let Some(limit) = limit {
                gate(value < limit, format!("{name} {} >= {}", short(value), short(limit)));
            }
        }
        if let Some(limit) = self.largest_error.filter(|limit| metrics.max_abs_diff > *limit) {
            let ulp = |g: f64| actual.dtype().format().map_or(1.0, |format| format.ulp(g));
            let large = count_where(actual, golden, |a, g| (a - g).abs() > limit.max(self.largest_ulps * ulp(g)));
            gate(large == 0, format!("{large} errors exceed both {limit} and {} ulps", self.largest_ulps));
        }
        let Some(baseline) = baseline else { return failures };
        for (name, ours, theirs, limit) in [
            ("the largest error", metrics.max_abs_diff, baseline.max_abs_diff, self.largest_error_ratio),
            ("MARE", metrics.max_rel_diff, baseline.max_rel_diff, self.mare_ratio),
            ("MERE", metrics.mere, baseline.mere, self.mere_ratio),
            ("RMSE", metrics.rmse, baseline.rmse, self.rmse_ratio),
            (
                "the count of errors on small values",
                metrics.small_error_count as f64,
                baseline.small_error_count.max(1) as f64,
                self.small_error_ratio,
            ),
        ] {
            if let Some(limit) = limit {
                gate(
                    ours <= limit * theirs,
                    format!("{name} is {} times the baseline's, over {limit}", short(ours / theirs)),
                );
            }
        }
        failures
    }
}
