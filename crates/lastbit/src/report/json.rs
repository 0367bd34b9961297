//! A run as one JSON object, for a program that grades kernels.

use std::path::Path;

use lastbit_core::Result;
use serde_json::{Value, json};

use super::{Summary, message};
use crate::record::{Outcomes, Record, Status};
use crate::sweep::store;

/// As FlashInfer-Bench and SOL-ExecBench name it, where they have a name for it.
fn status(record: &Record, outcomes: &Outcomes) -> &'static str {
    match outcomes.status {
        Status::Error | Status::Crashed => "RUNTIME_ERROR",
        Status::Timeout => "TIMEOUT",
        Status::Skipped if record.invalid.is_some() => "INVALID_REFERENCE",
        Status::Skipped => "SKIPPED",
        Status::Done if !record.fails(outcomes) => "PASSED",
        Status::Done if outcomes.label() == "undecided" => "UNDECIDED",
        Status::Done => "INCORRECT_NUMERICAL",
    }
}

pub fn object(results: &Path, summary: &Summary) -> Result<Value> {
    let mut rows = Vec::new();
    store::read(results, |record| {
        rows.extend(record.impls.iter().map(|(name, outcomes)| {
            json!({
                "id": record.id,
                "source": record.source,
                "case_idx": record.case_idx,
                "call": record.call,
                "implementation": name,
                "status": status(&record, outcomes),
                "verdict": outcomes.verdict,
                "message": message::message(outcomes, record.run.strict),
                "faults": outcomes.hunt.as_ref().map_or(&[][..], |hunt| &hunt.faults),
            })
        }));
        Ok(())
    })?;
    Ok(json!({"passed": summary.exit_status() == 0, "answer": summary.answer().join(" "), "results": rows}))
}
