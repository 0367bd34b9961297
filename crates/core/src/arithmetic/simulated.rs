//! The bits that a kernel with a plan's rounding points returns.
//!
//! Each operation is done in f64 and then rounded. For the basic operations that equals doing them in
//! float32; library functions come out correctly rounded.

use super::exact::Compensated;
use super::{Arithmetic, Factors, MOST_PLANES, Scratch, gemm, pieces, values_of};
use crate::Format;
use crate::eval::{Block, Span};
use crate::formula::{Id, Map, Op};
use crate::plan::{Finish, Order, Plan, Summation};

pub(crate) struct Simulated<'a>(pub &'a Plan);

#[derive(Clone)]
pub(crate) struct Sum {
    how: Summation,
    exact: Compensated,
    /// Lanes, blocks or the stack of a tree, as the order has it.
    partials: Vec<f64>,
    count: usize,
}

impl Sum {
    fn new(how: Summation) -> Self {
        Self { how, exact: Compensated::default(), partials: Vec::new(), count: 0 }
    }

    #[inline]
    fn add(&mut self, term: f64) {
        let plus = |a: f64, b: f64| self.how.accumulator.round_quickly(a + b);
        let slot = match self.how.order {
            Order::Exact => return self.exact.add(term),
            Order::Sequential => 0,
            Order::Lanes { count, .. } => self.count % count,
            Order::Blocks { size, .. } => self.count / size,
            Order::Pairwise => self.partials.len(),
        };
        match self.partials.get_mut(slot) {
            Some(partial) => *partial = plus(*partial, term),
            None => self.partials.push(plus(0.0, term)),
        }
        self.count += 1;
        if self.how.order == Order::Pairwise {
            for _ in 0..self.count.trailing_zeros() {
                if let [.., below, top] = &mut self.partials[..] {
                    *below = plus(*below, *top);
                }
                self.partials.pop();
            }
        }
    }

    fn value(&self) -> f64 {
        let plus = |a: f64, b: f64| self.how.accumulator.round_quickly(a + b);
        let finish = match self.how.order {
            Order::Exact => return self.how.accumulator.round(self.exact.value()),
            Order::Pairwise => return self.partials.iter().rev().fold(0.0, |total, &partial| plus(partial, total)),
            Order::Sequential => Finish::Sequential,
            Order::Lanes { finish, .. } | Order::Blocks { finish, .. } => finish,
        };
        if finish == Finish::Sequential {
            return self.partials.iter().fold(0.0, |total, &partial| plus(total, partial));
        }
        let mut level = self.partials.clone();
        level.resize(level.len().next_power_of_two(), 0.0);
        while level.len() > 1 {
            let half = level.len() / 2;
            let pair = |i: usize| {
                if finish == Finish::Halving {
                    plus(level[i], level[i + half])
                } else {
                    plus(level[2 * i], level[2 * i + 1])
                }
            };
            level = (0..half).map(pair).collect();
        }
        level[0]
    }
}

impl Simulated<'_> {
    fn round(&self, id: Id, values: &mut [f64]) {
        let (node, step) = (&self.0.formula.nodes[id], self.0.step(id));
        if !step.fused && (node.rounds() || (matches!(node.op, Op::Constant(_)) && !node.integer)) {
            self.0.working.round_all(values);
        }
        if let Some(format) = step.round {
            format.round_all(values);
        }
    }

    fn summation(&self, id: Id) -> Summation {
        let accumulator = if self.0.formula.nodes[id].integer { Format::Float64 } else { self.0.working };
        self.0.step(id).sum.unwrap_or(Summation { accumulator, order: Order::Exact })
    }
}

impl Arithmetic for Simulated<'_> {
    type Sum = Sum;

    fn leaf(&self, id: Id, block: &mut Block) {
        self.round(id, block.plane_mut(0));
    }

    fn map(&self, id: Id, map: Map, args: &[Span], out: &mut Block, _: &mut Scratch) {
        map.values(&values_of(args), out.plane_mut(0));
        self.round(id, out.plane_mut(0));
    }

    fn start_sum(&self, id: Id, _: usize) -> Sum {
        Sum::new(self.summation(id))
    }

    fn add_terms(&self, sum: &mut Sum, terms: Span) {
        if sum.how.order == Order::Exact {
            sum.exact.add_all(terms.values());
        } else {
            terms.values().iter().for_each(|&term| sum.add(term));
        }
    }

    fn finish_sum(&self, id: Id, sum: &Sum, element: &mut [f64; MOST_PLANES]) {
        element[0] = self.0.step(id).round.map_or(sum.value(), |format| format.round(sum.value()));
    }

    fn contract(&self, id: Id, factors: &mut dyn Factors, out: &mut Block) {
        let ((_, terms, columns), how) = (factors.sizes(), self.summation(id));
        let narrowed = |values: &[f64]| match self.0.step(id).factors {
            Some(narrowing) => values.iter().map(|&value| narrowing.apply(value)).collect(),
            None => values.to_vec(),
        };
        let mut sums = vec![Sum::new(how); if how.order == Order::Exact { 0 } else { out.len() }];
        for (first, depth) in pieces(terms, factors.usual_depth()) {
            let [a, b] = factors.piece(first, depth).map(|factor| narrowed(factor.values()));
            if sums.is_empty() {
                gemm::add_product(out.plane_mut(0), &a, &b, depth);
            }
            for (sums, row) in sums.chunks_mut(columns).zip(a.chunks(depth)) {
                for (x, ys) in row.iter().zip(b.chunks(columns)) {
                    sums.iter_mut().zip(ys).for_each(|(sum, y)| sum.add(x * y));
                }
            }
        }
        out.plane_mut(0).iter_mut().zip(&sums).for_each(|(value, sum)| *value = sum.value());
        how.accumulator.round_all(out.plane_mut(0));
        self.round(id, out.plane_mut(0));
    }
}
