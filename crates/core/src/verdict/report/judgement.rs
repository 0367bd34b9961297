//! The result of a case, and of each of its outputs.

use crate::numbers::Short;
use crate::verdict::decide::{Row, Verdict, decide, decide_by};
use crate::verdict::diagnose::{Finding, Kind};
use crate::verdict::facts::Fact;
use crate::verdict::report::picture::Picture;
use crate::{Error, Tensor};

named_enum! {
    /// Why an output is undecided, where its row says too little.
    Cause {
        ReferenceOverflows "reference_overflows",
        FlippedCodes "flipped_codes",
        FewRandomDraws "few_random_draws",
        RandomValues "random_values",
    }
}

/// The elements that broke a budget.
#[derive(Debug, Clone, PartialEq)]
pub struct Excess {
    /// Which budget, and on which run.
    pub budget: String,
    pub count: usize,
    /// Their bounding box, such as `[0, 3583, :, :]`; empty where they are too many to keep.
    pub place: String,
    pub worst_index: Vec<usize>,
    pub worst_actual: f64,
    pub worst_truth: f64,
    /// The largest error that the budget allows the worst element.
    pub worst_allowed: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct OutputJudgement {
    pub name: String,
    pub verdict: Verdict,
    /// The row of the decision table that gave the verdict.
    pub row: Row,
    pub cause: Option<Cause>,
    /// Why, in a clause.
    pub reason: String,
    pub elements: usize,
    /// Against the truth, over the elements that are finite on both sides. NaN if all are wrong and none is.
    pub rms_error: f64,
    /// The share of elements that rounding alone can move as far as they are large.
    pub unjudged: f64,
    /// Of a pass: the smallest factor on the whole output, less 1, that would have failed.
    pub resolution: f64,
    /// Zeros, or an unchanged input, would pass too.
    pub weak: bool,
    pub excess: Option<Excess>,
    /// What running it in a wider dtype showed, or why it was not run so.
    pub wider: Option<Result<String, String>>,
    pub findings: Vec<Finding>,
    pub picture: Option<Picture>,
    /// Those of the run that showed a bug, if that was not the user's.
    pub other_inputs: Option<OtherInputs>,
    /// It fails, by no more than two further roundings of a 16-bit result could cost.
    pub is_off_by_few_ulps: bool,
}

#[derive(Debug, Clone)]
pub struct OtherInputs(pub Vec<Tensor>);

impl PartialEq for OtherInputs {
    fn eq(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(|(own, other)| own.is_same_view(other))
    }
}

impl OutputJudgement {
    pub(crate) fn plain(name: &str, row: Row, reason: impl Into<String>) -> Self {
        let (name, reason) = (name.into(), reason.into());
        Self {
            name,
            verdict: row.verdict(),
            row,
            cause: None,
            unjudged: 0.0,
            reason,
            elements: 0,
            rms_error: 0.0,
            resolution: 0.0,
            weak: false,
            excess: None,
            wider: None,
            findings: Vec::new(),
            picture: None,
            other_inputs: None,
            is_off_by_few_ulps: false,
        }
    }

    pub(crate) fn undecided(name: &str, reason: impl Into<String>) -> Self {
        Self::plain(name, decide_by(Fact::NoTruth), reason)
    }

    /// For an output that could not be measured.
    pub(crate) fn failed(name: &str, cause: &Error) -> Self {
        let row = if matches!(cause, Error::Limit(_)) { decide(&[]) } else { decide_by(Fact::NoTruth) };
        Self::plain(name, row, cause.to_string())
    }

    pub(crate) fn is_named(&self) -> bool {
        self.findings.iter().any(|finding| finding.kind == Kind::Edit)
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Judgement {
    pub outputs: Vec<OutputJudgement>,
    /// The steps of the method that ran.
    pub steps: Vec<&'static str>,
    /// Those that were left out, in whole or in part, each with its reason.
    pub skipped: Vec<String>,
    /// What a pass says nothing of, each with its reason.
    pub not_judged: Vec<String>,
}

impl Judgement {
    pub fn undecided(reason: impl Into<String>) -> Self {
        Self { outputs: vec![OutputJudgement::undecided("output", reason)], ..Self::default() }
    }

    /// For a case that reached a limit of time or memory before any output was measured.
    pub fn stopped(limit: &Error) -> Self {
        Self { outputs: vec![OutputJudgement::failed("output", limit)], ..Self::default() }
    }

    /// Whether the outputs have the wrong number, shape or dtype, so that their values were not looked at.
    pub fn is_malformed(&self) -> bool {
        self.outputs.iter().any(|output| output.row == Row::Malformed)
    }

    /// The first output with the worst verdict, or the one of those whose bug has a name.
    pub fn worst(&self) -> Option<&OutputJudgement> {
        self.outputs.iter().rev().max_by_key(|output| (output.verdict, output.is_named()))
    }

    /// Of a pass: the smallest relative error of a whole output that it rules out.
    pub fn resolution(&self) -> Option<f64> {
        (self.verdict() <= Verdict::Rounded)
            .then(|| self.outputs.iter().map(|output| output.resolution).fold(0.0, f64::max))
    }

    /// A pass leads with its resolution.
    pub fn reason(&self) -> String {
        let Some(worst) = self.worst() else { return "there is no output to judge".into() };
        match self.resolution() {
            Some(share @ 1e-4..) => format!("right to within {}%; {}", Short(100.0 * share, 2), worst.reason),
            Some(share) if share > 0.0 => {
                format!("right to within a relative error of {}; {}", Short(share, 1), worst.reason)
            }
            _ => worst.reason.clone(),
        }
    }

    pub fn verdict(&self) -> Verdict {
        self.worst().map_or(Verdict::Undecided, |output| output.verdict)
    }

    pub fn weak(&self) -> bool {
        self.outputs.iter().all(|output| output.weak)
    }

    /// The share of all outputs' elements that could not be judged.
    pub fn unjudged(&self) -> f64 {
        let elements: usize = self.outputs.iter().map(|output| output.elements).sum();
        self.outputs.iter().map(|output| output.unjudged * output.elements as f64).sum::<f64>() / elements.max(1) as f64
    }
}
