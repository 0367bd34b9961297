//! Packs the `Arguments` of `source/launch.cu`, and drives its maps and reductions.

use std::cmp::Reverse;

use super::divider::divider;
use super::stream::Scratch;
use super::{Stream, Variant};
use crate::error::require;
use crate::tensor::Memory;
use crate::{DType, Error, Result};

pub(super) const X: usize = 0;
pub(super) const GRAD: usize = 1;
pub(super) const FIRST: usize = 2;
pub(super) const SECOND: usize = 3;
pub(super) const OUT: usize = 4;
pub(super) const SUMS: usize = 5;
const OPERANDS: usize = 6;

const MAX_AXES: usize = 8;
const BLOCK_THREADS: u32 = 256;
const WARP: usize = 32;
/// The most terms that one thread of a reduction joins.
const CHAIN: usize = 64;

/// An axis that operands are walked along together. An operand with stride 0 is broadcast.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub size: usize,
    pub strides: [isize; OPERANDS],
}

impl Axis {
    pub fn new(size: usize, strides: &[(usize, isize)]) -> Self {
        let mut axis = Self { size, strides: [0; OPERANDS] };
        strides.iter().for_each(|&(operand, stride)| axis.strides[operand] = stride);
        axis
    }
}

/// Sorts axes so that neighbouring threads touch neighbouring elements of `operand`.
pub(super) fn in_order_of(operand: usize, axes: impl IntoIterator<Item = Axis>) -> Vec<Axis> {
    let mut axes: Vec<_> = axes.into_iter().collect();
    axes.sort_by_key(|axis| Reverse(axis.strides[operand].unsigned_abs()));
    axes
}

fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.size).product()
}

/// Drops axes of size 1 and merges those that every operand walks as one. The result starts with the fastest.
fn coalesce(axes: &[Axis]) -> Vec<Axis> {
    let mut merged: Vec<Axis> = Vec::new();
    for axis in axes.iter().rev().filter(|axis| axis.size != 1) {
        match merged.last_mut() {
            Some(last) if last.strides.map(|stride| stride.wrapping_mul(last.size as isize)) == axis.strides => {
                last.size *= axis.size
            }
            _ => merged.push(*axis),
        }
    }
    merged
}

pub(super) fn address<B>(memory: &Memory<B>) -> u64 {
    let Memory::Device { address, .. } = memory else { unreachable!("the devices were checked") };
    *address
}

/// The source and target of a pooling pass: heights first, then widths.
#[derive(Clone, Copy, Default)]
pub(super) struct Images {
    pub source: [usize; 2],
    pub target: [usize; 2],
    pub source_strides: [isize; 2],
    pub channels_last: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Join {
    Sum,
    Largest,
}

/// The arguments that stay the same over the launches of one operator. An address of 0 is an absent operand.
#[derive(Clone, Copy)]
pub(super) struct Launcher<'a> {
    operator: &'static str,
    stream: &'a Stream,
    dtype: DType,
    pub tensors: [u64; SUMS],
    pub sums: [u64; 4],
    pub images: Images,
    pub p: f64,
    pub eps: f64,
    pub inverse_count: f64,
}

/// How the threads of a reduction share its terms.
#[derive(Clone, Copy)]
struct Sharing {
    lanes: usize,
    lanes_fastest: bool,
    result: u64,
}

impl<'a> Launcher<'a> {
    pub fn new(operator: &'static str, stream: &'a Stream, dtype: DType) -> Self {
        let images = Images::default();
        Self { operator, stream, dtype, tensors: [0; _], sums: [0; _], images, p: 1.0, eps: 0.0, inverse_count: 0.0 }
    }

    /// Runs `kernel` once for each element of `axes`, which start with the slowest.
    pub fn map(&self, kernel: &str, axes: &[Axis]) -> Result<()> {
        self.launch(kernel, axes, &[], Sharing { lanes: 1, lanes_fastest: false, result: 0 })
    }

    /// Joins the terms of `kernel` over `inner`. The result has a pair for each element of `outer`, in row-major order.
    pub fn reduce(&self, kernel: &str, join: Join, outer: &[Axis], inner: &[Axis]) -> Result<Scratch<'a>> {
        let (outputs, terms) = (count(outer), count(inner));
        // Neighbouring threads take neighbouring terms or neighbouring outputs, whichever are closer in memory.
        let step = |axes: &[Axis]| coalesce(axes).first().map_or(usize::MAX, |axis| axis.strides[X].unsigned_abs());
        let lanes_fastest = step(inner) < step(outer);
        let lanes = terms.div_ceil(CHAIN).max(if lanes_fastest { WARP.min(terms / 4) } else { 1 }).max(1);
        let partial = self.stream.scratch(2 * outputs * lanes)?;
        self.launch(kernel, outer, inner, Sharing { lanes, lanes_fastest, result: partial.address() })?;
        if lanes == 1 {
            return Ok(partial);
        }

        let axis = |size: usize, stride: usize| [Axis::new(size, &[(X, stride as isize), (SUMS, stride as isize)])];
        let (outer, inner) = if lanes_fastest {
            (axis(outputs, lanes), axis(lanes, 1))
        } else {
            (axis(outputs, 1), axis(lanes, outputs))
        };
        let merge = match join {
            Join::Sum => "merge_sums",
            Join::Largest => "merge_largest",
        };
        Self { sums: [partial.address(), 0, 0, 0], ..*self }.reduce(merge, join, &outer, &inner)
    }

    fn launch(&self, kernel: &str, outer: &[Axis], inner: &[Axis], sharing: Sharing) -> Result<()> {
        let threads = count(outer) * sharing.lanes;
        if threads == 0 {
            return Ok(());
        }
        let walks = [coalesce(outer), coalesce(inner)];
        let variant = Variant { dtype: self.dtype, wide_index: self.largest_index(&walks, sharing.lanes) >= 1 << 31 };
        let divider = |divisor: usize| divider(divisor, variant.index_bits());

        let mut words = vec![threads as u64];
        words.extend(self.tensors.iter().chain(&self.sums).chain([&sharing.result]));
        for walk in &walks {
            let rank = walk.len();
            require!(
                self.operator,
                rank <= MAX_AXES,
                "CUDA takes {MAX_AXES} axes that cannot be merged, but there are {rank}"
            );
            words.extend([count(walk) as u64, rank as u64]);
            for axis in walk.iter().copied().chain(std::iter::repeat(Axis::new(1, &[]))).take(MAX_AXES) {
                words.extend(divider(axis.size));
                words.extend(axis.strides.map(|stride| stride as u64));
            }
        }
        words.extend([sharing.lanes as u64, sharing.lanes_fastest.into()]);
        words.extend(divider(if sharing.lanes_fastest { sharing.lanes } else { count(outer) }));
        words.extend(self.images.source.into_iter().chain(self.images.target).flat_map(divider));
        words.extend(self.images.source_strides.map(|stride| stride as u64));
        words.push(self.images.channels_last.into());
        words.extend([self.p, self.eps, self.inverse_count].map(f64::to_bits));

        let blocks = i32::try_from(threads.div_ceil(BLOCK_THREADS as usize))
            .map_err(|_| Error::Cuda(format!("{threads} threads are too many for one launch")))?;
        self.stream.launch(variant, kernel, blocks as u32, BLOCK_THREADS, &mut words)
    }

    /// A bound on every count, offset and product that the kernel holds in an index.
    fn largest_index(&self, [outer, inner]: &[Vec<Axis>; 2], lanes: usize) -> u128 {
        let Images { source, target, source_strides, .. } = self.images;
        let reach = |size: usize, stride: isize| size.saturating_sub(1) as u128 * stride.unsigned_abs() as u128;
        let image_reach = reach(source[0], source_strides[0]) + reach(source[1], source_strides[1]);
        let offsets = (0..OPERANDS).map(|operand| {
            image_reach + outer.iter().chain(inner).map(|axis| reach(axis.size, axis.strides[operand])).sum::<u128>()
        });
        let products = [
            (count(outer), lanes),
            (count(inner), 1),
            (source[0], target[0]),
            (source[1], target[1]),
            (source[0], source[1]),
        ];
        offsets.chain(products.map(|(a, b)| a as u128 * b as u128)).max().unwrap_or(0)
    }
}
