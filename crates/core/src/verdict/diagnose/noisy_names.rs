//! Finds the edits that reproduce a kernel whose own rounding is about as large as its bug.
//!
//! No edit can then leave next to nothing. But rounding changes from one nudged run to the next, so the right edit
//! leaves nothing that the runs have in common.

use std::rc::Rc;

use crate::edits::catalogue::{Edit, edits_with_numbers, plain_edits};
use crate::eval::{Replay, Unedited};
use crate::numbers::Short;
use crate::variations::Variation;
use crate::verdict::effort::{Effort, Step};
use crate::verdict::facts::{Evidence, Match};
use crate::verdict::limits::{MARGIN, NAMED_LEAVES, NAMED_LEAVES_OF_NOISE, STEADY_SHARE, z_limit};
use crate::verdict::measure::{Residual, dot, energy, steady_energy};
use crate::verdict::runs::Trial;

const RUNS: u64 = 6;
const MIN_ELEMENTS: usize = 64;

/// Only so many of the edits that do best on one run are tried on all.
const MAX_TRIED: usize = 10;

/// Gauss-Newton steps.
const STEPS: usize = 6;

/// One nudged run.
struct Run {
    trial: Rc<Trial>,
    residual: Residual,
    unedited: Unedited,
}

/// An edit, and the errors that it leaves in each of some runs.
type Fit = (Edit, Vec<Vec<f64>>);

struct Search<'e> {
    replay: &'e Replay<'e>,
    effort: Effort,
    unit: f64,
}

impl Search<'_> {
    fn left(&self, edit: &Edit, runs: &[Run]) -> Option<Vec<Vec<f64>>> {
        let of_run = |run: &Run| {
            let values = edit.values(self.replay, &run.trial.operands, &run.unedited)?;
            let are_finite =
                values.iter().zip(&run.residual.points).all(|(value, own)| value.is_finite() == own.actual.is_finite());
            are_finite.then(|| run.residual.in_units(&values))
        };
        runs.iter().map(of_run).collect()
    }

    /// The edit with the number that fits best, given `left` for the number that it has. Also that number's standard
    /// error. None if the first step promises to take away less energy than `least`.
    fn fitted(&self, (mut edit, mut left): Fit, runs: &[Run], least: f64) -> Option<(Fit, f64)> {
        let (mut number, mut error) = (*edit.number()?, f64::INFINITY);
        for round in 0..STEPS {
            let (step, now) = (1e-5 * number.abs() + 1e-13, left.concat());
            let moved = self.left(&edit.with_number(number + step)?, runs)?.concat();
            let slope: Vec<f64> = now.iter().zip(moved).map(|(now, moved)| (now - moved) / step).collect();
            let change = dot(&now, &slope) / energy(&slope);
            (round > 0 || change * change * energy(&slope) >= least).then_some(())?;
            error = (energy(&now) / now.len() as f64 / energy(&slope)).sqrt();
            let tried = |share: f64| {
                let other = edit.with_number(number + share * change)?;
                let less = self.left(&other, runs).filter(|less| energy(&less.concat()) < energy(&now))?;
                Some((number + share * change, other, less))
            };
            match [1.0, 0.25].into_iter().filter(|_| change.abs() > error / 2.0).find_map(tried) {
                Some(better) => (number, edit, left) = better,
                None => break,
            }
        }
        Some(((edit, left), error))
    }

    /// The edit with as few digits in its number as the runs can tell.
    fn refined(&self, edit: Edit, start: Option<f64>, runs: &[Run]) -> Option<Fit> {
        let left = self.left(&edit, runs)?;
        let Some(start) = start else { return Some((edit, left)) };
        let ((mut edit, left), error) = self.fitted((edit, left), runs, 0.0)?;
        let number = *edit.number()?;
        // A rounded constant elsewhere moves it a little too.
        let slack = (MARGIN * error).max((self.unit * number.abs() / 2.0).min((number - start).abs() / 16.0));
        let mut short =
            [0.0].into_iter().chain((1..9).filter_map(|digits| Short(number, digits).to_string().parse().ok()));
        Some((edit.with_number(short.find(|short| (short - number).abs() <= slack).unwrap_or(number))?, left))
    }
}

/// The likeliest first.
pub fn edits_under_noise(evidence: &Evidence) -> Vec<Match> {
    let search = || {
        let (replay, residual) = evidence.focus().filter(|_| evidence.case.oracle.has_steps())?;
        let has_values =
            residual.points.len() >= MIN_ELEMENTS && residual.points.iter().any(|point| point.actual != 0.0);
        let run = |round| {
            evidence.nudged(Variation::Nudge(round)).map(|(trial, residual)| Run {
                trial,
                residual,
                unedited: Unedited::default(),
            })
        };
        let runs: Vec<Run> = has_values.then(|| (1..=RUNS).map(run).collect::<Option<_>>())??;
        let errors: Vec<Vec<f64>> = runs.iter().map(|run| run.residual.in_units(&run.residual.truth())).collect();
        let signal = Some(steady_energy(&errors).0).filter(|signal| *signal > 0.0)?;
        let search =
            Search { replay, effort: Effort::new(evidence.case.effort.work), unit: evidence.storage.unit_roundoff() };

        let (formula, first) = (replay.formula, &runs[..1]);
        let plain = plain_edits(formula, replay.output).into_iter().map(|edit| (edit, None));
        let with_numbers =
            edits_with_numbers(formula, replay.root).into_iter().map(|mut edit| (edit.number().copied(), edit));
        let on_first_run = |(nth, (edit, start)): (usize, (Edit, Option<f64>))| {
            search.effort.spend(Step::Edits, replay.work).then_some(())?;
            let (edit, left) = match start {
                Some(_) => search.fitted((edit, errors[..1].to_vec()), first, signal / 2.0)?.0,
                None => (edit.clone(), search.left(&edit, first)?),
            };
            Some((energy(&left[0]), nth, edit, start)).filter(|found| energy(&errors[0]) - found.0 > signal / 2.0)
        };
        let all = plain.chain(with_numbers.map(|(start, edit)| (edit, start)));
        let mut best: Vec<_> = all.enumerate().filter_map(on_first_run).collect();
        // Edits that chance cannot tell apart stay in the order of their likelihood.
        let least = best.iter().map(|found| found.0).fold(f64::INFINITY, f64::min);
        best.retain(|found| {
            found.0 <= least * (1.0 + z_limit(1).powi(2) / errors[0].len() as f64) + NAMED_LEAVES * signal
        });
        best.sort_by_key(|found| found.1);

        let leaves_only_noise = |(_, left): &Fit| {
            let (steady, chance) = steady_energy(left);
            // Rounded weights and constants stay too, but are small beside the rounding that changes.
            let rounding = STEADY_SHARE * (energy(&left.concat()) / RUNS as f64 - steady);
            steady + chance < NAMED_LEAVES_OF_NOISE * signal && steady < MARGIN * chance + rounding
        };
        let refined =
            best.into_iter().take(MAX_TRIED).filter_map(|(_, _, edit, start)| search.refined(edit, start, &runs));
        Some(refined.filter(leaves_only_noise).map(|(edit, _)| Match::under_noise(edit, evidence.storage)).collect())
    };
    search().unwrap_or_default()
}
