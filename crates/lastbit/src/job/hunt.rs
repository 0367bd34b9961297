//! Has the Python package hunt on a case, or shrink a task, and puts what it found into the record.

use std::rc::Rc;

use lastbit_core::{Error, Result};

use super::judge::Session;
use super::{Context, Event};
use crate::implementations::Named;
use crate::record::{Outcomes, Record, Status};

fn hunted(session: &Session, context: &Context, named: &Named, example: &Outcomes, tries: usize) -> Result<Outcomes> {
    let prepared = session.prepared.as_ref().ok_or(Error::Invalid("hunting needs Python".into()))?;
    let (tell, name) = (context.tell.clone(), named.name.clone());
    // Each try gets the whole time limit, and a crash is blamed on it.
    let announce = Rc::new(move |call: Option<String>| {
        tell(Event::Running { name: Some(name.clone()), rerun: false, loading: call.is_none() });
        call.into_iter().for_each(|call| tell(Event::Trying(call)));
    });
    announce(None);
    let found = prepared.hunt(&named.spec, example, tries, announce);
    (context.tell)(Event::Returned);
    found
}

/// Each implementation that got a verdict on the case gets the worst that the hunt finds instead.
pub(super) fn hunt(session: &Session, context: &Context, record: &mut Record, tries: usize) {
    for named in &session.job.implementations {
        let Some(example) = record.impls.get_mut(&named.name).filter(|own| own.status == Status::Done) else {
            continue;
        };
        *example = match hunted(session, context, named, example, tries) {
            Ok(found) => Outcomes { device: example.device.take(), rule: example.rule.take(), ..found },
            Err(cause) => Outcomes::without_verdict(Status::Error, format!("{}: {cause}", session.job.case.place())),
        };
    }
}

/// The smallest call of a task on which an implementation still fails, in words.
pub(super) fn shrunk_task(session: &Session, context: &Context, name: &str, outcomes: &Outcomes) -> Option<String> {
    let named = session.job.implementations.iter().find(|named| named.name == name)?;
    hunted(session, context, named, outcomes, 0).ok()?.hunt?.call
}
