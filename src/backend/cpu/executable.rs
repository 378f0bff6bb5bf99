//! Runs the kernels of a program in order, each on as many threads as it pays for.

use std::sync::Arc;

use smallvec::SmallVec;

use super::cost::Cost;
use super::kernel::{Kernel, KernelArgs, ORIGINS, origin};
use super::memory::{self, Lease};
use super::prefetch::Prefetcher;
use super::schedule;
use super::threads::Threads;
use crate::backend::{Binding, Executable, stop::Stop};
use crate::error::{Error, Result};
use crate::types::Scalar;

/// Where a kernel finds one of its tensors.
#[derive(Clone, Copy)]
pub(super) enum Location {
    /// With the bytes of an element.
    Argument(usize, usize),
    /// At this byte of the run's lease.
    Temporary(usize),
}

pub(super) struct Launch {
    pub kernel: Box<dyn Kernel>,
    pub cost: Cost,
    pub sources: SmallVec<[Location; 4]>,
    pub workers: usize,
}

pub(super) struct Pipeline {
    pub launches: Vec<Launch>,
    pub threads: Arc<Threads>,
    /// The bytes of the temporaries, which come first in the lease.
    pub arena: usize,
    /// The bytes that follow them, for one launch at a time: its partial results, and the scratch of each worker.
    pub workspace: usize,
}

impl Launch {
    pub fn workspace(&self) -> usize {
        self.cost.shared + self.workers * self.cost.scratch
    }

    #[inline(never)]
    unsafe fn run_on(&self, threads: &Threads, call: &KernelArgs<'_>) {
        let run = |seat: usize, task: usize| {
            let scratch = call.shared.wrapping_add(self.cost.shared + seat * self.cost.scratch);
            // SAFETY: the schedule gives each task to one thread when it may start, and each seat has its own scratch.
            unsafe { self.kernel.run(call, task, scratch, &Prefetcher::default()) }
        };
        if self.kernel.waits_for(0).is_some() {
            schedule::in_order(
                threads,
                self.workers,
                self.kernel.tasks(),
                |task| self.kernel.waits_for(task).unwrap_or(0),
                run,
            );
        } else {
            schedule::by_ranges(threads, self.workers, self.kernel.tasks(), run);
        }
    }
}

impl Pipeline {
    #[inline]
    unsafe fn run_launches(
        &self,
        lease: *mut u8,
        arguments: &[Binding<'_>],
        scalars: &[Scalar],
        stop: Stop<'_>,
    ) -> Result<()> {
        let mut call = KernelArgs {
            origins: [std::ptr::null_mut(); ORIGINS],
            scalars,
            shared: lease.wrapping_add(self.arena),
            stop,
        };
        for launch in &self.launches {
            for (start, source) in call.origins.iter_mut().zip(&launch.sources) {
                *start = match *source {
                    Location::Temporary(offset) => lease.wrapping_add(offset),
                    Location::Argument(index, size) => origin(&arguments[index], size),
                };
            }
            let scratch = call.shared.wrapping_add(launch.cost.shared);
            // SAFETY: the origins are the kernel's tensors, and the lease has room for its workspace.
            unsafe {
                if launch.workers > 1 {
                    launch.run_on(&self.threads, &call);
                } else {
                    launch.kernel.run(&call, 0, scratch, &Prefetcher::default());
                }
                if stop.is_set() {
                    return Err(Error::Cancelled);
                }
                if launch.cost.shared > 0 {
                    launch.kernel.finish(&call, scratch);
                }
            }
        }
        Ok(())
    }
}

impl Executable for Pipeline {
    fn scratch_bytes(&self) -> usize {
        self.arena.saturating_add(self.workspace)
    }

    fn footprint(&self) -> usize {
        size_of_val(self)
            + self.launches.iter().map(|launch| size_of_val(launch) + launch.kernel.footprint()).sum::<usize>()
    }

    unsafe fn run_in(&self, arguments: &[Binding<'_>], scalars: &[Scalar], scratch: Option<Binding<'_>>) -> Result<()> {
        let bytes = if scratch.is_some() { 0 } else { self.scratch_bytes() };
        let lease = Lease::new(bytes).ok_or_else(|| memory::exhausted(bytes))?;
        let start = scratch.map_or(lease.as_ptr(), |scratch| origin(&scratch, 1));
        // SAFETY: the caller vouches for the arguments, and the scratch has the size that the launches were planned for.
        Stop::with(|stop| unsafe { self.run_launches(start, arguments, scalars, stop) })
    }
}
