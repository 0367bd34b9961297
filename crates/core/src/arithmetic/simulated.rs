//! The bits that a kernel with a plan's rounding points returns.
//!
//! Each operation is done in f64 and then rounded. For the basic operations that equals doing them in
//! float32; library functions come out correctly rounded, unless the plan names their library.

use std::sync::Arc;

use super::totals::{Compensated, plus};
use super::{Arithmetic, Factors, MAX_PLANES, gemm, pieces, trees, unit, values_of};
use crate::Format;
use crate::formula::{Id, Map, Op};
use crate::plan::order::{Merge, Order, Split};
use crate::plan::tree::Trees;
use crate::plan::welford::Welford;
use crate::plan::{Narrowing, Plan, Summation, Tiles};
use crate::tensor::block::{Block, Span};

#[derive(Clone, Copy)]
pub(crate) struct Simulated<'a>(pub &'a Plan);

#[derive(Clone)]
pub(crate) struct Sum {
    how: Summation,
    exact: Compensated,
    split: Split,
    partials: Vec<f64>,
    count: usize,
    /// With the total of the finished tiles.
    tiles: Option<(Tiles, f64)>,
    /// With the result that this is. `partials` then holds every term.
    trees: Option<(Arc<Trees>, usize)>,
    welford: Option<Welford>,
}

impl Sum {
    fn new(how: Summation, terms: usize) -> Self {
        let split = how.order.split(terms);
        let partials = vec![0.0; if how.order == Order::Exact { 0 } else { split.parts }];
        Self { how, exact: Compensated::default(), split, partials, count: 0, tiles: None, trees: None, welford: None }
    }

    fn add(&mut self, mut terms: &[f64]) {
        let (accumulator, Split { parts, length, interleaved }) = (self.how.accumulator, self.split);
        if self.trees.is_some() {
            return self.partials.extend_from_slice(terms);
        }
        if let Some((tiles, total)) = &mut self.tiles {
            for &term in terms {
                self.exact.add(term);
                self.count += 1;
                if self.count.is_multiple_of(tiles.terms) {
                    *total = tiles.add(*total, std::mem::take(&mut self.exact).value());
                }
            }
            return;
        }
        if self.how.order == Order::Exact {
            return self.exact.add_all(terms);
        }
        while !terms.is_empty() {
            let room = if interleaved { parts - self.count % parts } else { length - self.count % length };
            let (now, later) = terms.split_at(room.min(terms.len()));
            if interleaved {
                let lanes = self.partials[parts - room..].iter_mut().zip(now);
                lanes.for_each(|(lane, &term)| *lane = plus(accumulator, *lane, term));
            } else {
                let block = &mut self.partials[self.count / length];
                *block = now.iter().fold(*block, |total, &term| plus(accumulator, total, term));
            }
            (self.count, terms) = (self.count + now.len(), later);
        }
    }

    fn value(&self) -> f64 {
        let plus = |a, b| plus(self.how.accumulator, a, b);
        if let Some((trees, result)) = &self.trees {
            let (tree, terms) = (trees.at(*result).0, &self.partials);
            return match self.welford {
                None => tree.sum(terms, 0, &plus),
                Some(welford) if self.how.accumulator == Format::Float64 => welford.moment.of(terms),
                Some(welford) => welford.value(tree, terms),
            };
        }
        if let Some((tiles, total)) = self.tiles {
            return tiles.add(total, self.exact.value());
        }
        if self.how.order == Order::Exact {
            return self.how.accumulator.round(self.exact.value());
        }
        let mut level = self.partials.clone();
        level.resize(self.split.padded(), 0.0);
        for merge in self.how.order.merges(level.len()) {
            level = match merge {
                Merge::Onto(width) => {
                    (0..width).map(|lane| level[lane..].iter().step_by(width).copied().fold(0.0, plus)).collect()
                }
                Merge::Neighbours => level.chunks(2).map(|pair| plus(pair[0], pair[1])).collect(),
            };
        }
        level[0]
    }
}

impl Simulated<'_> {
    fn round(&self, id: Id, values: &mut [f64]) {
        let (node, step) = (&self.0.formula.nodes[id], self.0.step(id));
        if !step.fused && !step.wide && (node.rounds() || (matches!(node.op, Op::Constant(_)) && !node.integer)) {
            self.0.working.round_all(values);
        }
        if let Some(displacement) = step.displaced {
            values.iter_mut().for_each(|value| *value = displacement.apply(self.0.working, *value));
        }
        match step.round {
            Some(format) if step.truncates => {
                values.iter_mut().for_each(|value| *value = Narrowing::Truncate(format).apply(*value))
            }
            Some(format) => format.round_all(values),
            None => {}
        }
    }

    fn summation(&self, id: Id) -> Summation {
        let step = self.0.step(id);
        let accumulator = if self.0.formula.nodes[id].integer || step.wide { Format::Float64 } else { self.0.working };
        let how = step.sum.unwrap_or(Summation { accumulator, order: Order::Exact });
        if step.trees.is_some() { Summation { order: Order::Exact, ..how } } else { how }
    }
}

impl Arithmetic for Simulated<'_> {
    type Sum = Sum;

    fn leaf(&self, id: Id, block: &mut Block) {
        self.round(id, block.plane_mut(0));
    }

    fn map(&self, id: Id, map: Map, args: &[Span], out: &mut Block) {
        let lent = |framework: &String| self.0.lender.values(framework, map, self.0.working, args[0].values());
        match self.0.step(id).borrowed.as_ref().map(lent) {
            None if let Some(library) = self.0.step(id).library => {
                library.values(map, self.0.working, &values_of(args), out.plane_mut(0))
            }
            None => map.values(&values_of(args), out.plane_mut(0)),
            Some(Ok(values)) => out.plane_mut(0).copy_from_slice(&values),
            Some(Err(_)) => out.plane_mut(0).fill(f64::NAN),
        }
        self.round(id, out.plane_mut(0));
    }

    fn start_sum(&self, id: Id, terms: usize) -> Sum {
        let step = self.0.step(id);
        let (tiles, trees) = (step.tiles.map(|tiles| (tiles, 0.0)), step.trees.clone().map(|trees| (trees, 0)));
        Sum { tiles, trees, welford: step.welford, ..Sum::new(self.summation(id), terms) }
    }

    fn place_sum(&self, sum: &mut Sum, result: usize) {
        sum.trees.iter_mut().for_each(|trees| trees.1 = result);
    }

    fn add_terms(&self, sum: &mut Sum, terms: Span) {
        sum.add(terms.values());
    }

    fn finish_sum(&self, id: Id, sum: &Sum, element: &mut [f64; MAX_PLANES]) {
        element[0] = sum.value();
        self.round(id, &mut element[..1]);
    }

    fn contract(&self, id: Id, factors: &mut dyn Factors, out: &mut [&mut [f64]]) {
        let out = &mut *out[0];
        let ((_, terms, columns), how) = (factors.sizes(), self.summation(id));
        let narrowed = |values: &[f64]| match self.0.step(id).factors {
            Some(narrowing) => values.iter().map(|&value| narrowing.apply(value)).collect(),
            None => values.to_vec(),
        };
        let (step, (first, stride)) = (self.0.step(id), factors.place());
        if terms > 0 && (step.unit.is_some() || step.trees.is_some()) {
            let whole = factors.piece(0, terms).map(|factor| narrowed(factor.values()));
            if let Some(on_unit) = &step.unit {
                unit::add_product(on_unit, out, whole, terms);
            } else if let Some(own) = &step.trees {
                trees::add_product((own, how.accumulator), out, whole, terms, |row| first + row * stride);
            }
            return self.round(id, out);
        }
        if let Some(tiles) = step.tiles {
            for (first, depth) in pieces(terms, tiles.terms) {
                let ([a, b], mut tile) = (factors.piece(first, depth), vec![0.0; out.len()]);
                gemm::add_product(&mut tile, a.values(), b.values(), depth);
                out.iter_mut().zip(tile).for_each(|(total, tile)| *total = tiles.add(*total, tile));
            }
            return self.round(id, out);
        }
        let mut sums = vec![Sum::new(how, terms); if how.order == Order::Exact { 0 } else { out.len() }];
        sums.iter_mut().zip(&*out).for_each(|(sum, &bias)| sum.partials[0] = bias);
        let mut products = Vec::new();
        for (first, depth) in pieces(terms, factors.usual_depth()) {
            let [a, b] = factors.piece(first, depth).map(|factor| narrowed(factor.values()));
            if sums.is_empty() {
                gemm::add_product(out, &a, &b, depth);
            }
            for (sums, row) in sums.chunks_mut(columns).zip(a.chunks(depth)) {
                for (column, sum) in sums.iter_mut().enumerate() {
                    products.clear();
                    products.extend(row.iter().zip(b[column..].iter().step_by(columns)).map(|(x, y)| x * y));
                    sum.add(&products);
                }
            }
        }
        out.iter_mut().zip(&sums).for_each(|(value, sum)| *value = sum.value());
        how.accumulator.round_all(out);
        self.round(id, out);
    }
}
