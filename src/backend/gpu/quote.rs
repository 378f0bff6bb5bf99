//! Chooses a group's schedule and prices it, in microseconds and with no search over tilings.
//!
//! The planner compares orders, fusions and layouts by these prices. They are functions of the problem and the device
//! alone, and count every tensor as aligned. Their constants make them follow the times that the families' own models
//! give for the winners of a full search, over random contractions.

use smallvec::{SmallVec, smallvec};

use super::registers::fastest_first;
use super::schedule::{bytes, leaders};
use super::timing::{self, LATENCY, LAUNCH_BOUND, SEMIRING_FACTOR};
use super::{Limits, Schedule, direct, parts, patch, rows, scatter, simt, sort, sweep};
use crate::program::{Estimate, Group, Role, Step};

/// A way to sum a group's terms, and what the best kernel for it will roughly cost. The workspace is exact.
#[derive(Clone, Debug)]
pub(crate) struct Quote {
    pub estimate: Estimate,
    /// That of the last step. The steps of a fused group are all [`Schedule::sequential`].
    pub schedule: Schedule,
}

/// Sums of up to so many terms are one chain; the second figure holds for a step that takes as long as its launch.
const SHORT_SUMS: [usize; 2] = [4, 8];
/// The most terms that the fused family is offered as one chain.
const LONGEST_FUSED_SUM: usize = 1024;
/// The most terms that a tile's thread adds up in a row, which bounds the rounding error.
const LONGEST_TILED_SUM: usize = 1 << 14;
/// Every depth of a portable tile's stage divides this.
const STAGE_GRANULE: usize = 16;
/// Where a product's inputs are contiguous along different reduced axes, so many terms along the first come in a row.
const LEADING_TERMS: usize = 8;
/// Blocks that run side by side share their loads of factors, which makes the cache seem so much faster.
pub(crate) const CACHE_GAIN: f64 = 1.4;
/// The share of the device's arithmetic that large portable tiles reach.
const TILE_EFFICIENCY: f64 = 0.52;
/// How much longer than a copy they take to move their bytes.
const TILE_MEMORY_FACTOR: f64 = 1.25;
/// The sizes of tile that are priced: what the largest one's sides are divided by, and the share of its rate that is left.
/// Each fits twice as often on a multiprocessor as the one before, up to `MOST_RESIDENT` times.
const TILE_SIZES: [(usize, f64); 3] = [(1, 1.0), (2, 0.8), (4, 0.55)];
const MOST_RESIDENT: f64 = 4.0;
/// The most matrices of a batch in one tile, and the fewest stages in a part of a split sum.
const MOST_BATCHED: f64 = 8.0;
const FEWEST_STAGES: usize = 4;

impl Quote {
    pub(crate) fn new(family: &'static str, seconds: f64, step: &Step, schedule: Schedule) -> Quote {
        let workspace = parts::bytes(step, schedule.parts()).checked_next_multiple_of(16).unwrap_or(usize::MAX);
        Quote { estimate: Estimate { family, seconds, workspace }, schedule }
    }
}

/// The schedules that are worth considering for `group`. Some portable family runs it by each.
pub(crate) fn quotes(group: &Group, limits: &Limits) -> SmallVec<[Quote; 4]> {
    let quotes = all(group, limits);
    #[cfg(test)]
    let quotes = super::tests::force_quote(quotes, group, limits);
    quotes
}

fn all(group: &Group, limits: &Limits) -> SmallVec<[Quote; 4]> {
    let step = &group.steps[group.steps.len() - 1];
    let chain = |family, seconds| Quote::new(family, seconds, step, Schedule::sequential(step));
    if group.is_sweep() {
        let quote =
            |only: super::Candidate<'_>| Quote { estimate: only.estimate(), schedule: Schedule::sequential(step) };
        return sweep::candidate(step, limits).map(quote).into_iter().collect();
    }
    if rows::takes(group) || step.scatters() {
        let only = match step.scatters() {
            true if step.sorts() => sort::candidate(step, limits),
            true => scatter::candidate(step, limits),
            false => rows::candidate(group, limits),
        };
        let estimate = only.map(|candidate| candidate.estimate());
        return estimate.map(|estimate| Quote { estimate, schedule: Schedule::sequential(step) }).into_iter().collect();
    }
    let fused = || patch::rough_seconds(group, limits).map(|seconds| chain(patch::FAMILY, seconds));
    if group.steps.len() > 1 {
        return fused().into_iter().collect();
    }
    if step.accesses().count() > limits.buffers {
        return SmallVec::new();
    }
    if !step.lookups.is_empty() {
        let quote = |(seconds, schedule)| Quote::new(direct::family(step), seconds, step, schedule);
        return direct::gather::schedules(step, limits).into_iter().map(quote).collect();
    }
    let is_launch_bound = step.outputs().saturating_mul(step.terms()) < LAUNCH_BOUND;
    if step.terms() <= SHORT_SUMS[usize::from(is_launch_bound)] {
        return smallvec![chain(direct::family(step), streaming_seconds(step, limits))];
    }
    let schedules = direct::schedules(step, limits).into_iter();
    let mut quotes: SmallVec<_> =
        schedules.map(|(seconds, schedule)| Quote::new(direct::family(step), seconds, step, schedule)).collect();
    quotes.extend((step.terms() <= LONGEST_FUSED_SUM).then(fused).flatten());
    quotes.extend(tiled(step, limits));
    quotes
}

/// How much longer than its bytes alone a step takes because its tensors lie in different orders, and so move in
/// short runs.
pub(crate) fn transposition_factor(step: &Step) -> f64 {
    /// The share of its time that a transposed tensor adds however long its runs are, and the bytes that each run wastes.
    const LEAST_LOSS: f64 = 0.06;
    const WASTED_BYTES: f64 = 4.0;
    let Some(largest) = step.accesses().max_by_key(|access| bytes(step, access)) else { return 1.0 };
    let leading = fastest_first(&largest.strides).first().copied();
    let mut excess = 0.0;
    for access in step.accesses() {
        let Some(&axis) = fastest_first(&access.strides).first() else { continue };
        let run = (step.extents[axis] * access.dtype.size()) as f64;
        let loss = if access.strides[axis].unsigned_abs() > 1 { 1.0 } else { LEAST_LOSS + WASTED_BYTES / run };
        excess += if Some(axis) == leading { 0.0 } else { loss * bytes(step, access) as f64 };
    }
    1.0 + excess / step.bytes()
}

/// The time of a step that has no reduction, or a short one.
pub(crate) fn streaming_seconds(step: &Step, limits: &Limits) -> f64 {
    let instructions = step.outputs() as f64 * (2.0 + step.terms() as f64 * timing::instructions(step, limits));
    let memory = step.bytes() * transposition_factor(step) / limits.bandwidth;
    limits.launch_seconds + timing::overlapped(&[memory, 4.0 * instructions / limits.flops_32, LATENCY])
}

/// How a kernel family multiplies tiles.
#[derive(Clone, Copy)]
pub(crate) struct Tiles {
    /// Multiply-adds of the step's dtype a second, on the whole device, in the largest tiles.
    pub rate: f64,
    /// How much longer than its bytes alone the step takes to move.
    pub memory_factor: f64,
    /// How many times as fast as [`timing::cached`] has it the tiles' factors come through the cache.
    pub cache_gain: f64,
    /// The rows and the columns of a tile are multiples of these.
    pub granules: [usize; 2],
    /// The terms in a stage, and the number to which they are rounded up.
    pub depth: usize,
    pub atom: usize,
    /// The rows and the columns of the largest tile.
    pub largest: [usize; 2],
    /// How many of those share a multiprocessor.
    pub resident: f64,
    pub launch_seconds: f64,
    /// The seconds from one stage of a tile to the next, at the least.
    pub stage_seconds: f64,
    /// The most terms in a part.
    pub longest_sum: usize,
}

impl Tiles {
    /// The rough time of a product with `terms` positions, and the number of parts that achieves it.
    pub fn price(&self, step: &Step, terms: usize, limits: &Limits) -> (f64, usize) {
        let size = |role: Role| step.as_product().map_or(1, |product| product.size(role));
        let sides = [size(Role::Left).max(size(Role::Right)), size(Role::Left).min(size(Role::Right))];
        let element = step.inputs.iter().map(|input| input.access.dtype.size()).max().unwrap_or(1) as f64;
        let memory = self.memory_factor * step.bytes() * transposition_factor(step) / limits.bandwidth;
        let (processors, stages) = (limits.multiprocessors as f64, terms.div_ceil(self.depth));
        let fewest = terms.div_ceil(self.longest_sum);
        let mut best = (f64::INFINITY, fewest);
        for (shrink, efficiency) in TILE_SIZES {
            let resident = (shrink as f64 * self.resident).min(MOST_RESIDENT);
            let cut = |side: usize, most: usize| {
                let count = sides[side].div_ceil(most);
                (count as f64, sides[side].div_ceil(count).next_multiple_of(self.granules[side]) as f64)
            };
            let [tallest, widest] = self.largest.map(|side| side / shrink);
            let (across, columns) = cut(1, widest);
            let (down, rows) = cut(0, if columns * 2.0 <= widest as f64 { 2 * tallest } else { tallest });
            // Small matrices of a batch share a tile.
            let batch =
                ((tallest * widest) as f64 / (rows * columns)).clamp(1.0, MOST_BATCHED).min(size(Role::Batch) as f64);
            let tiles = (size(Role::Batch) as f64 / batch).ceil() * across * down;
            let filling = ((resident * processors / tiles) as usize).min(stages / FEWEST_STAGES);
            for parts in [fewest].into_iter().chain((filling > fewest).then_some(filling)) {
                let each = (tiles * parts as f64 / processors).ceil();
                let own_terms = terms.div_ceil(parts).next_multiple_of(self.atom) as f64;
                let times = [
                    memory,
                    each * batch * rows * columns * own_terms * processors / (self.rate * efficiency),
                    each * processors * timing::cached(limits, batch * (rows + columns) * own_terms * element)
                        / self.cache_gain,
                    (each / resident).ceil() * (stages.div_ceil(parts) as f64 * self.stage_seconds + LATENCY),
                ];
                let merge = limits.launch_seconds + timing::cached(limits, 2.0 * parts::bytes(step, parts) as f64);
                let seconds = self.launch_seconds + timing::overlapped(&times) + if parts > 1 { merge } else { 0.0 };
                if seconds < best.0 {
                    best = (seconds, parts);
                }
            }
        }
        best
    }
}

/// The quote of the SIMT family, or of its form with cooperative matrices.
fn tiled(step: &Step, limits: &Limits) -> Option<Quote> {
    let matrices = simt::takes(step, limits)?;
    let [leader, rival] = leaders(step);
    let blocks = match (leader, rival) {
        // The blocks follow each other along the second axis. They must not span it, as no part can end inside a block.
        (Some((_, first)), Some((_, second))) if step.extents[first] > LEADING_TERMS => {
            smallvec![(second, 1), (first, LEADING_TERMS)]
        }
        _ => leader.iter().chain(&rival).map(|&(_, axis)| (axis, 1)).collect::<SmallVec<[_; 2]>>(),
    };
    let schedule = Schedule { is_cooperative: matrices, ..Schedule::led_by(step, blocks) };
    let each = timing::instructions(step, limits) * if step.is_product() { 1.0 } else { SEMIRING_FACTOR };
    let gain = if matrices { simt::MATRIX_GAIN } else { 1.0 };
    let tiles = Tiles {
        rate: TILE_EFFICIENCY * gain * limits.flops_32 / 2.0 / each,
        memory_factor: TILE_MEMORY_FACTOR,
        cache_gain: CACHE_GAIN,
        resident: 1.0,
        launch_seconds: limits.launch_seconds,
        granules: [16, 8],
        depth: STAGE_GRANULE,
        atom: 4,
        largest: [if step.compute.size() > 4 { 96 } else { 128 }; 2],
        stage_seconds: LATENCY,
        longest_sum: LONGEST_TILED_SUM,
    };
    let (seconds, parts) = tiles.price(step, schedule.length(), limits);
    let schedule = schedule.split(parts, if matrices { simt::DEEPEST_MATRIX_STAGE } else { STAGE_GRANULE });
    Some(Quote::new(if matrices { simt::MATRIX_FAMILY } else { simt::FAMILY }, seconds, step, schedule))
}

#[cfg(all(test, feature = "wgpu"))]
mod tests {
    use super::*;
    use crate::program::{Access, Input, Place};
    use crate::types::{DType, Layout};

    #[test]
    fn a_long_sum_is_split_whichever_axes_its_factors_are_contiguous_along() {
        for extents in [[150, 20, 22, 6144], [64, 8, 9, 2_500_001], [8, 64, 100_003, 16], [2000, 2000, 1000, 10_007]] {
            for [left, right] in [[[0, 3, 2], [1, 2, 3]], [[0, 2, 3], [1, 3, 2]], [[0, 2, 3], [2, 3, 1]]] {
                let access = |number: usize, axes: &[usize]| {
                    let strides = Layout::dense(&extents, axes.iter().rev().copied()).unwrap().strides;
                    Access { place: Place::Argument(number), dtype: DType::F32, strides, aligned: true }
                };
                let inputs = [access(0, &left), access(1, &right)].map(Input::plain);
                let step = Step::new(extents[..].into(), 2, inputs, access(2, &[0, 1]));
                let Quote { schedule, .. } = tiled(&step, &Limits::H100).unwrap();
                assert!(schedule.chunk <= LONGEST_TILED_SUM, "{schedule:?}");
                assert!(schedule.parts() >= Limits::H100.multiprocessors / 2, "{schedule:?}");
            }
        }
    }
}
