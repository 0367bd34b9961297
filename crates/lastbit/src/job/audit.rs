//! Is a case fair under a rule? Runs it over many seeds and sees who fails, and when.

use lastbit_core::compare::audit::{Dependence, dependence, features};
use lastbit_core::numbers::Short;
use lastbit_core::{Result, Tensor};

use super::judge::Session;
use super::{Context, Job};
use crate::record::{Audit, Record, Status};

/// What happened on one seed.
struct Trial {
    seed: u64,
    features: Vec<(&'static str, f64)>,
    /// For each implementation that is held to the golden side: whether it failed, and its MERE.
    results: Vec<(bool, f64)>,
    truth_fails: bool,
    zeros_pass: bool,
}

/// With several implementations the first is the golden side; a lone one is held to the rounded truth.
fn trial(session: &mut Session, seed: u64) -> Result<Trial> {
    let mut outputs = session
        .job
        .implementations
        .iter()
        .map(|named| Ok(session.start(named)?.outputs))
        .collect::<Result<Vec<_>>>()?;
    let truth = session.rounded_truth(&outputs[0])?;
    let golden = if outputs.len() > 1 { outputs.remove(0) } else { truth.clone() };
    let zeros: Vec<Tensor> = truth.iter().map(|tensor| tensor.map(tensor.dtype(), |_, _| 0.0)).collect();
    let results = outputs
        .iter()
        .map(|candidate| session.pair(candidate, &golden).map(|pair| (!pair.passed, pair.mere.0)))
        .collect::<Result<_>>()?;
    let features =
        session.problem.inputs.iter().find(|input| input.dtype().is_float()).map(features).unwrap_or_default();
    Ok(Trial {
        seed,
        features,
        results,
        truth_fails: !session.pair(&truth, &golden)?.passed,
        zeros_pass: session.pair(&zeros, &golden)?.passed,
    })
}

pub(super) fn audit(job: &Job, context: &Context, seeds: usize) -> Result<Record, Box<Record>> {
    if !job.lost.is_empty() {
        return Ok(job.abandoned(Status::Skipped, "an audit needs every implementation"));
    }
    let with_seed = |seed| Job { seed, ..job.clone() };
    let mut trials = Vec::new();
    for seed in (0..seeds as u64).map(|nth| job.seed.wrapping_add(nth)) {
        let job = with_seed(seed);
        let mut session = Session::open(&job, context)?;
        // Judging the seed says which implementation went wrong, and how.
        trials.push(trial(&mut session, seed).map_err(|_| Box::new(session.judge()))?);
    }
    // The verdicts are those of the seed on which the rule fails worst.
    let severity = |trial: &Trial| {
        trial.results.iter().filter(|result| result.0).map(|result| 1.0 + result.1).sum::<f64>()
            + f64::from(trial.truth_fails)
    };
    let worst = with_seed(
        trials.iter().rev().max_by(|a, b| severity(a).total_cmp(&severity(b))).map_or(job.seed, |trial| trial.seed),
    );
    let mut session = Session::open(&worst, context)?;
    let mut record = session.judge();
    session.withhold_passes(&mut record);
    record.reproduce = worst.command();
    record.audit = Some(conclude(job, &trials, &record));
    Ok(record)
}

fn conclude(job: &Job, trials: &[Trial], record: &Record) -> Audit {
    let (seeds, rule) = (trials.len(), job.rule().name);
    let has_golden = job.implementations.len() > 1;
    let names: Vec<&String> =
        job.implementations.iter().skip(usize::from(has_golden)).map(|named| &named.name).collect();
    let golden = if has_golden { job.implementations[0].name.clone() } else { "the rounded truth".into() };
    let count = |happened: &dyn Fn(&Trial) -> bool| trials.iter().filter(|trial| happened(trial)).count();
    let failures: Vec<usize> = (0..names.len()).map(|nth| count(&|trial| trial.results[nth].0)).collect();
    let (truth_failures, zeros_passes) = (count(&|trial| trial.truth_fails), count(&|trial| trial.zeros_pass));

    let is_lottery = failures.iter().chain([&truth_failures]).any(|failed| (1..seeds).contains(failed));
    let (conclusion, headline) = match () {
        _ if 10 * truth_failures >= 9 * seeds => ("impossible", "is impossible: the true result itself fails"),
        _ if 2 * zeros_passes >= seeds => ("weak", "is too weak: zeros pass it"),
        _ if is_lottery => ("lottery", "is a lottery: the seed decides who passes"),
        _ => ("fair", "is fair: no seed changes who passes"),
    };
    let mut answer = vec![format!("Under {rule}, this case {headline}.")];
    let validity = if truth_failures == 0 { "The case is valid: the" } else { "The" };
    answer.push(match has_golden || job.rule().uses_truth() {
        true => format!("{validity} correctly rounded truth fails on {truth_failures} of {seeds} seeds, and zeros pass on {zeros_passes}."),
        false => format!("With one implementation, the golden side is the correctly rounded truth. Zeros pass on {zeros_passes} of {seeds} seeds."),
    });
    if let Some(outcomes) = record.impls.get(&golden) {
        let standing = if outcomes.passes(true) { "is right" } else { "is itself off the truth" };
        answer.push(format!(
            "{golden}, the golden side, {standing}: it is {} on seed {}.",
            outcomes.label(),
            record.seed
        ));
    }
    for (nth, (name, &failed)) in names.iter().zip(&failures).enumerate() {
        answer.push(format!("{name} fails on {failed} of {seeds} seeds."));
        let samples: Vec<_> = trials.iter().map(|trial| (&trial.features[..], trial.results[nth].0)).collect();
        if let Some(Dependence { feature, when_high, threshold, failed_beyond, beyond }) = dependence(&samples) {
            let side = if when_high { "at least" } else { "at most" };
            answer.push(format!("Its failures depend on the input's {feature}: {failed_beyond} of them are among the {beyond} seeds where that is {side} {}.", Short(threshold, 3)));
        }
        if let Some(outcomes) = record.impls.get(*name).filter(|outcomes| failed > 0 && outcomes.status == Status::Done)
        {
            let cause = outcomes.findings.first().map(|finding| format!(" ({}: {})", finding.kind, finding.evidence));
            answer.push(format!("On seed {} it is {}{}.", record.seed, outcomes.label(), cause.unwrap_or_default()));
        }
    }
    let failures = names.into_iter().cloned().zip(failures).collect();
    Audit { conclusion: conclusion.into(), rule, seeds, golden, failures, truth_failures, zeros_passes, answer }
}
