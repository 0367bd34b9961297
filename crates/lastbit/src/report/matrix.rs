//! `operators.md`: for a run on PyTorch's database, the worst result of each operator in each dtype.

use indexmap::{IndexMap, IndexSet};

use super::escaping::escaped;
use super::summary::severity;
use crate::cases::opinfo;
use crate::record::Record;

/// By implementation, operator and dtype, the worst label and its rank.
type Cells = IndexMap<String, std::collections::BTreeMap<String, IndexMap<String, (usize, &'static str)>>>;

#[derive(Default)]
pub struct Matrix {
    cells: Cells,
    dtypes: IndexSet<String>,
}

impl Matrix {
    pub fn add(&mut self, record: &Record) {
        let Some(operator) = opinfo::operator_in(record) else { return };
        self.dtypes.insert(record.dtype.clone());
        for (name, outcomes) in &record.impls {
            let (rank, label) = (severity(outcomes.label()), outcomes.label());
            let row = self.cells.entry(name.clone()).or_default().entry(operator.into()).or_default();
            let cell = row.entry(record.dtype.clone()).or_insert((rank, label));
            *cell = (rank, label).max(*cell);
        }
    }

    /// None if no record is from the database.
    pub fn text(&self) -> Option<String> {
        let mut dtypes: Vec<&String> = self.dtypes.iter().collect();
        dtypes.sort();
        let line = |first: &str, cell: &dyn Fn(&str) -> String| {
            format!("| {first} |{}\n", dtypes.iter().map(|dtype| format!(" {} |", cell(dtype))).collect::<String>())
        };
        let mut text = String::new();
        for (name, rows) in &self.cells {
            text +=
                &format!("## {}\n\n{}{}", escaped(name), line("Operator", &escaped), line("---", &|_| "---".into()));
            for (operator, row) in rows {
                text += &line(&escaped(operator), &|dtype| match row.get(dtype) {
                    Some((_, label @ ("sound" | "rounded" | "skipped"))) => label.to_string(),
                    Some((_, label)) => format!("**{label}**"),
                    None => String::new(),
                });
            }
            text.push('\n');
        }
        (!text.is_empty()).then_some(text)
    }
}
