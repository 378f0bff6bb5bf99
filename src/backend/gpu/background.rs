//! The threads that compile kernels behind the caller.
//!
//! They start when there is work and end when there is none. A process that exits abandons the waiting jobs. It must not
//! tear a compiler down under a running one, so [`guard_exit`] stops those first; a compiler that asks [`is_exiting`]
//! ends within milliseconds. The child of a fork has none of the threads, and starts with no jobs.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, Weak};

use super::lock;

/// The most threads, however many cores there are. Each compiler takes about a hundred megabytes.
const MOST_THREADS: usize = 12;

pub(crate) trait Compilation: Send + Sync {
    /// The job with the highest figure goes first. It may grow while the job waits.
    fn urgency(&self) -> u64;

    /// Does the work, unless it has been done.
    fn run(&self);
}

struct Pool {
    waiting: Vec<Weak<dyn Compilation>>,
    /// Jobs that only run if [`finish`] is called.
    postponed: Vec<Weak<dyn Compilation>>,
    threads: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { waiting: Vec::new(), postponed: Vec::new(), threads: 0 });
static THREAD_ENDED: Condvar = Condvar::new();
/// The process that the pool belongs to; 0 before its first use.
static PROCESS: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
    static LAST_GUARD: LastGuard = const { LastGuard };
}

/// Guards the exit once more as a thread ends. The thread that exits the process drops its own values before any of the
/// libraries' destructors run, so this guard comes before those that a compiler has registered only just now.
struct LastGuard;

impl Drop for LastGuard {
    fn drop(&mut self) {
        guard_exit();
    }
}

/// `None` in the child of a fork, where a thread that no longer exists may hold the lock.
fn pool() -> Option<MutexGuard<'static, Pool>> {
    let own = std::process::id();
    let owner =
        PROCESS.compare_exchange(0, own, Ordering::Relaxed, Ordering::Relaxed).map_or_else(|owner| owner, |_| own);
    (owner == own).then(|| lock(&POOL))
}

/// Whether this is one of the background threads.
pub(crate) fn is_worker() -> bool {
    IS_WORKER.get()
}

/// Whether the process is ending, so that background work is to be given up.
pub(crate) fn is_exiting() -> bool {
    EXITING.load(Ordering::Relaxed)
}

/// Makes the process stop the background threads when it exits, before it runs the destructors that libraries have
/// registered so far. Libraries register more as they first do something, so this is to be called after that too.
pub(crate) fn guard_exit() {
    extern "C" fn stop() {
        EXITING.store(true, Ordering::Relaxed);
        if let Some(pool) = pool().filter(|_| !is_worker()) {
            drop(wait_for_threads(pool));
        }
    }
    unsafe extern "C" {
        safe fn atexit(callback: extern "C" fn()) -> std::ffi::c_int;
    }
    /// More than the calls that a few compilations make. Later ones register nothing new.
    const MOST_GUARDS: u32 = 4096;
    static GUARDS: AtomicU32 = AtomicU32::new(0);
    if GUARDS
        .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |count| (count < MOST_GUARDS).then_some(count + 1))
        .is_ok()
    {
        atexit(stop);
    }
}

fn wait_for_threads(pool: MutexGuard<'static, Pool>) -> MutexGuard<'static, Pool> {
    THREAD_ENDED.wait_while(pool, |pool| pool.threads > 0).unwrap_or_else(PoisonError::into_inner)
}

/// Adds `job` to `jobs`, and now and then drops those whose plans are gone.
fn remember(jobs: &mut Vec<Weak<dyn Compilation>>, job: Weak<dyn Compilation>) {
    if jobs.len() == jobs.capacity() {
        jobs.retain(|job| job.strong_count() > 0);
        jobs.reserve(jobs.len());
    }
    jobs.push(job);
}

/// Starts one more thread, if there may be one. A quarter of the cores are left to the caller.
fn start_thread(pool: &mut Pool) {
    static MOST: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
        (std::thread::available_parallelism().map_or(1, usize::from) * 3 / 4).clamp(1, MOST_THREADS)
    });
    if pool.threads < *MOST && !is_exiting() {
        guard_exit();
        pool.threads += usize::from(std::thread::Builder::new().name("einfold-compile".into()).spawn(work).is_ok());
    }
}

fn work() {
    IS_WORKER.set(true);
    loop {
        let mut pool = lock(&POOL);
        // A plan may be dropped meanwhile, which leaves these the last references. They go after the lock does.
        let mut jobs: Vec<_> = pool.waiting.drain(..).filter_map(|job| job.upgrade()).collect();
        let next = (0..jobs.len())
            .max_by_key(|&at| jobs[at].urgency())
            .filter(|_| !is_exiting())
            .map(|at| jobs.swap_remove(at));
        pool.waiting.extend(jobs.iter().map(std::sync::Arc::downgrade));
        let Some(job) = next else {
            pool.threads -= 1;
            drop(pool);
            return THREAD_ENDED.notify_all();
        };
        drop(pool);
        // A job that panics leaves its plan on the generic kernels.
        drop(catch_unwind(AssertUnwindSafe(move || {
            drop(jobs);
            job.run();
        })));
    }
}

/// Runs `job` on a background thread, unless it is dropped first.
pub(crate) fn submit(job: Weak<dyn Compilation>) {
    // The first use of the value has it dropped later. That fails only on a thread that is already ending.
    LAST_GUARD.try_with(|_| ()).ok();
    if let Some(mut pool) = pool() {
        remember(&mut pool.waiting, job);
        start_thread(&mut pool);
    }
}

/// Keeps `job` for [`finish`].
pub(crate) fn postpone(job: Weak<dyn Compilation>) {
    if let Some(mut pool) = pool() {
        remember(&mut pool.postponed, job);
    }
}

/// Runs the postponed jobs too, and returns when all are done.
pub(crate) fn finish() {
    let Some(mut pool) = pool() else { return };
    let postponed = std::mem::take(&mut pool.postponed);
    drop(pool);
    postponed.into_iter().for_each(submit);
    drop(wait_for_threads(lock(&POOL)));
}
