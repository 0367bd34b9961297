//! The other inputs that a kernel is rerun on: nudges and probes. All stay representable.

use crate::machine::simd::total_of;
use crate::numbers::format::{binade, is_power_of_two, power_of_two};
use crate::numbers::random::Key;
use crate::tensor::row_major_strides;
use crate::{Cast, DType, Format, Mode, Tensor};

/// Two more digits than any narrow format has, so that many values are rounding ties in it.
const COARSE_DIGITS: i32 = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Variation {
    /// Every value a few percent nearer zero. Equal values stay equal and zeros stay zero.
    Nudge(u64),
    /// A nudge that leaves scalars as they are. If they changed, two swapped scales would look like noise.
    NudgeTensors(u64),
    /// A nudge that also moves each value by up to a quarter.
    LargeNudge(u64),
    /// The first large nudge, applied to all inputs but one.
    LargeNudgeExcept { kept: usize },
    /// Large values at the ends of one axis of one input, where dropped tails and padded lanes hide.
    Ends { input: usize, axis: usize, deviations: u16 },
    /// One input, or all, scaled to a size near 2^exponent, where a wrong epsilon shows.
    Scaled { input: Option<usize>, exponent: i32 },
    /// One input, or all, multiplied by 2^exponent, where a missing clamp shows.
    Times { input: Option<usize>, exponent: i32 },
    /// Noise added to one input, which breaks ties and moves it away from zeros or ones.
    Noisy { input: usize },
    /// One input rounded to [`COARSE_DIGITS`] binary digits.
    Coarse { input: usize },
    /// One input with zeros at the first index of its first axis.
    ZeroRow { input: usize },
    /// The same values in another order.
    Shuffled { input: Option<usize> },
    /// Every input rolled by one along its first axis, which keeps each row whole. Vectors stay.
    Rolled,
    /// One input moved to a mean of so many deviations.
    Shifted { input: usize, deviations: i8 },
    /// The first input moved below zero and the others above, so that their products are negative and a padded zero
    /// stands out. An input without negative values stays.
    OppositeSigns,
    /// One input rising along its last axis, so that its tiles differ and a wrong merge of them shows.
    Ramp { input: usize },
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Statistics {
    pub mean: f64,
    pub deviation: f64,
    negative: bool,
}

impl Statistics {
    pub fn size(self) -> f64 {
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
        let finite = |value: f64| if value.is_finite() { value } else { 0.0 };
        let flag = |holds: bool| if holds { 1.0 } else { 0.0 };
        [
            total_of(values, |v| flag(v.is_finite())),
            total_of(values, finite),
            total_of(values, |v| finite(v) * finite(v)),
            total_of(values, |v| flag(finite(v) < 0.0)),
        ]
    };
    let [count, sum, squares, negative] = tensor.fold(of_block, |a: [f64; 4], b| std::array::from_fn(|k| a[k] + b[k]));
    let mean = sum / count.max(1.0);
    let deviation = (squares / count.max(1.0) - mean * mean).max(0.0).sqrt();
    Statistics { mean, deviation, negative: negative > 0.0 }
}

/// The inputs whose values may be changed. Whole numbers in a later input are taken for labels or a
/// mask, which a right kernel may rely on.
pub(crate) fn variable(inputs: &[Tensor], fixed: &[bool]) -> Vec<usize> {
    let floats = (0..inputs.len())
        .filter(|&input| !fixed[input] && inputs[input].dtype().is_float() && inputs[input].count() > 0);
    floats
        .enumerate()
        .filter(|&(nth, input)| nth == 0 || inputs[input].any(|v| v.is_finite() && v != (v as i64) as f64))
        .map(|(_, input)| input)
        .collect()
}

/// The same values in the next wider dtype, if that changes any input.
pub(crate) fn widened(inputs: &[Tensor], storage: Format) -> Option<Vec<Tensor>> {
    let wider = if storage < Format::Float32 { DType::Float32 } else { DType::Float64 };
    let widens = |tensor: &Tensor| tensor.dtype().is_float() && (2..wider.size()).contains(&tensor.dtype().size());
    let widen =
        |tensor: &Tensor| if widens(tensor) { tensor.cast(wider).with_strides_of(tensor) } else { tensor.clone() };
    inputs.iter().any(widens).then(|| inputs.iter().map(widen).collect())
}

/// Whether a tensor is a number, or one for each of a few heads or groups.
pub(crate) fn is_scalar(tensor: &Tensor) -> bool {
    tensor.count() < 8
}

/// Whether a float input is all zeros or all ones, as a bias or a weight is before training.
pub fn is_neutral(tensor: &Tensor) -> bool {
    let is_all = |value: f64| tensor.get(0) == value && !tensor.any(|other| other != value);
    tensor.dtype().is_float() && tensor.count() > 0 && (is_all(0.0) || is_all(1.0))
}

/// Whether a float input is all positive powers of two, and not just ones.
fn is_exact_scale(tensor: &Tensor) -> bool {
    let is_exact = |value: f64| value > 0.0 && is_power_of_two(value);
    is_exact(tensor.get(0)) && !tensor.any(|value| !is_exact(value)) && !is_neutral(tensor)
}

impl Variation {
    /// The one input that it changes, unless it changes all.
    pub fn input(self) -> Option<usize> {
        match self {
            Self::Nudge(_)
            | Self::NudgeTensors(_)
            | Self::LargeNudge(_)
            | Self::LargeNudgeExcept { .. }
            | Self::Rolled
            | Self::OppositeSigns => None,
            Self::Scaled { input, .. } | Self::Times { input, .. } | Self::Shuffled { input } => input,
            Self::Ends { input, .. }
            | Self::Shifted { input, .. }
            | Self::Noisy { input }
            | Self::Ramp { input }
            | Self::Coarse { input }
            | Self::ZeroRow { input } => Some(input),
        }
    }

    /// Whether every right kernel must handle it. Intermediates may overflow or underflow float16 at other
    /// sizes, and an input of ones may be a mask.
    pub fn is_ordinary(self, storage: Format) -> bool {
        match self {
            Self::Scaled { exponent: ..0, .. } | Self::Times { .. } => storage != Format::Float16,
            _ => !matches!(self, Self::Noisy { .. }),
        }
    }

    /// Whether it leaves each value near what it was.
    pub fn is_slight(self) -> bool {
        matches!(self, Self::Nudge(_) | Self::NudgeTensors(_) | Self::LargeNudge(_) | Self::LargeNudgeExcept { .. })
    }

    /// The same change for an input whose first `merged` axes have become one.
    pub fn with_axes_merged(self, merged: usize) -> Self {
        match self {
            Self::Ends { input, axis, deviations } => Self::Ends { input, axis: axis + 1 - merged, deviations },
            other => other,
        }
    }

    /// `variable` lists the inputs that may change.
    pub fn apply(self, inputs: &[Tensor], variable: &[usize]) -> Vec<Tensor> {
        self.apply_with_statistics(inputs, variable, |input| statistics(&inputs[input]))
    }

    /// For a caller that knows the statistics of each input.
    pub fn apply_with_statistics(
        self,
        inputs: &[Tensor],
        variable: &[usize],
        known: impl Fn(usize) -> Statistics,
    ) -> Vec<Tensor> {
        let mut varied = inputs.to_vec();
        let is_changed = |&input: &usize| match self {
            Self::LargeNudgeExcept { kept } => input != kept,
            Self::NudgeTensors(_) => !is_scalar(&inputs[input]),
            _ => true,
        };
        for input in self.input().map_or(variable.to_vec(), |input| vec![input]).into_iter().filter(is_changed) {
            let (old, is_later) = (&inputs[input], variable.first() != Some(&input));
            let stats = if matches!(self, Self::Times { .. }) { Statistics::default() } else { known(input) };
            let own = match self {
                Self::OppositeSigns | Self::Ramp { .. } | Self::Shifted { deviations: ..0, .. } if !stats.negative => {
                    continue;
                }
                Self::OppositeSigns => Self::Shifted { input, deviations: if is_later { 1 } else { -4 } },
                _ => self,
            };
            let changed = match old.dtype().format() {
                // A kernel may well use only the exponent of such a scale.
                Some(format) if format == Format::Float8E8M0 || (is_later && is_exact_scale(old)) => {
                    own.kept_in(old, stats, |new, old| if new > 0.0 { Format::Float8E8M0.round(new) } else { old })
                }
                Some(format) if format.is_narrow() => own.in_whole_steps(old, stats, format),
                _ => own.change(old, stats),
            };
            varied[input] = changed.with_strides_of(old);
        }
        varied
    }

    /// The change in wide arithmetic, made `representable` given each new and old value.
    fn kept_in(self, tensor: &Tensor, stats: Statistics, representable: impl Fn(f64, f64) -> f64 + Sync) -> Tensor {
        let changed = self.change(&tensor.cast(DType::Float32), stats);
        tensor.map(tensor.dtype(), |index, old| representable(changed.get(index), old))
    }

    /// A few percent are lost in a narrow format. There a nudge takes half of the values one step nearer zero.
    fn in_whole_steps(self, tensor: &Tensor, stats: Statistics, format: Format) -> Tensor {
        let saturating = Cast { saturates: true, ..Cast::plain(format) };
        let (Self::Nudge(round) | Self::NudgeTensors(round) | Self::LargeNudge(round)) = self else {
            return self.kept_in(tensor, stats, |new, old| if old.is_finite() { saturating.apply(new) } else { old });
        };
        tensor.map(tensor.dtype(), |_, value| {
            let lower = Cast { mode: Mode::TowardZero, ..saturating }.apply(value * (1.0 - f64::EPSILON));
            let moves = Key::new(round).uniform(value.abs().to_bits() >> 20) < 0.5;
            if moves && lower != 0.0 && value.is_finite() { lower } else { value }
        })
    }

    fn change(self, tensor: &Tensor, stats: Statistics) -> Tensor {
        let dtype = tensor.dtype();
        match self {
            Self::Nudge(round) | Self::LargeNudge(round) => {
                // The common factor moves every mean, which a jitter alone would leave in place.
                let (key, spread) = (Key::new(round), stats.spread());
                let (factor, width) =
                    (0.99 - 0.03 * key.uniform(0), if self == Self::LargeNudge(round) { 0.5 } else { 0.02 });
                tensor.map_values(|value| {
                    let jitter = width * (key.uniform(value.abs().to_bits() >> 20) - 0.5) * value.abs().min(spread);
                    if value == 0.0 { value } else { value * factor + jitter * value.signum() }
                })
            }
            Self::LargeNudgeExcept { .. } => Self::LargeNudge(1).change(tensor, stats),
            Self::NudgeTensors(round) => Self::Nudge(round).change(tensor, stats),
            Self::Ends { axis, deviations, .. } => {
                let (size, span) = (tensor.shape()[axis], row_major_strides(tensor.shape())[axis] as usize);
                let (key, reach) = (Key::new(axis as u64), f64::from(deviations) * stats.spread());
                let at_its_end = |line: usize| {
                    // Two lines in three get their large value last, the others first. Zeros may be structure.
                    let end = if line % 3 == 1 { 0 } else { size - 1 };
                    let index = (line / span * size + end) * span + line % span;
                    let sign = if stats.negative && line % 4 == 3 { -1.0 } else { 1.0 };
                    // The first line gets the largest value, so that the extreme does not depend on the number of
                    // lines.
                    let share = if line == 0 { 1.0 } else { 1.0 - 0.2 * key.uniform(line as u64) };
                    let (old, new) = (tensor.get(index), stats.mean + sign * reach * share);
                    (old != 0.0 && old.is_finite()).then_some((index, new))
                };
                tensor.patched((0..tensor.count() / size.max(1)).filter_map(at_its_end))
            }
            Self::Scaled { exponent, .. } => {
                let factor = (f64::from(exponent) - stats.size().max(1e-300).log2().round()).exp2();
                tensor.map_values(|value| value * factor)
            }
            Self::Times { exponent, .. } => tensor.map_values(|value| value * power_of_two(exponent)),
            Self::Noisy { .. } => tensor.map(dtype, |index, value| value + Key::new(0).uniform(index as u64) - 0.5),
            Self::ZeroRow { .. } => {
                let row = tensor.shape().iter().skip(1).product::<usize>();
                tensor.map(dtype, |index, value| if index < row || row == 1 { 0.0 } else { value })
            }
            Self::Coarse { .. } => tensor.map_values(|value| {
                let step = binade(value) * power_of_two(1 - COARSE_DIGITS);
                if step.is_normal() { (value / step).trunc() * step } else { value }
            }),
            Self::Shuffled { .. } => {
                let mut values = tensor.to_vec();
                (1..values.len()).for_each(|last| values.swap(last, Key::new(0).below(last as u64, last + 1)));
                tensor.map(dtype, |index, _| values[index])
            }
            Self::Ramp { .. } => {
                let size = tensor.shape().last().copied().unwrap_or(1);
                let rise = |index: usize| 8.0 * stats.spread() * ((index % size) as f64 / size as f64 - 0.5);
                tensor.map(dtype, |index, value| if value == 0.0 { value } else { value + rise(index) })
            }
            Self::OppositeSigns => tensor.clone(),
            Self::Rolled if tensor.shape().len() < 2 => tensor.clone(),
            Self::Rolled => {
                let (values, row) = (tensor.to_vec(), tensor.count() / tensor.shape()[0]);
                tensor.map(dtype, |index, _| values[(index + row) % values.len()])
            }
            Self::Shifted { deviations, .. } => {
                let shift = f64::from(deviations) * stats.spread() - stats.mean;
                tensor.map_values(|value| if value == 0.0 && deviations != 0 { value } else { value + shift })
            }
        }
    }
}
