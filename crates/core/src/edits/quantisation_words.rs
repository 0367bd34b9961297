//! Describes a quantisation bug for the user.

use crate::edits::quantisation::{Nibbles, QuantisationBug, Source};
use crate::edits::scale_rules::Rule;
use crate::formula::names::known_as;
use crate::formula::{Formula, Op};
use crate::numbers::format::exponent_of;
use crate::{Format, Mode};

fn rule(rule: Rule, element: Format) -> String {
    let (largest, top) = (element.largest(), exponent_of(element.largest()));
    match rule {
        Rule::Floor => format!("floor (floor(log2(amax)) - {top})"),
        Rule::Ceil => format!("ceil (ceil(log2(amax)) - {top})"),
        Rule::Rceil => format!("rceil (ceil(log2(amax / {largest})))"),
        Rule::Even => format!("even (floor(log2(amax rounded to {} digits)) - {top})", element.precision()),
        Rule::Nearest => format!("round(log2(amax)) - {top}"),
        Rule::FloorOfQuotient => format!("floor(log2(amax / {largest}))"),
        Rule::BareFloor => "floor(log2(amax)), without the element's largest exponent,".into(),
        Rule::BareCeil => "ceil(log2(amax)), without the element's largest exponent,".into(),
    }
}

fn rounding(mode: Mode) -> &'static str {
    match mode {
        Mode::TiesToEven => "ties rounded to even",
        Mode::TiesAway => "ties rounded away from zero",
        Mode::TiesTowardZero => "ties rounded toward zero",
        Mode::TowardZero => "truncation in place of rounding",
        Mode::Up => "codes rounded up",
        Mode::Down => "codes rounded down",
    }
}

pub fn bug_in_words(formula: &Formula, output: usize, bug: &QuantisationBug) -> String {
    match *bug {
        QuantisationBug::ScaleRule { ref scalings, rule: other } => {
            // An 8-bit format has the range to spare, so once they are scaled back only saturation shows.
            let is_scaled_back = formula.outputs[output].dtype.size() > 1 && scalings[0].element.bits() == 8;
            if is_scaled_back && [Rule::Ceil, Rule::Rceil].contains(&other) {
                return format!(
                    "with the scale rule rceil or ceil in place of {}",
                    rule(scalings[0].rule, scalings[0].element)
                );
            }
            let [other, own] = [other, scalings[0].rule].map(|which| rule(which, scalings[0].element));
            format!("with the scale rule {other} in place of {}", own.trim_end_matches(','))
        }
        QuantisationBug::Mode { mode, .. } | QuantisationBug::Ties { mode, .. } => format!("with {}", rounding(mode)),
        QuantisationBug::Saturation { saturates, .. } => {
            format!("{} saturation", if saturates { "with" } else { "without" })
        }
        QuantisationBug::Nibbles { node, order, .. } => {
            let is_read = matches!(formula.nodes[node].op, Op::Input(_));
            let name = known_as(formula, node).filter(|_| is_read).unwrap_or_else(|| "the output".into());
            let how = match order {
                Nibbles::Exchanged => "the two of each byte exchanged".into(),
                Nibbles::Reversed => "the highest of each word first".into(),
                Nibbles::EvenFirst(length) => format!("of each {length}, the even ones first"),
                Nibbles::HalvesInTurn(length) => {
                    format!("of each {length}, element j beside element j + {}", length / 2)
                }
            };
            format!("with another nibble order in {name}: {how}")
        }
        QuantisationBug::UnsignedZeros { .. } => {
            "with 0 for the code 8, which in e2m1 is only the sign of a zero".into()
        }
        QuantisationBug::ZeroPoint { by, .. } => {
            format!("with a zero point off by one: one too {}", if by > 0.0 { "large" } else { "small" })
        }
        QuantisationBug::Block { scales, axis, source } => {
            let name = known_as(formula, scales).unwrap_or_else(|| "the scales".into());
            let which = match source {
                Source::Neighbour { by: 1.., .. } => format!("the next along axis {axis} of {name}"),
                Source::Neighbour { .. } => format!("the one before along axis {axis} of {name}"),
                Source::First => format!("always the first along axis {axis} of {name}"),
                Source::Transposed => format!("{name} read transposed"),
            };
            format!("with a scale from the wrong block: {which}")
        }
    }
}
