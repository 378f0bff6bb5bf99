//! What the kernel families have in common: a compiled kernel, which threads run task by task.

use super::prefetch::{Pattern, Prefetcher};
use super::tiling::Offsets;
use crate::backend::{Binding, Memory, stop::Stop};
use crate::program::sweep::{MOST_EXTRAS, MOST_SCORES};
use crate::types::Scalar;

/// The most tensors of any kernel, which are those of a sweep: its factors, its extras, and its values and output or its
/// two outputs.
pub(super) const ORIGINS: usize = 2 * MOST_SCORES + MOST_EXTRAS + 2;

/// The address of an argument whose elements have `size` bytes.
#[inline(always)]
pub(super) fn origin(argument: &Binding<'_>, size: usize) -> *mut u8 {
    let Memory::Host(start) = argument.memory else { unreachable!("arguments are on this device") };
    start.wrapping_add(argument.offset * size)
}

/// The tensors and scalars of one run.
#[derive(Clone, Copy)]
pub(super) struct KernelArgs<'a> {
    /// In the order of `Step::accesses`.
    pub origins: [*mut u8; ORIGINS],
    pub scalars: &'a [Scalar],
    /// `Cost::shared` bytes.
    pub shared: *mut u8,
    /// Once it is set, tasks may end early, and the output is unspecified.
    pub stop: Stop<'a>,
}

// SAFETY: the tasks that share a call write disjoint elements, and read none that another writes.
unsafe impl Sync for KernelArgs<'_> {}

impl KernelArgs<'_> {
    #[inline]
    pub fn at(&self, tensor: usize, offsets: &Offsets) -> *mut u8 {
        self.origins[tensor].wrapping_offset(offsets[tensor])
    }

    /// Has `prefetcher` ask for the `patterns` of the block at `next` over the next `cycles`, if there are any.
    #[inline]
    pub fn prefetch<'p>(
        &self,
        prefetcher: &Prefetcher<'p>,
        (patterns, cycles): (&'p [Pattern], usize),
        next: impl FnOnce() -> Offsets,
    ) {
        if !patterns.is_empty() {
            let offsets = next();
            prefetcher.aim(patterns, |tensor| self.at(tensor, &offsets), cycles);
        }
    }
}

/// A compiled group. Its results do not depend on which thread runs a task, or on how many workers it is cut for.
pub(super) trait Kernel: Send + Sync {
    /// A kernel that was cut for one worker has one task.
    fn tasks(&self) -> usize;

    /// About the bytes that the kernel holds.
    fn footprint(&self) -> usize;

    /// How many of the first tasks must be done before `task` starts. `None` for a kernel whose tasks are independent.
    fn waits_for(&self, _task: usize) -> Option<usize> {
        None
    }

    /// # Safety
    /// `task` is below `tasks()`, those that it waits for are done, and no other thread runs it.
    /// `call` holds the step's tensors. `scratch` has
    /// `Cost::scratch` bytes that start on a cache line and have been written before. `prefetcher` holds the lines
    /// that an enclosing kernel wants next.
    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, prefetcher: &Prefetcher<'a>);

    /// Merges the partial results of a split sum, once all tasks are done.
    ///
    /// # Safety
    /// As for `run`.
    unsafe fn finish(&self, _call: &KernelArgs<'_>, _scratch: *mut u8) {}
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
