//! Which property of the inputs a rule's failures depend on.

use crate::Tensor;
use crate::variations::statistics;

/// A dependence is reported only if its p-value is below this.
const SIGNIFICANCE_LEVEL: f64 = 1e-3;

/// The properties of an input that failures may depend on.
pub fn features(input: &Tensor) -> Vec<(&'static str, f64)> {
    let stats = statistics(input);
    vec![
        ("mean over deviation", stats.mean.abs() / stats.deviation),
        ("mean", stats.mean.abs()),
        ("deviation", stats.deviation),
    ]
}

#[derive(Debug, Clone, PartialEq)]
pub struct Dependence {
    pub feature: &'static str,
    /// Failures occur at high values, not low ones.
    pub when_high: bool,
    pub threshold: f64,
    /// The trials at or beyond the threshold, and the failures among them.
    pub beyond: usize,
    pub failed_beyond: usize,
}

fn ln_choose(n: usize, k: usize) -> f64 {
    let ln_factorial = |n: usize| libm::lgamma(n as f64 + 1.0);
    ln_factorial(n) - ln_factorial(k) - ln_factorial(n - k)
}

/// The threshold on one feature that best separates failures, by Fisher's exact test, if any does.
pub fn dependence(trials: &[(&[(&'static str, f64)], bool)]) -> Option<Dependence> {
    let (count, failed) = (trials.len(), trials.iter().filter(|trial| trial.1).count());
    let features = trials.first()?.0;
    let mut best = (SIGNIFICANCE_LEVEL / (2 * features.len() * count) as f64, None);
    for (nth, when_high) in (0..features.len()).flat_map(|nth| [(nth, true), (nth, false)]) {
        let mut ranked: Vec<(f64, bool)> = trials.iter().map(|trial| (trial.0[nth].1, trial.1)).collect();
        ranked.sort_by(|a, b| if when_high { b.0.total_cmp(&a.0) } else { a.0.total_cmp(&b.0) });
        let mut failed_beyond = 0;
        for (beyond, &(threshold, _)) in (1..).zip(&ranked).filter(|(_, trial)| trial.1) {
            failed_beyond += 1;
            let exactly =
                |k| (ln_choose(failed, k) + ln_choose(count - failed, beyond - k) - ln_choose(count, beyond)).exp();
            let chance: f64 = (failed_beyond..=failed.min(beyond)).map(exactly).sum();
            if chance < best.0 && ranked.get(beyond).is_none_or(|next| next.0 != threshold) {
                best = (
                    chance,
                    Some(Dependence { feature: features[nth].0, when_high, threshold, beyond, failed_beyond }),
                );
            }
        }
    }
    best.1
}
