//! Matrix products. Those of narrow floats run on the core's model of the GPU's matrix unit.

use lastbit_core::gpu::{Gpu, Product, add_exact_product};
use lastbit_core::{Format, vectorised};

use crate::types::{Element, Type, signed, unsigned};
use crate::value::Value;

/// What becomes of float32 factors.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DotPrecision {
    Tf32,
    /// Each is kept as the sum of two bfloat16 numbers.
    TwoBFloat16,
    /// Also stands for the splits that keep all of float32's digits.
    Ieee,
}

#[derive(Debug, Clone, Copy)]
pub struct Dot {
    pub precision: DotPrecision,
    /// After so many products of 8-bit floats the total leaves the unit. Zero for never.
    pub promote: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct ScaledDot {
    pub formats: [Format; 2],
    /// Two 4-bit numbers in a byte are neighbours along the sum, and not across it.
    pub packs_terms: [bool; 2],
    pub has_scales: [bool; 2],
}

type Operand<'v> = (&'v Value, &'v Type);

fn matrix_sizes(of: &Type) -> [usize; 2] {
    [of.shape[of.shape.len() - 2], of.shape[of.shape.len() - 1]]
}

fn numbers((value, of): Operand) -> Vec<f64> {
    match of.element {
        Element::Float(_) => value.floats(of.count()),
        _ => value.lanes(of.count()).iter().map(|&word| word as i64 as f64).collect(),
    }
}

/// One fused multiply-add after another, as without a matrix unit.
fn add_chains(out: &mut [f64], a: &[f64], b: &[f64], terms: usize) {
    let (columns, single) = (b.len() / terms, |all: &[f64]| all.iter().map(|&x| x as f32).collect::<Vec<_>>());
    let (b, mut totals) = (single(b), single(out));
    vectorised!({
        for (totals, row) in totals.chunks_mut(columns).zip(a.chunks(terms)) {
            for (&factor, others) in row.iter().zip(b.chunks(columns)) {
                totals
                    .iter_mut()
                    .zip(others)
                    .for_each(|(total, &other)| *total = (factor as f32).mul_add(other, *total));
            }
        }
    });
    out.iter_mut().zip(totals).for_each(|(out, total)| *out = total.into());
}

impl Dot {
    /// `gpu` is None for an exact product.
    fn add(self, gpu: Option<Gpu>, [a, b]: [(Vec<f64>, Option<Format>); 2], total: Operand) -> Value {
        let ([rows, columns], mut out) = (matrix_sizes(total.1), numbers(total));
        let (terms, format) = (a.0.len() * columns / out.len(), total.1.element.format());
        let ([mut a, mut b], formats) = ([a.0, b.0], a.1.zip(b.1).filter(|own| own.0 < Format::Float64));
        if gpu.is_some() && self.precision == DotPrecision::TwoBFloat16 {
            let round = |x: f64| Format::BFloat16.round_quickly(x);
            a.iter_mut().chain(&mut b).for_each(|x| *x = round(*x) + round(*x - round(*x)));
        }
        let taken = |own: Format| {
            if own == Format::Float32 && self.precision == DotPrecision::Tf32 { Format::Tf32 } else { own }
        };
        for ((out, a), b) in out.chunks_mut(rows * columns).zip(a.chunks(rows * terms)).zip(b.chunks(terms * columns)) {
            let (Some(gpu), Some((left, right)), Some(total)) = (gpu, formats, format) else {
                add_exact_product(out, a, b, terms);
                continue;
            };
            let promote = Some(self.promote).filter(|count| (1..=terms).contains(count));
            if !gpu.add_product(Product { factors: [taken(left), taken(right)], total, promote }, out, [a, b], terms) {
                add_chains(out, a, b, terms);
                total.round_all(out);
            }
        }
        let word =
            |x: f64| if format.is_some() { x.to_bits() } else { signed(x as i64 as u64, total.1.element.bits()) };
        out.into_iter().map(word).collect::<Vec<_>>().into()
    }

    pub fn apply(self, gpu: Option<Gpu>, args: &[Operand]) -> Value {
        self.add(gpu, [args[0], args[1]].map(|factor| (numbers(factor), factor.1.element.format())), args[2])
    }
}

impl ScaledDot {
    /// The left or the right factor times its scales.
    fn factor(self, side: usize, (value, of): Operand, scales: Option<Operand>) -> Vec<f64> {
        let (format, stored) = (self.formats[side], matrix_sizes(of));
        let (mut sizes, term_axis) = (stored, 1 - side);
        let packed_axis = (format.bits() == 4).then_some(if self.packs_terms[side] { term_axis } else { side });
        packed_axis.into_iter().for_each(|axis| sizes[axis] *= 2);
        let number = |of: &Type, word: u64, format: Format| match of.element {
            Element::Float(_) => f64::from_bits(word),
            _ => format.decode(unsigned(word, format.bits())),
        };
        let lane = |lane: usize| {
            let (batch, place) = (lane / (sizes[0] * sizes[1]), [lane / sizes[1] % sizes[0], lane % sizes[1]]);
            let at = [0, 1].map(|axis| place[axis] * stored[axis] / sizes[axis]);
            let word = value.at((batch * stored[0] + at[0]) * stored[1] + at[1]);
            let scale = scales.map_or(1.0, |(scales, of_scales)| {
                let [lines, groups] = matrix_sizes(of_scales);
                let at = (batch * lines + place[side]) * groups + place[term_axis] * groups / sizes[term_axis];
                number(of_scales, scales.at(at), Format::Float8E8M0)
            });
            number(of, word >> packed_axis.map_or(0, |axis| 4 * (place[axis] % 2)), format) * scale
        };
        (0..of.count() << usize::from(packed_axis.is_some())).map(lane).collect()
    }

    /// As before Blackwell: both factors are converted to 16-bit floats and multiplied as usual.
    pub fn apply(self, gpu: Option<Gpu>, args: &[Operand]) -> Value {
        let format = if self.formats.contains(&Format::Float16) { Format::Float16 } else { Format::BFloat16 };
        let mut scales = args[3..].iter().copied();
        let factors = [0, 1].map(|side| {
            (self.factor(side, args[side], if self.has_scales[side] { scales.next() } else { None }), Some(format))
        });
        Dot { precision: DotPrecision::Ieee, promote: 0 }.add(gpu, factors, args[2])
    }
}
