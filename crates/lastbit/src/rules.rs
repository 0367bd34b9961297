//! Acceptance rules by name, or from a TOML file.

use std::path::Path;
use std::sync::LazyLock;

use lastbit_core::compare::rule::{Gates, Sides};
use lastbit_core::{DType, Error, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use crate::implementations::stem;
use crate::record::Pair;
use crate::text::in_file;

pub const DEFAULT: &str = "npu-verifier";

static BUILT_IN: LazyLock<Table> =
    LazyLock::new(|| include_str!("rules.toml").parse().expect("the tests read every rule"));

/// The candidate is cast to the golden dtype, which also chooses the limits.
const IN_GOLDEN_DTYPE: &str = "in_golden_dtype";

/// The table that changes gates for the outputs named `grad_*`, whatever their dtype.
const GRADIENTS: &str = "gradients";

/// Gates for every dtype, and tables that change some of them for one dtype.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub name: String,
    table: Table,
}

impl Default for Rule {
    fn default() -> Self {
        static PARSED: LazyLock<Rule> = LazyLock::new(|| Rule::parse(DEFAULT).expect("it is built in"));
        PARSED.clone()
    }
}

/// The table with what it extends filled in.
fn extended(mut table: Table) -> Result<Table> {
    let Some(base) = table.remove("extends") else { return Ok(table) };
    let Some(Value::Table(known)) = base.as_str().and_then(|name| BUILT_IN.get(name)) else {
        bail!("extends unknown rule {base}")
    };
    let mut whole = extended(known.clone())?;
    // What the new rule says for every dtype overrides what the old one said for some.
    for dtype in whole.iter_mut().filter_map(|(_, value)| value.as_table_mut()) {
        dtype.retain(|key, _| !table.contains_key(key));
    }
    for (key, value) in table {
        let key = DType::parse(&key).map_or(key, String::from);
        match (whole.get_mut(&key), value) {
            (Some(Value::Table(old)), Value::Table(new)) => old.extend(new),
            (_, value) => drop(whole.insert(key, value)),
        }
    }
    Ok(whole)
}

fn has_gate(gates: &Gates) -> bool {
    let limits = [gates.atol, gates.rtol, gates.matched_share, gates.mere_below, gates.mare_below, gates.largest_error];
    gates.equal_bits || gates.needs_baseline() || limits.iter().any(Option::is_some)
}

impl Rule {
    /// A built-in name, `allclose(RTOL,ATOL)`, or the path of a TOML file.
    pub fn parse(text: &str) -> Result<Self> {
        let compact: String = text.split_whitespace().collect();
        let tolerances = compact.strip_prefix("allclose(").and_then(|rest| rest.strip_suffix(')')?.split_once(','));
        if let Some((rtol, atol)) = tolerances {
            let number = |text: &str| {
                text.parse().map(Value::Float).map_err(|_| Error::Invalid(format!("{compact}: {text:?} is no number")))
            };
            return Self::checked(
                &compact,
                Table::from_iter([("rtol".into(), number(rtol)?), ("atol".into(), number(atol)?)]),
            );
        }
        if let Some(Value::Table(table)) = BUILT_IN.get(text) {
            return Self::checked(text, table.clone());
        }
        let names: Vec<&str> = BUILT_IN.keys().map(String::as_str).collect();
        ensure!(
            crate::cases::has_extension(text.as_ref(), &["toml"]),
            "unknown rule {text:?}: use {}, allclose(RTOL,ATOL) or a .toml file",
            names.join(", ")
        );
        let path = Path::new(text);
        in_file(path, Self::from_toml(&stem(path), &crate::text::read(path)?))
    }

    /// The rule is called `name` unless it names itself.
    pub fn from_toml(name: &str, source: &str) -> Result<Self> {
        // Text that was copied from a page has no-break spaces, which TOML refuses and no editor shows.
        let source = source.replace('\u{a0}', " ");
        let mut table: Table = source.parse().map_err(|cause: toml::de::Error| Error::Invalid(cause.to_string()))?;
        let own_name = table.remove("name");
        Self::checked(own_name.as_ref().and_then(Value::as_str).filter(|own| !own.is_empty()).unwrap_or(name), table)
    }

    fn checked(name: &str, table: Table) -> Result<Self> {
        let rule = Self { name: name.into(), table: extended(table)? };
        let mut dtypes = vec![DType::Float32];
        for (key, _) in rule.table.iter().filter(|(key, value)| value.is_table() && *key != GRADIENTS) {
            dtypes.push(DType::parse(key)?);
        }
        let of_gradients = rule.for_output("grad_x");
        dtypes.iter().try_for_each(|&dtype| of_gradients.gates(dtype).map(drop))?;
        let gates = dtypes.into_iter().map(|dtype| rule.gates(dtype)).collect::<Result<Vec<_>>>()?;
        ensure!(gates.iter().any(has_gate), "rule {name} has no gate, so nothing could fail it");
        ensure!(rule.table.get(IN_GOLDEN_DTYPE).is_none_or(Value::is_bool), "{IN_GOLDEN_DTYPE} must be true or false");
        Ok(rule)
    }

    /// The rule as it applies to the output of this name.
    pub fn for_output(&self, name: &str) -> Self {
        let mut rule = self.clone();
        let is_gradient = name.rsplit(['/', '.']).next().is_some_and(|last| last.starts_with("grad_"));
        if let Some(Value::Table(changes)) = self.table.get(GRADIENTS).filter(|_| is_gradient) {
            for dtype in rule.table.iter_mut().filter_map(|(_, value)| value.as_table_mut()) {
                dtype.retain(|key, _| !changes.contains_key(key));
            }
            rule.table.extend(changes.clone());
        }
        rule
    }

    pub fn gates(&self, dtype: DType) -> Result<Gates> {
        let own = self
            .table
            .iter()
            .filter(|(key, _)| DType::parse(key) == Ok(dtype))
            .filter_map(|(_, value)| value.as_table());
        let mut flat = Table::new();
        let shared = self.table.iter().filter(|(key, value)| !value.is_table() && *key != IN_GOLDEN_DTYPE);
        for (key, value) in shared.chain(own.flatten()) {
            let power = value.as_str().and_then(|text| text.strip_prefix("2^")?.parse().ok()).map(f64::exp2);
            let number = power.or(value.as_float()).or(value.as_integer().map(|whole| whole as f64));
            let most = if key.ends_with("_share") { 1.0 } else { f64::MAX };
            let is_sane = number.is_none_or(|number| (0.0..=most).contains(&number));
            ensure!(is_sane, "rule {}: {key} must not be {value}", self.name);
            flat.insert(key.clone(), number.map_or_else(|| value.clone(), Value::Float));
        }
        let gates: Gates = flat.try_into().map_err(|cause: toml::de::Error| {
            Error::Invalid(format!("rule {}: {}", self.name, cause.to_string().trim().replace('\n', " ")))
        })?;
        Ok(Gates { against_truth: gates.against_truth || gates.needs_baseline(), ..gates })
    }

    /// Whether a setting for any dtype passes `test`.
    fn mentions(&self, test: impl Fn(&str, &Value) -> bool) -> bool {
        let per_dtype = self.table.values().filter_map(Value::as_table).flatten();
        self.table.iter().chain(per_dtype).any(|(key, value)| test(key, value))
    }

    pub fn uses_truth(&self) -> bool {
        self.mentions(|key, value| key.ends_with("_ratio") || (key == "against_truth" && value.as_bool() == Some(true)))
    }

    /// Whether another implementation's output counts, as the golden side or as a baseline.
    pub fn uses_other_side(&self) -> bool {
        !self.uses_truth() || self.mentions(|key, _| key.ends_with("_ratio"))
    }

    pub fn apply(&self, sides: Sides) -> Result<Pair> {
        let all = [Some(sides.candidate), Some(sides.other), sides.truth];
        if all.iter().flatten().any(|side| side.dtype().part().is_some())
            && all.iter().flatten().all(|side| side.shape() == sides.other.shape())
        {
            let origin = sides.truth.filter(|_| self.uses_truth()).unwrap_or(sides.other);
            let [candidate, other, truth] =
                [sides.candidate, sides.other, origin].map(|side| side.along_moduli_of(origin));
            let pair = self.apply(Sides {
                candidate: &candidate,
                other: &other,
                truth: sides.truth.map(|_| &truth),
                ..sides
            })?;
            return Ok(Pair {
                note: Some("the figures are moduli: of the errors, and of the expected values".into()),
                ..pair
            });
        }
        let (candidate, other) = (&sides.candidate.unpacked(), &sides.other.unpacked());
        let sides = Sides { candidate, other, ..sides };
        let [golden, own] = [sides.other.dtype(), sides.candidate.dtype()];
        let in_golden = golden.is_float() && self.table.get(IN_GOLDEN_DTYPE).and_then(Value::as_bool) == Some(true);
        // A golden tensor is often kept wider than the kernel works, so the narrower dtype sets the limits.
        let narrower = [golden, own].into_iter().filter(|dtype| dtype.is_float()).min_by_key(|dtype| dtype.format());
        let dtype = narrower.filter(|_| !in_golden).unwrap_or(golden);
        let candidate =
            if in_golden && golden.size() <= own.size() { &sides.candidate.cast(golden) } else { sides.candidate };
        let gates = self.gates(dtype)?;
        ensure!(has_gate(&gates) || !dtype.is_float(), "rule {} has no gate for {dtype}", self.name);
        let outcome = gates.apply(Sides { candidate, ..sides }).map_err(|cause| cause.within(&self.name))?;
        let note = (golden != own).then(|| format!("{own} is compared with {golden}, under the limits for {dtype}"));
        Ok(Pair { note, ..Pair::new(&self.name, outcome) })
    }
}
