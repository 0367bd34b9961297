//! What the package sees of a kernel's inside, as the verdict sees it.

use std::sync::Arc;

use lastbit::call::inside::{Edit, Fault, Inside, Inspector, Seen, Trouble, Variant};
use lastbit_core::verdict::{Kind, kept};
use lastbit_core::{Result, Tensor};
use pyo3::prelude::*;

use crate::OrRaise;
use crate::tensor::{self, unwrap_all, wrap_all};
use crate::worker::Caller;

/// The kind, the line and the message of each.
type Faults = Vec<(String, String, String)>;

fn faults_of(faults: &Faults) -> Vec<Fault> {
    let fault = |(kind, line, message): &(String, String, String)| {
        let kind =
            [Kind::OutOfBounds, Kind::Race, Kind::Hang, Kind::Unwritten].into_iter().find(|own| own.name() == kind)?;
        Some(Fault { kind, line: line.clone(), message: message.clone() })
    };
    faults.iter().filter_map(fault).collect()
}

/// The package's `Inspector`.
#[derive(FromPyObject)]
pub struct Offered {
    emulated: Option<String>,
    faults: Faults,
    names_lines: bool,
    configurations: usize,
    run: Py<PyAny>,
    edits: Py<PyAny>,
}

/// The package's `Seen`.
#[derive(FromPyObject)]
struct Reported {
    outputs: Vec<tensor::Tensor>,
    rounded: Vec<Option<tensor::Tensor>>,
    doubt: Option<String>,
    rounding_lines: Vec<String>,
    overflows: Vec<String>,
    out_of_range: Vec<String>,
    work: u64,
    faults: Faults,
    configurations: String,
}

struct Opened(Arc<Offered>, Caller);

impl Offered {
    pub fn open(self, caller: &Caller) -> Inside {
        Inside {
            emulated: self.emulated.clone(),
            faults: faults_of(&self.faults),
            configurations: self.configurations,
            names_lines: self.names_lines,
            inspector: Some(Arc::new(Opened(Arc::new(self), caller.clone()))),
        }
    }
}

impl Inspector for Opened {
    fn run(&self, inputs: &[Tensor], variant: &Variant) -> Result<Seen> {
        let (offered, inputs, variant) = (self.0.clone(), wrap_all(inputs), serde_json::to_string(variant));
        let Reported { outputs, rounded, doubt, rounding_lines, overflows, out_of_range, work, faults, configurations } =
            self.1.call(move |py| offered.run.call1(py, (inputs, variant.or_raise()?))?.extract(py))?;
        let rounded = rounded.into_iter().map(|own| own.map(|own| own.0)).collect();
        Ok(Seen {
            outputs: kept(&unwrap_all(outputs)),
            rounded,
            doubt,
            rounding_lines,
            overflows,
            out_of_range,
            work,
            faults: faults_of(&faults),
            configurations,
        })
    }

    fn edits(&self, trouble: &Trouble) -> Result<Vec<Edit>> {
        let (offered, trouble) = (self.0.clone(), serde_json::to_string(trouble));
        let edits: Vec<_> = self.1.call(move |py| offered.edits.call1(py, (trouble.or_raise()?,))?.extract(py))?;
        Ok(edits.into_iter().map(Edit).collect())
    }
}
