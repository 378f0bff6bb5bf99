//! The modelled time of a shape.

use super::Shape;
use super::patch::Problem;
use super::sweep::Sweep;
use super::work::Work;
use crate::backend::gpu::Limits;
use crate::backend::gpu::timing::{self, CACHE_BYTES, LATENCY, WARP};

pub(super) fn seconds(problem: &Problem, shape: &Shape, works: &[Work], limits: &Limits) -> f64 {
    let (patch, patches) = (&shape.patch.extents, shape.patch.count as f64);
    let mut accesses: f64 = works.iter().map(|work| work.accesses).sum();
    let mut instructions: f64 = works.iter().map(|work| work.instructions).sum();
    let mut chain: f64 = works.iter().map(|work| work.chain + 20.0).sum();
    let (mut far, mut cached, mut registers) = (0.0, 0.0, 56.0);
    for slot in problem.slots.iter().filter(|slot| slot.stored.is_some()) {
        let (access, sweep) = (problem.access(slot.uses[0]), Sweep::new(problem, patch, slot));
        let (size, elements) = (access.dtype.size() as f64, problem.elements(patch, slot) as f64);
        let share = if problem.is_constant(patch, slot) { 1.0 / shape.rounds as f64 } else { 1.0 };
        let (once, run) =
            (problem.steps[slot.uses[0].0].elements(access) as f64 * size, problem.run_bytes(patch, slot));
        let all = patches * share * elements * size;
        far += if once > CACHE_BYTES { 0.5 * (once + all) } else { once }
            * timing::run_penalty(run, &access.strides, access.dtype.size());
        let atomics = if slot.uses[0].1.is_none() && !limits.narrow_stores && sweep.width as f64 * size < 4.0 {
            8.0
        } else {
            1.0
        };
        cached += all * run.next_multiple_of(32) as f64 / run as f64 * atomics;
        let vectors = share * elements / sweep.width as f64;
        accesses += share * elements * (problem.size as f64 + size) / 128.0;
        if size < problem.size as f64 {
            // Narrow elements are converted one by one, and their widened vectors meet in the banks.
            accesses += 2.0 * share * elements * problem.size as f64 / 128.0;
            instructions += 2.0 * share * elements / WARP as f64;
        }
        instructions += vectors / WARP as f64 * (6.0 + 4.0 * sweep.rank() as f64);
        chain += vectors / shape.threads as f64 * (6.0 + 4.0 * sweep.rank() as f64);
        if slot.uses[0].1.is_some() && share == 1.0 {
            registers += elements * size.max(4.0 / sweep.width as f64) / (4 * shape.threads) as f64;
        }
    }
    instructions += (shape.threads / WARP * (20 + 10 * patch.len())) as f64;
    let by_memory = limits.multiprocessor_memory as f64 / (1.1 * shape.patch.bytes as f64 + 1024.0);
    let resident = by_memory.min(65536.0 / (registers * shape.threads as f64)).floor().max(1.0);
    let waves = (patches / (resident * limits.multiprocessors as f64)).max(1.0);
    let serial = 4.0 * chain * timing::cycles(limits, 1.0);
    let waiting = waves * if shape.rounds > 1 { timing::overlapped(&[LATENCY, serial]) } else { LATENCY + serial };
    let busy = timing::cycles(limits, patches);
    let times =
        [far / limits.bandwidth, timing::cached(limits, cached), busy * accesses, busy * instructions / 3.0, waiting];
    // Even a tiny patch costs as much as one of eight kibibytes more.
    let driver = 1.0 + limits.patch_cost * (8.0 + shape.patch.bytes as f64 / 1024.0);
    limits.launch_seconds + 0.94 * driver * timing::overlapped(&times)
}
