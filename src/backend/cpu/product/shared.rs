//! Walks the blocks of a large product, whose threads share the packed columns.
//!
//! A *round* takes one block of the batch, one panel of the output and one block of terms. Its blocks of `B` are packed
//! once, into memory that is expected to stay in the L3 cache. Each block of `A` is then packed into the L2 cache by the
//! thread that takes it, and meets them all. So tasks can be small, and threads of unequal speed end together.
//!
//! There is no barrier. Two buffers take turns, and the next round's is filled in the middle of this round's tasks.

use super::loops::{LoopNest, Spot, Visit};
use super::plan::{A, B, BATCH, C, COLUMNS, Plan, ROWS, TERMS};
use crate::backend::cpu::cost::TASKS_A_WORKER;
use crate::backend::cpu::kernel::{Kernel, KernelArgs, share};
use crate::backend::cpu::prefetch::Prefetcher;

/// The tasks for each worker in a round. Few rounds have more, up to [`TASKS_A_WORKER`] in all.
const LEAST_TASKS_A_ROUND: usize = 3;
/// The packing tasks for each worker in a round.
const PACKS_A_WORKER: usize = 2;

pub(super) struct Shared {
    nest: LoopNest,
    /// The blocks in a panel: of columns, and of rows. The last panels may have fewer.
    across: usize,
    down: usize,
    rounds: usize,
    /// The bytes of a packed block of `B`.
    pitch: usize,
    /// The parts into which a panel's columns are cut for packing, and for multiplying.
    packers: usize,
    groups: usize,
    /// The tasks of a round that multiply: one for each block of rows and group of columns.
    multipliers: usize,
    is_alone: bool,
}

enum PanelTask {
    Pack { round: usize, part: usize },
    Multiply { round: usize, part: usize },
}

impl Shared {
    pub fn new(plan: &Plan, nest: LoopNest, workers: usize) -> Shared {
        let [entries, rows, columns, terms] = nest.grids.each_ref().map(|grid| grid.count);
        let ([across, down], is_alone) = (plan.panels, workers == 1);
        let counts = [columns.div_ceil(across), rows.div_ceil(down), terms];
        let rounds = counts.into_iter().fold(entries, usize::saturating_mul);
        // Each further group packs `A` once more.
        let wanted = if is_alone { 1 } else { workers * (TASKS_A_WORKER / rounds).max(LEAST_TASKS_A_ROUND) };
        let groups = wanted.div_ceil(down).min(across);
        let packers = if is_alone { 1 } else { across.min(PACKS_A_WORKER * workers) };
        let (pitch, multipliers) = (plan.pitches[B], down * groups);
        Shared { nest, across, down, rounds, pitch, packers, groups, multipliers, is_alone }
    }

    /// The first task that multiplies in `round`.
    fn start(&self, round: usize) -> usize {
        round.saturating_mul(self.packers + self.multipliers).saturating_add(self.packers)
    }

    fn task(&self, task: usize) -> PanelTask {
        let Some(task) = task.checked_sub(self.packers) else { return PanelTask::Pack { round: 0, part: task } };
        let (period, half) = (self.packers + self.multipliers, self.multipliers / 2);
        match (task / period, task % period) {
            (round, part) if part < half => PanelTask::Multiply { round, part },
            (round, at) if at < half + self.packers => PanelTask::Pack { round: round + 1, part: at - half },
            (round, at) => PanelTask::Multiply { round, part: at - self.packers },
        }
    }

    /// A round's block of the batch and the terms, and the first row and column of its panel.
    fn locate(&self, round: usize) -> (Spot, [usize; 2]) {
        let [_, rows, columns, terms] = self.nest.grids.each_ref().map(|grid| grid.count);
        let (panel, rows, columns) = (round / terms, rows.div_ceil(self.down), columns.div_ceil(self.across));
        let entry = self.nest.locate(BATCH, panel / columns / rows, Spot::default());
        let corner = [panel / columns % rows * self.down, panel % columns * self.across];
        (self.nest.locate(TERMS, round % terms, entry), corner)
    }

    /// One of `parts` parts of the panel of columns that starts at `left`, counted from there. Every panel is cut
    /// alike, so that each buffer of sums belongs to the same task of every round.
    fn columns(&self, left: usize, part: usize, parts: usize) -> std::ops::Range<usize> {
        let part = share(self.across, part, parts);
        part.start..part.end.min(self.nest.grids[COLUMNS].count - left)
    }

    /// The shared memory holds two panels of `B`, and then the sums if they outlast a round.
    fn buffer(&self, call: &KernelArgs<'_>, panel: usize, column: usize) -> *mut u8 {
        call.shared.wrapping_add((panel * self.across + column) * self.pitch)
    }

    unsafe fn pack(&self, call: &KernelArgs<'_>, round: usize, part: usize, scratch: *mut u8) {
        let (origin, [_, left]) = self.locate(round);
        for at in self.columns(left, part, self.packers) {
            let spot = self.nest.locate(COLUMNS, left + at, origin);
            // SAFETY: the grids give a block of `B`, and the round that last read this buffer is over.
            unsafe { self.nest.pack(call, B, &spot, [self.buffer(call, round % 2, at), scratch]) }
        }
    }

    unsafe fn multiply(&self, call: &KernelArgs<'_>, round: usize, part: usize, scratch: *mut u8) {
        let (nest, prefetcher, (origin, [top, left])) = (&self.nest, &Prefetcher::default(), self.locate(round));
        let (down, columns) = (part / self.groups, self.columns(left, part % self.groups, self.groups));
        if top + down >= nest.grids[ROWS].count || columns.is_empty() {
            return;
        }
        let (row, buffers) = (nest.locate(ROWS, top + down, origin), nest.buffers(scratch));
        let (mut visit, terms) = (Visit::default(), nest.grids[TERMS].count);
        (visit.done, visit.terms) = (round % terms, terms);
        let sums = if terms > 1 { self.buffer(call, 2, 0) } else { buffers[C] };
        // SAFETY: the grids give blocks of the tensors. This round's `B` is packed, and the round before is done with
        // this part of the output and of the sums.
        unsafe {
            let a = nest.load(call, A, &row, [buffers[A], scratch], prefetcher);
            for at in columns {
                visit.spot = nest.locate(COLUMNS, left + at, row);
                let (b, c) = (self.buffer(call, round % 2, at), nest.sums_at(sums, down * self.across + at));
                nest.await_epilogue(call, &visit, prefetcher);
                nest.multiply(call, &visit, ([a, b], c), scratch, prefetcher);
            }
        }
    }
}

impl Kernel for Shared {
    fn tasks(&self) -> usize {
        if self.is_alone { 1 } else { self.start(self.rounds) }
    }

    fn footprint(&self) -> usize {
        size_of_val(self) - size_of_val(&self.nest) + self.nest.footprint()
    }

    fn waits_for(&self, task: usize) -> Option<usize> {
        Some(match self.task(task) {
            PanelTask::Pack { round: 0 | 1, .. } => 0,
            PanelTask::Pack { round, .. } => self.start(round - 1),
            PanelTask::Multiply { round: 0, .. } => self.packers,
            PanelTask::Multiply { round, .. } => {
                let packed = self.start(round - 1) + self.multipliers / 2 + self.packers;
                packed.max(task + 1 - self.packers - self.multipliers)
            }
        })
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, _: &Prefetcher<'a>) {
        let tasks = if self.is_alone { 0..self.start(self.rounds) } else { task..task + 1 };
        for task in tasks.take_while(|_| !call.stop.is_set()) {
            // SAFETY: as the caller vouches.
            unsafe {
                match self.task(task) {
                    PanelTask::Pack { round, .. } if round == self.rounds => {}
                    PanelTask::Pack { round, part } => self.pack(call, round, part, scratch),
                    PanelTask::Multiply { round, part } => self.multiply(call, round, part, scratch),
                }
            }
        }
    }
}
