//! Sums over windows, with one channel in each lane.

use std::ops::Range;

use bytemuck::Zeroable;
use fearless_simd::Simd;

use crate::cpu::format::Format;
use crate::cpu::lanes::{Lanes, Real, spill_order, two_to};
use crate::cpu::simd::{prefetch, with_simd};
use crate::pool::Plan;

/// Windows with more elements than this are summed with compensation.
const PLAIN_SUM_LIMIT: usize = 256;

/// The indices, out of `sources`, that target `index` out of `targets` covers.
fn window(index: usize, targets: usize, sources: usize) -> Range<usize> {
    let (index, targets, sources) = (index as u128, targets as u128, sources as u128);
    (index * sources / targets) as usize..((index + 1) * sources).div_ceil(targets) as usize
}

/// The height or the width of a pass.
pub(super) struct Axis {
    pub sources: usize,
    /// For each target, its sources.
    pub windows: Vec<Range<usize>>,
    /// In the backward pass, the extent of the forward window that each source is the gradient of.
    extents: Vec<f64>,
}

/// Where a pass divides and rounds.
#[derive(Clone, Copy, PartialEq)]
enum Rule {
    /// Divide by the area, and round at the end only.
    Accurate,
    /// PyTorch: divide by the height, then by the width. Backward, round after each of them and after each add.
    HeightThenWidth,
    /// PyTorch's backward pass with channels last: round the quotient by the area, and round after each add.
    RoundedShares,
}

pub(super) struct Pass {
    pub rows: Axis,
    pub columns: Axis,
    /// The stretches of target columns that share a window, and so their value.
    runs: Vec<Range<usize>>,
    backward: bool,
    rule: Rule,
    compensated: bool,
}

/// Consecutive source rows, from the window of one target row, with channels last.
pub(super) struct Strip<'a, T> {
    /// From the first row on.
    pub elements: &'a [T],
    pub rows: Range<usize>,
    pub window: Range<usize>,
    pub channels: usize,
    /// How far ahead of each element lies one that the next strip reads from memory.
    pub ahead: usize,
}

impl Pass {
    pub fn new<F: Format>(plan: Plan, source: [usize; 2], target: [usize; 2]) -> Self {
        let rule = match plan {
            // PyTorch takes an output of 1x1 as a mean, which rounds once.
            _ if !plan.compatible || (if plan.backward { source } else { target }) == [1, 1] => Rule::Accurate,
            Plan { backward: true, channels_last: true, .. } => Rule::RoundedShares,
            _ => Rule::HeightThenWidth,
        };
        let [rows, columns] = [0, 1].map(|axis| {
            let (sources, targets) = (source[axis], target[axis]);
            let extent = |index| window(index, sources, targets).len() as f64;
            let extents = if plan.backward { (0..sources).map(extent).collect() } else { Vec::new() };
            Axis { sources, windows: (0..targets).map(|index| window(index, targets, sources)).collect(), extents }
        });
        let mut end = 0;
        let runs = columns.windows.chunk_by(|a, b| a == b).map(|run| {
            end += run.len();
            end - run.len()..end
        });
        let longest = |axis: &Axis| axis.windows.iter().map(Range::len).max().unwrap_or(0);
        let compensated =
            rule == Rule::Accurate && !F::SPARE_DIGITS && longest(&rows) * longest(&columns) > PLAIN_SUM_LIMIT;
        Self { runs: runs.collect(), rows, columns, backward: plan.backward, rule, compensated }
    }

    /// Adds a strip to the sums of a target row, which wait in `partial` until the strip that ends the window.
    ///
    /// Returns whether some target may be infinite or NaN, and worth [`Pass::recompute`].
    pub fn add<F: Format>(&self, strip: &Strip<F::Stored>, partial: &mut Vec<F::Wide>, out: &mut [F::Stored]) -> bool {
        if strip.rows != strip.window {
            partial.resize(2 * self.runs.len() * strip.channels.next_multiple_of(F::LANES), F::Wide::zeroed());
        }
        let suspect = match (self.backward, strip.channels.is_multiple_of(F::LANES)) {
            (false, true) => with_simd!(simd => self.add_with::<_, F, false, true>(simd, strip, partial, out)),
            (false, false) => with_simd!(simd => self.add_with::<_, F, false, false>(simd, strip, partial, out)),
            (true, _) => with_simd!(simd => self.add_with::<_, F, true, false>(simd, strip, partial, out)),
        };
        suspect && self.rule == Rule::Accurate
    }

    #[inline(always)]
    fn add_with<S: Simd, F: Format, const BACKWARD: bool, const WHOLE: bool>(
        &self,
        simd: S,
        strip: &Strip<F::Stored>,
        partial: &mut [F::Wide],
        out: &mut [F::Stored],
    ) -> bool {
        let Strip { elements, channels, ahead, .. } = *strip;
        let (rule, compensated) = (if F::IS_16_BIT { self.rule } else { Rule::Accurate }, self.compensated);
        let (vectors, row_pitch) = (channels.div_ceil(F::LANES), self.columns.sources * channels);
        let zero = Lanes::<S, F>::splat(simd, F::Wide::zeroed());
        // A lone share of -0 keeps its sign, as in the gradient of a mean.
        let empty_sum = if BACKWARD && rule == Rule::Accurate { -zero } else { zero };
        let mut poison = zero;
        for (run_index, run) in self.runs.iter().enumerate() {
            let columns = self.columns.windows[run.start].clone();
            for channel in spill_order::<F>(channels) {
                let slot = 2 * (run_index * vectors * F::LANES + channel);
                let (mut sum, mut excess) = (empty_sum, zero);
                if strip.rows.start > strip.window.start {
                    sum = Lanes::load_wide(simd, &partial[slot..]);
                    excess = Lanes::load_wide(simd, &partial[slot + F::LANES..]);
                }
                for row in strip.rows.clone() {
                    let start = (row - strip.rows.start) * row_pitch + channel;
                    for column in columns.clone() {
                        let at = start + column * channels;
                        let mut value = Lanes::load_at::<WHOLE>(simd, elements, at);
                        if BACKWARD {
                            value = share(rule, value, self.rows.extents[row], self.columns.extents[column]);
                        } else {
                            prefetch(elements, at + ahead, F::LANES);
                        }
                        if compensated {
                            let (before, corrected) = (sum, value - excess);
                            sum = before + corrected;
                            excess = (sum - before) - corrected;
                        } else if BACKWARD && rule != Rule::Accurate {
                            sum = (sum + value).rounded();
                        } else {
                            sum = sum + value;
                        }
                    }
                }
                if strip.rows.end < strip.window.end {
                    sum.store_wide(&mut partial[slot..]);
                    excess.store_wide(&mut partial[slot + F::LANES..]);
                    continue;
                }
                if !BACKWARD {
                    let (height, width) = (strip.window.len() as isize as f64, columns.len() as isize as f64);
                    sum = match rule {
                        Rule::Accurate => sum / sum.constant(height * width),
                        _ => sum / sum.constant(height) / sum.constant(width),
                    };
                }
                poison = sum.mul_add(zero, poison);
                for column in run.clone() {
                    let at = column * channels + channel;
                    if BACKWARD {
                        // The next row is cold, and stores wait for their cache lines.
                        prefetch(out, at + self.columns.windows.len() * channels, F::LANES);
                    }
                    sum.store_at::<WHOLE>(out, at);
                }
            }
        }
        poison.is_nan().any()
    }

    /// One target of the accurate rule, scaled so that no partial sum overflows. `source` takes a row and a column.
    pub fn recompute(&self, row: usize, column: usize, source: &dyn Fn(usize, usize) -> f64) -> f64 {
        let (rows, columns) = (&self.rows.windows[row], &self.columns.windows[column]);
        let (mut sum, mut lost) = (0.0, 0.0);
        for row in rows.clone() {
            for column in columns.clone() {
                let area = if self.backward { self.rows.extents[row] * self.columns.extents[column] } else { 1.0 };
                let (before, term) = (sum, source(row, column) * two_to(-64) / area);
                sum += term;
                lost += if f64::abs(before) >= term.abs() { (before - sum) + term } else { (term - sum) + before };
            }
        }
        let area = if self.backward { 1.0 } else { (rows.len() * columns.len()) as f64 };
        (if f64::is_finite(sum) { sum + lost } else { sum }) / area * two_to(64)
    }
}

/// What each input of a window gets from the window's gradient. PyTorch casts its divisors to the storage dtype.
#[inline(always)]
fn share<S: Simd, F: Format>(rule: Rule, grad: Lanes<S, F>, height: f64, width: f64) -> Lanes<S, F> {
    let area = Lanes::splat(grad.simd(), F::Wide::from_f64(height * width));
    match rule {
        Rule::Accurate if F::SPARE_DIGITS => grad * grad.constant((height * width).recip()),
        Rule::Accurate => grad / area,
        Rule::RoundedShares => (grad / area.rounded()).rounded(),
        Rule::HeightThenWidth => {
            ((grad / grad.constant(height).rounded()).rounded() / grad.constant(width).rounded()).rounded()
        }
    }
}
