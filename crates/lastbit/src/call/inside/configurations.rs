//! An autotuned kernel's other configurations. A GPU may choose any of them.

use lastbit_core::verdict::{Judgement, Verdict};

use super::exact::exactly;
use super::lines::passes;
use super::{Inspected, Variant, add_fault, fitted, worst_output};

/// Each one must be compiled.
const MAX_TRIED: usize = 4;

impl Inspected<'_, '_> {
    /// The judgement of a configuration that fails, and the words for it.
    fn failure_of(&self, nth: usize, passed: &Judgement) -> Option<(Judgement, String)> {
        let variant = Variant { configuration: nth, ..Variant::default() };
        let seen = self.inspector.run(&self.problem.inputs, &variant).ok()?;
        let outputs = super::super::without(&seen.outputs, self.left_out);
        let mut judgement = passed.clone();
        if let Some(fault) = seen.faults.iter().find(|fault| fault.is_certain()) {
            add_fault(&mut judgement, fault.finding());
        } else if self.problem.within_rounding(&fitted(&outputs, self.problem)).contains(&Some(false)) {
            // Lost digits are not held against a configuration that may never be taken.
            let exact =
                self.problem.for_exact_runs().zip(self.run(&Variant { configuration: nth, ..exactly(None) }).ok());
            exact.is_none_or(|(exact, seen)| !passes(&exact, &seen.outputs)).then_some(())?;
            judgement = self.judge_variant(self.problem.without_reference(), &variant, &outputs);
        }
        (judgement.verdict() == Verdict::Wrong).then_some((judgement, seen.configurations))
    }

    pub(super) fn try_configurations(&self, judgement: &mut Judgement) {
        let count = self.inside.configurations;
        if count < 2 || judgement.verdict() > Verdict::Rounded {
            return;
        }
        let tried = if self.inside.names_lines { count.min(MAX_TRIED) } else { 1 };
        // Spread over the list, with the last among them.
        match (1..tried).find_map(|nth| self.failure_of(nth * (count - 1) / (tried - 1), judgement)) {
            Some((mut failure, words)) => {
                worst_output(&mut failure)
                    .into_iter()
                    .for_each(|own| own.reason = format!("when the autotuner takes {words}, {}", own.reason));
                *judgement = failure;
            }
            None if tried < count => {
                judgement.not_judged.push(format!("{} of the autotuner's {count} configurations", count - tried))
            }
            None => {}
        }
    }
}
