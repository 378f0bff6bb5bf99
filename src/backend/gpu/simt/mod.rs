//! The SIMT family: a contraction of two inputs in any layout, with no transposes.
//!
//! The axes of each role are flattened into one *side*, in an order that gives every tensor long runs, and a block
//! takes a range of each side. It stages both inputs in workgroup memory, twice over so that loads overlap arithmetic,
//! and each thread keeps a small tile of results in registers. A long sum is split among blocks, whose parts a second
//! pass merges in a fixed order. The cooperative-matrix family is the same, but multiplies by cooperative matrices.

pub(super) mod copy;
mod cost;
mod decomposition;
mod kernel;
mod matrices;
mod problem;
mod thread_map;

use self::problem::Problem;
use super::schedule::bytes;
use super::{Candidate, Limits, Matrices, Schedule, direct, parts, second_region};
use crate::program::{Group, Place, Role, Step};
use crate::types::DType;

pub(super) const FAMILY: &str = "simt";
pub(super) const MATRIX_FAMILY: &str = "coop-matrix";

/// How many times faster than 32-bit arithmetic cooperative matrices multiply, as measured on an H100 under Vulkan.
pub(super) const MATRIX_GAIN: f64 = 3.0;
/// Every depth of a stage of cooperative matrices divides this.
pub(super) const DEEPEST_MATRIX_STAGE: usize = 64;

/// The fewest rows, columns and terms that fill enough of a tile.
const LEAST_SIDE: usize = 4;

/// The sides, as indices.
const BATCH: usize = 0;
const ROWS: usize = 1;
const COLUMNS: usize = 2;
const SUM: usize = 3;

/// How a block is laid over the sides. All but `parts` are powers of two.
#[derive(Clone, Copy, Debug, PartialEq)]
struct TileShape {
    /// The threads along the batch, the rows and the columns.
    threads: [usize; 3],
    /// One thread's rows and columns.
    held: [usize; 2],
    /// The terms in one stage.
    depth: usize,
    /// The blocks that share each tile's sum.
    parts: usize,
    /// If subgroups multiply these, `threads` and `held` only give the extents of the block and of the tile.
    matrices: Option<Matrices>,
}

/// How one stage of an input lies in workgroup memory.
#[derive(Clone, Copy)]
struct Stage {
    dtype: DType,
    /// In elements, along each side.
    strides: [usize; 4],
    elements: usize,
}

impl TileShape {
    /// The extent of a tile on each side.
    fn tile(&self) -> [usize; 4] {
        let [batch, rows, columns] = self.threads;
        [batch, rows * self.held[0], columns * self.held[1], self.depth]
    }

    fn block(&self) -> usize {
        self.threads.iter().product()
    }

    /// Rows or columns are neighbours, unless matrices can take the terms as they lie in device memory. Padding by one
    /// vector spreads the lines over the banks.
    fn stage(&self, input: usize, problem: &Problem<'_>) -> Stage {
        let dtype = if self.matrices.is_some() { DType::F16 } else { problem.staged() };
        let (tile, vector, mut strides) = (self.tile(), 16 / dtype.size(), [0; 4]);
        let pace = |side: usize| problem.sides[side].stride(&problem.input(input).access, 0).wrapping_sub(1);
        let terms_first = self.matrices.is_some() && pace(SUM) < pace(ROWS + input);
        let (minor, major) = if terms_first { (SUM, ROWS + input) } else { (ROWS + input, SUM) };
        let line = tile[minor].next_multiple_of(vector);
        (strides[minor], strides[BATCH]) = (1, if tile[BATCH] > 1 { line + vector } else { line });
        strides[major] = tile[BATCH] * strides[BATCH] + vector;
        Stage { dtype, strides, elements: tile[major] * strides[major] }
    }

    /// All the workgroup memory: two stages of each input, and the way out for matrices.
    fn bytes(&self, problem: &Problem<'_>) -> usize {
        let stages = [0, 1].map(|input| self.stage(input, problem));
        stages.iter().map(|stage| 2 * stage.elements * stage.dtype.size()).sum::<usize>() + 4 * matrices::exit(self)
    }

    /// The number of tiles along a side.
    fn tiles(&self, problem: &Problem<'_>, side: usize) -> usize {
        problem.sides[side].length.div_ceil(self.tile()[side])
    }
}

/// Whether the family has a shape for `step`, and if so, whether that multiplies by cooperative matrices.
pub(super) fn takes(step: &Step, limits: &Limits) -> Option<bool> {
    let product = step.as_product()?;
    if [Role::Left, Role::Right, Role::Summed].into_iter().any(|role| product.size(role) < LEAST_SIDE) {
        return None;
    }
    let problem = || Problem::new(step, &Schedule::sequential(step));
    Some(limits.matrices.is_some() && problem().is_some_and(|problem| !cost::shapes(&problem, true, limits).is_empty()))
}

/// The `count` best ways to run `step` by `schedule`, fastest first; none unless it has rows, columns and one lane.
pub(super) fn candidates<'a>(
    step: &'a Step,
    schedule: &Schedule,
    limits: &'a Limits,
    count: usize,
) -> Vec<Candidate<'a>> {
    let Some(problem) = Problem::new(step, schedule).filter(|_| schedule.lanes == 1) else { return Vec::new() };
    let by_matrices = schedule.is_cooperative;
    let candidate = |(seconds, shape): (f64, TileShape)| {
        let problem = problem.clone();
        let build = move |step: &Step| kernel::build(&Problem { step, ..problem }, &shape, limits);
        Candidate {
            family: if by_matrices { MATRIX_FAMILY } else { FAMILY },
            seconds,
            workspace: [parts::bytes(step, shape.parts), 0],
            build: Box::new(move || direct::in_parts(step, shape.parts, limits, build)),
        }
    };
    cost::best(&problem, by_matrices, limits, count).into_iter().map(candidate).collect()
}

/// The same after a copy of the smaller input, if `room` bytes of workspace hold that beside the parts.
pub(super) fn copying_candidates<'a>(
    step: &'a Step,
    schedule: &Schedule,
    limits: &'a Limits,
    count: usize,
    room: usize,
) -> Vec<Candidate<'a>> {
    let is_tiled = |_: &usize| schedule.lanes == 1 && !schedule.is_cooperative;
    let input = step.as_product().and_then(|_| copy::scattered_input(step, f64::INFINITY, limits)).filter(is_tiled);
    let Some(input) = input else { return Vec::new() };
    let workspace = [parts::bytes(step, schedule.parts()), bytes(step, &step.inputs[input].access)];
    if second_region(workspace).saturating_add(workspace[1]) > room {
        return Vec::new();
    }
    let (copy, product) = copy::copied(step, input, schedule, Place::Workspace(second_region(workspace)));
    let (sequential, copy) = (Schedule::sequential(&copy), Group::single(copy));
    let Some(first) = super::candidates(&copy, &sequential, limits, 1).into_iter().next() else { return Vec::new() };
    let (copying, copies) = (first.seconds, (first.build)());
    let shapes = Problem::new(&product, schedule).map(|problem| cost::best(&problem, false, limits, count));
    let candidate = |(seconds, shape): (f64, TileShape)| {
        let (product, schedule, copies) = (product.clone(), schedule.clone(), copies.clone());
        let build = move || {
            let Some(problem) = Problem::new(&product, &schedule) else { unreachable!("it has been priced") };
            let build = |step: &Step| kernel::build(&Problem { step, ..problem }, &shape, limits);
            [copies, direct::in_parts(&product, shape.parts, limits, build)].concat()
        };
        Candidate { family: FAMILY, seconds: seconds + copying, workspace, build: Box::new(build) }
    };
    shapes.into_iter().flatten().map(candidate).collect()
}
