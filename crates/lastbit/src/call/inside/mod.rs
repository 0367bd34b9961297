//! The evidence from a kernel whose steps can be seen: one in Triton that is emulated, or one in PyTorch. It is added to
//! the verdict that any kernel gets. `docs/triton.md` gives the method.

mod configurations;
mod exact;
mod faults;
mod lines;

use lastbit_core::verdict::{Fact, Finding, Judgement, Kind, OutputJudgement, Problem, decide_by};
use lastbit_core::{Result, Tensor, bail, ensure};
use serde::{Deserialize, Serialize};

pub use faults::{Fault, add_fault};

/// A line of the kernel's source, as "path:number".
pub type Line = String;

/// A change to the source of a Triton function: for each line, its text before and after.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Edit(pub Vec<(Line, String, String)>);

/// How a run differs from the user's.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Variant {
    /// Only these lines round, and the others compute in float64. None for all.
    pub rounding_at: Option<Vec<Line>>,
    pub edit: Option<Edit>,
    /// Reads of unwritten memory give zero, except for this number, as text, on this line.
    pub fill: Option<(Option<Line>, String)>,
    /// A launch is stopped after so much work, since an edit may make a loop endless.
    pub most_work: Option<u64>,
    /// Which of its configurations each autotuner takes.
    pub configuration: usize,
}

pub struct Seen {
    /// In float64 where some lines are exact.
    pub outputs: Vec<Tensor>,
    /// Then also the first outputs as the kernel computes them, where it gives them.
    pub rounded: Vec<Option<Tensor>>,
    /// Why some rounding may have stayed in the exact outputs.
    pub doubt: Option<String>,
    /// In the order in which they first ran.
    pub rounding_lines: Vec<Line>,
    /// Where a sum or product of integers wrapped around.
    pub overflows: Vec<Line>,
    /// Where rounding made a finite float infinite. Only PyTorch's operators in an exact run are watched for that.
    pub out_of_range: Vec<Line>,
    /// Roughly the element operations of its launches, with those that compiling them is worth.
    pub work: u64,
    pub faults: Vec<Fault>,
    /// Those that the autotuners took, in words.
    pub configurations: String,
}

/// What the edits should try to mend.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum Trouble {
    /// With the numbers that the reference uses.
    Mathematics {
        constants: Vec<f64>,
        overflows: Vec<Line>,
    },
    Digits {
        lines: Vec<Line>,
    },
    Bounds {
        line: Line,
    },
}

pub trait Inspector: Send + Sync {
    /// Fails if the kernel raises, or hides its steps from an exact run.
    fn run(&self, inputs: &[Tensor], variant: &Variant) -> Result<Seen>;

    /// The likeliest first.
    fn edits(&self, trouble: &Trouble) -> Result<Vec<Edit>>;
}

/// What the first run showed of a kernel's inside.
#[derive(Clone, Default)]
pub struct Inside {
    /// The GPU that its Triton launches were emulated for.
    pub emulated: Option<String>,
    pub faults: Vec<Fault>,
    pub inspector: Option<std::sync::Arc<dyn Inspector>>,
    /// Whether to search for the line at fault, which takes many runs.
    pub names_lines: bool,
    /// The most that one of its autotuners has.
    pub configurations: usize,
}

/// A kernel that can be run in other ways, beside the problem that it is judged on.
pub struct Inspected<'i, 'p> {
    pub problem: &'i mut Problem<'p>,
    pub inside: &'i Inside,
    pub inspector: &'i dyn Inspector,
    pub left_out: &'i [usize],
    /// For each input, whether the reference has made it or the user holds it.
    pub constants: &'i [bool],
    /// Those of its first run that are judged.
    pub outputs: &'i [Tensor],
}

type Rejudge<'r> = &'r mut dyn FnMut(&mut Problem) -> Judgement;

/// In the dtypes that a problem expects.
fn fitted(outputs: &[Tensor], problem: &Problem) -> Vec<Tensor> {
    let Ok(formula) = problem.formula() else { return outputs.to_vec() };
    outputs.iter().zip(formula.outputs()).map(|(output, expected)| output.cast(expected.dtype)).collect()
}

impl Inspected<'_, '_> {
    /// Fails for a fault of memory too.
    fn run_on(&self, inputs: &[Tensor], variant: &Variant) -> Result<Seen> {
        let seen = self.inspector.run(inputs, variant)?;
        if let Some(fault) = seen.faults.iter().find(|fault| fault.is_certain()) {
            bail!("{}", fault.message);
        }
        let (outputs, rounded) =
            (super::without(&seen.outputs, self.left_out), super::without(&seen.rounded, self.left_out));
        Ok(Seen { outputs, rounded, ..seen })
    }

    fn run(&self, variant: &Variant) -> Result<Seen> {
        self.run_on(&self.problem.inputs, variant)
    }

    /// Gives a variant the whole method. `outputs` are those of its run on the problem's inputs.
    fn judge_variant(&self, mut problem: Problem, variant: &Variant, outputs: &[Tensor]) -> Judgement {
        let (outputs, given) = (fitted(outputs, &problem), problem.without_reference());
        let mut rerun = |inputs: &[Tensor]| {
            let is_wider = inputs.iter().zip(&given.inputs).any(|(own, given)| own.dtype() != given.dtype());
            ensure!(!is_wider || variant.rounding_at.is_none(), "it is exact already");
            let outputs = self.run_on(inputs, variant)?.outputs;
            Ok(if is_wider { outputs } else { fitted(&outputs, &given) })
        };
        problem.judge(&outputs, Some(&mut rerun))
    }

    /// `rejudge` judges the kernel's own outputs again.
    pub fn add_evidence(&mut self, judgement: &mut Judgement, rejudge: Rejudge) {
        if !self.follow_faults(judgement) {
            self.add_exact_run(judgement, rejudge);
            self.try_configurations(judgement);
        }
    }
}

/// As "file.py:42". None for what autograd runs, which has no line.
fn source_of(line: &str) -> Option<String> {
    line.rsplit(['/', '\\']).next().filter(|source| !source.ends_with(":0")).map(Into::into)
}

fn finding(kind: Kind, line: &str, evidence: impl Into<String>, edit: Option<&Edit>) -> Finding {
    let diff = |(_, before, after): &(Line, String, String)| format!("- {}\n+ {}", before.trim(), after.trim());
    let fix = edit.map(|edit| edit.0.iter().map(diff).collect::<Vec<_>>().join("\n"));
    Finding { kind, evidence: evidence.into(), source: source_of(line), fix }
}

/// Gives an output the row of the table that a new fact leads to.
fn decide_again(output: &mut OutputJudgement, fact: Fact, reason: impl Into<String>) {
    let row = decide_by(fact);
    (output.row, output.verdict, output.reason, output.resolution) = (row, row.verdict(), reason.into(), 0.0);
    output.cause = None;
}

fn worst_output(judgement: &mut Judgement) -> Option<&mut OutputJudgement> {
    let name = judgement.worst()?.name.clone();
    judgement.outputs.iter_mut().find(|output| output.name == name)
}

/// Whether two tensors have the same values, with NaN in the same places.
fn is_same(a: &Tensor, b: &Tensor) -> bool {
    use lastbit_core::compare::{Limits, compare};
    compare(a, b, Limits::EXACT)
        .is_ok_and(|own| own.max_abs_diff == 0.0 && own.nan_mismatches + own.infinity_mismatches == 0)
}
