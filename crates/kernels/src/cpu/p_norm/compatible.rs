//! The 16-bit p-norm backward pass with the roundings of PyTorch 2.12 on a CPU.
//!
//! PyTorch composes it from tensor operations. Each computes in float32 and rounds to storage.

use fearless_simd::Simd;

use super::reduction::Slab;
use super::terms::{Tie, TieGradient};
use crate::cpu::format::Format;
use crate::cpu::lanes::Lanes;
use crate::cpu::sweep::Term;

/// A value for each 16-bit pattern.
type Table = [u16; 1 << 16];

pub(super) struct Backward<F> {
    p: f64,
    /// The factor of the gradient that depends on `x` alone, for a general `p`.
    table: Option<Box<Table>>,
    single_output: bool,
    format: std::marker::PhantomData<F>,
}

impl<F: Format> Backward<F> {
    pub fn new(p: f64, x: &[F::Stored], outputs: usize) -> Self {
        let table = (![2.0, 3.0, 4.0].contains(&p) && p.is_finite()).then(|| tabulate::<F>(p, bytemuck::cast_slice(x)));
        Self { p, table, single_output: outputs == 1, format: std::marker::PhantomData }
    }

    pub fn run(&self, slab: &Slab, grad: &[F::Stored], x: &[F::Stored], norm: &[F::Stored], out: &mut [F::Stored]) {
        let p = self.p;
        let (grad, norm) = (|output| value::<F>(grad[output]), |output| value::<F>(norm[output]));
        let scale = |output| match norm(output) {
            0.0 => 0.0,
            norm => round::<F>(grad(output) / pow::<F>(norm, p - 1.0)),
        };
        if let Some(table) = &self.table {
            let factors =
                |output| if p < 1.0 { [grad(output), pow::<F>(norm(output), 1.0 - p)] } else { [scale(output), 1.0] };
            slab.map::<F, _, 2>(LookUp(table), x, |output| factors(output).map(f64::from), out);
        } else if p == 3.0 || p == 4.0 {
            slab.map::<F, _, 1>(Product { squared: p == 4.0 }, x, |output| [scale(output).into()], out);
        } else if p == 2.0 {
            slab.map::<F, _, 2>(Quotient, x, |output| [norm(output).into(), grad(output).into()], out);
        } else {
            let ties = slab.reduce::<F, _, 1>(Tie, x, |output| [norm(output).into()]);
            // The counts are cast to the storage dtype, except that a lone divisor is taken as a scalar.
            let count =
                |output: usize| if self.single_output { ties[output] as f32 } else { round::<F>(ties[output] as f32) };
            let parameters = |output| [norm(output), round::<F>(grad(output) / count(output))].map(f64::from);
            slab.map::<F, _, 2>(TieGradient, x, parameters, out);
        }
    }
}

fn value<F: Format>(stored: F::Stored) -> f32 {
    F::decode(stored) as f32
}

fn round<F: Format>(wide: f32) -> f32 {
    value::<F>(F::encode(wide.into()))
}

/// `torch.pow(tensor, scalar)`. Some exponents are recognised before they are rounded, and some after.
fn pow<F: Format>(base: f32, exponent: f64) -> f32 {
    // PyTorch multiplies bfloat16 in bfloat16, and float16 in float32.
    let step = |product: f32| if F::SPARE_RANGE { product } else { round::<F>(product) };
    round::<F>(match (exponent, round::<F>(exponent as f32)) {
        (0.5, _) => base.sqrt(),
        (-0.5, _) => base.sqrt().recip(),
        (-1.0, _) => base.recip(),
        (_, 1.0) => base,
        (_, 2.0) => base * base,
        (_, 3.0) => step(base * base) * base,
        (_, -2.0) => step(base * base).recip(),
        (_, stored) => f64::from(base).powf(stored.into()) as f32,
    })
}

/// Fills in at least the entries that `x` needs.
fn tabulate<F: Format>(p: f64, x: &[u16]) -> Box<Table> {
    let entry = |bits: u16| -> u16 {
        let x = value::<F>(bytemuck::cast(bits));
        let sign = f32::from(i8::from(x > 0.0) - i8::from(x < 0.0));
        let factor = match x {
            _ if p > 2.0 => x * pow::<F>(x.abs(), p - 2.0),
            0.0 => 0.0,
            _ => sign * pow::<F>(x.abs(), p - 1.0),
        };
        bytemuck::cast(F::encode(factor.into()))
    };
    const NEGATIVE: usize = 1 << 15;
    let mut table: Box<Table> = vec![0; 2 * NEGATIVE].try_into().expect("the length of a table");
    if x.len() < NEGATIVE {
        x.iter().for_each(|&bits| table[usize::from(bits)] = entry(bits));
    } else {
        for bits in 0..NEGATIVE {
            table[bits] = entry(bits as u16);
            table[NEGATIVE + bits] = table[bits] ^ NEGATIVE as u16;
        }
        // The function is odd everywhere but at zero, whose `sgn` has no sign.
        table[NEGATIVE] = entry(NEGATIVE as u16);
    }
    table
}

/// `R(R(table[x] * first) * second)`.
#[derive(Clone, Copy)]
struct LookUp<'a>(&'a Table);

impl Term<1, 2, 1> for LookUp<'_> {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], [first, second]: [Lanes<S, F>; 2]) -> [Lanes<S, F>; 1] {
        let mut stored = x.to_stored();
        for bits in bytemuck::cast_slice_mut::<_, u16>(&mut stored) {
            *bits = self.0[usize::from(*bits)];
        }
        [(Lanes::load(x.simd(), &stored) * first).rounded() * second]
    }
}

/// `R(R(x * R(|x|^(p - 2))) * scale)` at p = 3 and 4, where multiplying is quicker than looking up.
#[derive(Clone, Copy)]
struct Product {
    squared: bool,
}

impl Term<1, 1, 1> for Product {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], [scale]: [Lanes<S, F>; 1]) -> [Lanes<S, F>; 1] {
        let power = if self.squared { (x * x).rounded() } else { x.abs() };
        [(x * power).rounded() * scale]
    }
}

/// `R(grad * R(x / norm))`, where the quotient by a zero norm is zero.
#[derive(Clone, Copy)]
struct Quotient;

impl Term<1, 2, 1> for Quotient {
    #[inline(always)]
    fn apply<S: Simd, F: Format>(self, [x]: [Lanes<S, F>; 1], [norm, grad]: [Lanes<S, F>; 2]) -> [Lanes<S, F>; 1] {
        let zero = x.constant(0.0);
        [grad * norm.equals(zero).select(zero, (x / norm).rounded())]
    }
}
