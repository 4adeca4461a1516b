//! Shares replays among the machine's cores.

use std::num::NonZero;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use parking_lot::Mutex;

/// Finding this reads the cgroup's files, so it is done once.
static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));

/// Returns the result of `work` for each item, in the items' order.
pub fn map_in_parallel<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> U + Sync) -> Vec<U> {
    let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let take_turns = || {
        loop {
            let index = next.fetch_add(1, Relaxed);
            let Some(result) = items.get(index).map(&work) else { return };
            results.lock().push((index, result));
        }
    };
    thread::scope(|scope| {
        for _ in 1..items.len().min(*CORES) {
            // If the system has no more threads, those that it has do all the work.
            let _ = thread::Builder::new().spawn_scoped(scope, take_turns);
        }
        take_turns();
    });
    let mut results = results.into_inner();
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}
