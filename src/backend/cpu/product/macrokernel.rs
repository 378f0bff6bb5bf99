//! The macro-kernel: the tables of one block, and the calls of micro-kernels that cover it.

use std::num::NonZeroUsize;

use super::catalogue::cover;
use super::cost::{CHAINED_TERMS, parts};
use super::lookahead::{self, Turns};
use super::microkernel::{self, Index, Operands, Region, Tables, UNROLLED, VectorAxis};
use super::plan::{A, B, BATCH, C, COLUMNS, Plan, ROWS, TERMS, accesses, lane_bundle};
use crate::backend::cpu::cache::{LINE, l1_block_bytes};
use crate::backend::cpu::prefetch::is_far;
use crate::backend::cpu::table::Pool;
use crate::backend::cpu::tiling::{BlockShape, volume};
use crate::program::Step;
use crate::types::DType;

/// A dot product that reads this many bytes of each input in a block takes turns between so many parts of them. Memory
/// was measured to serve four streams of each input a quarter faster than one.
const STREAMED_BYTES: usize = 16 << 10;
const STREAMS: usize = 4;
/// An even kernel asks for lines after about so many terms. Many requests at once would fill the core's queue and stall it.
const SEGMENT_TERMS: usize = 32;

/// The tables that the variants of a block share, and room to make the next ones in.
#[derive(Default)]
pub(super) struct Pools {
    indices: Pool<Index>,
    terms: Pool<[isize; 2]>,
    made: Vec<Index>,
    made_terms: Vec<[isize; 2]>,
}

/// The calls for one variant of a block.
pub(super) struct MacroKernel {
    tables: Tables,
    regions: Vec<Region>,
}

impl MacroKernel {
    /// The bytes that it points to.
    pub fn footprint(&self) -> usize {
        let Tables { batch, rows, columns, terms, tails, signs, .. } = &self.tables;
        let indices = batch.footprint() + rows.footprint() + columns.footprint();
        indices
            + terms.footprint()
            + tails.footprint()
            + size_of_val(&signs[..])
            + self.regions.capacity() * size_of::<Region>()
    }

    /// Whether the micro-kernels ask for the lines of `A`, or of `B`, themselves.
    pub fn leads(&self, tensor: usize) -> bool {
        self.tables.leads.get(tensor).is_some_and(|&lead| lead != 0)
    }

    #[inline]
    pub unsafe fn run(&self, operands: &Operands<'_, '_>) {
        for region in &self.regions {
            // SAFETY: the caller vouches for the operands, and the region was made for these tables.
            unsafe { (region.kernel)(&self.tables, region, operands) }
        }
    }
}

/// Fills `indices` with the offsets of each element of a block, given each axis's strides in bytes. With a `run` and
/// `lanes` above 1 they are those of each vector instead, where the first `run` elements and each next `run` are dense.
fn fill(
    indices: &mut Vec<Index>,
    shape: &BlockShape,
    strides: impl Fn(usize) -> [isize; 3],
    [run, lanes, size]: [usize; 3],
) {
    let (mut covered, mut axes) = (1, shape.iter());
    let [a, b, c] = shape.iter().find(|&&(_, extent)| extent > 1).map_or([0; 3], |&(axis, _)| strides(axis));
    while covered < run {
        covered *= axes.next().map_or(run, |&(_, extent)| extent);
    }
    indices.clear();
    indices.extend((0..run).step_by(lanes).map(|start| {
        let at = start.min(run.saturating_sub(lanes));
        Index { a: a * at as isize, b: b * at as isize, c: c * at as isize, repeated: (start - at) * size }
    }));
    for &(axis, extent) in axes {
        let ([a, b, c], inner) = (strides(axis), indices.len());
        indices.reserve(inner * (extent - 1));
        for at in 0..inner * (extent - 1) {
            let last = indices[at];
            indices.push(Index { a: last.a + a, b: last.b + b, c: last.c + c, ..last });
        }
    }
}

/// Takes turns between [`STREAMS`] parts of `terms`, `line` at a time.
fn interleaved(terms: &[Index], line: usize) -> Vec<Index> {
    let (lines, each) = (terms.chunks(line), terms.len().div_ceil(STREAMS * line));
    (0..each).flat_map(|at| lines.clone().skip(at).step_by(each)).flatten().copied().collect()
}

/// The length of the runs into which `terms` fall, if in each they lie side by side in `A` and at one `pitch` in `B`.
fn even_run(terms: &[Index], size: isize, pitch: isize) -> Option<usize> {
    let follows = |pair: &[Index]| (pair[1].a - pair[0].a, pair[1].b - pair[0].b) == (size, pitch);
    let run = 1 + terms.windows(2).take_while(|pair| follows(pair)).count();
    let is_even = |own: &[Index]| own.len() == run && own.windows(2).all(follows);
    (run >= 2 * UNROLLED && terms.chunks(run).all(is_even)).then_some(run)
}

impl Plan {
    /// The terms between the prefetches of an even kernel. No segment spans two runs.
    fn segment(&self, step: &Step, run: usize, terms: usize) -> usize {
        let prefetches =
            step.accesses().any(|access| is_far(step, access)) && !(self.shares && step.epilogue.is_identity());
        let mut lengths =
            (SEGMENT_TERMS..2 * SEGMENT_TERMS).step_by(UNROLLED).filter(|length| prefetches && 2 * length <= run);
        lengths.find(|&length| run == terms || run.is_multiple_of(length)).unwrap_or(run)
    }

    /// Whether the kernel, and not the packing, conjugates an input.
    pub(super) fn kernel_conjugates(&self, step: &Step, tensor: usize) -> bool {
        let input = &step.inputs[self.inputs[tensor]];
        input.conjugate && input.is_plain() && self.work.is_complex()
    }

    pub(super) fn macro_kernel(&self, step: &Step, shapes: &[BlockShape; 4], pools: &mut Pools) -> MacroKernel {
        let (tensors, size) = (accesses(step, self.inputs), self.work.size());
        let layouts = [A, B, C].map(|tensor| self.packed[tensor].then(|| self.layout(tensor, shapes)));
        let stride = |tensor: usize, axis: usize| match &layouts[tensor] {
            Some(layout) => layout.axes.iter().find(|own| own.0 == axis).map_or(0, |own| own.2 as isize),
            None => tensors[tensor].strides[axis],
        };
        let strides = |axis| [A, B, C].map(|tensor| stride(tensor, axis) * size as isize);
        let vectors = [self.run(step, shapes), self.lanes(), size];
        let units = |bundle: usize| if bundle == lane_bundle(self.along) { vectors } else { [1, 1, size] };
        let mut table = |bundle: usize, height: usize| {
            fill(&mut pools.made, &shapes[bundle], strides, units(bundle));
            if height > 1 {
                lookahead::deal(&mut pools.made, height);
            }
            pools.indices.table(&pools.made)
        };
        let (batch, columns) = (table(BATCH, 1), table(COLUMNS, 1));
        let width = self.widest.min(columns.len());
        let stack = self.set.stacks[self.along as usize][width - 1];
        let tallest = cover(volume(&shapes[ROWS]), stack.iter().copied()).first().map_or(1, |band| band.size);
        let sums = tallest * width * parts(self.work) as usize;
        let streams = [A, B].map(|tensor| microkernel::can_lead(sums, self.set.bytes) && self.streams(step, tensor));
        let deals = streams[A] && self.along == VectorAxis::Terms;
        let rows = table(ROWS, if deals { tallest } else { 1 });
        let terms = &mut pools.made;
        fill(terms, &shapes[TERMS], strides, units(TERMS));
        let is_dot = self.along == VectorAxis::Terms && rows.len() * columns.len() == 1;
        if is_dot && terms.len() * self.set.bytes >= STREAMED_BYTES {
            *terms = interleaved(terms, LINE / self.set.bytes);
        }
        let leads = [(A, &rows, tallest), (B, &columns, width)].map(|(tensor, own, tile)| {
            let turns = |table: &[Index], step: usize| -> Turns {
                table.iter().step_by(step).map(|index| if tensor == A { index.a } else { index.b }).collect()
            };
            if !streams[tensor] {
                return 0;
            }
            let loops = [turns(terms, 1), turns(own, tile), turns(&batch, 1), self.block_turns(step, tensor)];
            lookahead::distance(tile * if self.has_lanes(tensor) { self.set.bytes } else { size }, &loops)
        });
        let mut select = |tail: bool| {
            let chosen = terms.iter().filter(|term| (term.repeated > 0) == tail);
            pools.made_terms.clear();
            pools.made_terms.extend(chosen.map(|term| [term.a, term.b]));
            pools.terms.table(&pools.made_terms)
        };
        let parted_first = if self.along == VectorAxis::Terms { [B, A] } else { [A, B] };
        let conjugated = parted_first.map(|tensor| self.kernel_conjugates(step, tensor));
        let signs = match self.work {
            DType::C64 => microkernel::signs::<f32>(conjugated),
            DType::C128 => microkernel::signs::<f64>(conjugated),
            _ => Vec::new(),
        };

        // Where `B`'s block is too large for the L1 cache, all rows use one micro-panel of it before the next is read.
        let by_strip = terms.len() * columns.len() * self.set.bytes > l1_block_bytes() && batch.len() == 1;
        let pitch = terms.get(1).map_or(0, |term| term.b);
        let is_even = self.along == VectorAxis::Columns && leads == [0; 2];
        let run = is_even.then(|| even_run(terms, size as isize, pitch)).flatten();
        let segment = run.map(|run| self.segment(step, run, terms.len()));
        // The block of `B` that comes next lies behind this one. Each tile asks for its share of it.
        let (mut stream, tiles) = (self.pitches[B], rows.len().div_ceil(tallest) * columns.len().div_ceil(self.widest));
        let stream_step =
            if self.shares { self.pitches[B].div_ceil(tiles * terms.len().div_ceil(UNROLLED)) } else { 0 };
        let (mut regions, mut left) = (Vec::with_capacity(1), 0);
        for across in self.set.column_bands(self.along, self.widest, columns.len()) {
            let (width, count) = if by_strip { (across.size, across.count) } else { (across.size * across.count, 1) };
            for _ in 0..count {
                let mut top = 0;
                for down in cover(rows.len(), across.with.iter().copied()) {
                    let bottom = top + down.size * down.count;
                    let side_by_side = |tile: &[Index]| {
                        tile[..tile.len() - 1].windows(2).all(|pair| pair[1].b - pair[0].b == self.set.bytes as isize)
                    };
                    let is_even =
                        segment.is_some() && columns[left..left + width].chunks(across.size).all(side_by_side);
                    let even = self.set.even.iter().find(|even| is_even && even.0 == [down.size, across.size]);
                    regions.push(Region {
                        kernel: even.map_or(down.with, |even| even.1),
                        stream: if self.shares { stream } else { 0 },
                        cycles: self.tile_cycles(down.size, across.size, terms.len()) as usize
                            / even.and(segment).map_or(1, |length| terms.len().div_ceil(length)),
                        rows: top..bottom,
                        columns: left..left + width,
                    });
                    stream += down.count * (width / across.size) * (terms.len() / UNROLLED) * stream_step;
                    top = bottom;
                }
                left += width;
            }
        }

        let whole = select(false);
        let steps = whole.get(1).copied().filter(|_| whole.len() >= CHAINED_TERMS && self.is_chained());
        let chained = steps.filter(|&[a, b]| (0..).zip(whole.iter()).all(|(at, &term)| term == [at * a, at * b]));
        let tables = Tables {
            chained,
            batch,
            rows,
            columns,
            terms: whole,
            tails: select(true),
            repeated: terms.iter().map(|term| term.repeated).max().unwrap_or(0),
            signs,
            pitch,
            stream_step,
            segment: segment.and_then(NonZeroUsize::new),
            leads,
        };
        MacroKernel { tables, regions }
    }
}
