//! The other inputs that a kernel is rerun on: nudges and probes. All stay representable.

use crate::random::Key;
use crate::tensor::row_major_strides;
use crate::{DType, Format, Tensor};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Variation {
    /// Every value a few percent nearer zero. Equal values stay equal and zeros stay zero.
    Nudge(u64),
    /// A nudge that also moves each value by up to a quarter.
    Shake(u64),
    /// Large values at the ends of one axis of one input, where dropped tails and padded lanes hide.
    Ends { input: usize, axis: usize, deviations: u8 },
    /// One input scaled to a size near 2^exponent, where a wrong epsilon shows.
    Scaled { input: usize, exponent: i32 },
    /// One input moved to a mean of so many deviations.
    Shifted { input: usize, deviations: u8 },
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Statistics {
    pub mean: f64,
    pub deviation: f64,
    negative: bool,
    fractional: bool,
}

impl Statistics {
    fn size(self) -> f64 {
        self.mean.hypot(self.deviation)
    }

    /// The deviation, or for constant values their size.
    fn spread(self) -> f64 {
        if self.deviation > 1e-6 * self.mean.abs() { self.deviation } else { self.mean.abs() }
    }
}

/// Of the finite values.
pub fn statistics(tensor: &Tensor) -> Statistics {
    let of_block = |_, values: &[f64]| {
        values.iter().filter(|value| value.is_finite()).fold(
            [0.0; 5],
            |[count, sum, squares, negative, fractional], &v| {
                [
                    count + 1.0,
                    sum + v,
                    squares + v * v,
                    negative + f64::from(v < 0.0),
                    fractional + f64::from(v != (v as i64) as f64),
                ]
            },
        )
    };
    let [count, sum, squares, negative, fractional] =
        tensor.fold(of_block, |a: [f64; 5], b| std::array::from_fn(|k| a[k] + b[k]));
    let mean = sum / count.max(1.0);
    let deviation = (squares / count.max(1.0) - mean * mean).max(0.0).sqrt();
    Statistics { mean, deviation, negative: negative > 0.0, fractional: fractional > 0.0 }
}

/// The inputs whose values may be changed. Whole numbers in a later input are taken for labels or a
/// mask, which a right kernel may rely on.
pub(crate) fn variable(inputs: &[Tensor], fixed: &[bool]) -> Vec<usize> {
    let floats = (0..inputs.len())
        .filter(|&input| !fixed[input] && inputs[input].dtype().is_float() && inputs[input].count() > 0);
    floats
        .enumerate()
        .filter(|&(nth, input)| nth == 0 || statistics(&inputs[input]).fractional)
        .map(|(_, input)| input)
        .collect()
}

/// The same values in the next wider dtype, if that changes any input.
pub(super) fn widened(inputs: &[Tensor], storage: Format) -> Option<Vec<Tensor>> {
    let wider = if storage < Format::Float32 { DType::Float32 } else { DType::Float64 };
    let widens = |tensor: &Tensor| tensor.dtype().is_float() && (2..wider.size()).contains(&tensor.dtype().size());
    let widen =
        |tensor: &Tensor| if widens(tensor) { tensor.cast(wider).with_strides_of(tensor) } else { tensor.clone() };
    inputs.iter().any(widens).then(|| inputs.iter().map(widen).collect())
}

/// Every probe, the most telling first.
pub(super) fn probes(inputs: &[Tensor], fixed: &[bool]) -> Vec<Variation> {
    let variable = variable(inputs, fixed);
    let mut ranked = Vec::new();
    for (nth, &input) in variable.iter().enumerate() {
        let axes = inputs[input].shape().iter().enumerate().rev().filter(|(_, size)| **size > 1);
        for (inner, (axis, _)) in axes.enumerate() {
            ranked.push((nth + inner, Variation::Ends { input, axis, deviations: 32 }));
            ranked.push((nth + inner + 1, Variation::Ends { input, axis, deviations: 4 }));
        }
        if nth == 0 {
            ranked.push((0, Variation::Scaled { input, exponent: -8 }));
            ranked.push((1, Variation::Shifted { input, deviations: 4 }));
            ranked.push((2, Variation::Scaled { input, exponent: -12 }));
            ranked.push((2, Variation::Scaled { input, exponent: 1 }));
        }
    }
    ranked.sort_by_key(|entry| entry.0);
    ranked.into_iter().map(|entry| entry.1).collect()
}

impl Variation {
    pub fn apply(self, inputs: &[Tensor], fixed: &[bool]) -> Vec<Tensor> {
        let changed = match self {
            Self::Nudge(_) | Self::Shake(_) => variable(inputs, fixed),
            Self::Ends { input, .. } | Self::Scaled { input, .. } | Self::Shifted { input, .. } => vec![input],
        };
        let mut varied = inputs.to_vec();
        changed
            .into_iter()
            .for_each(|input| varied[input] = self.change(&inputs[input]).with_strides_of(&inputs[input]));
        varied
    }

    fn change(self, tensor: &Tensor) -> Tensor {
        let (stats, dtype) = (statistics(tensor), tensor.dtype());
        match self {
            Self::Nudge(round) | Self::Shake(round) => {
                // The common factor moves every mean, which a jitter alone would leave in place.
                let (key, spread) = (Key::new(round), stats.spread());
                let (factor, width) =
                    (0.99 - 0.03 * key.uniform(0), if self == Self::Shake(round) { 0.5 } else { 0.02 });
                tensor.map(dtype, |_, value| {
                    let jitter = width * (key.uniform(value.abs().to_bits() >> 20) - 0.5) * value.abs().min(spread);
                    if value == 0.0 { value } else { value * factor + jitter * value.signum() }
                })
            }
            Self::Ends { axis, deviations, .. } => {
                let (size, span) = (tensor.shape()[axis], row_major_strides(tensor.shape())[axis] as usize);
                let (key, reach) = (Key::new(axis as u64), f64::from(deviations) * stats.spread());
                tensor.map(dtype, |index, value| {
                    let (along, line) = (index / span % size, (index / (span * size) * span + index % span) as u64);
                    // Two lines in three get their large value last, the others first. Zeros may be structure.
                    let end = if line % 3 == 1 { 0 } else { size - 1 };
                    if along != end || value == 0.0 || !value.is_finite() {
                        return value;
                    }
                    let sign = if stats.negative && line % 4 == 3 { -1.0 } else { 1.0 };
                    stats.mean + sign * reach * (1.0 - 0.2 * key.uniform(line))
                })
            }
            Self::Scaled { exponent, .. } => {
                let factor = (f64::from(exponent) - stats.size().max(1e-300).log2().round()).exp2();
                tensor.map(dtype, |_, value| value * factor)
            }
            Self::Shifted { deviations, .. } => {
                let shift = f64::from(deviations) * stats.spread() - stats.mean;
                tensor.map(dtype, |_, value| if value == 0.0 && deviations > 0 { value } else { value + shift })
            }
        }
    }

    pub(super) fn describe(self, name: impl Fn(usize) -> String) -> String {
        match self {
            Self::Nudge(_) | Self::Shake(_) => "the inputs nudged".into(),
            Self::Ends { input, axis, deviations } => {
                format!("values of {deviations} deviations at the ends of axis {axis} of {}", name(input))
            }
            Self::Scaled { input, exponent } => format!("{} scaled to about 2^{exponent}", name(input)),
            Self::Shifted { input, deviations } => {
                format!("{} moved to a mean of {deviations} deviations", name(input))
            }
        }
    }
}
