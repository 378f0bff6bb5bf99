//! Jobs on threads of their own. A pool's threads would steal other work while a job holds a lock.

use std::sync::atomic::{AtomicUsize, Ordering};

/// As much as a main thread has: NVRTC recurses deeply.
const STACK_BYTES: usize = 8 << 20;

/// The results of `job` for 0 to `count - 1`, in that order whichever thread ran each.
pub(crate) fn in_parallel<T: Send>(threads: usize, count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        numbers.take_while(|&number| number < count).map(|number| (number, job(number))).collect::<Vec<_>>()
    };
    let mut results = std::thread::scope(|scope| {
        // Where a thread cannot be had, the others do its share.
        let spawn = |_| std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, worker).ok();
        let helpers: Vec<_> = (1..threads.min(count)).filter_map(spawn).collect();
        let mut results = worker();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|&(number, _)| number);
    results.into_iter().map(|(_, result)| result).collect()
}
