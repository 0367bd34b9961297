//! The rules by which a block's largest magnitude gives its power-of-two scale.

use std::collections::HashMap;
use std::f64::consts::SQRT_2;

use crate::formula::{Builder, Formula, Id, Map, Op};
use crate::numbers::format::{binade, exponent_of};
use crate::{Format, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    Floor,
    Ceil,
    Rceil,
    Even,
    Nearest,
    FloorOfQuotient,
    /// These leave out the element format's largest exponent.
    BareFloor,
    BareCeil,
}

pub const RULES: [Rule; 8] = {
    use Rule::*;
    [Floor, Ceil, Rceil, Even, Nearest, FloorOfQuotient, BareFloor, BareCeil]
};

const ELEMENTS: [Format; 6] = {
    use Format::*;
    [Float8E4M3, Float4E2M1, Float8E5M2, Float6E3M2, Float6E2M3, Float8E4M3Fnuz]
};

/// Significands on, and on both sides of, every rule's threshold.
const SIGNIFICANDS: [f64; 11] = [1.0, 1.1, 1.45, 1.5, 1.6, 1.75, 1.8, 1.875, 1.9, 1.9375, 1.95];

impl Rule {
    /// The scale's exponent is the maximum's plus the first, and one more from a significand of the second on.
    fn steps(self, element: Format) -> (f64, f64) {
        let (largest, top) = (element.largest(), f64::from(exponent_of(element.largest())));
        match self {
            Self::Floor => (-top, 2.0),
            Self::Ceil => (-top, 1f64.next_up()),
            Self::Rceil => (-top, (largest / binade(largest)).next_up()),
            Self::Even => (-top, 2.0 - element.unit_roundoff()),
            Self::Nearest => (-top, SQRT_2),
            Self::FloorOfQuotient => (-top - 1.0, largest / binade(largest)),
            Self::BareFloor => (0.0, 2.0),
            Self::BareCeil => (0.0, 1f64.next_up()),
        }
    }

    fn exponent(self, element: Format, significand: f64) -> f64 {
        let (offset, threshold) = self.steps(element);
        offset + f64::from(significand >= threshold)
    }
}

/// A block's maximum, and the rule that the reference applies to it.
#[derive(Debug, Clone, Copy)]
pub struct Scaling {
    pub maximum: Id,
    pub rule: Rule,
    pub element: Format,
}

impl Scaling {
    /// Finds the rule by evaluating the reference on sample maxima, so it works for bit tricks and for logarithms. Some
    /// formats share their rules.
    pub fn all_of(formula: &Formula, maximum: Id) -> Vec<Self> {
        let Some(exponents) = shared_exponents(formula, maximum) else { return Vec::new() };
        let fits = |own: &Self| SIGNIFICANDS.map(|at| own.rule.exponent(own.element, at)) == exponents;
        let all = RULES.into_iter().flat_map(|rule| ELEMENTS.map(|element| Self { maximum, rule, element }));
        all.filter(fits).collect()
    }

    /// A maximum for which the reference's rule gives the scale that `other` gives for the real one.
    pub fn maximum_under(self, f: &Builder, maximum: Id, other: Rule) -> Result<Id> {
        let (offset, threshold) = other.steps(self.element);
        let exponent = f.unary(Map::Floor, f.unary(Map::Log2, maximum)?)?;
        let significand = f.div(maximum, f.unary(Map::Exp2, exponent)?)?;
        let raised = f.add(exponent, f.map(Map::LessEqual, &[threshold.into(), significand.into()])?)?;
        f.unary(Map::Exp2, f.add(raised, offset - self.rule.exponent(self.element, 1.0))?)
    }
}

/// The value of each node that follows from one maximum alone. A lone number that the reference captured is NaN.
fn values_given_maximum(formula: &Formula, maximum: Id, value: f64) -> HashMap<Id, f64> {
    let mut known = HashMap::from([(maximum, value)]);
    for (id, node) in formula.nodes.iter().enumerate().skip(maximum + 1) {
        let fixed = |arg: Id| {
            let source = &formula.nodes[formula.behind_views(arg)];
            source.constant().or((source.count() == 1).then_some(f64::NAN))
        };
        let args: Option<Vec<[f64; 1]>> =
            node.args.iter().map(|arg| Some([known.get(arg).copied().or_else(|| fixed(*arg))?])).collect();
        let Some(args) = args.filter(|_| node.args.iter().any(|arg| known.contains_key(arg))) else { continue };
        let mut result = args[0];
        match node.op {
            Op::Map(map) => map.values(&args.iter().map(|arg| &arg[..]).collect::<Vec<_>>(), &mut result),
            Op::View(_) => {}
            _ => continue,
        }
        known.insert(id, result[0]);
    }
    known
}

/// For maxima of [`SIGNIFICANDS`], the exponent of their scale: from the last node that is it, or its inverse,
/// or its exponent with or without a bias.
fn shared_exponents(formula: &Formula, maximum: Id) -> Option<[f64; SIGNIFICANDS.len()]> {
    let [low, high, doubled] = [1.1, 1.2, 2.2].map(|value| values_given_maximum(formula, maximum, value));
    let reading = |id: Id| -> Option<fn(f64) -> f64> {
        match (*low.get(&id)?, doubled[&id]) {
            (value, _) if value != high[&id] || value == 0.0 || !value.is_finite() => None,
            (value, next) if next == value + 1.0 && value > 64.0 => Some(|biased| biased - 127.0),
            (value, next) if next == 2.0 * value && value > 0.0 => Some(f64::log2),
            (value, next) if next == value / 2.0 && value > 0.0 => Some(|inverse| -inverse.log2()),
            (value, next) if next == value + 1.0 => Some(|exponent| exponent),
            _ => None,
        }
    };
    let (id, read) = (0..formula.nodes.len()).rev().find_map(|id| Some((id, reading(id)?)))?;
    Some(SIGNIFICANDS.map(|value| read(values_given_maximum(formula, maximum, value)[&id])))
}
