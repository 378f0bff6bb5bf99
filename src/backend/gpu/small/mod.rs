//! The small family: many tiny problems, a small operator on a large tensor, a permutation, or a group of such steps.
//!
//! A block takes a *patch*, a box of the outer axes. It copies the patch of each input to workgroup memory in long
//! runs, runs every step there, and copies the result out in long runs. While it computes, the next patch is already on
//! its way into registers.

mod cost;
mod kernel;
mod padding;
mod patch;
mod sweep;
mod work;

use super::registers::Tiling;
use super::{Candidate, Limits};
use crate::program::Group;
use patch::{Patch, Problem};

/// Below this many points a group takes as long as its launch, and a kernel of its own is not worth compiling.
const LAUNCH_BOUND: f64 = 65536.0;
/// The bytes of workgroup memory that a patch may take, and the threads that work on it.
const BUDGETS: [(usize, usize); 5] =
    [(6 << 10, 128), (12 << 10, 128), (24 << 10, 256), (36 << 10, 256), (84 << 10, 256)];

/// One way to run a group.
struct Shape {
    patch: Patch,
    threads: usize,
    /// For each step, over the patch.
    tilings: Vec<Tiling>,
    /// The patches that a block takes in turn.
    rounds: usize,
}

/// The `count` best ways to run `group`, if its inner axes fit in workgroup memory.
pub(super) fn candidates<'a>(group: &'a Group, limits: &'a Limits, count: usize) -> Vec<Candidate<'a>> {
    let points: f64 = group.steps.iter().map(|step| step.outputs() as f64 * step.terms() as f64).sum();
    let Some(problem) = Problem::new(group, limits).filter(|_| points >= LAUNCH_BOUND) else { return Vec::new() };
    let problem = std::rc::Rc::new(problem);
    // A quarter is left for padding.
    let budgets = BUDGETS.map(|(bytes, threads)| (bytes.min(limits.workgroup_memory / 4 * 3), threads));
    let mut shapes: Vec<(f64, Shape)> = Vec::new();
    for (patch, threads) in problem.patches(&budgets) {
        let (tilings, works): (Vec<Tiling>, Vec<work::Work>) =
            (0..problem.steps.len()).map(|step| work::tile(&problem, &patch, step, threads, limits)).unzip();
        let rounds = (patch.count / (32 * limits.multiprocessors)).clamp(1, 8);
        // Small cases reach the loop over patches too.
        #[cfg(test)]
        let rounds = super::tests::PICK.get().map_or(rounds, |(_, rank)| rounds.max(1 + rank % 3).min(patch.count));
        let shape = Shape { patch, threads, tilings, rounds };
        shapes.push((cost::seconds(&problem, &shape, &works, limits), shape));
    }
    shapes.sort_by(|a, b| a.0.total_cmp(&b.0));
    let candidate = |(seconds, shape): (f64, Shape)| {
        let problem = std::rc::Rc::clone(&problem);
        let build = Box::new(move || vec![kernel::build(&problem, &shape, limits)]);
        Candidate { family: "small", seconds, workspace: [0; 2], build }
    };
    shapes.into_iter().take(count).map(candidate).collect()
}
