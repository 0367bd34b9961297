//! What a dump without tensors says of each one, and how two such entries are compared.

use lastbit_core::compare::rule::Sides;
use lastbit_core::numbers::Short;
use lastbit_core::{DType, Result, Tensor};
use serde_json::{Map, Value};

use crate::record::Pair;
use crate::rules::Rule;

const NAMES: [&str; 4] = ["Max", "Min", "Mean", "Norm"];
const MEAN: usize = 2;
const NORM: usize = 3;

#[derive(Clone)]
pub struct Statistics {
    /// None for integers and flags.
    float: Option<DType>,
    shape: Vec<u64>,
    /// In the order of `NAMES`. A tensor of flags has only the first two.
    figures: [Option<f64>; 4],
    checksum: Option<Value>,
}

/// The float dtype that an entry of `dump.json` names, as PyTorch or MindSpore spells it.
pub(super) fn float_dtype(entry: &Map<String, Value>) -> Option<DType> {
    DType::parse(entry.get("dtype")?.as_str()?).ok().filter(|dtype| dtype.is_float())
}

impl Statistics {
    /// None if the entry has no figures although it has elements.
    pub(super) fn of(entry: &Map<String, Value>) -> Option<Self> {
        let number = |name: &str| {
            let value = entry.get(name)?;
            value.as_f64().or_else(|| value.as_bool().map(f64::from)).or_else(|| value.as_str()?.parse().ok())
        };
        let shape: Vec<u64> = entry.get("shape")?.as_array()?.iter().map(Value::as_u64).collect::<Option<_>>()?;
        let figures = NAMES.map(number);
        let is_known = shape.contains(&0) || figures[..MEAN].iter().all(Option::is_some);
        let checksum = entry.get("md5").filter(|checksum| !checksum.is_null()).cloned();
        is_known.then_some(Self { float: float_dtype(entry), shape, figures, checksum })
    }

    /// The largest and smallest value, the mean and the root mean square, which are of one scale.
    fn values(&self) -> [f64; 4] {
        let mut values = self.figures.map(Option::unwrap_or_default);
        values[NORM] /= self.shape.iter().map(|&size| size as f64).product::<f64>().max(1.0).sqrt();
        values
    }

    fn stored(&self, values: [f64; 4]) -> Tensor {
        Tensor::from_blocks(self.float.unwrap_or(DType::Float64), &[4], |_, block| block.copy_from_slice(&values))
    }

    pub(super) fn tensor(&self) -> Tensor {
        self.stored(self.values())
    }

    /// Holds these figures to the `expected` ones. One that a side lacks is left out.
    pub fn pair(&self, expected: &Self, rule: &Rule) -> Result<Pair> {
        if self.shape != expected.shape {
            let failure = format!("shapes differ: {:?} and {:?}", self.shape, expected.shape);
            return Ok(Pair { rule: rule.name.clone(), failures: vec![failure], ..Pair::default() });
        }
        let both = |nth: usize| self.figures[nth].zip(expected.figures[nth]);
        let wants_equal_bits = rule.gates(expected.float.unwrap_or(DType::Float64))?.equal_bits;
        // Relative errors of the elements move the mean by that share of the root mean square, however small the
        // mean is. So the mean is moved away from zero by as much before a rule sees it.
        let [.., mean, rms] = expected.values();
        let shift = if wants_equal_bits || !rms.is_finite() { 0.0 } else { rms.copysign(mean) };
        let [candidate, other] = [self, expected].map(|side| {
            let mut values = side.values();
            values[MEAN] += shift;
            side.stored(std::array::from_fn(|nth| if both(nth).is_some() { values[nth] } else { 0.0 }))
        });
        let mut pair = rule.apply(Sides { candidate: &candidate, other: &other, truth: None, from_floats: false })?;

        let differs = |nth: usize| both(nth).filter(|(ours, theirs)| ours.total_cmp(theirs).is_ne());
        if expected.float.is_none() && (0..MEAN).any(|nth| differs(nth).is_some()) {
            pair.failures.push("the largest or the smallest integer differs".into());
        }
        if wants_equal_bits && self.checksum.as_ref().zip(expected.checksum.as_ref()).is_some_and(|(a, b)| a != b) {
            pair.failures.push("the checksums differ".into());
        }
        let told = |nth| differs(nth).map(|(a, b)| format!("{} {} against {}", NAMES[nth], Short(a, 8), Short(b, 8)));
        let notes: Vec<String> = (0..NAMES.len()).filter_map(told).chain(pair.note).collect();
        Ok(Pair {
            passed: pair.failures.is_empty(),
            note: (!notes.is_empty()).then(|| notes.join("; ")),
            worst_index: None,
            worst_actual: None,
            worst_expected: None,
            ..pair
        })
    }
}
