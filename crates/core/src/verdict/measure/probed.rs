//! The elements that belong to one probe of a mix, against a loose budget.

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use crate::arithmetic::Budget;
use crate::eval::Evaluation;
use crate::formula::Id;
use crate::tensor::BLOCK;
use crate::tensor::block::Span;
use crate::verdict::limits::{LARGEST_RMS, MOST_WIDE, TAIL, z_limit};
use crate::verdict::measure::score::Allowance;
use crate::{Format, Tensor};

#[derive(Clone, Copy, Default)]
pub struct Probed {
    count: f64,
    truth_squares: f64,
    z_squares: f64,
    /// The largest error among the elements outside the budget.
    largest_outside: f64,
    /// How many elements have a budget as large as themselves.
    wide: f64,
}

impl Probed {
    /// Holds each element of the output that repeats one of the window to that one's truth. A slice has `len`
    /// elements, and they repeat after `period` slices.
    pub fn add_window(
        all: &mut [Self],
        budget: &Evaluation<Budget>,
        window: (Id, Range<usize>),
        output: &Tensor,
        (len, period): (usize, usize),
    ) {
        let (allowance, limit, probes) = (Allowance::of(output), z_limit(output.count()), all.len());
        let visit = |own: &mut Vec<Self>, start: usize, span: Span| {
            own.resize(probes, Self::default());
            let (first, mut values) = (output.bytes(start, span.len), [0.0; BLOCK]);
            for from in (start..output.count()).step_by(period * len) {
                let values = &mut values[..span.len.min(output.count() - from)];
                if from > start && first.starts_with(&output.bytes(from, values.len())) {
                    continue;
                }
                output.read(from, values);
                for (at, ((&y, &truth), &variance)) in values.iter().zip(span.values()).zip(span.plane(1)).enumerate() {
                    let (own, z) = (&mut own[(start + at) / len % probes], allowance.z(y, truth, variance));
                    own.count += 1.0;
                    own.truth_squares += if truth.is_finite() { truth * truth } else { 0.0 };
                    own.wide += f64::from(limit * limit * variance > truth * truth);
                    if z > limit {
                        own.largest_outside = own.largest_outside.max(allowance.excess(y, truth));
                    } else {
                        own.z_squares += z * z;
                    }
                }
            }
        };
        for part in budget.stream_until(window, &AtomicBool::new(false), visit) {
            for (all, own) in all.iter_mut().zip(part) {
                all.count += own.count;
                all.truth_squares += own.truth_squares;
                all.z_squares += own.z_squares;
                all.wide += own.wide;
                all.largest_outside = all.largest_outside.max(own.largest_outside);
            }
        }
    }

    /// As in any probe, an error far below a rounding of the typical value does not count.
    pub fn holds(self, storage: Format) -> bool {
        let tail = z_limit(1) * TAIL * storage.unit_roundoff() * (self.truth_squares / self.count).sqrt();
        let average = LARGEST_RMS.powi(2) * self.count + z_limit(1).powi(2);
        self.largest_outside <= tail && self.z_squares <= average && self.wide <= MOST_WIDE * self.count
    }
}
