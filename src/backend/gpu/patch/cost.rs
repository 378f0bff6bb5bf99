//! The modelled time of a patching.

use super::Patching;
use super::slots::{Patch, Problem};
use super::sweep::Sweep;
use super::work::{DEPENDENT_CYCLES, Work, indexing};
use crate::backend::gpu::timing::{self, CACHE_BYTES, ISSUE_RATE, LATENCY, LINE, REGISTERS, SECTOR, WARP};
use crate::backend::gpu::{Limits, RESERVED_BYTES};

/// The registers of a thread beside its loads.
const BASE_REGISTERS: f64 = 56.0;
/// The instructions for a step's barrier, for a warp's patch, and for each axis of that patch.
const STEP_INSTRUCTIONS: f64 = 20.0;
const PATCH_INSTRUCTIONS: usize = 20;
const AXIS_INSTRUCTIONS: usize = 10;
/// Padding adds about a tenth to a patch's workgroup memory.
const PADDING_FACTOR: f64 = 1.1;
/// Measured times are this share of the model's.
const SCALE: f64 = 0.94;

/// How much longer than on CUDA a patch of `bytes` takes. Even a tiny one costs as much as one of eight kibibytes more.
fn driver_factor(limits: &Limits, bytes: f64) -> f64 {
    1.0 + limits.patch_cost * (8.0 + bytes / 1024.0)
}

pub(super) fn seconds(problem: &Problem, patching: &Patching, works: &[Work], limits: &Limits) -> f64 {
    let (patch, patches) = (&patching.patch.extents, patching.patch.count as f64);
    let mut accesses: f64 = works.iter().map(|work| work.accesses).sum();
    let mut instructions: f64 = works.iter().map(|work| work.instructions).sum();
    let mut chain: f64 = works.iter().map(|work| work.chain + STEP_INSTRUCTIONS).sum();
    let (mut far, mut cached, mut registers) = (0.0, 0.0, BASE_REGISTERS);
    for slot in problem.slots.iter().filter(|slot| slot.stored.is_some()) {
        let (access, sweep) = (problem.access(slot.uses[0]), Sweep::new(problem, patch, slot));
        let (size, elements) = (access.dtype.size() as f64, problem.elements(patch, slot) as f64);
        let share = if problem.is_constant(patch, slot) { 1.0 / patching.rounds as f64 } else { 1.0 };
        let (once, run) =
            (problem.steps[slot.uses[0].0].elements(access) as f64 * size, problem.run_bytes(patch, slot));
        let all = patches * share * elements * size;
        far += if once > CACHE_BYTES { 0.5 * (once + all) } else { once }
            * timing::run_penalty(run, &access.strides, access.dtype.size());
        let atomics = if slot.uses[0].1.is_none() {
            timing::store_factor(limits, sweep.width * access.dtype.size())
        } else {
            1.0
        };
        cached += all * run.next_multiple_of(SECTOR) as f64 / run as f64 * atomics;
        let vectors = share * elements / sweep.width as f64;
        accesses += share * elements * (problem.size as f64 + size) / LINE as f64;
        if size < problem.size as f64 {
            // Narrow elements are converted one by one, and their widened vectors meet in the banks.
            accesses += 2.0 * share * elements * problem.size as f64 / LINE as f64;
            instructions += 2.0 * share * elements / WARP as f64;
        }
        instructions += vectors / WARP as f64 * indexing(sweep.rank());
        chain += vectors / patching.threads as f64 * indexing(sweep.rank());
        if slot.uses[0].1.is_some() && share == 1.0 {
            registers += elements * size.max(4.0 / sweep.width as f64) / (4 * patching.threads) as f64;
        }
    }
    instructions += (patching.threads / WARP * (PATCH_INSTRUCTIONS + AXIS_INSTRUCTIONS * patch.len())) as f64;
    let by_memory =
        limits.multiprocessor_memory as f64 / (PADDING_FACTOR * patching.patch.bytes as f64 + RESERVED_BYTES as f64);
    let resident = by_memory.min(REGISTERS as f64 / (registers * patching.threads as f64)).floor().max(1.0);
    let waves = (patches / (resident * limits.multiprocessors as f64)).max(1.0);
    let serial = DEPENDENT_CYCLES * chain * timing::cycles(limits, 1.0);
    let waiting = waves * if patching.rounds > 1 { timing::overlapped(&[LATENCY, serial]) } else { LATENCY + serial };
    let busy = timing::cycles(limits, patches);
    let times = [
        far / limits.bandwidth,
        timing::cached(limits, cached),
        busy * accesses,
        busy * instructions / ISSUE_RATE,
        waiting,
    ];
    limits.launch_seconds + SCALE * driver_factor(limits, patching.patch.bytes as f64) * timing::overlapped(&times)
}

/// The time of the best patching, guessed from the least patch. The constants make it follow [`seconds`] of the search's
/// winner over random contractions.
pub(super) fn rough_seconds(problem: &Problem, least: &Patch, limits: &Limits) -> f64 {
    /// Loads from workgroup memory and index arithmetic make the steps take so many times as long as their arithmetic.
    /// The second figure is for fused steps, which share the work of moving their patch.
    const ARITHMETIC_FACTORS: [f64; 2] = [2.8, 2.2];
    /// The bytes to which a patch grows if it can, sharing what the least patches would each load again.
    const USUAL_PATCH_BYTES: f64 = 24e3;
    /// The blocks that then share a multiprocessor, and the cycles from one term of a thread's sum to the next.
    const USUAL_RESIDENT: f64 = 3.0;
    const TERM_CYCLES: f64 = 14.0;
    let (mut far, mut instructions) = (0.0, 0.0);
    let growth = (USUAL_PATCH_BYTES / least.bytes as f64).max(1.0);
    for slot in problem.slots.iter().filter(|slot| slot.stored.is_some()) {
        let access = problem.access(slot.uses[0]);
        let elements = problem.steps[slot.uses[0].0].elements(access) as f64;
        // A run shorter than a sector still moves a whole one.
        let waste = (SECTOR as f64 / problem.run_bytes(&least.extents, slot) as f64).max(1.0);
        far += elements * access.dtype.size() as f64 * if growth > 1.0 { 1.0 } else { waste };
        instructions += elements * if access.dtype.size() < problem.size { 3.0 } else { 1.0 };
    }
    let points = |step: &crate::program::Step| step.outputs() as f64 * step.terms() as f64;
    instructions += problem.steps.iter().map(|step| points(step) * timing::instructions(step, limits)).sum::<f64>();
    let patches = least.count as f64;
    let idle = (2.0 * limits.multiprocessors as f64 / patches).max(1.0);
    let rounds = (patches / growth / (USUAL_RESIDENT * limits.multiprocessors as f64)).max(1.0);
    let chain: f64 = problem.steps.iter().map(|step| step.terms() as f64).sum();
    let times = [
        far / limits.bandwidth,
        timing::cached(limits, patches * least.bytes as f64 / growth),
        ARITHMETIC_FACTORS[usize::from(problem.steps.len() > 1)] * idle * 2.0 * instructions / limits.flops_32,
        LATENCY + rounds * chain * TERM_CYCLES * timing::cycles(limits, 1.0),
    ];
    let driver = driver_factor(limits, (least.bytes as f64).max(USUAL_PATCH_BYTES / 2.0));
    limits.launch_seconds + driver * timing::overlapped(&times)
}
