//! The scatter family. It sums the entries of each target in the order of a [`SortedTable`], so it needs no atomic operation.
//!
//! Where a whole chunk of sorted entries has one key, it is summed first, and so on for chunks of chunks. A thread then
//! adds a few terms from each level for one vector of the output, however skewed the keys are.
//!
//! Extents and strides are launch parameters, so a kernel depends on the step's expressions, axes and vectors alone.

use std::ops::Range;

use super::kernel::{Builder, Expr, Memory, Numbering, Point, Unroll, Value, Variable, read, write};
use super::rows::WIDE_ELEMENTS;
use super::timing::SECTOR;
use super::{Candidate, Launch, Limits};
use crate::program::{ALIGNMENT, Access, Place, SortedTable, Step};
use crate::types::Reducer;

const THREADS: usize = 256;
/// The base 2 logarithm of the entries in a chunk, and of the chunks in one of the next level.
const CHUNK_BITS: usize = 6;
const CHUNK: usize = 1 << CHUNK_BITS;

/// The most launches among which the entries are divided.
const MOST_ROUNDS: usize = 8;
/// The bytes of inputs that the cache holds during one. On an H100, 80 MB took 190 µs in three rounds and 258 µs in one.
const ROUND_BYTES: f64 = 27e6;

/// The terms whose loads a thread starts together.
const IN_FLIGHT: usize = 4;

struct Scatter<'a> {
    step: &'a Step,
    table: SortedTable,
    /// The elements that a thread has along the last kept axis.
    vector: usize,
    /// The launches that each add a range of the entries to the output.
    rounds: usize,
    wide: bool,
}

/// The widest vector along the last kept axis that the tensor with this place in [`Step::accesses`] can move.
fn widest(step: &Step, tensor: usize, access: &Access) -> usize {
    let Some(last) = step.kept.checked_sub(1).filter(|&last| access.aligned && access.strides[last] == 1) else {
        return 1;
    };
    let others = access.strides.iter().enumerate().filter(|&(axis, _)| axis != last).map(|(_, &stride)| stride);
    let strides = others.chain(step.lookups_of(tensor).map(|lookup| lookup.stride));
    let most = (ALIGNMENT / access.dtype.size()).min(8) | step.extents[last];
    1 << strides.fold(most, |bits, stride| bits | stride.unsigned_abs()).trailing_zeros()
}

/// The number of rounds that moves the fewest bytes beside the inputs' own, and those bytes.
///
/// In sorted order, the entries come from anywhere in the inputs. Where their rows are short, each costs a pair of sectors
/// unless the cache holds them all. A round takes a range of entries that it does hold, but passes through the whole table
/// and output. The entries of a target rise, so rounds change no sum.
fn rounds(step: &Step, table: &SortedTable) -> (usize, f64) {
    let is_short = |&input: &usize| {
        let (access, is_table) =
            (&step.inputs[input].access, step.lookups_of(step.inputs.len()).any(|it| it.positions == input));
        !is_table
            && (table.entries..table.entries.saturating_mul(SECTOR / access.dtype.size()))
                .contains(&step.elements(access))
    };
    let short = (0..step.inputs.len()).filter(is_short).map(|input| &step.inputs[input].access);
    let bytes: f64 = short.clone().map(|access| step.elements(access) as f64 * access.dtype.size() as f64).sum();
    let missed = short.count() as f64 * table.entries as f64 * (2 * SECTOR) as f64;
    let output = table.keys as f64 * step.outputs() as f64 * step.compute.size() as f64;
    let each = (table.entries + table.keys) as f64 * table.dtype().size() as f64 + 2.0 * output;
    let moved = |rounds: usize| {
        (rounds - 1) as f64 * each + missed * (1.0 - rounds as f64 * ROUND_BYTES / bytes.max(1.0)).max(0.0)
    };
    // Long runs of one key are summed in chunks, which only the last round adds.
    let most = if table.entries / CHUNK < table.keys { MOST_ROUNDS } else { 1 };
    let best = (1..=most).min_by(|&x, &y| moved(x).total_cmp(&moved(y))).unwrap_or(1);
    (best, output + moved(best))
}

/// `None` if the step needs more buffers, wider indices or more blocks than the device has.
pub(super) fn candidate<'a>(step: &'a Step, limits: &Limits) -> Option<Candidate<'a>> {
    let (table, width) = (step.sorted_table(), step.outputs());
    let threads = table.keys.saturating_add(table.entries / CHUNK).saturating_mul(width).saturating_add(THREADS);
    let wide = threads.max(table.len()) >= WIDE_ELEMENTS || Builder::needs_wide(step);
    if (wide && !limits.wide_indices)
        || threads / THREADS >= i32::MAX as usize
        || step.inputs.len() + 2 > limits.buffers
    {
        return None;
    }
    let vector = step.accesses().enumerate().map(|(tensor, access)| widest(step, tensor, access)).max().unwrap_or(1);
    let (rounds, moved) = rounds(step, &table);
    let scatter = Scatter { step, table, vector, rounds, wide };
    let sums = scatter.chunks().sum::<usize>() * width * step.compute.size();
    let launches = rounds.max(scatter.chunks().count() + 1) as f64;
    Some(Candidate {
        family: "scatter",
        seconds: launches * limits.launch_seconds + (step.bytes() + moved) / limits.bandwidth,
        workspace: [sums.max(1), 0],
        build: Box::new(move || scatter.launches()),
    })
}

impl Scatter<'_> {
    /// The number of whole chunks at each level that has any.
    fn chunks(&self) -> impl Iterator<Item = usize> + use<> {
        let counts = std::iter::successors(Some(self.table.entries / CHUNK), |count| Some(count / CHUNK));
        counts.take_while(|&count| count > 0)
    }

    /// A launch with a thread for each vector of a level's chunks, and then for each of a round's targets.
    fn launch(&self, level: Option<Level>, round: Option<usize>) -> Launch {
        let b = Builder::new(if round.is_some() { "scatter" } else { "scatter_chunks" }, THREADS, self.wide);
        let vectors = self.step.outputs() / self.vector;
        let mut blocks = 0;
        let mut rows = |count: usize, body: &dyn for<'b> Fn(&Thread<'_, 'b>, Expr<'b>)| {
            let (first, own) = (b.param(blocks), (count * vectors).div_ceil(THREADS));
            let number = (b.block() - first) * THREADS + b.thread();
            b.when(first.le(b.block()) & number.lt(b.param(count * vectors)), || {
                let (row, column) =
                    if self.step.kept == 0 { (number, b.index(0)) } else { number.div_rem_param(vectors) };
                body(&Thread::new(&b, self, column * self.vector), row);
            });
            blocks += own;
        };
        level.into_iter().for_each(|level| rows(level.count, &|own, chunk| own.sum_chunk(chunk, level)));
        round.into_iter().for_each(|round| rows(self.table.keys, &|own, key| own.sum_target(key, round)));
        b.finish(blocks)
    }

    /// Only the last round needs the chunks, so each of the others shares its launch with a level.
    fn launches(&self) -> Vec<Launch> {
        let (mut launches, mut below, mut start, mut early) = (Vec::new(), None, 0, 0..self.rounds - 1);
        for (number, count) in (1..).zip(self.chunks()) {
            launches.push(self.launch(Some(Level { number, count, start, below }), early.next()));
            (below, start) = (Some(start), start + count);
        }
        launches.extend(early.chain([self.rounds - 1]).map(|round| self.launch(None, Some(round))));
        launches
    }
}

/// The chunks of one size.
#[derive(Clone, Copy)]
struct Level {
    /// From 1, whose chunks hold entries.
    number: usize,
    count: usize,
    /// The number of its first chunk among those of all levels, and that of the level below.
    start: usize,
    below: Option<usize>,
}

/// A thread, which sums one vector of columns.
struct Thread<'a, 'b> {
    b: &'b Builder,
    scatter: &'a Scatter<'a>,
    table: Memory<'b>,
    /// The first column, as a number and as an offset in each tensor.
    column: Expr<'b>,
    origins: Vec<Expr<'b>>,
    /// The elements between neighbouring columns in each tensor.
    steps: Vec<Expr<'b>>,
    entries: Numbering<'b>,
    /// The extent and the stride of each lookup.
    lookups: Vec<[Expr<'b>; 2]>,
    totals: Vec<Variable<'b>>,
}

impl<'a, 'b> Thread<'a, 'b> {
    fn new(b: &'b Builder, scatter: &'a Scatter<'a>, column: Expr<'b>) -> Self {
        let step = scatter.step;
        let table =
            step.lookups_of(step.inputs.len()).last().map_or(&step.output, |it| &step.inputs[it.positions].access);
        let mut reduced: Vec<usize> = (step.kept..step.extents.len()).collect();
        reduced.sort_by_key(|&axis| -table.strides[axis]);
        let across = |access: &Access| step.kept.checked_sub(1).map_or(0, |last| access.strides[last]);
        Thread {
            b,
            scatter,
            table: b.tensor(table),
            column,
            origins: Numbering::new(b, step, &(0..step.kept).collect::<Vec<_>>()).offsets(column),
            steps: step
                .accesses()
                .map(across)
                .map(|it| if matches!(it, 0 | 1) { b.index(it) } else { b.param(it) })
                .collect(),
            entries: Numbering::new(b, step, &reduced),
            lookups: step.lookups.iter().map(|lookup| [b.param(lookup.extent), b.param(lookup.stride)]).collect(),
            totals: (0..scatter.vector).map(|_| b.variable(b.value(step.compute, 0))).collect(),
        }
    }

    /// The thread's columns of an input, after its prologue.
    fn load(&self, point: Point<'_, 'b>, at: usize) -> Vec<Value<'b>> {
        let (b, step, vector) = (self.b, point.step, self.scatter.vector);
        let input = &step.inputs[at];
        if !step.term_reads(at) {
            return vec![b.value(step.compute, 0); vector];
        }
        let ((exists, offset), width) = (b.locate(point, at), widest(step, at, &input.access));
        let columns = (0..if self.steps[at].constant() == Some(0) { 1 } else { vector }).step_by(width);
        let load = |column: usize| b.tensor(&input.access).load_if(exists, offset + self.steps[at] * column, width);
        let values: Vec<_> = columns.flat_map(load).map(|element| b.prologue(input, step.compute, element)).collect();
        values.into_iter().cycle().take(vector).collect()
    }

    /// Adds the terms of `count` entries, as far as they lie in any `range`. `slot` gives the sorted slot of each.
    fn add_terms(&self, count: Expr<'b>, slot: impl Fn(Expr<'b>) -> Expr<'b>, range: Option<[Expr<'b>; 2]>) {
        let (b, step) = (self.b, self.scatter.step);
        b.stride(0, count, IN_FLIGHT, Unroll::By(1), |first| {
            let exists = |turn: usize| if turn == 0 { b.boolean(true) } else { (first + turn).lt(count) };
            let entry = |turn: usize| (exists(turn), self.table.get_index_if(exists(turn), slot(first + turn)));
            let term = |(exists, entry): (Expr<'b>, Expr<'b>)| {
                let exists = range.map_or(exists, |[start, end]| exists & start.le(entry) & entry.lt(end));
                let offsets = self.entries.offsets(entry);
                let (offset, axis) = (&|at: usize| self.origins[at] + offsets[at], &|at: usize| self.lookups[at]);
                let inputs = (0..step.inputs.len()).map(|at| self.load(Point { step, exists, offset, axis }, at));
                (exists, inputs.collect::<Vec<_>>())
            };
            let entries: Vec<_> = (0..IN_FLIGHT).map(entry).collect();
            let terms: Vec<_> = entries.into_iter().map(term).collect();
            for (column, total) in self.totals.iter().enumerate() {
                total.set(terms.iter().fold(total.get(), |sum, (exists, inputs)| {
                    let values: Vec<Value<'b>> = inputs.iter().map(|columns| columns[column]).collect();
                    b.accumulate(step, sum, &values).or_else(*exists, sum)
                }));
            }
        });
    }

    /// The sums of the chunks, level after level, each with an element for every column; and the thread's in one chunk.
    fn sums(&self, chunk: Expr<'b>) -> (Memory<'b>, Expr<'b>) {
        let (b, step) = (self.b, self.scatter.step);
        (b.buffer(Place::Workspace(0), step.compute), chunk * b.param(step.outputs()) + self.column)
    }

    /// Adds the sums of `count` chunks.
    fn add_chunks(&self, count: Expr<'b>, chunk: impl Fn(Expr<'b>) -> Expr<'b>) {
        self.b.repeat(count, Unroll::By(4), |at| {
            let (memory, at) = self.sums(chunk(at));
            for (total, sum) in self.totals.iter().zip(memory.load(at, self.totals.len())) {
                total.set(total.get().merge(Reducer::Sum, sum));
            }
        });
    }

    /// Sums a chunk, if all its entries have one key.
    fn sum_chunk(&self, chunk: Expr<'b>, Level { number, start, below, .. }: Level) {
        let (b, bits) = (self.b, self.b.param(number * CHUNK_BITS));
        let key = |slot: Expr<'b>| self.table.get_index(b.param(self.scatter.table.sorted_keys()) + slot);
        b.when(key(chunk << bits).equals(key(((chunk + 1) << bits) - 1)), || {
            match below {
                None => self.add_terms(b.index(CHUNK), |at| chunk * CHUNK + at, None),
                Some(below) => self.add_chunks(b.index(CHUNK), |at| b.param(below) + chunk * CHUNK + at),
            }
            let (memory, at) = self.sums(b.param(start) + chunk);
            memory.store(at, &read(&self.totals));
        });
    }

    /// Adds one round's entries of a key to what the round before has stored. The last adds the whole chunks too.
    fn sum_target(&self, key: Expr<'b>, round: usize) {
        let (b, &Scatter { step, table, rounds, .. }) = (self.b, self.scatter);
        let output = step.inputs.len();
        let (mut place, mut rest) = (self.origins[output], key);
        let targets: Vec<_> = step.lookups.iter().zip(&self.lookups).filter(|it| it.0.tensor == output).collect();
        for (at, (lookup, [_, stride])) in targets.into_iter().enumerate().rev() {
            let position;
            (rest, position) = if at == 0 { (rest, rest) } else { rest.div_rem_param(lookup.extent) };
            place += position * *stride;
        }
        let width = widest(step, output, &step.output);
        let vector = |at: usize| place + self.steps[output] * (at * width);
        for (at, totals) in self.totals.chunks(width).enumerate().filter(|_| rounds > 1) {
            let stored = b.tensor(&step.output).load_if(b.index(0).lt(b.param(round)), vector(at), width);
            write(totals, stored);
        }

        let starts = b.param(table.starts()) + key;
        let (count, slot, whole) = ends(self.table.get_index(starts)..self.table.get_index(starts + 1));
        let range = (rounds > 1).then(|| [round, round + 1].map(|at| b.param(at * table.entries.div_ceil(rounds))));
        self.add_terms(count, slot, range);
        b.when(whole.start.lt(whole.end) & b.param(rounds - 1).equals(b.param(round)), || {
            let [first, end, start, count] =
                [whole.start, whole.end, b.index(0), b.param(table.entries / CHUNK)].map(|it| b.var(it));
            b.repeat(b.param(self.scatter.chunks().count()), Unroll::By(1), |_| {
                let (level, chunks, (loose, chunk, whole)) = (start.get(), count.get(), ends(first.get()..end.get()));
                self.add_chunks(loose, |at| level + chunk(at));
                for (var, next) in
                    [(first, whole.start), (end, whole.end), (start, level + chunks), (count, chunks >> CHUNK_BITS)]
                {
                    var.set(next);
                }
            });
        });

        for (at, values) in read(&self.totals).chunks(width).enumerate() {
            b.tensor(&step.output).store(vector(at), values);
        }
    }
}

/// How many of `range` lie outside its whole chunks, a function that gives each of those, and the whole chunks.
fn ends<'b>(range: Range<Expr<'b>>) -> (Expr<'b>, impl Fn(Expr<'b>) -> Expr<'b>, Range<Expr<'b>>) {
    let first = (((range.start + (CHUNK - 1)) >> CHUNK_BITS) << CHUNK_BITS).min(range.end);
    let last = ((range.end >> CHUNK_BITS) << CHUNK_BITS).max(first);
    let head = first - range.start;
    let loose = move |at: Expr<'b>| at.lt(head).select(range.start, last - head) + at;
    (head + (range.end - last), loose, first >> CHUNK_BITS..last >> CHUNK_BITS)
}
