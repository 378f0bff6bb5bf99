//! Completes a plan with its tiles, panels and buffers, and models its time.

use super::blocking::panel_bytes;
use super::catalogue::cover;
use super::microkernel::{CHAINED_SUMS, UNROLLED, VectorAxis};
use super::plan::{A, B, BATCH, C, COLUMNS, Kernels, MOST_ACROSS, Plan, ROWS, TERMS, accesses, lane_bundle};
use crate::backend::cpu::cache::{LINE, l1_block_bytes};
use crate::backend::cpu::copy::TRANSPOSED_BYTE_CYCLES;
use crate::backend::cpu::cost::{Cost, MEMORY_BYTES_A_CYCLE, SplitK, overlapped, traffic};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::pack::{epilogue_cycles, prologue_cycles, spare_buffers, widest};
use crate::backend::cpu::tape::same_bits;
use crate::backend::cpu::tiling::{BlockShape, run_length, volume};
use crate::backend::cpu::{cascade, streaming};
use crate::program::Step;
use crate::types::DType;

/// The most bytes in a panel that threads share, which should stay in the L3 cache.
const SHARED_BYTES: usize = 2 << 20;
/// A shared panel takes at most this part of the tensors' bytes, as there are up to three.
const SHARED_DIVISOR: usize = 6;
/// The model counts one thread's packing. Threads that share a panel do not repeat it, as others do.
const SHARED_DISCOUNT: f64 = 0.95;
/// The blocks of the output that make one task, when a sum is split for want of tasks.
const BLOCKS_A_TASK: usize = 4;

/// The cycles of a load, of which a core does nearly two at once, and the loads of a term's two offsets.
const LOAD_CYCLES: f64 = 0.58;
const OFFSET_LOADS: f64 = 2.0;
/// The latency of a multiply-add. The core overlaps two tiles of up to so many terms, which halves it.
const LATENCY_CYCLES: f64 = 4.0;
const OVERLAPPED_TERMS: usize = 12;
/// The cycles to start a tile, a band of tiles, the macro-kernel, the visit of a block and the packing of one.
const TILE_CYCLES: f64 = 4.0;
const BAND_CYCLES: f64 = 3.0;
const MACRO_KERNEL_CYCLES: f64 = 30.0;
const VISIT_CYCLES: f64 = 30.0;
const PACK_CYCLES: f64 = 20.0;
/// A deep micro-panel that shares its lines with the next one does not fit the L1 cache, and is slower by this factor.
const SHARED_LINE_SLOWDOWN: f64 = 1.05;
/// Tiles whose vectors come from two runs cannot take an even kernel, and are slower by this factor.
const UNEVEN_SLOWDOWN: f64 = 1.08;
/// A copy that fills the L1 cache evicts what the micro-kernel was using, and is slower by this factor.
const EVICTING_SLOWDOWN: f64 = 1.4;
/// A store of so many bytes that straddles two lines costs one more cycle. That grows with the cube of the width.
const STRADDLING_BYTES: f64 = 32.0;

/// The ragged end of a run of terms costs as much as so many more vectors: it is masked, and makes loads straddle lines.
const TAIL_VECTORS: f64 = 1.5;
/// The cycles to convert an element to a dtype that only the kernel has, which is not done in vectors.
const WIDENING_CYCLES: f64 = 0.8;
/// The fewest terms that are worth interleaving in chains.
pub(super) const CHAINED_TERMS: usize = 4 * UNROLLED;

/// The real numbers in an element.
pub(super) fn parts(work: DType) -> f64 {
    if work.is_complex() { 2.0 } else { 1.0 }
}

/// The cycles for each of a tile's `terms`. A term waits for the multipliers, the loads, or the sums of the term before.
fn term_cycles((set, along, work): Kernels, [rows, columns]: [f64; 2], terms: usize, chained: bool) -> f64 {
    let (latency, offsets) = match terms {
        _ if chained => (LATENCY_CYCLES / UNROLLED as f64, 0.0),
        ..=OVERLAPPED_TERMS => (LATENCY_CYCLES / 2.0, OFFSET_LOADS),
        _ => (LATENCY_CYCLES, OFFSET_LOADS),
    };
    let loads = rows * parts(work) + columns + offsets;
    // Vectors of complex numbers are taken apart by shuffles, which compete with the multipliers.
    let shuffles = if along == VectorAxis::Terms && work.is_complex() { 2.0 * columns } else { 0.0 };
    ((rows * columns * parts(work) + shuffles) * set.cycles).max(loads * LOAD_CYCLES).max(latency)
}

/// The cycles to store one of a tile's sums, whose lanes are added up first if they are terms.
fn finish_cycles(along: VectorAxis, work: DType) -> f64 {
    parts(work) * if along == VectorAxis::Terms { 2.0 } else { 1.0 }
}

/// What bounds the cost of every plan for a product.
pub(super) struct Outline {
    /// The cycles to move each tensor once, in endless runs.
    memory: f64,
}

impl Outline {
    pub fn new(step: &Step) -> Outline {
        let once = |access| {
            let bytes = step.elements(access) as f64 * access.dtype.size() as f64;
            traffic(access, bytes, bytes, usize::MAX)
        };
        Outline { memory: accesses(step, [0, 1]).into_iter().map(once).sum() }
    }

    /// A lower bound on the cycles with these kernels, for bundles of so many elements, when `transposed` bytes are not
    /// contiguous along the vectors. It takes every tile to be the largest, and every vector to be full.
    pub fn least_cycles(&self, (set, along, work): Kernels, totals: [usize; 4], transposed: f64) -> f64 {
        let (mut lengths, stacks) = (totals.map(|total| total as f64), set.stacks[along as usize]);
        lengths[lane_bundle(along)] = (lengths[lane_bundle(along)] * work.size() as f64 / set.bytes as f64).max(1.0);
        let tile = [lengths[ROWS].min(stacks[0][0].0 as f64), lengths[COLUMNS].ceil().min(stacks.len() as f64)];
        let chained = tile[0] * tile[1] * parts(work) <= CHAINED_SUMS as f64;
        let (term, sums) =
            (term_cycles((set, along, work), tile, 0, chained), lengths[BATCH] * lengths[ROWS] * lengths[COLUMNS]);
        let each = (lengths[TERMS] * term + tile[0] + tile[1] + TILE_CYCLES) / (tile[0] * tile[1]);
        let arithmetic = sums * (each + finish_cycles(along, work));
        let compute = MACRO_KERNEL_CYCLES + VISIT_CYCLES + arithmetic + transposed * TRANSPOSED_BYTE_CYCLES;
        overlapped(compute, self.memory) * if along == VectorAxis::Columns { SHARED_DISCOUNT } else { 1.0 }
    }
}

impl Plan {
    /// Whether the whole product is one tile that is small enough to interleave its terms, and those lie on one axis.
    pub(super) fn is_chained(&self) -> bool {
        let lanes = if self.along == VectorAxis::Columns { self.lanes() } else { 1 };
        let sums = self.tilings[ROWS].total().saturating_mul(self.tilings[COLUMNS].total().div_ceil(lanes));
        self.along != VectorAxis::Batch
            && sums <= CHAINED_SUMS / parts(self.work) as usize
            && self.tilings[TERMS].cuts.iter().filter(|cut| cut.block > 1).count() == 1
    }

    /// The cycles for a tile of so many rows, vectors or columns, and terms.
    pub(super) fn tile_cycles(&self, rows: usize, columns: usize, terms: usize) -> f64 {
        let (r, c) = (rows as f64, columns as f64);
        let chained = r * c * parts(self.work) <= CHAINED_SUMS as f64 && terms >= CHAINED_TERMS && self.is_chained();
        let term = term_cycles((self.set, self.along, self.work), [r, c], terms, chained);
        terms as f64 * term + r * c * finish_cycles(self.along, self.work) + r + c + TILE_CYCLES
    }

    /// The cycles that the macro-kernel takes for a block of so many entries in each table, with tiles at most `widest`.
    fn kernel_cycles(&self, [entries, rows, columns, terms]: [usize; 4], widest: usize) -> f64 {
        let mut cycles = 0.0;
        for across in self.set.column_bands(self.along, widest, columns) {
            for down in cover(rows, across.with.iter().copied()) {
                cycles += self.tile_cycles(down.size, across.size, terms) * (down.count * across.count) as f64;
            }
            cycles += BAND_CYCLES;
        }
        if columns > widest && !(widest * self.set.bytes).is_multiple_of(LINE) && terms * 2 * LINE > l1_block_bytes() {
            cycles *= SHARED_LINE_SLOWDOWN;
        }
        MACRO_KERNEL_CYCLES + cycles * entries as f64
    }

    /// Chooses the tiles, the panels, the buffers and any split of the sum, and sets the cost. `shapes` are the plan's own.
    pub(super) fn complete(&mut self, isa: Isa, step: &Step, shapes: &[BlockShape; 4]) {
        let (tensors, total_bytes) = (accesses(step, self.inputs), step.bytes());
        let counts = self.tilings.each_ref().map(|tiling| tiling.count());
        // The number of blocks, were those at the edges full.
        let full = self.tilings.each_ref().map(|tiling| tiling.total() as f64 / tiling.volume() as f64);
        let mut lengths = shapes.each_ref().map(|shape| volume(shape));
        let (run, bundle) = (self.run(step, shapes), lane_bundle(self.along));
        lengths[bundle] = lengths[bundle] / run * run.div_ceil(self.lanes());
        // Only the two widest tiles can be the best.
        let widths = (1..=self.set.stacks[self.along as usize].len().min(lengths[COLUMNS])).rev().take(2);
        let vectors = run.div_ceil(self.lanes());
        let is_deep =
            self.along == VectorAxis::Columns && lengths[TERMS] > OVERLAPPED_TERMS && lengths[COLUMNS] > vectors;
        let costs = widths.map(|widest| {
            let has_even = self.set.even.iter().any(|&([rows, columns], _)| columns == widest && rows <= lengths[ROWS]);
            let slowdown = if is_deep && has_even && !vectors.is_multiple_of(widest) { UNEVEN_SLOWDOWN } else { 1.0 };
            (self.kernel_cycles(lengths, widest) * slowdown, widest)
        });
        let (each, width) = costs.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((0.0, 1));
        self.widest = width;
        let mut compute = each * full.iter().product::<f64>();
        if self.along == VectorAxis::Terms && !run.is_multiple_of(self.lanes()) {
            compute *= 1.0 + TAIL_VECTORS / run.div_ceil(self.lanes()) as f64;
        }
        if !self.packed[C] && self.has_lanes(C) && !run.is_multiple_of(self.lanes()) {
            // Ragged runs make most stores straddle two lines, the more so the wider they are.
            let stores = (lengths[BATCH] * lengths[ROWS] * lengths[COLUMNS]) as f64 * full.iter().product::<f64>();
            compute += stores * (self.set.bytes as f64 / STRADDLING_BYTES).powi(3);
        }

        let layouts = [self.layout(A, shapes), self.layout(B, shapes), self.layout(C, shapes)];
        let bytes = |len: usize, size: usize| (len * size).next_multiple_of(LINE);
        let sizes = layouts.each_ref().map(|layout| bytes(layout.len, self.work.size()));
        let blocks = counts[BATCH].saturating_mul(counts[ROWS]).saturating_mul(counts[COLUMNS]);
        let result_bytes = blocks.saturating_mul(sizes[C]);
        let reading = total_bytes / MEMORY_BYTES_A_CYCLE;
        let cycles = if self.shares { 0.0 } else { compute + reading };
        self.split = SplitK::new(counts[TERMS], blocks.div_ceil(BLOCKS_A_TASK), result_bytes, cycles);
        self.packed[C] |= self.split.parts > 1 || cascade::levels(counts[TERMS]) > 1;

        let even = |count: usize, most: usize| count.div_ceil(count.div_ceil(most.max(1)));
        let keeps_sums = self.packed[C] && counts[TERMS] > 1;
        let panel = panel_bytes(total_bytes, self.tilings[BATCH].volume(), self.along, keeps_sums);
        let [across, down] = if self.shares {
            let panel = SHARED_BYTES.min(total_bytes as usize / SHARED_DIVISOR);
            // A panel of sums is about square.
            let widest = if keeps_sums {
                (panel / self.work.size()).isqrt() / self.tilings[COLUMNS].volume()
            } else {
                usize::MAX
            };
            let across = even(counts[COLUMNS], widest.min(panel / sizes[B]));
            [across, if keeps_sums { even(counts[ROWS], panel / (across * sizes[C])) } else { counts[ROWS] }]
        } else {
            let across = even(counts[COLUMNS], (panel / sizes[B]).min(MOST_ACROSS));
            let across = if keeps_sums { even(counts[COLUMNS], across.min(panel / sizes[C])) } else { across };
            [across, if keeps_sums { even(counts[ROWS], 2 * panel / (across * sizes[C])) } else { counts[ROWS] }]
        };
        self.panels = [across, down];

        let converted = [A, B, C].into_iter().filter(|&tensor| self.converts(step, tensor));
        let size = widest(step).max(self.work.size());
        let spare = converted.map(|tensor| bytes(layouts[tensor].len, size)).max().unwrap_or(0);
        for tensor in [A, B, C].into_iter().filter(|&tensor| self.packed[tensor]) {
            let staged = tensor != C && self.converts(step, tensor);
            self.pitches[tensor] = if staged { bytes(layouts[tensor].len, size) } else { sizes[tensor] };
        }
        self.pitches[3] = spare;

        // How often each tensor is visited.
        let visits = [
            counts[COLUMNS].div_ceil(across),
            counts[ROWS].div_ceil(down),
            if self.packed[C] { 1 } else { counts[TERMS] },
        ];
        let own = [[ROWS, TERMS], [COLUMNS, TERMS], [ROWS, COLUMNS]];
        let mut memory = 0.0;
        for (tensor, access) in tensors.into_iter().enumerate() {
            let blocks = full[BATCH] * full[own[tensor][0]] * full[own[tensor][1]] * visits[tensor] as f64;
            let shape: BlockShape = layouts[tensor].axes.iter().map(|&(axis, extent, _)| (axis, extent)).collect();
            if self.packed[tensor] {
                let moves =
                    layouts[tensor].copy_plan(isa, access, tensor != C).map_or(0.0, |copy_plan| copy_plan.cycles());
                let passes = match tensor {
                    C => epilogue_cycles(step),
                    _ => prologue_cycles(step, &step.inputs[self.inputs[tensor]]),
                };
                let passes = passes + if same_bits(step.compute, self.work) { 0.0 } else { WIDENING_CYCLES };
                let moves = if sizes[tensor] > l1_block_bytes() / 2 { EVICTING_SLOWDOWN * moves } else { moves };
                compute += blocks * (moves + PACK_CYCLES + passes * layouts[tensor].len as f64);
            }
            let size = access.dtype.size();
            let footprint = step.elements(access) as f64 * size as f64;
            memory += traffic(access, footprint, footprint * visits[tensor] as f64, run_length(&shape, access) * size);
        }
        compute += VISIT_CYCLES * blocks as f64 * counts[TERMS] as f64;

        self.block_cycles = (compute / full.iter().product::<f64>()) as usize;
        if counts[TERMS] == 1 && !self.shares && streaming::suits(step) {
            self.staging_bytes =
                streaming::buffer_bytes(step, &Plan::result_shape(shapes), self.block_cycles as f64).unwrap_or(0);
        }
        let sums = if keeps_sums { across * down * self.levels() } else { 1 } * self.pitches[C];
        let held = across * self.pitches[B];
        let (own, shared) = match (self.shares, self.split.parts) {
            (true, _) if keeps_sums => (0, 2 * held + sums),
            (true, _) => (sums, 2 * held),
            (false, 1) => (held + sums, 0),
            (false, parts) => (held + sums, parts * result_bytes),
        };
        let packs = self.packed.contains(&true);
        self.cost = Cost {
            family: match self.along {
                VectorAxis::Columns if packs => "packed",
                VectorAxis::Columns => "direct",
                VectorAxis::Batch => "compact",
                VectorAxis::Terms => "dot",
            },
            cycles: overlapped(compute, memory) * if self.shares { SHARED_DISCOUNT } else { 1.0 },
            scratch: if spare > 0 { spare_buffers(step) * spare } else { 0 }
                + self.staging_bytes
                + self.pitches[A]
                + own,
            shared,
            tasks: if self.shares { down.saturating_mul(across) } else { blocks.saturating_mul(self.split.parts) },
            bytes: total_bytes,
        };
    }
}
