//! A case's disagreements, in sentences.

use lastbit_core::numbers::Short;

use crate::record::{Outcomes, Pair, Record};

fn error_of(outcomes: &Outcomes, pair: &Pair) -> Option<f64> {
    outcomes
        .outputs
        .iter()
        .find(|output| pair.output.as_ref().is_none_or(|name| *name == output.name))
        .map(|output| output.rms_error.0)
}

/// Which side of a disagreement is nearer the truth.
fn nearer(sides: [(&String, &Outcomes); 2], pair: &Pair) -> Option<String> {
    let mut sides = [(sides[0], error_of(sides[0].1, pair)?), (sides[1], error_of(sides[1].1, pair)?)];
    let by_specials = pair.nan_mismatches + pair.inf_mismatches > 0;
    sides.sort_by(|a, b| if by_specials { a.0.1.verdict.cmp(&b.0.1.verdict) } else { a.1.total_cmp(&b.1) });
    let [((best, best_outcomes), least), ((other, other_outcomes), most)] = sides;
    Some(match () {
        _ if best_outcomes.label() == "undecided" || other_outcomes.label() == "undecided" => return None,
        _ if by_specials && best_outcomes.verdict < other_outcomes.verdict => {
            format!("{best} is nearer the truth than {other}, which has NaN or infinity in the wrong places.")
        }
        _ if most <= 1.1 * least || by_specials => {
            format!("Neither is nearer the truth: their rms errors are {} and {}.", Short(least, 2), Short(most, 2))
        }
        _ => format!(
            "{best} is nearer the truth than {other}: an rms error of {} against {}.",
            Short(least, 2),
            Short(most, 2)
        ),
    })
}

/// In sentences: who disagrees with the first implementation, who is nearer the truth, and where the
/// rule and the verdict part.
pub fn story(record: &Record) -> Vec<String> {
    let mut sentences = Vec::new();
    for (name, outcomes) in &record.impls {
        let Some(rule) = &outcomes.rule else { continue };
        let is_right = outcomes.passes(false);
        if !rule.passed {
            let aside = if is_right { "has the right mathematics, yet " } else { "" };
            let pair = record.pairs.get(&format!("{name}_vs_{}", rule.against));
            let place =
                pair.and_then(|pair| pair.output.as_ref()).map(|output| format!(" in {output}")).unwrap_or_default();
            sentences.push(format!(
                "{name} {aside}fails {} against {}{place} ({}).",
                rule.name,
                rule.against,
                rule.failures.join("; ")
            ));
            let sides = record.impls.get_key_value(&rule.against).zip(pair);
            if let Some((sentence, more)) =
                sentences.last_mut().zip(sides.and_then(|(golden, pair)| nearer([golden, (name, outcomes)], pair)))
            {
                *sentence += &format!(" {more}");
            }
        } else if outcomes.is_at_fault() {
            sentences.push(format!(
                "{name} is {}, yet passes {} against {}: the rule misses it.",
                outcomes.label(),
                rule.name,
                rule.against
            ));
        }
    }
    sentences
}
