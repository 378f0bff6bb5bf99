//! Deals the sorted entries to tiles of rows, in each of which all have one key.

use super::scan::scan;
use super::{Sort, THREADS};
use crate::backend::gpu::kernel::{Builder, Expr, Unroll};

impl Sort<'_> {
    /// Each block finds the key whose tiles include its own, and fills that tile. A tile has no more rows than threads.
    pub(super) fn deal<'b>(&self, b: &'b Builder) {
        let (table, memory, thread) = (self.table, b.tensor(&self.step.output), b.thread());
        let (starts, keys, each) = (b.param(table.starts()), b.param(table.keys), (table.keys + 1).div_ceil(THREADS));
        let (first, end) = (thread * b.param(each), ((thread + 1) * b.param(each)).min(keys + 1));
        let slots = |key| [0, 1].map(|next: usize| memory.get_index(starts + key + next));
        let tiles = |[from, to]: [Expr<'b>; 2]| (to - from + (table.tile - 1)) / table.tile;

        // The tile's key, and its slots. Unless a thread finds others, it has none.
        let found = b.workgroup(table.dtype(), 3);
        let note = |values: [_; 3]| (0..).zip(values).for_each(|(at, value): (usize, _)| found.set_index(at, value));
        b.when(thread.equals(0), || note([keys, b.index(0), b.index(0)]));
        let count = b.var(b.index(0));
        b.stride(first, end, 1, Unroll::By(1), |key| count.set(count.get() + tiles(slots(key))));
        count.set(scan(b, self.limits, table.dtype(), count.get()).0);
        b.stride(first, end, 1, Unroll::By(1), |key| {
            let (before, [from, to]) = (count.get(), slots(key));
            let after = before + tiles([from, to]);
            b.when(before.le(b.block()) & b.block().lt(after), || {
                note([key, from + (b.block() - before) * table.tile, to]);
            });
            count.set(after);
        });
        b.barrier();

        b.when(thread.equals(0), || memory.set_index(b.param(table.owners()) + b.block(), found.get_index(0)));
        b.when(thread.lt(table.tile), || {
            let (slot, row) = (found.get_index(1) + thread, b.block() * table.tile + thread);
            let exists = slot.lt(found.get_index(2));
            let entry = memory.get_index_if(exists, slot);
            memory.set_index(b.param(table.occupants()) + row, exists.select(entry, b.param(table.entries)));
            b.when(exists, || memory.set_index(b.param(table.rows()) + entry, row));
        });
    }
}
