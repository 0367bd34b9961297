//! Adaptive average pooling on the CPU.
//!
//! Vectors run across channels, so they are full however small the windows are, and each sum keeps PyTorch's
//! row-major order. Channels-first planes are transposed a band at a time, in cache.

mod transpose;
mod windows;

use std::ops::Range;

use bytemuck::Zeroable;
use fearless_simd::Simd;

use self::transpose::{Band, SIDE};
use self::windows::{Pass, Strip};
use super::aligned::Aligned;
use super::format::{Format, with_format};
use super::lanes::{Lanes, Real};
use super::parameters::Parameters;
use super::staging;
use super::sweep::Term;
use super::threads::for_each_chunk;
use super::tiles::{Block, units_per_task};
use crate::layout::image_order;
use crate::pool::{Plan, image_size};
use crate::{Result, Tensor, TensorMut};

/// A transposed band fits the L1 cache.
const BAND_BYTES: usize = 16 << 10;
/// The most rows that are read side by side: more streams would defeat the prefetcher.
const STRIP_ROWS: usize = 4;

pub(crate) fn run(plan: Plan, source: &Tensor, out: &mut TensorMut) -> Result<()> {
    with_format!(source.layout.dtype(), run_as(plan, source, out))
}

fn run_as<F: Format>(plan: Plan, source: &Tensor, out: &mut TensorMut) -> Result<()> {
    let order = image_order(source.layout.shape().len(), plan.channels_last);
    if source.layout.element_count() == 0 {
        return staging::write(out, &order, |out| out.fill(F::encode(f64::NAN)));
    }
    let pass = Pass::new::<F>(plan, image_size(&source.layout), image_size(&out.layout));
    let channels = if plan.channels_last { source.layout.shape()[1] } else { 1 };
    let is_mean = image_size(if plan.backward { &source.layout } else { &out.layout }) == [1, 1];
    let source = staging::read::<F::Stored>(source, &order)?;
    staging::write(out, &order, |out| match plan.channels_last {
        _ if is_mean && !plan.backward => means::<F>(&pass, channels, &source, out),
        true => channels_last::<F>(&pass, channels, &source, out),
        false if is_mean => spread_over_planes::<F>(&source, out),
        false => channels_first::<F>(&pass, &source, out),
    })
}

/// An output of 1x1 is a plain reduction, which needs no transposing and shares even one image between threads.
fn means<F: Format>(pass: &Pass, channels: usize, source: &[F::Stored], out: &mut [F::Stored]) {
    #[derive(Clone, Copy)]
    struct Itself;
    impl Term<1, 0, 1> for Itself {
        const IGNORES_ZEROS: bool = true;

        #[inline(always)]
        fn apply<S: Simd, F: Format>(self, x: [Lanes<S, F>; 1], []: [Lanes<S, F>; 0]) -> [Lanes<S, F>; 1] {
            x
        }
    }
    let pixels = pass.rows.sources * pass.columns.sources;
    let images_per_task = units_per_task::<F>(pixels * channels);
    for_each_chunk(out, images_per_task * channels, &|task, out| {
        let block = Block { outer: out.len() / channels, len: pixels, inner: channels };
        let images = &source[task * images_per_task * pixels * channels..];
        let sums = block.reduce::<F, _, 1, 0, 1>(Itself, [images], &Parameters::none());
        out.iter_mut().zip(&sums).for_each(|(mean, [sum])| *mean = F::encode(sum / pixels as f64));
        if sums.iter().any(|[sum]| !sum.is_finite()) {
            for (image, out) in images.chunks(pixels * channels).zip(out.chunks_mut(channels)) {
                repair::<F>(pass, image, channels, 0, out);
            }
        }
    });
}

/// The gradient of a mean, with channels first.
fn spread_over_planes<F: Format>(grad: &[F::Stored], out: &mut [F::Stored]) {
    let pixels = out.len() / grad.len();
    let planes_per_task = units_per_task::<F>(pixels);
    for_each_chunk(out, planes_per_task * pixels, &|task, out| {
        for (plane, &grad) in out.chunks_mut(pixels).zip(&grad[task * planes_per_task..]) {
            // The quotient is a wide one, as PyTorch's is.
            plane.fill(F::encode(F::Wide::from_f64(F::decode(grad) / pixels as f64).into()));
        }
    });
}

fn channels_last<F: Format>(pass: &Pass, channels: usize, source: &[F::Stored], out: &mut [F::Stored]) {
    let (height, row_length) = (pass.rows.windows.len(), pass.columns.windows.len() * channels);
    let source_row = pass.columns.sources * channels;
    let image_length = pass.rows.sources * source_row;
    let rows_per_task = units_per_task::<F>(row_length.max(image_length / height)).max(height / pass.rows.sources);
    for_each_chunk(out, rows_per_task * row_length, &|task, mut out| {
        let (mut image, mut row) = (task * rows_per_task / height, task * rows_per_task % height);
        let mut partial = Vec::new();
        while !out.is_empty() {
            let rows = row..height.min(row + out.len() / row_length);
            let target = out.split_off_mut(..rows.len() * row_length).expect("the rows are inside the task");
            let elements = &source[image * image_length..];
            if fill::<F>(pass, &mut Source::InPlace(elements), channels, rows, &mut partial, target) {
                repair::<F>(pass, elements, channels, row, target);
            }
            (image, row) = (image + 1, 0);
        }
    });
}

fn channels_first<F: Format>(pass: &Pass, source: &[F::Stored], out: &mut [F::Stored]) {
    let (height, width) = (pass.rows.windows.len(), pass.columns.windows.len());
    let (source_pixels, target_pixels) = (pass.rows.sources * pass.columns.sources, height * width);
    let band_pixels = BAND_BYTES / size_of::<F::Stored>() / F::LANES;
    let scratch = |rows: usize, width: usize| {
        Aligned::filled(F::Stored::zeroed(), (rows * width).next_multiple_of(SIDE) * F::LANES)
    };
    let planes_per_task = F::LANES * units_per_task::<F>(F::LANES * source_pixels.max(target_pixels));
    for_each_chunk(out, planes_per_task * target_pixels, &|task, out| {
        let source_rows = (band_pixels / pass.columns.sources).clamp(1, pass.rows.sources);
        let target_rows = (band_pixels / width).clamp(1, height);
        let (mut source_band, mut target_band) =
            (scratch(source_rows, pass.columns.sources), scratch(target_rows, width));
        let mut partial = Vec::new();
        for (group, out) in out.chunks_mut(F::LANES * target_pixels).enumerate() {
            let elements = &source[(task * planes_per_task + group * F::LANES) * source_pixels..];
            let planes = out.len() / target_pixels;
            let mut source =
                Source::Planes { elements, planes, band: &mut source_band, capacity: source_rows, held: 0..0 };
            let mut suspect = false;
            for first in (0..height).step_by(target_rows) {
                let rows = first..height.min(first + target_rows);
                let band = Band { planes, pixels: rows.len() * width, plane_pitch: target_pixels };
                suspect |= fill::<F>(pass, &mut source, F::LANES, rows, &mut partial, &mut target_band);
                band.scatter::<F>(&target_band, &mut out[first * width..]);
            }
            if suspect {
                for (plane, out) in out.chunks_mut(target_pixels).enumerate() {
                    repair::<F>(pass, &elements[plane * source_pixels..], 1, 0, out);
                }
            }
        }
    });
}

/// One image, served with channels last.
enum Source<'a, F: Format> {
    InPlace(&'a [F::Stored]),
    Planes { elements: &'a [F::Stored], planes: usize, band: &'a mut [F::Stored], capacity: usize, held: Range<usize> },
}

impl<F: Format> Source<'_, F> {
    /// The rows of `window` from `first` on, or as many of them as are at hand.
    fn strip(&mut self, pass: &Pass, channels: usize, window: &Range<usize>, first: usize) -> Strip<'_, F::Stored> {
        let (height, width) = (pass.rows.sources, pass.columns.sources);
        let (elements, end, ahead) = match self {
            Self::InPlace(elements) => {
                let rows = STRIP_ROWS.min(window.end - first);
                (&elements[first * width * channels..], first + rows, rows * width * channels)
            }
            Self::Planes { elements, planes, band, capacity, held } => {
                if !held.contains(&first) {
                    *held = first..height.min(first + *capacity);
                    let (pixels, plane_pitch) = (held.len() * width, height * width);
                    // After the last rows of these planes come the first rows of the next ones.
                    let next = if held.end < height { pixels } else { *planes * plane_pitch - first * width };
                    Band { planes: *planes, pixels, plane_pitch }.gather::<F>(&elements[first * width..], next, band);
                }
                (&band[(first - held.start) * width * channels..], held.end, 0)
            }
        };
        Strip { elements, rows: first..end.min(window.end), window: window.clone(), channels, ahead }
    }
}

/// Writes these target rows, with channels last. Returns whether they need [`repair`].
fn fill<F: Format>(
    pass: &Pass,
    source: &mut Source<F>,
    channels: usize,
    rows: Range<usize>,
    partial: &mut Vec<F::Wide>,
    out: &mut [F::Stored],
) -> bool {
    let (windows, row_length) = (&pass.rows.windows[rows], pass.columns.windows.len() * channels);
    let mut suspect = false;
    for (index, window) in windows.iter().enumerate() {
        let start = index * row_length;
        if index > 0 && windows[index - 1] == *window {
            out.copy_within(start - row_length..start, start);
            continue;
        }
        let mut next = window.start;
        while next < window.end {
            let strip = source.strip(pass, channels, window, next);
            next = strip.rows.end;
            suspect |= pass.add::<F>(&strip, partial, &mut out[start..]);
        }
    }
    suspect
}

/// Recomputes the targets that came out infinite or NaN, in case only a partial sum overflowed.
#[cold]
fn repair<F: Format>(pass: &Pass, image: &[F::Stored], channels: usize, first_row: usize, out: &mut [F::Stored]) {
    let width = pass.columns.windows.len();
    for (index, target) in out.iter_mut().enumerate().filter(|(_, target)| !F::decode(**target).is_finite()) {
        let (pixel, channel) = (index / channels, index % channels);
        let source = |row, column| F::decode(image[(row * pass.columns.sources + column) * channels + channel]);
        *target = F::encode(pass.recompute(first_row + pixel / width, pixel % width, &source));
    }
}
