//! How a block and its threads are laid over the sides, and how a stage lies in workgroup memory.

use super::problem::Problem;
use super::{BATCH, ROWS, SUM, matrices};
use crate::backend::gpu::Matrices;
use crate::program::unsigned_pace;
use crate::types::DType;

/// All but `held` and `parts` are powers of two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TileShape {
    /// The threads along the batch, the rows and the columns.
    pub threads: [usize; 3],
    /// One thread's rows and columns.
    pub held: [usize; 2],
    /// So many of those are consecutive, and then come the next thread's. A warp's stores fill whole sectors only if
    /// each takes a whole grain.
    pub grains: [usize; 2],
    /// The terms in one stage.
    pub depth: usize,
    /// The blocks that share each tile's sum.
    pub parts: usize,
    /// If subgroups multiply these, `threads` and `held` only give the extents of the block and of the tile.
    pub matrices: Option<Matrices>,
}

/// How one stage of an input lies in workgroup memory.
#[derive(Clone, Copy)]
pub(super) struct Stage {
    pub dtype: DType,
    /// In elements, along each side.
    pub strides: [usize; 4],
    pub elements: usize,
    /// The side of the input's rows or columns, and the bits of their coordinate: those within a grain, those of the
    /// thread, and those that count the grains in a thread's run.
    side: usize,
    bits: [usize; 3],
}

impl Stage {
    /// How many of a thread's rows or columns lie side by side, so that one load takes them.
    pub fn run(&self) -> usize {
        1 << (self.bits[0] + self.bits[2])
    }

    /// Where a bit of a coordinate goes, so that a thread's grains make up its runs.
    pub fn slot(&self, side: usize, place: usize) -> usize {
        let [grain, thread, grains] = self.bits;
        match place {
            _ if side != self.side || place < grain || place >= grain + thread + grains => place,
            _ if place < grain + thread => place + grains,
            _ => place - thread,
        }
    }

    /// How far that bit moves, in elements.
    pub fn distance(&self, side: usize, place: usize) -> usize {
        self.strides[side] << self.slot(side, place)
    }
}

impl TileShape {
    /// The extent of a tile on each side.
    pub fn tile(&self) -> [usize; 4] {
        let [batch, rows, columns] = self.threads;
        [batch, rows * self.held[0], columns * self.held[1], self.depth]
    }

    /// The extents that a stage has room for.
    pub fn room(&self) -> [usize; 4] {
        self.tile().map(usize::next_power_of_two)
    }

    pub fn block(&self) -> usize {
        self.threads.iter().product()
    }

    /// Rows or columns are neighbours, unless matrices can take the terms as they lie in device memory. Padding by one
    /// vector spreads the lines over the banks.
    pub fn stage(&self, input: usize, problem: &Problem<'_>) -> Stage {
        let dtype = if self.matrices.is_some() { DType::F16 } else { problem.staged() };
        let (room, vector, side, mut strides) = (self.room(), 16 / dtype.size(), ROWS + input, [0; 4]);
        let pace = |side: usize| unsigned_pace(problem.sides[side].stride(&problem.input(input).access, 0));
        let terms_first = self.matrices.is_some() && pace(SUM) < pace(side);
        let (minor, major) = if terms_first { (SUM, side) } else { (side, SUM) };
        let line = room[minor].next_multiple_of(vector);
        (strides[minor], strides[BATCH]) = (1, if room[BATCH] > 1 { line + vector } else { line });
        strides[major] = room[BATCH] * strides[BATCH] + vector;
        let grains = (self.held[input].next_power_of_two().min(vector) / self.grains[input]).max(1);
        let bits = [self.grains[input], self.threads[side], grains].map(|count| count.ilog2() as usize);
        Stage { dtype, strides, elements: room[major] * strides[major], side, bits }
    }

    /// All the workgroup memory: two stages of each input, and the way out for matrices.
    pub fn bytes(&self, problem: &Problem<'_>) -> usize {
        let stages = [0, 1].map(|input| self.stage(input, problem));
        stages.iter().map(|stage| 2 * stage.elements * stage.dtype.size()).sum::<usize>() + 4 * matrices::exit(self)
    }

    /// The number of tiles along a side.
    pub fn tiles(&self, problem: &Problem<'_>, side: usize) -> usize {
        problem.sides[side].length.div_ceil(self.tile()[side])
    }
}
