//! A kernel against a random reference, such as dropout or stochastic rounding.
//!
//! The reference runs many times on the same inputs. Some runs show which values each element takes, and how often.
//! The others are held out, and are scored as the kernel is. A right kernel's run is just one more of them.

use crate::verdict::effort::{CHANCE_RUNS, MAX_RANDOM_ELEMENTS};
use crate::verdict::facts::answer::{Answer, Fact, Facts};
use crate::verdict::facts::outcomes::{Outcomes, Scored, Statistic};
use crate::verdict::limits::{CHANCE_DEVIATIONS, COARSEST_RESOLUTION, MIN_RANDOM};
use crate::verdict::runs::{Implementation, same_shapes};
use crate::{Format, Result, Tensor, ensure};

/// How one output compares with those of the reference's runs.
pub enum Chance {
    TooFewDraws,
    /// Nothing differs, but no statistic would show other values.
    ManyValues,
    Differs(Difference),
    /// With the largest difference in a probability that would not have shown.
    Agrees(f64),
}

pub struct Difference {
    pub statistic: Statistic,
    /// The kernel's value of it, and how far that is above the reference's.
    pub own: f64,
    pub shift: f64,
    /// Where each element has two values: how often the kernel takes the larger, and how often the reference does.
    pub rates: Option<[f64; 2]>,
}

impl Facts for Chance {
    fn answer(&self, fact: Fact) -> Answer {
        match (fact, self) {
            (Fact::FitsDistribution, _) => (!matches!(self, Self::Differs(_))).into(),
            (Fact::Power, Self::Differs(_)) => Answer::Yes,
            (Fact::Power, _) => matches!(self, Self::Agrees(unseen) if *unseen <= COARSEST_RESOLUTION).into(),
            _ => Answer::NotExamined,
        }
    }
}

/// A statistic of the kernel's run, beside that of the held-out runs.
struct Compared {
    statistic: Statistic,
    own: f64,
    mean: f64,
    deviation: f64,
}

impl Compared {
    fn new(statistic: Statistic, own: f64, others: &[f64], finest: f64) -> Self {
        let mean = others.iter().sum::<f64>() / others.len() as f64;
        let variance = others.iter().map(|other| (other - mean).powi(2)).sum::<f64>() / (others.len() - 1) as f64;
        Self { statistic, own, mean, deviation: variance.sqrt().max(finest) }
    }

    fn fails(&self) -> bool {
        (self.own - self.mean).abs() > CHANCE_DEVIATIONS * self.deviation
    }
}

/// For each of the `random` outputs. Each has the reference's shape and dtype.
pub fn compare_by_chance(
    reference: &mut dyn Implementation,
    (inputs, outputs): (&[Tensor], &[Tensor]),
    random: &[usize],
) -> Result<Vec<Chance>> {
    let count: usize = random.iter().map(|&nth| outputs[nth].count()).sum();
    ensure!(
        count <= MAX_RANDOM_ELEMENTS,
        "the reference is random, and that is judged only up to {MAX_RANDOM_ELEMENTS} elements"
    );
    let formats = inputs.iter().chain(outputs).filter_map(|tensor| tensor.dtype().format());
    let storage = formats.filter(|format| !format.is_narrow()).min().unwrap_or(Format::Float32);
    let mut run = || {
        let own = reference.run(inputs)?;
        ensure!(same_shapes(&own, outputs), "the reference is random, even in the shapes of its outputs");
        Ok(random.iter().map(|&nth| own[nth].to_vec()).collect::<Vec<_>>())
    };
    let mut known: Vec<Outcomes> = random.iter().map(|&nth| Outcomes::new(&outputs[nth])).collect();
    for round in 0..2 * CHANCE_RUNS {
        known.iter_mut().zip(run()?).for_each(|(known, values)| known.add(&values, round < CHANCE_RUNS));
    }
    known.iter_mut().for_each(|known| known.settle(storage));
    let score = |run: Vec<Vec<f64>>| {
        let mut scored: Vec<Scored> = known.iter().zip(&run).map(|(known, values)| known.score(values)).collect();
        for later in 1..scored.len() {
            let (earlier, rest) = scored.split_at_mut(later);
            earlier.iter().zip(random).for_each(|(other, &nth)| rest[0].relate_to(other, nth));
        }
        scored.into_iter().map(Scored::without_elements).collect::<Vec<_>>()
    };
    let held_out = (0..CHANCE_RUNS).map(|_| run().map(score)).collect::<Result<Vec<_>>>()?;
    let own = score(random.iter().map(|&nth| outputs[nth].to_vec()).collect());
    let report = |(place, own): (usize, &Scored)| {
        let compared = |(nth, &(statistic, value, finest)): (usize, &(Statistic, f64, f64))| {
            Compared::new(
                statistic,
                value,
                &held_out.iter().map(|run| run[place].statistics[nth].1).collect::<Vec<_>>(),
                finest,
            )
        };
        let compared: Vec<Compared> = own.statistics.iter().enumerate().map(compared).collect();
        let mut draws: Vec<u64> = held_out.iter().map(|run| run[place].signature.to_bits()).collect();
        draws.sort_unstable();
        draws.dedup();
        let is_rich = known[place].random >= MIN_RANDOM && 2 * draws.len() > CHANCE_RUNS;
        conclude(&known[place], &compared, is_rich)
    };
    Ok(own.iter().enumerate().map(report).collect())
}

fn conclude(known: &Outcomes, compared: &[Compared], is_rich: bool) -> Chance {
    let size = compared.iter().find(|compared| compared.statistic == Statistic::Size);
    match compared.iter().find(|compared| compared.fails()) {
        _ if !is_rich => Chance::TooFewDraws,
        Some(failed) => Chance::Differs(Difference {
            statistic: failed.statistic,
            own: failed.own,
            shift: failed.own - failed.mean,
            rates: known
                .is_two_valued
                .then(|| [known.rate + size.map_or(0.0, |size| size.own - size.mean), known.rate]),
        }),
        None if !known.is_two_valued => Chance::ManyValues,
        None => Chance::Agrees(size.map_or(f64::INFINITY, |size| CHANCE_DEVIATIONS * size.deviation)),
    }
}
