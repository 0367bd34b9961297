//! Numbers as reports print them.

use std::fmt;

/// A number to a few significant digits.
pub struct Short(pub f64, pub usize);

impl Short {
    /// Two numbers, with more than `digits` if it takes more to tell them apart.
    pub(crate) fn apart(a: f64, b: f64, digits: usize) -> [Self; 2] {
        let differ = |digits: &usize| Self(a, *digits).to_string() != Self(b, *digits).to_string();
        let digits = (digits..=17).find(differ).unwrap_or(digits);
        [Self(a, digits), Self(b, digits)]
    }
}

impl fmt::Display for Short {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Short(value, digits) = *self;
        let rounded: f64 = format!("{value:.*e}", digits.max(1) - 1).parse().unwrap_or(value);
        let plain = rounded == 0.0 || !rounded.is_finite() || (1e-4..1e7).contains(&rounded.abs());
        f.pad(&if plain { format!("{rounded}") } else { format!("{rounded:e}") })
    }
}
