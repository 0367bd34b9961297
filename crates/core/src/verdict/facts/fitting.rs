//! Finds the number with which an edit comes nearest to a kernel, by least squares over all elements.

use crate::numbers::Short;
use crate::verdict::limits::{FORM_LEAVES, NOTHING_LEFT};
use crate::verdict::measure::{Point, Residual};

/// Gauss-Newton steps. One is enough where the number enters linearly.
const STEPS: usize = 10;

/// The output near one value of the number: its values there, and their slopes.
struct Line<'a> {
    residual: &'a Residual,
    number: f64,
    values: Vec<f64>,
    slopes: Vec<f64>,
}

impl Line<'_> {
    fn at(&self, number: f64) -> Vec<f64> {
        self.values.iter().zip(&self.slopes).map(|(value, slope)| value + slope * (number - self.number)).collect()
    }

    /// The change from `number` that takes most from the squares of `gap`.
    fn step(&self, number: f64, gap: impl Fn(&Point, f64) -> Option<f64>) -> f64 {
        let (mut along, mut squares) = (0.0, 0.0);
        for ((point, value), slope) in self.residual.points.iter().zip(self.at(number)).zip(&self.slopes) {
            let weight = Residual::weight(point);
            if let Some((gap, slope)) = gap(point, value).map(|gap| (gap / weight, slope / weight))
                && (gap * gap + slope * slope).is_finite()
            {
                (along, squares) = (along + gap * slope, squares + slope * slope);
            }
        }
        if squares > 0.0 { along / squares } else { 0.0 }
    }

    /// Plain least squares, and from there on only what the output's own rounding does not account for.
    fn best(&self) -> f64 {
        let excess = |point: &Point, value: f64| {
            Some(self.residual.excess(point, value).copysign(point.actual - value)).filter(|gap| *gap != 0.0)
        };
        let plain = self.number + self.step(self.number, |point, value| Some(point.actual - value));
        (0..STEPS / 2).fold(plain, |number, _| number + self.step(number, excess))
    }
}

/// The number with the fewest digits that leaves as little as the best.
fn shortest(best: f64, left: impl Fn(f64) -> f64) -> f64 {
    let enough = 1.1 * left(best) + NOTHING_LEFT / 10.0;
    let rounded = (1..10).filter_map(|digits| Short(best, digits).to_string().parse().ok());
    [0.0].into_iter().chain(rounded).find(|&number| left(number) <= enough).unwrap_or(best)
}

/// Like [`fit`], for a number that has no slope to follow: in thirds of an octave, and then by ever smaller steps.
pub fn search(residual: &Residual, start: f64, values: &dyn Fn(f64) -> Option<Vec<f64>>) -> Option<f64> {
    let left = |number: f64| values(number).map_or(f64::INFINITY, |values| residual.left_by(&values));
    let least = |a: (f64, f64), number: f64| Some((left(number), number)).filter(|b| b.0 < a.0).unwrap_or(a);
    let coarse = (-21..=12).map(|thirds| start * (f64::from(thirds) / 3.0).exp2()).fold((1.0, start), least);
    let refine = |best: (f64, f64), halvings: i32| {
        [-1.0, 1.0].map(|sign| best.1 * (sign * 0.5f64.powi(halvings)).exp2()).into_iter().fold(best, least)
    };
    // A limit that is near its old value shows only in the small steps.
    let rough = (2..=4).fold(coarse, refine);
    let (remaining, best) = (5..=2 * STEPS as i32).take_while(|_| rough.0 < 1.0).fold(rough, refine);
    (remaining < FORM_LEAVES).then(|| shortest(best, left))
}

/// `values` gives the output for a number; at `start` it is the truth. None if no number comes near.
pub fn fit(residual: &Residual, start: f64, values: &dyn Fn(f64) -> Option<Vec<f64>>) -> Option<f64> {
    let line = |number: f64, here: Vec<f64>| {
        // Small beside the number, yet large enough to show in float64 where the number is an epsilon.
        let step = 1e-5 * number.abs() + 1e-13;
        let slope =
            |(there, here): (f64, &f64)| Some((there - here) / step).filter(|slope| slope.is_finite()).unwrap_or(0.0);
        Some(Line {
            residual,
            number,
            slopes: values(number + step)?.into_iter().zip(&here).map(slope).collect(),
            values: here,
        })
    };
    let (mut near, mut left) = (line(start, residual.truth())?, 1.0);
    for _ in 0..STEPS {
        let best = near.best();
        let promised = residual.left_by(&near.at(best));
        if promised > (1.0 - FORM_LEAVES / 2.0) * left {
            break;
        }
        // Where the whole step overshoots, a part of it may help.
        let mut shorter = [1.0, 0.5, 0.125].into_iter().map(|share| near.number + share * (best - near.number));
        let tried = |number: f64| values(number).map(|there| (residual.left_by(&there), number, there));
        let Some((less, number, there)) = shorter.find_map(|number| tried(number).filter(|tried| tried.0 < left))
        else {
            break;
        };
        (near, left) = (line(number, there)?, less);
        if left < NOTHING_LEFT / 100.0 {
            break;
        }
    }
    (left < FORM_LEAVES).then(|| shortest(near.best(), |number| residual.left_by(&near.at(number))))
}
