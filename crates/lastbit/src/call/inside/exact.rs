//! The exact run: the kernel in float64, without its casts. If that misses the truth, its mathematics is wrong.

use lastbit_core::machine::supervisor::memory_allowed;
use lastbit_core::verdict::{Fact, Judgement, Kind, Problem, Row, Verdict};
use lastbit_core::{DType, Format, Result, Tensor, bail, ensure};

use super::{Inspected, Seen, Variant, decide_again, is_same};

pub const STEP: &str = "exact";

/// With fewer elements than this, a small bug may move none of them across a rounding boundary.
const FEW_ELEMENTS: usize = 1 << 12;

/// The bytes that an exact run needs for each element of the inputs and outputs. Its intermediates need more.
const BYTES_PER_ELEMENT: usize = 64;

/// An exact run may be this much further from the truth than the kernel's own. Beyond that the kernel relies on
/// rounding, as one does that adds and subtracts a large number to get a whole one.
const RELIES_ON_ROUNDING: f64 = 2.0;

pub fn exactly() -> Variant {
    Variant { rounding_at: Some(Vec::new()), ..Variant::default() }
}

/// In the dtypes that a problem expects.
pub fn fitted(outputs: &[Tensor], dtypes: &[DType]) -> Vec<Tensor> {
    outputs.iter().zip(dtypes).map(|(output, &dtype)| output.cast(dtype)).collect()
}

pub fn output_dtypes(problem: &Problem) -> Vec<DType> {
    problem.formula().map_or(Vec::new(), |formula| formula.outputs().iter().map(|output| output.dtype).collect())
}

/// The error shows on the user's own inputs, and was taken for a bug, or could not be told from one.
fn is_in_doubt(row: Row) -> bool {
    matches!(row, Row::Edit | Row::Lasting | Row::Systematic | Row::Unexplained | Row::UnprovedLoss)
}

impl Inspected<'_, '_> {
    fn is_worth_it(&self, judgement: &Judgement) -> bool {
        let is_coarse = |output: &Tensor| output.dtype().format().is_some_and(|format| format < Format::Float32);
        let may_hide =
            |output: &Tensor| is_coarse(output) && (self.inside.emulated.is_some() || output.count() < FEW_ELEMENTS);
        judgement.outputs.len() == self.outputs.len()
            && !judgement.is_malformed()
            && (judgement.verdict() != Verdict::Sound || self.outputs.iter().any(may_hide))
    }

    fn exact_run(&self) -> Result<Seen> {
        let elements: usize = self.problem.inputs.iter().chain(self.outputs).map(Tensor::count).sum();
        ensure!(elements * BYTES_PER_ELEMENT <= memory_allowed(), "it does not fit the memory");
        let seen = self.run(&exactly())?;
        // Another path ran, as under `torch.compile`, or the kernel is random.
        let differs = |(own, first): (&Option<Tensor>, &Tensor)| {
            own.as_ref().is_some_and(|own| !is_same(&own.cast(first.dtype()), first))
        };
        if seen.outputs.len() != self.outputs.len() || seen.rounded.iter().zip(self.outputs).any(differs) {
            bail!("the kernel gives other results while its steps are watched");
        }
        Ok(seen)
    }

    /// Judges the exact run as a float32 kernel is judged, with other runs to show that its error stays.
    fn add_miss(&self, exact: &mut Problem, outputs: &[Tensor], judgement: &mut Judgement) {
        let (inspector, left_out, given, dtypes) =
            (self.inspector, self.left_out, exact.inputs.clone(), output_dtypes(exact));
        let mut rerun = |inputs: &[Tensor]| {
            ensure!(inputs.iter().zip(&given).all(|(own, given)| own.dtype() == given.dtype()), "it is exact already");
            Ok(fitted(&Self::run_on(inspector, left_out, inputs, &exactly())?.outputs, &dtypes))
        };
        for (own, exact) in judgement.outputs.iter_mut().zip(exact.judge(outputs, Some(&mut rerun)).outputs) {
            let is_named = exact.findings.iter().any(|finding| finding.kind == Kind::Edit);
            let is_news =
                own.verdict < Verdict::Wrong || (is_named && !own.findings.iter().any(|own| own.kind == Kind::Edit));
            if matches!(exact.row, Row::Edit | Row::Lasting)
                && exact.rms_error <= RELIES_ON_ROUNDING * own.rms_error
                && is_news
            {
                let cause = if is_named { &exact.findings[0].evidence[..] } else { "it computes something else" };
                decide_again(
                    own,
                    Fact::ExactMiss,
                    format!("{cause}; its exact run, in float64 and without casts, shows that"),
                );
                (own.findings, own.picture, own.wider, own.excess) =
                    (exact.findings, exact.picture, None, exact.excess);
                own.excess.iter_mut().for_each(|excess| excess.budget = "float32's budget, in the exact run".into());
            }
        }
    }

    pub(super) fn add_exact_run(&mut self, judgement: &mut Judgement) {
        let Some(mut exact) = self.problem.for_exact_runs().filter(|_| self.is_worth_it(judgement)) else { return };
        let seen = match self.exact_run() {
            Ok(seen) => seen,
            Err(cause) => {
                // Most kernels that are not emulated are opaque, and that is no news.
                let cause = cause.to_string();
                let words = format!("{STEP}: {}", cause.lines().next().unwrap_or_default());
                return judgement.skipped.extend(self.inside.emulated.as_ref().map(|_| words));
            }
        };
        judgement.steps.push(STEP);
        let outputs = fitted(&seen.outputs, &output_dtypes(&exact));
        let hits = exact.within_rounding(&outputs);
        for (own, _) in
            judgement.outputs.iter_mut().zip(&hits).filter(|(own, hit)| **hit == Some(true) && is_in_doubt(own.row))
        {
            decide_again(
                own,
                Fact::ExactHit,
                "its exact run gives the truth, so its mathematics is right, but it loses digits",
            );
            own.findings.retain(|finding| finding.kind != Kind::Edit);
        }
        if hits.contains(&Some(false)) {
            let has_name = judgement.outputs.iter().flat_map(|own| &own.findings).any(|own| own.kind == Kind::Edit);
            match seen.doubt.as_deref().or_else(|| {
                self.problem
                    .has_rounded_inputs(self.constants)
                    .then_some("a 16-bit constant or unused input may be the cause")
            }) {
                Some(doubt) => judgement.skipped.push(format!("{STEP}: it misses the truth, but {doubt}")),
                None if has_name || self.is_plainly_wrong(judgement) => {}
                None => self.add_miss(&mut exact, &outputs, judgement),
            }
        }
        match judgement.verdict() {
            _ if !self.inside.names_lines => {}
            Verdict::Wrong if hits.contains(&Some(false)) => self.name_wrong_line(&exact, &seen, judgement),
            Verdict::Lossy if !hits.contains(&Some(false)) => self.name_lossy_lines(&seen, judgement),
            _ => {}
        }
    }

    /// More runs would only add a name.
    fn is_plainly_wrong(&self, judgement: &Judgement) -> bool {
        judgement.verdict() == Verdict::Wrong && (!self.inside.names_lines || self.inside.emulated.is_none())
    }
}
