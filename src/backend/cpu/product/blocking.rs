//! Cuts each bundle into blocks that suit the caches, and decides which tensors are packed.
//!
//! The sizes follow from those in `cache`. The thresholds are estimates, as the cost model's weights are.

use super::microkernel::VectorAxis;
use super::plan::{A, B, BATCH, C, COLUMNS, OWNERS, Plan, ROWS, TERMS, accesses, lane_bundle, nearest};
use crate::backend::cpu::cache::{LINE, l1_block_bytes, l1_way_bytes, l1_ways, l2_panel_bytes};
use crate::backend::cpu::tiling::{BlockShape, Tiling, leading_run, run_length, volume};
use crate::program::{Access, Step};

/// The most terms in a block whose lanes are columns, which BLIS calls KC; and that where threads share `B`.
const DEPTH: usize = 256;
const SHARED_DEPTH: usize = 384;
/// The fewest terms in a block that gives up depth for long runs.
const LEAST_DEPTH: usize = 16;
/// The terms that a block takes if it can, when its lanes are a long batch.
const BATCH_DEPTH: usize = 64;
/// The fewest and the most rows in a block whose lanes are columns, which BLIS calls MC.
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
/// Up to this many rows, each element of `B` is used by no more than two tiles, so `B` is streamed and not kept.
const FEW_ROWS: usize = 8;
/// The bytes of a run that main memory serves at full speed: a page.
const LONG_RUN_BYTES: usize = 4096;
/// The bytes of its own runs that each of two large inputs keeps, if they are contiguous along different terms.
const SHARED_RUN_BYTES: usize = 16 * LINE;

/// A panel takes at most this part of the tensors' bytes, so that the workspace shrinks with the problem.
const PANEL_DIVISOR: usize = 8;
/// The most interleaved matrices that each get a panel's worth of room.
const MOST_INTERLEAVED: usize = 8;

/// Threads share `B` from so many rows and terms, so many vectors of columns, and so many multiply-adds of vectors in a
/// round, which is about a third of a millisecond.
const SHARING_EXTENT: usize = 128;
const SHARING_VECTORS: usize = 16;
const SHARING_WORK: usize = 1 << 21;
/// The narrowest vectors, in bytes, whose products are fast enough to gain by sharing.
const SHARING_BYTES: usize = 16;

/// So many uses of each element pay for packing a block that the L1 cache would not keep where it lies.
const SCATTERED_REUSE: usize = 8;
/// So many vectors of columns pay for packing an `A` that is merely untidy, and so many rows for such a `B`.
const TIDYING_REUSE: [usize; 2] = [5, 96];
/// A block with no more terms than this has too few runs to be untidy.
const TIDY_DEPTH: usize = 32;

/// The bytes of a panel of packed blocks.
///
/// Large matrices that are interleaved must be packed several at a time. Their panels may spill into the L3 cache,
/// since gathering them again would cost more.
pub(super) fn panel_bytes(bytes: f64, entries: usize, along: VectorAxis) -> usize {
    let most = l2_panel_bytes() * if along == VectorAxis::Columns { entries.min(MOST_INTERLEAVED) } else { 1 };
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

/// Whether the L1 cache would not keep a block of an input that is read again and again.
fn is_scattered(access: &Access, terms: &BlockShape) -> bool {
    let size = access.dtype.size();
    let along_terms = run_length(terms, access) * size >= LINE;
    let span: usize = terms.iter().map(|&(axis, e)| access.strides[axis].unsigned_abs() * size * (e - 1)).sum();
    !along_terms && span > l1_block_bytes() && 2 * volume(terms) > places(access, terms.iter().map(|&(axis, _)| axis))
}

/// How many lines the L1 cache can hold of those that `axes` step through. Lines a large power of two apart compete for
/// the ways of a few sets.
fn places(access: &Access, axes: impl Iterator<Item = usize>) -> usize {
    let alignment = axes.map(|axis| (access.strides[axis] * access.dtype.size() as isize).trailing_zeros()).min();
    l1_ways() * (l1_way_bytes() >> alignment.unwrap_or(0).clamp(LINE.ilog2(), l1_way_bytes().ilog2()))
}

impl Plan {
    /// Whether both sides are long enough to pay for packing, and a round has work for many threads.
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
    }

    /// Decides which tensors go through buffers.
    pub(super) fn choose_packing(&mut self, step: &Step, shapes: &[BlockShape; 4]) {
        let (lanes, runs) = (self.lanes(), &shapes[lane_bundle(self.along)][..self.run_axes]);
        let reuse = [self.tilings[COLUMNS].total(), self.tilings[ROWS].total()];
        for (tensor, access) in accesses(step, self.inputs).into_iter().enumerate() {
            let is_broken = self.has_lanes(tensor) && leading_run(runs, access) < lanes;
            let gains = || {
                let vectors = if self.along == VectorAxis::Columns && tensor == A { lanes } else { 1 };
                let (reuse, size) = (reuse[tensor] / vectors, access.dtype.size());
                let is_untidy =
                    || leading_run(&shapes[TERMS], access) * size < 2 * LINE && volume(&shapes[TERMS]) > TIDY_DEPTH;
                step.elements(access) > l1_block_bytes() / size
                    && (reuse > SCATTERED_REUSE && is_scattered(access, &shapes[TERMS])
                        || reuse > TIDYING_REUSE[tensor] && is_untidy())
            };
            self.packed[tensor] = self.converts(step, tensor) || is_broken || tensor != C && (self.shares || gains());
        }
    }

    /// Packs each tensor whose runs are shorter than the block's, so that no lane is wasted between them.
    pub(super) fn pack_short_runs(&mut self, step: &Step, shapes: &[BlockShape; 4]) {
        let runs = &shapes[lane_bundle(self.along)][..self.run_axes];
        for (tensor, access) in accesses(step, self.inputs).into_iter().enumerate() {
            self.packed[tensor] |= self.has_lanes(tensor) && leading_run(runs, access) < volume(runs);
        }
    }

    /// Sizes the blocks. The bundle of the vectors takes the order of the tensor `leader`.
    pub(super) fn cut(&mut self, step: &Step, leader: usize) {
        let (along, lanes, size) = (self.along, self.lanes(), self.work.size());
        let tensors = accesses(step, self.inputs);
        let [_, m, n, k] = [BATCH, ROWS, COLUMNS, TERMS].map(|bundle| self.tilings[bundle].total());
        let bundle = lane_bundle(along);
        let by_size = |pair: [usize; 2], tiling: &Tiling| {
            let weight =
                |t: usize| (nearest(tiling, tensors[t]) < LINE / tensors[t].dtype.size(), step.elements(tensors[t]));
            if weight(pair[0]) >= weight(pair[1]) { pair } else { [pair[1], pair[0]] }
        };
        // For each bundle: the tensor whose order it takes, and another whose lines a block should not split.
        let orders = [BATCH, ROWS, COLUMNS, TERMS].map(|at| {
            let pair = by_size(OWNERS[at], &self.tilings[at]);
            let pair = if at == BATCH { by_size([pair[0], C], &self.tilings[at]) } else { pair };
            if at == bundle && pair[0] != leader {
                [leader, pair[0]]
            } else if along == VectorAxis::Columns && at == TERMS && nearest(&self.tilings[at], tensors[A]) == 1 {
                // If `B` is contiguous along the terms too, it is packed anyway.
                [A, B]
            } else {
                pair
            }
        });

        let columns_are_dense = nearest(&self.tilings[COLUMNS], tensors[B]) == 1;
        self.tilings[bundle].sort_by(tensors[leader]);
        let vectors = self.tilings[bundle].cuts[0].extent.div_ceil(lanes);
        let first_term = |tensor: usize| {
            self.tilings[TERMS].cuts.iter().map(|cut| cut.axis).find(|&axis| tensors[tensor].strides[axis] == 1)
        };
        let disagree = along == VectorAxis::Terms
            && step.elements(tensors[orders[TERMS][1]]) > l2_panel_bytes()
            && first_term(A) != first_term(B);
        let streams_terms = first_term(A).is_some() && step.elements(tensors[A]) > l2_panel_bytes();
        // Where the batch continues the short rows of a streamed `A`, a block takes enough of it to read long runs.
        let is_continued = along == VectorAxis::Terms && m > FEW_ROWS && nearest(&self.tilings[BATCH], tensors[A]) == k;
        let continued = if is_continued { LONG_RUN_BYTES / size / k } else { 0 };
        let term_places = places(tensors[B], self.tilings[TERMS].cuts.iter().map(|cut| cut.axis));
        let tilings = &mut self.tilings;
        let (mut run_axes, shares) = (0, self.shares);
        let mut shape = |at: usize, most: usize, unit: usize| {
            let tiling = &mut tilings[at];
            tiling.cuts.iter_mut().for_each(|cut| cut.block = 1);
            let pair = orders[at].map(|t| tensors[t]);
            let least = match (at == bundle, along) {
                (true, VectorAxis::Columns) => 2 * lanes,
                (true, _) => lanes,
                (false, _) => (LINE / size).min(most),
            };
            let second_bytes = match at {
                // A batch of large matrices takes no more than it must.
                BATCH if along == VectorAxis::Batch => 0,
                // Two large tensors that disagree share a long block evenly.
                TERMS if disagree => SHARED_RUN_BYTES,
                // A shared `B` is packed once, and may waste half of each line to keep the block of `A` small.
                TERMS if shares => LINE / 2,
                _ => LINE,
            };
            let leading = shape_block(tiling, pair, second_bytes, most.max(least), unit, least);
            if at == bundle {
                run_axes = leading;
                // No block at the edge may be shorter than a vector.
                let (inner, last) = tiling.cuts[..leading].split_at_mut(leading - 1);
                let (inner, last) = (inner.iter().map(|cut| cut.block).product::<usize>(), &mut last[0]);
                let short = |length: usize| length > 0 && inner * length < lanes;
                while last.block < last.extent && (short(last.block) || short(last.extent % last.block)) {
                    last.block = (last.block + unit.div_ceil(inner)).min(last.extent);
                }
            }
            tiling.volume()
        };
        let matrices = m.saturating_mul(k).saturating_add(k.saturating_mul(n)).saturating_add(m.saturating_mul(n));
        let fitting = l1_block_bytes() / size / matrices;
        let entries =
            shape(BATCH, fitting.min(MOST_ENTRIES).max(continued), if along == VectorAxis::Batch { lanes } else { 1 });
        let element = entries * size;

        let panel = panel_bytes(step.bytes(), entries, along) / element;
        let stacks = self.set.stacks[along as usize];
        match along {
            VectorAxis::Columns => {
                // With few rows `B` is read only once, and long runs matter more than long sums.
                let streams = m <= FEW_ROWS && columns_are_dense;
                let deepest = match (streams, shares) {
                    (true, _) => (l1_block_bytes() / element / n).clamp(LEAST_DEPTH, DEPTH),
                    (false, true) => SHARED_DEPTH,
                    (false, false) => DEPTH,
                };
                let depth = shape(TERMS, deepest.min(panel.isqrt() * 2), 1);
                // With 16 registers a tile is two or three vectors wide, and six suit both.
                let micro_panel = lanes * if stacks.len() == 3 { 6 } else { stacks.len() };
                let is_deep = stacks.len() == 3
                    && entries == 1
                    && m > LEAST_HEIGHT
                    && n > micro_panel
                    && depth * micro_panel * size > l1_block_bytes();
                let width = if is_deep {
                    // One tile wide, a block streams from the L2 cache as one run. No edge should be one vector,
                    // which three at a time would leave of four or ten.
                    shape(COLUMNS, lanes * if matches!(vectors, 4 | 10) { 2 } else { 3 }, lanes)
                } else {
                    let width =
                        (l1_block_bytes() / element / depth).clamp(micro_panel, MOST_MICRO_PANELS * micro_panel);
                    shape(
                        COLUMNS,
                        width,
                        if width > micro_panel {
                            micro_panel
                        } else {
                            micro_panel.min(2 * lanes * (stacks.len() / 2).max(1))
                        },
                    )
                };
                // A block of `A` takes a few times the L1 cache, the more the wider its elements are.
                let room = if shares {
                    SHARED_ROW_BYTES / element
                } else {
                    (size.min(8) * l1_block_bytes() / 2 / element).min(panel)
                };
                let height = (room / depth.max(width)).clamp(LEAST_HEIGHT, MOST_HEIGHT);
                // Rows that exceed a block by at most half are not cut.
                let height = if 2 * m <= 3 * height { m } else { height };
                // Whole tiles are not worth a block that is a quarter too large.
                if 4 * shape(ROWS, height, WHOLE_TILE_ROWS) > 5 * height {
                    shape(ROWS, height, 1);
                }
            }
            VectorAxis::Batch => {
                let least = if entries > 2 * lanes { k.min(BATCH_DEPTH) } else { LEAST_DEPTH };
                let deepest = (l1_block_bytes() / 4 / element).max(least);
                // Each term is a stream of its own through the L1 cache, and streams that share a set evict each other.
                let depth = shape(TERMS, if entries > 2 * lanes { deepest.min(term_places) } else { deepest }, 1);
                let width = shape(
                    COLUMNS,
                    (2 * l1_block_bytes() / element / depth).max(BATCH_TILE_COLUMNS),
                    BATCH_TILE_COLUMNS,
                );
                shape(ROWS, (2 * l1_block_bytes() / element / depth.max(width)).max(TILE_ROWS), TILE_ROWS);
            }
            VectorAxis::Terms => {
                // What is read once need not fit the L1 cache, and comes faster in long runs.
                let room = match (m, n) {
                    _ if disagree => 4 * l1_block_bytes(),
                    (1, 1) if streams_terms => 4 * l1_block_bytes(),
                    (_, 1) if streams_terms => 2 * l1_block_bytes(),
                    _ => l1_block_bytes(),
                };
                let depth = shape(TERMS, room / element / (n.min(DOT_TILE_COLUMNS) + 1), lanes);
                let width = shape(COLUMNS, (l1_block_bytes() / element / depth).max(DOT_TILE_COLUMNS), 1);
                shape(
                    ROWS,
                    (2 * l1_block_bytes() / element / depth.max(width)).clamp(TILE_ROWS, MOST_DOT_HEIGHT),
                    TILE_ROWS,
                );
            }
        }
        self.run_axes = self.tilings[bundle].cuts[..run_axes].iter().filter(|cut| cut.block > 1).count();
    }
}
