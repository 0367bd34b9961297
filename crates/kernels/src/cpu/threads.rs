//! Shares tasks between the calling thread and helpers from rayon's pool.
//!
//! Rayon's own scopes put the caller to sleep, and wait for every helper to wake. For a kernel of a few hundred
//! microseconds that doubles the time. Here the caller starts at once and waits only for tasks that a helper has
//! begun, so the kernels also run in a forked child, whose pool has no threads.
#![expect(unsafe_code, reason = "a helper that wakes late outlives the tasks, so they cannot be lent to it safely")]

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

thread_local! {
    /// Whether this thread is running a task, and the other threads have tasks of their own.
    static IN_TASK: Cell<bool> = const { Cell::new(false) };
}

/// How many threads new tasks would be shared between.
pub(super) fn available() -> usize {
    if IN_TASK.get() { 1 } else { rayon::current_num_threads() }
}

/// Calls `work(index, chunk)` for each `size` items of `items`.
pub(super) fn for_each_chunk<T: Send>(items: &mut [T], size: usize, work: &(dyn Fn(usize, &mut [T]) + Sync)) {
    for_each(items.chunks_mut(size), work);
}

/// Calls `work(index, piece)` for each of `pieces`.
pub(super) fn for_each<'a, T: Send + 'a>(
    pieces: impl Iterator<Item = &'a mut [T]>,
    work: &(dyn Fn(usize, &mut [T]) + Sync),
) {
    let pieces: Vec<_> = pieces.map(Mutex::new).collect();
    run(pieces.len(), &|index| work(index, &mut pieces[index].lock().unwrap_or_else(PoisonError::into_inner)));
}

type Task<'a> = dyn Fn(usize) + Sync + 'a;

struct Batch {
    /// Dangles once every task is finished.
    task: *const Task<'static>,
    /// Each thread starts on a stretch of its own, since neighbouring tasks share pages: the next index, and the end.
    stretches: Vec<(AtomicUsize, usize)>,
    finished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: the pointer stands for a shared reference to something `Sync`.
unsafe impl Send for Batch {}
unsafe impl Sync for Batch {}

fn run(count: usize, task: &Task) {
    let threads = if count > 1 { available().min(count) } else { 1 };
    if threads == 1 {
        return (0..count).for_each(task);
    }
    let boundary = |thread: usize| thread * count / threads;
    let batch = Arc::new(Batch {
        // SAFETY: only the lifetime changes, and `Batch::work` does not use the pointer after this function returns.
        task: unsafe { std::mem::transmute::<*const Task, *const Task<'static>>(task) },
        stretches: (0..threads).map(|thread| (boundary(thread).into(), boundary(thread + 1))).collect(),
        finished: 0.into(),
        panic: Mutex::new(None),
    });
    for thread in 1..threads {
        let batch = Arc::clone(&batch);
        rayon::spawn(move || batch.work(thread, count));
    }
    batch.work(0, count);
    while batch.finished.load(Ordering::Acquire) < count {
        std::thread::yield_now();
    }
    let panic = batch.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
    if let Some(panic) = panic {
        resume_unwind(panic);
    }
}

impl Batch {
    fn work(&self, thread: usize, count: usize) {
        // With few tasks for each thread, idle threads may help inside a task.
        let was_in_task = IN_TASK.replace(count >= available());
        for (next, end) in self.stretches.iter().cycle().skip(thread).take(self.stretches.len()) {
            while let index = next.fetch_add(1, Ordering::Relaxed)
                && index < *end
            {
                // SAFETY: this index is not yet counted as finished, so `run` is still waiting, and holds the task.
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.task)(index) })) {
                    *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
                }
                self.finished.fetch_add(1, Ordering::Release);
            }
        }
        IN_TASK.set(was_in_task);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_when_nested() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(5).build().unwrap();
        for count in 0..200 {
            let mut visits = vec![0; count * 7];
            pool.install(|| {
                for_each_chunk(&mut visits, 7, &|index, chunk| for_each_chunk(chunk, 1, &|_, one| one[0] += index + 1))
            });
            assert!(visits.iter().enumerate().all(|(place, &visit)| visit == place / 7 + 1));
        }
    }

    #[test]
    #[should_panic(expected = "task 40")]
    fn a_panic_reaches_the_caller() {
        run(50, &|index| assert!(index != 40, "task {index}"));
    }
}
