//! The tile family: a contraction of two inputs in any layout, with no transposes.
//!
//! The axes of each role are flattened into one *side*, in an order that gives every tensor long runs, and a block
//! takes a range of each side. It stages both inputs in workgroup memory, twice over so that loads overlap arithmetic,
//! and each thread keeps a small tile of results in registers. A long sum is split among blocks, whose parts a second
//! pass merges in a fixed order.

mod cost;
mod kernel;
mod mover;
mod problem;

use self::problem::Problem;
use super::{Candidate, Launch, Limits, direct};
use crate::program::Step;

/// The sides, as indices.
const BATCH: usize = 0;
const ROWS: usize = 1;
const COLUMNS: usize = 2;
const SUM: usize = 3;

/// How a block is laid over the sides. All but `parts` are powers of two.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Shape {
    /// The threads along the batch, the rows and the columns.
    threads: [usize; 3],
    /// One thread's rows and columns.
    held: [usize; 2],
    /// The terms in one stage.
    depth: usize,
    /// The blocks that share each tile's sum.
    parts: usize,
}

impl Shape {
    /// The extent of a tile on each side.
    fn tile(&self) -> [usize; 4] {
        let [batch, rows, columns] = self.threads;
        [batch, rows * self.held[0], columns * self.held[1], self.depth]
    }

    fn block(&self) -> usize {
        self.threads.iter().product()
    }

    /// How far apart consecutive batches and consecutive terms of an input lie in a stage, in elements. Padding by
    /// one vector spreads them over the banks.
    fn pitches(&self, input: usize, problem: &Problem<'_>) -> [usize; 2] {
        let (tile, vector) = (self.tile(), 16 / problem.staged().size());
        let line = tile[ROWS + input].next_multiple_of(vector);
        let batch = if tile[BATCH] > 1 { line + vector } else { line };
        [batch, tile[BATCH] * batch + vector]
    }

    /// The workgroup memory of both stages of both inputs.
    fn bytes(&self, problem: &Problem<'_>) -> usize {
        2 * self.depth * (self.pitches(0, problem)[1] + self.pitches(1, problem)[1]) * problem.staged().size()
    }

    /// The number of tiles along a side.
    fn tiles(&self, problem: &Problem<'_>, side: usize) -> usize {
        problem.sides[side].length.div_ceil(self.tile()[side])
    }
}

/// The `count` best ways to run `step`, fastest first; none unless it has rows, columns and a sum.
pub(super) fn candidates<'a>(step: &'a Step, limits: &'a Limits, count: usize) -> Vec<Candidate<'a>> {
    let Some(problem) = Problem::new(step) else { return Vec::new() };
    let candidate = |(seconds, shape): (f64, Shape)| {
        let parts = if shape.parts > 1 { shape.parts } else { 0 };
        Candidate {
            family: "tile",
            seconds,
            workspace: [step.outputs().saturating_mul(parts * step.compute.size()), 0],
            build: Box::new(move || launches(step, &shape, limits)),
        }
    };
    cost::best(&problem, limits, count).into_iter().map(candidate).collect()
}

fn launches(step: &Step, shape: &Shape, limits: &Limits) -> Vec<Launch> {
    let Some(problem) = Problem::new(step) else { return Vec::new() };
    if shape.parts == 1 {
        return vec![kernel::build(&problem, shape, limits)];
    }
    let (first, merge) = direct::in_parts(step, shape.parts, limits);
    [kernel::build(&Problem { step: &first, ..problem }, shape, limits)].into_iter().chain(merge).collect()
}
