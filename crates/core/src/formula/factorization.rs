//! Between the planes of a [`Op::Factorize`] node and the matrices that `lastbit_linalg` works on.

use lastbit_linalg::{Complex, Kind, Task};

use super::{Builder, Formula, Id, Op};
use crate::{Result, bail};

/// The matrices of one node.
#[derive(Clone, Copy)]
pub(crate) struct Matrices {
    pub task: Task,
    /// How many numbers an element has, in the argument and in the results.
    pub parts: [usize; 2],
}

impl Matrices {
    /// With the shape of the node, if the kind is for an argument of this shape.
    pub fn new(kind: Kind, argument: &[usize]) -> Option<(Self, [usize; 3])> {
        let &[batch, rows, columns, parts @ 1..=2] = argument else { return None };
        let own =
            Self { task: Task { kind, rows, columns }, parts: [parts, if kind == Kind::Eig { 2 } else { parts }] };
        rows.max(columns).checked_pow(2)?.checked_mul(8)?;
        own.task.shapes().map(|_| (own, [batch, own.task.sizes().iter().sum(), own.parts[1]]))
    }

    pub fn of(formula: &Formula, id: Id) -> Option<Self> {
        let Op::Factorize(kind) = formula.nodes[id].op else { return None };
        Some(Self::new(kind, &formula.nodes[formula.nodes[id].args[0]].shape)?.0)
    }

    /// How many numbers one matrix has, and all its results.
    pub fn lengths(self) -> [usize; 2] {
        [self.task.rows * self.task.columns * self.parts[0], self.task.sizes().iter().sum::<usize>() * self.parts[1]]
    }

    fn joined(numbers: &[f64], parts: usize) -> Vec<Complex> {
        numbers.chunks(parts).map(|own| Complex::new(own[0], own.get(1).copied().unwrap_or(0.0))).collect()
    }

    fn parted(self, results: Vec<Complex>) -> Vec<f64> {
        results.into_iter().flat_map(|own| [own.re, own.im].into_iter().take(self.parts[1])).collect()
    }

    pub fn results(self, matrix: &[f64]) -> Vec<f64> {
        self.parted(self.task.results(&Self::joined(matrix, self.parts[0])))
    }

    pub fn aligned(self, results: &[f64], like: &[f64]) -> Vec<f64> {
        self.parted(self.task.aligned(&Self::joined(results, self.parts[1]), &Self::joined(like, self.parts[1])))
    }

    pub fn keeping_orthonormal(self, results: &[f64], moves: &[f64]) -> Vec<f64> {
        let [results, moves] = [results, moves].map(|numbers| Self::joined(numbers, self.parts[1]));
        self.parted(self.task.keeping_orthonormal(&results, &moves))
    }

    pub fn breach(self, matrix: &[f64], results: &[f64]) -> Option<lastbit_linalg::Breach> {
        self.task.breach(&Self::joined(matrix, self.parts[0]), &Self::joined(results, self.parts[1]))
    }
}

impl Builder {
    /// Each result as `[batch, rows, columns, parts]`.
    pub fn factorize(&self, kind: Kind, matrices: Id) -> Result<Vec<Id>> {
        let Some((own, shape)) = Matrices::new(kind, &self.shape(matrices)) else {
            bail!("{kind:?} is not for matrices of shape {:?}", self.shape(matrices))
        };
        let node = super::Node {
            op: Op::Factorize(kind),
            args: vec![matrices],
            shape: shape.into(),
            integer: false,
            backward: false,
        };
        let (all, mut start) = (self.push(node)?, 0);
        let result = |(rows, columns): (usize, usize)| {
            start += rows * columns;
            self.reshape(
                self.slice(all, 1, start - rows * columns, 1, rows * columns)?,
                &[shape[0], rows, columns, shape[2]],
            )
        };
        own.task.shapes().unwrap_or_default().into_iter().map(result).collect()
    }
}
