//! Threads inside someone else's process, which may have forked.

use std::sync::{Mutex, OnceLock};

use rayon::{ThreadPool, ThreadPoolBuilder};

/// Idle pools, each with its process. Use only `try_lock`: after a fork, the thread that holds it may be gone.
static IDLE: Mutex<Vec<(u32, ThreadPool)>> = Mutex::new(Vec::new());

/// Runs parallel work. A forked child has none of the threads of rayon's global pool, so it gets a pool of its own.
/// Work that waits for a kernel keeps its pool, and what that kernel calls gets another.
///
/// The first call names the process that owns the global pool, and must come before any fork.
pub fn with_live_threads<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    static OWNER: OnceLock<u32> = OnceLock::new();
    let process = std::process::id();
    if *OWNER.get_or_init(|| process) == process {
        return work();
    }
    let idle = IDLE.try_lock().ok().and_then(|mut idle| idle.pop_if(|own| own.0 == process));
    let pool = idle.map_or_else(|| ThreadPoolBuilder::new().build().expect("threads can be started"), |own| own.1);
    let result = pool.install(work);
    if let Ok(mut idle) = IDLE.try_lock() {
        idle.push((process, pool));
    }
    result
}
