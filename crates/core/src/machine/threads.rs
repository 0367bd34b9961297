//! Parallel loops, inside someone else's process, which may have forked.
//!
//! Rayon's iterators compile to several kilobytes for each closure. These loops take `dyn` closures, so they are
//! compiled once.

use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError};

use rayon::prelude::*;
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

/// Cuts `0..count` into ranges, one for each time that a thread takes work.
pub(crate) fn for_each_range(count: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
    let extended = |range: Range<usize>, index: usize| range.start.min(index)..index + 1;
    (0..count).into_par_iter().fold(|| count..count, extended).filter(|range| !range.is_empty()).for_each(work);
}

/// Calls `work` with each index, and with a state from `start` that several indices share.
pub(crate) fn for_each_init<S>(count: usize, start: impl Fn() -> S + Sync, work: impl Fn(&mut S, usize) + Sync) {
    for_each_range(count, &|range| {
        let mut state = start();
        range.for_each(|index| work(&mut state, index));
    });
}

/// [`for_each_init`], which returns the results in order.
pub(crate) fn map_init<S, T: Send>(
    count: usize,
    start: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, usize) -> T + Sync,
) -> Vec<T> {
    collect(count, &|range, keep| {
        let mut state = start();
        range.for_each(|index| keep(index, work(&mut state, index)));
    })
}

pub(crate) fn map<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    map_init(count, || (), |(), index| work(index))
}

/// Passes each index of a range, with its result, to the function that it is given.
type Producer<'a, T> = dyn Fn(Range<usize>, &dyn Fn(usize, T)) + Sync + 'a;

fn collect<T: Send>(count: usize, produce: &Producer<T>) -> Vec<T> {
    let slots: Vec<Mutex<Option<T>>> = (0..count).map(|_| Mutex::new(None)).collect();
    let keep = |index: usize, result| *slots[index].lock().unwrap_or_else(PoisonError::into_inner) = Some(result);
    for_each_range(count, &|range| produce(range, &keep));
    slots.into_iter().map(|slot| slot.into_inner().ok().flatten().expect("every index has a result")).collect()
}

/// Calls `work(index, chunk)` for each `size` items.
pub(crate) fn for_each_chunk<T: Send>(items: &mut [T], size: usize, work: &(dyn Fn(usize, &mut [T]) + Sync)) {
    items.par_chunks_mut(size).enumerate().for_each(|(index, chunk)| work(index, chunk));
}

/// The same for the rows of a matrix, of which a thread takes at least eight.
pub(crate) fn for_each_row(matrix: &mut [f64], columns: usize, work: &(dyn Fn(usize, &mut [f64]) + Sync)) {
    matrix.par_chunks_mut(columns).enumerate().with_min_len(8).for_each(|(index, row)| work(index, row));
}

/// Whether `test` holds for an index. A thread takes at least `min_len` of them.
pub(crate) fn any(count: usize, min_len: usize, test: &(dyn Fn(usize) -> bool + Sync)) -> bool {
    (0..count).into_par_iter().with_min_len(min_len).any(test)
}
