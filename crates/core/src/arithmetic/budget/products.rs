//! The error of a matrix product: a sum of products, with each total found by a GEMM.

use super::{Budget, Detail, FIRST_SAMPLE, Rounding, UNBOUNDED, or_zero};
use crate::Format;
use crate::arithmetic::gemm::{add_product, add_terms};
use crate::arithmetic::{Factors, MOST_PLANES, pieces};
use crate::formula::Id;
use crate::machine::simd::{pick, vectorised};
use crate::plan::units::{self, Class, Unit};
use crate::tensor::block::Block;

/// How many of its real partial sums a thorough budget looks at.
const CHECKPOINTS: usize = 16;

/// A right kernel moves an 8-bit unit's total to float32 after so many products at the latest.
const LONGEST_UNPROMOTED: usize = 128;

/// A product of 8-bit floats has few bits, so a cut spares those that are so many steps large.
const SPARED_STEPS: f64 = 64.0;

/// What a matrix unit loses by cutting its terms and totals toward zero.
#[derive(Clone, Copy)]
struct Truncation {
    /// See [`Unit::cuts`].
    cuts: [f64; 2],
    terms: f64,
    /// The products that are added before the total leaves the unit.
    chain: f64,
    is_float8: bool,
}

impl Truncation {
    /// Of the terms' total, and the totals of their squares and of their sizes. `partial` is the mean square of
    /// the real partial sums, where that is known.
    #[inline(always)]
    fn variance(self, [total, squares, sizes]: [f64; 3], partial: f64) -> f64 {
        let (Self { cuts: [of_term, of_result], terms, chain, is_float8 }, share) = (self, self.chain / self.terms);
        let in_unit = (total * share).powi(2) / 3.0 + squares * share / 2.0;
        // A cut is a share of the power of two below the total, whose square is about half of the total's.
        let scale = pick(share == 1.0, in_unit.max(partial), in_unit) / 2.0;
        // Each cut loses half a step on average. Those losses add up as far as the terms have one sign.
        let lean = or_zero(total / sizes * (total / sizes)).min(1.0);
        let hit = if is_float8 { (SPARED_STEPS * of_term * scale.sqrt() * terms / sizes).min(1.0) } else { 1.0 };
        let bias =
            lean * (terms * (hit * of_term + of_result) / 2.0).powi(2) + terms * chain * (of_result / 2.0).powi(2);
        or_zero(scale * (terms * of_term * of_term / 3.0 + bias))
    }
}

fn transform(from: &[f64], to: &mut Vec<f64>, change: impl Fn(f64) -> f64) {
    to.resize(from.len(), 0.0);
    vectorised!({ to.iter_mut().zip(from).for_each(|(to, from)| *to = change(*from)) });
}

/// What a thorough budget learns about the terms' own order.
#[derive(Default)]
struct Trace {
    partial_squares: Vec<f64>,
    /// How often a row's or a column's factor equals the one before.
    row_repeats: Vec<f64>,
    column_repeats: Vec<f64>,
}

impl Trace {
    /// Adds a piece to the totals in steps, and notes the partial sums after each.
    fn add_piece(&mut self, totals: &mut [f64], [a, b]: [&[f64]; 2], depth: usize, step: usize) {
        for (first, step) in pieces(depth, step) {
            add_terms(totals, a, b, depth, first..first + step);
            let squares = self.partial_squares.iter_mut().zip(&*totals);
            vectorised!({ squares.for_each(|(total, partial)| *total += step as f64 * partial * partial) });
        }
        for (repeats, row) in self.row_repeats.iter_mut().zip(a.chunks(depth)) {
            *repeats += row.windows(2).filter(|pair| pair[0] == pair[1] && pair[0] != 0.0).count() as f64;
        }
        let columns = self.column_repeats.len();
        for (row, next) in b.chunks(columns).zip(b.chunks(columns).skip(1)) {
            for ((repeats, x), y) in self.column_repeats.iter_mut().zip(row).zip(next) {
                *repeats += f64::from(x == y && *x != 0.0);
            }
        }
    }
}

impl Budget<'_> {
    pub(super) fn product(&self, id: Id, factors: &mut dyn Factors, out: &mut Block) {
        let ((rows, terms, columns), thorough) = (factors.sizes(), self.model.has_samples());
        let inexact = [0, 1].map(|which| self.inherits(id, self.formula.nodes[id].args[which]));
        let (mut squares, mut trace) = (vec![0.0; out.len()], Trace::default());
        if thorough {
            trace = Trace {
                partial_squares: squares.clone(),
                row_repeats: vec![0.0; rows],
                column_repeats: vec![0.0; columns],
            };
        }
        let is_partial = self.model.detail == Detail::Understated && !self.model.loose;
        let counted = if is_partial { terms.div_ceil(4) } else { terms };
        let truncation = self.truncation(id, terms);
        let mut sizes = vec![0.0; if truncation.is_some() { out.len() } else { 0 }];
        let [mut a_squared, mut b_squared, mut bounded] = [const { Vec::new() }; 3];
        for (first, depth) in pieces(terms, factors.usual_depth().min(counted.max(64))) {
            let [a, b] = factors.piece(first, depth);
            if thorough {
                trace.add_piece(out.plane_mut(0), [a.values(), b.values()], depth, terms.div_ceil(CHECKPOINTS).max(4));
            } else {
                add_product(out.plane_mut(0), a.values(), b.values(), depth);
            }
            if first >= counted {
                continue;
            }
            if truncation.is_some() {
                transform(a.values(), &mut a_squared, f64::abs);
                transform(b.values(), &mut b_squared, f64::abs);
                add_product(&mut sizes, &a_squared, &b_squared, depth);
            }
            transform(a.values(), &mut a_squared, |x| x * x);
            transform(b.values(), &mut b_squared, |x| x * x);
            add_product(&mut squares, &a_squared, &b_squared, depth);
            // An infinite variance times a zero factor must give zero.
            let finite = |variance: f64| variance.min(1e200);
            if inexact[0] {
                transform(a.plane(1), &mut bounded, finite);
                add_product(out.plane_mut(1), &bounded, &b_squared, depth);
                (FIRST_SAMPLE..a.planes).for_each(|k| add_product(out.plane_mut(k), a.plane(k), b.values(), depth));
            }
            if inexact[1] {
                transform(b.plane(1), &mut bounded, finite);
                add_product(out.plane_mut(1), &a_squared, &bounded, depth);
                (FIRST_SAMPLE..b.planes).for_each(|k| add_product(out.plane_mut(k), a.values(), b.plane(k), depth));
            }
        }
        self.add_own_errors(id, terms, [&squares, &sizes], &trace, out);
    }

    /// That of the coarsest or the finest unit that takes the factors.
    fn truncation(&self, id: Id, terms: usize) -> Option<Truncation> {
        let (formula, model) = (self.formula, self.model);
        let is_float8 =
            model.any_unit && formula.nodes[id].args.iter().all(|&arg| units::is_scaled_float8(formula, arg));
        let own = Class::of(formula.storage()).or(model.tf32.then_some(Class::Tf32));
        // Float32 products may be made of several 16-bit ones.
        let class = if is_float8 { Class::Float8 } else { own.or(model.loose.then_some(Class::BFloat16))? };
        let mut cuts: Vec<[f64; 2]> = Unit::taking(class).filter_map(Unit::cuts).collect();
        cuts.sort_by(|a, b| a[0].total_cmp(&b[0]));
        let cuts = *if is_float8 || (model.any_unit && own.is_some()) { cuts.last() } else { cuts.first() }?;
        let chain = if is_float8 && !model.stalls { terms.min(LONGEST_UNPROMOTED) } else { terms };
        // The finest unit loses too little to belong in the quick tight budget.
        let counts = model.wide == Format::Float32 && terms > 0 && (model.any_unit || model.has_samples());
        (counts && model.detail != Detail::Understated).then_some(Truncation {
            cuts,
            terms: terms as f64,
            chain: chain as f64,
            is_float8,
        })
    }

    fn add_own_errors(&self, id: Id, terms: usize, [squares, sizes]: [&[f64]; 2], trace: &Trace, out: &mut Block) {
        let (model, chain) = (self.model, self.chain(terms));
        let accumulator = Rounding::to(self.accumulator(id, terms));
        let working = self.traits[id].rounding;
        // TF32 rounds, or truncates, both factors; truncation also shrinks the whole sum.
        let tf32 = if model.tf32 { Rounding::to(Format::Tf32).relative } else { 0.0 };
        // Rounded products cost no more than the rounded factors that a loose budget has already.
        let per_term = self.wide.relative + 4.0 * tf32 + self.rounding_of_terms(id);
        let of_any_order = |total: f64, squares: f64| {
            let underflow = pick(squares > 0.0, terms as f64 * working.floor, 0.0);
            let products = per_term * squares + underflow + 2.0 * tf32 * total * total;
            or_zero(Self::additions(accumulator, chain, total, squares) + products + working.of(total))
        };
        let truncation = self.truncation(id, terms);
        let mut planes: Vec<&mut [f64]> = out.planes_mut().collect();
        if let [totals, variances] = &mut planes[..] {
            let rounds = self.formula.nodes[id].rounds();
            if let Some(unit) = truncation.filter(|_| rounds) {
                vectorised!({
                    for (((variance, &total), &squares), &sizes) in
                        variances.iter_mut().zip(&**totals).zip(squares).zip(sizes)
                    {
                        *variance += unit.variance([total, squares, sizes], 0.0);
                    }
                });
            }
            return vectorised!({
                for ((variance, &total), &squares) in variances.iter_mut().zip(&**totals).zip(squares) {
                    let own = pick(rounds, of_any_order(total, squares), 0.0);
                    let widened = pick(*variance < UNBOUNDED, *variance + own, f64::INFINITY);
                    *variance = pick(total.is_finite(), widened, 0.0);
                }
            });
        }
        let columns = trace.column_repeats.len();
        for at in 0..squares.len() {
            let mut element: [f64; MOST_PLANES] = std::array::from_fn(|plane| planes[plane][at]);
            let (partials, count) = (trace.partial_squares[at], terms.max(1) as f64);
            let repeated = trace.row_repeats[at / columns] * trace.column_repeats[at % columns] / (count * count);
            let in_order =
                accumulator.relative * partials * (chain as f64 / count) * (1.0 + repeated * chain as f64 / 9.0);
            let in_unit =
                truncation.map_or(0.0, |unit| unit.variance([element[0], squares[at], sizes[at]], partials / count));
            self.settle(id, of_any_order(element[0], squares[at]).max(in_order) + in_unit, &mut element);
            planes.iter_mut().zip(element).for_each(|(plane, number)| plane[at] = number);
        }
    }
}
