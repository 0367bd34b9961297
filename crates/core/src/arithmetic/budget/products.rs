//! The error of a matrix product: a sum of products, with each total found by a GEMM.

use super::weighted::{Scratch, Weight};
use super::{Budget, FIRST_SAMPLE, Rounding, or_zero, sum_variance};
use crate::Format;
use crate::arithmetic::gemm::{add_product, add_strided_product, add_terms};
use crate::arithmetic::{Factors, MAX_PLANES, pieces};
use crate::formula::Id;
use crate::formula::real::{Flag, Real};
use crate::machine::simd::vectorised;
use crate::plan::units::{self, Class, Unit};

/// How many of its real partial sums a thorough budget looks at.
const CHECKPOINTS: usize = 16;

/// A right kernel moves an 8-bit unit's total to float32 after so many products at the latest.
const MAX_UNPROMOTED_PRODUCTS: usize = 128;

/// A product of 8-bit floats has few bits, so truncation leaves it exact if it is at least this many steps large.
const EXACT_PRODUCT_STEPS: f64 = 64.0;

/// The error of a matrix unit, which truncates its terms and totals toward zero.
#[derive(Clone, Copy)]
pub(super) struct Truncation {
    /// See [`Unit::cuts`].
    cuts: [f64; 2],
    terms: f64,
    /// The products that are added before the total leaves the unit.
    chain: f64,
    is_float8: bool,
}

impl Truncation {
    /// Per unit of the totals' mean square: the variance of the losses that have no common sign.
    fn scatter(self) -> f64 {
        let Self { cuts: [of_term, of_result], terms, chain, .. } = self;
        terms * of_term * of_term / 3.0 + terms * chain * (of_result / 2.0).powi(2)
    }

    /// Likewise for the rest. Each truncation loses half a step on average, and those losses add up as far as the terms
    /// `lean` to one sign. `hit` is the share of the terms that lose anything.
    #[inline(always)]
    fn bias<N: Real>(self, lean: N, hit: N) -> N {
        let loss = (hit * self.cuts[0] + self.cuts[1]) * (self.terms / 2.0);
        or_zero(lean).at_most(1.0) * loss * loss
    }

    /// Of the terms' total, and the totals of their squares and of their sizes. `partial` is the mean square of
    /// the real partial sums, where that is known.
    #[inline(always)]
    fn variance<N: Real>(self, [total, squares, sizes]: [N; 3], partial: f64) -> N {
        let share = self.chain / self.terms;
        let in_unit = total * total * (share * share / 3.0) + squares * (share / 2.0);
        // The step is a fraction of the power of two below the total, whose square is about half of the total's.
        let scale = in_unit.at_least(if share == 1.0 { partial } else { 0.0 }) / 2.0;
        let spared = || (scale.sqrt() * (EXACT_PRODUCT_STEPS * self.cuts[0] * self.terms) / sizes).at_most(1.0);
        let hit = if self.is_float8 { spared() } else { 1.0.into() };
        or_zero(scale * (self.bias(total / sizes * (total / sizes), hit) + self.scatter()))
    }
}

/// What a product adds to the variance that it inherits.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    /// Per square of the total, and per sum of the terms' squares.
    per_total: f64,
    per_square: f64,
    /// By underflow.
    floor: f64,
    last: Rounding,
    pub unit: Option<Truncation>,
    rounds: bool,
}

impl Rule {
    #[inline(always)]
    fn of_total<N: Real>(self, total: N, has_terms: N::Flag) -> N {
        total * self.per_total * total + has_terms.pick(self.floor, 0.0) + self.last.of(total)
    }

    #[inline(always)]
    fn in_any_order<N: Real>(self, total: N, squares: N) -> N {
        or_zero(self.of_total(total, squares.is_above(0.0)) + squares * self.per_square)
    }

    /// The whole variance, from the terms' total, and the totals of their squares and of their sizes.
    #[inline(always)]
    pub fn by_all_totals<N: Real>(self, totals @ [total, squares, _]: [N; 3], inherited: N) -> N {
        let own = self.in_any_order(total, squares);
        let own = self.unit.map_or(own, |unit| own + unit.variance(totals, 0.0));
        sum_variance(total, inherited, if self.rounds { own } else { 0.0.into() })
    }
}

/// A quick budget needs only a total and one weighted sum of the terms' squares, so fewer products.
#[derive(Clone, Copy)]
pub(super) struct Folded {
    rule: Rule,
    /// For each product, the weights of its two factors.
    pub products: [Option<[Weight; 2]>; 2],
    /// The weighted sum is at least this multiple of the squares' sum.
    least: f64,
}

impl Folded {
    #[inline(always)]
    pub fn variance<N: Real>(self, total: N, weighted: N) -> N {
        let mut own = self.rule.of_total(total, weighted.is_above(0.0));
        if let Some(unit) = self.rule.unit {
            // The sum of the terms' sizes is not known. It is at most the root of their number times their squares.
            let lean = total * total * (self.least / unit.terms) / weighted;
            own = own + total * total * unit.bias(lean, 1.0.into()) * (1.0 / 6.0);
        }
        sum_variance(total, weighted, if self.rule.rounds { or_zero(own) } else { 0.0.into() })
    }
}

/// What a thorough budget measures by adding the products in their own order.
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
    pub(super) fn product(&self, id: Id, factors: &mut dyn Factors, out: &mut [&mut [f64]]) {
        let ((rows, terms, columns), Some(folded)) = (factors.sizes(), self.folded(id)) else {
            return self.product_in_detail(id, factors, out);
        };
        let ([totals, variances], mut scratch) = (out, Scratch::default()) else { return };
        for (first, depth) in pieces(terms, factors.usual_depth()) {
            let (piece, sizes) = (factors.strided_piece(first, depth), [rows, depth, columns]);
            let [a, b] = piece.map(|(factor, steps)| (factor.values(), steps));
            add_strided_product(sizes, (totals, [columns, 1]), a, b);
            folded.products.iter().flatten().for_each(|weights| scratch.add_product(sizes, variances, piece, *weights));
        }
        vectorised!({
            variances.iter_mut().zip(&**totals).for_each(|(own, &total)| *own = folded.variance(total, *own));
        });
    }

    /// None where signed samples or an 8-bit unit need each total by itself.
    pub(super) fn folded(&self, id: Id) -> Option<Folded> {
        let mut rule = self.product_rule(id);
        (!self.model.has_samples() && rule.unit.is_none_or(|unit| !unit.is_float8)).then_some(())?;
        let scatter = rule.unit.map_or(0.0, Truncation::scatter);
        rule.per_total += scatter / 6.0;
        // The variance of a rounded input is a multiple of its square, but for float16's many subnormals.
        let share_of_square = |&arg: &Id| {
            let source = self.formula.behind_views(arg);
            let is_multiple =
                self.formula.nodes[source].args.is_empty() && self.traits[source].format != Format::Float16;
            if self.inexact[arg] { is_multiple.then_some(self.traits[source].rounding.relative) } else { Some(0.0) }
        };
        let shares = [0, 1].map(|which| share_of_square(&self.formula.nodes[id].args[which]));
        let own = if rule.rounds { rule.per_square + scatter / 4.0 } else { 0.0 };
        let least = own + shares.iter().flatten().sum::<f64>();
        let (first, square) = (Weight::Variance { per_square: least }, Weight::SQUARE);
        let products = match shares.map(|share| share.is_none()) {
            [false, false] => [Some([Weight::Square { times: least }, square]), None],
            [true, false] => [Some([first, square]), None],
            [false, true] => [Some([square, first]), None],
            [true, true] => [Some([first, square]), Some([square, Weight::VARIANCE])],
        };
        Some(Folded { rule, products, least })
    }

    pub(super) fn product_rule(&self, id: Id) -> Rule {
        let (terms, last) = (self.formula.terms(id), self.traits[id].rounding);
        let accumulator = Rounding::to(self.accumulator(id, terms));
        let [per_total, per_square, floor] = Self::additions(accumulator, self.chain(terms) as f64);
        // TF32 rounds, or truncates, both factors; truncation also shrinks the whole sum.
        let tf32 = if self.model.tf32 { Rounding::to(Format::Tf32).relative } else { 0.0 };
        Rule {
            per_total: per_total + 2.0 * tf32,
            // Rounded products cost no more than the rounded factors that a loose budget has already.
            per_square: per_square + self.wide.relative + 4.0 * tf32,
            floor: floor + terms as f64 * last.floor,
            last,
            unit: self.truncation(id, terms),
            rounds: self.formula.nodes[id].rounds(),
        }
    }

    fn product_in_detail(&self, id: Id, factors: &mut dyn Factors, out: &mut [&mut [f64]]) {
        let ((rows, terms, columns), rule) = (factors.sizes(), self.product_rule(id));
        let inexact = [0, 1].map(|which| self.inexact[self.formula.nodes[id].args[which]]);
        let (mut squares, mut scratch) = (vec![0.0; rows * columns], Scratch::default());
        let mut trace = self.follows_order(id, terms).then(|| Trace {
            partial_squares: squares.clone(),
            row_repeats: vec![0.0; rows],
            column_repeats: vec![0.0; columns],
        });
        let mut sizes = vec![0.0; if rule.unit.is_some() { squares.len() } else { 0 }];
        for (first, depth) in pieces(terms, factors.usual_depth()) {
            let [a, b] = factors.piece(first, depth);
            match &mut trace {
                Some(trace) => {
                    trace.add_piece(out[0], [a.values(), b.values()], depth, terms.div_ceil(CHECKPOINTS).max(4))
                }
                None => add_product(out[0], a.values(), b.values(), depth),
            }
            let piece = [(a, [depth, 1]), (b, [columns, 1])];
            let mut add = |to: &mut [f64], weights| scratch.add_product([rows, depth, columns], to, piece, weights);
            add(&mut squares, [Weight::SQUARE; 2]);
            if rule.unit.is_some() {
                add(&mut sizes, [Weight::Size; 2]);
            }
            if inexact[0] {
                add(out[1], [Weight::VARIANCE, Weight::SQUARE]);
                (FIRST_SAMPLE..a.planes).for_each(|k| add_product(out[k], a.plane(k), b.values(), depth));
            }
            if inexact[1] {
                add(out[1], [Weight::SQUARE, Weight::VARIANCE]);
                (FIRST_SAMPLE..b.planes).for_each(|k| add_product(out[k], a.values(), b.plane(k), depth));
            }
        }
        sizes.resize(squares.len(), 0.0);
        if let [totals, variances] = out {
            let elements = variances.iter_mut().zip(&**totals).zip(&squares).zip(&sizes);
            return vectorised!({
                elements.for_each(|(((own, &total), &squares), &sizes)| {
                    *own = rule.by_all_totals([total, squares, sizes], *own)
                })
            });
        }
        let (count, chain) = (terms.max(1) as f64, self.chain(terms) as f64);
        let per_partial = Rounding::to(self.accumulator(id, terms)).relative * chain / count;
        for at in 0..squares.len() {
            let mut element: [f64; MAX_PLANES] = std::array::from_fn(|plane| out[plane][at]);
            let (partials, repeated) = trace.as_ref().map_or((0.0, 0.0), |own| {
                (
                    own.partial_squares[at],
                    own.row_repeats[at / columns] * own.column_repeats[at % columns] / (count * count),
                )
            });
            let in_order = per_partial * partials * (1.0 + repeated * chain / 9.0);
            let in_unit =
                rule.unit.map_or(0.0, |unit| unit.variance([element[0], squares[at], sizes[at]], partials / count));
            self.settle(id, rule.in_any_order(element[0], squares[at]).max(in_order) + in_unit, &mut element);
            out.iter_mut().zip(element).for_each(|(plane, number)| plane[at] = number);
        }
    }

    /// The truncation of the least or the most accurate matrix unit that accepts the factors.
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
        let chain = if is_float8 && !model.stalls { terms.min(MAX_UNPROMOTED_PRODUCTS) } else { terms };
        // The finest unit loses too little to belong in the quick tight budget.
        let counts = model.wide == Format::Float32 && terms > 0 && (model.any_unit || model.has_samples());
        counts.then_some(Truncation { cuts, terms: terms as f64, chain: chain as f64, is_float8 })
    }
}
