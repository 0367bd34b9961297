//! Interpolation along one axis, as a weighted sum of neighbours, and its transpose.

use serde::Deserialize;

use crate::formula::{Builder, Id, Map};
use crate::{Result, ensure};

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interpolation {
    Nearest,
    NearestExact,
    Linear,
    Cubic,
}

/// From an axis of `sources` elements to one of `targets`, with PyTorch's conventions.
#[derive(Debug, Clone, Copy)]
pub struct Resampling {
    pub mode: Interpolation,
    pub sources: usize,
    pub targets: usize,
    pub scale: Option<f64>,
    pub align_corners: bool,
}

/// The parameter of the cubic convolution kernel.
const SHARPNESS: f64 = -0.75;

impl Resampling {
    /// Source positions per target position.
    fn ratio(&self) -> f64 {
        match self.scale.filter(|scale| *scale > 0.0) {
            _ if self.align_corners => (self.sources - 1) as f64 / (self.targets.max(2) - 1) as f64,
            Some(scale) => 1.0 / scale,
            None => self.sources as f64 / self.targets as f64,
        }
    }

    /// The source at or before a target. Which one is nearest is decided in float32, as kernels do.
    fn anchor(&self, target: usize) -> isize {
        let (ratio, at) = (self.ratio(), target as f64);
        let position = match self.mode {
            Interpolation::Nearest => f64::from(at as f32 * ratio as f32),
            Interpolation::NearestExact => f64::from(((at + 0.5) * f64::from(ratio as f32)) as f32),
            _ if self.align_corners => at * ratio,
            Interpolation::Linear => ((at + 0.5) * ratio - 0.5).max(0.0),
            Interpolation::Cubic => (at + 0.5) * ratio - 0.5,
        };
        position.floor() as isize
    }
}

impl Builder {
    /// Each neighbour's offset from the anchor, and its weight for every target.
    fn neighbours(&self, how: &Resampling) -> Result<Vec<(isize, Option<Id>)>> {
        if matches!(how.mode, Interpolation::Nearest | Interpolation::NearestExact) {
            return Ok(vec![(0, None)]);
        }
        let targets = self.positions(&[how.targets])?;
        let mut position = match how.align_corners {
            true => self.mul(self.unary(Map::Cast, self.constant(how.ratio(), &[], false)?)?, targets)?,
            false => self.sub(self.mul(self.add(targets, 0.5)?, how.ratio())?, 0.5)?,
        };
        if how.mode == Interpolation::Linear {
            position = self.map(Map::Max, &[position.into(), 0.0.into()])?;
        }
        let lifted = (0..how.targets).map(|target| Some((how.anchor(target) + 1) as usize));
        let naturals = self.positions(&[(how.anchor(how.targets - 1) + 2) as usize])?;
        let t = self.sub(position, self.sub(self.take(naturals, 0, lifted, 0.0)?, 1.0)?)?;
        let rest = self.sub(1.0, t)?;
        if how.mode == Interpolation::Linear {
            return Ok(vec![(0, Some(rest)), (1, Some(t))]);
        }
        let cubic = |x: Id, [first, others @ ..]: [f64; 4]| {
            let start = self.constant(first, &[], false);
            others.into_iter().fold(start, |sum, coefficient| self.add(self.mul(sum?, x)?, coefficient)).map(Some)
        };
        let near = |x| cubic(x, [SHARPNESS + 2.0, -(SHARPNESS + 3.0), 0.0, 1.0]);
        let far = |x| cubic(self.add(x, 1.0)?, [1.0, -5.0, 8.0, -4.0].map(|coefficient| coefficient * SHARPNESS));
        Ok(vec![(-1, far(t)?), (0, near(t)?), (1, near(rest)?), (2, far(rest)?)])
    }

    /// With `transposed`, `x` has the targets' size and the result the sources'.
    pub fn resample(&self, x: Id, axis: usize, how: &Resampling, transposed: bool) -> Result<Id> {
        ensure!(how.sources > 0 && how.targets > 0, "cannot interpolate an empty axis");
        let rank = self.shape_with(x, axis)?.len();
        let mut along = vec![1; rank - axis];
        along[0] = how.targets;
        let neighbours = self.neighbours(how)?;
        let source = |target, offset: isize| (how.anchor(target) + offset).clamp(0, how.sources as isize - 1) as usize;
        let mut terms = Vec::new();
        for &(offset, weight) in &neighbours {
            let values = if transposed {
                x
            } else {
                self.take(x, axis, (0..how.targets).map(|at| Some(source(at, offset))), 0.0)?
            };
            terms.push(weight.map_or(Ok(values), |weight| self.mul(values, self.reshape(weight, &along)?))?);
        }
        if !transposed {
            return terms[1..].iter().try_fold(terms[0], |sum, &term| self.add(sum, term));
        }
        let places =
            neighbours.iter().flat_map(|&(offset, _)| (0..how.targets).map(move |at| Some(source(at, offset))));
        let updates = self.concat(&terms, axis)?;
        along[0] *= neighbours.len();
        let index = self.reshape(self.take(self.positions(&[how.sources])?, 0, places, 0.0)?, &along)?;
        let zeros = self.constant(0.0, &self.resized(x, axis, how.sources)?, false)?;
        self.scatter(zeros, axis, self.expand(index, &self.shape(updates))?, updates, true)
    }
}
