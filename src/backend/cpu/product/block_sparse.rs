//! Tables of matrix products, on the micro-kernels of dense ones.
//!
//! A task is some rows and columns of one problem. It walks the terms in *chunks*: a part of a long segment, or several
//! short ones. The second factor of a chunk is packed. The first is read where it lies if its terms are adjacent.

use std::marker::PhantomData;
use std::ops::Range;

use smallvec::SmallVec;

use super::catalogue::{self, KernelSet, cover};
use super::microkernel::{self, Index, Operands, Region, Tables, UNROLLED, VectorAxis};
use crate::backend::cpu::block_sparse::Origins;
use crate::backend::cpu::cache::LINE;
use crate::backend::cpu::isa::{Isa, Routine};
use crate::backend::cpu::kernel::share;
use crate::backend::cpu::prefetch::Prefetcher;
use crate::program::block_sparse::{Problem, ProblemTable, Segment};
use crate::types::DType;

/// The most bytes of a chunk's terms in one row, and the most bytes of its packed second factor, which stays in the L2
/// cache. A chunk has at most [`MOST_TERMS`].
const CHUNK_BYTES: usize = 3072;
const PANEL_BYTES: usize = 384 << 10;
const MOST_TERMS: usize = 384;

/// A segment with fewer terms shares a chunk with its neighbours. Copying its first factor costs less than one more pass
/// over the output would.
const LEAST_TERMS: usize = 64;

/// The rows that one call of a micro-kernel covers. It is a multiple of the height of every tile.
const ROWS: usize = 48;

/// Each thread gets about so many tasks. One with fewer rows than this would not repay packing the second factor.
const TASKS_A_THREAD: f64 = 8.0;
const LEAST_TASK_ROWS: usize = 192;

struct Task {
    problem: usize,
    batch: Range<usize>,
    rows: Range<usize>,
    columns: Range<usize>,
}

/// The sizes that follow from the dtype and the table.
#[derive(Clone, Copy)]
struct Shape {
    set: &'static KernelSet,
    /// The bytes of an element, and the elements of a vector.
    size: usize,
    lanes: usize,
    /// The vectors of the widest tile.
    widest: usize,
    /// The most terms of a chunk, and the most rows of a call.
    terms: usize,
    rows: usize,
    /// The bytes for the packed second factor.
    panel: usize,
}

impl Shape {
    fn new(isa: Isa, dtype: DType, table: &ProblemTable) -> Shape {
        let (set, size) = (catalogue::sets(isa, dtype)[0], dtype.size());
        let most = |of: &dyn Fn(&Problem) -> usize| table.problems.iter().map(of).max().unwrap_or(1);
        let mut shape = Shape {
            set,
            size,
            lanes: set.bytes / size,
            widest: set.stacks[VectorAxis::Columns as usize].len(),
            terms: most(&|problem| table.terms(problem)).clamp(1, MOST_TERMS.min(CHUNK_BYTES / size)),
            rows: most(&|problem| problem.extents[1]).min(ROWS),
            panel: 0,
        };
        // Evening out the last tiles can take one more.
        shape.panel = most(&|problem| {
            let terms = table.terms(problem);
            let tiles = problem.extents[0].min(shape.columns(terms)).div_ceil(shape.widest * shape.lanes);
            (tiles + 1) * shape.pitch() * terms.min(shape.terms)
        })
        .next_multiple_of(LINE);
        shape
    }

    /// The bytes from one term of a packed tile to the next.
    fn pitch(&self) -> usize {
        self.widest * self.set.bytes
    }

    /// The most columns of a task whose sums have so many terms.
    fn columns(&self, terms: usize) -> usize {
        (PANEL_BYTES / (terms.clamp(LEAST_TERMS, self.terms.max(LEAST_TERMS)) * self.pitch())).max(1)
            * self.widest
            * self.lanes
    }

    /// The bytes at which the packed first factor and the sums of a narrow product start, and the bytes in all.
    fn scratch(&self) -> [usize; 3] {
        let sums = self.panel + (self.rows * self.terms * self.size).next_multiple_of(LINE);
        [self.panel, sums, sums + (self.rows * self.set.bytes).next_multiple_of(LINE)]
    }
}

/// Copies `extents[0]` lines of `extents[1]` elements. The strides of either side count elements.
type Move = unsafe fn((*mut u8, [usize; 2]), (*const u8, [usize; 2]), [usize; 2], ());

/// A [`Move`] of elements that are as large as `T`.
struct Mover<T>(PhantomData<T>);

impl<T: Copy> Routine<(*mut u8, [usize; 2]), (*const u8, [usize; 2]), [usize; 2], ()> for Mover<T> {
    #[inline(always)]
    unsafe fn run(to: (*mut u8, [usize; 2]), from: (*const u8, [usize; 2]), [lines, length]: [usize; 2], (): ()) {
        const RUN: usize = 8;
        let (target, source) = (to.0.cast::<T>(), from.0.cast::<T>());
        // SAFETY: the caller vouches for both sides.
        unsafe {
            if to.1[1] == 1 && from.1[1] == 1 && length >= RUN {
                for line in 0..lines {
                    let (target, source) = (target.add(line * to.1[0]), source.add(line * from.1[0]));
                    for at in (0..length.div_ceil(RUN)).map(|run| (run * RUN).min(length - RUN)) {
                        *target.add(at).cast::<[T; RUN]>() = *source.add(at).cast::<[T; RUN]>();
                    }
                }
                return;
            }
            // A few columns at a time, so that a transposed source is read along its lines.
            for first in (0..length).step_by(RUN) {
                for line in 0..lines {
                    for at in first..length.min(first + RUN) {
                        *target.add(line * to.1[0] + at * to.1[1]) = *source.add(line * from.1[0] + at * from.1[1]);
                    }
                }
            }
        }
    }
}

pub(in crate::backend::cpu) struct Products {
    shape: Shape,
    tasks: Vec<Task>,
    signs: Vec<u64>,
    mover: Move,
}

type Chunk = SmallVec<[Segment; 8]>;

/// Calls `visit` with each chunk of at most `most` terms, in order.
fn for_each_chunk(segments: &[Segment], most: usize, mut visit: impl FnMut(&[Segment])) {
    let (mut chunk, mut terms) = (Chunk::new(), 0);
    for segment in segments {
        if segment.terms >= LEAST_TERMS {
            let parts = segment.terms.div_ceil(most);
            (0..parts)
                .map(|part| share(segment.terms, part, parts))
                .for_each(|own| visit(&[segment.part(own.start, own.len())]));
            continue;
        }
        if terms + segment.terms > most {
            visit(&chunk);
            (chunk, terms) = (Chunk::new(), 0);
        }
        chunk.push(*segment);
        terms += segment.terms;
    }
    if terms > 0 {
        visit(&chunk);
    }
}

impl Products {
    /// The bytes that one thread needs.
    pub fn scratch(isa: Isa, dtype: DType, table: &ProblemTable) -> usize {
        Shape::new(isa, dtype, table).scratch()[2]
    }

    pub fn new(isa: Isa, dtype: DType, table: &ProblemTable, workers: usize) -> Products {
        let (shape, mut tasks) = (Shape::new(isa, dtype, table), Vec::new());
        let (budget, unit) = (table.work() / (TASKS_A_THREAD * workers as f64), shape.widest * shape.lanes);
        for (number, problem) in table.problems.iter().enumerate() {
            let ([columns, rows, batch, _], terms) = (problem.extents, table.terms(problem));
            let wanted =
                if workers > 1 { (problem.outputs() as f64 * terms as f64 / budget).ceil() as usize } else { 1 };
            let (batches, across) = (wanted.clamp(1, batch), columns.div_ceil(shape.columns(terms)));
            let down = wanted.div_ceil(batches * across).clamp(1, rows.div_ceil(LEAST_TASK_ROWS));
            let across = wanted.div_ceil(batches * down).min(columns.div_ceil(2 * unit)).max(across);
            let cut = |length: usize, unit: usize, part: usize, parts: usize| {
                let units = share(length.div_ceil(unit), part, parts);
                units.start * unit..length.min(units.end * unit)
            };
            tasks.extend((0..batches * down * across).map(|at| Task {
                problem: number,
                batch: share(batch, at / (down * across), batches),
                rows: cut(rows, ROWS / 4, at / across % down, down),
                columns: cut(columns, shape.lanes, at % across, across),
            }));
        }
        // The largest problems come first, so that threads finish together.
        tasks.sort_by_key(|task| std::cmp::Reverse(table.problems[task.problem].outputs()));
        let (signs, mover) = match dtype {
            DType::F32 => (Vec::new(), isa.compiled::<Mover<u32>, _, _, _, _>()),
            DType::F64 => (Vec::new(), isa.compiled::<Mover<[u32; 2]>, _, _, _, _>()),
            DType::C64 => (microkernel::signs::<f32>([false; 2]), isa.compiled::<Mover<[u32; 2]>, _, _, _, _>()),
            _ => (microkernel::signs::<f64>([false; 2]), isa.compiled::<Mover<[u64; 2]>, _, _, _, _>()),
        };
        Products { shape, tasks, signs, mover }
    }

    pub fn footprint(&self) -> usize {
        size_of_val(&self.tasks[..])
    }

    /// Runs `tasks` until one does not exist.
    ///
    /// # Safety
    /// `table` is the one that the tasks were made for, `origins` hold what it addresses, and no other thread has the
    /// same task or seat. `workspace` starts on a cache line, and has [`Products::scratch`] written bytes for each seat.
    pub unsafe fn run(
        &self,
        table: &ProblemTable,
        origins: &Origins,
        (workspace, seat): (*mut u8, usize),
        tasks: impl Iterator<Item = usize>,
    ) {
        let mut tables = Tables { signs: self.signs.clone(), pitch: self.shape.pitch() as isize, ..Tables::default() };
        tables.batch.refill([Index::default()].into_iter());
        let scratch = workspace.wrapping_add(seat * self.shape.scratch()[2]);
        let mut worker = Worker { products: self, origins, scratch, tables };
        for task in tasks.map_while(|task| self.tasks.get(task)) {
            let problem = &table.problems[task.problem];
            for entry in task.batch.clone() {
                let mut accumulates = false;
                for_each_chunk(table.segments_of(problem), self.shape.terms, |chunk| {
                    // SAFETY: as the caller vouches.
                    unsafe { worker.multiply(problem, (task, entry), chunk, accumulates) };
                    accumulates = true;
                });
            }
        }
    }
}

struct Worker<'a> {
    products: &'a Products,
    origins: &'a Origins,
    scratch: *mut u8,
    tables: Tables,
}

impl Worker<'_> {
    /// Where a segment's factor has row or column `at` of this entry of the batch.
    fn factor(&self, segment: &Segment, factor: usize, at: usize, entry: usize) -> *const u8 {
        let walk = &segment.factors[factor];
        let offset = walk.offset + at * walk.strides[1 - factor] + entry * walk.strides[2];
        self.origins.factors[factor].wrapping_add(offset * self.products.shape.size)
    }

    /// Packs the task's columns of a chunk's second factor, tile after tile, and fills the table of columns. The last
    /// vector ends where the columns do, and so may repeat some.
    unsafe fn pack_columns(
        &mut self,
        (task, entry): (&Task, usize),
        chunk: &[Segment],
        tiles: impl Iterator<Item = usize>,
    ) {
        let (shape @ Shape { size, lanes, .. }, count) = (self.products.shape, task.columns.len());
        let (terms, mut columns) = (chunk.iter().map(|own| own.terms).sum::<usize>(), SmallVec::<[Index; 64]>::new());
        for (tile, vectors) in tiles.enumerate() {
            let (base, first) = (tile * terms * shape.pitch(), columns.len() * lanes);
            columns.extend((0..vectors).map(|vector| {
                let start = first + vector * lanes;
                let at = start.min(count.saturating_sub(lanes));
                let b = (base + vector * shape.set.bytes) as isize;
                Index { a: 0, b, c: (at * size) as isize, repeated: (start - at) * size }
            }));
            let whole = (count - first).min(vectors * lanes) / lanes * lanes;
            let last = (whole < vectors * lanes).then(|| (whole, count.saturating_sub(lanes), count.min(lanes)));
            for (slot, column, length) in [(0, first, whole)].into_iter().chain(last) {
                let mut to = self.scratch.wrapping_add(base + slot * size);
                for segment in chunk {
                    let (from, walk) =
                        (self.factor(segment, 1, task.columns.start + column, entry), &segment.factors[1]);
                    let (target, source) = ((to, [shape.pitch() / size, 1]), (from, [walk.step, walk.strides[0]]));
                    // SAFETY: the columns are the task's, and the panel has room for its tiles.
                    unsafe { (self.products.mover)(target, source, [segment.terms, length], ()) };
                    to = to.wrapping_add(segment.terms * shape.pitch());
                }
            }
        }
        self.tables.columns.refill(columns.into_iter());
    }

    /// Where some rows of a chunk's first factor lie with their terms adjacent, and the elements from one to the next.
    unsafe fn pack_rows(
        &self,
        rows: Range<usize>,
        entry: usize,
        chunk: &[Segment],
        terms: usize,
    ) -> (*const u8, usize) {
        if let [segment] = chunk
            && (segment.factors[0].step == 1 || terms == 1)
        {
            return (self.factor(segment, 0, rows.start, entry), segment.factors[0].strides[1]);
        }
        let packed = self.scratch.wrapping_add(self.products.shape.scratch()[0]);
        let mut to = packed;
        for segment in chunk {
            let (from, walk) = (self.factor(segment, 0, rows.start, entry), &segment.factors[0]);
            // SAFETY: the rows are the task's, and the scratch has room for a chunk of them.
            unsafe {
                (self.products.mover)(
                    (to, [terms, 1]),
                    (from, [walk.strides[1], walk.step]),
                    [rows.len(), segment.terms],
                    (),
                )
            };
            to = to.wrapping_add(segment.terms * self.products.shape.size);
        }
        (packed, terms)
    }

    /// Writes or adds one chunk's products to a task's outputs.
    unsafe fn multiply(
        &mut self,
        problem: &Problem,
        (task, entry): (&Task, usize),
        chunk: &[Segment],
        accumulates: bool,
    ) {
        let (shape @ Shape { set, size, lanes, .. }, count) = (self.products.shape, task.columns.len());
        let terms: usize = chunk.iter().map(|segment| segment.terms).sum();
        let bands = set.column_bands(VectorAxis::Columns, shape.widest, count.div_ceil(lanes));
        let tiles = || bands.iter().flat_map(|band| std::iter::repeat_n(band.size, band.count));
        let (prefetcher, mover) = (Prefetcher::default(), self.products.mover);
        self.tables
            .terms
            .refill((0..terms).map(|term| [term * size, term * shape.pitch()].map(|bytes| bytes as isize)));
        // SAFETY: the caller vouches for the operands, and the tables address only the task's part of them, or scratch.
        unsafe {
            self.pack_columns((task, entry), chunk, tiles());
            for first in task.rows.clone().step_by(shape.rows) {
                let rows = shape.rows.min(task.rows.end - first);
                let (a, along) = self.pack_rows(first..first + rows, entry, chunk, terms);
                let offset =
                    problem.offset + task.columns.start + first * problem.strides[1] + entry * problem.strides[2];
                let output = (self.origins.output.add(offset * size), [problem.strides[1], 1]);
                // Rows that are shorter than a vector are summed in scratch memory.
                let is_narrow = count < lanes;
                let sums = if is_narrow { (self.scratch.add(shape.scratch()[1]), [lanes, 1]) } else { output };
                if is_narrow && accumulates {
                    mover(sums, (output.0, output.1), [rows, count], ());
                }
                let index = |row: usize| Index {
                    a: (row * along * size) as isize,
                    c: (row * sums.1[0] * size) as isize,
                    ..Index::default()
                };
                self.tables.rows.refill((0..rows).map(index));
                let (operands, mut left) =
                    (Operands { a, b: self.scratch, c: sums.0, accumulates, prefetcher: &prefetcher }, 0);
                for across in &bands {
                    let (right, mut top) = (left + across.size * across.count, 0);
                    for down in cover(rows, across.with.iter().copied()) {
                        let bottom = top + down.size * down.count;
                        let even = set.even.iter().find(|even| even.0 == [down.size, across.size]);
                        // While a row of tiles is multiplied, an even kernel asks for the next rows of the first factor.
                        let ahead = down.size * along * size;
                        self.tables.stream_step =
                            ahead.div_ceil(across.count * terms.div_ceil(UNROLLED)).clamp(1, LINE);
                        let stream = (a.addr() + top * along * size + ahead).wrapping_sub(self.scratch.addr());
                        let kernel = even.map_or(down.with, |even| even.1);
                        kernel(
                            &self.tables,
                            &Region { kernel, cycles: 0, stream, rows: top..bottom, columns: left..right },
                            &operands,
                        );
                        top = bottom;
                    }
                    left = right;
                }
                if is_narrow {
                    mover(output, (sums.0, sums.1), [rows, count], ());
                }
            }
        }
    }
}
