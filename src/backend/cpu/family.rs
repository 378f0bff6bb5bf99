//! What the kernel families have in common: a price, and a job of tasks.

use super::ahead::Ahead;
use super::tiling::{Offsets, TENSORS};
use crate::backend::{Binding, Memory, stop::Stop};
use crate::program::{Access, Place};
use crate::types::Scalar;

/// The bytes of a cache line.
pub(super) const LINE: usize = 64;

/// The work, in cycles, that pays for one more thread.
const CYCLES_A_WORKER: f64 = 60_000.0;

/// The modelled cost of a job. No field depends on the number of threads.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Price {
    pub family: &'static str,
    /// On one core.
    pub cycles: f64,
    /// The bytes that each thread needs.
    pub scratch: usize,
    /// The bytes that the threads share: partial results, or packed boxes.
    pub shared: usize,
    /// The most threads that have a task.
    pub tasks: usize,
    /// The bytes of the tensors.
    pub bytes: f64,
}

impl Price {
    /// The most threads that the job may use: as many as its time pays for, with less scratch than it has data.
    pub fn workers(&self) -> usize {
        let by_time = self.cycles / CYCLES_A_WORKER;
        let by_memory = (self.bytes / 2.0).max(self.cycles / 8.0) / self.scratch.max(1) as f64;
        (by_time.min(by_memory) as usize).min(self.tasks).max(1)
    }

    /// How many tasks to make. Several for each worker even out their speeds.
    pub fn tasks_for(&self, workers: usize) -> usize {
        if workers == 1 { 1 } else { self.tasks.min(16 * workers) }
    }
}

/// The cycles that it takes to bring `bytes` of a tensor to or from the core, `run` bytes at a time.
pub(super) fn traffic(access: &Access, footprint: f64, bytes: f64, run: usize) -> f64 {
    let cycles_a_line = match (access.place, footprint) {
        (Place::Local(_), _) | (_, ..131_072.0) => 1.0,
        (_, ..8e6) => 4.0,
        _ => 8.0,
    };
    // A run wastes part of a line at its ends, and the prefetcher needs a few lines to find it.
    let start = if cycles_a_line > 1.0 { 1.0 } else { 0.0 };
    bytes * cycles_a_line * (1.0 / LINE as f64 + start / run.max(1) as f64)
}

/// The address of an argument whose elements have `size` bytes.
#[inline(always)]
pub(super) fn origin(argument: &Binding<'_>, size: usize) -> *mut u8 {
    let Memory::Host(start) = argument.memory else { unreachable!("arguments are on this device") };
    start.wrapping_add(argument.offset * size)
}

/// The tensors and scalars of one run.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    /// In the order of `Step::accesses`.
    pub origins: [*mut u8; TENSORS],
    pub scalars: &'a [Scalar],
    /// [`Price::shared`] bytes.
    pub shared: *mut u8,
    /// Once it is set, tasks may end early, and the output is unspecified.
    pub stop: Stop<'a>,
}

// SAFETY: the tasks that share a call write disjoint elements, and read none that another writes.
unsafe impl Sync for Call<'_> {}

impl Call<'_> {
    #[inline]
    pub fn at(&self, tensor: usize, offsets: &Offsets) -> *mut u8 {
        self.origins[tensor].wrapping_offset(offsets[tensor])
    }
}

/// A compiled group. Its results do not depend on which thread runs a task, or on how many workers it is cut for.
pub(super) trait Job: Send + Sync {
    /// A job that was cut for one worker has one task.
    fn tasks(&self) -> usize;

    /// How many of the first tasks must be done before `task` starts. `None` for a job whose tasks are independent.
    fn waits_for(&self, _task: usize) -> Option<usize> {
        None
    }

    /// # Safety
    /// `task` is below `tasks()`, those that it waits for are done, and no other thread runs it.
    /// `call` holds the step's tensors. `scratch` has
    /// [`Price::scratch`] bytes that start on a cache line and have been written before. `ahead` holds the lines
    /// that an enclosing job wants next.
    unsafe fn run<'a>(&'a self, call: &Call<'_>, task: usize, scratch: *mut u8, ahead: &Ahead<'a>);

    /// Merges the partial results of a split sum, once all tasks are done.
    ///
    /// # Safety
    /// As for `run`.
    unsafe fn finish(&self, _call: &Call<'_>, _scratch: *mut u8) {}
}

/// Part `part` of `0..count`, cut into `parts` even ranges.
#[inline]
pub(super) fn share(count: usize, part: usize, parts: usize) -> std::ops::Range<usize> {
    if parts == 1 {
        return 0..count;
    }
    let start = |part: usize| part * (count / parts) + part.min(count % parts);
    start(part)..start(part + 1)
}

/// How a sum over boxes is split between tasks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Split {
    pub parts: usize,
    /// The boxes in each part but the last.
    pub each: usize,
}

impl Split {
    /// Splits `boxes` if the output, of `bytes` in `tasks` pieces, is too small to occupy many cores for `cycles`.
    pub fn new(boxes: usize, tasks: usize, bytes: usize, cycles: f64) -> Split {
        let by_time = (cycles / CYCLES_A_WORKER) as usize;
        let by_memory = ((cycles / 24.0) as usize).min(1 << 21) / bytes.max(1);
        let wanted = (by_time.min(64) / tasks).min(by_memory).min(boxes / 2);
        // With an even number of boxes in a part, sums of equal integers stay exact for one more bit.
        let each = if wanted < 2 { boxes } else { boxes.div_ceil(wanted).next_multiple_of(2) };
        Split { parts: boxes.div_ceil(each), each }
    }

    pub fn boxes(&self, part: usize, count: usize) -> std::ops::Range<usize> {
        part * self.each..count.min((part + 1).saturating_mul(self.each))
    }
}
