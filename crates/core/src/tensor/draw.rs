//! The distributions that inputs are drawn from.

use std::fmt;

use crate::machine::simd::vectorised;
use crate::numbers::random::Key;
use crate::{DType, Result, Tensor, bail, ensure};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Draw {
    Normal {
        mean: f64,
        deviation: f64,
    },
    Uniform {
        low: f64,
        high: f64,
    },
    /// Whole numbers from `low` to `high`, both included.
    Integers {
        low: f64,
        high: f64,
    },
    Ones,
    /// A few distinct values, zero among them.
    Ties,
    /// Normal, with some zeros of both signs, subnormals, infinities and NaN.
    Special,
    /// Normal, with a mean from ±100 and a deviation from 1 to 25, both drawn once per tensor.
    NpuBenchmark,
}

const NAMED: [(&str, Draw); 8] = [
    ("normal", Draw::NORMAL),
    ("shifted", Draw::Normal { mean: 12.0, deviation: 2.0 }),
    ("small", Draw::Normal { mean: 0.0, deviation: 0.02 }),
    ("large", Draw::Normal { mean: 0.0, deviation: 100.0 }),
    ("ones", Draw::Ones),
    ("ties", Draw::Ties),
    ("special", Draw::Special),
    ("npu-benchmark", Draw::NpuBenchmark),
];

impl Draw {
    pub const NORMAL: Draw = Draw::Normal { mean: 0.0, deviation: 1.0 };

    /// The draws that `text` stands for: one, or several for `all`.
    pub fn parse(text: &str) -> Result<Vec<Self>> {
        let text: String = text.to_lowercase().split_whitespace().collect();
        let unit = Draw::Uniform { low: 0.0, high: 1.0 };
        if text == "all" {
            return Ok(NAMED
                .iter()
                .map(|row| row.1)
                .filter(|draw| *draw != Draw::NpuBenchmark)
                .chain([unit])
                .collect());
        }
        if let Some((_, draw)) = NAMED.iter().chain(&[("uniform", unit)]).find(|row| row.0 == text) {
            return Ok(vec![*draw]);
        }
        let call = || {
            let (name, arguments) = text.strip_suffix(')')?.split_once('(')?;
            let (first, second) = arguments.split_once(',')?;
            let number = |text: &str| text.parse::<f64>().ok().filter(|value| value.is_finite());
            Some((name, number(first)?, number(second)?))
        };
        match call() {
            Some(("normal", mean, deviation)) => {
                ensure!(deviation >= 0.0, "draw {text}: the deviation is negative");
                Ok(vec![Draw::Normal { mean, deviation }])
            }
            Some((name @ ("uniform" | "integers"), low, high)) => {
                ensure!(low <= high, "draw {text}: the low end is above the high end");
                Ok(vec![if name == "uniform" { Draw::Uniform { low, high } } else { Draw::Integers { low, high } }])
            }
            _ => bail!(
                "unknown draw {text:?}: use normal(MEAN,STD), uniform(LOW,HIGH), {} or all",
                NAMED.map(|row| row.0).join(", ")
            ),
        }
    }

    pub fn tensor(self, key: Key, dtype: DType, shape: &[usize]) -> Tensor {
        if let Some(part) = dtype.part() {
            return self.tensor(key, part, &[shape, &[2]].concat()).joined().expect("they are pairs of parts");
        }
        Tensor::from_blocks(dtype, shape, |start, values| {
            self.fill(key, dtype, start as u64, values);
            // A scale has neither a sign nor a zero.
            if dtype == DType::Float8E8M0 {
                values.iter_mut().for_each(|value| *value = if *value == 0.0 { 1.0 } else { value.abs() });
            }
        })
    }

    fn fill(self, key: Key, dtype: DType, start: u64, values: &mut [f64]) {
        macro_rules! each {
            (|$index:ident| $value:expr) => {
                vectorised!({
                    for (offset, value) in values.iter_mut().enumerate() {
                        let $index = start + offset as u64;
                        *value = $value;
                    }
                })
            };
        }
        match self {
            Draw::Normal { mean, deviation } => each!(|index| mean + deviation * key.normal(index)),
            Draw::Uniform { low, high } => each!(|index| low + (high - low) * key.uniform(index)),
            Draw::Integers { low, high } => {
                each!(|index| (low + (high - low + 1.0) * key.uniform(index)).floor().min(high))
            }
            Draw::Ones => values.fill(1.0),
            Draw::Ties => Draw::Integers { low: -2.0, high: 2.0 }.fill(key, dtype, start, values),
            Draw::NpuBenchmark => {
                let per_tensor = key.named("parameters");
                let (mean, deviation) = (200.0 * per_tensor.uniform(0) - 100.0, 1.0 + 24.0 * per_tensor.uniform(1));
                Draw::Normal { mean, deviation }.fill(key, dtype, start, values);
            }
            Draw::Special => {
                Draw::NORMAL.fill(key, dtype, start, values);
                let subnormal = dtype.format().map_or(0.0, |format| format.smallest_normal() / 2.0);
                let places = key.named("places");
                for (index, value) in (start..).zip(values) {
                    // Non-finite values get rarer as the index grows, or every row's result would be NaN.
                    let specials = [0.0, -0.0, subnormal, -subnormal, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
                    let choice = places.below(2 * index, 64);
                    if choice < 4 || (choice < 7 && places.below(2 * index + 1, 1 + index as usize / 32) == 0) {
                        *value = specials[choice];
                    }
                }
            }
        }
    }
}

impl fmt::Display for Draw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (NAMED.iter().find(|row| row.1 == *self), self) {
            (Some((name, _)), _) => f.write_str(name),
            (_, Draw::Normal { mean, deviation }) => write!(f, "normal({mean},{deviation})"),
            (_, Draw::Uniform { low, high }) => write!(f, "uniform({low},{high})"),
            (_, Draw::Integers { low, high }) => write!(f, "integers({low},{high})"),
            _ => unreachable!("every draw without parameters has a name"),
        }
    }
}
