//! The result for an output that is random.

use crate::numbers::Short;
use crate::verdict::decide::{Verdict, decide};
use crate::verdict::diagnose::{Finding, Kind};
use crate::verdict::facts::{Chance, Difference, Statistic};
use crate::verdict::report::judgement::{Cause, OutputJudgement};

pub fn of_random_output(chance: &Chance, (names, output): (&[String], usize), elements: usize) -> OutputJudgement {
    let (row, undecided) = (decide(chance), |why: &str| format!("the reference is random, and {why}"));
    let finding =
        if let Chance::Differs(difference) = chance { Some(describe(difference, (names, output))) } else { None };
    let reason = match (chance, &finding) {
        (_, Some(finding)) => format!("{}, unlike the reference's own runs", finding.evidence),
        (Chance::TooFewDraws, _) => undecided("makes too few independent draws on these inputs to be judged"),
        (Chance::ManyValues, _) => {
            undecided("its elements take many values; their means and spreads agree, but that proves little")
        }
        _ if row.passes() => "it takes the reference's random values at the same rates, with no bias".into(),
        _ => undecided("so few elements could hide a wrong rate"),
    };
    let resolution = if let Chance::Agrees(unseen) = *chance { unseen } else { 0.0 };
    let cause = if let Chance::ManyValues = chance { Cause::RandomValues } else { Cause::FewRandomDraws };
    OutputJudgement {
        elements,
        resolution,
        cause: (row.verdict() == Verdict::Undecided).then_some(cause),
        findings: finding.into_iter().collect(),
        ..OutputJudgement::plain(&names[output], row, reason)
    }
}

fn describe(&Difference { statistic, own, shift, rates }: &Difference, (names, output): (&[String], usize)) -> Finding {
    let ([rate, usual], percent) = (rates.unwrap_or_default(), |share: f64| Short(100.0 * share, 3));
    let evidence = match statistic {
        Statistic::Level => {
            return Finding::new(
                Kind::Scale,
                format!("it gives {} times the values that are possible", Short(1.0 + shift, 4)),
            );
        }
        Statistic::Specials => format!("it differs in NaN or infinity at {} elements", own),
        Statistic::Strays => format!("it gives {} values that are neither of the two possible there", own),
        Statistic::Size if rates.is_none() => {
            format!("it gives results that are too {} on average", if shift > 0.0 { "large" } else { "small" })
        }
        Statistic::Size if rate < 0.01 => "it always takes the value nearer zero, as truncation does".into(),
        Statistic::Size => {
            format!("it takes the value further from zero {}% of the time, not {}%", percent(rate), percent(usual))
        }
        Statistic::Sign => format!("it is biased {}", if shift > 0.0 { "upward" } else { "downward" }),
        Statistic::Odds(quarter) if rates.is_some() && (quarter >= 2) == (shift > 0.0) => {
            "it takes the likelier value too often, as rounding to nearest does".into()
        }
        Statistic::Odds(_) | Statistic::Spread | Statistic::Unseen => {
            "it takes its values with other probabilities".into()
        }
        Statistic::Neighbours { axis } => {
            format!(
                "it makes {} random draws for neighbours along axis {axis}",
                if shift > 0.0 { "the same" } else { "separate" }
            )
        }
        Statistic::Period(length) => format!("it repeats its random draws every {length} elements"),
        Statistic::Lines { axis } => format!("it has another rate at some index of axis {axis}"),
        Statistic::Likelihood(0.0) if shift > 0.0 => {
            format!(
                "it gives values that the reference hardly ever does in {}% of its draws, not {}%",
                percent(own),
                percent(own - shift)
            )
        }
        Statistic::Likelihood(odds) => {
            let values = if odds == 0.0 {
                "the rarest values".into()
            } else {
                format!("values with a probability near {}", Short(odds, 1))
            };
            format!("it gives {values} in {}% of its draws, not {}%", percent(own), percent(own - shift))
        }
        Statistic::Order => {
            format!("it gives values in one range in {}% of its draws, not {}%", percent(own), percent(own - shift))
        }
        Statistic::Repeats => format!(
            "it gives neighbours the same value in {}% of its draws, not {}%",
            percent(own),
            percent(own - shift)
        ),
        Statistic::Agreement(other) => {
            format!("it makes other random draws for {} than for {}", names[output], names[other])
        }
    };
    Finding::new(Kind::Distribution, evidence)
}
