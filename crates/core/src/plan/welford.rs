//! Welford's update of a mean and of the sum of squared deviations, and Chan's merge of two such states.
//! The steps are written once, for numbers and for source text.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::formula::Map;
use crate::plan::tree::{Run, Tree};

/// Float32 arithmetic on some kind of value.
pub(crate) trait Calculator {
    type Value: Clone;

    fn constant(&self, value: f64) -> Self::Value;

    /// Of add, sub, mul and div.
    fn apply(&self, map: Map, a: &Self::Value, b: &Self::Value) -> Self::Value;

    /// `a * b + c`, rounded once.
    fn fused(&self, a: &Self::Value, b: &Self::Value, c: &Self::Value) -> Self::Value;
}

/// The count, the mean, and the sum of squared deviations.
pub(crate) type State<V> = [V; 3];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Moment {
    Mean = 1,
    Squares = 2,
}

impl Moment {
    /// Its true value.
    pub fn of(self, terms: &[f64]) -> f64 {
        let mean = terms.iter().sum::<f64>() / terms.len() as f64;
        if self == Self::Mean { mean } else { terms.iter().map(|x| (x - mean) * (x - mean)).sum() }
    }
}

/// Where a merge adds its correction `delta^2 * na * nb / n`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Correction {
    /// To the second sum of squares.
    First,
    /// To both, as `delta^2 * na` times the share.
    Last,
    /// To both, as `delta * na` times the step of the mean.
    FromStep,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Style {
    /// An update multiplies by the reciprocal of the count.
    pub reciprocal: bool,
    pub fused: bool,
    pub correction: Correction,
}

/// A reduction that gives a moment of its terms. Its tree says which terms update a state and which states merge.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Welford {
    pub moment: Moment,
    /// At the top of the tree, which is often scalar code, and below it.
    pub styles: [Style; 2],
}

impl Style {
    fn multiply_add<C: Calculator>(self, c: &C, a: &C::Value, b: &C::Value, addend: &C::Value) -> C::Value {
        if self.fused { c.fused(a, b, addend) } else { c.apply(Map::Add, addend, &c.apply(Map::Mul, a, b)) }
    }

    pub fn update<C: Calculator>(
        self,
        c: &C,
        [count, mean, squares]: &State<C::Value>,
        x: &C::Value,
    ) -> State<C::Value> {
        let (count, delta) = (c.apply(Map::Add, count, &c.constant(1.0)), c.apply(Map::Sub, x, mean));
        let mean = match self.reciprocal {
            true => self.multiply_add(c, &delta, &c.apply(Map::Div, &c.constant(1.0), &count), mean),
            false => c.apply(Map::Add, mean, &c.apply(Map::Div, &delta, &count)),
        };
        let squares = self.multiply_add(c, &delta, &c.apply(Map::Sub, x, &mean), squares);
        [count, mean, squares]
    }

    pub fn merge<C: Calculator>(self, c: &C, a: &State<C::Value>, b: &State<C::Value>) -> State<C::Value> {
        let (count, delta) = (c.apply(Map::Add, &a[0], &b[0]), c.apply(Map::Sub, &b[1], &a[1]));
        let (share, both) = (c.apply(Map::Div, &b[0], &count), c.apply(Map::Add, &a[2], &b[2]));
        let times = |x: &C::Value, y: &C::Value| c.apply(Map::Mul, x, y);
        let (square, step) = (times(&delta, &delta), times(&delta, &share));
        let squares = match self.correction {
            Correction::First => c.apply(Map::Add, &a[2], &self.multiply_add(c, &times(&square, &share), &a[0], &b[2])),
            Correction::Last => self.multiply_add(c, &times(&square, &a[0]), &share, &both),
            Correction::FromStep => self.multiply_add(c, &times(&delta, &a[0]), &step, &both),
        };
        let mean = match self.correction {
            Correction::FromStep => c.apply(Map::Add, &a[1], &step),
            _ => self.multiply_add(c, &delta, &share, &a[1]),
        };
        [count, mean, squares]
    }
}

struct Singles;

impl Calculator for Singles {
    type Value = f32;

    fn constant(&self, value: f64) -> f32 {
        value as f32
    }

    #[inline(always)]
    fn apply(&self, map: Map, a: &f32, b: &f32) -> f32 {
        match map {
            Map::Add => a + b,
            Map::Sub => a - b,
            Map::Mul => a * b,
            _ => a / b,
        }
    }

    fn fused(&self, a: &f32, b: &f32, c: &f32) -> f32 {
        a.mul_add(*b, *c)
    }
}

impl Welford {
    pub fn style(&self, depth: usize) -> Style {
        self.styles[depth.min(1)]
    }

    fn state(&self, tree: &Tree, terms: &[f64], origin: usize, depth: usize) -> State<f32> {
        let (style, mut state) = (self.style(depth), [0.0; 3]);
        for run in &tree.0 {
            for place in run.places(origin) {
                state = match &run.of {
                    Some(inner) => style.merge(&Singles, &state, &self.state(inner, terms, place, depth + 1)),
                    None => style.update(&Singles, &state, &(terms[place] as f32)),
                };
            }
        }
        state
    }

    pub fn value(&self, tree: &Tree, terms: &[f64]) -> f64 {
        self.state(tree, terms, 0, 0)[self.moment as usize].into()
    }
}

impl fmt::Display for Welford {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = |style: Style| {
            let step = if style.reciprocal { "times 1 / n" } else { "divided by n" };
            format!("{step}, {}", if style.fused { "fused" } else { "not fused" })
        };
        match self.styles.map(words) {
            [top, below] if top == below => write!(f, "by Welford's update ({top})"),
            [top, below] => write!(f, "by Welford's update ({below}; at the top {top})"),
        }
    }
}

/// The tree of PyTorch's CPU norms. Each lane takes `chunk` terms at a time, and merges chunks as a binary counter
/// carries. The terms past the last whole vector come first, and the lanes then join them in turn.
pub(crate) fn cascade(terms: usize, lanes: usize, chunk: usize) -> Tree {
    let (vectors, whole) = (terms / lanes, |runs| Run { at: 0, count: 1, step: 1, of: Some(Tree(runs)) });
    let mut levels = vec![Vec::new(); vectors.div_ceil(chunk).next_power_of_two().ilog2().max(1) as usize];
    for (nth, first) in (0..vectors).step_by(chunk).enumerate() {
        let own = Run { at: first * lanes, count: chunk.min(vectors - first), step: lanes as isize, of: None };
        levels[0].push(whole(vec![own]));
        for level in 1..levels.len().min((nth + 1).trailing_zeros() as usize + 1) {
            let carried = whole(std::mem::take(&mut levels[level - 1]));
            levels[level].push(carried);
        }
    }
    let mut lane = levels.remove(0);
    lane.extend(levels.into_iter().filter(|level| !level.is_empty()).map(whole));
    let tail = Run { at: vectors * lanes, count: terms % lanes, step: 1, of: None };
    let all_lanes = Run { count: if vectors > 0 { lanes } else { 0 }, ..whole(lane) };
    Tree([tail, all_lanes].into_iter().filter(|run| run.count > 0).collect())
}
