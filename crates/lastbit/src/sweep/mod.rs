//! Runs jobs on workers, and keeps going whatever the code under test does.

mod process;
pub mod serve;
pub mod store;

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lastbit_core::{Error, Result, ensure};

use crate::job::{Context, Event, Job};
use crate::record::{Outcomes, Record, Status};
pub use process::{Launch, Worker};

/// Loading a framework or a kernel's file may take this much longer than a call.
const LOADING_GRACE: Duration = Duration::from_secs(60);

/// How to start the workers.
#[derive(Clone)]
pub struct Pool {
    pub python: PathBuf,
    pub workers: usize,
    /// Worker `n` sees only device `n` of these, round and round.
    pub devices: Vec<usize>,
    /// The address of a Ray cluster, and the resource that each worker takes there.
    pub ray: Option<(String, String)>,
    pub timeout: Duration,
    /// How many more cases may get a folder of their own: those without a failing verdict, and those with one.
    pub dossiers: Arc<[AtomicUsize; 2]>,
    /// Once this is set, the run ends and no worker starts.
    pub stopping: Arc<AtomicBool>,
}

const VISIBILITY: [&str; 5] = [
    "CUDA_VISIBLE_DEVICES",
    "ASCEND_RT_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "XPU_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
];

/// After these errors a device refuses all further work from the process.
const STICKY_ERRORS: [&str; 7] = [
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "device-side assert",
    "launch failure",
    "aicore exception",
    "vector core exception",
];

/// The first implementation that left its device unusable.
fn spoiler<'a>(record: &'a Record, job: &Job) -> Option<(&'a String, &'a Outcomes)> {
    record.impls.iter().find(|(name, outcomes)| {
        let reason = outcomes.reason.to_lowercase();
        outcomes.status == Status::Error
            && !job.lost.contains_key(*name)
            && STICKY_ERRORS.iter().any(|words| reason.contains(words))
    })
}

/// For jobs that need no Python.
fn run_here(job: &Job) -> Record {
    let run = AssertUnwindSafe(|| job.run(&Context { host: None, tell: Rc::new(drop) }));
    std::panic::catch_unwind(run)
        .unwrap_or_else(|_| job.abandoned(Status::Crashed, &format!("{}: a bug in lastbit itself", job.case.place())))
}

impl Pool {
    fn launch(&self, slot: usize) -> Launch {
        let mut environment = Vec::new();
        if let Some(device) = self.devices.get(slot % self.devices.len().max(1)) {
            // HIP reads CUDA's variable too, unless its own is set.
            let applies = |name: &&str| *name != "HIP_VISIBLE_DEVICES" || std::env::var_os(name).is_some();
            environment
                .extend(VISIBILITY.into_iter().filter(applies).map(|name| (name.to_string(), device.to_string())));
        }
        if self.workers > 1 && self.ray.is_none() {
            let threads = (std::thread::available_parallelism().map_or(1, usize::from) / self.workers).max(1);
            let unset =
                ["RAYON_NUM_THREADS", "OMP_NUM_THREADS"].into_iter().filter(|name| std::env::var_os(name).is_none());
            environment.extend(unset.map(|name| (name.to_string(), threads.to_string())));
        }
        let arguments = match &self.ray {
            Some((address, resource)) => vec!["lastbit._ray".into(), "relay".into(), address.clone(), resource.clone()],
            None => vec!["lastbit._worker".into()],
        };
        Launch { python: self.python.clone(), arguments, environment }
    }

    /// Runs a job to its record. Each death costs one implementation, and the job starts over without it.
    fn attempt(&self, mut job: Job, slot: usize, worker: &mut Option<Worker>) -> Result<Record> {
        loop {
            ensure!(!self.stopping.load(Ordering::Relaxed), "the run is stopping");
            let is_fresh = worker.is_none();
            let running = match worker {
                Some(running) => running,
                None => worker.insert(Worker::start(&self.launch(slot))?),
            };
            let (mut blamed, mut limit, mut provisional) = (None, None, None);
            running.send(&job);
            let ending = loop {
                match running.next(limit) {
                    Ok(Event::Done(record)) => break Ok(*record),
                    Ok(Event::Provisional(record)) => provisional = Some(*record),
                    Ok(Event::Running { name, rerun, loading }) => {
                        limit = Some(self.timeout + if loading { LOADING_GRACE } else { Duration::ZERO });
                        blamed = Some((name, rerun));
                    }
                    Ok(Event::Returned | Event::Ready | Event::Restarted) => (blamed, limit) = (None, None),
                    Err(death) => break Err(death),
                }
            };
            let death = match ending {
                Ok(record) => {
                    let Some((name, outcomes)) = spoiler(&record, &job) else { return Ok(record) };
                    job.lost.insert(name.clone(), outcomes.clone());
                    *worker = None;
                    continue;
                }
                Err(death) => death,
            };
            let last_words = worker.take().map(Worker::stop).unwrap_or_default();
            let (status, what) = match death {
                RecvTimeoutError::Timeout => {
                    (Status::Timeout, format!("no answer within {} s", limit.unwrap_or_default().as_secs_f64()))
                }
                RecvTimeoutError::Disconnected => (Status::Crashed, last_words.0),
            };
            let reason = format!("{}: {what}{}", job.case.place(), last_words.1);
            match (provisional, blamed) {
                (Some(record), _) => return Ok(record),
                // What an earlier case left behind, such as a corrupt heap, must not cost this one.
                (_, None) if !is_fresh => {}
                (_, Some((Some(name), true))) if !job.once.contains(&name) => job.once.push(name),
                (_, Some((Some(name), _))) if !job.lost.contains_key(&name) => {
                    drop(job.lost.insert(name, Outcomes::without_verdict(status, reason)))
                }
                (_, Some(_)) => return Ok(job.abandoned(status, &format!("in the reference: {reason}"))),
                (_, None) => return Ok(job.abandoned(status, &format!("outside any call, while judging: {reason}"))),
            }
        }
    }

    fn work(&self, slot: usize, jobs: &Mutex<mpsc::Receiver<Job>>, records: &mpsc::SyncSender<Result<Record>>) {
        let mut worker = None;
        while let Some(mut job) = jobs.lock().ok().and_then(|jobs| jobs.recv().ok()) {
            job.dossier = self.dossiers.each_ref().map(|left| left.load(Ordering::Relaxed) > 0);
            let record = match job.refusal() {
                Some(record) => Ok(record),
                None if job.needs_python() || self.ray.is_some() => self.attempt(job, slot, &mut worker),
                None => Ok(run_here(&job)),
            };
            if let Ok(record) = &record
                && !record.reproduce.is_empty()
            {
                let left = &self.dossiers[usize::from(record.has_fault())];
                let _ = left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1));
            }
            if records.send(record).is_err() {
                return;
            }
        }
    }

    /// Hands each job's record to `keep`. Returns early, with false, once `stopping` is set.
    pub fn run(
        &self,
        jobs: impl FnOnce(&mut dyn FnMut(Job) -> bool) + Send + 'static,
        mut keep: impl FnMut(Record) -> Result<()>,
    ) -> Result<bool> {
        let ((offer, queue), (report, records)) = (mpsc::sync_channel(self.workers), mpsc::sync_channel(self.workers));
        let feeder = std::thread::spawn(move || jobs(&mut |job| offer.send(job).is_ok()));
        let queue = Arc::new(Mutex::new(queue));
        let slot = |slot| {
            let (pool, queue, report) = (self.clone(), queue.clone(), report.clone());
            std::thread::spawn(move || pool.work(slot, &queue, &report))
        };
        let threads: Vec<_> = (0..self.workers).map(slot).collect();
        drop(report);
        let finished = loop {
            match records.recv_timeout(Duration::from_millis(50)) {
                _ if self.stopping.load(Ordering::Relaxed) => break Ok(false),
                Ok(record) => {
                    if let Err(cause) = record.and_then(&mut keep) {
                        break Err(cause);
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    let all_well = threads.into_iter().chain([feeder]).all(|thread| thread.join().is_ok());
                    return if all_well {
                        Ok(true)
                    } else {
                        Err(Error("a case stopped lastbit itself; this is a bug in lastbit".into()))
                    };
                }
            }
        };
        self.stopping.store(true, Ordering::Relaxed);
        drop(records);
        process::kill_all();
        finished
    }
}
