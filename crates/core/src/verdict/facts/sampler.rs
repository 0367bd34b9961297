//! A kernel that draws indices, as for the next token, against a reference that does.
//!
//! Some runs of the reference show how likely each value of each element is. Other runs, and the kernel's, are scored
//! by how many of their draws are likely, unlikely, low and high. A right kernel's scores are those of the reference.

use crate::verdict::effort::{CHANCE_RUNS, MAX_SAMPLER_RUNS, SAMPLER_DRAWS};
use crate::verdict::facts::chance::{Chance, Difference};
use crate::verdict::facts::outcomes::Statistic;
use crate::verdict::limits::{CHANCE_DEVIATIONS, MAX_UNJUDGED, z_limit};
use crate::verdict::measure::spread_widely;
use crate::verdict::runs::{Implementation, same_shapes};
use crate::{Error, Result, Tensor};

/// Likelihoods are told apart in steps of a factor of two, down to one in this many powers of two.
const LIKELIHOODS: usize = 9;
const PARTS: usize = 8;
/// After those come the share of draws that equal their neighbour's, and the mean likelihood.
const REPEATS: usize = 1 + LIKELIHOODS + PARTS;
const MEAN: usize = REPEATS + 1;
const SCORES: usize = MEAN + 1;

/// No more elements than this are looked at. Every element of a smaller output is.
const MAX_ELEMENTS: usize = 1 << 16;

/// Whether an output holds indices, and not the codes of a quantiser or a mask.
pub fn is_sampled(output: &Tensor) -> bool {
    !output.dtype().is_float() && output.dtype().size() >= 4
}

/// For each score, the share of a run's draws that have it. `known` has each element's draws in order.
fn scores(known: &[Vec<f64>], draws: &[f64]) -> [f64; SCORES] {
    let mut scores = [0.0; SCORES];
    for (nth, (known, &draw)) in known.iter().zip(draws).enumerate() {
        let (below, up_to) = (known.partition_point(|&x| x < draw), known.partition_point(|&x| x <= draw));
        let halvings = known.len().checked_div(up_to - below).map(|odds| (odds.ilog2() as usize).min(LIKELIHOODS - 1));
        scores[halvings.map_or(0, |halvings| 1 + halvings)] += 1.0;
        scores[1 + LIKELIHOODS + (below + up_to) * PARTS / (2 * known.len() + 1)] += 1.0;
        scores[REPEATS] += f64::from(nth > 0 && draws[nth - 1] == draw);
        scores[MEAN] += (up_to - below) as f64 / known.len() as f64;
    }
    scores.map(|count| count / draws.len() as f64)
}

/// Without the kernel, only its one run is there to be scored.
pub fn compare_samplers(
    reference: &mut dyn Implementation,
    kernel: Option<&mut (dyn Implementation + '_)>,
    (inputs, outputs): (&[Tensor], &[Tensor]),
    output: usize,
) -> Result<Chance> {
    let indices: Vec<usize> = spread_widely(outputs[output].count(), MAX_ELEMENTS).collect();
    let runs = SAMPLER_DRAWS.div_ceil(indices.len()).clamp(CHANCE_RUNS, MAX_SAMPLER_RUNS);
    let draws_in = |all: &[Tensor]| indices.iter().map(|&index| all[output].get(index)).collect::<Vec<_>>();
    let run = |side: &mut dyn Implementation| {
        let own = side.run(inputs)?;
        crate::ensure!(same_shapes(&own, outputs), "the reference is random, even in the shapes of its outputs");
        Ok::<_, Error>(draws_in(&own))
    };
    let mut known = vec![Vec::new(); indices.len()];
    for _ in 0..runs.max(2 * CHANCE_RUNS) {
        known.iter_mut().zip(run(reference)?).for_each(|(known, draw)| known.push(draw));
    }
    known.iter_mut().for_each(|draws| draws.sort_by(f64::total_cmp));
    let theirs: Vec<[f64; SCORES]> = (0..runs).map(|_| Ok(scores(&known, &run(reference)?))).collect::<Result<_>>()?;

    let mut ours = vec![draws_in(outputs)];
    if let Some(kernel) = kernel {
        ours.extend((1..runs).map_while(|_| run(kernel).ok()));
    }
    // A kernel that is given its seed makes the same draws in every call.
    let is_seeded = ours.iter().all(|draws| *draws == ours[0]);
    let ours: Vec<[f64; SCORES]> =
        ours.iter().take(if is_seeded { 1 } else { runs }).map(|draws| scores(&known, draws)).collect();

    let compared = |score: usize| {
        let [own, usual] = [&ours, &theirs].map(|all| all.iter().map(|run| run[score]).sum::<f64>() / all.len() as f64);
        let spread = theirs.iter().map(|run| (run[score] - usual).powi(2)).sum::<f64>() / (runs - 1) as f64;
        // A rare score is a small count, whose spread a few runs understate.
        let rare = if score == MEAN { 0.0 } else { own * (1.0 - own) }.max(2.0 / (indices.len() * ours.len()) as f64)
            / indices.len() as f64;
        (own, own - usual, (spread.max(rare) * (1.0 / ours.len() as f64 + 1.0 / runs as f64)).sqrt())
    };
    let all: [(f64, f64, f64); SCORES] = std::array::from_fn(compared);
    let z = |score: usize| all[score].1.abs() / all[score].2;
    let worst = (0..SCORES).max_by(|&a, &b| z(a).total_cmp(&z(b))).unwrap_or_default();
    let statistic = match worst {
        0 => Statistic::Likelihood(0.0),
        1..=LIKELIHOODS => Statistic::Likelihood(0.75 / f64::from(1 << (worst - 1))),
        REPEATS => Statistic::Repeats,
        MEAN => Statistic::Spread,
        _ => Statistic::Order,
    };
    // From many runs the deviations are well known.
    let limit = if runs < 16 * CHANCE_RUNS { CHANCE_DEVIATIONS } else { z_limit(1) };
    Ok(match () {
        _ if z(worst) > limit => {
            Chance::Differs(Difference { statistic, own: all[worst].0, shift: all[worst].1, rates: None })
        }
        // Most draws are of values that no other run gave, so their likelihood is not known.
        _ if all[0].0 > MAX_UNJUDGED => Chance::ManyValues,
        _ => Chance::Agrees(limit * all.iter().map(|score| score.2).fold(0.0, f64::max)),
    })
}
