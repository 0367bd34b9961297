//! The lines of `results.jsonl`. Users store these, so they are types of their own: a field may be
//! added, with a default, but any other change needs a new schema number and a migration.

use indexmap::IndexMap;
use lastbit_core::compare::rule::Outcome;
use lastbit_core::numbers::Short;
use lastbit_core::verdict::{self, Basis, Judgement, Kind, OutputJudgement};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const SCHEMA: u32 = 1;

/// The kinds of finding that `call` adds to those of the core.
pub const CHANGES_INPUT: &str = "changes_input";
pub const STRIDES: &str = "strides";

/// A number, or "NaN", "inf" or "-inf", which JSON has no numbers for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(into = "Spelling", try_from = "Spelling")]
#[schemars(with = "Spelling")]
pub struct Real(pub f64);

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
enum Spelling {
    Number(f64),
    Text(String),
}

impl From<Real> for Spelling {
    fn from(Real(value): Real) -> Self {
        if value.is_finite() { Self::Number(value) } else { Self::Text(value.to_string()) }
    }
}

impl TryFrom<Spelling> for Real {
    type Error = std::num::ParseFloatError;

    fn try_from(spelling: Spelling) -> Result<Self, Self::Error> {
        match spelling {
            Spelling::Number(value) => Ok(Self(value)),
            Spelling::Text(text) => text.parse().map(Self),
        }
    }
}

/// One case under one draw.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Record {
    pub schema: u32,
    /// Unique in a run.
    pub id: String,
    pub source: String,
    /// The case's line, from 1.
    pub case_idx: usize,
    pub draw: String,
    pub seed: u64,
    /// Of the first tensor.
    pub shape: Vec<usize>,
    pub dtype: String,
    /// Zeros, or an unchanged input, would pass too.
    pub weak: bool,
    pub impls: IndexMap<String, Outcomes>,
    /// Each later implementation against each earlier one, as `later_vs_earlier`.
    pub pairs: IndexMap<String, Pair>,
    /// The call, in words.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub call: String,
    /// Why the line is no valid case, with its file and number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub invalid: Option<String>,
    /// The arguments of a command that runs this case alone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reproduce: Vec<String>,
    /// The call of the smallest case that fails in the same way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shrunk: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit: Option<Audit>,
    /// From `locate` and `watch`: where in a model the call lies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<Module>,
    #[serde(default)]
    pub run: Run,
}

/// One call of a module, or of an operator in it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Module {
    /// As in `named_modules()`; empty for the model itself.
    pub path: String,
    pub class: String,
    /// The path of its partner in the original.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub original: Option<String>,
    /// The ATen operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub op: Option<String>,
    /// `forward`, `backward` or `optimizer`.
    pub phase: String,
    /// When the call began and ended, on a clock that counts calls.
    pub start: usize,
    pub end: usize,
    /// How many judged calls lie around it.
    pub depth: usize,
    /// How far its input is from the original's, as a share of the norm.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inherited: Option<Real>,
    /// How far its outputs are from the original's on the same inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own: Option<Real>,
    /// Sentences about the whole model.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

pub type Versions = IndexMap<String, String>;

/// How a record came about.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Run {
    /// Of lastbit and of the frameworks.
    pub versions: Versions,
    pub threads: usize,
    pub flags: Vec<String>,
    /// How many records the run set out to make; 0 if that is not known.
    pub planned: usize,
    pub strict: bool,
    /// The rule that decides the exit status, if one was named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// A digest of the case files, implementations and settings, which `--resume` checks.
    pub fingerprint: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Done,
    Error,
    Crashed,
    Timeout,
    Skipped,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Sound,
    Rounded,
    Undecided,
    Lossy,
    Wrong,
}

/// What became of one implementation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Outcomes {
    pub status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// `formula`, or `sampled` from the reference's own runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub basis: Option<String>,
    /// For a sampled basis: what stood in the way of a formula.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
    /// It is `undecided` because the case has no independent reference: it only matches its own float64 run.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_reference: bool,
    pub reason: String,
    pub findings: Vec<Finding>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub weak: bool,
    /// The steps of the method that ran.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<String>,
    /// The steps that were left out, in whole or in part, each with its reason.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<String>,
    /// What a user may expect to be judged and was not, such as a gradient or a buffer, each with its reason.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub not_judged: Vec<String>,
    /// Of a pass: the smallest relative error of a whole output that it rules out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resolution: Option<f64>,
    /// The row of the decision table that gave the verdict.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub row: Option<String>,
    /// Why it is undecided, where the row says too little: a key in the table of next steps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// What else a reader should know, in sentences.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The share of elements that rounding alone can move as far as they are large, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unjudged: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub outputs: Vec<Output>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// The GPU that its Triton launches were emulated for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub emulated: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<RuleResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<Explanation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hunt: Option<Hunt>,
}

/// A search for a call that breaks the implementation. If it found one, the verdict is on that call.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Hunt {
    /// How many calls of each kind got a verdict that counts.
    pub tried: IndexMap<String, usize>,
    /// What makes it fail.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trigger: Option<String>,
    /// The smallest failing call, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<String>,
    /// The calls that it refused by raising.
    pub limits: Vec<String>,
    /// What was left alone or not counted, and why.
    pub notes: Vec<String>,
    /// All of that, in sentences.
    pub summary: Vec<String>,
    /// Python source that makes the failing call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test: Option<String>,
    /// Each distinct fault, the worst first. The fields above are that one's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<Fault>,
}

/// One way in which a hunt made the implementation fail.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Fault {
    pub status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    pub reason: String,
    pub trigger: String,
    /// The smallest failing call, in words.
    pub call: String,
    /// Python source that makes that call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub kind: String,
    #[serde(default)]
    pub output: String,
    #[serde(default)]
    pub evidence: String,
    /// The line that it is about, as "file.py:42".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// A change to the kernel that was tried and passes, as the lines of a diff.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Output {
    pub name: String,
    pub verdict: Verdict,
    pub elements: usize,
    /// Against the truth.
    pub rms_error: Real,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excess: Option<Excess>,
    /// What a run in a wider dtype showed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wider: Option<String>,
    /// Why there was no such run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wider_refused: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub picture: Option<Picture>,
}

/// The elements that broke a budget.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Excess {
    pub budget: String,
    pub count: usize,
    /// Their bounding box; empty where it is not known.
    pub place: String,
    pub worst_index: Vec<usize>,
    pub worst_actual: Real,
    pub worst_truth: Real,
    pub worst_allowed: Real,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Picture {
    /// Sampled elements with an error of at most 1/2, 1, 2, 4, ... ulps; the last bin has the rest.
    pub ulp_histogram: Vec<usize>,
    /// A size of true value, the worst error at that size, and the error allowed there.
    pub bands: Vec<[f64; 3]>,
    /// The output, coarsened to rows: a digit per cell, 5 and up where the budget is broken.
    pub map: Vec<String>,
    /// The map's rows cover the axes before this one.
    pub map_split: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RuleResult {
    pub name: String,
    /// The implementation that was the golden side, or `the truth`.
    pub against: String,
    pub passed: bool,
    pub failures: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Pair {
    pub passed: bool,
    pub max_abs_diff: Real,
    pub mean_abs_diff: Real,
    pub matched_ratio: f64,
    #[serde(rename = "MERE")]
    pub mere: Real,
    pub allclose: bool,
    pub finite_count: usize,
    pub total_elements: usize,
    pub bit_equal_ratio: f64,
    pub max_rel_diff: Real,
    pub max_ulp_diff: Real,
    pub rmse: Real,
    pub cosine: Real,
    pub nan_mismatches: usize,
    pub inf_mismatches: usize,
    pub worst_index: Option<Vec<usize>>,
    pub worst_actual: Option<Real>,
    pub worst_expected: Option<Real>,
    pub rule: String,
    /// The rule's gates that failed.
    pub failures: Vec<String>,
    /// With several outputs, the one that these figures are of: the first to fail, or the least alike.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    /// Remarks, such as that the two tensors are transposed twins.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

/// The rounding plan that was found for an implementation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Explanation {
    /// The share of equal bits, on elements that the search never saw.
    pub matched: f64,
    pub summary: String,
    pub steps: Vec<String>,
    /// Other plans that the data cannot tell from this one.
    pub ambiguities: Vec<String>,
    /// How many of its elements have the first implementation's bits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub equal_bits: Option<EqualBits>,
    /// Where it differs from the first implementation's plan.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub differences: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EqualBits {
    pub forward: Count,
    pub gradient: Count,
    /// False where all that can differ is the sign of zeros.
    pub values_differ: bool,
    /// The other side is a formula of several PyTorch operators, so PyTorch's own operator may have other bits.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub composed: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Count {
    pub equal: usize,
    pub elements: usize,
}

impl std::ops::AddAssign for Count {
    fn add_assign(&mut self, other: Self) {
        self.equal += other.equal;
        self.elements += other.elements;
    }
}

impl EqualBits {
    pub fn elements(&self) -> usize {
        self.forward.elements + self.gradient.elements
    }
}

/// Whether a case is fair under a rule, over many seeds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Audit {
    /// `fair`, `lottery`, `impossible` or `weak`.
    pub conclusion: String,
    pub rule: String,
    pub seeds: usize,
    pub golden: String,
    /// On how many seeds each implementation fails the rule.
    pub failures: IndexMap<String, usize>,
    /// On how many the correctly rounded truth fails it, and zeros pass it.
    pub truth_failures: usize,
    pub zeros_passes: usize,
    /// The answer, in sentences.
    pub answer: Vec<String>,
}

impl Pair {
    pub fn new(rule: &str, Outcome { metrics, failures }: Outcome) -> Self {
        Self {
            passed: failures.is_empty(),
            max_abs_diff: Real(metrics.max_abs_diff),
            mean_abs_diff: Real(metrics.mean_abs_diff),
            matched_ratio: metrics.matched_ratio(),
            mere: Real(metrics.mere),
            allclose: metrics.allclose(),
            finite_count: metrics.finite_count,
            total_elements: metrics.total_elements,
            bit_equal_ratio: metrics.bit_equal_ratio(),
            max_rel_diff: Real(metrics.max_rel_diff),
            max_ulp_diff: Real(metrics.max_ulp_diff),
            rmse: Real(metrics.rmse),
            cosine: Real(metrics.cosine),
            nan_mismatches: metrics.nan_mismatches,
            inf_mismatches: metrics.infinity_mismatches,
            worst_actual: metrics.worst.as_ref().map(|worst| Real(worst.actual)),
            worst_expected: metrics.worst.as_ref().map(|worst| Real(worst.expected)),
            worst_index: metrics.worst.map(|worst| worst.index),
            rule: rule.into(),
            failures,
            output: None,
            note: None,
        }
    }
}

impl From<verdict::Verdict> for Verdict {
    fn from(verdict: verdict::Verdict) -> Self {
        match verdict {
            verdict::Verdict::Sound => Self::Sound,
            verdict::Verdict::Rounded => Self::Rounded,
            verdict::Verdict::Undecided => Self::Undecided,
            verdict::Verdict::Lossy => Self::Lossy,
            verdict::Verdict::Wrong => Self::Wrong,
        }
    }
}

impl From<&verdict::Picture> for Picture {
    fn from(picture: &verdict::Picture) -> Self {
        let rounded = |value: f64| Short(value, 3).to_string().parse().unwrap_or(value);
        // Each digit is a factor of four; 5 begins just above the budget.
        let digit = |overrun: &f64| char::from(b'0' + (4.0 + (overrun.log2() / 2.0).ceil()).clamp(0.0, 9.0) as u8);
        Self {
            ulp_histogram: picture.ulp_histogram.clone(),
            bands: picture.bands.iter().map(|band| band.map(rounded)).collect(),
            map: picture.map.iter().map(|row| row.iter().map(digit).collect()).collect(),
            map_split: picture.map_split,
        }
    }
}

impl From<&OutputJudgement> for Output {
    fn from(output: &OutputJudgement) -> Self {
        let excess = output.excess.clone().map(|excess| Excess {
            budget: excess.budget,
            count: excess.count,
            place: excess.place,
            worst_index: excess.worst_index,
            worst_actual: Real(excess.worst_actual),
            worst_truth: Real(excess.worst_truth),
            worst_allowed: Real(excess.worst_allowed),
        });
        Self {
            name: output.name.clone(),
            verdict: output.verdict.into(),
            elements: output.elements,
            rms_error: Real(output.rms_error),
            excess,
            wider: output.wider.clone().and_then(Result::ok),
            wider_refused: output.wider.clone().and_then(Result::err),
            picture: output.picture.as_ref().map(Picture::from),
        }
    }
}

impl Outcomes {
    pub fn new(judgement: &Judgement, basis: &Basis) -> Self {
        let mut by_verdict: Vec<&OutputJudgement> = judgement.outputs.iter().collect();
        by_verdict.sort_by_key(|output| std::cmp::Reverse(output.verdict));
        let findings = by_verdict.into_iter().flat_map(|output| {
            output.findings.iter().map(|f| Finding {
                kind: f.kind.name().into(),
                output: output.name.clone(),
                evidence: f.evidence.clone(),
                source: f.source.clone(),
                fix: f.fix.clone(),
            })
        });
        let (basis, obstacle) = match basis {
            Basis::Formula(_) => ("formula", None),
            Basis::Sampled(obstacle) => ("sampled", Some(obstacle.clone())),
        };
        Self {
            verdict: Some(judgement.verdict().into()),
            basis: Some(basis.into()),
            obstacle,
            reason: judgement.reason(),
            findings: findings.collect(),
            weak: judgement.weak(),
            steps: judgement.steps.iter().map(|step| step.to_string()).collect(),
            skipped: judgement.skipped.clone(),
            not_judged: judgement.not_judged.clone(),
            resolution: judgement.resolution(),
            row: judgement.worst().map(|output| output.row.name().into()),
            cause: judgement.worst().and_then(|output| output.cause).map(|cause| cause.name().into()),
            unjudged: Some(judgement.unjudged()).filter(|share| *share > 0.0),
            outputs: judgement.outputs.iter().map(Output::from).collect(),
            ..Self::default()
        }
    }

    /// For a judgement that ended before the reference gave any truth.
    pub fn unmeasured(judgement: &Judgement) -> Self {
        Self { basis: None, obstacle: None, ..Self::new(judgement, &Basis::Sampled(String::new())) }
    }

    pub fn without_verdict(status: Status, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into(), ..Self::default() }
    }

    /// The verdict, or the status where there is none.
    pub fn label(&self) -> &'static str {
        match (self.status, self.verdict) {
            (Status::Done, Some(Verdict::Sound)) => "sound",
            (Status::Done, Some(Verdict::Rounded)) => "rounded",
            (Status::Done, Some(Verdict::Lossy)) => "lossy",
            (Status::Done, Some(Verdict::Wrong)) => "wrong",
            (Status::Done, _) => "undecided",
            (Status::Error, _) => "error",
            (Status::Crashed, _) => "crashed",
            (Status::Timeout, _) => "timeout",
            (Status::Skipped, _) => "skipped",
        }
    }

    /// Unlike an error or an undecided result, these verdicts blame the implementation.
    pub fn is_at_fault(&self) -> bool {
        self.status == Status::Done && matches!(self.verdict, Some(Verdict::Lossy | Verdict::Wrong))
    }

    /// The pass rule. `strict` also fails `rounded`, and a kernel that changes an input.
    pub fn passes(&self, strict: bool) -> bool {
        let changes_input = self.findings.iter().any(|finding| finding.kind == CHANGES_INPUT);
        (self.label() == "sound" && !(strict && changes_input)) || (self.label() == "rounded" && !strict)
    }

    /// The first output with the worst verdict, or the one of those whose bug has a name.
    pub fn worst(&self) -> Option<&Output> {
        let is_named = |name: &str| {
            self.findings.iter().any(|finding| finding.kind == Kind::Edit.name() && finding.output == name)
        };
        self.outputs.iter().rev().max_by_key(|output| (output.verdict, is_named(&output.name)))
    }
}

impl Record {
    /// Whether an implementation fails the run: by the rule if one was named, else by its verdict.
    pub fn fails(&self, outcomes: &Outcomes) -> bool {
        match (outcomes.status, &self.run.rule) {
            (Status::Skipped, _) => false,
            (Status::Done, Some(_)) => {
                outcomes.rule.as_ref().map_or(outcomes.label() == "undecided", |rule| !rule.passed)
            }
            _ => !outcomes.passes(self.run.strict),
        }
    }

    /// Whether it carries an audit or a plan, which someone asked for.
    pub fn has_answer(&self) -> bool {
        self.audit.is_some() || self.impls.values().any(|outcomes| outcomes.plan.is_some())
    }

    /// Whether some implementation fails whatever the rule and the strictness.
    pub fn has_fault(&self) -> bool {
        self.impls.values().any(|own| own.status != Status::Skipped && !own.passes(false) && !own.no_reference)
    }

    pub fn needs_a_look(&self) -> bool {
        let unremarkable = |o: &Outcomes| {
            o.label() == "sound"
                && o.findings.is_empty()
                && o.hunt.as_ref().is_none_or(|hunt| hunt.limits.is_empty() && hunt.notes.is_empty())
                && o.rule.as_ref().is_none_or(|rule| rule.passed)
        };
        self.invalid.is_some() || !self.impls.values().all(unremarkable) || self.pairs.values().any(|pair| !pair.passed)
    }
}
