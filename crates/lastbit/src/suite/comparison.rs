//! The two tensors of an assertion, and what a tolerance on them lets through.

use lastbit_core::{Format, Result, Tensor, ensure};

/// A suggested tolerance is this many times the largest difference that was seen, since other seeds give larger ones.
const HEADROOM: f64 = 1.5;
/// With fewer elements the largest difference says little of the next seed's, so the headroom is doubled.
const FEW: usize = 64;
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
}

impl Comparison {
    /// `right` is the result of a right kernel: the one under test if it passed, or else the rounded truth.
    pub fn new(expected: &Tensor, right: &Tensor, truth: &Tensor) -> Result<Self> {
        let shapes = [expected, right, truth].map(Tensor::shape);
        ensure!(shapes.iter().all(|shape| *shape == shapes[0]), "the tensors have different shapes: {shapes:?}");
        let (own, other) = (right.dtype().format(), expected.dtype().format());
        let rounded = truth.cast(right.dtype()).to_vec();
        let values = expected.to_vec().into_iter().zip(right.to_vec()).zip(truth.to_vec().into_iter().zip(rounded));
        let element = |((expected, right), (truth, rounded)): ((f64, f64), (f64, f64))| {
            let difference = (right - expected).abs();
            Element {
                expected,
                difference,
                worst: difference.max((rounded - expected).abs()),
                rounds: rounded != truth,
            }
        };
        let elements = values.map(element).filter(|own| own.difference.is_finite() && own.worst.is_finite()).collect();
        Ok(Self { elements, format: own.min(other), is_shared: own == other })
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
        self.elements.iter().map(|own| own.expected.abs()).fold(f64::MIN_POSITIVE, f64::max)
    }

    /// The tightest tolerance that right kernels meet, of two digits. A test may have only one of the two terms.
    pub fn tightest(&self, has_atol: bool, has_rtol: bool) -> Tolerance {
        let headroom = if self.elements.len() < FEW { 2.0 * HEADROOM } else { HEADROOM };
        let needed = |own: &Element| (headroom * own.worst).max(if own.rounds { self.step(own.expected) } else { 0.0 });
        let typical = self.elements.iter().map(|own| own.expected.abs()).sum::<f64>() / self.elements.len() as f64;
        // Small results are often what is left of a cancellation, so their errors are absolute.
        let is_relative =
            |own: &&Element| has_rtol && own.expected != 0.0 && (!has_atol || own.expected.abs() >= typical);
        let relative = self.elements.iter().filter(is_relative).map(|own| needed(own) / own.expected.abs());
        let rtol = relative.fold(0.0, f64::max);
        let absolute = self.elements.iter().filter(|own| has_atol && needed(own) > rtol * own.expected.abs());
        let atol = absolute.map(needed).fold(0.0, f64::max);
        let widened = (0..24).map(|nth| {
            let factor = 1.25f64.powi(nth);
            Tolerance { atol: rounded_up(atol * factor), rtol: rounded_up(rtol * factor) }
        });
        let is_safe = |tolerance: &Tolerance| self.failure_chance(*tolerance) < SAFE;
        widened.clone().find(is_safe).or(widened.last()).unwrap_or(Tolerance { atol, rtol })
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

    /// For such a measure: the factor on this run's error that its limit should allow.
    pub fn headroom(&self) -> f64 {
        let squares = |of: fn(&Element) -> f64| self.elements.iter().map(|own| of(own).powi(2)).sum::<f64>();
        let beyond = (squares(|own| own.worst) / squares(|own| own.difference)).sqrt();
        HEADROOM * self.spread() * if beyond.is_finite() { beyond } else { 1.0 }
    }
}

/// To two digits.
fn rounded_up(value: f64) -> f64 {
    let nearest = |value: f64| format!("{value:.1e}").parse().unwrap_or(value);
    let unit = 10f64.powf(value.log10().floor() - 1.0);
    if nearest(value) >= value { nearest(value) } else { nearest(value + unit / 2.0) }
}
