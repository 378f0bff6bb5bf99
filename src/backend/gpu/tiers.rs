//! A program that starts on generic kernels, and gets specialised ones from another thread once it has earned them.
//!
//! Both tiers obey the same schedules, so no result shows which one ran.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::background::{self, Compilation};
use crate::backend::{Binding, CompileOptions, Executable};
use crate::error::Result;
use crate::program::Program;
use crate::types::Scalar;

/// A program has earned its kernels once the generic ones have lost it this many modelled nanoseconds over two or more
/// runs. Compiling takes far longer, but on an idle core. The caller only waits while the driver loads a kernel, and on
/// an H200 that takes about this long.
const EARNING_NANOSECONDS: u64 = 500_000;
/// The same for a program that has run once, and may never run again.
const EARNING_AT_ONCE_NANOSECONDS: u64 = 5_000_000;

/// Compiling a kernel takes about this long. A group that would lose more in one generic run is specialised at once.
const COMPILE_SECONDS: f64 = 0.3;
/// A group stays on generic kernels if they lose it less than this in a run, or less than this share of its time.
const LEAST_LOSS_SECONDS: f64 = 1e-6;
const LEAST_LOSS_SHARE: f64 = 0.05;
/// The generic kernels' model knows little of layouts, and on an H200 they took up to four times its time. So a group that
/// runs for this long counts as losing at least this share.
const LONG_SECONDS: f64 = 20e-6;
const DOUBTED_SHARE: f64 = 0.1;

/// The bytes of workspace that generic kernels may take; `None` if `options` rule them out.
pub(crate) fn room(program: &Program, options: CompileOptions) -> Option<usize> {
    let spare = options.memory_limit.map_or(usize::MAX, |limit| limit.saturating_sub(program.peak()));
    // A larger workspace is leased beside the program's own.
    (!options.specialize && !options.tune).then(|| spare.max(program.workspace()))
}

/// The seconds that a group loses in a run on generic kernels: 0 if specialising is not worth it, and `None` if it is
/// worth waiting for.
pub(crate) fn loss(generic: f64, specialized: f64) -> Option<f64> {
    let doubt = if specialized >= LONG_SECONDS { DOUBTED_SHARE * specialized } else { 0.0 };
    let loss = (generic - specialized).max(doubt.min(0.5 * COMPILE_SECONDS));
    (loss < COMPILE_SECONDS).then_some(if loss < LEAST_LOSS_SECONDS.max(LEAST_LOSS_SHARE * specialized) {
        0.0
    } else {
        loss
    })
}

/// Makes the specialised tier.
pub(crate) trait Specializer: Send + Sync {
    /// Groups that lose no more than `tolerated` seconds in a run stay on their generic kernels.
    fn specialize(&self, tolerated: f64) -> Result<Box<dyn Executable>>;

    /// Whether an earlier process has left the kernels on disk, so that they cost next to nothing.
    fn is_stored(&self) -> bool {
        false
    }

    /// Whether the work that is queued now is being recorded, to be replayed with the very same kernels.
    fn is_recorded(&self) -> bool {
        false
    }

    /// Roughly the host bytes that it holds.
    fn footprint(&self) -> usize;
}

struct Shared {
    specializer: Box<dyn Specializer>,
    /// The number of runs before the program was wholly specialised.
    runs: AtomicU64,
}

/// The program with some or all of its groups specialised.
struct Upgrade {
    shared: Arc<Shared>,
    tolerated: f64,
    /// The modelled nanoseconds that a run gains for each group that this has to compile.
    gain: u64,
    /// `None` if specialising failed. The generic kernels then stay.
    executable: OnceLock<Option<Box<dyn Executable>>>,
}

impl Compilation for Upgrade {
    fn urgency(&self) -> u64 {
        self.gain.saturating_mul(self.shared.runs.load(Ordering::Relaxed))
    }

    fn run(&self) {
        let specialize = || self.shared.specializer.specialize(self.tolerated);
        self.executable
            .get_or_init(|| specialize().inspect_err(|error| tracing::debug!(%error, "generic kernels stay")).ok());
    }
}

impl Upgrade {
    fn ready(&self) -> Option<&dyn Executable> {
        self.executable.get()?.as_deref()
    }
}

pub(crate) struct Tiered {
    generic: Box<dyn Executable>,
    /// If one group has most of the loss, that group alone. Its kernel is then not queued behind other programs' minor ones.
    partial: Option<Arc<Upgrade>>,
    whole: Arc<Upgrade>,
    /// The number of the run that earns the upgrades.
    earning_run: u64,
}

impl Tiered {
    /// `losses` are the seconds that each group loses in a run of `generic`.
    pub fn new(generic: Box<dyn Executable>, specializer: Box<dyn Specializer>, mut losses: Vec<f64>) -> Tiered {
        let nanoseconds = |seconds: f64| ((seconds * 1e9) as u64).max(1);
        losses.retain(|&loss| loss > 0.0);
        losses.sort_by(|x, y| y.total_cmp(x));
        let total = nanoseconds(losses.iter().sum());
        let earning_run =
            if total >= EARNING_AT_ONCE_NANOSECONDS { 1 } else { EARNING_NANOSECONDS.div_ceil(total).max(2) };
        let shared = Arc::new(Shared { specializer, runs: AtomicU64::new(0) });
        let upgrade = |tolerated: f64, losses: &[f64]| {
            let gain = nanoseconds(losses.iter().sum::<f64>() / losses.len() as f64);
            Arc::new(Upgrade { shared: Arc::clone(&shared), tolerated, gain, executable: OnceLock::new() })
        };
        let (partial, rest) = match &losses[..] {
            [worst, rest @ ..] if !rest.is_empty() && *worst > rest.iter().sum() => {
                (Some(upgrade(rest[0], &[*worst])), rest)
            }
            all => (None, all),
        };
        Tiered { generic, partial, whole: upgrade(0.0, rest), earning_run }
    }

    fn count_run(&self) {
        let shared = &self.whole.shared;
        let run = shared.runs.fetch_add(1, Ordering::Relaxed) + 1;
        let job = |upgrade: &Arc<Upgrade>| Arc::downgrade(upgrade) as _;
        if run == 1 && shared.specializer.is_stored() {
            background::submit(job(&self.whole));
        } else if run == self.earning_run {
            self.partial.iter().chain([&self.whole]).map(job).for_each(background::submit);
        } else if run == 1 {
            background::postpone(job(&self.whole));
        }
    }
}

impl Executable for Tiered {
    fn scratch_bytes(&self) -> usize {
        self.generic.scratch_bytes()
    }

    fn footprint(&self) -> usize {
        // Each upgrade is about as large as the generic tier.
        (2 + usize::from(self.partial.is_some())) * self.generic.footprint() + self.whole.shared.specializer.footprint()
    }

    #[inline]
    unsafe fn run_in(&self, arguments: &[Binding<'_>], scalars: &[Scalar], scratch: Option<Binding<'_>>) -> Result<()> {
        let is_pending = self.whole.executable.get().is_none();
        if is_pending && self.whole.shared.specializer.is_recorded() {
            self.whole.run();
        }
        let tier = self.whole.ready().or_else(|| self.partial.as_ref()?.ready()).unwrap_or(&*self.generic);
        // SAFETY: the caller's promises. All tiers run the same program, and want the same scratch.
        let queued = unsafe { tier.run_in(arguments, scalars, scratch) };
        if is_pending {
            self.count_run();
        }
        queued
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::backend::gpu::lock;

    /// Notes each run by the loss that its tier tolerates.
    struct Noting(Arc<Mutex<Vec<f64>>>, f64);

    impl Executable for Noting {
        unsafe fn run_in(&self, _: &[Binding<'_>], _: &[Scalar], _: Option<Binding<'_>>) -> Result<()> {
            lock(&self.0).push(self.1);
            Ok(())
        }
    }

    impl Specializer for Noting {
        fn specialize(&self, tolerated: f64) -> Result<Box<dyn Executable>> {
            Ok(Box::new(Noting(Arc::clone(&self.0), tolerated)))
        }

        fn footprint(&self) -> usize {
            0
        }
    }

    #[test]
    fn a_run_takes_the_best_tier_that_is_ready() {
        let runs = Arc::default();
        let noting = || Box::new(Noting(Arc::clone(&runs), f64::INFINITY));
        let tiered = Tiered::new(noting(), noting(), vec![2e-6, 0.0, 9e-6, 3e-6]);
        // So many runs have been counted that none of these starts a thread.
        tiered.whole.shared.runs.store(tiered.earning_run, Ordering::Relaxed);
        for upgrade in [None, tiered.partial.as_ref(), Some(&tiered.whole)] {
            upgrade.inspect(|upgrade| upgrade.run());
            // SAFETY: these executables touch no memory.
            unsafe { tiered.run_in(&[], &[], None) }.unwrap();
        }
        assert_eq!(*lock(&runs), [f64::INFINITY, 3e-6, 0.0]);
        assert!(Tiered::new(noting(), noting(), vec![4e-6, 3e-6, 2e-6]).partial.is_none());
    }
}
