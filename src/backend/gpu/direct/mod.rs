//! The map, reduce and gather families: threads work straight on device memory. They run any single step but a scatter.
//!
//! Threads run along the axes that are contiguous in the largest tensor. Each holds a small tile in registers, which
//! gives it vector accesses, reuse, and several loads in flight. A long reduction is shared among the threads of a
//! block and then among blocks, whose parts a second pass merges in a fixed order.

mod cost;
pub(super) mod gather;
mod kernel;
mod search;

pub(super) use search::schedules;

use super::registers::Tiling;
use super::{Candidate, Launch, Limits, Schedule, parts};
use crate::program::{ALIGNMENT, Access, Place, Step};

const THREADS: usize = 256;

/// One way to spread a step over the grid.
#[derive(Clone, Debug, PartialEq)]
struct Spread {
    tiling: Tiling,
    /// The threads of a block that have different outputs.
    along: usize,
    /// The threads of a block that share each output's terms: the lanes of the schedule.
    across: usize,
    /// Whether consecutive threads share an output.
    terms_first: bool,
    /// The items of terms that a thread takes in one turn of its loop.
    unroll: usize,
    /// The blocks that share each output's terms.
    parts: usize,
    /// The items of terms in each part.
    chunk: usize,
}

impl Spread {
    /// The blocks of one part.
    fn blocks(&self, step: &Step) -> usize {
        self.tiling.items(&(0..step.kept)).div_ceil(self.along)
    }

    fn turns(&self) -> usize {
        self.chunk.div_ceil(self.across * self.unroll)
    }

    /// How many of the threads that share an output merge by shuffles; the rest go through workgroup memory.
    fn shuffled(&self, limits: &Limits) -> usize {
        limits.subgroup.filter(|_| self.terms_first).map_or(1, |width| width.min(self.across))
    }
}

/// The most elements that one access to this tensor may move.
fn widest(access: &Access) -> usize {
    if access.aligned { ALIGNMENT / access.dtype.size() } else { 1 }
}

pub(super) fn family(step: &Step) -> &'static str {
    match step.kept == step.extents.len() {
        _ if !step.lookups.is_empty() => "gather",
        true => "map",
        false => "reduce",
    }
}

/// The `count` best ways to run `step` by a schedule of multiply-adds, fastest first.
pub(super) fn candidates<'a>(
    step: &'a Step,
    schedule: &Schedule,
    limits: &'a Limits,
    count: usize,
) -> Vec<Candidate<'a>> {
    let workspace = [parts::bytes(step, schedule.parts()), 0];
    let candidate = |(seconds, spread): (f64, Spread)| Candidate {
        family: family(step),
        seconds,
        workspace,
        build: Box::new(move || in_parts(step, spread.parts, limits, |step| kernel::build(step, &spread, limits))),
    };
    let best = if step.lookups.is_empty() { search::best } else { gather::best };
    best(step, schedule, limits, count).into_iter().map(candidate).collect()
}

/// The launch that `build` makes for `step`. With several parts it is given a step that stores to the workspace, and a
/// launch that merges the parts follows.
pub(super) fn in_parts(step: &Step, count: usize, limits: &Limits, build: impl FnOnce(&Step) -> Launch) -> Vec<Launch> {
    if count == 1 {
        return vec![build(step)];
    }
    let merge = parts::merge(step, Place::Workspace(0), count, step.outputs());
    let spreads = search::best(&merge, &Schedule::of_merge(&merge), limits, 1);
    let second = spreads.first().map(|(_, spread)| kernel::build(&merge, spread, limits));
    [build(&parts::one(step, Place::Workspace(0)))].into_iter().chain(second).collect()
}
