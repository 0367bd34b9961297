//! A Python process that takes jobs on its input and reports events on its output.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use lastbit_core::{Error, Result};

use crate::job::{Event, Job};

/// How much of a worker's latest output is kept, in bytes.
const TAIL: usize = 1500;

/// In a worker's output, this ends what the code that ran so far has printed.
const MARK: u8 = 0;

/// A worker may be killed as it starts this many times in a row.
const MAX_STARTS: usize = 50;
const KILLED: &str = "killed by";

/// In a worker: what was printed so far has no place in the reason for a later crash.
pub(super) fn forget_output() {
    let _ = std::io::stderr().write_all(&[MARK]);
}

/// The workers that are alive.
static GROUPS: Mutex<Vec<u32>> = Mutex::new(Vec::new());

/// A worker leads a process group, so that what it started dies with it.
pub(super) fn kill_group(leader: u32) {
    #[cfg(unix)]
    if let Some(group) = rustix::process::Pid::from_raw(leader as i32) {
        let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
    }
}

pub(super) fn kill_all() {
    GROUPS.lock().iter().flat_map(|groups| groups.iter()).for_each(|&leader| kill_group(leader));
}

pub struct Launch {
    pub python: PathBuf,
    /// The module to run, and its arguments.
    pub arguments: Vec<String>,
    pub environment: Vec<(String, String)>,
}

pub struct Worker {
    child: Child,
    input: Option<ChildStdin>,
    lines: Receiver<String>,
    tail: Arc<Mutex<VecDeque<u8>>>,
    listener: JoinHandle<()>,
}

fn describe(status: ExitStatus) -> String {
    #[cfg(unix)]
    if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
        let name = signal_hook::low_level::signal_name(signal).unwrap_or("a signal");
        return format!(
            "{KILLED} {name} (signal {signal}){}",
            if name == "SIGKILL" { ", as when memory runs out" } else { "" }
        );
    }
    format!("the process ended with {status}")
}

impl Worker {
    /// Starts the process and waits for its first line.
    pub fn greet(launch: &Launch) -> Result<(Self, String)> {
        let mut command = Command::new(&launch.python);
        command.arg("-m").args(&launch.arguments).envs(launch.environment.iter().cloned()).env("PYTHONUNBUFFERED", "1");
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let cannot_start = |cause: String, may_lack_it: bool| {
            let advice = "\nThis needs the lastbit Python package; LASTBIT_PYTHON names the Python that has it.";
            let (python, module) = (launch.python.display(), &launch.arguments[0]);
            format!("cannot run {python} -m {module}: {cause}{}", if may_lack_it { advice } else { "" })
        };
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().map_err(|cause| Error::System(cannot_start(cause.to_string(), true)))?;
        GROUPS.lock().iter_mut().for_each(|groups| groups.push(child.id()));
        let (Some(output), Some(mut errors)) = (child.stdout.take(), child.stderr.take()) else {
            unreachable!("both are piped")
        };
        let ((sender, lines), tail) = (mpsc::channel(), Arc::new(Mutex::new(VecDeque::new())));
        std::thread::spawn(move || {
            BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let kept = Arc::clone(&tail);
        let listener = std::thread::spawn(move || {
            let mut bytes = [0; 8192];
            while let (Ok(count @ 1..), Ok(mut tail)) = (errors.read(&mut bytes), kept.lock()) {
                let start = bytes[..count].iter().rposition(|&byte| byte == MARK).inspect(|_| tail.clear());
                tail.extend(&bytes[start.map_or(0, |mark| mark + 1)..count]);
                let surplus = tail.len().saturating_sub(TAIL);
                tail.drain(..surplus);
            }
        });
        let worker = Self { input: child.stdin.take(), child, lines, tail, listener };
        // Whatever Python prints as it starts comes before the protocol does.
        match worker.lines.iter().find(|line| line.starts_with(['"', '{'])) {
            Some(line) => Ok((worker, line)),
            None => {
                let (status, output) = worker.stop();
                let kind = if status.starts_with(KILLED) { Error::Killed } else { Error::System };
                Err(kind(cannot_start(status + &output, output.contains("No module named"))))
            }
        }
    }

    /// Tries again after a signal, since a machine that is short of memory kills whatever starts.
    pub fn start(launch: &Launch, stopping: &AtomicBool) -> Result<Self> {
        let mut started = Self::greet(launch);
        for _ in 1..MAX_STARTS {
            if matches!(started, Err(Error::Killed(_))) && !stopping.load(Ordering::Relaxed) {
                started = Self::greet(launch);
            }
        }
        started.map(|(worker, _)| worker)
    }

    /// A worker that cannot be written to has died, which its next event shows.
    pub fn send(&mut self, job: &Job) {
        if let (Some(input), Ok(line)) = (&mut self.input, serde_json::to_string(job)) {
            let _ = input.write_all((line + "\n").as_bytes());
        }
    }

    pub fn next(&mut self, limit: Option<Duration>) -> Result<Event, RecvTimeoutError> {
        let start = Instant::now();
        loop {
            // A process that it forked may hold the pipe open after the worker's own death.
            match self.lines.recv_timeout(Duration::from_millis(100)) {
                Ok(line) => return serde_json::from_str(&line).map_err(|_| RecvTimeoutError::Disconnected),
                Err(RecvTimeoutError::Timeout) if matches!(self.child.try_wait(), Ok(Some(_))) => {
                    return Err(RecvTimeoutError::Disconnected);
                }
                Err(RecvTimeoutError::Timeout) if limit.is_none_or(|limit| start.elapsed() < limit) => {}
                Err(death) => return Err(death),
            }
        }
    }

    fn wait_until(&mut self, patience: Duration, done: impl Fn(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) && start.elapsed() < patience {
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Leaves it out when the others are killed at once, so that it can be dismissed in good order.
    pub fn spare(&self) {
        GROUPS.lock().iter_mut().for_each(|groups| groups.retain(|&known| known != self.child.id()));
    }

    /// Closes its input, and gives it time to end by itself.
    pub fn dismiss(&mut self, patience: Duration) {
        self.input = None;
        self.wait_until(patience, |worker| matches!(worker.child.try_wait(), Ok(Some(_))));
    }

    /// Ends it. Returns how it ended, and the end of its output as a clause.
    pub fn stop(mut self) -> (String, String) {
        self.wait_until(Duration::from_millis(200), |worker| matches!(worker.child.try_wait(), Ok(Some(_))));
        let status = self.kill();
        self.wait_until(Duration::from_secs(1), |worker| worker.listener.is_finished());
        let bytes: Vec<u8> = self.tail.lock().map(|tail| tail.iter().copied().collect()).unwrap_or_default();
        let output = String::from_utf8_lossy(&bytes);
        (
            status,
            if output.trim().is_empty() { String::new() } else { format!("; its output ends:\n{}", output.trim()) },
        )
    }

    fn kill(&mut self) -> String {
        let leader = self.child.id();
        if let Ok(mut groups) = GROUPS.lock()
            && groups.contains(&leader)
        {
            groups.retain(|&known| known != leader);
            kill_group(leader);
        }
        let _ = self.child.kill();
        self.child.wait().map_or_else(|cause| cause.to_string(), describe)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}
