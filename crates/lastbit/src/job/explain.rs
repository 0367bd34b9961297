//! Finds each implementation's rounding plan, and says where it differs from the first one's.

use lastbit_core::Result;
use lastbit_core::compare::{Limits, compare};
use lastbit_core::explain::{self, Language};
use lastbit_core::plan::Plan;

use super::folder_name;
use super::judge::{Runner, Session};
use crate::record::{Count, EqualBits, Explanation, Record};

fn equal_bits(names: &[String], first: &Runner, other: &Runner) -> Result<EqualBits> {
    let mut bits = EqualBits::default();
    for (place, output) in other.placed() {
        let Some((_, expected)) = first.placed().find(|theirs| theirs.0 == place) else { continue };
        let metrics = compare(output, expected, Limits::EXACT)?;
        bits.values_differ |= metrics.max_abs_diff > 0.0 || !metrics.specials_match();
        let count = if names[place].starts_with("grad_") { &mut bits.gradient } else { &mut bits.forward };
        *count += Count { equal: metrics.bit_equal_count, elements: metrics.total_elements };
    }
    Ok(bits)
}

pub(super) fn explain(session: &mut Session, record: &mut Record, emit: Option<&str>, borrow: bool) -> Result<()> {
    let (job, runners) = (session.job, &session.runners);
    let leader = runners.first().filter(|first| first.name == job.implementations[0].name);
    let compared = |runner: &Runner| {
        let first = leader.filter(|first| first.name != runner.name)?;
        let spec = &job.implementations.iter().find(|named| named.name == runner.name)?.spec;
        let composed = session.prepared.as_ref().map_or(Ok(false), |prepared| prepared.is_composed(spec)).ok()?;
        Some(EqualBits { composed, ..equal_bits(&session.problem.names, first, runner).ok()? })
    };
    let bits: Vec<Option<EqualBits>> = runners.iter().map(compared).collect();
    // With several sides, a Paddle line asks how their rounding differs. Equal values and a wrong formula need no search.
    let is_paddle = job.case.body.call().is_some_and(|call| call.api.is_some());
    let is_settled = bits.iter().flatten().all(|bits| !bits.values_differ) || record.impls[0].label() == "wrong";
    if !(is_paddle && job.implementations.len() > 1 && is_settled && emit.is_none()) {
        search(session, record, emit, borrow)?;
    }
    for (runner, bits) in session.runners.iter().zip(bits).filter(|(_, bits)| bits.is_some()) {
        let unsought = || Explanation {
            summary: "No plan was sought: the values are equal, or one side is wrong.".into(),
            ..Default::default()
        };
        record.impls[&runner.name].plan.get_or_insert_with(unsought).equal_bits = bits;
    }
    Ok(())
}

fn search(session: &mut Session, record: &mut Record, emit: Option<&str>, borrow: bool) -> Result<()> {
    let (mut first, language): (Option<Plan>, _) = (None, emit.map(Language::parse).transpose()?);
    for runner in &mut session.runners {
        let problem = runner.narrowed.as_ref().unwrap_or(&session.problem);
        let found = problem.formula().and_then(|formula| {
            let borrowing = runner.implementation.as_ref().filter(|_| borrow).and_then(|kernel| kernel.borrowing());
            let kernel = runner.implementation.as_deref_mut().map(|kernel| kernel as _);
            explain::explain(&formula, &problem.inputs, &runner.outputs, kernel, borrowing)
        });
        let found = match found {
            Ok(found) => found,
            Err(cause) => {
                record.impls[&runner.name].plan =
                    Some(Explanation { summary: format!("no plan: {cause}"), ..Explanation::default() });
                continue;
            }
        };
        let stem = session.job.folder()?.join(folder_name(&runner.name));
        let save = |extension: &str, text: &str| crate::owned::write(&stem.with_added_extension(extension), text);
        save("plan.json", &found.plan.to_json())?;
        let source = language.map(|language| match explain::emit(&found.plan, language) {
            Ok(source) => save(language.extension(), &source).map(|_| source),
            Err(cause) => {
                record.invalid = Some(format!("{}: {cause}", session.job.case.place()));
                Ok(String::new())
            }
        });
        record.impls[&runner.name].plan = Some(Explanation {
            matched: found.matched,
            summary: found.summary(),
            steps: explain::steps(&found.plan),
            differences: first.as_ref().map(|first| explain::differences(first, &found.plan)),
            ambiguities: found.ambiguities,
            equal_bits: None,
            source: source.transpose()?.filter(|source| !source.is_empty()),
        });
        first = first.or(Some(found.plan));
    }
    Ok(())
}
