//! Faults of memory. They make a kernel wrong whatever its results are.

use lastbit_core::verdict::{Fact, Finding, Judgement, Kind};

use super::{Inspected, Line, Trouble, Variant, decide_again, finding, is_same, source_of, worst_output};

/// What unwritten memory may hold beside zero. A maximum passes over a NaN, and a minimum over a large number.
const GARBAGE: [&str; 3] = ["nan", "1e30", "-1e30"];

#[derive(Debug, Clone)]
pub struct Fault {
    pub kind: Kind,
    pub line: Line,
    pub message: String,
}

impl Fault {
    /// A read of unwritten memory counts only if its value reaches a result.
    pub fn is_certain(&self) -> bool {
        self.kind != Kind::Unwritten
    }

    pub fn finding(&self) -> Finding {
        finding(self.kind, &self.line, &self.message, None)
    }
}

/// The last one that is added gives the reason.
pub fn add_fault(judgement: &mut Judgement, fault: Finding) {
    if let Some(output) = worst_output(judgement) {
        if output.row.passes() {
            (output.excess, output.wider, output.findings) = (None, None, Vec::new());
        }
        decide_again(output, Fact::KernelFault, &fault.evidence);
        output.findings.insert(0, fault);
    }
}

impl Inspected<'_, '_> {
    /// The reads of unwritten memory on whose values the results depend.
    fn harmful_reads(&self) -> Option<Vec<Finding>> {
        let reads = self.inside.faults.first().map(|_| &self.inside.faults)?;
        let run = |line: Option<&Line>, number: &str| {
            self.run(&Variant { fill: Some((line.cloned(), number.into())), ..Variant::default() })
                .map(|seen| seen.outputs)
        };
        let zeros = run(None, "0").ok()?;
        let differs =
            |line, number| !run(line, number).is_ok_and(|own| own.iter().zip(&zeros).all(|(a, b)| is_same(a, b)));
        // A random kernel differs anyway.
        (!differs(None, "0")).then_some(())?;
        let harmful = reads.iter().filter(|read| GARBAGE.iter().any(|number| differs(Some(&read.line), number)));
        let words = |read: &Fault| {
            format!("{}, and the result depends on them; mask the load, or write them first", read.message)
        };
        Some(harmful.map(|read| finding(read.kind, &read.line, words(read), None)).collect())
    }

    /// Adds the faults and the fix that only other runs show. Returns whether the kernel has any fault.
    pub(super) fn follow_faults(&mut self, judgement: &mut Judgement) -> bool {
        let Some(first) = self.inside.faults.iter().find(|fault| fault.is_certain()) else {
            let reads = self.harmful_reads().unwrap_or_default();
            reads.iter().rev().for_each(|read| add_fault(judgement, read.clone()));
            return !reads.is_empty();
        };
        if first.kind == Kind::OutOfBounds
            && self.inside.names_lines
            && let Some(edit) = self.edit_that_passes(&Trouble::Bounds { line: first.line.clone() })
            && let Some(output) = worst_output(judgement)
        {
            let source = source_of(&edit.0[0].0).unwrap_or_default();
            let evidence = format!("{}; it passes with this change at {source}", first.message);
            output.findings[0] = finding(first.kind, &first.line, &evidence, Some(&edit));
            output.reason = evidence;
        }
        true
    }
}
