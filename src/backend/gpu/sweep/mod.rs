//! The sweep family: a block has some rows of a matrix, and makes and reduces it one tile of columns after another.
//!
//! The rows, the columns, the batch and the strides are launch parameters, so a kernel serves all their values. Where the
//! rows are too few to fill the device, the columns are split into parts, whose states one more kernel merges.

mod kernel;
pub(crate) mod state;

use super::timing::{self, ISSUE_RATE, LATENCY, WARP};
use super::{Candidate, LONGEST_SINGLE_SUM, Launch, Limits, Parameter};
use crate::program::sweep::{RowState, Swept};
use crate::program::{Op, Pointwise, Step};
use crate::types::{Binary, DType, Reducer, Unary};

pub(crate) const FAMILY: &str = "sweep";
/// The threads of a block are so many along the rows, and as many along the columns.
const SIDE: usize = 16;
const THREADS: usize = SIDE * SIDE;
/// So many blocks share a multiprocessor, and one computes while the other waits for its loads.
const RESIDENT: usize = 2;
/// With up to so many values for a column, each thread sums its own elements for all of them.
const NARROW: usize = 4;
/// The columns of the values that are in workgroup memory at once.
const VALUE_COLUMNS: usize = 16;
/// A part has at least so many tiles, which outweigh storing its state.
const FEWEST_TILES: usize = 4;
/// The most modelled seconds of one launch under a watchdog, which allows a GPU that is a hundred times slower two.
const LAUNCH_SECONDS: f64 = 0.02;

/// How the matrix is cut into the work of blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    /// The rows, the columns and the width of a tile.
    pub tile: [usize; 3],
    /// The tiles along the rows, and along the width.
    pub down: usize,
    pub across: usize,
    pub parts: usize,
    /// The columns of a part.
    pub chunk: usize,
    pub blocks: usize,
}

impl Grid {
    /// The columns are split until there are about `slots` blocks. `None` if the blocks are too many for a launch.
    pub fn new(swept: Swept<'_>, tile: [usize; 3], slots: usize) -> Option<Grid> {
        let [down, along, across] = [0, 1, 2].map(|side| swept.sides()[side].div_ceil(tile[side]));
        let whole = swept.entries().checked_mul(down * across)?;
        let each = along.div_ceil((slots / whole).min(along / FEWEST_TILES).max(1));
        let parts = along.div_ceil(each);
        let blocks = whole.checked_mul(parts).filter(|&blocks| blocks < 1 << 30)?;
        Some(Grid { tile, down, across, parts, chunk: each * tile[1], blocks })
    }

    /// If a part is too long for one chain of additions, the columns after which a thread moves its sums to a second
    /// state, its *bank*, and starts again from zero. More parts would need a workspace, which a memory limit may not allow.
    /// Each row has so many `chains` side by side, which share its columns. Every tile's columns divide the result.
    pub fn banked(&self, swept: Swept<'_>, chains: usize) -> Option<usize> {
        let sums = swept.sweep.reduces && matches!(swept.state(), RowState::Totals(Reducer::Sum) | RowState::Online);
        Some(chains * LONGEST_SINGLE_SUM).filter(|&columns| sums && self.chunk > columns)
    }

    /// The tiles that a block visits, on average.
    pub fn visits(&self, swept: Swept<'_>) -> f64 {
        swept.visits([self.tile[0], self.tile[1]]) / self.parts as f64
    }

    /// The bytes of the parts' states.
    pub fn workspace(&self, swept: Swept<'_>) -> usize {
        let numbers = swept.entries() * swept.sides()[0] * swept.fields().iter().sum::<usize>();
        if self.parts > 1 { (self.parts * numbers * swept.step.compute.size()).next_multiple_of(16) } else { 0 }
    }

    /// The time of the kernel that merges the parts, if there are any.
    pub fn merge_seconds(&self, swept: Swept<'_>, limits: &Limits) -> f64 {
        let moving = timing::cached(limits, 2.0 * self.workspace(swept) as f64);
        if self.workspace(swept) > 0 { limits.launch_seconds + moving } else { 0.0 }
    }
}

/// Roughly the instructions of an expression in f32.
pub(crate) fn instructions(expression: &Pointwise) -> f64 {
    let each = |op: &Op| match op {
        Op::Binary(Binary::Divide, ..) | Op::Unary(Unary::Exp | Unary::Sqrt | Unary::Reciprocal, _) => 8.0,
        Op::Unary(Unary::Sigmoid | Unary::Tanh | Unary::Log, _) | Op::Erf(_) => 20.0,
        Op::Unary(Unary::Sin | Unary::Cos, _) | Op::Power(..) => 40.0,
        _ => 1.0,
    };
    expression.ops().iter().map(each).sum()
}

/// What a kernel is compiled for, beside the step's expressions.
#[derive(Clone, Copy, Debug)]
struct Shape {
    /// The rows and the columns of a thread's elements.
    each: [usize; 2],
    /// The most terms of a score that are in workgroup memory at once.
    depth: usize,
    /// A thread's places along the width, if the elements pass through workgroup memory to meet the values.
    wide: Option<usize>,
}

/// The elements from one line of a staged tile to the next. The padding spreads a column over the banks.
fn pitch(length: usize) -> usize {
    length + 4
}

impl Shape {
    /// The largest that the registers and the workgroup memory hold.
    fn new(swept: Swept<'_>, limits: &Limits) -> Option<Shape> {
        let ([rows, _, width], size) = (swept.sides(), swept.step.compute.size());
        let most = 32 / size;
        let wide = (width > NARROW).then(|| width.div_ceil(SIDE).next_power_of_two().min(most));
        let crowding = swept.depths().len().max(wide.unwrap_or(1) * 2 / most).clamp(1, 2);
        let tallest = (most / crowding).min(rows.div_ceil(SIDE).next_power_of_two());
        // Where the score is most of the work, square tiles load the least for it.
        let is_deep = matches!(swept.depths(), [(16..)]) && !swept.sweep.has_values && size == 4;
        let shapes =
            [(1, 1, 32), (1, 1, 16), (2, 1, 16), (2, 2, 16), (4, 2, 8), (8, 4, 8)].map(|(down, across, depth)| Shape {
                each: [tallest.div_ceil(down), if is_deep { 8 } else { 4 } / across],
                depth,
                wide,
            });
        let room = limits.workgroup_memory.min(limits.multiprocessor_memory / RESIDENT);
        shapes.into_iter().find(|shape| shape.staged(swept) * size <= room)
    }

    fn tile(&self, swept: Swept<'_>) -> [usize; 3] {
        [SIDE * self.each[0], SIDE * self.each[1], self.wide.map_or(swept.sides()[2], |places| SIDE * places)]
    }

    /// The elements in workgroup memory.
    fn staged(&self, swept: Swept<'_>) -> usize {
        let [rows, columns, width] = self.tile(swept);
        let terms: usize = swept.depths().iter().map(|&depth| depth.min(self.depth)).sum();
        let second = self.wide.map_or(0, |_| columns * pitch(rows) + VALUE_COLUMNS * pitch(width));
        terms * (pitch(rows) + pitch(columns)) + second + THREADS
    }

    /// How often a tile waits for loads, and the instructions of a thread for it.
    fn work(&self, swept: Swept<'_>) -> [f64; 2] {
        /// The instructions that stage an element, and that load an extra.
        const STAGING: f64 = 10.0;
        const LOADING: f64 = 4.0;
        let [tall, wide] = self.each.map(|count| count as f64);
        let (mut waits, mut work) = (1, 0.0);
        for (&depth, term) in swept.depths().iter().zip(&swept.sweep.scores) {
            let staged = if depth <= self.depth { wide } else { tall + wide } / SIDE as f64;
            work += depth as f64 * (tall * wide * instructions(term) + (tall + wide) / 2.0 + STAGING * staged);
            waits += depth.div_ceil(self.depth);
        }
        let spread = |axis: usize, count: f64, strides: &[isize]| if strides[axis] == 0 { 1.0 } else { count };
        for strides in swept.extras().iter().map(|extra| &extra.access.strides) {
            work += LOADING * spread(swept.row, tall, strides) * spread(swept.column, wide, strides);
        }
        let reducing = match swept.state() {
            RowState::Totals(_) => 2.0,
            RowState::Best(_) => 6.0,
            RowState::Online => 16.0,
        };
        work += tall * wide * (instructions(&swept.step.term) + reducing);
        if let Some(places) = self.wide.map(|places| places as f64) {
            work += SIDE as f64 * wide * (tall * places + (tall + places) / 2.0) + STAGING * wide * places;
            waits += self.each[1];
        }
        [waits as f64, work]
    }
}

fn plan<'a>(step: &'a Step, limits: &Limits) -> Option<(Swept<'a>, Shape, Grid)> {
    let swept = step.as_sweep().filter(|swept| swept.sweep.reduces && step.accesses().count() < limits.buffers)?;
    let shape = Shape::new(swept, limits).filter(|_| limits.wide_indices || !state::is_wide(swept))?;
    Some((swept, shape, Grid::new(swept, shape.tile(swept), RESIDENT * limits.multiprocessors)?))
}

/// The most turns that a thread's loops take in all.
#[cfg(feature = "wgpu")]
pub(crate) fn turns(step: &Step, limits: &Limits) -> usize {
    plan(step, limits).map_or(usize::MAX, |(swept, shape, grid)| {
        let each = swept.depths().iter().sum::<usize>() + shape.wide.map_or(0, |_| grid.tile[1]);
        (grid.chunk / grid.tile[1]).saturating_mul(each + shape.work(swept)[0] as usize)
    })
}

/// The one way to run a sweep that reduces. It costs microseconds, and builds no kernel.
pub(crate) fn candidate<'a>(step: &'a Step, limits: &'a Limits) -> Option<Candidate<'a>> {
    /// The instructions with which a thread finds its tensors, and merges and stores a row.
    const START: f64 = 100.0;
    const ROW_END: f64 = 60.0;
    let (swept, shape, grid) = plan(step, limits)?;
    let ([waits, work], visits) = (shape.work(swept), grid.visits(swept));
    // The functions of f64 take twice the instructions, and those are slower.
    let slowness = limits.flops(DType::F32) / limits.flops(step.compute) * (step.compute.size() as f64 / 4.0).sqrt();
    let issued = (visits * work * slowness + START + ROW_END * shape.each[0] as f64) * (THREADS / WARP) as f64;
    let rounds = grid.blocks.div_ceil(RESIDENT * limits.multiprocessors) as f64;
    let main = timing::overlapped(&[
        timing::cycles(limits, grid.blocks as f64) * issued / ISSUE_RATE,
        rounds * visits * waits * LATENCY,
        step.bytes() / limits.bandwidth,
    ]);
    let launches =
        if limits.has_watchdog { (main * limits.caution(step.compute) / LAUNCH_SECONDS).ceil() } else { 1.0 };
    let each = grid.blocks.div_ceil((launches as usize).max(1));
    let build = move || {
        let launch = kernel::emit(swept, shape, grid, limits);
        let piece = |first: usize| {
            let mut piece = Launch { blocks: each.min(grid.blocks - first), ..launch.clone() };
            piece.parameters[kernel::FIRST_BLOCK] = Parameter::Bits(first as u64);
            piece
        };
        (0..grid.blocks).step_by(each).map(piece).chain(state::merging(swept, grid)).collect()
    };
    Some(Candidate {
        family: FAMILY,
        seconds: limits.launch_seconds + main + grid.merge_seconds(swept, limits),
        workspace: [grid.workspace(swept), 0],
        build: Box::new(build),
    })
}
