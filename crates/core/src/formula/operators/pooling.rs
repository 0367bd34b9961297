//! Pooling over the last axes, as a reduction over gathered windows.

use crate::formula::{Builder, Choice, Fold, Id, Map};
use crate::{Result, ensure};

/// The windows along one axis.
#[derive(Debug, Clone)]
pub struct Windows {
    /// The size of the axis that they lie on.
    size: usize,
    /// Each window's positions.
    members: Vec<Vec<usize>>,
    /// What an average divides each window by.
    divisors: Vec<usize>,
}

impl Windows {
    /// Window `k` covers `floor(k * size / count)` up to `ceil((k + 1) * size / count)`.
    pub fn adaptive(size: usize, count: usize) -> Self {
        let members: Vec<Vec<usize>> =
            (0..count).map(|k| (k * size / count..((k + 1) * size).div_ceil(count)).collect()).collect();
        Self { size, divisors: members.iter().map(Vec::len).collect(), members }
    }

    pub fn sliding(
        size: usize,
        count: usize,
        [kernel, stride, padding, dilation]: [usize; 4],
        count_padding: bool,
    ) -> Self {
        let padded =
            |k: usize| (0..kernel).map(move |tap| k * stride + tap * dilation).filter(|&at| at < size + 2 * padding);
        let inside = |k| padded(k).filter_map(|at| at.checked_sub(padding)).filter(|&at| at < size).collect();
        let members: Vec<Vec<usize>> = (0..count).map(inside).collect();
        let divisors = (0..count).map(|k| if count_padding { padded(k).count() } else { members[k].len() }).collect();
        Self { size, members, divisors }
    }

    /// For each position, the windows that hold it.
    fn transposed(&self) -> Self {
        let mut members = vec![Vec::new(); self.size];
        for (window, positions) in self.members.iter().enumerate() {
            positions.iter().for_each(|&position| members[position].push(window));
        }
        Self { size: self.members.len(), members, divisors: Vec::new() }
    }

    fn width(&self) -> usize {
        self.members.iter().map(Vec::len).max().unwrap_or(0).max(1)
    }
}

/// Windows for each of the last axes.
#[derive(Debug, Clone)]
pub struct Pooling(pub Vec<Windows>);

impl Pooling {
    fn counts(&self) -> Vec<usize> {
        self.0.iter().map(|axis| axis.members.len()).collect()
    }
}

impl Builder {
    /// The axes of `x` before the pooled ones.
    fn leading(&self, x: Id, pooling: &Pooling) -> Result<Vec<usize>> {
        let (shape, sizes) = (self.shape(x), pooling.0.iter().map(|axis| axis.size).collect::<Vec<_>>());
        ensure!(shape.ends_with(&sizes), "cannot pool shape {shape:?} with windows over {sizes:?}");
        Ok(shape[..shape.len() - sizes.len()].to_vec())
    }

    /// `x` as `[plane, member of the window, window]`, members in row-major order.
    fn unfolded(&self, x: Id, pooling: &Pooling, fill: f64) -> Result<Id> {
        let leading = self.leading(x, pooling)?;
        let (planes, rank) = (leading.iter().product(), pooling.0.len());
        let (mut spread, mut shape) = (x, vec![planes]);
        // The last axis goes first, so that the nodes nearest the result split the fewest runs.
        for (axis, windows) in pooling.0.iter().enumerate().rev() {
            let table = (0..windows.width()).flat_map(|k| windows.members.iter().map(move |w| w.get(k).copied()));
            spread = self.take(spread, leading.len() + axis, table, fill)?;
            shape.splice(1..1, [windows.width(), windows.members.len()]);
        }
        let order: Vec<usize> =
            [0].into_iter().chain((1..=2 * rank).step_by(2)).chain((2..=2 * rank).step_by(2)).collect();
        let lined_up = self.permute(self.reshape(spread, &shape)?, &order)?;
        let width = pooling.0.iter().map(Windows::width).product();
        self.reshape(lined_up, &[planes, width, pooling.counts().iter().product()])
    }

    fn pooled(&self, x: Id, pooling: &Pooling, value: Id) -> Result<Id> {
        self.reshape(value, &[self.leading(x, pooling)?, pooling.counts()].concat())
    }

    fn window_sums(&self, x: Id, pooling: &Pooling) -> Result<Id> {
        self.pooled(x, pooling, self.sum(self.unfolded(x, pooling, 0.0)?, &[1])?)
    }

    /// Each window's area, as a product over the axes.
    fn areas(&self, pooling: &Pooling, divisor: Option<f64>) -> Result<Id> {
        if let Some(divisor) = divisor {
            return self.constant(divisor, &[], true);
        }
        let rank = pooling.0.len();
        let mut area = None;
        for (axis, windows) in pooling.0.iter().enumerate() {
            let naturals = self.positions(&[windows.divisors.iter().max().map_or(1, |most| most + 1)])?;
            let sides = self.take(naturals, 0, windows.divisors.iter().copied().map(Some), 0.0)?;
            let name = ["window width", "window height", "window depth"].get(rank - 1 - axis).unwrap_or(&"window side");
            let mut shape = vec![1; rank - axis];
            shape[0] = windows.divisors.len();
            let sides = self.reshape(self.label(sides, name), &shape)?;
            area = Some(area.map_or(Ok(sides), |area| self.mul(area, sides))?);
        }
        area.map_or_else(|| self.constant(1.0, &[], true), Ok)
    }

    pub fn average_pool(&self, x: Id, pooling: &Pooling, divisor: Option<f64>) -> Result<Id> {
        self.div(self.label(self.window_sums(x, pooling)?, "window sum"), self.areas(pooling, divisor)?)
    }

    pub fn average_pool_backward(&self, grad: Id, pooling: &Pooling, divisor: Option<f64>) -> Result<Id> {
        self.spread(self.label(self.div(grad, self.areas(pooling, divisor)?)?, "share"), pooling)
    }

    /// Gives each position the sum of the values of the windows that hold it.
    fn spread(&self, values: Id, pooling: &Pooling) -> Result<Id> {
        self.window_sums(values, &Pooling(pooling.0.iter().map(Windows::transposed).collect()))
    }

    /// For each plane and window, which member is the largest; and each member's position in its plane.
    fn winners(&self, x: Id, pooling: &Pooling) -> Result<(Id, Id)> {
        let members = self.unfolded(x, pooling, f64::NEG_INFINITY)?;
        let plane = self.positions(&pooling.0.iter().map(|axis| axis.size).collect::<Vec<_>>())?;
        let places = self.expand(self.unfolded(plane, pooling, 0.0)?, &self.shape(members))?;
        Ok((self.select(members, 1, 1, true)?, places))
    }

    /// The maxima, and their positions within each plane.
    pub fn max_pool(&self, x: Id, pooling: &Pooling) -> Result<(Id, Id)> {
        let maxima = self.reduce(Fold::Max, self.unfolded(x, pooling, f64::NEG_INFINITY)?, &[1])?;
        let (winners, places) = self.winners(x, pooling)?;
        let indices = self.gather(places, 1, winners)?;
        let plane = pooling.0.iter().map(|axis| axis.size).product();
        let keys = self.reshape(x, &[self.shape(places)[0], 1, plane])?;
        self.allow_ties(Choice { keys, indices, axis: 2, distinct: false });
        Ok((self.pooled(x, pooling, maxima)?, self.pooled(x, pooling, indices)?))
    }

    /// Goes through each window's members, so that doubt about a winner stays within its window.
    pub fn max_pool_backward(&self, grad: Id, x: Id, pooling: &Pooling) -> Result<Id> {
        let (winners, places) = self.winners(x, pooling)?;
        let shape = self.shape(places);
        let won = self.equal(self.positions(&[shape[1], 1])?, winners)?;
        let shares = self.mul(won, self.reshape(grad, &self.shape(winners))?)?;
        let flat = |id| self.reshape(id, &[shape[0], shape[1] * shape[2]]);
        let zeros = self.constant(0.0, &[shape[0], pooling.0.iter().map(|axis| axis.size).product()], false)?;
        let places = self.unary(Map::Settled, flat(places)?)?;
        self.reshape(self.scatter(zeros, 1, places, flat(shares)?, true)?, &self.shape(x))
    }
}
