//! Finds each implementation's rounding plan, and says where it differs from the first one's.

use lastbit_core::Result;
use lastbit_core::explain::{self, Language};
use lastbit_core::plan::Plan;

use super::folder_name;
use super::judge::Session;
use crate::record::{Explanation, Record};

pub(super) fn explain(session: &mut Session, record: &mut Record, emit: Option<&str>) -> Result<()> {
    let (mut first, language): (Option<Plan>, _) = (None, emit.map(Language::parse).transpose()?);
    for runner in &mut session.runners {
        let problem = runner.narrowed.as_ref().unwrap_or(&session.problem);
        let found = problem.formula().and_then(|formula| {
            let kernel = runner.implementation.as_deref_mut().map(|kernel| kernel as _);
            explain::explain(&formula, &problem.inputs, &runner.outputs, kernel, None)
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
            source: source.transpose()?.filter(|source| !source.is_empty()),
        });
        first = first.or(Some(found.plan));
    }
    Ok(())
}
