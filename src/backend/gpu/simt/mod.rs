//! The SIMT family: a contraction of two inputs in any layout, with no transposes.
//!
//! The axes of each role are flattened into one *side*, in an order that gives every tensor long runs, and a block
//! takes a range of each side. It stages both inputs in workgroup memory, twice over so that loads overlap arithmetic,
//! and each thread keeps a small tile of results in registers. A long sum is split among blocks, whose parts a second
//! pass merges in a fixed order. The cooperative-matrix family is the same, but multiplies by cooperative matrices.

mod cost;
mod decomposition;
mod kernel;
mod matrices;
mod problem;
mod runs;
mod search;
mod shape;
mod thread_map;

use self::problem::Problem;
use self::shape::TileShape;
use super::{Candidate, Limits, Schedule, direct, parts};
use crate::program::{Role, Step};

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

/// Whether the family has a shape for `step`, and if so, whether that multiplies by cooperative matrices.
pub(super) fn takes(step: &Step, limits: &Limits) -> Option<bool> {
    let product = step.as_product()?;
    if [Role::Left, Role::Right, Role::Summed].into_iter().any(|role| product.size(role) < LEAST_SIDE) {
        return None;
    }
    let problem = || Problem::new(step, &Schedule::sequential(step));
    Some(
        limits.matrices.is_some()
            && problem().is_some_and(|problem| !search::shapes(&problem, true, limits).is_empty()),
    )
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
    let candidate = |(seconds, problem, shape): (f64, Problem<'a>, TileShape)| {
        let build = move |step: &Step| kernel::build(&Problem { step, ..problem }, &shape, limits);
        Candidate {
            family: if by_matrices { MATRIX_FAMILY } else { FAMILY },
            seconds,
            workspace: [parts::bytes(step, shape.parts), 0],
            build: Box::new(move || direct::in_parts(step, shape.parts, limits, build)),
        }
    };
    search::best(&problem, by_matrices, limits, count).into_iter().map(candidate).collect()
}
