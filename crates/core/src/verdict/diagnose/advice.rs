//! Offers a quantisation scheme to the user, only where the scheme reproduces the kernel's error. A bug may well be
//! as large as a scheme's cost, and naming that scheme would hide it.

use crate::arithmetic::Exact;
use crate::eval::{Replay, Windows};
use crate::formula::schemes::{VARIANTS, Variant};
use crate::formula::{Formula, Op};
use crate::numbers::Short;
use crate::verdict::diagnose::finding::{Finding, Kind};
use crate::verdict::effort::SAMPLES;
use crate::verdict::limits::{CAP, LOST_SHARE, SCHEME_REPRODUCES};
use crate::verdict::measure::{dot, energy, median, spread_within};
use crate::{Format, Tensor};

const MIN_ELEMENTS: usize = 64;

/// `formula` has one output.
pub fn scheme_to_name(formula: &Formula, inputs: &[Tensor], actual: &Tensor) -> Option<Finding> {
    let root = formula.outputs[0].node;
    formula.ancestry(&[root]).any(|(_, node)| node.op == Op::Contract).then_some(())?;
    let mut sizes = Windows::from_small(formula, root).into_iter();
    let windows = sizes.find(|windows| windows.around(0).len() >= SAMPLES / 4).unwrap_or(Windows::whole(formula, root));
    let replay = Replay::new(formula, 0, spread_within(&windows.ends()[..1], SAMPLES), windows);
    let truth = replay.values(Exact, inputs).ok().filter(|truth| truth.len() >= MIN_ELEMENTS)?;
    let finite = |value: f64| if value.is_finite() { value } else { 0.0 };
    let errors =
        |values: Vec<f64>| values.iter().zip(&truth).map(|(value, truth)| finite(value - truth)).collect::<Vec<_>>();
    let own = errors(replay.indices.iter().map(|&index| actual.get(index)).collect());
    // Quantisation moves every element. An error in a few, as from another choice at a tie, is none of it.
    let typical = median(own.iter().map(|error| error.abs()));
    (CAP * typical * typical * own.len() as f64 > energy(&own)).then_some(())?;
    // Even int8 costs more than a rounding to float16.
    let share = (energy(&own) / energy(&truth.iter().copied().map(finite).collect::<Vec<_>>())).sqrt();
    (Format::Float16.unit_roundoff()..LOST_SHARE).contains(&share).then_some(())?;

    let simulated =
        |variant: Variant| Some(errors(replay.of(&variant.simulated(formula).ok()?).values(Exact, inputs).ok()?));
    let reproduced = |variant: Variant| {
        simulated(variant).map_or(0.0, |errors| (2.0 * dot(&own, &errors) - energy(&errors)) / energy(&own))
    };
    let may_cost = |variant: &Variant| {
        simulated(*variant).is_some_and(|errors| (0.1..16.0).contains(&(energy(&errors) / energy(&own))))
    };
    // The errors of the two factors are independent, so their shares add up.
    let of_scheme = |variant: Variant| {
        let best = |recipes: Vec<Variant>| recipes.into_iter().map(reproduced).fold(0.0, f64::max);
        (variant.recipes().map(best).iter().sum::<f64>(), variant.scheme)
    };
    // The first scheme has the plainest name, so a later one must do better.
    let best =
        VARIANTS.into_iter().filter(may_cost).map(of_scheme).reduce(|a, b| if b.0 > a.0 + 0.05 { b } else { a })?;
    (best.0 > SCHEME_REPRODUCES + 2.0 / (own.len() as f64).sqrt()).then(|| {
        let (share, scheme) = (Short(100.0 * best.0.min(1.0), 2), best.1);
        let evidence = format!(
            "{scheme} quantisation reproduces {share}% of its error; if the kernel is meant to quantise, give precision=\"{scheme}\""
        );
        Finding::new(Kind::Quantisation, evidence)
    })
}
