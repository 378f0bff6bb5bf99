//! Walks the blocks of a product. Each task owns a panel of the output, and packs what that needs.

use std::ops::Range;

use super::macrokernel::{MacroKernel, Pools};
use super::microkernel::Operands;
use super::plan::{A, B, BATCH, C, COLUMNS, MOST_ACROSS, Plan, ROWS, TERMS, accesses};
use crate::backend::cpu::cascade::{self, Cascade};
use crate::backend::cpu::cost::{SplitK, TASKS_A_WORKER};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::kernel::{Kernel, KernelArgs, share};
use crate::backend::cpu::pack::{PackedLayout, Packer, Unpacker, spare_buffers};
use crate::backend::cpu::pass::{self, VectorPass};
use crate::backend::cpu::prefetch::{Pattern, Prefetcher, is_spaced_run};
use crate::backend::cpu::settling::{is_settled, settles};
use crate::backend::cpu::streaming::{self, StreamingStore};
use crate::backend::cpu::tape::Buffers;
use crate::backend::cpu::tiling::{BlockGrid, BlockShape, Offsets, run_length};
use crate::program::{Input, Step};
use crate::types::{Binary, DType};

/// The pieces that each worker should get at least, so that they end together.
const PIECES_A_WORKER: usize = 4;
/// Visiting a tensor again costs this many times more if it must be packed again.
const REPACKING_WEIGHT: f64 = 3.0;
/// The hardware's prefetcher follows an input that is read in place in runs of this many bytes. Software still gains
/// where there are more than so many cycles of arithmetic for each line.
const FOLLOWED_BYTES: usize = 1024;
const BUSY_LINE_CYCLES: usize = 30;

impl Plan {
    /// How many panels the columns and the rows are cut into, so that each worker gets a few.
    fn panel_counts(&self, workers: usize) -> [usize; 2] {
        let blocks = [COLUMNS, ROWS].map(|bundle| self.tilings[bundle].count());
        let mut counts = [0, 1].map(|side| blocks[side].div_ceil(self.panels[side]));
        let others = self.tilings[BATCH].count() * self.split.parts;
        let wanted = if workers == 1 { 1 } else { PIECES_A_WORKER * workers };
        // Cutting the columns reads `A` again, and cutting the rows `B`.
        let weights = [A, B].map(|tensor| if self.packed[tensor] { REPACKING_WEIGHT } else { 1.0 });
        let length = |side: usize, count: usize| {
            self.tilings[[COLUMNS, ROWS][side]].total() as f64 / count as f64 / weights[side]
        };
        loop {
            let pieces = others.saturating_mul(counts[0] * counts[1]);
            if pieces >= 2 * wanted || pieces >= wanted && (self.split.parts > 1 || pieces.is_multiple_of(workers)) {
                return counts;
            }
            let open = (0..2).filter(|&side| counts[side] < blocks[side]);
            match open.max_by(|&x, &y| length(x, counts[x]).total_cmp(&length(y, counts[y]))) {
                Some(side) => counts[side] += 1,
                None => return counts,
            }
        }
    }
}

/// For an output that goes through buffers.
struct Sums {
    unpacker: Unpacker,
    /// The elements of each variant's buffer.
    lengths: Vec<usize>,
    /// Whether each variant's sums may end early. They must be counts of true terms in f32, with no padding, which would
    /// never count one.
    settles: Vec<bool>,
    add: VectorPass,
    size: usize,
}

pub(super) struct LoopNest {
    pub grids: [BlockGrid; 4],
    /// What the variant of each bundle's block counts in the variant of the whole.
    radices: [usize; 4],
    macro_kernels: Vec<MacroKernel>,
    /// For each variant, if the result leaves through a buffer of so many bytes.
    streaming_stores: Vec<StreamingStore>,
    staging_bytes: usize,
    packers: [Option<Packer>; 2],
    sums: Option<Sums>,
    inputs: [usize; 2],
    /// The output's place among the tensors.
    output: usize,
    /// The number of panels of columns, and of rows.
    panels: [usize; 2],
    /// The blocks of `B` in the scratch memory.
    across: usize,
    split: SplitK,
    levels: usize,
    pitches: [usize; 4],
    /// The bytes of the buffers for conversions.
    spare_bytes: usize,
    /// A piece is a panel of the output for one block of the batch, and one part of the sum.
    pieces: usize,
    /// The lines of a full block that are prefetched, and which of the patterns is each tensor's.
    patterns: Vec<Pattern>,
    pattern_ranges: [Range<usize>; 3],
    block_cycles: usize,
    has_epilogue: bool,
    tasks: usize,
}

/// A block of some bundles: its offsets and its variant.
pub(super) type Spot = (Offsets, usize);

impl LoopNest {
    pub fn new(plan: &Plan, isa: Isa, step: &Step, workers: usize) -> LoopNest {
        let variants = plan.tilings.each_ref().map(|tiling| tiling.variants());
        let sizes = variants.each_ref().map(Vec::len);
        let radices = [sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1];
        let all: Vec<[BlockShape; 4]> = (0..sizes[0] * radices[0])
            .map(|variant| std::array::from_fn(|at| variants[at][variant / radices[at] % sizes[at]].clone()))
            .collect();
        let staged = (plan.staging_bytes > 0).then(|| streaming::staged(step, &Plan::result_shape(&all[0])));
        let streaming_store =
            |staged: &Step, shapes| StreamingStore::new(&staged.output, &step.output, &Plan::result_shape(shapes));
        let streaming_stores =
            staged.iter().flat_map(|staged| all.iter().map(|shapes| streaming_store(staged, shapes))).collect();
        let written = staged.as_ref().unwrap_or(step);
        let pools = &mut Pools::default();
        let macro_kernels: Vec<_> = all.iter().map(|shapes| plan.macro_kernel(written, shapes, pools)).collect();
        let grids = plan.tilings.each_ref().map(|tiling| BlockGrid::new(step, tiling));
        let layouts =
            |tensor: usize| -> Vec<PackedLayout> { all.iter().map(|shapes| plan.layout(tensor, shapes)).collect() };
        let packers = [A, B].map(|tensor| {
            let input = &step.inputs[plan.inputs[tensor]];
            let input = Input { conjugate: input.conjugate && !plan.kernel_conjugates(step, tensor), ..input.clone() };
            plan.packed[tensor].then(|| match plan.interleaved[tensor] {
                Some(apart) => Packer::of_words(isa, &input.access, apart, &layouts(tensor)),
                None => Packer::new(isa, &input, step.compute, plan.work, &layouts(tensor)),
            })
        });
        let sums = plan.packed[C].then(|| {
            let layouts = layouts(C);
            let lengths = layouts.iter().map(|layout| layout.len).collect();
            let add = pass::binary(isa, plan.work, Binary::Add);
            let is_dense =
                |layout: &PackedLayout| layout.len == layout.axes.iter().map(|axis| axis.1).product::<usize>();
            let settles =
                layouts.iter().map(|layout| settles(step) && plan.work == DType::F32 && is_dense(layout)).collect();
            Sums {
                unpacker: Unpacker::new(isa, written, plan.work, &layouts),
                lengths,
                settles,
                add,
                size: plan.work.size(),
            }
        });
        let panels = plan.panel_counts(workers);
        let pieces = grids[BATCH].count * plan.split.parts * panels[0] * panels[1];
        let output = step.accesses().count() - 1;
        let (mut patterns, mut pattern_ranges) = (Vec::new(), [0..0, 0..0, 0..0]);
        let shape: BlockShape = all[0].iter().flatten().copied().collect();
        // In this order, the tensors that are new to a visit lie side by side.
        for tensor in if sums.is_some() && grids[TERMS].count > 1 { [A, B, C] } else { [A, C, B] } {
            let (start, number) = (patterns.len(), [plan.inputs[A], plan.inputs[B], output][tensor]);
            let access = accesses(step, plan.inputs)[tensor];
            let run_bytes = run_length(&shape, access) * access.dtype.size();
            let is_long = (!plan.packed[tensor] && run_bytes >= FOLLOWED_BYTES) || is_spaced_run(&shape, access);
            let is_followed = tensor != C && is_long;
            let pays = |own: &Pattern| {
                (!is_followed || plan.block_cycles > BUSY_LINE_CYCLES * own.len())
                    && (tensor != C || plan.staging_bytes == 0)
                    && !macro_kernels[0].leads(tensor)
            };
            patterns.extend(Pattern::new(step, number, access, &shape).filter(pays));
            let addends = (2..).zip(&step.epilogue.inputs).filter(|it| tensor == C && it.1.access != step.output);
            patterns.extend(addends.filter_map(|(number, input)| Pattern::new(step, number, &input.access, &shape)));
            pattern_ranges[tensor] = start..patterns.len();
        }
        LoopNest {
            patterns,
            pattern_ranges,
            block_cycles: plan.block_cycles,
            has_epilogue: !step.epilogue.is_identity(),
            grids,
            radices,
            macro_kernels,
            streaming_stores,
            staging_bytes: plan.staging_bytes,
            packers,
            sums,
            inputs: plan.inputs,
            output,
            panels,
            across: if plan.shares { 0 } else { plan.panels[0] },
            split: plan.split,
            levels: plan.levels(),
            pitches: plan.pitches,
            spare_bytes: spare_buffers(step) * plan.pitches[3],
            pieces,
            tasks: if workers == 1 { 1 } else { pieces.min(TASKS_A_WORKER * workers) },
        }
    }

    #[inline]
    pub fn locate(&self, bundle: usize, index: usize, (origin, variant): Spot) -> Spot {
        let (offsets, own) = self.grids[bundle].locate(index, origin);
        (offsets, variant + own * self.radices[bundle])
    }

    /// Where part `part` of the sum for a block of the batch, the rows and the columns waits for the others.
    fn partial(&self, call: &KernelArgs<'_>, [entry, row, column]: [usize; 3], part: usize) -> *mut u8 {
        let index = (entry * self.grids[ROWS].count + row) * self.grids[COLUMNS].count + column;
        call.shared.wrapping_add((index * self.split.parts + part) * self.pitches[C])
    }

    unsafe fn store(
        &self,
        call: &KernelArgs<'_>,
        sums: &Sums,
        (offsets, variant): &Spot,
        (to, values): (*mut u8, *const u8),
        scratch: *mut u8,
        prefetcher: &Prefetcher<'_>,
    ) {
        let ends = (to, |input| call.at(2 + input, offsets).cast_const());
        // SAFETY: the scratch memory starts with the buffers for conversions.
        unsafe { sums.unpacker.store(*variant, values, ends, self.spares(scratch), call.scalars, prefetcher) }
    }

    fn spares(&self, scratch: *mut u8) -> Buffers {
        Buffers { start: scratch, pitch: self.pitches[3] }
    }

    /// Calls `each` for the blocks of a piece, until it returns false.
    #[inline]
    fn walk(&self, mut piece: usize, each: &mut impl FnMut(Visit) -> bool) -> bool {
        let [row_panel, column_panel, part] = [self.panels[1], self.panels[0], self.split.parts].map(|count| {
            let at;
            (piece, at) = if count == 1 { (piece, 0) } else { (piece / count, piece % count) };
            at
        });
        let rows = share(self.grids[ROWS].count, row_panel, self.panels[1]);
        let columns = share(self.grids[COLUMNS].count, column_panel, self.panels[0]);
        let terms = self.split.blocks(part, self.grids[TERMS].count);
        let entry = self.locate(BATCH, piece, Spot::default());
        terms.clone().enumerate().all(|(done, term)| {
            let term = self.locate(TERMS, term, entry);
            rows.clone().enumerate().all(|(down, row)| {
                let row_spot = self.locate(ROWS, row, term);
                columns.clone().enumerate().all(|(across, column)| {
                    each(Visit {
                        spot: self.locate(COLUMNS, column, row_spot),
                        at: [piece, row, column],
                        within: [down, across],
                        panel: [rows.len(), columns.len()],
                        part,
                        done,
                        terms: terms.len(),
                    })
                })
            })
        })
    }

    /// The lines that `visit` needs and the visits before it did not.
    fn patterns(&self, visit: &Visit) -> &[Pattern] {
        let [down, across] = visit.within;
        let new = [across == 0, down == 0, self.sums.is_none() || visit.done + 1 == visit.terms];
        let mut ranges = self.pattern_ranges.iter().zip(new).filter(|(range, new)| *new && !range.is_empty());
        let first = ranges.next().map_or(0..0, |(range, _)| range.clone());
        &self.patterns[ranges.fold(first, |all, (range, _)| all.start.min(range.start)..all.end.max(range.end))]
    }

    /// Has `prefetcher` ask for what the epilogue of a block touches while its last terms are added. A micro-kernel only
    /// asks for the lines that it writes itself.
    #[inline]
    pub fn await_epilogue<'a>(&'a self, call: &KernelArgs<'_>, visit: &Visit, prefetcher: &Prefetcher<'a>) {
        if self.has_epilogue && visit.done + 1 == visit.terms {
            let patterns = &self.patterns[self.pattern_ranges[C].clone()];
            call.prefetch(prefetcher, (patterns, self.block_cycles), || visit.spot.0);
        }
    }

    /// Where the kernel finds an input's block: at `buffer`, or in the tensor.
    #[inline]
    pub unsafe fn load(
        &self,
        call: &KernelArgs<'_>,
        tensor: usize,
        (offsets, variant): &Spot,
        [buffer, scratch]: [*mut u8; 2],
        prefetcher: &Prefetcher<'_>,
    ) -> *const u8 {
        let from = call.at(self.inputs[tensor], offsets).cast_const();
        let buffers = (buffer, self.spares(scratch));
        // SAFETY: the caller vouches for the block and the buffer, and the scratch memory starts with the spare ones.
        let pack = |packer: &Packer| unsafe { packer.load(*variant, from, buffers, call.scalars, prefetcher) };
        self.packers[tensor].as_ref().map_or(from, pack)
    }

    /// As `load`, but the block always ends up in `buffer`.
    pub unsafe fn pack(&self, call: &KernelArgs<'_>, tensor: usize, spot: &Spot, buffers: [*mut u8; 2]) {
        // SAFETY: as the caller vouches. A block that is left in the tensor lies there as it would in the buffer.
        unsafe {
            let loaded = self.load(call, tensor, spot, buffers, &Prefetcher::default());
            if let Some(packer) = self.packers[tensor].as_ref().filter(|_| loaded != buffers[0]) {
                buffers[0].copy_from_nonoverlapping(loaded, packer.bytes(spot.1));
            }
        }
    }

    /// The scratch memory holds the buffers for conversions, that of the streaming stores, a block of `A`, the blocks of `B`, and those of `C`.
    #[inline]
    pub fn buffers(&self, scratch: *mut u8) -> [*mut u8; 3] {
        let a = scratch.wrapping_add(self.spare_bytes + self.staging_bytes);
        let b = a.wrapping_add(self.pitches[A]);
        [a, b, b.wrapping_add(self.across * self.pitches[B])]
    }

    /// Loads and multiplies one block. `held` says where the blocks of `A` and `B` that were loaded before are.
    unsafe fn visit(
        &self,
        call: &KernelArgs<'_>,
        visit: &Visit,
        held: &mut Held,
        scratch: *mut u8,
        prefetcher: &Prefetcher<'_>,
    ) {
        let ([down, across], buffers) = (visit.within, self.buffers(scratch));
        // SAFETY: the grids give blocks of the tensors, and the plan sized the buffers for the panels.
        unsafe {
            let c = self.sums_at(buffers[C], down * visit.panel[1] + across);
            if visit.within == [0, 0] {
                (held.is_needless, held.all_settled) = (visit.done > 0 && held.all_settled, true);
            }
            if across == 0 && !held.is_needless {
                held.a = self.load(call, A, &visit.spot, [buffers[A], scratch], prefetcher);
            }
            // A block of `B` is packed just before its first use, which then finds it in the L1 cache.
            if down == 0 && !held.is_needless {
                let buffer = buffers[B].add(if visit.panel[0] > 1 { across * self.pitches[B] } else { 0 });
                held.b[across] = self.load(call, B, &visit.spot, [buffer, scratch], prefetcher);
            }
            held.all_settled &= self.multiply(call, visit, ([held.a, held.b[across]], c), scratch, prefetcher);
            debug_assert!(held.all_settled || !held.is_needless);
        }
    }

    /// The sums of block `index` of a panel whose buffers start at `start`.
    #[inline]
    pub fn sums_at(&self, start: *mut u8, index: usize) -> *mut u8 {
        start.wrapping_add(if self.grids[TERMS].count > 1 { index * self.levels * self.pitches[C] } else { 0 })
    }

    /// Adds the product of two loaded blocks to the output, or else to the sums at `c`, which it stores after the last.
    /// Returns whether those sums were settled already, in which case it has not read the blocks.
    #[inline]
    pub unsafe fn multiply(
        &self,
        call: &KernelArgs<'_>,
        visit: &Visit,
        ([a, b], c): ([*const u8; 2], *mut u8),
        scratch: *mut u8,
        prefetcher: &Prefetcher<'_>,
    ) -> bool {
        let Visit { spot: (ref offsets, variant), done, terms, .. } = *visit;
        let (macro_kernel, streaming_store) = (&self.macro_kernels[variant], self.streaming_stores.get(variant));
        let output = call.at(self.output, offsets);
        let to = if streaming_store.is_some() { scratch.wrapping_add(self.spare_bytes) } else { output };
        // SAFETY: the caller vouches for the blocks. With streaming stores there is one block of terms, so `to` is complete.
        unsafe {
            let mut was_settled = false;
            if let Some(sums) = &self.sums {
                let len = sums.lengths[variant];
                was_settled = done > 0 && sums.settles[variant] && is_settled(c.cast::<f32>(), len);
                if !was_settled {
                    macro_kernel.run(&Operands { a, b, c, accumulates: !cascade::restarts(done), prefetcher });
                }
                Cascade { start: c, pitch: self.pitches[C], len, size: sums.size, merge: sums.add }.carry(done, terms);
                if done + 1 == terms && self.split.parts > 1 {
                    self.partial(call, visit.at, visit.part).copy_from_nonoverlapping(c, len * sums.size);
                } else if done + 1 == terms {
                    self.store(call, sums, &visit.spot, (to, c), scratch, prefetcher);
                }
            } else {
                macro_kernel.run(&Operands { a, b, c: to, accumulates: done > 0, prefetcher });
            }
            if let Some(streaming_store) = streaming_store {
                streaming_store.write(output, to);
            }
            was_settled
        }
    }
}

/// One block of all four bundles.
#[derive(Clone, Copy, Default)]
pub(super) struct Visit {
    pub spot: Spot,
    /// Its block of the batch, of the rows and of the columns.
    at: [usize; 3],
    /// Its row and column within its panel, and the size of that panel.
    within: [usize; 2],
    panel: [usize; 2],
    /// Its part of the sum, the blocks of that part before it, and their number in all.
    part: usize,
    pub done: usize,
    pub terms: usize,
}

struct Held {
    a: *const u8,
    b: [*const u8; MOST_ACROSS],
    /// Whether every block of the panel that was visited for the current terms was settled.
    all_settled: bool,
    /// Whether the whole panel is settled, so that no input is loaded. Nothing clears settled sums before they are stored.
    is_needless: bool,
}

impl Kernel for LoopNest {
    fn tasks(&self) -> usize {
        self.tasks
    }

    fn footprint(&self) -> usize {
        size_of_val(self)
            + self.grids.iter().map(BlockGrid::footprint).sum::<usize>()
            + size_of_val(&self.macro_kernels[..])
            + self.macro_kernels.iter().map(MacroKernel::footprint).sum::<usize>()
            + StreamingStore::footprint(&self.streaming_stores)
            + self.packers.iter().flatten().map(Packer::footprint).sum::<usize>()
            + self.sums.as_ref().map_or(0, |sums| sums.unpacker.footprint())
            + Pattern::footprint(&self.patterns)
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, prefetcher: &Prefetcher<'a>) {
        let mut held =
            Held { a: std::ptr::null(), b: [std::ptr::null(); MOST_ACROSS], all_settled: false, is_needless: false };
        // Each visit waits until the next is known, so that it can ask for that one's lines.
        let mut waiting = None;
        let mut each = |next: Visit| {
            // SAFETY: as the caller vouches; each piece belongs to one task, and its visits keep their order.
            unsafe {
                if self.patterns.is_empty() {
                    self.visit(call, &next, &mut held, scratch, prefetcher);
                } else if let Some(visit) = waiting.replace(next) {
                    prefetcher.aim(self.patterns(&next), |tensor| call.at(tensor, &next.spot.0), self.block_cycles);
                    self.visit(call, &visit, &mut held, scratch, prefetcher);
                }
            }
            !call.stop.is_set()
        };
        if share(self.pieces, task, self.tasks).all(|piece| self.walk(piece, &mut each))
            && let Some(visit) = waiting
        {
            // SAFETY: as above.
            unsafe { self.visit(call, &visit, &mut held, scratch, prefetcher) }
        }
        if !self.streaming_stores.is_empty() {
            streaming::fence();
        }
    }

    unsafe fn finish(&self, call: &KernelArgs<'_>, scratch: *mut u8) {
        let Some(sums) = &self.sums else { return };
        let [entries, rows, columns] = [BATCH, ROWS, COLUMNS].map(|bundle| self.grids[bundle].count);
        for index in 0..entries * rows * columns {
            let at = [index / columns / rows, index / columns % rows, index % columns];
            let spot = [BATCH, ROWS, COLUMNS].into_iter().fold(Spot::default(), |spot, b| self.locate(b, at[b], spot));
            let total = self.partial(call, at, 0);
            // SAFETY: every part has been written.
            unsafe {
                for part in 1..self.split.parts {
                    (sums.add)(total, total, self.partial(call, at, part), sums.lengths[spot.1]);
                }
                self.store(call, sums, &spot, (call.at(self.output, &spot.0), total), scratch, &Prefetcher::default());
            }
        }
    }
}
