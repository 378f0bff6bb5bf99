//! Cuts each bundle into blocks that suit the caches.
//!
//! The sizes follow from those in `cache`. The thresholds are estimates, as the cost model's weights are.

use super::lookahead::FEW_USES;
use super::microkernel::{CHAINED_SUMS, VectorAxis};
use super::plan::{A, B, BATCH, C, COLUMNS, OWNERS, Plan, ROWS, TERMS, accesses, lane_bundle, nearest};
use crate::backend::cpu::cache::{
    LINE, l1_block_bytes, l1_way_bytes, l1_ways, l2_bytes, l2_panel_bytes, usual_panel_bytes,
};
use crate::backend::cpu::prefetch::is_far;
use crate::backend::cpu::settling::settles;
use crate::backend::cpu::tiling::{BlockShape, Cut, Tiling, leading_run};
use crate::program::{Access, Step, pace};

/// The most terms in a block whose lanes are columns, which BLIS calls KC; and that where threads share `B`.
const DEPTH: usize = 256;
const SHARED_DEPTH: usize = 384;
/// The fewest terms in a block that gives up depth for long runs.
const LEAST_DEPTH: usize = 16;
/// The terms that a block takes if it can, when its lanes are a long batch.
const BATCH_DEPTH: usize = 64;
/// The fewest and the most rows in a block whose lanes are columns, which BLIS calls MC. A large L2 cache
/// doubles the fewest.
const LEAST_HEIGHT: usize = 24;
const MOST_HEIGHT: usize = 192;
/// The most rows in a block whose lanes are terms.
const MOST_DOT_HEIGHT: usize = 256;
/// The most micro-panels in a block of columns, and the most entries in a block of the batch.
const MOST_MICRO_PANELS: usize = 32;
const MOST_ENTRIES: usize = 512;
/// The bytes of the block of `A` that stays in the L2 cache, where threads share `B`.
const SHARED_ROW_BYTES: usize = 192 << 10;
/// The rows that whole tiles of every height cover, where the lanes are columns.
const WHOLE_TILE_ROWS: usize = 12;
/// The largest tiles whose lanes are the batch or the terms.
const TILE_ROWS: usize = 4;
const BATCH_TILE_COLUMNS: usize = 3;
const DOT_TILE_COLUMNS: usize = 4;
/// The runs that the memory serves best side by side. More would also evict each other from one set of the L1 cache.
const STREAMS: usize = 8;
/// The most terms in a block that is one tile of interleaved chains, each of which is as long as [`DEPTH`].
const CHAINED_DEPTH: usize = 4 * DEPTH;
/// The bytes of a block that is read once. Each visit of a block lets the memory rest for a moment.
const STREAMED_BYTES: usize = 192 << 10;
/// The bytes of a run that main memory serves at full speed: a page.
const LONG_RUN_BYTES: usize = 4096;
/// The bytes of its own runs that each of two large inputs keeps, if they are contiguous along different terms.
const SHARED_RUN_BYTES: usize = 16 * LINE;

/// A result is scattered if a line for each of its elements is at most this part of an input's bytes.
const SCATTERED_DIVISOR: usize = 8;
/// A panel takes at most this part of the tensors' bytes, so that the workspace shrinks with the problem.
const PANEL_DIVISOR: usize = 8;
/// The most interleaved matrices that each get a panel's worth of room.
const MOST_INTERLEAVED: usize = 8;

/// With so many multiply-adds for each element of a tensor, they hide the reading of its lines several times.
const REREADING_USES: usize = 128;
/// Interleaved matrices are few if one element of each takes no more bytes than this.
const INTERLEAVED_BYTES: usize = 4 * LINE;
/// Threads share `B` from so many rows and terms, so many vectors of columns, and so many multiply-adds of vectors in a
/// round, which is about a third of a millisecond.
const SHARING_EXTENT: usize = 128;
const SHARING_VECTORS: usize = 16;
const SHARING_WORK: usize = 1 << 21;
/// The narrowest vectors, in bytes, whose products are fast enough to gain by sharing.
const SHARING_BYTES: usize = 16;

/// The bytes of a panel of packed blocks.
///
/// Large matrices that are interleaved must be packed several at a time. Their panels may spill into the L3 cache,
/// since gathering them again would cost more.
///
/// A panel that `keeps_sums` fills up whatever its inputs are. It takes no more of a large cache, or every thread's
/// workspace would grow with that.
pub(super) fn panel_bytes(bytes: f64, entries: usize, along: VectorAxis, keeps_sums: bool) -> usize {
    let usual = usual_panel_bytes() * if along == VectorAxis::Columns { entries.min(MOST_INTERLEAVED) } else { 1 };
    let most = if keeps_sums { usual } else { usual.max(l2_panel_bytes()) };
    most.min(bytes as usize / PANEL_DIVISOR).max(l1_block_bytes())
}

/// Shapes the block of a bundle: about `most` elements, in the order of `first`, with whole lines of `second` too.
/// Returns how many axes come before those that were added for `second`.
fn shape_block(
    tiling: &mut Tiling,
    [first, second]: [&Access; 2],
    second_bytes: usize,
    most: usize,
    unit: usize,
    least: usize,
) -> usize {
    tiling.sort_by(first);
    if tiling.total() <= most {
        tiling.cuts.iter_mut().for_each(|cut| cut.block = cut.extent);
        return tiling.cuts.len();
    }
    let line = second_bytes / second.dtype.size();
    let mut reserved = tiling.clone();
    for cut in &mut reserved.cuts {
        let stride = second.strides[cut.axis].unsigned_abs();
        if (1..line).contains(&stride) {
            let wanted = line.div_ceil(stride);
            cut.block = if cut.extent < 2 * wanted { cut.extent } else { wanted };
        }
    }
    tiling.fill(most, unit);
    if tiling.cuts.iter().zip(&reserved.cuts).any(|(cut, wanted)| cut.block < wanted.block) {
        tiling.cuts.iter_mut().for_each(|cut| cut.block = 1);
        let most = (most / reserved.volume()).max(least);
        tiling.fill(
            if tiling.cuts[0].extent < 2 * most { most.max(tiling.cuts[0].extent) } else { most },
            unit.min(least),
        );
    }
    let leading = tiling.cuts.iter().position(|cut| cut.block < cut.extent).map_or(tiling.cuts.len(), |at| at + 1);
    for (cut, wanted) in tiling.cuts.iter_mut().zip(&reserved.cuts) {
        cut.block = cut.block.max(wanted.block.next_multiple_of(cut.block.min(unit))).min(cut.extent);
    }
    leading
}

/// How many lines the L1 cache can hold of those that `axes` step through. Lines a large power of two apart compete for
/// the ways of a few sets.
pub(super) fn places(access: &Access, axes: impl Iterator<Item = usize>) -> usize {
    let alignment = axes.map(|axis| (access.strides[axis] * access.dtype.size() as isize).trailing_zeros()).min();
    l1_ways() * (l1_way_bytes() >> alignment.unwrap_or(0).clamp(LINE.ilog2(), l1_way_bytes().ilog2()))
}

impl Plan {
    /// Whether both sides are long enough to pay for packing, and a round has work for many threads. A sum that may end
    /// early does not share, since it would still pack every round.
    pub(super) fn may_share(&self, step: &Step) -> bool {
        let [m, n, k] = [ROWS, COLUMNS, TERMS].map(|bundle| self.tilings[bundle].total());
        let vectors = n / self.lanes();
        let interleaved = |access: &&Access| nearest(&self.tilings[BATCH], access) < LINE / access.dtype.size();
        self.along == VectorAxis::Columns
            && self.set.bytes >= SHARING_BYTES
            && m.min(k) >= SHARING_EXTENT
            && vectors >= SHARING_VECTORS
            && m.saturating_mul(vectors).saturating_mul(k.min(DEPTH)) >= SHARING_WORK
            && !accesses(step, self.inputs).iter().any(interleaved)
            && !settles(step)
    }

    /// Whether a block takes all of a tensor's few interleaved matrices, as each alone would bring in the lines of all.
    /// Many are better served by vectors along the batch.
    fn takes_together(&self, step: &Step, tensor: usize) -> bool {
        let access = accesses(step, self.inputs)[tensor];
        let is_few = |cut: &Cut| {
            let bytes = access.strides[cut.axis].unsigned_abs() * access.dtype.size();
            bytes >= LINE || bytes * cut.extent <= INTERLEAVED_BYTES
        };
        let uses = self.tilings[[COLUMNS, ROWS, TERMS][tensor]].total();
        uses < REREADING_USES && is_far(step, access) && self.tilings[BATCH].cuts.iter().all(is_few)
    }

    /// Sizes the blocks. The bundle of the vectors takes the order of the tensor `leader`.
    pub(super) fn cut(&mut self, step: &Step, leader: usize) {
        let mut cutter = Cutter::new(self, step, leader);
        match cutter.plan.along {
            VectorAxis::Columns => cutter.along_columns(),
            VectorAxis::Batch => cutter.along_batch(),
            VectorAxis::Terms => cutter.along_terms(),
        }
    }
}

/// A plan whose blocks are being sized, one bundle after another.
struct Cutter<'a> {
    plan: &'a mut Plan,
    step: &'a Step,
    tensors: [&'a Access; 3],
    /// The rows, the columns and the terms in all.
    totals: [usize; 3],
    /// For each bundle: the tensor whose order it takes, and another whose lines a block should not split.
    orders: [[usize; 2]; 4],
    /// Whether `A` and `B` are read about once, from far away, and so need not fit a cache.
    read_once: [bool; 2],
    /// Whether two large inputs of a dot product are contiguous along different terms.
    disagree: bool,
}

impl<'a> Cutter<'a> {
    fn new(plan: &'a mut Plan, step: &'a Step, leader: usize) -> Self {
        let (along, tensors) = (plan.along, accesses(step, plan.inputs));
        let by_size = |pair: [usize; 2], tiling: &Tiling| {
            let weight =
                |t: usize| (nearest(tiling, tensors[t]) < LINE / tensors[t].dtype.size(), step.elements(tensors[t]));
            if weight(pair[0]) >= weight(pair[1]) { pair } else { [pair[1], pair[0]] }
        };
        let orders = [BATCH, ROWS, COLUMNS, TERMS].map(|at| {
            let pair = by_size(OWNERS[at], &plan.tilings[at]);
            let pair = if at == BATCH { by_size([pair[0], C], &plan.tilings[at]) } else { pair };
            if at == lane_bundle(along) && pair[0] != leader {
                [leader, pair[0]]
            } else if at == BATCH && plan.takes_together(step, pair[0]) {
                [pair[0]; 2]
            } else if along == VectorAxis::Columns && at == TERMS && nearest(&plan.tilings[at], tensors[A]) == 1 {
                // If `B` is contiguous along the terms too, it is packed anyway.
                [A, B]
            } else {
                pair
            }
        });
        plan.tilings[lane_bundle(along)].sort_by(tensors[leader]);
        let first_term = |tensor: usize| {
            plan.tilings[TERMS].cuts.iter().map(|cut| cut.axis).find(|&axis| tensors[tensor].strides[axis] == 1)
        };
        let disagree = along == VectorAxis::Terms
            && step.elements(tensors[orders[TERMS][1]]) > l2_bytes() / 2
            && first_term(A) != first_term(B);
        let totals = [ROWS, COLUMNS, TERMS].map(|bundle| plan.tilings[bundle].total());
        let read_once = [A, B].map(|tensor| plan.is_read_once(step, tensor));
        Cutter { plan, step, tensors, totals, orders, read_once, disagree }
    }

    /// Whether a line for each element of the result is little beside the bytes of `input`.
    fn scatters_result(&self, input: usize) -> bool {
        let [read, written] = [input, C].map(|tensor| self.step.elements(self.tensors[tensor]));
        written.saturating_mul(SCATTERED_DIVISOR * LINE) <= read.saturating_mul(self.plan.work.size())
    }

    /// Gives a bundle blocks of about `most` elements, in multiples of `unit`, and returns their size.
    fn shape(&mut self, at: usize, most: usize, unit: usize) -> usize {
        let (along, lanes, size) = (self.plan.along, self.plan.lanes(), self.plan.work.size());
        let least = match (at == lane_bundle(along), along) {
            (true, VectorAxis::Columns) => 2 * lanes,
            (true, _) => lanes,
            (false, _) => (LINE / size).min(most),
        };
        let second_bytes = match at {
            // A small result may take a line for each element, so that the input's runs stay long and its blocks equal.
            ROWS | COLUMNS if self.orders[at][1] == C && self.scatters_result(self.orders[at][0]) => 0,
            // A batch of large matrices takes no more than it must.
            BATCH if along == VectorAxis::Batch => 0,
            // Two large tensors that disagree share a long block evenly.
            TERMS if self.disagree => SHARED_RUN_BYTES,
            // A shared `B` is packed once, and may waste half of each line to keep the block of `A` small.
            TERMS if self.plan.shares => LINE / 2,
            _ => LINE,
        };
        let (tiling, pair) = (&mut self.plan.tilings[at], self.orders[at].map(|t| self.tensors[t]));
        tiling.cuts.iter_mut().for_each(|cut| cut.block = 1);
        let leading = shape_block(tiling, pair, second_bytes, most.max(least), unit, least);
        if at == lane_bundle(along) {
            // No block at the edge may be shorter than a vector.
            let (inner, last) = tiling.cuts[..leading].split_at_mut(leading - 1);
            let (inner, last) = (inner.iter().map(|cut| cut.block).product::<usize>(), &mut last[0]);
            let short = |length: usize| length > 0 && inner * length < lanes;
            while last.block < last.extent && (short(last.block) || short(last.extent % last.block)) {
                last.block = (last.block + unit.div_ceil(inner)).min(last.extent);
            }
            self.plan.run_axes = tiling.cuts[..leading].iter().filter(|cut| cut.block > 1).count();
        }
        tiling.volume()
    }

    /// How many entries of the batch fit the L1 cache, each with so many rows, columns and terms.
    fn fitting(&self, [m, n, k]: [usize; 3]) -> usize {
        let matrices = m.saturating_mul(k).saturating_add(k.saturating_mul(n)).saturating_add(m.saturating_mul(n));
        (l1_block_bytes() / self.plan.work.size() / matrices).min(MOST_ENTRIES)
    }

    /// The entries of the batch that share a line of a large result, unless the sum is long enough to hide the cost of
    /// bringing that line in for each of them.
    fn entries_of_a_line(&self) -> usize {
        let ([.., k], result) = (self.totals, self.tensors[C]);
        let is_interleaved = nearest(&self.plan.tilings[BATCH], result) == 1 && is_far(self.step, result);
        if is_interleaved && k <= DEPTH { LINE / result.dtype.size() } else { 1 }
    }

    /// How many terms of `B` the L1 cache can hold a line of.
    fn term_places(&self) -> usize {
        places(self.tensors[B], self.plan.tilings[TERMS].cuts.iter().map(|cut| cut.axis))
    }

    fn along_columns(&mut self) {
        let ([m, n, _], lanes, size, shares) =
            (self.totals, self.plan.lanes(), self.plan.work.size(), self.plan.shares);
        let vectors = self.plan.tilings[COLUMNS].cuts[0].extent.div_ceil(lanes);
        let entries = self.shape(BATCH, self.fitting(self.totals).max(self.entries_of_a_line()), 1);
        let element = entries * size;
        let panel = panel_bytes(self.step.bytes(), entries, VectorAxis::Columns, false) / element;
        // With few rows `B` is read only once, and long runs matter more than long sums.
        let has_few_rows = m <= FEW_USES && nearest(&self.plan.tilings[COLUMNS], self.tensors[B]) == 1;
        let (streams, fitting) = (has_few_rows && self.read_once[B], l1_block_bytes() / element / n);
        let deepest = match (has_few_rows, shares) {
            (true, _) if streams && m * n.div_ceil(lanes) <= CHAINED_SUMS => fitting.clamp(LEAST_DEPTH, CHAINED_DEPTH),
            // Each block loads and stores its sums, which more rows than two cannot afford as often.
            (true, _) if streams && m <= 2 => fitting.clamp(LEAST_DEPTH.min(self.term_places()), DEPTH),
            (true, _) => fitting.clamp(LEAST_DEPTH, DEPTH),
            (false, true) => SHARED_DEPTH,
            (false, false) => DEPTH,
        };
        let depth = self.shape(TERMS, if streams { deepest } else { deepest.min(panel.isqrt() * 2) }, 1);

        // With 16 registers a tile is two or three vectors wide, and six suit both.
        let widest = self.plan.set.stacks[VectorAxis::Columns as usize].len();
        let micro_panel = lanes * if widest == 3 { 6 } else { widest };
        let is_deep = widest == 3
            && entries == 1
            && m > LEAST_HEIGHT
            && n > micro_panel
            && depth * micro_panel * size > l1_block_bytes();
        let width = if is_deep {
            // One tile wide, a block streams from the L2 cache as one run. No edge should be one vector, which three at a
            // time would leave of four or ten.
            self.shape(COLUMNS, lanes * if matches!(vectors, 4 | 10) { 2 } else { 3 }, lanes)
        } else {
            let room = if streams { STREAMED_BYTES } else { l1_block_bytes() };
            let width = (room / element / depth).clamp(micro_panel, MOST_MICRO_PANELS * micro_panel);
            let unit = if width > micro_panel { micro_panel } else { micro_panel.min(2 * lanes * (widest / 2).max(1)) };
            self.shape(COLUMNS, width, unit)
        };

        // A block of `A` takes a few times the L1 cache, the more the wider its elements are.
        let room =
            if shares { SHARED_ROW_BYTES / element } else { (size.min(8) * l1_block_bytes() / 2 / element).min(panel) };
        let least = if l2_panel_bytes() > l2_bytes() { 2 * LEAST_HEIGHT } else { LEAST_HEIGHT };
        let height = (room / depth.max(width)).clamp(least, MOST_HEIGHT);
        // Rows that exceed a block by at most half are not cut.
        let height = if 2 * m <= 3 * height { m } else { height };
        // Whole tiles are not worth a block that is a quarter too large.
        if 4 * self.shape(ROWS, height, WHOLE_TILE_ROWS) > 5 * height {
            self.shape(ROWS, height, 1);
        }
    }

    fn along_batch(&mut self) {
        let ([m, n, k], lanes, size) = (self.totals, self.plan.lanes(), self.plan.work.size());
        // Each term of each of a tile's rows and columns is a run of its own, through the memory and the L1 cache.
        let tile = [m.min(TILE_ROWS), n.min(BATCH_TILE_COLUMNS)];
        let runs: usize = [A, B].into_iter().filter(|&tensor| self.read_once[tensor]).map(|tensor| tile[tensor]).sum();
        let streams = runs > 0 && self.plan.tilings[BATCH].cuts[0].extent * size >= LONG_RUN_BYTES / 4;
        let entries = self.shape(BATCH, self.fitting(if streams { [tile[A], n, 1] } else { self.totals }), lanes);
        let room = l1_block_bytes() / (entries * size);
        let deepest = if entries > 2 * lanes {
            let most = if streams { (STREAMS / runs).max(STREAMS / 2) } else { self.term_places() };
            (room / 4).max(k.min(BATCH_DEPTH)).min(most)
        } else {
            (room / 4).max(LEAST_DEPTH)
        };
        let depth = self.shape(TERMS, deepest, 1);
        let width = self.shape(COLUMNS, (2 * room / depth).max(BATCH_TILE_COLUMNS), BATCH_TILE_COLUMNS);
        self.shape(ROWS, (2 * room / depth.max(width)).max(TILE_ROWS), TILE_ROWS);
    }

    fn along_terms(&mut self) {
        let ([m, n, k], size, a) = (self.totals, self.plan.work.size(), self.tensors[A]);
        // Where the batch continues the short rows of a streamed `A`, a block takes enough of it to read long runs.
        let is_continued = m > FEW_USES && nearest(&self.plan.tilings[BATCH], a) == k;
        let continued = if is_continued { LONG_RUN_BYTES / size / k } else { 0 };
        let element = size * self.shape(BATCH, self.fitting(self.totals).max(continued), 1);

        // What is read once need not fit the L1 cache, and comes faster in long runs.
        let mut terms: BlockShape = self.plan.tilings[TERMS].cuts.iter().map(|cut| (cut.axis, cut.extent)).collect();
        terms.sort_by_key(|&(axis, _)| pace(a.strides[axis]));
        let is_large = nearest(&self.plan.tilings[TERMS], a) == 1 && self.step.elements(a) > l2_bytes() / 2;
        let room = match (m, n) {
            _ if self.disagree => 4 * l1_block_bytes(),
            (1, 1) if is_large => 4 * l1_block_bytes(),
            (_, 1) if is_large => 2 * l1_block_bytes(),
            _ => l1_block_bytes(),
        };
        let (mut deepest, run) = (room / element / (n.min(DOT_TILE_COLUMNS) + 1), leading_run(&terms, a));
        let streams = self.read_once[A] && m > FEW_USES && !self.disagree;
        if streams && run < k {
            // Other axes come between the runs of terms. A tile that took many runs would leave each one cold.
            deepest = deepest.min(run.max(LONG_RUN_BYTES / STREAMS / size));
        }
        let depth = self.shape(TERMS, deepest, self.plan.lanes());
        let width = self.shape(COLUMNS, (l1_block_bytes() / element / depth).max(DOT_TILE_COLUMNS), 1);

        let (room, unit, most) = match streams {
            true => (STREAMED_BYTES, WHOLE_TILE_ROWS, 4 * MOST_DOT_HEIGHT),
            false => (2 * l1_block_bytes(), TILE_ROWS, MOST_DOT_HEIGHT),
        };
        let height = if self.read_once[A] && m <= FEW_USES { m } else { room / element / depth.max(width) };
        self.shape(ROWS, height.clamp(unit, most), unit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::isa::Isa;
    use crate::backend::cpu::product::all;
    use crate::backend::cpu::tests::product;
    use crate::types::DType;

    #[test]
    fn only_a_small_transposed_result_is_written_in_parts_of_lines() {
        // The blocks of `cab,c->ba` whose vectors run along `b`, as the input does. The result is contiguous along `a`.
        let blocks = |terms: usize| {
            let step = product(DType::F32, &[1000, 64, terms], 2, &[&[1, 1000, 64_000], &[0, 0, 1], &[64, 1, 0]]);
            let mut blocks = Vec::new();
            all(Isa::best(), &step, &mut |plan| {
                if let [first, second] = &plan.tilings[COLUMNS].cuts[..]
                    && (plan.along, first.axis) == (VectorAxis::Columns, 0)
                {
                    blocks.push([first.block, second.block]);
                }
            });
            assert!(!blocks.is_empty());
            blocks
        };
        let line = LINE / size_of::<f32>();
        let [scattered, whole] = [0, 1].map(|fewer| blocks(SCATTERED_DIVISOR * line - fewer));
        assert!(scattered.iter().all(|&[_, across]| across < line), "{scattered:?}");
        assert!(whole.iter().all(|&[_, across]| across >= line), "{whole:?}");
    }

    #[test]
    fn a_short_sum_writes_whole_lines_of_a_result_that_is_contiguous_along_the_batch() {
        // The entries in the blocks of `aik,akj->ija` whose vectors run along the columns.
        let entries = |k: isize| {
            let strides: [&[isize]; 3] = [&[k, 0, 64 * k, 1], &[0, 1, 64 * k, 64], &[64 * 128, 128, 1, 0]];
            let step = product(DType::F64, &[64, 64, 128, k as usize], 3, &strides);
            let mut entries = Vec::new();
            all(Isa::best(), &step, &mut |plan| {
                entries.extend((plan.along == VectorAxis::Columns).then(|| plan.tilings[BATCH].volume()));
            });
            entries.dedup();
            entries
        };
        assert_eq!(entries(DEPTH as isize), [LINE / size_of::<f64>()]);
        assert_eq!(entries(DEPTH as isize + 1), [1]);
    }
}
