//! Exact arithmetic with some nodes changed: what a kernel with one bug would compute.

use super::exact::add_first_terms;
use super::totals::{Compensated, Totals};
use super::{Arithmetic, Factors, MAX_PLANES, values_of};
use crate::formula::{Id, Map};
use crate::tensor::block::{Block, Span};

#[derive(Debug, Clone, Copy)]
pub(crate) enum Change {
    /// A pointwise node returns this argument.
    Pass(usize),
    /// A number is added to one argument of a pointwise node, or to an input.
    Shift(usize, f64),
    /// The node's result is multiplied.
    Times(f64),
    /// Another function of a pointwise node's first two arguments, and of a number.
    Function(fn(f64, f64, f64) -> f64, f64),
    /// A sum has only so many of its first terms.
    Shortened(usize),
    /// A sum counts its first term so many times more.
    Repeats(f64),
}

#[derive(Clone, Copy)]
pub(crate) struct Edited<'a>(pub &'a [(Id, Change)]);

#[derive(Clone)]
pub(crate) struct Sum {
    total: Compensated,
    /// How many more terms count.
    room: usize,
    repeats: f64,
}

impl Edited<'_> {
    fn change(&self, id: Id) -> Option<Change> {
        self.0.iter().find(|change| change.0 == id).map(|change| change.1)
    }

    fn scale(&self, id: Id, values: &mut [f64]) {
        if let Some(Change::Times(factor)) = self.change(id) {
            values.iter_mut().for_each(|value| *value *= factor);
        }
    }
}

impl Arithmetic for Edited<'_> {
    type Sum = Sum;

    fn leaf(&self, id: Id, block: &mut Block) {
        if let Some(Change::Shift(_, amount)) = self.change(id) {
            block.plane_mut(0).iter_mut().for_each(|value| *value += amount);
        }
        self.scale(id, block.plane_mut(0));
    }

    fn map(&self, id: Id, map: Map, args: &[Span], out: &mut Block) {
        let (mut args, out) = (values_of(args), out.plane_mut(0));
        match self.change(id) {
            Some(Change::Pass(which)) => out.copy_from_slice(&args[which][..out.len()]),
            Some(Change::Shift(which, amount)) => {
                let shifted: Vec<f64> = args[which].iter().map(|value| value + amount).collect();
                args[which] = &shifted;
                map.values(&args, out);
            }
            Some(Change::Function(function, number)) => {
                out.iter_mut().zip(args[0].iter().zip(args[1])).for_each(|(y, (&a, &b))| *y = function(a, b, number))
            }
            _ => map.values(&args, out),
        }
        self.scale(id, out);
    }

    fn start_sum(&self, id: Id, terms: usize) -> Sum {
        let (room, repeats) = match self.change(id) {
            Some(Change::Shortened(kept)) => (kept, 0.0),
            Some(Change::Repeats(times)) => (terms, times),
            _ => (terms, 0.0),
        };
        Sum { total: Compensated::default(), room, repeats }
    }

    fn add_terms(&self, sum: &mut Sum, terms: Span) {
        let kept = &terms.values()[..terms.len.min(sum.room)];
        if let Some(first) = kept.first().filter(|_| sum.repeats != 0.0) {
            sum.total.add(first * std::mem::take(&mut sum.repeats));
        }
        sum.total.add_all(kept);
        sum.room -= kept.len();
    }

    fn finish_sum(&self, id: Id, sum: &Sum, element: &mut [f64; MAX_PLANES]) {
        element[0] = sum.total.value();
        self.scale(id, &mut element[..1]);
    }

    fn sum_of_totals(&self, id: Id, _: usize) -> Option<impl Fn(Totals) -> Sum + Sync> {
        let has_all_terms = !matches!(self.change(id), Some(Change::Shortened(_) | Change::Repeats(_)));
        has_all_terms.then_some(|totals: Totals| Sum { total: totals.values, room: 0, repeats: 0.0 })
    }

    fn contract(&self, id: Id, factors: &mut dyn Factors, out: &mut [&mut [f64]]) {
        let terms = if let Some(Change::Shortened(kept)) = self.change(id) { kept } else { factors.sizes().1 };
        add_first_terms(terms, factors, out[0]);
        self.scale(id, out[0]);
    }
}
