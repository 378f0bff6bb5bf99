//! The features of a patching's work, which `weights` turns into a time.

use serde::Deserialize;

use super::patching::Patching;
use super::problem::{PARTIAL, Problem};
use crate::backend::cuda::hardware::{Hardware, LAUNCH_SECONDS};
use crate::backend::cuda::tile::atom::Math;
use crate::backend::cuda::tile::problem::{A, B, C};
use crate::backend::cuda::tile::tiling::{G, K, M, N};
use crate::backend::gpu::timing::{LINE, SECTOR, WARP};
use crate::types::DType;

/// What a patching asks of the card. All but the cycles of device memory are for the busiest multiprocessor, and
/// instructions count each warp's.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Feature {
    /// Cycles of the tensor cores at their peak.
    Half,
    Double,
    /// Conversions to or from f64.
    Conversions,
    /// Loads of fragments, the cycles of shared memory that they take, and the elements that they bring each thread.
    Gathers,
    GatherCycles,
    Elements,
    /// The same for stores to the result's image.
    Scatters,
    ScatterCycles,
    Results,
    /// Offsets that come from tables, and accesses whose address adds two of those.
    Lookups,
    Additions,
    /// Stores from registers to device memory.
    DirectStores,
    /// Copies of vectors into images and out of them, and of the elements at the ends of pieces.
    Fetches,
    Drains,
    Ends,
    /// Lookups of pieces.
    Seats,
    /// The sectors and the lines that are read and written, and the sectors that are written only in part.
    ReadSectors,
    ReadLines,
    WriteSectors,
    WriteLines,
    PartialSectors,
    /// Slices of terms that jobs multiply, those of them that are masked, jobs, and turns of all warps.
    Slices,
    MaskedSlices,
    Jobs,
    Turns,
    /// Turns and staged items of one block after another.
    BlockTurns,
    BlockItems,
    /// Copies that a multiprocessor waits for one after another.
    Waits,
    /// Cycles of device memory at its peak: for each byte once, and for those that the cache has lost by their next
    /// use.
    ReadMemory,
    WriteMemory,
    Rereads,
    /// Those cycles over the bytes in a run.
    ReadRuns,
    WriteRuns,
    /// Those cycles for the rest of the lines that runs touch, where the patches that want the rest come much later.
    FarReads,
    FarWrites,
    /// The entries of the tables that a thread fills, and the bytes that a multiprocessor moves in its first and its
    /// last turn, which nothing overlaps.
    Entries,
    Ramp,
}

use Feature::*;

#[derive(Clone, Debug)]
pub(crate) struct Features {
    pub amounts: [f64; Ramp as usize + 1],
    /// The blocks that share a multiprocessor, the warps in each, and those of them that have a job on average.
    pub blocks: f64,
    pub warps: f64,
    pub busy_warps: f64,
}

/// The bytes that stay in the cache between two uses, as a share of those that a card's model counts on.
const KEPT_SHARE: f64 = 0.75;

/// For each tensor, the bytes of device memory that it costs again, and whether the rest of its lines is wanted too
/// late.
fn reuse(problem: &Problem, patching: &Patching, hardware: &Hardware) -> [(f64, bool); 3] {
    let (tile, room) = (&patching.knobs.tile, KEPT_SHARE * hardware.reusable_bytes());
    let tensors = [A, B, C].map(|tensor| patching.tensor(problem, tensor));
    let next = [A, B, C].map(|t| {
        let last = tensors[t].order[..patching.images[t].run.axes].last();
        last.copied().filter(|&axis| tile[axis] < problem.extents[axis])
    });
    // The bytes of each tensor that the loops so far have touched.
    let mut touched = patching.images.map(|image| (image.pieces * image.piece.bytes) as f64);
    let (mut passes, mut is_far, mut patches) = ([1.0; 3], [false; 3], 1);
    for &axis in problem.summed() {
        let all = touched.iter().sum::<f64>() * patching.grid as f64;
        for t in [A, B] {
            is_far[t] |= next[t] == Some(axis) && all > 2.0 * room;
            touched[t] *= patching.counts[axis] as f64;
        }
    }
    [A, B].into_iter().for_each(|t| touched[t] /= patching.parts as f64);
    for &axis in problem.loops.iter().filter(|&&axis| patching.counts[axis] > 1) {
        let count = patching.counts[axis] as f64;
        // Blocks that run at the same time share their loads, however much they stream.
        let together = (patching.grid as f64 / patches as f64).clamp(1.0, count);
        let is_lost = touched.iter().sum::<f64>() > room;
        for t in [A, B, C] {
            is_far[t] |= next[t] == Some(axis) && is_lost && together < 2.0;
            match tensors[t].strides[axis] {
                0 if is_lost && touched[t] > room / 4.0 => passes[t] *= count / together,
                0 => {}
                _ => touched[t] *= count,
            }
        }
        patches *= patching.counts[axis];
    }
    [A, B, C].map(|t| ((passes[t] - 1.0) * tensors[t].bytes, is_far[t]))
}

impl Features {
    /// `conflicts` has the cycles of an access to each image.
    pub(super) fn new(problem: &Problem, patching: &Patching, conflicts: [f64; 3], hardware: &Hardware) -> Features {
        let Patching { knobs, job, images, sizes, .. } = patching;
        let tensors = [A, B, C].map(|tensor| patching.tensor(problem, tensor));
        let (all, processors) = (patching.patches * patching.parts, hardware.multiprocessors);
        let (items, rounds) = (all.div_ceil(processors.min(patching.grid)) as f64, all.div_ceil(patching.grid) as f64);
        let (steps_each, blocks) = (patching.steps_each as f64, items / rounds);
        let (turns, warps) = (items * steps_each, knobs.form.warps as f64);
        let jobs = patching.jobs.iter().product::<usize>() as f64;
        let [g, m, n] = job.each.map(|each| each as f64);
        let depth = problem.math.depth();
        let multiplied = if problem.is_copy() { 0.0 } else { turns * jobs };
        let slices = multiplied * sizes[K].div_ceil(depth) as f64;
        let ragged =
            problem.summed().iter().filter(|&&axis| patching.counts[axis] * knobs.tile[axis] > problem.extents[axis]);
        let full = ragged.fold(1.0, |share, &axis| share * (1.0 - 1.0 / patching.counts[axis] as f64));
        let in_ragged = if patching.has_holes(problem) { sizes[K].div_ceil(depth) } else { 1 };
        let masked = full * f64::from(!sizes[K].is_multiple_of(depth)) + (1.0 - full) * in_ragged as f64;

        let terms = if problem.math == Math::Half && !patching.is_shallow(problem) { 4.0 } else { 2.0 };
        let elements = [A, B, C].map(|t| items * jobs * patching.elements(problem, t) as f64);
        let accesses = [A, B, C].map(|t| elements[t] / job.vectors[t].width as f64);
        let (mut lookups, mut additions, each_job) = (0.0, 0.0, [turns * jobs, turns * jobs, items * jobs]);
        for t in [A, B, C] {
            let held = [
                g * each_job[t],
                2.0 * m * each_job[t],
                n * each_job[t] * if problem.is_held_as_sums(t) { 2.0 } else { 1.0 },
                terms * slices,
            ];
            let listed = [G, M, N, K].into_iter().filter(|&role| patching.stride(problem, t, role).is_none());
            let (count, words) = listed.fold((0, 0.0), |(count, words), role| (count + 1, words + held[role]));
            (lookups, additions) = (lookups + words, additions + if count > 1 { accesses[t] } else { 0.0 });
        }
        let parts = problem.parts() as f64;
        let (kind, rate) = match problem.math {
            Math::Half => (Half, hardware.mma_rate()),
            _ => (Double, hardware.double_rate()),
        };
        let is_widened = problem.math == Math::Double && problem.compute.real() == DType::F32 && !problem.is_copy();

        // Ragged boxes move only what lies inside their tensors.
        let filled = [A, B, C].map(|t| {
            let covered = tensors[t].order.iter().map(|&axis| (patching.counts[axis] * knobs.tile[axis]) as f64);
            tensors[t].bytes / tensors[t].dtype.size() as f64 / covered.product::<f64>()
        });
        let times = [A, B, C].map(|t| match t {
            C => items,
            _ if patching.resident[t] => blocks,
            _ => turns,
        });
        let bytes = [A, B, C].map(|t| times[t] * filled[t] * (images[t].pieces * images[t].piece.bytes) as f64);
        let teams = [A, B, C].map(|t| patching.team(t));
        let seats = [A, B, C].map(|t| times[t] * (images[t].pieces * teams[t].0).div_ceil(WARP) as f64);
        let copies = [A, B, C].map(|t| seats[t] * teams[t].1 as f64);
        let mut runs = images.map(|image| image.run);
        let staged = if knobs.direct { 0.0 } else { 1.0 };
        if knobs.direct {
            // A warp's store covers eight groups' rows, or four lanes' columns, and only those that come first are
            // neighbours.
            let leads =
                |role| tensors[C].unit.is_some_and(|(axis, _)| patching.axes(problem, role).next() == Some(axis));
            let is_dense = |role: usize| job.vectors[C].along(role) == patching.spans[role] << usize::from(role == N);
            let lanes =
                [(M, 8), (N, 4)].into_iter().find(|&(role, _)| leads(role) && is_dense(role)).map_or(1, |it| it.1);
            let own = lanes * job.vectors[C].width * tensors[C].dtype.size();
            let first = tensors[C].unit.map_or(1, |(axis, _)| knobs.tile[axis]) * tensors[C].dtype.size();
            runs[C].bytes = runs[C].bytes.min(own).min(first);
            runs[C].alignment = 1 << (runs[C].alignment | runs[C].bytes | first).trailing_zeros();
        }
        let units = |t: usize, unit: usize| bytes[t] / runs[t].bytes as f64 * runs[t].units(unit);

        let per_byte = hardware.clock / hardware.bandwidth;
        let memory = [A, B, C].map(|t| tensors[t].bytes * per_byte * if t == C { patching.parts as f64 } else { 1.0 });
        let reuse = reuse(problem, patching, hardware);
        let far = |t: usize| {
            let run = images[t].run;
            if reuse[t].1 { memory[t] * (run.units(LINE) * LINE as f64 / run.bytes as f64 - 1.0) } else { 0.0 }
        };
        let over_runs = |t: usize| memory[t] / images[t].run.bytes as f64;
        let slots: usize = [G, M, N, K].into_iter().map(|role| patching.slots(problem, role)).sum();
        let entries = (slots + images[A].pieces + images[B].pieces) as f64 + staged * images[C].pieces as f64;

        let mut amounts = [0.0; Ramp as usize + 1];
        for (feature, amount) in [
            (kind, slices * g * m * n * parts * parts * (16 * 8 * depth) as f64 / rate),
            (Conversions, if is_widened { parts * elements.iter().sum::<f64>() } else { 0.0 }),
            (Gathers, accesses[A] + accesses[B]),
            (GatherCycles, accesses[A] * conflicts[A] + accesses[B] * conflicts[B]),
            (Elements, parts * (elements[A] + elements[B])),
            (Scatters, staged * accesses[C]),
            (ScatterCycles, staged * accesses[C] * conflicts[C]),
            (Results, if problem.is_copy() { 0.0 } else { parts * elements[C] }),
            (Lookups, lookups),
            (Additions, additions),
            (DirectStores, (1.0 - staged) * accesses[C]),
            (Fetches, copies[A] + copies[B]),
            (Drains, staged * copies[C]),
            (Ends, items * patching.ends(problem).div_ceil(WARP) as f64),
            (Seats, seats[A] + seats[B] + staged * seats[C]),
            (ReadSectors, units(A, SECTOR) + units(B, SECTOR)),
            (ReadLines, units(A, LINE) + units(B, LINE)),
            (WriteSectors, units(C, SECTOR)),
            (WriteLines, units(C, LINE)),
            (PartialSectors, units(C, SECTOR) - bytes[C] / SECTOR as f64),
            (Slices, slices),
            (MaskedSlices, multiplied * masked),
            (Jobs, turns * jobs),
            (Turns, turns * warps),
            (BlockTurns, turns),
            (BlockItems, staged * items),
            (Waits, rounds * steps_each / (patching.stages - 1) as f64),
            (ReadMemory, memory[A] + memory[B]),
            (WriteMemory, memory[C]),
            (Rereads, (reuse[A].0 + reuse[B].0) * per_byte),
            (ReadRuns, over_runs(A) + over_runs(B)),
            (WriteRuns, over_runs(C)),
            (FarReads, far(A) + far(B)),
            (FarWrites, far(C)),
            (Entries, entries * blocks / WARP as f64),
            (Ramp, blocks * [A, B, C].into_iter().map(|t| bytes[t] / times[t]).sum::<f64>()),
        ] {
            amounts[feature as usize] = amount;
        }
        Features { amounts, blocks, warps, busy_warps: jobs / (jobs / warps).ceil() }
    }
}

/// The time of the pass that adds the parts of a split sum, which mostly finds them in the cache.
pub(super) fn merging_seconds(problem: &Problem, patching: &Patching, hardware: &Hardware) -> f64 {
    let bytes = (patching.parts + 1) as f64 * problem.tensors[PARTIAL].bytes;
    if patching.parts > 1 { 1.5 * LAUNCH_SECONDS + bytes / hardware.bandwidth } else { 0.0 }
}
