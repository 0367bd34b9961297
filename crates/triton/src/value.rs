//! What a slot holds: a word for each lane of a block. The slot's type says what the words mean.

use std::borrow::Cow;
use std::rc::Rc;

use lastbit_core::{Format, vectorised};

/// A block pointer or a tensor descriptor.
#[derive(Debug, Clone, PartialEq)]
pub struct Window {
    pub base: u64,
    pub shape: Vec<i64>,
    /// In elements.
    pub strides: Vec<i64>,
    pub offsets: Vec<i64>,
    pub pads_nan: bool,
    pub rounds_to_tf32: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    /// A scalar, or a block whose lanes are all the same.
    Uniform(u64),
    /// In row-major order.
    Lanes(Rc<Vec<u64>>),
    Window(Rc<Window>),
}

impl From<Vec<u64>> for Value {
    fn from(lanes: Vec<u64>) -> Self {
        if let [only] = lanes[..] { Self::Uniform(only) } else { Self::Lanes(Rc::new(lanes)) }
    }
}

impl Value {
    pub const EMPTY: Self = Self::Uniform(0);

    pub fn float(number: f64) -> Self {
        Self::Uniform(number.to_bits())
    }

    /// How many words it holds.
    pub fn len(&self) -> usize {
        if let Self::Lanes(lanes) = self { lanes.len() } else { 1 }
    }

    pub fn at(&self, lane: usize) -> u64 {
        match self {
            Self::Uniform(word) => *word,
            Self::Lanes(lanes) => lanes[lane],
            Self::Window(window) => window.base,
        }
    }

    pub fn lanes(&self, count: usize) -> Cow<'_, [u64]> {
        if let Self::Lanes(lanes) = self { Cow::Borrowed(&lanes[..count]) } else { Cow::Owned(vec![self.at(0); count]) }
    }

    pub fn floats(&self, count: usize) -> Vec<f64> {
        bytemuck::cast_slice(&self.lanes(count)).to_vec()
    }

    pub fn rounded(mut self, format: Option<Format>) -> Self {
        match (&mut self, format) {
            (Self::Uniform(word), Some(format)) => *word = format.round_quickly(f64::from_bits(*word)).to_bits(),
            (Self::Lanes(lanes), Some(format)) => {
                format.round_all(bytemuck::cast_slice_mut(&mut Rc::make_mut(lanes)[..]))
            }
            _ => {}
        }
        self
    }

    #[inline(always)]
    pub fn map(&self, function: impl Fn(u64) -> u64) -> Self {
        let Self::Lanes(lanes) = self else { return Self::Uniform(function(self.at(0))) };
        let mut out = lanes.to_vec();
        vectorised!({
            for word in &mut out {
                *word = function(*word);
            }
        });
        out.into()
    }

    #[inline(always)]
    pub fn zip(&self, other: &Self, function: impl Fn(u64, u64) -> u64) -> Self {
        let Self::Lanes(right) = other else {
            let right = other.at(0);
            return self.map(
                #[inline(always)]
                |left| function(left, right),
            );
        };
        let mut out = self.lanes(right.len()).into_owned();
        vectorised!({
            for (word, &right) in out.iter_mut().zip(right.iter()) {
                *word = function(*word, right);
            }
        });
        out.into()
    }

    #[inline(always)]
    pub fn zip_three([a, b, c]: [&Self; 3], function: impl Fn(u64, u64, u64) -> u64) -> Self {
        let count = a.len().max(b.len()).max(c.len());
        let (mut out, b, c) = (a.lanes(count).into_owned(), b.lanes(count), c.lanes(count));
        vectorised!({
            for ((word, &b), &c) in out.iter_mut().zip(b.iter()).zip(c.iter()) {
                *word = function(*word, b, c);
            }
        });
        out.into()
    }

    /// For functions that are too rare to be vectorised. They take up to four arguments.
    pub fn zip_slowly(args: &[&Self], function: &dyn Fn([u64; 4]) -> u64) -> Self {
        let count = args.iter().map(|arg| arg.len()).max().unwrap_or(1);
        let lane = |lane| function(std::array::from_fn(|nth| args.get(nth).map_or(0, |arg| arg.at(lane))));
        (0..count).map(lane).collect::<Vec<_>>().into()
    }
}
