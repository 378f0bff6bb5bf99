//! The map and reduce families, which run any step: a block at a time, one operator after another, within the cache.

use super::cache::{LINE, l1_block_bytes};
use super::cascade::{self, Cascade};
use super::cost::{BLOCK_CYCLES, Cost, PASS_BYTES_A_CYCLE, START_CYCLES, SplitK, traffic};
use super::gather::Gatherer;
use super::isa::Isa;
use super::kernel::{Kernel, KernelArgs, share};
use super::pack::{PackedLayout, Packer, Unpacker, epilogue_cycles, prologue_cycles, spare_buffers, widest};
use super::pass::{self, Constant, VectorPass};
use super::prefetch::{Pattern, Prefetcher};
use super::row_pass::{self, RowPass};
use super::settling::{self, is_settled, settles};
use super::tape::{self, Buffers, Tape};
use super::tiling::{BlockGrid, BlockShape, Offsets, Tiling, grow, run_length, volume};
use crate::program::{Access, Step};
use crate::types::Reducer;

/// The bytes of one block. A few such buffers fit the L1 cache.
const BLOCK_BYTES: usize = 8192;
/// Reducing a lone input uses half of one buffer, so from this many bytes on it takes a block that fills the L1 cache.
const LONE_INPUT_BYTES: usize = 512 << 10;

/// The cycles to call a pass of the term, and one that merges the two halves of a block's rows.
const PASS_CYCLES: f64 = 20.0;
const HALVING_CYCLES: f64 = 25.0;
/// The cycles to fold the lanes of one row into its result.
const FOLDING_CYCLES: f64 = 10.0;
/// The cycles of one `logaddexp`, which calls the maths library twice.
const LOG_ADD_EXP_CYCLES: f64 = 50.0;

/// The cycles that a simple pass takes for each element. Complex arithmetic takes twice as long for a byte.
fn element_cycles(step: &Step) -> f64 {
    step.compute.size() as f64 / PASS_BYTES_A_CYCLE * if step.compute.is_complex() { 2.0 } else { 1.0 }
}

/// A lower bound on the cycles of [`Plan::new`], without the traffic. It needs no blocks.
pub(super) fn least_cycles(step: &Step) -> f64 {
    let passes = step.term.ops().len() + usize::from(step.terms() > 1);
    let elements = step.outputs() as f64 * step.terms() as f64;
    START_CYCLES + BLOCK_CYCLES + passes as f64 * (PASS_CYCLES + elements * element_cycles(step))
}

/// The buffers of a block: those of the term's values, and then the packers' and the unpacker's own.
fn buffer_count(step: &Step) -> usize {
    step.term.most_alive() + spare_buffers(step)
}

/// The layout of a block in a buffer: with the terms of each result side by side if it is reduced `by_rows`.
fn block_layout(results: &BlockShape, terms: &BlockShape, by_rows: bool) -> PackedLayout {
    PackedLayout::dense(&if by_rows { [&terms[..], results] } else { [&results[..], terms] })
}

/// How a step is cut into blocks.
pub(super) struct Plan {
    /// The pass that reduces a block whose reduced axes are the fast ones. Without it the kept axes are, and the two
    /// halves of the block are merged until one term is left.
    row_pass: Option<RowPass>,
    kept: Tiling,
    summed: Tiling,
    split: SplitK,
    /// The bytes of a buffer for a whole block, and of one for its results.
    pitches: [usize; 2],
    /// For one block that is in the cache.
    block_cycles: usize,
    pub cost: Cost,
}

impl Plan {
    pub fn new(isa: Isa, step: &Step) -> Plan {
        let is_lone = matches!(&step.inputs[..], [input] if input.is_plain()) && step.terms() > 1;
        let bytes = if is_lone && step.bytes() > LONE_INPUT_BYTES as f64 { l1_block_bytes() } else { BLOCK_BYTES };
        let all = grow(step, bytes / widest(step));
        let largest = step.inputs.iter().map(|input| &input.access).max_by_key(|access| step.elements(access));
        let mut kept = Tiling { cuts: all.cuts[..step.kept].iter().rev().copied().collect() };
        let mut summed = Tiling { cuts: all.cuts[step.kept..].iter().rev().copied().collect() };
        if let Some(largest) = largest.filter(|_| !summed.cuts.is_empty()) {
            kept.sort_by(largest);
            if settles(step) {
                settling::shorten(&mut kept, &mut summed, largest);
            }
        }
        let (results, rows) = (kept.shape(), summed.shape());
        let whole: BlockShape = results.iter().chain(&rows).copied().collect();
        let (mut layout, result_layout) = (block_layout(&results, &rows, false), PackedLayout::dense(&[&results]));
        let (blocks, terms) =
            (kept.count() as f64 * summed.count() as f64, step.outputs() as f64 * step.terms() as f64);
        // Blocks at the edges are not full.
        let full = terms / layout.len as f64;
        let moves =
            |layout: &PackedLayout, access, gathers| layout.copy_plan(isa, access, gathers).map_or(0.0, |m| m.cycles());
        let gathering =
            |layout: &PackedLayout| -> f64 { step.inputs.iter().map(|input| moves(layout, &input.access, true)).sum() };
        let mut block = gathering(&layout);
        let is_along_rows = largest.zip(rows.first()).is_some_and(|(access, &(axis, _))| access.strides[axis] == 1);
        let mut row_pass = None;
        if let Some(pass) = row_pass::reduce(isa, step.compute, step.reducer).filter(|_| is_along_rows) {
            let by_rows = block_layout(&results, &rows, true);
            let cycles = gathering(&by_rows) + FOLDING_CYCLES * result_layout.len as f64;
            if cycles < block {
                (layout, block, row_pass) = (by_rows, cycles, Some(pass));
            }
        }
        let (vector, mut cycles) = (element_cycles(step), START_CYCLES + BLOCK_CYCLES * blocks + full * block);
        cycles += terms * step.inputs.iter().map(|input| prologue_cycles(step, input)).sum::<f64>();
        cycles += terms * tape::cycles(&step.term, step.compute, vector)
            + PASS_CYCLES * blocks * step.term.ops().len() as f64;
        if step.terms() > 1 {
            cycles += terms * if step.reducer == Reducer::LogSumExp { LOG_ADD_EXP_CYCLES } else { vector };
            cycles +=
                blocks * HALVING_CYCLES * if row_pass.is_some() { 1.0 } else { f64::from(volume(&rows).ilog2() + 1) };
        }
        let stores = moves(&result_layout, &step.output, false) / result_layout.len as f64;
        cycles += step.outputs() as f64 * (stores + epilogue_cycles(step));
        let block_cycles = (cycles / full) as usize;
        let moving = |access: &Access| {
            let bytes = step.elements(access) as f64 * access.dtype.size() as f64;
            traffic(access, bytes, bytes, run_length(&whole, access) * access.dtype.size())
        };
        let memory: f64 = step.accesses().map(moving).sum();
        // A row pass that reads its input in place asks for each line ahead, and so works while the memory does.
        let reads_ahead = is_lone && row_pass.is_some() && layout.matches(&step.inputs[0].access);
        let cycles = if reads_ahead { cycles.max(memory) } else { cycles + memory };
        let pitches = [layout.len, result_layout.len].map(|len| (len * widest(step)).next_multiple_of(LINE));
        let result_bytes = kept.count().saturating_mul(pitches[1]);
        let split = SplitK::new(summed.count(), kept.count(), result_bytes, cycles);
        let cost = Cost {
            family: if step.terms() > 1 { "reduce" } else { "map" },
            cycles,
            scratch: buffer_count(step) * pitches[0] + cascade::levels(split.each) * pitches[1],
            shared: if split.parts > 1 { split.parts * result_bytes } else { 0 },
            tasks: kept.count() * split.parts,
            bytes: step.bytes(),
        };
        Plan { row_pass, kept, summed, split, pitches, block_cycles, cost }
    }

    pub fn compile(&self, isa: Isa, step: &Step, workers: usize) -> Box<dyn Kernel> {
        let (results, rows) = (self.kept.variants(), self.summed.variants());
        let kept = BlockGrid::new(step, &self.kept);
        let shape: BlockShape = self.kept.shape().into_iter().chain(self.summed.shape()).collect();
        let tensors = if self.summed.count() == 1 { step.accesses().count() } else { step.inputs.len() };
        let layouts: Vec<_> = results
            .iter()
            .flat_map(|k| rows.iter().map(move |s| block_layout(k, s, self.row_pass.is_some())))
            .collect();
        let result_layouts: Vec<_> = results.iter().map(|shape| PackedLayout::dense(&[shape])).collect();
        let packer = |input| Packer::new(isa, input, step.compute, step.compute, &layouts);
        let gathered = if step.lookups.is_empty() { 0 } else { step.inputs.len() };
        Box::new(MapReduce {
            kept,
            summed: BlockGrid::new(step, &self.summed),
            widths: results.iter().map(|shape| volume(shape)).collect(),
            heights: rows.iter().map(|shape| volume(shape)).collect(),
            packers: step.inputs.iter().map(packer).collect(),
            gatherers: (0..gathered).map(|input| Gatherer::new(isa, step, input, &layouts)).collect(),
            term: Tape::of_term(isa, step.compute, &step.term),
            buffer_count: buffer_count(step),
            merge: pass::merge(isa, step.compute, step.reducer),
            row_pass: self.row_pass,
            identity: pass::identity(step.reducer, step.compute),
            unpacker: Unpacker::new(isa, step, step.compute, &result_layouts),
            output: step.accesses().count() - 1,
            size: step.compute.size(),
            settles: settles(step),
            split: self.split,
            pitches: self.pitches,
            patterns: Pattern::of_scattered(step, tensors, &shape),
            block_cycles: self.block_cycles,
            tasks: self.cost.tasks_for(workers),
        })
    }
}

struct MapReduce {
    kept: BlockGrid,
    summed: BlockGrid,
    /// The elements in each variant of the kept block, and of the summed block.
    widths: Vec<usize>,
    heights: Vec<usize>,
    packers: Vec<Packer>,
    /// By input, if any is gathered. Each stands in for that input's packer.
    gatherers: Vec<Option<Gatherer>>,
    term: Tape,
    buffer_count: usize,
    merge: VectorPass,
    row_pass: Option<RowPass>,
    identity: Constant,
    unpacker: Unpacker,
    /// The output's place among the tensors.
    output: usize,
    size: usize,
    settles: bool,
    split: SplitK,
    pitches: [usize; 2],
    patterns: Vec<Pattern>,
    block_cycles: usize,
    tasks: usize,
}

impl MapReduce {
    fn buffers(&self, scratch: *mut u8) -> Buffers {
        Buffers { start: scratch, pitch: self.pitches[0] }
    }

    /// Where part `part` of the sum for kept block `index` waits for the others.
    fn partial(&self, call: &KernelArgs<'_>, index: usize, part: usize) -> *mut u8 {
        call.shared.wrapping_add((index * self.split.parts + part) * self.pitches[1])
    }

    /// Joins the inputs of one block and reduces its terms. The last operation writes to `last`, if there is one.
    /// Returns where the row of results is.
    unsafe fn evaluate(
        &self,
        call: &KernelArgs<'_>,
        offsets: &Offsets,
        [kept, summed]: [usize; 2],
        last: Option<*mut u8>,
        scratch: *mut u8,
        prefetcher: &Prefetcher<'_>,
    ) -> *const u8 {
        let own = scratch;
        let (width, mut height) = (self.widths[kept], self.heights[summed]);
        let (variant, row) = (kept * self.heights.len() + summed, width * self.size);
        // SAFETY: each buffer holds a block, and `last` a row. A merge writes over its first source or apart from both.
        unsafe {
            if self.packers.is_empty() {
                pass::fill(own, &self.identity, self.size, width);
                return own;
            }
            let load = |input: usize, buffer, spares| {
                if let Some(Some(gatherer)) = self.gatherers.get(input) {
                    return gatherer.load(variant, |input| call.at(input, offsets), (buffer, spares), call.scalars);
                }
                let origin = call.at(input, offsets);
                let loaded = self.packers[input].load(variant, origin, (buffer, spares), call.scalars, prefetcher);
                if input > 0 {
                    prefetcher.issue(prefetcher.quota(row * height / PASS_BYTES_A_CYCLE as usize));
                }
                loaded
            };
            let buffers = (self.buffers(scratch), width * height);
            let mut values = self.term.run(own, buffers, last.filter(|_| height == 1), call.scalars, load);
            if let Some(reduce) = self.row_pass.filter(|_| height > 1) {
                prefetcher.issue(prefetcher.quota(row * height / PASS_BYTES_A_CYCLE as usize));
                reduce(last.unwrap_or(own), values, width, height);
                return last.unwrap_or(own);
            }
            while height > 1 {
                let (pairs, left) = (height / 2, height.div_ceil(2));
                let to = last.filter(|_| left == 1).unwrap_or(own);
                prefetcher.issue(prefetcher.quota(row * pairs / PASS_BYTES_A_CYCLE as usize));
                (self.merge)(to, values, values.add(left * row), pairs * width);
                if left > pairs && values != own {
                    own.add(pairs * row).copy_from_nonoverlapping(values.add(pairs * row), row);
                }
                (values, height) = (to, left);
            }
            values
        }
    }

    unsafe fn store(
        &self,
        call: &KernelArgs<'_>,
        offsets: &Offsets,
        variant: usize,
        values: *const u8,
        scratch: *mut u8,
        prefetcher: &Prefetcher<'_>,
    ) {
        let ends = (call.at(self.output, offsets), |input| call.at(self.packers.len() + input, offsets).cast_const());
        // SAFETY: of the block's buffers only the first may hold the values.
        unsafe { self.unpacker.store(variant, values, ends, self.buffers(scratch).after(1), call.scalars, prefetcher) }
    }
}

impl Kernel for MapReduce {
    fn tasks(&self) -> usize {
        self.tasks
    }

    fn footprint(&self) -> usize {
        size_of_val(self)
            + self.kept.footprint()
            + self.summed.footprint()
            + size_of_val(&self.packers[..])
            + self.packers.iter().map(Packer::footprint).sum::<usize>()
            + self.gatherers.iter().flatten().map(Gatherer::footprint).sum::<usize>()
            + self.term.footprint()
            + self.unpacker.footprint()
            + Pattern::footprint(&self.patterns)
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, prefetcher: &Prefetcher<'a>) {
        let total = self.buffers(scratch).at(self.buffer_count);
        for piece in share(self.kept.count * self.split.parts, task, self.tasks).take_while(|_| !call.stop.is_set()) {
            let (part, index) =
                if self.split.parts == 1 { (0, piece) } else { (piece / self.kept.count, piece % self.kept.count) };
            let (origin, kept) = self.kept.locate(index, Offsets::default());
            let (len, size, merge) = (self.widths[kept], self.size, self.merge);
            // SAFETY: the grids give blocks of the tensors, and the plan sized the buffers for them.
            unsafe {
                if self.summed.count == 1 {
                    let last = self.unpacker.is_idle(kept).then(|| call.at(self.output, &origin));
                    call.prefetch(prefetcher, (&self.patterns, self.block_cycles), || {
                        self.kept.locate(index + 1, Offsets::default()).0
                    });
                    let values = self.evaluate(call, &origin, [kept, 0], last, scratch, prefetcher);
                    self.store(call, &origin, kept, values, scratch, prefetcher);
                    continue;
                }
                let cascade = Cascade { start: total, pitch: self.pitches[1], len, size, merge };
                let blocks = self.split.blocks(part, self.summed.count);
                for (at, index) in blocks.clone().enumerate() {
                    if call.stop.is_set() {
                        return;
                    }
                    let (offsets, summed) = self.summed.locate(index, origin);
                    call.prefetch(prefetcher, (&self.patterns, self.block_cycles), || {
                        self.summed.locate(index + 1, origin).0
                    });
                    let values = self.evaluate(call, &offsets, [kept, summed], None, scratch, prefetcher);
                    if cascade::restarts(at) {
                        total.copy_from_nonoverlapping(values, len * size);
                    } else {
                        merge(total, total, values, len);
                    }
                    if self.settles && is_settled(total, len) {
                        // A lone term is still as its input has it, and merging makes it 1.
                        merge(total, total, total, len);
                        break;
                    }
                    cascade.carry(at, blocks.len());
                }
                if self.split.parts > 1 {
                    self.partial(call, index, part).copy_from_nonoverlapping(total, len * size);
                } else {
                    self.store(call, &origin, kept, total, scratch, prefetcher);
                }
            }
        }
    }

    unsafe fn finish(&self, call: &KernelArgs<'_>, scratch: *mut u8) {
        for index in 0..self.kept.count {
            let (origin, kept) = self.kept.locate(index, Offsets::default());
            let total = self.partial(call, index, 0);
            // SAFETY: every part has been written.
            unsafe {
                for part in 1..self.split.parts {
                    (self.merge)(total, total, self.partial(call, index, part), self.widths[kept]);
                }
                self.store(call, &origin, kept, total, scratch, &Prefetcher::default());
            }
        }
    }
}
