//! A reduction over any set of axes, as a chain of blocks, and cut into slabs that fit the cache.

use std::ops::Range;

use crate::cpu::format::Format;
use crate::cpu::parameters::Parameters;
use crate::cpu::sweep::Term;
use crate::cpu::tiles::{Block, units_per_task};

/// Neighbouring axes that are all reduced, or all kept.
#[derive(Clone, Copy)]
struct Run {
    size: usize,
    reduced: bool,
}

/// The reduction of a dense tensor that is not empty. Its outputs are in memory order too.
pub(super) struct Slabs {
    /// Slowest first. The first is always kept, and slabs are cut from it.
    runs: Vec<Run>,
    elements_per_unit: usize,
    outputs_per_unit: usize,
    units_per_slab: usize,
}

/// Some of the outputs, with all the elements that they depend on.
pub(super) struct Slab {
    pub elements: Range<usize>,
    pub outputs: Range<usize>,
    /// The first reduces the elements over the fastest reduced run; each later one, the cells of the one before.
    blocks: Vec<Block>,
}

impl Slabs {
    /// `axes` gives the size of each axis and whether it is reduced, slowest first.
    pub fn new<F: Format>(axes: impl Iterator<Item = (usize, bool)>) -> Self {
        let mut runs = vec![Run { size: 1, reduced: false }];
        for (size, reduced) in axes.filter(|&(size, _)| size > 1) {
            match runs.last_mut() {
                Some(last) if last.reduced == reduced => last.size *= size,
                _ => runs.push(Run { size, reduced }),
            }
        }
        let elements_per_unit = runs[1..].iter().map(|run| run.size).product();
        let outputs_per_unit = runs[1..].iter().filter(|run| !run.reduced).map(|run| run.size).product();
        Self { runs, elements_per_unit, outputs_per_unit, units_per_slab: units_per_task::<F>(elements_per_unit) }
    }

    pub fn elements_per_slab(&self) -> usize {
        self.units_per_slab * self.elements_per_unit
    }

    pub fn outputs_per_slab(&self) -> usize {
        self.units_per_slab * self.outputs_per_unit
    }

    pub fn get(&self, index: usize) -> Slab {
        let first = index * self.units_per_slab;
        let units = self.units_per_slab.min(self.runs[0].size - first);
        let (mut blocks, mut outer, mut inner) = (Vec::new(), units * self.elements_per_unit, 1);
        for run in self.runs[1..].iter().rev() {
            outer /= run.size;
            if run.reduced {
                blocks.push(Block { outer, len: run.size, inner });
            } else {
                inner *= run.size;
            }
        }
        if blocks.is_empty() {
            blocks.push(Block { outer: 1, len: 1, inner: units });
        }
        let range = |per_unit: usize| first * per_unit..(first + units) * per_unit;
        Slab { elements: range(self.elements_per_unit), outputs: range(self.outputs_per_unit), blocks }
    }
}

impl Slab {
    /// Joins the values of `term` for each output. `parameters` are asked for by output.
    pub fn reduce<F: Format, T: Term<1, P, 1>, const P: usize>(
        &self,
        term: T,
        x: &[F::Stored],
        parameters: impl Fn(usize) -> [f64; P],
    ) -> Vec<f64> {
        let cells = self.blocks[0].reduce::<F, T, 1, P, 1>(term, [x], &self.spread::<F, P>(&parameters));
        self.blocks[1..].iter().fold(cells, |values, &block| T::JOIN.collapse(block, &values)).into_flattened()
    }

    pub fn map<F: Format, T: Term<1, P, 1>, const P: usize>(
        &self,
        term: T,
        x: &[F::Stored],
        parameters: impl Fn(usize) -> [f64; P],
        out: &mut [F::Stored],
    ) {
        self.blocks[0].map::<F, T, 1, P>(term, [x], &self.spread::<F, P>(&parameters), out);
    }

    /// Gives each cell of the first block the parameters of its output.
    fn spread<F: Format, const P: usize>(&self, of_output: &dyn Fn(usize) -> [f64; P]) -> Parameters<F::Wide, P> {
        if P == 0 {
            return Parameters::new(&[], 0);
        }
        let mut values: Vec<_> = (0..self.outputs.len()).map(of_output).collect();
        for block in self.blocks[1..].iter().rev() {
            values = values.chunks(block.inner).flat_map(|row| row.repeat(block.len)).collect();
        }
        Parameters::new(&values, 1)
    }
}
