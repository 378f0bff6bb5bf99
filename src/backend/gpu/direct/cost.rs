//! The modelled time of a spread: the slowest of device memory, the caches, arithmetic, and waiting for loads.

use super::{Spread, THREADS, widest};
use crate::backend::gpu::Limits;
use crate::backend::gpu::registers::{Digit, Digits, Pattern, leading};
use crate::backend::gpu::timing::{self, CACHE_BYTES, ISSUE_RATE, LATENCY, LINE, REGISTERS, SECTOR, WARP};
use crate::program::Step;

/// A tensor this small stays in each multiprocessor's own cache.
pub(super) const NEAR_BYTES: f64 = 64e3;

/// The instructions and the registers that every thread needs, and the most registers that one input's loads hold.
const BASE_INSTRUCTIONS: f64 = 30.0;
const BASE_REGISTERS: f64 = 24.0;
const MOST_LOAD_REGISTERS: f64 = 48.0;
/// The instructions for an access, for a digit of an index beside its strides, and for a round of merging.
const ACCESS_INSTRUCTIONS: f64 = 3.0;
const DIGIT_INSTRUCTIONS: usize = 5;
const ROUND_INSTRUCTIONS: f64 = 8.0;
/// The cycles of the nearest cache for each line that a warp's access touches.
const LINE_CYCLES: f64 = 1.4;
/// The most blocks on a multiprocessor.
const MOST_RESIDENT: f64 = 8.0;
/// What a block's start and end, and each round of merging, add to its waiting, in latencies of a load.
const BLOCK_LATENCIES: f64 = 0.3;
const ROUND_LATENCIES: f64 = 0.1;
/// Large tiles leave few warps to hide the latency of their own arithmetic. The time is scaled by this, plus 1 for so many
/// registers.
const SCALE: f64 = 0.96;
const DOUBLING_REGISTERS: f64 = 2000.0;

pub(super) fn seconds(step: &Step, spread: &Spread, limits: &Limits) -> f64 {
    let (tiling, rank) = (&spread.tiling, step.extents.len());
    let (kept, reduced) = (tiling.digits(&(0..step.kept)), tiling.digits(&(step.kept..rank)));
    let blocks = spread.blocks(step) as f64 * spread.parts as f64;
    let items = (spread.turns() * spread.unroll) as f64;
    // The outputs and the terms that one warp covers.
    let (along, across) = match spread.terms_first {
        true => (WARP.div_ceil(spread.across), spread.across.min(WARP)),
        false => (spread.along.min(WARP), WARP.div_ceil(spread.along)),
    };
    let warp: Digits = leading(&kept, along).chain(leading(&reduced, across)).collect();
    let mut block: Digits =
        leading(&kept, spread.along).chain(leading(&reduced, spread.across * spread.unroll)).collect();
    for (axis, split) in tiling.splits.iter().enumerate().filter(|(_, split)| split.held() > 1) {
        let gap = split.rest(step.extents[axis]) * split.lanes * split.inner;
        block.extend([Digit { axis, count: split.inner, scale: 1 }, Digit { axis, count: split.repeat, scale: gap }]);
    }

    let totals = tiling.held(0..step.kept) as f64;
    let words = step.compute.size().div_ceil(4) as f64;
    let warps = (THREADS / WARP) as f64;
    // Bytes from device memory; bytes through the shared cache for a block; cycles and instructions for a warp.
    let (mut far, mut cached, mut cycles, mut instructions, mut registers) =
        (0.0, 0.0, 0.0, BASE_INSTRUCTIONS, BASE_REGISTERS + totals * words);
    for (index, access) in step.accesses().enumerate() {
        let (size, strides) = (access.dtype.size(), &access.strides[..]);
        let (is_input, is_output) = (index < step.inputs.len(), std::ptr::eq(access, &step.output));
        let (held, width) = (tiling.elements(strides) as f64, tiling.run(strides, widest(access)).width);
        let requests = held / width as f64 * if is_input { items } else { 1.0 };
        let request = Pattern::new(warp.iter().copied(), strides, size, width * size);
        let footprint = Pattern::new(block.iter().copied(), strides, size, size);
        cycles += requests * (LINE_CYCLES * request.granules(LINE)).max((width * size) as f64 / 4.0);
        instructions += requests * (ACCESS_INSTRUCTIONS + if size < 4 { width as f64 } else { 0.0 });

        let bytes = step.elements(access) as f64 * size as f64;
        let passes = kept.iter().chain(&reduced).rev().take_while(|digit| strides[digit.axis] == 0);
        let rereads: f64 = if is_input && bytes > CACHE_BYTES { passes.map(|d| d.count as f64).product() } else { 1.0 };
        far += bytes * rereads * timing::run_penalty(footprint.pieces(SECTOR).1, strides, size);
        if is_output {
            let atomics = timing::store_factor(limits, width * size);
            cached += warps / spread.across as f64 * requests * request.granules(SECTOR) * SECTOR as f64 * atomics;
            // A sector that two warps each write a part of costs as much as two more.
            let (pieces, span) = request.pieces(SECTOR);
            if strides.iter().map(|stride| stride.unsigned_abs() * size).any(|step| step > span && step % SECTOR != 0) {
                far += blocks * warps / spread.across as f64 * requests * pieces * 2.0 * SECTOR as f64;
            }
        } else if bytes > NEAR_BYTES {
            cached += footprint.granules(SECTOR) * SECTOR as f64 * if is_input { spread.turns() as f64 } else { 1.0 };
        }
        if is_input {
            registers += (held * spread.unroll as f64 * size as f64 / 4.0).min(MOST_LOAD_REGISTERS);
        }
    }
    let arithmetic = timing::instructions(step, limits) * tiling.held(0..rank) as f64;
    let indexing = |digits: &Digits| (digits.len() * (DIGIT_INSTRUCTIONS + step.inputs.len())) as f64;
    instructions += indexing(&kept) + items * (arithmetic + indexing(&reduced));
    let shuffled = spread.shuffled(limits);
    let rounds = (spread.across / shuffled).next_power_of_two().ilog2() as f64;
    let merges = totals * words * (shuffled.ilog2() as f64 + 2.0 * rounds.min(2.0));
    cycles += 2.0 * merges;
    instructions += 2.0 * merges + ROUND_INSTRUCTIONS * rounds;

    let resident = (REGISTERS as f64 / (registers * THREADS as f64)).floor().clamp(1.0, MOST_RESIDENT);
    let waves = (blocks / (resident * limits.multiprocessors as f64)).max(1.0);
    let waiting = waves * LATENCY * (spread.turns() as f64 + BLOCK_LATENCIES + ROUND_LATENCIES * rounds);
    // Once memory is busy, each further load waits twice as long.
    let waiting = waiting + (waiting - 2.0 * LATENCY).max(0.0);
    let busy = timing::cycles(limits, blocks) * warps;
    let merging = match spread.parts {
        1 => 0.0,
        parts => {
            limits.launch_seconds
                + 2.0 * (parts * step.compute.size()) as f64 * step.outputs() as f64 / limits.bandwidth
        }
    };
    let times = [
        far / limits.bandwidth,
        timing::cached(limits, blocks * cached),
        busy * cycles,
        busy * instructions / ISSUE_RATE,
        waiting,
    ];
    limits.launch_seconds + timing::overlapped(&times) * (SCALE + registers / DOUBLING_REGISTERS) + merging
}
