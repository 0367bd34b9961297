//! Finds, from inputs and outputs alone, the simplest rounding plan that reproduces a kernel's bits.
//! `docs/explaining.md` gives the method.

mod ambiguity;
mod attention;
mod backward;
mod changes;
mod code;
mod edit;
mod emit;
mod evidence;
mod identities;
mod libraries;
mod mixing;
mod moves;
mod named;
mod omissions;
mod orders;
mod outputs;
mod probe;
mod rewrites;
mod search;
mod sums;
mod suspects;
mod units;
mod values;
mod words;

pub use changes::{Change, changes, differences, with_source_lines};
pub use emit::{Language, emit};
pub use words::steps;

use std::cell::RefCell;
use std::ops::Range;

use crate::formula::Formula;
use crate::plan::{Fit, Lender, Plan};
use crate::variations::{Variation, variable};
use crate::verdict::Implementation;
use crate::{Format, Result, Tensor, ensure};
use evidence::{Evidence, Trial};
use probe::Probed;
use search::Search;

/// A plan that reproduces less than this share of the bits is only the nearest one.
pub const A_MATCH: f64 = 0.99;

/// The element operations that scoring one plan may cost, over all its trials; and confirming it.
const SEARCH_WORK: usize = 1 << 20;
const CONFIRM_WORK: usize = 1 << 25;

/// How many runs of the implementation the search learns from, and how many more confirm its plan.
const RUNS: u64 = 4;

/// A scalar may match by chance in a few runs, so it gets as many as make up so many elements.
const MIN_ELEMENTS: u64 = 24;

/// A wrong order may still give nine results in ten, so a plan is confirmed on more, while the inputs stay this few.
const MIN_CONFIRMING: u64 = 256;
const MAX_CONFIRMING_INPUTS: u64 = 1 << 20;

/// The last bits of a row's statistics show only in many rows: so many elements, in up to so many runs.
const MANY_ELEMENTS: u64 = 1 << 17;
const MAX_RUNS: u64 = 12;

/// A plan that matches is also tried on an input that is larger by this power of two.
const LARGER: i32 = 5;

/// Attention may cost this much, so that the search sees many queries with several blocks of keys.
const HEAD_WORK: usize = 1 << 28;

/// A way to call the kernel's framework.
pub struct Borrowing {
    pub framework: String,
    pub lender: Lender,
    /// The plan that is found keeps what it borrows. Otherwise borrowing only proves what differs.
    pub keeps: bool,
}

/// Rounded down, so that 100 means all.
pub fn percent(share: f64) -> f64 {
    (share * 1e4).floor() / 100.0
}

pub struct Found {
    pub plan: Plan,
    /// The share of equal bits where the search never looked.
    pub matched: f64,
    /// What the data cannot tell, in sentences.
    pub ambiguities: Vec<String>,
    /// Where `matched` was measured.
    confirmed_on: &'static str,
}

impl Found {
    pub fn summary(&self) -> String {
        let (share, place) = (percent(self.matched), self.confirmed_on);
        let causes = omissions::faults(&self.plan).chain(self.plan.fit.iter().flat_map(|fit| &fit.library));
        let library: String = causes.map(|cause| format!("\n{cause}")).collect();
        if self.matched >= A_MATCH {
            format!("this plan gives {share}% equal bits on {place}{library}")
        } else {
            format!("no plan matches; the nearest gives {share}% equal bits on {place}{library}")
        }
    }
}

/// `outputs` are the implementation's for `inputs`. Without the implementation, the first half of them
/// is searched and the rest confirms. Gradients under an all-ones upstream are left out.
pub fn explain(
    formula: &Formula,
    inputs: &[Tensor],
    outputs: &[Tensor],
    mut implementation: Option<&mut (dyn Implementation + '_)>,
    borrowing: Option<Borrowing>,
) -> Result<Found> {
    formula.check_inputs(inputs)?;
    if let Some((_, cause)) = formula.mismatch(outputs) {
        crate::bail!("{cause}");
    }
    let is_kept = |&nth: &usize| formula.outputs[nth].gradient.is_none_or(|gradient| gradient.upstream.is_some());
    let kept: Vec<usize> = (0..outputs.len()).filter(is_kept).collect();
    ensure!(kept.iter().any(|&nth| outputs[nth].count() > 0), "there are no output elements to explain");
    let lender = borrowing.as_ref().map(|borrowing| borrowing.lender.clone()).unwrap_or_default();
    let framework = borrowing.as_ref().map(|borrowing| &borrowing.framework[..]);
    let kept_of = |outputs: &[Tensor]| kept.iter().map(|&nth| outputs[nth].clone()).collect::<Vec<_>>();
    let given = Trial { inputs: inputs.to_vec(), outputs: kept_of(outputs) };
    let start = omissions::followed(edit::simplified(&Plan::accurate(formula.keeping(&kept))), &given).lent_by(lender);
    let fixed: Vec<bool> = formula.inputs.iter().map(|input| input.fixed).collect();
    let variable = variable(inputs, &fixed);
    let first_variable = variable.first().copied();
    let is_rerunnable = implementation.is_some();
    let kernel = RefCell::new(|inputs: &[Tensor]| {
        let outputs = implementation.as_deref_mut()?.run(inputs).ok()?;
        formula.mismatch(&outputs).is_none().then(|| kept_of(&outputs))
    });
    let rerun = |variations: &[Variation]| {
        first_variable?;
        let varied = variations.iter().fold(inputs.to_vec(), |inputs, variation| variation.apply(&inputs, &variable));
        Some(Trial { outputs: kernel.borrow_mut()(&varied)?, inputs: varied })
    };
    // A large case has rows enough in one run.
    let work = attention::telling_work(&start).unwrap_or(0).clamp(SEARCH_WORK, HEAD_WORK);
    let confirm_work = CONFIRM_WORK.max(2 * work);
    let is_large = work > SEARCH_WORK || outputs.iter().chain(inputs).any(|tensor| tensor.count() > SEARCH_WORK);
    let elements: usize = outputs.iter().map(Tensor::count).sum();
    let runs = (MIN_ELEMENTS / elements as u64).max(if is_large { 1 } else { RUNS });
    let shaken =
        |rounds: Range<u64>| rounds.map_while(|round| rerun(&[Variation::LargeNudge(round)])).collect::<Vec<_>>();
    let affordable = MAX_CONFIRMING_INPUTS / inputs.iter().map(Tensor::count).sum::<usize>().max(1) as u64;
    let checks = (MIN_CONFIRMING / elements as u64).min(affordable).max(runs);
    let (mut searched, mut fresh) = ([vec![given.clone()], shaken(1..runs)].concat(), shaken(runs..runs + checks));
    let most = if fresh.is_empty() { 0.5 } else { 1.0 };
    let mut search = Search::new(Evidence::new(&start, searched.clone(), work, most), framework);
    let probed = match is_rerunnable && !search.is_exact(&start) {
        true => probe::probed(&start, inputs, &mut *kernel.borrow_mut()),
        false => Probed { plan: start.clone(), too_long: Vec::new() },
    };
    let mut plan = search.run(&start, &probed.plan);

    // Few rows let a wrong plan fit by chance. Those that expose it join the evidence.
    let share_of = |plan: &Plan, trials: &[Trial]| evidence::equal_share(plan, trials, 0.0, confirm_work);
    if !fresh.is_empty() && search.fits(&plan) && share_of(&plan, &fresh)? < 0.999 {
        searched.append(&mut fresh);
        searched.extend(shaken(runs + checks..2 * runs + checks));
        fresh = shaken(2 * runs + checks..2 * (runs + checks));
        search = Search::new(Evidence::new(&start, searched, 3 * work, 1.0), framework);
        plan = search.run(&start, &probed.plan);
    }

    // The forms of a variance give the same bits until the mean is far from zero.
    if let Some(input) = first_variable.filter(|_| !rewrites::one_pass(&plan).is_empty()) {
        let shifted = |round| rerun(&[Variation::LargeNudge(round), Variation::Shifted { input, deviations: 64 }]);
        let trials: Vec<Trial> = (0..runs).map_while(shifted).collect();
        if !trials.is_empty() {
            plan = search.refine(plan, Evidence::new(&start, trials, SEARCH_WORK, 1.0));
        }
    }

    let mut seen = 0.0;
    let is_confirmed = |plan: &Plan| fresh.is_empty() || share_of(plan, &fresh).is_ok_and(|share| share == 1.0);
    if outputs::is_worth_trying(&start)
        && !(search.is_exact(&plan) && !libraries::borrows(&plan) && is_confirmed(&plan))
    {
        let more = (MANY_ELEMENTS / elements as u64).min(MAX_RUNS).max(runs);
        let first = 2 * (runs + checks);
        let trials = [vec![given.clone()], shaken(first..first + more - 1)].concat();
        let rerun = |inputs: Vec<Tensor>| Some(Trial { outputs: kernel.borrow_mut()(&inputs)?, inputs });
        let inquiry = outputs::Inquiry { trials: &trials, most, rerun: &rerun, framework };
        // All outputs of a plan have one working format.
        let other = inquiry.improved(if plan.working == start.working { &plan } else { &probed.plan }, &probed.plan);
        if plan.working == start.working || share_of(&other, &trials)? > share_of(&plan, &trials)? {
            plan = other;
        }
        seen = most;
    }

    let mut ambiguities = ambiguity::of(&plan, &mut search);
    let names = words::mentions(&start);
    let unprobed = probed.too_long.iter().filter(|_| !search.fits(&plan));
    ambiguities
        .extend(unprobed.map(|&id| format!("{} has too many terms, or too few rows, to probe its order", names[id])));
    let is_unmoved = |trial: &Trial| {
        let is_same = |(a, b): (&Tensor, &Tensor)| (0..a.count()).all(|at| a.get(at).total_cmp(&b.get(at)).is_eq());
        trial.outputs.iter().zip(&given.outputs).all(is_same)
    };
    let (trials, skipped, confirmed_on) = match search.evidence.share_seen().max(seen) {
        _ if !fresh.is_empty() && fresh.iter().all(is_unmoved) => {
            (fresh, 0.0, "inputs that all give the same result, which cannot confirm it")
        }
        _ if !fresh.is_empty() && 2 * elements * fresh.len() < MIN_CONFIRMING as usize => {
            (fresh, 0.0, "fresh inputs, but too few results to be sure")
        }
        _ if !fresh.is_empty() => (fresh, 0.0, "fresh inputs"),
        seen if given.outputs.iter().any(|output| evidence::part(output, seen) < output.count()) => {
            (vec![given], seen, "elements that the search never saw")
        }
        _ => (vec![given], 0.0, "the elements searched, too few to confirm it"),
    };
    let confirmed = |plan: &Plan| evidence::equal_share(plan, &trials, skipped, confirm_work);
    let mut matched = confirmed(&plan)?;
    let (own, proof) =
        (libraries::returned(&plan), suspects::proved(&plan, matched, &trials[0]).filter(|_| matched >= A_MATCH));
    if own.steps != plan.steps && (proof.is_none() || borrowing.is_some_and(|borrowing| !borrowing.keeps)) {
        (matched, plan) = (confirmed(&own)?, own);
    }
    let library = proof.or_else(|| suspects::suspected(&plan, matched, &trials[0]));
    // A kernel may clip large values, or take another path for them.
    let is_wide = formula.storage() != Format::Float16 && matched >= A_MATCH;
    let larger = is_wide.then(|| rerun(&[Variation::Times { input: first_variable, exponent: LARGER }])).flatten();
    if let Some(share) =
        larger.map(|trial| share_of(&plan, &[trial])).transpose()?.filter(|&share| share < 0.9 * matched)
    {
        ambiguities.insert(
            0,
            format!("on an input {} times as large, it gives only {}% equal bits", 1 << LARGER, percent(share)),
        );
    }
    // A small output that no plan gives would vanish among the elements of a large one.
    let has_several = plan.formula.outputs.len() > 1 && matched < 1.0;
    let counts = if has_several { evidence::equal_counts(&plan, &trials, skipped, confirm_work)? } else { Vec::new() };
    let missed =
        plan.formula.outputs.iter().zip(counts).filter(|(_, [equal, count])| (*equal as f64) < A_MATCH * *count as f64);
    let missed: Vec<String> = missed
        .map(|(output, [equal, count])| format!("{}% of {}", percent(equal as f64 / count as f64), output.name))
        .collect();
    let missed = (!missed.is_empty()).then(|| format!("it gives only {}", missed.join(", ")));
    let library = [library, missed].into_iter().flatten().reduce(|all, next| format!("{all}\n{next}"));
    let mut plan = sums::plainest(plan).lent_by(Lender::default());
    plan.fit = Some(Fit { matched, library });
    Ok(Found { plan, matched, ambiguities, confirmed_on })
}
