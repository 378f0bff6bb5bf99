//! The modelled time of a tiling.

use super::problem::{A, B, C, Math, Problem};
use super::tiling::{G, K, M, N, Tiling};
use super::visit::Bands;
use crate::backend::cuda::hardware::Hardware;
use crate::program::Role;
use crate::types::DType;

/// Sums in f32 are split into parts of at most this many terms, which keeps long ones accurate.
const LONGEST_SUM: usize = 1 << 16;

/// What one box of a tensor costs to move.
struct Traffic {
    /// Sectors of 32 bytes, and lines of 128, that it touches.
    sectors: f64,
    lines: f64,
    /// Instructions, counting each warp's.
    instructions: f64,
    run: f64,
    /// Whether some of its runs start inside a sector.
    crooked: bool,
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
            let walk = tiling.walk(tensor, &problem.tensors[tensor].order);
            run = run.min(32 * vector * size);
            // Shifting takes a second load, and for the result also some arithmetic and a pass over the ends.
            let each = if tiling.is_shifted(tensor) { 2 + usize::from(tensor == C) } else { 1 };
            walk.passes() * walk.threads().div_ceil(32) * each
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
            crooked: starts % 32 != 0,
        }
    }
}

/// Into how many parts the sum is split, so that the tiles fill the card.
pub(super) fn splits(problem: &Problem, tiling: &Tiling, hardware: &Hardware, may_split: bool) -> Option<usize> {
    let (tiles, steps) = (tiling.count(problem, false), tiling.count(problem, true));
    let fewest = if tiling.math == Math::Double { 1 } else { steps.div_ceil(LONGEST_SUM / tiling.sizes[K]) };
    let filling = if may_split { (hardware.multiprocessors * tiling.blocks / tiles).min(steps / 4) } else { 1 };
    let splits = steps.div_ceil(steps.div_ceil(filling.max(fewest)));
    (steps.max(tiles.saturating_mul(splits)) < 1 << 30 && (may_split || splits == 1)).then_some(splits)
}

/// What a tiling asks of the card. All but the cycles of device memory are for the busiest multiprocessor.
#[derive(Clone, Copy, PartialEq)]
enum Load {
    /// Cycles of the tensor cores at their peak, for each kind of `Math`.
    Half,
    Warpgroup,
    Planes,
    /// Warpgroups that need not wait for each other take turns, and one multiplies while another adds.
    BulkPlanes,
    Tf32,
    Double,
    /// Cycles of shared memory in which factors are read.
    Factors,
    /// Cycles in which numbers are converted to or from f64.
    Conversions,
    ReadSectors,
    ReadLines,
    /// Lines that the tensor memory accelerator reads in place of the threads.
    BulkLines,
    /// Rows of its boxes that start inside a sector.
    CrookedRows,
    /// Lines that narrow copies bring through the first-level cache, over the kibibytes that shared memory leaves it.
    CachedLines,
    Reads,
    /// Stores of single elements to shared memory, and copies that scatter there.
    Held,
    Scattered,
    /// Vectors that are shifted within shared memory, counting each warp's.
    Moved,
    WriteSectors,
    /// Those sectors that are written only in part.
    PartialSectors,
    /// The same for stores that bypass shared memory.
    DirectPartialSectors,
    /// Those sectors that leave while the block multiplies nothing.
    IdleSectors,
    WriteLines,
    Writes,
    /// Those that shift their elements first.
    Shifts,
    /// Stores that bypass shared memory, and stores to it.
    Direct,
    Staged,
    /// Steps and items, counting each warp's.
    Steps,
    Items,
    /// Cycles of device memory at its peak, and the same over the bytes in a run.
    ReadMemory,
    WriteMemory,
    ReadRuns,
    WriteRuns,
    /// Cycles of device memory for lines that tiles share, times the part of the cache that the tiles in flight fill.
    ReadEvictions,
    WriteEvictions,
    /// Cycles of device memory for a result with crooked runs that bypasses shared memory.
    PartialMemory,
    /// Copies that a multiprocessor waits for one after another.
    Waits,
    HeldWaits,
}

use Load::*;

const LOADS: usize = Load::HeldWaits as usize + 1;

struct Demand {
    loads: [f64; LOADS],
    /// The blocks that share a multiprocessor, and the warps in each.
    blocks: f64,
    warps: f64,
    /// The items that each block takes.
    waves: f64,
}

impl Demand {
    fn new(problem: &Problem, tiling: &Tiling, hardware: &Hardware, splits: usize, bands: Option<&Bands>) -> Demand {
        let items = (tiling.count(problem, false) * splits).div_ceil(hardware.multiprocessors) as f64;
        let steps = items * tiling.count(problem, true).div_ceil(splits) as f64;
        let (blocks, warps) = ((tiling.blocks as f64).min(items), (tiling.threads() / 32) as f64);
        let traffic = [A, B, C].map(|tensor| Traffic::new(problem, tiling, tensor));
        let sizes = [A, B, C].map(|tensor| problem.tensors[tensor].dtype.size() as f64);
        let times =
            tiling.operands.map(|operand| if operand.resident { blocks * operand.stages as f64 } else { steps });
        let fetched = |of: &dyn Fn(usize) -> f64| times[A] * of(A) + times[B] * of(B);
        let singly = |tensor: usize, is: bool| if is { tiling.elements(tensor) as f64 / 32.0 } else { 0.0 };
        let misplaced = |axis: usize| tiling.weights[axis] > 1 || problem.axes[axis].role == Role::Batch;

        let [g, m, n, k] = [G, M, N, K].map(|role| tiling.padded(role) as f64);
        let (kind, rate) = match tiling.math {
            Math::Half => (Load::Half, hardware.mma_rate()),
            Math::Warpgroup => (Load::Warpgroup, hardware.half_rate()),
            Math::Planes if tiling.is_bulk() => (Load::BulkPlanes, hardware.half_rate() / 2.0),
            Math::Planes => (Load::Planes, hardware.half_rate() / 2.0),
            Math::Tf32 => (Load::Tf32, hardware.mma_rate() / 2.0),
            Math::Double => (Load::Double, hardware.double_rate()),
        };
        let factors = match tiling.math {
            Math::Warpgroup => [m * k, n * k * m / 64.0],
            Math::Planes => [2.0 * m * k, 2.0 * n * k * m / 64.0],
            _ => [g * m * k * tiling.warps[N] as f64, g * n * k * tiling.warps[M] as f64],
        };
        let widened = |tensor: usize| {
            let is_narrow = problem.tensors[tensor].dtype.real() != DType::F64;
            if tiling.math == Math::Double && is_narrow { sizes[tensor] / 4.0 / 16.0 } else { 0.0 }
        };
        // An operand that does not fit in the cache is read again for each wave of tiles.
        let bytes = [A, B, C].map(|tensor| problem.tensors[tensor].bytes);
        let smaller = bytes[A].min(bytes[B]) / problem.size(Role::Batch) as f64 / splits as f64;
        let waves = items / blocks;
        let lost = if smaller > hardware.reusable_bytes() { smaller } else { 0.0 };
        let again = bands.map_or(lost, |bands| bands.bytes.min(lost)) * (waves - 1.0);
        // Tiles that share a part of the larger one do not always find it there either.
        let largest = usize::from(bytes[B] > bytes[A]);
        let sharers = problem.size([Role::Right, Role::Left][largest]) as f64 / tiling.sizes[[N, M][largest]] as f64;
        let again = again + 0.1 * bytes[largest] * (sharers.ceil() - 1.0).min(2.0);
        let written =
            if splits > 1 { (splits * problem.compute.size()) as f64 * bytes[C] / sizes[C] } else { bytes[C] };
        let per_byte = hardware.clock / hardware.bandwidth;
        let stores = items * g * m * n / if tiling.paired { 64.0 } else { 32.0 };
        let waits = if tiling.holds() { Load::HeldWaits } else { Load::Waits };

        // A line with runs of several tiles is only moved once if it stays in the cache until they have all come.
        let shared = |tensor: usize| (1.0 - traffic[tensor].run / 128.0).max(0.0);
        let lines = traffic[largest].lines * (steps / items).min(8.0) + traffic[C].lines;
        let crowding =
            (lines * 128.0 * blocks * hardware.multiprocessors as f64 / hardware.cache_bytes as f64).min(3.0);

        let is_narrow = |tensor: usize| tiling.operands[tensor].vector as f64 * sizes[tensor] < 16.0;
        let taken = tiling.blocks * (tiling.operand_bytes() + tiling.staging_bytes(problem));
        let spare = 28.0 + (hardware.shared_bytes.saturating_sub(taken) >> 15 << 5) as f64;
        // With two stages, the accelerator's next copy can only start when the slowest warp has left the last step.
        let lateness = if tiling.is_bulk() && tiling.stages == 2 { 1.7 } else { 1.0 };
        let partial = if tiling.staged { Load::PartialSectors } else { Load::DirectPartialSectors };
        let crooked = |tensor: usize| {
            let rows = tiling.elements(tensor) as f64 * sizes[tensor] / tiling.operands[tensor].width as f64;
            if traffic[tensor].crooked { rows / 2.0 } else { 0.0 }
        };

        let mut loads = [0.0; LOADS];
        for (load, amount) in [
            (kind, steps * g * m * n * k * if problem.compute.is_complex() { 4.0 } else { 1.0 } / rate),
            (Load::Factors, steps * (factors[A] * sizes[A] + factors[B] * sizes[B]) / 128.0),
            (
                Load::Conversions,
                steps * (factors[A] * widened(A) + factors[B] * widened(B)) + items * g * m * n * widened(C),
            ),
            (Load::ReadSectors, fetched(&|t| traffic[t].sectors)),
            (if tiling.is_bulk() { Load::BulkLines } else { Load::ReadLines }, fetched(&|t| traffic[t].lines)),
            (Load::CrookedRows, if tiling.is_bulk() { fetched(&crooked) } else { 0.0 }),
            (Load::CachedLines, fetched(&|t| if is_narrow(t) { traffic[t].lines } else { 0.0 }) / spare),
            (Load::Reads, if tiling.is_bulk() { 0.0 } else { fetched(&|t| traffic[t].instructions) }),
            (Load::Held, fetched(&|t| singly(t, tiling.operands[t].held))),
            (
                Load::Scattered,
                fetched(&|t| singly(t, problem.unit_axis(t).is_some_and(misplaced)) * sizes[t].max(4.0) / 4.0),
            ),
            (Load::Moved, fetched(&|t| if tiling.is_shifted(t) { traffic[t].instructions / 2.0 } else { 0.0 })),
            (Load::WriteSectors, items * traffic[C].sectors),
            (partial, items * (traffic[C].sectors - tiling.elements(C) as f64 * sizes[C] / 32.0)),
            (Load::IdleSectors, if tiling.defers { 0.0 } else { items * traffic[C].sectors }),
            (Load::WriteLines, items * traffic[C].lines),
            (Load::Writes, items * traffic[C].instructions),
            (Load::Shifts, if tiling.shifted.is_empty() { 0.0 } else { items * traffic[C].instructions }),
            (if tiling.staged { Load::Staged } else { Load::Direct }, stores),
            (Load::Steps, steps * warps),
            (Load::Items, items * warps),
            (Load::ReadMemory, (bytes[A] + bytes[B] + again) * per_byte),
            (Load::WriteMemory, written * per_byte),
            (Load::ReadRuns, (bytes[A] / traffic[A].run + bytes[B] / traffic[B].run) * per_byte),
            (Load::WriteRuns, written / traffic[C].run * per_byte),
            (Load::ReadEvictions, (bytes[A] * shared(A) + bytes[B] * shared(B)) * per_byte * crowding),
            (Load::WriteEvictions, written * shared(C) * per_byte * crowding),
            (Load::PartialMemory, if !tiling.staged && traffic[C].crooked { written * per_byte } else { 0.0 }),
            (waits, steps / blocks / tiling.ahead() as f64 * lateness),
        ] {
            loads[load as usize] = amount.max(0.0);
        }
        Demand { loads, blocks, warps, waves }
    }

    fn cycles(&self, prices: &[(Load, f64)]) -> f64 {
        prices.iter().map(|&(load, price)| self.loads[load as usize] * price).sum()
    }
}

// The cycles that each load takes of each resource, fitted to timings of thousands of tilings on an H100.
const TENSOR_CORES: &[(Load, f64)] =
    &[(Half, 1.65), (Warpgroup, 1.09), (Planes, 1.42), (BulkPlanes, 1.15), (Double, 1.13), (Tf32, 1.65)];
const SHARED_MEMORY: &[(Load, f64)] = &[
    (Factors, 0.795),
    (ReadSectors, 0.0806),
    (ReadLines, 0.543),
    (Reads, 2.59),
    (Held, 2.76),
    (Moved, 22.3),
    (Scattered, 1.68),
    (WriteLines, 0.521),
    (Writes, 0.674),
    (Staged, 2.3),
    (Conversions, 0.337),
];
const CACHE: &[(Load, f64)] = &[
    (ReadSectors, 0.447),
    (ReadLines, 1.04),
    (BulkLines, 0.5),
    (CrookedRows, 3.1),
    (WriteSectors, 0.794),
    (PartialSectors, 6.14),
    (DirectPartialSectors, 0.0966),
    (Scattered, 6.13),
    (Moved, 11.2),
    (WriteLines, 0.654),
];
const MEMORY: &[(Load, f64)] = &[
    (ReadMemory, 1.05),
    (WriteMemory, 1.09),
    (ReadRuns, 2.12),
    (WriteRuns, 19.3),
    (ReadEvictions, 0.0899),
    (WriteEvictions, 0.423),
    (PartialMemory, 0.6),
];
const BLOCK: &[(Load, f64)] = &[
    (Half, 0.777),
    (Warpgroup, 0.0937),
    (Planes, 0.334),
    (Double, 0.752),
    (Factors, 0.0411),
    (ReadSectors, 0.0385),
    (ReadLines, 0.924),
    (Scattered, 1.16),
    (Moved, 6.95),
    (WriteSectors, 0.15),
    (IdleSectors, 0.108),
    (WriteLines, 0.119),
    (Staged, 1.63),
    (WriteMemory, 0.1),
    (ReadMemory, 0.0193),
    (Conversions, 0.107),
    (Tf32, 0.777),
];
const WARP: &[(Load, f64)] = &[
    (Steps, 136.0),
    (Items, 34.7),
    (Reads, 10.0),
    (Held, 6.58),
    (Moved, 20.6),
    (Writes, 1.58),
    (Shifts, 60.0),
    (Direct, 1.89),
    (Staged, 1.43),
    (Factors, 0.24),
];
const LATENCY: &[(Load, f64)] = &[(CachedLines, 65.7), (Waits, 1560.0), (HeldWaits, 973.0)];
const TAIL: f64 = 0.004;
const START_SECONDS: f64 = 3.0e-6;

/// The modelled time, with the launch but with no second pass.
pub(super) fn seconds(
    problem: &Problem,
    tiling: &Tiling,
    hardware: &Hardware,
    splits: usize,
    bands: Option<&Bands>,
) -> f64 {
    let demand = Demand::new(problem, tiling, hardware, splits, bands);
    // A block does one thing after another, and only other blocks fill the gaps.
    let serial = (demand.cycles(BLOCK) + demand.cycles(WARP) / demand.warps) / demand.blocks;
    let resources = [TENSOR_CORES, SHARED_MEMORY, CACHE, MEMORY, LATENCY].map(|prices| demand.cycles(prices));
    // They overlap, but not perfectly.
    let busy = resources.into_iter().chain([serial]).map(|cycles| cycles.powi(4)).sum::<f64>().sqrt().sqrt();
    busy * (1.0 + TAIL / demand.waves) / hardware.clock + START_SECONDS
}
