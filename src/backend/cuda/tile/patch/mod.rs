//! The patch kernel: a product on tensor cores whose tensors have short, odd or interleaved axes.
//!
//! A tile kernel brings each factor into the layout that its instructions want, in vectors along one axis. This one
//! copies a box as it lies in device memory, in runs over any number of axes that may start anywhere. Warps then gather
//! their fragments from that *image* by tables of offsets, and scatter their results into another.
//! `docs/patch-kernel.md` says more.

mod banks;
pub(crate) mod cost;
mod digits;
mod image;
mod job;
mod launch;
mod patching;
mod problem;
mod search;
#[cfg(test)]
pub(crate) mod tests;
mod weights;

pub(crate) use launch::{ENTRY, Signature};
pub(crate) use weights::{PREFIX, Weights};

use super::atom::Math;
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::operation::KernelLaunch;
use crate::backend::gpu::Schedule;
use crate::backend::gpu::schedule::Span;
use crate::program::Step;
use patching::{Form, Knobs, Patching};
use problem::Problem;
use search::{FORMS, Priced, Search};

/// A quote looks at so many of the forms.
const QUOTED_FORMS: usize = 2;
/// The moves of the climb behind a quote, and of each climb behind a route.
const QUOTED_MOVES: usize = 4;
const ROUTED_MOVES: usize = 12;
/// The best so many boxes of a route's search have their bank conflicts counted.
const SETTLED: usize = 16;

/// A kernel for a step, and its modelled time with no second pass.
#[derive(Clone, Debug)]
pub(crate) struct Choice {
    pub launch: KernelLaunch,
    #[cfg_attr(not(feature = "files"), allow(dead_code, reason = "only a calibration reads them"))]
    pub features: cost::Features,
    pub seconds: f64,
}

fn schedule(problem: &Problem, patching: &Patching) -> Schedule {
    let span = |&axis: &usize| Span { axis, extent: problem.extents[axis], block: patching.knobs.tile[axis] };
    // A real f64 `mma` is a chain of multiply-adds.
    let atom = if problem.math == Math::Half || problem.compute.is_complex() { problem.math.depth() } else { 1 };
    let spans = problem.summed().iter().map(span).collect();
    let schedule = Schedule { spans, atom, lanes: 1, run: 1, chunk: 1, is_cooperative: false };
    Schedule { chunk: patching.steps_each * schedule.block_length(), ..schedule }
}

/// Whether the step is a product that the kernel can run.
pub(crate) fn multiplies(step: &Step, hardware: &Hardware) -> bool {
    step.inputs.len() == 2 && Problem::new(step, hardware).is_some()
}

/// A schedule that suits the kernel, and about the time that it takes by that, with any second pass. `None` if the
/// kernel cannot run `step`, whose tensors are aligned.
pub(crate) fn quote(step: &Step, hardware: &Hardware) -> Option<(f64, Math, Schedule)> {
    let problem = Problem::new(step, hardware)?;
    let search = Search::free(&problem, hardware);
    let direct = |form: Form| search.prefers_direct().then(|| search.grow(form, true)).flatten();
    let starts = FORMS[..QUOTED_FORMS].iter().filter_map(|&form| direct(form).or_else(|| search.grow(form, false)));
    let best = search.climb(starts.min_by(|x, y| x.seconds.total_cmp(&y.seconds))?, QUOTED_MOVES);
    Some((best.seconds, problem.math, schedule(&problem, &Patching::new(&problem, &best.knobs, hardware)?)))
}

/// The best few knobs of a search in every form, with bank conflicts guessed.
fn shortlist(search: &Search<'_>) -> Vec<Knobs> {
    let mut found: Vec<Priced> = Vec::new();
    for &form in search.forms() {
        let starts = [false, true].into_iter().filter_map(|direct| search.grow(form, direct));
        let Some(start) = starts.min_by(|x, y| x.seconds.total_cmp(&y.seconds)) else { continue };
        let best = search.climb(start, ROUTED_MOVES);
        found.push(best);
        search.neighbours(best.knobs, |other| found.push(other));
    }
    found.sort_by(|x, y| x.seconds.total_cmp(&y.seconds));
    found.dedup_by_key(|priced| priced.seconds);
    found.iter().take(SETTLED).map(|priced| priced.knobs).collect()
}

/// The best `count` kernels that sum `step` by `schedule`, best first. They store to the output of `stored`, which with
/// split-K is the first of the dense parts.
pub(crate) fn choices(
    step: &Step,
    stored: &Step,
    schedule: &Schedule,
    hardware: &Hardware,
    count: usize,
) -> Vec<Choice> {
    let Some(problem) = Problem::new(step, hardware).map(|it| it.following(schedule)) else { return Vec::new() };
    let Some(search) = Search::bound(&problem, schedule, hardware) else { return Vec::new() };
    let settled = shortlist(&search).into_iter().filter_map(|knobs| search.settle(&knobs));
    let seconds = |features: &cost::Features| hardware.weights.patch.seconds(features, hardware.clock);
    let mut found: Vec<_> = settled.map(|(patching, features)| (seconds(&features), patching, features)).collect();
    found.sort_by(|x, y| x.0.total_cmp(&y.0));
    let choice = |(seconds, patching, features)| {
        Some(Choice { launch: launch::launch(stored, &problem, &patching, hardware)?, features, seconds })
    };
    found.into_iter().filter_map(choice).take(count).collect()
}
