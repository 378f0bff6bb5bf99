//! Spreads for a step that gathers as it loads. They are those of the same step with strides in place of its lookups, but
//! for stencils and windows, whose loads overlap.

use smallvec::{SmallVec, smallvec};

use super::{Spread, THREADS, search};
use crate::backend::gpu::quote::streaming_seconds;
use crate::backend::gpu::registers::{Split, Tiling};
use crate::backend::gpu::timing::{LAUNCH_BOUND, WARP};
use crate::backend::gpu::{Limits, Schedule};
use crate::program::{ALIGNMENT, Lookup, Positions, Step};

/// Sums of up to so many terms are one chain. The second figure holds for many sums over padded windows.
const SHORT_SUMS: [usize; 2] = [4, 64];
/// The threads of a stencil's block along its three fastest axes, and the fewest outputs of each. On an H100 a Laplacian in
/// f64 then took 316 µs, and up to 383 µs with other bricks.
const BRICK: [usize; 3] = [WARP, 4, 2];
const STENCIL_OUTPUTS: usize = 4;
/// A thread has up to so many neighbouring windows along one axis, outputs in all, and terms in all.
const MOST_NEIGHBOURS: usize = 4;
const MOST_OUTPUTS: usize = 32;
const MOST_TERMS: usize = 512;

fn is_affine(lookup: &Lookup) -> bool {
    matches!(lookup.kind, Positions::Affine(_))
}

/// A few schedules, each with its rough time.
pub(in crate::backend::gpu) fn schedules(step: &Step, limits: &Limits) -> SmallVec<[(f64, Schedule); 8]> {
    let kind = usize::from(step.outputs() >= LAUNCH_BOUND && step.lookups.iter().all(is_affine));
    match step.as_strided() {
        strided if step.terms() > SHORT_SUMS[kind] => search::schedules(&strided, limits),
        strided => smallvec![(streaming_seconds(&strided, limits), Schedule::sequential(step))],
    }
}

pub(super) fn best(step: &Step, schedule: &Schedule, limits: &Limits, count: usize) -> Vec<(f64, Spread)> {
    let mut best = search::best(&step.as_strided(), schedule, limits, count);
    let padded = (0..step.inputs.len()).filter(|&input| step.lookups_of(input).any(is_affine)).count();
    if let Some((_, spread)) = best.first_mut().filter(|_| padded > 0 && step.outputs() >= LAUNCH_BOUND) {
        if step.terms() == 1 && padded > 1 {
            cover_a_brick(step, &mut spread.tiling);
        } else if (2..=SHORT_SUMS[1]).contains(&step.terms()) && *schedule == Schedule::sequential(step) {
            share_windows(step, spread);
        }
    }
    best
}

/// The elements in a vector of the output along `axis`.
fn vector(step: &Step, axis: usize) -> usize {
    let widest = if step.output.strides[axis] == 1 { (ALIGNMENT / step.output.dtype.size()).min(8) } else { 1 };
    1 << (step.extents[axis] | widest).trailing_zeros()
}

/// Gives each block of a stencil a brick of its fastest axes, so that most neighbours of an element are in the nearest cache
/// when they are wanted.
fn cover_a_brick(step: &Step, tiling: &mut Tiling) {
    tiling.splits.fill(Split::NONE);
    let (mut threads, last) = (THREADS, tiling.order.len() - 1);
    for (at, (&axis, most)) in tiling.order.iter().zip(BRICK).enumerate() {
        let (split, most) = (&mut tiling.splits[axis], if at == last { threads } else { most });
        split.inner = if at == 0 { vector(step, axis) } else { 1 };
        split.lanes = most.min((step.extents[axis] / split.inner).next_power_of_two());
        threads /= split.lanes;
    }
    let (held, slowest) = (tiling.held(0..step.kept), tiling.order[last]);
    let Split { inner, lanes, .. } = tiling.splits[slowest];
    tiling.splits[slowest].repeat = (STENCIL_OUTPUTS / held).min(step.extents[slowest] / (inner * lanes)).max(1);
}

/// Gives each thread the whole sums of some neighbouring windows, which share most of their loads. `spread` stays as it is
/// if no extent allows that.
fn share_windows(step: &Step, spread: &mut Spread) {
    let mut tiling = Tiling::new(&step.extents, spread.tiling.order.clone());
    let slides = |axis: usize| {
        step.lookups.iter().any(|it| is_affine(it) && step.inputs[it.positions].access.strides[axis] != 0)
    };
    (step.kept..step.extents.len()).for_each(|axis| tiling.splits[axis].inner = step.extents[axis]);
    let (mut room, mut shares) = (MOST_OUTPUTS.min(MOST_TERMS / step.terms()), false);
    let kept = tiling.order.clone().into_iter().filter(|&axis| axis < step.kept);
    for (at, axis) in kept.enumerate() {
        let divides = |&count: &usize| step.extents[axis].is_multiple_of(count);
        tiling.splits[axis].inner = match (at, slides(axis)) {
            (0, false) => vector(step, axis).min(1 << room.ilog2()),
            // Neighbouring threads load neighbouring elements.
            (0, true) if step.kept > 1 => 1,
            (_, true) => (1..=MOST_NEIGHBOURS.min(room)).rfind(divides).unwrap_or(1),
            (_, false) => 1,
        };
        room /= tiling.splits[axis].inner;
        shares |= slides(axis) && tiling.splits[axis].inner > 1;
    }
    if shares {
        *spread = Spread { tiling, unroll: 1, chunk: 1, ..spread.clone() };
    }
}
