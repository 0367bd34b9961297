//! What a random reference gives for each element of one output, and the statistics of a run beside that.

use std::collections::BTreeMap;

use crate::numbers::format::exponent_of;
use crate::tensor::row_major_strides;
use crate::verdict::effort::CHANCE_RUNS;
use crate::verdict::limits::{CHANCE_DEVIATIONS, RANDOM_ROUNDINGS, RANDOM_WIDE_ROUNDINGS};
use crate::verdict::measure::{dot, median, root_mean_square};
use crate::{Format, Tensor};

/// Block lengths at which a kernel may start its random numbers afresh.
const PERIODS: [usize; 9] = [32, 64, 128, 256, 512, 1024, 2048, 4096, 8192];

/// In the order in which a failure is told.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Statistic {
    Specials,
    /// How far the values are from the nearest possible ones, as a share of those.
    Level,
    Strays,
    /// The lean to the value that is further from zero, and to the greater one.
    Size,
    Sign,
    /// The former, where its odds lie in one quarter of their range.
    Odds(usize),
    Spread,
    /// Other values at elements that never changed.
    Unseen,
    Agreement(usize),
    Neighbours {
        axis: usize,
    },
    Period(usize),
    Lines {
        axis: usize,
    },
    /// The share of a sampler's draws that the reference makes about this often. Zero is for those that it never made.
    Likelihood(f64),
    /// The share of its draws that lie in one part of the reference's, in the order of their values.
    Order,
    /// The share of its draws that equal the one before.
    Repeats,
}

#[derive(Clone, Copy)]
struct Element {
    low: f64,
    high: f64,
    /// Of the first runs and of the later ones. The first say which elements are alike, and the later what to expect.
    sums: [f64; 2],
    has_third_value: bool,
}

impl Element {
    fn size(self) -> f64 {
        self.low.abs().max(self.high.abs())
    }

    /// From 0 at the value nearer zero to 1 at the other.
    fn place(self, value: f64) -> f64 {
        let above = (value - self.low) / (self.high - self.low);
        if self.high.abs() >= self.low.abs() { above } else { 1.0 - above }
    }
}

pub struct Outcomes {
    elements: Vec<Element>,
    shape: Vec<usize>,
    format: Option<Format>,
    /// What rounding may move a value by: as a share of it, and in all.
    slack: (f64, f64),
    /// By the exponent of an element's size, the largest distance between two values up to there.
    gaps: BTreeMap<i32, f64>,
    /// The number of elements whose values are further apart than rounding.
    pub random: usize,
    pub is_two_valued: bool,
    /// How often the value further from zero is taken.
    pub rate: f64,
}

pub struct Scored {
    /// Each with its value, and the least deviation that it is taken to have.
    pub statistics: Vec<(Statistic, f64, f64)>,
    /// Equal only for runs with the same draws.
    pub signature: f64,
    /// For each element, its place between its two ends less the expected one.
    leans: Vec<f64>,
    finest: f64,
}

impl Outcomes {
    pub fn new(like: &Tensor) -> Self {
        let unseen = Element { low: f64::NAN, high: f64::NAN, sums: [0.0; 2], has_third_value: false };
        let (elements, shape, format) = (vec![unseen; like.count()], like.shape().to_vec(), like.dtype().format());
        Self {
            elements,
            shape,
            format,
            slack: (0.0, 0.0),
            gaps: BTreeMap::new(),
            random: 0,
            is_two_valued: true,
            rate: 0.0,
        }
    }

    pub fn add(&mut self, values: &[f64], is_first: bool) {
        for (own, &value) in self.elements.iter_mut().zip(values) {
            own.has_third_value |= own.low < own.high && value != own.low && value != own.high;
            (own.low, own.high) = (own.low.min(value), own.high.max(value));
            own.sums[usize::from(!is_first)] += value;
        }
    }

    /// After the last run.
    pub fn settle(&mut self, storage: Format) {
        let varied = || self.elements.iter().filter(|own| own.low < own.high && own.size().is_finite());
        self.is_two_valued = 16 * varied().filter(|own| own.has_third_value).count() <= varied().count();
        // Between neighbouring values of a format, rounding is itself what is random.
        let is_wider_than_steps =
            |format: Format| median(varied().map(|own| (own.high - own.low) / format.ulp(own.size()))) > 2.0;
        if self.format.is_some_and(is_wider_than_steps) {
            let share = RANDOM_ROUNDINGS * storage.unit_roundoff();
            let scale = root_mean_square(varied().map(|own| own.size()));
            let least = (share / 4.0).max(RANDOM_WIDE_ROUNDINGS * storage.max(Format::Float32).unit_roundoff());
            self.slack = (share, least * scale);
        }
        let mut gaps = BTreeMap::new();
        for own in varied() {
            let gap: &mut f64 = gaps.entry(exponent_of(own.size())).or_default();
            *gap = gap.max(own.high - own.low);
        }
        gaps.values_mut().fold(0.0, |largest, gap| {
            *gap = gap.max(largest);
            *gap
        });
        let random = || self.elements.iter().filter(|own| self.is_random(own));
        let places = random().map(|own| own.place((own.sums[0] + own.sums[1]) / (2 * CHANCE_RUNS) as f64)).sum::<f64>();
        let count = random().count();
        (self.gaps, self.random, self.rate) = (gaps, count, places / count.max(1) as f64);
    }

    fn slack(&self, own: &Element) -> f64 {
        self.slack.0 * own.size() + self.slack.1
    }

    fn is_random(&self, own: &Element) -> bool {
        own.high - own.low > 4.0 * self.slack(own) && own.size().is_finite()
    }

    /// How far a value that no run gave may lie from those that were given.
    fn reach(&self, own: &Element) -> f64 {
        match own.high - own.low {
            gap if !self.is_two_valued => CHANCE_DEVIATIONS * gap + self.gaps.values().next().copied().unwrap_or(0.0),
            gap if gap > 0.0 => 0.0,
            _ => {
                let near = self.gaps.range(..=exponent_of(own.size()) + 1).next_back().or(self.gaps.iter().next());
                near.map_or(0.0, |(_, gap)| 2.0 * gap)
            }
        }
    }

    pub fn score(&self, values: &[f64]) -> Scored {
        let [mut specials, mut strays, mut unseen, mut off, mut level, mut sign, mut blur] = [0.0; 7];
        let (mut leans, mut odds) = (vec![0.0; values.len()], [0.0; 4]);
        for ((own, &value), lean) in self.elements.iter().zip(values).zip(&mut leans) {
            if !(value + own.size()).is_finite() {
                let was_given =
                    value == own.low || value == own.high || (value.is_nan() && (own.sums[0] + own.sums[1]).is_nan());
                specials += f64::from(!was_given);
                continue;
            }
            let is_low = (value - own.low).abs() <= (value - own.high).abs();
            let nearest = if !self.is_two_valued {
                value.clamp(own.low, own.high)
            } else if is_low {
                own.low
            } else {
                own.high
            };
            let distance = (value - nearest).abs() - self.slack(own);
            strays +=
                f64::from(distance > 0.0 && distance > self.reach(own) && !(self.is_two_valued && own.has_third_value));
            unseen += f64::from(distance > 0.0 && own.low == own.high);
            if !self.is_random(own) {
                continue;
            }
            // A value that is far too large or small is still the one that is not zero.
            let kept = if own.low == 0.0 || own.high == 0.0 {
                (own.low + own.high) * f64::from(value != 0.0)
            } else {
                nearest
            };
            (off, level) = (off + (value - kept) * kept, level + kept * kept);
            let [first, later] = own.sums.map(|sum| own.place(sum / CHANCE_RUNS as f64));
            *lean = own.place(if self.is_two_valued { nearest } else { value }).clamp(-4.0, 4.0) - later;
            *lean = if lean.is_finite() { *lean } else { 0.0 };
            sign += if own.high.abs() >= own.low.abs() { *lean } else { -*lean };
            odds[((4.0 * first) as usize).min(3)] += *lean;
            blur += if self.is_two_valued { 0.0 } else { self.slack(own) / (own.high - own.low) };
        }
        let count = self.random.max(1) as f64;
        let finest = (1.0 + blur / CHANCE_DEVIATIONS) / count;
        let level = if self.is_two_valued && self.slack.0 > 0.0 { off / level.max(f64::MIN_POSITIVE) } else { 0.0 };
        // A constant may be rounded twice.
        let finest_level = (2.0 * self.slack.0 / RANDOM_ROUNDINGS)
            .max(RANDOM_WIDE_ROUNDINGS * Format::Float32.unit_roundoff())
            / CHANCE_DEVIATIONS;
        let mut statistics = vec![
            (Statistic::Specials, specials, 0.1),
            (Statistic::Level, level, finest_level),
            (Statistic::Strays, strays, 0.25),
        ];
        let means = [(Statistic::Size, leans.iter().sum()), (Statistic::Sign, sign)].into_iter();
        let means = means.chain([3, 0, 2, 1].map(|quarter| (Statistic::Odds(quarter), odds[quarter])));
        let means = means.chain([(Statistic::Spread, dot(&leans, &leans)), (Statistic::Unseen, unseen)]);
        statistics
            .extend(means.chain(self.repetitions(&leans)).map(|(statistic, total)| (statistic, total / count, finest)));
        statistics.extend(self.lines(&leans).map(|(statistic, largest)| (statistic, largest, 0.25 + blur / count)));
        let signature = leans.iter().zip(1..).map(|(lean, nth)| lean * f64::from(nth).sqrt()).sum();
        Scored { statistics, signature, leans, finest }
    }

    fn axes(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let axes = self.shape.iter().zip(row_major_strides(&self.shape)).enumerate();
        axes.map(|(axis, (&size, span))| (axis, size, span as usize)).filter(|(_, size, _)| *size > 1)
    }

    fn repetitions(&self, leans: &[f64]) -> impl Iterator<Item = (Statistic, f64)> {
        let neighbours = self.axes().map(|(axis, _, span)| (Statistic::Neighbours { axis }, span));
        let lags = neighbours.chain(PERIODS.map(|length| (Statistic::Period(length), length)));
        lags.filter(|(_, lag)| *lag < leans.len()).map(|(statistic, lag)| (statistic, dot(leans, &leans[lag..])))
    }

    /// For each axis, the largest lean of the elements at one index, where chance gives about a half.
    fn lines(&self, leans: &[f64]) -> impl Iterator<Item = (Statistic, f64)> {
        self.axes().map(|(axis, size, span)| {
            let mut sums = vec![0.0; size];
            leans.chunks(span).zip((0..size).cycle()).for_each(|(part, index)| sums[index] += part.iter().sum::<f64>());
            let largest = sums.into_iter().fold(0.0, |largest: f64, sum| largest.max(sum.abs()));
            (Statistic::Lines { axis }, largest / ((leans.len() / size) as f64).sqrt())
        })
    }
}

impl Scored {
    /// Adds how far its draws are those of another output, as a gradient's must be.
    pub fn relate_to(&mut self, other: &Self, output: usize) {
        if self.leans.len() == other.leans.len() {
            let agreement = dot(&self.leans, &other.leans) / self.leans.len() as f64;
            self.statistics.push((Statistic::Agreement(output), agreement, self.finest.max(other.finest)));
        }
    }

    pub fn without_elements(self) -> Self {
        Self { leans: Vec::new(), ..self }
    }
}
