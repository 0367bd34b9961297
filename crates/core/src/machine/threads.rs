//! Threads inside someone else's process, which may have forked.

use std::sync::OnceLock;

/// Runs parallel work. A forked child has none of the threads of rayon's global pool, so it gets a pool of its own.
///
/// The first call names the process that owns the global pool, and must come before any fork.
pub fn with_live_threads<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    static OWNER: OnceLock<u32> = OnceLock::new();
    if *OWNER.get_or_init(std::process::id) == std::process::id() {
        return work();
    }
    rayon::ThreadPoolBuilder::new().build().expect("threads can be started").install(work)
}
