//! The order of the steps, and the verdict that their results add up to.

use std::rc::Rc;

use super::bench::{Bench, Measure, Recipe, Trial, unchanged};
use super::score::{Allowance, Sample, score, z_limit};
use super::symptom::{Nudged, Symptom};
use super::variations::{Variation, probes};
use super::{
    Excess, Finding, Judgement, Kind, OutputJudgement, Verdict, conservation, patterns, picture, quick_budget,
};
use crate::arithmetic::Model;
use crate::compare::{Limits, compare};
use crate::tensor::coordinates;
use crate::{Format, Result, ensure};

/// A sound case is run a second time, to see whether its bits repeat, only up to this many bytes.
pub(super) const ALWAYS_REPEATED: usize = 16 << 20;

/// Element operations that one output's probes may cost, though two always run.
const PROBE_WORK: usize = 1 << 27;

pub(super) fn judge(bench: Bench) -> Judgement {
    let (formula, base) = (bench.formula, &bench.base);
    let scores = quick_budget(formula, &base.operands, bench.storage).map(|budget| {
        let outputs = formula.outputs.iter().zip(&base.outputs);
        outputs
            .map(|(expected, y)| score(&budget, expected.node, y, Allowance::of(y), unchanged(&base.inputs, y)))
            .collect::<Vec<_>>()
    });
    let scores = match scores {
        Ok(scores) => scores,
        Err(cause) => return Judgement::undecided(cause.0),
    };
    let mut outputs = Vec::new();
    for (output, (expected, score)) in formula.outputs.iter().zip(scores).enumerate() {
        let sound = OutputJudgement::sound(&expected.name);
        let report =
            OutputJudgement { elements: score.count, rms_error: score.rms_error(), weak: score.weak(), ..sound };
        let mut inquiry = Inquiry { bench: &bench, output, report };
        if score.outside > 0
            && let Err(cause) = inquiry.run()
        {
            inquiry.conclude(Verdict::Undecided, cause.0);
        }
        if score.unbounded > 0 && inquiry.report.verdict <= Verdict::Rounded {
            let (unbounded, count) = (score.unbounded, score.count);
            inquiry.report.reason += &format!(
                "; but {unbounded} of {count} elements could not be judged, since rounding alone can give them any value"
            );
        }
        outputs.push(inquiry.report);
    }
    if bench.bytes() <= ALWAYS_REPEATED || outputs.iter().any(|output| output.verdict != Verdict::Sound) {
        report_nondeterminism(&bench, &mut outputs);
    }
    Judgement { outputs, steps: bench.steps.take(), malformed: false }
}

fn report_nondeterminism(bench: &Bench, outputs: &mut [OutputJudgement]) {
    let Ok(again) = bench.rerun(Recipe::default()) else { return };
    bench.note_step("repeat");
    for ((first, second), report) in bench.base.outputs.iter().zip(&again.outputs).zip(outputs) {
        let differing = compare(second, first, Limits::EXACT).map_or(0, |m| m.total_elements - m.bit_equal_count);
        if differing > 0 {
            let evidence = format!("{differing} of {} elements differ between two identical runs", first.count());
            report.findings.push(Finding::new(Kind::Nondeterministic, evidence));
        }
    }
}

/// The run in a wider dtype, against the tight budget.
struct Wider {
    trial: Rc<Trial>,
    measure: Measure,
    /// Its output still holds only values of the storage format.
    pinned: bool,
}

/// The examination of one output that failed the quick, tight budget.
struct Inquiry<'a, 'b> {
    bench: &'a Bench<'b>,
    output: usize,
    report: OutputJudgement,
}

impl<'a> Inquiry<'a, '_> {
    fn conclude(&mut self, verdict: Verdict, reason: impl Into<String>) {
        (self.report.verdict, self.report.reason) = (verdict, reason.into());
    }

    fn shape(&self) -> &'a [usize] {
        self.bench.formula.output_shape(self.output)
    }

    fn is_gradient(&self) -> bool {
        self.bench.formula.outputs[self.output].gradient.is_some()
    }

    fn tight(&self) -> Model {
        Model::tight(self.bench.storage)
    }

    fn loose(&self) -> Model {
        Model::loose(self.bench.storage)
    }

    fn backward(&self) -> Model {
        Model { perturbs_inputs: true, ..self.loose() }
    }

    fn show(&mut self, measure: &Measure, budget: impl Into<String>) {
        let (score, shape) = (&measure.score, self.shape());
        self.report.picture = Some(picture::picture(measure, shape));
        self.report.excess = measure.offenders.first().map(|worst| Excess {
            budget: budget.into(),
            count: score.outside,
            place: if score.offenders.len() < score.outside {
                String::new()
            } else {
                patterns::place(&score.offenders, shape)
            },
            worst_index: coordinates(worst.index, shape),
            worst_actual: worst.actual,
            worst_truth: worst.truth,
            worst_allowed: measure.allowance.half_ulp(worst.actual, worst.truth)
                + z_limit(score.count) * worst.deviation,
        });
    }

    fn run(&mut self) -> Result<()> {
        let (bench, base) = (self.bench, &*self.bench.base);
        let tight = bench.leniently(base, self.output, self.tight())?;
        self.report.weak = tight.score.weak();
        if tight.holds() {
            return Ok(());
        }
        // Little can hide under float32 additions, and a large case would pay dearly for the other steps.
        if bench.storage >= Format::Float32
            && bench.schedule(self.output).work > PROBE_WORK / 2
            && let Some(chain) = Symptom::new(bench, base, self.output, &tight)?.long_chain()
        {
            self.show(&tight, format!("the budget for {} intermediates", self.tight().wide));
            self.conclude_rounded(chain);
            return Ok(());
        }
        let mut loose = bench.leniently(base, self.output, self.loose())?;
        self.report.weak = loose.score.weak();
        // In another order, a product's steps may pass through the subnormals where the formula's do not.
        let (output, subnormal) = (&base.outputs[self.output], bench.storage.smallest_normal());
        if !loose.holds() && loose.offenders.iter().all(|sample| sample.error().abs() < subnormal) {
            let floor = bench.tail_error(output).min(subnormal / 4.0).powi(2);
            let floored =
                bench.leniently_with(base, self.output, self.loose(), Allowance { floor, ..Allowance::of(output) })?;
            loose = if floored.holds() { floored } else { loose };
        }
        let wider = self.run_wider()?;
        if !loose.holds() {
            let symptom = Symptom::new(bench, base, self.output, &loose)?;
            let nudged = symptom.nudged();
            if !self.is_another_right_form(&loose, &symptom, nudged)? {
                return self.outside_loose_budget(&loose, &symptom, nudged, wider.as_ref());
            }
        }
        self.show(&tight, format!("the budget for {} intermediates", self.tight().wide));
        self.report.picture = Some(picture::picture(&loose, self.shape()));
        let held = if loose.holds() { self.loose() } else { self.backward() };
        self.inside_loose_budget(&tight, wider.as_ref(), held)
    }

    /// The budget follows the reference's form. Another right form may overstep it: a little, here and
    /// there, or by as much as one rounding of the inputs moves the result. A bug stays in its place; but so
    /// does a rounded constant, at the few elements where the reference cancels exactly.
    fn is_another_right_form(&self, loose: &Measure, symptom: &Symptom, nudged: Option<Nudged>) -> Result<bool> {
        Ok(match nudged {
            // A few elements may well be exact in the next run.
            Some(Nudged::Changes | Nudged::Vanishes) if loose.is_mild() => true,
            _ if loose.score.max_z <= 3.0 * z_limit(loose.score.count) && symptom.is_eager() => true,
            Some(nudged) if nudged == Nudged::Changes || loose.is_rare() => {
                self.bench.leniently(&self.bench.base, self.output, self.backward())?.holds()
                    && symptom.narrow_accumulator(false, false).is_none()
            }
            _ => false,
        })
    }

    fn run_wider(&mut self) -> Result<Option<Wider>> {
        let (bench, storage) = (self.bench, self.bench.storage);
        let trial = match bench.rerun(Recipe { wider: true, ..Recipe::default() }) {
            Ok(trial) => trial,
            Err(cause) => {
                self.report.wider = Some(format!("not run wider: {cause}"));
                return Ok(None);
            }
        };
        bench.note_step("wider");
        let output = &trial.outputs[self.output];
        let pinned = !output.any(|value| !storage.holds(value));
        let format = output.dtype().format().map(|own| if pinned { own.min(storage) } else { own });
        let measure = bench.leniently_with(&trial, self.output, self.tight(), Allowance { format, floor: 0.0 })?;
        let dtype = if storage < Format::Float32 { Format::Float32 } else { Format::Float64 };
        self.report.wider = Some(if measure.holds() {
            format!("run in {dtype}, the error collapses")
        } else {
            let (outside, count, error) =
                (measure.score.outside, measure.score.count, super::Short(measure.score.rms_error(), 2));
            format!(
                "run in {dtype}, {outside} of {count} elements are still off (rms error {error}, from {})",
                super::Short(self.report.rms_error, 2)
            )
        });
        Ok(Some(Wider { trial, measure, pinned }))
    }

    /// Rounding could explain the error, but a small bug hides under it as well. `held` is the budget that it fits.
    fn inside_loose_budget(&mut self, tight: &Measure, wider: Option<&Wider>, held: Model) -> Result<()> {
        let (bench, storage) = (self.bench, self.bench.storage);
        let own = Symptom::new(bench, &bench.base, self.output, tight)?;
        // A float32 chain errs just as much when 16-bit inputs are widened.
        let collapses = storage < Format::Float32 && wider.is_some_and(|wider| wider.measure.holds());
        let mut cause = if collapses { None } else { own.long_chain() };
        // A clean wider run may have run other code, so then it is the 16-bit one that is examined.
        // Not so a gradient, which autograd may have computed in quite another form.
        let wider = wider.filter(|_| !collapses || !own.is_coarse() || self.is_gradient());
        let (trial, measure) = wider.map_or((&*bench.base, tight), |wider| (&*wider.trial, &wider.measure));
        if !measure.holds() && cause.is_none() {
            let symptom = Symptom::in_units_of(held, bench, trial, self.output, measure)?;
            cause = if collapses { None } else { symptom.unstable_form(self.tight()) };
            // The additions of another form may lean one way too, in the last wide bits of a few elements.
            let is_marginal = measure.is_rare() && measure.is_mild() && !symptom.is_coarse();
            if cause.is_none() && !is_marginal && symptom.outlasts_rounding(collapses) {
                cause = (symptom.biased_rounding(storage))
                    .or_else(|| collapses.then(|| symptom.unstable_form(self.loose()))?)
                    .or_else(|| symptom.truncation(collapses));
                if cause.is_none() && !symptom.is_shared_by_reference() {
                    let run = if wider.is_some() { ", when run wider" } else { "" };
                    self.show(measure, format!("the budget for {} intermediates{run}", self.tight().wide));
                    return self.accuse(
                        measure,
                        "its error is small, but it stays when the inputs are nudged, and no rounding explains it",
                    );
                }
            }
        }
        if self.probe()? {
            return Ok(());
        }
        let format = if storage == Format::Float32 {
            "TF32, or a less careful float32 form".into()
        } else {
            storage.to_string()
        };
        let evidence = format!(
            "{} elements are beyond the tight budget, and the error fits intermediates rounded to {format}",
            tight.score.outside
        );
        self.conclude_rounded(cause.unwrap_or(Finding::new(Kind::RoundedIntermediate, evidence)));
        Ok(())
    }

    fn conclude_rounded(&mut self, cause: Finding) {
        let storage = self.bench.storage;
        self.report.findings.push(cause);
        self.conclude(
            Verdict::Rounded,
            format!("right mathematics, with no more error than rounding each step to {storage} gives"),
        );
    }

    /// Whether a probe exposes a bug. Lost digits on inputs that nobody asked about are not held against it.
    fn probe(&mut self) -> Result<bool> {
        let bench = self.bench;
        let affordable = (PROBE_WORK / (bench.schedule(self.output).work + bench.bytes()).max(1)).clamp(2, 32);
        let formula_probes = probes(&bench.base.inputs, &bench.fixed).into_iter().filter(|_| bench.sampler.is_none());
        for probe in formula_probes.take(affordable) {
            // Tiny inputs make values nearly equal, and those round alike. A wrong epsilon errs more, and all
            // over; but so may a step of autograd's that underflows.
            let is_tiny = matches!(probe, Variation::Scaled { exponent: ..0, .. });
            if is_tiny && self.is_gradient() {
                continue;
            }
            let Ok(trial) = bench.rerun(Recipe { probe: Some(probe), ..Recipe::default() }) else { continue };
            bench.note_step("probe");
            let output = &trial.outputs[self.output];
            if output.any(|value| !value.is_finite()) {
                continue;
            }
            let allowance = Allowance { floor: bench.tail_error(output).powi(2), ..Allowance::of(output) };
            let measure = bench.leniently_with(&trial, self.output, self.loose(), allowance)?;
            if measure.holds()
                || (is_tiny && (measure.is_rare() || measure.score.max_z < 4.0 * z_limit(measure.score.count)))
                || measure.offenders.iter().any(|sample| !sample.truth.is_finite())
                || (measure.is_rare() && bench.leniently_with(&trial, self.output, self.backward(), allowance)?.holds())
            {
                continue;
            }
            let symptom = Symptom::new(bench, &trial, self.output, &measure)?;
            let is_rounding = symptom.nudged() != Some(Nudged::Persists)
                || symptom.biased_rounding(bench.storage).is_some()
                || symptom.narrow_accumulator(false, false).is_some()
                || symptom.unstable_form(self.loose()).is_some()
                || symptom.is_shared_by_reference();
            if !is_rounding {
                let inputs = probe.describe(|input| bench.formula.inputs[input].name.clone());
                self.show(&measure, format!("the rounding budget, with {inputs}"));
                self.accuse(&measure, format!("rounding hides its error on these inputs, but not with {inputs}"))?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// It fails; the question is whether digits were lost or something else was computed.
    fn outside_loose_budget(
        &mut self,
        loose: &Measure,
        symptom: &Symptom,
        nudged: Option<Nudged>,
        wider: Option<&Wider>,
    ) -> Result<()> {
        let bench = self.bench;
        let is_lost = |sample: &Sample| sample.actual.is_finite() && !sample.truth.is_finite();
        let overflows = loose.offenders.iter().any(is_lost) && bench.truth_overflows(self.output)?;
        ensure!(!overflows, "a step of the reference overflows even in float64; give it in a stable form");
        self.show(loose, "the rounding budget");
        let shrinks = |wide: &Measure| {
            wide.score.rms_error() < self.report.rms_error / 1024.0
                && wide.offenders.iter().all(|sample| sample.error().is_finite())
        };
        let collapses = match wider {
            // Where the budget is zero, as another form's need not be, only the size of the error tells.
            Some(wider) if shrinks(&wider.measure) => true,
            Some(wider) if !wider.measure.holds() && !wider.pinned => {
                bench.leniently(&wider.trial, self.output, self.loose())?.holds()
            }
            _ => wider.is_some_and(|wider| wider.measure.holds()),
        };
        let (is_noise, may_be_noise) =
            (nudged == Some(Nudged::Changes), nudged.is_none_or(|nudged| nudged == Nudged::Changes));
        let cause = (symptom.unstable_form(self.loose()))
            .or_else(|| symptom.overflow(collapses))
            .or_else(|| symptom.narrow_accumulator(may_be_noise, collapses))
            .or_else(|| symptom.narrow_intermediates(may_be_noise))
            .or_else(|| symptom.lost_small_results());
        let has_pattern = patterns::region(loose, self.shape()).is_some() && !is_noise;
        if let Some(cause) = cause.filter(|_| collapses || !has_pattern) {
            self.report.findings.push(cause);
            self.conclude(
                Verdict::Lossy,
                "right mathematics, but more digits are lost than rounding each step would cost",
            );
            return Ok(());
        }
        // An unstable form is unstable in every format; a bug in one dtype's code leaves the wider run clean.
        let wider_model = Model::tight(if bench.storage < Format::Float32 { Format::Float32 } else { Format::Float64 });
        let unstable_when_wider = match wider.filter(|_| collapses && bench.sampler.is_none()) {
            Some(wider) => !wider.pinned && !bench.leniently(&wider.trial, self.output, wider_model)?.holds(),
            None => false,
        };
        let repeats = || {
            bench.rerun(Recipe::default()).is_ok_and(|again| {
                compare(&again.outputs[self.output], &bench.base.outputs[self.output], Limits::EXACT)
                    .is_ok_and(|m| m.rmse <= 0.1 * self.report.rms_error)
            })
        };
        if !has_pattern
            && (unstable_when_wider
                || (is_noise
                    && (collapses || (loose.allowance.format.is_some() && symptom.is_small(loose)))
                    && repeats()))
        {
            let evidence = if collapses {
                "the error collapses in a wider dtype"
            } else {
                "the error changes completely when the inputs are nudged"
            };
            self.report.findings.push(Finding::new(
                Kind::UnstableForm,
                format!("{evidence} and has no pattern in position; no known form fits"),
            ));
            self.conclude(
                Verdict::Lossy,
                "its error behaves like rounding, but is far more than rounding each step would cost",
            );
            return Ok(());
        }
        let only_here = if collapses { ", although its wider code path is right" } else { "" };
        self.accuse(loose, format!("it computes something else: no rounding explains the error{only_here}"))
    }

    fn accuse(&mut self, measure: &Measure, reason: impl Into<String>) -> Result<()> {
        self.conclude(Verdict::Wrong, reason);
        let patterns = patterns::region(measure, self.shape()).into_iter().chain(patterns::relation(measure));
        self.report.findings.extend(conservation::findings(self.bench, self.output)?.into_iter().chain(patterns));
        Ok(())
    }
}
