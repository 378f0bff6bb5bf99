//! What the cost models of the portable families assume of every GPU.
//!
//! Sizes are those of NVIDIA's cards. The weights, here and in each family's `cost.rs`, come from timings
//! on an H100, and those of the SIMT family on an H200.

use smallvec::SmallVec;

use super::Limits;
use crate::program::Step;

/// The threads whose accesses coalesce.
pub(crate) const WARP: usize = 32;
/// The bytes of a sector, which is the least that the caches move, and of a line.
pub(crate) const SECTOR: usize = 32;
pub(crate) const LINE: usize = 128;
/// The banks of workgroup memory, each a word wide.
const BANKS: usize = 32;
/// The registers of a multiprocessor.
pub(crate) const REGISTERS: usize = 1 << 16;
/// The instructions that a multiprocessor issues in a cycle, out of a peak of four.
pub(super) const ISSUE_RATE: f64 = 3.0;
/// A term that is no multiply-add takes about so many times the instructions.
pub(super) const SEMIRING_FACTOR: f64 = 4.0;
/// A tensor up to this size is read again from the shared cache, not from device memory.
pub(super) const CACHE_BYTES: f64 = 20e6;
/// Seconds from a load to its data, on a busy device.
pub(super) const LATENCY: f64 = 0.7e-6;

/// A group with fewer points in its loop nests than this takes as long as its launch.
pub(super) const LAUNCH_BOUND: usize = 1 << 16;

/// The seconds that one cycle in each of `blocks` adds to a kernel.
pub(super) fn cycles(limits: &Limits, blocks: f64) -> f64 {
    let processors = limits.multiprocessors as f64;
    // A multiprocessor makes 128 multiply-adds a cycle.
    (blocks / processors).ceil() * processors * 256.0 / limits.flops_32
}

/// The seconds that `bytes` take through the shared cache.
pub(super) fn cached(limits: &Limits, bytes: f64) -> f64 {
    /// How many times as fast as device memory that cache is.
    const CACHE_SPEED: f64 = 1.6;
    bytes / (CACHE_SPEED * limits.bandwidth)
}

/// How many times its bytes a store costs. Without narrow stores, one of less than a word takes atomic operations.
pub(super) fn store_factor(limits: &Limits, bytes: usize) -> f64 {
    const ATOMIC_FACTOR: f64 = 8.0;
    if !limits.narrow_stores && bytes < 4 { ATOMIC_FACTOR } else { 1.0 }
}

/// Whether some runs of `bytes` in a tensor start inside a pair of sectors, and so share it with a neighbour.
pub(super) fn is_ragged(bytes: usize, strides: &[isize], size: usize) -> bool {
    strides.iter().map(|stride| stride.unsigned_abs() * size).any(|step| step > bytes && step % (2 * SECTOR) != 0)
}

/// How much longer device memory takes in runs of `bytes` than in endless ones.
pub(super) fn run_penalty(bytes: usize, strides: &[isize], size: usize) -> f64 {
    /// The bytes that each run wastes, if it starts on a pair of sectors and if it does not.
    const WASTED_BYTES: [f64; 2] = [16.0, 56.0];
    1.0 + WASTED_BYTES[usize::from(is_ragged(bytes, strides, size))] / bytes as f64
}

/// The cost of one point of the step's nest, in 32-bit instructions.
pub(super) fn instructions(step: &Step, limits: &Limits) -> f64 {
    let each = if step.compute.is_complex() { 4.0 } else { 1.0 };
    step.term.ops().len().max(1) as f64 * each * limits.flops_32 / limits.flops(step.compute)
}

/// The time of activities that overlap, though never perfectly, which a 4-norm stands for.
pub(crate) fn overlapped(times: &[f64]) -> f64 {
    times.iter().map(|time| time.powi(4)).sum::<f64>().sqrt().sqrt()
}

/// The cycles of a warp's access to `width` elements of workgroup memory at each lane's offset: the most words that one
/// bank serves.
pub(super) fn conflicts(offset: impl Fn(usize) -> usize, width: usize, size: usize) -> f64 {
    let (each, mut cycles) = ((width * size).div_ceil(4), 0);
    // Wide accesses are served a part of the warp at a time.
    let together = if each == 4 { WARP / 4 } else { WARP / each };
    for first in (0..WARP).step_by(together) {
        let mut words: SmallVec<[usize; WARP]> =
            (first..first + together).map(|lane| offset(lane) * size / 4).collect();
        words.sort_unstable();
        words.dedup();
        let mut banks = [0; BANKS];
        words.iter().for_each(|word| banks[word % BANKS] += 1);
        cycles += banks.into_iter().max().unwrap_or(1);
    }
    f64::from(cycles)
}
