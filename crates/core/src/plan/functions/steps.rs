//! A library function as a formula of float32 steps, and the steps that several libraries share.

use crate::formula::real::{Flag, Real, Term};
use crate::formula::{Builder, Formula, Id, Map, Op};
use crate::{DType, Format};

/// A function of one argument ignores the second.
pub(super) type Function = for<'a> fn([Term<'a>; 2]) -> Term<'a>;

/// A pointwise formula of two scalar inputs.
pub(crate) struct Recipe {
    pub formula: Formula,
    pub result: Id,
}

impl Recipe {
    pub(super) fn of(function: Function) -> Self {
        let f = Builder::default();
        let input = |name| Term::Node(&f, f.input(name, DType::Float32, &[], false).expect("it is a scalar"));
        let Term::Node(_, result) = function(["x", "y"].map(input)) else { unreachable!("it depends on x") };
        Self { formula: f.into_formula(), result }
    }

    /// Whether a step's result is left unrounded. See [`unrounded`].
    pub fn is_unrounded(&self, id: Id) -> bool {
        self.formula.nodes[id].args.first().is_some_and(|&arg| self.formula.nodes[arg].op == Op::Map(Map::Settled))
    }

    pub(super) fn values(&self, args: &[&[f64]], out: &mut [f64]) {
        const CHUNK: usize = 128;
        let mut registers = vec![[0.0; CHUNK]; self.result + 1];
        for (nth, out) in out.chunks_mut(CHUNK).enumerate() {
            for (id, node) in self.formula.nodes[..=self.result].iter().enumerate() {
                let (earlier, own) = registers.split_at_mut(id);
                let own = &mut own[0][..out.len()];
                let arg = |which: usize| &earlier[node.args[which % node.args.len()]][..];
                match node.op {
                    Op::Input(input) if input < args.len() => {
                        own.copy_from_slice(&args[input][nth * CHUNK..][..out.len()])
                    }
                    Op::Constant(number) if nth == 0 => own.fill(number.0),
                    Op::Map(map) => map.values(&[arg(0), arg(1), arg(2)], own),
                    _ => continue,
                }
                if !self.is_unrounded(id) {
                    Format::Float32.round_all(own);
                }
            }
            out.copy_from_slice(&registers[self.result][..out.len()]);
        }
    }
}

/// Marks the first argument of a step that is not rounded. The mark also keeps that step apart from its rounded twin.
pub(super) fn unrounded(x: Term) -> Term {
    Term::map(Map::Settled, &[x])
}

/// `a * b + c`, rounded once.
pub(super) fn fma<'a>(a: Term<'a>, b: impl Into<Term<'a>>, c: impl Into<Term<'a>>) -> Term<'a> {
    unrounded(a) * b + c
}

/// Horner's rule, from the highest power down.
pub(super) fn polynomial<'a>(x: Term<'a>, coefficients: &[f64]) -> Term<'a> {
    coefficients[1..].iter().fold(coefficients[0].into(), |total: Term, &next| x * total + next)
}

pub(super) fn fused_polynomial<'a>(x: Term<'a>, coefficients: &[f64]) -> Term<'a> {
    coefficients[1..].iter().fold(coefficients[0].into(), |total: Term, &next| fma(x, total, next))
}

pub(super) fn nearest_whole(x: Term) -> Term {
    Term::map(Map::Round, &[x])
}

/// `x * 2^exponent`, in two steps, since the power alone may lie outside float32.
pub(super) fn scaled<'a>(x: Term<'a>, exponent: Term<'a>) -> Term<'a> {
    let half = (exponent * 0.5).floor();
    x * Term::map(Map::Exp2, &[half]) * Term::map(Map::Exp2, &[exponent - half])
}

/// The `e` with `2^e <= x < 2^(e + 1)`. Just under a power of two the logarithm rounds up.
pub(super) fn exponent_of(x: Term) -> Term {
    let guess = Term::map(Map::Log2, &[x]).floor();
    scaled(x, -guess).is_below(1.0).pick(guess - 1.0, guess)
}

/// `result`, where `x` is positive and finite, and else the logarithm's own special value.
pub(super) fn with_special_logarithms<'a>(x: Term<'a>, result: Term<'a>) -> Term<'a> {
    (x.is_above(0.0) & x.is_finite()).pick(result, Real::log(x))
}

/// `size` with the sign of `x^y`. That, and what zeros and infinities give, is the same in every library.
pub(super) fn with_special_powers<'a>(x: Term<'a>, y: Term<'a>, size: Term<'a>) -> Term<'a> {
    let plain = Term::map(Map::Pow, &[x, y]);
    (plain.abs().is_above(0.0) & plain.is_finite() & size.is_finite()).pick(size.copysign(plain), plain)
}

/// Formula 7.1.26 of Abramowitz and Stegun, which is good to 1.5e-7.
pub(super) fn erf_from(x: Term, exp: fn(Term) -> Term) -> Term {
    let t = 1.0 / fma(x.abs(), 0.3275911, 1.0);
    let series = fused_polynomial(t, &[1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592]);
    fma(-exp(-(x * x)) * t, series, 1.0).copysign(x)
}
