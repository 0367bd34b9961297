//! One job on a worker, again and again until it has its record. This decides whom a failure is blamed on.

use std::sync::atomic::Ordering;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use lastbit_core::{Error, Result, ensure};

use super::{Pool, Worker};
use crate::faults::{is_device_fault, is_out_of_memory};
use crate::job::{Event, Job};
use crate::record::{Outcomes, Record, Status, Versions};

/// Loading a framework or a kernel's file may take this much longer than a call.
const LOADING_GRACE: Duration = Duration::from_secs(60);

/// Whether anything in a record speaks of such an error, the reference included.
fn record_mentions(record: &Record, job: &Job, is_such: fn(&str) -> bool) -> bool {
    let fresh = record.impls.iter().filter(|(name, _)| !job.lost.contains_key(*name));
    let messages = fresh.flat_map(|(_, outcomes)| [Some(&outcomes.reason), outcomes.obstacle.as_ref()]);
    messages.chain([record.invalid.as_ref()]).flatten().any(|message| is_such(message))
}

/// The first implementation whose error left the worker unfit for those after it.
fn poisoning_outcome<'a>(record: &'a Record, job: &Job) -> Option<(&'a String, &'a Outcomes)> {
    record.impls.iter().find(|(name, outcomes)| {
        outcomes.status == Status::Error
            && !job.lost.contains_key(*name)
            && (is_device_fault(&outcomes.reason) || is_out_of_memory(&outcomes.reason))
    })
}

/// What a worker said of one job.
#[derive(Default)]
struct Account {
    /// Whose code was running, and whether in a rerun; without a name, the reference's.
    running: Option<(Option<String>, bool)>,
    /// The call that a hunt had made for it.
    trying: Option<String>,
    limit: Option<Duration>,
    provisional: Option<Record>,
    /// Some call ran out of memory or spoiled the device, even if the record does not show it.
    is_unfit: bool,
}

enum Ending {
    Done(Box<Record>),
    /// A rerun left the device unusable. The method would go on without that rerun, and so hide the error.
    Spoiled(String),
    Dead(RecvTimeoutError),
}

impl Pool {
    fn follow(&self, job: &Job, worker: &mut Worker, imported: &mut Versions) -> Result<(Ending, Account)> {
        let mut account = Account::default();
        worker.send(job);
        let ending = loop {
            match worker.next(account.limit) {
                Ok(Event::Done(record)) if job.is_answered_by(&record) => break Ending::Done(record),
                Ok(Event::Provisional(record)) if job.is_answered_by(&record) => account.provisional = Some(*record),
                // A worker that answers what it was not asked cannot be trusted with anything.
                Ok(Event::Done(_) | Event::Provisional(_)) => break Ending::Dead(RecvTimeoutError::Disconnected),
                Ok(Event::Running { name, rerun, loading }) => {
                    account.limit = Some(self.timeout + if loading { LOADING_GRACE } else { Duration::ZERO });
                    (account.running, account.trying) = (Some((name, rerun)), None);
                }
                Ok(Event::Trying(call)) => account.trying = Some(call),
                Ok(Event::Raised(message)) => {
                    if matches!(account.running, Some((_, true))) && is_device_fault(&message) {
                        break Ending::Spoiled(message);
                    }
                    account.is_unfit |= is_out_of_memory(&message) || is_device_fault(&message);
                }
                Ok(Event::Imported(digests)) => imported.extend(digests),
                Ok(Event::Returned | Event::Ready | Event::Restarted) => {
                    (account.running, account.trying, account.limit) = (None, None, None)
                }
                Ok(Event::Failed(cause)) => return Err(Error::System(cause)),
                Err(death) => break Ending::Dead(death),
            }
        };
        Ok((ending, account))
    }

    /// Runs a job to its record. Each death costs one implementation, and the job starts over without it.
    pub(super) fn attempt(&self, mut job: Job, slot: usize, worker: &mut Option<Worker>) -> Result<Record> {
        let (mut imported, mut had_second_chance) = (Versions::new(), false);
        let mut record = loop {
            ensure!(!self.stopping.load(Ordering::Relaxed), "the run is stopping");
            let is_fresh = worker.is_none();
            let running = match worker {
                Some(running) => running,
                None => worker.insert(Worker::start(&self.launch(slot), &self.stopping)?),
            };
            let (ending, account) = self.follow(&job, running, &mut imported)?;
            let mut last_words = || worker.take().map(Worker::stop).unwrap_or_default();
            let is_fault = matches!(ending, Ending::Spoiled(_));
            let (status, what) = match ending {
                Ending::Done(record) => {
                    let is_spoiled = record_mentions(&record, &job, is_device_fault);
                    if !is_spoiled && !account.is_unfit && !record_mentions(&record, &job, is_out_of_memory) {
                        break *record;
                    }
                    *worker = None;
                    match poisoning_outcome(&record, &job) {
                        // The memory may have gone to earlier cases.
                        _ if !is_spoiled && !is_fresh => {}
                        Some((name, outcomes)) => drop(job.lost.insert(name.clone(), outcomes.clone())),
                        None => break *record,
                    }
                    continue;
                }
                Ending::Spoiled(message) => (Status::Error, format!("in a rerun: {message}{}", last_words().1)),
                Ending::Dead(RecvTimeoutError::Timeout) => {
                    let seconds = account.limit.unwrap_or_default().as_secs_f64();
                    (Status::Timeout, format!("no answer within {seconds} s{}", last_words().1))
                }
                Ending::Dead(RecvTimeoutError::Disconnected) => {
                    let (how, output) = last_words();
                    (Status::Crashed, how + &output)
                }
            };
            let hunted = account.trying.map(|call| format!("in the hunt, on {call}: ")).unwrap_or_default();
            let reason = format!("{}: {hunted}{what}", job.case.place());
            match (account.provisional, account.running) {
                (Some(record), _) => break record,
                (_, Some((Some(name), true))) if !is_fault && !job.once.contains(&name) => job.once.push(name),
                (_, Some((Some(name), _))) if !job.lost.contains_key(&name) => {
                    drop(job.lost.insert(name, Outcomes::without_verdict(status, reason)))
                }
                // A corrupt heap from an earlier case, or a kill while the frameworks load, must not cost this case.
                _ if status != Status::Timeout && !had_second_chance => had_second_chance = true,
                (_, Some(_)) => break job.abandoned(status, &format!("in the reference: {reason}")),
                (_, None) => break job.abandoned(status, &format!("outside any call, while judging: {reason}")),
            }
        };
        record.run.versions.extend(imported);
        Ok(record)
    }
}
