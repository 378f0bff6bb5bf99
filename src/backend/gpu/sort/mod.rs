//! The sort family, which writes the [`SortedTable`] of some positions by a stable radix sort from the lowest digit up.
//!
//! Each digit takes three launches: every block counts the digits of its entries, those counts are summed along the blocks,
//! and every block sorts its entries in workgroup memory and moves them. No step depends on how skewed the keys are. The
//! first count also finds out whether the keys are in order already, as those of a sparse matrix mostly are, and the
//! other launches then do next to nothing.
//!
//! Extents and strides are launch parameters, so a kernel depends on the positions' dtypes and number of axes alone.

mod radix;
mod scan;
mod tiles;

use super::kernel::{Builder, Expr, Memory, Numbering, Point, Unroll, Var};
use super::timing::LATENCY;
use super::{Candidate, Launch, Limits, second_region};
use crate::program::{Place, SortedTable, Step};
use crate::types::DType;

const THREADS: usize = 256;
/// A digit has at most so many bits, so that a block has a thread for each of its values.
const DIGIT_BITS: usize = 8;
/// The entries for each thread, with the workgroup memory that they need. Each number is odd, which spreads neighbouring
/// threads over the banks, and fits four bits. On an H100, 11 were a few percent faster than 7, 9 or 15.
const ITEMS: [(usize, usize); 3] = [(11, 72 << 10), (5, 32 << 10), (1, 0)];
/// The keys whose first slots one thread looks for.
const SEARCHES: usize = 4;
/// The bytes that a digit's launches move for each entry, and how much longer than a copy they take for them.
const BYTES_EACH: f64 = 20.0;
const SLOWDOWN: f64 = 1.5;

struct Sort<'a> {
    step: &'a Step,
    limits: &'a Limits,
    table: SortedTable,
    items: usize,
    /// The passes take turns between a list in the first region and the table. The second region has the counts.
    workspace: [usize; 2],
    wide: bool,
}

/// The keys of some entries, and the entries themselves.
#[derive(Clone, Copy)]
struct List<'b> {
    memory: Memory<'b>,
    /// Where the keys start. The entries start at 0.
    keys: Expr<'b>,
}

/// `None` if the step needs more buffers or wider indices than the device has.
pub(super) fn candidate<'a>(step: &'a Step, limits: &'a Limits) -> Option<Candidate<'a>> {
    let table = step.sorted_table();
    let wide = table.dtype() == DType::I64 || Builder::needs_wide(step);
    if (wide && !limits.wide_indices) || step.inputs.len() + 2 > limits.buffers || table.len() / THREADS >= 1 << 31 {
        return None;
    }
    let items = ITEMS.into_iter().find(|&(_, bytes)| bytes <= limits.workgroup_memory)?.0;
    let mut sort = Sort { step, limits, table, items, workspace: [0; 2], wide };
    let list = if sort.passes() > 1 { table.starts() } else { 1 };
    sort.workspace = [list, (THREADS + 1) * (sort.blocks() + 1)].map(|count| count * table.dtype().size());
    let passes = sort.passes() as f64;
    let moving = SLOWDOWN * passes * BYTES_EACH * table.entries as f64 / limits.bandwidth;
    let seconds = (3.0 * passes + 1.0) * (limits.launch_seconds + LATENCY) + moving;
    Some(Candidate { family: "sort", seconds, workspace: sort.workspace, build: Box::new(move || sort.launches()) })
}

impl Sort<'_> {
    /// The bits of the greatest key, which is that of an entry out of range.
    fn bits(&self) -> usize {
        self.table.keys.max(1).ilog2() as usize + 1
    }

    fn passes(&self) -> usize {
        self.bits().div_ceil(DIGIT_BITS)
    }

    fn digit_bits(&self) -> usize {
        self.bits().div_ceil(self.passes())
    }

    fn blocks(&self) -> usize {
        self.table.entries.div_ceil(self.items * THREADS)
    }

    fn launch(&self, name: &'static str, blocks: usize, body: impl FnOnce(&Builder)) -> Launch {
        let b = Builder::new(name, THREADS, self.wide);
        body(&b);
        b.finish(blocks)
    }

    fn launches(&self) -> Vec<Launch> {
        let mut launches = Vec::new();
        for pass in 0..self.passes() {
            launches.push(self.launch("sort_count", self.blocks(), |b| self.count_digits(b, pass)));
            launches.push(self.launch("sort_scan", THREADS + usize::from(pass == 0), |b| self.sum_counts(b)));
            launches.push(self.launch("sort_move", self.blocks(), |b| self.move_entries(b, pass)));
        }
        launches.push(
            self.launch("sort_starts", (self.table.keys + 2).div_ceil(SEARCHES * THREADS), |b| self.find_starts(b)),
        );
        launches.extend((self.table.tile > 0).then(|| self.launch("sort_tiles", self.table.tiles(), |b| self.deal(b))));
        launches
    }

    /// The list that a pass writes. That of the last is the table's.
    fn list<'b>(&self, b: &'b Builder, pass: usize) -> List<'b> {
        let place = if (self.passes() - pass) % 2 == 1 { self.step.output.place } else { Place::Workspace(0) };
        List { memory: b.buffer(place, self.table.dtype()), keys: b.param(self.table.sorted_keys()) }
    }

    /// For each value of a digit a row with a count for each block, and then one of keys that are less than the key before.
    /// The sums of the rows follow.
    fn counts<'b>(&self, b: &'b Builder) -> Memory<'b> {
        b.buffer(Place::Workspace(second_region(self.workspace)), self.table.dtype())
    }

    /// The function that gives the key of an entry from the positions, where a condition holds.
    fn keys<'b>(&self, b: &'b Builder) -> impl Fn(Expr<'b>, Expr<'b>) -> Expr<'b> {
        let (step, outside) = (self.step, b.param(self.table.keys));
        let numbering = Numbering::new(b, step, &(0..step.kept).collect::<Vec<_>>());
        let extents: Vec<Expr<'b>> = step.lookups.iter().map(|lookup| b.param(lookup.extent)).collect();
        move |exists, entry| {
            let (offsets, mut is_inside, mut key) = (numbering.offsets(entry), b.boolean(true), b.index(0));
            for (lookup, &extent) in step.lookups.iter().zip(&extents) {
                let point = Point { step, exists, offset: &|input| offsets[input], axis: &|_| [extent; 2] };
                let (inside, position) = b.position(point, lookup, extent);
                (is_inside, key) = (is_inside & inside, key * extent + position);
            }
            is_inside.select(key, outside)
        }
    }

    /// Each thread bisects the sorted keys for a few keys of its own, whose loads overlap.
    fn find_starts<'b>(&self, b: &'b Builder) {
        let (List { memory, keys }, entries) = (self.list(b, self.passes() - 1), b.param(self.table.entries));
        let key = |search: usize| (b.block() * SEARCHES + search) * THREADS + b.thread();
        let (searches, top) = ((0..SEARCHES).map(|at| (key(at), b.var(b.index(0)))), self.table.entries.ilog2());
        let (searches, turns) = (searches.collect::<Vec<_>>(), b.param(top + 1));
        b.repeat(turns, Unroll::By(1), |turn| {
            let jump = b.index(1) << (turns - 1 - turn);
            let probe = |(_, start): &(_, Var<'b>)| memory.get_index(keys + (start.get() + jump).min(entries) - 1);
            let probes: Vec<Expr<'_>> = searches.iter().map(probe).collect();
            for ((key, start), probe) in searches.iter().zip(probes) {
                start.set(probe.lt(*key).select((start.get() + jump).min(entries), start.get()));
            }
        });
        let (starts, count) = (b.param(self.table.starts()), b.param(self.table.keys + 2));
        for (key, start) in searches {
            b.when(key.lt(count), || memory.set_index(starts + key, start.get()));
        }
    }
}
