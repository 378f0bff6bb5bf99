//! The features of a tiling's work, which `weights` turns into a time.
//!
//! A new feature is a variant of [`Feature`] before the last, its amount in [`Features::new`], and a line in
//! `profiles/built-in.json` for each resource that it takes.

use serde::Deserialize;

use super::atom::Math;
use super::problem::{A, B, C, Problem};
use super::raster::Raster;
use super::registers::WARPGROUP;
use super::tiling::{G, K, M, N, Tiling};
use crate::backend::cuda::hardware::Hardware;
use crate::program::Role;
use crate::types::DType;

// The numbers below shape the features. They were set from timings on an H100, and the weights were fitted with them in
// place.

/// The share of the larger operand that each further tile that uses it reads from device memory again, and the most
/// such tiles that count.
const MISSED_SHARE: f64 = 0.1;
const MOST_MISSES: f64 = 2.0;

/// The most steps of a tile whose lines count as being in the cache together, and the most cachefuls that count.
const MOST_CACHED_STEPS: f64 = 8.0;
const MOST_CROWDING: f64 = 3.0;

/// With two stages, TMA's next copy can only start when the slowest warp has left the last step, and is this much
/// later.
const TWO_STAGE_LATENESS: f64 = 1.7;

/// The kibibytes of L1 cache that the largest carve-out of shared memory leaves on an H100, and the step between
/// carve-outs.
const LEAST_L1_KIB: usize = 28;
const CARVE_OUT_KIB: usize = 32;

/// What it takes a warp to widen one pair of bytes in each thread, in the features that cost alike; and how much more it
/// takes to make bf16 than f16.
const WIDENING: [(Feature, f64); 3] = [(Feature::Fragments, 1.5), (Feature::Functions, 3.0), (Feature::Steps, 0.09)];
const BF16_WIDENING: f64 = 1.6;

/// What one box of a tensor costs to move.
struct Traffic {
    /// Sectors of 32 bytes, and lines of 128, that it touches.
    sectors: f64,
    lines: f64,
    /// Instructions, counting each warp's.
    instructions: f64,
    run: f64,
    /// Whether some of its runs start inside a sector.
    misaligned: bool,
}

impl Traffic {
    fn new(problem: &Problem, tiling: &Tiling, tensor: usize) -> Traffic {
        let (size, elements) = (problem.tensors[tensor].dtype.size(), tiling.elements(tensor));
        let whole = tiling.run(problem, tensor).bytes;
        let (mut run, vector) = (whole, if tensor == C { tiling.vector } else { tiling.operands[tensor].vector });
        let instructions = if tensor == C && !tiling.staged {
            // A warp's store covers eight rows or eight columns, and only those that come first are neighbours.
            // Columns that are not stored in pairs are every other one.
            let leads =
                |&axis: &usize| tiling.paired || (tiling.weights[axis] == 1 && problem.axes[axis].role == Role::Left);
            run = run.min(size * problem.unit_axis(C).filter(leads).map_or(1, |_| 8));
            tiling.padded(G) * tiling.padded(M) * tiling.padded(N) / vector / 32
        } else {
            let map = tiling.thread_map(tensor, &problem.tensors[tensor].order);
            run = run.min(32 * vector * size);
            // Realignment takes a second load, and for the result also some arithmetic and a pass over the ends.
            let each = if tiling.is_realigned(tensor) { 2 + usize::from(tensor == C) } else { 1 };
            map.passes() * map.threads().div_ceil(32) * each
        };
        let apart = problem.axes.iter().map(|axis| axis.strides[tensor].unsigned_abs() * size);
        let starts = apart.filter(|&bytes| bytes >= whole).fold(32, |bits, bytes| bits | bytes);
        let alignment = 1 << (starts | run).trailing_zeros();
        let touched = |unit: usize| {
            (elements * size) as f64
                * (run + unit - if alignment == 32 { unit.min(1 << run.trailing_zeros()) } else { alignment }) as f64
                / (run * unit) as f64
        };
        Traffic {
            sectors: touched(32),
            lines: touched(128),
            instructions: instructions as f64,
            run: whole as f64,
            misaligned: starts % 32 != 0,
        }
    }
}

/// What a tiling asks of the card. All but the cycles of device memory are for the busiest multiprocessor.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Feature {
    /// Cycles of the tensor cores at their peak, for each kind of `Math`.
    Half,
    Warpgroup,
    Bf16x3,
    Tf32,
    Double,
    /// Those cycles for bf16x3 with TMA, where warpgroups take turns and one multiplies while another adds.
    TmaBf16x3,
    /// Cycles of shared memory in which fragments are read.
    Fragments,
    /// Cycles in which numbers are converted to or from f64.
    Conversions,
    /// Instructions of the prologues and of the epilogue, counting each warp's.
    Functions,
    /// The 32-byte sectors and the 128-byte lines of the operands that are read.
    ReadSectors,
    ReadLines,
    /// Lines that TMA reads in place of the threads.
    TmaLines,
    /// Rows of TMA's boxes that start inside a sector.
    MisalignedRows,
    /// Lines that narrow copies bring through the L1 cache, over the kibibytes that shared memory leaves it.
    CachedLines,
    /// Instructions that read the operands, counting each warp's.
    Reads,
    /// Stores of single elements from registers to shared memory.
    ViaRegisters,
    /// Copies whose elements scatter in shared memory.
    Scattered,
    /// Vectors that are realigned, or pass through a prologue, within shared memory, counting each warp's.
    Rewritten,
    /// The sectors of the result that are written.
    WriteSectors,
    /// Sectors that staged stores write only in part.
    PartialSectors,
    /// Sectors that stores from registers write only in part.
    DirectPartialSectors,
    /// Sectors of the result that leave while the block multiplies nothing.
    IdleSectors,
    /// The lines of the result that are written, and the instructions that write them.
    WriteLines,
    Writes,
    /// Stores that realign a misaligned row first.
    RealignedWrites,
    /// Stores from the accumulators to device memory, and to shared memory.
    Direct,
    Staged,
    /// Steps and work items, counting each warp's.
    Steps,
    Items,
    /// Cycles of device memory at its peak.
    ReadMemory,
    WriteMemory,
    /// Cycles of device memory at its peak, over the bytes in a run.
    ReadRuns,
    WriteRuns,
    /// Cycles of device memory for lines that tiles share, times the part of the cache that the tiles in flight fill.
    ReadEvictions,
    WriteEvictions,
    /// Cycles of device memory for a result with misaligned runs that is stored from registers.
    PartialMemory,
    /// Cycles of the tensor cores at their peak, for a warpgroup that has a multiprocessor to itself. Nothing fills its pauses.
    Alone,
    /// Steps of a ring with two stages, where a block often waits for its next copy with nothing to do.
    ShallowSteps,
    /// Asynchronous copies, and loads into registers, that a multiprocessor waits for one after another.
    Waits,
    RegisterWaits,
}

const FEATURES: usize = Feature::RegisterWaits as usize + 1;

#[derive(Clone, Debug)]
pub(crate) struct Features {
    pub amounts: [f64; FEATURES],
    /// The blocks that share a multiprocessor, and the warps in each.
    pub blocks: f64,
    pub warps: f64,
    /// The items that each block takes.
    pub waves: f64,
}

impl Default for Features {
    fn default() -> Features {
        Features { amounts: [0.0; FEATURES], blocks: 1.0, warps: 1.0, waves: 1.0 }
    }
}

impl Features {
    pub(super) fn new(
        problem: &Problem,
        tiling: &Tiling,
        hardware: &Hardware,
        split_k: usize,
        raster: Option<&Raster>,
    ) -> Features {
        let items = (tiling.count(problem, false) * split_k).div_ceil(hardware.multiprocessors) as f64;
        let steps = items * tiling.count(problem, true).div_ceil(split_k) as f64;
        let (blocks, warps) = ((tiling.blocks as f64).min(items), (tiling.threads() / 32) as f64);
        let traffic = [A, B, C].map(|tensor| Traffic::new(problem, tiling, tensor));
        let sizes = [A, B, C].map(|tensor| problem.tensors[tensor].dtype.size() as f64);
        let staged = [A, B].map(|tensor| problem.tensors[tensor].staged.size() as f64);
        let times =
            tiling.operands.map(|operand| if operand.resident { blocks * operand.stages as f64 } else { steps });
        let fetched = |of: &dyn Fn(usize) -> f64| times[A] * of(A) + times[B] * of(B);
        let applied = |t: usize| (problem.tensors[t].function.unwrap_or(0) * tiling.elements(t)) as f64 / 32.0;
        let singly = |tensor: usize, is: bool| if is { tiling.elements(tensor) as f64 / 32.0 } else { 0.0 };
        let misplaced = |axis: usize| tiling.weights[axis] > 1 || problem.axes[axis].role == Role::Batch;

        let [g, m, n, k] = [G, M, N, K].map(|role| tiling.padded(role) as f64);
        let (kind, rate) = match tiling.math {
            Math::Half | Math::Bytes => (Feature::Half, hardware.mma_rate()),
            Math::Warpgroup => (Feature::Warpgroup, hardware.half_rate()),
            Math::Bf16x3 if tiling.uses_tma() => (Feature::TmaBf16x3, hardware.half_rate() / 2.0),
            Math::Bf16x3 => (Feature::Bf16x3, hardware.half_rate() / 2.0),
            Math::Tf32 => (Feature::Tf32, hardware.mma_rate() / 2.0),
            Math::Double => (Feature::Double, hardware.double_rate()),
        };
        let factors = match tiling.math {
            Math::Warpgroup => [m * k, n * k * m / 64.0],
            Math::Bf16x3 => [2.0 * m * k, 2.0 * n * k * m / 64.0],
            _ => [g * m * k * tiling.warps[N] as f64, g * n * k * tiling.warps[M] as f64],
        };
        let widened = |tensor: usize| {
            let is_narrow = problem.tensors[tensor].dtype.real() != DType::F64;
            if tiling.math == Math::Double && is_narrow { sizes[tensor] / 4.0 / 16.0 } else { 0.0 }
        };
        // An operand that does not fit in the cache is read again for each wave of tiles.
        let bytes = [A, B, C].map(|tensor| problem.tensors[tensor].bytes);
        let smaller = bytes[A].min(bytes[B]) / problem.size(Role::Batch) as f64 / split_k as f64;
        let waves = items / blocks;
        let lost = if smaller > hardware.reusable_bytes() { smaller } else { 0.0 };
        let again = raster.map_or(lost, |raster| raster.bytes.min(lost)) * (waves - 1.0);
        // Tiles that share a part of the larger one do not always find it there either.
        let largest = usize::from(bytes[B] > bytes[A]);
        let sharers = problem.size([Role::Right, Role::Left][largest]) as f64 / tiling.sizes[[N, M][largest]] as f64;
        let again = again + MISSED_SHARE * bytes[largest] * (sharers.ceil() - 1.0).min(MOST_MISSES);
        let written =
            if split_k > 1 { (split_k * problem.compute.size()) as f64 * bytes[C] / sizes[C] } else { bytes[C] };
        let per_byte = hardware.clock / hardware.bandwidth;
        let stores = items * g * m * n / if tiling.paired { 64.0 } else { 32.0 };
        let waits = if tiling.loads_via_registers() { Feature::RegisterWaits } else { Feature::Waits };

        // A line with runs of several tiles is only moved once if it stays in the cache until they have all come.
        let shared = |tensor: usize| (1.0 - traffic[tensor].run / 128.0).max(0.0);
        let lines = traffic[largest].lines * (steps / items).min(MOST_CACHED_STEPS) + traffic[C].lines;
        let crowding =
            (lines * 128.0 * blocks * hardware.multiprocessors as f64 / hardware.cache_bytes as f64).min(MOST_CROWDING);

        let is_narrow = |tensor: usize| tiling.operands[tensor].vector as f64 * sizes[tensor] < 16.0;
        let taken = tiling.blocks * (tiling.operand_bytes() + tiling.staging_bytes(problem));
        let spare =
            (LEAST_L1_KIB + hardware.shared_bytes.saturating_sub(taken) / 1024 / CARVE_OUT_KIB * CARVE_OUT_KIB) as f64;
        let lateness = if tiling.uses_tma() && tiling.stages == 2 { TWO_STAGE_LATENESS } else { 1.0 };
        let partial = if tiling.staged { Feature::PartialSectors } else { Feature::DirectPartialSectors };
        let misaligned = |tensor: usize| {
            let rows = tiling.elements(tensor) as f64 * sizes[tensor] / tiling.operands[tensor].swizzle as f64;
            if traffic[tensor].misaligned { rows / 2.0 } else { 0.0 }
        };

        let rewritten = |tensor: usize| match (tiling.is_realigned(tensor), problem.tensors[tensor].function) {
            (true, None) => traffic[tensor].instructions / 2.0,
            (false, None) => 0.0,
            (_, Some(_)) => traffic[tensor].instructions,
        };

        // These are the pairs of bytes that loaders widen, counting each warp's.
        let pairs = fetched(&|t| match problem.tensors[t].staged {
            _ if !problem.widens(t) => 0.0,
            DType::BF16 => BF16_WIDENING * tiling.elements(t) as f64 / 64.0,
            _ => tiling.elements(t) as f64 / 64.0,
        });
        let multiplying = steps * g * m * n * k * if problem.compute.is_complex() { 4.0 } else { 1.0 } / rate;
        let is_alone = tiling.math.is_warpgroup() && tiling.blocks * tiling.threads() == WARPGROUP;
        let mut amounts = [0.0; FEATURES];
        for (feature, amount) in [
            (kind, multiplying),
            (Feature::Alone, if is_alone { multiplying } else { 0.0 }),
            (Feature::Fragments, steps * (factors[A] * staged[A] + factors[B] * staged[B]) / 128.0),
            (
                Feature::Conversions,
                steps * (factors[A] * widened(A) + factors[B] * widened(B)) + items * g * m * n * widened(C),
            ),
            (Feature::Functions, fetched(&applied) + if split_k > 1 { 0.0 } else { items * applied(C) }),
            (Feature::ReadSectors, fetched(&|t| traffic[t].sectors)),
            (if tiling.uses_tma() { Feature::TmaLines } else { Feature::ReadLines }, fetched(&|t| traffic[t].lines)),
            (Feature::MisalignedRows, if tiling.uses_tma() { fetched(&misaligned) } else { 0.0 }),
            (Feature::CachedLines, fetched(&|t| if is_narrow(t) { traffic[t].lines } else { 0.0 }) / spare),
            (Feature::Reads, if tiling.uses_tma() { 0.0 } else { fetched(&|t| traffic[t].instructions) }),
            (Feature::ViaRegisters, fetched(&|t| singly(t, tiling.operands[t].via_registers))),
            (
                Feature::Scattered,
                fetched(&|t| singly(t, problem.unit_axis(t).is_some_and(misplaced)) * sizes[t].max(4.0) / 4.0),
            ),
            (Feature::Rewritten, fetched(&|t| rewritten(t))),
            (Feature::WriteSectors, items * traffic[C].sectors),
            (partial, items * (traffic[C].sectors - tiling.elements(C) as f64 * sizes[C] / 32.0)),
            (Feature::IdleSectors, if tiling.defers { 0.0 } else { items * traffic[C].sectors }),
            (Feature::WriteLines, items * traffic[C].lines),
            (Feature::Writes, items * traffic[C].instructions),
            (
                Feature::RealignedWrites,
                if tiling.realigned_axes.is_empty() { 0.0 } else { items * traffic[C].instructions },
            ),
            (if tiling.staged { Feature::Staged } else { Feature::Direct }, stores),
            (Feature::Steps, steps * warps),
            (Feature::Items, items * warps),
            (Feature::ReadMemory, (bytes[A] + bytes[B] + problem.epilogue_bytes + again) * per_byte),
            (Feature::WriteMemory, written * per_byte),
            (Feature::ReadRuns, (bytes[A] / traffic[A].run + bytes[B] / traffic[B].run) * per_byte),
            (Feature::WriteRuns, written / traffic[C].run * per_byte),
            (Feature::ReadEvictions, (bytes[A] * shared(A) + bytes[B] * shared(B)) * per_byte * crowding),
            (Feature::WriteEvictions, written * shared(C) * per_byte * crowding),
            (Feature::PartialMemory, if !tiling.staged && traffic[C].misaligned { written * per_byte } else { 0.0 }),
            (Feature::ShallowSteps, if tiling.stages == 2 { steps } else { 0.0 }),
            (waits, steps / blocks / tiling.prefetch() as f64 * lateness),
        ] {
            amounts[feature as usize] = amount.max(0.0);
        }
        WIDENING.iter().for_each(|&(feature, each)| amounts[feature as usize] += each * pairs);
        Features { amounts, blocks, warps, waves }
    }
}
