//! The pass rule and the messages, for the records that Python holds as JSON.

use lastbit::record::Outcomes;
use lastbit::report::{message, next_steps};
use lastbit_core::Error;
use lastbit_core::machine::supervisor::Stop;
use lastbit_core::verdict::{self, Judgement, Row};
use pyo3::prelude::*;

use crate::OrRaise;

/// One implementation's entry in a record.
#[pyclass(frozen, module = "lastbit._native")]
pub struct Entry(Outcomes);

#[pymethods]
impl Entry {
    #[new]
    fn new(json: &str) -> PyResult<Self> {
        serde_json::from_str(json).map(Self).or_raise()
    }

    fn passes(&self, strict: bool) -> bool {
        self.0.passes(strict)
    }

    fn is_at_fault(&self) -> bool {
        self.0.is_at_fault()
    }

    fn message(&self, strict: bool) -> String {
        message::message(&self.0, strict)
    }

    fn evidence(&self, strict: bool) -> Vec<String> {
        message::evidence(&self.0, strict)
    }

    fn next_step(&self, strict: bool) -> Option<&'static str> {
        next_steps::next_step(&self.0, strict)
    }
}

/// The entry of a call that reached its time limit while its reference was traced.
#[pyfunction]
pub fn out_of_time(seconds: f64) -> PyResult<String> {
    let limit = Stop::TimeLimit(std::time::Duration::from_secs_f64(seconds));
    let judgement = Judgement::stopped(&Error::Limit(format!("{limit} while the reference was traced")));
    serde_json::to_string(&Outcomes::unmeasured(&judgement)).or_raise()
}

/// The row of the table, and its verdict, for a case of which at most one fact is known.
#[pyfunction]
#[pyo3(signature = (fact))]
pub fn decide(fact: Option<String>) -> PyResult<(&'static str, &'static str)> {
    let fact = fact.map(|fact| serde_json::from_value(fact.into())).transpose().or_raise()?;
    let row = fact.map_or(Row::NotExamined, verdict::decide_by);
    Ok((row.name(), row.verdict().name()))
}
