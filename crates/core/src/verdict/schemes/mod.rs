//! A quantised kernel against a reference that is not quantised.
//!
//! Such an error is large and does not change under nudges, so the table cannot tell it from a bug. It is weighed
//! against what the scheme costs instead: the reference is evaluated with its operands really quantised.

mod table;
mod weighing;

pub use table::Precision;

use super::effort::LARGEST_WEIGHED;
use super::limits::LEAST_COST_SHARE;
use super::{Finding, Judgement, Kind, OutputJudgement, Row, Short, Verdict};
use crate::eval::Schedule;
use crate::formula::{Formula, Op};
use crate::{Format, Result, Tensor};
use table::{VARIANTS, Variant};
use weighing::{Fault, Run, Weighed};

/// Judges again each output that did not pass. Without a scheme, says which one would explain a failure.
pub(super) fn review(
    judgement: &mut Judgement,
    formula: &Formula,
    (inputs, outputs): (&[Tensor], &[Tensor]),
    (scheme, storage): (Option<&str>, Format),
) {
    for (output, report) in judgement.outputs.iter_mut().enumerate() {
        let is_named_bug = report.findings.iter().any(|finding| finding.kind == Kind::Edit);
        if report.row.passes() || is_named_bug || !outputs[output].dtype().is_float() {
            continue;
        }
        let formula = &formula.keeping(&[output]);
        let run = Run::new(formula, inputs, &outputs[output], storage);
        match scheme {
            Some(scheme) => match under(scheme, &run) {
                Ok(reviewed) => {
                    *report = OutputJudgement {
                        rms_error: report.rms_error,
                        picture: report.picture.take().filter(|_| !reviewed.row.passes()),
                        ..reviewed
                    }
                }
                Err(cause) => *report = OutputJudgement::plain(&report.name, Row::NoTruth, cause.to_string()),
            },
            None if report.verdict >= Verdict::Lossy && !report.is_reproduced => {
                report.findings.splice(0..0, explanation(&run));
            }
            None => {}
        }
    }
}

fn under(scheme: &str, run: &Run) -> Result<OutputJudgement> {
    let mut weighed = Vec::new();
    for variant in table::variants(scheme, !run.formula.differentiated_by(0).is_empty()) {
        weighed.push(Weighed::new(run, variant)?);
        if weighed.last().is_some_and(|last| last.fault.is_none()) {
            break;
        }
    }
    let nearest =
        weighed.iter().min_by(|a, b| a.fault.is_some().cmp(&b.fault.is_some()).then(a.ratio.total_cmp(&b.ratio)));
    let Some(best) = nearest else { crate::bail!("unknown scheme {scheme}") };
    let (ratio, cost) = (Short(best.ratio, 2), format!("what {scheme} quantisation costs"));
    let mut findings = Vec::new();
    let (row, reason) = match (best.edit(run), &best.fault) {
        (Some(edit), _) => {
            findings.push(Finding::new(Kind::Edit, edit.clone()));
            (Row::Edit, format!("{edit}, under its quantisation error"))
        }
        (None, None) if !best.has_power => (
            Row::NoPower,
            format!(
                "a pass would prove nothing: {scheme} quantisation can move these results about as far as they are large"
            ),
        ),
        (None, None) => {
            (Row::Quantised, format!("its error is {ratio} times {cost}, with no bias or pattern of its own"))
        }
        (None, Some(fault)) => {
            findings.extend(fault.finding());
            let why = match fault {
                Fault::Noise => format!("its error is {ratio} times {cost}"),
                _ => format!("{scheme} quantisation does not explain the error"),
            };
            (Row::Unexplained, format!("it computes something else: {why}"))
        }
    };
    let name = &run.formula.outputs[0].name;
    Ok(OutputJudgement { elements: run.actual.count(), findings, ..OutputJudgement::plain(name, row, reason) })
}

/// The schemes whose cost the error is, the nearest first.
fn explanation(run: &Run) -> Option<Finding> {
    let roots = run.formula.roots();
    let has_product = run.formula.ancestry(&roots).any(|(_, node)| node.op == Op::Contract);
    (has_product && Schedule::new(run.formula, &roots).work <= LARGEST_WEIGHED).then_some(())?;
    let fitting = |variant: Variant| {
        let weighed = run.may_cost(variant).then(|| Weighed::new(run, variant).ok())??;
        let fits = weighed.fault.is_none() && weighed.has_power && weighed.is_all_over;
        (fits && weighed.ratio >= LEAST_COST_SHARE).then_some((variant.scheme, weighed.ratio.ln().abs()))
    };
    let mut fits: Vec<_> = VARIANTS.into_iter().filter_map(fitting).collect();
    fits.sort_by(|a, b| a.1.total_cmp(&b.1));
    let mut names: Vec<String> = Vec::new();
    for name in fits.iter().map(|(scheme, _)| format!("\"{scheme}\"")) {
        names.extend((!names.contains(&name) && names.len() < 3).then_some(name));
    }
    let evidence = format!(
        "its error is what {} quantisation costs; if the kernel is meant to quantise, give precision={}",
        fits.first()?.0,
        names.join(" or ")
    );
    Some(Finding::new(Kind::Quantisation, evidence))
}
