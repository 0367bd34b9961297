//! Sums of a gradient's elements, which are unique even where ties leave the elements open.

use std::collections::HashMap;

use crate::Result;
use crate::formula::Formula;
use crate::verdict::limits::z_limit;
use crate::verdict::measure::score::{Allowance, Sample};
use crate::verdict::runs::Trial;

/// So many elements are looked at together.
const PIECE: usize = 1 << 22;

/// A weighted sum of an output: the implementation's, the true one, and how far rounding may part them.
#[derive(Default)]
pub struct Total {
    pub actual: f64,
    pub truth: f64,
    variance: f64,
    roundings: f64,
    pub size: f64,
}

impl Total {
    pub fn add(&mut self, sample: &Sample, weight: f64, allowance: Allowance) {
        self.actual += weight * sample.actual;
        self.truth += weight * sample.truth;
        self.variance += (weight * sample.deviation).powi(2);
        self.roundings += weight.abs() * allowance.half_ulp(sample.actual, sample.truth);
        self.size += (weight * sample.truth).abs();
    }

    pub fn of(samples: &[Sample], weights: impl Fn(usize) -> f64, allowance: Allowance) -> Self {
        let mut total = Self::default();
        samples.iter().for_each(|sample| total.add(sample, weights(sample.index), allowance));
        total
    }

    pub fn slack(&self) -> f64 {
        self.roundings + 2.0 * z_limit(1) * self.variance.sqrt()
    }

    pub fn is_off(&self) -> bool {
        (self.actual - self.truth).abs() > self.slack()
    }
}

/// Gives the samples of an output at some indices.
type Sampler<'a> = &'a dyn Fn(usize, &[usize]) -> Result<Vec<Sample>>;

/// Tied maxima may share a gradient in any way, but the shares must sum to the whole. Moving all
/// inputs of one size outwards together keeps their ties, so the gradient along that move is unique.
pub fn tied_shares_add_up(formula: &Formula, (trial, output): (&Trial, usize), samples: Sampler) -> Result<bool> {
    if let Some(of) = formula.outputs[output].gradient {
        let gradients = formula.outputs.iter().enumerate().filter_map(|(nth, output)| Some((nth, output.gradient?)));
        let together = gradients.filter(|(_, gradient)| gradient.upstream == of.upstream);
        return sums_by_size_hold(trial, together.map(|(nth, gradient)| (nth, gradient.input)), samples);
    }
    let inputs = formula.differentiated_by(output);
    inputs.iter().try_fold(inputs.is_empty(), |holds, &input| {
        Ok(holds || sums_by_size_hold(trial, [(output, input)].into_iter(), samples)?)
    })
}

/// `gradients` pairs outputs with the inputs that they belong to.
fn sums_by_size_hold(trial: &Trial, gradients: impl Iterator<Item = (usize, usize)>, samples: Sampler) -> Result<bool> {
    let mut classes: HashMap<u64, Total> = HashMap::new();
    for (output, input) in gradients {
        let (input, allowance) = (&trial.operands[input], Allowance::of(&trial.outputs[output]));
        for first in (0..input.count()).step_by(PIECE) {
            let indices: Vec<usize> = (first..input.count().min(first + PIECE)).collect();
            let mut values = vec![0.0; indices.len()];
            input.read(first, &mut values);
            for (sample, value) in samples(output, &indices)?.iter().zip(values) {
                let sign = if value < 0.0 { -1.0 } else { 1.0 };
                classes.entry(value.abs().to_bits()).or_default().add(sample, sign, allowance);
            }
        }
    }
    Ok(!classes.values().any(Total::is_off))
}
