//! A kernel against a random reference, such as dropout or stochastic rounding.
//!
//! The reference runs many times on the same inputs. Some runs show which values each element takes, and how often.
//! The others are held out, and are scored as the kernel is. A right kernel's run is just one more of them.

mod outcomes;

use super::effort::{CHANCE_RUNS, MOST_BY_CHANCE};
use super::limits::{CHANCE_DEVIATIONS, FEWEST_RANDOM, LARGEST_UNSEEN_BIAS};
use super::trials::same_shapes;
use super::{Finding, Implementation, Kind, OutputJudgement, Row, Short};
use crate::compare::{Limits, compare};
use crate::{Format, Result, Tensor, ensure};
use outcomes::{Outcomes, Scored, Statistic};

/// The outputs in which two runs of the reference differ.
pub(super) fn random_outputs(reference: &mut dyn Implementation, inputs: &[Tensor]) -> Vec<usize> {
    let (Ok(first), Ok(second)) = (reference.run(inputs), reference.run(inputs)) else { return Vec::new() };
    let differs =
        |&nth: &usize| compare(&first[nth], &second[nth], Limits::EXACT).is_ok_and(|metrics| !metrics.allclose());
    (0..first.len()).filter(|_| same_shapes(&first, &second)).filter(differs).collect()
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

/// Judges the `random` outputs. Each has the reference's shape and dtype.
pub(super) fn judge(
    reference: &mut dyn Implementation,
    (inputs, outputs): (&[Tensor], &[Tensor]),
    random: &[usize],
    names: &[String],
) -> Result<Vec<OutputJudgement>> {
    let count: usize = random.iter().map(|&nth| outputs[nth].count()).sum();
    ensure!(
        count <= MOST_BY_CHANCE,
        "the reference is random, and that is judged only up to {MOST_BY_CHANCE} elements"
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
        let is_rich = known[place].random >= FEWEST_RANDOM && 2 * draws.len() > CHANCE_RUNS;
        let (row, reason, findings) = decide(&known[place], &compared, is_rich, (names, random[place]));
        let output = random[place];
        OutputJudgement {
            elements: outputs[output].count(),
            findings,
            ..OutputJudgement::plain(&names[output], row, reason)
        }
    };
    Ok(own.iter().enumerate().map(report).collect())
}

fn decide(
    known: &Outcomes,
    compared: &[Compared],
    is_rich: bool,
    names: (&[String], usize),
) -> (Row, String, Vec<Finding>) {
    let undecided = |why: &str| (Row::NoPower, format!("the reference is random, and {why}"), Vec::new());
    if !is_rich {
        return undecided("makes too few independent draws on these inputs to be judged");
    }
    if let Some(failed) = compared.iter().find(|compared| compared.fails()) {
        let finding = describe(failed, known, compared, names);
        return (
            Row::Unexplained,
            format!("{}, which the reference's own runs do not", finding.evidence),
            vec![finding],
        );
    }
    let bias = compared.iter().find(|compared| compared.statistic == Statistic::Size);
    match bias.map_or(f64::INFINITY, |bias| CHANCE_DEVIATIONS * bias.deviation) {
        _ if !known.is_two_valued => undecided(
            "its elements take many values; their means and spreads agree, which proves little; pass the mask or the noise as an input",
        ),
        unseen if unseen > LARGEST_UNSEEN_BIAS => {
            undecided("so few elements could hide a wrong rate; give it some thousands")
        }
        unseen => {
            let rate = Short(100.0 * unseen, 2);
            (
                Row::Statistical,
                format!("it takes the reference's random values, at the same rate to within {rate}%, with no bias"),
                Vec::new(),
            )
        }
    }
}

fn describe(failed: &Compared, known: &Outcomes, all: &[Compared], (names, output): (&[String], usize)) -> Finding {
    let shift = failed.own - failed.mean;
    let percent = |share: f64| Short(100.0 * share, 3);
    let rate = known.rate
        + all.iter().find(|other| other.statistic == Statistic::Size).map_or(0.0, |size| size.own - size.mean);
    let evidence = match failed.statistic {
        Statistic::Level => {
            return Finding::new(
                Kind::Scale,
                format!("it gives {} times the values that are possible", Short(1.0 + shift, 4)),
            );
        }
        Statistic::Specials => format!("it differs in NaN or infinity at {} elements", failed.own),
        Statistic::Strays => format!("it gives {} values that are neither of the two possible there", failed.own),
        Statistic::Size if !known.is_two_valued => {
            format!("it gives results that are too {} on average", if shift > 0.0 { "large" } else { "small" })
        }
        Statistic::Size if rate < 0.01 => "it always takes the value nearer zero, as truncation does".into(),
        Statistic::Size => {
            format!("it takes the value further from zero {}% of the time, not {}%", percent(rate), percent(known.rate))
        }
        Statistic::Sign => format!("it leans {}", if shift > 0.0 { "upward" } else { "downward" }),
        Statistic::Odds(quarter) if known.is_two_valued && (quarter >= 2) == (shift > 0.0) => {
            "it takes the likelier value too often, as rounding to nearest does".into()
        }
        Statistic::Odds(_) | Statistic::Spread | Statistic::Unseen => "it takes its values with other odds".into(),
        Statistic::Neighbours { axis } => {
            format!(
                "it makes {} random draws for neighbours along axis {axis}",
                if shift > 0.0 { "the same" } else { "separate" }
            )
        }
        Statistic::Period(length) => format!("it repeats its random draws every {length} elements"),
        Statistic::Lines { axis } => format!("it has another rate at some index of axis {axis}"),
        Statistic::Agreement(other) => {
            format!("it makes other random draws for {} than for {}", names[output], names[other])
        }
    };
    Finding::new(Kind::Distribution, evidence)
}
