//! How long a search may go on, and how its jobs share the threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// The allowance of one job.
#[derive(Clone, Copy)]
pub(super) enum Allowance {
    /// Counted work, in rough nanoseconds. The outcome does not depend on the machine's speed.
    Work(f64),
    /// A span of time from a start.
    Time(Instant, Duration),
}

impl Allowance {
    /// The share that is used up after `work`.
    pub fn used(self, work: f64) -> f64 {
        match self {
            Allowance::Work(allowed) => work / allowed.max(1.0),
            Allowance::Time(start, span) => start.elapsed().as_secs_f64() / span.as_secs_f64().max(1e-9),
        }
    }

    /// About how much work there is room for.
    pub fn work(self) -> f64 {
        match self {
            Allowance::Work(allowed) => allowed,
            Allowance::Time(_, span) => span.as_nanos() as f64,
        }
    }

    /// An allowance for a job that starts now, of `share` of this one. It never outlasts this one.
    pub fn share(self, share: f64) -> Allowance {
        match self {
            Allowance::Work(allowed) => Allowance::Work(allowed * share),
            Allowance::Time(start, span) => {
                Allowance::Time(Instant::now(), span.mul_f64(share.min(1.0)).min(span.saturating_sub(start.elapsed())))
            }
        }
    }
}

/// The results of `job` for 0 to `count - 1`, in that order whichever thread ran each.
pub(crate) fn in_parallel<T: Send>(threads: usize, count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        numbers.take_while(|&number| number < count).map(|number| (number, job(number))).collect::<Vec<_>>()
    };
    let mut results = std::thread::scope(|scope| {
        // Where a thread cannot be had, the others do its share.
        let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, worker).ok();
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
