//! Calls the kernel with a probe in each row that can carry one.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use super::Kernel;
use super::site::{Response, Site};
use crate::Tensor;
use crate::numbers::random::Key;
use crate::tensor::layout::Layout;

/// A call costs as much as this many element operations before it does anything.
const CALL_WORK: usize = 1 << 18;

/// Two orders give the same bits for one row of random terms often, but not for so many.
const TELLING_ROWS: u64 = 24;

#[derive(Debug, Clone, Copy)]
pub(super) enum Failure {
    /// The kernel refuses the probes, or its answers fit no tree.
    NoTree,
    TooLong,
}

/// Lines whose terms can be set apart from each other's, through one side.
pub(super) struct Carriers {
    pub side: usize,
    pub lines: Vec<usize>,
}

impl Carriers {
    fn through(site: &Site, side: usize, lines: &[usize]) -> Self {
        let mut taken = HashSet::new();
        let is_free = |&line: &usize| taken.insert(site.place(&site.sides[side], line, 0));
        Self { side, lines: lines.iter().copied().filter(is_free).collect() }
    }

    /// As many of `lines` as a side allows. Windows that overlap cannot be set apart.
    pub fn of(site: &Site, lines: &[usize]) -> Self {
        let all = (1..site.sides.len()).map(|side| Self::through(site, side, lines));
        let overlap = |carriers: &Self| {
            let side = &site.sides[carriers.side];
            let own: HashSet<usize> = (0..site.terms).map(|term| site.place(side, carriers.lines[0], term)).collect();
            own.len() < site.terms || carriers.lines[1..].iter().any(|&line| own.contains(&site.place(side, line, 0)))
        };
        let better =
            |best: Self, next: Self| if next.lines.len() > best.lines.len() && !overlap(&next) { next } else { best };
        all.fold(Self::through(site, 0, lines), better)
    }
}

/// A few terms with values of their own, and the term at whose place an elementwise output is read.
pub(super) struct Probe {
    pub values: Vec<(usize, f64)>,
    pub read_at: usize,
}

pub(super) struct Calls<'a, 'k> {
    pub site: &'a Site<'a>,
    kernel: &'a mut Kernel<'k>,
    work: &'a mut usize,
}

/// A copy of a tensor with some elements changed. It costs little more than the copy.
fn patched(tensor: &Tensor, changes: impl Iterator<Item = (usize, f64)>) -> Option<Tensor> {
    let ((memory, first), size, format) = (tensor.memory(), tensor.dtype().size(), tensor.dtype().format()?);
    let (mut bytes, layout) = (memory.to_vec(), Layout::new(tensor.shape(), tensor.strides(), first / size));
    let low = if cfg!(target_endian = "little") { 0 } else { 8 - size };
    for (index, value) in changes {
        let code = format.encode(value).to_ne_bytes();
        bytes[layout.position(index) * size..][..size].copy_from_slice(&code[low..][..size]);
    }
    Tensor::strided(tensor.dtype(), tensor.shape(), tensor.strides(), first / size, Arc::new(bytes)).ok()
}

impl<'a, 'k> Calls<'a, 'k> {
    pub fn new(site: &'a Site<'a>, kernel: &'a mut Kernel<'k>, work: &'a mut usize) -> Self {
        Self { site, kernel, work }
    }

    pub fn can_afford(&self, calls: usize) -> bool {
        calls.saturating_mul(self.site.work + CALL_WORK) <= *self.work
    }

    /// Pays for calls before any is made.
    fn afford(&mut self, calls: usize) -> Result<(), Failure> {
        *self.work = self.work.checked_sub(calls.saturating_mul(self.site.work + CALL_WORK)).ok_or(Failure::TooLong)?;
        Ok(())
    }

    fn call(&mut self, inputs: &[Tensor]) -> Result<Tensor, Failure> {
        Ok((self.kernel)(inputs).ok_or(Failure::NoTree)?.swap_remove(self.site.output))
    }

    /// `background` with the probes in the first carriers.
    pub fn inputs(&self, carriers: &Carriers, background: &[Tensor], probes: &[Probe]) -> Result<Vec<Tensor>, Failure> {
        let (site, side, mut inputs) = (self.site, &self.site.sides[carriers.side], background.to_vec());
        let changes = probes.iter().zip(&carriers.lines).flat_map(|(probe, &line)| {
            probe.values.iter().map(move |&(term, value)| (site.place(side, line, term), value))
        });
        inputs[side.input] = patched(&background[side.input], changes).ok_or(Failure::NoTree)?;
        Ok(inputs)
    }

    /// The output for each probe.
    pub fn run(&mut self, carriers: &Carriers, background: &[Tensor], probes: &[Probe]) -> Result<Vec<f64>, Failure> {
        self.afford(probes.len().div_ceil(carriers.lines.len()))?;
        let mut answers = Vec::with_capacity(probes.len());
        for probes in probes.chunks(carriers.lines.len()) {
            let output = self.call(&self.inputs(carriers, background, probes)?)?;
            let read = |(probe, &line): (&Probe, _)| output.get(self.site.reader(line, probe.read_at));
            answers.extend(probes.iter().zip(&carriers.lines).map(read));
        }
        Ok(answers)
    }

    /// For each line, a hash of its results when all lines have the same random terms.
    pub fn fingerprints(&mut self, lines: &[usize]) -> Result<Vec<u64>, Failure> {
        if lines.len() == 1 {
            return Ok(vec![0]);
        }
        self.afford(4 * TELLING_ROWS as usize)?;
        let (site, side, mut hashers) = (self.site, &self.site.sides[0], vec![DefaultHasher::new(); lines.len()]);
        let mut term_at = vec![0; site.filled(0, 0.0, 0.0)[side.input].count()];
        for line in Carriers::through(site, 0, lines).lines {
            (0..site.terms).for_each(|term| term_at[site.place(side, line, term)] = term);
        }
        // The other factor has all its digits, so that a fused product shows.
        let mut inputs = site.filled(0, 0.0, if site.multiplies { std::f64::consts::SQRT_2 } else { 1.0 });
        let own = inputs[side.input].clone();
        for key in (0..TELLING_ROWS).map(Key::new) {
            let mut row: Vec<f64> = (0..site.terms as u64).map(|term| key.normal(term)).collect();
            match site.response {
                Response::Power { .. } => row.iter_mut().for_each(|x| *x = x.abs()),
                // Beside a zero, the last bit of a mean shows.
                _ => row[0] = 0.0,
            }
            inputs[side.input] = own.map(own.dtype(), |at, _| row[term_at[at]]).with_strides_of(&own);
            let output = self.call(&inputs)?;
            hashers
                .iter_mut()
                .zip(lines)
                .for_each(|(hasher, &line)| hasher.write_u64(output.get(site.reader(line, 0)).to_bits()));
        }
        Ok(hashers.iter().map(Hasher::finish).collect())
    }
}
