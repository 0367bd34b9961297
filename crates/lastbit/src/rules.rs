//! Acceptance rules by name, or from a TOML file.

use std::sync::LazyLock;

use lastbit_core::rule::{Gates, Sides};
use lastbit_core::{DType, Error, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use crate::record::Pair;

static BUILT_IN: LazyLock<Table> =
    LazyLock::new(|| include_str!("rules.toml").parse().expect("the tests read every rule"));

/// Gates for every dtype, and tables that change some of them for one dtype.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub name: String,
    table: Table,
}

impl Default for Rule {
    fn default() -> Self {
        Self::parse("npu-verifier").expect("it is built in")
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

impl Rule {
    /// A built-in name, `allclose(RTOL,ATOL)`, or the path of a TOML file.
    pub fn parse(text: &str) -> Result<Self> {
        let compact: String = text.split_whitespace().collect();
        let tolerances = compact.strip_prefix("allclose(").and_then(|rest| rest.strip_suffix(')')?.split_once(','));
        if let Some((rtol, atol)) = tolerances {
            let number = |text: &str| {
                text.parse().map(Value::Float).map_err(|_| Error(format!("{compact}: {text:?} is no number")))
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
            text.ends_with(".toml"),
            "unknown rule {text:?}: use {}, allclose(RTOL,ATOL) or a .toml file",
            names.join(", ")
        );
        let source = crate::text::read(text.as_ref())?;
        let mut table: Table = source.parse().map_err(|cause| Error(format!("{text}: {cause}")))?;
        let stem = std::path::Path::new(text).file_stem().unwrap_or_default().to_string_lossy();
        let name = table.remove("name").and_then(|name| name.as_str().map(String::from)).unwrap_or(stem.into());
        Self::checked(&name, table).map_err(|cause| Error(format!("{text}: {cause}")))
    }

    fn checked(name: &str, table: Table) -> Result<Self> {
        let rule = Self { name: name.into(), table: extended(table)? };
        let mut dtypes = vec![DType::Float32];
        for (key, _) in rule.table.iter().filter(|(_, value)| value.is_table()) {
            dtypes.push(DType::parse(key)?);
        }
        let gates = dtypes.into_iter().map(|dtype| rule.gates(dtype)).collect::<Result<Vec<_>>>()?;
        ensure!(
            gates.iter().any(|gates| *gates != Gates::default()),
            "rule {name} has no gate, so nothing could fail it"
        );
        Ok(rule)
    }

    pub fn gates(&self, dtype: DType) -> Result<Gates> {
        let own = self
            .table
            .iter()
            .filter(|(key, _)| DType::parse(key) == Ok(dtype))
            .filter_map(|(_, value)| value.as_table());
        let mut flat = Table::new();
        for (key, value) in self.table.iter().filter(|(_, value)| !value.is_table()).chain(own.flatten()) {
            let power = value.as_str().and_then(|text| text.strip_prefix("2^")?.parse().ok()).map(f64::exp2);
            let number = power.or(value.as_float()).or(value.as_integer().map(|whole| whole as f64));
            ensure!(number.is_none_or(|number| number >= 0.0), "rule {}: {key} must not be {value}", self.name);
            flat.insert(key.clone(), number.map_or_else(|| value.clone(), Value::Float));
        }
        let gates: Gates = flat
            .try_into()
            .map_err(|cause: toml::de::Error| Error(format!("rule {}: {}", self.name, cause.message())))?;
        Ok(Gates { against_truth: gates.against_truth || gates.needs_baseline(), ..gates })
    }

    pub fn uses_truth(&self) -> bool {
        self.gates(DType::Float32).is_ok_and(|gates| gates.against_truth)
    }

    pub fn apply(&self, sides: Sides) -> Result<Pair> {
        // A golden tensor is often kept wider than the kernel works, so the narrower dtype sets the limits.
        let dtypes = [sides.other.dtype(), sides.candidate.dtype()];
        let dtype =
            dtypes.into_iter().filter(|dtype| dtype.is_float()).min_by_key(|dtype| dtype.format()).unwrap_or(dtypes[0]);
        let outcome = self.gates(dtype)?.apply(sides).map_err(|cause| Error(format!("{}: {cause}", self.name)))?;
        Ok(Pair::new(&self.name, outcome))
    }
}
