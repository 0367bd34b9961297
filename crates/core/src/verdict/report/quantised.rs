//! The result for a quantised kernel against a reference that is not quantised.
//!
//! Such an error is large and does not change under nudges, so it looks like a bug. It is weighed against what the
//! scheme costs instead: the reference is evaluated with its operands really quantised.

use crate::Result;
use crate::edits::words::edit_in_words;
use crate::formula::schemes::variants_of;
use crate::numbers::Short;
use crate::verdict::decide::decide;
use crate::verdict::diagnose::{Finding, Kind};
use crate::verdict::facts::{Fact, QuantisedRun, Unlike, Weighed};
use crate::verdict::measure::Sample;
use crate::verdict::report::judgement::OutputJudgement;

pub fn under_scheme(scheme: &str, run: &QuantisedRun) -> Result<OutputJudgement> {
    let mut weighed = Vec::new();
    for variant in variants_of(scheme, !run.formula.differentiated_by(0).is_empty()) {
        weighed.push(Weighed::new(run, variant)?);
        if weighed.last().is_some_and(|last| last.fault.is_none()) {
            break;
        }
    }
    let nearest =
        weighed.iter().min_by(|a, b| a.fault.is_some().cmp(&b.fault.is_some()).then(a.ratio.total_cmp(&b.ratio)));
    let Some(best) = nearest else { crate::bail!("unknown scheme {scheme}") };
    let (edit, fits) = (best.edit(run), best.fault.is_none());
    let row = decide(&[
        (Fact::Edit, edit.is_some().into()),
        (Fact::FitsScheme, fits.into()),
        (Fact::Power, fits.then_some(best.has_power).into()),
    ]);
    let named =
        edit.map(|edit| Finding::new(Kind::Edit, edit_in_words(run.formula, 0, &edit)).at(run.formula, edit.node()));
    let cost = format!("its error is {} times what {scheme} quantisation costs", Short(best.ratio, 2));
    let reason = match (&named, &best.fault) {
        (Some(named), _) => format!("{}, under its quantisation error", named.evidence),
        (_, Some(Unlike::Noise)) => format!("it computes something else: {cost}"),
        (_, Some(_)) => format!("it computes something else: {scheme} quantisation does not explain the error"),
        _ if row.passes() => format!("{cost}, with no bias or pattern of its own"),
        _ => format!("a pass would prove nothing: {scheme} quantisation alone can change these results completely"),
    };
    Ok(OutputJudgement {
        elements: run.actual.count(),
        resolution: best.resolution,
        findings: named.or_else(|| finding_of(best.fault.as_ref()?)).into_iter().collect(),
        ..OutputJudgement::plain(&run.formula.outputs[0].name, row, reason)
    })
}

fn finding_of(fault: &Unlike) -> Option<Finding> {
    Some(match *fault {
        Unlike::Element(ref place, Sample { actual, truth, .. }) => Finding::new(
            Kind::Region,
            format!("at {place:?} it gives {}, but the truth is {}", Short(actual, 4), Short(truth, 4)),
        ),
        Unlike::Scale(factor) => {
            Finding::new(Kind::Scale, format!("its results are {} times the truth", Short(factor, 3)))
        }
        Unlike::Line { axis, index, ratio } => Finding::new(
            Kind::Region,
            format!("at index {index} of axis {axis} the error is {} times that cost", Short(ratio, 2)),
        ),
        Unlike::Noise => return None,
    })
}
