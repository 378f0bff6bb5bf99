//! A gather that only copies whole rows, each straight from where its positions say to the output.

use super::cost::{BLOCK_CYCLES, Cost, MEMORY_BYTES_A_CYCLE, START_CYCLES};
use super::gather::Row;
use super::jump::{Jump, Jumps, Walk};
use super::kernel::{Kernel, KernelArgs, share};
use super::prefetch::Prefetcher;
use super::tiling::{BlockGrid, Offsets, Tiling, volume};
use crate::program::Step;

/// Shorter rows are better picked element by element.
const FEWEST_BYTES: usize = 32;
/// The most rows in a block, and the most bytes of each.
const ROWS: usize = 64;
const ROW_BYTES: usize = 1 << 16;
/// A row is asked of the memory so many rows before it is copied.
const ROWS_AHEAD: usize = 8;
/// The cycles to find a row and to start its copy.
const ROW_CYCLES: f64 = 12.0;

pub(super) struct Plan {
    /// The axis of a row comes first, and then that of a block's rows.
    tiling: Tiling,
    pub cost: Cost,
}

impl Plan {
    /// `None` unless the step copies rows that are contiguous at both ends.
    pub fn new(step: &Step) -> Option<Plan> {
        let last = step.kept.checked_sub(1).filter(|&last| last > 0 && step.terms() == 1)?;
        let (input, size) = (step.inputs.first()?, step.output.dtype.size());
        let is_copy = step.term.is_identity() && step.epilogue.is_identity() && input.is_plain() && !input.conjugate;
        let keeps_bits = input.access.dtype == step.output.dtype && step.output.dtype.accumulator() == step.compute;
        let is_row = |(at, access): (usize, &crate::program::Access)| {
            access.strides[last] == isize::from(at == 0 || at == step.inputs.len())
        };
        if !is_copy
            || !keeps_bits
            || !step.accesses().enumerate().all(is_row)
            || step.extents[last] * size < FEWEST_BYTES
        {
            return None;
        }
        let mut tiling = Tiling::new(step, (0..step.kept).rev());
        tiling.cuts[0].limit(ROW_BYTES / size, 1);
        tiling.cuts[1].limit(ROWS, 1);
        let (rows, bytes) = (step.outputs() as f64 / tiling.cuts[0].block as f64, step.bytes());
        let cycles =
            START_CYCLES + BLOCK_CYCLES * tiling.count() as f64 + ROW_CYCLES * rows + bytes / MEMORY_BYTES_A_CYCLE;
        Some(Plan { cost: Cost { family: "take", cycles, tasks: tiling.count(), bytes, ..Cost::default() }, tiling })
    }

    pub fn compile(&self, step: &Step, workers: usize) -> Box<dyn Kernel> {
        let (axis, size) = (self.tiling.cuts[1].axis, step.output.dtype.size());
        let block = |shape: &super::tiling::BlockShape| {
            let count = shape.iter().find(|own| own.0 == axis).map_or(1, |own| own.1);
            (count, Row { size, len: volume(shape) / count, step: size as isize })
        };
        Box::new(Take {
            grid: BlockGrid::new(step, &self.tiling),
            blocks: self.tiling.variants().iter().map(block).collect(),
            along: Walk::steps(step, axis),
            jumps: Jump::of(step, 0),
            output: step.inputs.len(),
            tasks: self.cost.tasks_for(workers),
        })
    }
}

struct Take {
    grid: BlockGrid,
    /// The number of rows in each variant of a block, and their form.
    blocks: Vec<(usize, Row)>,
    /// The bytes from one row to the next, in each tensor.
    along: Offsets,
    jumps: Jumps,
    /// The output's place among the tensors.
    output: usize,
    tasks: usize,
}

impl Kernel for Take {
    fn tasks(&self) -> usize {
        self.tasks
    }

    fn footprint(&self) -> usize {
        size_of_val(self) + self.grid.footprint()
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, _: *mut u8, _: &Prefetcher<'a>) {
        for index in share(self.grid.count, task, self.tasks).take_while(|_| !call.stop.is_set()) {
            let (offsets, variant) = self.grid.locate(index, Offsets::default());
            let ((count, row), walk) = (self.blocks[variant], Walk::new(call, &offsets, &self.along));
            let (mut starts, bytes) = ([std::ptr::null(); ROWS], row.len * row.size);
            for (at, start) in starts[..count].iter_mut().enumerate() {
                // SAFETY: the grid gives rows of the tensors.
                *start = unsafe { walk.gathered((0, &self.jumps), at) };
            }
            // Rows that follow each other at both ends, as those inside a margin do, are one run.
            let is_dense = self.along[self.output] == bytes as isize;
            let follows = |at: usize| is_dense && starts[at] == starts[at - 1].wrapping_add(bytes);
            let (mut at, mut asked) = (0, 0);
            while at < count {
                let rows = 1 + (at + 1..count).take_while(|&next| !starts[at].is_null() && follows(next)).count();
                let ahead = asked.max(at + rows)..count.min(at + rows + ROWS_AHEAD);
                asked = ahead.end;
                ahead.filter(|&next| !follows(next)).for_each(|next| row.prefetch(starts[next]));
                // SAFETY: those rows of the output are the task's, and their sources lie inside their axes.
                unsafe {
                    match starts[at].is_null() {
                        true => walk.at(self.output, at).write_bytes(0, bytes),
                        false => walk.at(self.output, at).copy_from_nonoverlapping(starts[at], rows * bytes),
                    }
                }
                at += rows;
            }
        }
    }
}
