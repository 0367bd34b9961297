//! Runs jobs on workers, and keeps going whatever the code under test does.

mod attempt;
pub mod devices;
pub mod helpers;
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

use lastbit_core::{Error, Result};

use crate::job::{Context, Job};
use crate::record::{Record, Status};
pub use process::{Launch, Worker};

/// How to start the workers.
#[derive(Clone)]
pub struct Pool {
    pub python: PathBuf,
    pub workers: usize,
    /// The variables that show a worker one device. Worker `n` gets those of device `n`, round and round.
    pub devices: Vec<Vec<(String, String)>>,
    /// The address of a Ray cluster, and the resource that each worker takes there.
    pub ray: Option<(String, String)>,
    pub timeout: Duration,
    /// How many more cases may get a folder of their own: those without a failing verdict, and those with one.
    pub case_folders: Arc<[AtomicUsize; 2]>,
    /// Once this is set, the run ends and no worker starts.
    pub stopping: Arc<AtomicBool>,
}

/// For jobs that need no Python.
fn run_here(job: &Job) -> Result<Record> {
    let run = AssertUnwindSafe(|| job.run(&Context { host: None, tell: Rc::new(drop) }));
    std::panic::catch_unwind(run).unwrap_or_else(|_| {
        Ok(job.abandoned(Status::Crashed, &format!("{}: a bug in lastbit itself", job.case.place())))
    })
}

impl Pool {
    fn launch(&self, slot: usize) -> Launch {
        let mut environment = self.devices.get(slot % self.devices.len().max(1)).cloned().unwrap_or_default();
        if self.workers > 1 && self.ray.is_none() {
            let threads = (std::thread::available_parallelism().map_or(1, usize::from) / self.workers).max(1);
            let unset =
                ["RAYON_NUM_THREADS", "OMP_NUM_THREADS"].into_iter().filter(|name| std::env::var_os(name).is_none());
            environment.extend(unset.map(|name| (name.to_string(), threads.to_string())));
        }
        let arguments = match &self.ray {
            Some((address, resource)) => {
                vec!["lastbit._worker.cluster".into(), "relay".into(), address.clone(), resource.clone()]
            }
            None => vec!["lastbit._worker".into()],
        };
        Launch { python: self.python.clone(), arguments, environment }
    }

    fn work(&self, slot: usize, jobs: &Mutex<mpsc::Receiver<Job>>, records: &mpsc::SyncSender<Result<Record>>) {
        let mut worker = None;
        while let Some(mut job) = jobs.lock().ok().and_then(|jobs| jobs.recv().ok()) {
            job.wants_case_folder = self.case_folders.each_ref().map(|left| left.load(Ordering::Relaxed) > 0);
            let record = match job.refusal() {
                Some(record) => Ok(record),
                None if job.needs_python() || self.ray.is_some() => self.attempt(job, slot, &mut worker),
                None => run_here(&job),
            };
            if let Ok(record) = &record
                && !record.reproduce.is_empty()
            {
                let left = &self.case_folders[usize::from(record.has_fault())];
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
                        Err(Error::System("a case stopped lastbit itself; this is a bug in lastbit".into()))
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
