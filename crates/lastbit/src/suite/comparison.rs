//! The two tensors of an assertion, and what a tolerance on them lets through.

use lastbit_core::{DType, Format, Result, Tensor, ensure};

/// A suggested tolerance is this many times the largest difference that was seen, since other seeds give larger ones.
const HEADROOM: f64 = 1.5;
/// With fewer elements the largest difference says little of the next seed's, so the headroom is doubled.
const FEW: usize = 1024;
/// In float32 steps, how far right kernels that add in another order, or have another `exp`, may differ.
const INNER_STEPS: f64 = 8.0;
/// A suggested tolerance fails right kernels on fewer seeds than this.
const SAFE: f64 = 1e-4;

/// `|a - b| <= atol + rtol * |b|`, for each element.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tolerance {
    pub atol: f64,
    pub rtol: f64,
}

impl Tolerance {
    pub fn at(self, value: f64) -> f64 {
        self.atol + self.rtol * value.abs()
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Element {
    place: usize,
    pub expected: f64,
    /// How far a right kernel is from that.
    pub difference: f64,
    /// The larger of that, and how far the rounded truth is.
    worst: f64,
    /// The kernel's dtype cannot hold the truth.
    pub rounds: bool,
}

/// The elements that are finite on both sides.
pub struct Comparison {
    pub(super) elements: Vec<Element>,
    /// The narrower of the two tensors' formats. Integers have none.
    format: Option<Format>,
    /// Both tensors are rounded to that format, so they differ by whole steps.
    pub(super) is_shared: bool,
    /// Some element is rounded.
    rounds: bool,
    /// The mean size of an element.
    typical: f64,
    /// How many runs of the test the elements come from.
    pub(super) runs: usize,
    expected: Tensor,
}

impl Comparison {
    /// `right` is the result of a right kernel: the one under test if it passed, or else the rounded truth. The
    /// tensors may hold the results of several `runs`, on other seeds.
    pub fn new(expected: &Tensor, right: &Tensor, truth: &Tensor, runs: usize) -> Result<Self> {
        let shapes = [expected, right, truth].map(Tensor::shape);
        ensure!(shapes.iter().all(|shape| *shape == shapes[0]), "the tensors have different shapes: {shapes:?}");
        let (own, other) = (right.dtype().format(), expected.dtype().format());
        let columns = [expected, right, truth, &truth.cast(right.dtype())].map(Tensor::to_vec);
        let element = |place: usize| {
            let [expected, right, truth, rounded] = columns.each_ref().map(|column| column[place]);
            let difference = (right - expected).abs();
            Element {
                place,
                expected,
                difference,
                worst: difference.max((rounded - expected).abs()),
                rounds: rounded != truth,
            }
        };
        let elements: Vec<Element> = (0..expected.count())
            .map(element)
            .filter(|own| own.difference.is_finite() && own.worst.is_finite())
            .collect();
        let rounds = elements.iter().any(|own| own.rounds || own.worst > 0.0);
        let typical = elements.iter().map(|own| own.expected.abs()).sum::<f64>() / elements.len() as f64;
        let (format, is_shared) = (own.min(other), own == other);
        Ok(Self { elements, format, is_shared, rounds, typical, runs, expected: expected.clone() })
    }

    /// How far the last rounding alone can part the two tensors, at a value.
    pub(super) fn step(&self, value: f64) -> f64 {
        self.format.map_or(0.0, |format| format.ulp(value) * if self.is_shared { 1.0 } else { 0.5 })
    }

    /// The largest `e` for which the expected tensor times `1 + e` passes.
    pub fn scale_passed(&self, tolerance: Tolerance) -> f64 {
        tolerance.rtol + tolerance.atol / self.largest()
    }

    fn largest(&self) -> f64 {
        self.elements.iter().map(|own| own.expected.abs()).fold(0.0, f64::max)
    }

    /// The tightest tolerance that right kernels meet, of two digits. A test may have no relative term.
    pub fn tightest(&self, has_rtol: bool) -> Tolerance {
        // Small results are often what is left of a cancellation, so their errors are absolute.
        let large = self.elements.iter().filter(|own| has_rtol && own.expected.abs() >= self.typical);
        let rtol = large.map(|own| self.needed(own) / own.expected.abs()).fold(0.0, f64::max);
        let absolute = self.elements.iter().filter(|own| self.needed(own) > rtol * own.expected.abs());
        let atol = absolute.map(|own| self.needed(own)).fold(0.0, f64::max);
        let factor = self.factor_on(Tolerance { atol, rtol });
        Tolerance { atol: rounded_up(atol * factor), rtol: rounded_up(rtol * factor) }
    }

    /// The smallest factor on both terms with which right kernels meet a tolerance.
    pub fn factor_on(&self, tolerance: Tolerance) -> f64 {
        const GROWTH: f64 = 1.25;
        let least = self.elements.iter().map(|own| self.needed(own) / tolerance.at(own.expected)).fold(0.0, f64::max);
        let times = |factor| Tolerance { atol: tolerance.atol * factor, rtol: tolerance.rtol * factor };
        let mut factors = (0..64).map(|nth| least * GROWTH.powi(nth));
        factors.find(|&factor| self.failure_chance(times(factor)) < SAFE).unwrap_or(least)
    }

    /// What a tolerance must allow an element. The last rounding is bounded, and needs no headroom.
    fn needed(&self, own: &Element) -> f64 {
        let inner = if own.worst > self.step(own.expected) { self.headroom() * own.worst } else { 0.0 };
        inner.max(self.least(own))
    }

    /// For a measure of all elements together, such as a ratio of norms: by what factor the error is larger on one seed
    /// in a hundred.
    pub fn spread(&self) -> f64 {
        /// The normal distribution's 99th percentile.
        const DEVIATIONS: f64 = 2.33;
        let moment = |power| self.elements.iter().map(|own| own.difference.powi(power)).sum::<f64>();
        let (count, squares) = (self.elements.len() as f64, moment(2));
        let variance = (moment(4) / (squares * squares) - 1.0 / count).max(0.0);
        (1.0 + DEVIATIONS * variance.sqrt()).sqrt()
    }

    /// For such a measure: a float64 result with as much error as its limit should allow.
    pub fn roughest(&self) -> Tensor {
        /// The root mean square of one rounding's error, in steps, and a little more.
        const ROUNDING: f64 = 0.3;
        let (mut errors, factor) = (vec![0.0; self.expected.count()], self.headroom() * self.spread().max(1.0));
        for (nth, own) in self.elements.iter().enumerate() {
            let error = (factor * own.worst).max(ROUNDING * self.least(own));
            errors[own.place] = if nth.count_ones() % 2 == 0 { error } else { -error };
        }
        self.expected.map(DType::Float64, |place, value| value + errors[place])
    }

    fn headroom(&self) -> f64 {
        if self.elements.len() < FEW { 2.0 * HEADROOM } else { HEADROOM }
    }

    /// The difference that another right kernel may have, however small this one's is: a step of the result's dtype,
    /// or what another order of float32 sums gives.
    fn least(&self, own: &Element) -> f64 {
        let inside = self.format.filter(|_| self.rounds).map(|format| format.max(Format::Float32).ulp(1.0));
        let size = own.expected.abs().max(self.typical);
        inside.map_or(0.0, |unit| self.step(own.expected).max(INNER_STEPS * unit * size))
    }
}

/// To two digits.
fn rounded_up(value: f64) -> f64 {
    let nearest = |value: f64| format!("{value:.1e}").parse().unwrap_or(value);
    let unit = 10f64.powf(value.log10().floor() - 1.0);
    if nearest(value) >= value { nearest(value) } else { nearest(value + unit / 2.0) }
}
