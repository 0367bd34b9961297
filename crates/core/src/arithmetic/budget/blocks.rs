//! The pointwise rules on the interpreter's blocks, with what only it tracks: quantised codes and signed samples.

use super::columns::{Columns, Lanes, fill};
use super::maps::{Call, Propagation, passed};
use super::{Budget, Detail, FIRST_SAMPLE, SAMPLES, SAMPLING_MARGIN, UNBOUNDED, codes, or_zero, sample_signs, signed};
use crate::arithmetic::values_of;
use crate::formula::{Curve, IN_DOUBT, Id, Map};
use crate::machine::simd::{pick, vectorised};
use crate::numbers::random::Key;
use crate::tensor::block::{Block, Span};

/// A derivative, and the planes of the argument that it belongs to.
type Source<'a> = (&'a [f64], Span<'a>);

impl Budget<'_> {
    /// Fills the planes after the values.
    pub(super) fn map_errors(&self, id: Id, map: Map, args: &[Span], out: &mut Block) {
        let (len, mut planes) = (out.len(), out.planes_mut());
        let (Some(y), Some(out_variance)) = (planes.next(), planes.next()) else { return };
        let ([a, b, c], y) = (values_of(args), &*y);
        let mut values = [a, b, c, y];
        values[args.len()] = y;
        let variances =
            [0, 1, 2].map(|nth| (nth < args.len() && self.passes_error(id, nth)).then(|| args[nth].plane(1)));
        let call = Call { id, map, values, variances };
        Lanes::with(len, |mut lanes| {
            let lanes = &mut lanes.shortened();
            let own = self.own_in_block(lanes, call);
            let (variance, propagations) = match codes::makes_codes(map) {
                true => (self.of_codes(lanes, call), [None; 3]),
                false => self.with_passed_errors(lanes, call, own),
            };
            out_variance.copy_from_slice(variance);
            if !self.model.has_samples() {
                return;
            }
            if map == Map::Chosen {
                let chosen = |[own, given]: [f64; 2]| pick(given == IN_DOUBT, own, 0.0);
                return planes.zip(FIRST_SAMPLE..).for_each(|(to, nth)| fill(to, [args[0].plane(nth), b], chosen));
            }
            let (is_realistic, unsampled) = (self.model.detail == Detail::Realistic, self.traits[id].unsampled);
            let added = match () {
                _ if !is_realistic => own,
                // The next sum samples the uncertainty of indices. If it were sampled here too, the two could cancel.
                _ if unsampled && map.curve() == Curve::Comparison => lanes.zeros(),
                _ => missed_by_samples(lanes, map, [own, variance], &propagations),
            };
            // Signs depend on the significand alone, as real rounding errors do: that of the node's value, or of its
            // argument if it does not round. Either side of a comparison may be a constant, which would give all its
            // flips the same signs.
            let significand = match () {
                _ if self.formula.nodes[id].rounds() => y,
                _ if map.curve() == Curve::Comparison => lanes.values(Map::Sub, &[a, b]),
                _ => a,
            };
            let sources = propagations.iter().zip(args).filter_map(|(own, arg)| Some((own.as_ref()?.derivative, *arg)));
            let squares = self.fill_samples(lanes, id, [added, significand], &sources.collect::<Vec<_>>(), planes);
            if is_realistic && !unsampled {
                // Holds each bounded variance to what its samples show.
                let margin = SAMPLING_MARGIN / SAMPLES as f64;
                let held = |[own, squares]: [f64; 2]| {
                    pick((own < UNBOUNDED) & (margin * squares < own), margin * squares, own)
                };
                vectorised!({ fill(out_variance, [variance, squares], held) });
            }
        })
    }

    pub(super) fn leaf_errors(&self, id: Id, block: &mut Block) {
        let (len, rounding, mut planes) = (block.len(), self.traits[id].rounding, block.planes_mut());
        let (Some(values), Some(own)) = (planes.next(), planes.next()) else { return };
        vectorised!({ fill(own, [values], |[value]| rounding.of_finite(value)) });
        if self.model.has_samples() {
            Lanes::with(len, |mut lanes| {
                self.fill_samples(&mut lanes.shortened(), id, [own, values], &[], planes);
            });
        }
    }

    fn own_in_block<'a>(&self, lanes: &mut Lanes<'a>, call: Call<&'a [f64]>) -> &'a [f64] {
        let (Call { map, values, .. }, own) = (call, self.own_error(lanes, call));
        let Map::Special(function) = map else { return own };
        let ([x, other, y, _], slopes, widened) = (values, lanes.slopes(map, 0, &values), lanes.fresh());
        fill(widened, [own, x, other, y, slopes], |[own, x, other, y, slope]| {
            let terms = function.term_size(x, other, y);
            own + pick(y.is_finite(), 16.0 * self.wide.relative * (passed(slope, x * x) + or_zero(terms * terms)), 0.0)
        });
        widened
    }

    fn of_codes<'a>(&self, lanes: &mut Lanes<'a>, Call { id, map, values, variances }: Call<&'a [f64]>) -> &'a [f64] {
        let (variance, mut room) = (lanes.fresh(), [(); 4].map(|()| lanes.fresh()));
        variance.fill(0.0);
        for (which, incoming) in variances.into_iter().enumerate().filter_map(|(which, own)| Some((which, own?))) {
            let is_whole = self.formula.nodes[self.formula.nodes[id].args[which]].integer;
            codes::add_jumps(
                map,
                (which, incoming, is_whole),
                &values,
                variance,
                room.each_mut().map(|own| &mut **own),
            );
        }
        variance
    }

    /// Each sample is what the sources pass on, and an error of the `added` variance. Returns the sum of their squares.
    fn fill_samples<'a, 'p>(
        &self,
        lanes: &mut Lanes<'a>,
        id: Id,
        [added, significand]: [&[f64]; 2],
        sources: &[Source],
        planes: impl Iterator<Item = &'p mut [f64]>,
    ) -> &'a [f64] {
        let (key, vanishes) = (Key::new(id as u64), self.traits[id].format.ulp(0.0) / 2.0);
        let ([deviation, signs, squares, third], zeros) = ([(); 4].map(|()| lanes.fresh()), lanes.zeros());
        vectorised!({
            fill(deviation, [added], |[variance]| variance.sqrt());
            fill(signs, [significand], |[value]| f64::from_bits(sample_signs(key, value, vanishes)));
            squares.fill(0.0);
        });
        #[inline(always)]
        fn through(derivative: f64, error: f64) -> f64 {
            pick(error == 0.0, 0.0, derivative * error)
        }
        for (sample, plane) in planes.enumerate() {
            let of =
                |nth: usize| sources.get(nth).map_or([zeros; 2], |own| [own.0, own.1.plane(FIRST_SAMPLE + sample)]);
            let ([da, ea], [mut db, mut eb]) = (of(0), of(1));
            if sources.len() > 2 {
                let [dc, ec] = of(2);
                vectorised!({ fill(third, [db, eb, dc, ec], |[db, eb, dc, ec]| through(db, eb) + through(dc, ec)) });
                [db, eb] = [lanes.ones(), third];
            }
            vectorised!({
                fill(plane, [da, ea, db, eb, deviation, signs], |[da, ea, db, eb, deviation, signs]| {
                    let sum = through(da, ea) + through(db, eb) + signed(deviation, signs.to_bits(), sample);
                    pick(sum.abs() < f64::INFINITY, sum, 0.0)
                });
                squares.iter_mut().zip(&*plane).for_each(|(total, error)| *total += error * error);
            });
        }
        squares
    }
}

/// The function's own variance, or more where a derivative is infinite or says nothing of a jump.
fn missed_by_samples<'a>(
    lanes: &mut Lanes<'a>,
    map: Map,
    [own, variance]: [&[f64]; 2],
    propagations: &[Option<Propagation<&[f64]>>],
) -> &'a [f64] {
    let mut rest = variance;
    for &Propagation { derivative, slope, variance } in
        propagations.iter().flatten().filter(|_| map.curve() != Curve::Step)
    {
        let less = lanes.fresh();
        let without = |[rest, derivative, slope, variance]: [f64; 4]| {
            rest - pick(derivative.abs() < f64::INFINITY, passed(slope, variance), 0.0)
        };
        vectorised!({ fill(less, [rest, derivative, slope, variance], without) });
        rest = less;
    }
    let missed = lanes.fresh();
    vectorised!({ fill(missed, [own, rest], |[own, rest]| pick(rest > own, rest, own)) });
    missed
}
